"""``Context(trace=path)``: what the timeline holds, and when it is written."""

import itertools
import json
from collections import defaultdict
from time import perf_counter

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, Target

from ...helpers import knobs
from ...helpers.host_tasks import Gate
from ...helpers.waiting import until

SOURCE = "__kernel void bump(__global int *x) { x[get_global_id(0)] += 1; }"
ROUNDING = 0.002  # microseconds


class Timeline:
    """A trace file, read as a viewer would. Every read checks the rules of the format."""

    def __init__(self, path):
        document = json.loads(path.read_text(), parse_constant=pytest.fail)
        self.dropped = document["otherData"]["dropped_records"]
        phases = defaultdict(list)
        for event in document["traceEvents"]:
            phases[event["ph"]].append(event)
        assert set(phases) <= set("MXCbe")
        rows = {e["tid"]: e["args"]["name"] for e in phases["M"] if e["name"] == "thread_name"}
        self.memory = [event["args"] for event in phases["C"] if event["name"] == "memory"]
        self.spans = phases["X"]
        ends = {}
        for span in self.spans:
            assert rows[span["tid"]].startswith(span["cat"])
            assert span["ts"] >= ends.get(span["tid"], 0), "the spans of one row overlap"
            ends[span["tid"]] = end(span)
        closings = {event["id"]: event["ts"] for event in phases["e"]}
        self.spans += [e | {"dur": closings.pop(e["id"]) - e["ts"]} for e in phases["b"]]
        assert not closings
        assert all(span["dur"] >= 0 for span in self.spans)

    def all(self, name, *, held=False):
        return [s for s in self.spans if name in s["name"] and (s["cat"] == "held") == held]

    def one(self, name, *, held=False):
        (span,) = self.all(name, held=held)
        return span


def end(span):
    return span["ts"] + span["dur"]


def encloses(outer, inner):
    return outer["ts"] <= inner["ts"] and end(inner) <= end(outer) + ROUNDING


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


async def test_each_queue_has_a_track_with_the_device_times(path):
    async with Context(trace=path) as ctx:
        program = await ctx.build(SOURCE)
        queue = await ctx.queue(profiling=True)
        x, y = [await ctx.empty(64, np.int32, name=name) for name in "xy"]
        ctx.fill(x, 1)
        ctx.copyto(y, x)
        event = queue.launch(program.bump, x, global_size=64)
        await event
    timeline = Timeline(path)
    fill, copy, kernel = map(timeline.one, ["fill of tensor 'x'", "copy of", "kernel bump"])
    assert fill["cat"] == copy["cat"] != kernel["cat"]
    assert all(span["cat"].startswith("queue") for span in (fill, kernel))
    assert kernel["dur"] == pytest.approx(event.duration * 1e6, abs=ROUNDING)
    assert kernel["args"]["outcome"] == "done"
    assert encloses(timeline.one("the context"), kernel)
    assert timeline.dropped == 0


async def test_commands_appear_in_the_order_they_ran(path):
    async with Context(trace=path) as ctx:
        program = await ctx.build(SOURCE)
        queues = [ctx, ctx, await ctx.queue()]
        x = await ctx.zeros(64, np.int32)
        for _ in range(10):
            with Gate() as gate:
                ctx.run_host(gate, writes=[x])
                ctx.launch(program.bump, x, global_size=64)
                for value, queue in enumerate(queues):
                    last = queue.fill(x, value)
            await last
    timeline = Timeline(path)
    spans = sorted(timeline.all("kernel") + timeline.all("fill"), key=lambda span: span["ts"])
    assert [span["name"].split()[0] for span in spans] == ["kernel", "fill", "fill", "fill"] * 10
    assert all(end(a) <= b["ts"] + ROUNDING for a, b in itertools.pairwise(spans))


async def test_transfers_are_shown(path, any_options):
    async with Context(trace=path, **any_options) as ctx:
        x = await ctx.upload(np.ones(1 << 20, np.int32), name="x")
        await x.read()
    timeline = Timeline(path)
    upload, read = timeline.one("upload of tensor 'x'"), timeline.one("read of tensor 'x'")
    assert upload["dur"] > 0
    assert read["dur"] > 0
    assert upload["ts"] < read["ts"]


async def test_a_held_command_shows_for_how_long_and_by_what(path, any_options):
    async with Context(trace=path, **any_options) as ctx:
        x = await ctx.empty(4, np.int32, name="x")
        async with x.map("w"):
            ctx.fill(x, 1)
            placed = perf_counter()
            await anyio.sleep(0.001)
            at_least = (perf_counter() - placed) * 1e6
    timeline = Timeline(path)
    wait, fill = timeline.one("fill", held=True), timeline.one("fill")
    assert "map of tensor 'x'" in wait["args"]["held_by"]
    assert fill["args"]["held_by"] == wait["args"]["held_by"]
    assert wait["dur"] == pytest.approx(fill["args"]["held_us"], abs=ROUNDING)
    assert wait["dur"] >= at_least


