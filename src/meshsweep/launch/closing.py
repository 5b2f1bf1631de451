"""Closing an attempt whose job is gone."""

import shutil
from dataclasses import replace
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.results.attempt import (
    ARCHIVE_FOLDER,
    CONFIG_FILE,
    LOG_FILE,
    RESULT_FILE,
    VERDICT_FILE,
    WITHDRAWN_FILE,
    Attempt,
    read_attempt,
    read_exit,
)
from meshsweep.results.judge import Ending, judge
from meshsweep.schedulers.pbs import SPOOL_FILE
from meshsweep.schedulers.script import BATCH_FILE, origin_of
from meshsweep.spec.job import Job
from meshsweep.spec.secrets import referred_variable, without_secrets
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.measurements import ATTEMPT_FILE

INTERRUPTED = Verdict.failure("cancelled", "the sweep was interrupted; the same command goes on from here")


def closed(folder: Path, attempt: Attempt, ending: Ending | None) -> Attempt:
    """The attempt with its verdict and its time filled in. `ending` is None if no scheduler remembers the job."""
    if (origin := origin_of(folder)) and not _take_over(origin, folder, attempt):
        return replace(attempt, verdict=INTERRUPTED)
    if (recorded := read_attempt(folder)) and recorded.token == attempt.token:
        # A job that was requeued has counted that as an attempt.
        attempt = replace(attempt, number=recorded.number, spent_s=max(attempt.spent_s, recorded.spent_s))
    spool = folder / SPOOL_FILE
    if spool.exists():
        with (folder / LOG_FILE).open("ab") as log:
            log.write(spool.read_bytes())
        spool.unlink()
    noted = read_exit(folder)
    # If the scheduler has since forgotten the job, the verdict that `refresh_statuses` recorded is the better one.
    verdict = attempt.interim if attempt.interim and not ending else judge(folder, ending or Ending())
    was_our_child = attempt.scheduler in ("local", "salloc")
    never_arrived = not attempt.job_id and noted.started_at is None
    if not ending and (was_our_child or never_arrived) and verdict.cause in ("cancelled", "node_failure"):
        verdict = INTERRUPTED
    if (folder / WITHDRAWN_FILE).exists() and verdict.cause not in ("", "device_oom"):
        verdict = INTERRUPTED
    elapsed_s = ending.elapsed_s if ending else None
    if noted.started_at and not elapsed_s:
        log_path = folder / LOG_FILE
        elapsed_s = (noted.ended_at or (log_path.stat().st_mtime if log_path.exists() else 0)) - noted.started_at
    verdict = replace(verdict, evidence=without_secrets(verdict.evidence, _referred_variables(folder)))
    return replace(attempt, verdict=verdict, spent_s=attempt.spent_s + max(0.0, elapsed_s or 0.0))


def _referred_variables(folder: Path) -> list[str]:
    try:
        return [*map(referred_variable, Job.read(folder / CONFIG_FILE).env.values())]
    except (InputError, OSError):
        return []


def _take_over(origin: Path, folder: Path, attempt: Attempt) -> bool:
    """Copies what the job wrote in the original sweep into this copy of it. Says whether the job noted its exit."""
    for source in (origin, *(origin / ARCHIVE_FOLDER).glob("*")):
        if (recorded := read_attempt(source)) and recorded.token == attempt.token:
            records = shutil.ignore_patterns(ATTEMPT_FILE, VERDICT_FILE, RESULT_FILE, ARCHIVE_FOLDER, BATCH_FILE)
            shutil.copytree(source, folder, ignore=records, dirs_exist_ok=True)
    return read_exit(folder).code is not None
