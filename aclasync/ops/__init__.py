"""Fused elementwise kernels and reductions, made from a line of C with NumPy's arithmetic.

The calls are ordered and recorded like launches, and read nothing back. Each can be cancelled, and
one that is cancelled has written nothing and leaves no tensor behind. A kernel is built at its
first use in a scope, and closes with that scope. Only aclasync's public API is used here.

A text is parsed by ``_text``, made into plain C by ``_translate``, and put in a kernel by
``_source``. A later call with the same text and dtypes does none of that.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
import textwrap
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, TypeVarTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl
import sniffio
import trio
from numpy.typing import DTypeLike, NDArray

from .. import BuildError, Event, InvalidArgumentError, Kernel, Scope, Tensor
from . import _source, _translate
from ._arithmetic import fits
from ._source import Device, Source
from ._text import Text
from ._types import AxisIndex, DType, Index, Operand, Signature, c_type, value_type, widened

__all__ = ["astype", "dot", "elementwise", "index", "max", "min", "reduce", "sum"]

Number: TypeAlias = float | np.number | np.bool_ | NDArray[np.number | np.bool_]
_Shape: TypeAlias = tuple[int, ...]
_Key = TypeVarTuple("_Key")


class _Plan(NamedTuple):
    """A kernel, and how to launch it."""

    kernel: Kernel
    group: int
    tile: int  # This many elements go to each work-group.
    names: Sequence[str]  # These operands are the kernel's first arguments.
    source: Source


class _Reduction(NamedTuple):
    term: str
    combine: str
    neutral: Number | complex
    dtype: DType


_plans: WeakKeyDictionary[Scope, dict[object, _Plan]] = WeakKeyDictionary()
_TURN = 200e-6  # seconds
_turn_ends = 0.0


def index(axis: int | None = None) -> Index:
    """Return an int64 operand that is each element's flat index, or its place on ``axis``."""
    if axis is None:
        return Index()
    try:
        return AxisIndex(operator.index(axis))
    except TypeError:
        raise InvalidArgumentError(f"axis must be an integer or None, not {axis!r}") from None


