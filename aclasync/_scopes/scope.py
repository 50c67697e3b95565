"""Scopes: nurseries that also own resources."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import TypeVar, cast

from numpy.typing import ArrayLike, DTypeLike

from .._backend.opencl.public import ClContext, DeviceLike
from .._checking.tuning import tune
from .._commands.copy import zero
from .._core.command import REPLACE
from .._core.errors import InvalidArgumentError
from .._core.layout import Layout
from .._core.lifetime import ScopeState
from .._core.types import NDArray, as_int, as_priority
from .._core.values import check_castable
from .._engine import backlog
from .._engine.lanes import Kind
from .._engine.loop import atomic
from .._memory.unwritten import mark_new
from .._recordings.arguments import Parameters
from .._recordings.recorder import recorder_of
from .._recordings.recording import Recording, call
from .._recordings.rehearsal import Rehearsal
from .._resources.array import Array, view_behind, view_of
from .._resources.caller import caller
from .._resources.host_arrays import as_array, is_lazy
from .._resources.image import (
    Image,
    Sampler,
    describe_image,
    make_image,
    make_image_over,
    make_sampler,
)
from .._resources.interception import refuse_if_recorded
from .._resources.kernel import Kernel, kernel_of
from .._resources.pinning import Pinning, bytes_to_pin, pin
from .._resources.program import Program, SourcePiece, build
from .._resources.public import HostArray, ShapeLike
from .._resources.resource import Resource, life_of
from .._resources.tensor import Tensor, make_layout, make_tensor
from .._resources.transferring import see_through, stage_first
from .._streams.stream import Host, Stream
from .._streams.window import Item
from .queue import Queue, global_size_of, make_queue
from .scope_base import ScopeBase, state_behind

T = TypeVar("T")
R = TypeVar("R")
ResourceT = TypeVar("ResourceT", bound=Resource)


class Scope(ScopeBase):
    """A nursery that also owns resources, and has a queue of its own.

    When its block ends, its tasks and child scopes have finished, every command on its
    resources has finished or was withdrawn, and the resources are closed, the youngest first.

    A call that makes a resource leaves nothing behind if it fails or is cancelled.
    """

    def open_scope(
        self,
        *,
        reserve: int = 0,
        device: DeviceLike | None = None,
        name: str | None = None,
        priority: int | None = None,
    ) -> Scope:
        """Return a child scope to use with ``async with``, from any task.

        With ``reserve``, entry waits its turn until that many bytes of ``memory_limit`` are free,
        and keeps them for the child. ``device`` is one of the context's: its position, part of its
        name, or the ``pyopencl.Device``.

        Work of a higher ``priority`` goes first: to the driver, to transfer threads, to memory and
        to reservations. The default is this scope's. Results are still those of call order.

        Cancellation: a scope that waits for its reservation gives up its place.
        """
        self._runtime.check()
        index = self._runtime.device_index(device, self._state.device)
        scope = Scope(self, as_int(reserve, "reserve"), index, name)
        scope._spreads = self._spreads and device is None
        scope._priority = None if priority is None else self._take_priority(priority)
        return scope

    def _take_priority(self, priority: object) -> int:
        """Without a backlog the driver would have all work at once, and serve it in order."""
        checked = as_priority(priority)
        self._runtime.dispatcher.share(backlog.DEFAULT)
        return checked

    _spreads = True  # No device was chosen, so streams may use them all.

    @property
    def cl_context(self) -> ClContext:
        """The ``pyopencl.Context``."""
        driver = self._runtime.need_driver("cl_context")
        self._runtime.check()
        return driver.interop.cl_context()

    async def _begin(self) -> None:
        """Start a call that makes a resource. It pauses first, so that it need not afterwards."""
        runtime = self._runtime
        runtime.check()
        await runtime.loop.pause_here()
        runtime.check()
        self._state.check()

    @atomic
    async def empty(
        self, shape: ShapeLike, dtype: DTypeLike, *, name: str | None = None, allocate: bool = True
    ) -> Tensor:
        """Make a tensor whose contents are unspecified.

        With ``allocate=False`` it has no memory until `Tensor.allocate` or `Tensor.import_memory`.
        """
        layout, runtime = make_layout(shape, dtype), self._runtime
        runtime.check()
        await runtime.loop.pause_here()
        tensor = await make_tensor(runtime, self._state, layout, name, allocate)
        if runtime.checks:
            mark_new(view_behind(tensor).storage)
        return tensor

    @atomic
    async def zeros(self, shape: ShapeLike, dtype: DTypeLike, *, name: str | None = None) -> Tensor:
        """Make a tensor of zeros."""
        if self._runtime.recorders and (recorder := recorder_of(self._runtime)):
            recorder.zero(view_of(tensor := await self.empty(shape, dtype, name=name)))
            return tensor
        return await self._make_filled(make_layout(shape, dtype), name, None)

    @atomic
    async def upload(
        self, array: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None
    ) -> Tensor:
        """Make a tensor that is a copy of ``array``. A ``dtype`` casts as ``astype`` does.

        ``array`` may have any layout or byte order, and is not touched after the call has
        returned or raised. A lazy array, such as an HDF5 dataset, is read on a thread.
        """
        if self._runtime.recorders and (recorder := recorder_of(self._runtime)):
            return Tensor(await recorder.upload(self._state, array, dtype, name))
        source = await self._load(array) if is_lazy(array) else as_array(array)
        layout = make_layout(source.shape, source.dtype if dtype is None else dtype)
        check_castable(source.dtype, layout.dtype)
        return await self._make_filled(layout, name, source)

    async def _load(self, lazy: object) -> NDArray:
        """Read a lazy array. Unlike a build, that must be over when the call has raised."""
        await self._begin()
        runtime, read = self._runtime, partial(as_array, lazy)
        return await runtime.waiter.offload_to_the_end(runtime.host_tasks, "read an array", read)

    async def _make_filled(
        self, layout: Layout, name: str | None, source: NDArray | None
    ) -> Tensor:
        """Make a tensor with the contents of ``source``, or else with zeros."""
        runtime, owner = self._runtime, self._state
        runtime.check()
        # A pause after the call has begun would let the caller's array change under it.
        await (runtime.loop.pause_here() if source is None else runtime.loop.check_here())
        tensor = await make_tensor(runtime, owner, layout, name, True, source is not None)
        view = view_behind(tensor)
        try:
            if source is None:
                await zero(view)
            else:
                uses = ((view.storage, 0, layout.nbytes, REPLACE),)
                transfer = view.transfer("upload", uses, source, True)
                if runtime.transfers.should_stage_first(source):
                    await stage_first(runtime, transfer)
                await see_through(runtime, transfer, owner)
            runtime.check_open(view.life)
        except BaseException:
            view.life.close_soon()
            raise
        return tensor

    @atomic
    async def empty_pinned(self, shape: ShapeLike, dtype: DTypeLike) -> HostArray:
        """Make a NumPy array in pinned memory, which transfers use with no staging.

        It is an ordinary array in every other way, and stays valid after the context has closed.
        """
        layout = make_layout(shape, dtype)
        await self._begin()
        runtime = self._runtime
        host = runtime.host
        host.check_pinnable(layout.nbytes)
        block = host.take(layout.nbytes)
        array = host.lease(block, layout)
        if block.pin is None and not runtime.backend.shared:
            await runtime.waiter.offload(
                runtime.driver_threads, "pin memory", partial(host.pin, array)
            )
        return array

    @atomic
    async def pin(self, array: ArrayLike) -> Pinning:
        """Pin a contiguous array of your own, such as a camera's ring, until the result closes.

        Transfers of it, and of its contiguous parts, then need no staging. Its memory must not be
        freed before the pinning has closed. Where the device works on host memory it does nothing.
        """
        memory = bytes_to_pin(array)
        await self._begin()
        return await pin(self._runtime, self._state, memory)

    @atomic
    async def build(
        self,
        source: SourcePiece | Sequence[SourcePiece],
        *,
        options: str | Iterable[str] = (),
        defines: Mapping[str, object] | None = None,
        include_dirs: Iterable[SourcePiece] = (),
    ) -> Program:
        """Compile a ``str`` of OpenCL C, a ``Path``, or a list of those, off the event loop.

        Headers are found beside the file that includes them, then in ``include_dirs``. Raises
        `BuildError`, whose text points at your own files and lines.

        Cancellation: returns at once. The compiler finishes on its thread, for the cache alone.
        """
        self._runtime.check()
        self._state.check()
        return await build(self._runtime, self._state, source, options, defines, include_dirs)

    @atomic
    async def queue(
        self,
        *,
        device: DeviceLike | None = None,
        out_of_order: bool = False,
        profiling: bool = False,
    ) -> Queue:
        """Make a further queue. ``profiling`` gives its events a `Event.duration`.

        ``out_of_order`` lets the driver overlap commands that do not conflict; results stay
        those of call order. ``device`` is as for `open_scope`.
        """
        await self._begin()
        index = self._runtime.device_index(device, self._state.device)
        kind = Kind(index, bool(out_of_order), bool(profiling))
        return await make_queue(self._runtime, self._state, kind)

    @atomic
    async def image(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        *,
        channels: int = 1,
        layered: bool = False,
        normalized: bool = False,
        tensor: Tensor | None = None,
        row_pitch: int | None = None,
        name: str | None = None,
    ) -> Image:
        """Make an image whose contents are unspecified, or one that shows a ``tensor``'s.

        ``shape`` is in NumPy's order, without the channels: 1 to 3 axes, the first of which counts
        layers if ``layered``. With ``normalized``, kernels see its integers as floats.

        An image of a tensor keeps the tensor's memory alive, and keeps order with it. It is 1D, or
        2D with rows ``row_pitch`` bytes apart where the device can do that.
        """
        await self._begin()
        runtime, owner = self._runtime, self._state
        refuse_if_recorded(runtime, "makes an image: make that before, and use it")
        spec = describe_image(runtime, shape, dtype, channels, layered, normalized)
        if tensor is not None:
            return await make_image_over(runtime, owner, spec, tensor, row_pitch, name)
        if row_pitch is not None:
            raise InvalidArgumentError(
                "row_pitch is for an image of a tensor; read() and write() take any array's strides"
            )
        image = await make_image(runtime, owner, spec, name)
        if runtime.checks:
            mark_new(view_behind(image).storage)
        return image

    @atomic
    async def sampler(
        self, *, normalized: bool = True, addressing: str = "clamp", filter: str = "nearest"
    ) -> Sampler:
        """Make a sampler.

        ``addressing`` is ``"none"``, ``"clamp"``, ``"clamp_to_edge"``, ``"repeat"`` or
        ``"mirrored_repeat"``; ``filter`` is ``"nearest"`` or ``"linear"``.
        """
        await self._begin()
        return await make_sampler(self._runtime, self._state, normalized, addressing, filter)

    @atomic
    def adopt(self, resource: ResourceT) -> ResourceT:
        """Take over a descendant scope's resource, and return it: how a child hands a result up."""
        runtime, owner = self._runtime, self._state
        runtime.check()
        owner.check()
        if not isinstance(resource, Resource):
            raise InvalidArgumentError(f"adopt takes a resource, not {type(resource).__name__}")
        life = life_of(resource)
        runtime.check_open(life)
        if owner not in life.owner.lineage():
            raise InvalidArgumentError(
                f"{life.label} belongs to {life.owner.label}, which is not inside {owner.label}"
            )
        if runtime.recorders and (recorder := recorder_of(runtime)):
            recorder.check_adoption(life, owner)
        for part in (life, *life.needs):
            if owner in part.owner.lineage():
                for left in takewhile(lambda scope: scope is not owner, part.owner.lineage()):
                    if left.adopted is not None:
                        left.adopted.append(part)
                part.move_to(owner)
        return resource

    @atomic
    async def tune(
        self,
        /,
        kernel: Kernel,
        *args: object,
        global_size: ShapeLike | None = None,
        over: Array | ShapeLike | None = None,
        round_up: bool = False,
        **named: object,
    ) -> tuple[int, ...]:
        """Return the fastest ``local_size`` for a `launch`, among those that give the same result.

        It works on copies, so no tensor changes, and remembers its answer on disk. It refuses a
        kernel that has local memory, or whose result it cannot compare.

        Cancellation: waits for the run that is under way.
        """
        runtime, chosen, line = self._open_runtime(), kernel_of(kernel), caller()
        runtime.need_driver("tune")
        runtime.check_open(chosen.life)
        refuse_if_recorded(runtime, "tunes a kernel: do that before, and use the size")
        total, values = global_size_of(global_size, over), chosen.arrange(args, named)
        return await tune(self._queue, chosen, values, total, bool(round_up), line)

    async def record(
        self, fn: Callable[..., Awaitable[R]], *examples: object, name: str | None = None
    ) -> Recording[R]:
        """Call ``await fn(child_scope, *stand_ins)`` twice, and return its commands to run again.

        Nothing runs on the device meanwhile. Later calls take arrays and tensors of the examples'
        shapes and dtypes, and numbers, in the same tuples, lists and dicts. A function that looks
        at an argument's values, or whose two calls differ, is refused. So is a later call, if
        something that the function reads from its closure or its module has changed.
        """
        runtime, origin = self._runtime, caller()
        if not callable(fn) or isinstance(fn, Recording):
            raise InvalidArgumentError(f"record takes an async function, not {fn!r}")
        await self._begin()
        refuse_if_recorded(runtime, "records another function: do that before, and call the result")
        parameters = Parameters()
        for example in examples:
            await parameters.add(example, self._load)
        open_child = partial(self.open_scope, name=f"recording {getattr(fn, '__name__', 'it')}")
        rehearsal = Rehearsal(
            runtime, self._state, open_child, state_behind, fn, parameters, examples
        )
        return await rehearsal.record(name, origin)

    def stream(
        self,
        fn: Callable[[Scope, T], Awaitable[R]] | Recording[R],
        items: Iterable[T] | AsyncIterable[T],
        *,
        depth: int | None = None,
        reserve: int = 0,
        in_thread: bool = False,
        copy: bool = True,
        priority: int | None = None,
    ) -> Stream[R]:
        """Run ``await fn(child_scope, item)`` for each item, ``depth`` at a time.

        ``async with scope.stream(fn, items) as results`` starts it, and ``async for`` yields what
        ``fn`` returned, in input order. An item's error is raised, bare, in that item's place, and
        iteration may go on after it. Items are taken only as results are consumed. Each child
        scope has ``reserve``; where memory is short the depth narrows to what fits.

        ``fn`` may be a `Recording` that takes one argument. An item that does not fit it runs the
        plain function. The depth is 8 by default, and up to 48 for a recording on a list.

        With ``in_thread``, an iterable that blocks is read on a thread of its own. ``priority`` is
        as for `open_scope`.

        Each item has the data that it had when it was yielded: what the input can still reach is
        copied, and only ``read(out=)`` may write to such a copy. With ``copy=False`` you promise
        that the input leaves alone what it has yielded.

        Cancellation, or leaving the block early, cancels the running items and waits for them.
        It closes an input that is a generator, and what undelivered items adopted and returned.
        """
        self._runtime.check()
        devices = range(len(self._runtime.devices)) if self._spreads else [self._state.device]
        reserve = as_int(reserve, "reserve")
        depth = None if depth is None else as_int(depth, "depth", minimum=1)
        refuse_if_recorded(self._runtime, "starts a stream, which has tasks")
        urgency = self._state.priority if priority is None else self._take_priority(priority)

        def open_scope(item: Item) -> Scope:
            scope = Scope(self, reserve, item.device, f"item {item.index}", item)
            scope._spreads, scope._priority = False, urgency
            return scope

        host = Host(self._runtime, self._state, devices, urgency, open_scope, state_behind)
        return Stream(
            host, fn, items, depth, reserves=reserve > 0, in_thread=in_thread, copy=bool(copy)
        )

    def __repr__(self) -> str:
        if not isinstance(self._state, ScopeState):
            return f"<{type(self).__name__}: not open>"
        owner = self._state
        state = owner.status
        count = sum(bool(life.origin) for life in owner.lives)
        return f"<{owner.label}: {state}, {count} resources, {len(owner.children)} child scopes>"


def call_in(
    scope: Scope, fn: Callable[..., Awaitable[R]], /, *args: object, **kwargs: object
) -> Awaitable[R]:
    """Return ``fn(scope, *args)``. A recording takes no scope, but uses its memory and device."""
    if not isinstance(fn, Recording):
        return fn(scope, *args, **kwargs)
    if kwargs:
        raise InvalidArgumentError(f"a recording takes no arguments by name, such as {[*kwargs]}")
    return cast("Awaitable[R]", call(fn, state_behind(scope), args))
