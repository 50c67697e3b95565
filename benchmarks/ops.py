"""Large calls of aclasync.ops against pyopencl.array and a device copy, and the solver."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.tools import ImmediateAllocator, MemoryPool

from aclasync import Scope, Tensor
from aclasync import ops as operations
from examples import solver

from .harness import MIB, OURS, Contestant, Goal, Rig, Row, check, compare
from .ops_forms import FORMS

_ARRAY = "pyopencl.array"
_COPY = "device copy"
_CHECKED = 1024  # This many elements at the end of a result are compared.
_LEAST_BANDWIDTH = {"elementwise": 0.8, "sum": 0.8, "dot": 0.8}


def repeating(scope: Scope, call: Callable[[], Awaitable[object]], count: int) -> Contestant:
    """Each result is dropped at once, as the peer's is."""

    async def run() -> float:
        began = perf_counter()
        for _ in range(count):
            if isinstance(result := await call(), Tensor):
                result.close_soon()
        await scope.finish()
        return (perf_counter() - began) / count

    return run


def blocking(call: Callable[[], object], finish: Callable[[], object], count: int) -> Contestant:
    async def run() -> float:
        began = perf_counter()
        for _ in range(count):
            call()
        finish()
        return (perf_counter() - began) / count

    return run


async def _calls(rig: Rig, size: int, count: int) -> AsyncIterator[Row]:
    """The peer has a memory pool, without which each of its results would cost an allocation."""
    queue, data = rig.plain.queue, np.random.default_rng().random((2, size), np.float32)
    pool = MemoryPool(ImmediateAllocator(queue))
    u, v = [cla.to_device(queue, array, pool) for array in data]
    async with rig.ctx.open_scope() as scope:
        x, y, z = [await scope.upload(data[n]) for n in (0, 1, 1)]
        spare = cla.empty_like(u)
        copy = blocking(lambda: cl.enqueue_copy(queue, spare.data, u.data), queue.finish, count)
        for name, form in FORMS.items():
            ours, theirs = partial(form.ours, scope, x, y, z), partial(form.theirs, u, v)
            result = await ours()
            got = await (result if isinstance(result, Tensor) else z).reshape(-1)[-_CHECKED:].read()
            wanted = theirs().reshape(-1)[-got.size :].get()
            check(np.allclose(got, wanted, rtol=1e-3), f"ops.{name}")
            peers = {
                OURS: repeating(scope, ours, count),
                _ARRAY: blocking(theirs, queue.finish, count),
                _COPY: copy,
            }
            row = await compare(f"ops.{name} of {4 * size // MIB:,} MiB", "ms", 3, peers, warm_up=1)
            row.speedup(_ARRAY)
            share = form.moved / row.median() / (8 / row.median(_COPY))
            least = rig.bound(_LEAST_BANDWIDTH.get(name))
            row.goals.append(Goal(f"bandwidth against a {_COPY}", share, least))
            yield row
    pool.stop_holding()


def _conjugate_gradients(
    b: Any, laplace: Callable[[Any], Any], dot: Callable[[Any, Any], Any], count: int
) -> Any:
    """This is array code for either peer. Like the example, it reads nothing back."""
    x, r, p, rr = 0 * b, b.copy(), b.copy(), dot(b, b)
    for _ in range(count):
        q = laplace(p)
        alpha = rr / dot(p, q)
        x += alpha * p
        r -= alpha * q
        rr, old = dot(r, r), rr
        p = r + (rr / old) * p
    return x


async def _solver(rig: Rig, size: int = 256, count: int = 100) -> Row:
    queue, cupy, b = rig.plain.queue, rig.cupy, solver.charges(size)
    pool = MemoryPool(ImmediateAllocator(queue))
    results: dict[str, np.ndarray] = {}

    async def ours() -> float:
        async with rig.ctx.open_scope() as scope:
            x, r, p = [await scope.upload(array) for array in (0 * b, b, b)]
            rr = await operations.dot(scope, r, r)
            iteration = await scope.record(solver.iterate, x, r, p, rr)
            began = perf_counter()
            await scope.replay(iteration, x, r, p, rr, times=count)
            seconds = perf_counter() - began
            results[OURS] = await x.read()
        return seconds / count

    def peer(name: str, start: Any, laplace: Any, dot: Any, finish: Any) -> Contestant:
        async def run() -> float:
            began = perf_counter()
            x = _conjugate_gradients(start, laplace, dot, count)
            finish()
            seconds = perf_counter() - began
            results[name] = x.get().reshape(b.shape)
            return seconds / count

        return run

    kernel = cl.Kernel(cl.Program(queue.context, solver.SOURCE).build(), "laplace")

    def with_kernel(p: cla.Array) -> cla.Array:
        q = cla.empty_like(p)
        kernel(queue, b.shape[::-1], None, p.data, q.data)
        return q

    def with_slices(p: Any) -> Any:
        q = 4 * p
        q[:, 1:] -= p[:, :-1]  # This is the kernel's order, since the method amplifies rounding.
        q[:, :-1] -= p[:, 1:]
        q[1:] -= p[:-1]
        q[:-1] -= p[1:]
        return q

    start = cla.to_device(queue, b, pool)
    peers = {OURS: ours, _ARRAY: peer(_ARRAY, start, with_kernel, cla.dot, queue.finish)}
    if cupy is not None:
        finish = cupy.cuda.Device().synchronize
        peers["CuPy"] = peer(
            "CuPy", cupy.asarray(b), with_slices, lambda x, y: (x * y).sum(), finish
        )
    name = f"a recorded iteration of conjugate gradients on {size} x {size}"
    row = await compare(name, "µs", 5, peers, warm_up=1)
    pool.stop_holding()
    for other, result in results.items():
        check(np.abs(result - results[OURS]).max() < 1e-6 * np.abs(result).max(), other)
    row.speedup(_ARRAY, rig.bound(3))
    if cupy is not None:
        row.speedup("CuPy", 1)
    return row


async def ops(rig: Rig) -> AsyncIterator[Row]:
    size, count = (128 * MIB, 20) if rig.is_gpu else (4 * MIB, 3)
    async for row in _calls(rig, size, count):
        yield row
    yield await _solver(rig)
