"""Frozen dataclasses to and from the plain data of stored files."""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from meshsweep.errors import InputError

# The version of the YAML and JSON files in a results tree.
FORMAT_VERSION = 1

Record = TypeVar("Record")


def off_default(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults. Hashes use this, so that adding a field changes none.

    A field that plays no part in comparisons is left out too.
    """
    return {
        field.name: off_default(value) if dataclasses.is_dataclass(value) else value
        for field in dataclasses.fields(record)
        if field.compare and (value := getattr(record, field.name)) != field.default
    }


@functools.cache
def _field_types(kind: type) -> dict[str, tuple[Any, ...]]:
    return {name: (hint, *typing.get_args(hint)) for name, hint in typing.get_type_hints(kind).items()}


def from_plain(kind: type[Record], plain: Mapping[str, Any]) -> Record:
    """The inverse of `dataclasses.asdict`. Unknown keys are ignored, and None stands for the default."""
    values = {}
    for name, types in _field_types(typing.cast(type, kind)).items():
        value = plain.get(name)
        if isinstance(value, dict):
            nested = next((t for t in types if isinstance(t, type) and dataclasses.is_dataclass(t)), None)
            value = from_plain(nested, value) if nested else dict(value)
        if value is not None:
            values[name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)


def check_format(plain: dict[str, Any], path: Path) -> None:
    version = plain.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: format {version} is from a newer meshsweep; upgrade to read it")
