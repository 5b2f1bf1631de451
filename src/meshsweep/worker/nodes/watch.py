"""Watching a node's ranks: copying their output to the log, and ending them all after a crash or a hang."""

import os
import re
import selectors
import signal
import sys
import time
from pathlib import Path

from meshsweep.spec.job import Job
from meshsweep.spec.tables.measurements import HANG_MARK, INTERRUPTED_MARK, PROGRESS_MARK
from meshsweep.worker.nodes.environment import node_name
from meshsweep.worker.nodes.flight_recorder import pending_collectives
from meshsweep.worker.nodes.processes import STACK_SIGNAL, Rank
from meshsweep.worker.nodes.rendezvous import Rendezvous

# Output and exits wake the watch at once; between them it stays off the cores that are being timed.
_TICK_S = 0.5
_STACK_WAIT_S = 3.0
_STDIN = 0
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SUPERSEDED_CHECK_S = 5.0
_OTHER_NODES_WAIT_S = 10.0
# A longer line is copied in pieces, and only its beginning is searched for a step.
_MAX_LINE_BYTES = 2**20
_SEARCHED_BYTES = 2**14
INTERRUPTED_CODE = 130


class Watch:
    def __init__(self, job: Job, rendezvous: Rendezvous, lifeline: bool) -> None:
        self._job = job
        self._rendezvous = rendezvous
        self._ranks: list[Rank] = []
        self._unfinished_lines: dict[int, bytearray] = {}
        self._selector = selectors.SelectSelector()
        if lifeline:
            self._selector.register(_STDIN, selectors.EVENT_READ)
        self._progress = re.compile(job.program.progress_pattern if job.program else PROGRESS_MARK)
        self._heartbeat = ""
        self._quiet_since = time.monotonic()
        self._allowed_quiet_s = job.startup_timeout_s
        self._interruption = ""
        self._next_check = 0.0
        self._host_oom_kills = _host_oom_kills()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        for rank in self._ranks:
            rank.kill_with_children()
        deadline = time.monotonic() + _STACK_WAIT_S
        while any(rank.poll() is None for rank in self._ranks) and time.monotonic() < deadline:
            time.sleep(0.01)

    def add(self, rank: Rank) -> None:
        self._ranks.append(rank)
        self._unfinished_lines[rank.rank] = bytearray()
        self._selector.register(rank.output, selectors.EVENT_READ, rank)

    def run(self) -> int:
        """The exit code for the node."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: self._interrupt(signal.Signals(number).name))
        while True:
            is_exiting = len(self._unfinished_lines) < sum(rank.exit_code is None for rank in self._ranks)
            self._copy_output(0.01 if is_exiting else _TICK_S)
            exit_codes = [rank.poll() for rank in self._ranks]
            if time.monotonic() > self._next_check:
                self._next_check = time.monotonic() + _SUPERSEDED_CHECK_S
                if self._rendezvous.is_superseded():
                    self._interrupt("another attempt has taken this one's place")
            if self._interruption:
                _say(f"{INTERRUPTED_MARK} {self._interruption}")
                return INTERRUPTED_CODE
            if all(code == 0 for code in exit_codes):
                self._drain(0)
                return 0
            if any(exit_codes):
                return self._report_exits()
            if self._is_hung():
                return self._report_hang()

    def wait_for_other_nodes(self) -> None:
        """Gives the other nodes time to log a failure's cause or their stacks, since our exit makes srun kill them."""
        self.__exit__()
        self._rendezvous.leave()
        deadline = time.monotonic() + _OTHER_NODES_WAIT_S
        while not (self._rendezvous.have_all_left() or self._interruption) and time.monotonic() < deadline:
            time.sleep(0.1)

    def _interrupt(self, why: str) -> None:
        self._interruption = why

    def _copy_output(self, timeout_s: float) -> bool:
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            chunk = os.read(key.fd, 1 << 16)
            if not chunk:
                self._selector.unregister(key.fd)
            if key.data:
                self._copy(key.data, chunk)
            elif not chunk:
                self._interrupt("the workflow has ended")
        return bool(ready)

    def _copy(self, rank: Rank, chunk: bytes) -> None:
        unfinished = self._unfinished_lines[rank.rank]
        *lines, rest = chunk.replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0] = bytes(unfinished) + lines[0]
            unfinished.clear()
        unfinished += rest
        if unfinished and (not chunk or len(unfinished) >= _MAX_LINE_BYTES):
            lines.append(bytes(unfinished))
            unfinished.clear()
        if not chunk:
            del self._unfinished_lines[rank.rank]
        label = f"[rank{rank.rank}@{node_name()}] ".encode()
        sys.stdout.buffer.write(b"".join(label + line + b"\n" for line in lines))
        sys.stdout.buffer.flush()
        if any(
            self._progress.search(_COLOUR.sub("", line[:_SEARCHED_BYTES].decode(errors="replace"))) for line in lines
        ):
            self._note_progress()
            self._rendezvous.post("heartbeat", repr(time.time()))

    def _drain(self, for_s: float) -> None:
        deadline = time.monotonic() + for_s
        while self._copy_output(max(0.0, deadline - time.monotonic())) and time.monotonic() < deadline + 1:
            pass

    def _note_progress(self) -> None:
        self._quiet_since = time.monotonic()
        self._allowed_quiet_s = self._job.hang_timeout_s

    def _is_hung(self) -> bool:
        heartbeat = self._rendezvous.read("heartbeat")
        if heartbeat and heartbeat != self._heartbeat:
            self._heartbeat = heartbeat
            self._note_progress()
        return time.monotonic() - self._quiet_since > self._allowed_quiet_s or bool(self._rendezvous.read("hang"))

    def _report_hang(self) -> int:
        self._rendezvous.post("hang", "yes")
        _say(f"{HANG_MARK} no step ended for {time.monotonic() - self._quiet_since:.0f} s; the ranks' stacks follow")
        for number, words in pending_collectives([rank.rank for rank in self._ranks]).items():
            _say(f"meshsweep: rank {number} {words}")
        for rank in self._ranks:
            # Another program's Python knows only the signals that PYTHONFAULTHANDLER covers.
            rank.send(signal.SIGABRT if self._job.program else STACK_SIGNAL)
            # A stopped rank writes its stack as soon as it may go on.
            rank.send(signal.SIGCONT)
        self._drain(_STACK_WAIT_S)
        return 124

    def _report_exits(self) -> int:
        failed = [rank for rank in self._ranks if rank.exit_code]
        self._drain(0)
        for rank in failed:
            code = rank.exit_code or 0
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            how = f"exited with code {code}" if code > 0 else f"was killed by {name}"
            if code == -signal.SIGKILL and _host_oom_kills() > self._host_oom_kills:
                how += " after an oom-kill event"
            _say(f"meshsweep: rank {rank.rank} {how}")
        return 1


def _say(message: str) -> None:
    print(f"[{node_name()}] {message}", flush=True)


def _host_oom_kills() -> int:
    """How many processes the kernel has killed for want of memory. Their own logs say nothing."""
    vmstat = Path("/proc/vmstat")
    count = re.search(r"^oom_kill (\d+)", vmstat.read_text(), re.MULTILINE) if vmstat.exists() else None
    return int(count[1]) if count else 0
