"""Small configs with odd sizes, for any model type of transformers."""

import re

import transformers

_SIZES = {
    r"vocab_size(_per_layer_input)?": 211,
    r"hidden_size|n_embd|d_model|word_embed_proj_dim|embedding_size": 96,
    r"(dense_|shared_)?intermediate_size(_mlp)?|ffn_dim|n_inner|ffn_hidden_size|block_ff_dim": 136,
    r"(moe|expert|(moe_)?shared_expert)_intermediate_size": 40,
    r"(swa_)?num_attention_heads|n_heads?|num_heads|attention_heads": 6,
    r"(swa_)?num_(global_)?key_value_heads": 2,
    r"(swa_|global_)?head_dim|(swa_)?qk_nope_head_dim|index_head_dim": 16,
    r"mamba_(d_head|head_dim)|linear_(key_)?head_dim": 16,
    r"(swa_)?qk_rope_head_dim|rotary_dim|ssm_state_size|mamba_d_state|state_size|hidden_size_per_layer_input": 8,
    r"(swa_)?v_head_dim|linear_value_head_dim|(swa_)?(q|kv|o)_lora_rank": 24,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|mamba_(n|num)_heads": 12,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|index_n_heads|o_groups|linear_num_key_heads": 3,
    r"linear_num_(value_)?heads": 6,
    r"n_groups?|topk_group|mamba_n_groups": 1,
    r"sliding_window|window_size|attention_chunk_size|index_topk": 20,
    r"(mamba_)?chunk_size": 128,
    r"mamba_d_ssm": 192,
}
# What a type's own code fixes, or derives from other sizes.
_OWN = {"phimoe": {"num_experts_per_tok": 2}, "mamba2": {"num_heads": 12}, "mimo_v2_flash": {"num_key_value_heads": 3}}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def tiny_config(model_type, layers=6, **keys):
    """As a config.json would have it."""
    config = transformers.AutoConfig.for_model(model_type).get_text_config().to_dict()
    before = next((config[name] for name in _LAYERS if config.get(name)), None)
    for name, value in list(config.items()):
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if size and type(value) is int and value > 0:
            config[name] = size
        elif name.endswith("_token_id") and value is not None:
            config[name] = [1] if isinstance(value, list) else 1
        elif name in ("per_layer_config", "qk_head_dim", "attention_types"):
            config[name] = None
        elif isinstance(value, list) and len(value) == before:
            config[name] = [6] * layers if "heads" in name else (value * layers)[:layers]
    config |= {name: layers for name in _LAYERS if name in config}
    config = {name: value for name, value in config.items() if value is not None or name.endswith("_token_id")}
    if "kv_lora_rank" in config:
        config |= {name: 6 for name in ("num_key_value_heads", "swa_num_key_value_heads") if name in config}
        config |= {"head_dim": 8} if "head_dim" in config else {}
    return config | _OWN.get(model_type, {}) | keys
