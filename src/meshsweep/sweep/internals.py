"""The names of Snakemake's that meshsweep uses although they are not public. Assigning to a lost one would not fail."""

import operator
from collections.abc import Iterable
from typing import Any

import snakemake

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


def require_internals(workflow: Any) -> None:
    _require(workflow, _OF_WORKFLOW)


def require_scheduler_internals(scheduler: Any) -> None:
    _require(scheduler, _OF_SCHEDULER)
    if "_job_count" not in scheduler.resources:
        raise _lost("resource _job_count")
