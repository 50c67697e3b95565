"""A stream of a plain function: each item has a task and a child scope."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar, cast

from .._core.budget import Account
from .._core.command import READ, Action, Command
from .._core.errors import AclError
from .._core.lifetime import Lifetime, ScopeState
from .._engine.loop import CancelScope
from .._memory.requests import lives_below
from .._memory.storage import Storage
from .._resources.resource import Resource, life_of
from .._runtime.runtime import Runtime
from .refills import members
from .scope_base import ItemBooks
from .stream import Item, Stream

T = TypeVar("T")
R = TypeVar("R")
_AMPLE = 4  # With room for this many windows of the largest item so far, none is measured.


class ScopedItem(Item[R]):
    __slots__ = ("books", "cancel_scope", "device", "has_returned", "task", "value")

    def __init__(self, index: int, account: Account, cancel_scope: CancelScope) -> None:
        super().__init__(index)
        self.books = ItemBooks(account, [], [])
        self.cancel_scope = cancel_scope
        self.device = 0
        self.task: object = None
        self.value: object = None  # from the input, while it runs
        self.has_returned = False  # Its function has, though its scope may not have ended.

    @property
    def account(self) -> Account:
        return self.books.account

    def lives(self) -> Iterator[Lifetime]:
        yield from self.books.adopted
        for scope in self.books.scopes:
            yield from tuple(lives_below(scope))
        yield from _lives_in(self.value)

    def discard_result(self) -> None:
        """Close what it adopted and returned, since nobody else can any more."""
        if not self.has_returned and self.error is None:  # It was cancelled on its way there.
            for life in self.books.adopted:
                life.doom()
        result, self.result = self.result, None
        if self.books.adopted:
            for life in set(self.books.adopted).intersection(_lives_in(result)):
                life.doom()


def _lives_in(value: object) -> Iterator[Lifetime]:
    """Yield the lifetimes of the resources in a value, and of those that they keep alive."""
    stack, seen = [value], {}
    while stack:
        if isinstance(value := stack.pop(), Resource):
            yield from (life_of(value), *life_of(value).needs)
        elif id(value) not in seen:
            seen[id(value)] = value
            stack += members(value)


class ScopedStream(Stream[R]):
    def __init__(
        self,
        runtime: Runtime,
        scope: ScopeState,
        items: Iterable[T] | AsyncIterable[T],
        depth: int,
        devices: Sequence[int],
        run: Callable[[ScopedItem[R], T], Awaitable[None]],
        reserve: int,
    ) -> None:
        super().__init__(runtime, scope, items, depth, devices)
        self._run_in_scope = cast("Callable[[ScopedItem[R], object], Awaitable[None]]", run)
        self._reserves = reserve > 0
        self._is_short = False  # Memory, and not the depth, keeps the next item from starting.
        self._largest: int | None = None  # the most memory that a finished item used
        self._running: dict[ScopedItem[R], None] = {}
        self._fetched: object = None  # This item's result was brought back to the device.
        # This says whether its consumer is another stream, which has items to go on with.
        self._consumer_is_busy: Callable[[], bool] = bool
        if isinstance(items, ScopedStream):
            items._consumer_is_busy = lambda: bool(self._window)

    def _note_open(self) -> None:
        self._runtime.allocator.room.streams[self] = self._items_apart_from

    async def _see_items_out(self, outcome: BaseException | None) -> BaseException | None:
        self._runtime.allocator.room.streams.pop(self, None)
        return outcome

    def _items_apart_from(self, account: Account) -> list[ScopedItem[R]]:
        own = set(account.lineage())
        items = [item for item in reversed(self._window) if isinstance(item, ScopedItem)]
        return [item for item in items if item.account not in own]

    def _is_wanted(self, item: ScopedItem[R]) -> bool:
        """Whether nothing but this item can bring its consumer on."""
        is_next = self._is_awaited and bool(self._window) and self._window[0] is item
        return self._closed or (is_next and not self._consumer_is_busy())

    def _has_result(self) -> bool:
        return super()._has_result() and not (self._runtime.context.away and self._set_aside())

    def _set_aside(self) -> list[Storage]:
        """Return the tensors that the next result has on the host, until they are fetched."""
        first = self._window[0] if self._window else None
        if not (isinstance(first, ScopedItem) and first.ready) or first is self._fetched:
            return []
        absences = self._runtime.allocator.spiller.absences
        lives = cast("list[Storage]", first.books.adopted)
        return [s for s in lives if s in absences and not absences[s].counts and not s.state]

    async def _fetch_result(self, storages: list[Storage]) -> None:
        first = self._window[0]
        uses = [(storage, 0, 0, READ) for storage in storages]
        command = Command(Action(f"return of the result of item {first.index}", uses, storages))
        try:
            self._runtime.dispatcher.hold(command)
            await self._runtime.waiter.wait_or_withdraw(command)
        except AclError as error:
            first.error = error
            first.discard_result()
        self._fetched = first

    def _cancel_items(self) -> None:
        for item in self._running:
            item.cancel_scope.cancel()
        self._runtime.allocator.line.look_again()

    async def _wait_for_news(self) -> None:
        """The consumer's own maps and borrows cannot end before the next item has."""
        if self._is_short:
            self._room.wake()  # The consumer may have closed an earlier result.
        self._runtime.allocator.line.look_again()
        if self._runtime.context.away and (storages := self._set_aside()):
            await self._fetch_result(storages)
            return
        waiter = self._runtime.waiter
        maps = waiter.open_maps()
        first = self._window[0] if maps and self._window else None
        task = first.task if isinstance(first, ScopedItem) else None
        if task is None:
            await self._news.wait()
            return
        waiter.maps.join(task, maps)
        try:
            waiter.maps.refuse_if_stuck(task)
            await self._news.wait()
        finally:
            waiter.maps.leave(task, maps)

    def _has_room(self) -> bool:
        has_place = super()._has_room()
        self._is_short = has_place and not self._has_memory()
        return has_place and not self._is_short

    def _has_memory(self) -> bool:
        """Whether one more item would fit, were each as large as the largest so far."""
        if self._reserves or (self._is_awaited and not self._window):
            return True
        if self._largest is None:
            return not self._running or self._runtime.settings.memory_limit is None
        room = self._scope.account.room()
        if room > _AMPLE * self._depth * self._largest:
            return True
        accounts = [item.books.account for item in self._running]
        largest = max([self._largest, *[account.peak for account in accounts]])
        to_come = sum([largest - account.used for account in accounts])
        return room >= to_come + largest

    async def _start(self, index: int, box: list[object]) -> None:
        runtime = self._runtime
        item: ScopedItem[R]
        item = ScopedItem(index, Account(self._scope.account), runtime.loop.cancel_scope())
        item.use = self._refills.note(box)
        item.device = self._choose_device(index, [other.device for other in self._running])
        item.books.account.is_wanted = partial(self._is_wanted, item)
        item.value = box[0]
        self._window.append(item)
        self._running[item] = None
        run = runtime.waiter.inside(self._maps, self._run)
        self._nursery.start_soon(run, item, box.pop(), name=f"aclasync stream item {index}")
        await runtime.loop.checkpoint()  # This makes items start in order.

    async def _run(self, item: ScopedItem[R], value: object) -> None:
        item.task = self._runtime.loop.task()
        if self._runtime.waiter.maps.of_task:
            self._news.wake()  # A consumer inside a map needs to know the task.
        try:
            with item.cancel_scope:
                await self._run_in_scope(item, value)
        except BaseException as error:
            item.error = self._as_failure(error)
        finally:
            del self._running[item]
            item.books.account.is_wanted = item.value = None
            item.books.scopes.clear()
        if item.use is not None:
            self._end_use(item, item.use)
        if item.error is not None:
            item.discard_result()
        item.ready = True
        self._largest = max(self._largest or 0, item.books.account.peak)
        self._runtime.allocator.line.look_again()
        if self._is_short:
            self._room.wake()
        if self._window and self._window[0] is item:
            self._news.wake()
