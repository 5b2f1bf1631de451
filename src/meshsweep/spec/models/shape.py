"""The shape of a model: all that decides its speed and size."""

from dataclasses import dataclass, fields
from typing import Literal

Dtype = Literal["bf16", "fp16", "fp32"]
# What sets a device's peak.
Precision = Literal["bf16", "fp16", "fp32", "fp8"]
Pooling = Literal["class_token", "mean"]
Positions = Literal["learned", "sinusoidal"]

DTYPE_BYTES: dict[Dtype, int] = {"bf16": 2, "fp16": 2, "fp32": 4}
_MOST_UNLIKE_LAYERS, _MOST_DEPTHS = 10_000, 16
_OF_EXPERTS = (
    *("num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("num_dense_layers", "sigmoid_router"),
)
_LATENT_WIDTHS = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


@dataclass(frozen=True)
class Shape:
    """Fields that a family has no use for stay at their defaults."""

    num_hidden_layers: int  # of the encoder, where there is a decoder
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int  # classes, for images
    num_key_value_heads: int = 0  # 0 becomes num_attention_heads
    head_dim: int = 0  # 0 becomes hidden_size / num_attention_heads
    tie_word_embeddings: bool = False
    family: str = "llama"
    max_position_embeddings: int = 0  # learned positions beyond the sequence's own
    num_decoder_layers: int = 0
    gated_ffn: bool = False
    image_size: int = 0
    patch_size: int = 0
    image_dims: int = 2
    image_aspect: int = 1  # the last side over the others
    num_channels: int = 3
    pooling: Pooling = "class_token"
    positions: Positions = "learned"
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0  # 0 becomes intermediate_size, where there are experts
    shared_expert_intermediate_size: int = 0
    num_dense_layers: int = 0
    q_lora_rank: int = 0
    kv_lora_rank: int = 0  # above 0, attention is latent
    qk_nope_head_dim: int = 0
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0
    sliding_window: int = 0
    sliding_window_layers: int = 0  # 0 stands for all
    qkv_bias: bool = False
    qk_norm: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    post_norms: bool = False
    qk_norm_across_heads: bool = False
    attention_sinks: bool = False
    shared_expert_gate: bool = False
    sigmoid_router: bool = False
    mtp_layers: int = 0  # the depths of multi-token prediction that are trained
    layer_stack: str = ""  # see stack.py; the other columns then only sum it up

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        if (
            self.num_experts or self.sliding_window or self.mtp_layers
        ) and self.num_hidden_layers > _MOST_UNLIKE_LAYERS:
            raise ValueError(f"a model with experts or a window may have up to {_MOST_UNLIKE_LAYERS:,} layers")
        if self.mtp_layers > _MOST_DEPTHS:
            raise ValueError(f"mtp_layers may be up to {_MOST_DEPTHS}")
        self._settle_experts()
        self._settle_attention()
        if not self.head_dim and self.hidden_size % heads:
            raise ValueError(f"{heads} attention heads do not divide hidden_size {self.hidden_size}; give head_dim")
        object.__setattr__(self, "num_key_value_heads", self.num_key_value_heads or heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // heads)
        if heads % self.num_key_value_heads:
            raise ValueError(f"num_key_value_heads {self.num_key_value_heads} must divide num_attention_heads {heads}")

    def __hash__(self) -> int:
        # A few fields tell nearly all shapes apart, and tables hash one for every row.
        return hash(
            (self.num_hidden_layers, self.hidden_size, self.intermediate_size, self.vocab_size, self.image_size)
        )

    def _set(self, **values: int) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _refuse_without(self, needed: str, *names: str) -> None:
        if not getattr(self, needed) and (given := [name for name in names if getattr(self, name)]):
            raise ValueError(f"{given[0]} needs {needed}")

    def _settle_experts(self) -> None:
        self._refuse_without("num_experts", *_OF_EXPERTS)
        self._refuse_without("shared_expert_intermediate_size", "shared_expert_gate")
        if not self.num_experts:
            return
        if not 0 < self.num_experts_per_tok <= self.num_experts:
            raise ValueError(f"num_experts_per_tok must be from 1 to num_experts, {self.num_experts}")
        if self.num_dense_layers > self.num_hidden_layers:
            raise ValueError(f"num_dense_layers is above num_hidden_layers, {self.num_hidden_layers}")
        self._set(moe_intermediate_size=self.moe_intermediate_size or self.intermediate_size)

    def _settle_attention(self) -> None:
        self._refuse_without("kv_lora_rank", "q_lora_rank", *_LATENT_WIDTHS)
        self._refuse_without("sliding_window", "sliding_window_layers")
        self._refuse_without("qk_norm", "qk_norm_across_heads")
        if self.sliding_window_layers > self.num_hidden_layers:
            raise ValueError(f"sliding_window_layers is above num_hidden_layers, {self.num_hidden_layers}")
        if self.sliding_window_layers == self.num_hidden_layers:
            self._set(sliding_window_layers=0)
        if self.kv_lora_rank:
            for width in _LATENT_WIDTHS:
                self._refuse_without(width, "kv_lora_rank")
            # Every head gets its own keys and values from the latent, and its norms stand for QK-norm.
            self._set(head_dim=self.qk_nope_head_dim + self.qk_rope_head_dim, num_key_value_heads=0, qk_norm=False)

    def is_windowed(self, layer: int) -> bool:
        """Whether a layer has the window. Any layers without it are spread evenly, and include the last."""
        layers = self.num_hidden_layers
        unwindowed = layers - (self.sliding_window_layers or layers)
        return self.sliding_window > 0 and (layer + 1) * unwindowed // layers == layer * unwindowed // layers

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 0 and layer >= self.num_dense_layers

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim or self.head_dim

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def total_layers(self) -> int:
        return self.num_hidden_layers + self.num_decoder_layers

    @property
    def patch_grid(self) -> tuple[int, ...]:
        side = self.image_size // self.patch_size
        return (side,) * (self.image_dims - 1) + (side * self.image_aspect,)

    @property
    def patch_values(self) -> int:
        return self.num_channels * self.patch_size**self.image_dims


# What today's models add to Llama. A table leaves these empty at their defaults, as tables from before them do.
_NAMES = [field.name for field in fields(Shape)]
LLAMA_OPTIONS = tuple(_NAMES[_NAMES.index("num_experts") :])
