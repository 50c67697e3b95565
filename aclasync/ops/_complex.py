"""The texts with which ops itself converts and multiplies operands that may be complex."""

from __future__ import annotations

import numpy as np

from ._types import DType, c_type, value_type


def converted(name: str, source: DType, target: DType) -> str:
    """Return a text that converts an operand as ``astype`` does. Complex numbers are vectors."""
    kind = value_type(target)
    if target.kind == "c":
        return f"convert_{kind}({name})" if source.kind == "c" else f"(({kind})({name}, 0))"
    if source.kind == "c":
        name = f"({name}.x != 0 || {name}.y != 0)" if target.kind == "b" else f"{name}.x"
    return name if target == np.float16 else f"({kind}){name}"  # Only the store rounds a double.


def product(first: DType, second: DType) -> str:
    """Return the text of ``x * y`` for operands of those dtypes, as ``np.dot`` computes it."""
    dtype = np.result_type(first, second)
    work = np.dtype(np.uint64) if dtype.kind in "biu" else dtype
    x, y = converted("x", first, work), converted("y", second, work)
    if dtype.kind != "c":
        return f"{x} * {y}"
    return f"({c_type(dtype)})({x}.x * {y}.x - {x}.y * {y}.y, {x}.x * {y}.y + {x}.y * {y}.x)"
