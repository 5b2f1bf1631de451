"""Learning a trainer's habits of memory, and the device's overheads, from verdicts and measured peaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meshsweep.files import GIB
from meshsweep.predict.censored import Posterior, posterior
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.figures import Adjustable, Figure, habit_figures, with_figures
from meshsweep.predict.habits import with_habits
from meshsweep.predict.machine import Machine, is_cpu, tuning_of
from meshsweep.predict.memory import fit_chance, peak_bytes, used_bytes
from meshsweep.predict.prediction import machine_for
from meshsweep.predict.runs import Runs, as_arrays
from meshsweep.spec.habits import HABIT_TABLE
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System

_FITTED, _PEAK, _FAILED = -1, 0, 1
# The chance that an observation means nothing. A run can be out of memory for a neighbour's fault, and a log may give
# another rank's peak. A completed run is proof.
_OUTLIERS = {_FITTED: 1e-9, _PEAK: 0.03, _FAILED: 0.01}
# What no habit explains, as a share of the memory. The evidence chooses among these, and starts from the second.
_NOISES = (0.01, 0.02, 0.04, 0.08)
# An allocator that has room reserves more than it needs.
_RESERVED_NOISE = 3
_OVERHEAD_LEEWAY = {"reserved_gib": 1.5, "fragmentation": 0.1}
_ROUNDS = 4
_NUDGE = 0.05
# Bounds the time that a fit takes.
_MAX_OBSERVATIONS = 1500
# The next model or layout is further from the evidence than its runs are from each other.
_EXTRAPOLATION = 1.25


@dataclass(frozen=True)
class _Observations:
    runs: list[Run]
    signs: Values
    limits_bytes: Values  # the device's capacity, or the measured peak
    is_reserved: Values

    @staticmethod
    def of(system: System, evidence: Evidence) -> "_Observations":
        found = [(peak.run, _PEAK, peak.gib, peak.is_reserved) for peak in evidence.peaks]
        if system.memory_gib:
            verdicts = ((_FITTED, evidence.that_fit), (_FAILED, evidence.out_of_memory))
            found += [(run, sign, system.memory_gib, False) for sign, runs in verdicts for run in runs]
        found = found[:: -(-len(found) // _MAX_OBSERVATIONS) or 1]
        signs, limits_gib, is_reserved = (np.array([each[column] for each in found]) for column in (1, 2, 3))
        return _Observations([each[0] for each in found], signs, limits_gib * GIB, is_reserved)

    def excess(self, runs: Runs, machine: Machine) -> Values:
        """The logarithm of the predicted bytes over the limit."""
        peak = peak_bytes(runs, machine)
        used = used_bytes(peak, machine, runs)
        reserved = used - machine.tuning.reserved_gib * GIB
        measured = np.where(self.is_reserved, reserved, sum(peak.values()))
        return np.log(np.where(self.signs == _PEAK, measured, used) / self.limits_bytes)

    def regress(self, slopes: Values, offsets: Values, noise: float) -> Posterior:
        outliers = np.select([self.signs == sign for sign in _OUTLIERS], list(_OUTLIERS.values()))
        return posterior(slopes, offsets, self.signs, noise * np.where(self.is_reserved, _RESERVED_NOISE, 1), outliers)


def _figures(system: System, trainers: Sequence[str]) -> list[Figure]:
    overheads = {} if is_cpu(system) else _OVERHEAD_LEEWAY
    figures = [Figure(name, getattr(tuning_of(system), name), leeway, False) for name, leeway in overheads.items()]
    return figures + habit_figures(system, trainers, of_memory=True)


def _adjustable(system: System, runs: Sequence[Run], figures: Sequence[Figure]) -> Adjustable:
    return Adjustable.of(runs, as_arrays(runs, system), machine_for(system, runs), figures)


def _fullness(runs: Runs, machine: Machine) -> Values:
    return np.log(used_bytes(peak_bytes(runs, machine), machine, runs) / machine.capacity_bytes)


@dataclass(frozen=True)
class MemoryFit:
    system: System
    figures: Sequence[Figure] = ()
    covariance: Values = None  # of the figures' steps
    noise: float = _NOISES[1]
    score: float = 0.0

    def spread(self, runs: Sequence[Run]) -> tuple[Values, Values]:
        """For each run: the logarithm of the share of the device that it uses, and the doubt of that."""
        learned = {(figure.name, figure.trainer): index for index, figure in enumerate(self.figures)}
        figures = _figures(self.system, sorted({run.trainer for run in runs}))
        places = np.array([learned.get((figure.name, figure.trainer), -1) for figure in figures])
        covariance, known = np.eye(len(figures)), np.flatnonzero(places >= 0)
        for index in known:
            figures[index] = figures[index]._replace(leeway=self.figures[places[index]].leeway)
        if len(known):
            covariance[np.ix_(known, known)] = self.covariance[np.ix_(places[known], places[known])]
        fullness, slopes = _adjustable(self.system, runs, figures).slopes(_fullness, np.zeros(len(figures)), _NUDGE)
        return fullness, np.sqrt(((slopes @ covariance) * slopes).sum(1) + self.noise**2)

    def chances(self, runs: Sequence[Run]) -> Values:
        """Each run's chance of fitting, with more doubt for kinds of layout that the evidence says little about."""
        return fit_chance(*self.spread(runs)) if self.system.memory_gib else np.ones(len(runs))


