"""The flags of a command."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from meshsweep.jobs.entries import Edit, Entry, insertion, line_around, newline_of, replacement
from meshsweep.shell.traced import HOLE, Span, Traced, Unknown

_FLAG = re.compile(r"--([A-Za-z][\w.:-]*)(=|$)")
# As LLaMA-Factory takes them after a config file.
_OVERRIDE = re.compile(r"([a-z]\w*)(=)")
_WORDS = {"true": True, "false": False}


def key_of(name: str) -> str:
    return name.replace("-", "_")


def is_label(key: str) -> bool:
    """Whether a flag only names a run or its logs, and so may follow the layout."""
    return bool(re.search(r"wandb|tensorboard|run_name|logging_dir|exp_name", key))


def _typed(text: str) -> Any:
    if re.fullmatch(r"-?[0-9][0-9_]{0,17}", text):
        return int(text.replace("_", ""))
    return None if text == "None" else _WORDS.get(text.lower(), text)


def spelled(name: str, value: Any) -> str:
    values = () if value is True else value if isinstance(value, tuple) else (value,)
    return " ".join([f"--{name}", *map(str, values)])


class Flags:
    """Of a flag that is given twice, the last counts."""

    def __init__(self, words: Sequence[Traced]) -> None:
        self.entries: dict[str, Entry] = {}
        self.words: dict[str, list[Traced]] = {}  # each flag's values
        self.operands: list[Traced] = []  # the words before the first flag
        self.loose: list[Unknown] = []  # unknown words that are no flag's first value, and so may be flags themselves
        names: dict[str, Traced] = {}
        values = self.operands
        for word in words:
            if match := _FLAG.match(word.text) or (
                all(name.text[0] != "-" for name in names.values()) and _OVERRIDE.match(word.text)
            ):
                key = key_of(match[1])
                names[key] = word[: match.end(1)]
                self.words[key] = [word[match.end() :]] if match[2] else []
                values = self.words[key]
            elif word.unknown and word.text.lstrip("-") == HOLE and (values or word.text != HOLE):
                self.loose.append(word.unknown)
            else:
                values.append(word)
        for key, given in self.words.items():
            typed = [_typed(word.text) for word in given]
            value = tuple(typed) if len(typed) > 1 else typed[0] if typed else True
            # torchtitan turns a switch off as --compile.no-enable.
            value = False if ".no_" in key else value
            self.entries[key.replace(".no_", ".")] = Entry(value, names[key], Traced.joined(given, " "))

    def _is_shared(self, entry: Entry, changes: Mapping[str, Any]) -> bool:
        """Whether its value is also part of one that must stay, such as the path of a checkpoint."""
        own = {origin.spans[0] for origin in entry.text.origins if origin.spans}
        changing = set(map(key_of, changes))
        others = (other for key, other in self.entries.items() if key not in changing and not is_label(key))
        return any(origin.spans and origin.spans[0] in own for other in others for origin in other.text.origins)

    def edits(self, changes: Mapping[str, Any], at_use: bool) -> list[Edit]:
        edits, added = [], []
        for name, value in changes.items():
            if not (entry := self.entries.get(key_of(name))):
                added.append(spelled(name, value))
            elif value is None or (isinstance(value, bool) and not entry.text):
                edits += _removal(entry)
            else:
                text = " ".join(map(str, value if isinstance(value, tuple) else [value]))
                edits += replacement(entry, text, at_use or self._is_shared(entry, changes))
        gone = {key_of(name) for name, value in changes.items() if value is None or value is False}
        kept = [entry.key.span for key, entry in self.entries.items() if key not in gone and not entry.key.unknown]
        # New flags get lines of their own if the others have, and go beside the batch's.
        anchors = [(bool(line_around(_with_quotes(s))[0].strip()), "batch" not in s.text, s) for s in kept if s]
        return edits + ([_addition(min(anchors, key=lambda each: each[:2])[2], added)] if added and anchors else [])


def _with_quotes(span: Span) -> Span:
    """The span, widened by the quotes that enclose only it, or its first or last word."""
    text, start, end = span.file.text, span.start, span.end
    for quote in "\"'":
        opens = text[start - 1 : start] == quote and text[start - 2 : start - 1] != "="
        closes, inside = text[end : end + 1] == quote, span.text.count(quote) % 2
        if inside or (opens and closes):
            start, end = start - (opens and not (inside and closes)), end + closes
    return Span(span.file, start, end)


def _removal(entry: Entry) -> list[Edit]:
    if not (key := entry.key.span) or not (last := entry.use if entry.text else key):
        return []
    span = _with_quotes(Span(key.file, key.start, last.end))
    text, (before, after) = span.file.text, line_around(span)
    above = text[: span.start - len(before)].removesuffix(newline_of(span))
    if before.strip() or after.strip() not in ("", "\\"):
        return [Edit(span._replace(end=span.end + (after[:1] == " " and before[-1:] in ("", " "))), "")]
    # It has a line to itself. Where that ends a continued command, the backslash above goes too.
    start = len(above[:-1].rstrip(" \t")) if above.endswith("\\") and not after.strip() else len(above)
    return [Edit(Span(span.file, start, span.end + len(after)), "")]


def _addition(anchor: Span, flags: list[str]) -> Edit:
    anchor = _with_quotes(anchor)
    before, after = line_around(anchor)
    if before.strip():
        return insertion(anchor, "".join(f"{flag} " for flag in flags))
    above = anchor.file.text[: anchor.start - len(before)].rstrip("\r\n")
    ending = " \\\n" if after.endswith("\\") or above.endswith("\\") else "\n"
    return insertion(anchor, "".join(f"{flag}{ending}{before}" for flag in flags))
