"""`Scope.stream`: a bounded, ordered pipeline of child scopes."""

from __future__ import annotations

import itertools
import logging
import math
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from ._budget import Account
from ._errors import ClosedError, InvalidArgumentError, InvalidObjectStateError
from ._loop import Signal, atomic, gravest, is_cancellation, will_repeat
from ._nursery import Nursery
from ._reporting import combine

R = TypeVar("R")
_log = logging.getLogger("aclasync")
_WAIT_FOR_LATER_ITEMS = 3.0


class _Item:
    __slots__ = ("account", "device", "error", "index", "ready", "result")

    def __init__(self, index: int) -> None:
        self.index = index
        self.ready = False
        self.result: Any = None
        self.error: Exception | None = None
        self.account: Any = None
        self.device = 0


class Stream(Generic[R]):
    """What `Scope.stream` returns: enter it with ``async with``, then use ``async for``."""

    def __init__(
        self,
        parent: Nursery,
        open_item: Callable[[int, str], Nursery],
        fn: Any,
        items: Any,
        depth: int,
        reserve: int,
        devices: Sequence[int],
    ) -> None:
        if not callable(fn):
            raise InvalidArgumentError(f"stream takes an async function, not {fn!r}")
        if not isinstance(items, (Iterable, AsyncIterable)):
            raise InvalidArgumentError(f"stream takes a sync or async iterable, not {items!r}")
        self._parent = parent
        self._runtime = runtime = parent._runtime
        self._open_item = open_item
        self._fn = fn
        self._items: Any = items
        self._depth = depth
        self._devices = devices
        self._measures = runtime.settings.memory_limit is not None and not reserve
        self._largest: int | None = None  # the most memory that a finished item used
        self._window: deque[_Item] = deque()  # taken from the input, and not yet consumed
        self._running: dict[_Item, None] = {}
        self._exhausted = False
        self._is_awaited = False  # whether the consumer waits for a result
        self._room = Signal(runtime.loop)
        self._news = Signal(runtime.loop)
        self._nursery: Any = None
        self._closed = False

    @atomic
    async def __aenter__(self) -> Self:
        self._runtime.check()
        self._parent._owner.check()
        if self._nursery is not None:
            raise InvalidObjectStateError("this stream was entered before: call stream() again")
        self._manager = self._runtime.loop.nursery()
        self._nursery = await self._manager.__aenter__()
        self._nursery.start_soon(self._feed, name="aclasync stream")
        return self

    @atomic
    async def __aexit__(
        self, kind: Any, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        self._closed = True
        self._news.wake()
        self._nursery.cancel_scope.cancel()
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
        self._window.clear()
        if outcome is None or is_cancellation(outcome):
            for item in unreached:
                message = "a stream ended before item %d, which failed"
                _log.warning(message, item.index, exc_info=item.error)
        else:
            combine(outcome, [item.error for item in unreached if item.error is not None])
        if outcome is not None and outcome is not error:
            raise outcome
        return outcome is None

    def __aiter__(self) -> Self:
        return self

    @atomic
    async def __anext__(self) -> R:
        """Cancellation: no result is lost."""
        if self._nursery is None:
            raise InvalidObjectStateError("write `async with scope.stream(...) as results:` first")
        self._runtime.check_thread()
        window = self._window
        if window[0].ready if window else self._exhausted:
            await self._runtime.loop.checkpoint()
        while not self._closed and not (window[0].ready if window else self._exhausted):
            self._is_awaited = True
            if self._measures:
                self._room.wake()  # the consumer may have closed an earlier result
            try:
                await self._news.wait()
            finally:
                self._is_awaited = False
        if self._closed:
            raise ClosedError("the stream has ended: iterate inside its `async with` block")
        if not window:
            raise StopAsyncIteration
        item = window.popleft()
        self._room.wake()
        if isinstance(item.error, StopAsyncIteration):
            raise RuntimeError("a stream's item raised StopAsyncIteration") from item.error
        if item.error is not None:
            try:
                raise item.error
            finally:
                item.error = None  # its traceback holds the item
        result: R = item.result
        return result

    async def _feed(self) -> None:
        checkpoint = self._runtime.loop.checkpoint
        index, end = 0, object()
        try:
            is_async = isinstance(self._items, AsyncIterable)
            source: Any = aiter(self._items) if is_async else iter(self._items)
            for index in itertools.count():
                while len(self._window) >= self._depth or not self._has_memory():
                    await self._room.wait()
                value = await anext(source, end) if is_async else next(source, end)
                if value is end:
                    break
                self._start(_Item(index), value)
                del value
                await checkpoint()  # so that items start in order
        except BaseException as error:
            item = _Item(index)
            item.error, item.ready = self._as_failure(error), True
            self._window.append(item)
        self._exhausted = True
        self._news.wake()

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

    def _has_memory(self) -> bool:
        """Whether one more item would fit, were each as large as the largest so far."""
        if not self._measures or (self._is_awaited and not self._window):
            return True
        if self._largest is None:
            return not self._running
        accounts = [item.account for item in self._running]
        largest = max([self._largest, *[account.peak for account in accounts]])
        to_come = sum([largest - account.used for account in accounts])
        return bool(self._parent._owner.account.room() >= to_come + largest)

    def _patience(self, item: _Item) -> float:
        """How long an allocation that does not fit waits for the other items to end."""
        if next(iter(self._running)) is not item:
            return math.inf
        # Later items may themselves be waiting for the first, so its wait has a bound.
        return _WAIT_FOR_LATER_ITEMS if len(self._running) > 1 else 0.0

    def _start(self, item: _Item, value: Any) -> None:
        devices = self._devices
        item.device = devices[item.index % len(devices)]
        if len(devices) > 1:
            busy = [other.device for other in self._running]
            item.device = min((item.device, *devices), key=busy.count)
        item.account = Account(self._parent._owner.account)
        item.account.patience = partial(self._patience, item)
        self._window.append(item)
        self._running[item] = None
        self._nursery.start_soon(self._run, item, value, name=f"aclasync stream item {item.index}")

    async def _run(self, item: _Item, value: Any) -> None:
        scope = self._open_item(item.device, f"item {item.index}")
        scope._account = item.account
        try:
            async with scope:
                item.result = await self._fn(scope, value)
        except BaseException as error:
            item.error = self._as_failure(error)
        finally:
            del self._running[item]
            item.account.patience = None
        item.ready = True
        self._largest = max(self._largest or 0, item.account.peak)
        self._runtime.pool.changed.wake()
        if self._measures:
            self._room.wake()
        if self._window and self._window[0] is item:
            self._news.wake()
