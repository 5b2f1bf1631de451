"""The budget of a guided search."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from meshsweep.spec.axes import Count, Positive
from meshsweep.spec.validation import Section

DEFAULT_RUNS = 6


class Budget(Section):
    """When a guided search stops at the latest. With neither key, at 6 runs."""

    runs: Count | None = None
    """For each model and GPU count. Runs that ran out of memory, and repeats, count."""
    gpu_hours: Positive | None = None
    """For the whole experiment."""
    runs_per_round: Count = 2
    """Runs of one model and GPU count that go side by side. With 1, each learns from the one before."""

    @property
    def most_runs(self) -> float:
        return self.runs or (float("inf") if self.gpu_hours else DEFAULT_RUNS)


def _parse(given: Any) -> Any:
    return {"runs": given} if isinstance(given, int | str) else given


GivenBudget = Annotated[Budget, BeforeValidator(_parse, json_schema_input_type=int | Budget)]
