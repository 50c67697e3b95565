"""`Scope.stream`: a bounded, ordered pipeline. This is its input and its consumer's side."""

from __future__ import annotations

import inspect
import itertools
import logging
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Iterable,
    Iterator,
    Sequence,
)
from functools import partial
from types import TracebackType
from typing import Generic, Self, TypeAlias, TypeVar, cast

from .._core.errors import ClosedError, InvalidArgumentError, InvalidObjectStateError
from .._core.lifetime import ScopeState
from .._engine.loop import Signal, atomic, gravest, is_cancellation, will_repeat
from .._engine.reporting import combine
from .._runtime.runtime import Runtime
from .refills import Refills, Use

_Source: TypeAlias = Iterator[object] | AsyncIterator[object]
R = TypeVar("R")
_log = logging.getLogger("aclasync")
DEPTH = 8
_IDLE_ITEM = 1.0  # After this many seconds with no command, an item may be waiting for a later one.


class Item(Generic[R]):
    """One value of the input, from when it is taken until its result is."""

    __slots__ = ("error", "index", "ready", "result", "use")

    def __init__(self, index: int) -> None:
        self.index = index
        self.use: Use | None = None  # of buffers that the input may refill
        self.ready = False
        self.result: R | None = None
        self.error: Exception | None = None

    def prepare_result(self) -> None:
        """The consumer is about to take it."""

    def discard_result(self) -> None:
        """Nobody will take it."""


