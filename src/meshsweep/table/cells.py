"""The value of a table's cell, as people and spreadsheets write it."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from meshsweep.spec.tables.csv_files import unguarded

_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0", "wahr", "vrai", "verdadero", "vero"), True)
_TRUTH |= dict.fromkeys(("false", "no", "0", "0.0", "falsch", "faux", "falso"), False)
_UNKNOWN = ("", "n/a", "na", "#n/a", "-", "none", "null")
_SPACES = str.maketrans("\N{MINUS SIGN}", "-", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}")
# A number whose mark cannot be one for thousands.
_CLEAR_DECIMAL = re.compile(r"-?(?:0|\d{4,}|\d{1,3}(?:[.,]\d{3})+)([.,])\d+|-?\d+([.,])(?:\d{1,2}|\d{4,})")

Convert = Callable[[str], Any]


class _UnclearNumber(ValueError):
    """Its mark may be a decimal one, or stand for thousands."""


def decimal_mark(numbers: Iterable[str]) -> str:
    """The decimal mark that most of the numbers use, or an empty string if none shows it clearly."""
    matches = (_CLEAR_DECIMAL.fullmatch(cell.strip()) for cell in numbers)
    marks = [match[1] or match[2] for match in matches if match and match[0].count(match[1] or match[2]) == 1]
    return max(",.", key=marks.count) if marks else ""


def converter(kind: type, mark: str, is_in_doubt: bool) -> Convert:
    """A parser of cells. It gives None for an empty one, and raises a ValueError that says what it expected."""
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


def in_our_format(convert: Convert, read_back: Convert, cell: str) -> str | None:
    """The cell as it was typed, unless a table of ours would give it another meaning."""
    try:
        value = convert(cell)
    except ValueError as error:
        return as_no_number(cell, error)
    with contextlib.suppress(ValueError):
        if value is None or (re.fullmatch(r"[\w.+-]+", cell) and str(read_back(cell)) == str(value)):
            return cell or None
    return str(value)


def as_no_number(cell: str, error: ValueError) -> str:
    """The text to keep for a bad cell. An ambiguous number is marked, or it would read as clear in our own table."""
    return f"{cell.strip()} (unclear)" if isinstance(error, _UnclearNumber) else unguarded(cell)
