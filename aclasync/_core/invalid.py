"""The bytes of an allocation that failed calls have left invalid."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from operator import itemgetter

from .ledger import Failure


class InvalidRanges(list[tuple[int, int, Failure]]):
    """Sorted and disjoint ranges, each with its cause."""

    __slots__ = ()

    def _overlapping(self, lo: int, hi: int) -> range:
        if lo == hi:
            return range(0)
        return range(
            bisect_right(self, lo, key=itemgetter(1)), bisect_left(self, hi, key=itemgetter(0))
        )

    def cause(self, lo: int, hi: int) -> Failure | None:
        """Return why some byte from ``lo`` to ``hi`` is invalid, if one is."""
        span = self._overlapping(lo, hi)
        return self[span.start][2] if span.start < span.stop else None

    def mark(self, lo: int, hi: int, failure: Failure | None) -> None:
        """Make the bytes invalid because of ``failure``, or valid if that is ``None``."""
        span = self._overlapping(lo, hi)
        ranges = [(lo, hi, failure)] if failure is not None and lo < hi else []
        if span.start < span.stop:
            first, last = self[span.start], self[span.stop - 1]
            if first[0] < lo:
                ranges.insert(0, (first[0], lo, first[2]))
            if hi < last[1]:
                ranges.append((hi, last[1], last[2]))
        self[span.start : span.stop] = ranges
