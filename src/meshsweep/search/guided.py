"""Guided search as a strategy for rounds."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from meshsweep.plan.estimate import STARTUP_S
from meshsweep.plan.fallback import ever_smaller, fallbacks
from meshsweep.plan.space import Space
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import why_unpredictable, with_predictions
from meshsweep.results.ranking import chance_as_exported, contests, is_recommendable
from meshsweep.search.belief import Belief
from meshsweep.search.choice import SURELY_NOT, Prospect, prospects
from meshsweep.search.remedies import why_nothing_fits
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Row, Run, contest_of
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.spec.soundness import LIKELY_TO_FIT
from meshsweep.spec.tables.measurements import TRIAL_STEPS

# Below this chance of beating the best, a layout is not worth a run.
WORTH_TRYING = 0.05
# Below this chance, two tied leaders are measured again first.
_WORTH_MORE_THAN_A_REPEAT = 0.25
_WORTH_A_TRIAL = 0.1
_REASONS_TO_LEAVE = ("the guided search chose likelier layouts", "the guided search's budget ran out before it")


def gpu_hours_of(run: Run, step_time_s: float, experiment: Experiment, system: System) -> float:
    return (STARTUP_S[system.device] + experiment.steps * step_time_s) * run.layout.gpus / 3600


def expected_gpu_hours(experiment: Experiment, system: System, run: Run, step_time_s: float, chance: float) -> float:
    """A run that is out of memory ends after its start. After a trial on one GPU, it does not even start."""
    whole = gpu_hours_of(run, step_time_s, experiment, system)
    if experiment.dry_run != "device" or run.layout.gpus == 1:
        return chance * whole + (1 - chance) * gpu_hours_of(run, 0, experiment, system)
    trial_s = STARTUP_S[system.device] + TRIAL_STEPS * step_time_s
    return trial_s * min(run.layout.pp, 3) / 3600 + chance * whole


def _is_spent(row: Row) -> bool:
    return row.get("status") != "skipped" and not row.get("imported")


def _has_completed(results: Mapping[Run, Row]) -> bool:
    return any(row.get("status") == "completed" for row in results.values())


def _is_worth_trying(prospect: Prospect, has_trials: bool) -> bool:
    """A trial settles the doubt about memory for little, so then what counts is the chance once it fits."""
    fitting = max(prospect.chance_of_fitting, _WORTH_A_TRIAL) if has_trials else 1
    return prospect.chance_of_winning / fitting >= WORTH_TRYING


def _tied_leaders(results: Mapping[Run, Row]) -> list[Prospect]:
    """The best two, if noise could have decided between them and they were measured only once."""
    found = contests(results.values())
    if not found or found[0].lead is None or found[0].is_clear:
        return []
    names = [row["run_name"] for row in found[0].ranking[:2]]
    leaders = [(replace(run, repeat=1), row) for run, row in results.items() if run.name in names]
    return [
        Prospect(run, row["step_time_s"], 1.0, 0.0)
        for run, row in leaders
        if run not in results and "step_time_s" in row
    ]


def without_risky(evidence: Evidence, results: Mapping[Run, Row]) -> Evidence:
    """The evidence without the times of runs whose training may not fit, since a winner need not beat those."""
    risky = {run for run, row in results.items() if chance_as_exported(row) < LIKELY_TO_FIT}
    return replace(evidence, times_s=[pair for pair in evidence.times_s if pair[0] not in risky])


def _as_prospects(runs: Sequence[Run], belief: Belief) -> list[Prospect]:
    """Prospects for runs that are to be measured whatever their chance of winning."""
    if not (runs := [run for run in runs if not why_unpredictable(run)]):
        return []
    return [Prospect(run, time_s, chance, 0.0) for run, time_s, chance in zip(runs, *belief.outlook(runs), strict=True)]


def _asked_first(experiment: Experiment, system: System, untried: Sequence[Run]) -> list[Run]:
    starts = {contest_of(run): run for run in untried} if experiment.first_layouts else {}
    return [
        run for start in starts.values() for run in Space.of(start, system, experiment).first_runs() if run in untried
    ]


def guided_round(
    experiment: Experiment,
    system: System,
    candidates: Sequence[Run],
    results: Mapping[Run, Row],
    known: Iterable[tuple[Run, Row]],
    rules: Sequence[Rule] = (),
) -> dict[Run, Row]:
    """`results` are the experiment's own, and `known` is all that there is to learn from.

    When nothing more is worth a run, the untried candidates come back as `skipped`.
    """
    budget, untried = experiment.budget, [run for run in candidates if run not in results]
    if any(row.get("evidence") in _REASONS_TO_LEAVE for row in results.values()):
        return {}
    evidence = Evidence.of(known)
    belief = Belief(system, evidence)
    results = with_predictions(results, belief.system) if any(run.layout.ep > 1 for run in results) else results
    by_contest: dict[Hashable, dict[Run, Row]] = {contest_of(run): {} for run in candidates}
    for run, row in results.items():
        by_contest.setdefault(contest_of(run), {})[run] = row
    planned = set(candidates)
    retried = fallbacks(results, rules, system) if experiment.fallback else {}
    smaller = {run: row for run, row in retried.items() if run not in planned}
    untried += smaller
    # Against a budget of runs, one that is out of memory costs as much as any other, unless a trial stops it.
    has_trials = experiment.dry_run == "device"
    cost_of = functools.partial(expected_gpu_hours, experiment, system) if budget.gpu_hours or has_trials else None
    choose = functools.partial(
        prospects,
        belief,
        without_risky(evidence, results),
        contest_of=contest_of,
        count=budget.runs_per_round,
        cost_of=cost_of,
    )
    found = choose(untried)
    # A shortlist has better ways to save memory, so there a fallback is only one more candidate.
    owed = {} if experiment.all_axes else choose(list(smaller))
    if experiment.fallback:
        # Where nothing can fit, the search skips the runs that would only show that, and goes to their fallbacks.
        stuck = {key for key, rows in by_contest.items() if key not in found and not _has_completed(rows)}
        for origin in (run for run in untried if contest_of(run) in stuck):
            chain = (run for run in ever_smaller(origin, rules) if run not in results and run not in planned)
            smaller = {run: {"fallback_of": origin.name} for run in chain} | smaller
        found |= choose([run for run in smaller if contest_of(run) in stuck])
    first = _as_prospects(_asked_first(experiment, system, untried), belief)
    # The smallest count goes first: its runs are the cheapest, and the others start from what they show.
    smallest = min(run.layout.gpus for run in candidates)
    is_opening = not any(map(_is_spent, results.values())) and any(
        best_picks[0].run.layout.gpus == smallest for best_picks in found.values()
    )

    wanted: list[tuple[int, Prospect]] = []
    for contest, contest_results in by_contest.items():
        picks = [prospect for prospect in found.get(contest, []) if _is_worth_trying(prospect, has_trials)]
        if not any(map(is_recommendable, contest_results.values())):
            picks = found.get(contest, [])
        elif not picks or picks[0].chance_of_winning < _WORTH_MORE_THAN_A_REPEAT:
            picks = _tied_leaders(contest_results) or picks
        picks = [pick for pick in first if contest_of(pick.run) == contest] or picks
        # The user asked for fallbacks, so the search ends without one only if it surely cannot win.
        picks = picks or [pick for pick in owed.get(contest, []) if pick.chance_of_winning > SURELY_NOT]
        spent = sum(map(_is_spent, contest_results.values()))
        wanted += [
            (spent + place, pick)
            for place, pick in enumerate(picks)
            if spent + place < budget.most_runs and not (is_opening and pick.run.layout.gpus > smallest)
        ]

    hours_left = (budget.gpu_hours or float("inf")) - sum(
        row.get("gpu_hours", 0.0) for row in results.values() if not row.get("imported")
    )
    chosen: dict[Run, Row] = {}
    # Every contest gets its first run before any gets its second.
    for _, pick in sorted(wanted, key=lambda pair: (pair[0], pair[1].run.layout.gpus)):
        hours = gpu_hours_of(pick.run, pick.step_time_s, experiment, system)
        if hours <= hours_left:
            chosen[pick.run], hours_left = dict(smaller.get(pick.run, {})), hours_left - hours
    if chosen:
        return chosen
    promising = {
        prospect.run
        for best_picks in found.values()
        for prospect in best_picks
        if prospect.chance_of_winning >= WORTH_TRYING
    }
    reasons = {run: _REASONS_TO_LEAVE[run in promising] for run in untried}
    for contest, contest_results in by_contest.items():
        if contest not in found and not _has_completed(contest_results):
            members = [run for run in candidates if contest_of(run) == contest and not why_unpredictable(run)]
            if system.memory_gib and (left := reasons.keys() & members):
                reasons |= dict.fromkeys(left, why_nothing_fits(members, belief.system, experiment))
    return {run: {"status": "skipped", "evidence": reason} | smaller.get(run, {}) for run, reason in reasons.items()}
