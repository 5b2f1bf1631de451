"""The conditions of `test`, `[` and `[[`, which may be true, false or unknown."""

import fnmatch
import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meshsweep.shell.files import locate
from meshsweep.shell.traced import Traced, Unknown

_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = (*_OF_NUMBERS, "=", "==", "!=", "<", ">", "=~", "-nt", "-ot", "-ef")
_AND, _OR = ("&&", "-a"), ("||", "-o")


class Outcome(NamedTuple):
    holds: bool | None  # None where it is unknown
    why: Unknown = Unknown("it depends on what a command does")
    # Whether it assumes that a variable or an argument is unset. If the script then exits, the other way is taken.
    is_assumed: bool = False

    def negated(self) -> "Outcome":
        return self if self.holds is None else self._replace(holds=not self.holds)

    def both(self, other: "Outcome") -> "Outcome":
        decisive = next((each for holds in (False, None) for each in (self, other) if each.holds is holds), self)
        return decisive._replace(is_assumed=self.is_assumed or other.is_assumed)

    def either(self, other: "Outcome") -> "Outcome":
        return self.negated().both(other.negated()).negated()


class Operand(NamedTuple):
    value: Traced
    pattern: str | None = None  # within `[[ ]]`


def _is_filled(value: Traced) -> Outcome:
    if value.is_unset:
        return Outcome(False, is_assumed=True)
    if value.unknown and all(origin.unknown for origin in value.origins):
        return Outcome(None, value.unknown)
    return Outcome(True)


def _compared(left: Traced, sign: str, right: Operand) -> Outcome:
    if sign in ("=", "==", "!=") and not (left.text and right.value.text):
        filled = _is_filled(left + right.value)
        return filled if sign == "!=" else filled.negated()
    if unknown := left.unknown or right.value.unknown:
        return Outcome(None, unknown)
    if sign in _OF_NUMBERS:
        texts = [each.text.strip() or ("" if right.pattern is None else "0") for each in (left, right.value)]
        if all(re.fullmatch(r"[-+]?\d{1,18}", text) for text in texts):
            return Outcome(_OF_NUMBERS[sign](*map(int, texts)))
        # `[` fails on a word that is no number, and `[[` takes it for arithmetic.
        return Outcome(False if right.pattern is None else None)
    if sign in ("=", "==", "!="):
        is_equal = fnmatch.fnmatchcase(left.text, right.pattern) if right.pattern else left.text == right.value.text
        return Outcome(is_equal != (sign == "!="))
    return Outcome(None, Unknown(f"a test with {sign} is not worked out", left.start))


def _is_script_in(folder: Path, name: Traced) -> bool:
    return bool(re.fullmatch(r"[\w.-]{1,200}\.sh", name.text)) and (folder / name.text) == locate(name, folder)


def outcome_of(operands: Sequence[Operand], folder: Path) -> Outcome:
    """The job sees other files than we do. Only the scripts in its own folder are taken to be the same."""
    rest = list(operands)

    def is_next(*signs: str, place: int = 0) -> bool:
        return len(rest) > place and rest[place].value.text in signs

    def primary() -> Outcome:
        if is_next(*_BINARY, place=1) and len(rest) > 2:
            return _compared(rest.pop(0).value, rest.pop(0).value.text, rest.pop(0))
        first = rest.pop(0).value if rest else Traced()
        if first.text == "!" and rest:
            return primary().negated()
        if first.text == "(" and rest:
            outcome = alternatives()
            del rest[:1]
            return outcome
        if not (re.fullmatch(r"-[a-zA-Z]", first.text) and rest) or is_next(*_AND, *_OR):
            return _is_filled(first)
        filled = _is_filled(operand := rest.pop(0).value)
        if first.text in ("-f", "-e") and _is_script_in(folder, operand):
            return Outcome(True)
        about_file = Outcome(None, Unknown("it depends on the job's files", first.start))
        return {"-n": filled, "-z": filled.negated()}.get(first.text, about_file)

    def conjunction() -> Outcome:
        outcome = primary()
        while is_next(*_AND):
            del rest[0]
            outcome = outcome.both(primary())
        return outcome

    def alternatives() -> Outcome:
        outcome = conjunction()
        while is_next(*_OR):
            del rest[0]
            outcome = outcome.either(conjunction())
        return outcome

    result = alternatives()
    # Words that are left over make `[` fail.
    return Outcome(False) if rest and result.holds is not None else result
