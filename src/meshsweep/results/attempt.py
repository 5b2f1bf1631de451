"""A job's folder: the record of its current attempt, and the archive of earlier ones."""

import contextlib
import json
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import write_atomic, write_json
from meshsweep.spec.job import Hardware, Job
from meshsweep.spec.records import FORMAT_VERSION, check_format, from_plain
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.measurements import ATTEMPT_FILE, PROFILE_FILE, STEPS_FILE

CONFIG_FILE = "config.yaml"
LOG_FILE = "log.out"
STATUS_FILE = "status.txt"
# Written by the job's own script, so that it never races with the workflow over ATTEMPT_FILE.
EXIT_FILE = "exit.txt"
# The output of a timed rule. It exists once no attempt will follow.
VERDICT_FILE = "verdict.json"
# Every submission and ending. Snakemake empties a rule's own log whenever it starts the rule, so that is another file.
EVENTS_FILE = "launch.log"
RULE_LOG_FILE = "snakemake.log"
RESULT_FILE = "result.csv"
# Left, empty, just before the workflow cancels a job that is to run again. That works on a full disk too.
WITHDRAWN_FILE = "withdrawn"
# The script's exit code when it cannot write its log or its record; EX_IOERR of sysexits.h.
CANNOT_WRITE_CODE = 74
ARCHIVE_FOLDER = "attempts"


@dataclass(frozen=True)
class Attempt:
    key: str  # of the job's settings
    number: int = 1
    token: str = ""  # set just before the job is submitted, and part of its name there
    scheduler: str = ""
    job_id: str = ""
    submitted_at: float = 0.0
    time_limit_min: int = 0  # 0 until chosen
    host_memory_mib: int = 0
    avoid: tuple[str, ...] = ()  # nodes that failed an earlier attempt
    earlier_causes: tuple[str, ...] = ()
    spent_s: float = 0.0  # by all attempts that have ended
    verdict: Verdict | None = None
    interim: Verdict | None = None  # found while no workflow was there to act on it
    is_final: bool = False
    hardware: Hardware | None = None  # set when it is submitted
    version: str = ""  # of the meshsweep that submitted it; 0.1.0 left this out

    @property
    def is_open(self) -> bool:
        """Whether a scheduler may hold it."""
        return bool(self.token) and not self.verdict


@dataclass(frozen=True)
class Exit:
    """What the job's script noted. A job that was killed outright notes no end."""

    started_at: float | None = None
    ended_at: float | None = None
    code: int | None = None


def read_attempt(folder: Path) -> Attempt | None:
    path = folder / ATTEMPT_FILE
    try:
        plain = json.loads(path.read_bytes())
        check_format(plain, path)
        return from_plain(Attempt, plain)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError):
        return _rebuilt_attempt(folder)


def _rebuilt_attempt(folder: Path) -> Attempt | None:
    """Rebuilds a damaged record from the other files of a job that has ended."""
    if not any((folder / name).exists() for name in (VERDICT_FILE, LOG_FILE)) and read_status(folder) != "pending":
        return None
    try:
        verdict, key = Verdict(**json.loads((folder / VERDICT_FILE).read_bytes())), Job.read(folder / CONFIG_FILE).key
    except (OSError, ValueError, TypeError, InputError):
        if folder.parent.name == ARCHIVE_FOLDER:
            return None
        raise InputError(
            f"{folder / ATTEMPT_FILE}: the file is damaged; once its job has ended, delete it to run that again"
        ) from None
    noted, number = read_exit(folder), len(list(folder.glob(f"{ARCHIVE_FOLDER}/*/{ATTEMPT_FILE}"))) + 1
    started_at = noted.started_at or 0.0
    spent_s = (noted.ended_at or started_at) - started_at
    token = "rebuilt" if verdict.status != "skipped" else ""
    return Attempt(key, number, token, submitted_at=started_at, spent_s=spent_s, verdict=verdict, is_final=True)


def write_attempt(folder: Path, attempt: Attempt, status: str = "") -> None:
    write_json(folder / ATTEMPT_FILE, {"format_version": FORMAT_VERSION, **asdict(attempt)})
    if status := attempt.verdict.status if attempt.verdict else status:
        write_status(folder, status)


def write_status(folder: Path, status: str) -> None:
    write_atomic(folder / STATUS_FILE, status + "\n")


def read_status(folder: Path) -> str:
    try:
        return (folder / STATUS_FILE).read_text().strip()
    except FileNotFoundError:
        return ""


def read_exit(folder: Path) -> Exit:
    noted: dict[str, float] = {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        for line in (folder / EXIT_FILE).read_text().splitlines():
            name, _, value = line.partition("=")
            noted[name] = float(value)
    return Exit(noted.get("started_at"), noted.get("ended_at"), int(noted["code"]) if "code" in noted else None)


def archive(folder: Path, keep: Collection[str] = ()) -> int:
    """Moves what an attempt left into the archive, and gives the next attempt's number. `keep` is copied instead."""
    number = 1
    while (folder / ARCHIVE_FOLDER / str(number) / ATTEMPT_FILE).exists():
        number += 1
    attempt = read_attempt(folder)
    (folder / VERDICT_FILE).unlink(missing_ok=True)
    if not (attempt and attempt.token) and not (folder / LOG_FILE).exists():
        # Nothing ran here, but a skipped run has its tables too.
        for name in (RESULT_FILE, STEPS_FILE, PROFILE_FILE):
            (folder / name).unlink(missing_ok=True)
        return number
    target = folder / ARCHIVE_FOLDER / str(number)
    target.mkdir(parents=True, exist_ok=True)
    # The status goes first and the record last: a move that is cut short is then seen, and goes on into this folder.
    for path in sorted(folder.iterdir(), key=lambda path: path.name != STATUS_FILE):
        if path.name in keep:
            shutil.copy2(path, target)
        elif path.name not in (ARCHIVE_FOLDER, EVENTS_FILE, RULE_LOG_FILE, ATTEMPT_FILE):
            path.replace(target / path.name)
    write_attempt(target, attempt or Attempt(key=""))
    return number + 1
