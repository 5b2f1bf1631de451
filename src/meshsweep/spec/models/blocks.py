"""A model's layers as an ordered list of blocks, each made of parts."""

import functools
from collections import Counter
from dataclasses import replace

from meshsweep.spec.models.block import Block
from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.models.parts import Part
from meshsweep.spec.models.parts.attention import Attention, CrossAttention
from meshsweep.spec.models.parts.base import Projection
from meshsweep.spec.models.parts.experts import Experts
from meshsweep.spec.models.parts.feed_forward import FeedForward
from meshsweep.spec.models.parts.latent_attention import LatentAttention
from meshsweep.spec.models.parts.next_token import NextToken
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.models.stack import Stack, stack_in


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


def stack_of(shape: Shape) -> Stack:
    return stack_in(shape.layer_stack, shape.hidden_size) if shape.layer_stack else Stack(blocks_of(shape))


@functools.lru_cache(maxsize=4096)
def blocks_of(shape: Shape) -> tuple[Block, ...]:
    """A block for each layer. The lists of layers in `Constants` play no part in the order."""
    if shape.layer_stack:
        return stack_of(shape).blocks
    kinds = [(shape.is_windowed(index), shape.has_experts(index)) for index in range(shape.num_hidden_layers)]
    kinds_and_decoders = [*((*kind, False) for kind in kinds), *[(False, False, True)] * shape.num_decoder_layers]
    blocks = {kind: _block(shape, *kind) for kind in set(kinds_and_decoders)}
    return tuple(map(blocks.__getitem__, kinds_and_decoders))


@functools.lru_cache(maxsize=4096)
def mtp_blocks(shape: Shape) -> tuple[Block, ...]:
    """A block for each depth of multi-token prediction, modelled on the last layer.

    Where that layer has only one part, the block takes the last attention and the last feed-forward.
    """
    if not shape.mtp_layers:
        return ()
    last, parts = blocks_of(shape)[-1], [part for block in blocks_of(shape) for part in block.parts]
    if len(last.parts) == 1:
        attention = [part for part in parts if isinstance(part, Attention)][-1:]
        last = replace(last, parts=(*attention, *[part for part in parts if not part.is_mixer][-1:]) or last.parts)
    return (replace(last, parts=(NextToken(shape.hidden_size), *last.parts)),) * shape.mtp_layers


@functools.lru_cache(maxsize=4096)
def block_counts(shape: Shape) -> Counter[Block]:
    """The number of layers of each kind. A uniform model is counted without listing its layers."""
    if shape.sliding_window or shape.num_experts or shape.layer_stack:
        return Counter(blocks_of(shape))
    decoders = {_block(shape, is_decoder=True): shape.num_decoder_layers} if shape.num_decoder_layers else {}
    return Counter({_block(shape): shape.num_hidden_layers, **decoders})


def dense_projections(shape: Shape) -> list[Projection]:
    """The projections that every token passes through, without the routers."""
    parts = parts_of(shape)
    dense = (part.shared if isinstance(part, Experts) else part for part in parts)
    return [each for part in dense for each in part.projections().values() if each.inputs * each.outputs]


def named_blocks(shape: Shape) -> dict[str, Block]:
    """Each kind of layer by its name in a layer benchmark. `layer` is the commonest, or an encoder's."""
    if shape.layer_stack:
        return {
            "_".join([*(type(part).__name__ for part in block.parts), str(number)]): block
            for number, block in enumerate(block_counts(shape), 1)
        }
    first, *others = (block for block, _ in block_counts(shape).most_common() if not block.is_decoder)
    names = {
        f"{'windowed_' * bool(block.window)}{'expert' if block.has_experts else 'dense'}_layer": block
        for block in others
    }
    return {"layer": first} | names | ({"decoder": _block(shape, is_decoder=True)} if shape.num_decoder_layers else {})


def parts_of(shape: Shape) -> list[Part]:
    """The parts of each distinct block."""
    return [part for block in block_counts(shape) for part in block.parts]
