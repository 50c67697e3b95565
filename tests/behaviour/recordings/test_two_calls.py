"""A function whose second call differs from its first is refused, and one with a cache is not."""

import itertools
import random
import types

import numpy as np
import pyopencl as cl
import pytest

from aclasync import InvalidArgumentError, InvalidObjectStateError, ops

from ...helpers.checks import refused
from ...helpers.data import ints, values
from ...helpers.device import needs_images
from ...helpers.errors import Boom
from ...helpers.programs import SOURCE


async def echo(scope, array):
    return await (await scope.upload(array)).read()


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}\\b"


@pytest.mark.parametrize("place", ["closure", "list", "dict"])
async def test_a_swap_is_refused_and_two_steps_are_not(ctx, place):
    async def step(scope, state):
        await ops.elementwise(scope, "new = old + 1", old=state[0], new=state[1])
        state[0], state[1] = state[1], state[0]

    async def steps(scope, count, *args):
        for _ in range(count):
            await step(scope, *(args or [state]))

    state = [await ints(ctx, 0), await ints(ctx, 0)]
    args = {"closure": [], "list": [state], "dict": [dict(enumerate(state))]}[place]
    with refused(ctx, InvalidArgumentError, f"{line_of(step, 1)}.*swaps buffers.*such as two"):
        await ctx.record(lambda scope, *args: steps(scope, 1, *args), *args)
    recording = await ctx.record(lambda scope, *args: steps(scope, 2, *args), *args)
    ctx.replay(recording, *args, times=2)
    assert await values(state[0]) == [4]


async def test_a_function_may_not_put_its_results_in_an_argument(cpu_ctx):
    async def function(scope, item):
        item["result"] = await echo(scope, item["frame"])

    with refused(cpu_ctx, InvalidArgumentError, "changes argument 0"):
        await cpu_ctx.record(function, {"frame": np.zeros(2)})


# Each gets a scope, a tensor, an array and the number of the call.
VARYING = {
    "a fill's value": lambda s, t, a, n: s.fill(t, n),
    "the sign of a zero": lambda s, t, a, n: s.fill(t, [0.0, -0.0][n]),
    "an upload": lambda s, t, a, n: s.upload(np.full(3, n)),
    "a shape": lambda s, t, a, n: s.zeros(n + 1, "f4"),
    "a view": lambda s, t, a, n: s.fill(t[n], 0),
    "a view of an array": lambda s, t, a, n: s.upload(a.T.reshape(2, 2)[n]),
    "a place to read to": lambda s, t, a, n: t.read(a[n]),
    "the kind of command": lambda s, t, a, n: t.read() if n else s.fill(t, 0),
    "a command at first": lambda s, t, a, n: None if n else s.fill(t, 0),
    "a command later": lambda s, t, a, n: s.fill(t, 0) if n else None,
}


@pytest.mark.parametrize("command", VARYING.values(), ids=VARYING)
async def test_a_command_that_varies_is_refused_with_its_line(cpu_ctx, command):
    tensor, counter = await cpu_ctx.zeros(2, "f4"), itertools.count()

    async def function(scope, array):
        if pending := command(scope, tensor, array, next(counter)):
            await pending

    lines = f"{line_of(command, 0)}|{line_of(function, 2)}"
    with refused(cpu_ctx, InvalidArgumentError, f"two calls of it differ.*({lines})"):
        await cpu_ctx.record(function, np.zeros((2, 2), "f4"))


async def test_launches_and_replays_that_vary_are_refused(ctx):
    program, tensor = await ctx.build(SOURCE), await ints(ctx, 1, 2)
    other = await ctx.build(SOURCE.replace("+ c", "- c"))
    inner = await ctx.record(lambda scope: scope.fill(tensor, 0).wait())
    for command in [
        lambda s, n: s.launch(program.affine, tensor, 1, n, global_size=2),
        lambda s, n: s.launch(program.affine, tensor, 1, 1, global_size=n + 1),
        lambda s, n: s.launch([program, other][n].affine, tensor, 1, 1, global_size=2),
        lambda s, n: s.replay(inner, times=n + 2),
    ]:
        calls = itertools.count()
        with refused(ctx, InvalidArgumentError, line_of(command, 0)):
            await ctx.record(lambda s, command=command, calls=calls: command(s, next(calls)).wait())


async def test_a_result_that_varies_is_refused(cpu_ctx):
    counter = itertools.count()

    async def function(scope):
        return {"number": next(counter)}

    with refused(cpu_ctx, InvalidArgumentError, "return different values"):
        await cpu_ctx.record(function)


