"""Users' events for which a wait was given up, and which nobody may ever set.

If the last reference to an unset user event goes, NVIDIA never returns from the release of its
context, even where Python's collector makes that call. So each is kept until it is set, and is
failed once nobody else has it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import OrderedDict
from ctypes import c_void_p

from ..._core.errors import AclError
from .api import QUICK, call, cl, query_number

_handles: OrderedDict[int, None] = OrderedDict()
_lock = threading.RLock()


def keep(event: cl.UserEvent) -> None:
    """Keep one more, and look at the two oldest, so that those which are over never pile up."""
    with _lock:
        let_go(2)
        if event.int_ptr not in _handles:
            call(QUICK, "RetainEvent", event.int_ptr)
            _handles[event.int_ptr] = None


def let_go(most: int = sys.maxsize) -> None:
    """Release those that are set, and fail those that their users have dropped."""
    with _lock, contextlib.suppress(AclError):
        for _ in range(min(most, len(_handles))):
            handle, _ = _handles.popitem(last=False)
            if _info(handle, cl.event_info.COMMAND_EXECUTION_STATUS) > 0:
                if _info(handle, cl.event_info.REFERENCE_COUNT) > 1:
                    _handles[handle] = None
                    continue
                call(QUICK, "SetUserEventStatus", handle, cl.status_code.INVALID_EVENT)
            call(QUICK, "ReleaseEvent", c_void_p(handle))


def _info(handle: int, what: int) -> int:
    return query_number("GetEventInfo", c_void_p(handle), what)
