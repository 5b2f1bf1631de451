"""Recording where, and with what, a job ran."""

import contextlib
import importlib.metadata
import os
import platform
import re
import socket
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import meshsweep
from meshsweep.files import write_json
from meshsweep.spec.job import Job
from meshsweep.spec.records import FORMAT_VERSION
from meshsweep.spec.secrets import HIDDEN, is_secret, referred_variable
from meshsweep.spec.tables.measurements import ENVIRONMENT_FILE

_RECORDED_PREFIXES = ("NCCL_", "RCCL_", "TORCH_NCCL_", "GLOO_", "FI_", "UCX_", "CUDA_", "PYTORCH_", "OMP_")
_LIBRARIES = ("torch", "nanotron", "megatron-core", "torchtitan", "deepspeed", "flash-attn", "transformer-engine")


def allocator_default(chosen: Collection[str]) -> dict[str, str]:
    """Turns on expandable segments, against fragmentation, unless `chosen` names a variable of torch's allocator."""
    is_chosen = any(re.fullmatch(r"PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF", name) for name in chosen)
    return {} if is_chosen else {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def configured_variables(job: Job) -> dict[str, str]:
    """`cluster.env`. The job's script has resolved each `${NAME}`, but a launcher may pass on only NAME itself."""
    variables = {}
    for name, value in job.env.items():
        if not (source := referred_variable(value)):
            variables[name] = value
        elif name not in os.environ and source in os.environ:
            variables[name] = os.environ[source]
    return variables


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def place(device_name: str) -> dict[str, Any]:
    """Where this process is."""
    where = {"node": node_name(), "host": socket.gethostname(), "cores": _cores(), "device_name": device_name}
    return where | ({"core_ids": sorted(os.sched_getaffinity(0))} if hasattr(os, "sched_getaffinity") else {})


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def gpu_name() -> str:
    """The first GPU's name, from nvidia-smi, for a job that does not import torch."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.partition("\n")[0]
    return ""


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def record_environment(
    job: Job, ranks: Sequence[Mapping[str, Any]], versions: Mapping[str, str], capacity_gib: float | None = None
) -> None:
    """Writes the job's environment file. `ranks` has each rank's `place`."""
    variables = {
        name: HIDDEN if is_secret(name, value) or referred_variable(job.env.get(name, "")) else value
        for name, value in sorted(os.environ.items())
        if name.startswith(_RECORDED_PREFIXES) or name in job.env
    }
    environment = {
        "format_version": FORMAT_VERSION,
        "hosts": list(dict.fromkeys(rank["node"] for rank in ranks)),
        "device": job.placement.device,
        "device_name": ", ".join(sorted({rank["device_name"] for rank in ranks})),
        "capacity_gib": capacity_gib,
        "rehearsal": _is_rehearsal(job, ranks),
        **({"doubt": doubt} if (doubt := _crowding(job, ranks)) else {}),
        "versions": {"meshsweep": meshsweep.__version__, "python": platform.python_version(), **versions},
        "variables": variables,
    }
    write_json(Path(ENVIRONMENT_FILE), environment)


def _crowding(job: Job, ranks: Sequence[Mapping[str, Any]]) -> str:
    """A doubt about the timing if GPU ranks outnumber a host's cores, since they then launch their kernels late."""
    is_on_gpus = job.placement.device == "cuda" and "MESHSWEEP_SHARED_HOST" not in os.environ
    for host in {rank["host"] for rank in ranks} if is_on_gpus else ():
        on_host = [rank for rank in ranks if rank["host"] == host]
        cores = len({core for rank in on_host for core in rank.get("core_ids", range(rank["cores"]))})
        if cores < len(on_host):
            return f"{len(on_host)} GPU ranks shared {cores} CPU cores"
    return ""


def _cores() -> int:
    """The cores that this process may run on, or fewer where a container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota_us, _, period_us = limit.read_text().partition(" ") if limit.exists() else ("max", "", "")
    return cores if quota_us == "max" else min(cores, max(1, int(quota_us) // int(period_us)))


def _is_rehearsal(job: Job, ranks: Sequence[Mapping[str, Any]]) -> bool:
    """Whether CPU ranks had to share cores, with each other or with the jobs of other pretend nodes."""
    if job.placement.device != "cpu":
        return False
    hosts = [rank["host"] for rank in ranks]
    is_crowded = any(hosts.count(rank["host"]) * job.placement.threads > rank["cores"] for rank in ranks)
    return is_crowded or "MESHSWEEP_SHARED_HOST" in os.environ
