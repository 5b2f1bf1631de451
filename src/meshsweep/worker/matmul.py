"""Measuring a device's peak FLOP/s with square matrix multiplies."""

import functools

import torch

from meshsweep.spec.job import Job
from meshsweep.spec.measurements import MATMUL_COLUMNS, MATMUL_FILE
from meshsweep.worker.device import TORCH_DTYPES, Device
from meshsweep.worker.rows import RowLog
from meshsweep.worker.timing import mean_time_s

_BURST_S = 0.03
_BURSTS = 7
_SLOW_CALL_S = 0.2


def measure(job: Job, device: Device) -> None:
    assert job.matmul
    log = RowLog(MATMUL_FILE, MATMUL_COLUMNS)
    for size in device.matmul_sizes:
        left, right, out = torch.randn(3, size, size, device=device.torch_device).to(TORCH_DTYPES[job.matmul.dtype])
        multiply = functools.partial(torch.mm, left, right, out=out)
        multiply()
        iterations = max(1, round(_BURST_S / mean_time_s(device, multiply)))
        time_s = min(mean_time_s(device, multiply, iterations) for _ in range(_BURSTS))
        tflops = 2 * size**3 / time_s / 1e12
        log.add({"dtype": job.matmul.dtype, "size": size, "time_us": time_s * 1e6, "tflops": tflops})
        if time_s > _SLOW_CALL_S:
            # A CPU that only emulates this dtype would take minutes at the next size, and gain nothing.
            break
