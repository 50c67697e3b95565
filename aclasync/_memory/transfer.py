"""Reads and writes as calls: which way each takes, and in which lane.

=====================================  =====================================================
small, on shared memory that is idle   the loop copies it
pinned and contiguous                  the driver moves it directly
a new array, behind a CPU's kernel     the same
small                                  the loop stages it in a block for the driver
anything else                          threads copy or stage it, in pieces, side by side
=====================================  =====================================================
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np

from .._backend.protocol import Backend, HostBytes, ImageSpec, Memory, NewEvents, Window
from .._core.command import MOVE, Command, Kept, Point, Step, Use
from .._core.costs import Cost, cost_of
from .._core.layout import Box, Layout
from .._core.ledger import Ledger
from .._core.order import note_writes
from .._core.states import DONE
from .._core.timelines import points_ahead
from .._core.types import NDArray
from .._engine.dispatch import Dispatcher
from .._engine.lanes import LIGHT, MARKED, PLAIN, Kind, Lane, LanePool, LaneUser
from .._engine.steps import DeviceAction, ThreadLimit, ThreadStep
from .moves import Move, ThreadedMoves, bytes_of, copy_shared, has_same_bytes
from .new_images import NewImages
from .pinned import HostPool
from .pinned_ranges import PinnedRanges
from .staging import INLINE, INLINE_ALONE, PIECE, SmallBlock
from .storage import Storage
from .unwritten import Flow

_NO_ARRAY: NDArray = np.empty(0, np.uint8)


@functools.lru_cache(1024)
def _bytes(count: int) -> Layout:
    return Layout((count,), _NO_ARRAY.dtype)


def transfer_cost(up: bool, nbytes: int) -> Cost | None:
    """A small transfer is too brief for a backlog."""
    return cost_of(("transfer", up), nbytes) if nbytes > INLINE else None


class Part:
    """Some elements of a storage. ``lives`` are what a call on them keeps open, its own first."""

    __slots__ = ("layout", "lives", "storage")

    def __init__(self, lives: Sequence[Kept], storage: Storage, layout: Layout) -> None:
        self.lives = lives
        self.storage = storage
        self.layout = layout


class Transfer(DeviceAction):
    """A read, a write or an upload, or a fill that no driver can do. ``up`` is to the device.

    With no ``uses``, it is part of a command that has its turn on the elements.
    """

    works_on_host = True
    borrows = True
    checked = False  # The values must first be checked against the narrower dtype.
    is_ours = False  # No user has the array yet.
    pinning: Kept | None = None  # This keeps the array pinned.
    box: Box
    host: HostBytes  # The driver moves the box to or from these.

    def __init__(
        self,
        transfers: Transfers,
        verb: str,
        part: Part,
        uses: Sequence[Use],
        array: NDArray,
        up: bool,
    ) -> None:
        self._transfers = transfers
        self._verb = verb
        self.part = part
        self.uses = uses
        self.array = array
        self.up = up
        self.block: SmallBlock | None = None  # It is staged in this.

    @property
    def label(self) -> str:
        return f"{self._verb} of {self.part.lives[0].label}"

    @property
    def keeps(self) -> Sequence[Kept]:
        if self.pinning is not None:
            return (*self.part.lives, self.pinning)
        return self.part.lives if self.uses else ()

    @property
    def is_plain(self) -> bool:
        """Whether the array's bytes are just those that the device has."""
        return has_same_bytes(
            self.array, self.part.layout, keeps_gaps=not (self.up or self.is_ours)
        )

    @property
    def flow(self) -> Flow | None:
        if not (self.uses and self.uses[0][2]):  # A move takes the bytes as they are.
            return None
        return Flow(target=self.part) if self.up else Flow(shown=[self.part])

    def cost(self) -> Cost | None:
        return transfer_cost(self.up, self.part.layout.nbytes)

    def use_array_itself(self, box: Box) -> None:
        """Have the driver move the array with no staging."""
        self.box, self.host = box, HostBytes(bytes_of(self.array))
        self.pace = PLAIN if self.is_ours and self.up else MARKED

    def begin(self) -> Step | None:
        return self._transfers.plan(self)

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        memory = self.part.storage.memory
        lane.driver.start_transfer(memory, self.box, self.host, self.up, lane.queue, events)
        return 1

    def sent(self, point: Point) -> None:
        if (block := self.block) is not None:
            block.point = point
            if self.up:
                self.block = None
                self.array = _NO_ARRAY
                block.home.append(block)

    def complete(self) -> None:
        if self.block is not None and not self.up:
            self.array[...] = self.block.view

    def release(self) -> None:
        if (block := self.block) is not None:
            self.block = None
            self.array = _NO_ARRAY
            (block.home.appendleft if block.point.state >= DONE else block.home.append)(block)

    def leave(self) -> bool:
        """Its caller wants no result. Say whether the driver can end it with no effect for them."""
        # A call with no uses is on memory that only its caller keeps.
        return bool(self.uses) and not self.up and (self.is_ours or self.block is not None)


