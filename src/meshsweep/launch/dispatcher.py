"""Taking jobs from their first submission to their last verdict."""

import bisect
import contextlib
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from meshsweep.errors import InputError
from meshsweep.files import write_atomic, write_json
from meshsweep.launch.closing import INTERRUPTED, closed
from meshsweep.launch.disk import is_disk_full, require_room
from meshsweep.launch.launcher import Launcher, Task
from meshsweep.launch.node_faults import NodeFaults, blame
from meshsweep.launch.patience import Outage, why_to_give_up
from meshsweep.launch.retries import next_attempt
from meshsweep.plan.fallback import TOO_LARGE_FOR_DRY_RUN
from meshsweep.plan.pruning import MemoryProofs
from meshsweep.results.attempt import (
    EXIT_FILE,
    LOG_FILE,
    VERDICT_FILE,
    WITHDRAWN_FILE,
    Attempt,
    read_attempt,
    read_exit,
    write_attempt,
)
from meshsweep.results.outcome import read_trial
from meshsweep.schedulers.backend import NotNow, Rejected, Seen, Unavailable
from meshsweep.schedulers.registry import open_backend
from meshsweep.schedulers.script import origin_of
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.measurements import ATTEMPT_FILE

# A shared file system may show a job's last writes late, and a scheduler a submission that timed out.
_SETTLE_S = 5.0
_UNSEEN_SETTLES = 12
_BACK_OFF_S = 30.0
_CANCEL_WAIT_S = 15.0
_LEAST_DISK_RETRIES = 3


class InFlight(NamedTuple):
    """A submitted job, and what the last poll showed of it."""

    task: Task
    attempt: Attempt
    seen: Seen | None


@dataclass(eq=False)
class _Entry:
    order: int
    task: Task
    attempt: Attempt
    seen: Seen | None = None
    gone_at: float | None = None
    log_bytes: int = 0  # the log's size at the last poll that did not show the job
    blocked_at: float | None = None
    withdrawn_as: Verdict | None = None
    unsubmitted: Attempt | None = None  # the attempt as it was before a submission that got no answer

    def __lt__(self, other: "_Entry") -> bool:
        return self.order < other.order


