"""The commands of a script: the shell's own, further scripts, and the trainings that it starts."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from meshsweep.errors import InputError
from meshsweep.shell import programs
from meshsweep.shell.conditions import Operand, Outcome, outcome_of
from meshsweep.shell.files import Files, locate
from meshsweep.shell.state import ARGUMENTS, State, array
from meshsweep.shell.statements import MAX_NESTING, SUCCESS, Jump, Statements
from meshsweep.shell.traced import Traced, Unknown

SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub", ".pbs", ".job", ".batch")
_SHELLS = ("bash", "sh", "zsh")
# These start what follows them.
_STARTERS = (
    *(*_SHELLS, "srun", "sbatch", "qsub", "mpirun", "mpiexec", "torchrun", "exec", "nohup", "time", "env"),
    *("apptainer", "singularity", "docker", "podman", "shifter", "enroot", "numactl", "timeout"),
)
# A file of such a name sets up software, and not the training.
_OF_SOFTWARE = re.compile(r"activate|conda|bashrc|profile|module|setvars|spack", re.IGNORECASE)


class Command(NamedTuple):
    words: list[Traced]
    starters: list[Traced]  # the words of the commands that started its shell, such as srun
    state: State


class Script(NamedTuple):
    trainings: list[Command]
    doubts: list[Unknown]


class _Interpreter(Statements):
    def __init__(self, state: State, files: Files, is_training: Callable[[Sequence[Traced]], bool]) -> None:
        super().__init__(state)
        self._files, self._is_training = files, is_training
        self.trainings: list[Command] = []
        self._starters: list[Traced] = []
        self._running: list[str] = []

    def command(self, node: Node, more: Sequence[Node] = ()) -> Outcome:
        assignments = [child for child in node.named_children if child.type == "variable_assignment"]
        given = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *more]
        words = [word for child in given for word in self.expander.words(child)]
        if node.has_error:
            self.doubts.append(self.expander.unknown_at(node, "this command is not wholly understood"))
        before, exported, outer = dict(self.state.variables), self.state.exported, self.given
        self.run_all(assignments)
        if not words:
            return SUCCESS
        names = {self.expander.text_of(child.children[0]) for child in assignments}
        self.state.exported |= names
        for child in (child for child in node.named_children if child.type == "herestring_redirect"):
            self.given = self.expander.value(child.named_children[-1]) + Traced.made("\n")
        outcome = self._execute(words)
        self.given = outer
        self.state.exported -= names - exported
        for name in names:
            self.state.variables.update({name: before[name]}) if name in before else self.state.variables.pop(
                name, None
            )
        return outcome

    def _execute(self, words: list[Traced]) -> Outcome:
        name, rest = words[0].text, words[1:]
        if name.startswith("--"):
            self.doubts.append(Unknown("these flags follow the end of a command, and never reach it", words[0].start))
        if name in self.functions:
            return self._call(name, rest)
        if name in ("break", "continue") and rest and rest[0].text != "1":
            self.doubts.append(Unknown("a jump out of several loops is not followed", words[0].start))
        if name in ("exit", "return", "break", "continue"):
            raise Jump(name, Unknown(f"the script comes to {name}", words[0].start))
        if (outcome := self._built_in(name, rest)) is not None:
            return outcome
        if name not in programs.QUIET and self._starts_shell(words):
            return Outcome(None)
        if name not in programs.QUIET and self._is_training(words):
            self.trainings.append(Command(words, self._starters, self.state.copy()))
            self.starts += 1
        self.printed.append(
            programs.output_of(words, self.given, self.state.folder, lambda text: self.expander.arithmetic(text, None))
        )
        if name == "tee" and self.given:
            self.state.written |= {os.path.normpath(word.text): self.given for word in rest}
        why = Unknown(f"it depends on {name[:40]}, which is not run", words[0].start)
        return SUCCESS if name in programs.QUIET else Outcome(None, why)

    def _built_in(self, name: str, rest: list[Traced]) -> Outcome | None:
        """Runs a built-in command that we follow. Returns None for any other command."""
        state = self.state
        if name == "eval":
            return self.run_text(Traced.joined(rest, " "))
        if name in ("source", ".") and rest:
            self._source(rest[0], rest[1:])
        elif name in ("test", "["):
            return outcome_of([Operand(word) for word in (rest[:-1] if name == "[" else rest)], state.folder)
        elif name in ("false", "getopts"):
            return Outcome(False if name == "false" or not state.variables.get(ARGUMENTS) else None)
        elif name == "let":
            return [SUCCESS, *map(self.calculate, rest)][-1]
        elif name in ("cd", "pushd"):
            if rest and not rest[-1].unknown:
                state.folder = locate(rest[-1], state.folder) or Path(os.path.normpath(state.folder / rest[-1].text))
                state.set("PWD", Traced.made(str(state.folder)))
        elif name == "shift":
            count = int(rest[0].text) if rest and re.fullmatch(r"[0-9]{1,6}", rest[0].text) else 1
            state.variables[ARGUMENTS] = array(list(state.variables.get(ARGUMENTS, {}).values())[count:])
        elif name == "set":
            if rest and rest[0].text == "--":
                state.variables[ARGUMENTS] = array(rest[1:])
            elif flags := re.search(r"(?<!\S)([-+])(?:\w*a\w*|o allexport)", Traced.joined(rest, " ").text):
                state.exports_all = flags[1] == "-"
        elif name in ("read", "mapfile", "readarray") or (name == "printf" and rest and rest[0].text == "-v"):
            return self._read(rest)
        else:
            return None
        return SUCCESS

    def _read(self, words: list[Traced]) -> Outcome:
        """Only `read -d ''` of a whole here-document gives a known value."""
        why = Unknown("it is read while the job runs", words[0].start if words else None)
        names = [word.text for word in words if word.text.isidentifier()]
        takes_all = len(names) == 1 and any(not word.text for word in words)
        for name in names:
            self.state.set(name, self.given if takes_all and self.given else Traced.hole(why))
        return Outcome(None, why)

    def _call(self, name: str, arguments: list[Traced]) -> Outcome:
        body, source = self.functions[name]
        self.hidden.append({ARGUMENTS: self.state.variables.get(ARGUMENTS)})
        self.state.variables[ARGUMENTS], outcome = array(arguments), Outcome(None)
        try:
            with self.catching("return"):
                outcome = self.run_text(source, body)
        finally:
            for local, outer in self.hidden.pop().items():
                self.state.variables.pop(local, None)
                self.state.variables |= {} if outer is None else {local: outer}
        return outcome

    def _script(self, name: Traced) -> tuple[str, Traced] | None:
        """The script's path and text. None if it is missing, or already running, as one that submits itself is."""
        path = locate(name, self.state.folder)
        if written := self.state.file(name):
            found = name.text, written
        elif path and path.is_file():
            found = str(path), self._files.read(path)
        else:
            return None
        return None if found[0] in self._running else found

    def run_script(self, path: str, text: Traced) -> None:
        outer = self.state.variables.get("BASH_SOURCE", {})
        self.state.set("BASH_SOURCE", Traced.made(path))
        self._running.append(path)
        try:
            with self.catching("return"):
                self.run_text(text)
        finally:
            self._running.pop()
            self.state.variables["BASH_SOURCE"] = outer

    def _source(self, name: Traced, arguments: list[Traced]) -> None:
        if _OF_SOFTWARE.search(name.text.rpartition("/")[2]) or name.text.startswith("/etc/"):
            return
        if not (found := self._script(name)):
            self.doubts.append(Unknown("the file that it sources is not here", name.start))
            return
        self.state.variables |= {ARGUMENTS: array(arguments)} if arguments else {}
        self.run_script(*found)

    def _starts_shell(self, words: list[Traced]) -> bool:
        """Follows `bash -c`, another script, or a here-document for a shell."""
        names = [word.text.rpartition("/")[2] for word in words]
        for place, name in enumerate(names):
            inline = (
                place and re.fullmatch(r"-[a-z]*c[a-z]*", name) and set(_SHELLS) & set(names[max(0, place - 3) : place])
            )
            if inline and place + 1 < len(words):
                self._child(words[: place - 1], "bash", words[place + 1], words[place + 3 :])
                return True
            is_script = name.endswith(SCRIPT_SUFFIXES) or self.state.file(words[place])
            is_started = not place or (names[0] in _STARTERS and not any(".py" in each for each in names[:place]))
            if is_script and is_started and (found := self._script(words[place])):
                self._child(words[:place], *found, words[place + 1 :])
                return True
        if self.given and (names[-1] in _SHELLS or names[0] in ("sbatch", "qsub", *_SHELLS)):
            script, self.given = self.given, None
            self._child(words, "bash", script, [])
            return True
        return False

    def _child(self, starters: list[Traced], path: str, text: Traced, arguments: list[Traced]) -> None:
        state, outer = self.state.for_child(), self._starters
        state.variables |= {ARGUMENTS: array(arguments), "0": array([Traced.made(path)])}
        for word in starters:
            if match := re.match(r"([A-Za-z_]\w*)=", word.text):
                state.set(match[1], word[match.end() :])
                state.exported |= {match[1]}
        self._starters = [*outer, *starters]
        with self.apart(state):
            self.run_script(path, text)
        self._starters = outer


def evaluate(
    path: Path, files: Files, variables: Mapping[str, str], is_training: Callable[[Sequence[Traced]], bool]
) -> Script:
    """`variables` are the environment. Those named by a number are the script's arguments."""
    given = {name: Traced.made(value) for name, value in {"PWD": str(Path.cwd()), **variables}.items()}
    count = max((int(name) for name in given if name.isdecimal()), default=0)
    arguments = (given.get(str(n), Traced.hole(Unknown(f"${n} is not set", None, True))) for n in range(1, count + 1))
    named = {name: array([value]) for name, value in given.items() if not name.isdecimal()}
    named |= {"0": array([Traced.made(str(path.resolve()))]), ARGUMENTS: array(arguments)}
    interpreter = _Interpreter(State(path.resolve().parent, named, frozenset(given)), files, is_training)
    try:
        interpreter.run_script(str(path.resolve()), files.read(path))
    except Jump as jump:
        interpreter.doubts += [] if interpreter.trainings else [jump.why]
    except RecursionError:
        raise InputError(f"{path}: the script is past the limit of {MAX_NESTING} levels of nesting") from None
    return Script(interpreter.trainings, list(dict.fromkeys(interpreter.doubts)))
