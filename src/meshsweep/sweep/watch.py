"""Keeps the overview of a running workflow, from what its dispatcher knows. It asks the scheduler nothing."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from meshsweep.display.overview import UNDER_WAY, JobState, Overview, Standings, detail_of, has_rounds, result_of
from meshsweep.errors import InputError
from meshsweep.launch.dispatcher import InFlight
from meshsweep.launch.launcher import Task
from meshsweep.results.attempt import read_exit
from meshsweep.results.outcome import outcome
from meshsweep.spec.run import Row, Run
from meshsweep.spec.status import Verdict
from meshsweep.sweep.sweep import Sweep

# Ranking a large sweep takes a while, so it may use only this share of a core.
_RANKING_SHARE = 0.02
_READING_S = 0.25


class Watch:
    """The scheduler's thread calls `plan`, the supervisor's `end` and the display's `overview`."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._tree, self._config = sweep, sweep.tree, sweep.config
        self._supervisor = sweep.invocation.supervisor
        self._lock = threading.Lock()
        self._jobs: dict[Path, JobState] = {}
        self._planned: dict[Run, Row] = {}
        self._results: dict[Run, Row] = {}
        self._unread: collections.deque[Task] = collections.deque()
        self._starts: dict[str, float] = {}  # by token
        self._since: float | None = None
        self._standings, self._is_ranked, self._next_ranking = Standings(), True, 0.0
        self.latest: list[JobState] = []

    @property
    def is_reading(self) -> bool:
        return bool(self._unread)

    def _new_state(self, task: Task) -> JobState:
        gpus = 0 if task.job.prediction else task.job.placement.gpus
        return JobState(str(task.folder.relative_to(self._tree.root)), gpus, task.estimate_s)

    def plan(self, folders: Iterable[Path]) -> None:
        """Adds the jobs of Snakemake's DAG by folder. If any is a training, the sweep's finished jobs are added too."""
        tasks = [self._supervisor.task_of(folder) for folder in folders]
        with self._lock:
            self._since = self._since or time.time()
            self._jobs |= {task.folder: self._new_state(task) for task in tasks if task.folder not in self._jobs}
            if not any(task.job.training for task in tasks):
                return
            for number in range(self._sweep.open_round):
                rows = {run: row for run, row in self._sweep.round(number).items() if run not in self._planned}
                self._planned |= rows
                for run, row in rows.items():
                    if "status" in row:
                        self._note(run, row)
                        state = JobState(str(run.folder), run.layout.gpus, 0.0, row["status"], detail_of(row))
                        self._jobs[self._tree.root / run.folder] = state
            self._unread.extend(task for task in self._sweep.finished_tasks() if task.folder not in self._jobs)

    def _note(self, run: Run, result: Row) -> None:
        longest = self._config.experiments[run.experiment].longest
        labels = {"system": self._config.system.name, "probes": longest and longest.axis}
        self._results[run], self._is_ranked = labels | result | run.to_row(), False

    def _record(self, task: Task, state: JobState, is_fresh: bool) -> JobState:
        run, result = task.job.training and task.job.training.run, None
        # The rule that parses a damaged folder reports it.
        with contextlib.suppress(InputError, OSError):
            if run and is_fresh:
                result = outcome(self._tree, run, self._config.system)
            elif run:
                result = result_of(self._tree, self._config, run)
            state = state.as_recorded(task.folder, result)
        with self._lock:
            self._jobs[task.folder] = state
            if run and result:
                self._note(run, result)
        return state

    def end(self, task: Task, verdict: Verdict) -> JobState:
        state = replace(self._new_state(task), status=verdict.status, detail=verdict.cause)
        self.latest.append(self._record(task, state, is_fresh=True))
        return self.latest[-1]

    def overview(self) -> Overview:
        # What earlier invocations measured is read a part at a time, so that a large sweep shows at once.
        deadline = time.monotonic() + _READING_S
        while self._unread and time.monotonic() < deadline:
            task = self._unread.popleft()
            self._record(task, self._new_state(task), is_fresh=False)
        self._rank()
        with self._lock:
            jobs = dict(self._jobs)
        for job in self._supervisor.in_flight:
            if job.task.folder in jobs and jobs[job.task.folder].status in UNDER_WAY:
                jobs[job.task.folder] = self._flying(jobs[job.task.folder], job)
        is_cpu = self._config.system.device == "cpu"
        return Overview([*jobs.values()], time.time(), self._since, self._standings, is_cpu, has_rounds(self._config))

    def _flying(self, state: JobState, job: InFlight) -> JobState:
        attempt, is_waiting = job.attempt, bool(job.seen and job.seen.is_waiting)
        if is_waiting:
            # It may have been requeued.
            self._starts.pop(attempt.token, None)
        elif not self._starts.get(attempt.token):
            self._starts[attempt.token] = read_exit(job.task.folder).started_at or 0.0
        started_at = self._starts.get(attempt.token, 0.0)
        reason = job.seen.reason if job.seen and is_waiting and job.seen.reason != "None" else ""
        return replace(
            state,
            status="running" if started_at or (job.seen and not is_waiting) else "pending",
            detail=", ".join(filter(None, (reason, f"attempt {attempt.number}" if attempt.number > 1 else ""))),
            job_id=attempt.job_id,
            submitted_at=attempt.submitted_at,
            started_at=started_at,
            spent_s=attempt.spent_s,
        )

    def _rank(self) -> None:
        if self._is_ranked or self._unread or time.monotonic() < self._next_ranking:
            return
        began = time.thread_time()
        with self._lock:
            results, self._is_ranked = dict(self._results), True
        self._standings = Standings.of(results, self._config.verified_experiments, self._tree.root)
        self._next_ranking = time.monotonic() + (time.thread_time() - began) / _RANKING_SHARE
