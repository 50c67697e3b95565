"""The driver objects of a context. Each is released once, on a worker, without the GIL."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from ..._core.errors import AclError
from ..._core.signature import KernelInfo
from ..._core.types import NDArray
from ..protocol import Argument, DriverKernel, DriverProgram, Handle, ImageSlot, Memory, Window
from .api import QUICK, SLOW, call, cl, create, failure, keep_for_ever, query_number, size, sizes

_MAX_WINDOWS = 1024  # sub-buffers that one buffer keeps for reuse
POINTER_SIZE = c_size_t(ctypes.sizeof(c_void_p))
_REGION = 0x1220  # CL_BUFFER_CREATE_TYPE_REGION, for which pyopencl has no name


class ClHandle(Handle):
    """A queue, a sampler or a context, with the pyopencl object that users were given for it."""

    __slots__ = ("argument", "device", "exported", "kind", "may_reorder", "pointer", "value")

    def __init__(self, kind: str, pointer: int, exported: Any = None, device: int = 0) -> None:
        self.kind = kind
        self.device = device
        self.may_reorder = False  # It is a queue that runs out of order.
        self.pointer = pointer
        self.value = c_void_p(pointer)
        self.argument = byref(self.value)
        self.exported = exported

    def export(self) -> Any:
        if self.exported is None:
            self.exported = getattr(cl, self.kind).from_int_ptr(self.pointer)
        return self.exported

    def release(self) -> None:
        self.exported = None
        call(SLOW, f"Release{self.kind}", self.pointer)


class _HostKeeper:
    """Goes with a pyopencl buffer, and keeps the host memory under it for as long."""

    def __init__(self, host: NDArray | None) -> None:
        self.host = host


class ClMemory(Memory):
    """A buffer or an image. ``base`` is where a user's sub-buffer starts in ``root``.

    Its ``windows`` are sub-buffers, and are only ever released from the newest down. NVIDIA crashes
    in the release of a sub-buffer that a newer one overlaps.
    """

    __slots__ = (
        "_size",
        "argument",
        "base",
        "exported",
        "has_image",
        "keepers",
        "pointer",
        "root",
        "used",
        "value",
        "windows",
    )

    def __init__(self, pointer: int, host: NDArray | None = None, exported: Any = None) -> None:
        super().__init__(host)
        self.pointer = self.root = pointer
        self.base = self._size = 0
        self.used = False  # by a transfer on a worker
        self.has_image = False  # It is a window that an image was made of.
        self.value = c_void_p(pointer)
        self.argument = byref(self.value)
        self.exported = exported
        # Once it was exported, this has one member for each buffer of it that users can still have.
        self.keepers: weakref.WeakSet[_HostKeeper] | None = None
        self.windows: dict[tuple[int, int], ClMemory] = {}

    def size(self) -> int:
        if not self._size:
            self._size = query_number("GetMemObjectInfo", self.pointer, cl.mem_info.SIZE)
        return self._size

    def window(self, offset: int, nbytes: int) -> ClMemory:
        if (window := self.windows.get((offset, nbytes))) is None:
            region = sizes([self.base + offset, nbytes])
            pointer = create(QUICK, "CreateSubBuffer", self.root, 0, _REGION, region)
            window = self.windows[offset, nbytes] = ClMemory(pointer, self.host)
        return window

    def prune(self) -> None:
        """Gated. The driver keeps a sub-buffer for as long as a command uses it."""
        while len(self.windows) > _MAX_WINDOWS:
            newest = next(reversed(self.windows.values()))
            if newest.has_image or newest.is_held():
                return
            self.windows.popitem()[1].release(QUICK)

    def is_held(self) -> bool:
        """Whether a user still has this window of device memory, and so will release it last."""
        if self.exported is None or self.host is not None:
            return False
        self.exported = None
        if is_held := self._references() > 1:
            self.export()
        return is_held

    def _references(self) -> int:
        return query_number("GetMemObjectInfo", self.pointer, cl.mem_info.REFERENCE_COUNT)

    def export(self, window: ClMemory | None = None) -> Any:
        """Return the pyopencl object for this memory, or for one of its windows."""
        part = window or self
        if part.exported is None:
            part.exported = cl.MemoryObject.from_int_ptr(part.pointer)
        if self.host is not None and not hasattr(part.exported, "aclasync_keeper"):
            part.exported.aclasync_keeper = keeper = _HostKeeper(self.host)
            self.keepers = weakref.WeakSet() if self.keepers is None else self.keepers
            self.keepers.add(keeper)
        return part.exported

    def foreign_references(self) -> int:
        """Let go of all but the handle, and count who else holds memory that must wait for them."""
        self._drop_parts()
        return len(self.windows) if self.keepers is None else self._references() - 1

    def keep_host_if_held(self) -> None:
        """As its context closes, keep the host memory for any holder that has no keeper."""
        if self.keepers is not None and self.foreign_references() > len(self.keepers):
            keep_for_ever(self.host)

    def _drop_parts(self) -> None:
        while self.windows:
            (start, nbytes), newest = next(reversed(self.windows.items()))
            overlapping = (a < start + nbytes and start < a + n for a, n in self.windows)
            if newest.is_held() and sum(overlapping) > 1:
                break
            self.windows.popitem()[1].release()
        self.exported = None

    def release(self, library: dict[str, Any] = SLOW) -> None:
        self._drop_parts()
        try:
            call(library, "ReleaseMemObject", self.pointer)
        finally:
            self.host = None


class Pin(Handle):
    """Host memory that is pinned for as long as a buffer over it is mapped."""

    __slots__ = ("_address", "_buffer", "_host", "_queue")

    def __init__(self, context: int, queue: int, host: NDArray) -> None:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        self._host: Any = host
        self._queue = queue
        self._buffer = create(SLOW, "CreateBuffer", context, flags, host.nbytes, host.ctypes.data)
        try:
            access = cl.map_flags.READ | cl.map_flags.WRITE
            region = (True, access, 0, host.nbytes, 0, None, None)
            self._address = create(SLOW, "EnqueueMapBuffer", queue, self._buffer, *region)
        except BaseException:
            SLOW["ReleaseMemObject"](self._buffer)
            raise

    def release(self) -> None:
        try:
            queue = self._queue
            call(SLOW, "EnqueueUnmapMemObject", queue, self._buffer, self._address, 0, None, None)
            call(SLOW, "Finish", queue)
        finally:
            SLOW["ReleaseMemObject"](self._buffer)
            self._host = None


class NoPin(Handle):
    """Stands for a `Pin` on a driver where one would do harm. Transfers work all the same."""

    __slots__ = ()

    def release(self) -> None:
        pass


class ClKernel(DriverKernel):
    """A kernel, with the arguments that it has now, since setting them again takes time."""

    __slots__ = ("blocks", "grid", "grid_arguments", "pointer", "source", "value", "values")

    def __init__(self, program: int, info: KernelInfo, cold: set[int], blocks: bool) -> None:
        self.blocks = blocks  # Every launch may block, and so it stays cold.
        self.source = (program, info)
        self.pointer = create(SLOW, "CreateKernel", program, info.symbol.encode())
        self.value = c_void_p(self.pointer)
        # The kernel itself equals no argument.
        self.values: list[Argument] = [self] * len(info.parameters)
        self.cold = cold
        self.grid: Any = None
        self.grid_arguments: Any = None
        if len(info.parameters) < len(info.declarations):
            try:
                call(SLOW, "SetKernelArg", self.value, 0, c_size_t(4), bytes(4))
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        self.values.clear()
        SLOW["ReleaseKernel"](self.pointer)

    def set_other(self, values: Sequence[Any], index: int) -> None:
        """Set an argument that is neither a number nor a whole buffer."""
        value = values[index]
        if type(values[index]) is Window:
            if len(value.memory.windows) > _MAX_WINDOWS:
                earlier = [other.memory for other in values[:index] if type(other) is Window]
                if value.memory not in earlier:  # Its newest window would be an argument.
                    value.memory.prune()
            value = value.memory.window(value.offset, value.nbytes)
        elif type(value) is ImageSlot:
            value = value.memory
        if value is self.values[index]:
            return
        if type(value) is int:
            code = QUICK["SetKernelArg"](self.value, index, size(value), None)
        else:
            code = QUICK["SetKernelArg"](self.value, index, POINTER_SIZE, value and value.argument)
        if code:
            raise self.refusal(index, code)
        self.values[index] = value

    def refusal(self, index: int, code: int) -> AclError:
        """Return the error for an argument that the driver has refused, and may have lost."""
        self.values[index] = self
        return failure("clSetKernelArg", code)

    def set_grid(self, grid: Any) -> None:
        total, local, offset = (None if part is None else sizes(part) for part in grid[:3])
        self.grid, self.grid_arguments = grid, (len(grid[0]), offset, total, local)


class ClProgram(DriverProgram):
    __slots__ = ("pointer",)
    kernels: list[ClKernel]

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        self.kernels = []

    def release(self) -> None:
        for kernel in self.kernels:
            kernel.release()
        call(SLOW, "ReleaseProgram", self.pointer)
