"""Telling what kind of results a path holds."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.importing import bench_cluster, nanotron_csv
from meshsweep.importing.jobs import Supplied, is_job, read_job
from meshsweep.importing.logs import read_log
from meshsweep.results.summary import all_results_of
from meshsweep.results.tree import Tree
from meshsweep.spec.run import Row
from meshsweep.spec.settings.system import System
from meshsweep.spec.tables.columns import COLUMNS
from meshsweep.table.run_table import completed, read_run_table
from meshsweep.table.spreadsheet import find_header, read_csv_text

_TABLE_SUFFIXES = (".csv", ".tsv")
# PBS writes NAME.o123 and NAME.e123.
_LOG_SUFFIX = re.compile(r"\.(?:log|out|err|txt|[oe]\d+|ou|er)")
_STREAM = re.compile(r"\.(?:out|err|OU|ER|[oe](\d+))(?=(?:\.gz)?$)")
Fail = Callable[[InputError], None]
LeaveOut = Callable[[Path, str], None]


def _suffix(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).suffix.lower()


def is_run_table(path: Path) -> bool:
    """Whether it is a table in our own columns, and not in those of nanotron or bench_cluster."""
    if path.is_dir() or _suffix(path) not in _TABLE_SUFFIXES:
        return False
    text = read_csv_text(path)
    return all(find_header(text, old.TELLTALES)[0] < len(old.TELLTALES) for old in (nanotron_csv, bench_cluster))


def _read_table(path: Path) -> list[Row]:
    text = read_csv_text(path)
    for module, read in ((nanotron_csv, nanotron_csv.read_nanotron_csv), (bench_cluster, bench_cluster.read_summary)):
        if find_header(text, module.TELLTALES)[0] == len(module.TELLTALES):
            return read(path, text)
    sheet = read_run_table(path, text=text).checked()
    sheet.require("gpus" if "gpus" in sheet.columns else "dp")
    return sheet.rows


def _read_file(path: Path) -> list[Row]:
    if _suffix(path) in _TABLE_SUFFIXES:
        return _read_table(path)
    if row := read_log(path):
        return [row]
    if find_header(read_csv_text(path), list(COLUMNS))[0] > 3:
        return _read_table(path)
    raise InputError(f"{path}: neither a table of results, nor a log with a training step or a failure")


def _measured_in(tree: Tree) -> list[Row]:
    rows = all_results_of(tree).values()
    return [{name: value for name, value in row.items() if value not in (None, "")} for row in rows]


def _jobs(files: list[Path]) -> dict[Path, Path | None]:
    """Each job's log, with its standard error where that is a file of its own."""
    logs = [file for file in files if _LOG_SUFFIX.fullmatch(_suffix(file)) and file.is_file() and file.stat().st_size]
    by_job: dict[str, list[Path]] = {}
    for log in sorted(logs, key=lambda log: _suffix(log).startswith(".e")):
        by_job.setdefault(_STREAM.sub(r".\1", log.name), []).append(log)
    return dict(sorted((streams[0], streams[1] if len(streams) > 1 else None) for streams in by_job.values()))


def _read_job(log: Path, errors: Path | None) -> list[Row]:
    return list(filter(None, [read_log(log, errors)]))


def _why_unread(path: Path) -> str:
    if _suffix(path) in _TABLE_SUFFIXES:
        return "a table is read only when it is named itself"
    if _LOG_SUFFIX.fullmatch(_suffix(path)):
        return "it is empty, or a further copy of a job's log"
    return "its name is not a log's; name the file itself to read it"


def _read_folder(root: Path, fail: Fail, leave_out: LeaveOut) -> Iterator[tuple[Path, Row]]:
    seen, summaries = set(), []
    for place, folders, names in os.walk(root):
        folder = Path(place)
        passed_over = [name for name in sorted(folders) if name.startswith(".") or name == "network_bench"]
        folders[:] = sorted(set(folders) - set(passed_over))
        jobs: dict[Path, Path | None] = {}
        readers: dict[Path, Callable[[Path], list[Row]]] = {}
        if Tree(folder).config.exists() and Tree(folder).plan.exists():
            folders[:], readers = [], {folder: lambda found: _measured_in(Tree(found))}
        elif "status.txt" in names:
            folders[:], readers = [], {folder: lambda found: [bench_cluster.read_run_folder(found)]}
        else:
            summaries += [folder / name for name in sorted(names) if "summary" in name and name.endswith(".csv")]
            jobs = _jobs([folder / name for name in sorted(names)])
            readers = {log: functools.partial(_read_job, errors=errors) for log, errors in jobs.items()}
            for name in passed_over:
                leave_out(folder / name, "a hidden folder, or that of a network bench")
            for path in sorted({folder / name for name in names} - {*jobs, *jobs.values(), *summaries}):
                leave_out(path, _why_unread(path))
        for path, read in readers.items():
            failures: list[InputError] = []
            rows = _rows_or_none(path, read, failures.append)
            for failure in failures:
                fail(failure)
            for log in filter(None, (path, jobs[path])) if path in jobs and not (rows or failures) else ():
                leave_out(log, "it shows no training step and no failure")
            for row in rows:
                seen.add((row.get("model"), row.get("run_name")))
                yield path, row
    # A summary repeats its runs, so it counts only for those whose folders are gone.
    for path in reversed(summaries):
        rows = [
            row for row in _rows_or_none(path, _read_table, fail) if (row.get("model"), row.get("run_name")) not in seen
        ]
        if not rows:
            leave_out(path, "it adds no run")
        seen |= {(row.get("model"), row.get("run_name")) for row in rows}
        yield from ((path, row) for row in rows)


def _rows_or_none(path: Path, read: Callable[[Path], list[Row]], fail: Fail) -> list[Row]:
    try:
        return read(path)
    except InputError as error:
        fail(error)
        return []


def import_rows(
    path: Path,
    system: System | None,
    fail: Fail,
    leave_out: LeaveOut = lambda path, why: None,
    supplied: Supplied | None = None,
) -> list[Row]:
    """`leave_out` is told of each file in a folder that gives no row. `supplied` completes a job's files."""
    labels: Row = {"imported": True} | ({"system": system.name} if system else {})
    if is_job(path):
        return _rows_or_none(path, lambda job: [read_job(job, supplied or Supplied(), system).row | labels], fail)
    if path.is_dir():
        found = list(_read_folder(path, fail, leave_out))
        if not found:
            fail(InputError(f"{path}: the folder holds no results tree, no summary and no training log"))
    else:
        found = [(path, row) for row in _rows_or_none(path, _read_file, fail)]
    rows: list[Row] = []
    for source, row in found:
        if system and row.get("peak_source") == "imported" and "peak_tflops" in row:
            row = {name: value for name, value in row.items() if name not in ("peak_tflops", "peak_source")}
        labels = {"imported": True, "source": row.get("source") or str(source)}
        rows.append(({"system": system.name} if system else {}) | completed(row, system) | labels)
    return rows


def raise_it(error: InputError) -> None:
    raise error
