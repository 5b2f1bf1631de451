"""Turning a run's log into its table of steps."""

import itertools
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.logs.timing import summarize_steps
from meshsweep.results.attempt import LOG_FILE
from meshsweep.spec.job import Training
from meshsweep.spec.run import Row, rates
from meshsweep.spec.soundness import is_a_time
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.csv_files import read_own_csv, to_csv
from meshsweep.spec.tables.measurements import STEP_COLUMNS, STEPS_FILE
from meshsweep.trainers import find_trainer


def _steps_in_log(folder: Path, training: Training) -> list[Row]:
    steps = find_trainer(training.run.trainer).read_steps(folder / LOG_FILE, training)
    for step in steps:
        step["peak_reserved_gib"] = step.get("reserved_gib")
        step["phase"] = training.phase(step["step"])
        rate = step.get("tok/s/gpu") and step["tok/s/gpu"] * training.run.layout.gpus
        step_time_s: Any = step.get("step_time_s", rate and training.run.tokens_per_step / rate)
        step |= rates(training.run, step_time_s, None) if is_a_time(step_time_s) else {"step_time_s": step_time_s}
    return steps


def write_steps_from_log(folder: Path, training: Training) -> str:
    """A log that cannot be read gives a table without rows, and the reason is returned."""
    try:
        steps, problem = _steps_in_log(folder, training), ""
    except InputError as error:
        steps, problem = [], str(error)
    # The table outlasts a log that was cut or deleted.
    if not (folder / STEPS_FILE).exists() or len(steps) > len(read_own_csv(folder / STEPS_FILE, STEP_COLUMNS)):
        write_atomic(folder / STEPS_FILE, to_csv(steps, list(STEP_COLUMNS)))
    return problem


def harvest_training(folder: Path, training: Training) -> Verdict | None:
    """The failure of a job that ended well but timed no step, or None if it has completed."""
    problem = (
        write_steps_from_log(folder, training)
        if len(read_own_csv(folder / STEPS_FILE, STEP_COLUMNS)) < training.steps
        else ""
    )
    steps = read_own_csv(folder / STEPS_FILE, STEP_COLUMNS)
    if summarize_steps(steps):
        return None
    if not steps and problem:
        return Verdict.failure("error", problem)
    if any(step["phase"] == "timed" and "step_time_s" in step for step in steps):
        return Verdict.failure("error", "the job ended, but no timed step has a time that is finite and positive")
    return Verdict.failure(
        "error", f"the job ended, but its log shows no step after the {training.warmup_steps} of warm-up"
    )


def logs_every_nth_step(folder: Path, training: Training) -> bool:
    """Whether a script that logged fewer steps than it was to make did so at even intervals, up to the last."""
    try:
        steps = find_trainer(training.run.trainer).read_steps(folder / LOG_FILE, training)
    except InputError:
        return False
    numbers: list[Any] = [step.get("logged_step", step["step"]) for step in steps]
    # The first step is often logged out of turn, and the count may start at 0.
    intervals = {later - earlier for earlier, later in itertools.pairwise(numbers[1:])}
    interval = min(intervals, default=0)
    return (
        len(intervals) == 1 and interval > 1 and numbers[1] <= 2 * interval and numbers[-1] + interval >= training.steps
    )
