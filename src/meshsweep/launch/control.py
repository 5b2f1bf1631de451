"""Checking on a sweep's jobs, and cancelling them, from outside its workflow."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.launch.closing import INTERRUPTED, closed
from meshsweep.launch.lock import try_lock, wait_for_lock
from meshsweep.results.attempt import Attempt, read_attempt, read_exit, write_attempt
from meshsweep.results.tree import Tree
from meshsweep.schedulers.backend import Backend, Seen, Unavailable
from meshsweep.schedulers.registry import open_backend
from meshsweep.schedulers.script import origin_of

_STOP_WAIT_S = 60.0
_LEAVE_WAIT_S = 20.0


def _open_jobs(
    tree: Tree, finished: Collection[Path] = ()
) -> Iterator[tuple[Backend, list[tuple[Path, Attempt, Seen | None]]]]:
    cluster = tree.read_config().cluster
    folders = (folder for folder in tree.job_folders() if folder not in finished)
    attempts = [(folder, attempt) for folder in folders if (attempt := read_attempt(folder)) and attempt.is_open]
    # In a copy of a running sweep, the jobs are the original's.
    attempts = [(folder, attempt) for folder, attempt in attempts if not origin_of(folder)]
    for scheduler in {attempt.scheduler for _, attempt in attempts}:
        backend = open_backend(scheduler, cluster)
        of_scheduler = [(folder, attempt) for folder, attempt in attempts if attempt.scheduler == scheduler]
        seen = backend.poll([attempt for _, attempt in of_scheduler])
        yield backend, [(folder, attempt, seen.get(attempt.token)) for folder, attempt in of_scheduler]


def refresh_statuses(tree: Tree, finished: Collection[Path] = ()) -> bool:
    """Records the verdicts of jobs that ended while no workflow was watching. Says whether one is watching now.

    The folders in `finished` are not read.
    """
    try:
        descriptor = try_lock(tree)
    except OSError:
        return False
    if descriptor is None:
        return True
    try:
        for _, jobs in _open_jobs(tree, finished):
            for folder, attempt, job in jobs:
                if not job or job.ending:
                    # The attempt stays open for the next workflow, which decides on a retry.
                    verdict = closed(folder, attempt, job.ending if job else None).verdict
                    write_attempt(folder, replace(attempt, interim=verdict), verdict.status if verdict else "")
    except (Unavailable, InputError, OSError):
        # Without a scheduler, or in a folder that cannot be written, the statuses stay as they are.
        pass
    finally:
        os.close(descriptor)
    return False


def cancel(tree: Tree) -> int:
    """Stops the workflow and the sweep's own jobs, and gives the number of jobs that were in flight."""
    tree.read_config()
    attempts = {folder: read_attempt(folder) for folder in tree.job_folders() if not origin_of(folder)}
    in_flight = sum(
        bool(record and record.is_open and read_exit(folder).code is None) for folder, record in attempts.items()
    )
    tree.cancel_request.touch()
    descriptor = wait_for_lock(tree, _STOP_WAIT_S)
    try:
        # Jobs are known by the tokens in this tree, so those of other sweeps are never touched.
        deadline, cancelled = time.monotonic() + _LEAVE_WAIT_S, set()
        while True:
            remaining = 0
            for backend, jobs in _open_jobs(tree):
                live = {folder: job.job_id for folder, _, job in jobs if job and not job.ending}
                backend.cancel([job_id for folder, job_id in live.items() if folder not in cancelled])
                cancelled |= set(live)
                remaining += len(live)
                for folder, attempt, job in jobs:
                    ended = closed(folder, attempt, job.ending if job else None) if folder not in live else None
                    if ended and ended.verdict and ended.verdict.status == "fail" and folder in cancelled:
                        write_attempt(folder, replace(ended, verdict=INTERRUPTED))
            if not remaining or time.monotonic() > deadline:
                return in_flight
            time.sleep(0.5)
    except Unavailable as error:
        raise InputError(f"the scheduler does not answer, so jobs may be left; cancel again later: {error}") from None
    finally:
        tree.cancel_request.unlink(missing_ok=True)
        os.close(descriptor)
