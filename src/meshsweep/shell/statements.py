"""The flow of a script: assignments, branches, loops and functions. What a command does is left to a subclass."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence

from tree_sitter import Node

from meshsweep.errors import InputError
from meshsweep.shell.conditions import Operand, Outcome, outcome_of
from meshsweep.shell.expansion import Expander, pattern_of, whole
from meshsweep.shell.grammar import parse
from meshsweep.shell.state import State, Variable, either
from meshsweep.shell.traced import Traced, Unknown

MAX_STATEMENTS, MAX_EXPANDED, MAX_NESTING = 10_000, 1_000_000, 100
SUCCESS = Outcome(True)
Way = Callable[[], Outcome]
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*(\+\+|--|[-+*/%]?=(?!=))(.*)", re.DOTALL)
_STEP_BEFORE = re.compile(r"\s*(\+\+|--)\s*([A-Za-z_]\w*)\s*")
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, word: str, why: Unknown) -> None:
        self.word, self.why = word, why


class Statements:
    def __init__(self, state: State) -> None:
        self.state, self.source, self.expander = state, Traced(), Expander(self)
        self.functions: dict[str, tuple[Node, Traced]] = {}
        self.doubts: list[Unknown] = []
        self.given: Traced | None = None  # the standard input
        self.printed: list[Traced] = []
        self.starts = 0  # of trainings, so far
        self.hidden: list[dict[str, Variable | None]] = []  # for each call of a function, what its locals hide
        self._jumped: list[tuple[State, Unknown]] = []  # the states in which a branch may have left a loop or a call
        self._statements = self._expanded = self._nesting = 0

    def command(self, node: Node, more: Sequence[Node] = ()) -> Outcome:
        raise NotImplementedError

    def _limit(self, is_reached: bool, what: str) -> None:
        if is_reached:
            name = f"{self.source.start.file.path}: " if self.source.start else ""
            raise InputError(f"{name}the script is past the limit of {what}")

    def spend(self, characters: int) -> None:
        self._expanded += characters + 1
        self._limit(self._expanded > MAX_EXPANDED, f"{MAX_EXPANDED:,} expanded characters")

    def run_text(self, source: Traced, node: Node | None = None) -> Outcome:
        outer, self.source = self.source, source
        try:
            if not node:
                self.spend(len(source))
            return self.run(node or parse(source.text))
        finally:
            self.source = outer

    def run(self, node: Node) -> Outcome:
        self._statements += 1
        self._limit(self._statements > MAX_STATEMENTS, f"{MAX_STATEMENTS:,} evaluated statements")
        self._limit(self._nesting >= MAX_NESTING, f"{MAX_NESTING} levels of nesting")
        self._nesting += 1
        try:
            if node.is_error and not any(child.has_error for child in node.children):
                self.doubts.append(self.expander.unknown_at(node, "this part of the script is not understood"))
            # A method such as `_if_statement` handles the grammar's nodes of that type.
            handler: Callable[[Node], Outcome] | None = getattr(self, f"_{node.type}", None)
            return handler(node) if handler else self.run_all(node.named_children)
        finally:
            self._nesting -= 1

    def run_all(self, nodes: Sequence[Node]) -> Outcome:
        outcome = SUCCESS
        for node in nodes:
            outcome = outcome if node.type == "comment" else self.run(node)
        return outcome

    def branch(self, outcome: Outcome, if_true: Way, if_false: Way) -> Outcome:
        """Follows one way, or merges both if the outcome is unknown.

        A way that exits before it starts a training is a guard, which the job is taken to pass.
        """
        before, starts = self.state, self.starts

        def attempt(way: Way) -> tuple[State, Outcome] | None:
            self.state = before.copy()
            try:
                result = way()
            except Jump as jump:
                if jump.word == "exit" and self.starts == starts:
                    self.doubts += [jump.why] if outcome.holds is not None and not outcome.is_assumed else []
                    return None
                if outcome.holds is not None:
                    raise
                self._jumped += [] if jump.word == "exit" else [(self.state, outcome.why)]
                return None
            return self.state, result

        ways = [if_false, if_true] if outcome.holds is False else [if_true, if_false]
        first = attempt(ways[0])
        second = attempt(ways[1]) if outcome.holds is None or (not first and outcome.is_assumed) else None
        if first and second:
            self.state = either(first[0], second[0], outcome.why._replace(is_unset=False))
            return first[1] if first[1].holds == second[1].holds else outcome
        self.state, result = first or second or (before, SUCCESS)
        return result

    @contextlib.contextmanager
    def catching(self, *words: str) -> Iterator[None]:
        """Catches the jumps named by `words`, and merges the states of branches that may have jumped."""
        count = len(self._jumped)
        try:
            yield
        except Jump as jump:
            if jump.word not in words:
                raise
        finally:
            while len(self._jumped) > count:
                self.state = either(self.state, *self._jumped.pop())

    @contextlib.contextmanager
    def apart(self, state: State) -> Iterator[None]:
        """Runs the block as a child process with this state. Only the files that it writes outlast it."""
        outer, self.state = self.state, state
        with self.catching("exit", "return", "break", "continue"):
            yield
        outer.written, self.state = self.state.written, outer

    def captured(self, way: Way) -> tuple[Traced, Outcome]:
        outer, self.printed = self.printed, []
        try:
            outcome = way()
            return Traced.joined(self.printed), outcome
        finally:
            self.printed = outer

    def output_of(self, node: Node) -> Traced:
        output = self.captured(lambda: self._subshell(node))[0]
        return output[: len(output.text.rstrip("\n"))]

    def _subshell(self, node: Node) -> Outcome:
        outcome = Outcome(None)
        with self.apart(self.state.copy()):
            outcome = self.run_all(node.named_children)
        return outcome

    def _command(self, node: Node) -> Outcome:
        return self.command(node)

    def _file_redirect(self, node: Node) -> Outcome:
        """As in $(< file)."""
        self.printed.append(Traced.hole(self.expander.unknown_at(node, "it is read from a file")))
        return SUCCESS

    def _function_definition(self, node: Node) -> Outcome:
        self.functions[self.expander.text_of(node.named_children[0])] = _field(node, "body"), self.source
        return SUCCESS

    def _variable_assignment(self, node: Node) -> Outcome:
        target, given = _field(node, "name"), node.child_by_field_name("value")
        name, appends = self.expander.text_of(target).partition("[")[0], node.children[1].type == "+="
        if given and given.type == "array":
            self._assign_array(name, given, appends)
            return SUCCESS
        value, index = self.expander.value(given) if given else Traced(), "0"
        if value.unknown and value.unknown.what == f"${name} is not set" and value.text[1:2].isspace():
            # A list of arguments that begins as X="$X ...".
            value = value[1:]
        if key := target.child_by_field_name("index"):
            index = self.expander.index(name, self.expander.value(key)) or "unknown"
        self.state.set(
            name, self.state.variables.get(name, {}).get(index, Traced()) + value if appends else value, index
        )
        return SUCCESS

    def _assign_array(self, name: str, given: Node, appends: bool) -> None:
        elements = dict(self.state.variables.get(name, {}) if appends else {})
        count = max((int(key) + 1 for key in elements if key.isdecimal()), default=0)
        for child in (child for child in given.named_children if child.type != "comment"):
            if self.expander.text_of(child).startswith("[") and "]=" in (pair := self.expander.value(child)).text:
                elements[pair.text[1 : pair.text.index("]=")]] = pair[pair.text.index("]=") + 2 :]
                continue
            for word in self.expander.words(child):
                elements[str(count)], count = word, count + 1
        self.state.variables[name] = elements

    def _declaration_command(self, node: Node) -> Outcome:
        keyword = node.children[0].type
        flags = "".join(text for text in map(self.expander.text_of, node.named_children) if text.startswith("-"))
        for child in node.named_children:
            is_assignment = child.type == "variable_assignment"
            word = self.source[child.start_byte : child.end_byte] if is_assignment else self.expander.value(child)
            if not (match := re.match(r"[A-Za-z_]\w*(?=$|\+?=|\[)", word.text)):
                continue
            name = match[0]
            is_local = self.hidden and keyword in ("local", "declare", "typeset") and "g" not in flags
            if is_local and name not in self.hidden[-1]:
                self.hidden[-1][name] = self.state.variables.get(name)
                if "=" not in word.text:
                    self.state.variables.pop(name, None)
            if is_assignment:
                self._variable_assignment(child)
            elif "=" in word.text:
                self.state.set(name, word[len(name) + 1 :])
            elif re.search("[aA]", flags):
                self.state.variables.setdefault(name, {})
            if "i" in flags and (value := self.state.value(name)):
                self.state.set(name, self.expander.arithmetic(value, value.span))
            self.state.exported |= {name} if keyword == "export" or "x" in flags else set()
        return SUCCESS

    def _unset_command(self, node: Node) -> Outcome:
        for word in (word for child in node.named_children for word in self.expander.words(child)):
            self.state.variables.pop(word.text, None)
        return SUCCESS

    def calculate(self, expression: Traced) -> Outcome:
        """For `let` and `(( ))`, which may assign."""
        if before := _STEP_BEFORE.fullmatch(expression.text):
            expression = Traced.made(before[2] + before[1])
        if match := _ASSIGNMENT.fullmatch(expression.text):
            name, sign = match[1], match[2]
            operand = Traced.made("1") if sign in ("++", "--") else expression[match.start(3) :]
            expression = Traced.made("(" if sign == "=" else f"{name} {sign[0]} (") + operand + Traced.made(")")
        value = self.expander.arithmetic(expression, None)
        if match:
            self.state.set(match[1], value)
        return Outcome(None, value.unknown) if value.unknown else Outcome(value.text != "0")

    def _compound_statement(self, node: Node) -> Outcome:
        if node.children[0].type != "((":
            return self.run_all(node.named_children)
        return self.calculate(whole(self.expander.between(node, node.start_byte + 2, node.end_byte - 2, True)))

    def _test_command(self, node: Node) -> Outcome:
        bracket, operands = node.children[0].type, list[Operand]()
        if bracket == "((":
            return self._compound_statement(node)
        for leaf in _leaves(node.children[1:-1]):
            if bracket == "[":
                operands += map(Operand, self.expander.words(leaf))
            else:
                parts = self.expander.parts(leaf)
                operands.append(Operand(whole(parts), pattern_of(parts)))
        outcome = outcome_of(operands, self.state.folder)
        return outcome._replace(is_assumed=outcome.is_assumed or "$#" in self.expander.text_of(node))

    def _negated_command(self, node: Node) -> Outcome:
        return self.run_all(node.named_children).negated()

    def _list(self, node: Node, run_last: Callable[[Node], Outcome] | None = None) -> Outcome:
        first, last = node.named_children[0], node.named_children[-1]
        outcome = self.run(first)

        def go_on() -> Outcome:
            result = (run_last or self.run)(last)
            return result._replace(is_assumed=result.is_assumed or outcome.is_assumed)

        if any(child.type == "&&" for child in node.children):
            return self.branch(outcome, go_on, lambda: outcome._replace(holds=False))
        return self.branch(outcome, lambda: outcome._replace(holds=True), go_on)

    def _if_statement(self, node: Node) -> Outcome:
        clauses = [node, *(child for child in node.named_children if child.type in ("elif_clause", "else_clause"))]

        def run_from(index: int) -> Outcome:
            if index == len(clauses):
                return SUCCESS
            own = [child for child in clauses[index].children if child not in clauses]
            then = next((place for place, child in enumerate(own) if child.type == "then"), 0)
            test, body = ([child for child in part if child.is_named] for part in (own[:then], own[then:]))
            if not test:
                return self.run_all(body)
            return self.branch(self.run_all(test), lambda: self.run_all(body), lambda: run_from(index + 1))

        return run_from(0)

    def _case_statement(self, node: Node) -> Outcome:
        value = self.expander.value(_field(node, "value"))
        items = [child for child in node.named_children if child.type == "case_item"]

        def run_from(index: int) -> Outcome:
            if index == len(items):
                return SUCCESS
            if items[index].children[-1].type in (";&", ";;&"):
                self.doubts.append(self.expander.unknown_at(items[index], "falling through a case is not followed"))
            choices = items[index].children_by_field_name("value")
            patterns = [pattern_of(self.expander.parts(choice)) for choice in choices]
            outcome = Outcome(any(fnmatch.fnmatchcase(value.text, pattern) for pattern in patterns))
            outcome = Outcome(None, value.unknown) if value.unknown and "*" not in patterns else outcome
            body = [child for child in items[index].named_children if child not in choices]
            if "*" in patterns:
                return self.run_all(body)
            return self.branch(outcome, lambda: self.run_all(body), lambda: run_from(index + 1))

        return run_from(0)

    def _round(self, node: Node) -> Outcome:
        with self.catching("continue"):
            self.run(_field(node, "body"))
        return SUCCESS

    def _some_rounds(self, node: Node, why: Unknown) -> Outcome:
        """A loop of unknown length unsettles whatever it sets."""
        return self.branch(Outcome(None, why), lambda: self._round(node), lambda: SUCCESS)

    def _for_statement(self, node: Node) -> Outcome:
        name, given = self.expander.text_of(_field(node, "variable")), node.children_by_field_name("value")
        values = [word for child in given for word in self.expander.words(child)]
        with self.catching("break"):
            for value in values if given else self.state.variables.get("@", {}).values():
                self.state.set(name, value)
                self._some_rounds(node, value.unknown) if value.unknown else self._round(node)
        return SUCCESS

    def _c_style_for_statement(self, node: Node) -> Outcome:
        why = self.expander.unknown_at(node, "it is set in a loop that is not followed")
        for name in re.findall(r"(\w+)\s*=(?!=)", self.expander.text_of(node).partition(";")[0]):
            self.state.set(name, Traced.hole(why))
        with self.catching("break"):
            self._some_rounds(node, why)
        return SUCCESS

    def _while_statement(self, node: Node) -> Outcome:
        with self.catching("break"):
            while True:
                outcome = self.run_all(node.named_children[:-1])
                outcome = outcome.negated() if node.children[0].type == "until" else outcome
                if outcome.holds is None:
                    self._some_rounds(node, outcome.why)
                if not outcome.holds:
                    break
                before, starts = self.state.copy(), self.starts
                self._round(node)
                # A loop that retries a training, or that waits for something, would never end here.
                if self.starts > starts or self.state.variables == before.variables:
                    break
        return SUCCESS

    def _pipeline(self, node: Node, run_last: Callable[[Node], Outcome] | None = None) -> Outcome:
        *first, last = [child for child in node.named_children if child.type != "comment"]
        outer, outcome = self.given, Outcome(None)
        for child in first:
            with self.apart(self.state.copy()):
                self.given = self.captured(lambda child=child: self.run(child))[0]  # type: ignore[misc]
        with self.apart(self.state.copy()):
            outcome = (run_last or self.run)(last)
        self.given = outer
        return outcome

    def _redirected_statement(self, node: Node) -> Outcome:
        redirects = node.children_by_field_name("redirect") or node.named_children[1:]
        heredocs = [each for each in redirects if each.type == "heredoc_redirect"]
        redirects += [each for heredoc in heredocs for each in heredoc.children_by_field_name("redirect")]

        def redirected(body: Node) -> Outcome:
            # The grammar hangs the redirects of a list's last command on the whole list.
            if body.type in ("list", "pipeline"):
                return (self._list if body.type == "list" else self._pipeline)(body, redirected)
            return self._with_redirects(body, redirects)

        body = node.child_by_field_name("body")
        return redirected(body) if body else SUCCESS

    def _with_redirects(self, body: Node, redirects: list[Node]) -> Outcome:
        outer, target, more, piped = self.given, None, list[Node](), None
        for redirect in redirects:
            if redirect.type == "heredoc_redirect":
                self.given = self._heredoc(redirect)
                more += redirect.children_by_field_name("argument")
                piped = next((child for child in redirect.named_children if child.type == "pipeline"), None)
            elif redirect.type == "file_redirect":
                # Words after a redirect's file are further arguments.
                file, *rest = redirect.children_by_field_name("destination") or [redirect]
                more += rest
                if sign := re.match(r"[1&]?(>>?)(?!&)", self.expander.text_of(redirect)):
                    target = os.path.normpath(self.expander.value(file).text), sign[1] == ">>"
        output, outcome = self.captured(lambda: self.command(body, more) if body.type == "command" else self.run(body))
        if target:
            earlier = self.state.written.get(target[0], Traced()) if target[1] else Traced()
            self.state.written[target[0]] = earlier + output
        elif piped:
            self.given = output
            outcome = self.run_all(piped.named_children)
        else:
            self.printed.append(output)
        self.given = outer
        return outcome

    def _heredoc(self, node: Node) -> Traced:
        named = {child.type: child for child in node.named_children}
        if not named.keys() >= {"heredoc_start", "heredoc_body", "heredoc_end"}:
            return Traced.hole(self.expander.unknown_at(node, "this here-document is not understood"))
        body = named["heredoc_body"]
        start, end = (self.source.text.rfind("\n", 0, each.start_byte) + 1 for each in (body, named["heredoc_end"]))
        if re.search(r"['\"\\]", self.expander.text_of(named["heredoc_start"])):
            return self.source[start:end]
        # The grammar misplaces the substitutions of an indented body, but not those of a string.
        outer, self.source = self.source, Traced.made('"') + self.source[start:end]
        string = parse('"' + self.source.text[1:].replace('"', " ") + '"').descendant_for_byte_range(0, end - start + 2)
        parts = self.expander.between(string or body, 1, len(self.source), is_quoted=True, escaped="$`\\\n")
        self.source = outer
        return whole(parts)


def _field(node: Node, name: str) -> Node:
    """In a script with a syntax error, the last child stands in for a missing one."""
    return node.child_by_field_name(name) or node.children[-1]


def _leaves(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _leaves(node.children) if node.type in _EXPRESSIONS else [node]