def _settled(
    seen: _Observations, model: Adjustable, steps: Values, pinned: dict[int, float], noise: float
) -> tuple[Values, Values, Values]:
    """The likeliest steps, with the model's slopes and offsets there. A figure that leaves its range is pinned."""
    ends = np.array([(figure.step_to(figure.low), figure.step_to(figure.high)) for figure in model.figures])
    for _ in range(_ROUNDS):
        values, slopes = model.slopes(seen.excess, steps, _NUDGE)
        offsets, before = values - slopes @ steps, steps
        while True:
            is_free = ~np.isin(np.arange(len(steps)), list(pinned))
            steps = np.array([pinned.get(index, 0.0) for index in range(len(steps))])
            steps[is_free] = seen.regress(slopes[:, is_free], offsets + slopes @ steps, noise).mean
            inside = np.clip(steps, *ends.T)
            strayed = np.flatnonzero(np.abs(inside - steps) > 0.05)
            pinned.update({int(index): inside[index] for index in strayed})
            if not len(strayed):
                break
        steps = inside
        if np.abs(slopes @ (steps - before)).max() < 0.02:
            break
    return steps, slopes, offsets


def _real_values(figures: Sequence[Figure], steps: Values, covariance: Values) -> dict[int, float]:
    """Steps to the values that real trainers have, for the habits that the evidence puts near one."""
    found = {}
    for index, (figure, step) in enumerate(zip(figures, steps, strict=True)):
        choices = HABIT_TABLE[figure.name].choices if figure.trainer is not None else ()
        nearest = min(map(figure.step_to, choices), key=lambda choice: abs(choice - step), default=math.inf)
        deviation = math.sqrt(covariance[index, index])
        if abs(nearest - step) < (1.5 * deviation if deviation < 0.6 else 0.25):
            found[index] = nearest
    return found


def _admitting(system: System, completed: Sequence[Run]) -> System:
    """The system with its overheads, and then its tensors, scaled down until every completed run fits."""
    arrays, machine = as_arrays(completed, system), machine_for(system, completed)
    peak = peak_bytes(arrays, machine)
    tensors: Values = sum(peak.values())
    room = 0.998 * machine.capacity_bytes
    overheads = used_bytes(peak, machine, arrays) - tensors
    if np.all(tensors + overheads <= room):
        return system
    share = float(np.clip(((room - tensors) / np.maximum(overheads, 1)).min(), 0, 1))
    figures = _figures(system, sorted({run.trainer for run in completed}))
    changes = {figure: share for figure in figures if figure.trainer is None}
    for figure in (figure for figure in figures if figure.name == "memory_scale"):
        fullest = max(size for size, run in zip(tensors, completed, strict=True) if run.trainer == figure.trainer)
        changes[figure] = min(room / fullest, 1)
    return with_figures(system, list(changes), [each.step_to(each.start * factor) for each, factor in changes.items()])


def fit_memory(system: System, evidence: Evidence, learns_habits: bool = True) -> MemoryFit:
    seen = _Observations.of(system, evidence)
    trainers = sorted({run.trainer for run in seen.runs})
    figures = _figures(system, trainers if learns_habits else [])
    if not (seen.runs and figures):
        return MemoryFit(system)
    model = _adjustable(system, seen.runs, figures)
    steps, slopes, offsets = _settled(seen, model, np.zeros(len(figures)), {}, _NOISES[1])
    fits = {noise: seen.regress(slopes, offsets, noise) for noise in _NOISES}
    noise = max(fits, key=lambda noise: fits[noise].score - math.log(noise / _NOISES[1]) ** 2)
    if noise != _NOISES[1]:
        steps = _settled(seen, model, steps, {}, noise)[0]
    covariance = fits[noise].covariance
    steps, slopes, offsets = _settled(seen, model, steps, _real_values(figures, steps, covariance), noise)
    # What the evidence says nothing about is left unstated.
    is_told = (np.abs(steps) > 0.1) | (np.diag(covariance) < 0.8) | [figure.trainer is None for figure in figures]
    fitted = with_figures(system, model.only(is_told).figures, steps[is_told])
    if system.memory_gib and evidence.that_fit and learns_habits:
        fitted = _admitting(fitted, evidence.that_fit)
    score = seen.regress(slopes, offsets, noise).score
    doubts = _EXTRAPOLATION * np.sqrt(((slopes @ covariance) * slopes).sum(1) + noise**2)
    for trainer in trainers if learns_habits else ():
        doubt = np.median(doubts[[run.trainer == trainer for run in seen.runs]])
        fitted = with_habits(fitted, trainer, memory_doubt=round(float(doubt), 3))
    return MemoryFit(fitted, figures, covariance, noise, score)
