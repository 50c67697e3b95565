"""Lets the small requests of service.py share one upload, one set of launches and one read."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from edges import BINS, RADIUS, SOURCE, TILE, EdgeDetector
from pixels import Grey

from aclasync import Program, Scope, Tensor


class Batcher:
    """Runs one batch at a time. The pictures of one shape that arrive meanwhile form the next.

    No timer gathers them, so a lone picture goes at once, and batches grow with the load.
    """

    def __init__(self, work: Callable[[Grey], Awaitable[Grey]], max_pixels: int) -> None:
        self.work = work
        self.max_pixels = max_pixels  # for all the pictures of a batch together
        self.waiting: dict[asyncio.Future[Grey], Grey] = {}
        self.has_arrivals = asyncio.Event()

    async def submit(self, picture: Grey) -> Grey:
        """A request that is cancelled gives up its place, and does not disturb its batch."""
        result: asyncio.Future[Grey] = asyncio.Future()
        self.waiting[result] = picture
        self.has_arrivals.set()
        try:
            return await result
        finally:
            self.waiting.pop(result, None)

    async def serve(self) -> None:
        while True:
            await self.has_arrivals.wait()
            self.has_arrivals.clear()
            while self.waiting:
                await self.run_batch()

    async def run_batch(self) -> None:
        oldest = next(iter(self.waiting.values()))
        alike = [key for key, picture in self.waiting.items() if picture.shape == oldest.shape]
        batch = alike[: self.max_pixels // oldest.size]
        try:
            outputs = await self.work(np.stack([self.waiting.pop(result) for result in batch]))
        except Exception as error:
            for result in batch:
                if not result.cancelled():
                    result.set_exception(error)
        else:
            for result, output in zip(batch, outputs, strict=True):
                if not result.cancelled():
                    result.set_result(output)


@dataclass(frozen=True)
class StackDetector:
    """The filters of an `EdgeDetector`, for a stack of pictures at once."""

    filters: EdgeDetector
    program: Program

    @classmethod
    async def create(cls, scope: Scope) -> Self:
        sources = [SOURCE, Path(__file__).with_name("batches.cl")]
        program = await scope.build(sources, defines={"RADIUS": RADIUS, "BINS": BINS})
        return cls(await EdgeDetector.create(scope), program)

    async def edges(self, scope: Scope, stack: Grey, blurs: int) -> Tensor:
        """Blur each picture so many times, and find its edges."""
        frames = await scope.upload(stack, name="frames")
        spare = await scope.empty(frames.shape, frames.dtype, name="edges")
        count, height, width = stack.shape
        grid = {"global_size": (width, height, count), "local_size": (*TILE, 1), "round_up": True}
        blur = self.program.blur_stack.bind(weights=self.filters.gauss, size=(width, height))

        async def blur_once(scope: Scope) -> None:
            scope.launch(blur, frames, spare, (1, 0), **grid)
            scope.launch(blur, spare, frames, (0, 1), **grid)

        if blurs == 1:
            await blur_once(scope)
        else:
            # Priorities do not order the event loop's tasks, so a thousand launches from Python
            # would keep urgent requests waiting. A replay costs the loop far less.
            scope.replay(await scope.record(blur_once), times=blurs)
        gradient = self.program.gradient_stack
        scope.launch(gradient, frames, spare, self.filters.sobel, (width, height), **grid)
        return spare
