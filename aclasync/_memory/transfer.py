"""Moves data between NumPy arrays and a context's memory.

A transfer starts once its dependencies have ended, and then takes the cheapest way:

=====================================  =====================================================
small, and the memory is shared        the loop copies it
pinned and contiguous                  the driver moves it directly
small                                  the loop stages it in a pinned block for the driver
anything else                          threads copy or stage it, in pieces, side by side
=====================================  =====================================================
"""

from __future__ import annotations

import contextlib
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend.calls import TransferCall
from .._backend.protocol import Backend, Events, Memory
from .._core.action import Action, Step, Use
from .._core.command import Command, Completion
from .._core.errors import InvalidArgumentError, OutOfMemoryError
from .._core.failures import Refusal
from .._core.layout import Box, Layout
from .._core.lifetime import Lifetime
from .._core.types import MIB, NDArray
from .._core.values import check_fit
from .._engine.dispatch import Dispatcher
from .._engine.lanes import Kind, Lane, LanePool, ThreadLimit
from .._engine.steps import DeviceStep, ThreadStep
from .parallel import ParallelCopy
from .pinned import INLINE, PIECE, HostPool, Slot, Staging
from .steps import Calls, fill_calls
from .storage import Storage

_SMALLEST_PIECE = 2 * MIB


class Move(NamedTuple):
    """``array`` and the elements at ``layout`` have one shape; ``up`` is to the device."""

    storage: Storage
    layout: Layout
    array: NDArray
    up: bool
    checked: bool = False  # The values must first be checked against the narrower dtype.


class Transfer(Action):
    """A read, a write or an upload, or a fill that no driver can do."""

    __slots__ = ("_move", "_transfers")

    def __init__(
        self,
        label: str,
        uses: tuple[Use, ...],
        holds: tuple[Lifetime, ...],
        transfers: Transfers,
        move: Move,
    ) -> None:
        Action.__init__(self, label, uses, holds)
        self._transfers = transfers
        self._move = move

    def begin(self, command: Command) -> Step | None:
        return self._transfers.plan(self._move)


class _Direct(DeviceStep):
    """The driver moves the elements to or from pinned bytes."""

    __slots__ = ("_call", "lane")

    def __init__(self, lane: Lane, call: TransferCall) -> None:
        self.lane = lane
        self._call = call

    def submit(self, lane: Lane, after: Events) -> Completion:
        return lane.submit((self._call,), after)


class _Staged(_Direct):
    """Those bytes are a small staging block, which the loop fills or empties."""

    __slots__ = ("_block", "_move", "_staged", "_staging")

    def __init__(self, lane: Lane, move: Move, box: Box, staging: Staging, block: NDArray) -> None:
        layout = move.layout
        super().__init__(
            lane, TransferCall(move.storage.memory, box, block[: layout.nbytes], move.up)
        )
        self._move = move
        self._staging = staging
        self._block = block
        self._staged = np.ndarray(layout.shape, layout.dtype, block)
        if move.up:
            try:
                np.copyto(self._staged, move.array, "unsafe")
            except BaseException:
                self.release()
                raise

    def complete(self) -> None:
        if not self._move.up:
            np.copyto(self._move.array, self._staged, "unsafe")

    def release(self) -> None:
        self._staging.give_small(self._block)


class _Threaded(ThreadStep):
    __slots__ = ("_move", "_transfers")

    def __init__(self, limit: ThreadLimit, transfers: Transfers, move: Move) -> None:
        super().__init__(limit)
        self._transfers = transfers
        self._move = move

    def run(self) -> None:
        self._transfers.run(self._move)


