"""The run table of a sweep, finished or not."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from meshsweep.results.attempt import CONFIG_FILE
from meshsweep.results.outcome import outcome
from meshsweep.results.parity import with_parity
from meshsweep.results.tree import Tree
from meshsweep.spec.job import read_run
from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.columns import COLUMNS, RESULT
from meshsweep.spec.tables.csv_files import damaged, read_own_csv, write_run_table
from meshsweep.table.frames import grouped

if TYPE_CHECKING:
    from meshsweep.spec.settings.config import Config

Paths = Iterable[Path | str]


def read_results(plans: Paths, results: Paths, parities: Paths = (), **where: object) -> dict[Run, Row]:
    """The planned runs that have the values of `where`, joined with their result.csv and their parity."""
    rows = {_key(row): row for row in _read_all(plans) if all(str(row[name]) == str(where[name]) for name in where)}
    for path in map(Path, results):
        measured = read_own_csv(path, is_finished=True)
        if len(measured) != 1 or "run_name" not in measured[0]:
            raise damaged(path)
        # The plan has today's labels, and a result has those of the day on which it was measured.
        kept = {name: value for name, value in measured[0].items() if name == "system" or name in RESULT}
        rows.get((path.parents[2].name, measured[0]["run_name"]), {}).update(kept)
    for parity in _read_all(parities):
        rows.get(_key(parity), {}).update(parity)
    return {Run.from_row(row): row for row in rows.values()}


def _key(row: Row) -> tuple[str, str]:
    return row["experiment"], row["run_name"]


def _read_all(paths: Paths, types: Mapping[str, type] = COLUMNS) -> list[Row]:
    return [row for path in paths for row in read_own_csv(Path(path), types, is_finished=True)]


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
    rows = _read_all(summaries, types={})  # as text, so that no digit changes
    write_run_table(path, rows)
    return len(rows)


def results_of(tree: Tree) -> dict[Run, Row]:
    return collect(tree, tree.read_config(), tree.read_plan())


def all_results_of(tree: Tree) -> dict[Run, Row]:
    """As `results_of`, plus the runs that only earlier configs planned."""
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
