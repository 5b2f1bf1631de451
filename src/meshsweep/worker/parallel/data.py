"""Data parallelism with ZeRO 0 and 1, over flat buckets of weights.

torch's DDP rejects DTensor parameters, and its ZeRO optimizer keeps neither fp32 gradients nor fp32 master weights.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshsweep.spec.layout import Layout
from meshsweep.worker import collectives
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.parallel.weights import Weight, local_part

# Large enough for full bandwidth, small enough that reducing overlaps the backward pass.
BUCKET_ELEMENTS = 25_000_000
# GPU matrix kernels want their operands to start on a 256-byte boundary.
_ALIGNMENT = 128


def _aligned(count: int, multiple: int = _ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


class Bucket:
    """Weights that lie side by side in one tensor and are reduced, updated and gathered as one.

    Gradients accumulate in fp32. `master` is the fp32 copy that this rank updates: all of it, or its ZeRO shard.
    """

    def __init__(
        self, weights: Sequence[Weight], layout: Layout, mesh: Mesh, device: torch.device, dtype: torch.dtype, seed: int
    ) -> None:
        self._layout = layout
        self._mesh = mesh
        self._is_sharded = layout.zero_stage >= 1 and layout.dp > 1
        self._is_tensor_parallel = weights[0].is_tensor_parallel
        self._is_tied = weights[0].is_tied_across_stages
        self.spans: dict[str, slice] = {}
        size = 0
        for weight in weights:
            self.spans[weight.name] = slice(size, size + weight.local_shape.numel())
            size = _aligned(size + weight.local_shape.numel())
        shards = layout.dp if self._is_sharded else 1
        size = _aligned(size, _ALIGNMENT * shards)
        start = mesh.dp.get_local_rank() * size // shards if self._is_sharded else 0
        self._own = slice(start, start + size // shards)

        self.values = torch.empty(size, dtype=dtype, device=device).zero_()
        self.gradients = torch.empty(size, dtype=torch.float32, device=device).zero_()
        for weight in weights:
            weight.initialise(self.values[self.spans[weight.name]], seed)
            parameter = weight.install(self.values[self.spans[weight.name]])
            parameter.register_post_accumulate_grad_hook(functools.partial(self._accumulate, weight.name))
        self.master = self.values[self._own].float()
        self.master.grad = self.gradients[self._own]
        self._arrivals = dict.fromkeys(self.spans, 0)
        self._reduction: Any = None

    @property
    def copies(self) -> int:
        """How many ranks hold these same gradients once they are reduced."""
        over_dp = 1 if self._is_sharded else self._layout.dp
        return over_dp * (1 if self._is_tensor_parallel else self._layout.tp) * (2 if self._is_tied else 1)

    def _accumulate(self, name: str, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        gradient = local_part(parameter.grad)
        total = self.gradients[self.spans[name]].view(gradient.shape)
        if self._arrivals[name]:
            total.add_(gradient)
        else:
            total.copy_(gradient)
        parameter.grad = None
        self._arrivals[name] += 1
        last = self._layout.batch_accumulation_per_replica
        if self._layout.dp > 1 and self._arrivals[name] == last and min(self._arrivals.values()) == last:
            self._reduction = self._reduce_over_replicas()

    def _reduce_over_replicas(self) -> Any:
        group = self._mesh.dp.get_group()
        if self._is_sharded:
            return collectives.reduce_scatter(self.master.grad, self.gradients, group=group, async_op=True)
        return dist.all_reduce(self.gradients, group=group, async_op=True)

    def finish_reducing(self) -> None:
        if set(self._arrivals.values()) != {self._layout.batch_accumulation_per_replica}:
            raise RuntimeError(f"a weight missed the gradient of a micro-batch: {self._arrivals}")
        self._arrivals = dict.fromkeys(self.spans, 0)
        if self._reduction:
            self._reduction.wait()
            self._reduction = None
        if self._layout.sequence_parallel and not self._is_tensor_parallel:
            # Each rank's norms saw only its part of the sequence.
            dist.all_reduce(self.master.grad, group=self._mesh.tp.get_group())
        if self._is_tied:
            dist.all_reduce(self.master.grad, group=self._mesh.pipeline_ends)

    def publish(self) -> Any:
        """Makes the updated master weights the model's. Gives the transfer to wait for, if there is one."""
        own = self.values[self._own]
        if own.dtype != self.master.dtype:
            own.copy_(self.master)
        if self._is_sharded:
            return collectives.all_gather(self.values, own, group=self._mesh.dp.get_group(), async_op=True)
        return None


def group_into_buckets(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    """Neighbours in the order of the backward pass, as long as their gradients are reduced in the same way."""
    filling: dict[tuple[bool, bool], list[Weight]] = {}
    for weight in reversed(weights):
        kind = (weight.is_tensor_parallel, weight.is_tied_across_stages)
        filling.setdefault(kind, []).append(weight)
        if sum(member.local_shape.numel() for member in filling[kind]) >= BUCKET_ELEMENTS:
            yield filling.pop(kind)
    yield from filling.values()
