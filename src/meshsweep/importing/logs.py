"""A log as a row: its verdict, its speed, and what it says of its own settings."""

import contextlib
import statistics
from collections.abc import Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.logs.job_size import logged_job_size
from meshsweep.logs.logged_parameters import parameter_doubt
from meshsweep.logs.steps import read_steps
from meshsweep.logs.timing import summarize_steps
from meshsweep.logs.verdict import read_verdict
from meshsweep.spec.run import Row
from meshsweep.spec.soundness import is_a_time, join_doubts
from meshsweep.spec.status import Verdict
from meshsweep.table.run_table import completed
from meshsweep.trainers.logged_settings import logged_settings

NO_ENDING = "the log shows no ending"
_STEPS_OF_AN_EXCERPT = 4
_RATE_TOLERANCE = 0.05
_NEEDED_FOR_SPEED = {
    "tokens_per_s": ("gpus", "the number of GPUs"),
    "samples_per_s": ("global_batch_size", "the global batch"),
}


def timing(steps: Sequence[Row]) -> Row:
    """Summarizes the steps after the warm-up, which is a third of them, but at least 1 and at most 3."""
    warmup = min(3, max(1, len(steps) // 3))
    timed: list[Row] = [step | {"phase": "timed" if index >= warmup else "warmup"} for index, step in enumerate(steps)]
    if row := summarize_steps(timed):
        # The median of a token's time, which belongs to the same steps as the median step time.
        token_times_s = [1 / step["tok/s/gpu"] for step in steps[warmup:] if is_a_time(step.get("tok/s/gpu"))]
        return row | ({"logged_tok/s/gpu": 1 / statistics.median(token_times_s)} if token_times_s else {})
    # A trainer that logs only its throughput is summarised by the time of one token.
    row = summarize_steps([step | {"step_time_s": step.get("tok/s/gpu") and 1 / step["tok/s/gpu"]} for step in timed])
    return row | {"tok/s/gpu": 1 / row.pop("step_time_s")} if row else {}


def _with_speed(step: Row, settings: Row) -> Row:
    """The step with a throughput per GPU or a step time, derived from the logged rate of all GPUs together."""
    if step.get("tokens_per_s") and settings.get("gpus"):
        return step | {"tok/s/gpu": step["tokens_per_s"] / settings["gpus"]}
    if step.get("samples_per_s") and settings.get("global_batch_size"):
        return step | {"step_time_s": settings["global_batch_size"] / step["samples_per_s"]}
    return step


def _why_no_speed(steps: Sequence[Row], settings: Row) -> str:
    for rate, (column, what) in _NEEDED_FOR_SPEED.items():
        if not settings.get(column) and any(rate in step for step in steps):
            return f"its speed is unknown, since the log does not give {what}"
    return ""


def _logged_rate(row: Row, logged: float) -> Row:
    """Where the batch and the GPUs are known, the rate follows from the step time, and the trainer's only checks it."""
    derived = completed(row).get("tok/s/gpu")
    if not derived:
        return {"tok/s/gpu": logged}
    doubt = "the rate in its log contradicts its step time" if abs(logged / derived - 1) > _RATE_TOLERANCE else ""
    return {"tok/s/gpu": derived, "doubt": join_doubts(row.get("doubt"), doubt)}


def read_log(path: Path, errors: Path | None = None) -> Row | None:
    """None for a file that shows neither a step nor a failure. Of several runs in a file, the last counts.

    `errors` is the same job's standard error.
    """
    verdict = read_verdict(path)
    if errors and not verdict.cause and (from_errors := read_verdict(errors)).cause:
        verdict = verdict if verdict.status == "completed" else from_errors
    steps: list[Row] = []
    for file in filter(None, (path, errors)):
        with contextlib.suppress(InputError):
            for step in () if steps else read_steps(file):
                steps = steps if steps and steps[-1]["run"] == step["run"] else []
                steps.append(step)
    if not steps and not verdict.cause:
        return None
    if verdict.status == "running" and len(steps) > _STEPS_OF_AN_EXCERPT:
        # Nothing is running any more. Either the log was copied early or the job was killed, and its speed stands.
        verdict = Verdict("completed", evidence=f"{NO_ENDING}, but {len(steps)} steps")
    row = logged_settings(path)
    if size := steps and steps[-1].get("global_batch_size"):
        # A batch that ramps up is not yet the one of the arguments.
        steps = [step for step in steps if step.get("global_batch_size", size) == size]
        row["global_batch_size"] = size
    for file in filter(None, (errors, path)) if steps else ():
        row |= logged_job_size(file, steps[0]["trainer"])
    timed = timing([_with_speed(step, row) for step in steps])
    row |= timed | {"doubt": join_doubts(row.get("doubt"), timed.get("doubt"), _why_no_speed(steps, row))}
    row["doubt"] = join_doubts(row["doubt"], parameter_doubt(path, row))
    row |= {"run_name": path.name.removesuffix(".gz").rpartition(".")[0] or path.name, **vars(verdict)}
    row["trainer"] = steps[0]["trainer"] if steps else None
    if rate := row.pop("logged_tok/s/gpu", None):
        row |= _logged_rate(row, rate)
    if row.keys() >= {"hidden_size", "step_time_s"} and "tok/s/gpu" not in completed(row):
        row["doubt"] = join_doubts(
            row["doubt"], "its rate is unknown, since the log does not give its GPUs and its batch"
        )
    return {name: value for name, value in row.items() if value not in (None, "")}
