"""The memory under a tensor or an image."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Final, NamedTuple

import numpy as np

from .._backend.protocol import ImageSlot, ImageSpec, Memory
from .._core.command import Allocation, Point
from .._core.errors import InvalidObjectStateError
from .._core.layout import Layout
from .._core.lifetime import Lifetime, ScopeState
from .._core.lines import Line
from .._core.states import SUBMITTED
from .._core.timelines import last_uses
from .._core.types import NDArray
from .pinned import Lease
from .pool import NO_MEMORY, Block
from .releases import Releaser

_NO_BYTES: Final = Memory(np.empty(0, np.uint8))  # Drivers refuse buffers of no bytes.


class Claim(NamedTuple):
    """A range of a user's memory that a tensor has imported."""

    start: int
    end: int
    label: str


class Home:
    """What a storage needs of the `Allocator`."""

    releaser: Releaser
    moves_whole_buffers: bool
    notes_blocks: bool  # It wants `note_block` called even for a block with no slack.
    # These are the ranges of users' memory that tensors have, by their buffer; 0 is the host.
    imports: dict[int, list[Claim]]

    def give(self, block: Block, points: Sequence[Point] = ()) -> None:
        """Take a block back, on which no call is pending but those that end with ``points``."""

    def note_block(self, storage: Storage) -> None:
        """It has got a block, handed one up or given one up."""

    def forget(self, storage: Storage) -> None:
        """It is closing, and has no block any more."""

    def settle(self, storage: Storage) -> None:
        """See that only calls which users know of can still use its memory."""


class Storage(Lifetime, Allocation):
    """An allocation with its memory: a block of the pool, or a user's own.

    Actions name the storage, and look at `memory` when the driver is about to get them.
    """

    frozen = False  # It was imported from memory that may not be written.
    skew = 0  # Imported memory starts this far past the device's alignment.
    is_exported = False  # A user has its `cl_mem`, so it can neither move nor close early.
    is_shown = False  # It is exported or imported, so users could see a write that is pending.
    is_listed = False  # The reclaimer has it among those that nobody can reach.
    is_tracked = False  # Its home has it in some list.
    # It is this image, or these are over it. Each comes with its lifetime.
    images: Mapping[ImageSlot, Lifetime] = MappingProxyType({})
    _claim: tuple[int, Claim] | None = None

    def __init__(
        self,
        home: Home,
        owner: ScopeState,
        kind: str,
        name: object,
        origin: Line | None,
        layout: Layout,
    ) -> None:
        Lifetime.__init__(self, owner, kind, name, origin)
        self.layout = layout
        self.nbytes = layout.nbytes
        self.device = owner.device  # The queues of this device carry its transfers.
        self.block: Block | None = None
        self.memory = NO_MEMORY
        self.lane = self.writer = None
        self.used = self.written = 0
        self.earlier = ()
        self._home = home
        if home.moves_whole_buffers:
            self.is_coarse = True

    last_points = last_uses

    def points_on_memory(self) -> list[Point]:
        """Return the last calls on its memory, whether they are its own or an earlier tensor's."""
        return self._with_earlier(self.last_points())

    def _with_earlier(self, points: Sequence[Point]) -> list[Point]:
        found = list(points)
        for point in self.earlier:
            if point.state == SUBMITTED and not (points and point.place is points[0].place):
                found.append(point)
        return found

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
            self.block = block
            self.memory = block.memory
            self.charged = block.nbytes
            if block.points:
                self.earlier = block.points
                block.points = ()
            if self._home.notes_blocks or block.capacity > block.nbytes:
                self._home.note_block(self)

    def give_up_block(self) -> None:
        """Another has its block from now on. It leaves `memory` as it is."""
        self.block = None
        self.charged = 0
        if self.is_tracked:
            self._home.note_block(self)

    def leave_device(self, array: NDArray | None) -> Block:
        """Have ``array`` stand in for its memory, and return its block."""
        block = self.block
        assert block is not None
        for image in self.images:
            self._empty(image)
        self.memory = self.memory.stand_in(array)
        self.give_up_block()
        return block

    def add_image(self, image: ImageSlot, life: Lifetime) -> None:
        if not isinstance(self.images, dict):  # Most storages never have any.
            self.images = {}
        self.images[image] = life

    def remove_image(self, image: ImageSlot) -> None:
        assert isinstance(self.images, dict)
        self.images.pop(image, None)  # A storage that is closed by force has dropped it already.
        self._empty(image)

    def fill_image(self, image: ImageSlot, memory: Memory) -> None:
        """Give an image the driver object that was made for its return, unless it has closed."""
        image.memory = memory
        if image.span is None and self.block is not None:
            self.memory = self.block.memory = memory
        elif image not in self.images:
            self._empty(image)

    def _empty(self, image: ImageSlot) -> None:
        """An image with memory of its own goes to the pool with the block."""
        if image.span is not None and image.memory is not None:
            self._home.releaser.discard(image.memory)
        image.memory = None

    @property
    def key(self) -> ImageSpec | None:
        """This is the key of the blocks that can serve it."""
        return next((image.spec for image in self.images if image.span is None), None)

    @property
    def capacity(self) -> int:
        return 0 if self.block is None else self.block.capacity

    def close_behind(self, points: Sequence[Point]) -> bool:
        if (block := self.block) is None or block.key is not None or self in self.context.away:
            return False
        self.give_up_block()
        self._home.give(block, self._with_earlier(points) if self.earlier else points)
        self.earlier = ()
        return True

    @property
    def is_buffer(self) -> bool:
        """Whether it has a block that could serve any tensor."""
        return self.block is not None and self.block.key is None

    @property
    def is_noticed(self) -> bool:
        return self.is_exported or super().is_noticed

    def export(self) -> None:
        """A user is about to get its driver object, whose uses nothing can order."""
        self._home.settle(self)
        self.is_exported = self.is_shown = True
        self.unwritten = None
        self.never_reuse()

    def claim(self, memory: Memory, root: int, start: int, *, frozen: bool) -> None:
        """Take a user's memory, which lies at ``start`` in the buffer ``root``."""
        claim = Claim(start, start + self.layout.nbytes, self.label)
        claims = self._home.imports.setdefault(root, [])
        claims.insert(bisect_left(claims, claim), claim)
        self.memory, self.frozen, self._claim = memory, frozen, (root, claim)
        self.is_imported = self.is_shown = True
        self.unwritten = None

    def dispose(self) -> None:
        if self.invalid:
            self.context.spoiled.discard(self)
        while self.images:
            self.remove_image(next(iter(self.images)))
        block, memory = self.block, self.memory
        self.block, self.memory, self.charged = None, NO_MEMORY, 0
        if self.is_tracked:
            self._home.forget(self)
        if block is not None:
            self._home.give(block, self.earlier and self._with_earlier(()))
            self.earlier = ()
        elif self._claim is not None:
            (root, claim), imports = self._claim, self._home.imports
            del imports[root][bisect_left(imports[root], claim)]
            if not imports[root]:
                del imports[root]
            self._home.releaser.discard(memory, foreign_bytes=self.nbytes)

    def move_to(self, new_owner: ScopeState) -> None:
        if self.block is not None:
            self.block.account.hand_up(self.block.nbytes, new_owner.account)
            self.block.account = new_owner.account
            self._home.note_block(self)
        former = self.owner
        super().move_to(new_owner)
        if self.is_written_by_owner:
            self.is_written_by_owner = False
            self.note_write(former)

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
