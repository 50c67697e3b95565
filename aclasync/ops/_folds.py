"""What each reduction computes: its terms, how they combine, and what changes nothing."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .. import InvalidArgumentError
from . import _complex, _translate
from ._source import Device, Fold
from ._types import LONG, TYPES, ULONG, DType, Function, Input, Signature, value_type, widened

_PAIR = TYPES["ulong2"]


class Reduction(NamedTuple):
    """``term`` and ``combine`` are texts, unless it finds a place: ``term`` is then min or max."""

    term: str
    combine: str
    dtype: DType
    is_place: bool = False
    needs_elements: str | None = None  # There is no result of this name for no elements.


@functools.cache
def sum_of(dtype: DType) -> tuple[Reduction, Any]:
    return _adding("x", np.zeros(0, dtype).sum().dtype)


@functools.cache
def dot_of(first: DType, second: DType) -> tuple[Reduction, Any]:
    return _adding(_complex.product(first, second), np.result_type(first, second))


def _adding(term: str, dtype: DType) -> tuple[Reduction, Any]:
    return Reduction(term, "a + b", dtype), 0j if dtype.kind == "c" else 0


@functools.cache
def extreme_of(dtype: DType, name: str) -> tuple[Reduction, Any]:
    if dtype.kind == "c":
        raise InvalidArgumentError(f"there is no {name} of complex numbers")
    if name.startswith("arg"):
        return Reduction(name[3:], "", LONG, is_place=True, needs_elements=name), 0
    low: float
    high: float
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype.char).min, np.iinfo(dtype.char).max
    else:
        low, high = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return Reduction(
        "x", f"{name}(a, b)", dtype, needs_elements=name
    ), high if name == "min" else low


def first_fold(device: Device, reduction: Reduction, signature: Signature, length: int) -> Fold:
    """Return the fold of a call's own operands, for rows of that length."""
    if not reduction.is_place:
        return _translated(device, reduction, signature)
    dtype = np.dtype(signature[0][1])
    return _place_fold(reduction.term, dtype, dtype.itemsize > 4 or length > 2**32)


@functools.lru_cache(512)
def _translated(device: Device, reduction: Reduction, signature: Signature) -> Fold:
    carried, has_doubles = widened(reduction.dtype), device.has_doubles
    pair = (("a", carried, True), ("b", carried, True))
    term = _translate.expression("term", reduction.term, signature, carried, has_doubles)
    combine = _translate.expression("combination", reduction.combine, pair, carried, has_doubles)
    return Fold(term, combine, carried, reduction.dtype)


def later_fold(fold: Fold) -> tuple[Fold, Signature]:
    """Return the fold of partial totals, which are the operand ``x``."""
    term = Function("total_x", [Input("x", "total_x", fold.carried)], (), {})
    return fold._replace(term=term), (("x", fold.carried, True),)


def _place_fold(extreme: str, dtype: DType, is_pair: bool) -> Fold:
    """An element becomes an unsigned key that orders as it does, with its place below that.

    The largest key then belongs to the first of the extreme elements. A NaN has the largest of all.
    """
    bits = "ulong" if dtype.itemsize > 4 else "uint"
    sign = f"(({bits})1 << {63 if dtype.itemsize > 4 else 31})"
    if dtype.kind == "f":
        raw = f"as_{bits}(x == 0 ? 0 : x)"  # The two zeros are equal.
        key = f"({raw} ^ ({raw} & {sign} ? ~({bits})0 : {sign}))"
    else:
        key = f"(({bits})x ^ {sign if dtype.kind == 'i' else 0})"
    key = f"~{key}" if extreme == "min" else key
    key = f"(isnan(x) ? ~({bits})0 : {key})" if dtype.kind == "f" else key
    inputs = [Input("x", "x", dtype), Input("place", "place", LONG)]
    carried = _PAIR if is_pair else ULONG
    pair = [Input(name, name, carried) for name in "ab"]
    if is_pair:
        term, result = f"({value_type(_PAIR)})({key}, ~(ulong)place)", "~total.y"
        combine = "a.x > b.x || (a.x == b.x && a.y > b.y) ? a : b"
    else:
        term, combine, result = f"upsample({key}, ~(uint)place)", "max(a, b)", "~(uint)total"
    return Fold(
        Function(term, inputs, (), {}), Function(combine, pair, (), {}), carried, LONG, result
    )
