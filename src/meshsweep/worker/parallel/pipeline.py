"""Running a step's micro-batches: one after another, or through torch's pipeline schedules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.profiler import record_function

from meshsweep.spec.run import Run
from meshsweep.worker.parallel.mesh import Mesh

LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# From a replica's inputs and targets to the losses of its micro-batches; only the last stage has any.
Passes = Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]


class _MarkedStage(PipelineStage):
    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with record_function("forward"):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with record_function("backward"):
            return super().backward_one_chunk(*args, **kwargs)


def accumulating_passes(model: nn.Module, run: Run, loss_function: LossFunction) -> Passes:
    def passes(inputs: torch.Tensor, targets: torch.Tensor) -> list[torch.Tensor]:
        losses = []
        size = run.layout.micro_batch_size
        for micro_inputs, micro_targets in zip(inputs.split(size), targets.split(size), strict=True):
            with record_function("forward"):
                loss = loss_function(model(micro_inputs), micro_targets)
            with record_function("backward"):
                loss.backward()
            losses.append(loss.detach())
        return losses

    return passes


def pipelined_passes(
    model: nn.Module, run: Run, loss_function: LossFunction, mesh: Mesh, device: torch.device, dtype: torch.dtype
) -> Passes:
    layout = run.layout
    index = mesh.pp.get_local_rank()
    is_first, is_last = index == 0, index == layout.pp - 1

    def example(*shape: int) -> torch.Tensor:
        return torch.empty(layout.micro_batch_size, *shape, dtype=dtype, device="meta", requires_grad=True)

    # Without these shapes torch finds them with an extra pass, whose gradients would count as a micro-batch's.
    tokens = torch.empty(layout.micro_batch_size, run.seq_len, dtype=torch.int64, device="meta")
    stream = example(run.seq_len // layout.tp if layout.sequence_parallel else run.seq_len, run.shape.hidden_size)
    logits = example(run.seq_len, run.shape.vocab_size // layout.tp)
    stage = _MarkedStage(
        model,
        index,
        layout.pp,
        device,
        input_args=tokens if is_first else stream,
        output_args=logits if is_last else stream,
        group=mesh.pp.get_group(),
    )

    def marked_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with record_function("forward"):
            return loss_function(logits, targets)

    schedule = Schedule1F1B(stage, layout.batch_accumulation_per_replica, marked_loss, scale_grads=False)

    def passes(inputs: torch.Tensor, targets: torch.Tensor) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        arguments = (inputs,) if is_first else ()
        schedule.step(*arguments, target=targets if is_last else None, losses=losses, return_outputs=False)
        return [loss.detach() for loss in losses]

    return passes
