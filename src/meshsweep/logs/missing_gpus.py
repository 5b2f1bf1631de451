"""Telling a node that has lost a GPU from a job that was given none."""

import re
from pathlib import Path

from meshsweep.streams import line_at, line_blocks, line_starts

NO_GPU = r"no (?:CUDA|ROCm)-capable device is detected|No (?:CUDA|HIP) GPUs are available"
_KEYWORDS = (b"-capable device", b"GPUs are available", b"srun: error: ")
_TASKS = re.compile(r"srun: error: \S+ tasks? (\d[\d,-]{0,200}):")
_LABEL = re.compile(r" *\d+: |\[(?:rank|default)\d+[^\]]*\]")
_FEWEST_TASKS = 4


def only_some_tasks_lack_a_gpu(log: Path) -> bool:
    """Whether at most half of the tasks complain. srun names them all as it ends them."""
    complaints: set[str] = set()
    tasks = 0
    for block in line_blocks(log):
        for line in (line_at(block, start) for start in line_starts(block, _KEYWORDS)):
            if listed := _TASKS.search(line):
                tasks = max(tasks, *(int(task) + 1 for task in re.findall(r"\d+", listed[1])))
            elif re.search(NO_GPU, line):
                complaints.add(label[0] if (label := _LABEL.match(line)) else str(len(complaints)))
    return tasks >= _FEWEST_TASKS and 2 * len(complaints) <= tasks
