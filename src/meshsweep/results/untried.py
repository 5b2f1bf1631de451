"""Rows that have a prediction and no result, in a form that can be ranked."""

import math
from collections.abc import Iterable

from meshsweep.results.ranking import speed_of
from meshsweep.spec.run import Row

# These two exist only in memory and in a comparison. No run table has them.
PREDICTED, PREDICTED_OOM = "predicted", "predicted oom"
UNTRIED = (None, "init", "pending", "running", "skipped")


def is_untried(row: Row) -> bool:
    return row.get("status") in UNTRIED


def is_too_large(row: Row) -> bool:
    """Whether the run is expected not to fit. A dry run overrules the memory model."""
    return row.get("dry_run_fits", row.get("predicted_fits")) is False


def as_predicted(row: Row) -> Row:
    """The row with its prediction in the columns of a measurement, and a status that says so."""
    if is_too_large(row):
        return row | {"status": PREDICTED_OOM, "tok/s/gpu": None, "mfu": None, "mfu_causal": None, "step_time_s": None}
    return (
        row
        | {"status": PREDICTED}
        | {name: row.get(f"predicted_{name}") for name in ("tok/s/gpu", "mfu", "mfu_causal", "step_time_s")}
    )


def predicted_ranking(rows: Iterable[Row]) -> list[Row]:
    """The untried rows that should fit, fastest first."""
    predicted = (as_predicted(row) for row in rows if is_untried(row) and not row.get("repeat"))
    return sorted((row for row in predicted if 0 < speed_of(row) < math.inf), key=speed_of, reverse=True)
