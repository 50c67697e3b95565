"""The machinery of one open context, put together."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from threading import get_ident
from typing import NamedTuple, TypeVar

from .. import _backend
from .._backend.protocol import Backend, Driver, Handle
from .._backend.system import after_fork
from .._core import failures
from .._core.budget import Account
from .._core.choice import matching
from .._core.command import Command, Point
from .._core.errors import (
    ClosedError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    OutOfMemoryError,
)
from .._core.lifetime import Lifetime, ScopeState
from .._core.order import Order
from .._core.tracebacks import lighten
from .._core.types import NDArray, format_bytes
from .._engine.dispatch import Dispatcher
from .._engine.lanes import SHARE, Kind, Lane, LanePool
from .._engine.loop import Loop
from .._engine.steps import ThreadLimit
from .._engine.supervisor import Supervisor
from .._engine.trace import Trace
from .._engine.waiting import Waiter
from .._memory import unwritten
from .._memory.allocator import Allocator
from .._memory.input_copies import InputCopies
from .._memory.pinned import HostPool
from .._memory.pinned_ranges import PinnedRanges
from .._memory.pool import Block
from .._memory.staging import THREADS
from .._memory.storage import Storage
from .._memory.transfer import Transfers
from .programs import Programs

HandleT = TypeVar("HandleT", bound=Handle)
_log = logging.getLogger("aclasync")

HOST_TASK_THREADS = 40
MAX_UNSEEN = 100  # A scope keeps this many failures for its end. Further ones are only logged.


class Settings(NamedTuple):
    """The options of a context that the runtime acts on."""

    fast_math: bool
    memory_limit: int | None
    spill_limit: int
    max_pending: int
    close_timeout: float | None
    on_error: Callable[[BaseException], object] | None
    trace: Trace | None
    check: bool


class Runtime(Supervisor):
    """What the scopes, queues and resources of a context share."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.loop = loop
        self.settings = settings
        self.max_pending = settings.max_pending
        self.thread: int | None = get_ident()  # It is None once calls are refused for any reason.
        self.closed = False
        self.death: BaseException | None = None  # This ended a context that had no block.
        self.is_forked = False
        self.is_attached = False
        self.recorders = 0  # This many functions are being recorded.
        self.checks = settings.check
        self.workshop: object = None  # Checked launches and tunings make it at first use.
        self.input_copies = InputCopies()
        self.root = ScopeState("the context", None, Account(None), 0)
        self.context = self.root.context
        self.order = Order(self.context, self.root)
        self.dispatcher = Dispatcher(loop, self.order, self, settings.trace)
        self.dispatcher.on_turn = unwritten.follow if settings.check else None
        self.transfer_threads = ThreadLimit(
            "transfer threads", THREADS, repeatable=True, is_strict=False
        )
        self.waiter = Waiter(self.dispatcher, self.transfer_threads, settings.close_timeout)
        self.driver_threads = ThreadLimit("driver calls", 4)
        self.compilers = ThreadLimit("compiler", 4)
        self.host_tasks = ThreadLimit("host tasks", HOST_TASK_THREADS)
        self.libraries = ThreadLimit("library calls", 1)
        self._home = self.thread
        _runtimes.add(self)

    def attach(self, backend: Backend) -> None:
        """Use ``backend`` from now on. No command may be pending on another."""
        self.backend = backend
        self.driver = driver = backend.driver
        self.devices = backend.devices
        self.kinds = [Kind(device) for device in range(len(self.devices))]  # of scopes' queues
        self.alignment = max(device.alignment for device in self.devices)
        self.has_doubles = all(device.doubles for device in self.devices)
        self.max_allocation = min(device.max_allocation for device in self.devices)
        limit = self.settings.memory_limit
        if limit is None:
            limit = min(device.memory for device in self.devices)
        self.root.account.reserved = limit
        self.waiter.is_on_cpu = backend.shared
        tracing, dispatcher = self.settings.trace is not None, self.dispatcher
        share = min(SHARE, self.max_pending)
        self.lanes = None if driver is None else LanePool(driver, share, profile_all=tracing)
        self.allocator = Allocator(
            self.waiter, backend, self.root, self.driver_threads, self.settings.spill_limit, self
        )
        self.releaser = self.allocator.releaser
        self.programs = Programs(self.releaser)
        self.library_lanes: dict[object, Lane] = {}  # of `run_cl`, by device or by a user's queue
        self.host = HostPool(dispatcher, self.releaser, None if backend.shared else driver)
        self.pinned_ranges = PinnedRanges(self.host, self.releaser)
        self.transfers = Transfers(
            dispatcher, backend, self.lanes, self.host, self.pinned_ranges, self.transfer_threads
        )
        self.is_attached = True

    # Checks

    def check(self) -> None:
        """Refuse a call unless the context is open and sound, and this is its thread."""
        if self.thread != get_ident():
            self.check_thread()
            if self.death is not None:
                raise ClosedError(f"the context is closed, by {self.death!r}") from self.death
            if self.closed:
                raise ClosedError("the context is closed: use it inside its `async with` block")
            assert self.order.loss is not None
            self.order.loss.see(None)
            raise failures.loss_error(self.order.loss)

    def check_thread(self) -> None:
        """The part of `check` that also applies to closing things."""
        if self.is_forked:
            raise InvalidObjectStateError(_backend.FORK_ADVICE)
        if self._home != get_ident() and not self.closed:
            raise InvalidObjectStateError(
                "this context belongs to the event loop of another thread, and is not thread-safe: "
                "call it through an Executor's run(), trio.from_thread or "
                "asyncio.run_coroutine_threadsafe"
            )

    def check_open(self, life: Lifetime) -> None:
        """Refuse a new use of a resource that is closing, or that is not this context's."""
        if life.context is not self.context:
            raise InvalidArgumentError(f"{life.label} belongs to another context")
        if life.state or self.thread != get_ident():
            if not self.closed or self.death is not None:
                self.check()
            raise ClosedError(f"{life.label} is {life.status}")

    def check_size(self, nbytes: int, what: str) -> None:
        if nbytes > self.max_allocation:
            raise OutOfMemoryError(
                f"{what} needs {format_bytes(nbytes)}, but the largest allocation on "
                f"{self.devices[0].name} is {format_bytes(self.max_allocation)}"
            )
        self.check_limit(nbytes, what)

    def check_limit(self, nbytes: int, what: str) -> None:
        if nbytes > (limit := self.root.account.reserved):
            raise OutOfMemoryError(
                f"{what} needs {format_bytes(nbytes)}, but memory_limit is {format_bytes(limit)}"
            )

    def need_driver(self, what: str) -> Driver:
        if self.driver is None:
            raise InvalidTargetError(f"{what} needs Target.OPENCL, but the context has Target.CPU")
        return self.driver

    def device_index(self, device: object, default: int) -> int:
        """Find one of this context's devices by position, by part of its name, or as itself."""
        if device is None:
            return default
        self.need_driver("device=")
        if isinstance(device, (str, int)) and not isinstance(device, bool):
            found = matching(device, [(info.name, "") for info in self.devices])
        else:
            handles = enumerate(info.handle for info in self.devices)
            found = [n for n, ours in handles if type(device) is type(ours) and device == ours]
        if not found:
            names = ", ".join(f"{index}: {info.name}" for index, info in enumerate(self.devices))
            raise InvalidArgumentError(
                f"{device!r} is not a device of this context, which has {names}"
            )
        return found[0]

    # Users' resources

    async def allocate(
        self,
        owner: ScopeState,
        nbytes: int,
        what: str,
        *,
        key: Hashable = None,
        lane: Lane | None = None,
    ) -> Block:
        """See `Allocator.allocate`.

        While a full lane keeps closing tensors from giving their memory back, this waits for the
        lane. A loop that runs far ahead of the device would otherwise take all memory.
        """
        check = partial(self._check_may_make, owner, self.backend)
        while lane and self.context.closing and not lane.exposures and (call := lane.held_up_by()):
            await self.waiter.wait(call)
            check()
        return await self.allocator.allocate(
            owner.account, nbytes, what, check, key=key, lane=lane, priority=owner.priority
        )

    async def create(self, owner: ScopeState, label: str, fn: Callable[[], HandleT]) -> HandleT:
        """Make a driver object for ``owner``, by a gated or exclusive call on a worker."""
        backend, discard = self.backend, self.releaser.discard
        call = partial(self.dispatcher.inbox.call_exclusively, fn)
        self.check()
        try:
            handle = await self.waiter.offload(self.driver_threads, label, call, discard)
        except OutOfMemoryError:
            if not await self.allocator.give_way(self.check):
                raise
            handle = await self.waiter.offload(self.driver_threads, label, call, discard)
        try:
            self._check_may_make(owner, backend)
        except BaseException:
            discard(handle)
            raise
        return handle

    def _check_may_make(self, owner: ScopeState, backend: Backend) -> None:
        self.check()
        owner.check()
        if backend is not self.backend:
            raise InvalidObjectStateError("cannot make a resource while set_cl_context() is called")

    # As the dispatcher's supervisor

    def admit(self, command: Command) -> None:
        """Refuse one too many, and one that needs bytes which are invalid or cannot come back."""
        order = self.order
        most_pending = len(order.pending) + SHARE * len(self.context.active)
        if command.queue is not None and most_pending >= self.max_pending:
            self._check_pending()
        if order.spoiled:
            order.refuse_if_doomed(command)
        if self.context.away and not self.context.away.isdisjoint(command.action.keeps):
            self.allocator.loans.prepare(command)

    def _check_pending(self) -> None:
        dispatcher = self.dispatcher
        if dispatcher.count_pending() >= self.max_pending:
            dispatcher.mark_all()
            dispatcher.poll()  # A loop that never awaits must still make progress.
            if (count := dispatcher.count_pending()) >= self.max_pending:
                raise InvalidObjectStateError(
                    f"{count} commands are pending, which is max_pending: "
                    "await an event or finish() now and then, so that the device can catch up"
                )

    def report(self, command: Point) -> None:
        failure, error, owner = command.failure, command.error, command.owner
        if owner is None or failure is None or error is None:
            return
        _log.debug("%s failed: %r", command.label, error)
        if (on_error := self.settings.on_error) is not None:
            failure.see(owner)
            self.dispatcher.later(partial(owner.call_back, partial(on_error, error)))
        elif failure.error is error or failure.origin is not owner:
            if not command.waiters and self.order.loss is None:
                _log.warning("%s failed, and nobody is awaiting it", command.label, exc_info=error)
                unseen = owner.nearest_open().unseen
                lighten(error, keep_traceback=not unseen)
                failure.traceback = failure.error.__traceback__
                if len(unseen) >= MAX_UNSEEN:
                    return
            owner.record(failure, error, command.queue)

    def report_loss(self) -> None:
        was_open, self.thread = self.thread is not None, None
        if self.is_attached:
            self.allocator.line.look_again()
        if was_open and self.order.loss is not None:
            error = self.order.loss.error
            _log.error("the context is lost: %s", error, exc_info=error.__cause__)

    def retry_later(self, command: Command) -> bool:
        return self.allocator.loans.retry_later(command)

    def holds_back(self, command: Command) -> bool:
        return self.allocator.loans.holds_back(command)

    def note_end(self, point: Point | None) -> None:
        self.allocator.note_end(point)

    # As the spiller's mover

    def host_copy(self, nbytes: int) -> NDArray:
        return self.host.dedicated(nbytes)

    def move(self, storage: Storage, array: NDArray, *, up: bool) -> Point:
        return self.transfers.move(storage, array, up)


_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown_after_fork() -> None:
    for runtime in _runtimes:
        runtime.thread, runtime.is_forked = None, True


after_fork(_disown_after_fork)
