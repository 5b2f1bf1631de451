"""What Snakemake's command line and profiles say about the jobs: scheduler, resources, retries and forcing."""

import sys
from pathlib import Path
from typing import Any

from snakemake.iocontainers import InputFiles, Wildcards
from snakemake.resources import Resources

from meshsweep.errors import InputError
from meshsweep.launch.launcher import Task
from meshsweep.results.attempt import VERDICT_FILE
from meshsweep.schedulers.registry import BACKENDS
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.validation import validate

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


def _value_of(resource: Any, rule: str) -> Any:
    """An expression is evaluated once, as for a first attempt without inputs."""
    context = {"input": InputFiles(), "attempt": 1, "threads": 1, "rulename": rule, "async_run": None}
    return resource.evaluate(Wildcards(), **context).value


class SnakemakeOptions:
    """Made while the Snakefile is read. Forcing and retries are known only later, and are looked up when needed."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._resources = workflow.resource_settings
        self.is_module = not workflow.modifier.is_main_snakefile()
        # Another workflow may use the rules under other names.
        self._names = {rule: workflow.modifier.modify_rulename(rule) for rule in TIMED_RULES}

    @property
    def _scheduler_in_resources(self) -> str:
        return next((name for name in BACKENDS if f"on_{name}" in dict(self._resources.resources)), "")

    @property
    def scheduler(self) -> str:
        """A profile names it among its resources, since the executor is not known while the Snakefile is read."""
        default = dict(self._resources.default_resources or {}).get("scheduler")
        return str(getattr(default, "raw", default) or self._scheduler_in_resources or "local")

    def cluster_for(self, rule: str, configured: Cluster) -> Cluster:
        """As in any workflow, --set-resources wins over the config, and the config over --default-resources."""
        defaults = self._as_cluster_keys(self._resources.default_resources, rule)
        chosen = self._as_cluster_keys(self._resources.overwrite_resources.get(self._names[rule]), rule)
        given = {key: value for key, value in defaults.items() if getattr(configured, key) is None} | chosen
        try:
            checked = validate(Cluster, given)
        except InputError as error:
            raise InputError(f"the resources of rule {self._names[rule]}, as cluster.{error}") from None
        return configured.model_copy(update={key: getattr(checked, key) for key in given})

    @staticmethod
    def _as_cluster_keys(resources: Any, rule: str) -> dict[str, Any]:
        # Snakemake adds a default for memory, of 1 GB and up, to whatever defaults are given. That one has no `raw`.
        given = {
            _KEY_OF_RESOURCE[name]: _value_of(resource, rule)
            for name, resource in Resources.from_mapping(resources or {}).items()
            if name in _KEY_OF_RESOURCE and resource.raw is not None
        }
        if "host_memory_gib" in given:
            given["host_memory_gib"] /= 1024
        return given

    def with_limits(self, cluster: Cluster) -> Cluster:
        """With --retries and --jobs."""
        limits = {"max_jobs": min(cluster.max_jobs, self._resources.nodes or cluster.max_jobs)}
        retries = self._workflow.execution_settings.retries
        # Snakemake gives 0 for no --retries at all. Our profiles set it.
        is_set = retries or self._scheduler_in_resources
        is_set = is_set or any(word.startswith(_RETRY_FLAGS) for word in sys.argv)
        if is_set and "retries" not in cluster.model_fields_set:
            limits["retries"] = retries
        return cluster.model_copy(update=limits)

    def is_forced(self, task: Task) -> bool:
        """By --forcerun or --force with its rule or its verdict. --forceall repeats no measurement."""
        settings = self._workflow.dag_settings
        forced = {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}
        verdict = (task.folder / VERDICT_FILE).absolute()
        return self._names[rule_of(task)] in forced or any(Path(name).absolute() == verdict for name in forced)
