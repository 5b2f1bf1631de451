"""What every target of one invocation shares: the lock, the launcher and the supervisor."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from snakemake.io import ancient

from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.launch.launcher import Launcher, Task
from meshsweep.launch.lock import wait_for_lock
from meshsweep.launch.moved_secrets import earlier_keys, keep_earlier_keys
from meshsweep.launch.resolved import Setting
from meshsweep.launch.staging import Staging, record_hardware
from meshsweep.launch.tasks import Tasks
from meshsweep.results.attempt import Attempt, read_attempt, write_attempt
from meshsweep.spec.job import Placement
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.status import Verdict
from meshsweep.sweep.job_list import JobInputs
from meshsweep.sweep.options import rule_of
from meshsweep.sweep.ownership import Ownership
from meshsweep.sweep.plan_files import plan_digest
from meshsweep.sweep.supervisor import Supervisor, say

_PROGRESS_EVERY = 1000


class Invocation:
    def __init__(self, setting: Setting, cluster_of: Callable[[Task], Cluster] | None = None) -> None:
        self.setting = setting
        self.config, self.tree = setting.config, setting.tree
        self.tasks = Tasks(self.config, self.tree, setting.formerly)
        self.tasks.earlier_keys = earlier_keys(self.tree, self.config)
        self.launcher = Launcher(
            setting.backend, setting.site, self.config.system.gpus_per_node or 0, self.tree.private, cluster_of
        )
        self._staging = Staging(self.launcher, self.config)
        self.proofs = self._staging.proofs
        self.supervisor = Supervisor(self.tree, self.launcher, self.proofs)
        self.ownership = Ownership(self.tree, self.config)
        self.is_module = False  # whether another workflow uses this one, and so owns the process
        self.is_leaving = False
        self.before_start: Callable[[], None] = lambda: None
        self.is_only_described: Callable[[], bool] = lambda: False
        self._starting = threading.Lock()
        self._has_started = False

    def unfinished(self, tasks: Iterable[Task]) -> list[Task]:
        """The tasks that must still run, after the trials that they wait for. Reads folders, and writes nothing."""
        tasks = list(tasks)
        for task in (*(task.trial for task in tasks if task.trial), *tasks):
            self.supervisor.expect(task)
        unfinished = self._staging.unfinished(tasks)
        return self._staging.unfinished(task.trial for task in unfinished if task.trial) + unfinished

    def check(self, tasks: Iterable[Task]) -> None:
        """Stops a sweep of which no job could start."""
        by_rule: dict[str, dict[Placement, Task]] = {}
        for task in tasks:
            by_rule.setdefault(rule_of(task), {})[task.job.placement] = task
        # A failed bench holds nothing back, so where there are runs only they count.
        for by_size in [by_rule["train"]] if "train" in by_rule else by_rule.values():
            requests = [self.launcher.request(task, Attempt("")) for task in by_size.values()]
            self.launcher.check(next(iter(by_size.values())), requests)

    def start(self) -> None:
        with self._starting:
            if not self._has_started:
                self.before_start()
                self.setting.backend.inherited_fds = [wait_for_lock(self.tree)]
                self.supervisor.start()
                atexit.register(self.supervisor.stop)
                atexit.register(self.ownership.note_claimed)
                self._has_started = True

    def _store_config(self) -> None:
        record_hardware(self.tree, self.config)
        keep_earlier_keys(self.tree, self.tasks.earlier_keys)
        write_atomic(self.tree.config, self.config.to_yaml())

    def refresh_stored_config(self) -> None:
        """Updates sweep.yaml for the rules' scripts. As a parameter, the config would show in `snakemake --report`."""
        with contextlib.suppress(InputError):
            if plan_digest(self.tree.read_config(), None) == plan_digest(self.config, None):
                return
        self._store_config()

    def stage(self, tasks: list[Task]) -> None:
        self.start()
        self._store_config()
        if tasks:
            self.tree.update_state(scheduler=self.setting.backend.name)
        for count, task in enumerate(tasks, 1):
            self._staging.stage(task)
            if count % _PROGRESS_EVERY == 0:
                say(f"wrote the configs of {count:,} of {len(tasks):,} jobs")

    def skip(self, task: Task, reason: str) -> None:
        """Gives a staged job that was never submitted the final verdict `skipped`."""
        attempt = read_attempt(task.folder)
        if attempt and not attempt.token:
            write_attempt(task.folder, replace(attempt, verdict=Verdict("skipped", evidence=reason), is_final=True))

    def declare_inputs(self, folder: Path, inputs: JobInputs, is_pending: bool) -> list[Any]:
        """The inputs of a timed rule. A finished job has them only in a picture of the graph.

        Marking them ancient is not enough for a sweep. While one is being made again, Snakemake overlooks outdated
        files behind the job, and it runs the job itself if the input is missing at a checkpoint.
        """
        self.supervisor.inputs[folder] = inputs
        if is_pending:
            return list(inputs.paths)
        return [ancient(path) for path in inputs.paths if path.exists()] if self.is_only_described() else []

    def run(self, folder: Path) -> bool:
        self.start()
        has_ended = self.supervisor.run(folder)
        self.hold_if_leaving()
        return has_ended

    def hold_if_leaving(self) -> None:
        """Another thread is about to end the process. Until then Snakemake must start and report nothing."""
        while self.is_leaving:
            time.sleep(1)
