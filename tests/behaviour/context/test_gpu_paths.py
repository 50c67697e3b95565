"""What only a GPU's driver does to the package, on the fake, which reports any stall or race."""

import contextlib

import anyio
import numpy as np
import pytest

from aclasync import Context, DeviceError, InvalidObjectStateError, LeakError, OutOfMemoryError

from ...fake import SOURCE
from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.data import MIB
from ...helpers.gpu import START, equals, open_gpu
from ...helpers.host_tasks import Gate
from ...helpers.waiting import until

fake, gpu = helpers.fake, helpers.gpu
two_devices = pytest.mark.parametrize("fake", [{"devices": 2}], indirect=True, ids=["two devices"])


# Calls that stall while a kernel runs


@pytest.mark.parametrize("size", [1, 20_000, 300_000, 3_000_000])
async def test_ordinary_memory_moves_beside_a_running_kernel(gpu, size):
    array = np.arange(size, dtype=np.uint32)
    async with gpu.busy():
        assert await equals(await gpu.ctx.upload(array), array)
    assert gpu.ctx.statistics().bytes_staged >= 2 * array.nbytes


async def test_pinned_memory_moves_beside_a_running_kernel_with_no_staging(gpu):
    source, out = [await gpu.ctx.empty_pinned(MIB, np.uint32) for _ in range(2)]
    source[:] = 5
    staged = gpu.ctx.statistics().bytes_staged
    async with gpu.busy():
        await (await gpu.ctx.upload(source)).read(out)
    assert (out == 5).all()
    assert gpu.ctx.statistics().bytes_staged == staged


@pytest.mark.parametrize("direction", ["upload", "download"])
async def test_a_cancelled_transfer_is_waited_for_and_keeps_its_event(gpu, direction):
    array = await gpu.ctx.empty_pinned(START.shape, START.dtype)
    array[:] = START

    async def transfer():
        with scope:
            await (gpu.x.write(array) if direction == "upload" else gpu.x.read(array))
        gpu.fake.reclaim(array)

    scope = anyio.CancelScope()
    async with anyio.create_task_group() as tasks:
        with gpu.fake.hold(direction) as hold:
            tasks.start_soon(transfer)
            await until(hold.entered.is_set)
            scope.cancel()
            await anyio.wait_all_tasks_blocked()
            assert gpu.x.refcount == 1


async def test_closing_things_beside_a_running_kernel_stops_nothing(gpu):
    program = await gpu.ctx.build(SOURCE)
    async with gpu.busy():
        async with gpu.ctx.open_scope() as scope:
            await gpu.bump(await scope.zeros(1024, np.uint32), queue=await scope.queue())
            await scope.sampler()
            await scope.image((4, 4), np.uint32)
        await program.aclose()
        await gpu.bump(gpu.x)
        assert await equals(gpu.x, 3 * START + 1)


async def test_an_idle_device_gets_its_memory_back(gpu, monkeypatch):
    knobs.set_idle_pool_age(monkeypatch, 0.001)
    knobs.set_kept_programs(monkeypatch, 0)
    await gpu.pool(4096)
    await gpu.kernels.aclose()
    await until(lambda: len(gpu.fake.live("buffer")) == 1 and not gpu.fake.live("program"))


async def test_the_compiler_stops_no_launch(gpu):
    with gpu.fake.hold("compile") as hold:
        gpu.ctx.start_soon(gpu.ctx.build, f"{SOURCE} // another")
        await until(hold.entered.is_set)
        await gpu.bump(gpu.x)


async def _release(gpu):
    await gpu.pool(MIB)
    await gpu.ctx.empty(MIB + 4, np.uint8)


STALLS = {
    "load": lambda gpu: gpu.ctx.build(f"{SOURCE} // another"),
    "pin": lambda gpu: gpu.ctx.empty_pinned(MIB, np.uint8),
    "release": _release,
    "launch": lambda gpu: gpu.bump(gpu.x[128:], 0, kernel="big_stack").wait(),
}


