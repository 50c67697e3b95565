"""A set of byte offsets, as the runs that it is made of. Pure logic."""

from __future__ import annotations

from typing import Self, TypeAlias

import numpy as np
import numpy.typing as npt

Mask: TypeAlias = npt.NDArray[np.bool_]


class Runs:
    """``edges`` has the start and the end of each run, in order. It is never changed."""

    __slots__ = ("edges",)

    def __init__(self, edges: npt.NDArray[np.intp]) -> None:
        self.edges = edges

    @classmethod
    def of_range(cls, lo: int, hi: int) -> Self:
        return cls(np.array([lo, hi] if lo < hi else [], np.intp))

    @classmethod
    def of_mask(cls, mask: Mask) -> Self:
        return cls(np.flatnonzero(np.diff(mask, prepend=False, append=False)))

    def __bool__(self) -> bool:
        return bool(self.edges.size)

    def is_range(self, lo: int, hi: int) -> bool:
        return self.edges.size == 2 and self.edges.tolist() == [lo, hi]

    def part(self, lo: int, hi: int) -> Runs:
        """Return those from ``lo`` to ``hi``, counted from ``lo``."""
        if lo >= hi:
            return Runs.of_range(0, 0)
        first, last = self.edges.searchsorted(lo, "right"), self.edges.searchsorted(hi)
        # An odd number of edges before a place means that it lies inside a run.
        start, end = np.full(first % 2, lo), np.full(last % 2, hi)
        return Runs(np.concatenate([start, self.edges[first:last], end]) - lo)

    def replaced(self, lo: int, hi: int, new: Runs) -> Runs:
        """Return these with ``new``, which counts from ``lo``, in the place of `part`."""
        last = int(self.edges[-1]) if self else 0
        parts = [self.part(0, lo).edges, new.edges + lo, self.part(hi, last).edges + hi]
        edges = np.concatenate(parts)
        joints = np.flatnonzero(edges[1:] == edges[:-1])  # Two runs meet at each of these.
        return Runs(np.delete(edges, np.concatenate([joints, joints + 1])))

    def mask(self, nbytes: int) -> Mask:
        lengths = np.diff(self.edges, prepend=0, append=nbytes)
        return np.repeat(np.arange(lengths.size) % 2 == 1, lengths)
