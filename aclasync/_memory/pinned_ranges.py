"""Users' own memory that is pinned for a while."""

from __future__ import annotations

from bisect import bisect_right
from operator import attrgetter

from .._backend.protocol import Handle, address_of
from .._core.errors import InvalidArgumentError
from .._core.lifetime import Lifetime, ScopeState
from .._core.lines import Line
from .._core.types import NDArray
from .pinned import HostPool
from .reach import has_shared_base
from .releases import Releaser

_START = attrgetter("start")


class PinnedRange(Lifetime):
    """The lifetime of a pinning. Transfers that use it hold it."""

    def __init__(
        self, ranges: PinnedRanges, owner: ScopeState, origin: Line | None, memory: NDArray
    ):
        super().__init__(owner, "pinning", None, origin)
        self.memory = memory
        self.start = address_of(memory)
        self.end = self.start + memory.nbytes
        self.handle: Handle | None = None  # It has none if the bytes need no pinning of their own.
        self._ranges = ranges

    def covers(self, array: NDArray) -> bool:
        """Whether it has all of a contiguous array pinned."""
        start = address_of(array)
        return self.handle is not None and self.start <= start <= self.end - array.nbytes

    def close_unreachable(self) -> None:
        """A pinning that was dropped still serves its array, for as long as the user has that."""
        if self.handle is not None and not self.state and has_shared_base(self.memory):
            self._ranges.unnamed[self] = None
        else:
            super().close_unreachable()

    def dispose(self) -> None:
        self._ranges.remove(self)
        del self.memory


class PinnedRanges:
    """Those of one context, which are sorted and do not overlap."""

    def __init__(self, host: HostPool, releaser: Releaser) -> None:
        self.all: list[PinnedRange] = []
        self.unnamed: dict[PinnedRange, None] = {}  # Users have only the arrays of these.
        self._new_pins = 0  # since those were last looked at
        self._host = host
        self._releaser = releaser

    def add(self, new: PinnedRange) -> PinnedRange | None:
        """List a range, or else return the one that has all of its bytes already."""
        self._new_pins += 1
        if 8 * self._new_pins >= len(self.unnamed):  # Each pin then costs at most eight looks.
            unnamed, self.unnamed, self._new_pins = self.unnamed, {}, 0
            for pinned in unnamed:
                pinned.close_unreachable()
        index = bisect_right(self.all, new.end - 1, key=_START)
        if not index or (other := self.all[index - 1]).end <= new.start:
            self.all.insert(index, new)
            return None
        if other.start > new.start or other.end < new.end or other.state:
            raise InvalidArgumentError(
                f"that array overlaps what {other.label}, made at {other.origin}, has pinned: "
                "close that first, and pin one array that has them both"
            )
        return other

    def under(self, array: NDArray) -> PinnedRange | None:
        """Return the open pinning that has all the bytes of an array."""
        if not (array.flags.c_contiguous and array.nbytes):
            return None
        index = bisect_right(self.all, address_of(array), key=_START)
        found = self.all[index - 1] if index else None
        return found if found and not found.state and found.covers(array) else None

    def remove(self, pinned: PinnedRange) -> None:
        self.unnamed.pop(pinned, None)
        if pinned in self.all:
            self.all.remove(pinned)
        if pinned.handle is not None:
            # Its owner may free the memory next, so this cannot wait for a good moment.
            self._host.unpin(pinned.handle, pinned.end - pinned.start)
            self._releaser.release_now()
            pinned.owner.last_release = self._releaser.latest
