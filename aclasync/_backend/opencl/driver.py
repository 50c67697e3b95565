"""One OpenCL context as a `Driver`."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..._core.errors import AclError, DeviceError, InvalidArgumentError, UnsupportedConfigError
from ..._core.layout import Box
from ..._core.types import DType, NDArray
from ..protocol import (
    Compiled,
    DeviceInfo,
    Events,
    ImageSpec,
    Memory,
    Window,
    address_of,
    host_bytes,
)
from ..source import Source
from . import compiler, discovery, images, unset_events
from .api import (
    QUICK,
    SLOW,
    call,
    cl,
    create,
    creation_failure,
    drop_kept,
    keep_gil_in_all_calls,
    keep_with_buffer,
    pointers,
    skip_exit_handlers_if,
)
from .enqueues import ClEnqueues
from .handles import ClHandle, ClKernel, ClMemory, ClProgram, NoPin, Pin
from .interop import OUT_OF_ORDER, PROFILING, ClInterop
from .pocl import wait_until_let_go
from .quirks import quirks_of

T = TypeVar("T")

_log = logging.getLogger("aclasync")
_LAST_RELEASE_SECONDS = 3.0
# A GPU driver enlarges every thread's stack at the first launch of a kernel that needs more
# private memory than it has set aside, and waits for all running kernels to do so.
_ROOMY_STACK = 256


def open_context(choice: object, properties: Mapping[int, Any], units: int | None) -> ClDriver:
    """On a worker, make a context."""
    devices = discovery.choose(choice)
    if units is not None:
        devices = [discovery.narrow(device, units) for device in devices]
    listed = {cl.context_properties.PLATFORM: devices[0].platform, **properties}
    words = [getattr(word, "int_ptr", word) for pair in listed.items() for word in pair]
    ids = pointers([device.int_ptr for device in devices])
    try:
        pointer = create(
            SLOW, "CreateContext", pointers([*words, 0]), len(devices), ids, None, None
        )
    except DeviceError as error:
        if not properties:
            raise
        raise UnsupportedConfigError(
            f"{devices[0].name} does not take the properties {dict(properties)}: {error}"
        ) from None
    return ClDriver(ClHandle("Context", pointer), devices)


def share_context(context: Any) -> ClDriver:
    """On a worker, take a user's context."""
    if not isinstance(context, cl.Context):
        raise InvalidArgumentError(f"set_cl_context takes a pyopencl.Context, not {context!r}")
    discovery.devices()  # This readies the drivers, and refuses a forked child.
    call(SLOW, "RetainContext", context.int_ptr)
    return ClDriver(ClHandle("Context", context.int_ptr, context), context.devices)


