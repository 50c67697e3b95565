"""The calls that reduce or scan: their results, their checks, and their temporary tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from .. import InvalidArgumentError, Scope, Tensor
from . import _complex, _folds
from ._folds import Reduction
from ._geometry import Axis, broadcast_strides, contiguous_strides
from ._kernels import Builder, checkpoint, shelf_of
from ._operands import (
    Form,
    Forms,
    Strided,
    as_forms,
    axes_of,
    check_overlaps,
    check_writable,
    chosen_axes,
    common_shape,
    dtype_of,
    inspect,
    signature_of,
)
from ._rows import Pass, Planner, rows_of
from ._types import BOOL, INT, LONG, DType, Shape


class _Plan(NamedTuple):
    first: Pass
    results: Sequence[tuple[Shape, DType]]
    carries_pairs: bool = False


async def reduce(
    scope: Scope,
    reduction: Reduction,
    neutral: Any,
    operands: Mapping[str, object],
    axes: Shape | None,
    keepdims: bool,
    out: Strided | None,
) -> Tensor:
    if keepdims not in (False, True):
        raise InvalidArgumentError(f"keepdims must be True or False, not {keepdims!r}")
    shelf = shelf_of(scope)
    (forms, arguments), (out_form, target) = inspect(operands), _inspect(out)
    if (plan := shelf.plans.get(key := (reduction, forms, axes, keepdims, out_form))) is None:
        call = reduction, as_forms(forms), axes, keepdims, out_form
        plan = await shelf.plan(key, _plan_reduction, *call)
    launch = partial(plan.first.reduce, shelf, arguments, (0, 0) if plan.carries_pairs else neutral)
    if out is None:
        return (await _run(scope, plan, launch))[0]
    await checkpoint()
    if out.size > 1:  # A single total is stored only once every element has been read.
        check_overlaps("out", out, operands, None)
    await _run(scope, plan, launch, target)
    return cast("Tensor", out)


async def _run(
    scope: Scope, plan: _Plan, launch: Callable[..., None], *targets: Tensor
) -> list[Tensor]:
    """Call ``launch(tables, *targets)``. With no targets, make the plan's results and return them.

    All tensors are made first, so that nothing is awaited between the passes.
    """
    made, count = list[Tensor](), len(plan.first.tables)
    try:
        for shape, dtype in plan.first.tables if targets else (*plan.first.tables, *plan.results):
            made.append(await scope.empty(shape, dtype))
        launch(made[:count], *targets, *made[count:])
        made, results = made[:count], made[count:]
        return results
    finally:
        for tensor in made:
            tensor.close_soon()


def _inspect(out: Strided | None) -> tuple[Any, Any]:
    """Return its form and what a kernel gets for it, or else two Nones."""
    if out is None:
        return None, None
    dtype_of(out)
    check_writable("out", out)
    (form,), arguments = inspect({"out": out})
    return form, arguments["out"]


def _result_form(given: Any, dtype: DType, shape: Shape) -> Form:
    form = Form("out", dtype, shape) if given is None else Form(*given)
    if (form.kind, form.shape) != (dtype, shape):
        wanted = f"a tensor of shape {shape} and" if shape else "a 0-d tensor of"
        raise InvalidArgumentError(
            f"out must be {wanted} {dtype}, not of shape {form.shape} and {form.kind}"
        )
    return form


def _with_result(forms: Forms, shape: Shape, strides: Shape) -> list[Axis]:
    pairs = zip(axes_of(forms, shape), strides, strict=True)
    return [Axis(axis.length, (*axis.strides, stride)) for axis, stride in pairs]


def _largest(forms: Forms) -> int:
    sizes = [-1 if form.shape is None else math.prod(form.shape) for form in forms]
    return sizes.index(max(sizes))


async def _plan_reduction(
    builder: Builder,
    reduction: Reduction,
    forms: Forms,
    axes: Shape | None,
    keepdims: bool,
    out_form: Any,
) -> _Plan:
    if all(form.shape is None for form in forms):
        raise InvalidArgumentError(
            f"reduce needs a tensor among the operands of {reduction.term!r}"
        )
    shape = common_shape(forms, reduction.term)
    # NumPy lets a 0-d array be reduced along its first or its last axis.
    chosen = chosen_axes(axes if shape or axes not in ((0,), (-1,)) else None, shape)
    if not (length := math.prod([shape[n] for n in chosen])) and reduction.needs_elements:
        what = (
            "an empty tensor"
            if axes is None
            else f"no elements, along axis {axes} of shape {shape}"
        )
        raise InvalidArgumentError(f"there is no {reduction.needs_elements} of {what}")
    kept = [n for n in range(len(shape)) if keepdims or n not in chosen]
    result = _result_form(
        out_form, reduction.dtype, tuple([1 if n in chosen else shape[n] for n in kept])
    )
    assert result.shape is not None
    strides = dict(zip(kept, result.strides or contiguous_strides(result.shape), strict=True))
    whole = _with_result(
        forms, shape, tuple([0 if n in chosen else strides[n] for n in range(len(shape))])
    )
    rows = rows_of(
        whole, chosen, [f.first for f in (*forms, result)], _largest(forms), keeps_order=False
    )
    signature = signature_of(forms)
    fold = _folds.first_fold(builder.device, reduction, signature, length)
    planner = Planner(builder, [reduction.term, reduction.combine])
    first = await planner.reduction(fold, signature, rows)
    return _Plan(first, [(result.shape, reduction.dtype)], bool(fold.carried.shape))


async def scan(
    scope: Scope,
    reduction: Reduction,
    neutral: Any,
    x: Strided,
    axes: Shape | None,
    out: Strided | None,
) -> Tensor:
    shelf = shelf_of(scope)
    (forms, arguments), (out_form, target) = inspect({"x": x}), _inspect(out)
    if (plan := shelf.plans.get(key := ("scan", reduction, forms, axes, out_form))) is None:
        plan = await shelf.plan(key, _plan_scan, reduction, as_forms(forms), axes, out_form)
    launch = partial(plan.first.scan, shelf, arguments, neutral)
    if out is None:
        return (await _run(scope, plan, launch))[0]
    await checkpoint()
    if out.shape != x.shape and isinstance(x, Tensor):
        x = x.reshape(-1)
    check_overlaps("out", out, {"x": x}, () if out.shape == x.shape else None)
    await _run(scope, plan, launch, target)
    return cast("Tensor", out)


async def _plan_scan(
    builder: Builder,
    reduction: Reduction,
    forms: Forms,
    axes: Shape | None,
    out_form: Any,
) -> _Plan:
    shape = common_shape(forms)
    shape = shape or (1,) * (axes is not None)  # NumPy takes a 0-d array for one of one element.
    chosen = chosen_axes(axes, shape)
    result = _result_form(out_form, reduction.dtype, (math.prod(shape),) if axes is None else shape)
    assert result.shape is not None
    strides = result.strides or contiguous_strides(result.shape)
    if axes is None:
        strides = tuple([strides[0] * each for each in contiguous_strides(shape)])
    whole = _with_result(forms, shape, broadcast_strides(shape, strides, shape))
    rows = rows_of(whole, chosen, [forms[0].first, result.first], 0, keeps_order=True)
    fold = _folds.first_fold(builder.device, reduction, signature := signature_of(forms), 0)
    first = await Planner(builder, ()).scan(fold, signature, rows)
    return _Plan(first, [(result.shape, reduction.dtype)])


async def compress(scope: Scope, mask: Strided, x: Strided) -> tuple[Tensor, Tensor]:
    shelf, (forms, arguments) = shelf_of(scope), inspect({"mask": mask, "x": x})
    if (plan := shelf.plans.get(key := ("compress", forms))) is None:
        plan = await shelf.plan(key, _plan_compression, as_forms(forms))

    def launch(tables: Sequence[Tensor], kept: Tensor, count: Tensor) -> None:
        if not kept.size:  # No work-item runs that could store the count.
            scope.fill(count, 0)
        plan.first.scan(shelf, arguments, 0, tables, kept, arguments["x"], count)

    kept, count = await _run(scope, plan, launch)
    return kept, count


async def _plan_compression(builder: Builder, forms: Forms) -> _Plan:
    """It scans the mask, which gives each chosen element its place."""
    mask, x = forms
    if (shape := common_shape(forms)) != x.shape:
        raise InvalidArgumentError(
            f"mask has shape {mask.shape}, which is larger than {x.shape} of x"
        )
    term = f"(int){_complex.converted('mask', np.dtype(mask.kind), BOOL)}"
    counting = Reduction(term, "a + b", INT if math.prod(shape) < 2**31 else LONG)
    signature = signature_of(forms)
    fold = _folds.first_fold(builder.device, counting, signature[:1], 0)._replace(
        stored=np.dtype(x.kind)
    )
    whole = _with_result(forms, shape, (0,) * len(shape))
    rows = rows_of(whole, range(len(shape)), [mask.first, x.first, 0], 1, keeps_order=True)
    first = await Planner(builder, ()).scan(fold, signature, rows, compresses=True)
    return _Plan(first, [((math.prod(shape),), np.dtype(x.kind)), ((), LONG)])
