"""Every difference between a GPU and a CPU rank."""

import contextlib
import ctypes
import datetime
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

from meshsweep.files import GIB
from meshsweep.spec.communicators import COMMUNICATOR_BYTES
from meshsweep.spec.job import Placement
from meshsweep.spec.models.shape import Dtype
from meshsweep.worker.devices.memory import TensorMemory
from meshsweep.worker.nodes.environment import cpu_name

TORCH_DTYPES: dict[Dtype, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The wording of torch's allocator and of CUDA's libraries.
OUT_OF_MEMORY = re.compile("OutOfMemoryError|out of memory|_ALLOC_FAILED")
_LIBRARIES_BYTES = GIB // 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class AllocatorState(NamedTuple):
    peak_reserved_bytes: int
    retries: int  # how often it has had to free its whole cache to serve a request, which stalls the device


class Device:
    """A CPU rank. `Gpu` overrides what differs."""

    activities: tuple[ProfilerActivity, ...] = (ProfilerActivity.CPU,)
    matmul_sizes: tuple[int, ...] = (256, 512, 1024)

    def __init__(self, torch_device: torch.device, limit_gib: float | None = None) -> None:
        self.torch_device = torch_device
        self._memory = TensorMemory(None if limit_gib is None else int(limit_gib * GIB))

    def join_ranks(self, timeout: datetime.timedelta, **rendezvous: Any) -> None:
        # Groups that are made later do not take the world's timeout, and DeviceMesh has no argument for theirs.
        vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
        dist.init_process_group(timeout=timeout, **self._backend(), **rendezvous)

    def _backend(self) -> dict[str, Any]:
        return {"backend": "gloo"}

    def synchronize(self) -> None:
        """Waits for the work that was queued on the device."""

    def barrier(self) -> None:
        self.synchronize()
        dist.barrier()
        self.synchronize()

    @contextlib.contextmanager
    def counting_memory(self) -> Iterator[None]:
        """Counts, and limits, tensor memory. On CPU this is slow, so timed steps stay outside."""
        # Compiled kernels would allocate unseen.
        with torch.compiler.set_stance("force_eager"), self._memory:
            yield

    @contextlib.contextmanager
    def running_out_together(self, group: dist.ProcessGroup) -> Iterator[None]:
        """A rank that runs out of memory alone leaves the others in a collective.

        GPUs that allocate alike under one limit fail alike. gloo frees at its own pace, so CPU ranks compare their
        peaks afterwards.
        """
        limit_bytes = self._memory.limit_bytes
        if group.size() > 1:
            self._memory.limit_bytes = int(_host_share_gib() * GIB)
        try:
            yield
        finally:
            self._memory.limit_bytes = limit_bytes
        peak_bytes = torch.tensor(self._memory.peak_bytes)
        dist.all_reduce(peak_bytes, dist.ReduceOp.MAX, group)
        self._memory.check(int(peak_bytes))

    def peak_memory_bytes(self) -> int:
        return self._memory.peak_bytes

    def live_memory_bytes(self) -> int:
        return self._memory.live_bytes

    def restart_peak(self) -> int:
        """Gives the bytes that are live now."""
        self._memory.peak_bytes = self._memory.live_bytes
        return self.live_memory_bytes()

    def allocator_state(self) -> AllocatorState | None:
        return None

    def leave_room_for_groups(self, count: int) -> int:
        """Takes the memory that this many of NCCL's communicators would, and gives its bytes."""
        return 0

    def repeated(self, call: Callable[[], object], count: int) -> Callable[[], object]:
        """A function that makes the call this often, with as little work for the host as the device allows."""
        return lambda: [call() for _ in range(count)]

    def capacity_gib(self) -> float | None:
        return self._memory.limit_bytes and self._memory.limit_bytes / GIB

    def name(self) -> str:
        return cpu_name()

    def library_versions(self) -> dict[str, str]:
        return {}


class Gpu(Device):
    activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA)
    matmul_sizes = (2048, 4096, 8192)

    def _backend(self) -> dict[str, Any]:
        return {"backend": "nccl", "device_id": self.torch_device}

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    @contextlib.contextmanager
    def counting_memory(self) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def running_out_together(self, group: dist.ProcessGroup) -> Iterator[None]:
        # NCCL and cuBLAS allocate outside torch's cache, which holds the whole device after running out.
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.torch_device)
        usable_bytes = free_bytes + torch.cuda.memory_reserved(self.torch_device) - _LIBRARIES_BYTES
        least_bytes = torch.tensor(usable_bytes, device=self.torch_device)
        dist.all_reduce(least_bytes, dist.ReduceOp.MIN, group)
        torch.cuda.set_per_process_memory_fraction(max(0.0, int(least_bytes) / total_bytes), self.torch_device)
        yield

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)

    def live_memory_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.torch_device)

    def restart_peak(self) -> int:
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        return self.live_memory_bytes()

    def allocator_state(self) -> AllocatorState:
        counts = torch.cuda.memory_stats(self.torch_device)
        return AllocatorState(counts["reserved_bytes.all.peak"], counts["num_alloc_retries"])

    def leave_room_for_groups(self, count: int) -> int:
        self._ballast = torch.empty(count * COMMUNICATOR_BYTES, dtype=torch.uint8, device=self.torch_device)
        return self._ballast.nbytes

    def repeated(self, call: Callable[[], object], count: int) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog polls events from another thread, which must not end the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            super().repeated(call, count)()
        return graph.replay

    def capacity_gib(self) -> float:
        return float(torch.cuda.get_device_properties(self.torch_device).total_memory / GIB)

    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def library_versions(self) -> dict[str, str]:
        versions = {
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        }
        # It raises where a module has put an older cuDNN on the path, which we may never call.
        with contextlib.suppress(RuntimeError):
            versions["cudnn"] = torch.backends.cudnn.version()
        driver = Path("/sys/module/nvidia/version")
        if driver.exists():
            versions["driver"] = driver.read_text().strip()
        return {name: str(version) for name, version in versions.items() if version}


def _keep_freed_memory() -> None:
    """Makes glibc keep freed blocks, as CUDA's allocator does. Otherwise each step would pay page faults for them."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30)) if mallopt else ():
        mallopt(option, value)  # type: ignore[misc]


def _host_share_gib() -> float:
    """A CPU rank's default memory limit, which keeps a model that is too large from taking the host down."""
    return 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB / int(os.environ["LOCAL_WORLD_SIZE"])


def open_device(placement: Placement, local_rank: int) -> Device:
    if placement.device == "cpu":
        torch.set_num_threads(placement.threads)
        _keep_freed_memory()
        return Device(torch.device("cpu"), placement.memory_gib or _host_share_gib())
    if local_rank >= torch.cuda.device_count():
        raise RuntimeError(
            f"this node needs {placement.gpus_per_node} GPUs, but torch {torch.__version__} "
            f"sees {torch.cuda.device_count()}"
        )
    torch.cuda.set_device(local_rank)
    return Gpu(torch.device("cuda", local_rank))