async def test_scopes_enclose_their_children_and_their_work(path):
    async with (
        Context(Target.CPU, trace=path) as ctx,
        ctx.open_scope(name="outer") as outer,
        outer.open_scope(name="inner") as inner,
    ):
        inner.fill(await inner.empty(4, np.int32), 1)
    timeline = Timeline(path)
    spans = [timeline.one(name) for name in ("the context", "'outer'", "'inner'", "fill")]
    assert [span["cat"] for span in spans[:3]] == ["scopes"] * 3
    assert all(encloses(a, b) for a, b in itertools.pairwise(spans))


async def test_no_span_is_lost_when_many_overlap(path):
    async with Context(Target.CPU, trace=path) as ctx:
        x = await ctx.empty(4, np.int32)
        with Gate() as gate:
            ctx.run_host(gate, writes=[x])
            for value in range(100):
                ctx.fill(x, value)
    timeline = Timeline(path)
    assert len(timeline.all("fill")) == len(timeline.all("fill", held=True)) == 100


async def test_the_memory_counter_follows_the_statistics(path, any_options):
    expected = []
    async with Context(trace=path, **any_options) as ctx:
        tensors = []
        for size in (4096, 65536):
            tensors.append(await ctx.empty(size, np.uint8))
            expected.append(ctx.statistics().bytes_in_use)
        for tensor in tensors:
            await tensor.aclose()
            expected.append(ctx.statistics().bytes_in_use)
    samples = Timeline(path).memory
    levels = [level for level, _ in itertools.groupby(sample["in use"] for sample in samples)]
    assert levels == expected
    assert max(sum(sample.values()) for sample in samples) == ctx.statistics().peak_bytes
    assert samples[-1] == {"in use": 0, "pooled": 0}


@pytest.mark.parametrize("ending", ["error", "cancellation"])
async def test_it_is_written_when_the_block_ends_early(path, ending):
    def broken():
        raise ZeroDivisionError

    async def run():
        async with Context(Target.CPU, trace=path, on_error=lambda error: None) as ctx:
            failed = ctx.run_host(broken)
            await until(lambda: failed.done)
            x = await ctx.empty(4, np.int32)
            async with ctx.open_scope() as child:
                view = await x.map("w")
                child.fill(await child.empty(4, np.int32), 1, wait_for=[ctx.fill(x, 1)])
                child.cancel_scope.cancel()
            await x.unmap(view)
            if ending == "error":
                raise KeyError
            outside.cancel()
            await anyio.sleep_forever()

    with anyio.CancelScope() as outside, pytest.raises(KeyError):
        await run()
    assert outside.cancelled_caught == (ending == "cancellation")
    timeline = Timeline(path)
    assert timeline.one("broken")["args"]["outcome"] == "failed"
    assert "withdrawn" in [span["args"]["outcome"] for span in timeline.all("fill")]
    assert timeline.one("the context")["dur"] > 0


async def test_only_the_newest_records_are_kept(path, monkeypatch):
    knobs.set_trace_length(monkeypatch, 20)
    async with Context(Target.CPU, trace=path) as ctx:
        for number in range(100):
            async with ctx.open_scope(name=f"number {number}"):
                pass
    timeline = Timeline(path)
    assert len(timeline.spans) + len(timeline.memory) == 20
    assert timeline.dropped > 80
    assert timeline.all("'number 99'")
    assert not timeline.all("'number 0'")


@pytest.mark.parametrize("name", ['"}], "traceEvents": [{"', "back\\slash\n\0", "é\u2028\udc80"])
async def test_names_stay_text(path, name):
    async with Context(Target.CPU, trace=path) as ctx, ctx.open_scope(name=name) as scope:
        scope.fill(await scope.empty(4, np.int32, name=name), 1)
    timeline = Timeline(path)
    assert timeline.one("scope ")["name"] == f"scope {name!r}"
    assert timeline.one("fill")["name"] == f"fill of tensor {name!r}"


async def test_a_relative_path_is_fixed_at_once_and_an_old_file_replaced(path, monkeypatch):
    path.write_text("x" * 100_000)
    monkeypatch.chdir(path.parent)
    async with Context(Target.CPU, trace=path.name):
        monkeypatch.chdir(path.parent.parent)
    assert Timeline(path).one("the context")["cat"] == "scopes"


@pytest.mark.parametrize("name", ["missing/trace.json", ".", "nul\0"])
async def test_an_unwritable_path_is_refused_before_the_run(tmp_path, name):
    with pytest.raises(InvalidArgumentError, match="cannot write the trace") as caught:
        async with Context(trace=tmp_path / name):
            pytest.fail("the block ran")
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize("value", [True, 1, b"trace.json"])
def test_only_a_path_is_taken(value):
    with pytest.raises(InvalidArgumentError, match="trace must be a path"):
        Context(trace=value)


@pytest.mark.parametrize("in_flight", [None, KeyError])
async def test_a_failed_write_is_reported_and_hides_no_other_error(path, in_flight):
    context = Context(Target.CPU, trace=path)

    async def run():
        async with context:
            await context.zeros(4, np.int32)
            path.unlink()
            path.mkdir()
            if in_flight:
                raise in_flight

    with pytest.raises(in_flight or IsADirectoryError, match=path.name):  # notes are matched too
        await run()
    assert context.statistics().live_resources == 0
