"""The methods that every resource has, and the wait for the commands on one that is closing."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection
from threading import get_ident
from typing import NoReturn, Self

from .._core.circles import CircleError
from .._core.command import Command
from .._core.errors import ClosedError, InvalidArgumentError, InvalidObjectStateError
from .._core.graph import behind_obstacles
from .._core.lifetime import Lifetime
from .._core.states import CLOSED, DONE, OPEN
from .._engine.deadline import CloseDeadline
from .._engine.loop import Loop, atomic
from .._runtime.runtime import Runtime
from .caller import caller
from .interception import interceptor_of


def check_callback(callback: object, what: str) -> None:
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise InvalidArgumentError(f"{what} must be a plain function, not {callback!r}")


def find_stuck(runtime: Runtime, lives: Collection[Lifetime]) -> set[Command]:
    """Return the commands for which a task that closes ``lives`` would wait in vain."""
    runtime.dispatcher.poll()
    tickets = {access.ticket for life in lives for access in life.maps.values()}
    commands = [command for life in lives for command in life.commands]
    stuck = behind_obstacles(commands, tickets.__contains__) if tickets else {}
    return {*stuck, *runtime.waiter.stuck_on_caller(commands)}


async def drain(runtime: Runtime, lives: Collection[Lifetime], deadline: CloseDeadline) -> None:
    """Wait for every call on ``lives`` that can end."""
    waiter = runtime.waiter
    while runtime.order.pending or runtime.order.internal:
        commands = [command for life in lives for command in life.commands]
        stuck = find_stuck(runtime, lives) if commands else ()
        if not (pending := [command for command in commands if command not in stuck]):
            break
        with contextlib.suppress(CircleError):  # Another task has closed a circle meanwhile.
            await waiter.wait_all(pending, deadline)
    for life in lives:
        for point in life.last_points() if runtime.context.active else ():
            await waiter.wait(point, DONE, deadline)


class Resource:
    """Something that a scope owns, and closes when it ends."""

    __slots__ = ("__weakref__", "_life", "_runtime")

    def __init__(self, runtime: Runtime, life: Lifetime, reach: object = None) -> None:
        """It may close early once users have dropped ``reach``, which is itself by default."""
        self._runtime = runtime
        self._life = life
        runtime.allocator.reclaimer.watch(self if reach is None else reach, life)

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
        self._runtime.check_open(self._life)
        self._life.retains = [*self._life.retains, caller()]
        return self

    @atomic
    def release(self) -> None:
        """Undo one `retain`."""
        life = self._life
        self._runtime.check_thread()
        if life.state == CLOSED:
            raise ClosedError(f"{life.label} is closed")
        if not life.retains:
            raise InvalidObjectStateError(
                f"release() of {life.label} has no retain() to undo; aclose() closes it early"
            )
        life.retains = life.retains[:-1]
        self._runtime.dispatcher.later(life.settle)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call ``callback()`` once, when it is really gone; at once if it is gone already.

        Callbacks run on the loop, the latest first. What they raise comes out of the scope.
        """
        life = self._life
        self._runtime.check_thread()
        check_callback(callback, "an on_close callback")
        if life.state == CLOSED:
            callback()
        elif life.callbacks is None:
            life.callbacks = [callback]
        else:
            life.callbacks.append(callback)

    @atomic
    def close_soon(self) -> None:
        """Refuse new uses, and close it once the pending ones have ended. Nothing waits for that.

        A new tensor may get its memory at once, and then follows those uses.
        """
        life, runtime = self._life, self._runtime
        if runtime.thread != get_ident():
            runtime.check_thread()
        if life.state == OPEN:
            if runtime.recorders and (recorder := interceptor_of(runtime)):
                recorder.check_closing(life)
            life.close_soon()

    @atomic
    async def aclose(self) -> None:
        """Close it before its scope does: refuse new uses, and wait for the pending ones.

        Raises `LeakError` if it is still retained, mapped or borrowed. Then, and also if the
        call is cancelled, it closes as soon as its refcount reaches 0.
        """
        life, runtime = self._life, self._runtime
        self.close_soon()
        if life.state == CLOSED or life.dependents:
            await (Loop() if runtime.closed else runtime.loop).pause()  # Its own may be gone.
            return
        await runtime.loop.pause()
        was_sound = runtime.order.loss is None
        with CloseDeadline(runtime.dispatcher, runtime.waiter.close_timeout) as deadline:
            await drain(runtime, (life,), deadline)
        if was_sound and runtime.dispatcher.abandoned:
            runtime.check()
        if life.retains or life.maps:
            raise life.leak()
        if life.commands:
            runtime.waiter.refuse_if_stuck(life.commands)

    def __repr__(self) -> str:
        life = self._life
        details = (*self._details(), life.status, f"refcount={life.refcount}")
        return f"<{life.label}: {', '.join(details)}>"

    def _details(self) -> tuple[str, ...]:
        return ()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"{self._life.label} belongs to its context, and cannot be copied or pickled"
        )


def life_of(resource: Resource) -> Lifetime:
    return resource._life
