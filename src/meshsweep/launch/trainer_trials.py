"""A one-GPU trial by another trainer: its first and its last pipeline stage, one after the other."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import GIB, write_atomic
from meshsweep.results.attempt import LOG_FILE
from meshsweep.results.outcome import read_environment
from meshsweep.spec.communicators import COMMUNICATOR_BYTES, communicators
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.run import Row, Run
from meshsweep.spec.soundness import is_a_time
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.spec.tables.measurements import TRIAL_COLUMNS, TRIAL_FILE
from meshsweep.trainers import find_trainer
from meshsweep.trainers.base import PYTHON, RUN_FOLDER
from meshsweep.trainers.templates import template

_START_FILE = "meshsweep_trial.py"
# Its presence in a rank's folder says that the trainer's figures include this many bytes.
_ROOM_FILE = "nccl_room_bytes.txt"
_STARTS_MODULE_OR_SCRIPT = re.compile(rf"{re.escape(PYTHON)}(?= -m | [^-])")
# This script takes NCCL's memory in the trainer's own process, since a GPU in exclusive mode admits no second one.
_START = template(__file__, "room_for_nccl")


def _with_room_for_nccl(part: Program, run: Run) -> Program:
    start = f"{PYTHON} {RUN_FOLDER}/{_START_FILE} {communicators(run) * COMMUNICATOR_BYTES}"
    command = _STARTS_MODULE_OR_SCRIPT.sub(start, part.command)
    return replace(part, command=command, files=part.files | {_START_FILE: _START})


def _ranks(training: Training) -> list[int]:
    layout = training.run.layout
    return sorted({0, layout.gpus - layout.gpus // layout.pp})


def program(training: Training, placement: Placement) -> Program:
    """Each rank has a folder of its own, with its files and its log. `placement` is the whole run's."""
    lines = ["set -eo pipefail"]
    for rank in _ranks(training):
        part = find_trainer(training.run.trainer).trial_program(training, placement, rank)
        if placement.device == "cuda":
            part = _with_room_for_nccl(part, training.run)
        lines += [f"mkdir -p rank_{rank}", f"cd rank_{rank}"]
        lines += [f"printf %s {shlex.quote(text)} > {shlex.quote(name)}" for name, text in part.files.items()]
        lines += [f'MESHSWEEP_RUN_DIR="$PWD" bash -c {shlex.quote(part.command)} 2>&1 | tee {LOG_FILE}', "cd .."]
    return Program("\n".join(lines), "rank", part.progress_pattern)


def _figures(folder: Path, training: Training) -> Row:
    try:
        steps = find_trainer(training.run.trainer).read_steps(folder / LOG_FILE, training)
    except InputError:
        # Some trainers print their steps only on the last rank.
        return {}
    rank_tokens = training.run.tokens_per_step / training.run.layout.gpus
    timed = [step for step in steps if training.phase(step["step"]) == "timed"]
    times_s = [step.get("step_time_s") or (step.get("tok/s/gpu") and rank_tokens / step["tok/s/gpu"]) for step in timed]
    room = folder / _ROOM_FILE
    room_gib = int(room.read_text()) / GIB if room.exists() else 0

    def peak_gib(column: str) -> float | None:
        return max((step[column] - room_gib for step in steps if step.get(column)), default=None)

    return {
        "dry_run_compute_s": min(filter(is_a_time, times_s), default=None),  # type: ignore[type-var]
        "dry_run_memory_gib": peak_gib("peak_memory_gib"),
        "dry_run_reserved_gib": peak_gib("reserved_gib"),
    }


def harvest(folder: Path, training: Training) -> None:
    """Writes a finished trial's row. It has a figure only if every rank logged it, since any may be the worst."""
    ranks = [_figures(folder / f"rank_{rank}", training) for rank in _ranks(training)]
    row = {name: max(rank[name] for rank in ranks) for name in ranks[0] if all(rank.get(name) for rank in ranks)}
    row |= {"dry_run_fits": True, "dry_run_device": read_environment(folder).get("device_name")}
    write_atomic(folder / TRIAL_FILE, to_csv([row], list(TRIAL_COLUMNS)))
