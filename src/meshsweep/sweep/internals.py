"""Every use of Snakemake's private names. Each is checked to exist, since assigning to a removed one would not fail."""

import heapq
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import snakemake
from snakemake.io import is_flagged
from snakemake.iocontainers import InputFiles, Wildcards
from snakemake.resources import Resources

from meshsweep.errors import InputError

TESTED_RELEASE = "9.27"
_OF_WORKFLOW = (
    *("config_settings.configfiles", "modifier.is_main_snakefile", "modifier.modify_rulename", "logger_manager"),
    *(f"resource_settings.{name}" for name in ("resources", "default_resources", "overwrite_resources", "nodes")),
)
_OF_SCHEDULER = (
    *("job_selector", "job_rate_limiter", "resources", "_executor.cancel", "workflow.dag.forcefiles"),
    *("workflow.execution_settings.retries", "workflow.dag_settings.forcerun", "workflow.dag_settings.forcetargets"),
)


def _lost(name: str) -> InputError:
    return InputError(
        f"Snakemake {snakemake.__version__} has no {name}, which meshsweep needs; "
        f"install a tested release: pip install 'snakemake=={TESTED_RELEASE}.*'"
    )


def _require(owner: Any, names: Iterable[str]) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise _lost(name) from None


class Internals:
    """Made while the Snakefile is read. What Snakemake knows only later is looked up when it is asked for."""

    def __init__(self, workflow: Any, rules: Iterable[str]) -> None:
        _require(workflow, _OF_WORKFLOW)
        self._workflow = workflow
        self.is_module: bool = not workflow.modifier.is_main_snakefile()
        self.config_files = [Path(path) for path in workflow.config_settings.configfiles]
        # Another workflow may use our rules under other names.
        self.rule_names: dict[str, str] = {rule: workflow.modifier.modify_rulename(rule) for rule in rules}

    @property
    def global_resources(self) -> Collection[str]:
        return dict(self._workflow.resource_settings.resources)

    def default_resource(self, name: str) -> Any:
        """The value in --default-resources, as it was typed."""
        default = dict(self._workflow.resource_settings.default_resources or {}).get(name)
        return getattr(default, "raw", default)

    def default_resources(self, rule: str, names: Collection[str]) -> dict[str, Any]:
        return _evaluated(self._workflow.resource_settings.default_resources, rule, names)

    def set_resources(self, rule: str, names: Collection[str]) -> dict[str, Any]:
        return _evaluated(self._workflow.resource_settings.overwrite_resources.get(self.rule_names[rule]), rule, names)

    @property
    def max_jobs(self) -> int | None:
        return self._workflow.resource_settings.nodes

    @property
    def retries(self) -> int:
        return self._workflow.execution_settings.retries

    @property
    def forced(self) -> set[str]:
        """The rules and files of --forcerun and --force."""
        settings = self._workflow.dag_settings
        return {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}

    @property
    def log_files(self) -> list[str]:
        return self._workflow.logger_manager.get_logfile()

    @property
    def job_count(self) -> int:
        return len(self._workflow.dag)

    def outputs_to_make(self, rules: Collection[str]) -> list[Path]:
        """The first output of each job of these rules that is still to run."""
        return [Path(job.output[0]) for job in self._workflow.dag.needrun_jobs() if job.rule.name in rules]


def _evaluated(resources: Mapping[str, Any] | None, rule: str, names: Collection[str]) -> dict[str, Any]:
    """An expression is evaluated once, as for a first attempt without inputs."""
    context = {"input": InputFiles(), "attempt": 1, "threads": 1, "rulename": rule, "async_run": None}
    # Snakemake adds a default for memory, of 1 GB and up, to whatever defaults are given. That one has no `raw`.
    return {
        name: resource.evaluate(Wildcards(), **context).value
        for name, resource in Resources.from_mapping(resources or {}).items()
        if name in names and resource.raw is not None
    }


def force(workflow: Any, file: Path) -> None:
    workflow.dag.forcefiles.add(str(file))


def runs_jobs(workflow: Any) -> bool:
    return bool(workflow.scheduler) and not (workflow.dryrun or workflow.touch)


def is_only_described(workflow: Any) -> bool:
    """Whether Snakemake only describes the workflow, as for --dag, --rulegraph or --report, but not a dry run."""
    return workflow.executor_plugin is None


def has_remote_executor(workflow: Any) -> bool:
    return workflow.executor_plugin.common_settings.non_local_exec


def has_status_command(workflow: Any) -> bool:
    return bool(getattr(workflow.executor_settings, "status_cmd", None))


def require_scheduler_internals(scheduler: Any) -> None:
    _require(scheduler, _OF_SCHEDULER)
    if "_job_count" not in scheduler.resources:
        raise _lost("resource _job_count")


def adapt_scheduler(
    workflow: Any,
    most_runs: int,
    before_choosing: Callable[[], None],
    before_writing: Callable[[list[Path]], None],
    before_cancelling: Callable[[], None],
) -> None:
    """Changes the running scheduler, which has no settings for this. `before_writing` gets the scripts' outputs."""
    scheduler = workflow.scheduler
    require_scheduler_internals(scheduler)
    select, cancel = scheduler.job_selector, scheduler._executor.cancel

    def select_among_the_next(ready: Collection[Any]) -> Any:
        before_choosing()
        # The rate limiter starts another self-renewing timer with each job that ends, until they fill a core. It has
        # nothing to protect, since the dispatcher decides when to submit. Only this thread may take it away.
        scheduler.job_rate_limiter, scheduler.resources["_job_count"] = None, sys.maxsize
        # Each time a job ends, Snakemake would weigh every run that is still to come. Those have a negative priority.
        runs = heapq.nlargest(most_runs, (job for job in ready if job.priority < 0), key=lambda job: job.priority)
        chosen = select([*(job for job in ready if job.priority >= 0), *runs])
        before_writing([Path(file) for job in chosen if job.rule.is_script for file in job.output])
        for job in chosen:
            # A run leaves its table of steps for `parse_run` to keep, and Snakemake would warn of every one.
            job.dag.reason(job).missing_output.difference_update(
                file for file in job.output if is_flagged(file, "update") and Path(file).exists()
            )
        return chosen

    def stop_and_cancel() -> None:
        before_cancelling()
        cancel()

    scheduler.job_selector, scheduler._executor.cancel = select_among_the_next, stop_and_cancel
