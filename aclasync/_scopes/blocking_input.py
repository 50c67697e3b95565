"""``stream(in_thread=True)``: an iterable that blocks, as an async one."""

from __future__ import annotations

import contextvars
import inspect
import itertools
import logging
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from .._core.errors import InvalidArgumentError
from .._engine.loop import Loop, atomic

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger("aclasync")
_PATIENCE = 2.0  # A call to the input has this many seconds to return once nobody wants its result.


def read_in_thread(loop: Loop, items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if not isinstance(items, Iterable):
        raise InvalidArgumentError(f"in_thread=True takes a plain iterable, not {items!r}")
    return _read(loop, items)


async def _read(loop: Loop, items: Iterable[T]) -> AsyncIterator[T]:
    thread = _InputThread(loop)
    try:
        source: Iterator[T] = await thread.call(partial(iter, items))
        try:
            # A further reference to an item would make its buffers look as if they were refilled.
            while box := await thread.call(lambda: list(itertools.islice(source, 1))):
                yield box.pop()
        finally:
            if inspect.isgenerator(source):
                await thread.call_or_leave(source.close)
    finally:
        thread.stop()


class _InputThread:
    """Makes every call to one input, since some, such as SQLite's cursors, insist on one thread.

    It is no ``ThreadPoolExecutor``, which takes no work once the main thread has ended, and which
    keeps the process alive for as long as a call blocks.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_abandoned = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=[self._serve],
            name="aclasync input",
            daemon=True,
        )
        self._thread.start()

    @atomic
    async def call(self, fn: Callable[[], R]) -> R:
        """Return ``fn()``.

        Cancellation: it still waits for ``fn``, since the caller may close the input's file next.
        But ``fn`` may never return, so after `_PATIENCE` the thread is abandoned.
        """
        future, done = self._submit(fn), self._loop.flag()
        future.add_done_callback(lambda _: self._loop.call_soon(done.set))
        try:
            await done.wait()
        except BaseException as interruption:
            # This timer keeps real time, as the input does, even if the loop has a mock clock.
            timer = threading.Timer(_PATIENCE, self._loop.call_soon, [done.set])
            timer.name, timer.daemon = "aclasync input timer", True
            timer.start()
            try:
                outcome = await self._loop.shielded(done.wait, interruption)
            finally:
                timer.cancel()
            if not future.done():
                self._abandon(future)
                raise outcome or interruption from None
            if future.exception() is None or isinstance(outcome, KeyboardInterrupt):
                raise outcome or interruption from None
        return future.result()

    async def call_or_leave(self, fn: Callable[[], object]) -> None:
        """Call ``fn``. An abandoned thread is left to do that once its last call has returned."""
        if self._is_abandoned:
            self._submit(fn).add_done_callback(_log_failure)
        else:
            await self.call(fn)

    def stop(self) -> None:
        self._calls.put(None)
        if not self._is_abandoned:
            self._thread.join()

    def _abandon(self, future: Future[R]) -> None:
        self._is_abandoned = True
        _log.warning(
            "a stream has ended, but its input still blocks after %g s, and is left to its thread",
            _PATIENCE,
        )
        future.add_done_callback(_log_failure)

    def _submit(self, fn: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()

        def run() -> None:
            try:
                future.set_result(fn())
            except BaseException as error:
                future.set_exception(error)

        self._calls.put(run)
        return future

    def _serve(self) -> None:
        while run := self._calls.get():
            run()


def _log_failure(future: Future[R]) -> None:
    if (error := future.exception()) is not None:
        _log.warning("a stream's input failed after the stream had ended", exc_info=error)
