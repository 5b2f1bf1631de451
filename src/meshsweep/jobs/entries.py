"""A setting as a file gives it, and the edit that gives it another value."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from meshsweep.shell.traced import Span, Traced, Unknown

_BETWEEN_KEY_AND_VALUE = re.compile(r"""(?:[\s=:"']|\\\r?\n|\\")*""")


class Unsettled(Exception):
    """The files do not settle a value."""

    def __init__(self, why: Unknown) -> None:
        self.why = why


class Entry(NamedTuple):
    value: Any
    key: Traced = Traced()
    text: Traced = Traced()  # of the value; empty for a flag that has none

    @property
    def unknown(self) -> Unknown | None:
        return self.key.unknown or self.text.unknown

    @property
    def use(self) -> Span | None:
        """What stands after the key in the key's own file: the value itself, or the reference that brings it."""
        if not (key := self.key[-1:].span) or not self.text:
            return None
        chosen = []
        for origin in (origin for origin in self.text.origins if origin.spans):
            after = [span for span in origin.spans if span.file is key.file and span.start >= key.end]
            if not after:
                return None
            chosen.append(min(after, key=lambda span: span.start))
        if not chosen or not _BETWEEN_KEY_AND_VALUE.fullmatch(key.file.text, key.end, chosen[0].start):
            return None
        return Span(key.file, chosen[0].start, max(span.end for span in chosen))


class Edit(NamedTuple):
    span: Span
    text: str


class Section(Protocol):
    """A command's flags, or a config file."""

    entries: dict[str, Entry]

    def edits(self, changes: Mapping[str, Any], at_use: bool) -> list[Edit]:
        """None removes a setting. With `at_use`, a variable is replaced where it is used, and not where it is set."""


def replacement(entry: Entry, text: str, at_use: bool) -> list[Edit]:
    span = (None if at_use or entry.unknown else entry.text.span) or entry.use
    return [Edit(span, text)] if span else []


def line_around(span: Span) -> tuple[str, str]:
    """What stands before and after it on its line, without the line's ending."""
    text = span.file.text
    return text[text.rfind("\n", 0, span.start) + 1 : span.start], re.split(r"\r?\n", text[span.end :], maxsplit=1)[0]


def newline_of(span: Span) -> str:
    return "\r\n" if "\r\n" in span.file.text else "\n"


def insertion(span: Span, text: str) -> Edit:
    """An edit that inserts `text` before `span`, with the line endings of its file."""
    return Edit(span._replace(end=span.start), text.replace("\n", newline_of(span)))
