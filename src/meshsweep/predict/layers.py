"""The layers of many runs as arrays: each kind of block, and how many of it the pipeline's ranks hold."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshsweep.spec.models.block import Block
from meshsweep.spec.models.blocks import block_counts, blocks_of, mtp_blocks
from meshsweep.spec.models.counts import block_totals
from meshsweep.spec.models.operations import Values, Weights
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.models.stages import Splitter


@dataclass(frozen=True)
class Layers:
    """The layers of one kind. A run whose model lacks the kind has none, and another model's sizes."""

    block: Block
    weights: Weights
    count: Values
    last_index: Values  # of the model's last layer of this kind
    on_rank: Values  # [ranks, runs], for the ranks of `Runs.rank`
    before_rank: Values  # likewise, on all the ranks before each


class Pipeline(NamedTuple):
    """The ranks that can hold the peak of memory or set the pace."""

    ranks: tuple[int, ...]  # the first, the next with the most weights, the last, and the one with the most FLOPs
    counts: tuple[Counter[str], ...]  # each one's layers, by kind
    earlier: tuple[Counter[str], ...]  # those of the ranks before each
    needs_slowest: bool  # whether none of the first three has as many FLOPs as the fourth


@functools.lru_cache(maxsize=4096)
def kinds_of(shape: Shape) -> dict[str, Block]:
    """The model's distinct blocks by name. Blocks of models that differ only in size share a name, and so stack."""
    kinds: dict[str, Block] = {}
    for block in (*block_counts(shape), *mtp_blocks(shape)[:1]):
        parts = (f"{type(part).__name__}({' '.join(part.projections())})" for part in block.parts)
        name = " ".join(["windowed" if block.window else "full", *parts, *["mixed"] * (block.streams > 1)])
        kinds[f"{name} {sum(other.startswith(name) for other in kinds)}"] = block
    return kinds


@functools.lru_cache(maxsize=4096)
def _kind_of_each_layer(shape: Shape) -> list[str]:
    names = {block: name for name, block in kinds_of(shape).items()}
    return [names[block] for block in (*blocks_of(shape), *mtp_blocks(shape))]


@functools.lru_cache(maxsize=65536)
def pipeline_of(
    splitter: Splitter, shape: Shape, seq_len: int, decoder_seq_len: int, pp: int, virtual: int, every_rank: bool
) -> Pipeline:
    stages, names, kinds = (
        splitter(shape, seq_len, pp * virtual, decoder_seq_len),
        _kind_of_each_layer(shape),
        kinds_of(shape),
    )
    counts = [Counter(names[index] for layers in stages[rank::pp] for index in layers) for rank in range(pp)]
    counts[-1].update(names[shape.total_layers :])
    totals = {name: block_totals(block, seq_len, decoder_seq_len) for name, block in kinds.items()}
    flops = [sum(count * totals[name].causal_flops for name, count in own.items()) for own in counts]

    def fullness(rank: int) -> tuple[float, int]:
        return sum(count * totals[name].weights.routed for name, count in counts[rank].items()), counts[rank].total()

    ranks: tuple[int, ...] = (0, max(range(1, pp), key=fullness, default=0), pp - 1)
    needs_slowest = all(flops[rank] < max(flops) for rank in ranks)
    # A table looks at the fourth rank if any of its runs needs that, which must change nothing for the others.
    ranks += (flops.index(max(flops)) if needs_slowest else 0,)
    ranks = tuple(range(pp)) if every_rank else ranks
    earlier = tuple(sum(counts[:rank], Counter[str]()) for rank in ranks)
    return Pipeline(ranks, tuple(counts[rank] for rank in ranks), earlier, needs_slowest)


def _remade(record: Any, fields: dict[str, Any]) -> Any:
    return type(record)(**fields)


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def stacked(records: Sequence[Any], index: Values) -> Any:
    """Merges records of one type into one, with an array where they differ. `index` has each run's record."""
    first = records[0]
    if dataclasses.is_dataclass(first):
        return _remade(first, {name: stacked([vars(each)[name] for each in records], index) for name in vars(first)})
    if isinstance(first, tuple):
        items = [stacked(column, index) for column in zip(*records, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    return float(first) if all(each == first for each in records) else np.array(records, float)[index]


def sliced(record: Any, chosen: Any) -> Any:
    """The record with each of its arrays cut down to the chosen runs."""
    if isinstance(record, np.ndarray):
        return record[..., chosen]
    if isinstance(record, float):
        return record
    if isinstance(record, dict):
        return {name: sliced(value, chosen) for name, value in record.items()}
    if isinstance(record, tuple):
        items = [sliced(item, chosen) for item in record]
        return type(record)(*items) if hasattr(record, "_fields") else tuple(items)
    if dataclasses.is_dataclass(record):
        kind: Any = type(record)
        return _remade(record, {name: sliced(getattr(record, name), chosen) for name in _field_names(kind)})
    return record


def layer_arrays(
    shapes: Sequence[Shape], shape_index: Values, pipelines: Sequence[Pipeline], pipeline_index: Values, ranks: int
) -> tuple[Values, dict[str, Layers]]:
    """The first `ranks` to look at, as [ranks, runs], and the layers by kind. The indexes have an element a run."""

    def of_ranks(rows: Sequence[Sequence[int]]) -> Values:
        return np.ascontiguousarray(np.array(rows, float)[:, :ranks].T[:, pipeline_index])

    layers = {}
    for name, example in {name: block for shape in shapes for name, block in kinds_of(shape).items()}.items():
        blocks = [kinds_of(shape).get(name, example) for shape in shapes]
        places = [[place for place, kind in enumerate(_kind_of_each_layer(shape)) if kind == name] for shape in shapes]
        layers[name] = Layers(
            stacked(blocks, shape_index),
            stacked([block_totals(block, 1, 1).weights for block in blocks], shape_index),
            stacked([len(own) for own in places], shape_index),
            stacked([max(own, default=-1) for own in places], shape_index),
            of_ranks([[counts[name] for counts in pipeline.counts] for pipeline in pipelines]),
            of_ranks([[counts[name] for counts in pipeline.earlier] for pipeline in pipelines]),
        )
    return of_ranks([pipeline.ranks for pipeline in pipelines]), layers
