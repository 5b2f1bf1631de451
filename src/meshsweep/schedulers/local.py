"""Jobs as child processes of the workflow, one at a time."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.results.attempt import Attempt
from meshsweep.results.judge import Ending
from meshsweep.schedulers.backend import Backend, Seen
from meshsweep.schedulers.script import TOKEN_VARIABLE, Script, needs_login_shell
from meshsweep.schedulers.site import NodeLimits, Request
from meshsweep.spec.settings.cluster import Cluster


class Local(Backend):
    name = "local"

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def find_site(self) -> NodeLimits:
        return NodeLimits(gpus=_visible_gpus())

    def has_room(self, request: Request, in_flight: int) -> bool:
        # A timed job waits until nothing else is in flight. An untimed one may start beside other jobs.
        return not in_flight or not request.is_timed

    def check(self, requests: Sequence[Request], script: Script | None = None) -> str:
        needed, found = max((request.nnodes * request.gpus for request in requests), default=0), _visible_gpus()
        if needed > found:
            raise InputError(
                f"the plan needs {needed} GPUs, but this machine has {found}; lower gpus, add "
                "--profile profiles/slurm, or rehearse with system.device: cpu"
            )
        return ""

    def submit(self, script: Script, request: Request, token: str) -> str:
        self._start(script.text([], [], ["--all-nodes", "--lifeline"]), token)
        return ""

    def _start(self, text: str, token: str) -> None:
        # The worker stops when this pipe closes, however the workflow ends. Until then it holds the results' lock.
        child = subprocess.Popen(
            ["bash", *(["-l"] if needs_login_shell(self.cluster) else []), "-c", text],
            env=os.environ | {TOKEN_VARIABLE: token},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=self.inherited_fds,
            start_new_session=True,
        )
        self._children[token] = child
        threading.Thread(target=self._wait, args=(child,), daemon=True).start()

    def _wait(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        self.news.set()

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, Seen]:
        seen = {}
        for token, child in list(self._children.items()):
            seen[token] = Seen(
                token, ending=None if child.returncode is None else Ending(has_failed=child.returncode > 0)
            )
            if seen[token].ending and child.stdin:
                self._children.pop(token).stdin.close()  # type: ignore[union-attr]
        return seen

    def cancel(self, job_ids: Sequence[str]) -> None:
        for child in (self._children[token] for token in job_ids if token in self._children):
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGTERM)


def _visible_gpus() -> int:
    """The number of GPUs that this process may use, counted without torch, whose import would slow planning."""
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if not count and Path("/dev/kfd").exists():
        count = len(list(Path("/dev/dri").glob("renderD*")))
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if name in os.environ:
            count = min(count, len([index for index in os.environ[name].split(",") if index not in ("", "-1")]))
    return count
