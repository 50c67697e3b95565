"""What the runtime needs from a driver. `opencl` and `host` implement it, and tests fake it.

A GPU driver has one lock for each context, and some calls keep it until running kernels end.
So every method belongs to one of three groups, which say where it may be called:

free
    never blocks: any thread, at any time.
gated
    quick, unless a slow call is under way: only while holding the context's gate.
slow
    waits for the device or the compiler: only on a worker thread. Those that keep the driver's
    lock meanwhile are marked *exclusive*, and hold the gate as well.

Methods raise `AclError`. Handles are opaque to the runtime, and each is released once.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from .._core.command import Completion
from .._core.errors import OutOfMemoryError
from .._core.layout import Box
from .._core.signature import Grid, KernelInfo
from .._core.types import MIB, DType, NDArray, Shape, format_bytes
from .opencl.public import (
    ClArray,
    ClBuffer,
    ClContext,
    ClDevice,
    ClEvent,
    ClImage,
    ClQueue,
    ClSampler,
)
from .source import Source
from .system import map_pages

# NVIDIA's fills go wrong past 2 GiB: they skip bytes in silence, never end, or fault the device.
LARGEST_FILL = 1 << 30


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """The limits of one device."""

    name: str
    memory: int
    max_allocation: int
    handle: ClDevice | None = None
    alignment: int = 1  # of a buffer that starts inside another, in bytes
    is_gpu: bool = False
    doubles: bool = True
    out_of_order: bool = True
    max_items: Shape = ()
    local_memory: int = 0
    constant_memory: int = 0
    # The largest shape for each kind of image, such as "image2d_t"; empty with no image support.
    image_limits: Mapping[str, Shape] = field(default_factory=dict)
    # For 2D images over a buffer, in pixels: of each row, and of the start. None if it has none.
    image_alignment: tuple[int, int] | None = None


class ImageSpec(NamedTuple):
    """An image's kind, as its OpenCL C type, its shape in NumPy's order, and its format."""

    kind: str
    shape: Shape
    dtype: DType
    channels: int
    normalized: bool
    row_pitch: int = 0


class Handle:
    """A driver's object, such as a queue, a sampler or a pinning."""

    __slots__ = ()


class DriverKernel(Handle):
    """A kernel. On the devices in ``cold`` its next launch is slow and exclusive."""

    __slots__ = ("cold",)
    cold: set[int]


class DriverProgram(Handle):
    """A program, whose ``kernels`` are released with it."""

    __slots__ = ("kernels",)
    kernels: Sequence[DriverKernel]


class Memory(Handle):
    """A buffer or an image. ``host`` is its bytes, where host and device share them."""

    __slots__ = ("format", "height", "host", "is_copyable", "pixel", "row")

    def __init__(self, host: NDArray | None = None, row: int | None = None, pixel: int = 1):
        self.host = host
        self.is_copyable = True  # by the driver; if not, copies go through the host
        self.format: object = None  # equal for images that can be copied to each other directly
        self.row = row  # the bytes in one row of an image; None for a buffer
        self.pixel = pixel  # the bytes in one of its pixels
        self.height = 1  # the rows in one of its slices

    def stand_in(self, host: NDArray | None = None) -> Memory:
        """Return memory of the same kind that is no driver's."""
        other = Memory(host, self.row, self.pixel)
        other.is_copyable, other.format, other.height = self.is_copyable, self.format, self.height
        return other

    def axis_of(self, stride: int) -> int:
        """Return 1 if a stride goes along an image's rows, and 2 if along its slices."""
        return 1 if stride < (self.row or 0) * self.height else 2


class Window(NamedTuple):
    """Part of a buffer as a kernel argument. ``offset`` has the device's alignment."""

    memory: Memory
    offset: int
    nbytes: int


