"""Keeps what items write into their input's memory apart from the input's own refills."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from functools import partial

import numpy as np

from .._core.errors import InvalidObjectStateError
from .._core.types import NDArray
from .._engine.loop import Signal
from .._runtime.runtime import Runtime

PATIENCE = 1.0  # A write waits this many seconds for a step, whose input may be waiting for it.
_OVERLAP_EFFORT = 1000  # It bounds NumPy's search for a shared byte.


class Turnstile:
    """Either the input takes a step, or items write. A *step* gives one item, with its copies.

    A write that has waited too long for the input goes ahead. The step's item is then refused if
    it has any of that memory. Steps may be taken on any thread, and writes are made on the loop.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._change = Signal(runtime.loop)
        self._lock = threading.Condition()
        self._writers = 0  # This many wait or write.
        self._is_stepping = False
        self._is_copying = False
        self._is_overdue = False
        self._written: list[NDArray] = []  # These were written in spite of the current step.

    def try_step(self) -> bool:
        """Begin a step unless an item wants to write, and say whether one has begun."""
        with self._lock:
            if not self._writers:
                self._is_stepping, self._is_overdue, self._written = True, False, []
            return not self._writers

    async def wait_for_writes(self) -> None:
        while self._writers:
            await self._change.wait()

    def step_when_free(self) -> None:
        """Begin a step, on another thread than the loop's."""
        with self._lock:
            self._lock.wait_for(self.try_step)

    def end_step(self) -> None:
        with self._lock:
            self._is_stepping = False
            if self._writers:
                self._runtime.loop.call_soon(self._change.wake)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Have writes wait for this part of a step however long it takes, since it always ends."""
        self._is_copying = True
        try:
            yield
        finally:
            self._is_copying = False
            if self._writers:
                self._runtime.loop.call_soon(self._change.wake)

    def check(self, original: NDArray) -> None:
        """Refuse an array of the current step's item, if a write may have spoilt it."""
        if any(_overlap(original, written) for written in self._written):
            raise InvalidObjectStateError(
                "an earlier item has read into memory that the input was giving to this one: "
                "read into another array, or pass copy=False if the input does not refill it"
            )

    @contextlib.asynccontextmanager
    async def writing(self, original: NDArray) -> AsyncIterator[None]:
        """Wait for the current step, whatever interrupts that, and keep the next one out."""
        interruption = None
        with self._lock:
            self._writers += 1
        try:
            if self._is_stepping:
                interruption = await self._see_step_out()
            if self._is_stepping:
                self._written.append(original)
            yield
        finally:
            with self._lock:
                self._writers -= 1
                self._lock.notify_all()
            self._change.wake()
        if interruption is not None:
            raise interruption

    async def _see_step_out(self) -> BaseException | None:
        dispatcher, interruption = self._runtime.dispatcher, None
        dispatcher.watcher.call_later(
            PATIENCE, ring := partial(dispatcher.inbox.post, self._give_up)
        )
        try:
            while self._is_stepping and (self._is_copying or not self._is_overdue):
                interruption = await dispatcher.loop.shielded(self._change.wait, interruption)
        finally:
            dispatcher.watcher.cancel(ring)
        return interruption

    def _give_up(self) -> None:
        self._is_overdue = True
        self._change.wake()


def _overlap(one: NDArray, other: NDArray) -> bool:
    try:
        # NumPy documents any effort, though its types allow only two.
        return np.shares_memory(one, other, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
