"""The figures that a fit may move, and the model at many of their values in one evaluation."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from meshsweep.predict.habits import given_habits, habits_of, is_known, with_habits
from meshsweep.predict.machine import Machine, tuning_of
from meshsweep.predict.runs import Runs
from meshsweep.spec.habits import HABIT_TABLE, Habits
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import BUILT_IN_TRAINER, Run
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.tuning import Tuning

# The share of a habit's leeway that a known trainer and the built-in one get; an unknown trainer gets all of it.
# A known trainer's config can still change its habits, and the built-in one has no such config.
_KNOWN_LEEWAY, _NATIVE_LEEWAY = 0.5, 0.15
_NUDGE = 1e-3
# Arrays of this length stay in the processor's cache.
CHUNK = 8192

Model = Callable[[Runs, Machine], Values]


class Figure(NamedTuple):
    """A figure of the tuning, or a trainer's habit. It is moved in steps of its leeway."""

    name: str
    start: float
    leeway: float
    is_factor: bool = True  # then the leeway is in log units
    low: float = 0.0
    high: float = math.inf
    trainer: str | None = None

    def value(self, step: float) -> float:
        return self.start * math.exp(step * self.leeway) if self.is_factor else self.start + step * self.leeway

    def step_to(self, value: float) -> float:
        if not self.is_factor:
            return (value - self.start) / self.leeway
        return math.log(value / self.start) / self.leeway if value else -math.inf


def habit_figures(system: System, trainers: Sequence[str], of_memory: bool) -> list[Figure]:
    figures = []
    for trainer in trainers:
        habits, given = habits_of(trainer, system), given_habits(trainer, system)
        for name, habit in HABIT_TABLE.items():
            share = _KNOWN_LEEWAY if is_known(trainer) or name in given else 1
            share = _NATIVE_LEEWAY if trainer == BUILT_IN_TRAINER and of_memory else share
            if leeway := share * (habit.memory_leeway if of_memory else habit.time_leeway):
                start = getattr(habits, name)
                figures.append(Figure(name, start, leeway, habit.is_factor, habit.low, habit.high, trainer))
    return figures


def with_figures(system: System, figures: Sequence[Figure], steps: Values) -> System:
    """The system with all of its tuning stated, so that later defaults do not move what was fitted."""
    tuning = tuning_of(system).model_dump()
    for figure, step in zip(figures, steps, strict=True):
        value = float(f"{round(min(max(figure.value(step), figure.low), figure.high), 6):.4g}")
        if figure.trainer is None:
            tuning[figure.name] = value
        else:
            system = with_habits(system, figure.trainer, **{figure.name: value})
    return system.model_copy(update={"tuning": Tuning(**tuning)})


@dataclass(frozen=True)
class Adjustable:
    """Runs on a machine whose figures can be moved."""

    runs: Runs
    machine: Machine
    figures: Sequence[Figure]
    applies: Sequence[Values]  # for each figure, to which of the runs

    @staticmethod
    def of(runs: Sequence[Run], arrays: Runs, machine: Machine, figures: Sequence[Figure]) -> "Adjustable":
        trainers = np.array([run.trainer for run in runs])
        applies = [np.full(len(runs), True) if each.trainer is None else trainers == each.trainer for each in figures]
        return Adjustable(arrays, machine, figures, applies)

    def only(self, is_kept: Values) -> "Adjustable":
        kept = np.flatnonzero(is_kept).tolist()
        return replace(self, figures=[self.figures[i] for i in kept], applies=[self.applies[i] for i in kept])

    def evaluate(self, model: Model, points: Values) -> Values:
        """The model's values as [points, runs]. A point has a step for each figure."""
        count, found = len(self.runs), []
        at_once = max(1, CHUNK // count)
        # The points get an axis of their own, so what no moved figure touches is worked out once for all of them.
        runs = self.runs[np.arange(count)[None]]
        for steps in (points[start : start + at_once] for start in range(0, len(points), at_once)):
            tuning, habits = dict(vars(self.machine.tuning)), dict(vars(runs.habits))
            for figure, applies, moves in zip(self.figures, self.applies, steps.T, strict=True):
                if moves.any():
                    values = tuning if figure.trainer is None else habits
                    change = (moves[:1] if (moves == moves[0]).all() else moves)[:, None] * figure.leeway
                    change, old = change if applies.all() else change * applies, values[figure.name]
                    values[figure.name] = old * np.exp(change) if figure.is_factor else old + change
            moved = replace(runs, habits=Habits(**habits)), replace(self.machine, tuning=SimpleNamespace(**tuning))
            found.append(np.broadcast_to(model(*moved), (len(steps), count)))
        return np.vstack(found)

    def slopes(self, model: Model, steps: Values, nudge: float = _NUDGE) -> tuple[Values, Values]:
        """The model's values, and their change for a step of each figure, as [runs, figures]."""
        # Downwards at the upper end, where a habit may not go on.
        signs = [
            -1 if each.value(step + nudge) > each.high else 1 for each, step in zip(self.figures, steps, strict=True)
        ]
        nudges = nudge * np.array(signs, float)
        moves = np.zeros((max(self._turns, default=-1) + 2, len(steps)))
        moves[self._turns + 1, np.arange(len(steps))] = nudges
        found = self.evaluate(model, steps + moves)
        return found[0], (found[self._turns + 1] - found[0]).T * np.array(self.applies).T / nudges

    @functools.cached_property
    def _turns(self) -> Values:
        """For each figure, the evaluation in which it is nudged. Figures that apply to different runs share one."""
        taken: list[Values] = []
        turns = []
        for applies in self.applies:
            turns.append(next((turn for turn, runs in enumerate(taken) if not (runs & applies).any()), len(taken)))
            taken[turns[-1] : turns[-1] + 1] = [applies | taken[turns[-1]] if turns[-1] < len(taken) else applies]
        return np.array(turns, int)