@dataclass(eq=False, slots=True)
class ImageSlot:
    """An image as a kernel argument. It has no ``memory`` off the device, and then gets another.

    An image over a tensor has the offset and the size of its bytes there as its ``span``.
    """

    spec: ImageSpec
    span: tuple[int, int] | None = None
    memory: Memory | None = None


# A number is that many bytes of local memory, and a handle that is no memory is a sampler.
Argument: TypeAlias = Handle | Window | ImageSlot | bytes | int | None
Events: TypeAlias = Sequence[Completion]
# An enqueue appends its event to such a list. With None it asks the driver for none, which is
# faster.
NewEvents: TypeAlias = list[Completion] | None


class HostBytes:
    """Contiguous host memory for a transfer, which uses as much of its start as it needs."""

    __slots__ = ("address", "array")

    def __init__(self, array: NDArray) -> None:
        self.array = array
        self.address = ctypes.c_void_p(address_of(array))


class SharedBuffer(NamedTuple):
    """A user's buffer, and where it lies: in the buffer ``root``, or at 0 in host memory."""

    memory: Memory
    root: int
    start: int
    nbytes: int
    read_only: bool


class Compiled(NamedTuple):
    """A program that is ready to load."""

    kernels: Sequence[KernelInfo]
    binaries: Sequence[bytes]
    log: str
    options: str
    has_variables: bool = False
    """Whether it may have variables of its own, which keep their values between launches."""
    may_print: bool = False
    source: Source | None = None
    """What to load instead of binaries, on a driver that has this build in its own cache."""


class Backend(Protocol):
    """Memory, which every target has."""

    devices: Sequence[DeviceInfo]
    shared: bool  # whether every buffer has `Memory.host`

    @property
    def driver(self) -> Driver | None:
        """The rest, on a target that has it."""

    def create_buffer(self, nbytes: int) -> Memory:
        """Free."""

    def share_array(self, array: NDArray) -> Memory:
        """Free. Make a buffer of an array of bytes, on a shared back end."""

    def release(self, handle: Handle) -> None:
        """Slow, exclusive. Give back what any method of this back end created."""

    def close(self, events: Events) -> None:
        """Slow, exclusive. Wait for every queue, and give back ``events`` and all the rest."""


class Interop(Protocol):
    """Hands pyopencl objects to users, and takes theirs. All is free, unless it says otherwise."""

    has_lent: bool

    def cl_context(self) -> ClContext: ...

    def cl_queue(self, queue: Handle) -> ClQueue: ...

    def cl_buffer(self, window: Window) -> ClBuffer: ...

    def cl_image(self, image: Memory) -> ClImage: ...

    def cl_sampler(self, sampler: Handle) -> ClSampler: ...

    def cl_event(self, event: Completion | None) -> ClEvent:
        """For what is no event, or is one no longer, return a stand-in that is complete."""

    def owns_event(self, event: ClEvent) -> bool: ...

    def local_size(self, thing: object) -> int | None:
        """Return the bytes of a ``pyopencl.LocalMemory``, and ``None`` for anything else."""

    def share_buffer(self, buffer: object) -> SharedBuffer:
        """Wrap a user's buffer."""

    def share_queue(self, queue: object) -> tuple[Handle, tuple[int, bool, bool]]:
        """Wrap a user's queue; also return what `create_queue` would have been given."""

    def lend(self, window: Window, shape: Shape, dtype: DType, queue: Handle) -> ClArray:
        """Gated; but slow and exclusive until `has_lent`."""

    def disarm(self, array: ClArray) -> Sequence[object]:
        """Make an array from `lend` unusable, and return its events."""


