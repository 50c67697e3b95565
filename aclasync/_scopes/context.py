"""The context: the root scope, which opens and closes the back end."""

from __future__ import annotations

import enum
import logging
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from threading import get_ident
from types import MappingProxyType
from typing import Self, TextIO, TypeVar

from .. import _backend
from .._backend.host import HostBackend
from .._backend.opencl.public import ClContext, ClDevice, DeviceChoice
from .._backend.protocol import Backend
from .._core.errors import (
    AclError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    UnsupportedConfigError,
    UnsupportedTargetError,
)
from .._core.lifetime import ScopeState
from .._core.types import ExecutionMode, Statistics, Target, as_int
from .._engine.deadline import CloseDeadline
from .._engine.loop import Loop, atomic, interrupts
from .._engine.trace import Trace
from .._resources.resource import check_callback
from .._runtime.runtime import Runtime, Settings
from .backends import discard_backend, open_backend, replace_backend, shut_down, warm_up
from .describe import describe
from .keeper import Keeper
from .scope import Scope

E = TypeVar("E", bound=enum.Enum)
_log = logging.getLogger("aclasync")


class Context(Scope):
    """A device, and the root scope of all that runs on it: ``async with Context() as ctx``.

    Args:
        target: `Target.OPENCL`, or `Target.CPU` for host memory and host tasks with no driver.
        device: Part of a name, a ``pyopencl.device_type``, a ``pyopencl.Device``, or a list of one
            platform's devices. By default ``PYOPENCL_CTX``, else the best GPU, else a CPU device.
        mode: Whether threads and pinned staging memory are prepared ahead or at first use.
        properties: OpenCL context properties, as a mapping or pairs. A key is the property's
            number, ``"platform"`` or ``"interop_user_sync"``.
        fast_math: Build every program with ``-cl-fast-relaxed-math``.
        max_compute_units: Use a sub-device with at most this many compute units.
        memory_limit: Bytes of device memory, pool included. By default all that the device has.
        spill_limit: Bytes of host memory that idle tensors may move to when the device is full.
        max_pending: How many commands may be pending before a call is refused.
        close_timeout: Seconds that a teardown waits for running work before the context is lost.
        on_error: Called on the loop with each failed command's error, which counts as seeing it.
        trace: A file to which a timeline of the run is written, for Perfetto.
        check: Find kernels' accesses out of bounds, and data that was never written. It is slow.
            By default it is on if ``ACLASYNC_CHECK`` is set to anything but 0.
        backlog: The most seconds of work that a device's driver has at once, or else two calls.
            The rest is held. By default there is no limit until a ``priority`` sets it to 5 ms.
    """

    def __init__(
        self,
        target: Target | str = Target.OPENCL,
        *,
        device: DeviceChoice | None = None,
        mode: ExecutionMode | str = ExecutionMode.FAST_RERUN,
        properties: Mapping[str, object]
        | Mapping[int, object]
        | Iterable[tuple[str | int, object]]
        | None = None,
        fast_math: bool = False,
        max_compute_units: int | None = None,
        memory_limit: int | None = None,
        spill_limit: int = 0,
        max_pending: int = 1_000_000,
        close_timeout: float | None = None,
        on_error: Callable[[BaseException], object] | None = None,
        trace: str | os.PathLike[str] | None = None,
        check: bool | None = None,
        backlog: float | None = None,
    ) -> None:
        super().__init__(None)
        self._keeper: Keeper | None = None
        self._target = _member(Target, target, UnsupportedTargetError)
        self._mode = _member(ExecutionMode, mode, InvalidArgumentError)
        self._choice = device
        self._properties = _backend.read_properties(properties)
        self._units = None
        if max_compute_units is not None:
            self._units = as_int(max_compute_units, "max_compute_units", minimum=1)
        if self._target is Target.CPU:
            given = {
                "device": device,
                "properties": properties or None,
                "max_compute_units": self._units,
            }
            for name, value in given.items():
                if value is not None:
                    raise UnsupportedConfigError(f"{name}= needs Target.OPENCL, not Target.CPU")
        if on_error is not None:
            check_callback(on_error, "on_error")
        if close_timeout is not None and not (
            isinstance(close_timeout, (int, float)) and close_timeout >= 0
        ):
            raise InvalidArgumentError(f"close_timeout must be seconds, not {close_timeout!r}")
        is_number = isinstance(backlog, numbers.Real) and not isinstance(backlog, bool)
        if backlog is not None and not (is_number and backlog > 0):
            raise InvalidArgumentError(f"backlog must be more than 0 seconds, not {backlog!r}")
        try:
            self._backlog = None if backlog is None else float(backlog)
        except OverflowError:
            raise InvalidArgumentError(
                "backlog must be more than 0 seconds and fit a float. For no limit, pass math.inf"
            ) from None
        if trace is not None and not isinstance(trace, (str, os.PathLike)):
            raise InvalidArgumentError(f"trace must be a path, not {trace!r}")
        self._settings = Settings(
            bool(fast_math),
            None if memory_limit is None else as_int(memory_limit, "memory_limit"),
            as_int(spill_limit, "spill_limit"),
            as_int(max_pending, "max_pending", minimum=1),
            close_timeout,
            on_error,
            None if trace is None else Trace(Path(trace).absolute()),
            os.environ.get("ACLASYNC_CHECK", "") not in ("", "0") if check is None else bool(check),
        )

    @property
    def target(self) -> Target:
        """The target that was given."""
        return self._target

    @property
    def mode(self) -> ExecutionMode:
        """The mode that was given."""
        return self._mode

    @property
    def devices(self) -> list[ClDevice]:
        """The ``pyopencl.Device`` objects; none on `Target.CPU`."""
        return [device.handle for device in self._runtime.devices if device.handle is not None]

    @property
    def properties(self) -> Mapping[int, object]:
        """The context properties that were given, by their numbers."""
        return MappingProxyType(self._properties)

    @property
    def refcount(self) -> int:
        """How many live resources users have made in it, in any scope."""
        return self._runtime.context.live

    def statistics(self) -> Statistics:
        """Return a snapshot. It works after the block has ended too."""
        runtime = self._runtime
        pool, spiller = runtime.allocator.pool, runtime.allocator.spiller
        if runtime.thread == get_ident():
            runtime.host.collect()
        return Statistics(
            bytes_in_use=pool.in_use,
            bytes_pooled=pool.total - pool.in_use,
            bytes_reserved=pool.root.used - pool.in_use,
            peak_bytes=pool.peak,
            memory_limit=pool.root.reserved,
            bytes_pinned=runtime.host.pinned + runtime.transfers.staging.pinned,
            bytes_recycled=runtime.host.recycled,
            bytes_staged=runtime.transfers.staging.moved,
            live_resources=runtime.context.live,
            open_scopes=runtime.context.scopes,
            waiting_scopes=runtime.allocator.reservations.waiting,
            pending_commands=runtime.dispatcher.count_pending(),
            threads=len(runtime.dispatcher.workers.threads),
            bytes_spilled=spiller.spilled,
            bytes_set_aside=spiller.set_aside,
        )

    def describe(self) -> str:
        """Return the tree of scopes, resources, holders and held commands."""
        self._runtime.check_thread()
        return "\n".join(describe(self._state))

    def dump(self, file: TextIO | None = None) -> None:
        """Print `describe`, to see what is stuck."""
        print(self.describe(), file=file)

    @atomic
    async def open(self) -> Self:
        """Open it with no block, until any task calls `aclose`: ``ctx = await Context().open()``.

        If one of its tasks fails, the context closes, and each later call raises an
        `InvalidObjectStateError` that says why.

        Cancellation: nothing is left open. Make a new context to try again.
        """
        if self._entered or self._keeper is not None:
            raise InvalidObjectStateError("this was entered before: make a new one each time")

        def note_death(error: BaseException) -> None:
            self._runtime.death = error

        self._keeper = Keeper(self, note_death)
        await self._keeper.wait_open()
        return self

    @atomic
    async def aclose(self) -> None:
        """Close what `open` opened, as the end of a block would. Closing twice is harmless.

        It waits for the context's tasks, child scopes and commands, so leave your own child scopes
        first. It raises, once, what the block would: a task's error, a leak or an unseen failure.
        In one of the context's own tasks it only starts the closing, which waits for that task.

        Cancellation: the context still closes, as a cancelled block does. The call waits for that,
        unless child scopes were open. A later call waits too, and raises any error that is left.
        """
        if self._keeper is not None:
            await self._keeper.close(has_children=bool(self._children))
        elif self.closed:
            await Loop().checkpoint()
        else:
            raise InvalidObjectStateError(
                "aclose() is for a context from `await Context().open()`; one that is entered "
                "with `async with` closes at the end of its block"
            )

    @atomic
    async def set_cl_context(self, context: ClContext) -> None:
        """Use a ``pyopencl.Context`` of yours from now on. It stays usable after this one closes.

        `refcount` must be 0, and no command pending. Queues and pools then belong to ``context``.

        Cancellation: either nothing has changed, or the change is complete.
        """
        runtime = self._runtime
        runtime.check()
        if self._target is Target.CPU:
            raise InvalidTargetError("set_cl_context needs Target.OPENCL, not Target.CPU")
        self._check_unused()
        await runtime.loop.check_cancelled()
        backend = await open_backend(runtime, partial(_backend.share_context, context))
        try:
            runtime.check()
            self._state.check()
            self._check_unused()
        except BaseException:
            discard_backend(runtime, backend)
            raise
        closing = replace_backend(runtime, backend)
        self._properties = {}
        await runtime.waiter.wait_or_withdraw(closing, must_report=True)

    def _check_unused(self) -> None:
        runtime = self._runtime
        runtime.dispatcher.poll()
        if runtime.context.live or runtime.dispatcher.count_pending() or runtime.root.account.used:
            raise UnsupportedConfigError(
                f"set_cl_context needs refcount 0 and nothing pending or reserved, but the "
                f"refcount is {runtime.context.live}: call it first, or close every resource"
            )

    async def _prepare(self) -> tuple[Runtime, ScopeState]:
        runtime = Runtime(Loop(), self._settings)
        workers = runtime.dispatcher.workers
        if self._backlog is not None:
            runtime.dispatcher.share(self._backlog)
        try:
            await runtime.loop.check_cancelled()
            runtime.attach(await open_backend(runtime, self._make_backend))
            if self._mode is ExecutionMode.FAST_RERUN:
                await runtime.waiter.offload(
                    runtime.driver_threads, "prepare", partial(warm_up, runtime)
                )
        except BaseException as error:
            with runtime.waiter.deadline() as deadline:
                deadline.notice(error)
                outcome = await shut_down(runtime, deadline, error, [])
            workers.stop()
            if outcome is not error and outcome is not None:
                raise outcome from None
            raise
        interrupts.add(runtime.dispatcher.note_ctrl_c)
        _log.info("opened a context on %s", ", ".join(device.name for device in runtime.devices))
        return runtime, runtime.root

    def _make_backend(self) -> Backend:
        if self._settings.trace is not None:
            self._settings.trace.check_writable()
        if self._target is Target.CPU:
            return HostBackend()
        return _backend.open_context(self._choice, self._properties, self._units)

    async def _finish(
        self, outcome: BaseException | None, errors: list[BaseException], deadline: CloseDeadline
    ) -> BaseException | None:
        runtime = self._runtime
        try:
            outcome = await shut_down(runtime, deadline, outcome, errors)
            return await self._write_trace(outcome, errors)
        finally:
            interrupts.discard(runtime.dispatcher.note_ctrl_c)
            runtime.dispatcher.workers.stop()
            _log.info("closed the context")

    async def _write_trace(
        self, outcome: BaseException | None, errors: list[BaseException]
    ) -> BaseException | None:
        runtime = self._runtime
        if (trace := runtime.dispatcher.trace) is not None:
            trace.scope(self._state.label, self._opened)
            runtime.dispatcher.stop_tracing()
            written = runtime.loop.flag()

            def write() -> None:
                try:
                    trace.write()
                except BaseException as error:
                    errors.append(error)
                runtime.loop.call_soon(written.set)

            runtime.dispatcher.workers.run(write)
            outcome = await runtime.loop.shielded(written.wait, outcome)
        return outcome


def _member(kind: type[E], value: object, error: type[AclError]) -> E:
    try:
        return kind(value)
    except ValueError:
        choices = ", ".join(map(str, kind))
        raise error(f"{value!r} is no {kind.__name__}; there are {choices}") from None
