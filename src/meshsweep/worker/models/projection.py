"""How a module applies its linear layers. `parallel.projections` replaces this with the fast and the split form."""

from collections.abc import Callable

import torch
from torch import nn

from meshsweep.spec.models.parts.base import Projections

# From one input and some linear layers to the output of each.
Project = Callable[..., tuple[torch.Tensor, ...]]


def project_separately(x_bsd: torch.Tensor, *linears: nn.Linear) -> tuple[torch.Tensor, ...]:
    return tuple(linear(x_bsd) for linear in linears)


def add_linears(module: nn.Module, projections: Projections) -> nn.Parameter | None:
    """Adds a linear layer for each projection, and gives the last one's bias.

    That bias is a parameter of its own, since tensor parallelism adds it after the sum over ranks.
    """
    out_bias = None
    for name, (inputs, outputs, has_bias, split) in projections.items():
        module.add_module(name, nn.Linear(inputs, outputs, has_bias and split != "inputs"))
        out_bias = nn.Parameter(torch.empty(outputs)) if has_bias and split == "inputs" else None
    return out_bias
