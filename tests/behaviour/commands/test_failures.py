"""No failure is silent: invalid tensors, unseen errors, on_error, and a lost device."""

import dataclasses
import logging
import threading
import weakref

import numpy as np
import pytest

import aclasync
from aclasync import Context, DeviceError, InvalidObjectStateError

from ...helpers.data import ints, values
from ...helpers.errors import Boom, notes
from ...helpers.host_tasks import affine, explode, held, nothing
from ...helpers.patches import DriverStatus
from ...helpers.programs import SOURCE
from ...helpers.waiting import other_tasks, settled, until

MAX_UNSEEN = 100  # The manual gives this cap on the unseen failures that a scope keeps.
OUT_OF_RESOURCES = -5
ILLEGAL_ACCESS = -9999  # NVIDIA's, after which nothing works


async def spoiled(scope, *numbers):
    tensor = await ints(scope, *numbers, name="frame")
    with pytest.raises(Boom):
        await scope.run_host(explode, writes=[tensor])
    return tensor


async def assert_invalid(tensor):
    with pytest.raises(InvalidObjectStateError, match="invalid") as caught:
        await tensor.read()
    assert isinstance(caught.value.__cause__, Boom)


async def test_every_use_of_an_invalid_tensor_raises_with_the_cause(any_ctx):
    tensor, other = await spoiled(any_ctx, 1), await ints(any_ctx, 2)
    for use in (
        tensor.read,
        lambda: tensor.map("r"),
        lambda: tensor.map("rw"),
        lambda: any_ctx.copyto(other, tensor),
        lambda: any_ctx.run_host(nothing, reads=[tensor], writes=[other]),
    ):
        with pytest.raises(InvalidObjectStateError, match="'frame' are invalid") as caught:
            await use()
        assert isinstance(caught.value.__cause__, Boom)
    assert tensor.refcount == 0
    assert await values(other) == [2]


@pytest.mark.parametrize("mend", ["write", "fill", "copyto"])
@pytest.mark.parametrize("known", [True, False], ids=["after the failure", "before it"])
async def test_replacing_the_contents_makes_a_tensor_valid(any_ctx, mend, known):
    tensor, good = await ints(any_ctx, 1), await ints(any_ctx, 7)
    with held(any_ctx, tensor, then=explode) as gate:
        if known:
            gate.open()
            await until(lambda: gate.event.done)
        if mend == "write":
            gate.open()
            await tensor.write([7])
        else:
            getattr(any_ctx, mend)(tensor, 7 if mend == "fill" else good)
        any_ctx.run_host(affine(2, 0), writes=[tensor])
    assert await values(tensor) == [14]
    with pytest.raises(Boom):
        await gate.event


async def test_validity_goes_by_byte_range(any_ctx):
    tensor = await ints(any_ctx, 1, 2, 3, 4)
    with pytest.raises(Boom):
        await any_ctx.run_host(explode, reads=[tensor[:1]], writes=[tensor[1:3]])
    assert (await values(tensor[:1]), await values(tensor[3:])) == ([1], [4])
    await any_ctx.fill(tensor[1:2], 0)
    assert await values(tensor[:2]) == [1, 0]
    await assert_invalid(tensor)
    await tensor[2:].write([5, 6])
    assert await values(tensor) == [1, 0, 5, 6]


async def test_a_failure_spreads_to_what_needs_its_result_and_no_further(device_ctx):
    program, queue, calls = await device_ctx.build(SOURCE), await device_ctx.queue(), []
    a, b, c, free = [await ints(device_ctx, 1) for _ in range(4)]
    with held(device_ctx, a, then=explode):
        queue.launch(program.add_to, b, a, global_size=1)
        queue.launch(program.affine, free, 2, 0, global_size=1)
        last = device_ctx.run_host(calls.append, reads=[b], writes=[c])
    with pytest.raises(InvalidObjectStateError, match="host task Gate failed with Boom"):
        await last
    for tensor in (a, b, c):
        await assert_invalid(tensor)
    assert (await values(free), calls) == ([2], [])


async def test_a_failed_reader_does_not_fail_a_later_writer(any_ctx):
    tensor = await ints(any_ctx, 1)
    bad = any_ctx.run_host(explode, reads=[tensor])
    any_ctx.run_host(affine(2, 0), writes=[tensor])
    assert await values(tensor) == [2]
    with pytest.raises(Boom):
        await bad


@pytest.mark.parametrize("known", [True, False])
async def test_wait_for_a_failed_event_fails(any_ctx, known):
    tensor = await ints(any_ctx, 1)
    with held(any_ctx, then=explode) as gate:
        if known:
            gate.open()
            await until(lambda: gate.event.done)
        event = any_ctx.fill(tensor, 2, wait_for=[gate.event])
    with pytest.raises(InvalidObjectStateError, match="event that failed") as caught:
        await event
    assert isinstance(caught.value.__cause__, Boom)


async def test_memory_of_an_invalid_tensor_is_valid_in_the_next(any_ctx):
    await (await spoiled(any_ctx, 1)).aclose()
    assert (await (await any_ctx.empty(1, np.int32)).read()).shape == (1,)


