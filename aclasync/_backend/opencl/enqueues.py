"""The calls that put work into a driver's queues."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Sequence
from ctypes import byref, c_void_p
from typing import Any

from ..._core.layout import Box
from ..._core.signature import Grid
from ..._core.types import NDArray
from .. import protocol
from ..protocol import Events, HostBytes, NewEvents
from . import moves
from .api import QUICK, SLOW, call, failure, size
from .events import RawEvent, release, wait_list
from .foreign import ForeignEvent
from .handles import POINTER_SIZE, ClMemory
from .quirks import Quirks


class ClEnqueues:
    """The base of `ClDriver`. Each of these calls is the last frame of a user's call."""

    _alignment: int

    def __init__(self, quirks: Quirks) -> None:
        self.markers_tell_failures = quirks.markers_tell_failures
        self.polls_only_markers = quirks.locks_running_events
        self.refuses_lone_buffer_images = quirks.crashes_on_lone_buffer_images
        self._quirks = quirks
        self._counts_pixels = False
        # PoCL 3 allocates memory at its first use, and crashes if two threads get there at once.
        self._first_use = threading.Lock()

    def launch(
        self, kernel: Any, values: Sequence[Any], grid: Grid, queue: Any, events: NewEvents
    ) -> None:
        current = kernel.values
        for index, value in enumerate(values):
            if value != current[index]:
                if type(value) is ClMemory:
                    code = QUICK["SetKernelArg"](kernel.value, index, POINTER_SIZE, value.argument)
                elif type(value) is bytes:
                    code = QUICK["SetKernelArg"](kernel.value, index, size(len(value)), value)
                else:
                    kernel.set_other(values, index)
                    continue
                if code:
                    raise kernel.refusal(index, code)
                current[index] = value
        if grid is not kernel.grid:
            kernel.set_grid(grid)
        axes, offset, total, local = kernel.grid_arguments
        place = None if events is None else byref(event := RawEvent())
        if code := (SLOW if kernel.cold else QUICK)["EnqueueNDRangeKernel"](
            queue.value, kernel.value, axes, offset, total, local, 0, None, place
        ):
            raise failure("clEnqueueNDRangeKernel", code)
        if events is not None:
            events.append(event)
        if kernel.cold and not kernel.blocks:
            kernel.cold.discard(queue.device)

    def copy(self, dst: Any, to: Box, src: Any, at: Box, queue: Any, events: NewEvents) -> None:
        if to.repeats or dst.row or src.row:
            if not (dst.row or src.row) and (self._overhangs(dst, to) or self._overhangs(src, at)):
                (to_rest, to_last), (at_rest, at_last) = to.split_last(), at.split_last()
                self.copy(dst, to_rest, src, at_rest, queue, None)
                self.copy(dst, to_last, src, at_last, queue, events)
            else:
                _enqueue(QUICK, *self._shaped_copy(dst, to, src, at), queue, events)
            return
        place = None if events is None else byref(event := RawEvent())
        if code := QUICK["EnqueueCopyBuffer"](
            queue.value, src.value, dst.value, size(at[0]), size(to[0]), size(to[1]), 0, None, place
        ):
            raise failure("clEnqueueCopyBuffer", code)
        if events is not None:
            events.append(event)

    def _overhangs(self, memory: ClMemory, box: Box) -> bool:
        """Whether the driver would refuse the box for the gap after its last row or slice."""
        count, stride = box.repeats[0]
        return self._quirks.wants_whole_rows and count * stride > memory.size()

    def _shaped_copy(self, dst: Any, to: Box, src: Any, at: Box) -> moves.Call:
        if self._counts_pixels and src.row is not None and dst.row is None:
            pixels, rest = divmod(to.offset, src.pixel)
            assert not rest, "a copy to the middle of a pixel goes through a temporary buffer"
            to = Box(pixels, to.width, to.repeats)
        elif self._quirks.misplaces_sub_buffers_for_images and src.base and dst.row is not None:
            src, at = _within_root(src, at)
        elif self._quirks.crashes_on_shaped_sub_buffers:
            (dst, to), (src, at) = _within_root(dst, to), _within_root(src, at)
        return moves.copy_call(dst, to, src, at)

    def fill(self, memory: Any, box: Box, pattern: bytes, queue: Any, events: NewEvents) -> None:
        offset, width, _ = box
        if offset + width > protocol.LARGEST_FILL:  # A sub-buffer keeps the offset small too.
            offset %= self._alignment
            memory.prune()
            memory = memory.window(box.offset - offset, offset + width)
        place = None if events is None else byref(event := RawEvent())
        if code := QUICK["EnqueueFillBuffer"](
            queue.value,
            memory.value,
            pattern,
            size(len(pattern)),
            size(offset),
            size(width),
            0,
            None,
            place,
        ):
            raise failure("clEnqueueFillBuffer", code)
        if events is not None:
            events.append(event)

    def start_transfer(
        self,
        memory: Any,
        box: Box,
        host: HostBytes,
        up: bool,
        queue: Any,
        events: NewEvents,
        library: dict[str, Any] = QUICK,
    ) -> None:
        offset, width, repeats = box
        if repeats or memory.row:
            if not memory.row and self._overhangs(memory, box):
                rest, last = box.split_last()
                end = copy.copy(host)
                end.address = c_void_p((host.address.value or 0) + rest.nbytes)
                self.start_transfer(memory, rest, host, up, queue, None, library)
                self.start_transfer(memory, last, end, up, queue, events, library)
            else:
                move = moves.transfer_call(memory, box, host.address, up)
                _enqueue(library, *move, queue, events)
            return
        name = "EnqueueWriteBuffer" if up else "EnqueueReadBuffer"
        place = None if events is None else byref(event := RawEvent())
        if code := library[name](
            queue.value, memory.value, 0, size(offset), size(width), host.address, 0, None, place
        ):
            raise failure(f"cl{name}", code)
        if events is not None:
            events.append(event)

    def transfer(self, memory: Any, box: Box, host: NDArray, up: bool, queue: Any) -> None:
        # Not a blocking enqueue, with which NVIDIA's threads get in each other's way.
        events: list[Any] = []
        with contextlib.nullcontext() if memory.used else self._first_use:
            self.start_transfer(memory, box, HostBytes(host), up, queue, events, SLOW)
            memory.used = True
        try:
            call(SLOW, "WaitForEvents", 1, byref(events[0]))
        finally:
            SLOW["ReleaseEvent"](events[0])

    def mark(self, queue: Any) -> RawEvent:
        if code := QUICK["EnqueueMarkerWithWaitList"](
            queue.value, 0, None, byref(event := RawEvent())
        ):
            raise failure("clEnqueueMarkerWithWaitList", code)
        return event

    def follow(self, queue: Any, ours: Events, theirs: Sequence[Any] = ()) -> None:
        for event in theirs:
            ForeignEvent(event).flush()
        events = [*[RawEvent(event.int_ptr) for event in theirs], *ours]
        handles = wait_list(events) or None
        call(QUICK, "EnqueueBarrierWithWaitList", queue.pointer, len(events), handles, None)
        if events and queue.may_reorder:
            # PoCL puts later commands behind a queue's last barrier only, and a barrier that has
            # a list behind no earlier one. A barrier with no list follows them all.
            call(QUICK, "EnqueueBarrierWithWaitList", queue.pointer, 0, None, None)

    def flush(self, queue: Any) -> None:
        if code := QUICK["Flush"](queue.value):
            raise failure("clFlush", code)

    def finish(self, queue: Any) -> None:
        call(SLOW, "Finish", queue.pointer)

    def acknowledge(self, events: Events) -> None:
        if code := QUICK["WaitForEvents"](len(events), wait_list(events)):
            raise failure("waiting for a command that has ended", code)

    def release_events(self, events: Events) -> None:
        release(events)


def _within_root(memory: ClMemory, box: Box) -> tuple[ClMemory, Box]:
    """Return the same bytes as a part of the parent, if the memory is a user's sub-buffer."""
    if memory.root == memory.pointer:
        return memory, box
    return ClMemory(memory.root), Box(memory.base + box.offset, box.width, box.repeats)


def _enqueue(
    library: dict[str, Any], name: str, args: tuple[Any, ...], queue: Any, events: NewEvents
) -> None:
    place = None if events is None else byref(event := RawEvent())
    if code := library[name](queue.value, *args, 0, None, place):
        raise failure(f"cl{name}", code)
    if events is not None:
        events.append(event)
