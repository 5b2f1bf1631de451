"""Which of our parts a module of the library is, from the names and the sizes of its weights."""

from collections.abc import Callable
from typing import Any

from meshsweep.spec.library.weights import ModuleWeights
from meshsweep.spec.models import parts
from meshsweep.spec.models.operations import RankLoad

_OUTPUT = r"o_proj|out_proj|dense|c_proj|Wo"
_FUSED = r"qkv_proj|query_key_value|c_attn|Wqkv"
_WIDENING = r"(gate|up|gate_up)_proj|fc1|w[13]|c_fc|fc_in|dense_h_to_4h|input_linear|Wi"
_NARROWING = r"down_proj|fc2|w2|c_proj|fc_out|dense_4h_to_h|output_linear|Wo"
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_HEADS = ("num_heads", "num_attention_heads", "n_heads")
_FULL = ("", "full_attention", "attention", "hybrid", "global")


def _reach(found: ModuleWeights, kind: str) -> dict[str, Any]:
    """`kind` is the layer's entry in the config's `layer_types`."""
    kind = getattr(found.module, "attention_type", kind)
    if getattr(found.module, "is_causal", True) is False:
        found.refuse("it is not causal")
    if kind in ("sliding_attention", "local"):
        return {"window": getattr(found.config, "sliding_window", None) or found.size("window_size")}
    if kind == "chunked_attention":
        return {"chunk": found.size("attention_chunk_size")}
    if kind not in _FULL:
        found.refuse(f"its layer is of the type {kind}")
    has_window = not kind and getattr(found.config, "use_sliding_window", True)
    return {"window": found.size("sliding_window", default=0) if has_window else 0}


def _attention(found: ModuleWeights, kind: str) -> parts.Part:
    head_dim = found.size("head_dim", "head_size", default=0) or found.hidden // found.size(*_HEADS)
    value_dim, is_fused = found.size("v_head_dim", default=head_dim), found.has(_FUSED)
    biases: dict[str, Any] = {
        "has_qkv_bias": found.has_bias(f"q_proj|{_FUSED}"),
        "has_output_bias": found.has_bias(_OUTPUT),
    }
    heads = found.width(_OUTPUT) // value_dim
    gate = found.width(r"g_proj|gate_proj")
    if is_fused:
        kv_heads, key_projections = (found.width(_FUSED) - heads * head_dim) // (head_dim + value_dim), 2
    else:
        # Some types have the gate as a second half of the queries.
        gate += found.width(r"q_proj|q_gate_proj") - heads * head_dim
        keys = found.width("k_proj")
        key_projections = bool(keys) + bool(found.take("v_proj"))
        kv_heads = keys // head_dim or heads // found.size("num_key_value_groups")
    if min(heads, kv_heads) < 1 or gate not in (0, heads, heads * value_dim) or heads % kv_heads:
        found.refuse("its projections are not those of queries, keys, values and an output")
    return parts.Attention(
        found.hidden,
        heads,
        kv_heads,
        head_dim,
        value_dim,
        has_rotary=found.has_rotary,
        has_sinks=bool(found.take("sinks")),
        query_norm=found.take_norm(r"q_(layer)?norm"),
        key_norm=found.take_norm(r"k_(layer)?norm"),
        is_fused=is_fused,
        gate_width=gate,
        key_projections=key_projections,
        **biases,
        **_reach(found, kind),
    )


def _latent_attention(found: ModuleWeights, kind: str) -> parts.Part:
    rotary_dim, value_dim = found.size("qk_rope_head_dim"), found.size("v_head_dim")
    values: dict[str, Any] = {"has_qkv_bias": found.has_bias("kv_a_proj_with_mqa")}
    values |= {"has_output_bias": found.has_bias("o_proj"), "has_sinks": bool(found.take("sinks"))}
    heads = found.width("o_proj") // value_dim
    values |= {"query_rank": found.width("q_a_proj"), "key_rank": found.width("kv_a_proj_with_mqa") - rotary_dim}
    values |= {"rotary_dim": rotary_dim, "gate_width": found.width("g_proj|gate_proj")}
    found.take(r"q_proj|q_b_proj|kv_b_proj")
    found.take_norm(r"(q|kv)_a_layernorm")
    values |= {"hidden": found.hidden, "heads": heads, "kv_heads": heads, "value_dim": value_dim}
    values["head_dim"] = found.size("qk_nope_head_dim") + rotary_dim
    if not hasattr(found.module, "indexer") or kind == "sliding_attention":
        return parts.LatentAttention(**values, **_reach(found, kind))
    found.take(r"indexer\.wq_b")
    found.take_norm(r"indexer\.k_norm")
    index = {"index_dim": found.width(r"indexer\.wk"), "index_heads": found.width(r"indexer\.weights_proj")}
    return parts.SparseAttention(**values, top_keys=found.size("index_topk"), **index)


