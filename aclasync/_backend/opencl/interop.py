"""The pyopencl objects that users get for a context's own, and those that they give."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, cast

from ..._core.errors import InvalidArgumentError, UnsupportedConfigError
from ..._core.types import DType, Shape
from ..protocol import Handle, SharedBuffer, Window, address_of
from .api import QUICK, call, cl
from .events import RawEvent
from .handles import ClHandle, ClMemory
from .public import ClArray, ClBuffer, ClContext, ClEvent, ClImage, ClQueue, ClSampler

OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
PROFILING = cl.command_queue_properties.PROFILING_ENABLE


class ClInterop:
    """See `Interop`. ``own`` has the driver release a handle, and ``pooled`` are its buffers."""

    def __init__(
        self,
        context: ClHandle,
        devices: Sequence[Any],
        own: Callable[[Handle], object],
        pooled: Container[int],
    ) -> None:
        self.has_lent = False
        self._context = context
        self._cl_devices = devices
        self._own = own
        self._pooled = pooled

    def cl_context(self) -> ClContext:
        return cast("ClContext", self._context.export())

    def cl_queue(self, queue: Any) -> ClQueue:
        return cast("ClQueue", queue.export())

    def cl_buffer(self, window: Window) -> ClBuffer:
        memory: Any = window.memory
        if window.offset or window.nbytes != memory.export().size:
            return cast("ClBuffer", memory.export(memory.window(window.offset, window.nbytes)))
        return cast("ClBuffer", memory.export())

    def cl_image(self, image: Any) -> ClImage:
        return cast("ClImage", image.export())

    def cl_sampler(self, sampler: Any) -> ClSampler:
        return cast("ClSampler", sampler.export())

    def cl_event(self, event: Any) -> ClEvent:
        if type(event) is RawEvent and event.value:
            return cast("ClEvent", cl.Event.from_int_ptr(event.value))
        stand_in = cl.UserEvent(self._context.exported)
        stand_in.set_status(cl.command_execution_status.COMPLETE)
        return cast("ClEvent", stand_in)

    def owns_event(self, event: Any) -> bool:
        return bool(event.context == self._context.exported)

    def local_size(self, thing: object) -> int | None:
        return thing.size or None if isinstance(thing, cl.LocalMemory) else None

    def _check_ours(self, thing: Any, kind: Any) -> None:
        if not isinstance(thing, kind):
            raise InvalidArgumentError(f"that must be a pyopencl.{kind.__name__}, not {thing!r}")
        if thing.context != self._context.exported:
            raise InvalidArgumentError(f"that {kind.__name__} belongs to another OpenCL context")

    def share_buffer(self, buffer: Any) -> SharedBuffer:
        self._check_ours(buffer, cl.Buffer)
        flags = cl.mem_flags
        closed = flags.WRITE_ONLY | flags.HOST_NO_ACCESS | flags.HOST_READ_ONLY
        if buffer.flags & (closed | flags.HOST_WRITE_ONLY):
            raise UnsupportedConfigError(
                "a tensor's buffer must be readable by kernels and open to the host, "
                "so it cannot be WRITE_ONLY or have HOST_* flags"
            )
        root = buffer.associated_memobject
        if (buffer if root is None else root).int_ptr in self._pooled:
            raise InvalidArgumentError(
                "that buffer overlaps a tensor of this context, and two tensors would not keep "
                "order on it: take views"
            )
        call(QUICK, "RetainMemObject", buffer.int_ptr)
        self._own(memory := ClMemory(buffer.int_ptr, None, buffer))
        if root is not None:
            memory.root, memory.base = root.int_ptr, buffer.offset
        place = (memory.root, memory.base)
        if buffer.flags & flags.USE_HOST_PTR:  # it could overlap an imported NumPy array
            place = (0, address_of(buffer.get_host_array((buffer.size,), "u1")))
        return SharedBuffer(memory, *place, buffer.size, bool(buffer.flags & flags.READ_ONLY))

    def share_queue(self, queue: Any) -> tuple[ClHandle, tuple[int, bool, bool]]:
        self._check_ours(queue, cl.CommandQueue)
        device, flags = self._cl_devices.index(queue.device), queue.properties
        call(QUICK, "RetainCommandQueue", queue.int_ptr)
        self._own(handle := ClHandle("CommandQueue", queue.int_ptr, queue, device))
        handle.may_reorder = bool(flags & OUT_OF_ORDER)
        return handle, (device, handle.may_reorder, bool(flags & PROFILING))

    def lend(self, window: Window, shape: Shape, dtype: DType, queue: Any) -> ClArray:
        import pyopencl.array  # noqa: F401  (It is slow, and few programs need it.)

        self.has_lent = True
        if isinstance(window.memory, ClMemory):
            window.memory.prune()
        data = self.cl_buffer(window) if window.nbytes else None
        return cast("ClArray", cl.array.Array(queue.export(), shape, dtype, data=data))

    def disarm(self, array: Any) -> list[Any]:
        events = list(array.events)
        array.base_data = array.queue = array.context = None
        array.events.clear()
        return events