@pytest.mark.parametrize("call", STALLS)
async def test_commands_are_held_while_a_call_waits_for_a_kernel(fake, call):
    async with open_gpu(fake, memory_limit=2 * MIB) as gpu:
        head = gpu.x[:128]
        async with gpu.busy():
            gpu.ctx.start_soon(STALLS[call], gpu)
            await until(lambda: gpu.driver.stalled == call)
            events = [gpu.ctx.fill(head, 1), gpu.bump(head, 2), gpu.bump(head, 3)]
            await anyio.wait_all_tasks_blocked()
            assert all(event.cl_event is None and not event.done for event in events)
        assert await equals(head, [18] * 128)


@pytest.mark.parametrize("out_of_order", [False, True])
async def test_a_thousand_launches_do_not_fill_the_queue(gpu, out_of_order):
    queue = await gpu.ctx.queue(out_of_order=out_of_order)
    wanted = START
    with gpu.fake.hold("bump"):
        for k in range(1000):
            gpu.bump(gpu.x, k, queue)
            wanted = 3 * wanted + k
    assert await equals(gpu.x, wanted)


@pytest.mark.parametrize(("copies", "axes", "depth"), [(20, 8, None), (1, 12, 340)])
async def test_copies_of_many_steps_do_not_fill_the_queue(gpu, copies, axes, depth):
    """One call of the driver covers three axes, so a copy takes 32 or 512."""
    array, key = np.arange(3**axes, dtype=np.uint32).reshape((3,) * axes), (slice(2),) * axes
    source, target = await gpu.ctx.upload(array), await gpu.ctx.empty((2,) * axes, np.uint32)
    with gpu.fake.hold("copy"):
        for _ in range(copies):
            gpu.ctx.copyto(target, source.region[key])
        await until(lambda: len(gpu.driver.device.pending) >= (depth or knobs.lane_share()))
    assert await equals(target, array[key])


async def test_opening_a_context_leaves_the_loop_free(fake):
    async def use():
        async with Context():
            pass

    async with anyio.create_task_group() as tasks:
        with fake.hold("close") as closing:
            with fake.hold("open") as opening:
                tasks.start_soon(use)
                await until(opening.entered.is_set)
            await until(closing.entered.is_set)


# Behind the gate


async def test_commands_behind_the_gate_are_withdrawn_with_their_scope(gpu):
    async with gpu.stalled():
        async with gpu.ctx.open_scope() as scope:
            event = gpu.bump(await scope.empty(START.shape, START.dtype), queue=scope)
            scope.start_soon(gpu.x[:8].write, START[8:16])
            scope.cancel_scope.cancel()
        with anyio.CancelScope() as timeout:
            gpu.ctx.start_soon(_cancel_when_blocked, timeout)
            await gpu.x.write(START + 1)
    with pytest.raises(InvalidObjectStateError, match="withdrawn"):
        await event
    assert await equals(gpu.x, START)


async def _cancel_when_blocked(scope):
    await anyio.wait_all_tasks_blocked()
    scope.cancel()


async def test_commands_retire_behind_the_gate_without_dropping_events(gpu):
    with gpu.fake.hold("bump") as hold:
        for _ in range(300):
            await gpu.ctx.fill(gpu.x, 0)
        gpu.bump(gpu.x[1:])
        await _stall_then_release(gpu, hold)


async def _stall_then_release(gpu, hold):
    async with gpu.stalled():
        hold.release()
        await until(lambda: not gpu.x.refcount)


async def test_a_borrow_that_ends_behind_the_gate_drops_no_event_there(gpu):
    with gpu.fake.hold("marker") as hold:

        async def stall():
            await until(hold.entered.is_set)
            await _stall_then_release(gpu, hold)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stall)
            async with gpu.x.borrow() as array:
                array.fill(3)
    assert await equals(gpu.x, [3] * 256)


# The first launch of a kernel with a big stack


async def test_only_the_first_launch_of_a_big_stack_waits_for_the_device(gpu):
    first, second = (gpu.bump(gpu.x, k, kernel="big_stack") for k in (1, 2))
    await second
    assert first.done
    async with gpu.busy():
        await gpu.bump(gpu.x, 3, kernel="big_stack")
    assert await equals(gpu.x, 27 * START + 18)


