"""Timing work that every rank does together."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from meshsweep.worker.device import Device

Result = TypeVar("Result")


def largest_over_ranks(device: Device, values: Sequence[float]) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device.torch_device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def own_time_s(device: Device, call: Callable[[], Result]) -> tuple[float, Result]:
    """Until this rank's device has finished."""
    start_s = time.perf_counter()
    result = call()
    device.synchronize()
    return time.perf_counter() - start_s, result


def mean_time_s(device: Device, call: Callable[[], object], iterations: int = 1) -> float:
    """The ranks start together, and the work ends when the slowest rank's device has finished."""

    def repeat() -> None:
        for _ in range(iterations):
            call()

    device.barrier()
    return largest_over_ranks(device, [own_time_s(device, repeat)[0] / iterations])[0]
