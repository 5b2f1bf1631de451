"""Cross-entropy over a vocabulary that may be spread over tensor-parallel ranks."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from meshsweep.spec.sequence import fused_loss_pieces
from meshsweep.worker.parallel.matrix import Matrix, matrix_of


def _softmax(logits_nv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The shares, and the logarithm of their denominator.

    The kernel sums in fp32 and writes the logits' dtype, which moves a third of the bytes of an fp32 copy. The
    denominator follows from the largest share, with less error than the logits have themselves.
    """
    shares_nv = logits_nv.softmax(1)
    return shares_nv, logits_nv.amax(1).float() - shares_nv.amax(1).float().log()


@functools.cache
def _compiled_softmax() -> Any:
    return torch.compile(_softmax, dynamic=False)


class _Saved(NamedTuple):
    """What the gradient is made from."""

    shares_nv: torch.Tensor  # within this rank's part of the vocabulary
    rank_share_n: torch.Tensor  # that part's share of the whole softmax
    target_n: torch.Tensor
    has_target_n: torch.Tensor

    def gradient(self, scale: torch.Tensor) -> torch.Tensor:
        """The logits' gradient, which overwrites `shares_nv`."""
        scale = scale.to(self.shares_nv.dtype)
        gradient_nv = self.shares_nv.mul_((self.rank_share_n * scale).to(scale.dtype)[:, None])
        return gradient_nv.scatter_add_(1, self.target_n[:, None], (self.has_target_n * -scale)[:, None])


@dataclass(frozen=True)
class CrossEntropy:
    """Keeps one tensor of the logits' size and dtype for the backward pass, where torch's own loss needs fp32."""

    first_token: int  # of this rank's part of the vocabulary
    group: Any
    is_compiled: bool

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The sum over all tokens."""
        return _CrossEntropy.apply(logits.flatten(0, -2), targets.flatten(), self)

    def with_head(self, head: nn.Linear, x: torch.Tensor, targets: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """The sum times `scale`, from the head's input. It never holds all logits, and must not be scaled again."""
        return _HeadAndLoss.apply(x.flatten(0, -2), targets.flatten(), scale, matrix_of(head.weight), self)

    def evaluate(self, logits_nv: torch.Tensor, targets_n: torch.Tensor) -> tuple[torch.Tensor, _Saved]:
        shares_nv, local_log_sums_n = (_compiled_softmax() if self.is_compiled else _softmax)(logits_nv.detach())
        target_n = targets_n - self.first_token
        has_target_n = (target_n >= 0) & (target_n < logits_nv.shape[1])
        target_n *= has_target_n
        target_logit_n = logits_nv.gather(1, target_n[:, None])[:, 0].float() * has_target_n
        log_sums_n = local_log_sums_n
        if self.group is not None:
            largest_n = log_sums_n.clone()
            dist.all_reduce(largest_n, dist.ReduceOp.MAX, self.group)
            sums = torch.stack([target_logit_n, (log_sums_n - largest_n).exp_()])
            dist.all_reduce(sums, group=self.group)
            target_logit_n, log_sums_n = sums[0], sums[1].log() + largest_n
        saved = _Saved(shares_nv, (local_log_sums_n - log_sums_n).exp_(), target_n, has_target_n)
        return (log_sums_n - target_logit_n).sum(), saved


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits_nv: torch.Tensor, targets_n: torch.Tensor, how: CrossEntropy) -> torch.Tensor:
        loss, saved = how.evaluate(logits_nv, targets_n)
        ctx.save_for_backward(*saved)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Saved(*ctx.saved_tensors).gradient(upstream[0]), None, None


class _HeadAndLoss(torch.autograd.Function):
    """The loss ends the graph, so each piece of logits can give its gradients at once. Nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, x_nd: torch.Tensor, targets_n: torch.Tensor, scale: torch.Tensor, head: Matrix, how: CrossEntropy
    ) -> torch.Tensor:
        def add_piece(piece_nd: torch.Tensor, targets_n: torch.Tensor, gradient_nd: torch.Tensor) -> torch.Tensor:
            loss, saved = how.evaluate(piece_nd @ head.values.T, targets_n)
            gradient_nv = saved.gradient(scale)
            torch.mm(gradient_nv, head.values, out=gradient_nd)
            head.add_product(gradient_nv, piece_nd)
            return loss

        gradient_nd, count = x_nd.new_empty(x_nd.shape), fused_loss_pieces(len(x_nd))
        losses = map(add_piece, *(tensor.chunk(count) for tensor in (x_nd, targets_n, gradient_nd)))
        ctx.save_for_backward(gradient_nd)
        return torch.stack(list(losses)).sum() * scale

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None, None, None]:
        return ctx.saved_tensors[0], None, None, None, None


class _LeaveToLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_bsd: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x_bsd.view_as(x_bsd)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream[0], None


def leave_to_loss(x_bsd: torch.Tensor, head: nn.Linear) -> tuple[torch.Tensor]:
    """The head's `project` before `with_head`. The weight stays in the graph, so that its bucket sees the pass end."""
    return (_LeaveToLoss.apply(x_bsd, head.weight),)
