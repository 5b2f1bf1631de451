"""Which ranks work together."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.distributed.device_mesh import init_device_mesh

from meshsweep.spec.run import Run
from meshsweep.spec.sequence import SequenceSplit
from meshsweep.worker.devices.collectives import own_group


class Replicas(NamedTuple):
    """The ranks that compute gradients for the same weights."""

    shards: Any  # the group over which ZeRO spreads them
    copies: Any  # the group of the ranks that hold the same shard
    shard_rank: int
    shard_count: int
    copy_count: int


class Mesh:
    """A group is None where it would hold this rank alone."""

    def __init__(self, run: Run, device_type: str) -> None:
        layout, split = run.layout, SequenceSplit.of(run)
        self._layout = layout
        # The axis that talks most comes last, which keeps its groups on neighbouring devices.
        sizes = (layout.pp, layout.replicas, layout.tp)
        mesh = init_device_mesh(device_type, sizes, mesh_dim_names=("pp", "replicas", "tp"))
        self.pp, self.tp = mesh["pp"], mesh["tp"]
        self.pp_rank, self.tp_rank = self.pp.get_local_rank(), self.tp.get_local_rank()
        replica = mesh["replicas"].get_local_rank()
        self.dp_rank, self.cp_rank = divmod(replica, layout.cp)
        self._place = replica * layout.tp + self.tp_rank  # within its stage

        self._groups: dict[tuple[int, int], Any] = {(layout.replicas, layout.tp): mesh["replicas"].get_group()}
        self.dense = self._replicas(layout.replicas, layout.zero_shards, layout.tp)
        # The experts lie on the same ranks, which are cut anew: by expert_tp first, then by ep.
        expert_parts = layout.ep * layout.expert_tp
        self.ep_rank, self.expert_tp_rank = divmod(self._place % expert_parts, layout.expert_tp)
        if run.shape.num_experts:
            self.experts = self._replicas(layout.expert_replicas, layout.expert_zero_shards, expert_parts)
        # Activations travel on groups of their own, so that they do not queue behind the weights.
        self._groups.clear()
        self.cp = self._within_stage(layout.cp, layout.tp)
        self.ulysses = self._within_stage(split.ulysses, layout.tp)
        self.ring = self._within_stage(split.ring, layout.tp * split.ulysses)
        self.ep = self._within_stage(layout.ep, layout.expert_tp)
        self.expert_tp = self._within_stage(layout.expert_tp, 1)
        self.all_experts = self._within_stage(expert_parts, 1)
        # NCCL does a group's sends and receives one after another. A looped schedule posts its receives early, and on
        # one group they would hold up the sends to the other neighbour. 1F1B batches both, and must stay on one group.
        self.links = self._links() if layout.is_looped else []

    def _rank(self, stage: int, replica: int, part: int) -> int:
        return (stage * self._layout.replicas + replica) * self._layout.tp + part

    def _within_stage(self, size: int, stride: int) -> Any:
        ranks = self._layout.gpus
        if size > 1 and (size, stride) not in self._groups:
            firsts = (rank for rank in range(ranks) if rank // stride % size == 0)
            self._groups[size, stride] = own_group(
                [list(range(first, first + size * stride, stride)) for first in firsts]
            )
        return self._groups[size, stride] if size > 1 else None

    def _replicas(self, count: int, shards: int, stride: int) -> Replicas:
        groups = self._within_stage(shards, stride), self._within_stage(count // shards, stride * shards)
        return Replicas(*groups, self._place // stride % shards, shards, count // shards)

    def among_stages(self, pp_ranks: Sequence[int]) -> Any:
        """The group that joins this rank's peers on these pipeline ranks. Ranks of other stages must call it too."""
        if len(pp_ranks) == 1:
            return None
        return self._among_stage_sets([pp_ranks])

    def _among_stage_sets(self, sets: Sequence[Sequence[int]]) -> Any:
        places = itertools.product(range(self._layout.replicas), range(self._layout.tp))
        others = sorted(set(range(self._layout.pp)).difference(*sets))
        return own_group(
            [[self._rank(stage, *at) for stage in stages] for at in places for stages in (*sets, others) if stages]
        )

    def _links(self) -> list[Any]:
        """The groups that this rank shares with the pipeline rank before it, and with the one after it."""
        pp = self._layout.pp
        # Link i joins rank i to the next. Links that share no rank are made in one round.
        rounds = [range(0, pp - 1, 2), range(1, pp, 2), range(pp - pp % 2, pp)]
        group_of: dict[int, Any] = {}
        for links in filter(None, rounds):
            group = self._among_stage_sets([sorted((link, (link + 1) % pp)) for link in links])
            group_of |= dict.fromkeys(links, group)
        return [group_of[(self.pp_rank - 1) % pp], group_of[self.pp_rank]]
