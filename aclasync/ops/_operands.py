"""What a call was given: the checks of its operands, and their shapes and strides as numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .. import InvalidArgumentError, Region, Tensor
from ._geometry import Axis, broadcast_strides, contiguous_strides
from ._text import Text
from ._types import AxisIndex, DType, Index, Shape, Signature, c_type

Strided: TypeAlias = Tensor | Region
AxisLike: TypeAlias = int | Sequence[int] | None


class Form(NamedTuple):
    """All that the kernels and their geometry depend on of one operand."""

    name: str
    kind: DType | type
    """A tensor's dtype, or else the operand's class."""
    shape: Shape | None = None
    strides: Shape | None = None
    """In elements. A tensor, which is contiguous, has none. An index has its axis here, if any."""
    first: int = 0


Forms: TypeAlias = tuple[Form, ...]


def inspect(operands: Mapping[str, Any]) -> tuple[Forms, dict[str, Any]]:
    """Return the forms, and what a kernel gets for each operand. This is on every call's path."""
    forms: list[Any] = []
    arguments = dict(operands)
    for name, value in operands.items():
        if isinstance(value, Tensor):
            forms.append((name, value.dtype, value.shape))
        elif isinstance(value, Region):
            arguments[name], first = value.span()
            dtype = value.dtype
            strides = tuple([stride // dtype.itemsize for stride in value.strides])
            forms.append((name, dtype, value.shape, strides, first))
        elif type(value) is AxisIndex:
            forms.append((name, AxisIndex, None, (value.axis,)))
        else:
            # Unlike type(), this gives the class of the number behind a recording's stand-in.
            kind = value.__class__
            forms.append(
                (name, value.dtype.type if kind is np.ndarray and not value.shape else kind)
            )
    return tuple(forms), arguments


def as_forms(plain: Sequence[Any]) -> Forms:
    """`inspect` makes plain tuples, which are quicker to make and are equal to these."""
    return tuple([Form(*each) for each in plain])


def signature_of(forms: Forms) -> Signature:
    return tuple([(f.name, f.kind, None if f.shape is None else bool(f.shape)) for f in forms])


def common_shape(forms: Forms, text: str | None = None) -> Shape:
    """Broadcast as NumPy does. An error points into ``text``, if there is one."""
    tensors = [form for form in forms if form.shape is not None]
    for n, form in enumerate(tensors):
        for other in tensors[:n]:
            try:
                np.broadcast_shapes(form.shape or (), other.shape or ())
            except ValueError:
                reason = (
                    f"{form.name} has shape {form.shape}, but {other.name} has {other.shape}, and "
                    "those do not broadcast to one shape"
                )
                raise refusal(reason, text, forms, form.name) from None
    return np.broadcast_shapes(*[form.shape or () for form in tensors])


def refusal(reason: str, text: str | None, forms: Forms, name: str) -> Exception:
    if text is None:
        return InvalidArgumentError(reason)
    shown = Text("text", text, dict.fromkeys([form.name for form in forms]))
    return shown.error(reason, shown.find(name))


def axes_of(forms: Forms, shape: Shape) -> list[Axis]:
    strides = [_strides_of(form, shape) for form in forms]
    return [Axis(length, tuple([each[n] for each in strides])) for n, length in enumerate(shape)]


def _strides_of(form: Form, shape: Shape) -> Shape:
    if form.shape is not None:
        return broadcast_strides(form.shape, form.strides or contiguous_strides(form.shape), shape)
    if form.kind is AxisIndex and form.strides is not None:
        if not -len(shape) <= (axis := form.strides[0]) < len(shape):
            raise InvalidArgumentError(
                f"{form.name} is a place on axis {axis}, but the shape is {shape}"
            )
        return tuple([int(n == axis % len(shape)) for n in range(len(shape))])
    return contiguous_strides(shape) if form.kind is Index else (0,) * len(shape)


def as_axes(axis: AxisLike) -> Shape | None:
    if axis is None:
        return None
    try:
        numbers = axis if isinstance(axis, (tuple, list)) else (axis,)
        if bool in map(type, numbers):
            raise TypeError
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise InvalidArgumentError(
            f"axis must be an integer, a tuple of those or None, not {axis!r}"
        ) from None


def as_axis(axis: int | None) -> Shape | None:
    """The same for a call that takes no tuple."""
    if isinstance(axis, (tuple, list)):
        raise InvalidArgumentError(f"axis must be an integer or None, not {axis!r}")
    return as_axes(axis)


def chosen_axes(axes: Shape | None, shape: Shape) -> Shape:
    """Return the axes that are reduced, each counted from the first."""
    for axis in axes or ():
        if not -len(shape) <= axis < len(shape):
            raise InvalidArgumentError(f"axis {axis} is out of range for shape {shape}")
    chosen = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
    if len(set(chosen)) < len(chosen):
        raise InvalidArgumentError(f"axis={axes} names an axis of shape {shape} twice")
    return tuple(sorted(chosen))


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InvalidArgumentError(f"ops takes OpenCL C as a str, not {type(text).__name__}")


def dtype_of(tensor: object) -> DType:
    if not isinstance(tensor, (Tensor, Region)):
        raise InvalidArgumentError(f"ops needs a tensor here, not {tensor.__class__.__name__}")
    return _supported(tensor.dtype)


@functools.cache
def _supported(dtype: DType) -> DType:
    c_type(dtype)
    return dtype


def as_dtype(dtype: DTypeLike | None) -> DType:
    if dtype is None:
        raise InvalidArgumentError("dtype is None: name one, such as np.float32")
    try:
        result: DType = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{dtype!r} is not a dtype: {error}") from None
    return _supported(result if result.isnative else result.newbyteorder("="))


def check_writable(name: str, output: Strided) -> None:
    """A launch would take such a view for an input, and let the kernel write it out of order."""
    if output.is_readonly:
        raise InvalidArgumentError(f"the output {name} cannot be written: it is a readonly() view")


def check_overlaps(
    name: str, output: Strided, operands: Mapping[str, object], outputs: Sequence[str] | None
) -> None:
    """Refuse an output if the result would depend on the order in which the elements are done.

    With no ``outputs`` it may overlap nothing, not even element for element.
    """
    for other, tensor in operands.items():
        if other == name or not (isinstance(tensor, (Tensor, Region)) and output.overlaps(tensor)):
            continue
        shapes = f"of shapes {output.shape} and {tensor.shape}"
        if outputs is not None and other in outputs:
            raise InvalidArgumentError(f"the outputs {name} and {other} overlap: they are {shapes}")
        if outputs is None or not (tensor is output or _coincide(tensor, output)):
            how = "" if outputs is None else ", but not element for element"
            raise InvalidArgumentError(
                f"the output {name} overlaps {other}{how}: they are {shapes}. Copy {other} first, "
                "as astype() does"
            )


def _coincide(one: Strided, other: Strided) -> bool:
    steps = [broadcast_strides(each.shape, each.strides, other.shape) for each in (one, other)]
    if (one.dtype.itemsize, steps[0]) != (other.dtype.itemsize, steps[1]):
        return False
    bytes_ = []
    for each in (one, other):
        flat, first = each.region[...].span()
        bytes_.append(flat[first : first + 1].view(np.uint8)[:1])
    return bytes_[0].overlaps(bytes_[1])
