"""The dispatcher alone, with a scheduler that does what each test tells it to."""

import itertools
import time
from dataclasses import replace

import pytest

from meshsweep.errors import InputError
from meshsweep.launch import dispatcher as dispatching
from meshsweep.launch.launcher import Launcher, Task
from meshsweep.launch.node_faults import NodeFaults
from meshsweep.plan.pruning import MemoryProofs
from meshsweep.results.attempt import read_attempt
from meshsweep.results.judge import Ending
from meshsweep.schedulers.backend import Backend, Closed, NotNow, OverLimit, Rejected, Seen, Unavailable
from meshsweep.schedulers.site import NodeLimits
from meshsweep.spec.job import Job, Placement, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.cluster import Cluster

SITE = NodeLimits(gpus=4, cpus=8, memory_mib=8000, nodes=("n1", "n2"))
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory.\n"


class Queue(Backend):
    name, has_queue = "slurm", True

    def __init__(self, cluster):
        super().__init__(cluster)
        self.jobs, self.submitted, self.refusals, self.is_down = {}, [], [], False
        self._ids = itertools.count(1)

    def find_site(self):
        return SITE

    def submit(self, script, request, token):
        refusal, arrives = self.refusals.pop(0) if self.refusals else (None, True)
        if arrives:
            self.jobs[token] = Seen(str(next(self._ids)), is_waiting=True)
            self.submitted.append((script.folder.name, request))
        if refusal:
            raise refusal
        return self.jobs[token].job_id

    def poll(self, attempts):
        if self.is_down:
            raise Unavailable("no answer")
        return dict(self.jobs)

    def cancel(self, job_ids):
        for token, job in self.jobs.items():
            if job.job_id in job_ids:
                self.jobs[token] = Seen(job.job_id, ending=Ending("cancelled", "CANCELLED"))


class Bench:
    """A dispatcher with its queue. `restart` stands for a workflow that was killed and started again."""

    def __init__(self, folder, **settings):
        self.folder, self.queue, self.verdicts = folder, Queue(Cluster(poll_s=1e-9, **settings)), {}
        self.restart()

    def restart(self):
        launcher, faults = Launcher(self.queue, SITE, 4, self.folder), NodeFaults(self.folder / "faults.csv")
        self.dispatcher = dispatching.Dispatcher(launcher, faults, MemoryProofs(), self._note, print)

    def _note(self, task, verdict):
        self.verdicts[task.folder.name] = verdict.cause or verdict.status

    def add(self, *sizes, seed=0, is_forced=False):
        for size in sizes:
            run = Run(PRESETS["llama-tiny"], Layout(micro_batch_size=size), 16)
            job = Job(Placement("cpu", 1), Training(run, 3, 1, seed=seed))
            self.dispatcher.add(Task(self.folder / str(size), job, 1.0), size, is_forced)
        self.turn()

    def turn(self):
        for _ in range(3):
            self.dispatcher.turn(lambda: False)

    def attempt(self, size):
        return read_attempt(self.folder / str(size))

    def end(self, size, log="", code=0, cause="", nodes=()):
        (self.folder / str(size) / "log.out").write_text(log or "working\n")
        (self.folder / str(size) / "exit.txt").write_text(f"started_at=1\nended_at=11\ncode={code}\n")
        token = self.attempt(size).token
        self.queue.jobs[token] = Seen(self.queue.jobs[token].job_id, ending=Ending(cause, cause, nodes))
        self.turn()

    @property
    def submitted(self):
        return [int(name) for name, _ in self.queue.submitted]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(dispatching, "_SETTLE_S", 0)
    monkeypatch.setattr(dispatching, "_BACK_OFF_S", 0)


def test_jobs_go_in_order_and_no_more_than_max_jobs_at_once(tmp_path):
    bench = Bench(tmp_path, max_jobs=2)
    bench.add(4, 1, 2)
    assert bench.submitted == [1, 2]
    bench.end(2)
    assert (bench.submitted, bench.verdicts) == ([1, 2, 4], {"2": "completed"})
    assert (tmp_path / "2/verdict.json").exists() and not (tmp_path / "1/verdict.json").exists()


