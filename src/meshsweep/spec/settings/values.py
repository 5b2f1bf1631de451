"""The ways to write a config value that is swept: one value, a list, a range or `all`."""

import re
import shlex
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from meshsweep.errors import suggestion
from meshsweep.spec.settings.validation import shown

MAX_VALUES = 10_000
MAX_COUNT = 2**48

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "B": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30}
_QUANTITY = re.compile(r"(\d[\d_]{0,20}(?:\.\d{1,20})?(?:E\+?\d{1,2})?) *([KMG]I?|B|T)?")


def parse_count(given: Any, least: int = 1) -> int:
    """A whole number, perhaps with a decimal (1M) or binary (4Mi) suffix."""
    match = _QUANTITY.fullmatch(str(given).strip().upper()) if isinstance(given, int | float | str) else None
    value = Fraction(match[1].replace("_", "")) * _SUFFIXES[match[2] or ""] if match else None
    if value is None or value.denominator != 1 or value < least:
        raise ValueError(f"expected a whole number of at least {least}, such as 8, 4Ki or 1M, not {shown(given)}")
    if value > MAX_COUNT:
        raise ValueError(f"{shown(given)} is more than the limit of 2^48")
    return int(value)


@dataclass(frozen=True)
class Counts:
    """The values of a numeric axis. A range without a step stays open: each axis says what lies inside it."""

    listed: tuple[int, ...] = ()
    low: int = 0
    high: int = MAX_COUNT
    is_all: bool = False  # an open range in which every valid number counts, not only the powers of two

    def __contains__(self, value: int) -> bool:
        return value in self.listed if self.listed else self.low <= value <= self.high

    def among(self, natural: Sequence[int]) -> Sequence[int]:
        """The listed values, or else those of `natural` that lie in the range."""
        return self.listed or [value for value in natural if self.low <= value <= self.high]

    def doublings(self, of: int = 1) -> Sequence[int]:
        return self.among([of << exponent for exponent in range(MAX_COUNT.bit_length())])


def _parse_counts(given: Any, least: int) -> Counts:
    if isinstance(given, Counts):
        return given
    if isinstance(given, Mapping):
        return _parse_range(given, least)
    values = given if isinstance(given, list | tuple) else [given]
    if not 0 < len(values) <= MAX_VALUES:
        raise ValueError(f"expected between 1 and {MAX_VALUES:,} values, not {len(values):,}")
    return Counts(tuple(sorted({parse_count(value, least) for value in values})))


def _parse_range(given: Mapping[str, Any], least: int) -> Counts:
    for key in given:
        if key not in ("min", "max", "step"):
            raise ValueError(f"unknown key {key} in a range; {suggestion(str(key), ['min', 'max', 'step'])}")
    low = parse_count(given.get("min", least), least)
    high = parse_count(given.get("max", MAX_COUNT), least)
    if low > high:
        raise ValueError(f"min {low} is above max {high}; swap them")
    if "step" not in given:
        return Counts(low=low, high=high)
    values = range(low, high + 1, parse_count(given["step"]))
    if len(values) > MAX_VALUES:
        raise ValueError(f"the range has {len(values):,} values, over the limit of {MAX_VALUES:,}; take a larger step")
    return Counts(tuple(values))


_COUNT_SCHEMA = {"type": ["integer", "string"]}
_COUNTS_SCHEMA = WithJsonSchema(
    {
        "anyOf": [
            _COUNT_SCHEMA,
            {"type": "array", "items": _COUNT_SCHEMA, "minItems": 1},
            {
                "type": "object",
                "properties": dict.fromkeys(("min", "max", "step"), _COUNT_SCHEMA),
                "additionalProperties": False,
            },
        ]
    }
)
_COUNTS_AS_TYPED = PlainSerializer(
    lambda counts: "all" if counts.is_all else list(counts.listed) or {"min": counts.low, "max": counts.high}
)

Count = Annotated[int, BeforeValidator(parse_count), WithJsonSchema(_COUNT_SCHEMA)]
Index = Annotated[int, BeforeValidator(lambda given: parse_count(given, 0))]
CountAxis = Annotated[Counts, PlainValidator(lambda given: _parse_counts(given, 1)), _COUNTS_AS_TYPED, _COUNTS_SCHEMA]


def _is_all(given: Any) -> bool:
    return any(isinstance(each, str) and each.strip().lower() == "all" for each in _as_list(given))


def counts_or_all(least: int) -> Any:
    """The type of a layout's numeric axis."""

    def parse(given: Any) -> Counts:
        return Counts(low=least, is_all=True) if _is_all(given) else _parse_counts(given, least)

    return Annotated[Counts, PlainValidator(parse), _COUNTS_AS_TYPED, _COUNTS_SCHEMA]


class _OrAll:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [*handler(core_schema)["anyOf"], {"const": "all"}]}


def choices_or_all(kind: Any) -> Any:
    """The type of an axis of `Literal` or `bool` values. Where `all` is one of them, it stands only for itself."""
    choices = typing.get_args(kind) or (False, True)
    if "all" in choices:
        return OneOrMore[kind]
    return Annotated[OneOrMore[kind], BeforeValidator(lambda given: choices if _is_all(given) else given), _OrAll()]


class _OneOrList:
    """Lets the JSON Schema of a list accept a single item too, as the validator does."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        as_list = handler(core_schema)
        return {"anyOf": [as_list["items"], as_list]}


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _as_filled_list(given: Any) -> Any:
    if given in ([], ()):
        raise ValueError("the list is empty; give a value or leave the key out")
    return _as_list(given)


def split_options(items: Iterable[str]) -> list[str]:
    """The words of a command line. An item that holds an option with its value, or several, is split as a shell would.

    Any other item is one word, spaces and all: a value such as `/my data`, or `--path=/my data`.
    """
    words = []
    for item in items:
        is_several = re.match(r"\s*-[^\s=]*\s|\s*-.*\s--?[A-Za-z]", item, re.DOTALL)
        try:
            words += shlex.split(item.replace("\\\n", " ")) if is_several else [item]
        except ValueError:
            raise ValueError(f"{shown(item)} has a quote that is not closed") from None
    return words


T = TypeVar("T")
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_as_filled_list), _OneOrList()]
Several = Annotated[tuple[T, ...], BeforeValidator(_as_list), _OneOrList()]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
