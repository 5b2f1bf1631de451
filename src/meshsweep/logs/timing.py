"""A run's figures from the rows of its steps."""

import math
import statistics
from collections.abc import Sequence

from meshsweep.spec.run import Row
from meshsweep.spec.soundness import NOT_FINITE_LOSS, is_a_time, join_doubts
from meshsweep.spec.tables.measurements import spread


def summarize_steps(steps: Sequence[Row]) -> Row:
    """Only steps whose phase is `timed` enter the step time. A time or a loss that is no number gives a `doubt`."""
    timed = [step for step in steps if step.get("phase") == "timed"]
    logged_s = [step["step_time_s"] for step in timed if step.get("step_time_s") is not None]
    times_s = list(filter(is_a_time, logged_s))
    if not times_s:
        return {}
    row: Row = {"step_time_s": statistics.median(times_s), "timed_steps": len(times_s)}
    if (relative_spread := spread(times_s)) is not None:
        row["step_time_spread"] = relative_spread
    for column in ("peak_memory_gib", "peak_reserved_gib"):
        if peaks_gib := [step[column] for step in steps if step.get(column)]:
            row[column] = max(peaks_gib)
    if retries := [step["alloc_retries"] for step in timed if step.get("alloc_retries") is not None]:
        row["alloc_retries"] = int(sum(retries))
    if imbalances := [step["expert_imbalance"] for step in timed if step.get("expert_imbalance")]:
        row["expert_imbalance"] = statistics.median(imbalances)
    problems = {
        "a step's time is not finite and positive": len(times_s) < len(logged_s),
        NOT_FINITE_LOSS: not all(math.isfinite(step.get("loss") or 0) for step in steps),
    }
    if doubt := join_doubts(*(problem for problem, applies in problems.items() if applies)):
        row["doubt"] = doubt
    return row | {
        name: steps[-1][name] for name in ("loss", "grad_norm", "attention_backend") if steps[-1].get(name) is not None
    }
