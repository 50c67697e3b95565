"""What tensors, images and regions have in common: a shape, and ways to the host."""

from __future__ import annotations

import numbers
from functools import partial
from typing import Any

import numpy as np

from .._backend import opencl
from .._core.command import PATCH, READ, REPLACE, UPDATE, WRITES, Command, Use
from .._core.errors import InvalidArgumentError
from .._core.failures import Refusal
from .._core.layout import Layout
from .._core.types import DType, NDArray, Shape
from .._core.values import as_array, cast_may_overflow, check_fit
from .._engine.loop import atomic
from .._memory.pinned import INLINE
from .._memory.runtime import Runtime
from .._memory.transfer import Transfer
from .access import HostMap, is_writing
from .resource import Lifetime, Resource
from .storage import Storage

MAX_NDIM = 32


class Array(Resource):
    """Elements in a context's memory: the base of `Tensor`, `Image` and `Region`."""

    __slots__ = ("_layout", "_lives", "_readonly", "_storage", "_uses")

    def __init__(
        self, lives: tuple[Lifetime, ...], storage: Storage, layout: Layout, readonly: bool = False
    ) -> None:
        self._life = lives[0]
        self._lives = lives  # its own, and that of the tensor under it if it is such an image
        self._storage = storage
        self._layout = layout
        self._readonly = readonly
        self._uses: tuple[Use, Use] | None = None

    @property
    def shape(self) -> Shape:
        """The length of each axis, in NumPy's order."""
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements, in native byte order."""
        return self._layout.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.nbytes // self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements."""
        return self._layout.nbytes

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def region(self) -> _Regions:
        """Index this, as in ``t.region[10:20, 30:40]``, for a rectangular `Region`."""
        return _Regions(self)

    @atomic
    async def read(self, out: NDArray | None = None) -> NDArray:
        """Return the contents as a new array, which is yours to keep, or put them in ``out``.

        ``out`` may have any layout or byte order, and any dtype that the values fit.

        Cancellation: a read that has not begun is withdrawn; one that has is finished first.
        Either way ``out`` is not touched after the call has raised.
        """
        use = self._use(None, READ)
        runtime = self._life.runtime
        checked = False
        if out is None:
            array = runtime.host.empty(self._layout)
        elif not isinstance(out, np.ndarray) or not out.flags.writeable:
            what = "a read-only one" if isinstance(out, np.ndarray) else type(out).__name__
            raise InvalidArgumentError(f"out must be a writable NumPy array, not {what}")
        else:
            array = self._same_shape(out, "out")
            checked = cast_may_overflow(self.dtype, array.dtype)
        await runtime.loop.check_cancelled()
        command = self._place("read", use, self._mover(array, up=False, checked=checked))
        await runtime.waiter.wait_or_withdraw(command)
        return array if out is None else out

    @atomic
    async def write(self, array: Any) -> None:
        """Replace the contents with ``array``, which may have any layout or byte order.

        Another shape is refused, and so is a cast that is not ``same_kind`` or does not fit.
        A lazy array, such as an HDF5 dataset, is read on a thread.

        Cancellation: all or nothing. A write that has not begun is withdrawn; one that has is
        finished first. ``array`` is not touched after the call has returned or raised.
        """
        use = self._use(None, REPLACE)
        runtime = self._life.runtime
        if is_lazy(array):
            write = partial(self._write_lazy, array)
            run = partial(runtime.dispatcher.route, lane=runtime.host_tasks, run=write)
        else:
            source, checked = self._check_source(array)
            run = self._mover(source, up=True, checked=checked)
        await runtime.loop.check_cancelled()
        await runtime.waiter.wait_or_withdraw(self._place("write", use, run), must_report=True)

    def _check_source(self, array: Any) -> tuple[NDArray, bool]:
        """Return what to write, and whether its values have yet to be checked against the dtype."""
        source = self._same_shape(array, "the array")
        # Python's ints have no signedness of their own, so a list of them goes by value.
        by_value = isinstance(array, (int, list, tuple)) and source.dtype.kind == "i"
        checked = source.size > 0 and (
            (by_value and self.dtype.kind == "u") or cast_may_overflow(source.dtype, self.dtype)
        )
        if checked and source.nbytes <= INLINE:
            check_fit(source, self.dtype)
            checked = False
        return source, checked

    def _write_lazy(self, array: Any) -> None:
        """On a worker, read a lazy array and write it."""
        try:
            source, checked = self._check_source(array)
        except Exception as error:
            raise Refusal(error) from None
        storage = self._storage
        transfer = Transfer(storage.memory, self._layout, storage.device, source, True, checked)
        storage.runtime.transfers.run(transfer)

    def map(self, mode: str = "rw") -> HostMap:
        """Show the contents as a NumPy array: ``async with t.map("r") as array``.

        ``mode`` is ``"r"``, ``"w"`` or ``"rw"``; each starts with the current contents. Nothing is
        copied where host and device share memory. Commands that conflict with the map are held
        until it ends. Afterwards the array is read-only and its contents are unspecified.
        ``array = await t.map(mode)`` with `unmap` is the unscoped form.

        Cancellation: a map that has not returned its array leaves no trace. A writable one is
        written back however its block ends.
        """
        self._use(None, REPLACE if is_writing(mode) else READ)
        return HostMap(self._lives, self._storage, self._layout, mode)

    @atomic
    async def unmap(self, array: NDArray) -> None:
        """End a map that ``await map()`` began.

        Cancellation: it always writes back, and waits for that.
        """
        life = self._life
        life.runtime.check_thread()
        if not isinstance(access := life.maps.get(id(array)), HostMap):
            life.check()
            raise InvalidArgumentError(
                f"that is not an open map of {life.label}: pass the very array that map() gave"
            )
        await access.close()

    def _use(self, runtime: Runtime | None, mode: int) -> Use:
        """Check that a command of ``runtime`` may use the elements so, and return that use."""
        storage, layout = self._storage, self._layout
        self._life.check(runtime)
        if storage.memory is None:
            storage.check_memory()
        if mode & WRITES:
            if self._readonly or storage.frozen:
                why = "this is a readonly() view" if self._readonly else "its memory is read-only"
                raise InvalidArgumentError(f"{self._life.label} cannot be written: {why}")
            if mode == REPLACE and not layout.dense:
                mode = PATCH
        return storage, layout.offset, layout.end, mode

    def _remember_uses(self) -> tuple[Use, Use]:
        """Return how a kernel uses it through a const pointer, and through any other."""
        span = (self._storage, self._layout.offset, self._layout.end)
        self._uses = ((*span, READ), (*span, READ if self._readonly else UPDATE))
        return self._uses

    def _same_shape(self, value: Any, what: str) -> NDArray:
        array = as_array(value)
        if array.shape != self.shape:
            raise InvalidArgumentError(
                f"{what} has shape {array.shape}, but {self._life.label} has shape {self.shape}"
            )
        return array

    def _mover(self, array: NDArray, *, up: bool, checked: bool = False) -> Any:
        """Return the ``run`` of a command that moves these elements."""
        return self._storage.mover(self._layout, array, up=up, checked=checked)

    def _place(self, verb: str, use: Use, run: Any) -> Command:
        """Place a command that belongs to no queue, for the caller to see through."""
        life = self._life
        command = Command(f"{verb} of {life.label}", run, None, (use,), self._lives, life.owner)
        life.runtime.place(command)
        return command

    def _details(self) -> tuple[str, ...]:
        return (f"shape={self.shape}", f"dtype={self.dtype}")

    def __bool__(self) -> bool:
        raise self._not_on_the_host("has no truth value", "; to test for None, use `is`")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (numbers.Number, np.generic, np.ndarray, list, tuple)):
            raise self._not_on_the_host("cannot be compared with values")
        return self is other or NotImplemented

    __hash__ = Resource.__hash__

    def _not_on_the_host(self, problem: str, more: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._life.label} {problem}, since its contents are not on the host: "
            f"await read() first{more}"
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        raise InvalidArgumentError(
            f"{self._life.label} is not a host array: await read() or map() gives one, "
            "and copyto() copies on the device"
        )


