"""The events of aclasync's own commands, as plain handles that are released explicitly."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_size_t, c_void_p
from typing import Any

from ..._core.errors import AclError
from .api import QUICK, cl, failure, query_number

_STATUS = int(cl.event_info.COMMAND_EXECUTION_STATUS)
_STATUS_SIZE = c_size_t(4)
_Status = c_int32 * 1
_TIMES = (cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END)


class RawEvent(c_void_p):
    """See `Completion`. An enqueue writes the handle straight into it."""

    __slots__ = ()

    def is_done(self) -> bool:
        answer = _Status()
        if code := QUICK["GetEventInfo"](self, _STATUS, _STATUS_SIZE, answer, None):
            raise failure("reading a command's status", code, fatal=True)
        if (status := answer[0]) < 0:
            raise failure("the command", status)
        return not status

    def times(self) -> tuple[int, int, int]:
        try:
            queued, began, ended = [query_number("GetEventProfilingInfo", self, t) for t in _TIMES]
        except AclError:  # Not every driver times every kind of command, and it did its work.
            return 0, 0, 0
        return queued, began, ended


# This returns the handles of some events as a C array.
wait_list: Callable[[Sequence[Any]], bytes] = b"".join


def release(events: Sequence[Any]) -> None:
    # The watcher may be about to ask for the status of one. That call reads the handle with the GIL
    # held, so it finds a null pointer, which drivers refuse, and never a dangling one.
    handles = (RawEvent * len(events)).from_buffer_copy(wait_list(events))
    for event in events:
        event.value = None
    deque(map(QUICK["ReleaseEvent"], handles), 0)
