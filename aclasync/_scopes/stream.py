"""`Scope.stream`: a bounded, ordered pipeline of child scopes."""

from __future__ import annotations

import inspect
import itertools
import logging
import math
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from functools import partial
from types import TracebackType
from typing import Generic, Self, TypeAlias, TypeVar, cast

from .._core.budget import Account
from .._core.errors import ClosedError, InvalidArgumentError, InvalidObjectStateError
from .._core.scope_state import ScopeState
from .._engine.loop import CancelScope, Signal, atomic, gravest, is_cancellation, will_repeat
from .._engine.reporting import combine
from .._memory.runtime import Runtime
from .._resources.resource import Resource, life_of
from .block import ItemBooks
from .refills import Refills, Use, members

T = TypeVar("T")
_Source: TypeAlias = Iterator[object] | AsyncIterator[object]
R = TypeVar("R")
_log = logging.getLogger("aclasync")
_WAIT_FOR_LATER_ITEMS = 3.0
_IDLE_ITEM = 1.0  # After this many seconds with no command, an item may be waiting for a later one.


class Item(Generic[R]):
    """One value of the input, from when it is taken until its result is."""

    __slots__ = (
        "books",
        "cancel_scope",
        "device",
        "error",
        "has_returned",
        "index",
        "ready",
        "result",
        "task",
        "use",
    )

    def __init__(self, index: int, account: Account, cancel_scope: CancelScope) -> None:
        self.index = index
        self.books = ItemBooks(account, [])
        self.cancel_scope = cancel_scope
        self.device = 0
        self.use: Use | None = None  # of buffers that the input may refill
        self.task: object = None
        self.has_returned = False  # Its function has, though its scope may not have ended.
        self.ready = False
        self.result: R | None = None
        self.error: Exception | None = None

    def discard_result(self) -> None:
        """Close what it adopted and returned, since nobody else can any more."""
        if not self.has_returned and self.error is None:  # It was cancelled on its way there.
            for life in self.books.adopted:
                life.doom()
        stack: list[object] = [self.result] if self.books.adopted else []
        self.result = None
        adopted, seen = set(self.books.adopted), {}
        while stack:
            value = stack.pop()
            if isinstance(value, Resource):
                for life in adopted.intersection([life_of(value), life_of(value).backing]):
                    life.doom()
            elif id(value) not in seen:
                seen[id(value)] = value
                stack += members(value)


