"""Asking SLURM about its nodes and partitions."""

import itertools
import re
from collections.abc import Sequence

from meshsweep.errors import InputError, suggestion
from meshsweep.schedulers.backend import Unavailable, call, complaint
from meshsweep.schedulers.site import NodeLimits
from meshsweep.schedulers.slurm_options import chosen_clusters
from meshsweep.spec.settings.cluster import Cluster


def hostnames(compact: str) -> tuple[str, ...]:
    """`n[01-02,07],m1` as its four names."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", compact):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += itertools.islice(map("".join, itertools.product(*choices)), 100_000)
    return tuple(names)


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(low))
        for low, high in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(low), int(high or low) + 1)[:100_000]
    ]


def seconds(clock: str) -> int:
    """From SLURM's `[days-][hours:]minutes:seconds`. Words such as UNLIMITED give 0."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", clock)
    return (
        sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
        if match
        else 0
    )


def _show(kind: str, *names: str, clusters: str = "") -> list[dict[str, str]]:
    # scontrol takes one cluster.
    where = [f"--clusters={clusters.partition(',')[0]}"] if clusters not in ("", "all") else []
    try:
        result = call(["scontrol", *where, "--oneliner", "--all", "show", kind, *names])
    except Unavailable as error:
        raise InputError(f"SLURM does not answer: {error}") from None
    if result.returncode:
        raise InputError(f"SLURM does not answer: {complaint(result)}")
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in result.stdout.splitlines() if "=" in line]


def _number(text: str | None) -> int:
    return int(text) if text and text.isdigit() else 0


def find_site(cluster: Cluster, only: Sequence[str] = ()) -> NodeLimits:
    """The limits of the configured partition's nodes, or of the nodes named in `only`."""
    partitions = [] if only else _partitions(cluster)
    names = set(only) or {name for partition in partitions for name in hostnames(partition["Nodes"])}
    names -= set(hostnames(",".join(cluster.exclude)))
    everywhere = _show("node", clusters="" if only else chosen_clusters(cluster))
    nodes = [node for node in everywhere if node["NodeName"] in names]
    if cluster.constraint and re.fullmatch(r"[\w.&,-]+", cluster.constraint):
        wanted = set(re.split("[&,]", cluster.constraint))
        nodes = [node for node in nodes if wanted <= set(node.get("AvailableFeatures", "").split(","))]
    if not nodes:
        raise InputError("cluster: no node of the partition is left after constraint and exclude; loosen them")
    gpus = {node["NodeName"]: _gpus(node.get("Gres", ""), cluster.gpu_type) for node in nodes}
    if cluster.gpu_type and not any(gpus.values()):
        raise InputError(f"cluster.gpu_type: no node of the partition has gpu:{cluster.gpu_type}; see sinfo -o '%P %G'")
    nodes = [node for node in nodes if gpus[node["NodeName"]]] or nodes
    cpus = min(map(_usable_cpus, nodes))
    cpus = min([cpus, *filter(None, (_number(partition.get("MaxCPUsPerNode")) for partition in partitions))])
    memory_mib = min(_number(node["RealMemory"]) - _number(node.get("MemSpecLimit")) for node in nodes)
    for partition in partitions:
        limits = _number(partition.get("MaxMemPerNode")), _number(partition.get("MaxMemPerCPU")) * cpus
        memory_mib = min(memory_mib, *(limit or memory_mib for limit in limits))
    return NodeLimits(
        gpus=min(gpus[node["NodeName"]] for node in nodes),
        cpus=cpus,
        # 1 is the default of a site that does not schedule memory.
        memory_mib=memory_mib if memory_mib > 1 else 0,
        time_limit_min=min(filter(None, (seconds(partition["MaxTime"]) // 60 for partition in partitions)), default=0),
        nodes=tuple(node["NodeName"] for node in nodes),
        shares_hosts=len({node.get("NodeHostName") or node["NodeName"] for node in everywhere}) < len(everywhere),
        threads_per_core=max(_number(node.get("ThreadsPerCore")) or 1 for node in nodes),
        max_nodes=max((_number(partition.get("MaxNodes")) or len(nodes) for partition in partitions), default=0),
    )


def _usable_cpus(node: dict[str, str]) -> int:
    """A node's CPUs less those kept for the system. Before 22.05, SLURM does not subtract them itself."""
    reserved = len(_numbers(node.get("CPUSpecList", ""))) or _number(node.get("CoreSpecCount")) * _number(
        node.get("ThreadsPerCore")
    )
    return _number(node.get("CPUEfctv")) or _number(node["CPUTot"]) - reserved


def _gpus(gres: str, gpu_type: str | None) -> int:
    found = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", gres)
    return sum(int(count) for kind, count in found if gpu_type in (None, kind))


def _partitions(cluster: Cluster) -> list[dict[str, str]]:
    known = {
        partition["PartitionName"]: partition for partition in _show("partition", clusters=chosen_clusters(cluster))
    }
    names = cluster.partition.split(",") if cluster.partition else [n for n in known if known[n]["Default"] == "YES"]
    if not names:
        raise InputError(f"cluster.partition: SLURM has no default; {suggestion('', known)}")
    for name in names:
        if name not in known:
            raise InputError(f"cluster.partition: SLURM has no partition {name}; {suggestion(name, known)}")
    return [known[name] for name in names]


def broken_nodes(names: Sequence[str]) -> list[str]:
    try:
        nodes = _show("node", ",".join(names)) if names else []
    except InputError:
        return []
    return [node["NodeName"] for node in nodes if re.search("DOWN|DRAIN|FAIL|NOT_RESPONDING", node["State"])]
