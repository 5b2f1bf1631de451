"""Context parallelism: Ulysses, ring attention, or Ulysses groups that form a ring."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshsweep.spec.sequence import SequenceSplit
from meshsweep.worker.models.attention import Kernel, with_equal_widths
from meshsweep.worker.models.ends import ClassHead
from meshsweep.worker.models.experts import MixtureOfExperts
from meshsweep.worker.models.transformer import Transformer
from meshsweep.worker.parallel.all_to_all import all_to_all
from meshsweep.worker.parallel.halo import halo_attention
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.parallel.ring import ring_attention


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, groups: Sequence[Any]) -> torch.Tensor:
        ctx.groups, total = groups, part.clone(memory_format=torch.contiguous_format)
        for group in groups:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(upstream[0], ctx.groups), None


def _ulysses(kernel: Kernel, lengths: list[int], group: Any, is_packed: bool) -> Kernel:
    """Trades all heads of a part of the sequence for a part of the heads of all of it, and back."""
    ranks = len(lengths)
    local_lengths = [lengths[dist.get_rank(group)]] * ranks

    def by_receiver(x_bshe: torch.Tensor) -> torch.Tensor:
        # With fewer key-value heads than ranks, several ranks need the same one.
        copies = ranks // math.gcd(ranks, x_bshe.shape[2])
        x_bshe = x_bshe.repeat_interleave(copies, 2) if copies > 1 else x_bshe
        return x_bshe.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4)

    def exchanged(x_rsbhe: torch.Tensor) -> torch.Tensor:
        return all_to_all(x_rsbhe.flatten(0, 1), local_lengths, lengths, group).transpose(0, 1)

    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, is_causal: bool, scale: float
    ) -> torch.Tensor:
        parts = [by_receiver(x) for x in (q, k, v)]
        if is_packed and v.shape[3] == q.shape[3]:
            q, k, v = exchanged(torch.cat(parts, 3)).split([part.shape[3] for part in parts], 2)
        else:
            q, k, v = map(exchanged, parts)
        out_sbhe = kernel(q, k, v, bias, is_causal, scale).transpose(0, 1)
        out_rsbhe = all_to_all(out_sbhe, lengths, local_lengths, group).unflatten(0, (ranks, -1))
        return out_rsbhe.permute(2, 1, 0, 3, 4).flatten(2, 3)

    return attend


def apply_context_parallel(model: Transformer, split: SequenceSplit, mesh: Mesh, packed_qkv: bool) -> None:
    for block in model.blocks():
        kernel = block.attention.kernel
        if split.ring > 1 and block.window:
            kernel = halo_attention(split, mesh.ring, block.window, model.device)
        elif split.ring > 1:
            kernel = functools.partial(with_equal_widths, functools.partial(ring_attention, split, mesh.ring))
        if split.ulysses > 1:
            kernel = _ulysses(kernel, split.ulysses_lengths(mesh.cp_rank // split.ulysses), mesh.ulysses, packed_qkv)
        block.attention.kernel = kernel


def count_over_ranks(mixture: MixtureOfExperts, groups: Sequence[Any]) -> None:
    """Sums the experts' counts over the ranks that split a sequence, since the auxiliary loss needs the whole."""
    mixture.over_sequence = lambda counts_be: _SumOverRanks.apply(counts_be, groups)


def pool_over_ranks(head: ClassHead, groups: Sequence[Any]) -> None:
    """Pools an image over the ranks that split it. Each then has the same loss, and must count only its share."""
    head.complete = lambda part_bd: _SumOverRanks.apply(part_bd, groups)
