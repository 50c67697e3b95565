"""Keeps the errors that aclasync stores from keeping users' variables alive."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from weakref import WeakKeyDictionary

from .ledger import Failure

MAX_WITH_FRAMES = 32
# Before Python 3.13, clearing such a frame ends the task or the generator that is suspended in it.
_CAN_SUSPEND = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class SeenFailures:
    """The latest failures that were raised, and that an invalid tensor or an event still has.

    Such an error has the frames of the code that caught it, and they may have that very tensor.
    So the tensor would never count as dropped.
    """

    def __init__(self) -> None:
        self._failures: WeakKeyDictionary[Failure, None] = WeakKeyDictionary()

    def add(self, failure: Failure) -> None:
        self._failures.pop(failure, None)
        self._failures[failure] = None
        self.drop_frames(but=MAX_WITH_FRAMES)

    def drop_frames(self, but: int = 0) -> None:
        """Turn their tracebacks into notes, ``but`` for so many of the latest."""
        for failure in list(self._failures)[: -but or None]:
            del self._failures[failure]
            lighten(failure.error, keep_traceback=False)
            failure.traceback = None


def lighten(error: BaseException, *, keep_traceback: bool) -> None:
    """Have an error, and those behind it, let go of the arrays that they refer to.

    A traceback loses its variables. It still keeps its functions, with their closures, so
    unless it is to be kept it becomes a note.
    """
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (member := stack.pop()) is None or id(member) in seen:
            continue
        seen.add(id(member))
        for frame, _ in traceback.walk_tb(member.__traceback__):
            if not frame.f_code.co_flags & _CAN_SUSPEND:
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        if not keep_traceback and member.__traceback__ is not None:
            lines = traceback.format_tb(member.__traceback__)
            note = "".join(["It was raised at:\n", *lines]).rstrip()
            with contextlib.suppress(AttributeError):  # A frozen dataclass takes no note.
                member.with_traceback(None).add_note(note)
        if isinstance(member, AttributeError):
            member.obj = None
        stack += (member.__cause__, member.__context__)
        stack += member.exceptions if isinstance(member, BaseExceptionGroup) else ()
