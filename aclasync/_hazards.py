"""Which commands conflict, and which bytes are invalid, by byte range. Pure logic."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from operator import itemgetter

from ._command import DONE, Command, Failure

_SLACK = 32  # entries that may be added before finished commands are first swept out


class Hazards:
    """The last writer, and the readers since, of each stretch of one allocation.

    Stretch ``i`` runs from ``starts[i]`` to the next start. Finished commands are ignored when
    they are met, and swept out whenever the table has doubled.
    """

    __slots__ = ("_budget", "_readers", "_size", "_starts", "_writers", "coarse")

    def __init__(self, size: int, *, coarse: bool = False) -> None:
        self._size = size
        self.coarse = coarse  # every use counts as one of the whole allocation
        self.clear()

    def clear(self) -> None:
        self._starts = [0]
        self._writers: list[Command | None] = [None]
        self._readers: list[list[Command]] = [[]]
        self._budget = _SLACK

    def add(self, command: Command, lo: int, hi: int, writes: int, found: list[Command]) -> None:
        """Record a use of bytes ``lo`` to ``hi``, and append to ``found`` what it must follow.

        A writer always follows the previous writer directly, even with readers in between, so
        that any reader can be withdrawn without a change to the other commands' edges.
        """
        if lo == hi:
            return
        if self._budget < 0:
            self._sweep()
        writers, readers = self._writers, self._readers
        if hi - lo == self._size or self.coarse:
            first, end = 0, len(writers)
        else:
            first, end = self._cut(lo), self._cut(hi)
        index = first
        while index < end:
            writer = writers[index]
            if writer is not None and writer.state < DONE and writer is not command:
                found.append(writer)
            earlier = readers[index]
            if not writes:
                earlier.append(command)
                self._budget -= 1
            elif earlier:
                found += [r for r in earlier if r.state < DONE and r is not command]
                earlier.clear()
            index += 1
        if writes:
            writers[first] = command
            if end - first > 1:
                rest = slice(first + 1, end)
                del self._starts[rest], writers[rest], readers[rest]

    def sweep_soon(self) -> None:
        self._budget = -1

    def _cut(self, at: int) -> int:
        """Make a stretch start at byte ``at``, and return its index."""
        starts = self._starts
        index = bisect_left(starts, at)
        if at < self._size and (index == len(starts) or starts[index] != at):
            starts.insert(index, at)
            self._writers.insert(index, self._writers[index - 1])
            self._readers.insert(index, self._readers[index - 1].copy())
            self._budget -= 1
        return index

    def _sweep(self) -> None:
        starts: list[int] = []
        writers: list[Command | None] = []
        readers: list[list[Command]] = []
        for start, writer, earlier in zip(self._starts, self._writers, self._readers, strict=True):
            live_writer = writer if writer is not None and writer.state < DONE else None
            live_readers = [r for r in earlier if r.state < DONE]
            if not starts or writers[-1] is not live_writer or readers[-1] != live_readers:
                starts.append(start)
                writers.append(live_writer)
                readers.append(live_readers)
        self._starts, self._writers, self._readers = starts, writers, readers
        self._budget = _SLACK + len(starts) + sum(map(len, readers))


class Spoilage(list[tuple[int, int, Failure]]):
    """The ranges of one allocation that failed commands left invalid: sorted and disjoint."""

    __slots__ = ()

    def _overlapping(self, lo: int, hi: int) -> slice:
        if lo == hi:
            return slice(0, 0)
        return slice(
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
        self[span] = ranges
