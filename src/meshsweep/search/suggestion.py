"""One step of the search, for people who launch their runs themselves."""

from collections.abc import Hashable, Sequence

from meshsweep.predict.evidence import Evidence
from meshsweep.search.belief import Belief
from meshsweep.search.choice import prospects
from meshsweep.spec.run import Row, Run
from meshsweep.spec.system import System

_NOT_MEASURED = ("init", "skipped")


def suggest(candidates: Sequence[Run], measured: Sequence[tuple[Run, Row]], system: System, count: int) -> list[int]:
    """The indices of `count` candidates for each model and GPU count, the most promising first."""
    evidence = Evidence.of(measured)
    tried = {run.identity for run, row in measured if row.get("status") not in _NOT_MEASURED}
    untried: dict[object, int] = {}
    for index, run in enumerate(candidates):
        if (identity := run.identity) not in tried:
            untried.setdefault((run.model, identity), index)
    places = {id(candidates[index]): index for index in untried.values()}

    def contest_of(run: Run) -> Hashable:
        return run.model or run.shape, run.layout.gpus

    runs = [candidates[index] for index in untried.values()]
    found = prospects(Belief(system, evidence), evidence, runs, contest_of, count, keeps_hopeless=True)
    return [places[id(prospect.run)] for own in found.values() for prospect in own]
