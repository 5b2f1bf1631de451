"""Giving a rank its own part of each weight, without the whole ever existing."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from meshsweep.worker.models.llama import Llama
from meshsweep.worker.noise import uniform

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
    is_tied_across_stages: bool

    @property
    def is_tensor_parallel(self) -> bool:
        return isinstance(self.template, DTensor)

    @property
    def local_shape(self) -> torch.Size:
        return local_part(self.template).shape

    def install(self, storage: torch.Tensor) -> nn.Parameter:
        """Makes a flat tensor this rank's part of the parameter."""
        tensor = storage.view(self.local_shape)
        if isinstance(self.template, DTensor):
            tensor = DTensor.from_local(tensor, self.template.device_mesh, self.template.placements, run_check=False)
        parameter = nn.Parameter(tensor)
        for module, attribute in self.owners:
            module.register_parameter(attribute, parameter)
        return parameter

    def initialise(self, out: torch.Tensor, seed: int, start: int = 0) -> None:
        """Fills `out` with this rank's part of the weight, flattened, from element `start` on."""
        if self.template.ndim == 1:
            out.fill_(1.0)
            return
        for piece in out.split(max(_SMALLEST_DRAW, len(out) // _DRAWS_PER_WEIGHT)):
            positions = self._global_positions(torch.arange(start, start + len(piece), device=out.device))
            piece.copy_(uniform(f"{seed}:{self.name}", positions).sub_(0.5).mul_(INIT_STD * 12**0.5))
            start += len(piece)

    def _global_positions(self, local: torch.Tensor) -> torch.Tensor:
        if not isinstance(self.template, DTensor):
            return local
        (placement,) = self.template.placements
        assert isinstance(placement, Shard)
        mesh = self.template.device_mesh
        stretch = math.prod(list(self.local_shape)[placement.dim :])
        return (local // stretch * mesh.size() + mesh.get_local_rank()) * stretch + local % stretch


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def weights_of(model: Llama) -> list[Weight]:
    owners: dict[str, list[tuple[nn.Module, str]]] = {}
    for name, _ in model.named_parameters():
        module_name, _, attribute = name.rpartition(".")
        shared_name = model.tied_names[0] if name in model.tied_names else name
        owners.setdefault(shared_name, []).append((model.get_submodule(module_name), attribute))
    return [
        Weight(name, getattr(*places[0]), tuple(places), name in model.tied_names and len(places) == 1)
        for name, places in owners.items()
    ]
