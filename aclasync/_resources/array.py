"""What tensors, images and regions have in common: a shape, and ways to the host."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, NoReturn, TypeGuard, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from .._core.command import READ, REPLACE, Action, Command, Step, Use
from .._core.errors import InvalidArgumentError
from .._core.failures import Refusal
from .._core.layout import Layout
from .._core.types import NDArray, Shape, as_ints
from .._core.values import cast_may_overflow, check_fit
from .._engine.loop import atomic
from .._engine.steps import Job
from .._memory.moves import Move
from .._memory.staging import INLINE
from .._memory.transfer import Transfer
from .._memory.unwritten import Flow
from .access import HostMap
from .host_arrays import (
    as_array,
    is_lazy,
    is_store,
    type_name,
    with_upload_hint,
    writable_form,
    writable_memory,
)
from .interception import interceptor_of
from .public import HostArray, HostDType, Mode, ShapeLike, Store
from .resource import Resource
from .transferring import see_through
from .view import View

if TYPE_CHECKING:
    from .tensor import Tensor

OutT = TypeVar("OutT", bound=ArrayLike | Store)


class Array(Resource):
    """Elements in a context's memory: the base of `Tensor`, `Image` and `Region`."""

    __slots__ = ("_base", "_view")

    def __init__(self, view: View, base: Array | None = None) -> None:
        self._runtime = view.runtime
        self._life = view.life
        self._view = view
        self._base = base  # A view keeps its tensor reachable.

    @property
    def shape(self) -> Shape:
        """The length of each axis, in NumPy's order."""
        return self._view.layout.shape

    @property
    def dtype(self) -> HostDType:
        """The type of its elements, in native byte order."""
        return self._view.layout.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.layout.nbytes // self._view.layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements."""
        return self._view.layout.nbytes

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._view.layout.shape)

    @property
    def strides(self) -> Shape:
        """How many bytes apart neighbours are along each axis, as in NumPy."""
        return self._view.layout.strides

    @property
    def is_readonly(self) -> bool:
        """Whether it is, or is a part of, a view from `Tensor.readonly`."""
        if self._runtime.recorders and (recorder := interceptor_of(self._runtime)):
            recorder.note_readonly(self._view)
        return self._view.readonly

    @property
    def region(self) -> _Regions:
        """Index this, as in ``t.region[10:20, ::2]``, for a `Region`."""
        return _Regions(self)

    def overlaps(self, other: Array) -> bool:
        """Whether the two are, or are parts of, the same tensor, and have a byte in common."""
        if not isinstance(other, Array):
            raise InvalidArgumentError(
                f"overlaps takes a tensor or a region, not {type_name(other)}"
            )
        if self._runtime.recorders and (recorder := interceptor_of(self._runtime)):
            return recorder.overlaps(self._view, other._view)
        return self._view.overlaps(other._view)

    @overload
    async def read(self, out: None = None) -> HostArray: ...

    @overload
    async def read(self, out: OutT) -> OutT: ...

    @atomic
    async def read(self, out: ArrayLike | Store | None = None) -> ArrayLike | Store:
        """Return the contents as a new array, which is yours to keep, or put them in ``out``.

        ``out`` is a writable array that shows its memory, such as NumPy's or torch's, or else a
        whole h5py or zarr array, which is written on a thread. It may have any layout or byte
        order, and any dtype that the values fit. A slice of an h5py or zarr array is a new NumPy
        array, so reading into that does not change the file.

        Cancellation: ``out`` is not touched after the call has raised. A read that is writing it
        is finished first.
        """
        view, runtime = self._view, self._runtime
        use = view.use(runtime, READ)
        if runtime.recorders and (recorder := interceptor_of(runtime)):
            await runtime.loop.pause()
            return recorder.read(view, out)
        layout = view.layout
        if out is None:
            array = runtime.host.empty(layout)
            transfer = Transfer(runtime.transfers, "read", view, (use,), array, False)
            transfer.is_ours = True
        elif _is_just_right(out, layout) and out.flags.carray:  # It is contiguous and writable.
            transfer = Transfer(runtime.transfers, "read", view, (use,), array := out, False)
        elif is_store(out):
            await runtime.loop.check_cancelled()
            await runtime.waiter.wait_or_withdraw(place_on(view, _StoreRead(view, use, out)))
            return out
        else:
            unlocked = runtime.input_copies.unlocked(out) if isinstance(out, np.ndarray) else out
            array = writable_memory(unlocked, "out", "an h5py or zarr array, or ")
            transfer = view.transfer("read", (use,), array, False)
            transfer.checked = check_out(view, array)
        await runtime.loop.check_cancelled()
        await see_through(runtime, transfer, view.life.owner)
        if out is None:
            return array
        if runtime.input_copies:  # It may be a stream's copy of the caller's array.
            await runtime.input_copies.pass_on(array)
        return out

    @atomic
    async def write(self, array: ArrayLike) -> None:
        """Replace the contents with ``array``, which may have any layout or byte order.

        Another shape is refused, and so is a cast that is not ``same_kind`` or does not fit.
        A lazy array, such as an HDF5 dataset, is read on a thread.

        Cancellation: all or nothing. A write that has not begun is withdrawn; one that has is
        finished first. ``array`` is not touched after the call has returned or raised.
        """
        view, runtime = self._view, self._runtime
        use = view.use(runtime, REPLACE)
        if runtime.recorders and (recorder := interceptor_of(runtime)):
            return await recorder.write(view, array)
        if _is_just_right(array, view.layout):
            transfer = Transfer(runtime.transfers, "write", view, (use,), array, True)
        elif is_lazy(array):
            await runtime.loop.check_cancelled()
            command = place_on(view, _LazyWrite(view, use, array))
            return await runtime.waiter.wait_or_withdraw(command, must_report=True)
        else:
            move = checked_write(view, array)
            transfer = view.transfer("write", (use,), move.array, True)
            transfer.checked = move.checked
        await runtime.loop.check_cancelled()
        await see_through(runtime, transfer, view.life.owner)

    def map(self, mode: Mode = "rw") -> HostMap:
        """Show the contents as a NumPy array: ``async with t.map("r") as array``.

        ``mode`` is ``"r"``, ``"w"`` or ``"rw"``; each starts with the current contents. Nothing is
        copied where host and device share memory. Commands that conflict with the map are held
        until it ends. Afterwards the array is read-only and its contents are unspecified.
        ``array = await t.map(mode)`` with `unmap` is the unscoped form.

        Cancellation: a map that has not returned its array leaves no trace. A writable one is
        written back however its block ends.
        """
        return HostMap(self._view, mode, self)

    @atomic
    async def unmap(self, array: HostArray) -> None:
        """End a map that ``await map()`` began.

        Cancellation: it always writes back, and leaves the cancellation to the next call.
        """
        life = self._life
        self._runtime.check_thread()
        if not isinstance(access := life.maps.get(id(array)), HostMap):
            self._runtime.check_open(life)
            raise InvalidArgumentError(
                f"that is not an open map of {life.label}: pass the very array that map() gave"
            )
        await access.close()

    def _root(self) -> Array:
        return self if self._base is None else self._base

    def _like(self, view: View) -> Tensor:
        """Return a view of it as a tensor, which this module cannot import. An image has none."""
        raise InvalidArgumentError("a region of an image is in no tensor: copyto() one first")

    def _details(self) -> tuple[str, ...]:
        return (f"shape={self.shape}", f"dtype={self.dtype}")

    def __bool__(self) -> bool:
        raise self._not_on_the_host("has no truth value", "; to test for None, use `is`")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (numbers.Number, np.generic, np.ndarray, list, tuple)):
            raise self._not_on_the_host("cannot be compared with values")
        if isinstance(other, Array):
            self._note_identity()
        return self is other or NotImplemented

    def __hash__(self) -> int:
        self._note_identity()
        return object.__hash__(self)

    def _note_identity(self) -> None:
        if self._runtime.recorders and (recorder := interceptor_of(self._runtime)):
            recorder.note_identity(self._view)

    def _not_on_the_host(self, problem: str, more: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._life.label} {problem}, since its contents are not on the host: "
            f"await read() first{more}"
        )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidArgumentError(
            f"{self._life.label} is not a host array: await read() or map() gives one, "
            "and copyto() copies on the device"
        )


