"""What the nodes have, and what one job asks of them."""

import math
from dataclasses import dataclass
from pathlib import Path

from meshsweep.results.attempt import Attempt
from meshsweep.spec.job import Placement
from meshsweep.spec.settings.cluster import Cluster


@dataclass(frozen=True)
class NodeLimits:
    """What the smallest of the nodes that jobs may get has. Zero stands for unknown, or for no limit."""

    gpus: int = 0
    cpus: int = 0
    memory_mib: int = 0
    time_limit_min: int = 0
    nodes: tuple[str, ...] = ()
    shares_hosts: bool = False  # its nodes are pretend ones, on fewer machines
    threads_per_core: int = 1
    max_nodes: int = 0  # of one job


@dataclass(frozen=True)
class Request:
    """What a job asks for. GPUs, CPUs and memory are for each node, and zero leaves the choice to the scheduler."""

    nnodes: int
    gpus: int
    cpus: int
    memory_mib: int
    time_limit_min: int
    is_exclusive: bool
    is_timed: bool = True
    exclude: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # if given, the job must run on exactly these
    devices: int = 0  # the GPUs that it uses, also where the scheduler cannot be asked for them
    results: Path | None = None  # for `{results}` in a site's options
    segment: int = 0  # the nodes that must share a rack


def request_for(
    placement: Placement, attempt: Attempt, estimate_s: float, cluster: Cluster, site: NodeLimits, ranks_per_node: int
) -> Request:
    ranks = placement.gpus_per_node
    slots = max(site.gpus, ranks_per_node, ranks)
    # Where SLURM does not hand out the GPUs, nothing would keep two jobs off the same one.
    lacks_gres = placement.device == "cuda" and bool(site.nodes) and not site.gpus
    # A job that spans nodes uses their network cards too, so it has them to itself.
    is_exclusive = ranks == slots or placement.nnodes > 1 or lacks_gres
    share = 1.0 if is_exclusive else ranks / slots
    # A whole node comes with the CPUs that it can give. A share counts cores: a site may allow one thread on each.
    share_of_cores = 0 if is_exclusive or not site.cpus else max(1, int(site.cpus // site.threads_per_core * share))
    cpus = ranks * cluster.cpus_per_gpu if cluster.cpus_per_gpu else share_of_cores
    memory_mib = math.ceil(cluster.host_memory_gib * 1024) if cluster.host_memory_gib else int(site.memory_mib * share)
    memory_mib = max(memory_mib, min(needed_mib := math.ceil(placement.host_gib * 1024), site.memory_mib or needed_mib))
    time_limit_min = cluster.time_limit or 15 + math.ceil(4 * estimate_s / 60)
    return Request(
        nnodes=placement.nnodes,
        gpus=ranks if (placement.device == "cuda" and not lacks_gres) or ranks <= site.gpus else 0,
        cpus=cpus,
        memory_mib=attempt.host_memory_mib or memory_mib,
        time_limit_min=attempt.time_limit_min or min(time_limit_min, site.time_limit_min or time_limit_min),
        is_exclusive=is_exclusive,
        devices=ranks,
        segment=placement.segment,
    )
