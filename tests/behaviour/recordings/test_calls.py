"""What a recording takes, gives and keeps, on real devices."""

import collections
import json

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, InvalidObjectStateError, Local, OutOfMemoryError

from ...helpers.checks import assert_holds, assert_same
from ...helpers.data import LARGE, ints, noise, ramp, values
from ...helpers.device import needs_images
from ...helpers.host_tasks import explode, held
from ...helpers.programs import SOURCE
from ...helpers.streams import collect, slowly
from ...helpers.waiting import other_tasks, settled

Pair = collections.namedtuple("Pair", ["first", "second"])


async def round_trip(scope, array):
    return await (await scope.upload(array)).read()


class Lazy:
    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __array__(self, dtype=None, copy=None):
        return self._array


@pytest.mark.parametrize("size", [0, 5, 100_000, LARGE])
async def test_arrays_of_every_kind_give_results_that_stay(any_ctx, size, tmp_path):
    recording = await any_ctx.record(round_trip, noise((2, size)))
    arrays = [noise((2, size), seed=seed) for seed in range(6)]
    pinned = await any_ctx.empty_pinned((2, size), np.float32)
    pinned[...] = arrays[3]
    np.save(tmp_path / "a.npy", arrays[5])
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r" if size else None)
    given = [arrays[0], np.asfortranarray(arrays[1]), arrays[2].astype(">f4"), pinned]
    given += [Lazy(arrays[4]), mapped]
    for _ in range(2):  # The second time, the results have memory that is being reused.
        results = [await recording(array) for array in given]
        async with any_ctx.stream(recording, given) as stream:
            results += [result async for result in stream]
        for result, array in zip(results, 2 * arrays, strict=True):
            assert_same(result, array)
        del results, result
    assert any_ctx.statistics().bytes_in_use == 0


async def test_nothing_runs_as_it_is_recorded_and_tensors_are_live(any_ctx):
    live, constant, total = await ints(any_ctx, 1), np.int32([10]), await ints(any_ctx, 0)

    async def function(scope, pair):
        assert isinstance(pair.first, np.ndarray)
        assert isinstance(pair.second, float)
        any_ctx.copyto(total, live)
        late = await scope.empty(2, np.int32, allocate=False)
        await late.allocate()
        await late.write(pair.first.T[1])
        return Pair(await round_trip(any_ctx, constant), [await late.read(), pair.second, "text"])

    recording = await any_ctx.record(function, Pair(ramp((2, 3)), 1.0))
    assert (await values(total), any_ctx.refcount) == ([0], 3)
    await live.write([2])
    first, (column, number, text) = await recording(Pair(ramp((2, 3)), 2.5))
    assert (first.tolist(), column.tolist(), number, text) == ([10], [1, 4], 2.5, "text")
    assert await values(total) == [2]


@pytest.mark.parametrize("size", [3, LARGE])
async def test_casts_are_checked_for_each_call_and_lose_nothing(any_ctx, size):
    narrow = await any_ctx.zeros(size, np.int16)

    async def function(scope, wide, out):
        await narrow.write(wide)
        await narrow.read(out=out)

    out = np.zeros(size, np.int8)
    recording = await any_ctx.record(function, np.zeros(size, np.int64), out)
    await recording(np.full(size, 7), out)
    with pytest.raises(InvalidArgumentError, match="70000 does not fit"):
        await recording(np.full(size, 70_000), out)
    await assert_holds(narrow, np.full(size, 7, np.int16))
    with pytest.raises(InvalidArgumentError, match="700 does not fit"):
        await recording(np.full(size, 700), out)
    assert (out == 7).all()


async def test_a_call_keeps_its_place_in_the_order_and_can_be_withdrawn(any_ctx):
    live = await ints(any_ctx, 1)

    async def function(scope, array):
        before = await live.read()
        await live.write(array)
        return before

    recording, seen = await any_ctx.record(function, np.int32([0])), []

    async def call(number):
        seen.append((await recording(np.int32([number])))[0])

    with held(any_ctx, live) as gate:
        async with other_tasks() as tasks:
            tasks.start_soon(call, 2)
            await settled()
            async with other_tasks() as cancelled:
                cancelled.start_soon(call, 99)
                await settled()
                cancelled.cancel_scope.cancel()
            for number in range(3, 23):
                tasks.start_soon(call, number)
                await settled()
            any_ctx.fill(live, -1)
            gate.open()
    assert (sorted(seen), await values(live)) == (list(range(1, 22)), [-1])


