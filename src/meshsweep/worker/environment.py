"""Recording where, and with what, a job ran."""

import os
import platform
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import meshsweep
from meshsweep.files import write_json
from meshsweep.spec.job import Job
from meshsweep.spec.measurements import ENVIRONMENT_FILE
from meshsweep.spec.records import FORMAT_VERSION
from meshsweep.spec.secrets import is_secret
from meshsweep.worker.device import Device
from meshsweep.worker.rendezvous import node_name

_RECORDED_PREFIXES = ("NCCL_", "RCCL_", "TORCH_NCCL_", "GLOO_", "FI_", "UCX_", "CUDA_", "PYTORCH_", "OMP_")


def record_environment(job: Job, device: Device) -> None:
    own = {"node": node_name(), "host": socket.gethostname(), "cores": _cores(), "device_name": device.name()}
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    if dist.get_rank() != 0:
        return
    variables = {
        name: "(hidden)" if is_secret(name, value) else value
        for name, value in sorted(os.environ.items())
        if name.startswith(_RECORDED_PREFIXES) or name in job.env
    }
    versions = {"meshsweep": meshsweep.__version__, "python": platform.python_version(), "torch": torch.__version__}
    environment = {
        "format_version": FORMAT_VERSION,
        "hosts": list(dict.fromkeys(rank["node"] for rank in ranks)),
        "device": job.placement.device,
        "device_name": ", ".join(sorted({rank["device_name"] for rank in ranks})),
        "capacity_gib": device.capacity_gib(),
        "rehearsal": _is_rehearsal(job, ranks),
        "versions": versions | device.library_versions(),
        "variables": variables,
    }
    write_json(Path(ENVIRONMENT_FILE), environment)


def _cores() -> int:
    """Those that this process may run on, or fewer where a container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota_us, _, period_us = limit.read_text().partition(" ") if limit.exists() else ("max", "", "")
    return cores if quota_us == "max" else min(cores, max(1, int(quota_us) // int(period_us)))


def _is_rehearsal(job: Job, ranks: list[dict[str, Any]]) -> bool:
    """Whether CPU ranks had to share cores, with each other or with the jobs of other pretend nodes."""
    if job.placement.device != "cpu":
        return False
    hosts = [rank["host"] for rank in ranks]
    is_crowded = any(hosts.count(rank["host"]) * job.placement.threads > rank["cores"] for rank in ranks)
    return is_crowded or "MESHSWEEP_SHARED_HOST" in os.environ