class Transfers:
    """The transfers of one context."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        lanes: LanePool | None,
        host: HostPool,
        limit: ThreadLimit,
    ) -> None:
        self.staged = 0
        self.staging = Staging(dispatcher, None if backend.shared else backend.driver)
        self._dispatcher = dispatcher
        self._driver = backend.driver
        self._host = host
        self._limit = limit
        self._pins = not backend.shared
        self._lanes: dict[tuple[int, bool], Lane] = {}
        if lanes is not None:
            for device in range(len(backend.devices)):
                for up, name in ((True, "uploads"), (False, "downloads")):
                    name = f"{name} {device}" if device else name
                    self._lanes[device, up] = lanes.create(name, Kind(device))

    def plan(self, move: Move) -> Step | None:
        """On the loop, return the cheapest step for ``move``, or ``None`` if that was to do it."""
        storage, layout, array, up, checked = move
        memory, nbytes = storage.memory, layout.nbytes
        if not nbytes:
            return None
        is_slow = checked or isinstance(array.base, np.memmap)  # That may have to read its file.
        is_small = nbytes <= INLINE and not is_slow and self._dispatcher.may_copy(nbytes)
        if memory.host is not None:
            if is_small:
                _copy_shared(memory.host, layout, array, up)
                return None
        elif (box := next(layout.boxes(memory.row))).nbytes == nbytes:
            lane = self._lanes[storage.device, up]
            block = self._host.block_under(array) if _is_plain(move) else None
            if block is not None and block.pin is not None:
                return _Direct(lane, TransferCall(memory, box, _bytes_of(array), up))
            # Memory that is being reused goes to a thread, which pins it for the next time.
            is_reused = block is not None and block.counted and self._pins
            if (
                is_small
                and not is_reused
                and (small := self.staging.take_small(nbytes)) is not None
            ):
                step = _Staged(lane, move, box, self.staging, small)
                self.staged += nbytes
                return step
        return _Threaded(self._limit, self, move)

    def plan_zeroing(self, storage: Storage) -> Step | None:
        """The same for zeroing a new buffer, which waits behind no queue's kernels."""
        nbytes = storage.layout.nbytes
        if storage.memory.host is None:
            calls = fill_calls(storage.memory, 0, nbytes, b"\0")
            return Calls(calls, self._lanes[storage.device, True])
        zeros = np.broadcast_to(np.uint8(0), nbytes)
        return self.plan(Move(storage, Layout((nbytes,), zeros.dtype), zeros, True))

    def run(self, move: Move) -> None:
        """On a worker, do a whole move."""
        storage, layout, array, up, checked = move
        memory = storage.memory
        if not layout.nbytes:
            return
        if checked:
            source = array if up else np.empty(layout.shape, layout.dtype)
            if not up:
                self.run(move._replace(array=source, checked=False))
            try:
                check_fit(source, layout.dtype if up else array.dtype)
            except InvalidArgumentError as error:
                raise Refusal(error) from None
            if not up:
                np.copyto(array, source, "unsafe")
                return
        if memory.host is not None and np.may_share_memory(layout.over(memory.host), array):
            _copy_shared(memory.host, layout, array, up)  # Pieces would overwrite each other.
            return
        direct = False
        if memory.host is None:
            self.staging.prepare()
            if _is_plain(move) and (block := self._host.block_under(array)):
                if block.counted:
                    with contextlib.suppress(OutOfMemoryError):  # Staging serves as well.
                        self._host.pin(array)
                direct = block.pin is not None
        if layout.dense and array.flags.c_contiguous and memory.row is None:
            layout, array = Layout((array.size,), layout.dtype, layout.offset), array.reshape(-1)
        size = min(max(layout.nbytes // 4, _SMALLEST_PIECE), PIECE)
        pieces = layout.pieces(array, layout.nbytes if direct else size)
        move_piece = partial(self._move_piece, memory, storage.device, up, direct)
        ParallelCopy(self.staging, self._dispatcher, pieces, move_piece).run()
        if memory.host is None and not direct:
            self._dispatcher.post(partial(self._count, layout.nbytes))

    def _count(self, nbytes: int) -> None:
        self.staged += nbytes

    def _move_piece(
        self,
        memory: Memory,
        device: int,
        up: bool,
        direct: bool,
        slot: Slot,
        layout: Layout,
        array: NDArray,
    ) -> None:
        if memory.host is not None:
            _copy_shared(memory.host, layout, array, up)
            return
        assert self._driver is not None
        if device not in slot.queues:
            slot.queues[device] = self._driver.create_queue(device, False, False)
        staged = array if direct else np.ndarray(layout.shape, layout.dtype, slot.memory)
        if up and not direct:
            np.copyto(staged, array, "unsafe")
        host, start = _bytes_of(staged), 0
        for box in layout.boxes(memory.row):
            part = host[start : (start := start + box.nbytes)]
            self._driver.transfer(memory, box, part, up, slot.queues[device])
        if not up and not direct:
            np.copyto(array, staged, "unsafe")


def _is_plain(move: Move) -> bool:
    """Whether the array's bytes are just those that the device has."""
    return move.array.dtype == move.layout.dtype and move.array.flags.c_contiguous


def _bytes_of(array: NDArray) -> NDArray:
    return array.reshape(-1).view(np.uint8)


def _copy_shared(host: NDArray, layout: Layout, array: NDArray, up: bool) -> None:
    dst, src = (layout.over(host), array) if up else (array, layout.over(host))
    # NumPy's own care for overlap misses 1-d arrays whose strides differ.
    np.copyto(dst, src.copy() if np.may_share_memory(dst, src) else src, "unsafe")
