"""The one formula for parameters and FLOPs."""

import heapq
import itertools

from meshsweep.spec.model import Shape


def _layer_matrix_parameters(shape: Shape) -> int:
    attention = 2 * shape.hidden_size * shape.head_dim * (shape.num_attention_heads + shape.num_key_value_heads)
    return attention + 3 * shape.hidden_size * shape.intermediate_size


def parameter_count(shape: Shape) -> int:
    layer = _layer_matrix_parameters(shape) + 2 * shape.hidden_size
    embeddings = shape.vocab_size * shape.hidden_size * (1 if shape.tie_word_embeddings else 2)
    return shape.num_hidden_layers * layer + embeddings + shape.hidden_size


def _layer_flops_per_token(shape: Shape, seq_len: int, causal: bool = False) -> int:
    # A weight costs 2 FLOPs forward and 4 backward. Attention is two more products, each as wide as the sequence.
    attention = 12 * shape.num_attention_heads * shape.head_dim * seq_len
    return 6 * _layer_matrix_parameters(shape) + (attention // 2 if causal else attention)


def _head_flops_per_token(shape: Shape) -> int:
    return 6 * shape.hidden_size * shape.vocab_size


def flops_per_token(shape: Shape, seq_len: int, causal: bool = False) -> int:
    """Matrix FLOPs, forward and backward, without recomputation. `causal` counts only unmasked attention."""
    return shape.num_hidden_layers * _layer_flops_per_token(shape, seq_len, causal) + _head_flops_per_token(shape)


def stage_layers(shape: Shape, seq_len: int, stages: int) -> list[range]:
    """The layers of each pipeline stage: at least one, and as even in FLOPs as the output head allows."""
    layer_flops = _layer_flops_per_token(shape, seq_len)
    counts = [1] * stages
    # Ties go to later stages, which hold fewer micro-batches of activations.
    loads = [(layer_flops + (stage == stages - 1) * _head_flops_per_token(shape), -stage) for stage in range(stages)]
    heapq.heapify(loads)
    for _ in range(shape.num_hidden_layers - stages):
        flops, negated_stage = loads[0]
        counts[-negated_stage] += 1
        heapq.heapreplace(loads, (flops + layer_flops, negated_stage))
    return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
