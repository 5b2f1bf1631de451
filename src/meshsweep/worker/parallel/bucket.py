"""Data parallelism with ZeRO 0 to 3, over flat buckets of weights.

torch's DDP and its ZeRO optimizer keep neither fp32 gradients nor fp32 master weights, and under a pipeline its FSDP
holds every gradient whole until the last micro-batch.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from meshsweep.spec.layout import Layout
from meshsweep.worker.devices import collectives
from meshsweep.worker.parallel.matrix import Matrix
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.parallel.weights import Weight

# Large enough for full bandwidth, small enough that reducing overlaps the backward pass.
BUCKET_ELEMENTS = 25_000_000
# GPU matrix kernels want their operands to start on a 256-byte boundary.
_ALIGNMENT = 128


def _aligned(count: int, multiple: int = _ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def _kind_of(weight: Weight) -> str:
    """Weights of one kind have their gradients summed over the same ranks."""
    if weight.is_expert:
        return "experts"
    return "matrices" if weight.is_tensor_parallel else "heads" if weight.sees_some_heads else "stream"


@dataclass
class Replication:
    """What a rank's buckets share."""

    layout: Layout
    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    # Functions that finish the reduce-scatters in flight. From ZeRO 2 on, one bucket is in flight at a time for each
    # of matrices, norms and experts. With one for all, a layer's norms would wait for the matrices just before them.
    scatters: dict[tuple[bool, bool], Callable[[], None]] = field(default_factory=dict)
    # A zero-bubble schedule collects the work on the weights' gradients here, and does it later.
    deferred: list[Callable[[], object]] | None = None

    def defer(self, work: Callable[[], object]) -> None:
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def finish_scatter(self, is_tensor_parallel: bool, is_expert: bool = False) -> None:
        if finish := self.scatters.pop((is_tensor_parallel, is_expert), None):
            finish()


