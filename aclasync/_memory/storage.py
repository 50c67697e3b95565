"""The memory under a tensor or an image."""

from __future__ import annotations

from bisect import bisect_left
from functools import partial
from typing import Final, NamedTuple

import numpy as np

from .._backend.protocol import Memory
from .._core.errors import InvalidObjectStateError
from .._core.hazards import Hazards
from .._core.layout import Layout
from .._core.lifetime import Allocation
from .._core.scope_state import ScopeState
from .._core.types import NDArray
from .allocator import Allocator
from .pinned import Lease
from .pool import NO_MEMORY, Block

_NO_BYTES: Final = Memory(np.empty(0, np.uint8))  # Drivers refuse buffers of no bytes.


class Claim(NamedTuple):
    """A range of a user's memory that a tensor has imported."""

    start: int
    end: int
    label: str


class Storage(Allocation):
    """An allocation with its memory: a block of the pool, or a user's own.

    Actions name the storage, and look at `memory` only when they are dispatched.
    """

    __slots__ = (
        "_allocator",
        "_claim",
        "block",
        "device",
        "frozen",
        "images",
        "is_exported",
        "layout",
        "memory",
        "skew",
    )

    def __init__(
        self,
        allocator: Allocator,
        owner: ScopeState,
        kind: str,
        name: object,
        origin: str,
        layout: Layout,
    ) -> None:
        hazards = Hazards(layout.nbytes, coarse=allocator.moves_whole_buffers)
        Allocation.__init__(self, owner, kind, name, origin, hazards)
        self.layout = layout
        self.device = owner.device  # The queues of this device carry its transfers.
        self.block: Block | None = None
        self.memory = NO_MEMORY
        self.frozen = False  # It was imported from memory that may not be written.
        self.skew = 0  # Imported memory starts this far past the device's alignment.
        self.is_exported = False  # A user has its `cl_mem`, so it can neither move nor close early.
        self.images = 0  # This many images are over its memory.
        self._allocator = allocator
        self._claim: tuple[int, Claim] | None = None

    def check_memory(self) -> None:
        if self.memory is NO_MEMORY:
            raise InvalidObjectStateError(
                f"{self.label} has no memory: await allocate() or import_memory() first"
            )

    def fill_with(self, block: Block | None) -> None:
        """Take a block of the pool, or ``None`` for no bytes at all."""
        if block is None:
            self.memory = _NO_BYTES
        else:
            self.block, self.memory, self.charged = block, block.memory, block.nbytes
            spiller = self._allocator.spiller
            if spiller.limit:
                spiller.resident[self], self.used = None, self._allocator.now()
            if block.capacity > block.nbytes:
                spiller.roomy[self] = None

    def give_up_block(self) -> None:
        """Another has its block from now on. It leaves `memory` as it is."""
        self.block, self.charged = None, 0
        self._allocator.spiller.resident.pop(self, None)
        self._allocator.spiller.roomy.pop(self, None)

    @property
    def capacity(self) -> int:
        return 0 if self.block is None else self.block.capacity

    def close_soon(self) -> None:
        super().close_soon()
        if self.commands:
            self._allocator.reclaimer.note_closing(self)

    @property
    def is_buffer(self) -> bool:
        """Whether it has a block that could serve any tensor."""
        return self.block is not None and self.block.key is None

    @property
    def is_noticed(self) -> bool:
        return self.is_exported or self.is_imported or super().is_noticed

    def export(self) -> None:
        """A user is about to get its driver object."""
        if self in self.census.away:
            self._allocator.settle(self, "cl_mem")
        self.is_exported = True
        self.never_reuse()

    def claim(self, memory: Memory, root: int, start: int, *, frozen: bool) -> None:
        """Take a user's memory, which lies at ``start`` in the buffer ``root``."""
        claim = Claim(start, start + self.layout.nbytes, self.label)
        claims = self._allocator.imports.setdefault(root, [])
        claims.insert(bisect_left(claims, claim), claim)
        self.memory, self.frozen, self.is_imported, self._claim = (
            memory,
            frozen,
            True,
            (root, claim),
        )

    def dispose(self) -> None:
        self._allocator.reclaimer.forget(self)
        self._allocator.spiller.forget(self)
        block, memory = self.block, self.memory
        self.block, self.memory, self.charged = None, NO_MEMORY, 0
        if block is not None:
            self._allocator.give(block)
        elif self._claim is not None:
            (root, claim), imports = self._claim, self._allocator.imports
            del imports[root][bisect_left(imports[root], claim)]
            if not imports[root]:
                del imports[root]
            self._allocator.releaser.discard(memory)

    def move_to(self, heir: ScopeState) -> None:
        self._allocator.reclaimer.note_move(self)
        if self.block is not None:
            self.block.account.hand_up(self.block.nbytes, heir.account)
            self.block.account = heir.account
        super().move_to(heir)

    def show(self, layout: Layout) -> NDArray | None:
        """Return the bytes, if the host has them. No other tensor gets them meanwhile."""
        if (host := self.memory.host) is None:
            return None
        if self.block is None:
            return layout.over(host)
        token = object()
        self.block.leases.add(token)
        return layout.over(np.asarray(Lease(host, None, partial(self.block.leases.discard, token))))

    def never_reuse(self) -> None:
        if self.block is not None:
            self.block.never_reuse()
