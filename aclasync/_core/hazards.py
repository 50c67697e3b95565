"""Which commands conflict, by byte range."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from .command import Allocation, Command, Join
from .graph import stand_ins, still_ahead
from .states import SUBMITTED

_SLACK = 32  # This many entries may be added before old commands are first swept out.
MANY = 16  # More commands than this are followed through a join, and more parts split a stretch.


class Folder(Protocol):
    """Makes joins. The order is one."""

    def fold(self, join: Join, members: list[Command], newcomer: Command | None) -> list[Command]:
        """Return what to follow in the place of ``members``."""


class _Stretch:
    """The uses of the bytes from ``lo`` to ``hi``, since the last command that wrote them all.

    Uses of only some of the bytes are listed in ``parts``. When those grow many, the stretch is
    split, and its ``halves`` have them instead.
    """

    __slots__ = ("depth", "halves", "hi", "lo", "parts", "readers", "summaries", "writer")

    def __init__(self, lo: int, hi: int, depth: int = 0) -> None:
        self.depth = depth
        self.lo = lo
        self.hi = hi
        self.writer: Command | None = None
        self.readers: list[Command] = []
        self.parts: list[tuple[int, int, bool, Command]] | None = None
        self.halves: tuple[_Stretch, _Stretch] | None = None
        # What a reader (False) and a writer (True) of all the bytes must follow in the halves.
        self.summaries: dict[bool, list[Command]] | None = None

    def enter(
        self,
        command: Command,
        lo: int,
        hi: int,
        writes: bool,
        found: list[Command],
        table: Hazards,
        folder: Folder,
    ) -> None:
        """Record a use that overlaps this stretch, and append to ``found`` what it must follow."""
        if self.writer is not None:
            found.append(self.writer)
        if writes and self.readers:
            found += self._readers(command, table, folder)
        if lo <= self.lo and self.hi <= hi:
            if self.parts or self.halves:
                found += self._below(writes, command, table, folder)
            if writes:
                self.writer = command
                self.readers.clear()
                self.parts = self.halves = self.summaries = None
            else:
                self.readers.append(command)
        elif self.halves is not None:
            self.summaries = None
            for half in self.halves:
                if half.lo < hi and lo < half.hi:
                    half.enter(command, lo, hi, writes, found, table, folder)
        else:
            lo, hi = max(lo, self.lo), min(hi, self.hi)
            parts = []
            for part in self.parts or ():
                if part[0] < hi and lo < part[1] and (writes or part[2]):
                    found.append(part[3])
                    if writes and lo <= part[0] and part[1] <= hi:
                        continue  # Whoever conflicts with that use conflicts with this one too.
                parts.append(part)
            parts.append((lo, hi, writes, command))
            self.parts = parts
            if len(parts) > MANY:
                self._split([part for part in parts if _counts(part[3])])

    def _readers(self, newcomer: Command, table: Hazards, folder: Folder) -> list[Command]:
        if len(self.readers) > MANY:
            join = Join((table.allocation, self.lo, self.hi, True), of_readers=True)
            self.readers = folder.fold(
                join, [r for r in self.readers if r.state < SUBMITTED], newcomer
            )
        return self.readers

    def _below(
        self, writes: bool, newcomer: Command, table: Hazards, folder: Folder
    ) -> list[Command]:
        """Return what a use of all the bytes must follow among the uses of only some."""
        if self.halves is None:
            return [command for _, _, wrote, command in self.parts or () if writes or wrote]
        summaries = self.summaries = self.summaries or {}
        if writes not in summaries:
            members: list[Command] = []
            for half in self.halves:
                members += [half.writer] if half.writer is not None else []
                members += half._readers(newcomer, table, folder) if writes else []
                members += half._below(writes, newcomer, table, folder)
            join = Join((table.allocation, self.lo, self.hi, writes))
            summaries[writes] = folder.fold(join, members, newcomer)
        return summaries[writes]

    def writers(self, lo: int, hi: int) -> Iterator[Command]:
        """Yield the last writers of these bytes, whether or not they have ended."""
        if self.lo < hi and lo < self.hi:
            yield from [self.writer] if self.writer is not None else []
            yield from [c for a, b, wrote, c in self.parts or () if wrote and a < hi and lo < b]
            for half in self.halves or ():
                yield from half.writers(lo, hi)

    def _split(self, parts: list[tuple[int, int, bool, Command]]) -> None:
        self.parts = parts
        if len(parts) <= MANY // 2:
            return
        # A cut where a use ends lets later uses of that view cover a stretch. Every third cut is
        # in the middle, or uses that move along the allocation would make the tree a list.
        cut = middle = (self.lo + self.hi) // 2
        if self.depth % 3 != 2:
            ends = [end for part in parts for end in part[:2] if self.lo < end < self.hi]
            cut = min(ends, key=lambda end: abs(end - middle))
        depth = self.depth + 1
        self.parts = None
        self.halves = (_Stretch(self.lo, cut, depth), _Stretch(cut, self.hi, depth))
        for half in self.halves:
            half.parts = [
                (max(lo, half.lo), min(hi, half.hi), writes, command)
                for lo, hi, writes, command in parts
                if half.lo < hi and lo < half.hi
            ]

    def sweep(self) -> int:
        """Forget the commands that have left the graph, and return how many entries are left."""
        if self.writer is not None and not _counts(self.writer):
            self.writer = None
        self.readers = [reader for reader in self.readers if reader.state < SUBMITTED]
        self.parts = [part for part in self.parts or () if _counts(part[3])] or None
        below = len(self.parts or ()) + sum([half.sweep() for half in self.halves or ()])
        if not below:
            self.halves = None
        self.summaries = None
        return (self.writer is not None) + len(self.readers) + below


def _counts(command: Command) -> bool:
    """Whether it is in the graph, or was withdrawn and hides earlier commands that still are."""
    return command.state < SUBMITTED or bool(command.predecessors and stand_ins(command))


class Hazards:
    """The commands' uses of one allocation, as a tree of ever smaller stretches.

    A use costs time in the logarithm of the number of pending ones. Commands that have left the
    graph stay here until the table has doubled, so whoever asks must skip them.
    """

    __slots__ = ("_budget", "_whole", "allocation")

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self._whole = _Stretch(0, allocation.nbytes)
        self._budget = _SLACK

    def add(
        self, command: Command, lo: int, hi: int, writes: bool, found: list[Command], folder: Folder
    ) -> None:
        """Record a use of bytes ``lo`` to ``hi``, and append to ``found`` what it must follow.

        A writer always follows the previous writer directly, even with readers in between, so
        that any reader can be withdrawn without a change to the other commands' edges.
        """
        if lo < hi:
            if self.allocation.is_coarse:
                lo, hi = self.allocation.span(lo, hi)
            self._whole.enter(command, lo, hi, writes, found, self, folder)
            self._budget -= 1
            if self._budget < 0:
                self._budget = _SLACK + self._whole.sweep()

    def is_being_written(self, lo: int, hi: int) -> bool:
        """Whether a command may write any of these bytes."""
        reader = Join((self.allocation, lo, hi, False))
        return any(still_ahead(reader, [writer]) for writer in self._whole.writers(lo, hi))

    def sweep_soon(self) -> None:
        self._budget -= 2 * _SLACK
