"""Queues, and the calls that they share with scopes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from threading import get_ident
from typing import Any

from .._core.command import DONE, Command, Join
from .._core.errors import InvalidObjectStateError, UnsupportedConfigError
from .._core.scope_state import ScopeState
from .._engine.lanes import Kind, Lane
from .._engine.loop import atomic
from .._memory.runtime import Runtime
from .._resources.array import Array
from .._resources.program import Kernel, as_kernel
from .._resources.resource import Lifetime, Resource
from .copy import make_copy, make_fill
from .event import Event, follow
from .hosttask import make_host_task
from .launch import make_launch

Size = int | Sequence[int]


class QueueState(Lifetime):
    """The lifetime of a queue, with the lane that it takes at first use."""

    __slots__ = ("_called", "_serial", "kind", "lane")

    def __init__(self, runtime: Runtime, owner: ScopeState, kind: Kind, *, counted: bool) -> None:
        super().__init__(runtime, owner, "queue", counted=counted)
        self.kind = kind
        self.lane: Lane | None = None
        self._called: Sequence[Command] = ()  # stands for its commands up to `_serial`
        self._serial = 0

    def called_so_far(self) -> Sequence[Command]:
        """Return a few commands that end with all of its own. Each call adds to the last one's."""
        if not self.commands:
            return ()
        newer = list(takewhile(lambda c: c.serial > self._serial, reversed(self.commands)))
        self._serial = next(reversed(self.commands)).serial
        older = [command for command in self._called if command.state < DONE]
        self._called = self.runtime.dispatcher.fold(Join(), older + newer[::-1])
        return self._called

    def take_lane(self) -> Lane:
        lanes = self.runtime.lanes
        assert lanes is not None
        self.lane = lane = lanes.take(self.kind)
        self.dispose = partial(lanes.give, lane)
        return lane

    async def open_lane(self) -> Lane:
        """Return the lane, once it has its driver queue."""
        runtime = self.runtime
        lane = self.lane or self.take_lane()
        if lane.queue is None:
            create = partial(runtime.need_driver("a queue").create_queue, *lane.kind)
            queue = await runtime.create(runtime.root, "create a queue", create)
            if lane.queue is None:
                lane.queue = queue
            else:
                runtime.pool.discard(queue)
        return lane

    def replace_lane(self, lane: Lane) -> None:
        """Use a lane over a user's queue from now on."""
        old, give_back = self.lane, self.dispose
        if give_back is not None:
            # Commands that other tasks called meanwhile stay on it, and so may a borrow.
            if self.runtime.maps or any(command.lane is old for command in self.commands):
                self.callbacks = [give_back, *(self.callbacks or ())]
            else:
                give_back()
        self.kind, self.lane = lane.kind, lane
        pool = self.runtime.pool

        def dispose() -> None:
            lane.is_released = True
            pool.discard(lane.queue)

        self.dispose = dispose


