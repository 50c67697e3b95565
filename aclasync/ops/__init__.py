"""Fused elementwise kernels, reductions and scans, made from a line of C with NumPy's arithmetic.

The calls are ordered and recorded like launches, and read nothing back. Each can be cancelled, and
one that is cancelled has written nothing and leaves no tensor behind. A kernel is built at its
first use in a scope, and closes with that scope. Only aclasync's public API is used here.

A text is parsed by ``_text``, made into plain C by ``_translate``, and put in a kernel by
``_source``, which finds its operands by their ``_geometry``. ``_mapping`` and ``_rows`` plan the
launches. A later call with the same text, dtypes and shapes does none of that.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import Event, InvalidArgumentError, Scope, Tensor
from . import _complex, _folds, _mapping, _reducing
from ._folds import Reduction
from ._kernels import checkpoint, shelf_of
from ._operands import (
    AxisLike,
    Strided,
    as_axes,
    as_axis,
    as_dtype,
    as_forms,
    check_overlaps,
    check_text,
    check_writable,
    dtype_of,
    inspect,
)
from ._types import AxisIndex, Index

__all__ = [
    "argmax",
    "argmin",
    "astype",
    "compress",
    "cumsum",
    "dot",
    "elementwise",
    "index",
    "max",
    "min",
    "reduce",
    "sum",
]

Number: TypeAlias = complex | np.number | np.bool_ | NDArray[np.number | np.bool_]


def index(axis: int | None = None) -> Index:
    """Return an int64 operand that is each element's flat index, or its place on ``axis``."""
    return Index() if (axes := as_axis(axis)) is None else AxisIndex(*axes)


async def elementwise(
    scope: Scope, statements: str, /, **operands: Strided | Number | Index
) -> Event:
    """Run ``statements``, such as ``"y = a * x + y"``, for each element, as one kernel.

    Tensors and regions broadcast as in NumPy. Those that are assigned to are the outputs, and have
    the whole shape. An output may be an input too, but may not overlap one in any other way.
    """
    check_text(statements)
    shelf, (forms, arguments) = shelf_of(scope), inspect(operands)
    if (plan := shelf.plans.get(key := (statements, forms))) is None:
        plan = await shelf.plan(key, _mapping.plan, statements, as_forms(forms))
    await checkpoint()
    for name in plan.outputs:
        check_writable(name, operands[name])  # type: ignore[arg-type]
        check_overlaps(name, operands[name], operands, plan.outputs)  # type: ignore[arg-type]
    event: Event = plan.launch.run(shelf, arguments)
    return event


async def astype(scope: Scope, x: Strided, dtype: DTypeLike) -> Tensor:
    """Return a new tensor of ``scope`` with the elements of ``x``, converted as NumPy does."""
    source, target = dtype_of(x), as_dtype(dtype)
    shelf, (forms, arguments) = shelf_of(scope), inspect({"x": x})
    if (plan := shelf.plans.get(key := (target, forms))) is None:
        text = f"y = {_complex.converted('x', source, target)}"
        both = as_forms([*forms, ("y", target, x.shape)])
        plan = await shelf.plan(key, _mapping.plan, text, both)
    arguments["y"] = y = await scope.empty(x.shape, target)
    try:
        plan.launch.run(shelf, arguments)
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
    axis: AxisLike = None,
    keepdims: bool = False,
    out: Strided | None = None,
    **operands: Strided | Number | Index,
) -> Tensor:
    """Compute the expression ``term`` for each element, and reduce those along ``axis``, as `sum`.

    ``combine`` is an expression of ``a`` and ``b`` that is associative and commutative, and for
    which ``neutral`` changes nothing. The result has that ``dtype``.
    """
    check_text(term)
    check_text(combine)
    how = Reduction(term, combine, kind := as_dtype(dtype)), _complex.neutral_for(kind, neutral)
    return await _reducing.reduce(scope, *how, operands, as_axes(axis), keepdims, out)


async def sum(
    scope: Scope,
    x: Strided,
    axis: AxisLike = None,
    *,
    keepdims: bool = False,
    out: Strided | None = None,
) -> Tensor:
    """Return the sums along ``axis``, or of all, as a new tensor of ``scope`` or in ``out``.

    It is as accurate as NumPy's pairwise sum, and the same from run to run on one device.
    """
    how = _folds.sum_of(dtype_of(x))
    return await _reducing.reduce(scope, *how, {"x": x}, as_axes(axis), keepdims, out)


async def dot(scope: Scope, x: Strided, y: Strided, *, out: Strided | None = None) -> Tensor:
    """Return ``np.dot(x.ravel(), y.ravel())`` for two tensors of one shape, as `sum` does."""
    how = _folds.dot_of(dtype_of(x), dtype_of(y))
    if x.shape != y.shape:
        raise InvalidArgumentError(f"dot takes tensors of one shape, not {x.shape} and {y.shape}")
    return await _reducing.reduce(scope, *how, {"x": x, "y": y}, None, False, out)


async def min(
    scope: Scope,
    x: Strided,
    axis: AxisLike = None,
    *,
    keepdims: bool = False,
    out: Strided | None = None,
) -> Tensor:
    """Return the least elements, or NaN where there is one, as `sum` does."""
    how = _folds.extreme_of(dtype_of(x), "min")
    return await _reducing.reduce(scope, *how, {"x": x}, as_axes(axis), keepdims, out)


async def max(
    scope: Scope,
    x: Strided,
    axis: AxisLike = None,
    *,
    keepdims: bool = False,
    out: Strided | None = None,
) -> Tensor:
    """Return the largest elements, or NaN where there is one, as `sum` does."""
    how = _folds.extreme_of(dtype_of(x), "max")
    return await _reducing.reduce(scope, *how, {"x": x}, as_axes(axis), keepdims, out)


async def argmin(
    scope: Scope,
    x: Strided,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Strided | None = None,
) -> Tensor:
    """Return the int64 place of the first least element or NaN, along ``axis`` or in all."""
    how = _folds.extreme_of(dtype_of(x), "argmin")
    return await _reducing.reduce(scope, *how, _with_places(x, axis), as_axis(axis), keepdims, out)


async def argmax(
    scope: Scope,
    x: Strided,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    out: Strided | None = None,
) -> Tensor:
    """Return the int64 place of the first largest element or NaN, along ``axis`` or in all."""
    how = _folds.extreme_of(dtype_of(x), "argmax")
    return await _reducing.reduce(scope, *how, _with_places(x, axis), as_axis(axis), keepdims, out)


def _with_places(x: Strided, axis: int | None) -> dict[str, object]:
    return {"x": x, "place": index(axis if x.shape else None)}


async def cumsum(
    scope: Scope, x: Strided, axis: int | None = None, *, out: Strided | None = None
) -> Tensor:
    """Return the running sums along ``axis``, or of all elements as a flat tensor.

    They have the dtype of `sum`, and are the same from run to run. ``out`` may be ``x`` itself.
    """
    return await _reducing.scan(scope, *_folds.sum_of(dtype_of(x)), x, as_axis(axis), out)


async def compress(scope: Scope, mask: Strided, x: Strided) -> tuple[Tensor, Tensor]:
    """Return the elements of ``x`` where ``mask`` is true, in order, and their number.

    They are at the start of a flat tensor of ``x.size``. Its rest is never written, so
    ``check=True`` refuses a read of that. The number is a 0-d int64 tensor. ``mask`` broadcasts to
    the shape of ``x``.
    """
    dtype_of(mask)
    dtype_of(x)
    return await _reducing.compress(scope, mask, x)