def _compressed_attention(found: ModuleWeights, kind: str) -> parts.Part:
    names = ("num_heads", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank", "sliding_window")
    sizes = [found.size(name) for name in names]
    sizes += found.shape(r"compressor\.position_bias")[:1] if found.has(r"compressor\..*") else ()
    if found.has(r"compressor\.indexer\..*"):
        sizes += map(found.size, ("index_topk", "index_n_heads", "index_head_dim"))
    found.take(
        r"sinks|(q_[ab]|kv|o_[ab])_proj|compressor\.(indexer\.)?(position_bias|(kv|gate|q_b|scorer\.weights)_proj)"
    )
    found.take_norm(r".*(q_a|kv)_norm")
    return parts.CompressedAttention(found.hidden, *sizes)


def _mamba(found: ModuleWeights, kind: str) -> parts.Part:
    if found.has("x_proj.*"):
        found.refuse("it is Mamba-1, and only Mamba-2 is modelled")
    sizes = found.size("num_heads"), found.size("head_dim"), found.size("ssm_state_size"), found.size("n_groups")
    traits = (found.has_bias("in_proj"), found.has_bias("conv1d"), bool(found.take_norm("norm")))
    mamba = parts.Mamba2(found.hidden, *sizes, found.shape("conv1d")[-1], *traits)
    found.take("in_proj|out_proj|conv1d|A_log|dt_bias|D")
    return mamba


def _delta_net(found: ModuleWeights, kind: str) -> parts.Part:
    heads = found.take(r"(forget_gate\.)?A_log")
    dims = found.size("head_k_dim", "head_dim"), found.size("head_v_dim", "head_dim")
    decays = found.take(r"(forget_gate\.)?dt_bias") > heads
    sizes = (found.size("num_k_heads", default=heads), heads, *dims, found.shape("conv1d")[-1])
    part = parts.DeltaNet(found.hidden, *sizes, decays, found.width("g_a_proj"))
    found.take(r"conv1d|in_proj_(qkvz?|z|ba?|a)|([qkvabgo]|out|g_b)_proj|forget_gate\.f(_[ab])?_proj")
    found.take_norm(r"(o_)?norm")
    return part


def _short_convolution(found: ModuleWeights, kind: str) -> parts.Part:
    part = parts.ShortConvolution(found.hidden, found.shape("conv")[-1], found.has_bias("conv"))
    found.take("conv|in_proj|out_proj")
    return part


def _feed_forward(found: ModuleWeights, kind: str) -> parts.Part:
    has_bias, width = found.has_bias(_NARROWING), found.width(_NARROWING)
    if not width or (widening := found.width(_WIDENING)) not in (width, 2 * width):
        found.refuse("it does not widen the stream and narrow it again")
    return parts.FeedForward(found.hidden, width, widening > width, has_bias)


def _experts(found: ModuleWeights, kind: str) -> parts.Part:
    count, has_bias = found.shape(r"experts\.down_proj")[0], found.has_bias(r"experts\.down_proj")
    latent = found.width(r"fc[12]_latent_proj") // 2
    narrowing, widening = found.take(r"experts\.down_proj"), found.take(r"experts\.(gate_up|gate|up)_proj")
    found.take(r"(gate|router)(\.(gate|proj|wg|layer))?|shared_(experts?|mlp)\.(gate|up|gate_up)_proj")
    sizes = (count, found.size(*_CHOSEN), narrowing // count // (latent or found.hidden))
    shared = found.width(r"shared_(experts?|mlp)\.down_proj")
    if sizes[1] > count:
        found.refuse(f"it sends a token to {sizes[1]} of {count} experts")
    traits = (widening > narrowing, has_bias, bool(found.take("shared_expert_gate")))
    return parts.Experts(found.hidden, *sizes, shared, *traits, latent, type(found.module).__name__ == "Llama4TextMoe")


def _layer_embedding(found: ModuleWeights, kind: str) -> parts.Part:
    found.take("per_layer_projection")
    part = parts.LayerEmbedding(
        found.hidden, found.width("per_layer_input_gate"), found.size("vocab_size_per_layer_input")
    )
    # The library keeps these in one table and one matrix for all the layers.
    found.total += (part.vocab + part.hidden) * part.width
    return part


Reader = Callable[[ModuleWeights, str], parts.Part]
# The first pattern that matches one of a module's weights chooses its reader.
_READERS: dict[str, Reader] = {
    "D": _mamba,
    r"(forget_gate\.)?A_log": _delta_net,
    "o_a_proj": _compressed_attention,
    "kv_a_proj_with_mqa": _latent_attention,
    r"experts\.down_proj": _experts,
    "conv": _short_convolution,
    "per_layer_input_gate": _layer_embedding,
    f"q_proj|q_gate_proj|{_FUSED}": _attention,
    _WIDENING: _feed_forward,
}


def part_of(found: ModuleWeights, kind: str) -> parts.Part:
    """Raises ValueError unless the part has every weight of the module, and no more."""
    reader = next((reader for pattern, reader in _READERS.items() if found.has(pattern)), None)
    part = reader(found, kind) if reader else found.refuse("no kind of part has such weights")
    if found.left:
        found.refuse(f"no part has its {next(iter(found.left)).removesuffix('.weight')}")
    if (count := found.spare + sum(sum(each.weights) for each in part.operations(RankLoad(1, 1)))) != found.total:
        found.refuse(f"it has {found.total:,} weights, and the part that it resembles has {count:,}")
    return part
