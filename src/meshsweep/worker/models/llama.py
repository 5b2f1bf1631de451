"""Llama, with the parameter names of the transformers library.

Tensor names end in their shape: b batch, s sequence, d hidden, h heads, e head width.
"""

import torch
from torch import nn
from torch.nn import functional

from meshsweep.spec.model import Shape

ROPE_THETA = 500_000.0
NORM_EPS = 1e-5


class Rotary(nn.Module):
    cos_se: torch.Tensor
    sin_se: torch.Tensor

    def __init__(self, head_dim: int, seq_len: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        frequencies = ROPE_THETA ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
        angles = torch.outer(torch.arange(seq_len, device=device), frequencies)
        self.register_buffer("cos_se", angles.cos().repeat(1, 2).to(dtype), persistent=False)
        self.register_buffer("sin_se", torch.cat([-angles.sin(), angles.sin()], 1).to(dtype), persistent=False)

    def forward(self, x_bshe: torch.Tensor) -> torch.Tensor:
        swapped_bshe = x_bshe.roll(x_bshe.shape[-1] // 2, -1)
        return torch.addcmul(x_bshe * self.cos_se[:, None], swapped_bshe, self.sin_se[:, None])


class Attention(nn.Module):
    def __init__(self, shape: Shape, rotary: Rotary) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.rotary = rotary
        self.q_proj = nn.Linear(shape.hidden_size, shape.num_attention_heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.hidden_size, shape.num_key_value_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.hidden_size, shape.num_key_value_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.num_attention_heads * shape.head_dim, shape.hidden_size, bias=False)

    def forward(self, x_bsd: torch.Tensor) -> torch.Tensor:
        # The number of heads is left open, because tensor parallelism leaves each rank a part of them.
        q_bshe = self.rotary(self.q_proj(x_bsd).unflatten(-1, (-1, self.head_dim)))
        k_bshe = self.rotary(self.k_proj(x_bsd).unflatten(-1, (-1, self.head_dim)))
        v_bshe = self.v_proj(x_bsd).unflatten(-1, (-1, self.head_dim))
        out_bhse = functional.scaled_dot_product_attention(
            q_bshe.transpose(1, 2),
            k_bshe.transpose(1, 2),
            v_bshe.transpose(1, 2),
            is_causal=True,
            enable_gqa=q_bshe.shape[2] != k_bshe.shape[2],
        )
        out_bsd: torch.Tensor = self.o_proj(out_bhse.transpose(1, 2).flatten(2))
        return out_bsd


class SwiGlu(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x_bsd: torch.Tensor) -> torch.Tensor:
        out_bsd: torch.Tensor = self.down_proj(functional.silu(self.gate_proj(x_bsd)) * self.up_proj(x_bsd))
        return out_bsd


class Block(nn.Module):
    def __init__(self, shape: Shape, rotary: Rotary) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, NORM_EPS)
        self.self_attn = Attention(shape, rotary)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, NORM_EPS)
        self.mlp = SwiGlu(shape)

    def forward(self, x_bsd: torch.Tensor) -> torch.Tensor:
        x_bsd = x_bsd + self.self_attn(self.input_layernorm(x_bsd))
        x_bsd = x_bsd + self.mlp(self.post_attention_layernorm(x_bsd))
        return x_bsd


class Llama(nn.Module):
    """The given layers, with the embedding if they begin the model and the output head if they end it.

    The weights stay on the meta device until `parallel.weights` gives each rank its own part of them.
    """

    def __init__(self, shape: Shape, seq_len: int, layers: range, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        rotary = Rotary(shape.head_dim, seq_len, device, dtype)
        is_first, is_last = layers.start == 0, layers.stop == shape.num_hidden_layers
        self.tied_names = ("embed_tokens.weight", "lm_head.weight") if shape.tie_word_embeddings else ()
        with torch.device("meta"):
            self.embed_tokens: nn.Module | None = (
                nn.Embedding(shape.vocab_size, shape.hidden_size) if is_first else None
            )
            self.layers = nn.ModuleDict({str(index): Block(shape, rotary) for index in layers})
            self.norm = nn.RMSNorm(shape.hidden_size, NORM_EPS) if is_last else None
            self.lm_head = nn.Linear(shape.hidden_size, shape.vocab_size, bias=False) if is_last else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.embed_tokens:
            x = self.embed_tokens(x)
        for block in self.layers.values():
            x = block(x)
        if self.norm and self.lm_head:
            x = self.lm_head(self.norm(x))
        return x
