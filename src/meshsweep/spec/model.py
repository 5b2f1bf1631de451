"""The shape of a model: all that decides its speed and size."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["llama"]
Dtype = Literal["bf16", "fp16", "fp32"]

DTYPE_BYTES: dict[Dtype, int] = {"bf16": 2, "fp16": 2, "fp32": 4}


@dataclass(frozen=True)
class Shape:
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int
    num_key_value_heads: int = 0  # 0 becomes num_attention_heads
    head_dim: int = 0  # 0 becomes hidden_size / num_attention_heads
    tie_word_embeddings: bool = False
    family: Family = "llama"

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        if not self.head_dim and self.hidden_size % heads:
            raise ValueError(f"{heads} attention heads do not divide hidden_size {self.hidden_size}; give head_dim")
        object.__setattr__(self, "num_key_value_heads", self.num_key_value_heads or heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // heads)
        if heads % self.num_key_value_heads:
            raise ValueError(f"num_key_value_heads {self.num_key_value_heads} must divide num_attention_heads {heads}")
        if self.family == "llama" and self.head_dim % 2:
            raise ValueError(f"rotary embeddings need an even head_dim, not {self.head_dim}")
