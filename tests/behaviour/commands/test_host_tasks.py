"""``run_host``: Python functions that take their place among the device's commands."""

import collections
import threading

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, InvalidObjectStateError

from ...helpers.data import ints, values
from ...helpers.errors import Boom
from ...helpers.host_tasks import HOST_TASK_THREADS, Gate, affine, nothing
from ...helpers.programs import SOURCE
from ...helpers.waiting import until


async def test_a_view_in_a_named_tuple_that_it_returns_is_copied(any_ctx):
    Summary = collections.namedtuple("Summary", ["head"])
    tensor = await ints(any_ctx, 1, 2, 3)
    summary = await any_ctx.run_host(lambda array: Summary(array[:2]), reads=[tensor])
    await any_ctx.fill(tensor, 9)
    assert summary.head.tolist() == [1, 2]


async def test_it_gets_reads_then_writes_with_their_contents_on_a_worker(any_ctx):
    a = await any_ctx.upload(np.arange(6, dtype=np.float32).reshape(2, 3))
    b, seen = await ints(any_ctx, 1, 2, 3), []

    def task(source, target):
        seen.append((source.shape, source.dtype, source.flags.writeable, threading.get_ident()))
        target += source.sum(axis=0).astype(np.int32)

    assert await any_ctx.run_host(task, reads=[a], writes=[b]) is None
    assert await values(b) == [4, 7, 10]
    assert seen[0][:3] == ((2, 3), np.float32, False)
    assert seen[0][3] != threading.get_ident()


async def test_it_runs_between_kernels(device_ctx):
    program, tensor = await device_ctx.build(SOURCE), await ints(device_ctx, 1, 2)
    device_ctx.launch(program.affine, tensor, 2, 0, global_size=2)
    device_ctx.run_host(affine(1, 1), writes=[tensor])
    device_ctx.launch(program.affine, tensor, 10, 0, global_size=2)
    assert await values(tensor) == [30, 50]


async def test_operands_that_overlap_alias_on_every_device(any_ctx):
    tensor = await ints(any_ctx, 1, 2, 3)

    def task(whole, head, tail):
        head[...] = 7
        tail[-1] = whole.sum()

    any_ctx.run_host(task, reads=[tensor], writes=[tensor[:2], tensor[1:]])
    assert await values(tensor) == [7, 7, 17]


async def test_it_takes_empty_and_zero_dimensional_tensors(any_ctx):
    empty, scalar = await any_ctx.zeros((0, 2), "i4"), await any_ctx.zeros((), "i4")
    any_ctx.run_host(lambda e, s: s.fill(e.shape[1]), writes=[empty, scalar])
    assert await values(scalar) == 2


async def test_writing_to_what_it_only_reads_fails_and_changes_nothing(any_ctx):
    tensor = await ints(any_ctx, 1)
    with pytest.raises(ValueError, match="read-only"):
        await any_ctx.run_host(affine(2, 0), reads=[tensor])
    assert await values(tensor) == [1]


@pytest.mark.parametrize("error", [Boom, MemoryError, SystemExit])
async def test_awaiting_raises_its_very_exception_and_the_threads_go_on(any_ctx, error):
    raised = error()

    def task():
        raise raised

    with pytest.raises(error) as caught:
        await any_ctx.run_host(task)
    assert caught.value is raised
    await any_ctx.run_host(nothing)


async def test_a_stop_iteration_is_not_lost(cpu_ctx):
    with pytest.raises(RuntimeError) as caught:
        async with cpu_ctx.open_scope() as scope:
            scope.run_host(iter(()).__next__)
    assert isinstance(caught.value.__cause__, StopIteration)


async def test_misuse_is_refused(cpu_ctx):
    tensor = await ints(cpu_ctx, 1)
    for fn, operands, message in [
        (None, {}, "plain function"),
        (anyio.sleep_forever, {}, "plain function"),
        (nothing, {"reads": [np.zeros(1)]}, "upload"),
        (nothing, {"writes": [tensor.readonly()]}, "readonly"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            cpu_ctx.run_host(fn, **operands)
    assert cpu_ctx.statistics().pending_commands == 0
    with pytest.raises(InvalidArgumentError, match="async"):
        await cpu_ctx.run_host(lambda: anyio.lowlevel.checkpoint())


async def test_it_cannot_call_the_context(cpu_ctx):
    with pytest.raises(InvalidObjectStateError, match="another thread"):
        await cpu_ctx.run_host(lambda: cpu_ctx.run_host(nothing))


async def test_host_tasks_have_a_thread_limit_of_their_own(any_options):
    """At that limit, transfers and the loop's own worker threads still run."""
    started = []
    async with Context(**any_options) as ctx:
        with Gate() as gate:
            events = [
                ctx.run_host(lambda: started.append(None) or gate())
                for _ in range(HOST_TASK_THREADS + 2)
            ]
            await until(lambda: len(started) == HOST_TASK_THREADS)
            assert (await (await ctx.upload(np.ones(1 << 20, np.int32))).read()).all()
            await anyio.to_thread.run_sync(nothing)
            assert ["held" in repr(event) for event in events[-3:]] == [False, True, True]
    assert len(started) == len(events)
