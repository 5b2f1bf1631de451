"""The shell scripts of an export: the job's, each node's, and the trainer's command."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from meshsweep.errors import InputError
from meshsweep.export.header import Header
from meshsweep.schedulers.script import environment_lines, needs_login_shell
from meshsweep.schedulers.slurm_options import TASK_VARIABLES
from meshsweep.spec.job import Placement, Program
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.trainers import blanks

SUBMIT_COMMANDS = {"slurm": "sbatch", "pbs": "qsub"}
_NODE_FILE = "node.sh"
_VARIABLES_FILE = "variables.sh"
_COMMAND_FILE = "start.sh"
_RENAMED = {"MESHSWEEP_PYTHON": "JOB_PYTHON", "MESHSWEEP_RUN_DIR": "JOB_DIR"}
_OUR_VARIABLE = re.compile(rf"(\$\{{?)({'|'.join(_RENAMED)})\b")
# The shell expands nothing in single quotes, after a backslash or in a comment.
_SHELL_PIECE = re.compile(r"""(?P<inert>'[^']*'|\\.|(?<!\S)#[^\n]*)|"(?:\\.|[^"\\])*"|\$\{?\w+""", re.DOTALL)
# SLURM also takes PBS scripts, as on the rehearsal cluster.
_JOB_ID = {"slurm": "$SLURM_JOB_ID", "pbs": "${PBS_JOBID:-$SLURM_JOB_ID}"}
_NODE_RANK = {
    "slurm": "$SLURM_PROCID",
    # Cray's PALS, Open MPI, MPICH and srun.
    "pbs": "${PALS_RANKID:-${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${SLURM_PROCID:?mpiexec gave this task no rank}}}}",
}
# A scheduler runs a copy of the script, so the folder is also looked for where the original lies. For one task
# of an array, scontrol lists all of them.
_SUBMITTED_FROM = {
    "slurm": [
        '"$(dirname "$([ -z "$job_id" ] || scontrol show job "$job_id" | sed -n "s/^ *Command=//p" | head -1)")"',
        '"${SLURM_SUBMIT_DIR:-.}"',
    ],
    "pbs": ['"${PBS_O_WORKDIR:-${SLURM_SUBMIT_DIR:-.}}"'],
}
_UNBIND = """\
# mpiexec binds its task to a core or two, and this task starts every rank of the node.
taskset -pc "$(cat /sys/devices/system/cpu/online)" $$ >/dev/null || true"""
_CHECKS = """\
job_id={job_id}
script=$(readlink -f "$0")
cd "$(dirname "$script")"
{look_further}
[ -f {node} ] || {{ echo "{node} was not found; submit {job} from its own folder." >&2; exit 2; }}
job_dir=$PWD

blanks=$(grep -Hno --label={job} '{pattern}' - {files} <"$script" || true)
if [ -n "$blanks" ]; then
  printf 'This job is not ready. Fill in these places in %s:\\n%s\\n' "$PWD" "$blanks" >&2
  exit 2
fi
if [ -z "$job_id" ]; then
  echo "Nothing is left to fill in. Submit the job with: {submit} {job}"
  exit
fi
"""


def job_file(scheduler: str) -> str:
    return f"train.{scheduler}"


def _renamed(command: str) -> str:
    """The command with the variables of `_RENAMED` renamed, except where the shell would not expand them."""

    def expand(piece: re.Match[str]) -> str:
        return piece[0] if piece["inert"] else _OUR_VARIABLE.sub(lambda name: name[1] + _RENAMED[name[2]], piece[0])

    return _SHELL_PIECE.sub(expand, command)


def _text(lines: Iterable[str | None]) -> str:
    return "".join(f"{line}\n" for line in lines if line is not None)


