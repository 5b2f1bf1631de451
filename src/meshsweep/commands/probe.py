"""Asking a job what its environment has, for `meshsweep doctor`."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.launch.bundle import write_bundle
from meshsweep.schedulers.script import environment_lines, needs_login_shell
from meshsweep.schedulers.slurm_options import TASK_VARIABLES
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.trainers.base import Needs
from meshsweep.trainers.templates import template

_MARK = "meshsweep-probe "
_TIMED_OUT = 124
# It runs in the worker's Python, which may be too old for anything of ours. No trainer's module is imported.
_PROBE = template(__file__, "probe")


def run_as_a_job(
    cluster: Cluster, launcher: Sequence[str], arguments: Sequence[str], wait_s: float
) -> subprocess.CompletedProcess[str]:
    """Runs the worker's Python with these arguments, in a job's environment. Without a launcher, on this machine."""
    python = f"{cluster.prefix.strip()} {shlex.quote(cluster.python or sys.executable)}"
    lines = ["set -e", f"unset {' '.join(TASK_VARIABLES)}", *environment_lines(cluster)]
    script = "\n".join([*lines, f"{shlex.join(launcher)} {python} {shlex.join(arguments)}"])
    command = ["timeout", str(wait_s), "bash", *(["-l"] if needs_login_shell(cluster) else []), "-c", script]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def probe(
    cluster: Cluster, launcher: Sequence[str], results: Path, needs: Mapping[str, Needs], wait_s: float
) -> dict[str, Any] | None:
    """None if the job did not answer in time. Raises InputError, with its last words, if it failed."""
    done = run_as_a_job(cluster, launcher, ["-c", _PROBE, str(results), json.dumps(needs)], wait_s)
    if _MARK in done.stdout:
        return json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])
    if done.returncode == _TIMED_OUT:
        return None
    raise InputError(" ".join(done.stderr.split())[-300:])


def selftest(
    cluster: Cluster, launcher: Sequence[str], results: Path, device: str, wait_s: float
) -> tuple[list[tuple[str, str, str]], str]:
    """Each check's name, result and finding, and why the self-test did not end, if it did not."""
    with tempfile.TemporaryDirectory(prefix="meshsweep-", dir=results) as folder:
        done = run_as_a_job(
            cluster, launcher, [str(write_bundle(Path(folder))), "selftest", "--device", device], wait_s
        )
    if re.search(r"^\d+ ok, ", done.stdout, re.MULTILINE):
        why_cut = ""
    else:
        why_cut = f"no end in {wait_s:g} s" if done.returncode == _TIMED_OUT else " ".join(done.stderr.split())[-300:]
    return re.findall(r"^(\S.*?)  +(ok|skipped|FAILED) +\d+  (.*)$", done.stdout, re.MULTILINE), why_cut
