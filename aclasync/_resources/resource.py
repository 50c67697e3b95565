"""Lifetimes, and the methods that every resource has.

========  ==================================================  ===========
state     meaning                                             new uses
========  ==================================================  ===========
OPEN                                                          accepted
DRAINING  its scope is ending, and will close it in its turn  refused
DOOMED    it closes as soon as its refcount is 0              refused
CLOSED    it is gone                                          refused
========  ==================================================  ===========
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection
from threading import get_ident
from types import FrameType
from typing import Any, Final, Self

from .._core.circles import CircleError
from .._core.command import Command
from .._core.errors import ClosedError, InvalidArgumentError, InvalidObjectStateError, LeakError
from .._core.graph import behind_holds
from .._core.scope_state import ScopeState
from .._engine.loop import Loop, atomic
from .._engine.waiting import CloseDeadline
from .._memory.runtime import Runtime

OPEN: Final = 0
DRAINING: Final = 1
DOOMED: Final = 2
CLOSED: Final = 3
STATE_NAMES: Final = ("open", "closing", "closing", "closed")


def caller() -> str:
    """Return the file and line from which the user called into aclasync."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("aclasync."):
        frame = frame.f_back
    return "an unknown place" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def check_callback(callback: Any, what: str) -> None:
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise InvalidArgumentError(f"{what} must be a plain function, not {callback!r}")


class Lifetime:
    """The owner, refcount and state of one resource, which all its views share."""

    __slots__ = (
        "__weakref__",
        "backing",
        "callbacks",
        "charged",
        "commands",
        "counted",
        "dependents",
        "dispose",
        "label",
        "maps",
        "origin",
        "owner",
        "reported",
        "retains",
        "runtime",
        "serial",
        "state",
    )

    def __init__(
        self,
        runtime: Runtime,
        owner: ScopeState,
        kind: str,
        name: Any = None,
        *,
        counted: bool = True,
    ) -> None:
        runtime.serial = self.serial = runtime.serial + 1
        self.label = f"{kind} #{self.serial}" if name is None else f"{kind} {name!r}"
        self.origin = caller() if counted else ""
        self.runtime = runtime
        self.owner = owner
        self.counted = counted  # users made it, so it counts in `Context.refcount`
        self.state = OPEN
        self.commands: dict[Command, None] = {}  # in call order
        self.retains: tuple[Any, ...] = ()  # a linked list: count, caller, the rest
        self.maps: dict[int, Any] = {}  # open maps and borrows, by the id of their array
        self.backing: Lifetime | None = None  # the tensor that an image keeps alive
        self.dependents = 0  # how many images keep this alive
        self.charged = 0  # bytes of the memory limit
        self.reported = False  # as a leak
        self.callbacks: list[Callable[[], object]] | None = None
        self.dispose: Callable[[], None] | None = None
        owner.lives[self] = None
        runtime.live += counted

    @property
    def refcount(self) -> int:
        return len(self.commands) + (self.retains[0] if self.retains else 0)

    def check(self, runtime: Runtime | None = None) -> None:
        """Refuse a new use if it is closing, or if it does not belong to ``runtime``."""
        if runtime is not None and runtime is not self.runtime:
            raise InvalidArgumentError(f"{self.label} belongs to another context")
        if self.state or self.runtime.thread != get_ident():
            if not self.runtime.closed:
                self.runtime.check()
            raise ClosedError(f"{self.label} is {STATE_NAMES[self.state]}")

    def doom(self) -> None:
        """Refuse new uses, and close it as soon as nothing holds it."""
        self.state = max(self.state, DOOMED)
        self.settle()

    def settle(self) -> None:
        """Close it if it is doomed and nothing holds it."""
        if self.state == DOOMED and not (self.commands or self.retains or self.dependents):
            self.close()

    def close(self) -> None:
        if self.state == CLOSED:
            return
        self.state = CLOSED
        self.retains = ()
        del self.owner.lives[self]
        self.runtime.live -= self.counted
        self.runtime.allocator.closing.pop(self, None)
        if self.dispose is not None:
            self.dispose()
        callbacks, self.callbacks, self.dispose = self.callbacks, None, None
        for callback in reversed(callbacks or ()):
            self.runtime.call_back(self.owner, callback)
        if self.backing is not None:
            self.backing.dependents -= 1
            self.backing.settle()

    def move_to(self, heir: ScopeState) -> None:
        del self.owner.lives[self]
        heir.lives[self] = None
        self.owner = heir

    def holders(self) -> list[str]:
        """Say what keeps it open, apart from commands that will end by themselves."""
        holders = [access.ticket.label for access in self.maps.values()]
        if self.retains:
            count, place, _ = self.retains
            holders.append(f"retain() at {place}" + (f" and {count - 1} more" if count > 1 else ""))
        return holders

    def leak(self) -> LeakError:
        self.reported = True
        holders = self.holders() or [f"{command.label}, which is held" for command in self.commands]
        return LeakError(
            f"{self.label}, made at {self.origin}, had to close while it was still held by "
            f"{'; '.join(holders[:5])}. Call release() or unmap() first, or adopt() it into a "
            "scope that lasts longer"
        )


