"""Whether another attempt could fix a failure, and what it should change."""

from dataclasses import replace

from meshsweep.results.attempt import Attempt
from meshsweep.schedulers.site import NodeLimits

_PASSING_CAUSES = ("hang", "collective_timeout", "node_failure", "device_error", "network_error", "preempted")
_GROWTH = 2


def next_attempt(
    failed: Attempt, blamed: tuple[str, ...], site: NodeLimits, retries: int, can_grow: bool
) -> Attempt | None:
    """The retry, or None if none would help. `can_grow` says whether it may ask for more time or host memory."""
    assert failed.verdict
    cause = failed.verdict.cause
    if failed.earlier_causes.count(cause) >= retries:
        return None
    again = Attempt(
        failed.key,
        time_limit_min=failed.time_limit_min,
        host_memory_mib=failed.host_memory_mib,
        avoid=tuple(dict.fromkeys(failed.avoid + blamed)),
        earlier_causes=(*failed.earlier_causes, cause),
        spent_s=failed.spent_s,
    )
    if cause == "time_limit" and can_grow:
        more = _grown(failed.time_limit_min, site.time_limit_min)
        return replace(again, time_limit_min=more) if more > failed.time_limit_min else None
    if cause == "host_oom" and can_grow:
        more = _grown(failed.host_memory_mib, site.memory_mib)
        return replace(again, host_memory_mib=more) if more > failed.host_memory_mib else None
    return again if cause in (*_PASSING_CAUSES, "disk_full") else None


def _grown(amount: int, limit: int) -> int:
    return min(amount * _GROWTH, limit or amount * _GROWTH)
