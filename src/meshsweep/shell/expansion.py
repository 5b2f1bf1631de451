"""From the words of a script to their values: quotes, variables, defaults, arithmetic and word splitting."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tree_sitter import Node

from meshsweep.shell.arithmetic import calculate
from meshsweep.shell.grammar import INLINE_COMMENT
from meshsweep.shell.state import ARGUMENTS, State
from meshsweep.shell.traced import Span, Traced, Unknown

_SUBSTITUTIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
_QUOTES = ("string", "raw_string", "ansi_c_string")
_PARAMETER = re.compile(r"\$\{?([#!](?=[\w@]))?([A-Za-z_]\w*|\d+|[@*#?$!-])(?:\[([^\]]*)\])?")
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|//?|\^\^?|,,?|:")
# An escape, or a reference that the grammar left in plain text, as it does in patterns.
_IN_PLAIN_TEXT = re.compile(rf"\\(.)|\$([A-Za-z_]\w*)|\$\{{(\w+)\}}|({INLINE_COMMENT})|\$[({{]|`", re.DOTALL)
_BRACES = re.compile(r"([\w./=-]*)\{([\w./,-]+)\}([\w./-]*)")
_LONGEST_MATCHED = 2000
_DEEPEST_ARITHMETIC = 10


class Part(NamedTuple):
    value: Traced
    is_quoted: bool
    begins_word: bool = False  # as each further element of "${array[@]}" does


class Shell(Protocol):
    state: State
    source: Traced  # the text that the nodes are of

    def output_of(self, node: Node) -> Traced: ...

    def spend(self, characters: int) -> None: ...


class _Unsettled(Exception):
    pass


def pattern_of(parts: list[Part]) -> str:
    """For fnmatch, which negates a class only with `!`."""
    texts = (glob.escape(value.text) if is_quoted else value.text.replace("[^", "[!") for value, is_quoted, _ in parts)
    return "".join(texts)


def _in_braces(text: str) -> list[str]:
    """The words of `{1..8..2}` or `a{b,c}`. There are none for a text with quotes, variables or further braces."""
    if not (match := _BRACES.fullmatch(text)):
        return []
    choices = match[2].split(",") if "," in match[2] else []
    if numbers := re.fullmatch(r"(\d{1,3})\.\.(\d{1,3})(?:\.\.([1-9]\d{0,2}))?", match[2]):
        first, last, step = (int(each or 1) for each in numbers.groups())
        sign = 1 if first <= last else -1
        choices = [str(number) for number in range(first, last + sign, sign * step)]
    return [match[1] + choice + match[3] for choice in choices]


def whole(parts: list[Part]) -> Traced:
    return Traced.joined(Traced.made(" " * part.begins_word) + part.value for part in parts)


class Expander:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def text_of(self, node: Node) -> str:
        return self._shell.source.text[node.start_byte : node.end_byte]

    def span_of(self, start: int, end: int) -> Span | None:
        first, last = self._shell.source[start : start + 1].start, self._shell.source[end - 1 : end].start
        is_one_place = first and last and first.file is last.file and first.start < last.end
        return Span(first.file, first.start, last.end) if first and last and is_one_place else first

    def unknown_at(self, node: Node, what: str) -> Unknown:
        return Unknown(what, self.span_of(node.start_byte, node.end_byte))

    def value(self, node: Node) -> Traced:
        """The node's value without word splitting, as in an assignment."""
        return whole(self.parts(node))

    def words(self, node: Node) -> list[Traced]:
        if choices := _in_braces(self.text_of(node)):
            return [*map(Traced.made, choices)]
        words: list[Traced] = []
        is_open = False
        for value, is_quoted, begins_word in self.parts(node):
            is_open = is_open and not begins_word
            if not (is_quoted or value.text):
                continue
            for index, piece in enumerate([value] if is_quoted else value.words()):
                if is_open and not index and (is_quoted or value.text[0] not in " \t\n"):
                    piece = words.pop() + piece
                words.append(piece)
            is_open = is_quoted or value.text[-1] not in " \t\n"
        return words

    def parts(self, node: Node, is_quoted: bool = False) -> list[Part]:
        start, end = node.start_byte, node.end_byte
        if node.type == "string":
            inner = self.between(node, start + 1, end - 1, is_quoted=True)
            # "${array[@]}" of an empty array is no word at all.
            return inner or ([] if "@" in self.text_of(node) else [Part(Traced(), True)])
        if node.type in _QUOTES:
            inner_text = self._shell.source[start + 1 + (node.type == "ansi_c_string") : end - 1]
            if node.type == "ansi_c_string":
                inner_text = Traced.made(inner_text.text.replace("\\n", "\n").replace("\\t", "\t"))
            return [Part(inner_text, True)]
        if node.type in _SUBSTITUTIONS:
            return self._substituted(node, is_quoted)
        return self.between(node, start, end, is_quoted)

    def between(self, node: Node, start: int, end: int, is_quoted: bool, escaped: str = '$`"\\\n') -> list[Part]:
        """Expands a stretch of a node. Within quotes, a backslash escapes only the characters in `escaped`."""
        parts: list[Part] = []
        for inner in self._nested(node, start, end):
            parts += self._plain(start, self._start_of(inner), is_quoted, escaped)
            parts += self.parts(inner, is_quoted)
            start = inner.end_byte
        return parts + self._plain(start, end, is_quoted, escaped)

    def _nested(self, node: Node, start: int, end: int) -> Iterator[Node]:
        for child in node.children:
            if child.type not in (*_SUBSTITUTIONS, *_QUOTES):
                yield from self._nested(child, start, end)
            elif start <= self._start_of(child) and child.end_byte <= end:
                yield child

    def _start_of(self, node: Node) -> int:
        """Within a string, the grammar counts the blanks before a substitution as part of it."""
        return node.end_byte - len(re.sub(r"^(?:\s|\\\n)+", "", self.text_of(node)))

    def _plain(self, start: int, end: int, is_quoted: bool, escaped: str) -> list[Part]:
        source, parts = self._shell.source, []
        for match in _IN_PLAIN_TEXT.finditer(source.text, start, end):
            if match[1] and is_quoted and match[1] not in escaped:
                continue
            parts.append(Part(source[start : match.start()], is_quoted))
            start, span = match.end(), self.span_of(*match.span())
            if name := match[2] or match[3]:
                parts += [Part(value, is_quoted) for value in self._elements(name, None, span)]
            elif not (match[1] or match[4]):
                parts.append(Part(Traced.hole(Unknown("this substitution is not understood", span)), is_quoted))
            elif match[1] and match[1] != "\n":
                parts.append(Part(source[start - 1 : start], True))
        return [part for part in (*parts, Part(source[start:end], is_quoted)) if part.value.text]

    def _substituted(self, node: Node, is_quoted: bool) -> list[Part]:
        start, end = self._start_of(node), node.end_byte
        text, span = self._shell.source.text[start:end], self.span_of(start, end)
        if node.type == "arithmetic_expansion" or (text.startswith("$((") and text.endswith("))")):
            brackets = 1 if text.startswith("$[") else 2
            expression = whole(self.between(node, start + 1 + brackets, end - brackets, is_quoted=True))
            return [Part(self.arithmetic(expression, span), is_quoted)]
        if node.type == "command_substitution":
            return [Part(self._shell.output_of(node).through(span), is_quoted)]
        try:
            return self._parameter(node, start, span, is_quoted)
        except _Unsettled as unsettled:
            return [Part(Traced.hole(unsettled.args[0]), is_quoted)]

    def arithmetic(self, expression: Traced, span: Span | None) -> Traced:
        try:
            return Traced.made(str(self._number(expression, span)), span)
        except _Unsettled as unsettled:
            return Traced.hole(unsettled.args[0]._replace(is_unset=False))

    def _number(self, expression: Traced, span: Span | None, depth: int = 0) -> int:
        def value_of(name: str) -> int:
            return self._number(Traced.joined(self._elements(name, None, span)), span, depth + 1)

        try:
            if depth < _DEEPEST_ARITHMETIC:
                return calculate(_known(expression), value_of)
        except (ValueError, ZeroDivisionError):
            pass
        raise _Unsettled(Unknown("this arithmetic cannot be worked out", span))

    def _elements(self, name: str, index: str | None, span: Span | None) -> list[Traced]:
        variables = self._shell.state.variables
        arguments = variables.get(ARGUMENTS, {})
        if name in "@*":
            values = list(arguments.values())
        elif index in ("@", "*") and name in variables:
            values = list(variables[name].values())
        elif name == "#":
            values = [Traced.made(str(len(arguments)))]
        else:
            is_argument = name.isdecimal() and name != "0"
            value = arguments.get(str(int(name) - 1)) if is_argument else variables.get(name, {}).get(index or "0")
            if value is None:
                return [Traced.hole(Unknown(f"${name} is not set", span, is_unset=name not in "?$!-"))]
            values = [value]
        self._shell.spend(sum(map(len, values)))
        return [value.through(span) for value in values]

    def index(self, name: str, key: Traced) -> str | None:
        """The key of an array's element, or None if it is unknown. A key that is no number is taken as it stands."""
        number = self.arithmetic(key, None)
        is_word = key.text in self._shell.state.variables.get(name, {}) or number.unknown
        return None if key.unknown else key.text if is_word else number.text

    def _parameter(self, node: Node, start: int, span: Span | None, is_quoted: bool) -> list[Part]:
        text, end = self._shell.source.text, node.end_byte - (node.type == "expansion")
        not_understood = _Unsettled(Unknown("this expansion is not understood", span))
        if not (match := _PARAMETER.match(text, start, end)):
            raise not_understood
        prefix, name, index = match.groups()
        if index and index not in "@*":
            index = self.index(name, whole(self.between(node, *match.span(3), is_quoted=True))) or "unknown"
        values = self._elements(name, index, span)
        is_list, value = name in "@*" or index in ("@", "*"), Traced.joined(values, " ")
        if prefix == "#":
            _known(value)
            return [Part(Traced.made(str(len(values) if is_list else len(value)), span), is_quoted)]
        if prefix == "!":
            if is_list or not _known(value).isidentifier():
                raise not_understood
            name, values = value.text, self._elements(value.text, None, span)
            value = values[0]
        as_it_is = [Part(each, is_quoted, bool(place)) for place, each in enumerate(values)]
        as_it_is = [Part(value, is_quoted)] if "*" in (name, index) else as_it_is
        if match.end() == end:
            return as_it_is
        if not (sign := _OPERATOR.match(text, match.end(), end)):
            raise not_understood

        def operand() -> list[Part]:
            parts = self.between(node, sign.end(), end, is_quoted and sign[0][-1] in "-=+")
            return [part._replace(value=part.value.through(span)) for part in parts]

        if sign[0][-1] in "-=+?":
            is_absent = value.is_unset and bool(value.text or sign[0][0] == ":" or not values)
            if not is_absent and all(origin.unknown for origin in value.origins) and value.text:
                raise _Unsettled(value.unknown)
            if sign[0][-1] == "+":
                return ([] if is_absent else operand()) or [Part(Traced(), is_quoted)]
            if not is_absent or sign[0][-1] == "?":
                return as_it_is
            if sign[0][-1] == "=":
                self._shell.state.set(name, whole(operand()))
            return operand() or [Part(Traced(), is_quoted)]
        _known(whole(operand()))
        if is_list and sign[0] == ":":
            chosen = [Traced(), *values] if name in "@*" else values
            chosen = chosen[self._slice(whole(operand()), len(chosen), span)]
            return [Part(each, is_quoted, bool(place)) for place, each in enumerate(chosen)]
        if is_list or (len(value) > _LONGEST_MATCHED and sign[0][0] in "#%"):
            raise not_understood
        # Tidying the blanks of a list of arguments leaves its unknown words as they are.
        if not (sign[0] == "//" and whole(operand()).text[:1].isspace()):
            _known(value)
        if sign[0] == ":":
            return [Part(value[self._slice(whole(operand()), len(value), span)], is_quoted)]
        if (changed := _edited(value, sign[0], operand())) is None:
            raise not_understood
        return [Part(changed, is_quoted)]

    def _slice(self, given: Traced, size: int, span: Span | None) -> slice:
        offset, has_length, length = given.text.partition(":")
        start = self._number(Traced.made(offset), span)
        start += size if start < 0 else 0
        count = self._number(Traced.made(length), span) if has_length else size
        return slice(start, start + count if count >= 0 else count) if start >= 0 else slice(0)


