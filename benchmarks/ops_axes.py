"""Broadcasts, reductions along axes and scans, against a device copy, CuPy and pyopencl's scan."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.algorithm import copy_if
from pyopencl.tools import ImmediateAllocator, MemoryPool

from aclasync import Scope, Tensor, ops

from .harness import MIB, OURS, Goal, Rig, Row, check, compare
from .ops import blocking, repeating

_COPY, _SCAN, _CUPY = "device copy", "pyopencl's scan", "CuPy"
_CHECKED = 1000  # This many elements at the start of a result are compared.


class Work(NamedTuple):
    """Each function takes ``x``, and a second operand that is made of it on the host."""

    name: str
    shape: tuple[int, ...]  # The axis of length -1 takes the rest of the elements.
    ours: Callable[[Scope, Tensor, Tensor], Awaitable[Any]]
    arrays: Callable[[Any, Any], Any]  # NumPy and CuPy run the same code.
    second: Callable[[np.ndarray], np.ndarray] = lambda x: x.ravel()[:1]
    least: float = 0.7  # This is the share of a copy's bandwidth that it must reach.
    scan: Callable[[cla.Array], object] | None = None


async def _subtract(scope: Scope, x: Tensor, dark: Tensor) -> None:
    await ops.elementwise(scope, "x -= dark", x=x, dark=dark)


async def _compress(scope: Scope, x: Tensor, mask: Tensor) -> Tensor:
    kept, count = await ops.compress(scope, mask, x)
    count.close_soon()
    return kept


def _broadcast(shape: tuple[int, ...], name: str, key: Any) -> Work:
    return Work(f"x -= {name}", shape, _subtract, lambda x, d: x.__isub__(d), lambda x: x[key] + 1)


def _along(name: str, shape: tuple[int, ...], axis: Any, **more: Any) -> Work:
    return Work(
        f"{name}, axis={axis}",
        shape,
        lambda scope, x, _: getattr(ops, name)(scope, x, axis),
        lambda x, _: getattr(x, name)(axis),
        **more,
    )


def _works(side: int) -> list[Work]:
    stack = (-1, side - 3, side + 5)
    return [
        _broadcast(stack, "a frame", 0),
        _broadcast(stack, "a number for each frame", np.s_[:, :1, :1]),
        _broadcast((-1, 3), "a row", 0),
        _broadcast((-1, 3), "a column", np.s_[:, :1]),
        *[_along("sum", stack, axis) for axis in (0, 1, 2, (1, 2), (0, 2))],
        *[_along("sum", shape, axis) for shape in [(-1, 3), (3, -1), (-1, 40)] for axis in (0, 1)],
        _along("max", stack, 0),
        _along("max", stack, (1, 2)),
        *[_along("argmax", stack, axis) for axis in (None, 0, 2)],
        Work(
            "a transposed copy",
            (-1, 9 * side),
            lambda scope, x, _: ops.astype(scope, x.region[...].T, np.float32),
            lambda x, _: x.T.copy(order="C"),
            least=0.5,
        ),
        _along("cumsum", (-1,), None, least=0.5, scan=cla.cumsum),
        *[_along("cumsum", stack, axis, least=0.5) for axis in (0, 2)],
        Work(
            "compress",
            (-1,),
            _compress,
            lambda x, mask: x[mask],
            lambda x: x > 0,
            0.5,
            lambda x: copy_if(x, "ary[i] > 0"),
        ),
    ]


async def _row(rig: Rig, work: Work, values: np.ndarray, count: int, *, is_small: bool) -> Row:
    """The bandwidth counts each operand and the result once, whatever the passes really move."""
    line = -math.prod(work.shape)
    data = values[: values.size // line * line].reshape(work.shape)
    second, queue, cupy = work.second(data), rig.plain.queue, rig.cupy
    pool = MemoryPool(ImmediateAllocator(queue))
    flat = cla.to_device(queue, data.ravel(), pool)
    async with rig.ctx.open_scope() as scope:
        x = await scope.upload(data)
        ours = partial(work.ours, scope, x, await scope.upload(second))
        arrays = [cupy.asarray(each) if cupy else each.copy() for each in (data, second)]
        result, wanted = await ours(), work.arrays(*arrays).ravel()
        got = await (x if result is None else result).reshape(-1)[:_CHECKED].read()
        head = np.array(wanted[:_CHECKED].tolist())
        check(np.array_equal(got[: head.size], head), work.name)
        peers = {OURS: repeating(scope, ours, count)}
        if not is_small:
            copy = partial(cl.enqueue_copy, queue, cla.empty_like(flat).data, flat.data)
            peers[_COPY] = blocking(copy, queue.finish, count)
        if work.scan is not None:
            peers[_SCAN] = blocking(partial(work.scan, flat), queue.finish, count)
        if cupy is not None:
            finish = cupy.cuda.Device().synchronize
            peers[_CUPY] = blocking(partial(work.arrays, *arrays), finish, count)
        row = await compare(f"{work.name} of {data.shape}", "µs", 3, peers, warm_up=1)
    pool.stop_holding()
    if not is_small:
        moved = data.nbytes + second.nbytes + wanted.nbytes
        share = moved / row.median() / (2 * data.nbytes / row.median(_COPY))
        row.goals.append(Goal(f"bandwidth against a {_COPY}", share, rig.bound(work.least)))
    if work.scan is not None:
        row.speedup(_SCAN, rig.bound(1.3 if is_small else 1))
    if cupy is not None:
        row.speedup(_CUPY, None if work.scan else 0.7 if is_small else 1)
    return row


async def axes(rig: Rig) -> AsyncIterator[Row]:
    """The sizes are drawn afresh. Small integers have sums that are exact in any order."""
    rng = np.random.default_rng()
    size, count = (64 * MIB, 10) if rig.is_gpu else (2 * MIB, 2)
    values = rng.integers(-3, 4, int(size * rng.uniform(1.1, 1.5)), np.int8).astype(np.float32)
    for work in _works(int(rng.integers(500, 1000) if rig.is_gpu else rng.integers(100, 200))):
        yield await _row(rig, work, values, count, is_small=False)
    for work in _works(int(rng.integers(10, 20))):
        yield await _row(rig, work, values[: rng.integers(2000, 4000)], 300, is_small=True)
