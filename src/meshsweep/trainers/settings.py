"""The table of a trainer whose config is nested keys. It writes a run, refuses a user's conflicts, and reads a run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, Literal, NamedTuple

from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.columns import COLUMNS
from meshsweep.trainers.options import merged

SAME: Final = "the column's own value"
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Setting(NamedTuple):
    key: str  # with dots between its sections
    column: str = ""  # the column that the key decides; without one, a user's value gives the row a doubt
    # What is written: `SAME`, the trainer's words for ours, or a function of the run. Where that gives None, nothing.
    value: Literal["the column's own value"] | Mapping[Any, Any] | Callable[[Run], Any] | None = None
    # The values that `changed` lets a user give. With None it lets any pass, and the run's own replaces it.
    harmless: tuple[Any, ...] | None = None


def value_at(config: Any, key: str) -> Any:
    """The value of a dotted key, or None."""
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def written(settings: Iterable[Setting], run: Run) -> dict[str, Any]:
    # A row leaves the axes of experts empty for a dense model.
    row, parts = run.to_row() | vars(run.layout), []
    for key, column, how, _ in settings:
        if callable(how):
            value = how(run)
        elif isinstance(how, Mapping):
            value = how.get(row[column])
        else:
            value = row[column] if how == SAME else None
        if value is not None:
            for section in reversed(key.split(".")):
                value = {section: value}
            parts.append(value)
    return merged(*parts)


def changed(settings: Iterable[Setting], config: Mapping[str, Any]) -> list[Setting]:
    """The settings to which a user's config gives a value that would make the row false."""
    guarded = ((setting, setting.harmless) for setting in settings if setting.harmless is not None)
    return [setting for setting, harmless in guarded if value_at(config, setting.key) not in (None, *harmless)]


def read(settings: Iterable[Setting], config: Mapping[str, Any]) -> Row:
    """The columns that a config states plainly. A size below 1, or a value of another type, is left out."""
    row: Row = {}
    for key, column, how, _ in settings:
        value = value_at(config, key)
        if isinstance(how, Mapping):
            row.update((column, ours) for ours, theirs in how.items() if str(theirs).lower() == str(value).lower())
        elif how == SAME and type(value) is COLUMNS[column] and (type(value) is not int or value > 0):
            row[column] = value
    return row