def _known(value: Traced) -> str:
    if value.unknown:
        raise _Unsettled(value.unknown)
    return value.text


def _edited(value: Traced, sign: str, operand: list[Part]) -> Traced | None:
    """For the operators that change the case, cut off an end, or replace. None for a pattern that is too rich."""
    text, pattern = value.text, pattern_of(operand)
    if sign[0] in "^,":
        count = len(text) if len(sign) > 1 else 1
        return Traced.made((str.upper if sign[0] == "^" else str.lower)(text[:count]) + text[count:])
    if sign[0] in "#%":
        cuts = range(len(text) + 1)[:: 1 if sign in ("#", "%%") else -1]
        if sign[0] == "#":
            return value[next((cut for cut in cuts if fnmatch.fnmatchcase(text[:cut], pattern)), 0) :]
        return value[: next((cut for cut in cuts if fnmatch.fnmatchcase(text[cut:], pattern)), len(text))]
    # The first slash that is not quoted ends the pattern.
    marked = "".join(part.value.text.replace("/", "/" if part.is_quoted else "\0") for part in operand)
    old, _, new = marked.partition("\0")
    if re.search(r"[*?\[]|^[#%]", old):
        return None
    pieces, start = [], 0
    for match in list(re.finditer(re.escape(old), text))[: None if sign == "//" else 1] if old else ():
        pieces += [value[start : match.start()], Traced.made(new.replace("\0", "/"))]
        start = match.end()
    return Traced.joined([*pieces, value[start:]])
