"""Small calls of aclasync.ops, against pyopencl.array."""

from __future__ import annotations

import numpy as np
import pyopencl.array as cla
from pyopencl.tools import ImmediateAllocator, MemoryPool

from aclasync import Scope, Tensor, ops

from ..ops_forms import Form
from .case import PYOPENCL, Bench, Case, repeat


async def call(bench: Bench, form: Form) -> Case:
    """The peer has a memory pool, and both sides drop each result but the last at once."""
    scope, queue = bench.scope, bench.rig.plain.queue
    # Sums of such small integers are exact in any order.
    data = bench.rng.integers(-40, 40, (2, bench.items())).astype(np.float32)
    pool = MemoryPool(ImmediateAllocator(queue))
    u, v = [cla.to_device(queue, array, pool) for array in data]
    x, y, z = [await scope.upload(array) for array in (*data, 0 * data[0])]

    async def ours(count: int) -> Tensor:
        for _ in range(count - 1):
            if isinstance(result := await form.ours(scope, x, y, z), Tensor):
                result.close_soon()
            del result
        result = await form.ours(scope, x, y, z)
        return result if isinstance(result, Tensor) else z

    peer = repeat(lambda: form.theirs(u, v))
    return Case(ours, {f"{PYOPENCL}.array": peer}, lambda _: form.numpy(*data))


async def in_a_stream(bench: Bench) -> Case:
    """Upload a frame, sum it and read that. Each item has a scope that has never used ops."""
    queue, frame = bench.rig.plain.queue, bench.values(bench.items())
    pool = MemoryPool(ImmediateAllocator(queue))

    async def total(scope: Scope, frame: np.ndarray) -> np.ndarray:
        return await (await ops.sum(scope, await scope.upload(frame))).read()

    async def ours(count: int) -> np.ndarray:
        async with bench.scope.stream(total, [frame] * count) as results:
            return [result async for result in results][-1]

    peer = repeat(lambda: cla.sum(cla.to_device(queue, frame, pool), np.int64).get())
    return Case(ours, {f"{PYOPENCL}.array": peer}, lambda _: frame.sum(), least_count=32)
