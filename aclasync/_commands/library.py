"""``run_cl`` as an action."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import cast

from .._backend.calls import CopyCall, MarkCall
from .._backend.opencl.public import ClArray, ClQueue
from .._backend.protocol import Memory, Window
from .._core.command import Action, Command, Completion, Step
from .._core.errors import AclError, InvalidArgumentError
from .._engine.lanes import Kind, Lane
from .._engine.steps import CutShort, DeviceStep, Preamble, ThreadStep, enqueue_all
from .._memory.requests import Request
from .._resources.borrow import HandBack
from .._resources.view import View
from .._runtime.runtime import Runtime
from .aligned_copies import Span, there_and_back, written_twice
from .user_call import AnyCall

_MAX_LANES = 16  # Past this many, the queues of libraries that are not at work are given back.
# Libraries such as VkFFT keep their state for the whole process, and take no lock of their own.
_one_at_a_time = threading.Lock()


class LibraryCall(Action):
    """Makes a user's call with pyopencl's arrays."""

    def __init__(self, call: AnyCall, device: int, queue: ClQueue | None) -> None:
        super().__init__(call.label, call.uses, call.keeps)
        self.call, self._device, self._queue = call, device, queue
        # Views off the device's alignment are lent as copies. This says how each is used.
        self.copied: dict[Span, int] = {}
        for view, use in zip(call.views, call.uses, strict=True):
            if view.image is not None or not view.layout.dense:
                raise InvalidArgumentError(
                    f"run_cl takes tensors, not an image or a region of {view.life.label}: "
                    "copyto() it into one first"
                )
            if view.layout.nbytes and view.layout.offset % call.runtime.alignment:
                self.copied[_span(view)] = use[3]  # The outputs come last.
        if (storage := written_twice(self.copied, call.uses)) is not None:
            raise InvalidArgumentError(
                f"{call.label} writes two overlapping views of {storage.label}, and one starts "
                "off the device's alignment, so it is copied: pass one view that covers both"
            )
        self.lane()  # This refuses a queue of another context.

    def lane(self) -> Lane:
        """Return the same lane for every call, since libraries tie their plans to a queue."""
        runtime, key = (
            self.call.runtime,
            self._device if self._queue is None else (id(self._queue),),
        )
        if (lane := runtime.library_lanes.get(key)) is None:
            assert runtime.lanes is not None
            if self._queue is None:
                lane = runtime.lanes.create("queue for libraries", Kind(self._device))
                lane.expose(1)
            else:
                handle, kind = runtime.need_driver("run_cl").interop.share_queue(self._queue)
                _give_back_idle_lanes(runtime)
                lane = runtime.lanes.create("a library's queue", Kind(*kind), handle)
            runtime.library_lanes[key] = lane
        return lane

    def begin(self) -> Step:
        return _Gathering(self) if self.copied else _Call(self, None)


def _span(view: View) -> Span:
    return view.storage, view.layout.offset, view.layout.end


def _give_back_idle_lanes(runtime: Runtime) -> None:
    lanes = runtime.library_lanes
    for key, lane in tuple(lanes.items()) if len(lanes) > _MAX_LANES else ():
        if isinstance(key, tuple) and not lane.users and not lane.calls:
            runtime.releaser.discard(lane.queue)
            del lanes[key]


class _Gathering(Preamble):
    """Gets the buffers for the copies."""

    def __init__(self, action: LibraryCall) -> None:
        self._action = action
        self._request: Request | None = None

    def advance(self, command: Command) -> Step | None:
        action = self._action
        if self._request is None:
            sizes = [hi - lo for _, lo, hi in action.copied]
            self._request = action.call.runtime.allocator.loans.lend(
                command, sizes, "a temporary copy"
            )
        return _Call(action, self._request) if self._request.blocks else None

    def release(self) -> None:
        if self._request is not None:
            self._action.call.runtime.allocator.loans.cancel(self._request)


class _Call(ThreadStep):
    def __init__(self, action: LibraryCall, request: Request | None) -> None:
        super().__init__(action.call.runtime.libraries)
        self._action, self._request = action, request
        self._driver = action.call.runtime.need_driver("run_cl")
        self._lane = action.lane()
        self._lane.users += 1
        self._events: list[object] = []
        self._copies: dict[Span, Memory] = {}
        for span, block in zip(action.copied, request.blocks if request else (), strict=True):
            self._copies[span] = block.memory
            block.never_reuse()
        for view in action.call.views:
            view.storage.never_reuse()

    def run(self) -> None:
        call, arrays = self._action.call, self._lend()
        try:
            with _one_at_a_time:
                call.make(arrays)
        except BaseException:
            # Its error would let the memory go at once, so first see its work out.
            self._take_back(arrays)
            with contextlib.suppress(Exception):
                self._wait_for([MarkCall(self._events, [self._lane.queue], True)])
            raise
        self._take_back(arrays)

    def _lend(self) -> list[ClArray]:
        call, arrays = self._action.call, []
        with call.runtime.dispatcher.inbox.exclusive():
            queue = self._lane.open()
            for view in call.views:
                layout = view.layout
                window = Window(view.storage.memory, layout.offset, layout.nbytes)
                if _span(view) in self._copies:
                    window = Window(self._copies[_span(view)], 0, layout.nbytes)
                arrays.append(self._driver.interop.lend(window, layout.shape, layout.dtype, queue))
        if self._copies:
            self._wait_for(there_and_back(self._action.copied, self._copies)[0])
        return arrays

    def _wait_for(self, calls: Sequence[CopyCall | MarkCall]) -> None:
        exclusive = self._action.call.runtime.dispatcher.inbox.exclusive
        driver, events = self._driver, cast("list[Completion]", [])
        try:
            try:
                with exclusive():
                    enqueue_all(calls, self._lane, events)
            except CutShort as cut:
                raise cut.error from None
            finally:
                if events:
                    self._finish()
            driver.acknowledge(events)  # This raises if one has failed.
        finally:
            with exclusive():
                driver.release_events(events)

    def _finish(self) -> None:
        """Even if it raises, the queue is empty or the context is lost."""
        try:
            self._driver.finish(self._lane.open())
        except AclError:
            self._action.call.runtime.dispatcher.care.finish_on_worker(self._lane)
            raise

    def _take_back(self, arrays: Sequence[ClArray]) -> None:
        for array in arrays:
            self._events += self._driver.interop.disarm(array)

    def sequel(self) -> DeviceStep:
        events, self._events = self._events, []
        _, back = there_and_back(self._action.copied, self._copies)
        return HandBack([self._lane], events, back, self)

    def release(self) -> None:
        self._lane.users -= 1
        if self._request is not None:
            self._action.call.runtime.allocator.loans.cancel(self._request)
