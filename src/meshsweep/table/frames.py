"""Between rows, which the code passes around, and DataFrames, which do the joins and groups."""

import csv
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from meshsweep.errors import InputError
from meshsweep.spec.run import Row
from meshsweep.spec.tables.columns import COLUMNS
from meshsweep.spec.tables.csv_files import typed_row

# These allow an empty cell without turning a count into a float.
_DTYPES: dict[type, Any] = {int: "Int64", float: "float64", bool: "boolean", str: "str"}


def to_frame(rows: Iterable[Row], columns: Iterable[str], types: Mapping[str, type] = COLUMNS) -> pd.DataFrame:
    """A column that holds something other than its type, such as a mistyped cell, is left as it is."""
    rows = list(rows)
    series = {}
    for name in columns:
        values = [None if (value := row.get(name)) == "" else value for row in rows]
        kind = types.get(name)
        allowed = {kind, type(None), *([int] if kind is float else [])}
        series[name] = pd.Series(values, dtype=_DTYPES[kind] if kind and set(map(type, values)) <= allowed else None)
    return pd.DataFrame(series)


def records(frame: pd.DataFrame) -> list[Row]:
    return [{str(name): value for name, value in row.items()} for row in frame.to_dict("records")]


def grouped(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    """The rows that agree in these columns, empty cells included, in the order in which they first appear."""
    rows = list(rows)
    return by_key(rows, [tuple(map(row.get, columns)) for row in rows])


def by_key(rows: Sequence[Row], keys: Sequence[object]) -> list[list[Row]]:
    """As `grouped`, with a key for each row."""
    groups = pd.Series(list(rows), dtype=object).groupby(key_numbers(keys))
    return groups.agg(list).tolist()


def key_numbers(keys: Sequence[object]) -> Any:
    """0 for the first key and those equal to it, 1 for the next, and so on."""
    return pd.factorize(pd.Series(list(keys), dtype=object), use_na_sentinel=False)[0]


def _read_lines(path: Path, count: int | None) -> list[list[str]]:
    text = path.read_text(encoding="utf-8", errors="replace")
    lines = list(csv.reader(io.StringIO(text)))
    is_whole = text.endswith("\n") and len(set(map(len, lines))) == 1 and count in (None, len(lines) - 1)
    if not is_whole:
        raise InputError(f"{path}: the file is damaged; delete it, and the workflow makes it again")
    return lines


def read_cells(paths: Iterable[Path | str], rows_in_each: int | None = None) -> pd.DataFrame:
    """Our own CSV files below each other. Cells stay text, so that a join changes no digit and keeps a `nan`."""
    # pandas takes a millisecond to open a file, and a sweep has thousands of one row each.
    tables = [_read_lines(Path(path), rows_in_each) for path in paths]
    frames = [
        pd.DataFrame([row for table in alike for row in table[1:]], columns=header, dtype=object)
        for header, alike in itertools.groupby(tables, key=lambda table: table[0])
    ]
    cells = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return cells.mask(cells == "")


def typed_rows(cells: pd.DataFrame) -> list[Row]:
    names = list(cells.columns)
    return [typed_row(dict(zip(names, row, strict=True))) for row in cells.fillna("").to_numpy().tolist()]