class Bucket:
    """Weights that lie side by side in one tensor and are reduced, updated and gathered as one.

    Gradients accumulate in fp32. `master` is the fp32 copy that this rank updates: all of it, or its ZeRO shard.
    """

    def __init__(self, weights: Sequence[Weight], replication: Replication, seed: int | None) -> None:
        layout, device = replication.layout, replication.device
        self.weights = weights
        self._kind, self._turn = _kind_of(weights[0]), (weights[0].is_tensor_parallel, weights[0].is_expert)
        self.replication, self._layout, self._mesh = replication, layout, replication.mesh
        self._replicas = self._mesh.experts if self._kind == "experts" else self._mesh.dense
        # Experts that are on one rank only have nothing to shard over.
        shards = self._replicas.shard_count
        self._zero_stage = layout.zero_stage if shards > 1 else 0
        self.spans: dict[str, slice] = {}
        size = 0
        for _, merged in groupby(weights, lambda weight: weight.merged_name):
            for weight in merged:
                self.spans[weight.name] = slice(size, size := size + weight.local_shape.numel())
            size = _aligned(size)
        shard_size = _aligned(size, _ALIGNMENT * shards) // shards
        self.own = slice(self._replicas.shard_rank * shard_size, (self._replicas.shard_rank + 1) * shard_size)
        self.stages = 1  # the pipeline stages that hold a copy of these weights

        values = torch.zeros(shard_size * shards, dtype=replication.dtype, device=device)
        self._parameters, self._accumulators = {}, []
        # The garbage collector cannot see through autograd's hooks, so a strong reference would never be freed.
        proxy = weakref.proxy(self)
        for weight in weights:
            span = self.spans[weight.name]
            if seed is not None:
                weight.initialise(values[span], seed)
            parameter = self._parameters[weight.name] = weight.install(values[span])
            vars(parameter)["matrix"] = Matrix(proxy, (weight.name,), span, parameter.shape[-1])
            # A hook on this node runs after the weight's last use, also where no use gave autograd a gradient.
            self._accumulators.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self._accumulators[-1].register_hook(functools.partial(Bucket._after_last_use, proxy, weight.name))
        # Autograd must not take a gather through this alias for a change of the weights that it has saved.
        self.values = values.data
        self.master = self.values[self.own].to(torch.float32, copy=self._zero_stage == 3)
        self._gradients = self._new_gradients() if self._zero_stage < 2 else None
        self.gradient = torch.zeros_like(self.master) if self._gradients is None else self._gradients[self.own]
        self.master.grad = self.gradient
        self._in_use, self._missing = set(self.spans), set(self.spans)
        self._written: set[str] = set()  # the sums of the other weights are left from the step before
        self._round = 0
        self._reduction: Any = None
        self._gather: Any = None
        self._is_whole = True
        self.publish()

    def _new_gradients(self) -> torch.Tensor:
        return torch.zeros(len(self.values), dtype=torch.float32, device=self.values.device)

    @property
    def copies(self) -> int:
        """How many ranks and stages hold these same gradients once they are reduced."""
        over_tp = 1 if self._kind in ("matrices", "experts") else self._layout.tp
        return self._replicas.copy_count * over_tp * self.stages

    def sum_to_write(self, names: Sequence[str], span: slice) -> tuple[torch.Tensor, bool]:
        """The fp32 sum of these weights' gradients, and whether it must be overwritten instead of added to."""
        if self._gradients is None:
            self._gradients = self._new_gradients()
        is_stale = self._written.isdisjoint(names)
        self._written.update(names)
        return self._gradients[span], is_stale

    def _after_last_use(self, name: str, *_: Any) -> None:
        parameter = self._parameters[name]
        gradient, parameter.grad = parameter.grad, None
        self._in_use.remove(name)
        if not self._in_use:
            self._in_use = set(self.spans)
            self.release()
        self.replication.defer(functools.partial(self._accumulate, name, gradient))

    def _accumulate(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            vars(self._parameters[name])["matrix"].add(gradient)
        self._missing.remove(name)
        if not self._missing:
            self._missing, self._round = set(self.spans), self._round + 1
            self.reduce()

    def reduce(self) -> None:
        """Starts the reduction that is due: after every micro-batch from ZeRO 2 on, and otherwise after the last."""
        is_last = self._round == self._layout.batch_accumulation_per_replica
        is_first, is_every_time = self._round == 1, self._zero_stage >= 2
        if not (is_last or is_every_time):
            return
        if not self._replicas.shards and not is_every_time:
            self.reduce_over_copies()
            return
        # A fused loss adds in its forward pass, so under GPipe a later micro-batch may have nothing left to add.
        whole = self._new_gradients() if self._gradients is None else self._gradients
        self._gradients = None if is_every_time else whole
        self._written.clear()
        takes_turns = is_every_time or bool(self._replicas.copies)
        if takes_turns:
            self.replication.finish_scatter(*self._turn)
        work = collectives.reduce_scatter(whole[self.own], whole, group=self._replicas.shards, async_op=True)

        def finish() -> None:
            work.wait()
            if is_every_time:
                (self.gradient.copy_ if is_first else self.gradient.add_)(whole[self.own])
            if is_last:
                self.reduce_over_copies()

        if takes_turns:
            self.replication.scatters[self._turn] = finish
        else:
            self._reduction = work

    def reduce_over_copies(self) -> None:
        """Starts the sum over the ranks that hold this same part: all replicas, or one of each ZeRO group."""
        if self._replicas.copies:
            self._reduction = dist.all_reduce(self.gradient, group=self._replicas.copies, async_op=True)

    def finish_reducing(self) -> None:
        if self._round != self._layout.batch_accumulation_per_replica:
            raise RuntimeError(f"a weight missed the gradient of a micro-batch: {sorted(self._missing)}")
        self._round = 0
        self._written.clear()
        self.replication.finish_scatter(*self._turn)
        if self._reduction:
            self._reduction.wait()
            self._reduction = None
        if (self._kind == "stream" and self._layout.sequence_parallel) or (
            self._kind == "heads" and self._layout.tp > 1
        ):
            # Each rank's norms saw only its part of the sequence, or of the heads.
            dist.all_reduce(self.gradient, group=self._mesh.tp.get_group())

    def publish(self) -> None:
        """Makes the updated master weights the model's. The other ranks' shards come with the next `prefetch`."""
        if self._zero_stage == 3:
            self.release()
        else:
            self._copy_master()
            self._is_whole = not self._replicas.shards

    def _copy_master(self) -> None:
        if self._zero_stage == 3 or self.values.dtype != self.master.dtype:
            self.values[self.own].copy_(self.master)

    def prefetch(self) -> None:
        if self._is_whole:
            return
        if self._zero_stage == 3:
            self._resize(self.values.numel() * self.values.element_size())
            self._copy_master()
        self._is_whole = True
        if self._replicas.shards:
            shard = self.values[self.own]
            self._gather = collectives.all_gather(self.values, shard, group=self._replicas.shards, async_op=True)

    def gather(self) -> None:
        self.prefetch()
        self.wait()

    def wait(self) -> None:
        if self._zero_stage < 3:
            self.prefetch()
        if self._gather:
            self._gather.wait()
            self._gather = None

    def release(self) -> None:
        """Under ZeRO 3, frees the whole weights. The parameters stay views of the same, now empty, storage."""
        if self._zero_stage == 3 and self._is_whole:
            self.wait()
            self._resize(0)

    def _resize(self, size_bytes: int) -> None:
        self.values.untyped_storage().resize_(size_bytes)
        self._is_whole = size_bytes > 0
        # The memory tracker sees a storage's size only when an operator returns it.
        self.values.narrow(0, 0, 0)


def group_into_buckets(weights: Sequence[Weight], shared: Collection[str], by_unit: bool) -> Iterator[list[Weight]]:
    """Groups weights whose gradients are reduced in the same way, in the order of the backward pass."""
    matrices: dict[str, list[Weight]] = {}
    for weight in weights:
        matrices.setdefault(weight.merged_name, []).append(weight)
    filling: dict[object, list[Weight]] = {}
    for merged in reversed(matrices.values()):
        weight = merged[0]
        kind = (_kind_of(weight), weight.name in shared and weight.name, by_unit and weight.units)
        filling.setdefault(kind, []).extend(merged)
        if not by_unit and sum(member.local_shape.numel() for member in filling[kind]) >= BUCKET_ELEMENTS:
            yield filling.pop(kind)
    yield from filling.values()
