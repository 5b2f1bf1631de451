"""Least squares under Cauchy's loss, with a pull towards the start.

The model's slopes cost far more than anything else here. So each set of them is used to solve the linearized problem
to its end, where SciPy's solvers would take a single step.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from meshsweep.predict.figures import Figure
from meshsweep.spec.models.operations import Values

# Errors beyond this are outliers, and pull ever less.
TYPICAL_ERROR = 0.05
_LEAST_ERROR, _ENOUGH_RUNS = 0.02, 6
_MOST_STEPS = 6
_ROUNDS, _REWEIGHTINGS, _DAMPINGS = 30, 8, 6
_blas = functools.cache(ThreadpoolController)


@dataclass(frozen=True)
class RobustFit:
    figures: Sequence[Figure]
    errors: Callable[[Values], Values]  # from a step for each figure
    slopes: Callable[[Values], Values]  # of the errors, as [errors, figures]
    weights: Values

    @functools.cached_property
    def _ends(self) -> Values:
        ends = [(each.step_to(each.low), each.step_to(each.high)) for each in self.figures]
        return np.clip(ends, -_MOST_STEPS, _MOST_STEPS).reshape(-1, 2).T

    def _loss(self, steps: Values, errors: Values, typical: float, pull: float) -> float:
        return float(pull**2 * steps @ steps + typical**2 * self.weights**2 @ np.log1p((errors / typical) ** 2))

    def _linear_best(
        self, start: Values, errors: Values, slopes: Values, typical: float, pull: float, damping: float
    ) -> Values:
        """Solves the linearized problem by reweighting. A figure that presses against its bound stays there."""
        steps, (low, high) = start, self._ends
        for _ in range(_REWEIGHTINGS):
            left = errors + slopes @ (steps - start)
            weighted = slopes.T * (self.weights**2 / (1 + (left / typical) ** 2))
            downhill = -(weighted @ left + pull**2 * (steps + damping * (steps - start)))
            is_free = np.where(downhill > 0, steps < high, steps > low)
            curvature = weighted[is_free] @ slopes[:, is_free] + pull**2 * (1 + damping) * np.eye(is_free.sum())
            move = np.zeros(len(steps))
            move[is_free] = np.linalg.solve(curvature, downhill[is_free])
            steps = np.clip(steps + move, low, high)
        return steps

    def _descend(self, steps: Values, typical: float, pull: float, tolerance: float) -> Values:
        """Levenberg and Marquardt's method: a move that makes the fit worse is tried again, shorter."""
        errors, damping = self.errors(steps), 1.0
        loss = self._loss(steps, errors, typical, pull)
        for _ in range(_ROUNDS):
            slopes, before = self.slopes(steps), loss
            for _ in range(_DAMPINGS):
                moved = self._linear_best(steps, errors, slopes, typical, pull, damping)
                if (found := self._loss(moved, left := self.errors(moved), typical, pull)) < loss:
                    steps, errors, loss, damping = moved, left, found, damping / 3
                    break
                damping = 6 * max(damping, 0.5)
            if before - loss <= tolerance * before:
                break
        return steps

    def solve(self, start: Values = None, tolerance: float = 5e-3) -> tuple[Values, float]:
        """The steps that fit best, and their log-likelihood. `start` is the solution of a like problem."""
        # On matrices as small as these, further threads only spin, on every core of a login node.
        with _blas().limit(limits=1):
            if start is None:
                # From far away every run would look like an outlier, so the first pass is lenient.
                start = self._descend(np.zeros(len(self.figures)), 10 * TYPICAL_ERROR, TYPICAL_ERROR, 10 * tolerance)
            # Where even that leaves large errors, each run says less. A few runs can be met by chance.
            left = np.abs(self.errors(start))
            typical = max(float(np.quantile(left, 0.4)), _LEAST_ERROR if len(left) >= _ENOUGH_RUNS else TYPICAL_ERROR)
            steps = self._descend(start, typical, typical, tolerance)
        return self._scored(steps)

    def solve_for_error(self, error: float) -> tuple[Values, float]:
        """As `solve`, but each run is assumed to be off by about `error`, and only a gross error is an outlier."""
        with _blas().limit(limits=1):
            return self._scored(self._descend(np.zeros(len(self.figures)), 3 * TYPICAL_ERROR, error, 5e-3))

    def _scored(self, steps: Values) -> tuple[Values, float]:
        return steps, -self._loss(steps, self.errors(steps), TYPICAL_ERROR, TYPICAL_ERROR) / 2 / TYPICAL_ERROR**2
