"""Choosing among the untried layouts of one contest."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from meshsweep.plan.pruning import MemoryProofs
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.habits import habits_of
from meshsweep.predict.prediction import as_trained, why_unpredictable
from meshsweep.search.belief import NOISE, Belief
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System

# A layout counts as a winner if it is faster by this much.
WINNING_MARGIN = 0.02
_SHORTLIST = 60
_SHORTLIST_OVER_ALL = 6000
SURELY_NOT = 0.002
_NO_SAVING = 0.1

# The GPU-hours that trying a run is expected to take, from its step time and its chance of fitting.
Cost = Callable[[Run, float, float], float]


@dataclass(frozen=True)
class Prospect:
    run: Run
    step_time_s: float
    chance_of_fitting: float  # as a training, whose router does not balance the experts
    chance_of_winning: float  # of fitting and beating the best so far


def per_token(run: Run, time_s: Values) -> Values:
    return np.log(time_s / run.tokens_per_step)


def _expected_gain(best: float, mean: Values, deviation: Values) -> Values:
    z = (best - mean) / deviation
    return deviation * (z * scipy.special.ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))


def _in_order(
    runs: Sequence[Run],
    mean: Values,
    covariance: Values,
    fits: Values,
    best: float | None,
    count: int,
    cost_of: Cost | None,
) -> list[Prospect]:
    """Picks runs by expected improvement per cost. Each is assumed to turn out as predicted, so the next differs."""
    sizes = np.log([run.tokens_per_step for run in runs])
    mean, deviation = mean - sizes, np.sqrt(np.maximum(np.diag(covariance), 1e-8))
    wins = fits if best is None else fits * scipy.special.ndtr((best - WINNING_MARGIN - mean) / deviation)
    # With no result yet, anything that fits is a gain.
    bar = best if best is not None else float(np.min(mean - np.log(np.maximum(fits, 1e-300)))) + 0.3
    log_costs = np.log(list(map(cost_of, runs, np.exp(mean + sizes), fits))) if cost_of else 0.0
    chosen: list[int] = []
    # A choice lowers the bar only if it fits, so there are several bars, each with its chance.
    bars = {bar: 1.0}
    for _ in range(min(count, len(runs))):
        expected = sum(chance * _expected_gain(each, mean, deviation) for each, chance in bars.items())
        gain = np.log(np.maximum(fits * expected, 1e-300)) - log_costs - 1e-3 * mean
        gain[chosen] = -np.inf
        index = int(gain.argmax())
        chosen.append(index)
        higher = {each: chance for each, chance in bars.items() if each > mean[index]}
        bars |= {each: chance * (1 - fits[index]) for each, chance in higher.items()}
        bars[mean[index]] = bars.get(mean[index], 0) + sum(higher.values()) * fits[index]
        covariance = covariance - np.outer(covariance[index], covariance[index]) / (covariance[index, index] + NOISE**2)
        deviation = np.sqrt(np.maximum(np.diag(covariance), 1e-8))
    return [Prospect(runs[i], float(np.exp(mean[i] + sizes[i])), float(fits[i]), float(wins[i])) for i in chosen]


def _without_twins(runs: Sequence[Run], others: Iterable[Run], system: System) -> list[Run]:
    """Drops each run that differs from another only in a setting that gains its trainer nothing there."""

    @functools.cache
    def is_selective_idle(trainer: str, has_modules: bool) -> bool:
        habits = habits_of(trainer, system)
        savings = (
            habits.selective_drops_activation,
            habits.selective_by_operation,
            habits.selective_by_module * has_modules,
        )
        return max(savings) < _NO_SAVING

    def plainer(run: Run) -> Layout | None:
        layout, has_modules = run.layout, bool(run.shape.num_experts or run.shape.kv_lora_rank)
        if (
            layout.recompute == "selective"
            and layout.attention == "flash"
            and not layout.recompute_modules
            and is_selective_idle(run.trainer, has_modules)
        ):
            return replace(layout, recompute="none")
        if layout.pp_schedule == "gpipe" and layout.batch_accumulation_per_replica == 1:
            return replace(layout, pp_schedule="1f1b")
        return None

    twins = {index: layout for index, run in enumerate(runs) if (layout := plainer(run))}
    known = {(run.workload, run.layout) for run in (*runs, *others)} if twins else set()
    return [run for index, run in enumerate(runs) if index not in twins or (run.workload, twins[index]) not in known]


def _unlabelled(run: Run) -> Run:
    return replace(run, experiment="", model="", nnodes=1)


def prospects(
    belief: Belief,
    evidence: Evidence,
    untried: Iterable[Run],
    contest_of: Callable[[Run], Hashable],
    count: int,
    keeps_hopeless: bool = False,
    cost_of: Cost | None = None,
) -> dict[Hashable, list[Prospect]]:
    """For each contest, the `count` most promising runs. Those that surely will not fit come last, or not at all.

    Without `cost_of`, every run costs the same.
    """
    runs = [run for run in untried if not why_unpredictable(run)]
    if not runs:
        return {}
    proofs = MemoryProofs()
    for run in evidence.out_of_memory:
        proofs.add(_unlabelled(run))
    bests: dict[Hashable, float] = {}
    # Another trainer's speed is no bar for these runs to clear.
    trainers = {run.trainer for run in runs}
    for run, time_s in (pair for pair in evidence.times_s if pair[0].trainer in trainers):
        bests[contest_of(run)] = min(bests.get(contest_of(run), np.inf), per_token(run, time_s))
    times_s, fits = belief.outlook(runs)
    members: dict[Hashable, list[int]] = {}
    for index, run in enumerate(runs):
        members.setdefault(contest_of(run), []).append(index)
    ranking = np.log(times_s / [run.tokens_per_step for run in runs]) - np.log(np.maximum(fits, 1e-300)) / 4
    length = max(2 * count, min(_SHORTLIST, max(10, _SHORTLIST_OVER_ALL // len(members))))
    tried: dict[Hashable, list[Run]] = {}
    for run in (*evidence.that_fit, *evidence.out_of_memory):
        tried.setdefault(contest_of(run), []).append(run)
    shortlists = {}
    for contest, indices in members.items():
        order = np.array(indices)[np.argsort(ranking[indices], kind="stable")[:length]]
        shortlists[contest] = _without_twins([runs[i] for i in order], tried.get(contest, ()), belief.system)
    listed = [run for shortlist in shortlists.values() for run in shortlist]
    chances = dict(
        zip(map(id, listed), belief.chances([*map(as_trained, listed)]).tolist() if listed else [], strict=True)
    )
    chances |= {id(run): 0.0 for run in listed if proofs.against(_unlabelled(run))}
    hopeful = {
        contest: kept
        for contest, shortlist in shortlists.items()
        if (kept := [run for run in shortlist if keeps_hopeless or chances[id(run)] > SURELY_NOT])
    }
    return {
        contest: _in_order(
            kept, *believed, np.array([chances[id(run)] for run in kept]), bests.get(contest), count, cost_of
        )
        for (contest, kept), believed in zip(hopeful.items(), belief.log_times(list(hopeful.values())), strict=True)
    }
