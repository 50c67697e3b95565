"""Small calls of aclasync.ops, against pyopencl.array."""

from __future__ import annotations

import numpy as np
import pyopencl.array as cla
from pyopencl.tools import ImmediateAllocator, MemoryPool

from aclasync import Tensor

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
