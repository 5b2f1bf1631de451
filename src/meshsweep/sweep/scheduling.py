"""Changes to Snakemake's running scheduler, for which it has no setting. Tests fail if they stop working."""

import heapq
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError
from snakemake.io import is_flagged

from meshsweep.errors import InputError
from meshsweep.sweep.internals import require_scheduler_internals
from meshsweep.sweep.invocation import Invocation


def _claim_outputs(invocation: Invocation, jobs: Collection[Any]) -> None:
    """Snakemake is about to delete them, and the user may have put a file there since the workflow began."""
    tree = invocation.tree
    outputs = (Path(file) for job in jobs if job.rule.is_script for file in job.output)
    try:
        invocation.ownership.claim(path for path in outputs if path.is_relative_to(tree.root))
    except InputError as error:
        if invocation.is_module:
            raise WorkflowError(f"meshsweep: {error}") from None
        invocation.supervisor.error = error
        invocation.supervisor.on_error()
        invocation.hold_if_leaving()


def adapt_scheduler(scheduler: Any, invocation: Invocation, most_handed_over: int) -> None:
    require_scheduler_internals(scheduler)
    supervisor = invocation.supervisor
    select, cancel = scheduler.job_selector, scheduler._executor.cancel

    def select_among_the_next(ready: Collection[Any]) -> Any:
        # Light rules write to the results too, and would fail.
        supervisor.wait_for_room()
        invocation.hold_if_leaving()
        # The rate limiter starts another self-renewing timer with each job that ends, until they fill a core. It has
        # nothing to protect, since the dispatcher decides when to submit. Only this thread may take it away.
        scheduler.job_rate_limiter, scheduler.resources["_job_count"] = None, sys.maxsize
        # Each time a job ends, Snakemake would weigh every run that is still to come. Those have a negative priority.
        runs = heapq.nlargest(
            most_handed_over, (job for job in ready if job.priority < 0), key=lambda job: job.priority
        )
        chosen = select([*(job for job in ready if job.priority >= 0), *runs])
        _claim_outputs(invocation, chosen)
        for job in chosen:
            # A run leaves its table of steps for `parse_run` to keep, and Snakemake would warn of every one.
            job.dag.reason(job).missing_output.difference_update(
                file for file in job.output if is_flagged(file, "update") and Path(file).exists()
            )
        return chosen

    def stop_and_cancel() -> None:
        # After Ctrl-C the local executor waits for its rules, and they wait for their jobs.
        supervisor.ask_to_stop()
        cancel()

    scheduler.job_selector, scheduler._executor.cancel = select_among_the_next, stop_and_cancel
