"""``copyto``, ``fill`` and the zeroing of a new tensor, as actions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from .._backend import protocol
from .._backend.calls import Call
from .._backend.protocol import Memory, NewEvents
from .._core.command import READ, REPLACE, Action, Command, Kept, Step, Use
from .._core.costs import Cost, cost_of
from .._core.errors import InvalidArgumentError
from .._core.layout import Box, Layout
from .._core.types import MIB, NDArray
from .._core.values import packer
from .._engine.lanes import LIGHT, MARKED, Lane
from .._memory.staging import INLINE
from .._memory.steps import (
    Calls,
    CallsWithScratch,
    Side,
    can_copy_directly,
    copy_calls,
    fill_calls,
    fitting_pattern,
    repeats_in_pattern,
)
from .._memory.unwritten import Flow
from .._resources.array import view_of
from .._resources.queue_state import QueueState
from .._resources.tensor import make_layout
from .._resources.transferring import see_through
from .._resources.view import View
from .._runtime.runtime import Runtime
from .hosttask import HostTask
from .user_call import UserCall

LARGE = 4 * MIB  # A copy or a fill of this much may take long, so its end gets a mark.
_SEQUENCES = (tuple, list, np.ndarray)


def make_copy(queue: QueueState, dst: object, src: object) -> Action:
    runtime, target, source = queue.runtime, view_of(dst, "dst"), view_of(src, "src")
    uses = (source.use(runtime, READ), target.use(runtime, REPLACE))
    to, at = target.layout, source.layout
    if to is not at and (to.shape != at.shape or to.dtype != at.dtype):
        raise InvalidArgumentError(
            f"cannot copy {source.life.label}, {at.shape} of {at.dtype}, to "
            f"{target.life.label}, {to.shape} of {to.dtype}: copyto converts nothing, "
            "but reshape() and view() can make them agree"
        )
    if not (to.is_ordered and at.is_ordered):
        raise InvalidArgumentError(
            f"cannot copy {source.life.label} to {target.life.label}: no driver copies a region "
            'that is reversed or transposed, but ops.elementwise(scope, "y = x", x=src, y=dst) does'
        )
    if runtime.driver is None or not to.nbytes:
        return _HostCopy(target, source, uses)
    if not (target.storage.memory.is_copyable and source.storage.memory.is_copyable):
        call = UserCall(runtime, _assign, [source], [target], "copy")
        call.label, call.uses = _HostCopy(target, source, uses).label, list(uses)
        return HostTask(call)
    return device_copy(queue, target, source, uses)


def device_copy(queue: QueueState, target: View, source: View, uses: Sequence[Use]) -> Calls:
    to, at = target.storage.memory, source.storage.memory
    is_plain = target.layout.dense and source.layout.dense and not (to.row or at.row)
    if is_plain and target.storage is not source.storage:
        return _RunCopy(target, source, uses)
    # Not every driver can copy from an image to an offset that is not a whole number of pixels.
    splits_a_pixel = to.row is None and target.layout.offset % at.pixel
    if not splits_a_pixel and can_copy_directly(_side(target), _side(source)):
        return _DeviceCopy(target, source, uses)
    return _CopyThroughScratch(queue, target, source, uses)


def _assign(source: NDArray, target: NDArray) -> None:
    target[...] = source.copy()  # They may overlap.


def _side(view: View) -> Side:
    return view.storage.memory, view.layout


class _Copy(Action):
    def __init__(self, target: View, source: View, uses: Sequence[Use]) -> None:
        self._target, self._source, self.uses = target, source, uses
        if target.layout.nbytes >= LARGE:
            self.pace = MARKED

    @property
    def label(self) -> str:
        return f"copy of {self._source.life.label} to {self._target.life.label}"

    @property
    def keeps(self) -> Sequence[Kept]:
        return self._target.lives + self._source.lives

    @property
    def flow(self) -> Flow:
        return Flow(target=self._target, source=self._source)

    def cost(self) -> Cost:
        return cost_of(type(self).__name__, self._target.layout.nbytes)


class _HostCopy(_Copy):
    """A copy on `Target.CPU`, which is a transfer from the source's own bytes."""

    def begin(self) -> Step | None:
        host, target = self._source.storage.memory.host, self._target
        if host is None or not target.layout.nbytes:
            return None
        array = self._source.layout.over(host)
        return target.runtime.transfers.plan(target.transfer("copy", (), array, True))


class _DeviceCopy(_Copy, Calls):
    def calls_through(self, buffers: Sequence[Memory]) -> Iterable[Call]:
        return copy_calls(_side(self._target), _side(self._source))


class _RunCopy(_DeviceCopy):
    """A copy between runs of bytes in two buffers, which is always one call."""

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        target, source = self._target, self._source
        to, at = target.layout.run, source.layout.run
        lane.driver.copy(target.storage.memory, to, source.storage.memory, at, lane.queue, events)
        return 1


