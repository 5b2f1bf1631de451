"""What follows from a sweep's results: a fitted system, predictions beside the measurements, and recommendations."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.plan.longest import write_limits
from meshsweep.predict.calibration import as_yaml, calibrate
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import on_system, with_predictions
from meshsweep.results.parity import write_parity
from meshsweep.results.summary import in_summary_order, results_of
from meshsweep.results.tree import Tree
from meshsweep.search.recommendation import RECOMMENDATION_COLUMNS, recommendations
from meshsweep.search.rounds import known_results
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.system import System
from meshsweep.spec.tables.csv_files import read_own_csv, to_csv
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS


def evidence_of(
    results: Mapping[Run, Row], earlier: Sequence[tuple[Run, Row]], network: Iterable[Path], system: System
) -> Evidence:
    """`network` has the tables of the network bench."""
    known = [(run, row) for run, row in known_results(on_system(results, system), earlier) if row.get("status")]
    return Evidence.of(known, [row for table in network for row in read_own_csv(table, NETWORK_COLUMNS)])


def write_fitted_system(path: Path, config: Config, evidence: Evidence) -> System:
    """Without a timed run, the file holds the system as it was described, and says so."""
    system = calibrate(config.system, evidence) if evidence.times_s else config.system
    remark = "" if evidence.times_s else "# Not calibrated: there is no completed run with a step time.\n"
    write_atomic(path, remark + as_yaml(system))
    return system


def write_recommendations(path: Path, config: Config, results: Mapping[Run, Row], evidence: Evidence) -> int:
    rows = recommendations(config, results, evidence)
    write_atomic(path, to_csv(rows, list(RECOMMENDATION_COLUMNS)))
    return len(rows)


def conclude(
    tree: Tree, config: Config, results: Mapping[Run, Row], earlier: Sequence[tuple[Run, Row]]
) -> dict[Run, Row]:
    """Writes what the workflow's last rules would, and gives the results with their predictions."""
    counts = sorted({run.layout.gpus for run in results}) if config.network_bench.enabled else []
    evidence = evidence_of(results, earlier, map(tree.network_table, counts), config.system)
    results = with_predictions(results, write_fitted_system(tree.fitted_system, config, evidence))
    write_recommendations(tree.recommendations, config, results, evidence)
    for name, experiment in config.experiments.items():
        of_experiment = {run: row for run, row in results.items() if run.experiment == name}
        if experiment.verify:
            write_parity(tree.parity(name), of_experiment, tree.root)
        if experiment.longest:
            write_limits(tree.limits(name), experiment, of_experiment)
    return results


def summary_rows(tree: Tree, earlier: Sequence[tuple[Run, Row]] = ()) -> list[Row]:
    """The summary as it stands. It also writes what follows from it."""
    config = tree.read_config()
    return in_summary_order(conclude(tree, config, results_of(tree), earlier).values(), config)
