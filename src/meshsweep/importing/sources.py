"""Telling what kind of results a path holds."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.importing import bench_cluster, nanotron_csv
from meshsweep.importing.logs import read_log
from meshsweep.parse.run_table import completed, read_run_table
from meshsweep.parse.spreadsheet import find_header, read_csv_text
from meshsweep.spec.columns import COLUMNS
from meshsweep.spec.run import Row
from meshsweep.spec.system import System
from meshsweep.sweep.summary import results_of
from meshsweep.sweep.tree import Tree

_TABLE_SUFFIXES = (".csv", ".tsv")
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt")
Fail = Callable[[InputError], None]


def _suffix(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).suffix.lower()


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
    rows = results_of(tree).values()
    return [{name: value for name, value in row.items() if value not in (None, "")} for row in rows]


def _read_folder(root: Path, fail: Fail) -> Iterator[tuple[Path, Row]]:
    seen, summaries = set(), []
    for place, folders, names in os.walk(root):
        folder = Path(place)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "network_bench")
        readers: dict[Path, Callable[[Path], list[Row]]] = {}
        if Tree(folder).config.exists() and Tree(folder).plan.exists():
            folders[:], readers = [], {folder: lambda own: _measured_in(Tree(own))}
        elif "status.txt" in names:
            folders[:], readers = [], {folder: lambda own: [bench_cluster.read_run_folder(own)]}
        else:
            summaries += [folder / name for name in sorted(names) if "summary" in name and name.endswith(".csv")]
            logs = [folder / name for name in sorted(names) if _suffix(Path(name)) in _LOG_SUFFIXES]
            readers = dict.fromkeys(logs, lambda log: list(filter(None, [read_log(log)])))
        for path, read in readers.items():
            for row in _rows_or_none(path, read, fail):
                seen.add((row.get("model"), row.get("run_name")))
                yield path, row
    # A summary repeats its runs, so it counts only for those whose folders are gone.
    for path in reversed(summaries):
        rows = [
            row for row in _rows_or_none(path, _read_table, fail) if (row.get("model"), row.get("run_name")) not in seen
        ]
        seen |= {(row.get("model"), row.get("run_name")) for row in rows}
        yield from ((path, row) for row in rows)


def _rows_or_none(path: Path, read: Callable[[Path], list[Row]], fail: Fail) -> list[Row]:
    try:
        return read(path)
    except InputError as error:
        fail(error)
        return []


def import_rows(path: Path, system: System | None, fail: Fail) -> list[Row]:
    if path.is_dir():
        found = list(_read_folder(path, fail))
        if not found:
            fail(InputError(f"{path}: the folder holds no results tree, no summary and no training log"))
    else:
        found = [(path, row) for row in _rows_or_none(path, _read_file, fail)]
    rows = []
    for source, row in found:
        if system and row.get("peak_source") == "imported" and "peak_tflops" in row:
            row = {name: value for name, value in row.items() if name not in ("peak_tflops", "peak_source")}
        labels = {"imported": True, "source": row.get("source") or str(source)}
        rows.append(({"system": system.name} if system else {}) | completed(row, system) | labels)
    return rows


def raise_it(error: InputError) -> None:
    raise error
