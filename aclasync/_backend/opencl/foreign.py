"""Users' own pyopencl objects."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from ..._core.errors import DeviceError
from .api import cl, failure


def is_event(thing: Any) -> bool:
    return isinstance(thing, cl.Event)


def is_array(thing: Any) -> bool:
    module = sys.modules.get("pyopencl.array")  # which is slow to import
    return module is not None and isinstance(thing, module.Array)


def is_same(thing: Any, ours: Any) -> bool:
    return type(thing) is type(ours) and bool(thing == ours)


def local_size(thing: Any) -> int | None:
    return thing.size or None if isinstance(thing, cl.LocalMemory) else None


def flush_foreign(event: Any) -> None:
    """Make sure that the event's command will run without anybody blocking on it."""
    with contextlib.suppress(cl.Error):  # reading its status will tell what is wrong
        if (queue := event.command_queue) is not None:
            queue.flush()


def is_foreign_done(event: Any) -> bool:
    try:
        status: int = event.command_execution_status
    except cl.Error as error:
        status = error.code
    if status < 0:
        raise DeviceError(str(failure("a pyopencl event", status)), status)
    return not status


def let_go(holder: Any) -> None:
    """Clear ``holder.event``. pyopencl's last reference to a running transfer blocks as it goes."""
    event, holder.event = holder.event, None
    with contextlib.suppress(DeviceError):
        if isinstance(event, cl.NannyEvent) and not is_foreign_done(event):
            threading.Thread(target=_wait_quietly, args=[event], daemon=True).start()


def _wait_quietly(event: Any) -> None:
    with contextlib.suppress(cl.Error):
        event.wait()