class ClDriver(ClEnqueues):
    """See `Driver`. This part makes and releases the objects of a context."""

    include_dirs: Sequence[Path] = (compiler.INCLUDE_DIR,)

    def __init__(self, context: ClHandle, devices: Sequence[Any]) -> None:
        super().__init__(quirks_of(devices[0]))
        if self._quirks.crashes_with_two_threads:
            keep_gil_in_all_calls()
        self.makes_queues_slowly = self._quirks.makes_queues_slowly
        self.hides_resets = self._quirks.hides_resets
        self._context = context
        self._cl_devices = devices
        self._live: dict[Any, None] = {context: None}  # all that `close` must release
        self._queues: list[ClHandle] = []
        self._lingering: deque[ClMemory] = deque()
        self._pooled: set[int] = set()  # the buffers that are not for users to import
        self._formats: dict[str, set[tuple[DType, int, bool]]] = {}
        self.interop = ClInterop(context, devices, self._own, self._pooled)
        self._flags = cl.mem_flags.READ_WRITE
        if all(map(_is_plain_cpu, devices)):
            self._flags |= cl.mem_flags.ALLOC_HOST_PTR
        try:
            self.devices: Sequence[DeviceInfo] = [discovery.describe(d) for d in devices]
            self._alignment = max(device.alignment for device in self.devices)
            context.export()
            self._service = self.create_queue(0, False, False)
            self.shared = self._shares_memory(0)
            self._shares_any_address = self.shared and self._shares_memory(1)
            if self._quirks.may_count_offsets_in_pixels and self.devices[0].image_limits:
                self._counts_pixels = self._takes_offsets_as_pixels()
        except BaseException:
            with contextlib.suppress(AclError):
                self.close([])
            raise

    @property
    def driver(self) -> ClDriver:
        return self

    def _shares_memory(self, offset: int) -> bool:
        """Try whether the devices work on a buffer's host memory itself, with no map call.

        Only CPU devices are asked: an integrated GPU's caches need not be coherent.
        """
        if not all(map(_is_plain_cpu, self._cl_devices)):
            return False
        host = host_bytes(4096, whole_pages=True)[offset : offset + 2048]
        memory = self._wrap_host(host)
        try:
            host[:1024] = 1
            self.copy(memory, Box(1024, 1024), memory, Box(0, 1024), self._service, None)
            self.finish(self._service)
            return bool(host.all())
        finally:
            self.release(memory)

    def _takes_offsets_as_pixels(self) -> bool:
        """Copy one pixel of 4 bytes to the offset 4, and see whether it lands at 16."""
        pixel, whole, seen, queue = Box(0, 4), Box(0, 32), host_bytes(32), self._service
        with contextlib.ExitStack() as stack:
            image = self.create_image(ImageSpec("image2d_t", (1, 1), seen.dtype, 4, False), None)
            stack.callback(self.release, image)
            stack.callback(self.release, buffer := self.create_buffer(32))
            seen[:] = 0
            self.transfer(buffer, whole, seen, True, queue)
            seen[:] = 1
            self.transfer(image, pixel, seen, True, queue)
            self.copy(buffer, Box(4, 4), image, pixel, queue, None)
            self.transfer(buffer, whole, seen, False, queue)
        return bool(seen[16])

    def _own(self, handle: T) -> T:
        self._live[handle] = None
        return handle

    def release(self, handle: Any) -> None:
        if isinstance(handle, ClMemory):
            self._pooled.discard(handle.pointer)
        elif handle in self._queues:
            self._queues.remove(handle)
        # Host memory must outlast its buffer, which a library's sub-buffer or work may still hold.
        # Such a buffer lingers, and each later release looks at the one that has waited longest.
        for candidate in [self._lingering.popleft(), handle] if self._lingering else [handle]:
            if isinstance(candidate, ClMemory) and candidate.foreign_references():
                self._lingering.append(candidate)
            else:
                del self._live[candidate]
                self._let_go(candidate)

    def _let_go(self, handle: Any) -> None:
        is_exported = isinstance(handle, ClMemory) and handle.keepers is not None
        try:
            if is_exported and self._quirks.hides_sub_buffers:
                keep_with_buffer(handle.pointer, handle.host)
        finally:
            handle.release()
            drop_kept()

    def close(self, events: Events) -> None:
        errors = []

        def attempt(step: Callable[..., None], *args: Any) -> None:
            try:
                step(*args)
            except AclError as error:
                errors.append(error)

        for queue in self._queues:
            attempt(self.finish, queue)
        self.release_events(events)
        if self.interop.has_lent:  # pyopencl.array keeps kernels for each context that it has seen
            cl.tools.clear_first_arg_caches()
        if self._quirks.keeps_queues_after_finish:
            # A buffer keeps its last command, which keeps its queue. Exported ones stay until
            # after the wait, since the driver's threads must not be counted as their holders.
            for handle in reversed(tuple(self._live)):
                if isinstance(handle, ClMemory) and handle.keepers is None:
                    del self._live[handle]
                    attempt(self._let_go, handle)
            attempt(wait_until_let_go, self._queues)
        while len(self._live) > 1:
            handle = self._live.popitem()[0]
            if isinstance(handle, ClMemory):
                attempt(handle.keep_host_if_held)
            attempt(self._let_go, handle)
        unset_events.let_go()
        # NVIDIA never returns from this if a user has dropped an unset event that we never saw.
        last = threading.Thread(target=attempt, args=[self._live.popitem()[0].release], daemon=True)
        last.start()
        last.join(_LAST_RELEASE_SECONDS)
        if last.is_alive():
            _log.warning("the driver keeps the empty context; was a pyopencl.UserEvent never set?")
        if errors:
            raise errors[0]

    def abandon(self, events: Events) -> None:
        def is_running() -> bool:
            with contextlib.suppress(AclError):
                return not all(event.is_done() for event in events)
            return False

        if self._quirks.exit_waits_for_kernels:
            skip_exit_handlers_if(is_running)

    # Memory

    def create_buffer(self, nbytes: int) -> Memory:
        if self.shared:
            memory = self._wrap_host(host_bytes(nbytes))
        else:
            pointer = create(
                QUICK, "CreateBuffer", self._context.pointer, self._flags, nbytes, None
            )
            memory = self._own(ClMemory(pointer))
        self._pooled.add(memory.pointer)
        return memory

    def share_array(self, array: NDArray) -> Memory:
        if address_of(array) % self._alignment and not self._shares_any_address:
            raise UnsupportedConfigError(
                f"{self.devices[0].name} shares only memory that starts at a multiple of "
                f"{self._alignment} bytes, as an array from empty_pinned() does"
            )
        return self._wrap_host(array)

    def _wrap_host(self, host: NDArray) -> ClMemory:
        # pyopencl makes it, so that a `cl_mem` which a user keeps also keeps the host memory.
        access = cl.mem_flags.READ_WRITE if host.flags.writeable else cl.mem_flags.READ_ONLY
        try:
            buffer = cl.Buffer(self._context.exported, access | cl.mem_flags.USE_HOST_PTR, 0, host)
        except cl.Error as error:
            raise creation_failure("clCreateBuffer", error.code) from None
        call(QUICK, "RetainMemObject", buffer.int_ptr)
        return self._own(ClMemory(buffer.int_ptr, host, buffer))

    def pin(self, host: NDArray) -> Pin | NoPin:
        if self._quirks.copies_host_buffers:
            return self._own(NoPin())
        return self._own(Pin(self._context.pointer, self._service.pointer, host))

    def image_formats(self, kind: str) -> set[tuple[DType, int, bool]]:
        if kind not in self._formats:
            self._formats[kind] = images.formats(self._context.exported, kind)
        return self._formats[kind]

    def create_image(self, spec: ImageSpec, backing: Window | None) -> Memory:
        base: Any = None if backing is None else backing.memory
        part = None
        is_part = backing is not None and (backing.offset or base.base)
        if is_part and self._quirks.misplaces_sub_buffers_for_images:
            raise self._no_image_of_a_view()
        if backing is not None and backing.offset:
            part = base.window(backing.offset, backing.nbytes)
            part.has_image = True
        buffer = 0 if base is None else (part or base).pointer
        try:
            described = images.format_and_descriptor(spec, buffer)
            flags = self._flags if base is None else 0
            pointer = create(SLOW, "CreateImage", self._context.pointer, flags, *described, None)
        except AclError as error:
            is_whole = base is None or buffer == base.root
            if is_whole or getattr(error, "code", None) != cl.status_code.INVALID_MEM_OBJECT:
                raise
            raise self._no_image_of_a_view() from None
        image = ClMemory(pointer, None if base is None else base.host)
        image.format = (spec.dtype, spec.channels, spec.normalized)
        # NVIDIA refuses or garbles copies of parts of these, but transfers them correctly.
        image.is_copyable = spec.kind != "image1d_array_t"
        image.pixel = spec.channels * spec.dtype.itemsize
        image.row = spec.shape[-1] * image.pixel
        image.height = spec.shape[-2] if len(spec.shape) > 1 else 1
        return self._own(image)

    def _no_image_of_a_view(self) -> UnsupportedConfigError:
        return UnsupportedConfigError(
            f"{self.devices[0].name} makes images only from the start of a tensor, not of a "
            "view that starts later: copyto() an image of its own"
        )

    def create_sampler(self, normalized: bool, addressing: str, filter: str) -> ClHandle:
        modes = (
            getattr(cl.addressing_mode, addressing.upper()),
            getattr(cl.filter_mode, filter.upper()),
        )
        pointer = create(SLOW, "CreateSampler", self._context.pointer, normalized, *modes)
        return self._own(ClHandle("Sampler", pointer))

    # Programs

    def compile(self, source: Source) -> Compiled:
        return compiler.compile_for(self._cl_devices, source)

    def load(self, compiled: Compiled) -> ClProgram:
        pointer = compiler.load_program(self._context.pointer, self._cl_devices, compiled)
        program = ClProgram(pointer)
        blocks = compiled.may_print and self._quirks.printf_blocks
        try:
            for info in compiled.kernels:
                is_deep = info.private_bytes > _ROOMY_STACK and not self.shared
                cold = set(range(len(self.devices)) if is_deep or blocks else ())
                program.kernels.append(ClKernel(pointer, info, cold, blocks))
        except BaseException:
            program.release()
            raise
        return self._own(program)

    def copy_kernel(self, kernel: Any) -> ClKernel:
        program, info = kernel.source
        return self._own(ClKernel(program, info, kernel.cold, kernel.blocks))

    # Queues

    def create_queue(self, device: int, out_of_order: bool, profiling: bool) -> ClHandle:
        flags = OUT_OF_ORDER * out_of_order | PROFILING * profiling
        owners = (self._context.pointer, self._cl_devices[device].int_ptr)
        pointer = create(SLOW, "CreateCommandQueue", *owners, flags)
        queue = ClHandle("CommandQueue", pointer, None, device)
        queue.may_reorder = out_of_order
        self._queues.append(queue)
        return self._own(queue)


def _is_plain_cpu(device: Any) -> bool:
    return bool(device.type & ~cl.device_type.DEFAULT == cl.device_type.CPU)
