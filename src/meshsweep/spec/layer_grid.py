"""The points of a layer benchmark, and the rows that it writes."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshsweep.spec.layout import Recompute
from meshsweep.spec.models.blocks import named_blocks
from meshsweep.spec.models.counts import block_totals, head_totals
from meshsweep.spec.run import Row, Run

POINT_COLUMNS: dict[str, type] = {
    **{"part": str, "tp": int, "recompute": str, "micro_batch_size": int, "seq_len": int, "decoder_seq_len": int},
    **{"status": str, "layers": int},
    **dict.fromkeys(("forward_ms", "backward_ms", "forward_spread", "backward_spread"), float),
    **dict.fromkeys(("stored_mib", "peak_mib", "parameter_mib", "measuring_s"), float),
    "evidence": str,
}


class Point(NamedTuple):
    part: str  # one of `named_blocks`, embedding, head, or optimizer for the update of one layer
    tp: int
    recompute: str
    micro_batch_size: int
    seq_len: int
    decoder_seq_len: int

    @staticmethod
    def of(row: Row) -> "Point":
        return Point(*(row[name] for name in Point._fields))

    def is_at_least(self, other: "Point") -> bool:
        return self[:3] == other[:3] and all(size >= theirs for size, theirs in zip(self[3:], other[3:], strict=True))


@dataclass(frozen=True)
class LayerGrid:
    """One tensor-parallel degree. The run's dp is the number of groups that work side by side."""

    run: Run
    micro_batch_sizes: tuple[int, ...]
    seq_lens: tuple[int, ...]
    decoder_seq_lens: tuple[int, ...]
    recomputes: tuple[Recompute, ...]
    layers: int
    iterations: int
    folder: str  # where its rows are kept across attempts, relative to the job's folder
    timed_s: float = 0.5

    def points(self) -> list[Point]:
        tp, decoded = self.run.layout.tp, self.decoder_seq_lens or (0,)
        # The lengths that a part does not depend on are 0.
        grids: dict[str, tuple[Iterable[str], Iterable[int], Iterable[int]]] = {
            **{
                name: (self.recomputes, self.seq_lens, (0,))
                for name in named_blocks(self.run.shape)
                if name != "decoder"
            },
            "decoder": (self.recomputes, self.seq_lens, self.decoder_seq_lens),
            "embedding": (("none",), self.seq_lens, (0,)),
            "head": (("none",), (0,) if self.decoder_seq_lens else self.seq_lens, decoded),
        }
        points = [
            Point(part, tp, recompute, size, length, decoder_length)
            for part, (recomputes, lengths, decoder_lengths) in grids.items()
            for recompute, size, length, decoder_length in itertools.product(
                recomputes, self.micro_batch_sizes, lengths, decoder_lengths
            )
        ]
        return [Point("optimizer", tp, "none", 0, 0, 0), *points]

    def run_at(self, point: Point) -> Run:
        recompute: Recompute = point.recompute  # type: ignore[assignment]
        layout = replace(self.run.layout, micro_batch_size=point.micro_batch_size or 1, recompute=recompute)
        decoder_seq_len = point.decoder_seq_len or min(self.decoder_seq_lens, default=0)
        return replace(
            self.run, layout=layout, seq_len=point.seq_len or min(self.seq_lens), decoder_seq_len=decoder_seq_len
        )

    def _cost(self, point: Point) -> float:
        run = self.run_at(point)
        if point.part == "head":
            return head_totals(run.shape, run.decoder_seq_len or run.seq_len).flops * point.micro_batch_size
        share = {"embedding": 0.1}.get(point.part, self.layers * (4 / 3 if point.recompute == "full" else 1))
        kinds = named_blocks(run.shape)
        return (
            block_totals(kinds.get(point.part, kinds["layer"]), run.seq_len, run.decoder_seq_len).flops
            * point.micro_batch_size
            * share
        )

    def share_of(self, group: int) -> list[Point]:
        """The points of one group, cheapest first. They are dealt out, costliest first, to the least loaded group."""
        loads, share = [0.0] * self.run.layout.dp, []
        points = sorted(self.points(), key=self._cost, reverse=True)
        # Every point also has a fixed cost, which is about that of a middling one.
        fixed = self._cost(points[len(points) // 2])
        for point in points:
            taker = loads.index(min(loads))
            loads[taker] += fixed + self._cost(point)
            share += [point] if taker == group else []
        return sorted(share, key=lambda point: (self._cost(point), point))
