"""How other threads work with a context: they post to its loop, and keep it out of the driver."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from .loop import Loop, atomic

T = TypeVar("T")


class Inbox:
    """Calls for the loop's thread. ``on_nudge`` is called there soon after a post."""

    def __init__(self, loop: Loop, on_nudge: Callable[[], None]) -> None:
        self.calls: deque[Callable[[], object]] = deque()
        self.is_nudged = False
        self.gate = threading.Lock()  # `protocol` says which driver calls need it.
        self._loop = loop
        self._on_nudge = on_nudge

    def post(self, fn: Callable[[], object] | None = None) -> None:
        """Have the loop call ``fn``, and poll. Safe in any thread."""
        if fn is not None:
            self.calls.append(fn)
        if not self.is_nudged:
            self.is_nudged = True
            self._loop.call_soon(self._nudge)

    def nudge_after_yield(self) -> None:
        """In a task, have the loop poll once that has yielded. This is cheaper than a `post`."""
        self.is_nudged = True
        self._loop.call_after_yield(self._nudge)

    @atomic
    def _nudge(self) -> None:
        self.is_nudged = False
        self._on_nudge()

    def drain(self) -> None:
        """On the loop, make the calls that were posted so far."""
        for _ in range(len(self.calls)):
            self.calls.popleft()()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """On a worker, keep the loop out of the driver during a slow call."""
        try:
            with self.gate:
                yield
        finally:
            self.post()

    def call_exclusively(self, fn: Callable[[], T]) -> T:
        """On a worker, make one call under `exclusive`."""
        with self.exclusive():
            return fn()

    @contextlib.contextmanager
    def gate_if_open(self) -> Iterator[bool]:
        """On the loop, take the gate unless a worker has it, and say whether that worked."""
        has_gate = self.gate.acquire(False)
        try:
            yield has_gate
        finally:
            if has_gate:
                self.gate.release()