@pytest.mark.parametrize("look", ["never", "done", "aclose", "overwrite"])
async def test_a_failure_that_nobody_saw_is_raised_once_when_its_scope_ends(any_ctx, look):
    with pytest.raises(Boom) as caught:
        async with any_ctx.open_scope() as scope:
            tensor = await ints(scope, 1)
            event = scope.run_host(explode, writes=[tensor])
            scope.run_host(nothing, reads=[tensor])
            if look == "done":
                await until(lambda: event.done)
            elif look == "aclose":
                await tensor.aclose()
            elif look == "overwrite":
                await tensor.write([2])
            finished_body = True
    assert finished_body
    assert notes(caught.value) == ""
    assert caught.traceback[-1].name == "explode"


@pytest.mark.parametrize("look", ["event", "dependant", "read", "finish"])
async def test_a_failure_that_was_seen_is_not_raised_again(any_ctx, look):
    async with any_ctx.open_scope() as scope:
        tensor = await ints(scope, 1)
        with held(scope, tensor, then=explode) as gate:
            dependant = scope.run_host(nothing, reads=[tensor])
        with pytest.raises((Boom, InvalidObjectStateError)):
            await {
                "event": gate.event.wait,
                "dependant": dependant.wait,
                "read": tensor.read,
                "finish": scope.finish,
            }[look]()
        await scope.finish()


async def test_finish_raises_each_failure_of_its_own_queue_in_turn(any_ctx):
    queue = await any_ctx.queue()
    events = [queue.run_host(explode), queue.run_host(explode)]
    await until(lambda: all(event.done for event in events))
    await any_ctx.finish()
    for _ in events:
        with pytest.raises(Boom):
            await queue.finish()
    await queue.finish()


async def test_a_scope_reports_its_own_commands_that_another_scope_made_fail(any_ctx):
    tensor = await ints(any_ctx, 1)
    with pytest.raises(InvalidObjectStateError, match="invalid") as caught:
        async with any_ctx.open_scope() as scope:
            with held(any_ctx, tensor, then=explode):
                scope.run_host(nothing, reads=[tensor])
    assert isinstance(caught.value.__cause__, Boom)


async def test_a_failure_during_a_failed_scopes_drain_is_a_note(any_ctx):
    with pytest.raises(KeyError) as caught:
        async with any_ctx.open_scope() as scope:
            with held(scope, then=explode):
                raise KeyError
    assert "Boom: it went wrong" in notes(caught.value)


async def test_an_unseen_failure_does_not_disturb_other_tasks(any_ctx):
    results = []

    async def work(scope, event):
        await until(lambda: event.done)
        results.extend(await values(await ints(scope, 3)))

    with pytest.RaisesGroup(Boom):
        async with any_ctx.open_scope() as scope:
            scope.start_soon(work, scope, scope.run_host(explode))
    assert results == [3]


async def test_on_error_gets_each_failed_command_on_the_loop_unprompted(any_options):
    seen = []

    def on_error(error):
        seen.append((type(error), threading.get_ident()))

    async with Context(**any_options, on_error=on_error) as ctx, ctx.open_scope() as scope:
        tensor = await ints(scope, 1)
        with held(scope, tensor, then=explode) as gate:
            scope.run_host(nothing, reads=[tensor])
        await until(lambda: len(seen) == 2)
        await scope.finish()
        with pytest.raises(Boom):
            await gate.event
        scope.run_host(explode)  # fails in the teardown
    loop = threading.get_ident()
    assert seen == [(Boom, loop), (InvalidObjectStateError, loop), (Boom, loop)]


async def test_on_error_may_call_the_context(any_options):
    async with Context(**any_options, on_error=lambda error: ctx.fill(tensor, 5)) as ctx:
        tensor = await ints(ctx, 1)
        event = ctx.run_host(explode, writes=[tensor])
        await until(lambda: event.done)
        assert await values(tensor) == [5]


async def test_what_on_error_raises_comes_out_of_the_scope(any_options):
    async with Context(**any_options, on_error=lambda error: {}["key"]) as ctx:
        with pytest.raises(KeyError):
            async with ctx.open_scope() as scope:
                scope.run_host(explode)
        assert await values(await ints(ctx, 1)) == [1]


async def test_a_kernel_that_fails_spoils_its_output_alone(device_options, monkeypatch):
    status = DriverStatus(monkeypatch)
    async with Context(**device_options) as ctx:
        program, a, b = await ctx.build(SOURCE), await ints(ctx, 1), await ints(ctx, 2)
        # A small upload returns early, and one that is still in the driver would fail too.
        assert (await values(a), await values(b)) == ([1], [2])
        status.code = OUT_OF_RESOURCES
        with pytest.raises(DeviceError, match="OUT_OF_RESOURCES") as caught:
            await ctx.launch(program.add_to, a, b, global_size=1)
        status.code = 0
        assert caught.value.code == OUT_OF_RESOURCES
        assert "kernel add_to" in notes(caught.value)
        with pytest.raises(InvalidObjectStateError) as refusal:
            ctx.launch(program.add_to, b, a, global_size=1)
        assert refusal.value.__cause__ is caught.value
        assert await values(b) == [2]


