"""What Snakemake's command line and profiles say about the jobs: scheduler, resources, retries and forcing."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.launch.launcher import Task
from meshsweep.results.attempt import VERDICT_FILE
from meshsweep.schedulers.registry import BACKENDS
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.validation import validate
from meshsweep.sweep.internals import Internals

TIMED_RULES = ("train", "network_bench", "measure_peak", "time_layers", "search_study", "check_nodes", "try_on_device")
_KEY_OF_RESOURCE = {
    "runtime": "time_limit",
    "mem_mb": "host_memory_gib",
    "slurm_partition": "partition",
    "slurm_account": "account",
}
_RETRY_FLAGS = ("--retries", "--restart-times", "-T")


def rule_of(task: Task) -> str:
    job = task.job
    if task.folder.parent.name == "health" and (job.network or job.matmul):
        return "check_nodes"
    if job.trial:
        return "try_on_device"
    kinds = (job.training, job.network, job.matmul, job.layers, job.prediction)
    return next(rule for rule, work in zip(TIMED_RULES, kinds, strict=False) if work)


def _as_cluster_keys(resources: Mapping[str, Any]) -> dict[str, Any]:
    return {_KEY_OF_RESOURCE[name]: value / 1024 if name == "mem_mb" else value for name, value in resources.items()}


class SnakemakeOptions:
    def __init__(self, internals: Internals) -> None:
        self._internals, self.is_module = internals, internals.is_module

    @property
    def _scheduler_in_resources(self) -> str:
        return next((name for name in BACKENDS if f"on_{name}" in self._internals.global_resources), "")

    @property
    def scheduler(self) -> str:
        """A profile names the scheduler in its resources, since the executor is unknown while the Snakefile is read."""
        return str(self._internals.default_resource("scheduler") or self._scheduler_in_resources or "local")

    def cluster_for(self, rule: str, configured: Cluster) -> Cluster:
        """As in any workflow, --set-resources wins over the config, and the config over --default-resources."""
        defaults = _as_cluster_keys(self._internals.default_resources(rule, _KEY_OF_RESOURCE))
        chosen = _as_cluster_keys(self._internals.set_resources(rule, _KEY_OF_RESOURCE))
        given = {key: value for key, value in defaults.items() if getattr(configured, key) is None} | chosen
        try:
            checked = validate(Cluster, given)
        except InputError as error:
            raise InputError(f"the resources of rule {self._internals.rule_names[rule]}, as cluster.{error}") from None
        return configured.model_copy(update={key: getattr(checked, key) for key in given})

    def with_limits(self, cluster: Cluster) -> Cluster:
        """The cluster's settings with Snakemake's --retries and --jobs applied."""
        limits = {"max_jobs": min(cluster.max_jobs, self._internals.max_jobs or cluster.max_jobs)}
        retries = self._internals.retries
        # Snakemake gives 0 for no --retries at all. Our profiles set it.
        is_set = retries or self._scheduler_in_resources
        is_set = is_set or any(word.startswith(_RETRY_FLAGS) for word in sys.argv)
        if is_set and "retries" not in cluster.model_fields_set:
            limits["retries"] = retries
        return cluster.model_copy(update=limits)

    def is_forced(self, task: Task) -> bool:
        """Whether --forcerun or --force names the task's rule or verdict. --forceall repeats no measurement."""
        forced, verdict = self._internals.forced, (task.folder / VERDICT_FILE).absolute()
        return self._internals.rule_names[rule_of(task)] in forced or any(
            Path(name).absolute() == verdict for name in forced
        )
