"""Turning what a config asks for into jobs."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshsweep.files import digest
from meshsweep.launch import nccl_tests, trainer_trials
from meshsweep.launch.launcher import Task
from meshsweep.plan.estimate import wall_s
from meshsweep.predict.prediction import host_need_gib
from meshsweep.results.harvest import harvest_training
from meshsweep.results.tree import Tree
from meshsweep.spec.job import Job, Matmul, Placement, Training
from meshsweep.spec.models.shape import Dtype
from meshsweep.spec.run import BUILT_IN_TRAINER, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.tables.measurements import TRIAL_STEPS
from meshsweep.trainers import find_trainer


class Tasks:
    def __init__(self, config: Config, tree: Tree, formerly: Config | None = None) -> None:
        """`formerly` is the config as 0.1.0 read it, if that differs."""
        self.former = Tasks(formerly, tree) if formerly else None
        self._config = config
        self._tree = tree
        self.earlier_keys: dict[str, str] = {}  # from a job's key to its key before a credential left the config
        stack = config.cluster.software
        self._stack = digest(stack, 12) if stack else ""

    def job(self, gpus: int, **work: Any) -> Job:
        system, cluster = self._config.system, self._config.cluster
        assert system.device != "auto"
        is_cpu = system.device == "cpu"
        placement = Placement(
            device=system.device,
            gpus=gpus,
            nnodes=system.nodes_for(gpus),
            gpu_model="" if is_cpu else system.gpu_model,
            memory_gib=system.memory_gib if is_cpu else None,
            threads=system.threads_per_rank if is_cpu else 1,
            segment=0 if is_cpu else system.segment_for(system.nodes_for(gpus)),
        )
        return Job(
            placement,
            env=cluster.env,
            unset_env=cluster.unset_env,
            stack=self._stack,
            startup_timeout_s=cluster.startup_timeout_s,
            hang_timeout_s=cluster.hang_timeout_s,
            **work,
        )

    def task(self, folder: Path, job: Job, **hooks: Any) -> Task:
        former_key = self.former.key_of(job) if self.former else ""
        system = self._config.system
        hooks |= {
            "former_key": former_key,
            "earlier_key": self.earlier_keys.get(job.key, "") if self.earlier_keys else "",
        }
        return Task(folder, job, wall_s(job, system), hardware=system.hardware(), **hooks)

    def key_of(self, job: Job) -> str:
        """The key that the job has with this config's environment and trainer options."""
        training = job.training and self._config.experiments[job.training.run.experiment].training(job.training.run)
        return replace(job, training=training, env=self._config.cluster.env, stack=self._stack).key

    def training(self, run: Run) -> Task:
        training = self._config.experiments[run.experiment].training(run)
        job, folder = self.job(run.layout.gpus, training=training), self._tree.root / run.folder
        if host_gib := host_need_gib(run, self._config.system):
            job = replace(job, placement=replace(job.placement, host_gib=host_gib))
        program = functools.partial(find_trainer(run.trainer).program, training, job.placement)
        harvest = functools.partial(harvest_training, folder, training)
        return self.task(folder, job, program=program, harvest=harvest, trial=self._trial(run))

    def _trial(self, run: Run) -> Task | None:
        """The run's one-device trial, if any. A repeat has none, nor has a run on one GPU, which costs no more."""
        experiment = self._config.experiments[run.experiment]
        if experiment.dry_run != "device" or run.layout.gpus == 1 or run.repeat:
            return None
        folder, job = self._tree.trial(run.experiment, run.name), self.job(1, trial=run)
        if run.trainer == BUILT_IN_TRAINER:
            return self.task(folder, job)
        training = Training(run, TRIAL_STEPS, TRIAL_STEPS // 2, options=experiment.trainer_options)
        if not find_trainer(run.trainer).can_try(training):
            return None
        program = functools.partial(trainer_trials.program, training, self.job(run.layout.gpus).placement)
        # The trainer's options go into the job's key, so that changing them repeats the trial.
        job = replace(job, stack=digest([job.stack, training.options], 12))
        return self.task(
            folder, job, program=program, harvest=functools.partial(trainer_trials.harvest, folder, training)
        )

    def network(self, gpus: int) -> Task:
        assert self._config.system.device != "auto"
        scan = self._config.network_bench.scan(self._config.system.device)
        job, folder = self.job(gpus, network=scan), self._tree.network_job(gpus)
        program = functools.partial(nccl_tests.program, scan, job.placement)
        return self.task(
            folder, job, program=program, harvest=functools.partial(nccl_tests.harvest, folder, job.placement)
        )

    def benches(self, runs: Sequence[Run], saved_counts: Collection[int]) -> list[Task]:
        """What the runs need measured: the peak of each dtype that has none, and each network that is not saved."""
        dtypes = sorted({run.dtype for run in runs})
        counts = {run.layout.gpus for run in runs} if self._config.network_bench.enabled else set()
        peaks = [self.matmul(dtype) for dtype in dtypes if not self._config.system.described_peak_tflops(dtype)]
        return [*peaks, *map(self.network, sorted(counts - {1, *saved_counts}))]

    def matmul(self, dtype: Dtype) -> Task:
        return self.task(self._tree.matmul_job(dtype), self.job(1, matmul=Matmul(dtype)))
