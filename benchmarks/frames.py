"""Frames that go up, through a kernel and down, by each kind of stream and each kind of input."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import trio

from aclasync import Context, Executor, Scope

from . import pipelines
from .harness import KERNELS, MIB, Contestant, Goal, Rig, Row, check, compare

SERIAL = "pyopencl"
_KIB = 1 << 10
# Each size has the frames in one run, and the least speeds on a GPU: plain, and recorded.
_SIZES = {
    64 * _KIB: (800, 0.5, 1.6),
    MIB: (200, 1.1, 2.0),
    4 * MIB: (96, 2.3, 3.0),
    8 * MIB: (64, 3.5, 4.0),
    32 * MIB: (40, 4.2, 4.7),
}
_ON_A_CPU = 0.8


class Input(NamedTuple):
    """How a stream is given its frames."""

    make: Callable[[Sequence[np.ndarray], int], Iterable[np.ndarray]]
    options: dict[str, Any]


def _listed(frames: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    return list(islice(cycle(frames), count))


def _new_arrays(frames: Sequence[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """They are made before the clock starts, and the generator keeps none that it has given."""
    made = [frame.copy() for frame in reversed(_listed(frames, count))]
    return (made.pop() for _ in range(count))


def _kept_arrays(frames: Sequence[np.ndarray], count: int) -> Iterator[np.ndarray]:
    yield from _listed(frames, count)


_INPUTS = {
    "a list": Input(_listed, {}),
    "new arrays": Input(_new_arrays, {}),
    "new arrays, in_thread": Input(_new_arrays, {"in_thread": True}),
    "kept arrays, copied": Input(_kept_arrays, {}),
}


async def _functions(scope: Scope, example: np.ndarray) -> dict[str, Any]:
    kernel = (await scope.build(KERNELS)).affine

    async def process(scope: Scope, frame: np.ndarray) -> np.ndarray:
        x = await scope.upload(frame)
        y = await scope.empty(x.shape, x.dtype)
        scope.launch(kernel, x, y, 2.0, global_size=x.size)
        return await y.read()

    return {"plain": process, "recorded": await scope.record(process, example)}


def _check_lasts(lasts: list[float], frames: Sequence[np.ndarray], count: int) -> None:
    check(lasts == [2 * frame[-1] + 1 for frame in _listed(frames, count)], "a stream of frames")


async def _timed(
    scope: Scope, fn: Any, given: Input, frames: Sequence[np.ndarray], count: int
) -> float:
    items, began = given.make(frames, count), perf_counter()
    async with scope.stream(fn, items, **given.options) as results:
        lasts = [result[-1] async for result in results]
    seconds = perf_counter() - began
    _check_lasts(lasts, frames, count)
    return seconds / count


def _timed_in_executor(gpu: Executor, fn: Any, frames: Sequence[np.ndarray], count: int) -> float:
    items, began = _listed(frames, count), perf_counter()
    with gpu.stream(fn, items) as results:
        lasts = [result[-1] for result in results]
    seconds = perf_counter() - began
    _check_lasts(lasts, frames, count)
    return seconds / count


class _OnAsyncio:
    """A context on an asyncio loop, which runs on another thread while it is asked for work."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    async def run(self, work: Awaitable[Any]) -> Any:
        return await trio.to_thread.run_sync(self._loop.run_until_complete, work)

    def close(self) -> None:
        self._loop.close()


async def _rows(rig: Rig, nbytes: int, gpu: Executor, other: _OnAsyncio, ctx: Context) -> list[Row]:
    frames, (count, *goals) = pipelines.frames(nbytes), _SIZES[nbytes]
    count = count if rig.is_gpu else max(count // 2, 16)
    size = f"{nbytes / MIB:.3g} MiB" if nbytes >= MIB else f"{nbytes // _KIB} KiB"
    serial = await pipelines.contestant(pipelines.serial(rig, frames), frames, count // 2)
    rows = []
    async with rig.ctx.open_scope() as scope:
        on_trio = await _functions(scope, frames[0])
        on_asyncio = await other.run(_functions(ctx, frames[0]))
        in_executor = gpu.run(_functions, frames[0])
        for (kind, fn), goal in zip(on_trio.items(), goals, strict=True):
            ours: dict[str, Contestant] = {
                name: partial(_timed, scope, fn, given, frames, count)
                for name, given in _INPUTS.items()
            }
            listed = partial(_timed, ctx, on_asyncio[kind], _INPUTS["a list"], frames, count)
            ours["a list, on asyncio"] = lambda listed=listed: other.run(listed())  # type: ignore[misc]
            blocking = partial(_timed_in_executor, gpu, in_executor[kind], frames, count)
            ours["a list, Executor"] = partial(trio.to_thread.run_sync, blocking)
            row = await compare(f"{kind}, frames of {size}", "µs", 3, {**ours, SERIAL: serial})
            for name in ours:
                least = {"a list": 1.0, "new arrays": 0.8}.get(name)
                least = least and least * (goal if rig.is_gpu else _ON_A_CPU)
                row.goals.append(Goal(name, row.median(SERIAL) / row.median(name), least))
            rows.append(row)
    return rows


async def frames(rig: Rig) -> AsyncIterator[Row]:
    other, device = _OnAsyncio(), rig.ctx.cl_device
    ctx = await other.run(Context(device=device).open())
    try:
        with Executor(device=device) as gpu:
            for nbytes in _SIZES:
                for row in await _rows(rig, nbytes, gpu, other, ctx):
                    yield row
    finally:
        await other.run(ctx.aclose())
        other.close()
