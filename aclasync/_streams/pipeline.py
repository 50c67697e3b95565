"""A stream while it is open: its items in order, and how many of them may be under way."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import AsyncIterable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from types import TracebackType
from typing import cast

from .._core.command import READ, Action, Command
from .._core.errors import AclError, ClosedError
from .._core.lifetime import ScopeState
from .._engine.loop import Signal, atomic, gravest, is_cancellation
from .._engine.reporting import combine
from .._engine.sharing import ambient
from .._memory.storage import Storage
from .._runtime.runtime import Runtime
from .copying import Copier
from .members import lives_in
from .reader import Reader, as_failure
from .runners import FunctionRunner
from .window import Item, Window

_log = logging.getLogger("aclasync")
_AMPLE = 4  # With room for this many times the depth of the largest item, none is measured.


class Pipeline:
    """With ``narrows``, it starts no more items than would fit if each were the largest so far."""

    window: Window

    def __init__(
        self,
        runtime: Runtime,
        scope: ScopeState,
        runner: FunctionRunner,
        depth: int,
        devices: Sequence[int],
        *,
        narrows: bool,
    ) -> None:
        self.runtime = runtime
        self.scope = scope
        self.is_closed = False
        self.room = Signal(runtime.loop)
        self.blocker: Item | None = None
        self.items: deque[Item] = deque()  # These are taken, and not yet consumed.
        self.lent = 0  # So many results are on their way to another thread, and keep their places.
        self.consumer: Pipeline | None = None  # This stream has the results as its input.
        self._runner = runner
        self._depth = depth
        self._devices = devices
        self._narrows = narrows
        self._running: dict[Item, None] = {}
        self._unfinished = 0
        self._turns = 0
        self._largest: int | None = None  # A finished item has used at most this much memory.
        self._is_short = False  # Memory, and not the depth, keeps the next item from starting.
        self._is_exhausted = False
        self._is_awaited = False  # The consumer waits for a result.
        self._fetched: Item | None = None  # This item's result was brought back to the device.
        self._news = Signal(runtime.loop)

    # Opening and closing

    async def open(
        self,
        items: Iterable[object] | AsyncIterable[object],
        in_thread: bool,
        copier: Copier | None,
        priority: int,
    ) -> None:
        runtime = self.runtime
        self._manager = runtime.loop.nursery()
        nursery = await self._manager.__aenter__()
        runtime.context.streams += 1
        self._runner.client = self
        variables = copy_context()  # Its tasks start with these.
        variables.run(ambient.set, (runtime.context, priority))
        self.window = variables.run(Window, runtime, nursery, self._runner, self._depth, self.items)
        self._reader = Reader(runtime, self.scope, items, in_thread, copier, self)
        feed = runtime.waiter.inside(runtime.waiter.open_maps(), self._feed)
        variables.run(lambda: nursery.start_soon(feed, name="aclasync stream"))

    async def _feed(self) -> None:
        await self._reader.feed()
        self._is_exhausted = True
        self.window.end(cancel=False)
        self._news.wake()

    async def close(
        self, error: BaseException | None, traceback: TracebackType | None
    ) -> BaseException | None:
        """Cancel the items and wait for them. Returns the exception that is in flight then."""
        self.is_closed = True
        self._news.wake()
        self.room.wake()
        self.window.end(cancel=True)
        self._reader.stop()
        self.runtime.allocator.line.look_again()
        outcome = await self._join(error, traceback)
        self.window.close()
        self.runtime.context.streams -= 1
        unreached = [(item.index, item.error) for item in self.items if item.error is not None]
        while self.items:
            (item := self.items.pop()).discard_result()
            item.error = None  # Its traceback holds the item.
        self.blocker = self._fetched = None
        report_unreached(unreached, outcome)
        if self._reader.closing_error is not None:
            outcome = combine(outcome, [self._reader.closing_error])
        # These cycles would keep the input, and the tensors of the function, until a collection.
        del self._runner.client, self._reader
        try:
            return outcome
        finally:
            # From Python 3.12, the outcome's traceback leads to this frame too.
            del error, traceback, outcome

    async def _join(
        self, error: BaseException | None, traceback: TracebackType | None
    ) -> BaseException | None:
        # An ordinary error stays bare. A cancellation may be the nursery's own, to catch.
        was_cancelled = error is not None and is_cancellation(error)
        try:
            if error is None or not was_cancelled:
                await self._manager.__aexit__(None, None, None)
            elif await self._manager.__aexit__(type(error), error, traceback):
                return None
        except BaseException as raised:
            while isinstance(raised, BaseExceptionGroup) and len(raised.exceptions) == 1:
                raised = raised.exceptions[0]
            return raised if was_cancelled else gravest(error, raised)
        else:
            return error
        finally:
            del error, traceback  # The traceback of what is returned has this frame.

    # For the reader

    def free_places(self) -> int:
        return self._depth - len(self.items) - self.lent

    def has_room(self) -> bool:
        if len(self.items) + self.lent >= self._depth or self.blocker or self.is_closed:
            self._is_short = False
            return False
        self._is_short = self._narrows and not self._has_memory()
        return not self._is_short

    def _has_memory(self) -> bool:
        if self._is_awaited and not self.items:
            return True
        if self._largest is None:
            return not self._unfinished or self.runtime.settings.memory_limit is None
        room = self.scope.account.room()
        if room > _AMPLE * self._depth * self._largest:
            return True
        accounts = [item.account for item in self._running if item.account is not None]
        largest = max([self._largest, *[account.peak for account in accounts]])
        to_come = self._unfinished * largest - sum([account.used for account in accounts])
        return room >= to_come + largest

    def put(self, item: Item) -> None:
        if self.is_closed:
            return
        self.items.append(item)
        if item.error is None:
            self._unfinished += 1
            self.window.add(item)
        else:
            item.is_ready, item.value = True, None
            self._news.wake()

    # For the runner

    def begin(self, item: Item) -> None:
        """It goes to the device that has the fewest items running. Among equals they take turns."""
        devices = self._devices
        if len(devices) == 1:
            item.device = devices[0]
        elif item not in self._running:
            busy = [other.device for other in self._running]
            item.device = min((devices[self._turns % len(devices)], *devices), key=busy.count)
            self._turns += 1
        self._running[item] = None
        if item.account is not None:
            item.account.is_wanted = partial(self._is_wanted, item)
            if self.runtime.waiter.maps.of_task:
                self._news.wake()  # A consumer inside a map needs to know the item's task.

    def end(self, item: Item, error: BaseException | None) -> None:
        self._running.pop(item, None)
        self._unfinished -= 1
        item.value = item.scope = item.worker = item.snapshot = None
        if (account := item.account) is not None:
            account.is_wanted = None
            if self._largest is None or account.peak > self._largest:
                self._largest = account.peak
            self.runtime.allocator.line.look_again()
        if error is not None:
            item.error = as_failure(error, self.is_closed)
            item.discard_result()
        item.is_ready = True
        if self.blocker is item and not any(lives_in(item.result)):
            self.blocker = None
            self.room.wake()
        if self._is_short:
            self.room.wake()
        if self.items[0] is item:
            self._news.wake()

    def _is_wanted(self, item: Item) -> bool:
        """Whether nothing but this item can bring its consumer on."""
        is_next = self._is_awaited and bool(self.items) and self.items[0] is item
        return self.is_closed or (is_next and not (self.consumer and self.consumer.items))

    # For the consumer

    @atomic
    async def next(self) -> object:
        self.runtime.check_thread()
        items = self.items
        if self.blocker is not None and self.blocker not in items:
            self.blocker = None  # Its result, which may have shown the input's tensor, was taken.
            self.room.wake()
        await self.runtime.loop.pause()
        while not (self.is_closed or self._has_result()):
            self._is_awaited = True
            try:
                await self._wait_for_news()
            finally:
                self._is_awaited = False
        if self.is_closed:
            raise ClosedError("the stream has ended: iterate inside its `async with` block")
        if not items:
            raise StopAsyncIteration
        item = items.popleft()
        self.room.wake()
        if item.error is None:
            result = item.result if item.make_result is None else item.make_result()
            item.result = item.make_result = None
            return result
        try:
            if isinstance(item.error, StopAsyncIteration):
                raise RuntimeError("a stream's item raised StopAsyncIteration") from item.error
            raise item.error
        finally:
            item.error = None  # Its traceback holds the item.

    def _has_result(self) -> bool:
        """Whether the consumer can be given an item, or the end."""
        if not self.items:
            return self._is_exhausted
        return self.items[0].is_ready and not (self.runtime.context.away and self._set_aside())

    async def _wait_for_news(self) -> None:
        """The consumer's own maps and borrows cannot end before the next item has."""
        runtime = self.runtime
        if self._is_short:
            self.room.wake()  # The consumer may have closed an earlier result.
        runtime.allocator.line.look_again()
        if runtime.context.away and (storages := self._set_aside()):
            await self._fetch_result(storages)
            return
        waiter = runtime.waiter
        maps = waiter.open_maps()
        if not (maps and self.items and (worker := self.items[0].worker)):
            await self._news.wait()
            return
        waiter.maps.join(worker.task, maps)
        try:
            waiter.maps.refuse_if_stuck(worker.task)
            await self._news.wait()
        finally:
            waiter.maps.leave(worker.task, maps)

    def _set_aside(self) -> list[Storage]:
        """Return the tensors that the next result has on the host, until they are fetched."""
        first = self.items[0] if self.items else None
        if first is None or not first.is_ready or first is self._fetched:
            return []
        absences = self.runtime.allocator.spiller.absences
        lives = cast("list[Storage]", first.adopted or ())
        return [s for s in lives if s in absences and not absences[s].counts and not s.state]

    async def _fetch_result(self, storages: list[Storage]) -> None:
        first = self.items[0]
        uses = [(storage, 0, 0, READ) for storage in storages]
        command = Command(Action(f"return of the result of item {first.index}", uses, storages))
        try:
            self.runtime.dispatcher.hold(command)
            await self.runtime.waiter.wait_or_withdraw(command)
        except AclError as error:
            first.error = error
            first.discard_result()
        self._fetched = first


def report_unreached(
    errors: Sequence[tuple[int, BaseException]], in_flight: BaseException | None
) -> None:
    """Make the errors of items that nobody has taken notes on an exception, or else log them."""
    if in_flight is None or is_cancellation(in_flight):
        for index, error in errors:
            _log.warning("a stream ended before item %d, which failed", index, exc_info=error)
    else:
        combine(in_flight, [error for _, error in errors])
