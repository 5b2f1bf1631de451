"""Attention: its projections, and the kernels between them."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from meshsweep.spec.models.blocks import attention_of
from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.models.shape import Shape
from meshsweep.worker.devices.kernels import (
    RmsNorm,
    attend_in_window,
    has_window_kernel,
    shares_heads_cheaply,
    takes_learned_bias,
    takes_narrow_values,
)
from meshsweep.worker.models.positions import Rotary
from meshsweep.worker.models.projection import Project, add_linears, project_separately

_SHORTEST_BLOCK = 128
# From queries, keys and values as [batch, sequence, heads, width], a bias, causality and the scale.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, bool, float], torch.Tensor]


def _for_each_query_head(x_bshe: torch.Tensor, heads: int) -> torch.Tensor:
    return x_bshe if x_bshe.shape[2] == heads else x_bshe.repeat_interleave(heads // x_bshe.shape[2], 2)


def with_equal_widths(
    kernel: Kernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any
) -> torch.Tensor:
    """For a kernel that cannot take latent attention's narrower values. Zeros change no product."""
    width = max(q.shape[3], v.shape[3])
    q, k, wide_v = (x if x.shape[3] == width else functional.pad(x, (0, width - x.shape[3])) for x in (q, k, v))
    out_bshe = kernel(q, k, wide_v, *settings)
    return out_bshe if v.shape[3] == width else out_bshe[..., : v.shape[3]]


def flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, is_causal: bool, scale: float
) -> torch.Tensor:
    if bias is not None and not takes_learned_bias(q):
        return plain_attention(q, k, v, bias, is_causal, scale)
    return _scaled_dot_product(q, k, v, bias, is_causal, scale)


def _scaled_dot_product(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, is_causal: bool, scale: float
) -> torch.Tensor:
    if v.shape[3] != q.shape[3] and not takes_narrow_values(q):
        return with_equal_widths(_scaled_dot_product, q, k, v, bias, is_causal, scale)
    if not shares_heads_cheaply(q):
        k, v = (_for_each_query_head(x, q.shape[2]) for x in (k, v))
    return functional.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=bias,
        is_causal=is_causal and bias is None,
        scale=scale,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


def plain_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, is_causal: bool, scale: float
) -> torch.Tensor:
    """Keeps the whole matrix of probabilities for the backward pass."""
    q_bhse, k_bhse, v_bhse = (_for_each_query_head(x, q.shape[2]).transpose(1, 2) for x in (q * scale, k, v))
    scores = q_bhse @ k_bhse.mT
    if bias is None and is_causal:
        bias = scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    if bias is not None:
        scores += bias
    return (scores.softmax(-1) @ v_bhse).transpose(1, 2)


def _window_bias(q_bshe: torch.Tensor, keys: int, window: int) -> torch.Tensor:
    """The mask of a causal sliding window, for queries whose positions are those of the last keys."""
    earlier = keys - q_bshe.shape[1]
    is_seen = (
        torch.ones(q_bshe.shape[1], keys, dtype=torch.bool, device=q_bshe.device)
        .tril_(earlier)
        .triu_(earlier - window + 1)
    )
    return q_bshe.new_full(is_seen.shape, -math.inf).masked_fill_(is_seen, 0)


