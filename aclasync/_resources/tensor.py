"""Tensors: contiguous arrays in a context's memory, and their views."""

from __future__ import annotations

import contextlib
import math
from threading import get_ident
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._backend.opencl.public import ClBuffer
from .._backend.protocol import Window
from .._core.command import READ
from .._core.errors import InvalidArgumentError, InvalidObjectStateError, UnsupportedConfigError
from .._core.layout import Layout
from .._core.lifetime import ScopeState
from .._core.types import as_ints
from .._core.values import as_dtype
from .._engine.lanes import LaneUser
from .._engine.loop import atomic
from .._memory.pool import NO_MEMORY
from .._memory.staging import INLINE
from .._memory.storage import Storage
from .._runtime.runtime import Runtime
from .array import Array
from .borrow import Borrowing
from .caller import caller
from .host_arrays import MAX_NDIM
from .importing import import_into
from .interception import interceptor_of, refuse_if_recorded
from .public import Mode, ShapeLike
from .view import View

_MAX_LAYOUTS = 1024
_layouts: dict[object, Layout] = {}


class Tensor(Array):
    """A C-contiguous array in a context's memory.

    Indexing, `reshape`, `view` and `readonly` give views, which share its refcount and lifetime.
    Views that do not overlap do not conflict.
    """

    __slots__ = ()

    @property
    def cl_mem(self) -> ClBuffer | None:
        """The ``pyopencl.Buffer``, or ``None`` for a tensor of no bytes.

        aclasync does not order what you do with it, as it does for `borrow`. Its memory is not
        reused for another tensor.
        """
        runtime, layout = self._runtime, self._view.layout
        driver = runtime.need_driver("cl_mem")
        refuse_if_recorded(runtime, "takes a cl_mem, whose uses cannot be replayed")
        self._view.use(runtime, READ)
        if not layout.nbytes:
            return None
        if layout.offset % runtime.alignment:
            raise UnsupportedConfigError(
                f"this view starts at byte {layout.offset}, and the device makes buffers only at "
                f"multiples of {runtime.alignment}: use its base's cl_mem, or borrow()"
            )
        self._view.storage.export()
        return driver.interop.cl_buffer(
            Window(self._view.storage.memory, layout.offset, layout.nbytes)
        )

    @atomic
    async def allocate(self) -> None:
        """Give memory to a tensor that was made with ``allocate=False``.

        Cancellation: the tensor stays without memory.
        """
        runtime, storage = self._runtime, self._view.storage
        self._check_vacant()
        await runtime.loop.pause()
        if runtime.recorders and (recorder := interceptor_of(runtime)):
            return recorder.allocate(storage)
        while True:
            owner, nbytes = storage.owner, storage.layout.nbytes
            block = await runtime.allocate(owner, nbytes, storage.label) if nbytes else None
            is_vacant = not storage.state and storage.memory is NO_MEMORY
            if block is None or (is_vacant and owner is storage.owner):
                self._check_vacant()
                storage.fill_with(block)
                return
            runtime.allocator.give(block)  # Another task changed the tensor while this one waited.
            self._check_vacant()

    def _check_vacant(self) -> None:
        self._runtime.check_open(self._life)
        if self._view.storage.memory is not NO_MEMORY:
            raise InvalidObjectStateError(f"{self._life.label} has memory already")

    @atomic
    async def import_memory(self, memory: ArrayLike | ClBuffer) -> None:
        """Back a tensor that was made with ``allocate=False`` by your own memory, with no copy.

        ``memory`` is a ``pyopencl.Buffer`` of this context or, where host and device share memory,
        a C-contiguous array of the tensor's dtype and size that shows its memory, such as NumPy's
        or torch's. It stays yours, and does not count towards ``memory_limit``. Touch it only
        while no command on it is pending.

        Cancellation: the tensor stays without memory.
        """
        refuse_if_recorded(self._runtime, "imports memory: do that before, and use the tensor")
        self._check_vacant()
        await self._runtime.loop.pause()
        self._check_vacant()
        import_into(self._runtime, self._view.storage, memory)

    def borrow(self, mode: Mode = "rw") -> Borrowing:
        """Lend the tensor to another library: ``async with t.borrow() as array``.

        ``array`` is a ``pyopencl.array.Array`` on the queue of the scope that owns the tensor.
        The block begins when earlier commands on the tensor have ended. It ends when the array's
        events have, and the work on the queues of all the borrows that the task had open with it.
        The array is unusable afterwards, and its memory goes to no other tensor.

        Cancellation: as for `map`.
        """
        self._runtime.need_driver("borrow")
        return Borrowing(self._view, mode, self)

    def readonly(self) -> Tensor:
        """Return a view that kernels are trusted only to read, though they don't say ``const``."""
        return Tensor(self._view.derive(self._view.layout, readonly=True), self._root())

    def reshape(self, *shape: ShapeLike) -> Tensor:
        """Return a view of another shape. One length may be -1."""
        lengths = as_ints(shape[0] if len(shape) == 1 else shape, "shape", minimum=-1)
        known = math.prod([n for n in lengths if n != -1])
        if lengths.count(-1) == 1 and known:
            lengths = tuple([self.size // known if n == -1 else n for n in lengths])
        if -1 in lengths or math.prod(lengths) != self.size:
            raise InvalidArgumentError(f"cannot reshape {self.shape} to {shape}")
        return self._derive(make_layout(lengths, self.dtype, self._view.layout.offset))

    def view(self, dtype: DTypeLike) -> Tensor:
        """Return a view of the same bytes as ``dtype``. The last axis changes length to suit."""
        target = as_dtype(dtype)
        if target != np.dtype(dtype):
            raise InvalidArgumentError(f"a tensor has native byte order, unlike {np.dtype(dtype)}")
        shape = self.shape
        if target.itemsize != self.dtype.itemsize:
            row = (shape[-1] if shape else 1) * self.dtype.itemsize
            if row % target.itemsize:
                raise InvalidArgumentError(
                    f"cannot view {shape} of {self.dtype} as {target}: "
                    f"{row} bytes are not a multiple of {target.itemsize}"
                )
            shape = (*shape[:-1], row // target.itemsize)
        return self._derive(Layout(shape, target, self._view.layout.offset))

    def __getitem__(self, key: object) -> Tensor:
        view = self._view
        if type(key) is int and view.layout.shape:
            return Tensor(view.row(key), self._root())
        layout = view.layout.select(key)
        if not layout.dense:
            raise InvalidArgumentError(
                f"the index {key!r} of shape {self.shape} is not contiguous, as a view must be: "
                "tensor.region[...] takes any slices"
            )
        return self._derive(Layout(layout.shape, layout.dtype, layout.offset))

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidArgumentError(
                "a 0-d tensor has no length. To convert a tensor to another library's, await "
                "read() first"
            )
        return self.shape[0]

    def _like(self, view: View) -> Tensor:
        return Tensor(view, self)

    def _derive(self, layout: Layout) -> Tensor:
        return Tensor(self._view.derive(layout), self._root())


def make_layout(shape: object, dtype: DTypeLike, offset: int = 0) -> Layout:
    """Check a shape and a dtype. Programs use the same few again and again, so those are kept."""
    try:
        layout = _layouts[shape, dtype, offset]
        # A float equals an integer, and so finds its entry too.
        if type(sum(shape) if type(shape) is tuple else shape) is int:
            return layout
    except (KeyError, TypeError):
        pass
    layout = _new_layout(shape, dtype, offset)
    # Records that differ in ways that matter can be equal dtypes.
    if layout.dtype.names is None and type(shape) in (int, tuple):
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        with contextlib.suppress(TypeError):  # An array among the lengths is no key.
            _layouts[shape, dtype, offset] = layout
    return layout


def _new_layout(shape: object, dtype: DTypeLike, offset: int) -> Layout:
    lengths, element = as_ints(shape, "shape"), as_dtype(dtype)
    if len(lengths) > MAX_NDIM:
        raise InvalidArgumentError(f"a shape may have {MAX_NDIM} axes, not {len(lengths)}")
    if 0 in lengths and math.prod(filter(None, lengths)) * element.itemsize >= 1 << 63:
        raise InvalidArgumentError(f"the lengths of shape {lengths} overflow 2**63 bytes")
    return Layout(lengths, element, offset)


def check_doubles(runtime: Runtime, layout: Layout) -> None:
    if layout.dtype.char in "dD":
        for device in runtime.devices:
            if not device.doubles:
                raise UnsupportedConfigError(
                    f"{device.name} has no float64, which {layout.dtype} needs: use float32"
                )


async def make_tensor(
    runtime: Runtime,
    owner: ScopeState,
    layout: Layout,
    name: object,
    allocate: bool = True,
    is_upload: bool = False,
) -> Tensor:
    """Make a tensor whose contents are unspecified. Yields only to wait for memory.

    A large upload takes no memory that kernels are still using, so that it can overlap those.
    """
    if runtime.thread != get_ident() or owner.closing:
        runtime.check()
        owner.check()
    if not runtime.has_doubles:
        check_doubles(runtime, layout)
    allocator, nbytes, block = runtime.allocator, layout.nbytes, None
    if nbytes > runtime.max_allocation or (allocate and nbytes > runtime.root.account.reserved):
        runtime.check_size(nbytes, _describe(name))
    if runtime.recorders and (recorder := interceptor_of(runtime)):
        return Tensor(recorder.new_tensor(owner, layout, name, allocate))
    if allocate and nbytes:
        lane = None if is_upload and nbytes > INLINE else cast("LaneUser", owner.queue).lane
        block = allocator.allocate_now(owner.account, nbytes, lane) or await runtime.allocate(
            owner, nbytes, _describe(name), lane=lane
        )
    storage = Storage(allocator, owner, "tensor", name, caller(), layout)
    if allocate:
        storage.fill_with(block)
    tensor = Tensor(View(runtime, (storage,), storage, layout))
    allocator.reclaimer.watch(tensor, storage)
    return tensor


def _describe(name: object) -> str:
    return "a tensor" if name is None else f"tensor {name!r}"