async def test_a_refused_first_launch_leaves_the_next_one_slow(gpu):
    gpu.fake.inject("resources", call="launch")
    with pytest.raises(DeviceError):
        await gpu.bump(gpu.x[:128], kernel="big_stack")
    await gpu.bump(gpu.x[128:], kernel="big_stack")
    assert await equals(gpu.x[128:], 3 * START[128:] + 1)


@two_devices
async def test_a_big_stack_has_a_first_launch_on_each_device(gpu):
    for device in (0, 1):
        await gpu.bump(gpu.x, 0, await gpu.ctx.queue(device=device), "big_stack")
    assert await equals(gpu.x, 9 * START)


# Failures


async def test_a_command_whose_flush_failed_is_waited_for_on_a_thread(gpu):
    gpu.fake.inject("resources", call="flush")
    with gpu.fake.hold("bump"):
        event = gpu.bump(gpu.x)
        await until(lambda: "finish" in gpu.fake.calls)
        assert not event.done
    await event
    assert await equals(gpu.x, 3 * START + 1)


async def test_the_queue_of_a_failed_flush_outlasts_the_wait_on_it(fake):
    async def use():
        async with open_gpu(fake) as gpu:
            fake.inject("resources", call="flush")
            gpu.ctx.fill(gpu.x, 0)
            gpu.ctx.fill(gpu.x, 1)  # whose flush serves both
            await gpu.ctx.finish()

    async with anyio.create_task_group() as tasks:
        with fake.hold("finish") as hold:
            tasks.start_soon(use)
            await until(hold.entered.is_set)
            await anyio.wait_all_tasks_blocked()
            for _ in range(20):  # ample for a close that does not wait
                await anyio.sleep(0.001)
            assert not fake.drivers[0].closed


async def test_a_queue_that_can_be_neither_flushed_nor_finished_loses_the_context(fake):
    async with open_gpu(fake) as gpu:
        fake.inject("resources", call="flush")
        fake.inject("resources", call="finish")
        with fake.hold("bump"), pytest.raises(DeviceError, match="stuck"):
            await gpu.bump(gpu.x)


NEEDS_MEMORY = {
    "create_buffer": lambda gpu: gpu.ctx.empty(8, np.uint8),
    "create_image": lambda gpu: gpu.ctx.image((4, 4), np.uint32),
    "launch": lambda gpu: gpu.bump(gpu.x),
    "fill": lambda gpu: gpu.ctx.fill(gpu.x, 1),
    "copy": lambda gpu: gpu.ctx.copyto(gpu.x[:8], gpu.x[8:16]),
    "start_transfer": lambda gpu: gpu.ctx.upload(START),
    "transfer": lambda gpu: gpu.ctx.upload(np.zeros(5 * MIB, np.uint8)),
}


@pytest.mark.parametrize("call", NEEDS_MEMORY)
async def test_a_call_that_finds_no_memory_is_retried_once_the_pool_is_empty(gpu, call):
    """Drivers allocate lazily, so a buffer's first use is where they run out."""
    await gpu.pool(MIB)
    injection = gpu.fake.inject("memory", call=call)
    await NEEDS_MEMORY[call](gpu)
    assert injection.hit
    assert gpu.ctx.statistics().bytes_pooled == 0


@pytest.mark.parametrize("call", NEEDS_MEMORY)
async def test_retries_end_when_memory_stays_short(gpu, call):
    await gpu.pool(MIB)
    gpu.fake.inject("memory", call=call, times=float("inf"))
    with pytest.raises(OutOfMemoryError):
        await NEEDS_MEMORY[call](gpu)


async def test_a_starved_command_keeps_its_place_in_the_order(gpu):
    await gpu.pool(MIB)
    gpu.fake.inject("memory", call="launch")
    gpu.bump(gpu.x, 1)
    gpu.bump(gpu.x, 2, await gpu.ctx.queue())
    assert await equals(gpu.x, 9 * START + 5)


