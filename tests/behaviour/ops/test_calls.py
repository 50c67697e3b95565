"""The calls of aclasync.ops, with NumPy as the oracle."""

import math

import numpy as np
import pytest

from aclasync import BuildError, InvalidArgumentError, InvalidObjectStateError, Kernel, Scope, ops

from ...helpers.contexts import one_context
from ...helpers.device import IS_OCLGRIND, skip_unless_supported

anyio_backend, root, scope = one_context()

LARGE = 40_001  # It takes several work-groups, of which the last is not full.


def sample(dtype, size=LARGE, seed=0):
    """Return values that fill an integer's range, or floats near 1."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(size) < 0.5
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype)
    return (rng.random(size) + (1j * rng.random(size) if dtype.kind == "c" else 0)).astype(dtype)


async def assert_holds(tensor, expected):
    actual, expected = await tensor.read(), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(actual, expected)


# Elementwise


@pytest.mark.usefixtures("layout")
async def test_elementwise_takes_any_shape_and_stays_within_it(scope):
    for shape in [(0,), (1,), (257,), (3, 0), (31, 67)]:
        size = math.prod(shape)
        x, y = sample("f4", size).reshape(shape), sample("f4", size + 9, 1)
        whole = await scope.upload(y)
        operands = {"x": await scope.upload(x), "y": whole[:size].reshape(shape), "a": 2.0}
        await (await ops.elementwise(scope, "y = a * x + y", **operands))
        y[:size] += 2 * x.ravel()
        await assert_holds(whole, y)


async def test_statements_may_have_locals_branches_comments_and_several_outputs(scope):
    x = sample("f4", 100)
    i, n, out = [await scope.zeros(100, dtype) for dtype in ("f4", "i2", "?")]
    scope.fill(i, 7)
    statements = """
        float t = scope * statements;  // A brace } or a # means nothing here. \\
        if (scope > 0.5) { i = t; ++n; } /* scope = 0; */
        out = t
    """
    operands = {"scope": await scope.upload(x), "statements": await scope.upload(np.float32(0.25))}
    await ops.elementwise(scope, statements, i=i, n=n, out=out, **operands)
    await assert_holds(i, np.where(x > 0.5, x / 4, np.float32(7)))
    await assert_holds(n, (x > 0.5).astype("i2"))
    await assert_holds(out, x != 0)


async def test_an_input_is_only_read(scope):
    x, y = await scope.upload(sample("f4", 9)), await scope.zeros(9, "f4")
    await ops.elementwise(scope, "y = a * x + y", x=x, y=y, a=2.0)
    async with x.map("r") as view:  # A kernel that might write x would have to wait for this.
        await (await ops.elementwise(scope, "y = a * x + y", x=x, y=y, a=2.0))
        await assert_holds(y, 4 * view)


async def test_numpy_numbers_keep_their_type_and_integers_must_fit(scope):
    y = await scope.zeros(3, "u1")
    await ops.elementwise(scope, "y = a / 2 + b", y=y, a=np.int32(300), b=True)
    await assert_holds(y, np.full(3, 151, "u1"))
    with pytest.raises(InvalidArgumentError, match=r"op_a.*300 is outside 0 to 255"):
        await ops.elementwise(scope, "y = a", y=y, a=300)


async def test_an_output_may_be_an_input_but_not_overlap_one_otherwise(scope):
    data = sample("f4", 64)
    x = await scope.upload(data)
    for source, target in [(x, x), (x[:], x), (x[:32], x[32:]), (x[1:4], x[5:8])]:
        await ops.elementwise(scope, "y = a * x + y", x=source, y=target, a=1.0)
    data *= 4
    data[32:] += data[:32]
    data[5:8] += data[1:4]
    for source, target in [(x[1:], x[:-1]), (x[:-1], x[1:]), (x[0], x)]:
        with pytest.raises(InvalidArgumentError, match="the output y overlaps x"):
            await ops.elementwise(scope, "y = a * x + y", x=source, y=target, a=1.0)
    with pytest.raises(InvalidArgumentError, match="the outputs x and y overlap"):
        await ops.elementwise(scope, "x = 1; y = 2", x=x, y=x)
    await assert_holds(x, data)


async def test_overlaps_tells_whether_tensors_share_a_byte(scope):
    x, y = await scope.empty(8, "i4"), await scope.empty(8, "i4")
    others = [x, x[3:], x.view("u1")[15], x[4:], x[2:2], y]
    assert [x[:4].overlaps(other) for other in others] == [True] * 3 + [False] * 3
    with pytest.raises(InvalidArgumentError, match="takes a tensor"):
        x.overlaps(np.zeros(8))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("f8", "f2"),
        ("f2", "i2"),
        ("f4", "?"),
        ("i8", "u1"),
        ("?", "c8"),
        ("c16", "c8"),
        ("c8", "?"),
    ],
)
async def test_astype_converts_as_numpy_does(scope, source, target):
    skip_unless_supported(source)
    # The first of these rounds the other way if it goes to a half by way of a float.
    values = np.array([[1 + 2**-11 + 2**-30, 0, -2.75], [300.5, 0.25, -1]])
    data = (values * (1j if source[0] == "c" else 1)).astype(source)
    result = await ops.astype(scope, await scope.upload(data), target)
    np.testing.assert_array_equal(await result.read(), data.astype(target), strict=True)


# Indices


@pytest.mark.usefixtures("layout")
async def test_index_is_the_flat_index_or_the_place_on_an_axis(scope):
    for shape in [(3, 31, 67), (2, 1, 5), (4, 0, 2)]:
        whole = await scope.zeros(math.prod(shape) + 1, "i8")
        flat, place = whole[1:].reshape(shape), await scope.zeros(shape, "i4")
        for axis in range(-3, 3):
            indices = {"i": ops.index(), "k": ops.index(axis)}
            await ops.elementwise(scope, "flat = i; place = k", flat=flat, place=place, **indices)
            await assert_holds(flat, np.arange(flat.size).reshape(shape))
            await assert_holds(place, np.indices(shape, "i4")[axis])


@pytest.mark.usefixtures("layout")
async def test_a_reduction_takes_indices(scope):
    data = sample("f4", 3 * LARGE).reshape(3, LARGE)
    x = await scope.upload(data)
    operands = {"x": x, "m": await ops.max(scope, x), "i": ops.index(), "row": ops.index(0)}
    result = await ops.reduce(scope, "x == m ? 4 * i + row : -1", "max(a, b)", -1, "i8", **operands)
    await assert_holds(result, 4 * data.argmax() + data.argmax() // LARGE)


async def test_a_wrong_use_of_index_is_refused(scope):
    y = await scope.zeros((2, 3), "i4")
    for axis in (2, -3):
        with pytest.raises(InvalidArgumentError, match=rf"axis {axis}, but the shape is \(2, 3\)"):
            await ops.elementwise(scope, "y = k + 1", y=y, k=ops.index(axis))
    with pytest.raises(InvalidArgumentError, match="i is assigned to, so it must be a tensor"):
        await ops.elementwise(scope, "i = y", y=y, i=ops.index())
    with pytest.raises(InvalidArgumentError, match="needs a tensor among"):
        await ops.reduce(scope, "i", "a + b", 0, "i8", i=ops.index())
    with pytest.raises(InvalidArgumentError, match="axis must be an integer"):
        ops.index(1.0)
    await assert_holds(y, np.zeros((2, 3), "i4"))


# Reductions


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "f2", "f8", "c8"])
async def test_sum_has_numpys_dtype_and_value(scope, dtype):
    skip_unless_supported(dtype)
    data = sample(dtype)
    await assert_holds(await ops.sum(scope, await scope.upload(data)), data.sum())


@pytest.mark.usefixtures("layout")
async def test_a_sum_takes_each_element_once(scope):
    data = sample("i8")
    x = await scope.upload(data)
    for size in [0, 1, 15, 17, 255, 257, 4095, 4097, 16_383, 16_384, 16_385, LARGE]:
        await assert_holds(await ops.sum(scope, x[:size]), data[:size].sum())
    await assert_holds(await ops.sum(scope, x[3]), data[3])


@pytest.mark.usefixtures("layout")
async def test_a_long_sum_is_accurate_and_the_same_each_time(scope):
    size = 100_001 if IS_OCLGRIND else 3_000_001  # The simulator is slow.
    for data in (np.full(size, 0.1, "f4"), sample("f4", size)):
        x, exact = await scope.upload(data), data.sum(dtype="f8")
        (total,) = {float(await (await ops.sum(scope, x)).read()) for _ in range(3)}
        assert abs(total - exact) <= abs(data.sum() - exact) + np.spacing(np.float32(exact))


async def test_a_kernels_limit_on_its_groups_is_respected(scope, monkeypatch):
    def noting_groups(*args, local_size, **sizes):
        groups.add(local_size)
        return launch(*args, local_size=local_size, **sizes)

    groups, launch = set(), Scope.launch
    monkeypatch.setattr(Scope, "launch", noting_groups)
    monkeypatch.setattr(Kernel, "max_work_group_size", 1)
    data = sample("i8", 70_000)  # That takes three passes now.
    await assert_holds(await ops.sum(scope, await scope.upload(data)), data.sum())
    data = data[:300]
    await assert_holds(await ops.cumsum(scope, await scope.upload(data)), data.cumsum())
    assert groups == {1}


async def test_a_call_that_another_scope_has_made_suits_this_ones_kernels(scope, monkeypatch):
    def noting_groups(scope, *args, local_size, **sizes):
        groups.append(local_size)
        return launch(scope, *args, local_size=local_size, **sizes)

    groups, launch, data = [], Scope.launch, sample("i8", 300)
    monkeypatch.setattr(Scope, "launch", noting_groups)
    x = await scope.upload(data)
    for most in (4, 4, 2, 4):
        monkeypatch.setattr(Kernel, "max_work_group_size", most)
        async with scope.open_scope() as child:
            await assert_holds(await ops.astype(child, x, "f4"), data.astype("f4"))
    assert groups == [4, 4, 2, 4]


async def test_a_flat_cumsum_works_in_place(scope):
    x = await scope.upload(data := sample("i8", 12).reshape(3, 4))
    await assert_holds(await ops.cumsum(scope, x, out=x.reshape(-1)), data.cumsum())


@pytest.mark.parametrize("name", ["sum", "max", "argmin"])
async def test_a_0d_tensor_has_a_first_and_a_last_axis_as_in_numpy(scope, name):
    x = await scope.upload(data := np.array(7, "i4"))
    for axis in (0, -1):
        await assert_holds(await getattr(ops, name)(scope, x, axis), getattr(np, name)(data, axis))


@pytest.mark.parametrize(
    ("first", "second"), [("f4", "f4"), ("i1", "u1"), ("?", "?"), ("c8", "c8"), ("i4", "c8")]
)
async def test_dot_has_numpys_dtype_and_value(scope, first, second):
    skip_unless_supported(np.result_type(first, second))
    x, y = sample(first, 15), sample(second, 15, 1)
    tensors = [await scope.upload(data.reshape(3, 5)) for data in (x, y)]
    await assert_holds(await ops.dot(scope, *tensors), np.dot(x, y))


@pytest.mark.parametrize(
    ("name", "dtype"), [("min", "u8"), ("max", "i1"), ("min", "?"), ("max", "f2")]
)
async def test_min_and_max_are_numpys(scope, name, dtype):
    data = sample(dtype, 1000)
    for part in (data, data[:1], ~data[:1] if dtype != "f2" else -data):
        result = await getattr(ops, name)(scope, await scope.upload(part))
        await assert_holds(result, getattr(np, name)(part))


@pytest.mark.parametrize("name", ["min", "max"])
async def test_min_and_max_pass_on_a_nan_and_refuse_no_elements(scope, name):
    for place in (0, 20_000, -1):
        data = sample("f4")
        data[place] = np.nan
        x = await scope.upload(data)
        assert np.isnan(await (await getattr(ops, name)(scope, x)).read())
    with pytest.raises(InvalidArgumentError, match=f"no {name} of an empty tensor"):
        await getattr(ops, name)(scope, x[:0])


async def test_reduce_takes_numbers_and_0d_tensors_and_any_out(scope):
    data = sample("f4")
    x, counts = await scope.upload(data), await scope.zeros(3, "i8")
    operands = {"x": x, "a": 0.25, "b": x[7]}
    out = counts[1]
    assert await ops.reduce(scope, "x * a < b", "a + b", 0, "i8", out=out, **operands) is out
    await assert_holds(counts, np.array([0, (data * 0.25 < data[7]).sum(), 0]))
    await ops.sum(scope, x, out=x[0])
    await assert_holds(x[0], data.sum())


# Errors


@pytest.mark.parametrize(
    ("text", "message", "column"),
    [
        ("y = x; } void f() {", "this '}' has no partner", 7),
        ("y = (x", "this '(' is never closed", 4),
        ("y = x /* and", "'/*' is not allowed", 6),
        ("y = x; %> <%", "'%>' is not allowed", 7),
        ("y = x; return", "'return' is not allowed", 7),
        ("#define y x", "'#' is not allowed", 0),
        ("y = 1", "x is not used", None),
        ("y == x", "no operand is assigned to", None),
        ("y = x * gain", "gain", 8),
        ("y = 1.5 * x + .5e-1 * 2e3 * 0.5f * 0x1e * gain", "gain", 42),
        ("y = x +", "<statements>:1:8", 7),
        ("float y = x", "redefinition", 6),
    ],
)
async def test_an_error_in_the_statements_points_at_them(scope, text, message, column):
    x, y = await scope.empty(4, "f4"), await scope.empty(4, "f4")
    with pytest.raises((InvalidArgumentError, BuildError)) as caught:
        await ops.elementwise(scope, text, x=x, y=y)
    caret = "" if column is None else f"\n    {' ' * column}^"
    assert message in str(caught.value)
    assert f":\n    {text}{caret}" in str(caught.value)


async def test_an_error_in_a_reduction_names_its_text_and_line(scope):
    x = await scope.empty(4, "f4")
    with pytest.raises(
        BuildError, match=r"the combination:\n    a \+\n    b \+ c\n {8}\^"
    ) as caught:
        await ops.reduce(scope, "x", "a +\nb + c", 0, "f4", x=x)
    assert "<combination>:2:5" in caught.value.log


async def test_wrong_operands_are_refused_and_leave_no_tensor(root, scope):
    x, short, z = [await scope.empty(n, t) for n, t in [(4, "f4"), (3, "f4"), (4, "c8")]]
    records, closed = await scope.empty(4, "f4,f4"), await scope.empty(4, "f4")
    await closed.aclose()
    before = root.statistics().bytes_in_use
    for message, call in {
        r"y has shape \(3,\), but x has \(4,\)": ops.elementwise(scope, "y = x", x=x, y=short),
        "y is 0-d": ops.elementwise(scope, "y += x", x=x, y=short[0]),
        "y is assigned to, so it must be a tensor": ops.elementwise(scope, "y = x", x=x, y=1.0),
        "upload": ops.elementwise(scope, "y = x", x=np.zeros(4), y=x),
        "x is complex": ops.elementwise(scope, "y = x", x=z, y=x),
        "a is complex": ops.elementwise(scope, "y = a", a=1j, y=x),
        "bools and numbers": ops.elementwise(scope, "y = x", x=records, y=x),
        "as a str": ops.elementwise(scope, None, y=x),
        "a scope first": ops.sum(x, x),
        "needs a tensor here, not list": ops.sum(scope, [1]),
        "out must be a 0-d tensor of float32": ops.sum(scope, x, out=short),
        "one shape": ops.dot(scope, x, short),
        "no max of complex": ops.max(scope, z),
        "is not a dtype": ops.astype(scope, x, "real"),
        "dtype is None": ops.astype(scope, x, None),
        "b is complex": ops.reduce(scope, "x", "a + fabs(b)", 0, "c8", x=x),
        "needs a tensor among": ops.reduce(scope, "x", "a + b", 0, "f4", x=1),
        "one expression": ops.reduce(scope, "x;", "a + b", 0, "f4", x=x),
        "cannot assign to a": ops.reduce(scope, "x", "a += b", 0, "f4", x=x),
        "b is not used": ops.reduce(scope, "x", "a + a", 0, "f4", x=x),
        "neutral": ops.reduce(scope, "x", "a + b", "0", "f4", x=x),
    }.items():
        with pytest.raises(InvalidArgumentError, match=message):
            await call
    with pytest.raises(InvalidObjectStateError, match="closed"):
        await ops.astype(scope, closed, "?")
    assert root.statistics().bytes_in_use == before


# Recordings


async def test_calls_are_recorded_with_numbers_and_temporaries(scope):
    async def step(child, x, y, a, neutral):
        await ops.elementwise(child, "y = a * x + y", x=x, y=y, a=a)
        total = await ops.reduce(child, "x", "a + b", neutral, "f4", x=y)
        return await (await ops.astype(child, total, "?")).read(), await total.read()

    data, y = sample("f4"), await scope.zeros(LARGE, "f4")
    x = await scope.upload(data)
    recording = await scope.record(step, x, y, 1.0, 0)
    assert await recording(x, y, 0.0, 0) == (False, 0)
    assert await recording(x, y, 2.0, 0) == (True, pytest.approx(2 * data.sum()))
    await assert_holds(y, 2 * data)


async def test_a_recording_takes_indices_and_a_number_that_has_two_types(scope):
    async def step(child, x, n):
        indices = {"i": ops.index(), "k": ops.index(-1)}
        await ops.elementwise(child, "x = k < n ? x * n : (float)i", x=x, n=n, **indices)

    x = await scope.upload(np.ones((2, 3), "f4"))
    recording = await scope.record(step, x, 1)
    await recording(x, 2)
    await assert_holds(x, np.array([[2, 2, 2], [2, 2, 5]], "f4"))
