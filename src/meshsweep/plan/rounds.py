"""Which runs come next, as a pure function of the candidates and the results so far."""

from collections.abc import Mapping, Sequence

from meshsweep.plan.fallback import fallbacks
from meshsweep.plan.validity import rules_for
from meshsweep.spec.config import Config
from meshsweep.spec.run import Row, Run


def next_round(config: Config, candidates: Sequence[Run], results: Mapping[Run, Row]) -> dict[Run, Row]:
    """New runs, with any columns that say why they were chosen. The sweep ends with an empty round."""
    chosen: dict[Run, Row] = {}
    for name, experiment in config.experiments.items():
        own = {run: row for run, row in results.items() if run.experiment == name}
        untried = [run for run in candidates if run.experiment == name and run not in own]
        if untried:
            chosen |= {run: {} for run in untried}
        elif experiment.fallback:
            chosen |= fallbacks(own, rules_for(experiment, config.system.device))
    return dict(sorted(chosen.items(), key=lambda item: item[0].layout.gpus))
