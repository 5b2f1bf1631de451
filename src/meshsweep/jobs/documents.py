"""Config files in YAML, JSON and TOML, with their keys joined by dots."""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

import tomlkit
import yaml

from meshsweep.errors import InputError
from meshsweep.jobs.entries import Edit, Entry, insertion, line_around, replacement
from meshsweep.shell.traced import Span, Traced

MAX_KEYS = 10_000
_TOO_MANY = f"it has over {MAX_KEYS:,} values"


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        inner = config
        for section in sections:
            inner[section] = inner[section] if isinstance(inner.get(section), dict) else {}
            inner = inner[section]
        inner[name] = value
    return config


def _name_of(source: Traced) -> str:
    return str(source.start.file.path) if source.start else "a config"


class Toml:
    def __init__(self, source: Traced) -> None:
        self._source = source
        try:
            values = flattened(tomllib.loads(source.text))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{_name_of(source)}: not TOML: {error}") from None
        self.entries = {key: Entry(value, self._key(key)) for key, value in values.items()}

    def _key(self, key: str) -> Traced:
        """The key's approximate place in the file, which is only used for the line number in a message."""
        section, _, name = key.rpartition(".")
        start = self._source.text.find(f"\n{name}", max(0, self._source.text.find(f"[{section}]"))) + 1
        return self._source[start : start + len(name)]

    def edits(self, changes: Mapping[str, Any], at_use: bool) -> list[Edit]:
        if not (first := self._source.start) or first.file.path.suffix != ".toml":
            return []
        document = tomlkit.parse(first.file.text.replace("\r\n", "\n"))
        for key, value in changes.items():
            *sections, name = key.split(".")
            table: Any = document
            for section in sections:
                table = table.setdefault(section, tomlkit.table())
            table.pop(name, None) if value is None else table.update({name: value})
        whole = Span(first.file, 0, len(first.file.text))
        return [Edit(whole, insertion(whole, tomlkit.dumps(document)).text)]


class Yaml:
    """JSON too, which is YAML once its tabs are spaces."""

    def __init__(self, source: Traced) -> None:
        self._source = source
        self._is_json = source.text.lstrip().startswith("{")
        self._loader = yaml.SafeLoader("")
        self._mappings: dict[str, yaml.MappingNode] = {}
        self._count = 0
        self.entries: dict[str, Entry] = {}
        try:
            root = yaml.compose(source.text.replace("\t", " "), yaml.SafeLoader)
            if not isinstance(root, yaml.MappingNode):
                raise InputError(f"{_name_of(source)}: expected lines of 'key: value', but it holds none")
            self._read(root, "")
        except yaml.MarkedYAMLError as error:
            at = source[min(error.problem_mark.index, len(source) - 1) :].start if error.problem_mark else None
            raise InputError(f"{at.place if at else _name_of(source)}: not YAML or JSON: {error.problem}") from None
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise InputError(f"{_name_of(source)}: cannot be read: {str(error).splitlines()[0]}") from None

    def _text(self, node: yaml.Node) -> Traced:
        return self._source[node.start_mark.index : node.end_mark.index]

    def _value(self, node: yaml.Node) -> Any:
        # Aliases can make a small file vast.
        self._count += 1
        if self._count > MAX_KEYS:
            raise ValueError(_TOO_MANY)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {str(key.value): self._value(value) for key, value in node.value}
        is_plain = node.tag.rpartition(":")[2] in ("int", "float", "bool", "null")
        return self._loader.construct_object(node) if is_plain else node.value

    def _read(self, mapping: yaml.MappingNode, prefix: str) -> None:
        self._mappings[prefix] = mapping
        self._loader.flatten_mapping(mapping)
        for key, node in mapping.value:
            if isinstance(node, yaml.MappingNode) and self._value(key):
                self._read(node, f"{prefix}{key.value}.")
            else:
                self.entries[f"{prefix}{key.value}"] = Entry(self._value(node), self._text(key), self._text(node))

    def _spelled(self, value: Any, like: Traced | None = None) -> str:
        is_quoted = self._is_json or bool(like and like.text[:1] in "\"'")
        return value if isinstance(value, str) and not is_quoted else json.dumps(value)

    def edits(self, changes: Mapping[str, Any], at_use: bool) -> list[Edit]:
        edits: list[Edit] = []
        added: dict[str, dict[str, Any]] = {}
        for key, value in changes.items():
            if not (entry := self.entries.get(key)):
                prefix = max((each for each in self._mappings if key.startswith(each)), key=len)
                added.setdefault(prefix, {})[key.removeprefix(prefix)] = value
            elif entry.text:
                edits += replacement(entry, self._spelled(value, entry.text), at_use)
            elif span := entry.key.span:
                edits.append(
                    Edit(
                        span._replace(end=span.file.text.index(":", span.end) + 1),
                        f"{span.text}: {self._spelled(value)}",
                    )
                )
        for prefix, values in added.items():
            edits += self._addition(self._mappings[prefix], nested(values))
        return edits

    def _addition(self, mapping: yaml.MappingNode, values: Mapping[str, Any]) -> list[Edit]:
        keys = [key for key, _ in mapping.value]
        anchor = next((key for key in keys if "batch" in str(key.value)), keys[0] if keys else None)
        if not (span := self._text(anchor).start if anchor else None):
            return []
        before = line_around(span)[0]
        ending = ("," if mapping.flow_style else "") + (" " if before.strip() else f"\n{before}")
        pairs = (f"{self._spelled(key)}: {self._spelled(value)}{ending}" for key, value in values.items())
        return [insertion(span, "".join(pairs))]
