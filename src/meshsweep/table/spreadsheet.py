"""Reading a CSV file as people and spreadsheets save it."""

import contextlib
import csv
import functools
import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshsweep.errors import InputError, InputWarning
from meshsweep.files import MIB
from meshsweep.spec.run import Row
from meshsweep.spec.tables.csv_files import format_cell, unguarded
from meshsweep.streams import chunks
from meshsweep.text import decode

if TYPE_CHECKING:
    import pandas as pd

LIMIT_MIB = 256
Record = tuple[int, list[str]]  # the line on which a row ends, and its cells
_LINES_BEFORE_HEADER = 20
_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0", "wahr", "vrai", "verdadero", "vero"), True)
_TRUTH |= dict.fromkeys(("false", "no", "0", "0.0", "falsch", "faux", "falso"), False)
_UNKNOWN = ("", "n/a", "na", "#n/a", "-", "none", "null")
_FOOTERS = ("total", "totals", "grand total", "sum", "average")
_SPACES = str.maketrans("\N{MINUS SIGN}", "-", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}")
# A number whose mark cannot be one for thousands.
_CLEAR_DECIMAL = re.compile(r"-?(?:0|\d{4,}|\d{1,3}(?:[.,]\d{3})+)([.,])\d+|-?\d+([.,])(?:\d{1,2}|\d{4,})")


class _UnclearNumber(ValueError):
    """Its mark may be a decimal one, or stand for thousands."""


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


def _has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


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
    stream = io.StringIO(text, newline="")
    for _ in range(skipped):
        stream.readline()
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        header = [unguarded(name.strip()) for name in next(reader)]
        records = [(skipped + reader.line_num, cells) for cells in reader if _has_text(cells) and cells != header]
    except csv.Error as error:
        raise InputError(f"{path}: line {skipped + reader.line_num}: {error}; is a quote left open?") from None
    last_lines = [skipped + 1, *(line for line, _ in records)]
    spans = [(start, end) for start, end in itertools.pairwise(last_lines) if end > start + 1]
    if spans and '"' in text and (skipped or not _is_in_our_format(text, len(header))):
        _refuse_open_quotes(path, text, delimiter, spans, len(header))
    names = _column_names(path, header, types)
    records = _without_totals(path, records, [types.get(name, str) for name in names])
    problems = {}
    width = max(index for index, name in enumerate(names) if name) + 1
    is_regular = len(records) > 1 and all(len(cells) >= width for _, cells in records[:-1])
    for index, (_, cells) in enumerate(records):
        is_cut = index == len(records) - 1 and len(cells) < width and (is_regular or not text.endswith(("\n", "\r")))
        if is_cut or _has_text(cells[len(names) :]):
            problems[index] = f"it has {len(cells)} cells, but the header has {len(names)}"
        cells += [""] * (len(names) - len(cells))
    sheet = _typed_sheet(path, names, records, types, passed_on, "," if delimiter == ";" else ".")
    sheet.problems |= problems
    return sheet


def sheet_of_frame(
    label: Path, frame: "pd.DataFrame", types: Mapping[str, type], passed_on: Collection[str], keeps_every_row: bool
) -> Sheet:
    """With the checks that a file gets. Messages count lines as in the frame's CSV, so its first row is line 2."""
    # A column is often moved into the index, as by `groupby`.
    levels = zip(frame.index.names, known_names(frame.index.names, types), strict=True)
    missing = set(types) - set(known_names(frame.columns, types))
    frame = frame.reset_index([level for level, name in levels if name in missing])
    header = [str(name).strip() for name in frame.columns]
    names = _column_names(label, header, types)
    values = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    records = [(line, [*map(format_cell, row)]) for line, row in enumerate(values, 2)]
    if not keeps_every_row:
        filled = [record for record in records if _has_text(record[1]) and record[1] != header]
        records = _without_totals(label, filled, [types.get(name, str) for name in names])
    return _typed_sheet(label, names, records, types, passed_on, ".")


def known_names(header: Iterable[object], types: Mapping[str, type]) -> list[str]:
    """With each known column in our own spelling."""
    canonical = {_plain(name): name for name in types}
    return [canonical.get(_plain(name), name) for name in map(str, header)]


def _column_names(path: Path, header: Sequence[str], types: Mapping[str, type]) -> list[str]:
    names = known_names(header, types)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: the column {twice[0]} is there twice; remove one")
    return names


def _typed_sheet(
    path: Path,
    names: Sequence[str],
    records: Sequence[Record],
    types: Mapping[str, type],
    passed_on: Collection[str],
    usual_mark: str,
) -> Sheet:
    """`usual_mark` is the decimal mark to assume where no number shows it."""
    sheet = Sheet(path, [name for name in names if name], [], [line for line, _ in records])
    by_column = dict(zip(names, zip(*(cells for _, cells in records), strict=False), strict=False))
    mark = _decimal_mark([cells for name, cells in by_column.items() if types.get(name) in (int, float)])
    is_guess, mark = not mark, mark or usual_mark
    typed = {}
    for name in (name for name in by_column if name):
        convert = _converter(types.get(name, str), mark, is_guess and "tok" not in name)
        if name in passed_on and types[name] is not str:
            convert = functools.partial(_in_our_format, convert, _converter(types[name], ".", False))
        values = _values_by_cell(sheet, name, by_column[name], convert)
        sheet.values[name] = set(values.values())
        if sheet.values[name] != {None}:
            typed[name] = map(values.__getitem__, by_column[name])
    sheet.rows = [dict(zip(typed, row, strict=False)) for *row, _ in zip(*typed.values(), records, strict=True)]
    for name in (name for name in typed if None in sheet.values[name]):
        for row in (row for row in sheet.rows if row[name] is None):
            del row[name]
    return sheet


