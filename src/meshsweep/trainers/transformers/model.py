"""The library's own config for a run's model: that of the first model type which reads back as the same model."""

import functools
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from meshsweep.errors import InputError
from meshsweep.spec.models.constants import CLAMPED_SWIGLU, Constants
from meshsweep.spec.models.llama_configs import MODEL_TYPES
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.records import off_default
from meshsweep.spec.settings.model_source import Model, model_in

Config = dict[str, Any]
_SAME_NAMES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size"),
    *("vocab_size", "tie_word_embeddings"),
)
_LATENT = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
# The constants that a config spells differently, or that follow from its model type.
_RENAMED = ("norm_eps", "rope_theta", "rope_scaling", "windowed_layers", "dense_layers", "layers_without_rope")


def _gpt2(shape: Shape, constants: Constants) -> Config:
    sizes = {"n_layer": shape.num_hidden_layers, "n_embd": shape.hidden_size, "n_head": shape.num_attention_heads}
    sizes |= {"n_inner": shape.intermediate_size, "n_positions": shape.max_position_embeddings}
    same = {name: getattr(shape, name) for name in ("vocab_size", "tie_word_embeddings")}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return {"model_type": "gpt2", **sizes, **same, **dropouts, "layer_norm_epsilon": constants.norm_eps or 1e-5}


def _experts(model_type: str, shape: Shape, constants: Constants) -> Config:
    if not shape.num_experts:
        return {"first_k_dense_replace": shape.num_hidden_layers} if shape.kv_lora_rank else {}
    config: Config = {"num_experts_per_tok": shape.num_experts_per_tok}
    if model_type in ("mixtral", "gpt_oss"):
        return config | {"num_local_experts": shape.num_experts, "intermediate_size": shape.moe_intermediate_size}
    config["moe_intermediate_size"] = shape.moe_intermediate_size
    if shape.kv_lora_rank:
        shared = shape.shared_expert_intermediate_size // shape.moe_intermediate_size
        config |= {"n_routed_experts": shape.num_experts, "n_shared_experts": shared}
        config |= {name: getattr(constants, name) for name in ("n_group", "topk_group", "routed_scaling_factor")}
        return config | {"first_k_dense_replace": shape.num_dense_layers}
    dense = [index for index, has in enumerate(constants.has_experts(shape)) if not has]
    config |= {"num_experts": shape.num_experts, "mlp_only_layers": dense, "norm_topk_prob": constants.norm_topk_prob}
    return config | {"shared_expert_intermediate_size": shape.shared_expert_intermediate_size}


def _attention(shape: Shape, constants: Constants) -> Config:
    config: Config = {"attention_bias": shape.attention_out_bias, "qkv_bias": shape.qkv_bias}
    if shape.kv_lora_rank:
        return config | {name: getattr(shape, name) for name in _LATENT} | {"q_lora_rank": shape.q_lora_rank or None}
    config |= {"head_dim": shape.head_dim, "sliding_window": shape.sliding_window or None}
    kinds = ["sliding_attention" if has else "full_attention" for has in constants.is_windowed(shape)]
    return config | ({"use_sliding_window": True, "layer_types": kinds} if shape.sliding_window else {})


def _constants(shape: Shape, constants: Constants) -> Config:
    config = {name: value for name, value in off_default(constants).items() if name not in _RENAMED}
    config |= {"rms_norm_eps": constants.norm_eps or 1e-5, "rope_theta": constants.rope_theta or 500000.0}
    if constants.rope_scaling:
        given = {name: value for name, value in asdict(constants.rope_scaling).items() if value or name == "truncate"}
        of_llama3 = ("low_freq_factor", "high_freq_factor")
        foreign = ("beta_fast", "beta_slow", "truncate") if given["rope_type"] == "llama3" else of_llama3
        config["rope_scaling"] = {name: value for name, value in given.items() if name not in foreign}
    if constants.hidden_act == CLAMPED_SWIGLU:
        del config["hidden_act"]
    if shape.post_norms:
        scale = constants.attention_multiplier or shape.head_dim**-0.5
        config |= {"query_pre_attn_scalar": round(scale**-2), "rope_local_base_freq": constants.windowed_rope_theta}
        config |= {name: getattr(constants, name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    if without := constants.layers_without_rope:
        config["no_rope_layers"] = [int(index not in without) for index in range(shape.num_hidden_layers)]
    return config


def _candidates(shape: Shape, constants: Constants) -> Iterator[tuple[Config, Model]]:
    configs = [_gpt2(shape, constants)] if shape.family == "gpt" else []
    for model_type in MODEL_TYPES if shape.family == "llama" else ():
        config = {"model_type": model_type, **{name: getattr(shape, name) for name in _SAME_NAMES}}
        config |= {"mlp_bias": shape.mlp_bias, **_attention(shape, constants), **_constants(shape, constants)}
        # The ids of a type's own tokenizer may lie outside this vocabulary.
        configs.append(config | _experts(model_type, shape, constants) | {"pad_token_id": None})
    for config in configs:
        try:
            yield config, model_in(config)
        except (InputError, ValueError):
            continue


@functools.lru_cache(maxsize=256)
def library_config(shape: Shape, constants: Constants) -> Config | None:
    """None if no model type has this shape. One that also has these constants comes first."""
    if constants.library_config or shape.layer_stack:
        return json.loads(constants.library_config or "null")
    # Some types have one key for the widths of dense layers and of experts.
    unused = (
        {"intermediate_size": shape.moe_intermediate_size} if shape.num_experts and not shape.num_dense_layers else {}
    )
    shapes = (shape, replace(shape, **unused))  # type: ignore[arg-type]
    found = [(config, model) for config, model in _candidates(shape, constants) if model.shape in shapes]
    same = (config for config, model in found if model.constants == constants)
    return next(same, found[0][0] if found else None)
