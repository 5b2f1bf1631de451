"""Users' own settings for another trainer, and how they are merged with ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tomllib
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from meshsweep.errors import InputError
from meshsweep.spec.secrets import is_secret
from meshsweep.spec.settings.validation import existing_path
from meshsweep.spec.settings.yaml_file import read_mapping
from meshsweep.text import read_text

_MAX_VALUES = 10_000


def _read(given: Any, info: ValidationInfo) -> Any:
    if not isinstance(given, str):
        return given
    path = Path(existing_path(given, info))
    try:
        return tomllib.loads(read_text(path, limit_mib=1)) if path.suffix == ".toml" else read_mapping(path)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}") from None
    except InputError as error:
        raise ValueError(str(error)) from None


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    # YAML's aliases can make a small file vast.
    waiting, count = list(config.items()), 0
    while waiting:
        key, value = waiting.pop()
        count += 1
        if count > _MAX_VALUES:
            raise ValueError(f"it has over {_MAX_VALUES:,} values")
        if isinstance(value, str) and is_secret(str(key), value):
            raise ValueError(f"{key} looks like a credential, and would be written to files; export it instead")
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(key, item) for item in value]
    return config


# The content is kept and not the path, so that a change to the file repeats the runs.
BaseConfig = Annotated[dict[str, Any], BeforeValidator(_read), AfterValidator(_checked)]


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            result[key] = merged(below, value) if isinstance(below, Mapping) and isinstance(value, Mapping) else value
    return result


def without(config: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """A copy that lacks these dotted keys."""
    kept = {name: value for name, value in config.items() if name not in keys}
    for name, _, rest in (key.partition(".") for key in keys):
        if rest and isinstance(kept.get(name), Mapping):
            kept[name] = without(kept[name], rest)
    return kept


def picked(config: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Only these sections, or keys written as `section.key`."""
    return merged(
        *(
            {section: {name: config[section][name]} if name else config[section]}
            for section, _, name in (key.partition(".") for key in keys)
            if not name or name in config[section]
        )
    )