class _Threaded(ThreadStep):
    def __init__(self, limit: ThreadLimit, moves: ThreadedMoves, transfer: Transfer) -> None:
        super().__init__(limit)
        part = transfer.part
        self._moves = moves
        self._move = Move(part.storage, part.layout, transfer.array, transfer.up)
        self._move.checked, self._move.is_pinned = transfer.checked, transfer.pinning is not None
        self._move.is_ours = transfer.is_ours

    def run(self) -> None:
        self._moves.run(self._move)


class Transfers:
    """The transfers of one context."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        lanes: LanePool | None,
        host: HostPool,
        ranges: PinnedRanges,
        limit: ThreadLimit,
    ) -> None:
        self.moves = ThreadedMoves(dispatcher, backend, host, limit)
        self.staging = self.moves.staging
        self.is_shared = backend.shared
        self._dispatcher = dispatcher
        self._driver = backend.driver
        self._context = dispatcher.order.context
        self.host = host
        self.ranges = ranges
        self._limit = limit
        self._lanes: dict[tuple[int, bool], Lane] = {}
        if lanes is not None:
            for device in range(len(backend.devices)):
                for up, name in ((True, "uploads"), (False, "downloads")):
                    name = f"{name} {device}" if device else name
                    self._lanes[device, up] = lanes.create(name, Kind(device))

    def start(self, transfer: Transfer, owner: Ledger | None) -> Point | None:
        """Begin a transfer that was just called. Returns what to wait for, if there is anything.

        A small write needs no wait once it is staged and enqueued, unless users could tell.
        """
        part = transfer.part
        storage = part.storage
        if (host := storage.memory.host) is not None:
            # A CPU's driver copies on the threads that run everybody's kernels. So it gets only
            # a transfer that must wait for one of those in any case.
            uses = transfer.uses
            if uses and not self._is_clear(storage):
                return self._dispatcher.hold(Command(transfer, owner))
            if not (uses and self._context.active and points_ahead(uses[0])):
                return self._copy_or_hold(transfer, host, owner)
        if self.ranges.all and transfer.uses:
            transfer.pinning = self.ranges.under(transfer.array)
        lane: Lane | None = storage.lane  # type: ignore[assignment]
        is_behind_work = False
        if lane is None or not lane.is_quiet or part.layout.nbytes > INLINE:
            lane, is_behind_work = self._choose_lane(transfer, lane)
        if lane is None or not self._get_ready(transfer, lane, is_behind_work):
            return self._dispatcher.hold(Command(transfer, owner))
        try:
            point = self._dispatcher.submit(transfer, lane, None, owner)
        except BaseException:
            transfer.release()
            raise
        return None if transfer.pace != MARKED and type(point) is Point else point

    def move(self, storage: Storage, array: NDArray, up: bool) -> Point:
        """Begin to take all of a tensor's bytes to the host, or back. No task waits for that."""
        layout = storage.layout if storage.memory.row else _bytes(storage.nbytes)
        part, uses = Part((storage,), storage, layout), ((storage, 0, 0, MOVE),)
        transfer = Transfer(self, "return" if up else "spill", part, uses, layout.over(array), up)
        transfer.is_hidden = True
        if storage.images:
            command = Command(transfer)
            command.step = _Threaded(self._limit, self.moves, transfer)
            if up:
                command.step = NewImages(self._limit, self._create_image, storage, command.step)
            return self._dispatcher.hold(command)
        if not self.host.is_pinned(array):
            return self._dispatcher.hold(Command(transfer))
        transfer.use_array_itself(part.layout.run)
        return self._dispatcher.submit(transfer, self._lanes[storage.device, up], None, None)

    def _create_image(self, spec: ImageSpec, backing: Window | None) -> Memory:
        assert self._driver is not None
        with self._dispatcher.inbox.exclusive():
            return self._driver.create_image(spec, backing)

    def should_stage_first(self, array: NDArray) -> bool:
        """Whether an upload is best copied whole to pinned memory, and then left to the driver.

        Its thread then makes no driver call, each of which costs other tasks a turn at the GIL.
        """
        if not INLINE < array.nbytes <= PIECE or self.is_shared or not self._context.is_crowded:
            return False
        return not (self.host.is_reused(array) or self.host.is_pinned(array) or self.ranges.all)

    def stage(self, target: NDArray, source: NDArray) -> None:
        """On a worker, fill an array of the pool's."""
        self.moves.pin_if_reused(target)
        self.moves.copy(target, source)

    def _copy_or_hold(
        self, transfer: Transfer, host: NDArray, owner: Ledger | None
    ) -> Point | None:
        """The loop copies a few bytes of shared memory at once. No call is on them."""
        if not self._is_small(transfer):
            return self._dispatcher.hold(Command(transfer, owner))
        copy_shared(host, transfer.part.layout, transfer.array, transfer.up)
        if transfer.up and transfer.part.storage.writer is not owner:
            note_writes(transfer.uses, owner)
        return None

    def _is_clear(self, storage: Storage) -> bool:
        """Whether no command can be in the way of a call on it. A trace shows only commands."""
        is_held_up = storage.commands or storage.invalid or storage in self._context.away
        return not (is_held_up or storage.unwritten) and self._dispatcher.trace is None

    def _choose_lane(self, transfer: Transfer, lane: Lane | None) -> tuple[Lane | None, bool]:
        """Return the lane that it can go to now, and whether that is behind other work.

        It goes behind the call that it follows, unless that will be seen to end much sooner.
        """
        storage, uses, nbytes = transfer.part.storage, transfer.uses, transfer.part.layout.nbytes
        newest = storage.used if transfer.up else storage.written
        if lane is None and uses and not self._is_clear(storage):
            return None, False
        if not (
            lane and lane.calls and lane.calls[-1].number == newest and nbytes == storage.nbytes
        ):
            if not (ahead := uses and points_ahead(uses[0])):
                is_brief = transfer.up and transfer.is_ours
                return self.free_lane(storage, 0 if is_brief else nbytes, transfer.up), False
            lane = cast("Lane", ahead[0].place)
            if len(ahead) > 1 or not (ahead[0].number > lane.marked or ahead[0] is lane.calls[-1]):
                return None, False
        if lane.exposures or lane.out_of_order:
            return None, False
        return lane, not lane.is_quiet

    def free_lane(self, storage: Storage, nbytes: int, up: bool) -> Lane:
        """A small transfer takes its scope's quiet lane, where the next kernel needs no marker."""
        queue = storage.owner.queue
        if nbytes <= INLINE and self._dispatcher.trace is None and isinstance(queue, LaneUser):
            lane = queue.lane or queue.take_lane()
            if lane.is_quiet and not lane.waiting and lane.kind.device == storage.device:
                return lane
        return self._lanes[storage.device, up]

    def _is_small(self, transfer: Transfer) -> bool:
        """Whether the loop can make the copy itself. A mapped file may have to be read."""
        nbytes = transfer.part.layout.nbytes
        if nbytes > INLINE:
            can_overlap = not self.is_shared and (self._context.is_crowded or self._limit.running)
            if can_overlap or nbytes > INLINE_ALONE or not transfer.is_plain:
                return False
        return not (transfer.checked or isinstance(transfer.array.base, np.memmap))

    def _is_direct(self, transfer: Transfer) -> bool:
        """Whether the driver can use the array itself."""
        return transfer.is_plain and (
            transfer.pinning is not None
            or self.host.is_pinned(transfer.array)
            or (transfer.is_ours and transfer.part.storage.memory.host is not None)
        )

    def _get_ready(
        self, transfer: Transfer, lane: Lane, is_behind_work: bool, is_held: bool = False
    ) -> bool:
        """Make it one driver call in ``lane``, if it can be one.

        Behind other work it must be one that its caller can leave, since that may take long.
        Staging one that ``is_held`` uses up some of the loop's time.
        """
        storage, layout, array = transfer.part.storage, transfer.part.layout, transfer.array
        row = storage.memory.row
        if (box := layout.run if layout.dense and not row else layout.box(row)) is None:
            return False
        if array.base is not None or transfer.pinning or transfer.checked or layout.nbytes > INLINE:
            is_direct = self._is_direct(transfer)
            if is_direct and (not is_behind_work or (transfer.is_ours and layout.nbytes <= PIECE)):
                transfer.use_array_itself(box)
                return layout.nbytes > 0
            # Memory that is being reused goes to a thread, which pins it.
            is_reused = is_direct or (transfer.is_plain and self.host.is_reused(array))
            if is_reused or not self._is_small(transfer):
                return False
        is_awaited = not transfer.up or storage.is_shown
        if is_behind_work and is_awaited and transfer.up:
            return False
        if is_held and not self._dispatcher.may_copy(layout.nbytes):
            return False
        if (block := self.staging.take_small(layout)) is None:
            return False
        transfer.box = box
        transfer.host = transfer.block = block
        transfer.pace = MARKED if is_awaited else LIGHT
        if transfer.up:
            try:
                block.view[...] = array
            except BaseException:
                transfer.release()
                raise
            lane.next_look -= block.haste
        return True

    def plan(self, transfer: Transfer) -> Step | None:
        """Return the step of a transfer whose turn has come, or ``None`` if this was to do it."""
        storage, layout = transfer.part.storage, transfer.part.layout
        if not layout.nbytes:
            return None
        if (block := transfer.block) is not None:  # It was staged at its call, and then held.
            transfer.block = None
            block.home.append(block)
        if (host := storage.memory.host) is None:
            transfer.lane = lane = self.free_lane(storage, layout.nbytes, transfer.up)
            if self._get_ready(transfer, lane, False, is_held=True):
                return transfer
        elif self._is_small(transfer) and self._dispatcher.may_copy(layout.nbytes):
            copy_shared(host, layout, transfer.array, transfer.up)
            return None
        return _Threaded(self._limit, self.moves, transfer)
