"""The only module that knows which event loop is running.

Trio is used directly. On asyncio, anyio supplies nurseries and cancel scopes.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from time import perf_counter
from types import FrameType, TracebackType
from typing import Protocol, Self, TypeVar, TypeVarTuple, cast

import sniffio
import trio

from .._core.errors import InvalidObjectStateError, UnsupportedConfigError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Marks bookkeeping that Ctrl-C must not cut in half. Trio then delivers it at a checkpoint, as
# asyncio's runner does with the first Ctrl-C anyway.
atomic = trio.lowlevel.enable_ki_protection

TURN = 200e-6  # A task that has run for this many seconds yields in its next async call.
_SLOWEST_IDLE_YIELD = 20e-6


class Flag(Protocol):
    """A one-shot event."""

    def set(self) -> None: ...

    async def wait(self) -> object: ...


class CancelScope(Protocol):
    """What trio's and anyio's cancel scopes have in common."""

    deadline: float
    shield: bool

    @property
    def cancel_called(self) -> bool: ...

    @property
    def cancelled_caught(self) -> bool: ...

    def cancel(self) -> None: ...

    def __enter__(self) -> Self: ...

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> bool | None: ...


class Nursery(Protocol):
    """What trio's nurseries and anyio's task groups have in common."""

    def start_soon(
        self, fn: Callable[[*Arguments], Awaitable[object]], *args: *Arguments, name: object = None
    ) -> object: ...

    async def start(self, fn: object, *args: object, name: object = None) -> object: ...


_OpenNursery = Callable[[], contextlib.AbstractAsyncContextManager[Nursery]]


class _Errands:
    """A system task that makes calls for others. ``run_sync_soon`` would take a system call."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], None] | None] = []
        self._bell: trio.Event | None = None

    def add(self, call: Callable[[], None] | None) -> None:
        """``None`` ends the task."""
        self._calls.append(call)
        if self._bell is not None:
            self._bell.set()
        elif call is not None:
            self._bell = trio.Event()
            trio.lowlevel.spawn_system_task(self._run, name="aclasync errands")

    async def _run(self) -> None:
        while True:
            while self._calls:
                if (call := self._calls.pop(0)) is None:
                    return
                call()
            self._bell = trio.Event()
            await self._bell.wait()


