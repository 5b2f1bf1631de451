"""What a sweep must do as Snakemake chooses, starts and cancels jobs."""

from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError

from meshsweep.errors import InputError
from meshsweep.sweep.internals import adapt_scheduler
from meshsweep.sweep.invocation import Invocation


def follow_scheduler(workflow: Any, invocation: Invocation, most_handed_over: int) -> None:
    supervisor = invocation.supervisor

    def wait_for_room() -> None:
        # Light rules write to the results too, and would fail.
        supervisor.wait_for_room()
        invocation.hold_if_leaving()

    def claim(outputs: list[Path]) -> None:
        """Snakemake is about to delete these, and the user may have put a file there since the workflow began."""
        try:
            invocation.ownership.claim(path for path in outputs if path.is_relative_to(invocation.tree.root))
        except InputError as error:
            if invocation.is_module:
                raise WorkflowError(f"meshsweep: {error}") from None
            supervisor.error = error
            supervisor.on_error()
            invocation.hold_if_leaving()

    # After Ctrl-C the local executor waits for its rules, and they wait for their jobs.
    adapt_scheduler(workflow, most_handed_over, wait_for_room, claim, before_cancelling=supervisor.ask_to_stop)