def windowed_attention(
    window: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """Sliding-window attention, for queries whose positions are those of the last keys.

    Where no kernel takes a window, each block of queries attends to the keys that its windows reach.
    """
    if has_window_kernel(q):
        return with_equal_widths(lambda q, k, v, *_: attend_in_window(q, k, v, window, scale), q, k, v)
    outputs, end = [], k.shape[1] - q.shape[1]
    for block in q.split(max(window, _SHORTEST_BLOCK), 1):
        start, end = max(0, end - window + 1), end + block.shape[1]
        mask = _window_bias(block, end - start, window)
        outputs.append(_scaled_dot_product(block, k[:, start:end], v[:, start:end], mask, False, scale))
    return torch.cat(outputs, 1)


def kernel_for(attention: str, window: int) -> Kernel:
    if not window:
        return flash_attention if attention == "flash" else plain_attention
    if attention == "flash":
        return functools.partial(windowed_attention, window)
    return lambda q, k, v, bias, is_causal, scale: plain_attention(
        q, k, v, _window_bias(q, k.shape[1], window), True, scale
    )


class Attention(nn.Module):
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear

    def __init__(self, shape: Shape, kernel: Kernel, rotary: Rotary | None, is_causal: bool) -> None:
        super().__init__()
        anatomy = anatomy_of(shape)
        self.kernel = kernel
        self.rotary = rotary
        self.project: Project = project_separately
        self._shape = shape
        self._is_causal = is_causal
        self._scale = shape.head_dim**-0.5 if anatomy.scales_attention else 1.0
        self.projections = attention_of(shape).projections()
        self.out_bias = add_linears(self, self.projections)
        norms = attention_of(replace(shape, qk_norm_across_heads=False)).norms()
        self.norms = nn.ModuleDict({name: RmsNorm(width, anatomy.norm_eps) for name, width in norms.items()})

    def forward(
        self, x_bsd: torch.Tensor, memory_bsd: torch.Tensor | None = None, *, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        attended_bshe = self.kernel(
            *self._queries_keys_and_values(x_bsd, memory_bsd), bias, self._is_causal, self._scale
        )
        (out_bsd,) = self.project(attended_bshe.flatten(2), self.o_proj)
        return out_bsd if self.out_bias is None else out_bsd + self.out_bias

    def _queries_keys_and_values(
        self, x_bsd: torch.Tensor, memory_bsd: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if memory_bsd is None:
            projected = self.project(x_bsd, self.q_proj, self.k_proj, self.v_proj)
        else:
            projected = self.project(x_bsd, self.q_proj) + self.project(memory_bsd, self.k_proj, self.v_proj)
        # The number of heads is left open, because tensor parallelism leaves each rank a part of them.
        q_bshe, k_bshe, v_bshe = (x.unflatten(-1, (-1, self._shape.head_dim)) for x in projected)
        if self._shape.qk_norm:
            q_bshe, k_bshe = self.norms["q_norm"](q_bshe.contiguous()), self.norms["k_norm"](k_bshe.contiguous())
        if not self.rotary:
            return q_bshe, k_bshe, v_bshe
        # As a view of a merged projection, the values would keep the unrotated queries and keys alive.
        return self.rotary(q_bshe), self.rotary(k_bshe), v_bshe.contiguous()


class LatentAttention(Attention):
    """DeepSeek's MLA. Queries and keys have a part without positions and a rotary part, whose keys all heads share."""

    q_a_proj: nn.Linear
    q_b_proj: nn.Linear
    kv_a_proj: nn.Linear
    kv_b_proj: nn.Linear

    def gather(self, x_bsd: torch.Tensor) -> torch.Tensor:
        """Tensor parallelism replaces this, since each rank's heads need all tokens."""
        return x_bsd

    def _queries_keys_and_values(
        self, x_bsd: torch.Tensor, memory_bsd: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        shape, rotary = self._shape, self.rotary
        assert rotary
        if shape.q_lora_rank:
            (q_bsf,) = self.project(self.norms["q_a_norm"](*self.project(x_bsd, self.q_a_proj)), self.q_b_proj)
        else:
            (q_bsf,) = self.project(x_bsd, self.q_proj)
        latent, k_rotary = self.project(x_bsd, self.kv_a_proj)[0].split([shape.kv_lora_rank, shape.qk_rope_head_dim], 2)
        (kv_bsf,) = self.project(self.norms["kv_a_norm"](latent), self.kv_b_proj)
        plain = shape.qk_nope_head_dim
        q_plain, q_rotary = q_bsf.unflatten(2, (-1, shape.head_dim)).split([plain, shape.qk_rope_head_dim], 3)
        k_plain, v_bshe = kv_bsf.unflatten(2, (-1, plain + shape.v_head_dim)).split([plain, shape.v_head_dim], 3)
        k_rotary = rotary(self.gather(k_rotary.contiguous()).unsqueeze(2)).expand_as(q_rotary)
        return torch.cat([q_plain, rotary(q_rotary)], 3), torch.cat([k_plain, k_rotary], 3), v_bshe.contiguous()
