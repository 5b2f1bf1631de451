"""A reason for which a run cannot work."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from meshsweep.spec.run import Run


class Rule(NamedTuple):
    reason: str
    holds: Callable[[Run], bool]


def only(trainer: str, axis: str, *values: Any) -> Rule:
    """The rule of a trainer that has just some values of a layout axis."""
    listed = " or ".join(map(str, values))
    return Rule(f"{trainer} needs {axis} {listed}", lambda run: getattr(run.layout, axis) in values)


def first_broken(rules: Iterable[Rule], run: Run) -> str:
    """The reason, or nothing if every rule holds."""
    for reason, holds in rules:
        if not holds(run):
            return reason
    return ""
