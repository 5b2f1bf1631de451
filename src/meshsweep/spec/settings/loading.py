"""Putting a config together from files and command-line overrides."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.spec.secrets import refuse_secrets
from meshsweep.spec.settings.config import WORK_SECTIONS, Config
from meshsweep.spec.settings.text_values import resolved
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.settings.yaml_file import read_mapping

DEFAULT_CONFIG = Path("config/config.yaml")


@dataclass(frozen=True)
class LoadedConfig:
    config: Config
    source: str
    folder: Path = Path()  # where its relative paths start
    formerly: Config | None = None  # as 0.1.0 read it, if that differs: it changed text such as OFF, 12.10 or 007

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Puts the config's file name before the errors of later checks."""
        return _naming(self.source)


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def load_config(
    paths: Sequence[Path], overrides: Mapping[str, Any] | None = None, default: Path = DEFAULT_CONFIG
) -> LoadedConfig:
    """Later files win. The default file lies under them only if none of them has work to do."""
    layers = [*(read_mapping(path, keeps_text=True) for path in paths), dict(overrides or {})]
    if not any(section in layer for layer in layers[:-1] for section in WORK_SECTIONS) and not _adds_work(layers[-1]):
        if not default.exists():
            where = f"{paths[-1]}: experiments: missing" if paths else f"{default}: no such file"
            raise InputError(f"{where}; write a config with 'meshsweep init', or name one with --configfile")
        paths, layers = [default, *paths], [read_mapping(default, keeps_text=True), *layers]
    given: dict[str, Any] = {}
    for layer in layers:
        given = _merged(given, layer)
    source = " + ".join([*map(_short, paths), *(["--config"] if overrides else [])])
    folder = paths[-1].parent if paths else Path()
    with _naming(source):
        refuse_secrets(given)
        config = validate(Config, given, folder)
    return LoadedConfig(config, source, folder, _as_formerly_read(given, config, folder))


def _as_formerly_read(given: dict[str, Any], config: Config, folder: Path) -> Config | None:
    """The config as 0.1.0 read it, if that differs. Its jobs have hashes from that reading, and must not run again."""
    try:
        former = validate(Config, resolved(given, as_text=False), folder)
    except InputError:
        return None
    return former if former != config else None


def _adds_work(overrides: Mapping[str, Any]) -> bool:
    """Whether the overrides add work. An entry without a model only changes the default file's entry of that name."""
    sections = [overrides[name] for name in WORK_SECTIONS if name in overrides]
    entries = [entry for section in sections if isinstance(section, Mapping) for entry in section.values()]
    return bool(sections) and not (
        entries and all(isinstance(item, Mapping) and "model" not in item for item in entries)
    )


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        if key == "system" and isinstance(value, Mapping):
            # A new base starts afresh; other keys refine the system below.
            below = None if "base" in value else {"base": below} if isinstance(below, str) else below
        merged[key] = _merged(below, value) if isinstance(below, Mapping) and isinstance(value, Mapping) else value
    return merged


def overrides_in(config: Mapping[str, Any], from_files: Mapping[str, Any]) -> dict[str, Any]:
    """What Snakemake's merged config holds beyond its files, which we read ourselves with stricter rules."""
    extra: dict[str, Any] = {}
    for key, value in config.items():
        below = from_files.get(key)
        if isinstance(value, Mapping) and isinstance(below, Mapping):
            if nested := overrides_in(value, below):
                extra[key] = nested
        elif key not in from_files or value != below:
            extra[key] = value
    return extra
