"""The constants in a Hugging Face config of the Llama family, as the transformers library reads them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from meshsweep.spec.models.constants import CLAMPED_SWIGLU, RopeScaling
from meshsweep.spec.models.llama_configs import Config, columns_in, layers_without_rope, with_defaults

_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
# Where a type's default is not that of `_USUAL`.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072},
    "gemma2": {"max_position_embeddings": 8192, "final_logit_softcapping": 30.0},
    "gemma3_text": {"max_position_embeddings": 131072, "rope_theta": 1e6},
    "olmo2": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    "phi3": {"original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    "granite": {"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    "smollm3": {"rope_theta": 2e6},
    "mixtral": {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen3_moe": {"norm_topk_prob": False},
    "deepseek_v2": {"max_position_embeddings": 2048},
    "deepseek_v3": {"max_position_embeddings": 4096, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    "gpt_oss": {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0},
}
_USUAL = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
# The keys that only some types read, under the names that we give them too.
_GEMMA_KEYS = ("attn_logit_softcapping", "final_logit_softcapping")
_OWN_KEYS = {
    "gemma2": _GEMMA_KEYS,
    "gemma3_text": _GEMMA_KEYS,
    "granite": ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    "qwen2_moe": ("norm_topk_prob",),
    "qwen3_moe": ("norm_topk_prob",),
    "deepseek_v2": ("routed_scaling_factor",),
    "deepseek_v3": ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "rope_interleave"),
    "gpt_oss": ("swiglu_limit", "swiglu_alpha"),
}


def _mapping(config: Config, key: str) -> Config:
    if not isinstance(value := config.get(key) or {}, Mapping):
        raise ValueError(f"{key} must be a mapping")
    return value


def _positive(config: Config, key: str, default: float = 0) -> float:
    if not isinstance(value := config.get(key) or default, int | float) or value <= 0:
        raise ValueError(f"{key} must be a positive number")
    return value


def rope_in(config: Config) -> dict[str, Any]:
    """transformers 4 wrote `rope_theta` and `rope_scaling`, and transformers 5 writes both into `rope_parameters`."""
    kind, parameters = config["model_type"], _mapping(config, "rope_parameters")
    given = _mapping(config, "rope_scaling") or _mapping(parameters, "full_attention") or parameters
    given = _GPT_OSS_ROPE if kind == "gpt_oss" and not given else given
    found = {"rope_theta": given.get("rope_theta") or config["rope_theta"]}
    if kind == "phi3":
        found["partial_rotary_factor"] = given.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    if kind == "gemma3_text":
        local = _mapping(parameters, "sliding_attention").get("rope_theta")
        found["windowed_rope_theta"] = local or config.get("rope_local_base_freq", 10000.0)
    if (rope_type := given.get("rope_type") or given.get("type") or "default") == "default":
        return found
    scaling = {entry.name: given[entry.name] for entry in fields(RopeScaling) if given.get(entry.name) is not None}
    scaling["rope_type"] = "longrope" if kind == "phi3" else rope_type
    length = "original_max_position_embeddings"
    if scaling["rope_type"] in ("llama3", "yarn", "longrope"):
        scaling[length] = config.get(length) or scaling.get(length) or config["max_position_embeddings"]
    if rope_type == "yarn" and "factor" not in scaling:
        scaling["factor"] = _positive(config, "max_position_embeddings") / _positive(scaling, length)
    return found | {"rope_scaling": scaling}


def _of_type(config: Config) -> dict[str, Any]:
    kind = config["model_type"]
    found = {key: config.get(key) for key in _OWN_KEYS.get(kind, ())}
    if kind.startswith("gemma"):
        found["hidden_act"] = config.get("hidden_activation") or "gelu_pytorch_tanh"
        found["attention_multiplier"] = _positive(config, "query_pre_attn_scalar", 256) ** -0.5
        found["embedding_multiplier"] = _positive(config, "hidden_size") ** 0.5
    elif kind == "smollm3":
        found["layers_without_rope"] = layers_without_rope(config)
    elif kind == "deepseek_v2":
        found["norm_topk_prob"] = False
        if config.get("topk_method") == "group_limited_greedy":
            found |= {key: config.get(key) for key in ("n_group", "topk_group")}
    elif kind == "gpt_oss":
        # Its config says silu, which its experts do not read.
        found["hidden_act"] = CLAMPED_SWIGLU
    return found


def constants_in(given: Config) -> dict[str, Any]:
    """The config's values for the fields of `Constants`. None stands for the default."""
    config = with_defaults(given)
    config = _USUAL | _DEFAULTS.get(config["model_type"], {}) | config
    columns, activation = columns_in(given), config.get("hidden_act")
    return {
        "norm_eps": config["rms_norm_eps"],
        "hidden_act": "silu" if activation == "swish" else activation,
        "initializer_range": config.get("initializer_range") or None,
        **{name: columns.get(name) for name in ("windowed_layers", "dense_layers")},
        **rope_in(config),
        **_of_type(config),
    }