class Loop:
    """The running event loop, as the few operations that aclasync needs."""

    token: object
    checkpoint: Callable[[], Awaitable[None]]
    check_cancelled: Callable[[], Awaitable[None]]  # It yields only if it raises.
    shielded_checkpoint: Callable[[], Awaitable[None]]  # No cancel scope makes it raise.
    flag: Callable[[], Flag]
    task: Callable[[], object]
    nursery: _OpenNursery
    cancel_scope: Callable[[], CancelScope]
    # What a wait can raise in spite of a shield.
    unshieldable: tuple[type[BaseException], ...]
    # On the loop's thread, and in no signal handler, have a function called once the task yields.
    call_after_yield: Callable[[Callable[[], None]], object]
    _errands: _Errands | None = None
    _running: Callable[[], object]
    _schedule: Callable[[Callable[[], None]], object]

    def __init__(self) -> None:
        try:
            library = sniffio.current_async_library()
        except sniffio.AsyncLibraryNotFoundError:
            raise InvalidObjectStateError("aclasync must run in a trio or asyncio task") from None
        self.turn_ends = 0.0
        self.is_idle = False  # The last yield came back so soon that no other task had work.
        self._quickest_yield = _SLOWEST_IDLE_YIELD
        if library == "trio":
            self._use_trio()
        else:
            self._use_asyncio()

    def _use_trio(self) -> None:
        self.token = token = trio.lowlevel.current_trio_token()
        self._schedule = token.run_sync_soon
        self._errands = _Errands()
        self.call_after_yield = self._errands.add
        self.checkpoint = trio.lowlevel.checkpoint
        self.check_cancelled = trio.lowlevel.checkpoint_if_cancelled
        self.shielded_checkpoint = trio.lowlevel.cancel_shielded_checkpoint
        self.flag = trio.Event
        self.task = trio.lowlevel.current_task
        open_nursery = functools.partial(trio.open_nursery, strict_exception_groups=True)
        self.nursery = cast("_OpenNursery", open_nursery)
        self.cancel_scope = trio.CancelScope
        self.unshieldable = (KeyboardInterrupt,)
        self._running = trio.lowlevel.current_trio_token

    def _use_asyncio(self) -> None:
        import asyncio

        try:
            import anyio.lowlevel
        except ImportError:
            raise UnsupportedConfigError(
                "on asyncio, aclasync needs anyio: pip install 'aclasync[asyncio]'"
            ) from None
        self.token = loop = asyncio.get_running_loop()
        self._schedule = loop.call_soon_threadsafe
        self.call_after_yield = loop.call_soon
        self.checkpoint = anyio.lowlevel.checkpoint
        self.check_cancelled = anyio.lowlevel.checkpoint_if_cancelled
        self.shielded_checkpoint = anyio.lowlevel.cancel_shielded_checkpoint
        self.flag = asyncio.Event
        self.task = asyncio.current_task
        self.nursery = cast("_OpenNursery", anyio.create_task_group)
        self.cancel_scope = anyio.CancelScope
        self.unshieldable = (KeyboardInterrupt, asyncio.CancelledError)
        self._running = asyncio.get_running_loop

    def close(self) -> None:
        """Nothing will be called after a yield any more."""
        if self._errands is not None:
            self._errands.add(None)

    def begin_turn(self) -> None:
        """The task has just yielded."""
        self.turn_ends = perf_counter() + TURN

    def pause(self) -> Awaitable[None]:
        """Be a point of cancellation, and let other tasks run if this one has had its turn."""
        return self.check_cancelled() if perf_counter() < self.turn_ends else self.give_way()

    def pause_here(self) -> Awaitable[None]:
        """`pause`, unless the task is of another event loop."""
        self.check_running()
        return self.check_cancelled() if perf_counter() < self.turn_ends else self.give_way()

    def check_here(self) -> Awaitable[None]:
        """The same with no yield."""
        self.check_running()
        return self.check_cancelled()

    async def give_way(self, *, shielded: bool = False) -> None:
        """Let other tasks run, and then begin a new turn."""
        began = perf_counter()
        await (self.shielded_checkpoint if shielded else self.checkpoint)()
        took = (now := perf_counter()) - began
        if took < self._quickest_yield:
            self._quickest_yield = took
        self.is_idle, self.turn_ends = took < 3 * self._quickest_yield, now + TURN

    def check_running(self) -> None:
        """Refuse a task of another event loop in the same thread, which would never be woken."""
        try:
            if self._running() is self.token:
                return
        except RuntimeError:  # The running loop is of the other kind.
            pass
        raise InvalidObjectStateError(
            "this context belongs to another event loop: open it in the one that uses it"
        )

    def call_soon(self, fn: Callable[[], None]) -> None:
        """Call ``fn`` on the loop, unless it has ended. Safe in any thread or signal handler."""
        with contextlib.suppress(RuntimeError):
            self._schedule(fn)

    async def shielded(
        self, wait: Callable[[], Awaitable[object]], caught: BaseException | None = None
    ) -> BaseException | None:
        """Call ``wait`` until it returns, whatever interrupts it.

        Returns what the caller must raise afterwards: Ctrl-C if there was one, else ``caught``,
        else the first interruption.
        """
        while True:
            try:
                with self.cancel_scope() as scope:
                    scope.shield = True
                    await wait()
                return caught
            except self.unshieldable as interruption:
                drop_cancelled_frames(interruption)
                caught = gravest(caught, interruption)


def is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    asyncio = sys.modules.get("asyncio")
    return isinstance(error, (trio.Cancelled, asyncio.CancelledError if asyncio else ()))


