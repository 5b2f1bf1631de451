"""Weights of which several pipeline stages hold a copy: tied embeddings, and T5's tables of distances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from meshsweep.spec.run import Run
from meshsweep.worker.models.transformer import Stretch
from meshsweep.worker.parallel.bucket import Bucket
from meshsweep.worker.parallel.mesh import Mesh


@dataclass
class Tie:
    copies: Sequence[Bucket]  # this rank's
    group: Any

    def sum_gradients(self) -> None:
        total, *others = (bucket.gradient for bucket in self.copies)
        for other in others:
            total += other
        if self.group is not None:
            dist.all_reduce(total, group=self.group)
        for other in others:
            other.copy_(total)


def holders(run: Run) -> dict[str, list[int]]:
    """The stages that hold each such weight."""
    stages: dict[str, list[int]] = {}
    for index, layers in enumerate(run.stage_layers()):
        for name in sorted(Stretch.of(run.shape, layers).shared_weights(run.shape)):
            stages.setdefault(name, []).append(index)
    return {name: indices for name, indices in stages.items() if len(indices) > 1}


def find_ties(run: Run, mesh: Mesh, buckets: Sequence[Bucket]) -> list[Tie]:
    ties = []
    for name, stages in holders(run).items():
        group = mesh.among_stages(sorted({stage % run.layout.pp for stage in stages}))
        copies = [bucket for bucket in buckets if name in bucket.spans]
        for bucket in copies:
            bucket.stages = len(stages)
        ties += [Tie(copies, group)] if copies else []
    return ties
