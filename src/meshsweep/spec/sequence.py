"""Which tokens of a sample each rank holds. No length has to divide evenly."""

import itertools
from dataclasses import dataclass

from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.run import Run


def even_parts(length: int, count: int) -> list[int]:
    return [length // count + (index < length % count) for index in range(count)]


def chunk_of(length: int, count: int, index: int) -> slice:
    """One of `count` chunks as DTensor cuts them: equal parts, and a smaller last one."""
    size = -(-length // count)
    return slice(min(length, index * size), min(length, (index + 1) * size))


@dataclass(frozen=True)
class SequenceSplit:
    """The ring cuts a sample first, and each Ulysses group then cuts its own share."""

    seq_len: int
    ring: int
    ulysses: int
    is_causal: bool

    @staticmethod
    def of(run: Run) -> "SequenceSplit":
        ulysses = run.layout.ulysses_ranks(run.shape)
        return SequenceSplit(run.seq_len, run.layout.cp // ulysses, ulysses, anatomy_of(run.shape).is_causal)

    def ring_share(self, ring_rank: int) -> list[range]:
        """A ring rank's positions. Under a causal mask it gets an early and a late piece, to balance the work."""
        is_folded = self.is_causal and self.ring > 1
        ends = [0, *itertools.accumulate(even_parts(self.seq_len, self.ring * (2 if is_folded else 1)))]
        pieces = [range(start, end) for start, end in itertools.pairwise(ends)]
        return [pieces[ring_rank], pieces[-1 - ring_rank]] if is_folded else [pieces[ring_rank]]

    def ulysses_lengths(self, ring_rank: int) -> list[int]:
        return even_parts(sum(map(len, self.ring_share(ring_rank))), self.ulysses)

    def length(self, cp_rank: int) -> int:
        ring_rank, ulysses_rank = divmod(cp_rank, self.ulysses)
        return self.ulysses_lengths(ring_rank)[ulysses_rank]


FUSED_PIECES = 16
LEAST_FUSED_PIECES = 4
# Each piece reads and writes the head's whole fp32 gradient. With this many tokens, its multiply hides that.
FUSED_PIECE_TOKENS = 2048


def fused_loss_pieces(tokens: int) -> int:
    return min(FUSED_PIECES, max(LEAST_FUSED_PIECES, tokens // FUSED_PIECE_TOKENS))
