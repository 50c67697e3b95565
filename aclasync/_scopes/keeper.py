"""Keeps a context open outside any block of the user's.

A context is a nursery, so the task that enters it must also leave it. The keeper gives it a task
that does nothing else, and that other tasks tell when to leave.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from .._core.errors import ClosedError
from .._engine.detached import DetachedTask
from .._engine.loop import Loop, is_cancellation
from .scope_base import ScopeBase

_log = logging.getLogger("aclasync")


class Keeper:
    """Starts the task that runs ``async with context``.

    ``on_death`` is given the reason if the block raises, or ends though nobody asked it to.
    """

    def __init__(self, context: ScopeBase, on_death: Callable[[BaseException], None]) -> None:
        self._context = context
        self._on_death = on_death
        self._loop = loop = Loop()
        self._opened_or_ended = loop.flag()
        self._may_leave = loop.flag()
        self._ended = loop.flag()
        self._cancel_scope = loop.cancel_scope()
        self._has_opened = False
        self._has_ended = False
        self._is_closing = False
        self._listeners = 0  # the calls that are waiting, and would raise the block's error
        self._error: BaseException | None = None  # what the block raised, until a call raises it
        self._task = DetachedTask(self._keep, "aclasync context", self._note_end)

    async def wait_open(self) -> None:
        """Wait until the context is open, or raise the reason why it did not open."""
        try:
            await self._opened_or_ended.wait()
        except BaseException as interruption:
            self._cancel()
            await self._wait_shielded(interruption)
            raise
        if not self._has_opened:
            raise self._take_error() or ClosedError("the context was cancelled while it opened")

    async def close(self, *, has_children: bool) -> None:
        """End the block and wait for it. The first call to see its error raises that."""
        loop = Loop()  # Once the block has ended, a task of any event loop may call.
        if self._has_ended:
            await loop.checkpoint()
        else:
            self._loop.check_running()
            self._is_closing = True
            self._may_leave.set()
            if self._task.encloses_caller():
                # The block waits for its tasks, so one of those must not wait for the block.
                await loop.checkpoint()
                return
            try:
                await self._listen()
                await loop.check_cancelled()  # On asyncio, the end can overtake a cancellation.
            except BaseException as interruption:
                self._cancel()
                # The block also waits for child scopes. If the caller has one of them open, a
                # shielded wait would be a deadlock that not even Ctrl-C could break.
                if not has_children:
                    await self._wait_shielded(interruption)
                raise
        if self._has_opened and (error := self._take_error()) is not None:
            raise error

    async def _listen(self) -> None:
        self._listeners += 1
        try:
            await self._ended.wait()
        finally:
            self._listeners -= 1

    def _cancel(self) -> None:
        self._is_closing = True
        self._cancel_scope.cancel()

    async def _wait_shielded(self, interruption: BaseException) -> None:
        """Wait for the end in spite of ``interruption``, and raise any graver one that comes."""
        outcome = await self._loop.shielded(self._ended.wait, interruption)
        if outcome is not None and outcome is not interruption:
            raise outcome from None

    def _take_error(self) -> BaseException | None:
        error, self._error = self._error, None
        return error

    async def _keep(self) -> None:
        try:
            with self._cancel_scope:
                async with self._context:
                    self._has_opened = True
                    self._opened_or_ended.set()
                    await self._may_leave.wait()
        except BaseException as error:
            self._error = _without_cancellations(error)
        if not self._has_opened:
            return
        if self._error is not None:
            self._on_death(self._error)
            if not self._listeners:
                _log.error("the context failed, and nobody is awaiting it", exc_info=self._error)
        elif not self._is_closing:
            self._on_death(ClosedError("it was cancelled"))

    def _note_end(self) -> None:
        self._has_ended = True
        self._opened_or_ended.set()
        self._ended.set()


def _without_cancellations(error: BaseException) -> BaseException | None:
    """A loop that ends cancels the keeper's task. No other task may raise that cancellation."""
    if is_cancellation(error):
        return None
    if isinstance(error, BaseExceptionGroup) and error.subgroup(is_cancellation) is not None:
        return error.split(is_cancellation)[1]
    return error
