"""Parameters and FLOPs, as sums over a model's operations."""

import functools
import itertools
from typing import NamedTuple

from meshsweep.spec.models.anatomy import RELATIVE_BUCKETS, image_tokens
from meshsweep.spec.models.block import Block
from meshsweep.spec.models.blocks import block_counts, blocks_of, mtp_blocks, norm_weights, stack_of
from meshsweep.spec.models.families import FAMILIES, anatomy_of
from meshsweep.spec.models.operations import Adapter, AttentionKernel, RankLoad, Scan, Weights, total_weights
from meshsweep.spec.models.shape import Shape


class TrainingMode(NamedTuple):
    """What changes a model's FLOPs besides its shape. The fields are those of `RankLoad`."""

    lora_rank: int = 0
    adapts_all: bool = True
    document_len: int = 0


PRETRAINING = TrainingMode()


class Totals(NamedTuple):
    """The parameters of a layer, the embedding or the output head, and its FLOPs for both passes over one sample."""

    weights: Weights
    flops: int  # with the causal mask ignored
    masked_flops: int = 0  # the part of `flops` that a causal mask hides
    adapters: int = 0  # LoRA's parameters

    @property
    def causal_flops(self) -> int:
        return self.flops - self.masked_flops


@functools.lru_cache(maxsize=4096)
def block_totals(block: Block, seq_len: int, decoder_seq_len: int = 0, mode: TrainingMode = PRETRAINING) -> Totals:
    tokens = (decoder_seq_len or seq_len) if block.is_decoder else seq_len
    load = RankLoad(tokens, tokens, seq_len, seq_len, **mode._asdict())
    operations = [each for part in block.operations(load) for each in part]
    kernels = (each for each in operations if isinstance(each, AttentionKernel | Scan))
    masked = sum(each.masked_share * (each.flops + each.backward_flops) for each in kernels)
    weights = total_weights(*(each.weights for each in operations))
    flops = sum(each.flops + each.backward_flops for each in operations)
    adapters = sum(each.parameters for each in operations if isinstance(each, Adapter))
    return Totals(weights, round(flops), round(masked), round(adapters))


def embedding_totals(shape: Shape, seq_len: int) -> Totals:
    hidden, positions = shape.hidden_size, anatomy_of(shape).positions
    learned = max(seq_len, shape.max_position_embeddings) * hidden if positions == "learned" else 0
    learned += stack_of(shape).embedding_weights if shape.layer_stack else 0
    if not FAMILIES[shape.family].reads_images:
        stacks = 2 if shape.num_decoder_layers else 1
        relative = stacks * RELATIVE_BUCKETS * shape.num_attention_heads if positions == "relative" else 0
        return Totals(Weights(shape.vocab_size * hidden + relative, learned), 0)
    has_token = shape.pooling == "class_token"
    # Pixels need no gradient, which saves a third.
    flops = 4 * shape.patch_values * hidden * (seq_len - has_token)
    return Totals(Weights(whole=(shape.patch_values + 1 + has_token) * hidden + learned), flops)


def head_totals(shape: Shape, seq_len: int) -> Totals:
    """The output head, with its matrix even where that is tied. Each depth of multi-token prediction reruns it."""
    matrix, norms = shape.hidden_size * shape.vocab_size, norm_weights(shape) * (2 if shape.num_decoder_layers else 1)
    if FAMILIES[shape.family].reads_images:
        return Totals(Weights(whole=matrix + shape.vocab_size + norms), 6 * matrix)
    beside = stack_of(shape).head_weights if shape.layer_stack else norms
    return Totals(Weights(matrix, beside), 6 * matrix * seq_len * (1 + shape.mtp_layers))


def _ends(shape: Shape, seq_len: int, decoder_seq_len: int) -> tuple[Totals, Totals]:
    last_len = (decoder_seq_len or seq_len) if shape.num_decoder_layers else seq_len
    return embedding_totals(shape, seq_len), head_totals(shape, last_len)


