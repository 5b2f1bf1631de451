"""The weights of a transformers model under the names, and in the order, of Megatron's local layers."""

import torch


def _fused_qkv(q, k, v, groups):
    """Megatron keeps each group's queries, key and value together."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in (q, k, v)], 1).flatten(0, 1)


def _gpt2(given, config):
    names = {"ln_1": "input_layernorm", "ln_2": "pre_mlp_layernorm", "attn.c_proj": "self_attention.linear_proj"}
    names |= {"attn.c_attn": "self_attention.linear_qkv", "mlp.c_fc": "mlp.linear_fc1", "mlp.c_proj": "mlp.linear_fc2"}
    found = {
        f"embedding.{ours}_embeddings.weight": given[f"transformer.{theirs}.weight"]
        for theirs, ours in (("wte", "word"), ("wpe", "position"))
    }
    for kind in ("weight", "bias"):
        found[f"decoder.final_layernorm.{kind}"] = given[f"transformer.ln_f.{kind}"]
        for layer in range(config.num_layers):
            for theirs, ours in names.items():
                value = given[f"transformer.h.{layer}.{theirs}.{kind}"].t()
                value = _fused_qkv(*value.chunk(3), config.num_attention_heads) if "qkv" in ours else value
                found[f"decoder.layers.{layer}.{ours}.{kind}"] = value
    return found


_RENAMED = {
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "self_attn.o_proj": "self_attention.linear_proj",
    "self_attn.q_norm": "self_attention.q_layernorm",
    "self_attn.k_norm": "self_attention.k_layernorm",
    "self_attn.q_a_proj": "self_attention.linear_q_down_proj",
    "self_attn.q_a_layernorm": "self_attention.q_layernorm",
    "self_attn.q_b_proj": "self_attention.linear_q_up_proj",
    "self_attn.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    "self_attn.kv_a_layernorm": "self_attention.kv_layernorm",
    "self_attn.kv_b_proj": "self_attention.linear_kv_up_proj",
    "mlp.gate_up_proj": "mlp.linear_fc1",
    "mlp.gate": "mlp.router",
    "mlp.router": "mlp.router",
}
_FEED_FORWARDS = {"mlp": "mlp", "mlp.shared_expert": "mlp.shared_experts", "mlp.shared_experts": "mlp.shared_experts"}
_WHOLE_NAMES = {
    "self_attn.sinks": "self_attention.core_attention.softmax_offset",
    "mlp.gate.e_score_correction_bias": "mlp.router.expert_bias",
    "mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
}


def _experts(given):
    up, down = given["mlp.experts.gate_up_proj"], given["mlp.experts.down_proj"]
    stacks = {"linear_fc1.weight": up, "linear_fc2.weight": down}
    if (bias := given.get("mlp.experts.gate_up_proj_bias")) is not None:
        # gpt-oss keeps its matrices transposed, and the gate's columns between the others.
        up, bias = (torch.cat([each[..., ::2], each[..., 1::2]], -1) for each in (up, bias))
        stacks = {"linear_fc1.weight": up.mT, "linear_fc2.weight": down.mT, "linear_fc1.bias": bias}
        stacks["linear_fc2.bias"] = given["mlp.experts.down_proj_bias"]
    return {f"mlp.experts.local_experts.{i}.{name}": each for name in stacks for i, each in enumerate(stacks[name])}


def _layer(given, config):
    found = {ours: given[theirs] for theirs, ours in _WHOLE_NAMES.items() if theirs in given}
    for kind in ("weight", "bias"):
        of_kind = {name.removesuffix(f".{kind}"): value for name, value in given.items() if name.endswith(f".{kind}")}
        modules = {ours: of_kind[theirs] for theirs, ours in _RENAMED.items() if theirs in of_kind}
        qkv = [of_kind[name] for part in "qkv" if (name := f"self_attn.{part}_proj") in of_kind]
        if (fused := of_kind.get("self_attn.qkv_proj")) is not None:
            heads = (config.num_attention_heads, config.num_query_groups, config.num_query_groups)
            qkv = fused.split([count * config.kv_channels for count in heads])
        if qkv:
            modules["self_attention.linear_qkv"] = _fused_qkv(*qkv, config.num_query_groups)
        for theirs, ours in _FEED_FORWARDS.items():
            if f"{theirs}.up_proj" in of_kind:
                modules[f"{ours}.linear_fc1"] = torch.cat([of_kind[f"{theirs}.{n}_proj"] for n in ("gate", "up")])
            if f"{theirs}.down_proj" in of_kind:
                modules[f"{ours}.linear_fc2"] = of_kind[f"{theirs}.down_proj"]
        found |= {f"{name}.{kind}": value for name, value in modules.items()}
    return found | (_experts(given) if "mlp.experts.down_proj" in given else {})


def converted(given, config, is_tied):
    if "transformer.wte.weight" in given:
        return _gpt2(given, config)
    found = {"embedding.word_embeddings.weight": given["model.embed_tokens.weight"]}
    found |= {"decoder.final_layernorm.weight": given["model.norm.weight"]}
    found |= {} if is_tied else {"output_layer.weight": given["lm_head.weight"]}
    for layer in range(config.num_layers):
        prefix = f"model.layers.{layer}."
        own = {name.removeprefix(prefix): value for name, value in given.items() if name.startswith(prefix)}
        found |= {f"decoder.layers.{layer}.{name}": value for name, value in _layer(own, config).items()}
    return found
