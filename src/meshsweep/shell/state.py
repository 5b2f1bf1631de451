"""A shell's variables, and what is left of them after a branch that may or may not be taken."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from meshsweep.shell.traced import Traced, Unknown

# By index. A plain variable has only "0". A variable is never changed in place, so that states can share it.
Variable = Mapping[str, Traced]
# The positional parameters are this array.
ARGUMENTS = "@"


def array(values: Iterable[Traced]) -> Variable:
    return {str(index): value for index, value in enumerate(values)}


@dataclass
class State:
    folder: Path
    variables: dict[str, Variable] = field(default_factory=dict)
    exported: frozenset[str] = frozenset()
    exports_all: bool = False
    # What the script has written so far, by the path as it gave it.
    written: dict[str, Traced] = field(default_factory=dict)

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), written=dict(self.written))

    def value(self, name: str) -> Traced | None:
        return self.variables.get(name, {}).get("0")

    def set(self, name: str, value: Traced, index: str = "0") -> None:
        self.variables[name] = {**self.variables.get(name, {}), index: value}
        self.exported |= {name} if self.exports_all else set()

    def file(self, name: Traced) -> Traced | None:
        """The content of a file that the script has written."""
        return self.written.get(os.path.normpath(name.text))

    def for_child(self) -> "State":
        inherited = {name: value for name, value in self.variables.items() if name in self.exported}
        return replace(self.copy(), variables=inherited, exports_all=False)


def _either_text(one: Traced, other: Traced, why: Unknown) -> Traced:
    """The words that both begin and end with stay sure, since a branch mostly adds a flag to a long list."""
    if one.text == other.text:
        return other if other.unknown else one
    ours, theirs = one.words(), other.words()
    if max(len(ours), len(theirs)) < 2 and not re.match(r"\s*--", one.text + other.text):
        return Traced.hole(why)
    return Traced.joined(_either_list(ours, theirs, why), " ")


def _either_list(ours: list[Traced], theirs: list[Traced], why: Unknown) -> list[Traced]:
    def shared(first: list[Traced], second: list[Traced]) -> int:
        same = (
            one.text == other.text and bool(one.unknown) == bool(other.unknown)
            for one, other in zip(first, second, strict=False)
        )
        return len(list(itertools.takewhile(bool, same)))

    head = shared(ours, theirs)
    tail = shared(ours[head:][::-1], theirs[head:][::-1])
    differing = [*ours[head : len(ours) - tail], *theirs[head : len(theirs) - tail]]
    return [*ours[:head], *(word.unsure(why) for word in differing), *ours[len(ours) - tail :]]


def either(one: State, other: State, why: Unknown) -> State:
    """The state after one of two ways was taken."""
    merged = replace(one.copy(), exported=one.exported | other.exported)
    for name in one.variables.keys() | other.variables.keys():
        ours, theirs = one.variables.get(name, {}), other.variables.get(name, {})
        if ours is theirs:
            continue
        keys = dict.fromkeys([*ours, *theirs])
        if name == ARGUMENTS or (len(keys) > 1 and all(map(str.isdecimal, keys))):
            merged.variables[name] = array(_either_list([*ours.values()], [*theirs.values()], why))
        else:
            nothing = Traced()
            merged.variables[name] = {
                key: _either_text(ours.get(key, nothing), theirs.get(key, nothing), why) for key in keys
            }
    for path in one.written.keys() | other.written.keys():
        first, second = one.written.get(path), other.written.get(path)
        # A file that only one way writes is there whenever it is needed.
        is_in_doubt = first and second and first.text != second.text
        merged.written[path] = Traced.hole(why) if is_in_doubt else first or second or Traced()
    return merged