async def test_a_call_that_needs_a_failed_result_raises_its_cause(any_ctx):
    live = await ints(any_ctx, 1)
    recording = await any_ctx.record(lambda scope: live.read())
    with pytest.raises(Exception, match="it went wrong"):
        await any_ctx.run_host(explode, writes=[live])
    with pytest.raises(InvalidObjectStateError, match="it went wrong"):
        await recording()
    any_ctx.fill(live, 5)
    assert (await recording()).tolist() == [5]


async def test_it_keeps_what_it_uses_and_adoption_takes_that_along(device_ctx):
    async with device_ctx.open_scope() as maker:
        total = await ints(maker, 1)

        async def function(scope):
            program = await scope.build(SOURCE)
            (await scope.queue()).launch(program.affine, total, 2, 0, global_size=1)
            return await total.read()

        recording = device_ctx.adopt(await maker.record(function, name="doubler"))
    await total.aclose()
    assert not total.closed
    assert "keeps program" in device_ctx.describe()
    assert [(await recording())[0] for _ in range(3)] == [2, 4, 8]
    await recording.aclose()
    assert (total.closed, device_ctx.refcount) == (True, 0)
    with pytest.raises(InvalidObjectStateError, match="recording 'doubler' is closed"):
        await recording()


async def test_temporaries_share_memory_and_calls_wait_for_it(any_options):
    async def chain(scope, array):
        tensor = await scope.upload(array)
        for _ in range(20):
            scope.copyto(following := await scope.empty(tensor.shape, tensor.dtype), tensor)
            tensor = following
        return await tensor.read()

    arrays = [noise(1024, np.uint8, seed) for seed in range(30)]
    async with Context(**any_options, memory_limit=2048) as ctx:
        recording = await ctx.record(chain, arrays[0])
        for reserve in (0, 2048):
            async with ctx.stream(recording, arrays, reserve=reserve) as results:
                assert_same(np.array(await collect(results)), arrays)
        async with other_tasks() as tasks:
            for array in arrays:
                tasks.start_soon(recording, array)
        _kept = await ctx.empty(1, np.uint8)
        with pytest.raises(OutOfMemoryError, match="temporaries of recording"):
            await recording(arrays[0])
    assert ctx.statistics().peak_bytes == 2048


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("wrap", [iter, slowly])
async def test_each_item_of_a_refilled_buffer_has_its_own_data(any_ctx, size, wrap):
    buffer = np.empty(size, np.int32)

    def refill():
        for number in range(12):
            buffer[...] = number
            yield buffer if number != 5 else buffer[1:]

    async with any_ctx.stream(await any_ctx.record(round_trip, buffer), wrap(refill())) as results:
        got = [r if isinstance(r, type) else (r[0], r[-1]) for r in await collect(results)]
    assert got == [(n, n) for n in range(12)]


async def test_a_stream_reads_no_further_ahead_than_its_depth(any_ctx):
    taken = []

    def source():
        while True:
            taken.append(None)
            yield ramp(4)

    recording = await any_ctx.record(round_trip, ramp(4))
    async with any_ctx.stream(recording, source()) as results:
        for consumed in range(1, 30):
            await anext(results)
            await settled()
            assert consumed <= len(taken) <= consumed + 8


async def test_an_item_runs_though_the_next_never_comes_and_nobody_asks(any_ctx):
    live = await ints(any_ctx, 0)

    async def source():
        for number in range(1, 4):
            yield np.int32([number])
        await anyio.sleep_forever()

    recording = await any_ctx.record(lambda scope, array: live.write(array), np.int32([0]))
    async with any_ctx.stream(recording, source()):
        while await values(live) != [3]:
            await settled()
    assert any_ctx.statistics().pending_commands == 0


