"""Random streams and reserving jobs on a small device. All add into one total.

Each item fits alone beside the long-lived tensors, so nothing may hang or run out of memory.
"""

import random

import anyio
import numpy as np

from aclasync import Context

from ..fake import SOURCE
from .sharing import Sharing
from .world import PATIENCE

WIDTH = 128
UNIT = 4 * WIDTH
MOST = 6  # An item has at most this many units, and one more for a temporary copy.
KEPT = 3  # These are the total, a table, and a result that the consumer has.


class Work:
    """What the items of one context share."""

    def __init__(self, ctx, kernels, total, table, seed, sharing):
        self.ctx, self.kernels, self.total, self.table = ctx, kernels, total, table
        self.random = random.Random(seed)
        self.priority = sharing.priority
        self.may_reserve = False  # An inner reservation must fit within an outer one.
        self.lock = anyio.Lock()
        self.has_images = seed % 4 == 3
        self.exports = seed % 8 == 7  # What is exported cannot move, so items have no lock or map.
        self.added = np.zeros(WIDTH, np.uint32)

    async def dawdle(self):
        for _ in range(self.random.choice([0, 0, 1, 3])):
            await anyio.lowlevel.checkpoint()

    async def borrow_for_a_moment(self, scope, part, number, rows):
        """Take more memory under a reservation of its own, or inside a map or a lock."""
        inside = self.random.choice(["table", "own map", "lock", *["reserve"] * self.may_reserve])
        async with scope.open_scope(reserve=(inside == "reserve") * rows * UNIT) as child:
            if inside == "reserve":
                more = await child.empty((rows, WIDTH), np.uint32)
            elif inside == "own map":
                child.fill(part, 0)
                async with part.map() as array:
                    array[0] = number
                    await self.dawdle()
                    more = await child.empty((rows, WIDTH), np.uint32)
                    await self.dawdle()
                    array[1] = number
            else:
                async with self.lock if inside == "lock" else self.table.map():
                    await self.dawdle()
                    more = await child.empty((rows, WIDTH), np.uint32)
            child.copyto(more[0], part[0])
            assert (await more[0].read() == number).all()

    async def go_through_an_image(self, scope, part, number):
        """Copy a row to an image and back. The image has the room of the temporary copies."""
        await scope.finish()
        image = await scope.image(WIDTH, np.uint32)
        scope.copyto(image, part[0])
        scope.fill(part[0], 0)
        await self.dawdle()
        scope.copyto(part[0], image)
        assert (await part.read() == number).all()
        await image.aclose()

    async def hold_an_image(self, scope, parts):
        """Swap some tensors for an exported image, and close that before asking for more."""
        await scope.finish()
        for part in parts:
            await part.aclose()
        image = await scope.image((1 + sum(map(len, parts)), WIDTH), np.uint32)
        assert image.cl_mem is not None
        await self.dawdle()
        await image.aclose()

    async def consume(self):
        """Take nearly all the memory between two results, and perhaps wait for the items' work."""
        reserve = self.random.choice([0, 0, MOST * UNIT])
        async with self.ctx.open_scope(reserve=reserve) as scope:
            own = await scope.upload(np.full((MOST, WIDTH), 9, np.uint32))
            await self.dawdle()
            if not reserve and self.random.choice([True, False]):
                await self.random.choice([self.total, self.table]).read()
            assert (await own.read() == 9).all()

    async def item(self, scope, number, adopts=False):
        """Add some tensors to the total, and return one that is full of ``number``."""
        choose, parts, left = self.random.choice, [], self.random.randint(1, MOST)
        if left > 2 and not self.exports and choose([True, False, False]):
            parts.append(await scope.upload(np.full((2, WIDTH), number, np.uint32)))
            await self.dawdle()
            await self.borrow_for_a_moment(scope, parts[0], number, left - 2)
            left -= 2
        while left:
            left -= (rows := min(choose([1, 1, 2]), left))
            parts.append(await scope.upload(np.full((rows, WIDTH), number, np.uint32)))
            await self.dawdle()
        for part in parts:
            start = choose([0, 0, 0, 3])
            if start:  # The view is off the alignment, and needs a copy.
                x, y = part[0, start:], self.total[: WIDTH - start]
                scope.launch(self.kernels.mix, x, y, y, global_size=x.size)
                self.added[: WIDTH - start] += 5 * number
            elif choose([True, False, False]):
                scope.run_host(np.add, reads=[part[0], self.total], writes=[self.total])
                self.added += number
            else:
                scope.launch(self.kernels.mix, part[0], self.total, self.total, global_size=WIDTH)
                self.added += 5 * number
            await self.dawdle()
        if self.has_images:
            await self.go_through_an_image(scope, parts[-1], number)
        if self.exports:
            await self.hold_an_image(scope, parts[:-1])
        elif choose([True, False, False]):
            async with self.table.map("r") as array:
                assert (array == 7).all()
        if choose([True, False]):
            assert (await parts[-1].read() == number).all()
        return self.ctx.adopt(parts[-1]) if adopts and len(parts[-1]) == 1 else number

    async def stream(self):
        choose, first = self.random.choice, self.random.randrange(1000)
        numbers, adopts = range(first, first + self.random.randint(1, 7)), choose([True, False])
        options = {"depth": choose([2, 4, 8]), "reserve": choose([0, 0, 2, MOST + 1]) * UNIT}
        self.may_reserve = not options["reserve"]

        async def work(scope, number):
            return await self.item(scope, number, adopts)

        async with self.ctx.stream(work, numbers, priority=self.priority(), **options) as results:
            for number in numbers[: choose([None, None, 2])]:  # It may be left early.
                if not isinstance(result := await anext(results), int):
                    assert (await result.read() == number).all()
                    await result.aclose()
                else:
                    assert result == number
                await self.dawdle()
                if choose([True, False, False]):
                    await self.consume()

    async def recorded_stream(self):
        """Each item's call borrows its temporaries, and adds to the total."""

        async def add(scope, frame):
            x = await scope.upload(frame)
            scope.launch(self.kernels.mix, x[0], self.total, self.total, global_size=WIDTH)
            return await x[-1].read()

        rows, count = self.random.randint(1, MOST), self.random.randint(1, 7)
        frames = [np.full((rows, WIDTH), number, np.uint32) for number in range(count)]
        recording = await self.ctx.record(add, frames[0])
        async with self.ctx.stream(recording, frames, priority=self.priority()) as results:
            for number in range(count):
                assert (await anext(results) == number).all()
                self.added += 5 * number
                if self.random.choice([True, False]):
                    await self.consume()
        await recording.aclose()

    async def jobs(self):
        """Scopes that reserve all that they need. Some are cancelled, in line or later."""

        async def job(number, cancel_scope):
            reserve, priority = (MOST + 1) * UNIT, self.priority()
            with cancel_scope:
                async with self.ctx.open_scope(reserve=reserve, priority=priority) as scope:
                    await self.item(scope, number)

        self.may_reserve = True
        async with anyio.create_task_group() as tasks:
            for number in range(self.random.randint(1, 5)):
                tasks.start_soon(job, number, cancel_scope := anyio.CancelScope())
                await self.dawdle()
                if self.random.random() < 0.3:
                    cancel_scope.cancel()


async def run_streams(seed):
    limit = (MOST + 1 + KEPT + seed % 5) * UNIT
    options = {"memory_limit": limit, "spill_limit": 4 * UNIT * (seed % 7 > 4)}
    options["backlog"] = (sharing := Sharing(seed)).backlog
    async with Context(**options, close_timeout=PATIENCE, mode="fast_start") as ctx:
        total, table = await ctx.zeros(WIDTH, np.uint32), await ctx.empty(WIDTH, np.uint32)
        ctx.fill(table, 7)
        work = Work(ctx, await ctx.build(SOURCE), total, table, seed, sharing)
        with anyio.fail_after(PATIENCE):
            for _ in range(4):
                kinds = [work.stream, work.stream, work.recorded_stream, work.jobs]
                await work.random.choice(kinds)()
            np.testing.assert_array_equal(await total.read(), work.added)
        assert ctx.statistics().peak_bytes <= limit
        for tensor in (total, table):
            await tensor.aclose()
        await ctx.empty(limit, np.uint8)
