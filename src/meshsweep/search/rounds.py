"""Which runs come next, as a pure function of the candidates and the results so far."""

from collections.abc import Mapping, Sequence

from meshsweep.plan.fallback import fallbacks
from meshsweep.plan.longest import longest_round
from meshsweep.plan.validity import rules_for
from meshsweep.predict.prediction import on_system
from meshsweep.search.guided import guided_round
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.config import Config


def next_round(
    config: Config, candidates: Sequence[Run], results: Mapping[Run, Row], earlier: Sequence[tuple[Run, Row]] = ()
) -> dict[Run, Row]:
    """New runs, with any columns that say why they were chosen. The sweep ends with an empty round.

    `earlier` has results from outside the sweep, to learn from.
    """
    chosen: dict[Run, Row] = {}
    for name, experiment in config.experiments.items():
        measured = {run: row for run, row in results.items() if run.experiment == name}
        planned = [run for run in candidates if run.experiment == name]
        rules = rules_for(experiment, config.system.device, config.system)
        if experiment.search == "guided":
            known = known_results(on_system(results, config.system), earlier)
            chosen |= guided_round(experiment, config.system, planned, measured, known, rules)
        elif untried := [run for run in planned if run not in measured]:
            chosen |= {run: {} for run in untried}
        elif experiment.longest:
            chosen |= longest_round(experiment.longest, planned, measured, rules)
        elif experiment.fallback:
            chosen |= fallbacks(measured, rules, config.system)
    return dict(sorted(chosen.items(), key=lambda item: item[0].layout.gpus))


def known_results(results: Mapping[Run, Row], earlier: Sequence[tuple[Run, Row]]) -> list[tuple[Run, Row]]:
    """Each measurement once: an imported row of the sweep is among the earlier ones too."""
    taken = {run.identity for run, row in results.items() if row.get("imported")}
    return [*results.items(), *((run, row) for run, row in earlier if run.identity not in taken)]
