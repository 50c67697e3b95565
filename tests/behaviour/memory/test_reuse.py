"""Reuse across sizes, `close_soon`, and tensors that nobody can reach."""

import collections
import gc

import anyio.lowlevel
import numpy as np
import pytest

from aclasync import Context, InvalidObjectStateError, OutOfMemoryError, Target

from ...helpers import gpu as helpers
from ...helpers.checks import assert_holds
from ...helpers.data import ints, noise, values
from ...helpers.errors import here
from ...helpers.gpu import START, equals
from ...helpers.host_tasks import held
from ...helpers.waiting import other_tasks

fake, gpu = helpers.fake, helpers.gpu
KIB = 1 << 10


@pytest.mark.parametrize("at_once", [1, 3, 16])
@pytest.mark.parametrize("least", [1, 200, 495])
async def test_random_sizes_take_at_most_twice_what_is_held(gpu, at_once, least):
    rng, live, most = np.random.default_rng(0), collections.deque(), 0
    for _ in range(300):
        if len(live) == at_once:
            await live.popleft().aclose()
        nbytes = int(KIB * np.exp(rng.uniform(np.log(least), np.log(500))))
        live.append(await gpu.ctx.empty(nbytes, np.uint8))
        in_use = gpu.ctx.statistics().bytes_in_use
        assert in_use == sum(tensor.nbytes for tensor in live) + START.nbytes
        most = max(most, in_use)
    assert gpu.ctx.statistics().peak_bytes <= 2 * most
    assert gpu.fake.calls.count("create_buffer") < 100


async def test_slack_gives_way_so_that_the_limit_can_be_used_to_the_byte(any_options):
    async with Context(**any_options, memory_limit=64 * KIB) as ctx:
        await (await ctx.empty(20 * KIB, np.uint8)).aclose()
        small = await ctx.upload(data := noise(11 * KIB, np.uint8))
        assert ctx.statistics().peak_bytes == 20 * KIB
        rest = await ctx.zeros(53 * KIB, np.uint8)
        ctx.copyto(rest[: 11 * KIB], small)
        await assert_holds(rest[: 11 * KIB], data)
        now = ctx.statistics()
        assert (now.bytes_in_use, now.bytes_spilled, now.bytes_set_aside) == (64 * KIB, 0, 0)
    assert ctx.statistics().peak_bytes == 64 * KIB


async def test_close_soon_refuses_new_uses_and_closes_after_the_pending_ones(any_ctx):
    tensor, copy = await ints(any_ctx, 7), await ints(any_ctx, 0)
    with held(any_ctx, tensor):
        any_ctx.copyto(copy, tensor)
        tensor.close_soon()
        tensor.close_soon()
        assert not tensor.closed
        with pytest.raises(InvalidObjectStateError, match="closing"):
            any_ctx.fill(tensor, 0)
    assert (await values(copy), tensor.closed) == ([7], True)
    copy.retain().close_soon()
    assert not copy.closed
    copy.release()
    assert copy.closed


async def operator(gpu, x):
    temporary, y = [await gpu.ctx.empty(x.shape, x.dtype) for _ in range(2)]
    gpu.ctx.launch(gpu.kernels.add, x, temporary, 1, global_size=x.size)
    gpu.ctx.launch(gpu.kernels.add, temporary, y, 2, global_size=x.size)
    temporary.close_soon()
    return y


async def chain(gpu, length):
    x = gpu.x
    for _ in range(length):
        x = await operator(gpu, x)
    return x


async def test_a_short_chain_of_operators_never_waits_and_needs_the_memory_of_a_few(gpu):
    with gpu.fake.hold("add"):
        x = await chain(gpu, 30)
    assert await equals(x, START + 90)
    assert gpu.ctx.statistics().peak_bytes <= 5 * START.nbytes


async def test_a_chain_of_operators_that_outruns_the_device_needs_the_memory_of_a_few(gpu):
    async def check():
        assert await equals(await chain(gpu, 150), START + 450)

    async with anyio.create_task_group() as tasks:
        with gpu.fake.hold("add"):
            tasks.start_soon(check)
            await anyio.wait_all_tasks_blocked()
    assert gpu.ctx.statistics().peak_bytes <= 5 * START.nbytes


async def test_a_chain_of_operators_never_waits_for_a_host_task(gpu):
    with held(gpu.ctx, gpu.x):
        x = await chain(gpu, 150)
    assert await equals(x, START + 450)