async def elementwise(
    scope: Scope, statements: str, /, **operands: Tensor | Number | Index
) -> Event:
    """Run ``statements``, such as ``"y = a * x + y"``, for each element, as one kernel.

    The tensors have one shape, or are 0-d. Those that are assigned to are the outputs. An output
    may be an input too, but may not overlap one in any other way.
    """
    _check_text(statements)
    signature, shape = _inspect(operands, statements)
    key = (statements, signature)
    if (plan := _find(scope, key)) is None:
        _refuse_complex(signature)
        plan = await _build(scope, _write_elementwise, key)
    await _checkpoint()
    for name in plan.source.outputs:
        _check_overlaps(name, operands, plan.source.outputs)
    size = math.prod(shape)
    return _launch(scope, plan, -(-size // plan.tile), operands, shape, size)


async def astype(scope: Scope, x: Tensor, dtype: DTypeLike) -> Tensor:
    """Return a new tensor of ``scope`` with the elements of ``x``, converted as NumPy does."""
    key = (_dtype_of(x), target := _as_dtype(dtype))
    plan = _find(scope, key) or await _build(scope, _write_astype, key)
    y = await scope.empty(x.shape, target)
    try:
        _launch(scope, plan, -(-x.size // plan.tile), {"x": x, "y": y}, x.shape, x.size)
    except BaseException:
        y.close_soon()
        raise
    return y


async def reduce(
    scope: Scope,
    term: str,
    combine: str,
    neutral: Number,
    dtype: DTypeLike,
    /,
    *,
    out: Tensor | None = None,
    **operands: Tensor | Number | Index,
) -> Tensor:
    """Compute the expression ``term`` for each element, and reduce those to one ``dtype``.

    ``combine`` is an expression of ``a`` and ``b`` that is associative and commutative, and for
    which ``neutral`` changes nothing. The result is a new 0-d tensor of ``scope``, or ``out``.
    """
    _check_text(term)
    _check_text(combine)
    signature, shape = _inspect(operands, term)
    reduction = _Reduction(term, combine, neutral, _as_dtype(dtype))
    _refuse_complex((*signature, ("the result", reduction.dtype, False)))
    if all(has_axes is None for _, _, has_axes in signature):
        raise InvalidArgumentError(f"reduce needs a tensor among the operands of {term!r}")
    return await _reduce(scope, reduction, signature, operands, shape, out)


async def sum(scope: Scope, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the sum of all elements, as a new 0-d tensor of ``scope`` or in ``out``.

    It is as accurate as NumPy's pairwise sum, and the same from run to run on one device.
    """
    dtype = _dtype_of(x)
    return await _reduce(scope, _sum(dtype), (("x", dtype, True),), {"x": x}, x.shape, out)


async def dot(scope: Scope, x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return ``np.dot(x.ravel(), y.ravel())`` for two tensors of one shape, as `sum` does."""
    first, second = _dtype_of(x), _dtype_of(y)
    if x.shape != y.shape:
        raise InvalidArgumentError(f"dot takes tensors of one shape, not {x.shape} and {y.shape}")
    signature = (("x", first, True), ("y", second, True))
    return await _reduce(scope, _dot(first, second), signature, {"x": x, "y": y}, x.shape, out)


async def min(scope: Scope, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the least element, or NaN if there is one, as `sum` does. ``x`` may not be empty."""
    reduction = _extreme(_dtype_of(x), "min", not x.size)
    return await _reduce(scope, reduction, (("x", x.dtype, True),), {"x": x}, x.shape, out)


async def max(scope: Scope, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the largest element, or NaN if there is one, as `sum` does. ``x`` may not be empty."""
    reduction = _extreme(_dtype_of(x), "max", not x.size)
    return await _reduce(scope, reduction, (("x", x.dtype, True),), {"x": x}, x.shape, out)


# The reductions


def _adding(term: str, dtype: DType) -> _Reduction:
    return _Reduction(term, "a + b", 0j if dtype.kind == "c" else 0, dtype)


@functools.cache
def _sum(dtype: DType) -> _Reduction:
    return _adding("x", np.zeros(0, dtype).sum().dtype)


@functools.cache
def _dot(first: DType, second: DType) -> _Reduction:
    dtype = np.result_type(first, second)
    work = np.dtype(np.uint64) if dtype.kind in "biu" else dtype
    x, y = _converted("x", first, work), _converted("y", second, work)
    if dtype.kind != "c":
        return _adding(f"{x} * {y}", dtype)
    parts = f"{x}.x * {y}.x - {x}.y * {y}.y, {x}.x * {y}.y + {x}.y * {y}.x"
    return _adding(f"({c_type(dtype)})({parts})", dtype)


@functools.cache
def _extreme(dtype: DType, name: str, is_empty: bool) -> _Reduction:
    if is_empty or dtype.kind == "c":
        what = "an empty tensor" if is_empty else "complex numbers"
        raise InvalidArgumentError(f"there is no {name} of {what}")
    low: float
    high: float
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype.char).min, np.iinfo(dtype.char).max
    else:
        low, high = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return _Reduction("x", f"{name}(a, b)", high if name == "min" else low, dtype)


async def _reduce(
    scope: Scope,
    reduction: _Reduction,
    signature: Signature,
    operands: Mapping[str, object],
    shape: _Shape,
    out: Tensor | None,
) -> Tensor:
    """Reduce with one work-group if that is enough, and otherwise reduce the groups' results."""
    term, combine, neutral, dtype = reduction
    if out is not None and (_dtype_of(out) != dtype or out.shape):
        raise InvalidArgumentError(
            f"out must be a 0-d tensor of {dtype}, not of shape {out.shape} and {out.dtype}"
        )
    key = (term, combine, dtype, signature)
    plan = _find(scope, key) or await _build(scope, _write_reduce, key)
    if (size := math.prod(shape)) > plan.tile:
        key = (term, combine, carried := widened(dtype), signature)
        plan = _find(scope, key) or await _build(scope, _write_reduce, key)
        groups = -(-size // plan.tile)
        parts = await scope.empty(groups, carried)
        try:
            _launch(scope, plan, groups, operands, shape, parts, neutral, size)
            rest = _Reduction("x", combine, neutral, dtype)
            signature = (("x", carried, True),)
            return await _reduce(scope, rest, signature, {"x": parts}, (groups,), out)
        finally:
            parts.close_soon()
    if out is not None:
        await _checkpoint()
    result = await scope.empty((), dtype) if out is None else out
    try:
        _launch(scope, plan, 1, operands, shape, result, neutral, size)
    except BaseException:
        if out is None:
            result.close_soon()
        raise
    return result


# Checks


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InvalidArgumentError(f"ops takes OpenCL C as a str, not {type(text).__name__}")


def _dtype_of(tensor: object) -> DType:
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"ops needs a tensor here, not {tensor.__class__.__name__}")
    c_type(dtype := tensor.dtype)
    return dtype


def _as_dtype(dtype: DTypeLike | None) -> DType:
    if dtype is None:
        raise InvalidArgumentError("dtype is None: name one, such as np.float32")
    try:
        result: DType = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{dtype!r} is not a dtype: {error}") from None
    c_type(result := result if result.isnative else result.newbyteorder("="))
    return result


def _inspect(operands: Mapping[str, Any], text: str) -> tuple[Signature, _Shape]:
    """Return all that the kernel depends on, and the shape of the elements."""
    signature: list[Operand] = []
    common: _Shape = ()
    for name, value in operands.items():
        if not isinstance(value, Tensor):
            # Unlike type(), this gives the class of the number behind a recording's stand-in.
            kind = value.__class__
            if kind is np.ndarray and not value.shape:
                kind = value.dtype.type
            signature.append((name, kind, None))
            continue
        shape = value.shape
        signature.append((name, value.dtype, shape != ()))
        if not common:
            common, first = shape, name
        elif shape and shape != common:
            shown = Text("text", text, operands)
            raise shown.error(
                f"{name} has shape {shape}, but {first} has {common}; tensors must have one shape "
                "or be 0-d",
                shown.find(name),
            )
    return tuple(signature), common


def _refuse_complex(signature: Signature) -> None:
    for name, kind, _ in signature:
        if issubclass(kind if isinstance(kind, type) else kind.type, np.complexfloating | complex):
            raise InvalidArgumentError(
                f"{name} is complex, and OpenCL C has no complex arithmetic: only sum, dot and "
                "astype take such numbers; tensor.view() gives their parts as floats"
            )


def _check_overlaps(name: str, operands: Mapping[str, object], outputs: Sequence[str]) -> None:
    """Refuse an output if the result would depend on the order in which the elements are done."""
    output = operands[name]
    assert isinstance(output, Tensor)
    for other, tensor in operands.items():
        if other == name or not (isinstance(tensor, Tensor) and output.overlaps(tensor)):
            continue
        if other in outputs:
            raise InvalidArgumentError(f"the outputs {name} and {other} overlap")
        if not (tensor is output or _coincide(tensor, output)):
            raise InvalidArgumentError(
                f"the output {name} overlaps {other}, but not element for element: copy {other} "
                "first, as astype() does"
            )


def _coincide(one: Tensor, other: Tensor) -> bool:
    starts = [tensor.reshape(-1).view(np.uint8)[:1] for tensor in (one, other)]
    return (one.size, one.nbytes) == (other.size, other.nbytes) and starts[0].overlaps(starts[1])


# Writing, building and launching


def _write_elementwise(device: Device, statements: str, signature: Signature) -> Source:
    function = _translate.statements(statements, signature, device.has_doubles)
    return _source.elementwise(device, function, signature)


def _write_astype(device: Device, source: DType, target: DType) -> Source:
    signature = (("x", source, True), ("y", target, True))
    return _write_elementwise(device, f"y = {_converted('x', source, target)}", signature)


def _converted(name: str, source: DType, target: DType) -> str:
    """Return a text that converts an operand as ``astype`` does. Complex numbers are vectors."""
    kind = value_type(target)
    if target.kind == "c":
        return f"convert_{kind}({name})" if source.kind == "c" else f"(({kind})({name}, 0))"
    if source.kind == "c":
        name = f"({name}.x != 0 || {name}.y != 0)" if target.kind == "b" else f"{name}.x"
    return name if target == np.float16 else f"({kind}){name}"  # Only the store rounds a double.


def _write_reduce(
    device: Device, term: str, combine: str, dtype: DType, signature: Signature
) -> Source:
    carried = widened(dtype)
    pair = (("a", carried, True), ("b", carried, True))
    first = _translate.expression("term", term, signature, carried, device.has_doubles)
    second = _translate.expression("combination", combine, pair, carried, device.has_doubles)
    return _source.reduce(device, first, second, dtype, signature)


def _find(scope: Scope, key: object) -> _Plan | None:
    if not isinstance(scope, Scope):
        raise InvalidArgumentError(f"ops takes a scope first, not {type(scope).__name__}")
    plans = _plans.get(scope)
    return None if plans is None else plans.get(key)


async def _build(
    scope: Scope, write: Callable[[Device, *_Key], Source], key: tuple[*_Key]
) -> _Plan:
    """Build the source that ``write`` gives for ``key``, and keep it until the scope closes."""
    source = _written(write, _describe(scope.cl_device), *key)
    try:
        program = await scope.build(source.code)
    except BuildError as error:
        texts = "\n".join(textwrap.indent(part, "    ") for part in key if isinstance(part, str))
        raise BuildError(f"cannot compile:\n{texts}\n{error.log}", error.log) from None
    (kernel,) = program.kernels.values()
    group = builtins.min(source.group, 1 << kernel.max_work_group_size.bit_length() - 1)
    if scope not in _plans:
        # A kernel may lead back to its scope, and the entry would then keep itself alive.
        scope.on_close(_plans.setdefault(scope, {}).clear)
    names = [argument.name for argument in source.arguments]
    plan = _Plan(kernel, group, group * source.each, names, source)
    kept = _plans[scope].setdefault(key, plan)
    if kept is not plan:  # Another task has built the same meanwhile.
        program.close_soon()
    return kept


@functools.lru_cache(maxsize=512)
def _written(write: Callable[..., Source], device: Device, *key: object) -> Source:
    """Short-lived scopes each build their own kernel, but need not each parse the text."""
    return write(device, *key)


def _describe(device: cl.Device) -> Device:
    return Device(bool(device.type & cl.device_type.CPU), "cl_khr_fp64" in device.extensions)


def _launch(
    scope: Scope, plan: _Plan, groups: int, operands: Mapping[str, Any], shape: _Shape, *own: object
) -> Event:
    """Launch a plan's kernel on ``operands``. ``own`` are the arguments that follow theirs."""
    kernel, group, _, names, source = plan
    args = [operands[name] for name in names]
    for name in source.axes:
        args += _extent(name, operands[name].axis, shape)
    try:
        return scope.launch(kernel, *args, *own, global_size=groups * group, local_size=group)
    except InvalidArgumentError as error:
        for name, _, dtype in source.arguments:
            number = operands[name]
            if type(number) is int and dtype.kind in "iu" and not fits(number, dtype):
                raise InvalidArgumentError(
                    f"{error}; a Python int takes the type of what it meets, so pass {name} as an "
                    "np.int64, an np.uint64 or a float"
                ) from None
        raise


def _extent(name: str, axis: int, shape: _Shape) -> tuple[int, int]:
    """Return the stride and the length of an axis, in elements."""
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(f"{name} is a place on axis {axis}, but the shape is {shape}")
    return math.prod(shape[axis:][1:]), shape[axis]


def _checkpoint() -> Awaitable[None]:
    """Be a point of cancellation, and yield once in a turn, as the calls of a scope do."""
    global _turn_ends
    lowlevel: Any = trio.lowlevel
    if sniffio.current_async_library() != "trio":
        import anyio.lowlevel as lowlevel  # Only programs on asyncio need to have it.
    if (now := perf_counter()) < _turn_ends:
        return cast("Awaitable[None]", lowlevel.checkpoint_if_cancelled())
    _turn_ends = now + _TURN
    return cast("Awaitable[None]", lowlevel.checkpoint())
