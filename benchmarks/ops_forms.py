"""Each call of aclasync.ops, with the same work in pyopencl.array and in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.reduction import ReductionKernel

from aclasync import Scope, Tensor, ops


class Form(NamedTuple):
    """Each function takes two arrays of floats. Ours gives a new tensor, or else writes ``z``."""

    ours: Callable[[Scope, Tensor, Tensor, Tensor], Awaitable[object]]
    theirs: Callable[[cla.Array, cla.Array], cla.Array]
    numpy: Callable[[np.ndarray, np.ndarray], Any]
    moved: int  # The device reads and writes this many bytes for each element.


@functools.cache
def _sum_of_squares(context: cl.Context) -> ReductionKernel:
    return ReductionKernel(context, np.float32, "0", "a + b", "x[i] * x[i]", "float *x")


FORMS = {
    "elementwise": Form(
        lambda scope, x, y, z: ops.elementwise(scope, "z = a * x + y", x=x, y=y, z=z, a=2.0),
        lambda x, y: x.mul_add(2, y, 1),  # This is one kernel, where `2 * x + y` is two.
        lambda x, y: 2 * x + y,
        12,
    ),
    "sum": Form(
        lambda scope, x, y, z: ops.sum(scope, x), lambda x, y: cla.sum(x), lambda x, y: x.sum(), 4
    ),
    "dot": Form(lambda scope, x, y, z: ops.dot(scope, x, y), cla.dot, np.dot, 8),
    "min": Form(
        lambda scope, x, y, z: ops.min(scope, x), lambda x, y: cla.min(x), lambda x, y: x.min(), 4
    ),
    "max": Form(
        lambda scope, x, y, z: ops.max(scope, x), lambda x, y: cla.max(x), lambda x, y: x.max(), 4
    ),
    "reduce": Form(
        lambda scope, x, y, z: ops.reduce(scope, "x * x", "a + b", 0, np.float32, x=x),
        lambda x, y: _sum_of_squares(x.context)(x, allocator=x.allocator),
        lambda x, y: np.dot(x, x),
        4,
    ),
    "astype": Form(
        lambda scope, x, y, z: ops.astype(scope, x, np.float64),
        lambda x, y: x.astype(np.float64),
        lambda x, y: x.astype(np.float64),
        12,
    ),
}
