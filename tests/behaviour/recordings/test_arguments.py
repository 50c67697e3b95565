"""Whatever the function could see of its arguments, a call has the same or is refused."""

import collections
import numbers

import numpy as np
import pytest

from aclasync import InvalidArgumentError, ops

from ...helpers.arrays import Table, Torchlike
from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.data import ints, ramp, values

# Kinds


async def test_ops_takes_only_the_kind_of_number_that_it_was_recorded_with(ctx):
    x, y = await ints(ctx, 7, 9), await ctx.zeros(2, np.float32)

    async def divide(scope, k):
        await ops.elementwise(scope, "y = x / k", x=x, y=y, k=k)
        return await y.read()

    for example, same, other in [(2, 3, 2.0), (1.0, 2.0, 2), (np.float32(1), np.float32(2), 0.1)]:
        inner = await ctx.record(divide, example)
        outer = await ctx.record(lambda scope, k, inner=inner: inner(k), example)
        for recording in (inner, outer):
            assert_same(await recording(same), await divide(ctx, same))
            kinds = f"as {type(example).__name__}, but is {type(other).__name__}, and"
            with refused(ctx, InvalidArgumentError, kinds):
                await recording(other)


@pytest.mark.parametrize(
    ("look", "example", "other"),
    [
        (lambda value: isinstance(value, int), 2, 2.0),
        (lambda value: isinstance(value, bool), 1, True),
        (lambda value: isinstance(value, numbers.Integral), 2.0, np.int8(2)),
        (lambda value: hasattr(value, "dtype"), 2.0, np.float64(2)),
        (lambda value: isinstance(value, np.ndarray), ramp(2), Torchlike(ramp(2))),
        (lambda value: isinstance(value[:1], Torchlike), Torchlike(ramp(2)), ramp(2)),
    ],
)
async def test_a_kind_counts_only_if_the_function_has_looked(cpu_ctx, look, example, other):
    async def looks(scope, value):
        return look(value)

    async def passes_on(scope, value):
        return value

    recording = await cpu_ctx.record(looks, example)
    assert await recording(example) == look(example)
    with refused(cpu_ctx, InvalidArgumentError, "looks at its type"):
        await recording(other)
    inner = await cpu_ctx.record(passes_on, example)
    assert await inner(other) is other
    assert await (await cpu_ctx.record(lambda scope, value: inner(value), example))(other) is other


async def test_type_of_a_stand_in_is_refused_unless_it_is_only_shown(cpu_ctx):
    async def decides(scope, k):
        return type(k) is int

    async def complains(scope, k):
        if not isinstance(k, int):
            raise TypeError(f"{type(k)} or {type(k).__name__}")

    async def unpacks(scope, pair):
        _, k = pair
        return type(k) is int

    async def looks_at_another(scope, pair):
        number = np.float32(1)
        return type(number) is int

    assert await (await cpu_ctx.record(looks_at_another, (1, 2)))((3, 4)) is False
    for function, example in ((decides, 2), (unpacks, (1, 2))):
        with refused(cpu_ctx, InvalidArgumentError, r"type\(k\).*use isinstance"):
            await cpu_ctx.record(function, example)
    await cpu_ctx.record(complains, 2)