def find_stuck(runtime: Runtime, lives: Collection[Lifetime]) -> set[Command]:
    """Return the commands for which a task that closes ``lives`` would wait in vain."""
    runtime.dispatcher.poll()
    tickets = {access.ticket for life in lives for access in life.maps.values()}
    commands = [command for life in lives for command in life.commands]
    stuck = behind_holds(commands, tickets.__contains__) if tickets else {}
    return {*stuck, *runtime.waiter.stuck_on_caller(commands)}


async def drain(runtime: Runtime, lives: Collection[Lifetime], deadline: CloseDeadline) -> None:
    """Wait for every command on ``lives`` that can end."""
    while any(life.commands for life in lives):
        stuck = find_stuck(runtime, lives)
        commands = [command for life in lives for command in life.commands if command not in stuck]
        if not commands:
            return
        with contextlib.suppress(CircleError):  # another task has closed a circle meanwhile
            await runtime.waiter.wait_all(commands, deadline)


class Resource:
    """Something that a scope owns, and closes when it ends."""

    __slots__ = ("__weakref__", "_life")
    _life: Lifetime

    @property
    def refcount(self) -> int:
        """How many pending commands, open maps and borrows, and `retain` calls hold it."""
        return self._life.refcount

    @property
    def closed(self) -> bool:
        """Whether it is really gone. It refuses new uses from the moment it begins to close."""
        return self._life.state == CLOSED

    @atomic
    def retain(self) -> Self:
        """Add one to `refcount`, which keeps it from closing until `release`."""
        life = self._life
        life.check()
        life.retains = (life.retains[0] + 1 if life.retains else 1, caller(), life.retains)
        return self

    @atomic
    def release(self) -> None:
        """Undo one `retain`."""
        life = self._life
        life.runtime.check_thread()
        if life.state == CLOSED:
            raise ClosedError(f"{life.label} is closed")
        if not life.retains:
            raise InvalidObjectStateError(
                f"release() of {life.label} has no retain() to undo; aclose() closes it early"
            )
        life.retains = life.retains[2]
        life.runtime.dispatcher.later(life.settle)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call ``callback()`` once, when it is really gone; at once if it is gone already.

        Callbacks run on the loop, the latest first. What they raise comes out of the scope.
        """
        life = self._life
        life.runtime.check_thread()
        check_callback(callback, "an on_close callback")
        if life.state == CLOSED:
            callback()
        elif life.callbacks is None:
            life.callbacks = [callback]
        else:
            life.callbacks.append(callback)

    @atomic
    async def aclose(self) -> None:
        """Close it before its scope does: refuse new uses, and wait for the pending ones.

        Raises `LeakError` if it is still retained, mapped or borrowed. Then, and also if the
        call is cancelled, it closes as soon as its refcount reaches 0.
        """
        life = self._life
        runtime = life.runtime
        runtime.check_thread()
        if life.state == OPEN:
            life.doom()
        if life.state == CLOSED or life.dependents:
            await Loop().checkpoint()  # its own loop may be gone
            return
        runtime.allocator.closing[life] = ((life,), None)
        await runtime.loop.checkpoint()
        was_sound = runtime.dispatcher.loss is None
        with CloseDeadline(runtime.waiter) as deadline:
            await drain(runtime, (life,), deadline)
        if was_sound and runtime.dispatcher.abandoned:
            runtime.check()
        if life.retains or life.maps:
            raise life.leak()
        runtime.waiter.refuse_if_stuck(life.commands)

    def __repr__(self) -> str:
        life = self._life
        details = (*self._details(), STATE_NAMES[life.state], f"refcount={life.refcount}")
        return f"<{life.label}: {', '.join(details)}>"

    def _details(self) -> tuple[str, ...]:
        return ()

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(
            f"{self._life.label} belongs to its context, and cannot be copied or pickled"
        )