def will_repeat(error: BaseException) -> bool:
    """Whether it is from a cancel scope, and so may be put off: the next checkpoint raises it."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(will_repeat, error.exceptions))
    if isinstance(error, trio.Cancelled):
        return True
    # Only the message tells anyio's cancellation from asyncio's own, and anyio goes by it too.
    # It says "by" before anyio 4.11, and "via" from then on.
    return is_cancellation(error) and str(error).startswith(
        ("Cancelled by cancel scope", "Cancelled via cancel scope")
    )


def drop_cancelled_frames(error: BaseException) -> None:
    """Take the traceback from a cancellation that is kept for later, or that ends a task of ours.

    A frame that has it and is in that traceback makes a cycle. All the tensors of the cancelled
    code would then stay reachable until Python's collector runs.
    """
    if is_cancellation(error):
        error.__traceback__ = None


def gravest(first: BaseException | None, second: BaseException) -> BaseException:
    """Choose which of two exceptions goes on: the first, unless the second is Ctrl-C.

    A cancellation that the loop will not repeat also outranks an ordinary error, or the task
    would never learn of it. The error stays attached as its context.
    """
    if first is None:
        return second
    if isinstance(second, KeyboardInterrupt) or (
        isinstance(first, Exception)
        and not isinstance(second, Exception)
        and not will_repeat(second)
    ):
        if second is not first:
            second.__context__ = first
        return second
    return first


@types.coroutine
def before_suspending(
    awaitable: Awaitable[T], callback: Callable[[], None]
) -> Generator[object, object, T]:
    """Await something, and call ``callback`` each time that this is about to suspend the task."""
    steps = awaitable.__await__()
    resume: Callable[[], object] = functools.partial(steps.send, None)
    while True:
        try:
            request = resume()
        except StopIteration as stop:
            return cast("T", stop.value)
        callback()
        try:
            resume = functools.partial(steps.send, (yield request))
        except BaseException as error:
            resume = functools.partial(steps.throw, error)


class Signal:
    """Wakes every task that waits on it, any number of times."""

    __slots__ = ("_flag", "_loop")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._flag: Flag | None = None

    def wake(self) -> None:
        if self._flag is not None:
            self._flag.set()
            self._flag = None

    async def wait(self) -> None:
        if self._flag is None:
            self._flag = self._loop.flag()
        await self._flag.wait()
        self._loop.begin_turn()


def is_ctrl_c(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    return isinstance(error, KeyboardInterrupt)


class _Tap:
    """Stands before another handler of SIGINT, and calls ``tell`` if that one stops the program."""

    def __init__(
        self, handler: Callable[[int, FrameType | None], object], tell: Callable[[], None]
    ):
        self.handler = handler
        self._tell = tell

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException:
            self._tell()
            raise
        # The loops' own handlers return, and interrupt the main task a moment later.
        module = getattr(getattr(self.handler, "func", self.handler), "__module__", None)
        if module in ("trio._core._ki", "asyncio.runners"):
            self._tell()


class _Interrupts:
    """Tells listeners about Ctrl-C.

    Both loops give Ctrl-C to the main task alone, so a teardown in any other task has no other
    way to learn of it. The tap is in place only while there are listeners.
    """

    def __init__(self) -> None:
        self._listeners: dict[Callable[[], object], None] = {}

    def add(self, listener: Callable[[], object]) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and not isinstance(handler, _Tap):
            signal.signal(signal.SIGINT, _Tap(handler, self._tell))
        self._listeners[listener] = None

    def discard(self, listener: Callable[[], object]) -> None:
        if listener in self._listeners:
            del self._listeners[listener]
            if not self._listeners and isinstance(tap := signal.getsignal(signal.SIGINT), _Tap):
                signal.signal(signal.SIGINT, tap.handler)

    def _tell(self) -> None:
        for listener in tuple(self._listeners):
            listener()


interrupts = _Interrupts()
