"""The jobs of a health check."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.launch.launcher import Task
from meshsweep.launch.resolved import Setting
from meshsweep.launch.tasks import Tasks
from meshsweep.schedulers.slurm_site import hostnames
from meshsweep.spec.job import Job, Matmul, NetworkScan

LOCAL_NODE = "this-machine"
# With three partners, a slow node's partners each also meet a healthy one.
_LEAST_ROUNDS = 3


def pairings(nodes: Sequence[str]) -> list[list[tuple[str, str]]]:
    """The first rounds of a round robin: about log2 of the nodes. In each round, a node is in at most one pair."""
    seats: list[str | None] = [*nodes, *[None] * (len(nodes) % 2)]
    rounds = []
    for _ in range(min(len(seats) - 1, max(_LEAST_ROUNDS, math.ceil(math.log2(max(1, len(nodes))))))):
        pairs = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([(min(left, right), max(left, right)) for left, right in pairs if left and right])
        seats = [seats[0], seats[-1], *seats[1:-1]]
    return rounds


def nodes_to_check(setting: Setting) -> list[str]:
    if setting.backend.name == "local":
        return [LOCAL_NODE]
    nodes = hostnames(",".join(setting.config.health.nodes)) or setting.site.nodes
    if not nodes:
        raise InputError("health.nodes: this scheduler is not asked for its nodes; list them")
    if unknown := [node for node in nodes if setting.site.nodes and node not in setting.site.nodes]:
        raise InputError(f"health.nodes: {unknown[0]} is not in the partition, or is excluded")
    return list(nodes)


def excluded_before(setting: Setting, checked: Sequence[str]) -> list[str]:
    """The nodes that the new list must keep, since it may replace the `exclude_file` that keeps them from the check."""
    cluster = setting.config.cluster
    return sorted(set(hostnames(",".join(cluster.exclude))) - set(checked)) if cluster.exclude_file else []


def health_tasks(setting: Setting, tasks: Tasks, nodes: Sequence[str], folder: Path) -> list[Task]:
    system, is_local = setting.config.system, setting.backend.name == "local"
    devices, on_gpus = system.gpus_per_node or 1, system.device == "cuda"
    size_bytes = setting.config.health.message_bytes or (2**28 if on_gpus else 2**20)
    scan = NetworkScan(("all_reduce", "all_gather"), (size_bytes,), iterations=20, warmup_iterations=3)
    matmul = Matmul("bf16" if on_gpus else "fp32")
    jobs: list[tuple[str, tuple[str, ...], Job]] = [
        ("matmul", (node,), tasks.job(devices, matmul=matmul)) for node in nodes
    ]
    jobs += [("network", (node,), tasks.job(devices, network=scan)) for node in nodes if devices > 1]
    jobs += [("network", pair, tasks.job(2 * devices, network=scan)) for pairs in pairings(nodes) for pair in pairs]
    return [
        replace(tasks.task(folder / "_".join([kind, *on_nodes]), job), nodes=() if is_local else on_nodes)
        for kind, on_nodes, job in jobs
    ]