RNG, OLD_RNG = np.random.default_rng(0), random.Random(0)


@pytest.mark.parametrize(
    "draw",
    [lambda: RNG.random(), lambda: np.random.rand(), lambda: random.random(), OLD_RNG.random],
)
async def test_a_rare_random_branch_is_refused(cpu_ctx, draw):
    async def function(scope, array):
        return await echo(scope, array[::-1] if draw() < 1e-12 else array)

    with refused(cpu_ctx, InvalidArgumentError, "has given random numbers"):
        await cpu_ctx.record(function, np.zeros(2))


async def test_a_counter_is_refused_only_if_it_is_read(cpu_ctx):
    count, stats, log = 0, types.SimpleNamespace(calls=0, by_name={"all": 0}), []

    async def tally(scope):
        nonlocal count
        count += 1
        stats.calls += 1
        stats.by_name["all"] += 1
        log.append("called")
        return np.random.default_rng(0).random(), float("nan")

    async def now_and_then(scope):
        await tally(scope)
        if count % 10 == 0:
            await scope.zeros(1, "f4")

    recording = await cpu_ctx.record(tally)
    assert (count, stats.calls, stats.by_name, len(log)) == (2, 2, {"all": 2}, 2)
    assert (await tally(cpu_ctx))[0] == (await recording())[0]
    with refused(cpu_ctx, InvalidArgumentError, f"`count`.*{line_of(now_and_then, 2)}.*was 4"):
        await cpu_ctx.record(now_and_then)


@pytest.mark.parametrize("maker", ["the context", "its scope", "read"])
async def test_state_that_is_made_on_first_use_is_refused(cpu_ctx, maker):
    state = {}

    async def function(scope, frame):
        tensor = await (cpu_ctx if maker == "the context" else scope).upload(frame)
        state.setdefault("first", await tensor.read() if maker == "read" else tensor)
        await tensor.write(state["first"]) if maker == "read" else await state["first"].read()

    with refused(cpu_ctx, InvalidArgumentError, f"{line_of(function, 3)}.*earlier call has kept"):
        await cpu_ctx.record(function, np.zeros(2))
    if maker != "read":
        with pytest.raises(InvalidObjectStateError, match="function that was recorded"):
            await state["first"].read()


async def test_an_error_of_the_second_call_says_so(cpu_ctx):
    errors = [Boom(), None]

    async def function(scope):
        if error := errors.pop():
            raise error

    with refused(cpu_ctx, Boom) as caught:
        await cpu_ctx.record(function)
    assert "second call" in caught.value.__notes__[0]


async def test_caches_and_temporaries_under_a_name_are_recorded(ctx):
    class Adder:
        def __init__(self):
            self.programs, self.program, self.kept = {}, None, {}

        async def __call__(self, scope, frame):
            if frame.size not in self.programs:
                self.programs[frame.size] = await ctx.build(SOURCE)
            self.program = self.program or await ctx.build(SOURCE)
            self.total, self.kept["x"] = await scope.upload(frame), await scope.upload(frame)
            scope.launch(self.programs[frame.size].affine, self.total, 2, 0, global_size=frame.size)
            scope.launch(self.program.add_to, self.total, *self.kept.values(), global_size=1)
            return await self.total.read()

    adder, one, two = Adder(), np.int32([5]), np.int32([1, 1])
    first, second = await ctx.record(adder, one), await ctx.record(adder, two)
    assert (await adder(ctx, one)).tolist() == (await first(one)).tolist() == [15]
    assert (await second(two)).tolist() == [3, 2]


@needs_images
async def test_what_each_call_builds_anew_is_compared_by_what_it_is(ctx):
    source = "kernel void k(global int *x, sampler_t how, local int *spare) { *x += 1; }"
    tensor = await ints(ctx, 0)

    async def function(scope, filters):
        program, queue = await scope.build(source), await scope.queue()
        sampler = await scope.sampler(filter=next(filters))
        queue.launch(program.k, tensor, sampler, cl.LocalMemory(4), global_size=1)

    same, changing = itertools.repeat("linear"), iter(["linear", "nearest"])
    recording = await ctx.record(lambda scope: function(scope, same))
    await recording()
    assert await values(tensor) == [1]
    with refused(ctx, InvalidArgumentError, "another value"):
        await ctx.record(lambda scope: function(scope, changing))
