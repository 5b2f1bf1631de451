"""The transfers of tensor parallelism, as a projection needs them before or after its matrix multiply.

Between two projections, tokens lie in the order in which the collective delivers them. Tensor names end in n for those
rows, and in f for a projection's own width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from meshsweep.spec.layout import TP_OVERLAP_PIECES
from meshsweep.worker.devices import collectives

# Fills the given rows of a product.
Multiply = Callable[[slice], object]
# Waits for a transfer, and gives its result.
Pending = Callable[[], torch.Tensor]


def padded(x_bsd: torch.Tensor, length: int) -> torch.Tensor:
    return x_bsd if x_bsd.shape[1] == length else functional.pad(x_bsd, (0, 0, 0, length - x_bsd.shape[1]))


def _equal_slices(rows: int, count: int) -> list[slice]:
    return [slice(start, start + rows // count) for start in range(0, rows, rows // count)]


def _wait_for(works: Sequence[Any]) -> None:
    for work in filter(None, works):
        work.wait()


class Exchange:
    """The transfers around a projection. This base class is for no tensor parallelism, and sends nothing."""

    def gather(self, x_bsd: torch.Tensor) -> tuple[torch.Tensor, Iterator[slice]]:
        """All tokens of the residual stream, and their rows as they arrive."""
        return x_bsd.flatten(0, 1), iter([slice(None)])

    def sum(self, product_nd: torch.Tensor, multiply: Multiply, batch: int) -> Pending:
        """Fills the product by `multiply`, and sums it over the ranks into this rank's part of the residual stream."""
        multiply(slice(None))
        return lambda: product_nd.unflatten(0, (batch, -1))

    def to_sequences(self, x_nf: torch.Tensor, batch: int) -> torch.Tensor:
        return x_nf.unflatten(0, (batch, -1))

    def to_rows(self, x_bsf: torch.Tensor) -> torch.Tensor:
        return x_bsf.flatten(0, 1)


@dataclass(frozen=True)
class AllReduce(Exchange):
    """Every rank holds the whole residual stream."""

    group: Any
    overlaps: bool

    def sum(self, product_nd: torch.Tensor, multiply: Multiply, batch: int) -> Pending:
        works = []
        for rows in _equal_slices(len(product_nd), math.gcd(len(product_nd), TP_OVERLAP_PIECES**self.overlaps)):
            multiply(rows)
            works.append(dist.all_reduce(product_nd[rows], group=self.group, async_op=self.overlaps))

        def finish() -> torch.Tensor:
            _wait_for(works)
            return product_nd.unflatten(0, (batch, -1))

        return finish


@dataclass(frozen=True)
class SequenceParallel(Exchange):
    """Each rank holds a part of every sequence. Rows are ordered by piece, then by rank, then by sample."""

    group: Any
    overlaps: bool
    ranks: int
    length: int
    local_length: int
    needs_order: bool  # attention does, and a feed-forward layer takes its tokens in any order

    @property
    def _padded_length(self) -> int:
        return -(-self.length // self.ranks)

    def _pieces(self, batch: int) -> int:
        return math.gcd(batch * self._padded_length, TP_OVERLAP_PIECES**self.overlaps)

    def gather(self, x_bsd: torch.Tensor) -> tuple[torch.Tensor, Iterator[slice]]:
        local_nd = padded(x_bsd, self._padded_length).flatten(0, 1).contiguous()
        whole_nd = local_nd.new_empty(self.ranks * len(local_nd), local_nd.shape[1])
        pieces = _equal_slices(len(whole_nd), self._pieces(len(x_bsd)))
        works = [
            collectives.all_gather(whole_nd[rows], sent, group=self.group, async_op=self.overlaps)
            for rows, sent in zip(pieces, local_nd.chunk(len(pieces)), strict=True)
        ]

        def arrivals() -> Iterator[slice]:
            for rows in pieces:
                _wait_for([works.pop(0)])
                yield rows

        return whole_nd, arrivals()

    def sum(self, product_nd: torch.Tensor, multiply: Multiply, batch: int) -> Pending:
        local_nd = product_nd.new_empty(len(product_nd) // self.ranks, product_nd.shape[1])
        pieces, works = _equal_slices(len(product_nd), self._pieces(batch)), []
        for rows, received in zip(pieces, local_nd.chunk(len(pieces)), strict=True):
            multiply(rows)
            works.append(
                collectives.reduce_scatter(received, product_nd[rows], group=self.group, async_op=self.overlaps)
            )

        def finish() -> torch.Tensor:
            _wait_for(works)
            return local_nd.unflatten(0, (batch, -1))[:, : self.local_length].contiguous()

        return finish

    def to_sequences(self, x_nf: torch.Tensor, batch: int) -> torch.Tensor:
        if not self.needs_order:
            return super().to_sequences(x_nf, batch)
        by_rank = x_nf.unflatten(0, (self._pieces(batch), self.ranks, -1)).transpose(0, 1)
        by_sample = by_rank.reshape(self.ranks, batch, self._padded_length, -1).transpose(0, 1)
        return by_sample.flatten(1, 2)[:, : self.length]

    def to_rows(self, x_bsf: torch.Tensor) -> torch.Tensor:
        if not self.needs_order:
            return super().to_rows(x_bsf)
        by_rank = padded(x_bsf, self.ranks * self._padded_length).unflatten(1, (self.ranks, -1)).transpose(0, 1)
        by_piece = by_rank.reshape(self.ranks, self._pieces(len(x_bsf)), -1, x_bsf.shape[2]).transpose(0, 1)
        return by_piece.flatten(0, 2)