class Region(Array):
    """Any slices of a tensor, or a rectangle of an image. It shares their refcount and lifetime.

    It can be read, written, mapped, filled, copied, and given to host tasks and to ``ops``. A
    kernel takes its `span`. For ordering it counts as every byte from its lowest to its highest.
    """

    __slots__ = ()

    @property
    def T(self) -> Region:
        """The same elements with the axes reversed."""
        layout = self._view.layout
        return _region(self, layout.transposed(range(len(layout.shape))[::-1]))

    def transpose(self, *axes: ShapeLike) -> Region:
        """Return the same elements with the axes in that order, or else reversed."""
        if not axes:
            return self.T
        order = as_ints(axes[0] if len(axes) == 1 else axes, "axes", minimum=-self.ndim)
        order = tuple([axis + self.ndim * (axis < 0) for axis in order])
        if sorted(order) != list(range(self.ndim)):
            raise InvalidArgumentError(f"{axes} is no order of the axes of shape {self.shape}")
        return _region(self, self._view.layout.transposed(order))

    def span(self) -> tuple[Tensor, int]:
        """Return a flat tensor that has all its elements, and the index in it of the first.

        With `strides`, a kernel can find any other. The tensor starts where it needs no copy.
        """
        view, layout = self._view, self._view.layout
        itemsize, start = layout.dtype.itemsize, layout.offset
        if layout.nbytes and not (gap := start % view.runtime.alignment) % itemsize:
            start -= gap
        flat = Layout(((layout.end - start) // itemsize,), layout.dtype, start)
        return self._root()._like(view.derive(flat)), (layout.first - start) // itemsize


class _Regions:
    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: object) -> Region:
        view = self._array._view
        view.runtime.check_open(view.life)
        return _region(self._array, view.layout.select(key))


def _region(array: Array, layout: Layout) -> Region:
    view = array._view
    if (row := view.storage.memory.row) is not None and layout.nbytes:
        box = next(layout.boxes(row)) if layout.is_ordered else None
        if box is None or any(stride not in view.layout.strides for _, stride in box.repeats):
            raise InvalidArgumentError(
                "a region of an image takes no steps, and is not transposed: copyto() the image to "
                "a tensor, whose regions take any slices and go into ops"
            )
        if box.width % view.storage.memory.pixel or any(step < row for _, step in box.repeats):
            raise InvalidArgumentError("a region of an image must take all of its channels")
    return Region(view.derive(layout), array._root())


def view_of(value: object, what: str = "it") -> View:
    """Return what is behind a tensor, an image or a region, and refuse anything else."""
    if not isinstance(value, Array):
        raise InvalidArgumentError(
            f"{what} must be a tensor, an image or a region, not {with_upload_hint(value)}"
        )
    return value._view


# This is `view_of` for what is known to be an array.
view_behind: Callable[[Array], View] = attrgetter("_view")


def place_on(view: View, action: Action) -> Command:
    """Place a command that belongs to no queue, for the caller to wait for."""
    return view.runtime.dispatcher.hold(Command(action, view.life.owner))


def _is_just_right(value: object, layout: Layout) -> TypeGuard[NDArray]:
    """Whether it is an array that needs no conversion, and so no further check."""
    return type(value) is np.ndarray and value.shape == layout.shape and value.dtype == layout.dtype


def _same_shape(view: View, value: object, what: str) -> NDArray:
    array = as_array(value)
    if array.shape != view.layout.shape:
        raise _other_shape(view, array.shape, what)
    return array


def _other_shape(view: View, shape: Shape, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} has shape {shape}, but {view.life.label} has shape {view.layout.shape}"
    )


