"""The settings of one training, from its command and the files that it names."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.jobs.documents import Toml, Yaml, nested
from meshsweep.jobs.entries import Edit, Entry, Section, Unsettled, insertion, replacement
from meshsweep.jobs.flags import Flags, key_of
from meshsweep.jobs.header import Request, head_of
from meshsweep.jobs.launchers import Launcher, split
from meshsweep.shell.files import Files, locate
from meshsweep.shell.script import Command
from meshsweep.shell.state import State
from meshsweep.shell.traced import Span, Traced, Unknown

CONFIG_SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_CONFIG_FLAGS = ("job.config_file", "config_file", "config")
_REQUIRED: Any = object()


def document(source: Traced, name: str) -> Section:
    return Toml(source) if name.endswith(".toml") else Yaml(source)


def config_named_by(flags: Flags) -> Traced | None:
    named = (flags.words[key][0] for key in _CONFIG_FLAGS if flags.words.get(key))
    return next(named, None) or next((word for word in flags.operands if word.text.endswith(CONFIG_SUFFIXES)), None)


class _Variables:
    """What a script exports to its training."""

    def __init__(self, state: State, script: Traced) -> None:
        self._script = script
        values = ((name, state.value(name)) for name in state.exported)
        self.entries = {name: Entry(value.text, text=value) for name, value in values if value}

    def edits(self, changes: Mapping[str, Any], at_use: bool) -> list[Edit]:
        start, edits = self._script[len(head_of(self._script.text)) :].start, list[Edit]()
        for name, value in changes.items():
            if name in self.entries:
                edits += replacement(self.entries[name], value, at_use=False)
            elif start:
                edits.append(insertion(start, f"export {name}={value}\n"))
        return edits


class Job:
    """A key has dots between its sections. A file that a key names lies under that key, and a variable under `$`."""

    def __init__(self, path: Path | None = None, files: Files | None = None, others: Sequence[Path] = ()) -> None:
        """`others` were given beside the job, and stand in for files that it names and that are not there."""
        self.path, self.files, self._others = path, files or Files(), list(others)
        self.flags, self.program, self.request = Flags([]), Traced(), Request({})
        self.launcher: Launcher | None = None
        self._state = State(path.resolve().parent if path else Path())
        self._sections: list[tuple[str, Section]] = []  # the earlier wins
        self._missing: dict[str, Unknown] = {}

    @staticmethod
    def of_config(path: Path, files: Files, others: Sequence[Path]) -> "Job":
        job = Job(path, files, others)
        job._sections.append(("", document(files.read(path), path.name.lower())))
        return job

    @staticmethod
    def of_command(command: Command, path: Path, files: Files, others: Sequence[Path]) -> "Job":
        job, (program, *words) = Job(path, files, others), split(command.words)[1]
        job.flags, job.program, job._state = Flags(words), program, command.state
        job.request = Request.of_script(files.read(path).text)
        job.launcher = Launcher(command, job.request)
        job._sections += [("", job.flags), ("$", _Variables(command.state, files.read(path)))]
        if name := config_named_by(job.flags):
            job._mount("", name, (".toml", ".yaml", ".yml"))
        if job.launcher.flags.words.keys() - job.flags.words.keys():
            job._sections.append(("launcher.", job.launcher.flags))
            job.follow("launcher.config_file", (".yaml", ".yml"), under="launcher")
        return job

    def locate(self, name: Traced) -> Path | None:
        return locate(name, self._state.folder)

    def _mount(self, prefix: str, name: Traced, suffixes: tuple[str, ...]) -> None:
        path = self.locate(name)
        given = [other for other in self._others if other.suffix.lower() in suffixes]
        # A file that the user hands us wins, unless it is plainly another one.
        own = next((other for other in given if other.name == Path(name.text).name), None)
        source = name if name.text.lstrip().startswith("{") else self._state.file(name)
        if not source and (path := own or (path if path and path.is_file() else next(iter(given), None))):
            self._others = [other for other in self._others if other != path]
            source = self.files.read(path)
        try:
            if source:
                self._sections.append((prefix, document(source, path.name if path else name.text)))
                return
        except InputError:
            if not (source and source.unknown):
                raise
        why = (source and source.unknown) or name.unknown
        self._missing[prefix] = why or Unknown(f"{Path(name.text).name[:80]} is not here", name.start)

    def follow(self, key: str, suffixes: tuple[str, ...] = (".json",), under: str | None = None) -> None:
        """Reads the file that `key` names, if it names one."""
        entry, prefix = self.entry(key), f"{under or key}."
        if entry and isinstance(entry.value, str) and entry.value:
            is_quoted = entry.text.text[:1] in "\"'" and entry.text.text[1:-1] == entry.value
            self._mount(prefix, entry.text[1:-1] if is_quoted else entry.text or Traced.made(entry.value), suffixes)

    def put_under(self, prefix: str) -> None:
        """Moves every key under `prefix`, for a file that is given alone though a job would normally name it."""
        self._sections = [(f"{prefix}.", section) for _, section in self._sections]

    @property
    def unused(self) -> list[Path]:
        return self._others

    def _holder(self, key: str) -> tuple[str, Section] | None:
        found = (pair for pair in self._sections if key.startswith(pair[0]))
        return next((pair for pair in found if key_of(key.removeprefix(pair[0])) in pair[1].entries), None)

    def entry(self, key: str) -> Entry | None:
        holder = self._holder(key)
        return holder[1].entries[key_of(key.removeprefix(holder[0]))] if holder else None

    @property
    def keys(self) -> list[str]:
        return [prefix + key for prefix, section in self._sections for key in section.entries]

    def given(self, *keys: str) -> str | None:
        """The first of the keys that has a value."""
        return next((key for key in keys if (entry := self.entry(key)) and entry.value is not None), None)

    def missing(self, key: str) -> Unknown | None:
        """Why the file that would hold the key is unknown, if it is."""
        return next((why for prefix, why in self._missing.items() if key.startswith(prefix)), None)

    def get(self, *keys: str, default: Any = _REQUIRED) -> Any:
        """The value of the first of these that is given. Raises Unsettled."""
        if (key := self.given(*keys)) and (entry := self.entry(key)):
            if entry.unknown:
                raise Unsettled(entry.unknown)
            return entry.value
        if why := next(filter(None, map(self.missing, keys)), None):
            raise Unsettled(why)
        if default is _REQUIRED:
            raise Unsettled(Unknown(f"{self.path.name if self.path else 'the job'} has no {keys[0]}"))
        return default

    def count(self, *keys: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        """As `get`, for a whole number."""
        value = self.get(*keys, default=default)
        value = int(float(value)) if re.fullmatch(r"-?[0-9]{1,12}(\.0*)?", str(value)) else value
        if (key := self.given(*keys)) and not (type(value) is int and least <= value < 2**40):
            raise Unsettled(Unknown(f"{key} is no whole number of at least {least}", self.place_of(key)))
        return value

    def is_on(self, *keys: str) -> bool:
        """Whether any of these is true."""
        return any(str(self.get(key, default=False)).lower() in ("true", "1", "yes") for key in keys)

    def choice(self, *keys: str, among: Collection[str], default: str) -> str:
        """As `get`, for one of some words, in lower case and without underscores."""
        word = str(self.get(*keys, default=default)).strip().lower().replace("_", "")
        if word not in among:
            key = self.given(*keys) or keys[0]
            raise Unsettled(Unknown(f"no column has {key} {word[:40]}", self.place_of(key)))
        return word

    def place_of(self, key: str) -> Span | None:
        entry = self.entry(key)
        return entry.key.start if entry else None

    def config(self) -> dict[str, Any]:
        """The settled values of its config file, with its flags over them."""
        entries = {key: self.entry(key) for prefix, section in self._sections if not prefix for key in section.entries}
        return nested({key: entry.value for key, entry in entries.items() if entry and not entry.unknown})

    def differing(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The changes that the job does not have already."""

        def has(key: str, value: Any) -> bool:
            entry = self.entry(key)
            if not entry:
                return value is None or (value is False and self.is_flag(key))
            return bool(entry.value == value) and not entry.unknown

        return {key: value for key, value in changes.items() if not has(key, value)}

    def _home(self, key: str) -> tuple[str, Section] | None:
        """A new key goes into the file that lies nearest to it, rather than into the command."""
        found = [pair for pair in self._sections[::-1] if key.startswith(pair[0])]
        return self._holder(key) or max(found, key=lambda pair: len(pair[0]), default=None)

    def is_flag(self, key: str) -> bool:
        home = self._home(key)
        return isinstance(home[1], Flags) if home else False

    def edits(self, changes: Mapping[str, Any], at_use: bool) -> list[Edit]:
        homes = {key: self._home(key) for key in self.differing(changes)}
        edits: list[Edit] = []
        for pair in self._sections:
            if own := {key.removeprefix(pair[0]): changes[key] for key, home in homes.items() if home == pair}:
                edits += pair[1].edits(own, at_use)
        return edits
