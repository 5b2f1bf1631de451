"""The device memory that NCCL takes outside torch's allocator."""

from meshsweep.files import GIB
from meshsweep.spec.run import Run
from meshsweep.spec.sequence import SequenceSplit

# An allowance, not a measurement: it depends on NCCL's version and on the links.
COMMUNICATOR_BYTES = GIB // 2


def communicators(run: Run) -> int:
    """The NCCL communicators that carry a rank's tensors, the world's included."""
    layout, split = run.layout, SequenceSplit.of(run)
    sizes = [layout.gpus, layout.tp, layout.pp, layout.zero_shards, layout.replicas // layout.zero_shards]
    sizes += [split.ulysses, split.ring]
    if run.shape.num_experts:
        shards = layout.expert_zero_shards
        sizes += [layout.ep, layout.expert_tp, shards, layout.expert_replicas // shards]
    return sum(size > 1 for size in sizes) + layout.is_looped
