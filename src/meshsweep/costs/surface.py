"""Interpolating one part's measurements over micro-batch and sequence lengths."""

from collections.abc import Sequence

import numpy as np
import scipy

from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Row

QUANTITIES = ("forward_ms", "backward_ms", "stored_mib", "peak_mib")
SIZES = ("micro_batch_size", "seq_len", "decoder_seq_len")
STANDINGS = np.array(["measured range", "outside the measured range", "at the out-of-memory frontier", "out of memory"])
INSIDE, OUTSIDE, FRONTIER, OUT_OF_MEMORY = range(4)


def _terms(batch: Values, seq: Values, decoded: Values) -> list[Values]:
    """A cost is a constant, plus shares for each token and for each pair of tokens."""
    tokens = batch * seq
    terms = [np.ones_like(tokens), tokens, tokens * seq, seq, seq * seq]
    decoded_tokens = batch * decoded
    return (
        [*terms, decoded_tokens, decoded_tokens * decoded, decoded_tokens * seq, decoded * decoded]
        if decoded.any()
        else terms
    )


class Surface:
    """A fitted polynomial in the sizes, times an interpolated ratio that makes it exact at the measured points."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._axes = [np.unique([row[size] for row in rows]).astype(float) for size in SIZES]
        completed = [row for row in rows if row["status"] == "completed"]
        self.parameter_mib = completed[0]["parameter_mib"] if completed else np.nan
        self._fits, self._too_large = (np.zeros([len(axis) for axis in self._axes], bool) for _ in range(2))
        for row in rows:
            place = self._place(row)
            self._fits[tuple(slice(index + 1) for index in place)] |= row["status"] == "completed"
            self._too_large[tuple(slice(index, None) for index in place)] |= row["status"] == "oom"
        self._too_large &= ~self._fits
        self._forms = {name: self._fit(completed, name) for name in QUANTITIES} if completed else {}

    def _place(self, row: Row) -> tuple[int, ...]:
        return tuple(int(np.searchsorted(axis, row[size])) for axis, size in zip(self._axes, SIZES, strict=True))

    def _fit(self, rows: Sequence[Row], name: str) -> tuple[Values, Values]:
        values = np.maximum([row[name] for row in rows], 1e-9)
        terms = np.stack(_terms(*(np.array([row[size] for row in rows], float) for size in SIZES)), 1)
        relative = terms / values[:, None]
        scales = np.maximum(relative.max(0), 1e-300)
        weights = scipy.optimize.nnls(relative / scales, np.ones(len(rows)), maxiter=1000)[0] / scales
        misses = np.full(self._fits.shape, np.nan)
        misses[tuple(np.array([self._place(row) for row in rows]).T)] = values / (terms @ weights)
        # A point without a measurement borrows its neighbour's miss, and so cannot spoil it.
        nearest = scipy.ndimage.distance_transform_edt(np.isnan(misses), return_distances=False, return_indices=True)
        return weights, misses[tuple(nearest)]

    def __call__(self, *sizes: Values) -> dict[str, Values]:
        """The quantities, which are NaN where memory runs out, and `standing`, which indexes `STANDINGS`."""
        sizes = tuple(size if axis[-1] else np.zeros_like(size) for size, axis in zip(sizes, self._axes, strict=True))
        places = [
            np.interp(np.log(size), np.log(axis), np.arange(len(axis))) if len(axis) > 1 else np.zeros_like(size)
            for size, axis in zip(sizes, self._axes, strict=True)
        ]
        is_below, is_above = (
            np.any([beyond(size, axis[end]) for size, axis in zip(sizes, self._axes, strict=True)], 0)
            for beyond, end in ((np.less, 0), (np.greater, -1))
        )
        floor, ceiling = (
            tuple(rounded(place + nudge).astype(int) for place in places)
            for rounded, nudge in ((np.floor, 1e-9), (np.ceil, -1e-9))
        )
        standing = np.where(self._fits[ceiling], INSIDE, np.where(self._too_large[ceiling], FRONTIER, OUTSIDE))
        standing[is_below | is_above] = OUTSIDE
        standing[self._too_large[floor] & ~is_below] = OUT_OF_MEMORY
        found = {name: np.full(len(standing), np.nan) for name in QUANTITIES}
        terms, varying = _terms(*sizes), [index for index, axis in enumerate(self._axes) if len(axis) > 1]
        for name, (weights, misses) in self._forms.items():
            miss = (
                scipy.ndimage.map_coordinates(misses.squeeze(), [places[i] for i in varying], order=1, mode="nearest")
                if varying
                else misses.item()
            )
            value = sum(weight * term for weight, term in zip(weights, terms, strict=False) if weight) * miss
            found[name] = np.where(standing == OUT_OF_MEMORY, np.nan, value)
        return found | {"standing": standing}
