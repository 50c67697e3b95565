"""Random programs whose tensors crowd a small device, with NumPy in call order as the oracle.

All that a program holds fits with room to swap, so no call may fail. ``MACHINE_SOAK`` sets how
many programs each case runs with ``--soak``.
"""

import contextlib
import os
import random

import anyio
import numpy as np
import pytest

from aclasync import Context, OutOfMemoryError
from aclasync._memory import pinned as _pinned
from aclasync._memory import transfer as _transfer

from ..fake import SOURCE, fake_driver
from ..helpers import knobs
from ..helpers.device import DEVICE_FLAVOURS
from ..helpers.patches import force_staging
from ..helpers.waiting import until
from .crowding import run_crowded
from .sharing import Sharing
from .streams import run_streams
from .world import PATIENCE

STEPS = 120
QUICK = {"fake": 8, "device": 2, "staged": 2}
SOAK = int(os.environ.get("MACHINE_SOAK", 200))
SIZES = (3, 40, 128, 150, 200, 256, 300, 350, 384)
LARGEST = 4 * max(SIZES)
# In units of the largest tensor, these are memory_limit, spill_limit, and what programs may hold.
# The rest is for a command's three temporaries, for a child scope's tensor, and for a swap.
REGIMES = {"spilling": (8, 14, 15), "no spilling": (12, 0, 7)}
PINNED_FROM = _pinned.RECYCLED_FROM  # Most seeds lower it, so that small spills are pinned too.
RULES = []


def rule(weight):
    def register(method):
        RULES.extend([method] * weight)
        return method

    return register


