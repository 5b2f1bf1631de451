"""One step of the search, for people who launch their runs themselves."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import why_unpredictable
from meshsweep.search.belief import Belief
from meshsweep.search.choice import SURELY_NOT, prospects
from meshsweep.search.remedies import why_nothing_fits
from meshsweep.spec.run import Row, Run, contest_of
from meshsweep.spec.settings.system import System

_NOT_MEASURED = ("init", "skipped")
_BEYOND_DOUBT = 1e-4
# Finding what would help takes a search for each.
_EXPLAINED = 3


def _unlabelled_contest(run: Run) -> Hashable:
    """A table of measurements need not have the candidates' names for its experiments and models."""
    return contest_of(run, is_labelled=False)


def _cell(run: Run) -> Hashable:
    return run.model or run.shape, run.layout.gpus


class Suggestions(NamedTuple):
    indices: list[int]
    misfits: list[str]  # for each model and GPU count where nothing fits, what would help


def suggestions(
    candidates: Sequence[Run], measured: Sequence[tuple[Run, Row]], system: System, count: int
) -> Suggestions:
    """The indices of `count` candidates for each model and GPU count, the most promising first.

    Where a model has several sequence lengths or batches, they take turns, and the least measured goes first.
    Candidates that surely do not fit, and twins of others, are never given.
    """
    evidence = Evidence.of(measured)
    tried = {run.identity: run for run, row in measured if row.get("status") not in _NOT_MEASURED}
    untried: dict[object, int] = {}
    for index, run in enumerate(candidates):
        if (identity := run.identity) not in tried:
            untried.setdefault(identity, index)
    places = {id(candidates[index]): index for index in untried.values()}
    runs, belief = [candidates[index] for index in untried.values()], Belief(system, evidence)
    found = prospects(belief, evidence, runs, _unlabelled_contest, count, keeps_hopeless=True)
    runs_spent = Counter(map(_unlabelled_contest, tried.values()))
    has_fitted = set(map(_unlabelled_contest, evidence.that_fit))
    turns: dict[object, list[tuple[int, int]]] = {}
    hopeless: dict[object, Hashable] = {}  # one contest for each model and GPU count
    for contest, picks in found.items():
        # Until a run has fitted, a long shot is still no advice.
        least = _BEYOND_DOUBT if contest in has_fitted else SURELY_NOT
        possible = [pick for pick in picks if pick.chance_of_fitting > least]
        if picks and not possible and contest not in has_fitted:
            hopeless.setdefault(_cell(picks[0].run), contest)
        for turn, pick in enumerate(possible, runs_spent[contest]):
            turns.setdefault(_cell(pick.run), []).append((turn, places[id(pick.run)]))
    explained: dict[Hashable, list[Run]] = {contest: [] for contest in [*hopeless.values()][:_EXPLAINED]}
    for run in candidates if explained else ():
        if (contest := _unlabelled_contest(run)) in explained and not why_unpredictable(run):
            explained[contest].append(run)
    misfits = [why_nothing_fits(its_runs, belief.system) for its_runs in explained.values()]
    misfits += [f"nothing fits in {len(hopeless) - _EXPLAINED} more cases"] if len(hopeless) > _EXPLAINED else []
    return Suggestions([index for cell_turns in turns.values() for _, index in sorted(cell_turns)[:count]], misfits)
