"""The driver objects of a context. Each is released once, on a worker, without the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_void_p
from typing import Any

from ..._core.types import NDArray
from ..protocol import Memory, Window
from .api import QUICK, SLOW, call, cl, create, sizes

_MAX_WINDOWS = 1024  # sub-buffers that one buffer keeps for reuse
_POINTER_SIZE = ctypes.sizeof(c_void_p)


class Handle:
    """A queue, a sampler or a context, with the pyopencl object that users were given for it."""

    __slots__ = ("argument", "device", "exported", "kind", "pointer", "value")

    def __init__(self, kind: str, pointer: int, exported: Any = None, device: int = 0) -> None:
        self.kind = kind
        self.device = device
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


class ClMemory(Memory):
    """A buffer or an image. ``base`` is where a user's sub-buffer starts in ``root``."""

    __slots__ = ("argument", "base", "exported", "height", "pointer", "root", "used", "windows")

    def __init__(self, pointer: int, host: NDArray | None = None, exported: Any = None) -> None:
        super().__init__(host)
        self.pointer = self.root = pointer
        self.base = 0
        self.used = False  # by a transfer on a worker
        self.height = 1
        self.argument = byref(c_void_p(pointer))
        self.exported = exported
        self.windows: dict[tuple[int, int], ClMemory] = {}

    def sub_buffer(self, offset: int, nbytes: int) -> int:
        region = sizes([self.base + offset, nbytes])
        kind = 0x1220  # CL_BUFFER_CREATE_TYPE_REGION
        return create(QUICK, "CreateSubBuffer", self.root, 0, kind, region)

    def window(self, offset: int, nbytes: int) -> ClMemory:
        window = self.windows.pop((offset, nbytes), None)
        window = window or ClMemory(self.sub_buffer(offset, nbytes), self.host)
        self.windows[offset, nbytes] = window  # now the most recently used
        return window

    def prune(self) -> None:
        """Gated. The driver keeps a sub-buffer for as long as a command uses it."""
        while len(self.windows) > _MAX_WINDOWS:
            self.windows.pop(next(iter(self.windows))).release(QUICK)

    def export(self) -> Any:
        if self.exported is None:
            self.exported = cl.MemoryObject.from_int_ptr(self.pointer)
            self.exported.aclasync_host = self.host  # which must live as long as a user keeps it
        return self.exported

    def release(self, library: dict[str, Any] = SLOW) -> None:
        while self.windows:
            self.windows.popitem()[1].release()
        self.exported = None
        try:
            call(library, "ReleaseMemObject", self.pointer)
        finally:
            self.host = None


class Pin:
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


class ClKernel:
    """A kernel, with the arguments that it has now, since setting them again takes time."""

    __slots__ = ("grid", "grid_arguments", "pointer", "values", "warm")

    def __init__(self, pointer: int, count: int) -> None:
        self.pointer = pointer
        self.values: list[Any] = [self] * count  # which equals no argument
        self.warm: set[int] = set()  # devices; a first launch may block, so it drops the GIL
        self.grid: Any = None
        self.grid_arguments: Any = None

    def set_arguments(self, values: Sequence[Any]) -> None:
        for index, value in enumerate(values):
            if type(value) is Window:
                memory: Any = value.memory
                memory.prune()
                value = memory.window(value.offset, value.nbytes)
            if value != self.values[index]:
                self._set_argument(index, value)

    def _set_argument(self, index: int, value: Any) -> None:
        self.values[index] = self
        if type(value) is bytes:
            size, argument = len(value), value
        elif type(value) is int:
            size, argument = value, None
        else:
            size, argument = _POINTER_SIZE, None if value is None else value.argument
        call(QUICK, "SetKernelArg", self.pointer, index, size, argument)
        self.values[index] = value

    def set_grid(self, grid: Any) -> None:
        total, local, offset = (None if part is None else sizes(part) for part in grid)
        self.grid, self.grid_arguments = (
            grid,
            (c_void_p(self.pointer), len(grid[0]), offset, total, local),
        )


class ClProgram:
    __slots__ = ("kernels", "pointer")

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        self.kernels: list[ClKernel] = []

    def release(self) -> None:
        for kernel in self.kernels:
            kernel.values.clear()
            SLOW["ReleaseKernel"](kernel.pointer)
        call(SLOW, "ReleaseProgram", self.pointer)