class Dispatcher:
    """Submits, polls and retries jobs. It is not thread-safe: one thread calls both `add` and `turn`.

    Both raise OSError on a full disk. The folders are consistent at every moment, so a new dispatcher can then go on.
    """

    def __init__(
        self,
        launcher: Launcher,
        faults: NodeFaults,
        proofs: MemoryProofs,
        on_final: Callable[[Task, Verdict], None],
        say: Callable[[str], None],
    ) -> None:
        self._launcher = launcher
        self._backend = launcher.backend
        self._faults = faults
        self._proofs = proofs
        self._on_final = on_final
        self._say = say
        self._waiting: list[_Entry] = []
        self._open: list[_Entry] = []
        self._next_poll = 0.0
        self._next_submission = 0.0
        self._has_submitted = False
        self._refusals = Outage("takes no job just now", say)
        self._silence = Outage("does not answer", say)
        self._abandoned: set[str] = set()  # tokens of jobs that no poll showed; cancelled if they turn up

    def add(self, task: Task, order: int, is_forced: bool = False) -> None:
        """Takes on a task. A forced one gets a new attempt even if it has a final verdict, unless it was skipped."""
        attempt = read_attempt(task.folder)
        is_final = attempt and attempt.is_final and task.is_measured_by(attempt)
        is_final = is_final and not (attempt and attempt.verdict and attempt.verdict.cause == "disk_full")
        is_skipped = attempt and attempt.verdict and attempt.verdict.status == "skipped"
        if attempt and attempt.is_open:
            self._open.append(_Entry(order, task, attempt))
        elif attempt and is_final and (is_skipped or not is_forced):
            self._finish(task, attempt)
        else:
            bisect.insort(self._waiting, _Entry(order, task, stage_afresh(self._launcher, task, attempt)))

    def turn(self, should_stop: Callable[[], bool]) -> None:
        if self._open and (not self._backend.has_queue or time.monotonic() >= self._next_poll):
            self._next_poll = time.monotonic() + self._backend.cluster.poll_s
            self._poll()
        while self._waiting and time.monotonic() >= self._next_submission and not should_stop() and self._launch():
            pass

    def in_flight(self) -> list[InFlight]:
        return [InFlight(entry.task, entry.attempt, entry.seen) for entry in self._open]

    def shut_down(self) -> None:
        """Ends the open jobs. A later invocation runs them again."""
        self._waiting.clear()
        self._open = [entry for entry in self._open if not origin_of(entry.task.folder)]
        deadline = time.monotonic() + _CANCEL_WAIT_S
        for entry in self._open:
            entry.withdrawn_as = entry.withdrawn_as or INTERRUPTED
            with contextlib.suppress(OSError):
                (entry.task.folder / WITHDRAWN_FILE).touch()
        while self._open and time.monotonic() < deadline:
            try:
                self._poll()
            except OSError as error:
                if not is_disk_full(error):
                    raise
            self._backend.news.wait(0.5)

    def _launch(self) -> bool:
        entry = self._waiting[0]
        task = entry.task
        if reason := self._hopeless(task):
            self._finish(self._waiting.pop(0).task, replace(entry.attempt, verdict=Verdict("skipped", "", reason)))
            return True
        request = self._launcher.request(task, entry.attempt, self._faults.excluded())
        if not self._backend.has_room(request, len(self._open)):
            return False
        task.folder.mkdir(parents=True, exist_ok=True)
        require_room(task.folder)
        try:
            entry.attempt = self._launcher.submit(task, entry.attempt, request)
            self._refusals.end()
        except NotNow as error:
            write_attempt(task.folder, entry.attempt, "init")
            self._back_off(error)
            return False
        except Unavailable as error:
            # It may have arrived all the same, which the next polls will show.
            self._back_off(error)
            entry.unsubmitted, entry.attempt = entry.attempt, read_attempt(task.folder) or entry.attempt
        except Rejected as error:
            self._reject(self._waiting.pop(0), str(error))
            return True
        self._waiting.pop(0)
        self._has_submitted = True
        task.note(f"attempt {entry.attempt.number} submitted {entry.attempt.job_id}")
        self._open.append(entry)
        return True

    def _back_off(self, error: Unavailable) -> None:
        self._next_submission = time.monotonic() + _BACK_OFF_S
        self._refusals.note(error, self._backend.cluster, bool(self._open))

    def _reject(self, entry: _Entry, message: str) -> None:
        write_attempt(entry.task.folder, entry.attempt, "init")
        smallest = replace(self._launcher.request(entry.task, Attempt("")), nnodes=1)
        self._launcher.check(
            entry.task, [smallest, replace(smallest, gpus=min(1, smallest.gpus), cpus=0, memory_mib=0)]
        )
        if self._backend.name == "pbs" and not self._has_submitted and not self._open:
            # PBS cannot be asked beforehand, and the first job is the smallest.
            raise InputError(f"cluster: the first job could not be submitted. PBS says: {message}")
        write_atomic(entry.task.folder / LOG_FILE, message + "\n")
        self._finish(entry.task, replace(entry.attempt, verdict=Verdict.failure("rejected", message)))

    def _hopeless(self, task: Task) -> str:
        if task.trial and (found := read_trial(task.trial.folder)).get("dry_run_fits") is False:
            return f"{TOO_LARGE_FOR_DRY_RUN} more memory than its device has: {found['dry_run_error']}"
        return self._proofs.against(task.job.training.run) if task.job.training else ""

    def _poll(self) -> None:
        for scheduler in {entry.attempt.scheduler for entry in self._open}:
            backend = (
                self._backend if scheduler == self._backend.name else open_backend(scheduler, self._backend.cluster)
            )
            entries = [entry for entry in self._open if entry.attempt.scheduler == scheduler]
            try:
                seen = backend.poll([entry.attempt for entry in entries])
            except Unavailable as error:
                self._silence.note(error, backend.cluster, True)
                for entry in entries:
                    entry.gone_at = None
                continue
            self._silence.end()
            for entry in entries:
                entry.seen = seen.get(entry.attempt.token)
            # In a copy of a running sweep, the jobs are the original's.
            unwanted = [
                entry.seen for entry in entries if self._is_unwanted(entry) and not origin_of(entry.task.folder)
            ]
            unwanted += map(seen.get, self._abandoned)
            # The next poll tries again.
            with contextlib.suppress(Unavailable):
                backend.cancel([job.job_id for job in unwanted if job and not job.ending])
            for entry in entries:
                if self._has_ended(entry, backend.has_queue):
                    self._close(entry)

    def _has_ended(self, entry: _Entry, has_queue: bool) -> bool:
        folder, job = entry.task.folder, entry.seen
        if job and not job.ending:
            entry.gone_at = None
            return job.is_elsewhere and (read_exit(folder).code is not None or bool(entry.withdrawn_as))
        entry.gone_at = entry.gone_at or time.monotonic()
        if not has_queue or entry.withdrawn_as or read_exit(folder).code is not None:
            return True
        if job:
            return time.monotonic() - entry.gone_at > _SETTLE_S
        # The scheduler does not show it, which is no proof: a job that still writes is alive.
        log = (folder / LOG_FILE).stat().st_size if (folder / LOG_FILE).exists() else 0
        if log != entry.log_bytes:
            entry.log_bytes, entry.gone_at = log, time.monotonic()
        return time.monotonic() - entry.gone_at >= _SETTLE_S * _UNSEEN_SETTLES

    def _is_unwanted(self, entry: _Entry) -> bool:
        job, now = entry.seen, time.monotonic()
        if not job or job.ending:
            return False
        entry.blocked_at = (entry.blocked_at or now) if job.is_blocked else None
        if not entry.task.is_measured_by(entry.attempt) or _was_deleted(entry.task):
            entry.withdrawn_as = INTERRUPTED
        elif job.is_waiting and (reason := self._hopeless(entry.task)):
            entry.withdrawn_as = Verdict("skipped", "", reason)
        elif reason := why_to_give_up(
            job, entry.attempt.submitted_at, now - (entry.blocked_at or now), self._backend.cluster
        ):
            entry.withdrawn_as = Verdict.failure("rejected", reason)
        return bool(entry.withdrawn_as)

    def _close(self, entry: _Entry) -> None:
        task, ending = entry.task, entry.seen.ending if entry.seen else None
        if not entry.seen and not origin_of(task.folder):
            self._abandoned.add(entry.attempt.token)
        if _was_deleted(task):
            self._say(f"{task.folder}: the folder of this job was deleted, so it starts again")
            self._open.remove(entry)
            bisect.insort(self._waiting, _Entry(entry.order, task, self._launcher.stage(task, Attempt(task.job.key))))
            return
        require_room(task.folder)
        if entry.unsubmitted and not (entry.seen or (task.folder / EXIT_FILE).exists()):
            # It never arrived, so it was no attempt.
            write_attempt(task.folder, entry.unsubmitted, "init")
            self._open.remove(entry)
            if not entry.withdrawn_as:
                bisect.insort(self._waiting, _Entry(entry.order, task, entry.unsubmitted))
            return
        if self._refusals.message and self._refusals.closed_since is None:
            # This job's place in the queue is free now, so a refused submission need not wait out its back-off.
            self._next_submission = 0.0
        attempt = closed(task.folder, replace(entry.attempt, job_id=self._job_id(entry)), ending)
        assert attempt.verdict
        verdict, is_outdated = attempt.verdict, not task.is_measured_by(entry.attempt)
        if verdict.status == "completed" and not is_outdated:
            verdict = task.harvest() or verdict
        elif entry.withdrawn_as and verdict.cause != "device_oom":
            verdict = entry.withdrawn_as
        elif self._backend.name == "salloc" and verdict.cause != "device_oom":
            # When the allocation ends, its steps fail through no fault of their own.
            self._backend.check([])
        self._open.remove(entry)
        attempt = replace(attempt, verdict=verdict)
        task.note(f"attempt {attempt.number} ended: {verdict.status} {verdict.cause} {verdict.evidence}")
        again = Attempt(task.job.key, spent_s=attempt.spent_s)
        if verdict != INTERRUPTED and not is_outdated:
            blamed = blame(verdict, ending.nodes if ending else (), self._backend.broken_nodes)
            self._faults.add(blamed, verdict, task.folder.name)
            retries, can_grow = self._backend.cluster.retries, self._backend.name != "local"
            # A full disk is not the job's fault, and nothing is submitted until there is room again.
            retries = max(retries, _LEAST_DISK_RETRIES) if verdict.cause == "disk_full" else retries
            if not (retry := next_attempt(attempt, blamed, self._launcher.site_of(task), retries, can_grow)):
                self._finish(task, attempt)
                return
            self._say(f"{task.folder.name}: {verdict.cause}; trying again")
            again = retry
        write_attempt(task.folder, attempt)
        if not (entry.withdrawn_as == INTERRUPTED and not is_outdated):
            bisect.insort(self._waiting, _Entry(entry.order, task, self._launcher.stage(task, again)))

    @staticmethod
    def _job_id(entry: _Entry) -> str:
        is_queued = entry.attempt.scheduler in ("slurm", "pbs")
        return entry.attempt.job_id or (entry.seen.job_id if entry.seen and is_queued else "")

    def _finish(self, task: Task, attempt: Attempt) -> None:
        assert attempt.verdict
        write_attempt(task.folder, replace(attempt, is_final=True))
        write_json(task.folder / VERDICT_FILE, asdict(attempt.verdict))
        if attempt.verdict.cause == "device_oom" and task.job.training:
            self._proofs.add(task.job.training.run)
        self._on_final(task, attempt.verdict)


def _was_deleted(task: Task) -> bool:
    return not (task.folder / ATTEMPT_FILE).exists()


def stage_afresh(launcher: Launcher, task: Task, earlier: Attempt | None) -> Attempt:
    """The attempt to make next in a folder that no job holds. One that was staged and never made is kept."""
    if earlier and not earlier.token and not earlier.verdict and earlier.key == task.job.key:
        return earlier
    return launcher.stage(task, Attempt(task.job.key, spent_s=earlier.spent_s if earlier else 0.0))
