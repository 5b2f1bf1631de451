"""What all adapters need in order to pass on a model's constants, or to refuse them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from meshsweep.spec.models.constants import Constants
from meshsweep.spec.records import off_default
from meshsweep.spec.run import Run
from meshsweep.trainers import blanks

_MARKS = {"norm_eps": blanks.NORM_EPS, "rope_theta": blanks.ROPE_THETA}
# Every trainer takes `norm_eps` and `rope_theta`, and `initializer_range` says only how new weights are drawn.
_ALWAYS_TAKEN = (*_MARKS, "initializer_range")


def lacking(run: Run, taken: Collection[str]) -> list[str]:
    """The run's constants that are off their defaults and that a trainer does not take, as `name value`."""
    values = off_default(run.constants)
    if "library_config" in values and "library_config" not in taken:
        return [f"model that is known to compute what {run.constants.library_type} does"]
    return [f"{name} {value}" for name, value in values.items() if name not in (*taken, *_ALWAYS_TAKEN)]


def impossible_groups(run: Run) -> list[str]:
    """A `base` model's groups of experts may not suit the number of experts that the user gave."""
    shape, constants = run.shape, run.constants
    size, spare = divmod(shape.num_experts, constants.n_group)
    is_possible = not spare and size > shape.sigmoid_router and size * constants.topk_group >= shape.num_experts_per_tok
    if not constants.has_groups or is_possible:
        return []
    return [f"n_group {constants.n_group} and topk_group {constants.topk_group} with {shape.num_experts} experts"]


def with_marks(run: Run) -> Constants:
    """The run's constants, with a mark to fill in for each that has no default and is not known."""
    marks: dict[str, Any] = {name: _MARKS[name] for name in run.constants.missing_for(run.shape)}
    return replace(run.constants, **marks)
