"""The verdict on an attempt that has ended, from its log, its exit code and the scheduler's report."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.logs.signatures import Weight
from meshsweep.logs.verdict import Finding, examine
from meshsweep.results.attempt import CANNOT_WRITE_CODE, EXIT_FILE, LOG_FILE, read_exit
from meshsweep.spec.secrets import without_secrets
from meshsweep.spec.status import Verdict
from meshsweep.streams import without_colour

# What ranks report when a peer is taken from them.
_KNOCK_ON_CAUSES = ("network_error", "collective_timeout", "hang")
_CAUSES_THAT_TAKE_PEERS = ("node_failure", "preempted", "host_oom")
_SIGNAL_CODES = (129, 130, 143)
_NO_ROOM = re.compile(r"^(?!.*(?:/dev/shm|shared memory)).*(?:No space left on device|Disk quota exceeded)")
_RANK_EXIT = re.compile(r"meshsweep: rank (\d+) exited")
_LOOK_BACK_BYTES = 2**16


@dataclass(frozen=True)
class Ending:
    """What a scheduler knows of a job that has ended."""

    cause: str = ""
    evidence: str = ""
    nodes: tuple[str, ...] = ()
    elapsed_s: float | None = None
    has_failed: bool = False  # the script ended by itself, and not well


def judge(folder: Path, ending: Ending) -> Verdict:
    try:
        found = examine(folder / LOG_FILE)
    except InputError:
        found = Finding(Verdict("running"))
    noted = read_exit(folder)
    is_definite = found.weight >= Weight.VAGUE
    if noted.code == CANNOT_WRITE_CODE or (
        noted.started_at is None and (ending.has_failed or (folder / EXIT_FILE).exists())
    ):
        return Verdict.failure("disk_full", "the job could not write to its folder: the disk was full, or not mounted")
    if found.verdict.cause == "error" and noted.code != 0 and _NO_ROOM.search(found.verdict.evidence):
        return Verdict.failure("disk_full", found.verdict.evidence)
    if noted.code == 0 and not ending.cause and (not is_definite or found.verdict.cause == "error"):
        return Verdict("completed")
    if found.verdict.status == "completed":
        return Verdict("completed")
    is_knock_on = found.verdict.cause in _KNOCK_ON_CAUSES and ending.cause in _CAUSES_THAT_TAKE_PEERS
    if ending.cause and (not is_definite or is_knock_on):
        return Verdict.failure(ending.cause, ending.evidence)
    if found.verdict.cause:
        return _with_last_words(found, folder / LOG_FILE)
    if noted.started_at is None and not ending.evidence:
        return Verdict.failure("cancelled", "the job left the queue without starting")
    if noted.code is None and not ending.evidence:
        return Verdict.failure("node_failure", "the job vanished without an exit code")
    if noted.code in _SIGNAL_CODES:
        return Verdict.failure("cancelled", f"the job was ended by signal {noted.code - 128}")
    how = ending.evidence if noted.code is None else f"exit code {noted.code}"
    return Verdict.failure("error", f"{how}; the log ends with: {_last_line(folder / LOG_FILE)}")


def _with_last_words(found: Finding, log: Path) -> Verdict:
    """The verdict, with the last line of a rank that exited added to its evidence. That is usually the reason."""
    if not (exited := _RANK_EXIT.search(found.verdict.evidence)):
        return found.verdict
    with log.open("rb") as stream:
        stream.seek(start := max(0, found.offset - _LOOK_BACK_BYTES))
        before = without_colour(stream.read(found.offset - start)).decode(errors="replace")
    lines = re.findall(rf"^\[rank{exited[1]}@[^\]]*\] +(\S.*)", before, re.MULTILINE)
    last_words = f" after: {' '.join(lines[-1].split())[:400]}" if lines else ""
    return replace(found.verdict, evidence=found.verdict.evidence + without_secrets(last_words))


def _last_line(log: Path) -> str:
    if not log.exists():
        return "(no log)"
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 500))
        return stream.read().decode(errors="replace").strip().rpartition("\n")[2] or "(nothing)"
