"""What the benchmarks share: the rig, interleaved measuring, and rows with their goals."""

from __future__ import annotations

import contextlib
import gc
import statistics
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from aclasync import Context, Program, Tensor

MIB = 1 << 20
GRID = 256  # The fewest items in a timed launch. Some drivers have a short cut for just one.
KERNELS = Path(__file__).with_name("kernels.cl")
OURS = "aclasync"

Contestant = Callable[[], Awaitable[float]]


@dataclass
class Goal:
    """A ratio or a figure from one run, and the bound that it must meet, if it has one."""

    what: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )


@dataclass
class Row:
    """One measurement of each contestant."""

    name: str
    unit: str
    samples: dict[str, list[float]]
    goals: list[Goal] = field(default_factory=list)

    def median(self, contestant: str = OURS) -> float:
        return statistics.median(self.samples[contestant])

    def speedup(self, peer: str, least: float | None = None) -> None:
        """Add how many times as fast as ``peer`` aclasync was. The samples must be times."""
        self.goals.append(Goal(f"speed against {peer}", self.median(peer) / self.median(), least))

    def slowdown(self, peer: str, most: float | None = None) -> None:
        self.goals.append(
            Goal(f"time against {peer}", self.median() / self.median(peer), most=most)
        )


async def compare(
    name: str, unit: str, rounds: int, contestants: Mapping[str, Contestant], warm_up: int = 2
) -> Row:
    """Run the contestants in turn, ``rounds`` times after some rounds that are not counted."""
    scale = {"s": 1, "ms": 1e3, "µs": 1e6}[unit]
    samples: dict[str, list[float]] = {contestant: [] for contestant in contestants}
    for index in range(rounds + warm_up):
        gc.collect()
        for contestant, run in contestants.items():
            seconds = await run()
            if index >= warm_up:
                samples[contestant].append(seconds * scale)
    return Row(name, unit, samples)


def check(is_right: Any, what: str) -> None:
    if not is_right:
        raise SystemExit(f"wrong result: {what}")


class Plain:
    """The peer's side: a pyopencl context of its own on the same device."""

    def __init__(self, device: cl.Device) -> None:
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self.program = self.build()

    def build(self) -> cl.Program:
        return cl.Program(self.context, KERNELS.read_text()).build()

    def kernel(self, name: str, *scalars: Any) -> cl.Kernel:
        """Return a kernel in pyopencl's fastest form, given the types of its last arguments."""
        kernel = cl.Kernel(self.program, name)
        kernel.set_arg_types([None] * (kernel.num_args - len(scalars)) + list(scalars))
        return kernel

    def buffer(self, array: np.ndarray) -> cl.Buffer:
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, array.nbytes)
        cl.enqueue_copy(self.queue, buffer, array)
        return buffer

    def clear(self, buffer: cl.Buffer) -> None:
        cl.enqueue_fill_buffer(self.queue, buffer, np.int32(0), 0, buffer.size).wait()

    def fetch(self, buffer: cl.Buffer, dtype: Any) -> np.ndarray:
        array = np.empty(buffer.size // np.dtype(dtype).itemsize, dtype)
        cl.enqueue_copy(self.queue, array, buffer)
        return array

    def pinned(self, like: np.ndarray) -> np.ndarray:
        buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, like.nbytes)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        array, _ = cl.enqueue_map_buffer(self.queue, buffer, flags, 0, like.shape, like.dtype)
        array[...] = like
        return array


@dataclass
class Rig:
    """An aclasync context with default settings, and the peers that this machine has."""

    ctx: Context
    program: Program
    plain: Plain
    is_gpu: bool
    cupy: Any = None

    def bound(self, on_gpu: float | None, on_cpu: float | None = None) -> float | None:
        return on_gpu if self.is_gpu else on_cpu


@contextlib.asynccontextmanager
async def open_rig() -> AsyncIterator[Rig]:
    async with Context() as ctx:
        is_gpu = not ctx.cl_device.type & cl.device_type.CPU
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            yield Rig(ctx, await ctx.build(KERNELS), Plain(ctx.cl_device), is_gpu)


async def spins_per_second(ctx: Context, program: Program, state: Tensor) -> float:
    rounds = 2_000_000
    times = []
    for _ in range(4):
        began = perf_counter()
        await ctx.launch(program.spin, state, rounds, global_size=1)
        times.append(perf_counter() - began)
    return rounds / min(times)
