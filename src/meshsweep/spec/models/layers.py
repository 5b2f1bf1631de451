"""What each layer of a model is made of. The counts, the stage split, the predictor and the trainer build on this."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.models.shape import Shape


class LayerKind(NamedTuple):
    window: int = 0  # the positions that a query sees, its own included; 0 for all
    has_experts: bool = False
    is_decoder: bool = False  # it also attends to an encoder

    def keys_seen(self, seq_len: int) -> int:
        return min(self.window or seq_len, seq_len)


class Projection(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool = False
    # The side that tensor parallelism cuts: "outputs", "inputs", or "" where every rank holds it whole.
    split: str = "outputs"


Projections = Mapping[str, Projection]


@functools.lru_cache(maxsize=4096)
def layer_kinds(shape: Shape) -> tuple[LayerKind, ...]:
    """One for each layer, in the order that the shape alone gives them."""
    kinds = (
        LayerKind(shape.sliding_window * shape.is_windowed(index), shape.has_experts(index))
        for index in range(shape.num_hidden_layers)
    )
    return (*kinds, *[LayerKind(is_decoder=True)] * shape.num_decoder_layers)


def kind_counts(shape: Shape) -> Counter[LayerKind]:
    """The layers of each kind. Only where the kinds differ does that take a list of all layers."""
    if shape.sliding_window or shape.num_experts:
        return Counter(layer_kinds(shape))
    return +Counter({LayerKind(): shape.num_hidden_layers, LayerKind(is_decoder=True): shape.num_decoder_layers})


def attention_projections(shape: Shape) -> Projections:
    """In the order in which they run."""
    hidden, heads = shape.hidden_size, shape.num_attention_heads
    has_bias = anatomy_of(shape).has_bias
    is_biased = has_bias or shape.qkv_bias
    query, key = heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
    last = {"o_proj": Projection(heads * shape.value_dim, hidden, has_bias or shape.attention_out_bias, "inputs")}
    if not shape.kv_lora_rank:
        widths = {"q_proj": query, "k_proj": key, "v_proj": key}
        return {name: Projection(hidden, width, is_biased) for name, width in widths.items()} | last
    # Latent attention compresses the stream, and expands that for each head. The heads share the rotary keys.
    queries = {"q_proj": Projection(hidden, query)}
    if rank := shape.q_lora_rank:
        queries = {"q_a_proj": Projection(hidden, rank, is_biased, ""), "q_b_proj": Projection(rank, query)}
    keys_and_values = {
        "kv_a_proj": Projection(hidden, shape.kv_lora_rank + shape.qk_rope_head_dim, is_biased, ""),
        "kv_b_proj": Projection(shape.kv_lora_rank, heads * (shape.qk_nope_head_dim + shape.v_head_dim)),
    }
    return queries | keys_and_values | last


def attention_norms(shape: Shape) -> dict[str, int]:
    """The widths of the norms within attention."""
    norms = {"q_a_norm": shape.q_lora_rank, "kv_a_norm": shape.kv_lora_rank}
    if shape.qk_norm:
        heads = (shape.num_attention_heads, shape.num_key_value_heads) if shape.qk_norm_across_heads else (1, 1)
        norms |= {"q_norm": heads[0] * shape.head_dim, "k_norm": heads[1] * shape.head_dim}
    return {name: width for name, width in norms.items() if width}


def feed_forward_projections(shape: Shape, width: int) -> Projections:
    """Of a dense layer, of the shared experts together, or of one routed expert."""
    anatomy = anatomy_of(shape)
    up = Projection(shape.hidden_size, width, anatomy.has_bias or shape.mlp_bias)
    gate = {"gate_proj": up} if anatomy.is_gated else {}
    return gate | {"up_proj": up, "down_proj": Projection(width, shape.hidden_size, up.has_bias, "inputs")}


def router_projections(shape: Shape) -> Projections:
    gate = {"shared_gate": Projection(shape.hidden_size, 1, split="")} if shape.shared_expert_gate else {}
    return {"router": Projection(shape.hidden_size, shape.num_experts, shape.mlp_bias, "")} | gate


def dense_width(shape: Shape, kind: LayerKind) -> int:
    """Of the feed-forward that every token passes through; 0 where there are only routed experts."""
    return shape.shared_expert_intermediate_size if kind.has_experts else shape.intermediate_size


def named_kinds(shape: Shape) -> dict[str, LayerKind]:
    """As a layer benchmark names them. `layer` is the commonest, or an encoder's."""
    kinds = [kind for kind, _ in kind_counts(shape).most_common() if not kind.is_decoder]
    others = {
        f"{'windowed_' * bool(kind.window)}{'expert' if kind.has_experts else 'dense'}_layer": kind
        for kind in kinds[1:]
    }
    return {"layer": kinds[0]} | others | ({"decoder": LayerKind(is_decoder=True)} if shape.num_decoder_layers else {})
