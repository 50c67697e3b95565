"""``stream(in_thread=True)``: an iterable that blocks, as an async one."""

from __future__ import annotations

import contextvars
import inspect
import itertools
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from .._engine.loop import Loop, Signal, atomic
from .._resources.host_arrays import H5PY_ADVICE, has_h5py_lock
from .inputs import iterate
from .snapshot import needs_snapshot
from .turnstile import Turnstile

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger("aclasync")
_PATIENCE = 2.0  # A call to the input has this many seconds to return once nobody wants its result.


async def read_in_thread(
    loop: Loop, items: Iterable[T], free_places: Callable[[], int], turnstile: Turnstile | None
) -> AsyncIterator[T]:
    """Yield the items. The thread reads as many in one go as the stream has places for."""
    thread, arrived = _InputThread(loop), deque[T]()

    def read(source: Iterator[T], count: int) -> bool:
        """On the thread. Say whether there may be more."""
        for _ in range(count):
            if turnstile is not None and not turnstile.try_step():
                break
            if not (box := list(itertools.islice(source, 1))):
                return False
            thread.warn_if_it_blocks_others()
            needs_copies = turnstile is not None and needs_snapshot(box, source)
            if turnstile is not None and not needs_copies:
                turnstile.end_step()
            arrived.append(box.pop())  # A further reference would make it look refillable.
            thread.ring()
            if needs_copies or thread.is_unwanted:
                break
        return True

    try:
        source = await thread.call(partial(iterate, items))
        try:
            has_more = True
            while has_more:
                if turnstile is not None:
                    await turnstile.wait_for_writes()
                reading = thread.submit(partial(read, source, max(free_places(), 1)))
                while await thread.wait(reading, arrived):
                    yield arrived.popleft()
                has_more = reading.result()
        finally:
            await thread.see_out()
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
        self.is_unwanted = False  # It is to read no further item.
        self._news = Signal(loop)
        self._is_rung = False
        self._latest: Future[Any] | None = None
        self._is_abandoned = False
        self._has_warned = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=[self._serve],
            name="aclasync input",
            daemon=True,
        )
        self._thread.start()

    async def call(self, fn: Callable[[], R]) -> R:
        """Return ``fn()``."""
        await self.wait(future := self.submit(fn), ())
        return future.result()

    def warn_if_it_blocks_others(self) -> None:
        """On the thread, between two items. All is well if no other thread uses h5py meanwhile."""
        if not self._has_warned and has_h5py_lock():
            self._has_warned = True
            _log.warning(
                "a stream's input keeps h5py's lock between its items, so an item or a consumer "
                "that uses h5py will wait for ever: %s",
                H5PY_ADVICE,
            )

    def ring(self) -> None:
        """In any thread, have the loop look at what has come."""
        if not self._is_rung:
            self._is_rung = True
            self._loop.call_soon(self._answer)

    def _answer(self) -> None:
        self._is_rung = False
        self._news.wake()

    @atomic
    async def wait(self, future: Future[R], arrived: Sized) -> bool:
        """Wait until something has arrived or the call has ended. Say whether something has.

        Cancellation: it still waits for the call, since the caller may close the input's file next.
        """
        try:
            while not (future.done() or arrived):
                await self._news.wait()
        except BaseException as interruption:
            outcome = await self._wait_patiently(future, interruption)
            error = future.exception() if future.done() else None
            if error is None or isinstance(outcome, KeyboardInterrupt):
                raise outcome or interruption from None
            raise error from None
        return bool(arrived)

    async def see_out(self) -> None:
        """Wait for a read that is still under way, though nobody wants its items."""
        is_reading = self._latest is not None and not (self._latest.done() or self._is_abandoned)
        if self._latest is not None and is_reading:
            if (outcome := await self._wait_patiently(self._latest, None)) is not None:
                raise outcome
            if self._latest.done():
                self._latest.result()

    async def _wait_patiently(
        self, future: Future[R], interruption: BaseException | None
    ) -> BaseException | None:
        """A call may never return, so after `_PATIENCE` the thread is abandoned."""
        self.is_unwanted, done = True, self._loop.flag()
        future.add_done_callback(lambda _: self._loop.call_soon(done.set))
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
        return outcome

    async def call_or_leave(self, fn: Callable[[], object]) -> None:
        """Call ``fn``. An abandoned thread is left to do that once its last call has returned."""
        if self._is_abandoned:
            self.submit(fn).add_done_callback(_log_failure)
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

    def submit(self, fn: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()

        def run() -> None:
            try:
                future.set_result(fn())
            except BaseException as error:
                future.set_exception(error)
            self.ring()

        self._latest = future
        self._calls.put(run)
        return future

    def _serve(self) -> None:
        while run := self._calls.get():
            run()


def _log_failure(future: Future[R]) -> None:
    if (error := future.exception()) is not None:
        _log.warning("a stream's input failed after the stream had ended", exc_info=error)
