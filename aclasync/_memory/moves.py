"""Moves of data between NumPy arrays and a context's memory, and how threads make them."""

from __future__ import annotations

import contextlib
from functools import partial

import numpy as np

from .._backend.protocol import Backend, Memory
from .._core.covering import is_scattered, order_for_few_boxes
from .._core.errors import InvalidArgumentError, OutOfMemoryError
from .._core.failures import Refusal
from .._core.layout import Layout
from .._core.types import MIB, NDArray
from .._core.values import check_fit
from .._engine.dispatch import Dispatcher
from .._engine.steps import ThreadLimit
from .parallel import ParallelCopy
from .pinned import HostPool
from .staging import PIECE, Slot, Staging
from .storage import Storage
from .unwritten import used_bytes

_SMALLEST_PIECE = 5 * MIB // 2  # A further thread gains nothing for less.
_PARTS = 4


class Move:
    """``array`` and the elements at ``layout`` have one shape; ``up`` is to the device."""

    checked = False  # The values must first be checked against the narrower dtype.
    is_ours = False  # No user has the array yet.
    is_pinned = False  # The array is in a range that the call keeps pinned.

    def __init__(self, storage: Storage, layout: Layout, array: NDArray, up: bool) -> None:
        self.storage = storage
        self.layout = layout
        self.array = array
        self.up = up


class ThreadedMoves:
    """Copies or stages moves on workers: in pieces, side by side."""

    def __init__(
        self, dispatcher: Dispatcher, backend: Backend, host: HostPool, limit: ThreadLimit
    ) -> None:
        self.staging = Staging(dispatcher, None if backend.shared else backend.driver)
        self._dispatcher = dispatcher
        self._driver = backend.driver
        self._host = host
        self._limit = limit

    def run(self, move: Move) -> None:
        """On a worker, do a whole move."""
        storage, layout, array, up = move.storage, move.layout, move.array, move.up
        memory = storage.memory
        if not layout.nbytes:
            return
        if not layout.is_ordered:
            layout, array = layout.in_order(array)
        if move.checked:
            source = array if up else np.empty(layout.shape, layout.dtype)
            if not up:
                self.run(Move(storage, layout, source, up))
            try:
                check_fit(source, layout.dtype if up else array.dtype)
            except InvalidArgumentError as error:
                raise Refusal(error) from None
            if not up:
                np.copyto(array, source, "unsafe")
                return
        if memory.host is not None and np.may_share_memory(layout.over(memory.host), array):
            copy_shared(memory.host, layout, array, up)  # Pieces would overwrite each other.
            return
        direct = False
        if memory.host is None:
            self.staging.prepare()
            if not layout.dense and memory.row is None and is_scattered(layout):
                axes = order_for_few_boxes(layout)
                layout, array = layout.transposed(axes), array.transpose(axes)
            if has_same_bytes(array, layout, keeps_gaps=not (up or move.is_ours)):
                if not move.is_pinned:
                    self.pin_if_reused(array)
                direct = move.is_pinned or self._host.is_pinned(array)
        if layout.dense and array.flags.c_contiguous and memory.row is None:
            layout, array = Layout((array.size,), layout.dtype, layout.offset), array.reshape(-1)
        is_whole = direct and self._dispatcher.sharing is None
        pieces = layout.pieces(
            array, layout.nbytes if is_whole else self._piece_size(layout.nbytes)
        )
        move_piece = partial(self._move_piece, memory, storage.device, up, direct)
        ParallelCopy(self.staging, self._dispatcher, pieces, move_piece).run()

    def copy(self, target: NDArray, source: NDArray) -> None:
        """On a worker, copy between two host arrays of one shape, in pieces, side by side."""
        if (size := self._piece_size(target.nbytes)) >= target.nbytes:
            np.copyto(target, source, "unsafe")
            return
        layout = Layout(target.shape, target.dtype)
        sources = dict(layout.pieces(source, size))
        targets = {part.offset: piece for part, piece in layout.pieces(target, size)}

        def copy_piece(slot: Slot, part: Layout, piece: NDArray) -> None:
            np.copyto(targets[part.offset], piece, "unsafe")

        ParallelCopy(self.staging, self._dispatcher, iter(sources.items()), copy_piece).run()

    def pin_if_reused(self, array: NDArray) -> None:
        """On a worker, pin an array of the pool's whose memory has served before."""
        if self._host.is_reused(array):
            with contextlib.suppress(OutOfMemoryError):  # Staging serves as well.
                self._host.pin(array)

    def _piece_size(self, nbytes: int) -> int:
        """Each piece costs turns at the GIL, so transfers that overlap each other stay whole."""
        parts = min(_PARTS // max(self._limit.running, 1), nbytes // _SMALLEST_PIECE)
        size = nbytes // max(parts, 1)
        return min(size + size // 32, PIECE)  # Whole rows must not leave a crumb for one more.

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
            copy_shared(memory.host, layout, array, up)
            return
        assert self._driver is not None
        if device not in slot.queues:
            slot.queues[device] = self._driver.create_queue(device, False, False)
        staged = array if direct else np.ndarray(layout.shape, layout.dtype, slot.memory)
        if up and not direct:
            np.copyto(staged, array, "unsafe")
        host, start = bytes_of(staged), 0
        slot.moved += 0 if direct else layout.nbytes
        for box in layout.boxes(memory.row):
            part = host[start : (start := start + box.nbytes)]
            self._driver.transfer(memory, box, part, up, slot.queues[device])
        if not up and not direct:
            np.copyto(array, staged, "unsafe")


def has_same_bytes(array: NDArray, layout: Layout, *, keeps_gaps: bool) -> bool:
    """Whether a driver can move an array as it is.

    The gaps in the records of a user's array may be other fields, as in ``table[["x", "y"]]``. A
    read that ``keeps_gaps`` must therefore assign to it field by field.
    """
    if array.dtype != layout.dtype or not array.flags.c_contiguous:
        return False
    return not (keeps_gaps and array.dtype.names) or bool(used_bytes(array.dtype).all())


def bytes_of(array: NDArray) -> NDArray:
    return array.reshape(-1).view(np.uint8)


def copy_shared(host: NDArray, layout: Layout, array: NDArray, up: bool) -> None:
    dst, src = (layout.over(host), array) if up else (array, layout.over(host))
    # NumPy's own care for overlap misses 1-d arrays whose strides differ.
    np.copyto(dst, src.copy() if np.may_share_memory(dst, src) else src, "unsafe")
