"""Reading a CSV file as people and spreadsheets save it."""

import functools
import io
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from meshsweep.errors import InputError, InputWarning
from meshsweep.files import MIB
from meshsweep.spec.run import Row
from meshsweep.spec.tables.csv_files import format_cell, unguarded
from meshsweep.streams import chunks
from meshsweep.table.cells import as_no_number, converter, decimal_mark, in_our_format
from meshsweep.text import decode

LIMIT_MIB = 256
_LINES_BEFORE_HEADER = 20
_OPEN_QUOTE = "a quote is left open, and takes in the rows below it; close it"
_FOOTERS = ("total", "totals", "grand total", "sum", "average")


@dataclass
class Sheet:
    path: Path
    columns: list[str]
    rows: list[Row]  # without their empty cells
    lines: list[int]
    problems: dict[int, str] = field(default_factory=dict)  # by index; such a row keeps its bad cell as text
    values: dict[str, set[Any]] = field(default_factory=dict)  # those that each column had when it was read

    def error(self, index: int, problem: object) -> InputError:
        return InputError(f"{self.path}: line {self.lines[index]}: {problem}")

    def checked(self) -> "Sheet":
        if self.problems:
            raise self.error(min(self.problems), self.problems[min(self.problems)])
        return self

    def require(self, *columns: str) -> None:
        if missing := [column for column in columns if column not in self.columns]:
            raise InputError(f"{self.path}: the column {missing[0]} is missing; add it")


