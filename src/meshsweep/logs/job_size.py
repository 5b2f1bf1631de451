"""A job's GPUs and global batch, for the trainers whose step lines do not give the rate of a GPU."""

import re
from pathlib import Path

from meshsweep.spec.run import Row
from meshsweep.streams import line_at, line_blocks, line_starts

# For each trainer, the words before a column's value. DeepSpeed's world is its data-parallel group.
_LABELS = {
    "automodel": {"gpus": "World size:"},
    "deepspeed": {"gpus": "dist_world_size=", "dp": " world_size ..", "global_batch_size": " train_batch_size .."},
    **{name: {"global_batch_size": "distributed & accumulation) ="} for name in ("transformers", "swift")},
}


def logged_job_size(path: Path, trainer: str) -> Row:
    """Where a file holds several runs, each value is the last that was printed."""
    labels, row = _LABELS.get(trainer, {}), {}
    keywords = tuple(label.encode() for label in labels.values())
    for block in line_blocks(path) if labels else ():
        for start in line_starts(block, keywords):
            line = line_at(block, start)
            for column, label in labels.items():
                if match := re.search(
                    rf"{re.escape(label)}[. ]*([1-9](?:\d{{0,2}}(?:,\d{{3}}){{1,3}}|\d{{0,11}}))\b", line
                ):
                    row[column] = int(match[1].replace(",", ""))
    return row
