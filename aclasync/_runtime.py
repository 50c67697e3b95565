"""The machinery of one open context, put together, and the waits for memory."""

from __future__ import annotations

import logging
import math
import os
import weakref
from collections.abc import Callable, Collection, Hashable
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from . import _failures, _opencl
from ._backend import Backend, Driver
from ._budget import Account
from ._command import Command, Failure, behind
from ._dispatch import Dispatcher
from ._errors import (
    ClosedError,
    DeviceLostError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    OutOfMemoryError,
)
from ._lanes import Crew, Lane, LanePool
from ._loop import Loop, Signal
from ._owner import Owner
from ._pinned import THREADS, HostPool
from ._pool import Block, Pool
from ._trace import Trace
from ._transfer import Mover
from ._types import format_bytes
from ._waiting import CPU_SPIN, GPU_SPIN, Waiter

T = TypeVar("T")
_log = logging.getLogger("aclasync")

HOST_TASK_THREADS = 40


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
        self.root = Owner("the context", None, Account(None), 0)
        self.dispatcher = Dispatcher(loop, None, self.root)
        self.dispatcher.trace = settings.trace
        self.dispatcher.on_failure = self._report
        self.dispatcher.on_loss = self._wake_after_loss
        self.movers = Crew("transfer threads", THREADS, repeatable=True)
        self.waiter = Waiter(self.dispatcher, self.movers, settings.close_timeout)
        self.chores = Crew("driver calls", 4)
        self.compilers = Crew("compiler", 4)
        self.host_tasks = Crew("host tasks", HOST_TASK_THREADS)
        self.foreign: Lane | None = None  # where plain pyopencl events are watched
        self.serial = 0
        self.live = 0
        self.scopes = 0
        self.maps: dict[Command, None] = {}  # the maps and borrows that users have
        self.imports: dict[int, list[tuple[int, int, str]]] = {}  # by root buffer; 0 is the host
        # Lifetimes that are closing together, with the account whose reservation ends with them.
        self.closing: dict[object, tuple[Collection[Any], Account | None]] = {}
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
        self.pool = Pool(self.dispatcher, backend, self.root.account, self.chores)
        self.host = HostPool(self.dispatcher, self.pool, None if backend.shared else driver)
        self.mover = Mover(self.dispatcher, backend, self.lanes, self.host, self.movers)
        self.dispatcher.make_room = self.pool.make_room

    def check(self) -> None:
        """Refuse a call unless the context is open and sound, and this is its thread."""
        if self.thread != get_ident():
            self.check_thread()
            if self.closed:
                raise ClosedError("the context is closed: use it inside its `async with` block")
            assert self.dispatcher.loss is not None
            self.dispatcher.loss.see(None)
            raise _failures.loss_error(self.dispatcher.loss)

    def check_thread(self) -> None:
        """The part of `check` that also applies to closing things."""
        if self._forked:
            raise InvalidObjectStateError(_opencl.FORK_ADVICE)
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
            elif (type(device) is int and device == index) or _opencl.is_same(device, info.handle):
                return index
        names = ", ".join(f"{index}: {info.name}" for index, info in enumerate(self.devices))
        raise InvalidArgumentError(f"{device!r} is not a device of this context, which has {names}")

    def place(self, command: Command) -> None:
        """Place a user's command, unless it needs bytes that are known to be invalid."""
        if self.dispatcher.tainted:
            _failures.refuse_if_doomed(command)
        self.dispatcher.place(command)

    async def create(self, owner: Owner, label: str, fn: Callable[[], T]) -> T:
        """Make a driver object for ``owner``, by a gated or exclusive call on a worker."""
        pool = self.pool

        def call() -> T:
            with self.dispatcher.exclusive():
                return fn()

        self.check()
        try:
            handle: T = await self.waiter.offload(self.chores, label, call, pool.discard)
        except OutOfMemoryError:
            if not await self._empty_pool():
                raise
            self.check()
            handle = await self.waiter.offload(self.chores, label, call, pool.discard)
        try:
            self.check()
            owner.check()
            if pool is not self.pool:
                raise InvalidObjectStateError(f"cannot {label} while set_cl_context() is called")
        except BaseException:
            pool.discard(handle)
            raise
        return handle

    def call_back(self, owner: Owner, callback: Callable[..., object], *args: object) -> None:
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
            owner.record(failure, error, next(iter(command.holds)))

    def _wake_after_loss(self) -> None:
        assert self.dispatcher.loss is not None
        if self.thread is not None:
            _log.error("the context is lost: %s", self.dispatcher.loss.error)
        self.thread = None
        if hasattr(self, "pool"):
            self.pool.changed.wake()
            for account in self.pool.lines:
                for _, wake in account.line.values():
                    wake()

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

    async def allocate(self, owner: Owner, nbytes: int, what: str, key: Hashable = None) -> Block:
        """Return a buffer, or with ``key`` a block that may still need its memory."""
        refused, has_yielded, deadline = False, False, math.inf
        while True:
            self.check()
            owner.check()
            pool, account = self.pool, owner.account
            try:
                if key is None:
                    block = pool.take_buffer(nbytes, account)
                else:
                    block = pool.take(key, nbytes, account)
            except OutOfMemoryError:
                if refused or not await self._empty_pool():
                    raise
                refused = True
                continue
            except DeviceLostError as error:
                self.dispatcher.lose(error)
                continue
            if block is not None:
                return block
            if not has_yielded:  # a task that is about to close something gets its turn
                has_yielded = True
                await self.loop.checkpoint()
                continue
            if not self._is_coming(nbytes, account):
                seconds = max([a.patience() for a in account.lineage() if a.patience], default=0)
                deadline = min(deadline, perf_counter() + seconds)
                if perf_counter() >= deadline:
                    raise pool.no_room(nbytes, what, account)
                if deadline < math.inf:
                    ring = partial(self.dispatcher.post, pool.changed.wake)
                    self.dispatcher.watcher.call_later(deadline - perf_counter(), ring)
            await pool.changed.wait()

    async def _empty_pool(self) -> bool:
        """The driver has refused memory. Give it all that is unused; say whether there was any."""
        had_some = self.pool.give_way()
        while self.pool.releasing:
            await self.pool.changed.wait()
        return had_some

    def _is_coming(self, nbytes: int, account: Account) -> bool:
        """Whether enough memory will come back with no help from any user's task."""
        missing = nbytes - account.room()
        if missing <= 0 or self.pool.lends_scratch:
            return True
        stuck = behind(self.maps)
        for lives, ending in self.closing.values():
            if not any(command in stuck for life in lives for command in life.commands):
                missing -= sum(life.charged for life in lives if not life.retains)
                missing -= 0 if ending is None else max(ending.reserved - ending.used, 0)
        return missing <= 0

    async def reserve(self, parent: Owner, account: Account, nbytes: int) -> None:
        """Wait in line until ``account``, for a new child of ``parent``, has ``nbytes``."""
        await self.loop.check_cancelled()
        sponsor = parent.account.sponsor()
        if nbytes > sponsor.reserved and (sponsor.parent is None or account.room() < nbytes):
            holder = "memory_limit" if sponsor.parent is None else "an enclosing reservation"
            raise OutOfMemoryError(
                f"reserve={nbytes} is more than {holder} of {format_bytes(sponsor.reserved)}"
            )
        signal = Signal(self.loop)
        parent.applicants[signal] = None
        sponsor.line[account] = (nbytes, signal.wake)
        self.pool.lines[sponsor] = None
        try:
            sponsor.admit()
            await self.loop.checkpoint()
            while True:
                self.check()
                parent.check_admits()
                if next(iter(sponsor.admitted), None) is account:
                    return
                # To wait for more while holding memory is how deadlocks start.
                is_next = next(iter(sponsor.line), None) is account
                if is_next and sponsor.is_hopeless() and not self._is_coming(nbytes, account):
                    raise self.pool.no_room(nbytes, "a nested reservation", account)
                await signal.wait()
        except BaseException:
            account.end()
            raise
        finally:
            del parent.applicants[signal]
            sponsor.line.pop(account, None)
            sponsor.admitted.pop(account, None)
            self.pool.announce()


_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown_after_fork() -> None:
    for runtime in _runtimes:
        runtime.thread, runtime._forked = None, True


os.register_at_fork(after_in_child=_disown_after_fork)
