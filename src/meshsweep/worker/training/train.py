"""Measuring a training run, step by step."""

import contextlib
import functools
import gc
import gzip
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # torch.optim loads it on first use; here the ranks of a node share that import
import torch.distributed as dist

from meshsweep.files import GIB, write_atomic
from meshsweep.spec.job import Job, Training
from meshsweep.spec.run import Row
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.spec.tables.measurements import SAMPLES_FILE, STEP_COLUMNS, STEPS_FILE, TRACE_FOLDER
from meshsweep.worker.benches.timing import largest_over_ranks, own_time_s
from meshsweep.worker.devices.collectives import from_every_rank
from meshsweep.worker.devices.device import Device
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.rows import RowLog
from meshsweep.worker.training.attention_backend import attention_backend_of
from meshsweep.worker.training.fingerprints import recording_fingerprints
from meshsweep.worker.training.trainer import Trainer


class _Step(NamedTuple):
    """A training step as one rank saw it."""

    number: int
    time_s: float
    outcome: tuple[torch.Tensor, torch.Tensor]
    alloc_retries: int
    expert_loads_le: torch.Tensor


def measure(job: Job, device: Device) -> None:
    training = job.training
    assert training
    log = RowLog(STEPS_FILE, STEP_COLUMNS)
    mesh = Mesh(training.run, device.torch_device.type)
    backend = attention_backend_of(training.run, device.torch_device)
    consumed: list[Row] = []

    def steps(phase: str, starts_together: bool = True) -> Iterator[_Step]:
        # Passes outside a step, for fingerprints or for compiling, must not count towards the imbalance.
        trainer.take_expert_loads()
        for step in (step for step in range(1, training.steps + 1) if training.phase(step) == phase):
            batch = trainer.batches.for_step(step)
            consumed.extend({"step": step, "replica": mesh.dp_rank, "sample": sample} for sample in batch.samples)
            retries_before = _alloc_retries(device)
            if starts_together:
                device.barrier()
            time_s, outcome = own_time_s(device, functools.partial(trainer.step, batch))
            yield _Step(step, time_s, outcome, _alloc_retries(device) - retries_before, trainer.take_expert_loads())

    def record(done: Iterable[_Step]) -> None:
        for step in done:
            log.add(_over_ranks(step, training, device) | {"attention_backend": backend})

    with device.counting_memory():
        trainer = Trainer(training, mesh, device.torch_device)
    if training.records_layers:
        with recording_fingerprints(trainer, training.run):
            trainer.compute_gradients(trainer.batches.for_step(1))
        device.restart_peak()
    with device.counting_memory():
        record(steps("warmup"))
    if training.run.layout.compile:
        # Nothing is compiled while a CPU rank's memory is counted. These gradients are never used.
        trainer.compute_gradients(trainer.batches.for_step(1))
    # A full collection of all that torch has imported would otherwise fall into some rank's timed step.
    gc.freeze()
    record(steps("timed"))
    with _profiling(training, device):
        # The barriers and sums of timing would show in the trace as the step's communication.
        profiled = list(steps("profiled", starts_together=False))
    record(profiled)
    if training.data.log_samples:
        _write_samples(consumed if mesh.pp_rank == mesh.cp_rank == mesh.tp_rank == 0 else [])


def _alloc_retries(device: Device) -> int:
    return allocator.retries if (allocator := device.allocator_state()) else 0


def _over_ranks(step: _Step, training: Training, device: Device) -> Row:
    """A step lasts as long as its slowest rank."""
    loss, grad_norm = step.outcome
    dist.all_reduce(loss)
    allocator = device.allocator_state()
    step_time_s, peak_bytes, reserved_bytes, retries = largest_over_ranks(
        device,
        [
            step.time_s,
            device.peak_memory_bytes(),
            allocator.peak_reserved_bytes if allocator else 0,
            step.alloc_retries,
        ],
    )
    return {
        "step": step.number,
        "phase": training.phase(step.number),
        "step_time_s": step_time_s,
        "tok/s/gpu": training.run.tokens_per_step / step_time_s / training.run.layout.gpus,
        "loss": loss.item(),
        "grad_norm": grad_norm.item(),
        "peak_memory_gib": peak_bytes / GIB,
        **({"peak_reserved_gib": reserved_bytes / GIB, "alloc_retries": int(retries)} if allocator else {}),
        "expert_imbalance": _imbalance(step.expert_loads_le[training.run.shape.num_dense_layers :]),
    }


def _imbalance(loads_le: torch.Tensor) -> float | None:
    if not loads_le.numel():
        return None
    dist.all_reduce(loads_le)
    return (loads_le.amax(1) / loads_le.mean(1)).max().item()


def _write_samples(local: list[Row]) -> None:
    ranks = from_every_rank(local)
    if dist.get_rank() == 0:
        rows = sorted((row for rank in ranks for row in rank), key=lambda row: (row["step"], row["replica"]))
        write_atomic(Path(SAMPLES_FILE), to_csv(rows, ["step", "replica", "sample"]))


@contextlib.contextmanager
def _profiling(training: Training, device: Device) -> Iterator[None]:
    if not training.profiled_steps or dist.get_rank() not in training.profiled_ranks:
        device.barrier()
        yield
        return
    profiler = torch.profiler.profile(activities=device.activities)
    # Getting ready takes seconds on a GPU, which the other ranks must not spend inside a traced collective.
    profiler.prepare_trace()
    device.barrier()
    profiler.start_trace()
    yield
    profiler.stop_trace()
    folder = Path(TRACE_FOLDER)
    folder.mkdir(exist_ok=True)
    plain, partial = (folder / f".rank-{dist.get_rank()}.{suffix}" for suffix in ("plain", "partial"))
    profiler.export_chrome_trace(str(plain))
    with plain.open("rb") as source, gzip.open(partial, "wb", compresslevel=4) as target:
        shutil.copyfileobj(source, target)
    partial.replace(folder / f"rank-{dist.get_rank()}.json.gz")
    plain.unlink()
