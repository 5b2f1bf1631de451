"""How long a scheduler may refuse jobs, stay silent or keep a job waiting."""

import time
from collections.abc import Callable

from meshsweep.errors import InputError
from meshsweep.schedulers.backend import Closed, OverLimit, Seen, Unavailable
from meshsweep.spec.settings.cluster import Cluster

_LONGEST_WAIT_MIN = 7 * 24 * 60


class Outage:
    """A run of errors of one of the scheduler's commands. Each new message is said once."""

    def __init__(self, words: str, say: Callable[[str], None]) -> None:
        self._words, self._say = words, say
        self.end()

    def end(self) -> None:
        self.message = ""
        self._since: float | None = None
        self.closed_since: float | None = None

    def note(self, error: Unavailable, cluster: Cluster, has_jobs: bool) -> None:
        """Records an error, and raises InputError once the outage has lasted too long. It fails no run."""
        now = time.monotonic()
        if str(error) != self.message:
            self.message = str(error)
            self._say(f"The scheduler {self._words}: {error}")
        # While our own jobs are in the queue, they may be what fills a limit.
        self.closed_since = (self.closed_since or now) if isinstance(error, Closed) and not has_jobs else None
        self._since = None if isinstance(error, Closed) else self._since or now
        if self.closed_since and now - self.closed_since >= cluster.max_refusal * 60:
            guess = " That can also mean a spent allocation or a missing account." * isinstance(error, OverLimit)
            raise InputError(
                f"cluster: every job was refused for {cluster.max_refusal} minutes (max_refusal), with none of this "
                f"sweep's in the queue.{guess} The same command goes on from here. The scheduler says: {error}"
            )
        if self._since and now - self._since >= _LONGEST_WAIT_MIN * 60:
            raise InputError(f"cluster: the scheduler has failed for a week: {error}")


def why_to_give_up(job: Seen, submitted_at: float, blocked_s: float, cluster: Cluster) -> str:
    """The reason to withdraw a queued job, or an empty string if it may go on waiting."""
    if job.is_stuck:
        return f"the scheduler would never start it: {job.reason}"
    if job.is_blocked and blocked_s >= cluster.max_refusal * 60:
        return f"it could not start for {cluster.max_refusal} minutes (max_refusal): {job.reason}"
    if (job.is_waiting or job.is_elsewhere) and time.time() - submitted_at > (
        cluster.max_wait or _LONGEST_WAIT_MIN
    ) * 60:
        return f"it queued for longer than max_wait: {job.reason}"
    return ""
