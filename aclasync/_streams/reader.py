"""The task that reads a stream's input, whenever the stream has room for another item."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Protocol

from .._core.lifetime import ScopeState
from .._engine.loop import Signal, drop_cancelled_frames, is_cancellation, will_repeat
from .._runtime.runtime import Runtime
from .blocking_input import read_in_thread
from .copying import Copier
from .inputs import is_inert, iterate
from .snapshot import Snapshot, snapshot_of
from .window import Item


class Outlet(Protocol):
    """The stream, as its reader knows it."""

    is_closed: bool
    room: Signal  # This is woken when `has_room` may have become true.
    blocker: Item | None  # The input must wait for this item, which has a tensor of its.

    def has_room(self) -> bool: ...

    def free_places(self) -> int: ...

    def put(self, item: Item) -> None: ...


class Reader:
    """With no ``copier``, the caller has promised that the input refills nothing."""

    def __init__(
        self,
        runtime: Runtime,
        scope: ScopeState,
        items: Iterable[object] | AsyncIterable[object],
        in_thread: bool,
        copier: Copier | None,
        outlet: Outlet,
    ) -> None:
        self.closing_error: Exception | None = None  # The input has raised this as it was closed.
        self._loop = runtime.loop
        self._scope = scope
        self._items = items
        self._in_thread = in_thread and not is_inert(items)
        self._copier = None if is_inert(items) else copier
        self._outlet = outlet
        self._reading = runtime.loop.cancel_scope()
        self._is_reading = False  # The input's own code is running.
        self._taken = 0

    def stop(self) -> None:
        if self._is_reading:  # Otherwise it is closed, and its own cleanup may still await.
            self._reading.cancel()

    async def feed(self) -> None:
        # This scope is entered first, since a generator may leave its own open as it yields.
        with self._reading:
            try:
                source = self._open()
                try:
                    await self._take_all(source)
                finally:
                    self._is_reading = False
                    if self._copier is not None:
                        self._copier.turnstile.end_step()
                    await _close(source)
            except BaseException as error:
                if self._outlet.is_closed:
                    drop_cancelled_frames(error)
                if self._outlet.is_closed and isinstance(error, Exception):
                    self.closing_error = error
                    return
                item = Item(self._taken, None)
                item.error = await self._as_input_failure(error)
                self._outlet.put(item)

    def _open(self) -> Iterator[object] | AsyncIterator[object]:
        items: Any = self._items
        if self._in_thread:
            turnstile = None if self._copier is None else self._copier.turnstile
            return read_in_thread(self._loop, items, self._outlet.free_places, turnstile)
        return aiter(items) if isinstance(items, AsyncIterable) else iterate(items)

    async def _take_all(self, source: Any) -> None:
        outlet, copier, loop = self._outlet, self._copier, self._loop
        end, is_async = object(), isinstance(source, AsyncIterator)
        # A thread takes its own steps. A channel or a stream refills nothing.
        is_channel = hasattr(source, "receive") or type(source).__module__ == "aclasync"
        turnstile = None if copier is None or self._in_thread or is_channel else copier.turnstile
        for index in itertools.count():
            self._taken = index
            while not outlet.has_room():
                if outlet.is_closed:
                    return
                await outlet.room.wait()
            while turnstile is not None and not turnstile.try_step():
                await turnstile.wait_for_writes()
            self._is_reading = True
            box = [await anext(source, end) if is_async else next(source, end)]
            self._is_reading = False
            if box[0] is end or outlet.is_closed:
                return
            origin = self._items if self._in_thread else source
            snapshot = None if copier is None else snapshot_of(box, origin)
            item = Item(index, box.pop())
            if snapshot is not None:
                await self._give_copies(item, snapshot, is_stepping=not is_channel)
            elif turnstile is not None:
                turnstile.end_step()
            outlet.put(item)
            del item, snapshot
            await loop.pause()

    async def _give_copies(self, item: Item, snapshot: Snapshot, *, is_stepping: bool) -> None:
        assert self._copier is not None
        turnstile = self._copier.turnstile
        while not (is_stepping or turnstile.try_step()):
            await turnstile.wait_for_writes()
        try:
            if snapshot.build is not None:
                with turnstile.copying():
                    await self._copier.copy(snapshot)
                item.value, item.snapshot = snapshot.finish(), snapshot
        except Exception as error:
            item.error = error
        finally:
            turnstile.end_step()
        # A copy of a tensor would swallow the item's writes, so the input waits instead. It also
        # does for a tensor of a scope that it has open, which may close as it goes on.
        for view, can_be_reached in snapshot.tensors:
            if item.error is None and (
                can_be_reached or view.life.owner not in self._scope.lineage()
            ):
                self._outlet.blocker = item

    async def _as_input_failure(self, error: BaseException) -> Exception:
        if self._outlet.is_closed or not will_repeat(error):
            return as_failure(error, self._outlet.is_closed)
        await self._loop.check_cancelled()
        failure = RuntimeError("a cancel scope inside a stream's input was cancelled as it yielded")
        failure.__cause__ = error
        return failure


def as_failure(error: BaseException, is_closed: bool) -> Exception:
    """Return the error to raise in an item's place, or raise what must end the task."""
    if isinstance(error, Exception):
        return error
    if is_closed or not is_cancellation(error) or will_repeat(error):
        raise error
    # It awaited a future that was cancelled. Passed on, that would end the stream in silence.
    failure = RuntimeError("a stream's item was cancelled, though the stream was not")
    failure.__cause__ = error
    return failure


async def _close(source: object) -> None:
    """End a generator in the task that read it, where the blocks inside it were entered."""
    try:
        if inspect.isasyncgen(source):
            await source.aclose()
        elif inspect.isgenerator(source):
            source.close()
    except BaseExceptionGroup as group:  # A nursery in it has wrapped the GeneratorExit.
        if (errors := group.split(GeneratorExit)[1]) is not None:
            raise errors from None
