"""Between rows, which the code passes around, and DataFrames, which do the joins and groups."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from meshsweep.spec.run import Row
from meshsweep.spec.tables.columns import COLUMNS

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
