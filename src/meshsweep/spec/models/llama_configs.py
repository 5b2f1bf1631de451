"""Hugging Face configs of the Llama family. A key that a file leaves out has its model type's default."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshsweep.spec.models.anatomy import refuse

Config = Mapping[str, Any]

_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"),
    *("num_key_value_heads", "head_dim"),
)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _count(config: Config, key: str) -> int:
    """A key as a whole number, for use in arithmetic. Other keys are validated later, as columns."""
    if not (digits := re.fullmatch(r"(\d{1,6})(?:\.0)?", str(config.get(key) or 0))):
        raise ValueError(f"{key} must be a whole number below a million")
    return int(digits[1])


def _listed(config: Config, key: str) -> list[Any]:
    if not isinstance(value := config.get(key) or [], list):
        raise ValueError(f"{key} must be a list")
    return value


def _window(config: Config, has_window: Callable[[int], object] | None = None) -> dict[str, Any]:
    """The sliding window's columns. Without `has_window` all layers have it; with it, any `layer_types` win."""
    layers = list(range(_count(config, "num_hidden_layers")))
    if has_window and (types := _listed(config, "layer_types")):
        layers = [index for index, kind in enumerate(types) if kind == "sliding_attention"]
    elif has_window:
        layers = [index for index in layers if has_window(index)]
    if not (config.get("use_sliding_window", True) and config.get("sliding_window") and layers):
        return {}
    return {"sliding_window": config["sliding_window"], "sliding_window_layers": len(layers), "windowed_layers": layers}


def _attention_bias(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), config.get("attention_bias"))


def _biases(config: Config) -> dict[str, Any]:
    return _attention_bias(config) | {"mlp_bias": config.get("mlp_bias")}


def _experts(config: Config, dense_layers: Sequence[int] = (), **columns: Any) -> dict[str, Any]:
    """The experts' columns. The file may give their number under any key of `EXPERT_COUNTS`."""
    count = next((config[key] for key in EXPERT_COUNTS if key in config), config["experts"])
    if not count or len(dense_layers) >= _count(config, "num_hidden_layers"):
        return {}
    if not config.get("num_experts_per_tok"):
        raise ValueError("num_experts_per_tok is missing, and this model type has no default for it")
    routed = {"num_experts": count, "num_experts_per_tok": config["num_experts_per_tok"]}
    return routed | {"num_dense_layers": len(dense_layers) or None, "dense_layers": list(dense_layers)} | columns


def _qwen_window(config: Config) -> dict[str, Any]:
    return _window(config, lambda index: index >= _count(config, "max_window_layers"))


def _qwen_experts(config: Config, **columns: Any) -> dict[str, Any]:
    step, listed = _count(config, "decoder_sparse_step") or 1, _listed(config, "mlp_only_layers")
    dense = [index for index in range(_count(config, "num_hidden_layers")) if index in listed or (index + 1) % step]
    return _experts(config, dense, moe_intermediate_size=config["moe_intermediate_size"], **columns)


def _qwen2_moe(config: Config) -> dict[str, Any]:
    width = config["shared_expert_intermediate_size"] or None
    experts = _qwen_experts(config, shared_expert_intermediate_size=width, shared_expert_gate=bool(width))
    window = _window(config, lambda index: index % 2 == 0 and index < _count(config, "max_window_layers"))
    return experts | window | {"qkv_bias": config["qkv_bias"]}


def _gemma(config: Config) -> dict[str, Any]:
    period = _count(config, "sliding_window_pattern") or 1
    return _attention_bias(config) | _window(config, lambda index: (index + 1) % period) | {"post_norms": True}


def layers_without_rope(config: Config) -> list[int]:
    """In SmolLM3's list `no_rope_layers`, a 1 marks a layer that does have rotary positions."""
    layers, period = _count(config, "num_hidden_layers"), _count(config, "no_rope_layer_interval") or 1
    has_rope = _listed(config, "no_rope_layers") or [(index + 1) % period for index in range(layers)]
    return [index for index, flag in enumerate(has_rope[:layers]) if not flag]


def _smollm3(config: Config) -> dict[str, Any]:
    """Only its layers without rotary positions may have a window."""
    return _biases(config) | _window(config, set(layers_without_rope(config)).__contains__)


def _deepseek(config: Config, **columns: Any) -> dict[str, Any]:
    width = _count(config, "moe_intermediate_size")
    columns |= {"shared_expert_intermediate_size": _count(config, "n_shared_experts") * width or None}
    experts = _experts(config, range(_count(config, "first_k_dense_replace")), moe_intermediate_size=width, **columns)
    if config.get("mlp_bias"):
        raise ValueError("mlp_bias is not supported for this model type; give a shape to time the model without it")
    return experts | _attention_bias(config) | {key: config[key] or None for key in _LATENT}


def _gpt_oss(config: Config) -> dict[str, Any]:
    window = _window(config, lambda index: index % 2 == 0)
    return _experts(config) | window | _attention_bias(config) | {"mlp_bias": True, "attention_sinks": True}