class Program:
    """One task's tensors, each beside the array that it must equal."""

    def __init__(self, ctx, scope, kernels, seed, budget, sharing):
        self.ctx, self.scope, self.kernels, self.budget = ctx, scope, kernels, budget
        self.random = random.Random(seed)
        self.sharing = sharing
        self.pairs = []
        self.seen = []  # These pairs are what a host task saw, and what it should have seen.
        self.log = []
        self.most_spilled = 0

    async def run(self, steps):
        try:
            for _ in range(steps):
                step = self.random.choice(RULES) if len(self.pairs) > 2 else Program.make
                self.log.append(step.__name__)
                await step(self)
                self.check_limits()
            for tensor, values in self.pairs:
                np.testing.assert_array_equal(await tensor.read(), values)
            await self.scope.finish()
            for seen, expected in self.seen:
                np.testing.assert_array_equal(seen, expected)
        except Exception as error:
            error.add_note(f"after {len(self.log)} steps, the last of them {self.log[-12:]}")
            raise

    def check_limits(self):
        now = self.ctx.statistics()
        assert now.bytes_in_use <= now.peak_bytes <= now.memory_limit, now
        self.most_spilled = max(self.most_spilled, now.bytes_spilled)

    def number(self):
        return self.random.randrange(1, 1000)

    def open_scope(self):
        return self.scope.open_scope(priority=self.sharing.priority())

    def views(self, count):
        """Return equally long parts of different tensors, each with that of its array."""
        pairs = self.random.sample(self.pairs, count)
        most = min(values.size for _, values in pairs)
        length = self.random.choice([most, self.random.randint(1, most)])
        starts = [
            self.random.choice([0, self.random.randint(0, v.size - length)]) for _, v in pairs
        ]
        parts = [slice(start, start + length) for start in starts]
        return [(t[part], v[part]) for (t, v), part in zip(pairs, parts, strict=True)]

    def let_go(self, index):
        tensor, _ = self.pairs.pop(index)
        if self.random.random() < 0.5:
            tensor.close_soon()

    def make_room(self, size):
        while sum(values.nbytes for _, values in self.pairs) + 4 * size > self.budget:
            self.let_go(self.random.randrange(len(self.pairs)))

    @rule(6)
    async def make(self):
        self.make_room(size := self.random.choice(SIZES))
        values = np.arange(size, dtype=np.uint32) + self.number()
        how = self.random.choice(["upload", "zeros", "fill", "write"])
        if how == "upload":
            tensor = await self.scope.upload(values)
        elif how == "zeros":
            tensor, values[:] = await self.scope.zeros(size, np.uint32), 0
        else:
            tensor = await self.scope.empty(size, np.uint32)
            if how == "write":
                await tensor.write(values)
            else:
                values[:] = k = self.number()
                self.scope.fill(tensor, k)
        self.pairs.append((tensor, values))

    @rule(2)
    async def chain_operators(self):
        """Each result replaces its input, whose memory the next may inherit."""
        x, values = self.pairs.pop(self.random.randrange(len(self.pairs)))
        self.make_room(2 * values.size)
        for _ in range(self.random.randint(1, 5)):
            y, k = await self.scope.empty(values.size, np.uint32), self.number()
            self.scope.launch(self.kernels.add, x, y, k, global_size=values.size)
            if k % 2:
                x.close_soon()
            x, values = y, values + k
        self.pairs.append((x, values))

    @rule(1)
    async def close(self):
        index = self.random.randrange(len(self.pairs))
        if self.number() % 3:
            self.let_go(index)
        else:
            await self.pairs.pop(index)[0].aclose()

    @rule(1)
    async def keep_only_a_view(self):
        tensor, values = self.pairs.pop(self.random.randrange(len(self.pairs)))
        self.pairs.append((tensor[:], values))

    @rule(3)
    async def bump(self):
        [(y, values)], k = self.views(1), self.number()
        self.scope.launch(self.kernels.bump, y, k, global_size=y.size)
        values[:] = 3 * values + k

    @rule(3)
    async def mix(self):
        (a, first), (b, second), (y, values) = self.views(3)
        self.scope.launch(self.kernels.mix, a, b, y, global_size=y.size)
        values[:] = 5 * first + second

    @rule(2)
    async def copy(self):
        (x, source), (y, values) = self.views(2)
        self.scope.copyto(y, x)
        values[:] = source

    @rule(1)
    async def shift(self):
        """The two sides overlap, so the copy goes through a temporary."""
        tensor, values = self.random.choice(self.pairs)
        self.scope.copyto(tensor[1:], tensor[:-1])
        values[1:] = values[:-1].copy()

    @rule(2)
    async def read(self):
        [(x, values)] = self.views(1)
        np.testing.assert_array_equal(await x.read(), values)

    @rule(2)
    async def write(self):
        [(y, values)] = self.views(1)
        values[:] = np.arange(values.size) + self.number()
        await y.write(values)

    @rule(1)
    async def map(self):
        (y, values), (x, source) = self.views(2)
        async with y.map() as array:
            np.testing.assert_array_equal(array, values)
            self.scope.launch(self.kernels.bump, y, 1, global_size=y.size)  # The map holds it.
            array[:] = await x.read()
        values[:] = 3 * source + 1

    @rule(2)
    async def host_task(self):
        (x, source), (y, values) = self.views(2)
        seen = np.zeros_like(source)

        def accumulate(x, y):
            seen[:] = x
            y += x

        self.scope.run_host(accumulate, reads=[x], writes=[y])
        self.seen.append((seen, source.copy()))
        values += source

    @rule(1)
    async def withdraw(self):
        """A cancelled scope's commands have only read what outlives it."""
        with anyio.CancelScope() as cancel_scope:
            async with self.open_scope() as child:
                scratch = await child.empty(max(SIZES), np.uint32)
                for _ in range(3):
                    [(x, _)] = self.views(1)
                    child.launch(self.kernels.add, x, scratch[: x.size], 1, global_size=x.size)
                cancel_scope.cancel()
                await anyio.lowlevel.checkpoint()
        assert scratch.closed

    @rule(1)
    async def end_a_scope_with_work_pending(self):
        """Its launches write a tensor that outlives it, and may be behind a host task."""
        self.make_room(max(SIZES))
        total, values = (
            await self.scope.zeros(max(SIZES), np.uint32),
            np.zeros(max(SIZES), np.uint32),
        )
        count = self.random.randint(1, self.budget // LARGEST - 1)
        self.make_room((count + 1) * max(SIZES))
        async with self.open_scope() as child:
            parts = [await child.upload(np.full_like(values, n)) for n in range(count)]
            if self.number() % 2:
                child.run_host(lambda _: None, writes=[total])
            for n, part in enumerate(parts):
                child.launch(self.kernels.mix, part, total, total, global_size=total.size)
                values += 5 * n
        self.pairs.append((total, values))

    @rule(1)
    async def cancel_a_read(self):
        [(x, values)] = self.views(1)

        async def read():
            np.testing.assert_array_equal(await x.read(), values)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            for _ in range(self.random.randint(1, 3)):
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()

    @rule(1)
    async def record(self):
        (x, source), (y, values) = self.views(2)

        async def step(child, y, k):
            temporary = await child.empty(y.size, np.uint32)
            child.launch(self.kernels.add, x, temporary, k, global_size=y.size)
            child.launch(self.kernels.mix, temporary, y, y, global_size=y.size)

        recording = await self.scope.record(step, y, 0)
        for times in self.random.choices([None, 1, 3], k=2):
            k = self.number()
            if times is None:
                await recording(y, k)
            else:
                self.scope.replay(recording, y, k, times=times)
            values += (times or 1) * 5 * (source + k)
        recording.close_soon()


async def run_programs(seed, regime):
    """Return the most that was spilled. Odd seeds share the memory between two tasks."""
    memory_limit, spill_limit, budget = [LARGEST * n for n in REGIMES[regime]]
    count, programs, sharing = 1 + seed % 2, [], Sharing(seed)

    async def run(index):
        async with ctx.open_scope(priority=sharing.priority()) as scope:
            share = (budget - (count - 1) * LARGEST) // count
            program = Program(ctx, scope, kernels, 2 * seed + index, share, sharing)
            programs.append(program)
            await program.run(STEPS // count)

    async def describe_a_hang():
        """Print the state before the timeout changes it. pytest shows that with the failure."""
        await anyio.sleep(PATIENCE / 2)
        print(f"seed {seed}", [program.log[-12:] for program in programs])
        print(ctx.statistics())
        ctx.dump()

    options = {"memory_limit": memory_limit, "spill_limit": spill_limit, "backlog": sharing.backlog}
    async with Context(**options, close_timeout=PATIENCE, mode="fast_start") as ctx:
        kernels = await ctx.build(SOURCE)
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as watchdog:
                watchdog.start_soon(describe_a_hang)
                async with anyio.create_task_group() as tasks:
                    for index in range(count):
                        tasks.start_soon(run, index)
                watchdog.cancel_scope.cancel()
        left = ctx.statistics()
        assert (left.bytes_in_use, left.bytes_spilled, left.live_resources) == (0, 0, 1)
        await ctx.empty(memory_limit, np.uint8)
    most_spilled = max(program.most_spilled for program in programs)
    assert most_spilled <= spill_limit
    return most_spilled


def seeds_for(loop, request, quick):
    first = 100_000 * (loop == "asyncio")
    return range(first, first + (SOAK if request.config.getoption("--soak") else quick))


@contextlib.contextmanager
def seeded(seed, monkeypatch, flavour="fake"):
    """Set the knobs that go with a seed, and name that in an error. Yields the fake, if any."""
    knobs.set_turn(monkeypatch, [0, 1e6, 200e-6][seed % 3])
    monkeypatch.setattr(_pinned, "RECYCLED_FROM", 1 if seed % 5 < 3 else PINNED_FROM)
    driver = fake_driver(seed=seed, sluggish=seed % 4 > 1)
    try:
        with driver if flavour == "fake" else contextlib.nullcontext() as fake:
            yield fake
    except Exception as error:
        error.add_note(f"with seed {seed}")
        raise


@pytest.fixture
def run_seeds(flavour, loop, monkeypatch, request):
    """Return a function that runs ``main(seed, *args)`` for each seed, and lists the results."""
    if flavour == "staged":
        force_staging(monkeypatch)
    for name in ("INLINE", "INLINE_ALONE", "PIECE"):  # Larger tensors move as large ones do.
        monkeypatch.setattr(_transfer, name, LARGEST // 2)
    seeds = seeds_for(loop, request, QUICK[flavour])

    def run_one(main, seed, *args):
        with seeded(seed, monkeypatch, flavour):
            return anyio.run(main, seed, *args, backend=loop)

    return lambda main, *args: [run_one(main, seed, *args) for seed in seeds]


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("flavour", ["fake", *DEVICE_FLAVOURS])
def test_crowded_tensors_keep_their_contents(run_seeds, regime):
    assert any(run_seeds(run_programs, regime)) == (regime == "spilling")


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("flavour", ["fake", *DEVICE_FLAVOURS])
def test_crowded_streams_and_reservations_finish(run_seeds, monkeypatch):
    knobs.set_idle_tensor_age(monkeypatch, 0.005)
    run_seeds(run_streams)


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_few_large_tensors_take_turns(loop, monkeypatch, request):
    knobs.set_idle_tensor_age(monkeypatch, 0.005)
    for seed in seeds_for(loop, request, 32):
        with seeded(seed, monkeypatch) as fake:
            assert anyio.run(run_crowded, seed, fake, backend=loop) < 10


async def test_tensors_that_fill_both_areas_leave_no_room_and_lose_nothing():
    with fake_driver():
        async with Context(memory_limit=2000, spill_limit=3500) as ctx:
            tensors = [await ctx.upload(np.full(1000, n, np.uint8)) for n in range(5)]
            with pytest.raises(OutOfMemoryError, match="spill_limit"):
                await ctx.empty(1000, np.uint8)
            assert ctx.statistics().bytes_spilled == 3000
            for n, tensor in enumerate(tensors):
                assert (await tensor.read() == n).all()


# The programs above found these, which they meet only now and then.


async def test_others_spill_where_the_slack_is_that_of_a_borrowed_tensor():
    async with Context(memory_limit=8000, spill_limit=8000) as ctx:
        await (await ctx.empty(2000, np.uint8)).aclose()
        roomy = await ctx.zeros(1000, np.uint8)
        idle = await ctx.upload(np.full(3000, 7, np.uint8))
        async with roomy.borrow():
            await ctx.empty(4000, np.uint8)
        assert ctx.statistics().bytes_spilled == idle.nbytes
        assert (await idle.read() == 7).all()


async def test_a_mapped_tensor_sheds_its_slack_and_keeps_what_was_written():
    with fake_driver():
        async with Context(memory_limit=8000) as ctx:
            await (await ctx.empty(2000, np.uint8)).aclose()
            roomy = await ctx.zeros(1000, np.uint8)
            await ctx.empty(3000, np.uint8)
            async with roomy.map() as array:
                array[:500] = 1
                await ctx.empty(4000, np.uint8)
                array[500:] = 2
            assert (await roomy.read() == np.repeat([1, 2], 500)).all()


async def test_a_tensor_that_cannot_come_back_from_shedding_its_slack_loses_nothing():
    with fake_driver() as fake:
        async with Context(memory_limit=8000) as ctx:
            await (await ctx.empty(2000, np.uint8)).aclose()
            roomy = await ctx.upload(np.full(1000, 7, np.uint8))
            refusal = fake.inject("resources", call="create_buffer", skip=1)
            await ctx.empty(7000, np.uint8)
            await until(lambda: refusal.hit)
            now = ctx.statistics()
            assert (await roomy.read() == 7).all()
    assert now.bytes_set_aside == roomy.nbytes
    assert now.bytes_pooled >= 0
    assert now.bytes_in_use <= now.peak_bytes


@pytest.mark.parametrize("sizes", [(256,), (256, 200, 150)])
@pytest.mark.parametrize("priority", [None, 1])
async def test_a_task_that_runs_ahead_leaves_its_commands_room_to_swap(sizes, priority):
    with fake_driver(sluggish=True):
        context = Context(memory_limit=4096, spill_limit=12288)
        async with context, context.open_scope(priority=priority) as ctx:
            kernels = await ctx.build(SOURCE)
            tensors = [await ctx.zeros(sizes[n % len(sizes)], np.uint32) for n in range(12)]
            for _ in range(10):
                for n, x in enumerate(tensors):
                    tensors[n] = await ctx.empty(x.size, np.uint32)
                    ctx.launch(kernels.add, x, tensors[n], 1, global_size=x.size)
                    x.close_soon()
            for tensor in tensors:
                assert (await tensor.read() == 10).all()
