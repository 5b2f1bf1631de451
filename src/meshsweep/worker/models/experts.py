"""A mixture of experts: the router, the routed experts and the shared ones. No token is dropped.

Tensor names end in e for experts, k for a token's chosen ones, n for tokens, and r for rows: one for each choice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from meshsweep.spec.models.blocks import experts_of
from meshsweep.spec.models.shape import Shape
from meshsweep.worker.models.feed_forward import FeedForward, activation_of
from meshsweep.worker.models.projection import add_linears

AUXILIARY_LOSS_WEIGHT = 0.01
# From rows in the order of their experts, the end of each expert's rows and some stacks of weights, to an output each.
GroupedProject = Callable[..., tuple[torch.Tensor, ...]]


def _project_each(x_rd: torch.Tensor, ends_e: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    groups = x_rd.tensor_split(ends_e[:-1].tolist())
    return tuple(torch.cat([rows @ matrix.T for rows, matrix in zip(groups, each, strict=True)]) for each in weights)


class Permute(torch.autograd.Function):
    """Rows in another order, each `copies` times. Its backward pass gathers too, where autograd's would scatter."""

    @staticmethod
    def forward(
        ctx: Any, x_nd: torch.Tensor, order_r: torch.Tensor, inverse_r: torch.Tensor, copies: int
    ) -> torch.Tensor:
        ctx.save_for_backward(inverse_r)
        ctx.copies = copies
        return x_nd.index_select(0, order_r // copies if copies > 1 else order_r)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        gradient = upstream[0].index_select(0, ctx.saved_tensors[0])
        return gradient.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else gradient, None, None, None


def sorting(experts_r: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The order that groups rows by their expert, and its inverse."""
    order_r = experts_r.argsort(stable=True)
    return order_r, torch.empty_like(order_r).scatter_(0, order_r, torch.arange(len(order_r), device=order_r.device))


class _AddGradient(torch.autograd.Function):
    """Adds the auxiliary loss's gradient to the router's shares in the backward pass.

    That loss is linear in the shares, so it needs no path to the last pipeline stage.
    """

    @staticmethod
    def forward(ctx: Any, shares_bse: torch.Tensor, gradient_be: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gradient_be)
        return shares_bse.view_as(shares_bse)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream[0] + ctx.saved_tensors[0].unsqueeze(1), None


class Experts(nn.Module):
    """The routed experts. Each weight is a stack of matrices, as [experts, outputs, inputs]."""

    gate_proj: nn.Parameter
    up_proj: nn.Parameter
    down_proj: nn.Parameter

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.project: GroupedProject = _project_each
        self.activate = activation_of(shape)
        self.projections = experts_of(shape).routed.projections()
        for name, each in self.projections.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape.num_experts, each.outputs, each.inputs)))

    def forward(self, x_rd: torch.Tensor, counts_e: torch.Tensor) -> torch.Tensor:
        ends_e = counts_e.cumsum(0, dtype=torch.int32)
        up, gate = self.project(x_rd, ends_e, self.up_proj, self.gate_proj)
        return self.narrow(up, gate, ends_e)

    def narrow(self, up: torch.Tensor, gate: torch.Tensor, ends_e: torch.Tensor) -> torch.Tensor:
        return self.project(self.activate(up, gate), ends_e, self.down_proj)[0]


class MixtureOfExperts(nn.Module):
    """With `positions_s`, routing is forced: tokens take the experts in turn, by their position in the sequence."""

    router: nn.Linear
    shared_gate: nn.Linear

    def __init__(self, shape: Shape, seq_len: int, positions_s: torch.Tensor | None) -> None:
        super().__init__()
        self._shape, self._seq_len, self._positions_s = shape, seq_len, positions_s
        add_linears(self, experts_of(shape).router_projections())
        self.experts = Experts(shape)
        width = shape.shared_expert_intermediate_size
        self.shared = FeedForward(shape, width) if width else None
        self.load_e: torch.Tensor | None = None  # rows for each expert, since it was last taken
        # The weight of one sample's loss in the gradients.
        self.sample_scale: Callable[[], torch.Tensor | float] = lambda: 1.0
        # Replaced where ranks hold parts of the sequence.
        self.over_sequence: Callable[[torch.Tensor], torch.Tensor] = lambda counts_be: counts_be

    def _choose(self, shares_bse: torch.Tensor) -> torch.Tensor:
        chosen = self._shape.num_experts_per_tok
        if self._positions_s is None:
            return shares_bse.detach().topk(chosen, sorted=False).indices
        turns_sk = self._positions_s.unsqueeze(1) * chosen + torch.arange(chosen, device=shares_bse.device)
        return (turns_sk % self._shape.num_experts).repeat(len(shares_bse), 1, 1)

    def _route(self, x_bsd: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each token's experts and their weights, and each expert's number of rows."""
        shape, logits_bse = self._shape, self.router(x_bsd).float()
        shares_bse = (functional.logsigmoid(logits_bse) if shape.sigmoid_router else logits_bse).softmax(2)
        chosen_bsk = self._choose(shares_bse)
        by_sample = chosen_bsk.flatten(1)
        counts_be = by_sample.new_zeros(len(x_bsd), shape.num_experts).scatter_add_(
            1, by_sample, torch.ones_like(by_sample)
        )
        counts_e = counts_be.sum(0)
        self.load_e = counts_e if self.load_e is None else self.load_e + counts_e
        # The balance of each sequence by itself, as in DeepSeek-V3, is the same under every layout: the number of
        # experts, times the sum over them of their share of the choices times their mean share of the scores.
        weight = AUXILIARY_LOSS_WEIGHT * shape.num_experts / (shape.num_experts_per_tok * self._seq_len**2)
        shares_bse = _AddGradient.apply(shares_bse, self.over_sequence(counts_be) * (weight * self.sample_scale()))
        weights_bsk = shares_bse.gather(2, chosen_bsk)
        weights_bsk = weights_bsk / weights_bsk.sum(2, keepdim=True).clamp(min=1e-20)
        return chosen_bsk, weights_bsk.to(x_bsd.dtype), counts_e

    def forward(self, x_bsd: torch.Tensor) -> torch.Tensor:
        chosen_bsk, weights_bsk, counts_e = self._route(x_bsd)
        order_r, inverse_r = sorting(chosen_bsk.flatten())
        x_rd = Permute.apply(x_bsd.flatten(0, 1), order_r, inverse_r, chosen_bsk.shape[2])
        out_bskd = Permute.apply(self.experts(x_rd, counts_e), inverse_r, order_r, 1).unflatten(0, chosen_bsk.shape)
        out_bsd = (out_bskd * weights_bsk.unsqueeze(3)).sum(2)
        if not self.shared:
            return out_bsd
        shared_bsd = self.shared(x_bsd)
        return out_bsd + (
            shared_bsd * self.shared_gate(x_bsd).sigmoid() if self._shape.shared_expert_gate else shared_bsd
        )