def test_retries_count_for_each_cause_and_every_attempt_is_kept(tmp_path):
    bench = Bench(tmp_path, retries=1, time_limit=5)
    bench.add(1)
    for cause in ("node_failure", "time_limit", "node_failure"):
        assert not bench.verdicts
        bench.end(1, code=1, cause=cause, nodes=("n1",))
    assert bench.verdicts == {"1": "node_failure"}
    requests = [request for _, request in bench.queue.submitted]
    assert [(request.time_limit_min, request.exclude) for request in requests] == [(5, ()), (5, ("n1",)), (10, ("n1",))]
    assert sorted(path.name for path in (tmp_path / "1/attempts").iterdir()) == ["1", "2"]
    assert bench.attempt(1).spent_s == 30


def test_out_of_memory_withdraws_the_larger_micro_batches(tmp_path):
    bench = Bench(tmp_path, max_jobs=3)
    bench.add(1, 2, 4, 8)
    bench.end(2, OUT_OF_MEMORY, code=1)
    assert (bench.submitted, bench.verdicts) == ([1, 2, 4], {"2": "device_oom", "4": "skipped", "8": "skipped"})


def test_a_new_dispatcher_adopts_a_job_and_keeps_a_verdict(tmp_path):
    bench = Bench(tmp_path)
    bench.add(1, 2)
    bench.end(1)
    bench.restart()
    bench.add(1, 2)
    bench.end(2)
    assert (bench.submitted, bench.verdicts) == ([1, 2], {"1": "completed", "2": "completed"})


def test_only_forcing_repeats_a_job_and_never_while_it_runs(tmp_path):
    bench = Bench(tmp_path)
    bench.add(1, 2)
    bench.end(1)
    bench.restart()
    bench.add(1, 2, is_forced=True)
    assert (bench.submitted, bench.attempt(1).number, bench.attempt(2).number) == ([1, 2, 1], 2, 1)


def test_a_job_whose_settings_changed_is_cancelled_before_its_successor_starts(tmp_path):
    bench = Bench(tmp_path)
    bench.add(1)
    bench.restart()
    bench.add(1, seed=1)
    assert [bool(job.ending) for job in bench.queue.jobs.values()] == [True, False]
    assert not bench.verdicts


@pytest.mark.parametrize("arrives", [True, False], ids=["it arrived", "it was lost"])
def test_a_submission_without_an_answer_gives_one_job(tmp_path, arrives):
    bench = Bench(tmp_path)
    bench.queue.refusals = [(Unavailable("Socket timed out"), arrives)]
    bench.add(1)
    bench.turn()
    bench.end(1)
    assert (bench.submitted, bench.verdicts, bench.attempt(1).job_id) == ([1], {"1": "completed"}, "1")


def test_nothing_is_judged_while_the_scheduler_is_down(tmp_path):
    bench = Bench(tmp_path)
    bench.add(1)
    bench.queue.is_down = True
    bench.end(1)
    assert not bench.verdicts
    bench.queue.is_down = False
    bench.turn()
    assert (bench.submitted, bench.verdicts) == ([1], {"1": "completed"})


def test_jobs_that_cannot_start_become_rows(tmp_path):
    bench = Bench(tmp_path, max_wait=1)
    bench.queue.refusals = [(Rejected("Invalid qos"), False)]
    bench.add(1, 2, 4)
    token = bench.attempt(2).token
    bench.queue.jobs[token] = replace(bench.queue.jobs[token], reason="PartitionNodeLimit", is_stuck=True)
    bench.turn()
    assert bench.verdicts == {"1": "rejected", "2": "rejected"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: bench.attempt(4).submitted_at + 61)
        bench.turn()
    assert "max_wait" in bench.attempt(4).verdict.evidence


