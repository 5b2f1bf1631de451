"""What a script asks of SLURM or PBS in its first lines."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

_SHORT = {
    **{"N": "nodes", "n": "ntasks", "G": "gpus", "p": "partition", "A": "account", "q": "qos", "C": "constraint"},
    **{"x": "exclude", "t": "time", "J": "job-name", "o": "output", "e": "error", "c": "cpus-per-task"},
    **{"w": "nodelist", "a": "array", "d": "dependency", "D": "chdir"},
}
_PASSED_ON = ("ntasks-per-node", "gpus-per-node", "gpus-per-task", "gpus", "cpus-per-task")
_OF_PBS = {"q": "partition", "A": "account"}


def head_of(script: str) -> str:
    """The comments and empty lines before its first command."""
    head = re.match(r"(?:[ \t]*(?:#.*)?\n)*", script)
    return head[0] if head else ""


def slurm_options(words: Sequence[str]) -> dict[str, str]:
    """SLURM's options by their long names. An option without a value maps to the empty string."""
    options, name = dict[str, str](), ""
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            options[name], name = value, "" if has_value else name
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name = _SHORT[word[1]]
            options[name], name = word[2:], "" if word[2:] else name
        elif re.match(r"-[A-Za-z]", word):
            name = ""
        elif name:
            options[name], name = word, ""
    return options


def _count(text: str | None) -> int | None:
    """The count in `8`, `a100:8` or `gpu:a100:8`."""
    match = re.fullmatch(r"(?:[\w.-]+:)*([1-9][0-9]{0,6})(?:-\1)?", text or "")
    return int(match[1]) if match else None


class Request(NamedTuple):
    options: dict[str, str]

    @staticmethod
    def of_script(text: str) -> "Request":
        """Schedulers stop reading at the first command."""
        head = head_of(text + "\n")
        options: dict[str, str] = {}
        for scheduler, line in re.findall(r"^#(SBATCH|PBS)[ \t]+(.*)", head, re.MULTILINE):
            try:
                words = shlex.split(line, comments=True)
            except ValueError:
                continue
            options |= slurm_options(words) if scheduler == "SBATCH" else _pbs_options(words)
        return Request(options)

    def number(self, name: str) -> int | None:
        return _count(self.options.get(name))

    @property
    def nodes(self) -> int | None:
        return self.number("nodes")

    @property
    def tasks(self) -> int | None:
        return self.number("ntasks") or (self.nodes or 0) * (self.number("ntasks-per-node") or 0) or None

    @property
    def gpus_per_node(self) -> int | None:
        of_gres = next((each for each in self.options.get("gres", "").split(",") if each.startswith("gpu")), None)
        of_tasks = (self.number("gpus-per-task") or 0) * (self.number("ntasks-per-node") or 0)
        in_all = (self.number("gpus") or 0) // self.nodes if self.nodes else 0
        return self.number("gpus-per-node") or _count(of_gres) or of_tasks or in_all or None

    @property
    def variables(self) -> dict[str, str]:
        """The scheduler's environment variables. The job id is made up, for scripts that test whether it is set."""
        values = {
            **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID"), "1" if self.options else None),
            **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), self.nodes),
            **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), self.tasks),
            "SLURM_GPUS_ON_NODE": self.gpus_per_node,
            **{f"SLURM_{name.upper().replace('-', '_')}": self.options.get(name) for name in _PASSED_ON},
        }
        return {name: str(value) for name, value in values.items() if value}


def _pbs_options(words: Sequence[str]) -> dict[str, str]:
    text = " ".join(words)
    options = {_OF_PBS[flag]: value for flag, value in re.findall(r"(?<!\S)-([qA]) ?(\S+)", text)}
    sizes = {"nodes": r"(?:select|nodes)=(\d+)", "gpus-per-node": r":n?gpus=(\d+)"}
    return options | {name: match[1] for name, pattern in sizes.items() if (match := re.search(pattern, text))}
