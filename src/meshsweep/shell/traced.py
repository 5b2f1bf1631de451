"""Text whose every character knows where it was written, so that a value can be changed at its source."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Stands for a value that cannot be known. It is from Unicode's private range, so it parses as a letter.
HOLE = "\ue000"


class File(NamedTuple):
    path: Path
    text: str


class Span(NamedTuple):
    file: File
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.file.text[self.start : self.end]

    @property
    def place(self) -> str:
        line = self.file.text.count("\n", 0, self.start) + 1
        return f"{self.file.path.name}, line {line}"


class Unknown(NamedTuple):
    """Why a value is not settled."""

    what: str
    span: Span | None = None
    is_unset: bool = False  # a variable that nothing sets, so that a default replaces it

    def __str__(self) -> str:
        return f"{self.span.place}: {self.what}" if self.span else self.what


class Origin(NamedTuple):
    # Where the character is written or computed, and then each reference that passed it on.
    spans: tuple[Span, ...] = ()
    unknown: Unknown | None = None


@dataclass(frozen=True, slots=True)
class Traced:
    text: str = ""
    origins: tuple[Origin, ...] = ()

    @staticmethod
    def of_file(file: File) -> "Traced":
        """Without the carriage returns of Windows, and with plain spaces for those that web pages paste."""
        kept = [place for place in range(len(file.text)) if not file.text.startswith("\r\n", place)]
        text = re.sub(r"\r\n?", "\n", file.text).replace("\N{NO-BREAK SPACE}", " ")
        return Traced(text, tuple(Origin((Span(file, place, place + 1),)) for place in kept))

    @staticmethod
    def made(text: str, span: Span | None = None) -> "Traced":
        """The result of the expression at `span`, or text that no file holds."""
        return Traced(text, (Origin((span,) if span else ()),) * len(text))

    @staticmethod
    def hole(unknown: Unknown) -> "Traced":
        return Traced(HOLE, (Origin((unknown.span,) if unknown.span else (), unknown),))

    @staticmethod
    def joined(parts: Iterable["Traced"], between: str = "") -> "Traced":
        texts: list[str] = []
        origins: list[Origin] = []
        for part in parts:
            origins += [Origin()] * len(between) if texts else ()
            origins += part.origins
            texts.append(part.text)
        return Traced(between.join(texts), tuple(origins))

    def __add__(self, other: "Traced") -> "Traced":
        return Traced(self.text + other.text, self.origins + other.origins)

    def __getitem__(self, where: slice) -> "Traced":
        return Traced(self.text[where], self.origins[where])

    def __len__(self) -> int:
        return len(self.text)

    @property
    def unknown(self) -> Unknown | None:
        return next((origin.unknown for origin in self.origins if origin.unknown), None)

    @property
    def is_unset(self) -> bool:
        """Whether it is empty unless the environment sets a variable."""
        return all(origin.unknown and origin.unknown.is_unset for origin in self.origins)

    @property
    def span(self) -> Span | None:
        """Where all of it is written or computed, if that is one place."""
        return hull(origin.spans[0] if origin.spans else None for origin in self.origins)

    @property
    def start(self) -> Span | None:
        return next((origin.spans[0] for origin in self.origins if origin.spans), None)

    def through(self, span: Span | None) -> "Traced":
        """The same text, with the reference at `span` added to each character's origin."""
        if not span:
            return self
        return Traced(self.text, tuple(Origin((*spans, span), unknown) for spans, unknown in self.origins))

    def unsure(self, unknown: Unknown) -> "Traced":
        return Traced(self.text, tuple(Origin(spans, own or unknown) for spans, own in self.origins))

    def words(self) -> list["Traced"]:
        return [self[match.start() : match.end()] for match in re.finditer(r"[^ \t\n]+", self.text)]


def hull(spans: Iterable[Span | None]) -> Span | None:
    """The one span that these spans fill without a gap, or None."""
    whole = None
    for span in spans:
        if not span or (whole and (span.file is not whole.file or not whole.start <= span.start <= whole.end)):
            return None
        whole = Span(span.file, whole.start, max(whole.end, span.end)) if whole else span
    return whole
