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
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from .._backend.protocol import Backend, Memory
from .._core.command import Command
from .._core.errors import InvalidArgumentError, OutOfMemoryError
from .._core.failures import Refusal
from .._core.layout import Box, Layout
from .._core.types import MIB, NDArray
from .._core.values import check_fit
from .._engine.dispatch import Dispatcher
from .._engine.lanes import Lane, LanePool, ThreadLimit
from .pinned import INLINE, PIECE, HostPool, Slot, Staging
from .steps import chain, fill_steps

_SMALLEST_PIECE = 2 * MIB


class Transfer(NamedTuple):
    """``array`` and the elements at ``layout`` have one shape; ``up`` is to the device."""

    memory: Memory
    layout: Layout
    device: int
    array: NDArray
    up: bool
    checked: bool = False  # whether values must be checked against the narrower dtype first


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
        self._driver: Any = backend.driver
        self._host = host
        self._limit = limit
        self._pins = not backend.shared
        self._lanes: dict[tuple[int, bool], Lane] = {}
        if lanes is not None:
            for device in range(len(backend.devices)):
                for up, name in ((True, "uploads"), (False, "downloads")):
                    name = f"{name} {device}" if device else name
                    self._lanes[device, up] = lanes.create(name, (device, False, False))

    def start(self, transfer: Transfer, command: Command) -> None:
        """The ``run`` of a transfer's command."""
        memory, layout, device, array, up, checked = transfer
        dispatcher = self._dispatcher
        if not layout.nbytes:
            dispatcher.finish(command)
            return
        is_slow = checked or isinstance(array.base, np.memmap)  # which may have to read its file
        is_small = layout.nbytes <= INLINE and not is_slow and dispatcher.may_copy(layout.nbytes)
        if memory.host is not None:
            if is_small:
                _copy_shared(memory.host, layout, array, up)
                dispatcher.finish(command)
                return
        elif (box := next(layout.boxes(memory.row))).nbytes == layout.nbytes:
            block = self._host.block_under(array) if _is_plain(transfer) else None
            is_reused = block is not None and block.counted and self._pins
            host = None
            if block is not None and block.pin is not None:
                host = _bytes_of(array)
            elif is_small and not is_reused:
                small = self.staging.take_small(layout.nbytes)
                host = None if small is None else self._stage(transfer, small, command)
            if host is not None:
                run = partial(self._driver.start_transfer, memory, box, host, up)
                dispatcher.route(command, self._lanes[device, up], run)
                return
        dispatcher.route(command, self._limit, partial(self.run, transfer))

    def clear(self, memory: Memory, nbytes: int, device: int, command: Command) -> None:
        """The ``run`` of a command that zeroes a new buffer, behind no queue's kernels."""
        if memory.host is not None:
            zeros = np.broadcast_to(np.uint8(0), nbytes)
            self.start(
                Transfer(memory, Layout((nbytes,), zeros.dtype), device, zeros, True), command
            )
        else:
            steps = fill_steps(self._driver, memory, Box(0, nbytes), b"\0")
            command.weight = len(steps) - 1
            run = partial(chain, command, steps)
            self._dispatcher.route(command, self._lanes[device, True], run)

    def _stage(self, transfer: Transfer, block: NDArray, command: Command) -> NDArray:
        _, layout, _, array, up, _ = transfer
        staged = np.ndarray(layout.shape, layout.dtype, block)
        command.on_end = lambda command: self.staging.give_small(block)
        self.staged += layout.nbytes
        if up:
            np.copyto(staged, array, "unsafe")
        else:
            command.copy_out = partial(np.copyto, array, staged, "unsafe")
        return block[: layout.nbytes]

    def run(self, transfer: Transfer) -> None:
        """On a worker, do a whole transfer."""
        memory, layout, _, array, up, checked = transfer
        if not layout.nbytes:
            return
        if checked:
            source = array if up else np.empty(layout.shape, layout.dtype)
            if not up:
                self.run(transfer._replace(array=source, checked=False))
            try:
                check_fit(source, layout.dtype if up else array.dtype)
            except InvalidArgumentError as error:
                raise Refusal(error) from None
            if not up:
                np.copyto(array, source, "unsafe")
                return
        if memory.host is not None and np.may_share_memory(layout.over(memory.host), array):
            _copy_shared(memory.host, layout, array, up)  # pieces would overwrite each other
            return
        direct = False
        if memory.host is None:
            self.staging.prepare()
            if _is_plain(transfer) and (block := self._host.block_under(array)):
                if block.counted:
                    with contextlib.suppress(OutOfMemoryError):  # staging serves as well
                        self._host.pin(array)
                direct = block.pin is not None
        if layout.dense and array.flags.c_contiguous and memory.row is None:
            layout, array = Layout((array.size,), layout.dtype, layout.offset), array.reshape(-1)
        size = min(max(layout.nbytes // 4, _SMALLEST_PIECE), PIECE)
        pieces = layout.pieces(array, layout.nbytes if direct else size)
        _ParallelCopy(
            self.staging, self._dispatcher, pieces, partial(self._move, transfer, direct)
        ).run()
        if memory.host is None and not direct:
            self._dispatcher.post(partial(self._count, layout.nbytes))

    def _count(self, nbytes: int) -> None:
        self.staged += nbytes

    def _move(
        self, transfer: Transfer, direct: bool, slot: Slot, layout: Layout, array: NDArray
    ) -> None:
        memory, _, device, _, up, _ = transfer
        if memory.host is not None:
            _copy_shared(memory.host, layout, array, up)
            return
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


class _ParallelCopy:
    """The threads that share one transfer's pieces. Each recruits another while slots are free."""

    def __init__(
        self,
        staging: Staging,
        dispatcher: Dispatcher,
        pieces: Iterator[tuple[Layout, NDArray]],
        move: Any,
    ) -> None:
        self._staging = staging
        self._workers = dispatcher.workers
        self._pieces = list(pieces)[::-1]
        self._move = move
        self._recruits: list[None] = []  # lists as counters, since they change atomically
        self._starting: list[None] = []
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        slot = self._staging.take(wait=True)
        assert slot is not None
        self._work(slot)
        while self._recruits:  # each is listed before its recruiter finishes
            self._recruits.pop()
            self._finished.get()
        if self._errors:
            raise self._errors[0]

    def _work(self, slot: Slot) -> None:
        """Move pieces until none is left. No locks: each one costs a turn at the GIL."""
        while not self._errors:
            try:
                piece = self._pieces.pop()
            except IndexError:
                break
            try:
                self._recruit()
                self._move(slot, *piece)
            except BaseException as error:
                self._errors.append(error)
        self._staging.give(slot)

    def _recruit(self) -> None:
        for _ in range(min(3, len(self._pieces) - len(self._starting))):
            if (slot := self._staging.take(wait=False)) is None:
                return
            self._starting.append(None)
            self._recruits.append(None)  # before it can finish, or its token would stand for ours
            try:
                self._workers.run(partial(self._help, slot))
            except RuntimeError:  # the system has no more threads, so go on with fewer
                self._staging.give(slot)
                self._finished.put(None)
                return

    def _help(self, slot: Slot) -> None:
        self._starting.pop()
        self._work(slot)
        self._finished.put(None)


def _is_plain(transfer: Transfer) -> bool:
    """Whether the array's bytes are just those that the device has."""
    return transfer.array.dtype == transfer.layout.dtype and transfer.array.flags.c_contiguous


def _bytes_of(array: NDArray) -> NDArray:
    return array.reshape(-1).view(np.uint8)


def _copy_shared(host: NDArray, layout: Layout, array: NDArray, up: bool) -> None:
    dst, src = (layout.over(host), array) if up else (array, layout.over(host))
    # NumPy's own care for overlap misses 1-d arrays whose strides differ.
    np.copyto(dst, src.copy() if np.may_share_memory(dst, src) else src, "unsafe")