@pytest.mark.parametrize("use", ["fill", "write", "map", "cl_mem", "nothing"])
async def test_a_new_tensor_is_not_held_for_the_sake_of_a_closing_one(gpu, use):
    olds = [await gpu.ctx.upload(START + n) for n in range(4)]
    copies = [await gpu.ctx.zeros(START.shape, START.dtype) for _ in olds]
    with held(gpu.ctx, *olds):
        for old, copy in zip(olds, copies, strict=True):
            gpu.ctx.copyto(copy, old)
            old.close_soon()
        new = await gpu.ctx.empty(START.shape, START.dtype)
        if use == "fill":
            await gpu.ctx.fill(new, 9)
        elif use == "write":
            await new.write(0 * START)
        elif use == "map":
            async with new.map() as array:
                array[...] = 0
        elif use == "cl_mem":
            assert new.cl_mem is not None
        await new.aclose()
        await (await gpu.ctx.zeros(START.shape, START.dtype)).aclose()
    for n, copy in enumerate(copies):
        assert await equals(copy, START + n)


async def test_a_cell_can_be_run_again_and_again(any_options):
    async with Context(**any_options, memory_limit=40 * KIB) as ctx:
        for number in range(100):
            tensor = await ctx.upload(np.full(KIB * (5 + number % 11), number, np.uint8))
            assert (await tensor.read())[-1] == number


async def keep_by_recording(ctx, tensor):
    return await ctx.record(lambda scope: tensor.read())


async def keep_by_map(ctx, tensor):
    return tensor.map()


WAYS = {
    "a view": lambda ctx, t: t[1:].reshape(-1).readonly(),
    "a row": lambda ctx, t: t[0],
    "a region": lambda ctx, t: t.region[1:],
    "the regions": lambda ctx, t: t.region,
    "a map to come": keep_by_map,
    "retain": lambda ctx, t: t.retain(),
    "on_close": lambda ctx, t: t.on_close(list),
    "cl_mem": lambda ctx, t: t.cl_mem,
    "a recording": keep_by_recording,
    "an image": lambda ctx, t: ctx.image(t.shape, t.dtype, tensor=t),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_tensor_that_can_be_reached_in_any_way_is_never_taken(fake, way):
    async with Context(memory_limit=START.nbytes) as ctx:
        keeper = WAYS[way](ctx, await ctx.upload(START))
        keeper = await keeper if way in ("a map to come", "a recording", "an image") else keeper
        gc.collect()
        with pytest.raises(OutOfMemoryError):
            await ctx.zeros(START.shape, START.dtype)
        if way == "retain":
            keeper.release()
        elif way in ("a recording", "an image"):
            await keeper.aclose()
        del keeper
        gc.collect()
        if way not in ("on_close", "cl_mem"):
            await ctx.zeros(START.shape, START.dtype)


async def test_an_unreachable_tensor_stays_if_its_memory_would_spare_none(cpu_ctx):
    await cpu_ctx.zeros(10, np.uint8)
    await cpu_ctx.zeros(1000, np.uint8)
    assert cpu_ctx.refcount == 2


@pytest.mark.parametrize("check", [False, True])
async def test_dropped_tensors_do_not_pile_up_among_commands_that_borrow_their_size(check):
    source = """kernel void add(global const uint *a, global const uint *b, global uint *c) {
        c[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
    }"""
    async with Context(check=check) as ctx:
        add = (await ctx.build(source)).add
        wide = await ctx.upload(np.tile(START, 2))
        shifted = wide[1 : START.size + 1], wide[3 : START.size + 3]
        for _ in range(100):
            total = await ctx.upload(START)
            await ctx.launch(add, *shifted, total, global_size=START.size)
        assert await equals(total, np.roll(START, -1) + np.roll(START, -3))
        assert ctx.statistics().bytes_in_use <= 8 * START.nbytes


async def test_an_unreachable_tensors_commands_still_run(any_ctx):
    seen = []
    with held(any_ctx) as gate:
        for number in range(5):
            tensor = await ints(any_ctx, number)
            any_ctx.run_host(lambda a: seen.append(a[0]), reads=[tensor], wait_for=[gate.event])
    await any_ctx.finish()
    assert sorted(seen) == list(range(5))


async def test_the_error_names_the_largest_holders_and_their_lines():
    async with Context(Target.CPU, memory_limit=1000) as ctx:
        small = [await ctx.empty(10, np.uint8) for _ in range(7)]
        large, line = await ctx.empty(900, np.uint8, name="large"), here()
        with pytest.raises(OutOfMemoryError) as caught:
            await ctx.empty(100, np.uint8)
        first, *_, last = str(caught.value).split("holders are:\n")[1].splitlines()
        assert first == f"  900 bytes: tensor 'large' of the context, made at {line}"
        assert (last, large.closed, small[0].closed) == ("  and 3 more", False, False)


async def test_other_tasks_get_turns_while_a_large_scope_closes(cpu_ctx):
    counts = set()

    async def watch():
        while True:
            counts.add(cpu_ctx.refcount)
            await anyio.lowlevel.checkpoint()

    async with other_tasks() as tasks:
        async with cpu_ctx.open_scope() as scope:
            tensors = [await scope.empty(1, np.uint8) for _ in range(2000)]
            tasks.start_soon(watch)
        tasks.cancel_scope.cancel()
    assert all(tensor.closed for tensor in tensors)
    assert any(0 < count < 2000 for count in counts)
