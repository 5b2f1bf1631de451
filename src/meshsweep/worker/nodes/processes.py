"""A rank as a child process that cannot outlive its node's process."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

STACK_SIGNAL = signal.SIGUSR1
_PR_SET_PDEATHSIG = 1


@dataclass
class Rank:
    rank: int
    pid: int
    output: int  # the pipe that carries its standard output and error
    exit_code: int | None = None  # negative for a signal

    def poll(self) -> int | None:
        if self.exit_code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.exit_code = os.waitstatus_to_exitcode(status)
        return self.exit_code

    def send(self, number: int) -> None:
        """Sends a signal to the rank's process group, which holds whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def kill_with_children(self) -> None:
        # A launcher such as torchrun puts its own ranks into other groups.
        for pid in _descendants(self.pid) if self.exit_code is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.send(signal.SIGKILL)


def keep_threads_from_preempting() -> None:
    """Switches this process to batch scheduling, which its CPU ranks inherit.

    Otherwise gloo's event loop wakes, preempts the thread whose lock it needs, and spins for a whole time slice: a
    collective of 0.5 ms took 3 ms.
    """
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            children.setdefault(int(stat.read_bytes().rpartition(b")")[2].split()[1]), []).append(int(stat.parent.name))
    found = [ancestor]
    for pid in found:
        found += children.get(pid, [])
    return found


def start_rank(rank: int, env: dict[str, str], work: Callable[[], None]) -> Rank:
    reader, writer = os.pipe()
    parent = os.getpid()
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        _become_rank(parent, writer, env, work)
    os.close(writer)
    return Rank(rank, pid, reader)


def _become_rank(parent: int, output: int, env: dict[str, str], work: Callable[[], None]) -> NoReturn:
    exit_code = 1
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        # In a group of its own it gets no Ctrl-C: the node's process ends it, before it can write a misleading error.
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(env)
        faulthandler.enable()
        faulthandler.register(STACK_SIGNAL)
        work()
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)