class Region(Array):
    """A rectangular part of a tensor or an image, which shares its refcount and lifetime.

    It can be read, written, mapped, filled, copied and given to host tasks, but not to kernels.
    For ordering it counts as every byte from its first element to its last.
    """

    __slots__ = ()


class _Regions:
    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Region:
        array = self._array
        array._life.check()
        layout = array._layout.select(key)
        memory = array._storage.memory
        if memory is not None and memory.row is not None and layout.nbytes:
            box = next(layout.boxes(memory.row))
            if box.width % memory.pixel or any(step < memory.row for _, step in box.repeats):
                raise InvalidArgumentError("a region of an image must take all of its channels")
        return Region(array._lives, array._storage, layout, array._readonly)


def is_lazy(value: Any) -> bool:
    """Whether making a NumPy array of ``value`` may wait, as for a file. Refuses pyopencl's."""
    if type(value) is np.ndarray:
        return False
    for _ in range(MAX_NDIM):
        if not (isinstance(value, (list, tuple)) and value):
            break
        value = value[0]
    if opencl.is_array(value):
        raise InvalidArgumentError(
            "that is a pyopencl array, which is not on the host: pass what its get() returns, or "
            "share its buffer with import_memory()"
        )
    return not isinstance(value, _AT_HAND)


_AT_HAND = (np.ndarray, np.generic, numbers.Number, list, tuple, bytearray, memoryview, Array)


def check_array(value: Any, what: str) -> Array:
    if not isinstance(value, Array):
        hint = "; upload() makes one of it" if isinstance(value, np.ndarray) else ""
        raise InvalidArgumentError(
            f"{what} must be a tensor, an image or a region, not {type(value).__name__}{hint}"
        )
    return value
