"""A model's layers as an ordered list of blocks, each made of parts."""

import functools
from collections import Counter
from dataclasses import dataclass, replace

from meshsweep.spec.models.adapters import with_adapters
from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.models.operations import Elementwise, Operation, RankLoad, Values, Weights, is_present
from meshsweep.spec.models.parts.attention import Attention, CrossAttention
from meshsweep.spec.models.parts.base import Part, Projection, inner_norm
from meshsweep.spec.models.parts.experts import Experts
from meshsweep.spec.models.parts.feed_forward import FeedForward
from meshsweep.spec.models.parts.latent_attention import LatentAttention
from meshsweep.spec.models.shape import Shape

# Of a norm and the residual sum together.
_STREAM_PASSES = (5, 8)


@dataclass(frozen=True)
class Block:
    """One layer. Each of its parts has a norm before it, and adds its output to the residual stream."""

    parts: tuple[Part, ...]
    norm_weights: Values
    has_post_norms: Values = False

    def __hash__(self) -> int:
        # Lists of layers are counted and looked up often, and a few fields tell a model's blocks apart.
        return hash((self.norm_weights, self.window, type(self.parts[-1]), len(self.parts)))

    @property
    def window(self) -> Values:
        return getattr(self.parts[0], "window", 0)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(part, Experts) for part in self.parts)

    @property
    def is_decoder(self) -> bool:
        """Whether it also attends to an encoder."""
        return any(isinstance(part, CrossAttention) for part in self.parts)

    def operations(self, load: RankLoad) -> list[list[Operation]]:
        """A list for each part."""
        norm = norm_before(self.parts[0].hidden, load, self.norm_weights)
        after = []
        if is_present(self.has_post_norms):
            after = [
                inner_norm("post_norm", self.has_post_norms * norm.elements, self.has_post_norms * self.norm_weights)
            ]
        found = [[norm, *part.operations(load), *after] for part in self.parts]
        if not is_present(load.lora_rank):
            return found
        return [with_adapters(own, load, part) for own, part in zip(found, self.parts, strict=True)]


def norm_before(hidden: Values, load: RankLoad, weights: Values = 0) -> Elementwise:
    """It keeps its input and a statistic in fp32, and the projections after it keep its output."""
    stream = load.own_tokens * hidden
    return Elementwise(
        name="norm",
        elements=stream,
        passes=_STREAM_PASSES,
        spans_modules=True,
        is_norm=True,
        weights=Weights(whole=weights),
        kept=stream + load.keeps_gathered * (load.tokens * hidden - stream),
        always_kept=stream + load.own_tokens * 4 / load.element_bytes,
        matmul_input=stream,
    )


def norm_weights(shape: Shape) -> int:
    return shape.hidden_size * (2 if anatomy_of(shape).norm == "layer" else 1)


def attention_of(shape: Shape, window: int = 0) -> Attention:
    anatomy, heads = anatomy_of(shape), (shape.num_attention_heads, shape.num_key_value_heads)
    normed_heads = heads if shape.qk_norm_across_heads else (shape.qk_norm,) * 2
    attention = Attention(
        shape.hidden_size,
        *heads,
        shape.head_dim,
        shape.value_dim,
        window,
        is_causal=anatomy.is_causal,
        has_rotary=anatomy.positions == "rotary",
        has_score_bias=anatomy.positions == "relative",
        has_qkv_bias=anatomy.has_bias or shape.qkv_bias,
        has_output_bias=anatomy.has_bias or shape.attention_out_bias,
        has_sinks=shape.attention_sinks,
        query_norm=normed_heads[0] * shape.head_dim,
        key_norm=normed_heads[1] * shape.head_dim,
        is_fused=shape.family == "gpt",
    )
    if not shape.kv_lora_rank:
        return attention
    ranks = {"query_rank": shape.q_lora_rank, "key_rank": shape.kv_lora_rank, "rotary_dim": shape.qk_rope_head_dim}
    return LatentAttention(**vars(attention), **ranks)


def feed_forward_of(shape: Shape, width: int) -> FeedForward:
    anatomy = anatomy_of(shape)
    has_bias = anatomy.has_bias or shape.mlp_bias
    return FeedForward(shape.hidden_size, width, anatomy.is_gated, has_bias, anatomy.activation != "relu")


def experts_of(shape: Shape) -> Experts:
    sizes = (shape.num_experts, shape.num_experts_per_tok, shape.moe_intermediate_size)
    traits = (anatomy_of(shape).is_gated, shape.mlp_bias, shape.shared_expert_gate)
    return Experts(shape.hidden_size, *sizes, shape.shared_expert_intermediate_size, *traits)


@functools.lru_cache(maxsize=4096)
def _block(shape: Shape, is_windowed: bool = False, has_experts: bool = False, is_decoder: bool = False) -> Block:
    attention = attention_of(shape, shape.sliding_window * is_windowed)
    mixers = [attention]
    if is_decoder:
        crossing = CrossAttention(**vars(attention) | {"is_causal": False, "has_score_bias": False})
        mixers = [replace(attention, is_causal=True), crossing]
    feed_forward = experts_of(shape) if has_experts else feed_forward_of(shape, shape.intermediate_size)
    return Block((*mixers, feed_forward), norm_weights(shape), shape.post_norms)


@functools.lru_cache(maxsize=4096)
def blocks_of(shape: Shape) -> tuple[Block, ...]:
    """One for each layer, in the order that the shape alone gives them."""
    kinds = [(shape.is_windowed(index), shape.has_experts(index)) for index in range(shape.num_hidden_layers)]
    kinds_and_decoders = [*((*kind, False) for kind in kinds), *[(False, False, True)] * shape.num_decoder_layers]
    blocks = {kind: _block(shape, *kind) for kind in set(kinds_and_decoders)}
    return tuple(map(blocks.__getitem__, kinds_and_decoders))


@functools.lru_cache(maxsize=4096)
def block_counts(shape: Shape) -> Counter[Block]:
    """The layers of each kind. Only where the kinds differ does that take a list of all layers."""
    if shape.sliding_window or shape.num_experts:
        return Counter(blocks_of(shape))
    decoders = {_block(shape, is_decoder=True): shape.num_decoder_layers} if shape.num_decoder_layers else {}
    return Counter({_block(shape): shape.num_hidden_layers, **decoders})


def dense_projections(shape: Shape) -> list[Projection]:
    """The projections that every token passes through, without the routers."""
    parts = (part for block in block_counts(shape) for part in block.parts)
    dense = (part.shared if isinstance(part, Experts) else part for part in parts)
    return [each for part in dense for each in part.projections().values() if each.inputs * each.outputs]


def named_blocks(shape: Shape) -> dict[str, Block]:
    """Each kind of layer by its name in a layer benchmark. `layer` is the commonest, or an encoder's."""
    first, *others = (block for block, _ in block_counts(shape).most_common() if not block.is_decoder)
    names = {
        f"{'windowed_' * bool(block.window)}{'expert' if block.has_experts else 'dense'}_layer": block
        for block in others
    }
    return {"layer": first} | names | ({"decoder": _block(shape, is_decoder=True)} if shape.num_decoder_layers else {})
