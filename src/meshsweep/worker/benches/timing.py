"""Timing work that every rank does together."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from meshsweep.worker.devices.device import Device

Result = TypeVar("Result")


def over_ranks(device: Device, values: Sequence[float], operation: Any, group: Any = None) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device.torch_device)
    dist.all_reduce(tensor, operation, group)
    return tensor.tolist()


def largest_over_ranks(device: Device, values: Sequence[float], group: Any = None) -> list[float]:
    return over_ranks(device, values, dist.ReduceOp.MAX, group)


def own_time_s(device: Device, call: Callable[[], Result]) -> tuple[float, Result]:
    """The seconds from the call until this rank's device has finished, and the call's result."""
    start_s = time.perf_counter()
    result = call()
    device.synchronize()
    return time.perf_counter() - start_s, result


def own_mean_time_s(device: Device, call: Callable[[], object], iterations: int) -> float:
    def repeat() -> None:
        for _ in range(iterations):
            call()

    return own_time_s(device, repeat)[0] / iterations


def mean_time_s(device: Device, call: Callable[[], object], iterations: int = 1) -> float:
    """The ranks start together, and the work ends when the slowest rank's device has finished."""
    device.barrier()
    return largest_over_ranks(device, [own_mean_time_s(device, call, iterations)])[0]