class Stream(Generic[R]):
    """What `Scope.stream` returns: enter it with ``async with``, then use ``async for``."""

    def __init__(
        self,
        runtime: Runtime,
        scope: ScopeState,
        run: Callable[[Item[R], T], Awaitable[None]],
        items: Iterable[T] | AsyncIterable[T],
        depth: int,
        reserve: int,
        devices: Sequence[int],
    ) -> None:
        if not isinstance(items, (Iterable, AsyncIterable)):
            raise InvalidArgumentError(f"stream takes a sync or async iterable, not {items!r}")
        self._runtime = runtime
        self._scope = scope
        self._run_in_scope = cast("Callable[[Item[R], object], Awaitable[None]]", run)
        self._items: Iterable[object] | AsyncIterable[object] = items
        self._depth = depth
        self._devices = devices
        self._measures = runtime.settings.memory_limit is not None and not reserve
        self._largest: int | None = None  # the most memory that a finished item used
        self._window: deque[Item[R]] = deque()  # These are taken, and not yet consumed.
        self._running: dict[Item[R], None] = {}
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
        self._blocks = self._runtime.waiter.open_blocks()
        feed = self._runtime.waiter.inside(self._blocks, self._feed)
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
        for item in self._running:
            item.cancel_scope.cancel()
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
        if window[0].ready if window else self._exhausted:
            await self._runtime.loop.checkpoint()
        while not self._closed and not (window[0].ready if window else self._exhausted):
            self._is_awaited = True
            if self._measures:
                self._room.wake()  # The consumer may have closed an earlier result.
            try:
                await self._wait_for_news()
            finally:
                self._is_awaited = False
        if self._closed:
            raise ClosedError("the stream has ended: iterate inside its `async with` block")
        if not window:
            raise StopAsyncIteration
        item = window.popleft()
        self._room.wake()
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

    async def _wait_for_news(self) -> None:
        """The consumer's own maps and borrows cannot end before the next item has."""
        waiter = self._runtime.waiter
        blocks = waiter.open_blocks()
        task = self._window[0].task if blocks and self._window else None
        if task is None:
            await self._news.wait()
            return
        waiter.blocks.join(task, blocks)
        try:
            waiter.blocks.refuse_if_stuck(task)
            await self._news.wait()
        finally:
            waiter.blocks.leave(task, blocks)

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
                    await self._close(source)
            except BaseException as error:
                if self._closed and isinstance(error, Exception):
                    self._closing_error = error
                    return
                item = self._new_item(self._taken)
                item.error, item.ready = await self._as_input_failure(error), True
                self._window.append(item)
        self._exhausted = True
        self._news.wake()

    async def _take_all(self, source: _Source) -> None:
        checkpoint, end = self._runtime.loop.checkpoint, object()
        for index in itertools.count():
            self._taken = index
            while not (self._closed or self._has_room()):
                await self._wait_for_room()
            if self._closed:
                return
            self._is_reading = True
            if isinstance(source, AsyncIterator):
                box = [await anext(source, end)]
            else:
                box = [next(source, end)]
            self._is_reading = False
            if box[0] is end or self._closed:
                return
            item = self._new_item(index)
            item.use = self._refills.note(box)
            self._start(item, box.pop())
            await checkpoint()  # This makes items start in order.

    async def _wait_for_room(self) -> None:
        """Items may wait for later ones, so an idle item does not hold the input up for ever."""
        blocker, order = self._refills.blocker(), self._runtime.order
        if blocker is None or blocker.is_on_show:
            await self._room.wait()
            return
        dispatcher, serial = self._runtime.dispatcher, order.serial

        def look() -> None:
            if order.serial == serial and not (order.pending or order.internal):
                blocker.stop_blocking()
            self._room.wake()

        dispatcher.watcher.call_later(_IDLE_ITEM, ring := partial(dispatcher.post, look))
        try:
            await self._room.wait()
        finally:
            dispatcher.watcher.cancel(ring)

    def _new_item(self, index: int) -> Item[R]:
        return Item(index, Account(self._scope.account), self._runtime.loop.cancel_scope())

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

    def _has_room(self) -> bool:
        has_place = len(self._window) < self._depth
        return has_place and self._has_memory() and not self._refills.blocker()

    def _has_memory(self) -> bool:
        """Whether one more item would fit, were each as large as the largest so far."""
        if not self._measures or (self._is_awaited and not self._window):
            return True
        if self._largest is None:
            return not self._running
        accounts = [item.books.account for item in self._running]
        largest = max([self._largest, *[account.peak for account in accounts]])
        to_come = sum([largest - account.used for account in accounts])
        return self._scope.account.room() >= to_come + largest

    def _patience(self, item: Item[R]) -> float:
        """How long an allocation that does not fit waits for the other items to end."""
        if next(iter(self._running)) is not item:
            return math.inf
        # Later items may themselves be waiting for the first, so its wait has a bound.
        return _WAIT_FOR_LATER_ITEMS if len(self._running) > 1 else 0.0

    def _start(self, item: Item[R], value: object) -> None:
        devices = self._devices
        item.device = devices[item.index % len(devices)]
        if len(devices) > 1:
            busy = [other.device for other in self._running]
            item.device = min((item.device, *devices), key=busy.count)
        item.books.account.patience = partial(self._patience, item)
        self._window.append(item)
        self._running[item] = None
        name = f"aclasync stream item {item.index}"
        self._nursery.start_soon(
            self._runtime.waiter.inside(self._blocks, self._run), item, value, name=name
        )

    async def _run(self, item: Item[R], value: object) -> None:
        item.task = self._runtime.loop.task()
        if self._runtime.waiter.blocks.of_task:
            self._news.wake()  # A consumer inside a map needs to know the task.
        try:
            with item.cancel_scope:
                await self._run_in_scope(item, value)
        except BaseException as error:
            item.error = self._as_failure(error)
        finally:
            del self._running[item]
            item.books.account.patience = None
        if item.use is not None:
            self._end_use(item, item.use)
        if item.error is not None:
            item.discard_result()
        item.ready = True
        self._largest = max(self._largest or 0, item.books.account.peak)
        self._runtime.allocator.look_again()
        if self._measures:
            self._room.wake()
        if self._window and self._window[0] is item:
            self._news.wake()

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
