"""What a log's name and its trainer's first lines say of a run's settings."""

import re
from pathlib import Path

from meshsweep.spec.run import Row
from meshsweep.streams import line_at, line_blocks, line_starts
from meshsweep.trainers import BUILT_IN, find_trainer
from meshsweep.trainers.base import Trainer

_MOST_LINES = 50_000
_IN_NAME = {
    **{axis: axis for axis in ("dp", "tp", "pp", "cp")},
    **dict.fromkeys(("mbz", "mbs"), "micro_batch_size"),
    **dict.fromkeys(("bapr", "acc"), "batch_accumulation_per_replica"),
    "seq": "seq_len",
    "zero": "zero_stage",
}


def layout_in_name(name: str) -> Row:
    """From `dp-2_tp-4_pp-1_mbz-2` or `dp8_tp1_pp1_acc16_mbs2`."""
    found = re.findall(rf"(?<![a-z])({'|'.join(_IN_NAME)})-?(\d{{1,7}})(?!\d)", name.lower())
    return {_IN_NAME[short]: int(value) for short, value in found if int(value) or short == "zero"}


def logged_settings(path: Path, trainer: Trainer | None = None) -> Row:
    """Where a file holds several runs, each setting is the last that was printed. By default, any trainer's."""
    readers = [trainer] if trainer else list(map(find_trainer, BUILT_IN))
    keywords = tuple(keyword for reader in readers for keyword in reader.log_keywords)
    lines: dict[str, None] = {}
    for block in line_blocks(path):
        for start in line_starts(block, keywords):
            line = line_at(block, start)
            lines.pop(line, None)
            lines[line] = None
        lines = dict.fromkeys(list(lines)[-_MOST_LINES:]) if len(lines) > 2 * _MOST_LINES else lines
    text, row = "\n".join(lines), layout_in_name(path.name)
    for reader in readers:
        row |= reader.settings_in_log(text)
    return row
