"""Shares the pieces of one transfer among threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

from .._core.layout import Layout
from .._core.types import NDArray
from .._engine.dispatch import Dispatcher
from .._engine.threads import on_this_thread
from .staging import Slot, Staging


class ParallelCopy:
    """The threads that share one transfer's pieces. Each recruits another while slots are free."""

    def __init__(
        self,
        staging: Staging,
        dispatcher: Dispatcher,
        pieces: Iterator[tuple[Layout, NDArray]],
        move: Callable[[Slot, Layout, NDArray], None],
    ) -> None:
        self._staging = staging
        self._workers = dispatcher.workers
        self._pieces = list(pieces)[::-1]
        self._move = move
        self._priority = on_this_thread.priority
        # These two lists are counters, since a list changes atomically and a number does not.
        self._recruits: list[None] = []
        self._starting: list[None] = []
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []

    def run(self) -> None:
        while self._pieces and not self._errors:
            self._work(self._staging.wait_for_slot(self._priority))
        # A recruit is counted before its recruiter finishes. So once as many have finished as were
        # counted, no thread is left that could recruit another.
        while self._recruits:
            self._recruits.pop()
            self._finished.get()
        if self._errors:
            raise self._errors[0]

    def _work(self, slot: Slot) -> None:
        """Move pieces until none is left, or a more urgent transfer wants the slot.

        It takes no lock, since each costs a turn at the GIL.
        """
        while not (self._errors or self._staging.is_wanted_above(self._priority)):
            try:
                piece = self._pieces.pop()
            except IndexError:
                break
            try:
                self._recruit()
                self._move(slot, *piece)
            except BaseException as error:
                self._errors.append(error)
        self._staging.give(slot)

    def _recruit(self) -> None:
        for _ in range(min(3, len(self._pieces) - len(self._starting))):
            if (slot := self._staging.take_slot()) is None:
                return
            self._starting.append(None)
            # It is counted before it starts. If it finished first, `run` would take that for the
            # end of this thread, and return with a piece still on its way.
            self._recruits.append(None)
            try:
                self._workers.run(partial(self._help, slot))
            except RuntimeError:  # The system has no more threads, so the others go on alone.
                self._staging.give(slot)
                self._finished.put(None)
                return

    def _help(self, slot: Slot) -> None:
        self._starting.pop()
        self._work(slot)
        self._finished.put(None)
