"""Whether the job that an export writes will fit, and how fast it will be."""

import contextlib
from typing import NamedTuple

from meshsweep.predict.prediction import as_trained, predict_rows, with_predictions
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System


class Outlook(NamedTuple):
    fit_chance: float | None  # None where it cannot be told
    words: str


def _measured_peak(row: Row) -> Row:
    """An export reads a row's results as text, so that a slip in one of them does not stop it."""
    with contextlib.suppress(KeyError, ValueError):
        return {"peak_memory_gib": float(row["peak_memory_gib"])}
    return {}


def outlook_of(job: Run, benchmark: Run | None, row: Row, system: System) -> Outlook:
    """`benchmark` is the row's run, if the row's results hold for the job's trainer and hardware."""
    is_twin = benchmark and job.identity in (benchmark.identity, as_trained(benchmark).identity)
    status = str(row.get("status")).lower() if is_twin else ""
    is_too_large = status == "oom" and row.get("cause") != "host_oom"
    if is_too_large or (is_twin and status != "completed" and str(row.get("dry_run_fits")).lower() == "false"):
        return Outlook(0.0, "This layout ran out of memory when it was tried.")
    if status == "completed" and benchmark and benchmark.identity == job.identity:
        return Outlook(1.0, "This layout fitted when it was measured.")
    if system.device == "cpu" or not system.memory_gib:
        if benchmark and benchmark.identity == job.identity and (chance := row.get("predicted_fit_chance")) is not None:
            return Outlook(chance, f"The row gives this job a {min(chance, 0.99):.0%} chance of fitting.")
        return Outlook(None, "" if system.device == "cpu" else "Give --system to have the job's memory checked.")
    (predicted,) = predict_rows([job], system)
    if status == "completed" and benchmark:
        known = with_predictions({benchmark: {"status": status} | _measured_peak(row)}, system)[benchmark]
        chance = known.get("predicted_natural_fit_chance", 1.0)
        words = "Without the benchmark's forced balance of the experts, this job is predicted to be"
        slower = known.get("predicted_natural_slowdown", 1) - 1
        return Outlook(chance, f"{words} {slower:.0%} slower, with a {min(chance, 0.99):.0%} chance of fitting.")
    if (chance := predicted.get("predicted_fit_chance")) is None:
        return Outlook(None, f"The job's memory could not be predicted: {predicted['predicted_reason']}.")
    speed = f"{rate:,.0f} tok/s/GPU and " if (rate := predicted.get("predicted_tok/s/gpu")) else ""
    routing = ", with a real router" if job.shape.num_experts else ""
    basis = f"fitted on {system.calibration.runs} runs" if system.calibration.runs else "from defaults"
    words = f"{speed}a {min(chance, 0.99):.0%} chance of fitting in {system.memory_gib:g} GiB"
    return Outlook(chance, f"Predicted for this job on {system.name}{routing} ({basis}): {words}.")
