"""Users' own pyopencl objects."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TypeGuard

import pyopencl as cl

from ..._core.errors import AclError, DeviceError
from . import unset_events
from .api import failure


def is_event(thing: object) -> TypeGuard[cl.Event]:
    return isinstance(thing, cl.Event)


def is_memory(thing: object) -> bool:
    return isinstance(thing, cl.MemoryObjectHolder)


def is_array(thing: object) -> bool:
    # The module is slow to import, so few programs have it, and a thread may be halfway through.
    return isinstance(thing, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


class ForeignEvent:
    """A user's event, for as long as something waits for it."""

    __slots__ = ("_event",)

    def __init__(self, event: cl.Event) -> None:
        self._event: cl.Event | None = event

    def flush(self) -> None:
        """Gated. Make sure that its command will run without anybody blocking on it."""
        with contextlib.suppress(cl.Error):  # Reading its status will tell what is wrong.
            if self._event is not None and (queue := self._event.command_queue) is not None:
                queue.flush()

    def is_done(self) -> bool:
        try:
            event = self._event
            status: int = 0 if event is None else event.command_execution_status
        except cl.Error as error:
            status = error.code
        if status < 0:
            raise DeviceError(str(failure("a pyopencl event", status)), status)
        return not status

    def acknowledge(self) -> None:
        """Wait for it once it `is_done`, after which the host may look at its data."""
        if self._event is not None:
            _wait_quietly(self._event)

    def let_go(self) -> None:
        """Drop it, on a thread if it is a running transfer, whose last reference blocks."""
        with contextlib.suppress(AclError):
            if isinstance(self._event, cl.NannyEvent) and not self.is_done():
                threading.Thread(target=_wait_quietly, args=[self._event], daemon=True).start()
            elif isinstance(self._event, cl.UserEvent) and not self.is_done():
                unset_events.keep(self._event)
        self._event = None


def _wait_quietly(event: cl.Event) -> None:
    with contextlib.suppress(cl.Error):
        event.wait()
