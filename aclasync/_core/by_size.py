"""Things that are looked up by their size."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_FEW = 32


class BySize(Generic[T]):
    """A set whose members each have a size. Those of one size keep the order of their arrival.

    A size stays listed for a while after its last member has gone, since the next often comes.
    """

    __slots__ = ("_most", "_sizes", "alike")

    def __init__(self) -> None:
        self.alike: dict[int, dict[T, None]] = {}  # A member may be popped from here.
        self._sizes: list[int] = []
        self._most = _FEW

    def add(self, member: T, size: int) -> None:
        if size not in self.alike:
            self._list(size)
        self.alike[size][member] = None

    def _list(self, size: int) -> None:
        if len(self._sizes) >= self._most:
            self._drop_empty_sizes()
        self.alike[size] = {}
        insort(self._sizes, size)

    def _drop_empty_sizes(self) -> None:
        self.alike = {size: members for size, members in self.alike.items() if members}
        self._sizes = sorted(self.alike)
        self._most = 2 * len(self._sizes) + _FEW

    def discard(self, member: T, size: int) -> None:
        del self.alike[size][member]

    def smallest(self, least: int, most: int) -> dict[T, None] | None:
        """Return the members of the smallest size in that range, if there are any."""
        sizes = self._sizes
        for index in range(first := bisect_left(sizes, least), len(sizes)):
            if sizes[index] > most:
                break
            if members := self.alike[sizes[index]]:
                return members
            if index - first > _FEW:  # Many members have gone, and each search would pass them all.
                self._drop_empty_sizes()
                return self.smallest(least, most)
        return None

    def __iter__(self) -> Iterator[T]:
        return (member for members in self.alike.values() for member in members)
