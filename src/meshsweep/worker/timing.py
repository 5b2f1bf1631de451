"""Timing work that every rank does together."""

import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from meshsweep.worker.device import Device


def largest_over_ranks(device: Device, values: Sequence[float]) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device.torch_device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def mean_time_s(device: Device, call: Callable[[], object], iterations: int = 1) -> float:
    """The ranks start together, and the work ends when the slowest rank's device has finished."""
    device.barrier()
    start_s = time.perf_counter()
    for _ in range(iterations):
        call()
    device.synchronize()
    return largest_over_ranks(device, [(time.perf_counter() - start_s) / iterations])[0]