@dataclass(frozen=True)
class Scripts:
    scheduler: str
    cluster: Cluster
    placement: Placement
    python: str | None  # the sweep's own Python, used if `cluster.python` is not set

    def files(self, program: Program, header: Header, comments: Sequence[str]) -> dict[str, str]:
        """The job's script comes last, and has the `comments` below its options."""
        command = next((name for name, text in program.files.items() if text == program.command), None)
        files = program.files | ({command: _renamed(program.command)} if command else {})
        ours = {} if command else {_COMMAND_FILE: _renamed(program.command).rstrip("\n") + "\n"}
        if variables := [line for line in environment_lines(self._only_variables) if line]:
            ours[_VARIABLES_FILE] = _text(variables)
        # A plug-in's other files may read the benchmark's variables.
        kept = [name for name in _RENAMED if any(name in text for text in (files | ours).values())]
        ours[_NODE_FILE] = self._node(program, command or _COMMAND_FILE, bool(variables), kept)
        ours[job_file(self.scheduler)] = self._job(header, comments, [*files, *ours], bool(variables))
        if clash := files.keys() & ours.keys():
            raise InputError(f"the trainer writes a file {min(clash)}, and an export needs that name for itself")
        return files | ours

    @property
    def _only_variables(self) -> Cluster:
        return self.cluster.model_copy(update={"module_paths": (), "modules": (), "setup": ""})

    def _master_addr(self) -> str:
        if self.placement.nnodes == 1:
            return "127.0.0.1"
        # SLURM sets $HOSTNAME to its own name for the node, which need not resolve.
        return (self.cluster.master_addr or "{host}").format(host="$(uname -n)", short_host="$(uname -n | cut -d. -f1)")

    def _job(self, header: Header, comments: Sequence[str], files: list[str], has_variables: bool) -> str:
        cluster, job = self.cluster, job_file(self.scheduler)
        checks = _CHECKS.format(
            node=_NODE_FILE,
            job=job,
            job_id=_JOB_ID[self.scheduler],
            look_further="\n".join(f"[ -f {_NODE_FILE} ] || cd {folder}" for folder in _SUBMITTED_FROM[self.scheduler]),
            pattern=blanks.PATTERN,
            files=shlex.join(files),
            submit=SUBMIT_COMMANDS[self.scheduler],
        )
        set_up = environment_lines(cluster.model_copy(update={"env": {}, "unset_env": ()}))
        start = [header.launcher, cluster.prefix.strip(), f'bash "$job_dir/{_NODE_FILE}" "$master_addr" "$master_port"']
        return _text(
            [
                "#!/bin/bash -l" if needs_login_shell(cluster) else "#!/bin/bash",
                *header.lines,
                "",
                *(f"# {line}" for line in comments),
                f"# Outside a job, `bash {job}` only lists what is left to fill in.",
                "set -e",
                checks,
                f"unset {' '.join(TASK_VARIABLES)}" if self.scheduler == "slurm" else None,
                *filter(None, set_up),
                f'. "$job_dir/{_VARIABLES_FILE}"' if has_variables else None,
                f'master_addr="{self._master_addr()}"',
                "master_port=${MASTER_PORT:-$((15000 + ${job_id%%[!0-9]*} % 5000))}",
                " \\\n  ".join(filter(None, start)),
            ]
        )

    def _python_lines(self) -> list[str]:
        if self.cluster.python or not self.python:
            return [f"export JOB_PYTHON={shlex.quote(self.cluster.python or 'python3')}"]
        return [f"export JOB_PYTHON={shlex.quote(self.python)}", '[ -x "$JOB_PYTHON" ] || JOB_PYTHON=python3']

    def _node(self, program: Program, command: str, has_variables: bool, kept: Sequence[str]) -> str:
        placement, is_cpu = self.placement, self.placement.device == "cpu"
        torchrun = [
            '"$JOB_PYTHON" -m torch.distributed.run',
            f"--nnodes={placement.nnodes} --nproc-per-node={placement.gpus_per_node}",
            '--node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT"',
            *(["--numa-binding=node"] if self.cluster.bind_cores and not is_cpu else []),
            "--no-python ",
        ]
        launcher = " \\\n  ".join(torchrun) if program.per == "rank" else ""
        return _text(
            [
                "#!/bin/bash",
                "# Runs once on each node, inside the container if there is one.",
                "set -e",
                'cd "$(dirname "$0")"',
                'export JOB_DIR="$PWD" MASTER_ADDR="$1" MASTER_PORT="$2" PYTHONUNBUFFERED=1',
                f'export NODE_RANK="{_NODE_RANK[self.scheduler] if placement.nnodes > 1 else 0}"',
                *self._python_lines(),
                *(f'export {name}="${_RENAMED[name]}"' for name in kept),
                f"export OMP_NUM_THREADS={placement.threads if is_cpu else '${OMP_NUM_THREADS:-1}'}",
                f"# Once more, since a container brings its own.\n. ./{_VARIABLES_FILE}" if has_variables else None,
                _UNBIND if self.scheduler == "pbs" and not is_cpu else None,
                f"exec {launcher}bash {shlex.quote(command)}",
            ]
        )
