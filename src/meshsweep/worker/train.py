"""Measuring a training run, step by step."""

import contextlib
import gc
import gzip
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
import torch._dynamo  # torch.optim loads it on first use; here the ranks of a node share that import
import torch.distributed as dist

from meshsweep.files import GIB
from meshsweep.spec.job import Job, Training
from meshsweep.spec.measurements import STEP_COLUMNS, STEPS_FILE, TRACE_FOLDER
from meshsweep.spec.run import Row
from meshsweep.worker.device import Device
from meshsweep.worker.rows import RowLog
from meshsweep.worker.timing import largest_over_ranks, mean_time_s
from meshsweep.worker.trainer import Trainer


def measure(job: Job, device: Device) -> None:
    training = job.training
    assert training
    log = RowLog(STEPS_FILE, STEP_COLUMNS)

    def train(phase: str) -> None:
        for step in range(1, training.steps + 1):
            if training.phase(step) == phase:
                log.add(_timed_step(trainer, training, device, step) | {"phase": phase})

    with device.counting_memory():
        trainer = Trainer(training, device.torch_device)
        train("warmup")
    # A full collection of all that torch has imported would otherwise fall into some rank's timed step.
    gc.freeze()
    train("timed")
    with _profiling(training, device):
        train("profiled")


def _timed_step(trainer: Trainer, training: Training, device: Device, step: int) -> Row:
    batch = trainer.batch(step)
    outcome: list[torch.Tensor] = []
    step_time_s = mean_time_s(device, lambda: outcome.extend(trainer.step(*batch)))
    loss, grad_norm = outcome
    dist.all_reduce(loss)
    return {
        "step": step,
        "step_time_s": step_time_s,
        "tok/s/gpu": training.run.tokens_per_step / step_time_s / training.run.layout.gpus,
        "loss": loss.item(),
        "grad_norm": grad_norm.item(),
        "peak_memory_gib": largest_over_ranks(device, [device.peak_memory_bytes()])[0] / GIB,
    }


@contextlib.contextmanager
def _profiling(training: Training, device: Device) -> Iterator[None]:
    if not training.profiled_steps or dist.get_rank() not in training.profiled_ranks:
        yield
        return
    with torch.profiler.profile(activities=device.activities) as profiler:
        yield
    folder = Path(TRACE_FOLDER)
    folder.mkdir(exist_ok=True)
    plain, partial = (folder / f".rank-{dist.get_rank()}.{suffix}" for suffix in ("plain", "partial"))
    profiler.export_chrome_trace(str(plain))
    with plain.open("rb") as source, gzip.open(partial, "wb", compresslevel=4) as target:
        shutil.copyfileobj(source, target)
    partial.replace(folder / f"rank-{dist.get_rank()}.json.gz")
    plain.unlink()
