"""The dense feed-forward layer, which is also the shared experts."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from meshsweep.spec.models.blocks import feed_forward_of
from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.models.shape import Shape
from meshsweep.worker.models.projection import Project, add_linears, project_separately

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def _activated(
    activation: Callable[[torch.Tensor], torch.Tensor], up: torch.Tensor, gate: torch.Tensor | None
) -> torch.Tensor:
    return activation(up) if gate is None else activation(gate) * up


def activation_of(shape: Shape) -> Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]:
    return functools.partial(_activated, _ACTIVATIONS[anatomy_of(shape).activation])


class FeedForward(nn.Module):
    up_proj: nn.Linear
    down_proj: nn.Linear

    def __init__(self, shape: Shape, width: int = 0) -> None:
        super().__init__()
        self.project: Project = project_separately
        self.activate = activation_of(shape)
        self.gate_proj: nn.Linear | None
        self.projections = feed_forward_of(shape, width or shape.intermediate_size).projections()
        self.out_bias = add_linears(self, self.projections)
        if "gate_proj" not in self.projections:
            self.gate_proj = None

    def forward(self, x_bsd: torch.Tensor) -> torch.Tensor:
        *gate, up = self.project(x_bsd, *filter(None, (self.gate_proj, self.up_proj)))
        out_bsd = self.narrow(up, gate[0] if gate else None)
        return out_bsd if self.out_bias is None else out_bsd + self.out_bias

    def narrow(self, up: torch.Tensor, gate: torch.Tensor | None) -> torch.Tensor:
        return self.project(self.activate(up, gate), self.down_proj)[0]
