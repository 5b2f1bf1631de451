"""The run table of a sweep, finished or not."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from meshsweep.files import write_atomic
from meshsweep.results.attempt import CONFIG_FILE
from meshsweep.results.outcome import outcome
from meshsweep.results.parity import with_parity
from meshsweep.results.tree import Tree
from meshsweep.spec.job import read_run
from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.columns import RESULT
from meshsweep.spec.tables.csv_files import write_run_table
from meshsweep.table.frames import grouped, read_cells, typed_rows

if TYPE_CHECKING:
    from meshsweep.spec.settings.config import Config

_RUN_KEY = ["experiment", "run_name"]
Paths = Iterable[Path | str]


def read_results(plans: Paths, results: Paths, parities: Paths = (), **where: object) -> dict[Run, Row]:
    """The planned runs that have the values of `where`, joined with their result.csv and their parity."""
    planned = read_cells(plans)
    for column, value in where.items():
        planned = planned[planned[column] == str(value)]
    results = [*map(Path, results)]
    # The plan has today's labels, and a result has those of the day on which it was measured.
    measured = read_cells(results, rows_in_each=1).filter(["run_name", "system", *RESULT])
    measured["experiment"] = [path.parents[2].name for path in results]
    joined = pd.concat([planned, measured, read_cells(parities)]).groupby(_RUN_KEY, sort=False).last()
    rows = typed_rows(planned[_RUN_KEY].join(joined, on=_RUN_KEY))
    return {Run.from_row(row): row for row in rows}


def collect(tree: Tree, config: "Config", planned: Mapping[Run, Row]) -> dict[Run, Row]:
    """As `read_results`, but from the runs' folders as they are now, so also while jobs run."""
    results = {run: row if "status" in row else row | outcome(tree, run, config.system) for run, row in planned.items()}
    return with_parity(results, config.verified_experiments, tree.root)


def fastest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -(row.get("tok/s/gpu") or 0))


def in_summary_order(rows: Iterable[Row], config: "Config") -> list[Row]:
    """By experiment and GPU count, the fastest first."""
    place = {name: index for index, name in enumerate(config.experiments)}
    return sorted(fastest_first(rows), key=lambda row: (place.get(row["experiment"], len(place)), row["gpus"]))


def concatenate(summaries: Paths, path: Path) -> int:
    """Gives the number of rows."""
    cells = read_cells(summaries)
    write_atomic(path, cells.to_csv(index=False, lineterminator="\n"))
    return len(cells)


def results_of(tree: Tree) -> dict[Run, Row]:
    return collect(tree, tree.read_config(), tree.read_plan())


def all_results_of(tree: Tree) -> dict[Run, Row]:
    """With the runs that only earlier configs planned."""
    config = tree.read_config()
    results = collect(tree, config, tree.read_plan())
    planned = {tree.root / run.folder for run in results}
    for folder in tree.job_folders():
        if folder not in planned and folder.parent.name.endswith("_GPUS"):
            run = read_run(folder / CONFIG_FILE)
            results[run] = run.to_row() | outcome(tree, run, config.system)
    return results


def write_summaries(tree: Tree, rows: list[Row]) -> None:
    for group in grouped(rows, "experiment", "gpus"):
        write_run_table(tree.gpu_summary(group[0]["experiment"], group[0]["gpus"]), group)
    write_run_table(tree.summary, rows)