class Stream(Generic[R]):
    """What `Scope.stream` returns: enter it with ``async with``, then use ``async for``."""

    def __init__(
        self,
        runtime: Runtime,
        scope: ScopeState,
        items: Iterable[object] | AsyncIterable[object],
        depth: int,
        devices: Sequence[int],
    ) -> None:
        if not isinstance(items, (Iterable, AsyncIterable)):
            raise InvalidArgumentError(f"stream takes a sync or async iterable, not {items!r}")
        self._runtime = runtime
        self._scope = scope
        self._items = items
        self._depth = depth
        self._devices = devices
        self._window: deque[Item[R]] = deque()  # These are taken, and not yet consumed.
        self._refills = Refills(items, depth, scope)
        self._on_show: Use | None = None  # buffers that the consumer's latest result is a view of
        self._closing_error: Exception | None = None  # of the input
        self._taken = 0
        self._reading = runtime.loop.cancel_scope()
        self._is_reading = False  # whether the input's own code is running
        self._exhausted = False
        self._is_awaited = False  # whether the consumer waits for a result
        self._room = Signal(runtime.loop)
        self._news = Signal(runtime.loop)
        self._entered = False
        self._closed = False

    @atomic
    async def __aenter__(self) -> Self:
        self._runtime.check()
        self._scope.check()
        if self._entered:
            raise InvalidObjectStateError("this stream was entered before: call stream() again")
        self._entered = True
        self._manager = self._runtime.loop.nursery()
        self._nursery = await self._manager.__aenter__()
        self._maps = self._runtime.waiter.open_maps()
        feed = self._runtime.waiter.inside(self._maps, self._feed)
        self._note_open()
        self._nursery.start_soon(feed, name="aclasync stream")
        return self

    @atomic
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._closed = True
        self._news.wake()
        self._room.wake()
        self._cancel_items()
        if self._is_reading:  # Otherwise it is closed, and its own cleanup may still await.
            self._reading.cancel()
        outcome = error
        try:
            # An ordinary error stays bare. A cancellation may be the nursery's own, to catch.
            if error is None or not is_cancellation(error):
                await self._manager.__aexit__(None, None, None)
            elif await self._manager.__aexit__(kind, error, traceback):
                outcome = None
        except BaseException as raised:
            while isinstance(raised, BaseExceptionGroup) and len(raised.exceptions) == 1:
                raised = raised.exceptions[0]
            was_cancelled = error is not None and is_cancellation(error)
            outcome = raised if was_cancelled else gravest(error, raised)
        outcome = await self._see_items_out(outcome)
        unreached = [item for item in self._window if item.error is not None]
        while self._window:
            self._window.pop().discard_result()
        if outcome is None or is_cancellation(outcome):
            for item in unreached:
                message = "a stream ended before item %d, which failed"
                _log.warning(message, item.index, exc_info=item.error)
        else:
            combine(outcome, [item.error for item in unreached if item.error is not None])
        if self._closing_error is not None:
            outcome = combine(outcome, [self._closing_error])
        if outcome is not None and outcome is not error:
            raise outcome
        return outcome is None

    def __aiter__(self) -> Self:
        return self

    @atomic
    async def __anext__(self) -> R:
        """Cancellation: no result is lost."""
        if not self._entered:
            raise InvalidObjectStateError("write `async with scope.stream(...) as results:` first")
        self._runtime.check_thread()
        window = self._window
        self._end_show()
        if self._has_result():
            await self._runtime.loop.checkpoint()
        while not self._closed and not self._has_result():
            self._is_awaited = True
            try:
                await self._wait_for_news()
            finally:
                self._is_awaited = False
        if self._closed:
            raise ClosedError("the stream has ended: iterate inside its `async with` block")
        if not window:
            raise StopAsyncIteration
        item = window.popleft()
        item.prepare_result()
        self._note_room()
        if item.use is not None:
            self._end_show()
            self._on_show = item.use
        if isinstance(item.error, StopAsyncIteration):
            raise RuntimeError("a stream's item raised StopAsyncIteration") from item.error
        if item.error is not None:
            try:
                raise item.error
            finally:
                item.error = None  # Its traceback holds the item.
        return cast("R", item.result)  # It is None only if the item cancelled its own scope.

    # What depends on the way in which items run

    async def _start(self, index: int, box: list[object]) -> None:
        """Put an item in the window for the value of which ``box`` is the only holder."""
        raise NotImplementedError

    async def _wait_for_news(self) -> None:
        raise NotImplementedError

    def _cancel_items(self) -> None:
        raise NotImplementedError

    async def _see_items_out(self, outcome: BaseException | None) -> BaseException | None:
        """Wait for those that have no task, and return the exception that is in flight then."""
        return outcome

    def _note_open(self) -> None:
        """It was entered."""

    def _has_result(self) -> bool:
        """Whether the consumer can be given an item, or the end."""
        return self._window[0].ready if self._window else self._exhausted

    def _has_room(self) -> bool:
        return len(self._window) < self._depth and not self._refills.blocker()

    def _note_room(self) -> None:
        self._room.wake()

    def _next(self, source: AsyncIterator[object], end: object) -> Awaitable[object]:
        return anext(source, end)

    def _note_pause(self) -> None:
        """No further item will be taken for now."""

    # The rest

    def _choose_device(self, index: int, busy: Sequence[int]) -> int:
        """Return the device that has the fewest items running. Among equals they take turns."""
        devices = self._devices
        first = devices[index % len(devices)]
        return first if len(devices) == 1 else min((first, *devices), key=busy.count)

    def _end_show(self) -> None:
        if self._on_show is not None:
            self._on_show.end()
            self._on_show = None
            self._room.wake()

    async def _feed(self) -> None:
        # This scope is entered first, since a generator may leave its own open as it yields.
        with self._reading:
            try:
                items = self._items
                source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
                try:
                    await self._take_all(source)
                finally:
                    self._is_reading = False
                    self._note_pause()
                    await self._close(source)
            except BaseException as error:
                if self._closed and isinstance(error, Exception):
                    self._closing_error = error
                    return
                item: Item[R] = Item(self._taken)
                item.error, item.ready = await self._as_input_failure(error), True
                self._window.append(item)
        self._exhausted = True
        self._news.wake()

    async def _take_all(self, source: _Source) -> None:
        end, is_async = object(), isinstance(source, AsyncIterator)
        for index in itertools.count():
            self._taken = index
            while not (self._closed or self._has_room()):
                self._note_pause()
                await self._wait_for_room()
            if self._closed:
                return
            self._is_reading = True
            if is_async:
                box = [await self._next(cast("AsyncIterator[object]", source), end)]
            else:
                box = [next(cast("Iterator[object]", source), end)]
            self._is_reading = False
            if box[0] is end or self._closed:
                return
            await self._start(index, box)

    async def _wait_for_room(self) -> None:
        """Items may wait for later ones, so an idle item does not hold the input up for ever."""
        blocker, order = self._refills.blocker(), self._runtime.order
        if blocker is None or blocker.is_on_show:
            await self._room.wait()
            return
        dispatcher, serial = self._runtime.dispatcher, order.context.latest

        def look() -> None:
            if order.context.latest == serial and not (
                order.pending or order.internal or dispatcher.active
            ):
                blocker.stop_blocking()
            self._room.wake()

        dispatcher.watcher.call_later(_IDLE_ITEM, ring := partial(dispatcher.inbox.post, look))
        try:
            await self._room.wait()
        finally:
            dispatcher.watcher.cancel(ring)

    async def _close(self, source: _Source) -> None:
        """End a generator in the task that read it, where the blocks inside it were entered."""
        try:
            if inspect.isasyncgen(source):
                await source.aclose()
            elif inspect.isgenerator(source):
                source.close()
        except BaseExceptionGroup as group:  # A nursery in it has wrapped the GeneratorExit.
            if (errors := group.split(GeneratorExit)[1]) is not None:
                raise errors from None

    async def _as_input_failure(self, error: BaseException) -> Exception:
        if self._closed or not will_repeat(error):
            return self._as_failure(error)
        await self._runtime.loop.check_cancelled()
        failure = RuntimeError("a cancel scope inside a stream's input was cancelled as it yielded")
        failure.__cause__ = error
        return failure

    def _as_failure(self, error: BaseException) -> Exception:
        """Return the error to raise in an item's place, or raise what must end the task."""
        if isinstance(error, Exception):
            return error
        if self._closed or not is_cancellation(error) or will_repeat(error):
            raise error
        # It awaited a future that was cancelled. Passed on, that would end the stream in silence.
        failure = RuntimeError("a stream's item was cancelled, though the stream was not")
        failure.__cause__ = error
        return failure

    def _end_use(self, item: Item[R], use: Use) -> None:
        """Free the item's buffers for the input, unless the consumer has yet to see them."""
        if use.was_overwritten and item.error is None:
            item.error = InvalidObjectStateError(
                f"the stream's input refilled the buffer of item {item.index} while that was "
                "running: yield a copy. Without one, buffers must come round in a fixed order, and "
                "no item may wait for a later one"
            )
        if item.error is not None or not use.shows_in(item.result):
            use.end()
            item.use = None
        else:
            use.is_on_show = True
        self._room.wake()