@dataclass(frozen=True)
class _ModelType:
    sizes: tuple[int | None, ...]  # the defaults of `_SIZES`; None follows from the others
    columns: Callable[[Config], dict[str, Any]]  # those besides the sizes, and the lists of layers that they count
    defaults: Config = field(default_factory=dict)


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"tie_word_embeddings": True, "sliding_window": 4096}
MODEL_TYPES = {
    "llama": _ModelType((32, 4096, 32, 11008, 32000), _biases),
    "mistral": _ModelType(
        (32, 4096, 32, 14336, 32000, 8), lambda config: _window(config, lambda index: True), {"sliding_window": 4096}
    ),
    "qwen2": _ModelType(
        (32, 4096, 32, 22016, 151936, 32), lambda config: _qwen_window(config) | {"qkv_bias": True}, _QWEN
    ),
    "qwen3": _ModelType(
        (32, 4096, 32, 22016, 151936, 32, 128),
        lambda config: _qwen_window(config) | _attention_bias(config) | {"qk_norm": True},
        _QWEN,
    ),
    "gemma2": _ModelType(
        (26, 2304, 8, 9216, 256000, 4, 256),
        _gemma,
        _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50},
    ),
    "gemma3_text": _ModelType(
        (26, 2304, 8, 9216, 262208, 4, 256),
        lambda config: _gemma(config) | {"qk_norm": True},
        _GEMMA | {"sliding_window_pattern": 6},
    ),
    "olmo2": _ModelType(
        (32, 4096, 32, 11008, 50304),
        lambda config: _attention_bias(config) | {"qk_norm": True, "qk_norm_across_heads": True},
    ),
    "phi3": _ModelType((32, 3072, 32, 8192, 32064), _window),
    "granite": _ModelType((32, 4096, 32, 11008, 32000), _biases),
    "smollm3": _ModelType(
        (36, 2048, 16, 11008, 128256, 4),
        _smollm3,
        {"tie_word_embeddings": True, "use_sliding_window": False, "no_rope_layer_interval": 4},
    ),
    "mixtral": _ModelType(
        (32, 4096, 32, 14336, 32000, 8),
        lambda config: _experts(config) | _window(config),
        {"experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2_moe": _ModelType(
        (24, 2048, 16, 5632, 151936, 16),
        _qwen2_moe,
        _QWEN
        | {"experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        | {"shared_expert_intermediate_size": 5632, "qkv_bias": True},
    ),
    "qwen3_moe": _ModelType(
        (24, 2048, 32, 6144, 151936, 4),
        lambda config: _qwen_experts(config) | _window(config) | _attention_bias(config) | {"qk_norm": True},
        _QWEN | {"experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "deepseek_v2": _ModelType(
        (32, 4096, 32, 11008, 102400),
        _deepseek,
        _LATENT | {"experts": 64, "moe_intermediate_size": 1407, "n_shared_experts": 2},
    ),
    "deepseek_v3": _ModelType(
        (61, 7168, 128, 18432, 129280),
        lambda config: _deepseek(config, sigmoid_router=True),
        _LATENT
        | {"experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
        | {"first_k_dense_replace": 3, "num_nextn_predict_layers": 1},
    ),
    "gpt_oss": _ModelType(
        (36, 2880, 64, 2880, 201088, 8, 64),
        _gpt_oss,
        {"experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "attention_bias": True},
    ),
}
# A multimodal config holds its language model's as `text_config`.
MULTIMODAL_TYPES = {"gemma3": "gemma3_text"}


def with_defaults(config: Config) -> dict[str, Any]:
    name = config.get("model_type", "llama")
    if name in MULTIMODAL_TYPES:
        if not isinstance(inner := config.get("text_config") or {}, Mapping):
            raise ValueError("text_config must be a mapping")
        # The output head belongs to the outer model.
        inner = {**inner, "tie_word_embeddings": config.get("tie_word_embeddings", True)}
        return with_defaults({**inner, "model_type": MULTIMODAL_TYPES[name]})
    kind = MODEL_TYPES[name]
    return {"model_type": name, **dict(zip(_SIZES, kind.sizes, strict=False)), **kind.defaults, **config}


def columns_in(config: Config) -> dict[str, Any]:
    if "model_type" not in config and (missing := [key for key in _SIZES[:5] if key not in config]):
        raise ValueError(f"model_type and {missing[0]} are missing; is this a model's config.json?")
    config = with_defaults(config)
    kind = MODEL_TYPES[config["model_type"]]
    if "experts" not in kind.defaults:
        refuse(config, *EXPERT_COUNTS, "num_experts_per_tok", "moe_intermediate_size")
    if "kv_lora_rank" not in kind.defaults:
        refuse(config, "kv_lora_rank")
    refuse(config, "use_bidirectional_attention")
    return {key: config.get(key) for key in (*_SIZES, "tie_word_embeddings")} | kind.columns(config)


def left_out_of(config: Config) -> list[str]:
    text = with_defaults(config)
    parts = {
        "the vision tower": config.get("model_type") in MULTIMODAL_TYPES,
        "multi-token prediction": text.get("num_nextn_predict_layers"),
        "soft-capping": text.get("attn_logit_softcapping") or text.get("final_logit_softcapping"),
    }
    return [name for name, is_there in parts.items() if is_there]
