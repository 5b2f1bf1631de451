"""Sets of time, as arrays of starts and ends."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Intervals:
    """Sorted intervals that do not overlap."""

    starts: Floats
    ends: Floats

    @staticmethod
    def merged(starts: Floats, ends: Floats) -> "Intervals":
        if not len(starts):
            return Intervals(starts, ends)
        # Sorting the two apart keeps the number of open intervals at every moment.
        starts, ends = np.sort(starts), np.sort(ends)
        gaps = starts[1:] > ends[:-1]
        return Intervals(starts[np.append(True, gaps)], ends[np.append(gaps, True)])

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.merged(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    @property
    def total(self) -> float:
        return float((self.ends - self.starts).sum())

    def holds(self, moments: Floats) -> NDArray[np.bool_]:
        if not len(self.starts):
            return np.zeros(len(moments), bool)
        before = np.searchsorted(self.starts, moments, side="right") - 1
        inside: NDArray[np.bool_] = (before >= 0) & (moments <= self.ends[before])
        return inside
