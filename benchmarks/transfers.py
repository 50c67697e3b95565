"""Moving one large array up and down."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from .harness import MIB, OURS, Contestant, Rig, Row, check, compare

PLAIN = "blocking pyopencl"
PINNED = "pinned pyopencl"


def _timed(
    prepare: Callable[[], Any], move: Callable[[], Any], fetch: Any, data: Any
) -> Contestant:
    """Spoil the destination, time ``move``, and compare all that arrived with ``data``."""

    async def call(fn: Callable[..., Any], *args: Any) -> Any:
        result = fn(*args)
        return await result if inspect.isawaitable(result) else result

    async def run() -> float:
        await call(prepare)
        began = perf_counter()
        result = await call(move)
        seconds = perf_counter() - began
        check(np.array_equal(await call(fetch, result), data), "a transfer")
        return seconds

    return run


async def large(rig: Rig) -> AsyncIterator[Row]:
    data = np.arange(512 * MIB // 4, dtype=np.uint32)
    queue, cupy = rig.plain.queue, rig.cupy
    buffer, out = rig.plain.buffer(data), np.zeros_like(data)
    pinned = rig.plain.pinned(data) if rig.is_gpu else None
    async with rig.ctx.open_scope() as scope:
        tensor = await scope.upload(data)

        def spoil_buffer() -> None:
            cl.enqueue_fill_buffer(queue, buffer, np.uint32(7), 0, data.nbytes).wait()

        def fetch_buffer(_: object) -> np.ndarray:
            cl.enqueue_copy(queue, out, buffer)
            return out

        def to_buffer(source: Any) -> Contestant:
            move = lambda: cl.enqueue_copy(queue, buffer, source)  # noqa: E731
            return _timed(spoil_buffer, move, fetch_buffer, data)

        def into(target: Any, move: Callable[[], Any]) -> Contestant:
            return _timed(lambda: target[::1000].fill(7), move, lambda _: target, data)

        def fresh(move: Callable[[], Any]) -> Contestant:
            return _timed(lambda: None, move, lambda result: result, data)

        ups = {
            OURS: _timed(
                lambda: scope.fill(tensor, 7),
                lambda: tensor.write(data),
                lambda _: tensor.read(out),
                data,
            ),
            PLAIN: to_buffer(data),
        }
        downs = {
            OURS: into(out, lambda: tensor.read(out)),
            PLAIN: into(out, lambda: cl.enqueue_copy(queue, out, buffer)),
        }
        kept: list[np.ndarray] = []

        async def read_and_keep() -> np.ndarray:
            kept.append(await tensor.read())
            return kept[-1]

        news = {OURS: fresh(tensor.read), PLAIN: fresh(lambda: rig.plain.fetch(buffer, np.uint32))}
        if pinned is not None:
            ups[PINNED] = to_buffer(pinned)
            downs[PINNED] = news[PINNED] = into(
                pinned, lambda: cl.enqueue_copy(queue, pinned, buffer)
            )
        if cupy is not None:
            theirs, sync = cupy.asarray(data), cupy.cuda.Device().synchronize
            ups["CuPy"] = _timed(
                lambda: (theirs.fill(7), sync()),
                lambda: (theirs.set(data), sync()),
                lambda _: theirs.get(out=out),
                data,
            )
            downs["CuPy"] = into(out, lambda: theirs.get(out=out))
            news["CuPy"] = fresh(theirs.get)
        for name, contestants, least in (
            ("upload an ordinary 512 MiB array", ups, rig.bound(4, 0.85)),
            ("download it into an existing array", downs, rig.bound(2, 0.85)),
            (
                "download it into a new array, and keep them all",
                news | {OURS: fresh(read_and_keep)},
                None,
            ),
            ("download it into a new array, and drop it", news, rig.bound(4, 0.85)),
        ):
            row = await compare(name, "ms", 5, contestants)
            kept.clear()
            for peer in list(contestants)[1:]:
                row.speedup(peer, least if peer == PLAIN else None)
            yield row