def _whole(shape: Shape, seq_len: int, decoder_seq_len: int, mode: TrainingMode = PRETRAINING) -> Totals:
    """The totals of the whole model, in which a tied head's matrix counts once."""
    embedding, head = _ends(shape, seq_len, decoder_seq_len)
    head = head._replace(weights=head.weights._replace(split=0)) if shape.tie_word_embeddings else head
    if mode.lora_rank:
        # Frozen weights get no gradients.
        embedding, head = embedding._replace(flops=embedding.flops // 2), head._replace(flops=head.flops * 2 // 3)
    blocks = block_counts(shape).items()
    counted = [(block_totals(block, seq_len, decoder_seq_len, mode), count) for block, count in blocks]
    counted += [(embedding, 1), (head, 1)]
    # As in transformers, the depths of multi-token prediction are no part of the model's parameters.
    counted += [(block_totals(block, seq_len, 0, mode)._replace(weights=Weights()), 1) for block in mtp_blocks(shape)]
    return Totals(
        total_weights(*(Weights(*(count * each for each in one.weights)) for one, count in counted)),
        sum(count * one.flops for one, count in counted),
        sum(count * one.masked_flops for one, count in counted),
        sum(count * one.adapters for one, count in counted),
    )


@functools.lru_cache(maxsize=4096)
def parameter_count(shape: Shape, seq_len: int = 0) -> int:
    """`seq_len` matters only where it outgrows a table of learned positions."""
    return sum(_whole(shape, seq_len or (image_tokens(shape) if shape.patch_size else 1), 0).weights)


@functools.lru_cache(maxsize=4096)
def active_parameter_count(shape: Shape, seq_len: int = 0) -> int:
    """The parameters without those of the experts that a token is not sent to."""
    idle = (
        _whole(shape, 1, 0).weights.routed // (shape.num_experts or 1) * (shape.num_experts - shape.num_experts_per_tok)
    )
    return parameter_count(shape, seq_len) - idle


@functools.lru_cache(maxsize=4096)
def adapter_count(shape: Shape, mode: TrainingMode) -> int:
    """The parameters that LoRA adds and trains."""
    return _whole(shape, 1, 0, mode).adapters


@functools.lru_cache(maxsize=4096)
def flops_per_token(
    shape: Shape, seq_len: int, causal: bool = False, decoder_seq_len: int = 0, mode: TrainingMode = PRETRAINING
) -> float:
    """Matrix FLOPs, forward and backward, without recomputation. `causal` counts only unmasked attention.

    With a decoder, a token is one of the encoder's, and carries its share of the decoder's work.
    """
    whole = _whole(shape, seq_len, decoder_seq_len, mode)
    return (whole.flops - causal * whole.masked_flops) / seq_len


def stage_layers(shape: Shape, seq_len: int, stages: int, decoder_seq_len: int = 0) -> list[range]:
    """The layers of each pipeline stage: at least one, and as even in FLOPs as the output head allows."""
    embedding, head = _ends(shape, seq_len, decoder_seq_len)
    costs = [block_totals(block, seq_len, decoder_seq_len).flops for block in blocks_of(shape)]
    costs[0] += embedding.flops
    # The head cannot leave the last stage, so a head that outweighs the rest sets no limit for the others.
    head_flops = head.flops + sum(block_totals(block, seq_len).flops for block in mtp_blocks(shape))

    def cut(limit: int) -> list[int]:
        # Filled from the end, since later stages hold fewer micro-batches of activations.
        ends, end = [], len(costs)
        for stage in reversed(range(stages)):
            ends.append(end)
            end -= 1
            load = costs[end] + (head_flops if stage == stages - 1 else 0)
            while end > stage and load + costs[end - 1] <= limit:
                end -= 1
                load += costs[end]
        return [end, *reversed(ends)]

    low, high = 0, sum(costs) + head_flops
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cut(middle)[0] == 0 else (middle + 1, high)
    return [range(start, end) for start, end in itertools.pairwise(cut(low))]