class _CopyThroughScratch(_Copy, CallsWithScratch):
    def __init__(self, queue: QueueState, target: View, source: View, uses: Sequence[Use]) -> None:
        super().__init__(target, source, uses)
        self._allocator, self._account = queue.runtime.allocator, queue.owner.account
        self.sizes = [target.layout.nbytes]

    def calls_through(self, buffers: Sequence[Memory]) -> Iterable[Call]:
        middle = (buffers[0], Layout(self._target.layout.shape, self._target.layout.dtype))
        there = copy_calls(middle, _side(self._source))
        return itertools.chain(there, copy_calls(_side(self._target), middle))


def make_fill(runtime: Runtime, tensor: object, value: object) -> Action:
    target = view_of(tensor, "what is filled")
    use, layout = target.use(runtime, REPLACE), target.layout
    pattern = fill_pattern(target, value)
    is_run = layout.dense and runtime.driver is not None and target.storage.memory.row is None
    if is_run and (repeats := _repeats(layout.run, len(pattern))):
        return Fill(target, use, pattern * repeats)
    if is_run and layout.nbytes and (fitting := fitting_pattern(pattern, layout.offset)):
        return Fill(target, use, fitting)
    return _HostFill(target.transfer("fill", (use,), filled_with(layout, pattern), True))


@functools.lru_cache
def _repeats(run: Box, nbytes: int) -> int:
    return run.width and repeats_in_pattern(run, nbytes)


def fill_pattern(target: View, value: object) -> bytes:
    """Return the bytes of one element. An image, or a region of one, also takes a whole pixel."""
    layout = target.layout
    try:
        if not isinstance(value, _SEQUENCES) or layout.dtype.names is not None:
            return packer(layout.dtype)(value)
        parts = list(value) if getattr(value, "ndim", None) != 0 else [value]
        if len(parts) != 1 and (len(parts),) != layout.shape[-1:]:
            raise ValueError("it takes one value, or one for each place on its last axis")
        return b"".join(map(packer(layout.dtype), parts))
    except ValueError as error:
        raise InvalidArgumentError(
            f"cannot fill {target.life.label}, of {layout.dtype}, with {value!r}: {error}"
        ) from None


def filled_with(layout: Layout, pattern: bytes) -> NDArray:
    """Return what a fill leaves, as an array that takes no memory."""
    row = np.frombuffer(pattern, layout.dtype)
    return np.broadcast_to(row.reshape(() if row.size == 1 else -1), layout.shape)


class _HostFill(Action):
    """A fill that no driver can do, which is a transfer."""

    works_on_host = True

    def __init__(self, transfer: Action) -> None:
        super().__init__(transfer.label, transfer.uses, transfer.keeps)
        self._transfer = transfer

    @property
    def flow(self) -> object:
        return self._transfer.flow

    def begin(self) -> Step | None:
        return self._transfer.begin()


class Fill(Calls):
    """Fills a run of bytes with a pattern that drivers take."""

    verb = "fill"

    def __init__(self, target: View, use: Use, pattern: bytes) -> None:
        self._target, self.uses, self._pattern = target, (use,), pattern
        if target.layout.nbytes >= LARGE:
            self.pace = MARKED

    @property
    def label(self) -> str:
        return f"{self.verb} of {self._target.life.label}"

    @property
    def keeps(self) -> Sequence[Kept]:
        return self._target.lives

    def cost(self) -> Cost | None:
        return None if self.pace == LIGHT else cost_of("fill", self._target.layout.nbytes)

    def calls_through(self, buffers: Sequence[Memory]) -> Iterable[Call]:
        memory, layout = self._target.storage.memory, self._target.layout
        return fill_calls(memory, layout.offset, layout.end, self._pattern)

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        target = self._target
        if (run := target.layout.run).width > protocol.LARGEST_FILL:
            return Calls.enqueue(self, lane, events)
        lane.driver.fill(target.storage.memory, run, self._pattern, lane.queue, events)
        return 1


async def zero(view: View) -> None:
    """Clear a tensor that has just been made. As with a small write, that may need no wait."""
    runtime, storage, nbytes = view.runtime, view.storage, view.layout.nbytes
    use = (storage, 0, nbytes, REPLACE)
    if storage.memory.host is not None:
        zeros = np.broadcast_to(np.uint8(0), nbytes)
        as_bytes = view.derive(make_layout(nbytes, zeros.dtype))
        await see_through(runtime, as_bytes.transfer("zeroing", (use,), zeros, True), storage.owner)
        return
    fill = Fill(view, use, bytes(_repeats(view.layout.run, 1)))
    fill.verb, fill.pace = "zeroing", LIGHT if nbytes <= INLINE else MARKED
    # It waits behind no queue's kernels, unless those had its memory.
    earlier = storage.points_on_memory()
    lane = cast("Lane", earlier[0].place) if earlier else None
    lane = lane or runtime.transfers.free_lane(storage, nbytes, True)
    point = runtime.dispatcher.submit(fill, lane, None, storage.owner)
    if fill.pace == MARKED or type(point) is Command:
        await runtime.waiter.wait_or_withdraw(point)