def check_out(view: View, out: NDArray) -> bool:
    """Check the shape and dtype of what is read into. Say whether the values must be checked."""
    return cast_may_overflow(view.layout.dtype, _same_shape(view, out, "out").dtype)


def checked_write(view: View, array: object) -> Move:
    """Check what is to be written. The values of a large array are left for a thread to check."""
    source, dtype = _same_shape(view, array, "the array"), view.layout.dtype
    if source.dtype == dtype:
        return Move(view.storage, view.layout, source, True)
    # Python's ints have no signedness of their own, so a list of them goes by value.
    by_value = isinstance(array, (int, list, tuple)) and source.dtype.kind == "i"
    checked = source.size > 0 and (
        (by_value and dtype.kind == "u") or cast_may_overflow(source.dtype, dtype)
    )
    if checked and source.nbytes <= INLINE:
        check_fit(source, dtype)
        checked = False
    (move := view.move(source, up=True)).checked = checked
    return move


class _LazyWrite(Action):
    """Reads a lazy array on a thread, in the write's turn, and writes it."""

    works_on_host = True

    def __init__(self, view: View, use: Use, array: object) -> None:
        super().__init__(f"write of {view.life.label}", (use,), view.lives)
        self._view = view
        self._array = array

    def begin(self) -> Step:
        return Job(self._view.runtime.host_tasks, self._write)

    def _write(self) -> None:
        try:
            move = checked_write(self._view, self._array)
        except Exception as error:
            raise Refusal(error) from None
        self._view.runtime.transfers.moves.run(move)


class _StoreRead(Action):
    """Reads the elements on a thread, in the read's turn, and assigns them to a store.

    A fault of the store is the caller's alone. It is a `Refusal`, so it fails no other call.
    """

    works_on_host = True

    def __init__(self, view: View, use: Use, out: Store) -> None:
        super().__init__(f"read of {view.life.label}", (use,), view.lives)
        self._view = view
        self._out = out

    @property
    def flow(self) -> Flow:
        return Flow(shown=[self._view])

    def begin(self) -> Step:
        return Job(self._view.runtime.host_tasks, self._read)

    def _read(self) -> None:
        view = self._view
        try:
            shape, dtype = writable_form(self._out)
            if shape != view.layout.shape:
                raise _other_shape(view, shape, "out")
            # The array has the store's dtype, since h5py's own casts clip values in silence.
            move = view.move(np.empty(shape, dtype), up=False)
            move.checked = check_out(view, move.array)
        except Exception as error:
            raise Refusal(error) from None
        view.runtime.transfers.moves.run(move)
        try:
            self._out[...] = move.array
        except Exception as error:
            raise Refusal(error) from None
