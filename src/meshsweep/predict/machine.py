"""A system as the numbers that the models use."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from meshsweep.errors import InputError
from meshsweep.files import GIB
from meshsweep.predict.defaults import ANY_GENERATION, fitted_defaults
from meshsweep.spec.models.shape import DTYPE_BYTES, Dtype, Precision
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.tuning import Tuning
from meshsweep.trainers.hardware import is_amd

# Where a fit starts on a system that states no figures. A prediction uses them only once they have been fitted.
_NOMINAL = {
    "cpu": {"peak_tflops": 0.05, "memory_bandwidth_gbs": 10.0, "fast_link_gbs": 1.0, "slow_link_gbs": 1.0},
    "cuda": {"peak_tflops": 300.0, "memory_bandwidth_gbs": 2000.0, "fast_link_gbs": 100.0, "slow_link_gbs": 20.0},
}
# PCIe 4, for a system that names no link. Copies of pinned memory reach this share of a link's rate.
_HOST_LINK_GBS, _HOST_LINK_SHARE = 31.5, 0.75
# The rest of a host's memory goes to the system, the processes and their data.
HOST_MEMORY_SHARE = 0.9
_CPU_TUNING = {
    "matmul_half_outputs": 2000,
    "matmul_half_depth": 10,
    "fast_latency_us": 200,
    "slow_latency_us": 200,
    "host_layer_us": 1000,
    "host_tp_us": 2000,
    "host_expert_us": 1000,
    "expert_half_rows": 4,
    "pipeline_hop_us": 500,
    "step_overhead_ms": 1,
    "overlap_efficiency": 0.1,
    "reserved_gib": 0,
    "fragmentation": 0,
    "crowding_slowdown": 1e-6,
}


def is_cpu(system: System) -> bool:
    has_figures = system.peak_tflops or system.memory_bandwidth_gbs or system.fast_link_gbs
    return system.device == "cpu" or (system.device == "auto" and not has_figures)


def generation_of(system: System) -> str:
    return system.generation or ("cdna" if is_amd(system.gpu_model) else "")


def tuning_of(system: System) -> Tuning:
    given, fitted = system.tuning.model_dump(exclude_unset=True), fitted_defaults().tuning
    defaults = _CPU_TUNING if is_cpu(system) else fitted[ANY_GENERATION] | fitted.get(generation_of(system), {})
    if system.calibration.runs:
        # A fit states every figure that it knew of. If it lacks these, its other figures already hold their effect.
        defaults = defaults | {"transfer_doubt": 0, "straggler_share": 0}
    return Tuning(**defaults | given)


@dataclass(frozen=True)
class Machine:
    """In bytes, FLOPs and seconds. A study may put arrays in place of numbers."""

    peak_flops: Any
    memory_bandwidth: Any
    capacity_bytes: Any  # NaN where unknown
    fast_domain: Any
    fast_bandwidth: Any
    slow_bandwidth: Any
    is_cpu: bool
    tuning: Any
    fast_links: Any = 1  # that a GPU's fast bandwidth is split over: one to a switch, or one to each peer in a mesh
    fp8_speedup: Any = 1  # the FP8 peak over that of bf16
    fp8_copies: Any = 2  # of a weight with one scale: before Blackwell, the backward pass needs a transposed one too
    is_pcie: Any = False
    node_gpus: Any = 8
    host_bandwidth: Any = _HOST_LINK_GBS * 1e9
    host_capacity_bytes: Any = float("nan")

    def __getitem__(self, chosen: Any) -> "Machine":
        """The machine with each of its arrays cut down to the chosen runs."""

        def parts(record: Any) -> dict[str, Any]:
            return {
                name: value[chosen] if isinstance(value, np.ndarray) else value for name, value in vars(record).items()
            }

        return replace(Machine(**parts(self)), tuning=SimpleNamespace(**parts(self.tuning)))

    @staticmethod
    def of(system: System, dtype: Dtype) -> "Machine":
        on_cpu = is_cpu(system)
        stated = _stated(system, dtype)
        figures = {name: stated[name] or nominal for name, nominal in _NOMINAL["cpu" if on_cpu else "cuda"].items()}
        return Machine(
            peak_flops=figures["peak_tflops"] * 1e12,
            memory_bandwidth=figures["memory_bandwidth_gbs"] * 1e9,
            capacity_bytes=(system.memory_gib or float("nan")) * GIB,
            fast_domain=float(system.near_gpus or 2**20),
            fast_bandwidth=figures["fast_link_gbs"] * 1e9,
            slow_bandwidth=figures["slow_link_gbs"] * 1e9,
            is_cpu=on_cpu,
            tuning=tuning_of(system),
            fast_links=1 if _is_rehearsal(system) else _fast_links(system),
            fp8_speedup=_fp8_speedup(system),
            fp8_copies=1 if system.generation in ("blackwell", "blackwell-ultra") else 2,
            node_gpus=system.gpus_per_node or 8,
            host_bandwidth=(system.host_link_gbs or _HOST_LINK_GBS) * _HOST_LINK_SHARE * 1e9,
            host_capacity_bytes=(system.host_memory_gib or float("nan")) * HOST_MEMORY_SHARE * GIB,
            is_pcie=system.fast_topology == "pcie" and not _is_rehearsal(system),
        )


def _is_rehearsal(system: System) -> bool:
    """Whether CPU ranks stand in for a GPU, whose figures then say nothing about them."""
    return system.device == "cpu" and bool(system.gpu_model)


def _fp8_speedup(system: System) -> float:
    fp8, bf16 = system.described_peak_tflops("fp8"), system.described_peak_tflops("bf16")
    return fp8 / bf16 if fp8 and bf16 else 1.0


def _fast_links(system: System) -> int:
    peers = (system.gpus_per_node or system.fast_domain or 1) - 1
    return max(peers, 1) if system.fast_topology == "mesh" else 1


def _stated(system: System, dtype: Dtype) -> dict[str, float | None]:
    stated = {name: None if _is_rehearsal(system) else getattr(system, name) for name in _NOMINAL["cpu"]}
    return stated | {"peak_tflops": system.described_peak_tflops(dtype)}


def missing_for_time(system: System, dtype: Precision) -> str:
    """The field without which no step time can be predicted, if there is one."""
    if dtype == "fp8":
        return missing_for_time(system, "bf16") or ("" if system.described_peak_tflops("fp8") else "peak_tflops.fp8")
    if system.calibration.runs:
        return ""
    stated = _stated(system, dtype) | {"gpus_per_node": system.near_gpus}
    return next((f"{name}.{dtype}" if name == "peak_tflops" else name for name in stated if not stated[name]), "")


def require_figures(system: System, dtype: Dtype | None = None) -> None:
    """Refuses a GPU system that lacks a figure. CPU ranks need none, and still get their memory predicted."""
    dtypes: list[Dtype] = [dtype] if dtype else [name for name in DTYPE_BYTES if name in system.peak_tflops] or ["bf16"]
    missing = missing_for_time(system, dtypes[0]) or (
        "" if system.memory_gib or system.calibration.runs else "memory_gib"
    )
    if missing and not is_cpu(system):
        raise InputError(f"system {system.name}: {missing} is missing; add it, or name a preset as its base")
