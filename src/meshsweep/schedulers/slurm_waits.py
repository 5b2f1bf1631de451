"""Whether a SLURM job that waits will ever start by itself."""

import functools
import re

from meshsweep.errors import InputError
from meshsweep.schedulers.backend import Unavailable, call

# A job in one of these states starts only if somebody releases it.
_HELD_STATES = ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
WAITING_STATES = ("PENDING", "REQUEUED", "REQUEUE_FED", *_HELD_STATES)
# Without EnforcePartLimits or DenyOnLimit, SLURM takes a job that breaks a limit and lets it wait for ever.
_HOPELESS = re.compile(
    r"Partition(?:TimeLimit|Config)|BadConstraints|Invalid(?:Account|QOS)|NotAllowed|Max\w+Per(?:Job|Node)"
    r"|QOSMin|MaxMemPerLimit|DependencyNeverSatisfied|Reservation(?:Deleted|Invalid)|JobHoldMaxRequeue"
    r"|requeued.(?:in.)?held"
)
_HELD = re.compile(r"JobHeld(?:User|Admin)")
_SPENT_BUDGET = re.compile(r"Grp(?:\w+(?<!Run)Minutes|Wall)|QOSUsageThreshold")
_LIMIT_PER_USER = re.compile(r"QOSMax\w+PerUser|AssocMaxJobsLimit")
_UNITS = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}


def _amounts(tres: str) -> dict[str, float]:
    """From `cpu=8,mem=4G,gres/gpu=2`."""
    found = re.findall(r"([\w/:.-]+)=([\d.]+)([KMGTP]?)", tres)
    return {name: float(number) * _UNITS.get(unit, 1) for name, number, unit in found}


def _ask(*command: str) -> str:
    """The command's output, or an empty string if it is missing or gives no answer."""
    try:
        return call(command).stdout
    except (InputError, Unavailable):
        return ""


def _show(kind: str, name: str, cluster: str) -> dict[str, str]:
    shown = _ask("scontrol", *([f"--clusters={cluster}"] if cluster else []), "--oneliner", "show", kind, name)
    return dict(re.findall(r"(?:^| )(\w+)=(\S*)", shown))


@functools.lru_cache(maxsize=1024)
def _exceeds_its_limit_alone(job_id: str, cluster: str) -> bool | None:
    """Whether the job alone exceeds its QOS's limit per user. None if it shows none: the partition may have one."""
    job = _show("job", job_id, cluster)
    if "QOS" not in job:
        return None
    limits = _amounts(_ask("sacctmgr", "--noheader", "--parsable2", "show", "qos", job["QOS"], "format=MaxTRESPU"))
    asked = _amounts(job.get("ReqTRES") or job.get("TRES", ""))
    return any(amount > limits.get(name, amount) for name, amount in asked.items()) if limits else None


@functools.lru_cache(maxsize=1024)
def _fits_its_partition(job_id: str, cluster: str) -> bool:
    """Whether a partition allows the job's node count. SLURM also says PartitionNodeLimit when nodes are down.

    Raises Unavailable, which is not cached, if the controller does not answer.
    """
    job = _show("job", job_id, cluster)
    nodes = int(job.get("NumNodes", "0").partition("-")[0])
    for partition in (job and _show("partition", name, cluster) for name in job.get("Partition", "").split(",")):
        if not partition:
            raise Unavailable("scontrol gives no answer")
        most = [int(count) for key in ("TotalNodes", "MaxNodes") if (count := partition.get(key, "")).isdigit()]
        if most and int(partition.get("MinNodes", 0)) <= nodes <= min(most):
            return True
    return False


def outlook(job_id: str, cluster: str, state: str, reason: str, is_user_running: bool) -> tuple[bool, bool]:
    """Whether a waiting job is stuck for certain, and whether it is blocked: nothing in sight would let it start.

    SLURM may show a limit as the reason long after it has passed, so that alone proves nothing.
    """
    if state in _HELD_STATES or _HOPELESS.search(reason):
        return True, False
    if reason == "PartitionNodeLimit":
        try:
            return not _fits_its_partition(job_id, cluster), False
        except Unavailable:
            return False, False
    if _LIMIT_PER_USER.search(reason):
        is_too_large = _exceeds_its_limit_alone(job_id, cluster) if "Jobs" not in reason else None
        return bool(is_too_large), is_too_large is None and not is_user_running
    return False, bool(_HELD.search(reason) or (_SPENT_BUDGET.search(reason) and not is_user_running))
