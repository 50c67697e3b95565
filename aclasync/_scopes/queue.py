"""Queues, and the calls that they share with scopes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import TypeVar

import numpy as np

from .._backend.opencl.public import ClDevice, ClQueue
from .._checking.checked import checked_launch
from .._commands.copy import make_copy, make_fill
from .._commands.event import AnyEvent, CallEvent, Event, place
from .._commands.hosttask import HostTask
from .._commands.launch import make_launch
from .._commands.library import LibraryCall
from .._commands.user_call import UserCall, views_of
from .._core.errors import InvalidArgumentError, InvalidObjectStateError, UnsupportedConfigError
from .._core.lifetime import ScopeState
from .._core.types import as_ints
from .._engine.lanes import Kind
from .._engine.loop import atomic
from .._recordings.recorder import recorder_of
from .._recordings.recording import Recording, replay
from .._resources.array import Array, view_behind
from .._resources.caller import caller
from .._resources.interception import refuse_if_recorded
from .._resources.kernel import Kernel, kernel_of
from .._resources.public import ShapeLike
from .._resources.queue_state import QueueState
from .._resources.resource import Resource
from .._resources.tensor import Tensor
from .._runtime.runtime import Runtime

T = TypeVar("T")


class Commands:
    """The calls of a `Queue`. A `Scope` has them too, for its own queue.

    On any mix of queues, results are those of call order: a command is held only for the earlier
    ones that use the same bytes. ``wait_for`` adds events to follow, aclasync's
    or pyopencl's.
    """

    __slots__ = ()
    _queue: QueueState

    @atomic
    def launch(
        self,
        /,
        kernel: Kernel,
        *args: object,
        global_size: ShapeLike | None = None,
        over: Array | ShapeLike | None = None,
        local_size: ShapeLike | None = None,
        global_offset: ShapeLike | None = None,
        round_up: bool = False,
        wait_for: Iterable[AnyEvent] = (),
        **named: object,
    ) -> Event:
        """Run a kernel, with arguments by position or by their names in the source.

        Sizes are in OpenCL's order, which is the reverse of NumPy's. ``over`` takes the place of
        ``global_size``, and reverses a tensor's shape: ``get_global_id(0)`` runs along a row.
        ``round_up`` makes ``global_size`` a multiple of ``local_size``, for a kernel that checks
        its own bounds, and picks a ``local_size`` if there is none.
        """
        queue = self._queue
        runtime = queue.runtime
        if queue.state or runtime.thread != get_ident() or runtime.driver is None:
            runtime.check_open(queue)
            runtime.need_driver("launch")
        chosen = kernel_of(kernel)
        if chosen.life.state or chosen.runtime is not runtime:
            runtime.check_open(chosen.life)
        values = chosen.arrange(args, named) if named or len(args) != chosen.count else args
        if over is not None or global_size is None:
            global_size = global_size_of(global_size, over)
        grid = chosen.grid(global_size, local_size, global_offset, queue.kind.device, round_up)
        if runtime.recorders and (recorder := recorder_of(runtime)):
            recorder.launch(chosen, values, grid, queue)
            return recorder.event(wait_for)
        if runtime.checks:
            return place(queue, checked_launch(chosen, values, grid, queue, caller()), wait_for)
        return place(queue, make_launch(chosen, values, grid, queue), wait_for)

    @atomic
    def copyto(self, dst: Array, src: Array, *, wait_for: Iterable[AnyEvent] = ()) -> Event:
        """Copy between tensors, images or regions of one shape and dtype. They may overlap."""
        queue = self._queue
        runtime = queue.runtime
        if queue.state or runtime.thread != get_ident():
            runtime.check_open(queue)
        if runtime.recorders and (recorder := recorder_of(runtime)):
            recorder.copy(queue, dst, src)
            return recorder.event(wait_for)
        return place(queue, make_copy(queue, dst, src), wait_for)

    @atomic
    def fill(self, tensor: Array, value: object, *, wait_for: Iterable[AnyEvent] = ()) -> Event:
        """Set every element to ``value``, or every pixel to a sequence of channel values."""
        queue = self._queue
        runtime = queue.runtime
        if queue.state or runtime.thread != get_ident():
            runtime.check_open(queue)
        if runtime.recorders and (recorder := recorder_of(runtime)):
            recorder.fill(tensor, value)
            return recorder.event(wait_for)
        return place(queue, make_fill(runtime, tensor, value), wait_for)

    @atomic
    def replay(
        self,
        recording: Recording[object],
        *args: object,
        times: int = 1,
        wait_for: Iterable[AnyEvent] = (),
    ) -> Event:
        """Run a recording that takes and reads no host arrays, ``times`` over, as one command.

        A long one stops between rounds if its scope ends early. What it writes is then invalid.
        """
        self._open_runtime()
        return replay(self._queue, recording, args, times, wait_for)

    @atomic
    def run_host(
        self,
        fn: Callable[..., T],
        *,
        reads: Iterable[Array] = (),
        writes: Iterable[Array] = (),
        wait_for: Iterable[AnyEvent] = (),
    ) -> CallEvent[T]:
        """Call ``fn(*reads, *writes)`` with NumPy views on a worker thread, ordered like a kernel.

        The views of ``writes`` start with the current contents. Awaiting the event gives what
        ``fn`` returned. If ``fn`` raises, the command has failed, and awaiting raises that.
        """
        runtime = self._open_runtime()
        refuse_if_recorded(runtime, "starts a host task")
        call = UserCall(
            runtime, fn, views_of(reads, "reads"), views_of(writes, "writes"), "host task"
        )
        return CallEvent(place(self._queue, HostTask(call), wait_for), call.results)

    @atomic
    def run_cl(
        self,
        fn: Callable[..., T],
        *,
        reads: Iterable[Tensor] = (),
        writes: Iterable[Tensor] = (),
        queue: ClQueue | None = None,
        wait_for: Iterable[AnyEvent] = (),
    ) -> CallEvent[T]:
        """Call ``fn(*reads, *writes)`` with ``pyopencl.array.Array`` objects, in a kernel's order.

        It runs on a worker thread, one call at a time in the whole process. The arrays are all on
        one queue, which is the same in every call on a device unless you give a library's own
        ``queue``. The command ends once the work that ``fn`` has put there is done, and the arrays
        are of no use after ``fn``. Awaiting the event gives what ``fn`` returned or raised.
        """
        runtime = self._open_runtime()
        runtime.need_driver("run_cl")
        refuse_if_recorded(runtime, "calls a library, whose work cannot be replayed")
        call = UserCall(
            runtime, fn, views_of(reads, "reads"), views_of(writes, "writes"), "library call"
        )
        action = LibraryCall(call, self._queue.kind.device, queue)
        return CallEvent(place(self._queue, action, wait_for), call.results)

    def _open_runtime(self) -> Runtime:
        """Return the runtime, unless the queue takes no more calls."""
        runtime = self._queue.runtime
        if self._queue.state or runtime.thread != get_ident():
            runtime.check_open(self._queue)
        return runtime

    @atomic
    async def finish(self) -> None:
        """Wait for what was called on this queue so far, and raise a failure nobody has seen.

        Cancellation: stops only the wait.
        """
        state, runtime = self._queue, self._open_runtime()
        await state.wait_for_calls()
        for failure, (error, queue) in state.owner.unseen.items():
            if queue is state:
                failure.see(state.owner)
                raise error
        if runtime.order.loss is not None:
            runtime.check()

    @property
    def cl_device(self) -> ClDevice:
        """The ``pyopencl.Device`` that runs its commands."""
        self._queue.runtime.need_driver("cl_device")
        device = self._queue.runtime.devices[self._queue.kind.device].handle
        assert device is not None
        return device

    @property
    @atomic
    def cl_queue(self) -> ClQueue:
        """The ``pyopencl.CommandQueue``. aclasync does not order what you enqueue on it."""
        driver = self._open_runtime().need_driver("cl_queue")
        refuse_if_recorded(self._queue.runtime, "takes a cl_queue, whose uses cannot be replayed")
        lane = self._queue.lane or self._queue.take_lane()
        self._queue.runtime.dispatcher.mark_all()  # A later marker would wait for users' work too.
        lane.expose(1)
        return driver.interop.cl_queue(lane.open())

    @atomic
    async def set_cl_queue(self, queue: ClQueue) -> None:
        """Wait for what was called so far, then use ``queue``, which stays yours.

        It must belong to this context. Cancellation: the old queue stays in use.
        """
        state, runtime = self._queue, self._open_runtime()
        driver, releaser, lanes = (
            runtime.need_driver("set_cl_queue"),
            runtime.releaser,
            runtime.lanes,
        )
        assert lanes is not None
        refuse_if_recorded(runtime, "sets a queue, but a recording chooses its own")
        handle, kind = driver.interop.share_queue(queue)
        try:
            await state.wait_for_calls()
            runtime.check_open(state)
            if driver is not runtime.driver:
                raise InvalidObjectStateError("set_cl_context() has replaced the queue's context")
        except BaseException:
            releaser.discard(handle)
            raise
        state.replace_lane(lanes.create("your queue", Kind(*kind), handle))


class Queue(Resource, Commands):
    """A further queue, from `Scope.queue`. Its commands can overlap those of other queues."""

    __slots__ = ("_queue",)

    def __init__(self, state: QueueState) -> None:
        super().__init__(state.runtime, state)
        self._queue = state

    def _details(self) -> tuple[str, ...]:
        device, out_of_order, profiling = self._queue.kind
        flags = {"out of order": out_of_order, "profiling": profiling}
        return (f"device {device}", *[name for name, is_set in flags.items() if is_set])


def global_size_of(global_size: ShapeLike | None, over: Array | ShapeLike | None) -> ShapeLike:
    if over is None and global_size is not None:
        return global_size
    if over is None or global_size is not None:
        wrong = "but both are None" if over is None else "and not both"
        raise InvalidArgumentError(f"a kernel needs either global_size= or over=, {wrong}")
    if isinstance(over, np.ndarray) and (over.ndim > 1 or over.dtype.kind not in "iu"):
        raise InvalidArgumentError("over= takes a tensor or a shape: pass the array's .shape")
    shape = over.shape if isinstance(over, Array) else as_ints(over, "over")
    if isinstance(over, Array) and (image := view_behind(over).image) is not None:
        shape = shape[:-1] if image.spec.channels > 1 else shape  # A work-item takes a whole pixel.
    if len(shape) > 3:
        raise InvalidArgumentError(
            f"over= takes up to three axes, but got shape {shape}: reshape() can join some"
        )
    return shape[::-1] or (1,)


async def make_queue(runtime: Runtime, owner: ScopeState, kind: Kind) -> Queue:
    device = runtime.devices[kind.device]
    if kind.out_of_order and not device.out_of_order:
        raise UnsupportedConfigError(f"{device.name} has no out-of-order queues")
    state = QueueState(runtime, owner, kind, caller())
    if runtime.driver is not None:
        try:
            await state.open_lane()
            runtime.check_open(state)
        except BaseException:
            state.doom()
            raise
    return Queue(state)
