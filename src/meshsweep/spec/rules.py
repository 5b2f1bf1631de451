"""A reason for which a run cannot work."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from meshsweep.spec.models.blocks import parts_of
from meshsweep.spec.models.parts import PARTS, attention
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run


class Rule(NamedTuple):
    reason: str
    holds: Callable[[Run], bool]


def only(trainer: str, axis: str, *values: Any) -> Rule:
    """The rule of a trainer that has just some values of a layout axis."""
    listed = " or ".join(map(str, values))
    reason = f"{trainer} needs {axis} {listed}" if listed else f"{trainer} has no choice of {axis}; leave it empty"
    return Rule(reason, lambda run: getattr(run.layout, axis) in values)


def first_broken(rules: Iterable[Rule], run: Run) -> str:
    """The reason of the first rule that the run breaks, or an empty string."""
    for reason, holds in rules:
        if not holds(run):
            return reason
    return ""


def _divides(axis: str, reason: str) -> Rule:
    @functools.lru_cache(maxsize=4096)
    def common_size(shape: Shape) -> int:
        parts = parts_of(shape)
        return math.gcd(*(getattr(part, part.divisors[reason][1]) for part in parts if reason in part.divisors))

    return Rule(reason, lambda run: (degree := getattr(run.layout, axis)) == 1 or common_size(run.shape) % degree == 0)


# What the parts of a model ask of a layout, by their reasons.
PART_RULES = {reason: _divides(axis, reason) for part in PARTS.values() for reason, (axis, _) in part.divisors.items()}
EVEN_VOCABULARY = Rule("tp must divide the vocabulary", lambda run: run.shape.vocab_size % run.layout.tp == 0)
EVEN_SEQUENCE = Rule(
    "tp_mode reduce_scatter needs tp to divide the sequence",
    lambda run: not run.layout.sequence_parallel or run.seq_len % (run.layout.tp * run.layout.cp) == 0,
)
ENOUGH_MICRO_BATCHES = Rule(
    "the pipeline needs at least as many micro-batches as pp",
    lambda run: run.layout.batch_accumulation_per_replica >= run.layout.pp or run.layout.pp_schedule == "gpipe",
)
WHOLE_ROUNDS = Rule(
    "this schedule needs pp to divide the number of micro-batches",
    lambda run: (
        run.layout.pp_schedule in ("1f1b", "gpipe") or run.layout.batch_accumulation_per_replica % run.layout.pp == 0
    ),
)


# Planning applies these two under every trainer that does not waive them.
LAYER_ON_EVERY_STAGE = Rule(
    "every pipeline stage needs a layer",
    lambda run: run.layout.pp * run.layout.virtual_stages <= run.shape.total_layers,
)
EVEN_KEY_VALUE_HEADS = PART_RULES[attention.EVEN_KEY_VALUE_HEADS]
