"""Cross-entropy over a vocabulary that may be spread over tensor-parallel ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

FUSED_PIECES = 16


def _log_sums(logits_nv: torch.Tensor) -> torch.Tensor:
    largest_n1 = logits_nv.amax(1, keepdim=True).float()
    return (logits_nv - largest_n1).exp_().sum(1).log_() + largest_n1[:, 0]


def _gradient(
    logits_nv: torch.Tensor,
    log_sums_n: torch.Tensor,
    index_n: torch.Tensor,
    is_own_n: torch.Tensor,
    scale: torch.Tensor,
) -> torch.Tensor:
    shares_nv = (logits_nv - log_sums_n[:, None]).exp_()
    if torch.compiler.is_compiling():
        # A scatter would keep the compiler from fusing all of this, and from doing without the fp32 copy.
        is_target_nv = (torch.arange(logits_nv.shape[1], device=index_n.device) == index_n[:, None]) & is_own_n[:, None]
        return ((shares_nv - is_target_nv.float()) * scale).to(logits_nv.dtype)
    return shares_nv.scatter_add_(1, index_n[:, None], -is_own_n[:, None].float()).mul_(scale).to(logits_nv.dtype)


@dataclass(frozen=True)
class CrossEntropy:
    """Keeps only the logits for the backward pass, where torch's own loss keeps them in fp32 as well.

    Fused, it works piece by piece and writes the gradient over the logits, so that nothing of their size is added.
    """

    first_token: int  # of this rank's part of the vocabulary
    group: Any
    is_fused: bool
    is_compiled: bool

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The sum over all tokens."""
        return _CrossEntropy.apply(logits.flatten(0, -2), targets.flatten(), self)

    @property
    def pieces(self) -> int:
        return FUSED_PIECES if self.is_fused else 1


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits_nv: torch.Tensor, targets_n: torch.Tensor, how: CrossEntropy) -> torch.Tensor:
        log_sums = torch.compile(_log_sums) if how.is_compiled else _log_sums
        log_sums_n = torch.cat([log_sums(piece) for piece in logits_nv.detach().chunk(how.pieces)])
        index_n = targets_n - how.first_token
        is_own_n = (index_n >= 0) & (index_n < logits_nv.shape[1])
        index_n *= is_own_n
        target_logit_n = logits_nv.gather(1, index_n[:, None])[:, 0].float() * is_own_n
        if how.group is not None:
            largest_n = log_sums_n.clone()
            dist.all_reduce(largest_n, dist.ReduceOp.MAX, how.group)
            sums = torch.stack([target_logit_n, (log_sums_n - largest_n).exp_()])
            dist.all_reduce(sums, group=how.group)
            target_logit_n, log_sums_n = sums[0], sums[1].log() + largest_n
        ctx.save_for_backward(logits_nv, log_sums_n, index_n, is_own_n)
        ctx.how = how
        return (log_sums_n - target_logit_n).sum()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient: Any = torch.compile(_gradient) if ctx.how.is_compiled else _gradient
        saved = [tensor.detach() for tensor in ctx.saved_tensors]
        if not ctx.how.is_fused:
            return gradient(*saved, upstream[0]), None, None
        for piece in zip(*(tensor.chunk(FUSED_PIECES) for tensor in saved), strict=True):
            piece[0].copy_(gradient(*piece, upstream[0]))
        return saved[0], None, None