@pytest.mark.parametrize("refuser", ["limit", "driver"])
async def test_unrelated_closes_do_not_use_up_a_starved_commands_retries(fake, refuser):
    async with open_gpu(fake, memory_limit=MIB if refuser == "limit" else None) as gpu:
        others = [(await gpu.ctx.empty(1, np.uint8)).retain() for _ in range(4)]
        for other in others:
            with pytest.raises(LeakError):
                await other.aclose()
        await gpu.pool(MIB - START.nbytes - 4)
        fake.capacity = MIB
        event = gpu.bump(gpu.x[1:])  # whose temporary copy needs the pooled block's room
        for other in others:
            other.release()
        await event


async def test_temporary_copies_take_turns_under_the_limit(fake):
    async with open_gpu(fake, memory_limit=START.nbytes + 300) as gpu:
        with fake.hold("bump"):
            for start in (1, 65, 129):
                gpu.bump(gpu.x[start : start + 63])
        wanted = np.where((START % 64 > 0) & (START < 192), 3 * START + 1, START)
        assert await equals(gpu.x, wanted)


async def _map(gpu):
    async with gpu.x.map():
        pass


async def _reserve(gpu):
    async with gpu.ctx.open_scope(reserve=MIB):
        pass


async def _stream(gpu):
    async def item(scope, k):
        await gpu.bump(gpu.x, k, scope)

    async with gpu.ctx.stream(item, range(100), depth=3) as results:
        async for _ in results:
            pass


async def _write_exported(gpu):
    """Any other small write returns with no wait."""
    assert gpu.x.cl_mem is not None
    await gpu.x.write(START)


WAITS = {
    "event": lambda gpu: gpu.bump(gpu.x),
    "finish": lambda gpu: gpu.ctx.finish(),
    "read": lambda gpu: gpu.x.read(),
    "write": _write_exported,
    "host task": lambda gpu: gpu.ctx.run_host(print, reads=[gpu.x]),
    "map": _map,
    "reserve": _reserve,
    "stream": _stream,
    "build": STALLS["load"],
    "pin": STALLS["pin"],
    "big stack": STALLS["launch"],
}


async def _expect_loss(wait, gpu):
    with pytest.raises(DeviceError) as caught:
        await wait(gpu)
    assert caught.value.code == -9999


@pytest.mark.parametrize("wait", WAITS)
async def test_a_lost_device_fails_each_waiter_and_each_later_call(fake, wait):
    async with open_gpu(fake, memory_limit=MIB) as gpu:
        with fake.hold("bump"):
            gpu.bump(gpu.x)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_expect_loss, WAITS[wait], gpu)
                await anyio.wait_all_tasks_blocked()
                fake.lose()
        for later in WAITS.values():
            await _expect_loss(later, gpu)


@pytest.mark.parametrize("call", NEEDS_MEMORY)
async def test_a_loss_is_for_good_whichever_call_finds_it(fake, call):
    async with open_gpu(fake) as gpu:
        await gpu.pool(100)
        fake.inject("lost", call=call)
        await _expect_loss(NEEDS_MEMORY[call], gpu)
        await _expect_loss(lambda gpu: gpu.ctx.empty(100, np.uint8), gpu)


async def test_a_map_that_is_open_at_the_loss_stays_readable_and_fails_at_its_end(fake):
    async def use(gpu):
        async with gpu.x[:128].map() as array:
            fake.inject("lost", call="launch")
            await _expect_loss(lambda gpu: gpu.bump(gpu.x[128:]), gpu)
            assert np.array_equal(array, START[:128])

    async with open_gpu(fake) as gpu:
        await _expect_loss(use, gpu)


async def test_a_host_task_that_runs_at_the_loss_is_waited_for(fake):
    async with open_gpu(fake) as gpu:
        with Gate() as gate:
            event = gpu.ctx.run_host(gate, writes=[gpu.x[:128]])
            await until(gate.entered.is_set)
            fake.lose()
            await _expect_loss(lambda gpu: gpu.bump(gpu.x[128:]), gpu)
            assert not event.done
        await _expect_loss(lambda gpu: event, gpu)


