"""Which cores the ranks of a node run on."""

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

_MPI_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PALS_RANKID")


def undo_launcher_binding() -> None:
    """mpiexec binds a task to a core or two, and ours starts every rank of the node. A cgroup's limit still holds."""
    if any(name in os.environ for name in _MPI_VARIABLES):
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))


def cores_near_gpus(system: Path = Path("/sys"), environment: Mapping[str, str] = os.environ) -> list[set[int]]:
    """For each GPU that this process sees, in order, the cores of its NUMA node. Empty where that is unknown."""
    try:
        if devices := _amd_devices(system):
            names = (
                "ROCR_VISIBLE_DEVICES",
                "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environment else "CUDA_VISIBLE_DEVICES",
            )
        else:
            devices, names = _nvidia_devices(system), ("", "CUDA_VISIBLE_DEVICES")
        for name in (name for name in names if name in environment):
            devices = _visible(devices, environment[name])
        return [_core_list((folder / "local_cpulist").read_text()) for _, folder in devices]
    except (OSError, ValueError, LookupError, subprocess.SubprocessError):
        return []


def bind_to(cores: set[int]) -> None:
    """Binds this process to those of the cores that the job has. If it has none of them, nothing changes."""
    if allowed := cores & os.sched_getaffinity(0):
        os.sched_setaffinity(0, allowed)


def _nvidia_devices(system: Path) -> list[tuple[str, Path]]:
    query = ["nvidia-smi", "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"]
    lines = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    # nvidia-smi writes the PCI domain with eight digits, and the kernel with four.
    return [
        (uuid, system / "bus/pci/devices" / bus[-12:].lower()) for uuid, bus in (line.split(", ") for line in lines)
    ]


def _amd_devices(system: Path) -> list[tuple[str, Path]]:
    devices = []
    for node in sorted(system.glob("class/kfd/kfd/topology/nodes/*"), key=lambda node: int(node.name)):
        # A GPU of another job's cannot be read, and ROCm does not count it either.
        with contextlib.suppress(PermissionError):
            properties = dict(line.split() for line in (node / "properties").read_text().splitlines())
            if int(properties.get("simd_count", 0)):
                devices.append(("", system / f"class/drm/renderD{properties['drm_render_minor']}/device"))
    return devices


def _visible(devices: list[tuple[str, Path]], listed: str) -> list[tuple[str, Path]]:
    """`listed` has indices, or the beginnings of UUIDs."""
    words = filter(None, listed.split(","))
    uuids = [uuid for uuid, _ in devices]
    return [
        devices[int(word) if word.isdigit() else [uuid[: len(word)] for uuid in uuids].index(word)] for word in words
    ]


def _core_list(text: str) -> set[int]:
    """From `0-15,64-79`."""
    return {
        core for low, high in re.findall(r"(\d+)(?:-(\d+))?", text) for core in range(int(low), int(high or low) + 1)
    }
