"""Recordings in streams and under `spill_limit`: groups, items that do not fit, and failures."""

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from aclasync import AclError, DeviceError, InvalidArgumentError

from ...fake import SOURCE
from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.contexts import built, one_context
from ...helpers.data import noise
from ...helpers.gpu import START, equals, open_gpu
from ...helpers.streams import collect
from ...helpers.waiting import settled, until

_, root, scope = one_context("device", "staged")
program = built(SOURCE)
fake, gpu = helpers.fake, helpers.gpu
SIZE = START.nbytes


@pytest.fixture(scope="module", params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


async def outcomes(scope, fn, items, **options):
    async with scope.stream(fn, items, **options) as results:
        return await collect(results)


async def check_groups(scope, kernels, width, count, kind):
    async def work(scope, item):
        a, b = await scope.upload(item["a"]), await scope.upload(item["b"])
        y, z = await scope.empty(a.shape, a.dtype), await scope.empty(a.shape, a.dtype)
        scope.launch(kernels.mix, a, b, y, global_size=y.size)
        scope.launch(kernels.bump, y, item["k"], global_size=y.size)
        scope.fill(z, item["k"])
        scope.copyto(z.region[1:, 1:], y.region[:2, 1:])
        await z[0].write(item["a"][2])
        return await y.read(), await z.read(), await y.region[1:, :1].read()

    def expected(a, b, k):
        y, z = 3 * (5 * a + b) + k, np.full_like(a, k)
        z[1:, 1:], z[0] = y[:2, 1:], a[2]
        return y, z, y[1:, :1]

    data = noise((count, 2, 3, 2 * width), np.uint32)
    items = [{"a": a[:, ::2], "b": b[:, :width].copy(), "k": k} for k, (a, b) in enumerate(data)]
    results = await outcomes(scope, await scope.record(work, items[0]), kind(items))
    for item, result in zip(items, results, strict=True):
        assert all(map(np.array_equal, result, expected(**item)))


GROUPS = pytest.mark.parametrize(("width", "count"), [(7, 37), (4099, 21), (30011, 11)])


@GROUPS
@pytest.mark.parametrize("kind", [list, iter])
async def test_each_item_of_a_group_gets_its_own_results(scope, program, width, count, kind):
    await check_groups(scope, program, width, count, kind)


@GROUPS
async def test_so_it_does_on_a_gpu_where_groups_share_their_calls(gpu, monkeypatch, width, count):
    knobs.set_turn(monkeypatch, float("inf"))
    await check_groups(gpu.ctx, gpu.kernels, width, count, list)
    assert gpu.fake.calls.count("flush") < count


async def test_an_odd_item_in_a_group_has_its_own_outcome(scope, program, monkeypatch, tmp_path):
    async def add(scope, item):
        x = await scope.upload(item[0])
        scope.launch(program.add, x, x, item[1], global_size=x.size)
        return (await x.read()).tolist() if item[0].size < 9 else await x.read()

    knobs.set_turn(monkeypatch, float("inf"))
    np.save(tmp_path / "a.npy", START)
    items = [(START, n) for n in range(9)]
    items[2], items[4] = (START[:2], 2), (START, -1)
    items[7] = (np.load(tmp_path / "a.npy", mmap_mode="r"), 7)
    results = await outcomes(scope, await scope.record(add, items[0]), items)
    assert (results[2], results[4]) == ([2, 3], InvalidArgumentError)
    assert all(np.array_equal(results[n], START + n) for n in (0, 1, 3, 5, 6, 7, 8))


@pytest.mark.parametrize("reserve", [0, SIZE])
async def test_items_that_do_not_fit_write_to_a_shared_tensor_in_their_turn(
    scope, program, reserve
):
    total = await scope.zeros(1, np.uint32)

    async def fold(scope, frame):
        for _ in range(5 * (frame.size == 1)):
            await anyio.lowlevel.checkpoint()
        x = await scope.upload(frame)
        scope.launch(program.mix, total, x, total, global_size=1)

    frames = [np.full(1 if n % 5 == 2 else 4, n, np.uint32) for n in range(13)]
    recording = await scope.record(fold, frames[0])
    assert await outcomes(scope, recording, frames, reserve=reserve) == [None] * 13
    assert await equals(total, [sum(n * 5 ** (12 - n) for n in range(13)) % 2**32])


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
async def test_calls_that_end_badly_give_their_staging_blocks_back(gpu, ending):
    async def work(scope, frame):
        x = await scope.upload(frame)
        gpu.bump(x, 1, scope)
        return await x.read()

    recording = await gpu.ctx.record(work, START)
    await recording(START)
    pinned = gpu.ctx.statistics().bytes_pinned
    for _ in range(40):
        if ending == "fails":
            gpu.fake.inject("status", call="launch")
            with pytest.raises(DeviceError):
                await recording(START)
            continue
        async with anyio.create_task_group() as tasks:
            with gpu.fake.hold("bump") as hold:
                tasks.start_soon(recording, START)
                await until(hold.entered.is_set)
                tasks.cancel_scope.cancel()
    assert np.array_equal(await recording(START), 3 * START + 1)
    assert gpu.ctx.statistics().bytes_pinned == pinned


@pytest.fixture
async def small_gpu(fake, anyio_backend):
    """The device has room for three tensors."""
    async with open_gpu(fake, memory_limit=3 * SIZE + 512, spill_limit=40 * SIZE) as gpu:
        yield gpu
    assert gpu.ctx.statistics().bytes_spilled == 0


async def record_a_sum_of_six(gpu):
    """Six temporaries are alive at once. `summed` has what a call makes of its tensor."""

    async def work(scope, x):
        parts = [await scope.empty(x.shape, x.dtype) for _ in range(6)]
        for k, part in enumerate(parts):
            scope.launch(gpu.kernels.add, x, part, k, global_size=x.size)
        for part in parts:
            scope.launch(gpu.kernels.mix, part, x, x, global_size=x.size)
        await scope.zeros(0, x.dtype)

    return await gpu.ctx.record(work, gpu.x)


def summed(x):
    return x + 5 * (6 * x + 15)


async def test_temporaries_that_do_not_fit_together_take_turns(small_gpu):
    ctx, x = small_gpu.ctx, small_gpu.x
    recording = await record_a_sum_of_six(small_gpu)

    async def on_a_frame(scope, frame):
        scope.replay(recording, tensor := await scope.upload(frame))
        return await tensor.read()

    await recording(x)
    await ctx.replay(recording, x, times=2)
    assert await equals(x, summed(summed(summed(START))))
    frames = [START + n for n in range(5)]
    results = await outcomes(ctx, await ctx.record(on_a_frame, START), frames)
    assert np.array_equal(results, summed(np.array(frames)))
    now = ctx.statistics()
    assert now.bytes_in_use + now.bytes_spilled == SIZE


async def test_small_items_on_tensors_that_do_not_fit_together(small_gpu, monkeypatch):
    ctx = small_gpu.ctx
    tables = [await ctx.upload(START + n) for n in range(6)]

    async def work(scope, frame):
        x = await scope.upload(frame)
        for table in tables:
            scope.launch(small_gpu.kernels.mix, table, x, x, global_size=1)
        return await x.read()

    knobs.set_turn(monkeypatch, float("inf"))
    frames = [START[n : n + 1] for n in range(6)]
    results = await outcomes(ctx, await ctx.record(work, frames[0]), frames, depth=4)
    assert np.array_equal(results, np.array(frames) + 75)


@pytest.mark.parametrize("skip", [0, 3, 11])
@pytest.mark.parametrize("verb", ["call", "replay"])
async def test_such_a_call_that_fails_leaves_nothing(small_gpu, verb, skip):
    ctx, x = small_gpu.ctx, small_gpu.x
    recording = await record_a_sum_of_six(small_gpu)
    small_gpu.fake.inject("status", call="launch", skip=skip)
    with pytest.raises(AclError):
        await (recording(x) if verb == "call" else ctx.replay(recording, x))
    await x.write(START)
    await recording(x)
    assert await equals(x, summed(START))
    now = ctx.statistics()
    assert now.bytes_in_use + now.bytes_spilled == SIZE


@pytest.mark.parametrize("held_at", ["a map", "add", "mix"])
async def test_such_a_call_that_is_cancelled_is_all_or_nothing(small_gpu, held_at):
    ctx, x, y = small_gpu.ctx, small_gpu.x, await small_gpu.ctx.zeros(1, np.uint32)
    inner = await record_a_sum_of_six(small_gpu)

    async def work(scope):
        scope.replay(inner, x)
        scope.fill(y, 1)

    async def hold_a_map():
        async with x.map():
            is_mapped.set()
            await may_end.wait()

    recording, is_mapped, may_end = await ctx.record(work), anyio.Event(), anyio.Event()
    if held_at == "a map":
        ctx.start_soon(hold_a_map)
        await is_mapped.wait()
    async with anyio.create_task_group() as tasks:
        with small_gpu.fake.hold(held_at) as hold:
            tasks.start_soon(recording)
            await until(lambda: is_mapped.is_set() or hold.entered.is_set())
            await settled()
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await settled()
            may_end.set()
    has_run = held_at != "a map"
    assert await equals(x, summed(START) if has_run else START)
    assert await equals(y, [has_run])
    now = ctx.statistics()
    assert now.bytes_in_use + now.bytes_spilled < 2 * SIZE