async def test_a_loss_that_nobody_saw_comes_out_of_the_context(fake):
    async def use(_):
        async with open_gpu(fake) as gpu:
            gpu.bump(gpu.x)
            fake.lose()

    await _expect_loss(use, None)


@pytest.mark.parametrize("behind", [None, *STALLS])
@pytest.mark.parametrize("nested", [False, True])
async def test_close_timeout_gives_up_on_an_endless_kernel_and_frees_nothing(fake, nested, behind):
    async def use():
        async with (
            open_gpu(fake, close_timeout=0.05, memory_limit=2 * MIB) as gpu,
            gpu.ctx.open_scope() if nested else contextlib.nullcontext(gpu.ctx) as scope,
        ):
            gpu.bump(await scope.empty(8, np.uint32), queue=scope)
            if behind is not None:
                scope.start_soon(STALLS[behind], gpu)
                await until(lambda: gpu.driver.stalled)
                scope.cancel_scope.cancel()

    with fake.hold("bump"):
        with pytest.RaisesGroup(
            pytest.RaisesExc(DeviceError, match="close_timeout"),
            allow_unwrapped=True,
            flatten_subgroups=True,
        ):
            await use()
        assert not fake.drivers[0].closed
        assert 32 in [buffer.cost for buffer in fake.live("buffer")]


# Several devices, each with its own memory


@two_devices
async def test_parts_of_one_buffer_do_not_run_on_two_devices_at_once(gpu):
    queues = [await gpu.ctx.queue(device=device) for device in (0, 1)]
    with gpu.fake.hold("bump"):
        for _ in range(3):
            for queue, half in zip(queues, gpu.x.reshape(2, -1), strict=True):
                gpu.bump(half, 0, queue)
    await gpu.x[:4].write(27 * START[:4])
    assert await equals(gpu.x, 27 * START)


@two_devices
async def test_two_devices_read_one_buffer_side_by_side(gpu):
    async with gpu.ctx.open_scope(device=1) as scope:
        ours, theirs = await gpu.ctx.empty(256, np.uint32), await scope.empty(256, np.uint32)
        with gpu.fake.hold("add"):
            gpu.ctx.launch(gpu.kernels.add, gpu.x, ours, 1, global_size=256)
            scope.launch(
                gpu.kernels.add_without_const, gpu.x.readonly(), theirs, 2, global_size=256
            )
            assert await equals(theirs, START + 2)


@two_devices
async def test_a_stream_spreads_over_the_devices(gpu):
    async def item(scope, k):
        tensor = await scope.upload(START)
        gpu.bump(tensor[1:], k, scope)
        return (await tensor.read())[1]

    async with gpu.ctx.stream(item, range(8), depth=4) as results:
        assert [result async for result in results] == list(range(3, 11))
    assert {device for name, device in gpu.fake.ran if name == "bump"} == {0, 1}


@pytest.mark.parametrize("written", ["outer", "inner"])
async def test_a_borrow_waits_for_the_queues_of_those_that_were_open_with_it(gpu, written):
    async with gpu.ctx.open_scope() as job:
        own = await job.zeros(4, np.uint32)
        outer, inner = (gpu.x, own) if written == "outer" else (own, gpu.x)
        async with outer.borrow() as first, inner.borrow() as second:
            ours, theirs = (first, second) if written == "outer" else (second, first)
            ours.fill_on(theirs.queue, 5)
            gpu.bump(gpu.x)
    assert await equals(gpu.x, np.full(256, 16, np.uint32))


@pytest.mark.parametrize("nbytes", [1024, 4096, 4099])
async def test_a_large_fill_is_split(gpu, monkeypatch, nbytes):
    knobs.set_largest_fill(monkeypatch, 1024)
    tensor = await gpu.ctx.zeros(nbytes, np.uint8)
    assert not (await tensor.read()).any()
    gpu.ctx.fill(tensor, 7)
    assert set(await tensor.read()) == {7}
    assert gpu.fake.calls.count("fill") == 2 * -(-nbytes // 1024)
