"""A PID namespace for the rehearsal cluster. SLURM's process tracking can signal every process that it sees."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from meshsweep.errors import InputError

# Later mounts of the host, as by an automounter, still reach the jobs.
_UNSHARE = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation=slave")
_AS_USER = ("--user", "--map-current-user")
_MARK = "MESHSWEEP_NAMESPACE"


class Namespace:
    """A PID namespace, which lasts as long as its first process. That process's PID on the host is in `pid_file`."""

    def __init__(self, pid_file: Path) -> None:
        self._pid_file = pid_file
        self._keeper: subprocess.Popen[bytes] | None = None

    def _first_process(self) -> psutil.Process | None:
        # A stale file's number may be another process's by now.
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int(self._pid_file.read_text()))
            return process if process.environ().get(_MARK) == str(self._pid_file.resolve()) else None
        return None

    @property
    def is_open(self) -> bool:
        return self._first_process() is not None

    def open(self, env: Mapping[str, str]) -> None:
        unshare = [*_UNSHARE, *(_AS_USER if os.geteuid() else ())]
        if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
            raise InputError(
                f"the cluster runs only inside a PID namespace, and '{' '.join(unshare)} true' fails here; "
                "run it as root, allow user namespaces, or give the container CAP_SYS_ADMIN"
            )
        # As the first process, bash reaps the orphans of jobs.
        self._keeper = subprocess.Popen(
            [*unshare, "bash", "-c", "sleep infinity & echo; wait"],
            env={**env, _MARK: str(self._pid_file.resolve())},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._keeper.stdout
        with self._keeper.stdout as ready:
            ready.readline()
        self._pid_file.write_text(str(psutil.Process(self._keeper.pid).children()[0].pid))

    def entering(self, folder: Path) -> list[str]:
        """The prefix that runs a command inside the namespace, in this folder."""
        if not (first := self._first_process()):
            raise InputError(f"{folder}: this cluster is not running")
        as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        return ["nsenter", f"--target={first.pid}", *as_user, "--pid", "--mount", "env", f"--chdir={folder}"]

    def close(self) -> None:
        """Kills the first process, upon which the kernel kills every other process in the namespace."""
        if first := self._first_process():
            first.kill()
            with contextlib.suppress(psutil.Error):
                while first.is_running() and first.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.05)
        if self._keeper:
            self._keeper.wait()
