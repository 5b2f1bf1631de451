"""What the dispatcher needs from a place where jobs run."""

import abc
import os
import re
import subprocess
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.results.attempt import Attempt
from meshsweep.results.judge import Ending
from meshsweep.schedulers.script import Script
from meshsweep.schedulers.site import NodeLimits, Request
from meshsweep.spec.settings.cluster import Cluster

_COMMAND_TIMEOUT_S = 120


class Rejected(Exception):
    """The scheduler will not take this job. The message is its own."""


class Unavailable(Exception):
    """The scheduler cannot answer or take a job just now. A job that was being submitted may have arrived."""


class NotNow(Unavailable):
    """The scheduler has surely not taken the job, and will later."""


class Closed(NotNow):
    """The queue takes no jobs, or the user's login is not accepted. This may be temporary or permanent."""


class OverLimit(Closed):
    """A limit on submitted jobs refused the job."""


@dataclass(frozen=True)
class Seen:
    """A job as the scheduler shows it."""

    job_id: str
    is_waiting: bool = False
    reason: str = ""  # why it waits
    is_stuck: bool = False  # it waits for something that will never come
    ending: Ending | None = None
    is_blocked: bool = False  # it waits for something that is not in sight, such as the release of a hold
    is_elsewhere: bool = False  # another cluster has taken it over, and its end may not be shown


class Backend(abc.ABC):
    name: str
    has_queue = False  # whether its jobs outlive the workflow

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.news = threading.Event()  # set when a poll would show something new
        self.inherited_fds: Sequence[int] = ()

    @abc.abstractmethod
    def find_site(self) -> NodeLimits: ...

    @abc.abstractmethod
    def submit(self, script: Script, request: Request, token: str) -> str:
        """Gives the job's id."""

    @abc.abstractmethod
    def poll(self, attempts: Sequence[Attempt]) -> dict[str, Seen]:
        """The scheduler's jobs by token. A job that is missing has ended and been forgotten, or never arrived."""

    @abc.abstractmethod
    def cancel(self, job_ids: Sequence[str]) -> None: ...

    def batch_files(self, script: Script, request: Request) -> dict[str, str]:
        """Scripts to keep beside `bench.slurm`."""
        return {}

    def has_room(self, request: Request, in_flight: int) -> bool:
        return in_flight < self.cluster.max_jobs

    def check(self, requests: Sequence[Request], script: Script | None = None) -> str:
        """Raises InputError if none of these requests could be submitted. Gives a temporary refusal's text, if any."""
        return ""

    def broken_nodes(self, nodes: Sequence[str]) -> list[str]:
        """The nodes that the scheduler itself has taken out of service."""
        return []


def refusal(result: subprocess.CompletedProcess[str], kinds: Mapping[type[Unavailable], str]) -> Exception:
    """The error of the first kind whose pattern is in the message, or else `Rejected`."""
    found = (kind for kind, pattern in kinds.items() if re.search(pattern, result.stderr, re.IGNORECASE))
    return next(found, Rejected)(complaint(result))


def job_name(token: str) -> str:
    return f"ms{token}"


def token_of(name: str) -> str:
    return name.removeprefix("ms")


def call(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    hidden: Collection[str] = (),
    stdin: str | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a scheduler's command, without the variables that would filter its output or size a new job."""
    steering = re.compile(r"(?:SQUEUE|SINFO|SCANCEL|SACCT)_|SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_")
    inherited = {name: value for name, value in os.environ.items() if not (steering.match(name) or name in hidden)}
    try:
        return subprocess.run(
            command,
            env=inherited | dict(env or {}),
            cwd=cwd,
            input=stdin or "",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_S,
            # Ctrl-C must not end a submission halfway.
            start_new_session=True,
        )
    except FileNotFoundError:
        raise InputError(f"{command[0]} was not found; start the workflow on a login node of the cluster") from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{command[0]} gave no answer in {_COMMAND_TIMEOUT_S} s") from None


def complaint(result: subprocess.CompletedProcess[str]) -> str:
    return " ".join((result.stderr or result.stdout).split())[:500]
