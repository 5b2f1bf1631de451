"""Keeping text as it was typed. YAML reads OFF as false, 12.10 as 12.1 and 007 as 7, wherever they stand."""

import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any


class Scalar(str):
    """The text of a YAML scalar, with the number, flag or date that it means where no text is expected."""

    value: Any

    def __new__(cls, text: str, value: Any = None) -> "Scalar":
        scalar = super().__new__(cls, text)
        scalar.value = value
        return scalar


def leaf_types(annotation: Any) -> Iterator[Any]:
    """The types inside an annotation's unions and collections."""
    arguments = typing.get_args(annotation)
    if not arguments:
        yield annotation
    for argument in arguments[:1] if typing.get_origin(annotation) is Annotated else arguments:
        yield from leaf_types(argument) if argument not in (Ellipsis, type(None)) else ()


def resolved(given: Any, as_text: bool, enters_mappings: bool = True, done: dict[int, Any] | None = None) -> Any:
    """`given` with every `Scalar` replaced by its text if `as_text`, and otherwise by its value."""
    if isinstance(given, Scalar):
        return str(given) if as_text else given.value
    # YAML's aliases can make a small file vast, or endless, so each collection is visited once.
    done = {} if done is None else done
    if id(given) in done:
        return done[id(given)]
    if isinstance(given, list):
        done[id(given)] = []
        done[id(given)].extend(resolved(item, as_text, enters_mappings, done) for item in given)
    elif isinstance(given, Mapping) and enters_mappings:
        done[id(given)] = {}
        done[id(given)].update({key: resolved(item, as_text, True, done) for key, item in given.items()})
    return done.get(id(given), given)
