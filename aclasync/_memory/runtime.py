"""The machinery of one open context, put together, and the waits for memory."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

from .._backend import opencl
from .._backend.protocol import Backend, Driver
from .._core import failures
from .._core.budget import Account
from .._core.command import Command, Failure
from .._core.errors import (
    ClosedError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    OutOfMemoryError,
)
from .._core.scope_state import ScopeState
from .._core.types import format_bytes
from .._engine.dispatch import Dispatcher
from .._engine.lanes import Lane, LanePool, ThreadLimit
from .._engine.loop import Loop
from .._engine.trace import Trace
from .._engine.waiting import CPU_SPIN, GPU_SPIN, Waiter
from .allocator import Allocator
from .pinned import THREADS, HostPool
from .pool import Block, Pool
from .transfer import Transfers

T = TypeVar("T")
_log = logging.getLogger("aclasync")

HOST_TASK_THREADS = 40
MAX_UNSEEN = 100  # failures that a scope keeps for its end; further ones are only logged


class Settings(NamedTuple):
    """The options of a context that the runtime acts on."""

    fast_math: bool
    memory_limit: int | None
    max_pending: int
    close_timeout: float | None
    on_error: Callable[[BaseException], object] | None
    trace: Trace | None


class Runtime:
    """What the scopes, queues and resources of a context share."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.loop = loop
        self.settings = settings
        self.max_pending = settings.max_pending
        self.thread: int | None = get_ident()  # None once calls are refused for any reason
        self.closed = False
        self.death: BaseException | None = None  # what ended a context that had no block
        self.root = ScopeState("the context", None, Account(None), 0)
        self.dispatcher = Dispatcher(loop, None, self.root)
        self.dispatcher.trace = settings.trace
        self.dispatcher.on_failure = self._report
        self.dispatcher.on_loss = self._wake_after_loss
        self.transfer_threads = ThreadLimit("transfer threads", THREADS, repeatable=True)
        self.waiter = Waiter(self.dispatcher, self.transfer_threads, settings.close_timeout)
        self.driver_threads = ThreadLimit("driver calls", 4)
        self.compilers = ThreadLimit("compiler", 4)
        self.host_tasks = ThreadLimit("host tasks", HOST_TASK_THREADS)
        self.foreign: Lane | None = None  # where plain pyopencl events are watched
        self.serial = 0
        self.live = 0
        self.scopes = 0
        self.maps: dict[Command, Any] = {}  # the maps and borrows that users have, by ticket
        self.imports: dict[int, list[tuple[int, int, str]]] = {}  # by root buffer; 0 is the host
        self._home = self.thread
        self._forked = False
        _runtimes.add(self)

    def attach(self, backend: Backend) -> None:
        """Use ``backend`` from now on. No command may be pending on another."""
        self.backend = backend
        self.driver = self.dispatcher.driver = driver = backend.driver
        self.devices = backend.devices
        self.alignment = max(device.alignment for device in self.devices)
        self.max_allocation = min(device.max_allocation for device in self.devices)
        # Devices with separate memories each move whole buffers, so parts cannot run apart.
        self.coarse = len(self.devices) > 1 and not backend.shared
        limit = self.settings.memory_limit
        if limit is None:
            limit = min(device.memory for device in self.devices)
        self.root.account.reserved = limit
        self.waiter.spin = CPU_SPIN if backend.shared else GPU_SPIN
        tracing = self.settings.trace is not None
        self.lanes = None if driver is None else LanePool(driver, profile_all=tracing)
        self.pool = Pool(self.dispatcher, backend, self.root.account, self.driver_threads)
        self.host = HostPool(self.dispatcher, self.pool, None if backend.shared else driver)
        self.transfers = Transfers(
            self.dispatcher, backend, self.lanes, self.host, self.transfer_threads
        )
        self.allocator = Allocator(self.dispatcher, self.pool, self.maps)
        self.dispatcher.retry_later = self.allocator.retry_later

    def check(self) -> None:
        """Refuse a call unless the context is open and sound, and this is its thread."""
        if self.thread != get_ident():
            self.check_thread()
            if self.death is not None:
                raise ClosedError(f"the context is closed, by {self.death!r}") from self.death
            if self.closed:
                raise ClosedError("the context is closed: use it inside its `async with` block")
            assert self.dispatcher.loss is not None
            self.dispatcher.loss.see(None)
            raise failures.loss_error(self.dispatcher.loss)

    def check_thread(self) -> None:
        """The part of `check` that also applies to closing things."""
        if self._forked:
            raise InvalidObjectStateError(opencl.FORK_ADVICE)
        if self._home != get_ident() and not self.closed:
            raise InvalidObjectStateError(
                "this context belongs to the event loop of another thread, and is not thread-safe: "
                "call it through trio.from_thread or asyncio.run_coroutine_threadsafe"
            )

    def need_driver(self, what: str) -> Driver:
        if self.driver is None:
            raise InvalidTargetError(f"{what} needs Target.OPENCL, but the context has Target.CPU")
        return self.driver

    def device_index(self, device: Any, default: int) -> int:
        """Find one of this context's devices by position, by part of its name, or as itself."""
        if device is None:
            return default
        self.need_driver("device=")
        for index, info in enumerate(self.devices):
            if isinstance(device, str):
                if device.lower() in info.name.lower():
                    return index
            elif (type(device) is int and device == index) or opencl.is_same(device, info.handle):
                return index
        names = ", ".join(f"{index}: {info.name}" for index, info in enumerate(self.devices))
        raise InvalidArgumentError(f"{device!r} is not a device of this context, which has {names}")

    def place(self, command: Command) -> None:
        """Place a user's command, unless it needs bytes that are known to be invalid."""
        if self.dispatcher.has_invalid_bytes:
            self.refuse_if_doomed(command)
        self.dispatcher.place(command)

    def refuse_if_doomed(self, command: Command) -> None:
        failures.refuse_if_doomed(command, self.dispatcher.is_being_written)

    async def create(self, owner: ScopeState, label: str, fn: Callable[[], T]) -> T:
        """Make a driver object for ``owner``, by a gated or exclusive call on a worker."""
        pool = self.pool

        def call() -> T:
            with self.dispatcher.exclusive():
                return fn()

        self.check()
        try:
            handle: T = await self.waiter.offload(self.driver_threads, label, call, pool.discard)
        except OutOfMemoryError:
            if not await self.allocator.give_way(self.check):
                raise
            handle = await self.waiter.offload(self.driver_threads, label, call, pool.discard)
        try:
            self.check()
            owner.check()
            if pool is not self.pool:
                raise InvalidObjectStateError(f"cannot {label} while set_cl_context() is called")
        except BaseException:
            pool.discard(handle)
            raise
        return handle

    def call_back(self, owner: ScopeState, callback: Callable[..., object], *args: object) -> None:
        """Call a user's callback. What it raises is reported when ``owner`` ends."""
        try:
            callback(*args)
        except BaseException as error:
            owner.record(Failure(error, repr(callback), owner), error, None)

    def _report(self, command: Command) -> None:
        failure, error, owner = command.failure, command.error, command.owner
        assert failure is not None
        assert error is not None
        if owner is None:
            return
        _log.debug("%s failed: %r", command.label, error)
        if (on_error := self.settings.on_error) is not None:
            failure.see(owner)
            self.dispatcher.later(partial(self.call_back, owner, on_error, error))
        elif failure.error is error or failure.origin is not owner:
            if not command.waiters and self.dispatcher.loss is None:
                failures.drop_locals(error)
                _log.warning("%s failed, and nobody is awaiting it", command.label, exc_info=error)
                if len(owner.ledger().unseen) >= MAX_UNSEEN:
                    return
            owner.record(failure, error, next(iter(command.holds)))

    def _wake_after_loss(self) -> None:
        assert self.dispatcher.loss is not None
        was_open, self.thread = self.thread is not None, None
        if hasattr(self, "allocator"):
            self.allocator.wake_all()
        if was_open:
            error = self.dispatcher.loss.error
            _log.error("the context is lost: %s", error, exc_info=error.__cause__)

    # Memory

    def check_size(self, nbytes: int, what: str) -> None:
        if nbytes > self.max_allocation:
            raise OutOfMemoryError(
                f"{what} needs {format_bytes(nbytes)}, but the largest allocation on "
                f"{self.devices[0].name} is {format_bytes(self.max_allocation)}"
            )
        if nbytes > (limit := self.root.account.reserved):
            raise OutOfMemoryError(
                f"{what} needs {format_bytes(nbytes)}, but memory_limit is {format_bytes(limit)}"
            )

    async def allocate(
        self, owner: ScopeState, nbytes: int, what: str, key: Hashable = None
    ) -> Block:
        """Return a buffer, or with ``key`` a block that may still need its memory."""
        allocator = self.allocator

        def check() -> None:
            self.check()
            owner.check()
            if allocator is not self.allocator:
                raise InvalidObjectStateError(
                    f"cannot make {what} while set_cl_context() is called"
                )

        check()
        return await allocator.allocate(owner.account, nbytes, what, key, check)


_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown_after_fork() -> None:
    for runtime in _runtimes:
        runtime.thread, runtime._forked = None, True


os.register_at_fork(after_in_child=_disown_after_fork)