def read_csv_text(path: Path) -> str:
    content = b""
    for chunk in chunks(path, 32 * MIB):
        content += chunk
        if len(content) > LIMIT_MIB * MIB:
            raise InputError(f"{path}: larger than the limit of {LIMIT_MIB} MiB for a table")
    text = decode(content, path)
    if "\0" in text[:4096]:
        kind = "a workbook" if content.startswith((b"PK", b"\xd0\xcf")) else "binary"
        raise InputError(f"{path}: the file is {kind}; save it as CSV")
    return text


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def find_header(text: str, known: Sequence[str]) -> tuple[int, int, str]:
    """The most known columns that one of the first lines holds, with that line's index and its delimiter."""
    names = set(map(_plain, known))
    lines = text[: MIB // 8].splitlines()[:_LINES_BEFORE_HEADER]
    scores = [
        (len(names & {_plain(cell.strip().strip('"')) for cell in line.split(delimiter)}), -index, delimiter)
        for index, line in enumerate(lines)
        for delimiter in ",;\t|"
    ]
    count, negated_index, delimiter = max(scores, default=(0, 0, ","))
    return count, -negated_index, delimiter


def read_sheet(
    path: Path, types: Mapping[str, type], text: str | None = None, passed_on: Collection[str] = ()
) -> Sheet:
    """Known columns are found in any letter case, and typed. Others are kept as text.

    The columns in `passed_on` stay text too, and are never a problem, but their numbers are put in our own format.
    """
    text = read_csv_text(path) if text is None else text
    count, skipped, delimiter = find_header(text, list(types))
    if count < 2:
        raise InputError(
            f"{path}: no header was found; the first line must name columns such as {', '.join(list(types)[:4])}"
        )
    cells, widths = _cells(path, text, skipped, delimiter)
    names = _column_names(path, [unguarded(name.strip()) for name in cells.iloc[0, : widths.iloc[0]]], types)
    cells = _rows_of_runs(path, cells.iloc[1:], cells.iloc[0], [types.get(name, str) for name in names])
    sheet = _typed_sheet(path, names, cells, types, passed_on, "," if delimiter == ";" else ".")
    counts, needed = widths[cells.index].to_numpy(), max(index for index, name in enumerate(names) if name) + 1
    is_wrong = _where(cells.iloc[:, len(names) :], str.strip).any(axis=1)
    if len(counts) and counts[-1] < needed:
        # A short last row was cut off, unless the file leaves out empty cells in other rows too.
        is_wrong[-1] = (len(counts) > 1 and counts[:-1].min() >= needed) or not text.endswith(("\n", "\r"))
    for index in np.flatnonzero(is_wrong).tolist():
        sheet.problems[index] = f"it has {counts[index]} cells, but the header has {len(names)}"
    return sheet


def _where(cells: pd.DataFrame, test: Any, kind: type = bool) -> Any:
    """`test` of every cell, as an array. It is called once for each text of a column."""
    columns: Iterable[Any] = (column.array for _, column in cells.items())
    found: list[Any] = [np.array([*map(test, each.categories.tolist())], kind)[each.codes] for each in columns]
    return np.array(found, kind).reshape(cells.shape[::-1]).T


def _cells(path: Path, text: str, skipped: int, delimiter: str) -> tuple[pd.DataFrame, "pd.Series[int]"]:
    """The text of every cell from the header on, and the number of cells in each row, by the line that ends the row."""
    lines = io.StringIO(text.replace("\0", "\N{REPLACEMENT CHARACTER}"), newline=None).readlines()[skipped:]
    marks = np.array([line.count(delimiter) for line in lines])
    options: dict[str, Any] = {"dtype": "category", "na_filter": False, "skipinitialspace": True, "low_memory": False}
    # The spare columns hold what is too much in a row.
    names = range(min(marks.max(), 2 * marks[0]) + 1)
    try:
        cells = pd.read_csv(io.StringIO("".join(lines)), sep=delimiter, names=names, skip_blank_lines=False, **options)
    except pd.errors.ParserError as error:
        is_open, row = "EOF" in str(error), re.search(r"(?:row|line) (\d+)", str(error))
        place = f"line {skipped + is_open + int(row[1])}: " if row else ""
        raise InputError(
            f"{path}: {place}{_OPEN_QUOTE if is_open else 'it has far more cells than the header'}"
        ) from None
    quoted = cells if '"' in text else cells.iloc[:, :0]
    breaks = _where(quoted, lambda cell: cell.count("\n"), int).sum(1)
    starts = np.arange(len(cells)) + np.cumsum(breaks) - breaks
    widths = np.add.reduceat(marks, starts) - _where(quoted, lambda cell: cell.count(delimiter), int).sum(1) + 1
    cells.index = pd.Index(skipped + starts + breaks + 1)
    # A quote that a later one closes takes in the rows between them. In a file of ours, a cell may hold such text.
    if breaks.any() and (
        skipped or (widths != widths[0]).any() or re.search(rf'[^"\n{delimiter}]"[^"\n{delimiter}]', "".join(lines))
    ):
        least = max(2, widths[0] - 2)
        swallows = _where(quoted, lambda cell: any(line.count(delimiter) >= least for line in cell.split("\n")[1:]))
        if swallows.any():
            raise InputError(f"{path}: line {skipped + starts[swallows.any(axis=1)][0] + 1}: {_OPEN_QUOTE}")
    return cells, pd.Series(widths, cells.index)


def sheet_of_frame(
    label: Path, frame: pd.DataFrame, types: Mapping[str, type], passed_on: Collection[str], keeps_every_row: bool
) -> Sheet:
    """Reads a DataFrame with the checks that a file gets. Messages call its first row line 2, as in its CSV."""
    # A column is often moved into the index, as by `groupby`.
    levels = zip(frame.index.names, known_names(frame.index.names, types), strict=True)
    missing = set(types) - set(known_names(frame.columns, types))
    frame = frame.reset_index([level for level, name in levels if name in missing])
    header = [str(name).strip() for name in frame.columns]
    names = _column_names(label, header, types)
    texts = [[*map(format_cell, row)] for row in frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]
    cells = pd.DataFrame(texts, range(2, len(texts) + 2), range(len(names)), "category")
    cells = cells if keeps_every_row else _rows_of_runs(label, cells, header, [types.get(name, str) for name in names])
    return _typed_sheet(label, names, cells, types, passed_on, ".")


def known_names(header: Iterable[object], types: Mapping[str, type]) -> list[str]:
    """The header with each known column in our own spelling."""
    canonical = {_plain(name): name for name in types}
    return [canonical.get(_plain(name), name) for name in map(str, header)]


def _column_names(path: Path, header: Sequence[str], types: Mapping[str, type]) -> list[str]:
    names = known_names(header, types)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: the column {twice[0]} is there twice; remove one")
    return names


def _places(column: Any) -> Iterator[tuple[str, list[int]]]:
    """Each text of a categorical column, with the rows that have it."""
    order, ends = np.argsort(column.codes, kind="stable").tolist(), np.bincount(column.codes).cumsum().tolist()
    texts = zip(column.categories.tolist(), [0, *ends], ends, strict=False)
    return ((text, order[start:end]) for text, start, end in texts if start < end)


def _typed_sheet(
    path: Path,
    names: Sequence[str],
    cells: pd.DataFrame,
    types: Mapping[str, type],
    passed_on: Collection[str],
    usual_mark: str,
) -> Sheet:
    """`usual_mark` is the decimal mark to assume where no number shows it. A bad cell stays text, and is a problem."""
    sheet = Sheet(path, [name for name in names if name], [{} for _ in cells.index], cells.index.tolist())
    numbers = [index for index, name in enumerate(names) if types.get(name) in (int, float)]
    mark = decimal_mark(cells.iloc[:200, numbers].to_numpy().ravel())
    for place, name in (entry for entry in enumerate(names) if entry[1]):
        convert = converter(types.get(name, str), mark or usual_mark, not mark and "tok" not in name)
        if name in passed_on and types[name] is not str:
            convert = functools.partial(in_our_format, convert, converter(types[name], ".", False))
        sheet.values[name] = set()
        for cell, indices in _places(cells[place].array):
            try:
                value = convert(str(cell).strip())
            except ValueError as error:
                value, problem = as_no_number(str(cell), error), f"{name}: expected {error}, not {str(cell)[:40]!r}"
                sheet.problems.update({index: problem for index in indices if index not in sheet.problems})
            sheet.values[name].add(value)
            for index in () if value is None else indices:
                sheet.rows[index][name] = value
    return sheet


def _rows_of_runs(path: Path, cells: pd.DataFrame, header: Iterable[str], kinds: Sequence[type]) -> pd.DataFrame:
    """The cells without empty rows, repeats of the header and rows of totals."""
    names = list(header)
    is_header = (cells[0] == names[0]).to_numpy(copy=True)
    if is_header.any():
        is_header[is_header] = (cells[is_header].iloc[:, : len(names)].to_numpy() == names).all(axis=1)
    cells = cells[_where(cells, str.strip).any(axis=1) & ~is_header]
    if not (has_footer := _where(cells, _is_footer).any(axis=1)).any():
        return cells
    labels = {line: next(filter(None, map(str.strip, row))) for line, *row in cells[has_footer].itertuples()}
    labels = {line: label for line, label in labels.items() if _is_footer(label)}
    others = cells.drop(list(labels)).to_numpy().tolist() if labels else []
    totals = [line for line in labels if others and _is_a_total(cells.loc[line].tolist(), others, kinds)]
    for line in totals:
        message = f"{path}: line {line}: the row {labels[line]!r} sums up others, and is left out"
        warnings.warn(message, InputWarning, stacklevel=3)
    return cells.drop(totals)


def _is_footer(cell: str) -> bool:
    return cell.strip().lower().rstrip(":") in _FOOTERS


def _is_a_total(cells: Sequence[Any], others: Sequence[Sequence[str]], kinds: Sequence[type]) -> bool:
    """An experiment may be named `total` too. A row of totals has no other text, and lacks sizes or has their sums."""
    filled = {index: cell.strip() for index, cell in enumerate(cells[: len(kinds)]) if cell.strip()}
    place, *rest = filled or [0]
    if any(re.search(r"[^\W\d_eE]", filled[index]) for index in rest):
        return False
    columns = list(zip(*others, strict=True))
    is_gap = (kind is int and i not in filled and all(map(str.strip, columns[i])) for i, kind in enumerate(kinds))
    counts = [index for index in rest if all(cell.isdecimal() for cell in columns[index])]
    are_sums = [filled[index] == str(sum(map(int, columns[index]))) for index in counts]
    return kinds[place] is not str or any(is_gap) or (len(others) > 1 and bool(counts) and all(are_sums))