def _is_in_our_format(text: str, width: int) -> bool:
    """Whether it is strict CSV with full rows. A cell may then hold any text, even such as looks like rows."""
    try:
        return all(len(cells) == width for cells in csv.reader(io.StringIO(text, newline=""), strict=True))
    except csv.Error:
        return False


def _in_our_format(convert: Callable[[str], Any], read_back: Callable[[str], Any], cell: str) -> str | None:
    """The cell as it was typed, unless a table of ours would give it another meaning."""
    try:
        value = convert(cell)
    except ValueError as error:
        return _as_no_number(cell, error)
    with contextlib.suppress(ValueError):
        if value is None or (re.fullmatch(r"[\w.+-]+", cell) and str(read_back(cell)) == str(value)):
            return cell or None
    return str(value)


def _as_no_number(cell: str, error: ValueError) -> str:
    """A number in doubt is marked, or it would pass as a clear one in the table that we write."""
    return f"{cell.strip()} (unclear)" if isinstance(error, _UnclearNumber) else unguarded(cell)


def _refuse_open_quotes(path: Path, text: str, delimiter: str, spans: Sequence[tuple[int, int]], width: int) -> None:
    """A quote that is never closed takes the next rows into its cell. `spans` are the records of several lines."""
    lines = io.StringIO(text, newline=None).readlines()
    for start, end in spans:
        reader = csv.reader(lines[start:end], delimiter=delimiter, skipinitialspace=True)
        first = start + 1
        for cells in reader:
            if any(line.count(delimiter) >= max(2, width - 2) for cell in cells for line in cell.split("\n")[1:]):
                raise InputError(
                    f"{path}: line {first}: a quote is left open, and takes in the rows below it; close it"
                )
            first = start + reader.line_num + 1


def _without_totals(path: Path, records: list[Record], kinds: Sequence[type]) -> list[Record]:
    labelled = [record for record in records if _label(record[1]).lower().rstrip(":") in _FOOTERS]
    if not labelled:
        return records
    lines = {line for line, _ in labelled}
    others = [cells for line, cells in records if line not in lines]
    totals = {line: _label(cells) for line, cells in labelled if others and _is_a_total(cells, others, kinds)}
    for line, label in totals.items():
        warnings.warn(
            f"{path}: line {line}: the row {label!r} sums up others, and is left out", InputWarning, stacklevel=3
        )
    return [record for record in records if record[0] not in totals]


def _label(cells: Sequence[str]) -> str:
    return next(cell for cell in map(str.strip, cells) if cell)


def _is_a_total(cells: Sequence[str], others: Sequence[Sequence[str]], kinds: Sequence[type]) -> bool:
    """An experiment may be named `total` too. A row of totals has no other text, and lacks sizes or has their sums."""
    filled = {index: cell.strip() for index, cell in enumerate(cells[: len(kinds)]) if cell.strip()}
    place, *rest = filled or [0]
    if any(re.search(r"[^\W\d_eE]", filled[index]) for index in rest):
        return False
    columns = dict(enumerate(zip(*others, strict=False)))
    sizes = [index for index, kind in enumerate(kinds) if kind is int and index in columns]
    is_gap = (index not in filled and all(map(str.strip, columns[index])) for index in sizes)
    counts = [index for index in rest if index in columns and all(cell.isdecimal() for cell in columns[index])]
    are_sums = [filled[index] == str(sum(map(int, columns[index]))) for index in counts]
    return kinds[place] is not str or any(is_gap) or (len(others) > 1 and bool(counts) and all(are_sums))


def _values_by_cell(sheet: Sheet, name: str, cells: Sequence[str], convert: Callable[[str], Any]) -> dict[str, Any]:
    """Each distinct cell is converted once. A bad one stays text, and is noted among the sheet's problems."""
    values, bad = {}, {}
    for cell in set(cells):
        try:
            values[cell] = convert(cell.strip())
        except ValueError as error:
            values[cell], bad[cell] = _as_no_number(cell, error), f"{name}: expected {error}, not {cell[:40]!r}"
    for index, cell in enumerate(cells) if bad else ():
        if cell in bad:
            sheet.problems.setdefault(index, bad[cell])
    return values


def _decimal_mark(columns: Sequence[Sequence[str]]) -> str:
    """Empty where no number shows it."""
    matches = (_CLEAR_DECIMAL.fullmatch(cell.strip()) for cells in columns for cell in cells[:200])
    marks = [match[1] or match[2] for match in matches if match and match[0].count(match[1] or match[2]) == 1]
    return max(",.", key=marks.count) if marks else ""


def _converter(kind: type, mark: str, is_in_doubt: bool) -> Callable[[str], Any]:
    other = "." if mark == "," else ","
    grouped = re.compile(rf"-?[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+(?:[{mark}]\d*)?")

    def as_float(cell: str) -> float:
        text = cell.translate(_SPACES).removesuffix("%")
        if is_in_doubt and kind is float and grouped.fullmatch(text):
            raise _UnclearNumber(f"a number whose '{other}' cannot stand for thousands (add a 0 to its decimals)")
        try:
            return float((text.replace(other, "") if grouped.fullmatch(text) else text).replace(",", "."))
        except ValueError:
            raise ValueError("a number") from None

    def convert(cell: str) -> Any:
        if kind is str:
            return unguarded(cell) or None
        if cell.lower() in _UNKNOWN or (kind is not float and cell.lower() == "nan"):
            return None
        if kind is bool and cell.lower() not in _TRUTH:
            raise ValueError("True or False")
        if kind is bool:
            return _TRUTH[cell.lower()]
        value = as_float(cell)
        if kind is int and not (math.isfinite(value) and value.is_integer() and abs(value) < 2**53):
            raise ValueError("a whole number")
        return kind(value)

    return convert
