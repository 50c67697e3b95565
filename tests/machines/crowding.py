"""Random programs with a few large tensors, whose commands wait behind a map or a slow kernel.

So few tensors leave the line no choice: it must move those that held commands want, and those
that it has only just moved. No call may fail, and no tensor may keep going to and fro.
"""

import random

import anyio
import numpy as np

from aclasync import Context

from ..fake import SOURCE
from .sharing import Sharing
from .world import PATIENCE

UNIT = 64  # elements
UNITS = 8  # The device has room for these, and for the gates.
STEPS = 40


class Program:
    """Each tensor is listed with its values, or with ``None`` until it is first written."""

    def __init__(self, ctx, fake, kernels, gate, seed, may_spill, is_alone):
        self.ctx, self.fake, self.kernels, self.gate = ctx, fake, kernels, gate
        self.random = random.Random(seed)
        self.may_spill, self.is_alone = may_spill, is_alone
        self.tensors = []
        self.is_shut = False
        self.held_units = 0  # Closed images keep these until the gate opens.
        self.steps = 0

    def free_units(self):
        most = 3 * UNITS if self.may_spill else UNITS
        return most - self.held_units - sum(tensor.size for tensor, _ in self.tensors) // UNIT

    async def run(self, steps):
        rules = [self.make] * 3 + [self.bump, self.shift, self.follow_the_gate, self.pause]
        rules += [self.shut, self.shut, self.stall, self.close, self.read]
        rules += [self.host_task, self.add, self.visit, self.write, self.map, self.record]
        rules += [self.stream, self.borrow, self.image, self.image_over]
        self.steps += steps
        for _ in range(steps):
            await (self.random.choice(rules) if self.tensors else self.make)()

    def written(self):
        """Return any tensor and its values. A first write that it needs is not waited for."""
        entry = self.random.choice(self.tensors)
        if entry[1] is None:
            self.ctx.fill(entry[0], 5)
            entry[1] = np.full(entry[0].size, 5, np.uint32)
        return entry

    async def make(self):
        if (most := min(self.free_units(), UNITS - 2)) > 0:
            size = UNIT * self.random.randint(1, most)
            if self.random.random() < 0.5:
                self.tensors.append([await self.ctx.empty(size, np.uint32), None])
            else:
                values = np.arange(size, dtype=np.uint32)
                self.tensors.append([await self.ctx.upload(values), values])

    async def bump(self):
        tensor, values = self.written()
        self.ctx.launch(self.kernels.bump, tensor, 1, global_size=tensor.size)
        values[:] = 3 * values + 1

    async def shift(self):
        """It needs a temporary copy, for which the tensors that are made later must make way."""
        tensor, values = self.written()
        room = UNITS - tensor.size // UNIT if self.may_spill else self.free_units()
        if count := min(room * UNIT, tensor.size - 1):
            self.ctx.copyto(tensor[1 : count + 1], tensor[:count])
            values[1 : count + 1] = values[:count].copy()

    async def add(self):
        (x, source), (y, values) = self.written(), self.written()
        if x.size + y.size <= UNITS * UNIT:
            size = min(x.size, y.size)
            self.ctx.launch(self.kernels.add, x, y, 1, global_size=size)
            values[:size] = source[:size] + 1

    async def host_task(self):
        tensor, values = self.written()
        self.ctx.run_host(lambda array: np.add(array, 1, out=array), writes=[tensor])
        values += 1

    async def visit(self):
        """A child scope comes and goes, perhaps with a reservation, and perhaps cancelled."""
        if (most := min(self.free_units(), UNITS - 2)) > 0:
            size = UNIT * self.random.randint(1, most)
            # Another task's later commands could rightly lack the room that is reserved.
            reserve = self.random.choice([0, 4 * size * self.is_alone])
            with anyio.CancelScope() as cancel_scope:
                async with self.ctx.open_scope(reserve=reserve) as child:
                    child.fill(await child.empty(size, np.uint32), 1)
                    if self.random.random() < 0.5:
                        cancel_scope.cancel()
                        await anyio.lowlevel.checkpoint()

    async def follow_the_gate(self):
        """While the gate is shut, this holds all later commands on the tensor."""
        tensor, values = self.random.choice(self.tensors)
        self.ctx.copyto(tensor[:1], self.gate)
        if values is not None:
            values[0] = 0

    async def pause(self):
        for _ in range(self.random.randint(1, 30)):
            await anyio.lowlevel.checkpoint()

    async def shut(self):
        if not self.is_shut:
            self.is_shut = True
            async with self.gate.map():
                await self.follow_the_gate()
                await self.run(self.random.randint(1, 8))
            self.is_shut, self.held_units = False, 0

    async def stall(self):
        """Keep a kernel running, while the program goes on as far as it can."""

        async def release(hold):
            for _ in range(200):
                await anyio.lowlevel.checkpoint()
            hold.release()

        self.ctx.start_soon(release, self.fake.hold("bump"))
        await self.bump()

    async def close(self):
        if not self.is_shut:
            tensor, _ = self.tensors.pop(self.random.randrange(len(self.tensors)))
            if self.random.random() < 0.5:
                await tensor.aclose()
            else:
                tensor.close_soon()

    async def map(self):
        """It does not spill meanwhile, so a program that holds more may rightly lack room."""
        if not self.is_shut and not self.may_spill:
            tensor, values = self.written()
            async with tensor.map() as array:
                await self.pause()
                array += 1
            values += 1

    async def borrow(self):
        """Its tensor cannot move meanwhile, so no later call may need the room."""
        if not self.is_shut and self.is_alone:
            tensor, values = self.written()
            async with tensor.borrow() as array:
                await self.pause()
                array.fill_on(array.queue, 9)
            values[:] = 9

    async def image(self):
        """It does not spill while it is open, but earlier commands may need its room."""
        tensor, values = self.written()
        most = min(self.free_units(), UNITS - tensor.size // UNIT)
        if self.is_alone and most > 0:
            image = await self.ctx.image((self.random.randint(1, most), UNIT), np.uint32)
            self.held_units += image.shape[0] * self.is_shut
            self.ctx.fill(image, 4)
            await self.pause()
            await self.show(image, tensor)
            values[:UNIT] = 4

    async def image_over(self):
        (x, source), (y, values) = self.written(), self.written()
        if self.is_alone and x is not y and x.size + y.size <= UNITS * UNIT:
            image = await self.ctx.image((x.size // UNIT, UNIT), np.uint32, tensor=x)
            await self.pause()
            await self.show(image, y)
            values[:UNIT] = source[:UNIT]

    async def show(self, image, tensor):
        """Have a kernel put the first row of an image in a tensor, and close the image."""
        sampler = await self.ctx.sampler(normalized=False)
        self.ctx.launch(self.kernels.first_row, image, sampler, tensor, global_size=UNIT)
        await self.pause()
        image.close_soon()

    async def stream(self):
        """Each item has a tensor as large as it may be, and adds to one from outside."""
        total, values = self.written()
        most = min(self.free_units(), UNITS - total.size // UNIT)
        if self.is_shut or most <= 0:
            return

        async def item(scope, units):
            part = await scope.upload(np.full(units * UNIT, units, np.uint32))
            scope.launch(self.kernels.add, part, part, 1, global_size=part.size)
            scope.run_host(lambda x, y: np.add(y, x[0], out=y), reads=[part], writes=[total])
            return await part[:1].read() if units % 2 else None

        sizes = [self.random.randint(1, most) for _ in range(4)]
        reserve = self.random.choice([0, 4 * UNIT * most * self.is_alone])
        async with self.ctx.stream(item, sizes, reserve=reserve) as results:
            async for _ in results:
                await self.pause()
        values += sum(sizes) + len(sizes)

    async def record(self):
        if not self.is_shut:
            tensor, values = self.written()

            async def step(scope, y):
                scope.launch(self.kernels.bump, y, 1, global_size=y.size)

            recording = await self.ctx.record(step, tensor)
            self.ctx.replay(recording, tensor, times=2)
            recording.close_soon()
            values[:] = 9 * values + 4

    async def write(self):
        if not self.is_shut:
            entry = self.random.choice(self.tensors)
            entry[1] = np.full(entry[0].size, self.steps, np.uint32)
            await entry[0].write(entry[1])

    async def read(self):
        if not self.is_shut:
            tensor, values = self.written()
            np.testing.assert_array_equal(await tensor.read(), values)


async def run_crowded(seed, fake):
    """Return how many commands the driver has run for each step."""
    may_spill, count, sharing = seed % 2, 1 + (seed % 16 in (1, 7, 11, 13)), Sharing(seed)
    limit, programs = 4 * (UNITS * UNIT + count), []

    async def run(index, gate):
        async with ctx.open_scope(priority=sharing.priority()) as scope:
            program = Program(scope, fake, kernels, gate, 2 * seed + index, may_spill, count == 1)
            programs.append(program)
            await program.run(STEPS)
            for tensor, values in program.tensors:
                if values is not None:
                    np.testing.assert_array_equal(await tensor.read(), values)

    options = {"memory_limit": limit, "spill_limit": 20 * limit * may_spill}
    async with Context(**options, backlog=sharing.backlog, close_timeout=PATIENCE) as ctx:
        kernels = await ctx.build(SOURCE)
        gates = [await ctx.zeros(1, np.uint32) for _ in range(count)]
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                for index, gate in enumerate(gates):
                    tasks.start_soon(run, index, gate)
    return len(fake.ran) / sum(program.steps for program in programs)