class Commands:
    """The calls of a `Queue`. A `Scope` has them too, for its own queue.

    On any mix of queues, results are those of call order: a command is held only for the earlier
    ones that use the same bytes. ``wait_for`` adds events to follow, aclasync's
    or pyopencl's.
    """

    __slots__ = ()
    _channel: QueueState

    @atomic
    def launch(
        self,
        kernel: Kernel,
        *args: Any,
        global_size: Size,
        local_size: Size | None = None,
        global_offset: Size | None = None,
        wait_for: Iterable[Any] = (),
    ) -> Event:
        """Run a kernel. Sizes are in OpenCL's order, which is the reverse of NumPy's."""
        channel = self._channel
        runtime = channel.runtime
        if channel.state or runtime.thread != get_ident() or runtime.driver is None:
            channel.check()
            runtime.need_driver("launch")
        if type(kernel) is not Kernel:
            kernel = as_kernel(kernel)
        sizes = (global_size, local_size, global_offset, channel.kind[0])
        return _place(channel, make_launch(channel, kernel, args, sizes), wait_for)

    @atomic
    def copyto(self, dst: Array, src: Array, *, wait_for: Iterable[Any] = ()) -> Event:
        """Copy between tensors, images or regions of one shape and dtype. They may overlap."""
        self._channel.check()
        return _place(self._channel, make_copy(self._channel, dst, src), wait_for)

    @atomic
    def fill(self, tensor: Array, value: Any, *, wait_for: Iterable[Any] = ()) -> Event:
        """Set every element to ``value``, or every pixel to a sequence of channel values."""
        self._channel.check()
        return _place(self._channel, make_fill(self._channel, tensor, value), wait_for)

    @atomic
    def run_host(
        self,
        fn: Callable[..., object],
        *,
        reads: Iterable[Array] = (),
        writes: Iterable[Array] = (),
        wait_for: Iterable[Any] = (),
    ) -> Event:
        """Call ``fn(*reads, *writes)`` with NumPy views on a worker thread, ordered like a kernel.

        The views of ``writes`` start with the current contents. If ``fn`` raises, the command has
        failed, and awaiting its event raises that exception.
        """
        self._channel.check()
        return _place(self._channel, make_host_task(self._channel, fn, reads, writes), wait_for)

    @atomic
    async def finish(self) -> None:
        """Wait for what was called on this queue so far, and raise a failure nobody has seen.

        Cancellation: stops only the wait.
        """
        channel = self._channel
        channel.check()
        runtime, commands = channel.runtime, channel.called_so_far()
        await runtime.loop.checkpoint()
        await runtime.waiter.wait_all(commands)
        for failure, (error, queue) in channel.owner.unseen.items():
            if queue is channel:
                failure.see(channel.owner)
                raise error
        if runtime.dispatcher.loss is not None:
            runtime.check()

    @property
    def cl_device(self) -> Any:
        """The ``pyopencl.Device`` that runs its commands."""
        self._channel.runtime.need_driver("cl_device")
        return self._channel.runtime.devices[self._channel.kind[0]].handle

    @property
    @atomic
    def cl_queue(self) -> Any:
        """The ``pyopencl.CommandQueue``. aclasync does not order what you enqueue on it."""
        channel = self._channel
        channel.check()
        driver = channel.runtime.need_driver("cl_queue")
        lane = channel.lane or channel.take_lane()
        if lane.queue is None:
            lane.queue = driver.create_queue(*lane.kind)
        return driver.export(lane.queue)

    @atomic
    async def set_cl_queue(self, queue: Any) -> None:
        """Wait for what was called so far, then use ``queue``, which stays yours.

        It must belong to this context. Cancellation: the old queue stays in use.
        """
        channel = self._channel
        channel.check()
        runtime = channel.runtime
        driver, pool, lanes = runtime.need_driver("set_cl_queue"), runtime.pool, runtime.lanes
        assert lanes is not None
        handle, kind = driver.share_queue(queue)
        try:
            commands = channel.called_so_far()
            await runtime.loop.checkpoint()
            await runtime.waiter.wait_all(commands)
            channel.check()
            if pool is not runtime.pool:
                raise InvalidObjectStateError("set_cl_context() has replaced the queue's context")
        except BaseException:
            pool.discard(handle)
            raise
        channel.replace_lane(lanes.create("your queue", kind, handle))


def _place(channel: QueueState, command: Command, wait_for: Any) -> Event:
    runtime = channel.runtime
    dispatcher = runtime.dispatcher
    if len(dispatcher.pending) >= runtime.max_pending:
        dispatcher.poll()
        runtime.check()
        if len(dispatcher.pending) >= runtime.max_pending:
            raise InvalidObjectStateError(
                f"{len(dispatcher.pending)} commands are pending, which is max_pending: "
                "await an event or finish() now and then, so that the device can catch up"
            )
    if type(wait_for) is not tuple or wait_for:
        follow(runtime, command, wait_for)
    runtime.place(command)
    return Event(command, runtime, channel.kind[2])


class Queue(Resource, Commands):
    """A further queue, from `Scope.queue`. Its commands can overlap those of other queues."""

    __slots__ = ("_channel",)

    def __init__(self, channel: QueueState) -> None:
        self._life = self._channel = channel

    def _details(self) -> tuple[str, ...]:
        device, out_of_order, profiling = self._channel.kind
        flags = {"out of order": out_of_order, "profiling": profiling}
        return (f"device {device}", *[name for name, is_set in flags.items() if is_set])


async def make_queue(runtime: Runtime, owner: ScopeState, kind: Kind) -> Queue:
    device = runtime.devices[kind[0]]
    if kind[1] and not device.out_of_order:
        raise UnsupportedConfigError(f"{device.name} has no out-of-order queues")
    channel = QueueState(runtime, owner, kind, counted=True)
    if runtime.driver is not None:
        try:
            await channel.open_lane()
            channel.check()
        except BaseException:
            channel.close()
            raise
    return Queue(channel)
