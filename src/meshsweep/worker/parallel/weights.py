"""Giving a rank its own part of each weight, without the whole ever existing."""

import functools
import re
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from meshsweep.spec.sequence import chunk_of
from meshsweep.worker.models.experts import Experts
from meshsweep.worker.models.transformer import Transformer
from meshsweep.worker.training.noise import uniform

INIT_STD = 0.02
# Bounds the memory that drawing a weight needs beside the weight itself.
_DRAWS_PER_WEIGHT = 16
_SMALLEST_DRAW = 4096


@dataclass(frozen=True)
class Weight:
    """A parameter of the model that is still on the meta device."""

    name: str
    template: torch.Tensor
    owners: tuple[tuple[nn.Module, str], ...]  # more than one where embeddings are tied within a stage
    units: tuple[str, ...]  # the names of the model's units that use it

    @property
    def is_tensor_parallel(self) -> bool:
        return isinstance(self.template, DTensor)

    @property
    def local_shape(self) -> torch.Size:
        return torch.Size(piece.stop - piece.start for piece in self.part)

    @property
    def is_expert(self) -> bool:
        return isinstance(self.owners[0][0], Experts)

    @property
    def sees_some_heads(self) -> bool:
        """QK-norm's weights are whole on every tensor-parallel rank, and each has only a part of their gradient."""
        return self.name.endswith(("q_norm.weight", "k_norm.weight"))

    @functools.cached_property
    def part(self) -> tuple[slice, ...]:
        """This rank's slice of the weight along each dimension."""
        part = list(getattr(self.template, "expert_part", None) or (slice(0, size) for size in self.template.shape))
        if isinstance(self.template, DTensor):
            (placement,), mesh = self.template.placements, self.template.device_mesh
            assert isinstance(placement, Shard)
            part[placement.dim] = chunk_of(self.template.shape[placement.dim], mesh.size(), mesh.get_local_rank())
        return tuple(part)

    @property
    def merged_name(self) -> str:
        """Weights that share this are multiplied as one matrix, and so must lie side by side."""
        return re.sub(r"\.(?:[qkv]|gate|up)_proj\.weight$", ".merged", self.name)

    def install(self, storage: torch.Tensor) -> nn.Parameter:
        """Makes a flat tensor this rank's part of the parameter."""
        parameter = nn.Parameter(storage.view(self.local_shape))
        for module, attribute in self.owners:
            module.register_parameter(attribute, parameter)
        return parameter

    def initialise(self, out: torch.Tensor, seed: int) -> None:
        """Fills `out` with this rank's part of the weight, flattened."""
        if self.template.ndim == 1:
            out.fill_(0.0 if self.name.endswith("bias") else 1.0)
            return
        start = 0
        for piece in out.split(max(_SMALLEST_DRAW, len(out) // _DRAWS_PER_WEIGHT)):
            positions = self.global_positions(torch.arange(start, start + len(piece), device=out.device))
            piece.copy_(uniform(f"{seed}:{self.name}", positions).sub_(0.5).mul_(INIT_STD * 12**0.5))
            start += len(piece)

    def global_positions(self, local: torch.Tensor) -> torch.Tensor:
        """Where elements of this rank's flattened part lie in the flattened whole."""
        positions, inner = local, 1
        # From the last dimension on, each cut leaves gaps between stretches that were neighbours.
        for size, piece in zip(reversed(self.template.shape), reversed(self.part), strict=True):
            if (stretch := (piece.stop - piece.start) * inner) != size * inner:
                positions = positions // stretch * size * inner + piece.start * inner + positions % stretch
            inner *= size
        return positions


def weights_of(model: Transformer) -> list[Weight]:
    uses: dict[str, list[tuple[str, nn.Module, str]]] = {}
    for unit_name, unit in model.units().items():
        for name, _ in unit.named_parameters():
            module_name, _, attribute = name.rpartition(".")
            shared_name = model.aliases.get(f"{unit_name}.{name}", f"{unit_name}.{name}")
            uses.setdefault(shared_name, []).append((unit_name, unit.get_submodule(module_name), attribute))
    return [
        Weight(name, getattr(*found[0][1:]), tuple(use[1:] for use in found), tuple(use[0] for use in found))
        for name, found in uses.items()
    ]