def test_shutting_down_cancels_and_leaves_the_job_to_the_next_workflow(tmp_path):
    bench = Bench(tmp_path)
    bench.add(1)
    bench.dispatcher.shut_down()
    assert not bench.verdicts and all(job.ending for job in bench.queue.jobs.values())
    bench.restart()
    bench.add(1)
    assert bench.submitted == [1, 1]


def test_a_passing_refusal_is_no_attempt(tmp_path):
    bench = Bench(tmp_path)
    bench.queue.refusals = [(NotNow("Rate limit exceeded"), False), (OverLimit("MaxSubmitJobsPerAccount"), False)]
    bench.add(1)
    bench.end(1)
    assert (bench.verdicts, bench.attempt(1).number) == ({"1": "completed"}, 1)


def test_a_submit_limit_that_our_jobs_do_not_explain_is_waited_for_only_so_long(tmp_path, monkeypatch):
    bench, hours = Bench(tmp_path), itertools.count(1)
    bench.add(1)
    bench.queue.refusals = [(OverLimit("AssocMaxSubmitJobLimit"), False)] * 99
    monkeypatch.setattr(time, "monotonic", lambda: next(hours) * 1e9)
    bench.add(2)
    with pytest.raises(InputError, match=r"spent allocation.*AssocMaxSubmitJobLimit"):
        bench.end(1)
    assert (bench.verdicts, bench.attempt(2).verdict) == ({"1": "completed"}, None)


def test_a_closed_queue_stops_the_workflow_and_fails_no_run(tmp_path, monkeypatch):
    bench, hours = Bench(tmp_path), itertools.count(1)
    bench.queue.refusals = [(Closed("Queue is not enabled"), False)] * 9
    monkeypatch.setattr(time, "monotonic", lambda: next(hours) * 3600)
    with pytest.raises(InputError, match="Queue is not enabled"):
        bench.add(1)
    assert not bench.verdicts


@pytest.fixture
def clock(monkeypatch):
    """In seconds, which pass only when a test says so."""
    now = [1.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(dispatching, "_SETTLE_S", 5)

    def advance(bench, seconds):
        now[0] += seconds
        bench.turn()

    return advance


def test_a_job_that_the_scheduler_hides_is_alive_while_it_writes(tmp_path, clock):
    bench = Bench(tmp_path)
    bench.add(1)
    hidden = bench.queue.jobs.copy()
    bench.queue.jobs.clear()
    (tmp_path / "1/exit.txt").write_text("started_at=1\n")
    for step in range(1, 6):
        (tmp_path / "1/log.out").write_text("step\n" * step)
        clock(bench, 50)
    assert bench.submitted == [1]
    clock(bench, 61)
    assert bench.submitted == [1, 1]
    bench.queue.jobs |= hidden
    clock(bench, 1)
    assert [bool(job.ending) for job in bench.queue.jobs.values()] == [False, True]


def test_a_blocked_job_ends_with_its_reason_unless_it_is_released(tmp_path, clock):
    bench = Bench(tmp_path)
    bench.add(1, 2)
    free = bench.queue.jobs.copy()
    bench.queue.jobs |= {token: replace(job, reason="JobHeldAdmin", is_blocked=True) for token, job in free.items()}
    clock(bench, 1)
    clock(bench, 1700)
    token = bench.attempt(2).token
    bench.queue.jobs[token] = free[token]
    clock(bench, 101)
    clock(bench, 1)
    assert bench.verdicts == {"1": "rejected"} and "JobHeldAdmin" in bench.attempt(1).verdict.evidence


def test_a_cancel_that_gets_no_answer_is_tried_again(tmp_path, monkeypatch):
    def no_answer(job_ids):
        raise Unavailable("scancel gave no answer")

    bench = Bench(tmp_path)
    bench.add(1)
    bench.queue.jobs |= {token: replace(job, is_stuck=True) for token, job in bench.queue.jobs.items()}
    with monkeypatch.context() as patch:
        patch.setattr(bench.queue, "cancel", no_answer)
        bench.turn()
    bench.turn()
    assert bench.verdicts == {"1": "rejected"}
