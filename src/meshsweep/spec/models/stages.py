"""The ways in which trainers share out layers among pipeline stages."""

import itertools
from collections.abc import Callable, Iterable
from typing import Literal

from meshsweep.spec.models.counts import stage_layers
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.sequence import even_parts

# From a shape, its sequence length, the number of stages and the decoder's length, to the layers of each stage.
Splitter = Callable[[Shape, int, int, int], list[range]]
StageSplit = Literal["flops", "even", "with_ends", "megatron", "nanotron"]


def _ranges(counts: Iterable[int]) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])]


def _even(shape: Shape, seq_len: int, stages: int, decoder_seq_len: int) -> list[range]:
    return _ranges(even_parts(shape.total_layers, stages))


def _by_flops(shape: Shape, seq_len: int, stages: int, decoder_seq_len: int) -> list[range]:
    layers = shape.total_layers
    if stages <= layers:
        return stage_layers(shape, seq_len, stages, decoder_seq_len)
    # The head gets a stage of its own, and then the embedding.
    return _ranges([0] * (stages - layers - 1) + [1] * layers + [0])


def _with_ends(shape: Shape, seq_len: int, stages: int, decoder_seq_len: int) -> list[range]:
    """The embedding and the head count as a layer each."""
    counts = even_parts(shape.total_layers + 2, stages)
    counts[0] -= 1
    counts[-1] -= 1
    return _ranges(counts)


def _megatron(shape: Shape, seq_len: int, stages: int, decoder_seq_len: int) -> list[range]:
    is_uneven = shape.total_layers % stages or shape.layer_stack or shape.mtp_layers
    return (_by_flops if is_uneven else _even)(shape, seq_len, stages, decoder_seq_len)


def _nanotron(shape: Shape, seq_len: int, stages: int, decoder_seq_len: int) -> list[range]:
    """A stage ends with the layer that takes the running cost past its share. The cost ignores attention."""
    layer = 4 * shape.num_attention_heads * shape.head_dim + 3 * shape.intermediate_size
    total = shape.total_layers * layer + shape.vocab_size
    ends = [0]
    for stage in range(1, stages):
        ends.append(min(shape.total_layers, max(ends[-1] + 1, total * stage // (stages * layer) + 1)))
    return [range(start, end) for start, end in itertools.pairwise([*ends, shape.total_layers])]


SPLITTERS: dict[StageSplit, Splitter] = {
    "flops": _by_flops,
    "even": _even,
    "with_ends": _with_ends,
    "megatron": _megatron,
    "nanotron": _nanotron,
}