@pytest.mark.parametrize("use", [lambda a: a[0], lambda a: a[:, :1].reshape(a.size // 2)])
async def test_only_an_array_that_is_indexed_as_numpys_may_be_indexed(cpu_ctx, use):
    async def function(scope, array):
        return await (await scope.upload(use(array))).read()

    square = ramp((2, 2))
    inner = await cpu_ctx.record(function, square)
    for recording in (inner, await cpu_ctx.record(lambda scope, array: inner(array), square)):
        assert_same(await recording(Torchlike(square)), use(square))
        with refused(cpu_ctx, InvalidArgumentError, r"something else for a tests\.Table"):
            await recording(Table(square))
    with refused(cpu_ctx, InvalidArgumentError, "cannot be recorded.*something else"):
        await cpu_ctx.record(function, Table(square))


# Containers

Pair = collections.namedtuple("Pair", "gain offset")


@pytest.mark.parametrize(
    ("example", "same", "other"),
    [
        (Pair(1, 2), Pair(3, 4), collections.namedtuple("Pair", "offset gain")(3, 4)),
        (Pair(1, 2), collections.namedtuple("Again", "gain offset")(3, 4), (3, 4)),
        ((1, 2), (3, 4), [3, 4]),
        ({"a": 1, "b": 2}, {"a": 3, "b": 4}, {"b": 4, "a": 3}),
        (collections.OrderedDict(a=1), collections.OrderedDict(a=3), {"a": 3}),
    ],
)
async def test_a_container_has_the_examples_type_and_order(cpu_ctx, example, same, other):
    async def function(scope, container):
        return container

    recording = await cpu_ctx.record(function, example)
    result = await recording(same)
    assert (result, type(result)) == (same, type(example))
    with refused(cpu_ctx, InvalidArgumentError, "argument 0 was recorded as"):
        await recording(other)


# Identity


def are_one(x, y):
    return x is y


@pytest.mark.parametrize(
    "is_in_place",
    [
        lambda x, y: x is y,
        lambda x, y: are_one(x, y),
        lambda x, y: id(x) == id(y),
        lambda x, y: x == y,
        lambda x, y: x in [y],
        lambda x, y: len({x, y}) == 1,
    ],
)
async def test_arguments_are_one_object_where_the_examples_were(cpu_ctx, is_in_place):
    async def function(scope, x, y):
        scope.fill(y, int(is_in_place(x, y)))
        return await y.read()

    a, b = await ints(cpu_ctx, 5), await ints(cpu_ctx, 5)
    for examples, same, other in [((a, b), (b, a), (a, a)), ((a, a), (b, b), (a, b))]:
        inner = await cpu_ctx.record(function, *examples)
        outer = await cpu_ctx.record(lambda scope, x, y, inner=inner: inner(x, y), *examples)
        for recording in (inner, outer):
            assert await recording(*same) == await function(cpu_ctx, *same)
            with refused(cpu_ctx, InvalidArgumentError, "identity, and argument 0 and argument 1"):
                await recording(*other)


async def test_identity_counts_for_arrays_flags_and_named_tensors(cpu_ctx):
    total, other, frame = await ints(cpu_ctx, 0), await ints(cpu_ctx, 0), ramp(2)

    async def function(scope, tensor, source, out):
        return tensor is total, source is out

    async def branches(scope, flag):
        return flag is True

    recording = await cpu_ctx.record(function, other, frame, ramp(2))
    assert await recording(other, ramp(2), frame) == (False, False)
    with refused(cpu_ctx, InvalidArgumentError, "argument 1 and argument 2 are one object"):
        await recording(other, frame, frame)
    with refused(cpu_ctx, InvalidArgumentError, "argument 0 is `total`"):
        await recording(total, frame, ramp(2))
    with refused(cpu_ctx, InvalidArgumentError, "cannot be recorded.*argument 0 is True"):
        await cpu_ctx.record(branches, True)


async def test_starting_over_for_identity_hides_no_first_use(cpu_ctx):
    tensor, pending = await ints(cpu_ctx, 1), [0]

    async def function(scope, x, y):
        if pending:
            scope.fill(x, pending.pop())
        return x is y

    with refused(cpu_ctx, InvalidArgumentError, "only the first makes a command"):
        await cpu_ctx.record(function, tensor, tensor)


async def test_a_function_that_cannot_tell_takes_any_objects(cpu_ctx):
    async def function(scope, x, y, spare=None):
        if spare is None:
            scope.copyto(y[:1], x[1:])

    a, b = await ints(cpu_ctx, 1, 2), await ints(cpu_ctx, 3, 4)
    await (await cpu_ctx.record(function, a, a))(a, b)
    await (await cpu_ctx.record(function, a, b))(a, a)
    assert (await values(a), await values(b)) == ([2, 2], [2, 4])


# Overlap


async def double(scope, x, y):
    await ops.elementwise(scope, "y = 2 * x", x=x, y=y)


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_tensors_overlap_where_the_examples_did(ctx, depth):
    async def record(*examples):
        recording = await ctx.record(double, *examples)
        for _ in range(depth):
            recording = await ctx.record(lambda s, x, y, inner=recording: inner(x, y), *examples)
        return recording

    model = ramp(16)
    x, y = await ctx.upload(model), await ctx.zeros(8, np.int32)
    apart, in_place = await record(x[:8], y), await record(y, y)
    for recording in (apart, in_place):
        with refused(ctx, InvalidArgumentError, "recorded for tensors that"):
            ctx.replay(recording, x[:8], x[1:9])
    await assert_holds(x, model)
    ctx.replay(apart, x[:8], x[8:])
    ctx.replay(in_place, x[8:], x[8:])
    await assert_holds(x[8:], 4 * model[:8])


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_output_of_ops_is_no_readonly_view(ctx, is_nested):
    x, y = await ctx.upload(ramp(8)), await ctx.zeros(8, np.int32)
    recording = inner = await ctx.record(double, x, y)
    if is_nested:
        recording = await ctx.record(lambda scope, x, y: inner(x, y), x, y)
    with refused(ctx, InvalidArgumentError, r"recorded for no readonly\(\) view"):
        ctx.replay(recording, x, y.readonly())
    await assert_holds(y, np.zeros(8, np.int32))
    ctx.replay(recording, x.readonly(), y)
    await assert_holds(y, 2 * ramp(8))


async def test_overlap_is_judged_as_the_plain_call_would(ctx):
    x = await ctx.upload(ramp(16))
    inner = await ctx.record(double, x[:8], x[8:])
    with refused(ctx, InvalidArgumentError, "overlaps x, but not element for element"):
        await ctx.record(double, x[:8], x[1:9])
    with refused(ctx, InvalidArgumentError, "do not overlap"):
        await ctx.record(lambda scope, t: inner(t[:8], t[1:9]), x)
    recording = await ctx.record(lambda scope, t: inner(t, x[8:]), x[:8])
    with refused(ctx, InvalidArgumentError, "do not overlap"):
        await recording(x[4:12])


async def test_of_many_host_arrays_only_one_that_is_uploaded_after_a_read_must_be_apart(cpu_ctx):
    async def batch(scope, rows, outs):
        for row, out in zip(rows, outs, strict=True):
            await (await scope.upload(row)).read(out)

    recording = await cpu_ctx.record(batch, list(ramp((50, 4))), list(ramp((50, 4))))
    for order in "CF":
        ours, theirs = [ramp((51, 4)).copy(order) for _ in range(2)]
        for rows, outs in [(np.s_[1:], np.s_[:-1]), (np.s_[1:, ::-1], np.s_[1:])]:
            await recording(list(ours[rows]), list(ours[outs]))
            await batch(cpu_ctx, theirs[rows], theirs[outs])
            assert_same(ours, theirs)
        with refused(cpu_ctx, InvalidArgumentError, r"argument 1\[\d+\] and then uploads"):
            await recording(list(ours[:-1, ::-1]), list(ours[1:]))


async def test_an_array_that_is_uploaded_again_may_not_be_read_into_by_another_name(cpu_ctx):
    one, two = await ints(cpu_ctx, 1), await ints(cpu_ctx, 2)

    async def function(scope, first, second):
        await one.read(first)
        await two.read(second)
        return await (await scope.upload(first)).read()

    recording, out = await cpu_ctx.record(function, ramp(1), ramp(1)), ramp(1)
    assert await recording(out, ramp(1)) == [1]
    with refused(cpu_ctx, InvalidArgumentError, "must not overlap"):
        await recording(out, out)


VIEWS = {
    "transpose": lambda a: a.transpose(1, 0, 2),
    "np.transpose": np.transpose,
    "np.reshape": lambda a: np.reshape(a, (3, 2)),
    "in Fortran's order": lambda a: a.reshape(2, 3, order="F"),
    "swapaxes": lambda a: a.swapaxes(0, 1),
    "squeeze": np.squeeze,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
async def test_an_array_may_be_reshaped_or_transposed_in_any_spelling(cpu_ctx, view):
    async def through(scope, array):
        return await (await scope.upload(view(array))).read()

    recording = await cpu_ctx.record(through, np.zeros((2, 3, 1), np.int32))
    assert_same(await recording(ramp((2, 3, 1))), view(ramp((2, 3, 1))))
