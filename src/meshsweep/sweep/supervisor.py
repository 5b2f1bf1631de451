"""The thread that runs the dispatcher inside Snakemake's process, and the two ways in which jobs reach it."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from meshsweep.display.overview import printable
from meshsweep.errors import InputError
from meshsweep.files import digest, write_atomic
from meshsweep.launch.disk import is_disk_full, why_no_room
from meshsweep.launch.dispatcher import Dispatcher, InFlight
from meshsweep.launch.launcher import Launcher, Task
from meshsweep.launch.node_faults import NodeFaults
from meshsweep.plan.pruning import MemoryProofs
from meshsweep.results.attempt import EVENTS_FILE, LOG_FILE, RULE_LOG_FILE
from meshsweep.results.tree import Tree
from meshsweep.spec.status import Verdict
from meshsweep.sweep.job_list import JobInputs
from meshsweep.sweep.spool import Spool

_TICK_S = 0.5
_DISK_POLL_S = 2.0


def say(message: str) -> None:
    # The workflow's own output may go to the disk that is full.
    with contextlib.suppress(OSError):
        print(printable_lines(f"meshsweep: {message}"), file=sys.stderr, flush=True)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _words(verdict: Verdict) -> str:
    return verdict.status + (f" ({verdict.cause})" if verdict.cause else "")


def ticket(folder: Path) -> str:
    """A job's name in Snakemake's submit and status commands."""
    return digest(str(folder), 16)


class Supervisor:
    """On this machine a timed rule calls `run`. Under a scheduler, the executor leaves a ticket in the spool."""

    def __init__(self, tree: Tree, launcher: Launcher, proofs: MemoryProofs) -> None:
        self._tree = tree
        self._launcher = launcher
        self._proofs = proofs
        self._spool = Spool(tree.private.absolute() / "spool")
        self._expected: dict[str, tuple[Task, int]] = {}
        self._taken: set[str] = set()
        self._ended: set[str] = set()
        self._asked: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._added: set[Path] = set()
        self._dispatcher: Dispatcher | None = None
        self._is_disk_full = False
        self._stopping = False
        self._has_stopped = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self.inputs: dict[Path, JobInputs] = {}  # by folder, as the job's rule declares them
        self.is_forced: Callable[[Task], bool] = lambda task: False
        self.error: Exception | None = None
        self.on_error: Callable[[], None] = self._fail_every_job
        self.announce: Callable[[Task, Verdict], None] = lambda task, verdict: say(f"{task.folder}: {_words(verdict)}")
        self.in_flight: list[InFlight] = []  # replaced whole after each turn, so any thread may read it

    def start(self) -> None:
        """The caller holds the results' lock."""
        self._spool.open()
        self._tree.cancel_request.unlink(missing_ok=True)
        self._thread.start()

    def expect(self, task: Task) -> None:
        """Tasks are submitted in the order in which they are expected."""
        self._expected.setdefault(ticket(task.folder), (task, len(self._expected)))

    def expects(self, folder: Path) -> bool:
        return ticket(folder) in self._expected

    def task_of(self, folder: Path) -> Task:
        return self._expected[ticket(folder)][0]

    def order(self, folder: Path) -> int:
        return self._expected[ticket(folder)][1] if self.expects(folder) else 0

    def run(self, folder: Path) -> bool:
        """Waits for the job's last verdict. False if the sweep stopped first."""
        self._asked.put(ticket(folder))
        self._launcher.backend.news.set()
        with self._changed:
            self._changed.wait_for(lambda: ticket(folder) in self._ended or self._has_stopped)
        return ticket(folder) in self._ended

    def fail(self, error: InputError) -> NoReturn:
        """For a rule that runs in Snakemake's process: the workflow ends with this error's message."""
        self.error = error
        raise error

    def ask_to_stop(self) -> None:
        self._stopping = True

    def stop(self) -> None:
        self.ask_to_stop()
        self._launcher.backend.news.set()
        if self._thread.is_alive():
            self._thread.join()

    def _should_stop(self) -> bool:
        if not self._stopping and self._tree.cancel_request.exists():
            raise InputError("the sweep was cancelled; the same command goes on from here")
        return self._stopping

    def _new_dispatcher(self) -> Dispatcher:
        return Dispatcher(self._launcher, NodeFaults(self._tree.node_faults), self._proofs, self._on_final, say)

    def _work(self) -> None:
        try:
            self._dispatcher = self._new_dispatcher()
            while not self._should_stop():
                self._turn()
        except Exception as error:
            self.error = error
        has_failed_itself = bool(self.error) and not self._stopping
        try:
            with contextlib.suppress(InputError):
                if self._dispatcher:
                    self._dispatcher.shut_down()
        finally:
            if has_failed_itself:
                self.on_error()
            with self._changed:
                self._has_stopped = True
                self._changed.notify_all()

    def _turn(self) -> None:
        assert self._dispatcher
        news = self._launcher.backend.news
        try:
            for task, order in self._new_tasks():
                inputs = self.inputs.get(task.folder, JobInputs())
                is_forced = task.folder not in self._added and self.is_forced(task)
                self._dispatcher.add(inputs.with_estimate(task), order, is_forced)
                self._added.add(task.folder)
            self._dispatcher.turn(self._should_stop)
            self.in_flight = self._dispatcher.in_flight()
        except OSError as error:
            if not is_disk_full(error):
                raise
            self.wait_for_room()
            if not self._stopping:
                # It may have stopped halfway through a step. A new one reads the folders, as after a restart.
                self._dispatcher = self._new_dispatcher()
                for name in self._taken - self._ended:
                    self._asked.put(name)
                self._taken &= self._ended
        news.wait(_TICK_S)
        news.clear()

    def wait_for_room(self) -> None:
        """Holds the calling thread while the results' disk is full."""
        while (problem := why_no_room(self._tree.root)) and not (self._stopping or self._tree.cancel_request.exists()):
            if not self._is_disk_full:
                say(f"{problem}. Nothing is submitted until there is room; runs that it spoils are then made again.")
            self._is_disk_full = True
            time.sleep(_DISK_POLL_S)
        if self._is_disk_full and not problem:
            self._is_disk_full = False
            say("there is room on the disk again")

    def _fail_every_job(self) -> None:
        """Ends the workflow as any failed job would, and so also one that uses this workflow as a module."""

        def refuse() -> None:
            while not self._stopping:
                self._spool.fail_all()
                time.sleep(_TICK_S)

        say(f"error: {self.error}")
        threading.Thread(target=refuse, daemon=True).start()

    def _new_tasks(self) -> list[tuple[Task, int]]:
        tickets = set(self._spool.new_tickets())
        while not self._asked.empty():
            tickets.add(self._asked.get())
        new = tickets - self._taken
        self._taken |= new
        return sorted(map(self._expected.__getitem__, new), key=lambda pair: pair[1])

    def _on_final(self, task: Task, verdict: Verdict) -> None:
        words = f"{_words(verdict)}; see {LOG_FILE} and {EVENTS_FILE} beside this file\n"
        write_atomic(task.folder / RULE_LOG_FILE, words)
        # Before the rules that follow begin to write in the folder.
        self.announce(task, verdict)
        self._spool.report_end(ticket(task.folder))
        with self._changed:
            self._ended.add(ticket(task.folder))
            self._changed.notify_all()