async def test_a_grouped_stream_accumulates_in_order_with_each_items_number(device_ctx):
    program, total = await device_ctx.build(SOURCE), await ints(device_ctx, 0)

    async def function(scope, item):
        scope.launch(program.affine, total, -1, item[1], global_size=1)
        return await round_trip(scope, item[0])

    items, wanted = [(np.int32([n]), n * n) for n in range(100)], 0
    for _, number in items:
        wanted = number - wanted
    async with device_ctx.stream(await device_ctx.record(function, items[0]), items) as results:
        assert [result[0] async for result in results] == list(range(100))
    assert await values(total) == [wanted]


@pytest.mark.parametrize("options", [{}, {"profiling": True}, {"out_of_order": True}])
@pytest.mark.parametrize("times", [0, 3, 500])
async def test_replays_keep_their_order_on_every_kind_of_queue(device_ctx, options, times):
    program, total = await device_ctx.build(SOURCE), await ints(device_ctx, 0, 0)
    queue = await device_ctx.queue(**options)

    async def step(scope, tensor, number):
        scope.fill(spare := await scope.empty(2, np.int32), number)
        scope.launch(program.add_to, tensor, spare, global_size=2)

    recording = await device_ctx.record(step, total, 0)
    for number in (1, 2, 2, 5):
        event = queue.replay(recording, total, number, times=times)
        device_ctx.launch(program.affine, total, 2, 0, global_size=2)
    assert await values(total) == [times * (16 + 16 + 8 + 10)] * 2
    await event
    if "profiling" in options and times:
        assert event.duration > 0


async def test_recordings_call_each_other_and_follow_the_events_they_were_given(any_ctx):
    first, second = await ints(any_ctx, 1), await ints(any_ctx, 2)
    inner = await any_ctx.record(round_trip, np.int32([0]))

    async def outer(scope, array):
        await scope.fill(second, 3, wait_for=[gate.event])
        return await inner(await inner(array)), await inner(np.int32([4]))

    with held(any_ctx, first) as gate:
        recording, results = await any_ctx.record(outer, np.int32([0])), []
        await inner.aclose()

        async def call():
            results.extend(await recording(np.int32([7])))

        async with other_tasks() as tasks:
            tasks.start_soon(call)
            await settled()
            assert not results
            gate.open()
    assert (np.ravel(results).tolist(), await values(second)) == ([7, 4], [3])


@needs_images
async def test_images_samplers_and_every_kind_of_argument_are_recorded(device_ctx):
    program = await device_ctx.build("""
    __kernel void look(read_only image2d_t image, sampler_t how, __global float *y, float2 k,
                       __constant float *c, __local float *spare, __global float *none)
    { int i = get_global_id(0); y[i] = k.x * read_imagef(image, how, (int2)(i, 1)).x + k.y + *c; }
    """)
    image = await device_ctx.image((2, 4), np.float32, channels=4)
    sampler = await device_ctx.sampler(normalized=False)
    table = await device_ctx.upload(np.ones(1 << 20, np.float32))

    async def function(scope, pixels, k, c):
        await image.write(pixels)
        scope.fill(image.region[:, :1], (k[0], 0, 0, 0))
        y = await scope.empty(4, np.float32)
        scope.launch(program.look, image, sampler, y, k, c, Local(16), None, global_size=4)
        return await y.read()

    pixels = ramp((2, 4, 4), np.float32)
    recording = await device_ctx.record(function, pixels, (1.0, 0.0), table[:1])
    await sampler.aclose()
    for k, start in ((2, 0), (3, 0), (3, 1024), (2, 7)):
        wanted = k * np.float32([k, 20, 24, 28]) + 1.5
        assert_same(await recording(pixels, (k, 0.5), table[start : start + 1]), wanted)


async def test_the_timeline_shows_each_call(device_options, tmp_path):
    async with Context(**device_options, trace=tmp_path / "trace.json") as ctx:
        tensor = await ints(ctx, 0)
        await (await ctx.record(round_trip, ramp(3), name="trip"))(ramp(3))

        async def step(scope):
            scope.fill(tensor, 1)

        await ctx.replay(await ctx.record(step, name="step"), times=200)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["name"] for event in events}
    assert {"call of recording 'trip'", "replay of recording 'step'"} <= names