async def test_a_lost_device_fails_every_waiter_and_later_call(device_options, monkeypatch):
    async def expect_loss(call):
        with pytest.raises(DeviceError) as caught:
            await call()
        assert caught.value.code == ILLEGAL_ACCESS

    status = DriverStatus(monkeypatch)
    async with Context(**device_options, memory_limit=1024) as ctx, other_tasks() as tasks:
        tensor = await ints(ctx, 1)
        status.stalled = True
        event = ctx.fill(tensor, 2)
        calls = [event.wait, tensor.read, ctx.finish, ctx.open_scope(reserve=1024).__aenter__]
        for call in calls:
            tasks.start_soon(expect_loss, call)
        await settled()
        status.code, status.stalled = ILLEGAL_ACCESS, False
        await expect_loss(event.wait)
        for call in (*calls[:3], lambda: ctx.fill(tensor, 0), lambda: ctx.zeros(1, "i4")):
            await expect_loss(call)
    assert tensor.closed
    assert ctx.statistics().bytes_in_use == 0


async def test_a_loss_that_nobody_saw_is_raised_when_the_context_ends(monkeypatch):
    status = DriverStatus(monkeypatch)
    with pytest.raises(DeviceError) as caught:
        async with Context() as ctx:
            tensor = await ints(ctx, 1)
            status.code = ILLEGAL_ACCESS
            ctx.fill(tensor, 2)
    assert caught.value.code == ILLEGAL_ACCESS
    assert tensor.closed


async def test_a_failure_that_nobody_awaits_is_logged_at_once_and_lets_go_of_its_arrays(
    any_options, caplog
):
    arrays = []

    def fail(array):
        arrays.append(weakref.ref(array.base))
        try:
            explode(array)
        except Boom as error:
            raise KeyError from error

    with pytest.raises(KeyError) as caught:
        async with Context(**any_options) as ctx:
            async with ctx.open_scope() as scope:
                ctx.run_host(fail, reads=[await ints(scope, 1)])
            assert [record.exc_info[0] for record in caplog.records] == [KeyError]
            assert "host task fail failed" in caplog.text
            await until(lambda: arrays[0]() is None)
    assert "fail" in [entry.name for entry in caught.traceback]


async def test_a_failure_that_is_awaited_is_not_logged(any_ctx, caplog):
    with pytest.raises(Boom):
        await any_ctx.run_host(explode)
    with pytest.raises(Boom):
        await aclasync.wait(any_ctx.run_host(nothing), any_ctx.run_host(explode))
    assert not caplog.records


async def test_a_scope_keeps_only_so_many_unseen_failures(caplog):
    with pytest.raises(Boom) as caught:
        async with Context("cpu") as ctx:
            for _ in range(MAX_UNSEEN + 50):
                ctx.run_host(explode)
    assert len(caplog.records) == MAX_UNSEEN + 50
    assert f"met {MAX_UNSEEN - 21} more errors" in notes(caught.value)
    assert "explode" in [entry.name for entry in caught.traceback]


async def test_an_error_that_takes_no_attributes_fails_only_its_commands():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        frame: int

    def fail():
        raise FrozenError(7)

    async with Context("cpu") as ctx:
        events = [ctx.run_host(fail) for _ in range(3)]
        await until(lambda: all(event.done for event in events))
        for event in events:
            with pytest.raises(FrozenError):
                await event


async def test_later_unseen_failures_keep_neither_closures_nor_attributes(monkeypatch):
    def make_task():
        kept.append(weakref.ref(array := np.zeros(4)))
        return lambda: array.no_such_name

    kept = []
    monkeypatch.setattr(logging.getLogger("aclasync"), "disabled", True)  # A record keeps them.
    with pytest.raises(AttributeError):
        async with Context("cpu") as ctx:
            for _ in range(3):
                event = ctx.run_host(make_task())
                await until(lambda event=event: event.done)
            await until(lambda: [ref() is None for ref in kept] == [False, True, True])
            with pytest.raises(AttributeError) as caught:
                await event
            assert "array.no_such_name" in notes(caught.value)


async def test_a_task_that_has_caught_an_error_outlives_the_failures_that_follow_from_it(ctx):
    async def catch_and_go_on(first):
        try:
            await first
        except Boom:
            steps.append("caught")
        await until(lambda: "failed" in steps)
        steps.append("went on")

    steps, x, y = [], await ints(ctx, 1), await ints(ctx, 2)
    async with other_tasks() as tasks, ctx.open_scope() as other:
        async with y.map():
            first = ctx.run_host(explode, writes=[x])
            other.copyto(y, x)
            tasks.start_soon(catch_and_go_on, first)
            await until(lambda: steps)
        await until(lambda: not ctx.statistics().pending_commands)
        steps.append("failed")
        with pytest.raises(InvalidObjectStateError):
            await other.finish()
    assert steps == ["caught", "failed", "went on"]
