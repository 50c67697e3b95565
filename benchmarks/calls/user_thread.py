"""How a NumPy thread of the user's fares while a task awaits short kernels, and how they do."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from functools import partial
from time import perf_counter

import numpy as np
import trio

from ..harness import OURS, Contestant, Goal, Rig, Row, check, compare, spins_per_second
from .case import ASYNCIO, PYOPENCL, Options
from .loops import OtherLoop, other_loop
from .verdict import judge

PACE = "a NumPy thread's pace"
_ALONE = "the thread alone"
_ROUNDS = 3
_ROUND_SECONDS = 0.08


@contextlib.contextmanager
def _numpy_thread(paces: list[float]) -> Iterator[None]:
    """Run a thread that needs the GIL between short NumPy calls, and note its steps a second."""
    has_begun, must_stop, steps = threading.Event(), threading.Event(), 0
    source, out = np.ones((2, 1 << 16), np.float32)

    def work() -> None:
        nonlocal steps
        has_begun.set()
        while not must_stop.is_set():
            np.add(source, source, out=out)
            steps += 1

    thread = threading.Thread(target=work)
    thread.start()
    try:
        has_begun.wait()
        before, began = steps, perf_counter()
        yield
        paces.append((steps - before) / (perf_counter() - began))
    finally:
        must_stop.set()
        thread.join()


async def rows(rig: Rig, options: Options, other: OtherLoop | None) -> AsyncIterator[Row]:
    """Yield the thread's pace, and then the time of each kernel in the same rounds."""
    seconds, start = options.rng(PACE).uniform(0.3e-3, 0.6e-3), np.ones(1, np.uint32)
    rate = await spins_per_second(rig.ctx, rig.program, await rig.ctx.upload(start))
    spins, count = int(rate * seconds), round(_ROUND_SECONDS / seconds)
    paces: dict[str, list[float]] = {side: [] for side in (_ALONE, OURS, PYOPENCL, ASYNCIO)}
    results: set[int] = set()

    async def alone() -> float:
        with _numpy_thread(paces[_ALONE]):
            await trio.sleep(_ROUND_SECONDS)
        return _ROUND_SECONDS

    async def ours(side: str, rig: Rig) -> float:
        async with rig.ctx.open_scope() as scope:
            state = await scope.upload(start)
            with _numpy_thread(paces[side]):
                began = perf_counter()
                for _ in range(count):
                    await scope.launch(rig.program.spin, state, spins, global_size=1)
                each = (perf_counter() - began) / count
            results.add(int((await state.read())[0]))
        return each

    async def blocking() -> float:
        state, spin = rig.plain.buffer(start), rig.plain.kernel("spin", np.int64)
        with _numpy_thread(paces[PYOPENCL]):
            began = perf_counter()
            for _ in range(count):
                spin(rig.plain.queue, (1,), None, state, spins).wait()
            each = (perf_counter() - began) / count
        results.add(int(rig.plain.fetch(state, np.uint32)[0]))
        return each

    sides: dict[str, Contestant] = {OURS: partial(ours, OURS, rig), PYOPENCL: blocking}
    if other:
        sides[ASYNCIO] = other.running(partial(ours, ASYNCIO, other.rig))
    name = f"awaited kernels beside it ({seconds * 1e3:.2f} ms)"
    kernels = await compare(name, "µs", _ROUNDS, sides | {_ALONE: alone}, warm_up=0)
    del kernels.samples[_ALONE]
    check(len(results) == 1, name)
    shares = {side: list(100 * np.divide(paces[side], paces[_ALONE])) for side in sides}
    pace = Row(PACE, "%", shares)
    for side in sides:
        if side != PYOPENCL:
            pace.goals.append(Goal(f"% kept beside {side}", pace.median(side), rig.bound(40)))
    yield pace
    yield judge(kernels, None)


async def user_thread(rig: Rig, options: Options) -> AsyncIterator[Row]:
    with other_loop(rig, options.with_asyncio) as other:
        async for row in rows(rig, options, other):
            yield row
