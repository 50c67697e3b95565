"""A cancel scope with a nursery inside: what the event loop knows of a scope."""

from __future__ import annotations

from types import TracebackType

from .loop import CancelScope, Loop, gravest


class Nest:
    """One task opens it, and later joins and leaves it.

    A stream's worker lends its own to one item's scope after another, since making one costs more
    than a small item does. That lasts until an item has used it.
    """

    def __init__(self, loop: Loop, *, is_lent: bool = False) -> None:
        self.cancel_scope: CancelScope = loop.cancel_scope()
        self.has_tasks = False
        self.is_lent = is_lent
        self.is_joined = False
        self.is_left = False
        self._manager = loop.nursery()

    async def open(self) -> None:
        """This does not yield."""
        self.cancel_scope.__enter__()
        self.nursery = await self._manager.__aenter__()

    async def join(
        self, error: BaseException | None, traceback: TracebackType | None = None
    ) -> BaseException | None:
        """Wait for the tasks, and return the exception that is in flight then."""
        self.is_joined = True
        if self.has_tasks:
            kind = None if error is None else type(error)
            try:
                return None if await self._manager.__aexit__(kind, error, traceback) else error
            except BaseException as raised:
                return raised
        try:
            await self._manager.__aexit__(None, None, None)  # This way `error` stays bare.
        except BaseException as raised:
            is_wrapped = isinstance(raised, BaseExceptionGroup)
            return gravest(error, raised.exceptions[0] if is_wrapped else raised)  # type: ignore[attr-defined]
        return error

    def leave(self, outcome: BaseException | None) -> BaseException | None:
        """Return the exception that goes on past the cancel scope."""
        self.is_left = True
        try:
            if outcome is None:
                self.cancel_scope.__exit__(None, None, None)
            elif self.cancel_scope.__exit__(type(outcome), outcome, outcome.__traceback__):
                return None
        except BaseException as rest:
            return rest
        return outcome