class Driver(Backend, Protocol):
    """Queues, kernels and images."""

    include_dirs: Sequence[Path]  # Every build searches these last.
    makes_queues_slowly: bool
    hides_resets: bool  # It reports a reset of the GPU only to a call that waits.
    markers_tell_failures: bool  # An event fails if an earlier command of its queue had none.
    refuses_lone_buffer_images: bool  # A launch on an image of a buffer needs other memory too.
    polls_only_markers: bool  # Reading the status of any other running command may block.

    @property
    def interop(self) -> Interop: ...

    def create_queue(self, device: int, out_of_order: bool, profiling: bool) -> Handle:
        """Free on a worker. On the loop it is gated, and barred if it `makes_queues_slowly`.

        Neither holds for a user who asks for ``cl_queue``.
        """

    def flush(self, queue: Handle) -> None:
        """Gated."""

    def finish(self, queue: Handle) -> None:
        """Slow."""

    def launch(
        self,
        kernel: DriverKernel,
        values: Sequence[Argument],
        grid: Grid,
        queue: Handle,
        events: NewEvents,
    ) -> None:
        """Gated, unless the kernel is cold on the queue's device."""

    def copy(
        self, dst: Memory, to: Box, src: Memory, at: Box, queue: Handle, events: NewEvents
    ) -> None:
        """Gated. The boxes do not overlap, and a buffer's is packed if the other is an image's."""

    def fill(
        self, memory: Memory, box: Box, pattern: bytes, queue: Handle, events: NewEvents
    ) -> None:
        """Gated. Fill one run of a buffer, of at most `LARGEST_FILL` bytes."""

    def start_transfer(
        self, memory: Memory, box: Box, host: HostBytes, up: bool, queue: Handle, events: NewEvents
    ) -> None:
        """Gated. Move ``box`` to the device (``up``) or from it. ``host`` is pinned."""

    def mark(self, queue: Handle) -> Completion:
        """Gated. Return an event that ends after all that ``queue`` has."""

    def follow(self, queue: Handle, ours: Events, theirs: Sequence[object] = ()) -> None:
        """Gated. Have a queue's later commands wait for our events and a library's.

        With no events they wait for the queue's earlier commands, as they do if it is in order.
        """

    def acknowledge(self, events: Events) -> None:
        """Free. Wait for events that have ended, and raise if one has failed.

        By the specification, only after that may the host look at their data.
        """

    def release_events(self, events: Events) -> None:
        """Gated. Give them back, once."""

    def transfer(self, memory: Memory, box: Box, host: NDArray, up: bool, queue: Handle) -> None:
        """Slow. Do what `start_transfer` does, to the end."""

    def pin(self, host: NDArray) -> Handle:
        """Slow, exclusive. Pin whole pages until the result is released."""

    def compile(self, source: Source) -> Compiled:
        """Slow. May still be running when the back end closes."""

    def load(self, compiled: Compiled) -> DriverProgram:
        """Slow, exclusive."""

    def copy_kernel(self, kernel: DriverKernel) -> DriverKernel:
        """Slow, with the gate held. Return the same kernel, with arguments of its own."""

    def image_formats(self, kind: str) -> set[tuple[DType, int, bool]]:
        """Free. The dtypes, channel counts and normalizations that images of ``kind`` may have."""

    def create_image(self, spec: ImageSpec, backing: Window | None) -> Memory:
        """Gated."""

    def create_sampler(self, normalized: bool, addressing: str, filter: str) -> Handle:
        """Gated."""

    def abandon(self, events: Events) -> None:
        """Free. Instead of `close`: see that the process can exit, though these may never end."""


def host_bytes(nbytes: int, *, whole_pages: bool = False) -> NDArray:
    """Allocate aligned host memory.

    Large blocks are mappings of their own, since Python unmaps those with the GIL released.
    """
    try:
        if nbytes < MIB and not whole_pages:
            raw = np.empty(nbytes + 511, np.uint8)
            start = -address_of(raw) % 512
            return raw[start : start + nbytes]
        pages = map_pages(nbytes)
    except (MemoryError, OSError, OverflowError):
        raise OutOfMemoryError(f"the host cannot allocate {format_bytes(nbytes)}") from None
    return np.frombuffer(pages, np.uint8)


def address_of(array: NDArray) -> int:
    if array.flags.writeable and array.nbytes:  # This way is several times faster.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data
