"""Where a command's trainer begins, and how many ranks its launcher starts."""

import re
from collections.abc import Sequence

from meshsweep.jobs.entries import Unsettled
from meshsweep.jobs.flags import Flags
from meshsweep.jobs.header import Request, slurm_options
from meshsweep.shell.files import locate
from meshsweep.shell.script import Command
from meshsweep.shell.traced import HOLE, Traced, Unknown
from meshsweep.text import read_text

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_LAUNCHER_MODULES = (*_TORCHRUN, "accelerate.commands.launch", "deepspeed.launcher.launch", "deepspeed.launcher.runner")
_COMMANDS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|(ba)?sh|env|apptainer|singularity|shifter|.*\.sh")
_PROGRAMS = ("llamafactory-cli", "lmf", "axolotl", "trl")


def _name(word: Traced) -> str:
    return word.text.rpartition("/")[2]


def split(words: Sequence[Traced]) -> tuple[list[Traced], list[Traced]]:
    """The launcher's words, and the trainer's from its program on. If the program is unknown, both have all."""
    for place, word in enumerate(words):
        is_module = place and words[place - 1].text in ("-m", "--module") and word.text not in _LAUNCHER_MODULES
        if is_module or word.text.endswith(".py") or _name(word) in _PROGRAMS:
            return list(words[:place]), list(words[place:])
    return list(words), list(words)


class Launcher:
    def __init__(self, command: Command, request: Request) -> None:
        self._words, self._state = [*command.starters, *split(command.words)[0]], command.state
        self._names = [*map(_name, self._words)]
        self.flags, self._program = Flags(self._words), _name(split(command.words)[1][0])
        self.srun_options = slurm_options(self._options_of("srun"))
        own = slurm_options(self._options_of("sbatch")) | self.srun_options
        self.request = Request(request.options | {name: value for name, value in own.items() if HOLE not in value})
        self._at = command.words[0].start

    def _options_of(self, program: str) -> list[str]:
        """The options of a program such as srun, up to the command that it starts."""
        options: list[str] = []
        for word in self._words[self._names.index(program) + 1 :] if program in self._names else ():
            is_value = options and re.fullmatch(r"-[^=]+", options[-1]) and not _COMMANDS.fullmatch(_name(word))
            if not (word.text.startswith("-") or is_value):
                break
            options.append(word.text)
        return options

    def _number(self, given: Traced | None, otherwise: int | None, what: str) -> int:
        """The given count, or `otherwise` if it is missing or only known when the script runs. Raises Unsettled."""
        if given and not given.unknown and (match := re.fullmatch(r"([1-9][0-9]{0,6})(:\1)?", given.text)):
            return int(match[1])
        if otherwise:
            return otherwise
        raise Unsettled((given and given.unknown) or Unknown(f"nothing gives the number of {what}", self._at))

    def _flag(self, *names: str) -> Traced | None:
        return next((self.flags.words[name][0] for name in names if self.flags.words.get(name)), None)

    @property
    def _visible(self) -> int | None:
        listed = self._state.value("CUDA_VISIBLE_DEVICES")
        is_list = listed and not listed.unknown and re.fullmatch(r"\d+(,\d+)*", listed.text)
        return listed.text.count(",") + 1 if listed and is_list else self.request.gpus_per_node

    def _nodes(self, given: Traced | None, default: int | None = 1) -> int:
        return self._number(given, self.request.nodes if given or not default else default, "nodes")

    def gpus_per_node(self) -> int:
        given = self._flag("nproc_per_node", "num_gpus", "num_accelerators")
        return self._number(given, self._visible, "GPUs in a node")

    def _slots(self) -> list[int]:
        """The GPUs of each host in DeepSpeed's host file, if that file is there."""
        path = (name := self._flag("hostfile")) and locate(name, self._state.folder)
        text = read_text(path, limit_mib=1) if path and path.is_file() else ""
        return [int(count) for count in re.findall(r"^[^#\s]+\s+slots=([1-9][0-9]{0,3})\b", text, re.MULTILINE)]

    def gpus(self, of_accelerate: int | None) -> int:
        """Raises Unsettled. `of_accelerate` is the number of processes in accelerate's config file."""
        names, request = self._names, self.request
        if "accelerate" in names or "accelerate.commands.launch" in names:
            given = self._flag("num_processes")
            in_all = (request.nodes or 1) * (self._visible or 0)
            return self._number(given, in_all if given else of_accelerate or in_all, "processes")
        if set(_TORCHRUN) & set(names) or self._flag("nproc_per_node"):
            given = self._flag("nproc_per_node")
            # An unknown word among the launcher's may hold both numbers.
            is_open = not given and bool(self.flags.loose)
            each = self._number(given, self._visible if given or is_open else 1, "GPUs in a node")
            return each * self._nodes(self._flag("nnodes"), None if is_open else 1)
        if "deepspeed" in names:
            if (listed := self._flag("include")) and re.fullmatch(
                r"[\w.-]+:\d+(,\d+)*(@[\w.-]+:\d+(,\d+)*)*", listed.text
            ):
                return listed.text.count(",") + listed.text.count(":")
            if (slots := self._slots()) and not self._flag("num_nodes", "exclude"):
                return len(slots) * self.gpus_per_node() if self._flag("num_gpus") else sum(slots)
            nodes = self._nodes(self._flag("num_nodes"), None if "hostfile" in self.flags.words else 1)
            return self.gpus_per_node() * nodes
        if {"mpirun", "mpiexec"} & set(names):
            after = (word for name, word in zip(names, self._words[1:], strict=False) if name in ("-n", "-np", "--np"))
            return self._number(next(after, None), (request.nodes or 0) * (request.gpus_per_node or 0), "ranks")
        if self._program in _PROGRAMS:
            each = self._number(self._state.value("NPROC_PER_NODE"), self._visible, "GPUs in a node")
            return each * self._nodes(self._state.value("NNODES"))
        return self._number(None, request.tasks if "srun" in names else self._visible == 1, "GPUs")
