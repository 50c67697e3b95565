"""A first build and launch, in a process of its own whose caches are empty."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import pyopencl as cl
import trio

import aclasync

from .harness import GRID, Contestant, check

_CACHES = ("ACLASYNC_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
_KERNEL = """
__kernel void k{index}(__global int *x)
{{
    int i = get_global_id(0), value = i + {salt};
    for (int step = 1; step <= {index}; step++)
        value = (value ^ (value >> 3)) & (0xffffff - step);
    x[i] = value - {salt};
}}
"""


def source(rng: np.random.Generator) -> str:
    """Return a few dozen kernels. The first, ``k0``, writes the index of each item."""
    salt, count = rng.integers(1 << 30), rng.integers(30, 43)
    return "".join(_KERNEL.format(index=index, salt=salt) for index in range(count))


def contestant(side: str, device: cl.Device, text: str) -> Contestant:
    """``side`` is ``"trio"``, ``"asyncio"`` or ``"pyopencl"``."""

    async def run() -> float:
        with tempfile.TemporaryDirectory() as folder:
            process = await trio.run_process(
                [sys.executable, "-m", __name__, side, str(aclasync.devices().index(device))],
                stdin=text.encode(),
                capture_stdout=True,
                cwd=Path(__file__).parents[1],
                env=os.environ | dict.fromkeys(_CACHES, folder),
            )
        return float(process.stdout)

    return run


async def _ours(device: cl.Device, text: str, out: np.ndarray) -> float:
    async with aclasync.Context(device=device) as ctx:
        tensor = await ctx.upload(out)
        began = perf_counter()
        ctx.launch((await ctx.build(text)).k0, tensor, global_size=GRID)
        await tensor.read(out)
        return perf_counter() - began


def _theirs(device: cl.Device, text: str, out: np.ndarray) -> float:
    context = cl.Context([device])
    queue, buffer = (
        cl.CommandQueue(context),
        cl.Buffer(context, cl.mem_flags.READ_WRITE, out.nbytes),
    )
    cl.enqueue_copy(queue, buffer, out)
    began = perf_counter()
    cl.Program(context, text).build().k0(queue, (GRID,), None, buffer)
    cl.enqueue_copy(queue, out, buffer)
    return perf_counter() - began


def main() -> None:
    side, position = sys.argv[1:]
    out = np.zeros(GRID, np.int32)
    args = (aclasync.devices()[int(position)], sys.stdin.read(), out)
    if side == "pyopencl":
        seconds = _theirs(*args)
    else:
        seconds = trio.run(_ours, *args) if side == "trio" else asyncio.run(_ours(*args))
    check(np.array_equal(out, np.arange(GRID)), "a first launch")
    print(seconds)


if __name__ == "__main__":
    main()
