"""Writing rows as CSV, and reading our own files back."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.spec.run import Row
from meshsweep.spec.tables.columns import COLUMNS, FORMAT_VERSION

# A spreadsheet would run such text as a formula. The apostrophe that guards it is dropped on reading.
_FORMULA = re.compile(r"'*(?:[=+@\t\r]|-(?![\d.]+(?:[eE][-+]?\d+)?$))")


def format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else str(value)


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def to_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], has_header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(format_cell, columns)] if has_header else [])
    writer.writerows([format_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def run_table_columns(rows: Sequence[Row]) -> list[str]:
    """Every column of the run table, then whatever others the rows have."""
    return list(COLUMNS | {column: str for row in rows for column in row if column not in COLUMNS})


def versioned(rows: Iterable[Row]) -> list[Row]:
    return [row | {"format_version": FORMAT_VERSION} for row in rows]


def write_run_table(path: Path, rows: Sequence[Row]) -> None:
    write_atomic(path, to_csv(versioned(rows), run_table_columns(rows)))


def append_rows(path: Path, rows: Sequence[Row], columns: Sequence[str]) -> None:
    """Appends rows, after dropping any last line that a killed process left half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as stream:
        stream.seek(0)
        whole = stream.read().rfind(b"\n") + 1
        stream.truncate(whole)
        stream.write(to_csv(rows, columns, has_header=not whole).encode())


def read_own_csv(path: Path, types: Mapping[str, type] = COLUMNS, is_finished: bool = False) -> list[Row]:
    """The rows of a file that meshsweep wrote, without their empty cells. A missing file has none.

    A file may end in half a line while it is being written. With `is_finished`, it must be there and whole.
    """
    try:
        with path.open(newline="", encoding="utf-8") as stream:
            lines = stream.readlines()
        is_cut = not lines or lines[-1][-1] not in "\r\n"
        header, *records = [*filter(None, csv.reader(lines[:-1] if is_cut else lines))] or [[]]
        if is_cut and is_finished:
            raise damaged(path)
        kinds = [types.get(name, str) for name in header]
        columns = (zip(header, kinds, cells, strict=is_finished or len(cells) > len(header)) for cells in records)
        return [{name: _typed(cell, kind) for name, kind, cell in row if cell} for row in columns]
    except FileNotFoundError:
        if is_finished:
            raise
        return []
    except (ValueError, csv.Error):
        raise damaged(path) from None


def damaged(path: Path) -> InputError:
    return InputError(f"{path}: the file is damaged; delete it, and the workflow makes it again")


def _typed(cell: str, kind: type) -> Any:
    return cell == "True" if kind is bool else unguarded(cell) if kind is str else kind(cell)
