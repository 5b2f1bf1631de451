"""Rows as the text of a table's cells."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from meshsweep.spec.run import Row


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    is_numeric: Sequence[bool]
    cells: Sequence[Sequence[str]]
    rows: Sequence[Row] = ()  # the rows that the cells came from


def words(value: Any) -> str:
    """Four significant digits, for reading. Files have full precision."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if math.isfinite(value) and abs(value) >= 1000 else f"{value:.4g}"


def table_of(rows: Sequence[Row], columns: Iterable[str]) -> Table:
    """The rows as text, without the columns that are empty throughout."""
    samples = {name: next((row[name] for row in rows if row.get(name) not in (None, "")), None) for name in columns}
    kept = [name for name, sample in samples.items() if sample is not None]
    is_numeric = [type(samples[name]) in (int, float) for name in kept]
    return Table(kept, is_numeric, [[words(row.get(name)) for name in kept] for row in rows], rows)
