"""Tallying one training step on this rank."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshsweep.spec.job import Training
from meshsweep.spec.run import Run
from meshsweep.worker.dry.tally import Tally
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.training.trainer import Trainer


@dataclass(frozen=True)
class StepTally:
    memory_bytes: Counter[str]  # at the peak
    flops: int
    collectives: Counter[tuple[str, int, int]]


def shortened(run: Run) -> Run:
    """The run with just enough micro-batches to fill the pipeline; the others repeat what these do."""
    layout = run.layout
    enough = {"1f1b": layout.pp + 1, "gpipe": 2}.get(layout.pp_schedule, 2 * layout.pp)
    count = min(layout.batch_accumulation_per_replica, 1 if layout.pp == 1 and layout.zero_stage < 2 else enough)
    # Compiled kernels would allocate unseen.
    return run.with_layout(replace(layout, batch_accumulation_per_replica=count, compile=False))


def _name_state(tally: Tally, trainer: Trainer) -> None:
    for bucket in trainer.buckets:
        for tensor in (bucket.master, *trainer.optimizer.state_of(bucket)):
            tally.name(tensor, "optimizer")
        tally.name(bucket.values, "weights")
        tally.name(bucket.gradient, "gradients")


def tally_step(run: Run, mesh: Mesh, micro_batches: int) -> StepTally:
    """`run` is a shortened one, and the figures are for a step of this many micro-batches."""
    count = run.layout.batch_accumulation_per_replica
    with Tally() as tally:
        trainer = Trainer(Training(run, steps=1, warmup_steps=0), mesh, torch.device("cpu"), draws_weights=False)
        _name_state(tally, trainer)
        tally.kind = "data"
        batch = trainer.batches.for_step(1)

        def set_kind(kind: str, *_: Any) -> None:
            tally.kind = kind

        for stage in trainer.stages:
            stage.model.register_forward_pre_hook(functools.partial(set_kind, "activations"))
        tally.kind = "pipeline"
        tally.collectives.clear()
        once = _reductions_of_a_step(tally, trainer, run)
        trainer.compute_gradients(batch)
        repeated = tally.collectives - once
        flops, tally.kind = tally.flops, "temporaries"
        trainer.update()
    memory_bytes = +tally.peak_by_kind
    for kind in ("data", "pipeline", *(["activations"] if run.layout.pp_schedule == "gpipe" else [])):
        memory_bytes[kind] = memory_bytes[kind] * micro_batches // count
    more = Counter({key: calls // count * (micro_batches - count) for key, calls in repeated.items()})
    return StepTally(memory_bytes, flops * micro_batches // count, tally.collectives + more)


def _reductions_of_a_step(tally: Tally, trainer: Trainer, run: Run) -> Counter[tuple[str, int, int]]:
    """Fills, as the step goes, with the collectives that come once a step however many micro-batches it has."""
    once: Counter[tuple[str, int, int]] = Counter()

    def counted(function: Any) -> None:
        # One of these may call another, which has counted its own.
        others = tally.collectives - once
        function()
        once.update(tally.collectives - others - once)

    methods = ["finish_reducing", "reduce_over_copies", *(["reduce"] if run.layout.zero_stage < 2 else [])]
    owners: list[tuple[object, str]] = [(bucket, method) for bucket in trainer.buckets for method in methods]
    owners += [(trainer, "start_gathers"), *((tie, "sum_gradients") for tie in trainer.ties)]
    for owner, method in owners:
        setattr(owner, method, functools.partial(counted, getattr(owner, method)))
    return once
