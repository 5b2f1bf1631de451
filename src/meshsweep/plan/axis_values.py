"""Every value that an axis could have. The rules of planning then say which are valid."""

import functools
import math
import typing
from collections.abc import Sequence
from typing import Any

from meshsweep.spec.layout import AXES
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.settings.system import System


@functools.cache
def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def all_values(name: str, shape: Shape, gpus: int) -> Sequence[Any]:
    """Every value of an axis other than `dp`, `micro_batch_size` and `batch_accumulation_per_replica`."""
    axis = AXES[name]
    if axis.kind is bool:
        return (axis.default, not axis.default)
    if axis.kind is str:
        return typing.get_args(axis.annotation)
    if axis.values:
        return axis.values
    if name == "recompute_layers":
        return range(shape.total_layers)
    must_divide = {
        "tp": shape.num_attention_heads,
        "ulysses_degree": shape.num_attention_heads,
        "ep": shape.num_experts or 1,
        "expert_tp": shape.moe_intermediate_size or 1,
    }
    values = divisors(math.gcd(gpus, must_divide.get(name, gpus)))
    return [0, *values[1:]] if axis.is_unset_at_zero else values


def within_fast_domain(degrees: Sequence[int], system: System, gpus: int) -> Sequence[int]:
    """The degrees whose groups never reach beyond the fast network."""
    domain = system.domain_for(gpus) or gpus
    return [degree for degree in degrees if gpus <= domain or domain % degree == 0]
