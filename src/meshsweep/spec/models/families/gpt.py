"""GPT-2 and GPT-3: learned positions, layer norms and biases."""

from collections.abc import Mapping
from typing import Any

from meshsweep.spec.models.anatomy import Anatomy, Family, refuse
from meshsweep.spec.models.shape import Shape


def _gpt(layers: int, hidden: int, heads: int, vocabulary: int = 51200, positions: int = 2048) -> Shape:
    tied = {"tie_word_embeddings": True, "family": "gpt", "max_position_embeddings": positions}
    return Shape(layers, hidden, heads, 4 * hidden, vocabulary, **tied)  # type: ignore[arg-type]


def _from_hugging_face(config: Mapping[str, Any]) -> dict[str, Any]:
    refuse(config, "add_cross_attention")
    hidden = config.get("n_embd", 768)
    return {
        "num_hidden_layers": config.get("n_layer", 12),
        "hidden_size": hidden,
        "num_attention_heads": config.get("n_head", 12),
        "intermediate_size": config.get("n_inner") or (4 * hidden if isinstance(hidden, int) else None),
        "vocab_size": config.get("vocab_size", 50257),
        "max_position_embeddings": config.get("n_positions", 1024),
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
    }


def _constants_in(config: Mapping[str, Any]) -> dict[str, Any]:
    activation = config.get("activation_function")
    return {
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "hidden_act": "gelu_new" if activation in ("gelu_fast", "gelu_pytorch_tanh") else activation,
        "attention_multiplier": None if config.get("scale_attn_weights", True) else 1.0,
        "scale_attn_by_inverse_layer_idx": config.get("scale_attn_by_inverse_layer_idx"),
        "initializer_range": config.get("initializer_range") or None,
    }


_PRESETS = {
    "gpt-tiny": _gpt(4, 64, 4, 512, 64),
    "gpt2": _gpt(12, 768, 12, 50257, 1024),
    "gpt2-xl": _gpt(48, 1600, 25, 50257, 1024),
    # With the vocabulary padded to 51,200, as Megatron-LM's papers have it.
    "gpt3-6.7B": _gpt(32, 4096, 32),
    "gpt3-22B": _gpt(48, 6144, 64),
    "gpt3-175B": _gpt(96, 12288, 96),
    "gpt3_1T": _gpt(128, 25600, 160),
}

FAMILY = Family(
    anatomy=lambda shape: Anatomy("layer", 1e-5, "gelu_tanh", "learned", has_bias=True),
    presets=_PRESETS,
    model_types=("gpt2",),
    from_hugging_face=_from_hugging_face,
    own_columns=("max_position_embeddings",),
    defaults={"tie_word_embeddings": True},
    constants_in=_constants_in,
    constants_of_presets=dict.fromkeys(_PRESETS, _constants_in({})),
)
