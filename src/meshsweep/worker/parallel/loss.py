"""Cross-entropy over a vocabulary that may be spread over tensor-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


class _CrossEntropy(torch.autograd.Function):
    """Keeps one fp32 tensor the size of this rank's logits, where torch's own loss makes three."""

    @staticmethod
    def forward(ctx: Any, logits_nv: torch.Tensor, targets_n: torch.Tensor, tp: DeviceMesh) -> torch.Tensor:
        largest_n = logits_nv.amax(1).float()
        if tp.size() > 1:
            dist.all_reduce(largest_n, dist.ReduceOp.MAX, tp.get_group())
        shifted_nv = logits_nv - largest_n[:, None]
        index_n = targets_n - tp.get_local_rank() * logits_nv.shape[1]
        is_own_n = (index_n >= 0) & (index_n < logits_nv.shape[1])
        index_n1 = (index_n * is_own_n)[:, None]
        target_logit_n = shifted_nv.gather(1, index_n1)[:, 0] * is_own_n
        sums = torch.stack([target_logit_n, shifted_nv.exp_().sum(1)])
        if tp.size() > 1:
            dist.all_reduce(sums, group=tp.get_group())
        gradient_nv = shifted_nv.div_(sums[1, :, None]).scatter_add_(1, index_n1, -is_own_n[:, None].float())
        ctx.save_for_backward(gradient_nv)
        ctx.dtype = logits_nv.dtype
        return (sums[1].log() - sums[0]).sum()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradient_nv,) = ctx.saved_tensors
        return torch.mul(gradient_nv, upstream[0], out=torch.empty_like(gradient_nv, dtype=ctx.dtype)), None, None


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor, tp: DeviceMesh) -> torch.Tensor:
    loss: torch.Tensor = _CrossEntropy.apply(logits.flatten(0, -2), targets.flatten(), tp)
    return loss
