"""Axes, broadcasts and regions in aclasync.ops, on seeded random cases, with NumPy as the oracle.

A case is run plainly, and then recorded and replayed on other values. Set OPS_SEEDS for more.
"""

import functools
import math
import os

import numpy as np
import pytest

from aclasync import InvalidArgumentError, Scope, ops

from ...helpers.contexts import one_context
from ...helpers.device import IS_OCLGRIND, skip_unless_supported

anyio_backend, root, scope = one_context()

SEEDS = range(int(os.environ.get("OPS_SEEDS", 3)))
MOST = 6_000 if IS_OCLGRIND else 150_000  # A case has at most this many elements.
LENGTHS = [1, 1, 2, 3, 3, 5, 15, 16, 17, 33, 64, 100, 257, 1025, 4097, 20_001, 70_000]
REAL = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f4", "f4", "f8"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_shape(rng, *, may_be_empty=True):
    while (
        math.prod(shape := [pick(rng, LENGTHS) for _ in range(pick(rng, [1, 2, 2, 3, 4]))]) > MOST
    ):
        pass
    if may_be_empty and rng.random() < 0.08:
        shape[rng.integers(len(shape))] = 0
    return () if rng.random() < 0.03 else tuple(shape)


def draw_values(rng, dtype, shape):
    """Floats are small integers, so that sums are exact in any order, and maxima are tied."""
    size = math.prod(shape)
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).reshape(shape).copy()
    values = rng.integers(-3, 4, size) + (
        1j * rng.integers(-3, 4, size) if dtype.kind == "c" else 0
    )
    values = (values > 0 if dtype.kind == "b" else values).astype(dtype)
    if dtype.kind == "f" and size and rng.random() < 0.4:
        values[rng.integers(size, size=3)] = pick(rng, [np.nan, np.inf, -np.inf])
    return values.reshape(shape)


class Operand:
    """Elements of that shape in a tensor: all of it, or a region with steps, perhaps transposed."""

    def __init__(self, rng, dtype, shape):
        self.dtype = np.dtype(dtype)
        skip_unless_supported(self.dtype)
        self.is_region = rng.random() < 0.6
        self.order = rng.permutation(len(shape)) if self.is_region else np.arange(len(shape))
        self.key, self.outer = [], []
        for length in [shape[axis] for axis in np.argsort(self.order)]:
            step = pick(rng, [1, 1, 1, -1, 2, -3]) if self.is_region else 1
            margin = int(self.is_region and rng.random() < 0.3)
            reach = max((length - 1) * abs(step) + 1, 0)
            self.key.append((slice(margin, margin + reach), slice(None, None, step)))
            self.outer.append(reach + 2 * margin)

    def within(self, whole):
        """Select the elements in a tensor or in its array alike."""
        if not self.is_region:
            return whole
        part = whole if isinstance(whole, np.ndarray) else whole.region
        inner, steps = [(*[pair[n] for pair in self.key], ...) for n in (0, 1)]
        part = part[inner]
        part = (part if isinstance(whole, np.ndarray) else part.region)[steps]
        return part.transpose(*self.order.tolist())


async def check(scope, rng, operands, call, oracle):
    """``oracle`` changes arrays as ``call`` does tensors. No other element may change."""

    async def work(scope, *tensors):
        made = await call(scope, *map(Operand.within, operands, tensors))
        if isinstance(made, tuple):
            # The rest of what compress gives is unspecified, and check=True refuses to show it.
            (kept, count), shown = made, await scope.zeros(made[0].shape, made[0].dtype)
            text = "if (i < count) { shown = kept; }"
            await ops.elementwise(scope, text, i=ops.index(), count=count, shown=shown, kept=kept)
            return await shown.read(), await count.read()
        return None if made is None else await made.read()

    recording = None
    for is_recorded in (False, True):
        arrays = [draw_values(rng, each.dtype, each.outer) for each in operands]
        tensors = [await scope.upload(array) for array in arrays]
        result = await (recording(*tensors) if is_recorded else work(scope, *tensors))
        with np.errstate(all="ignore"):
            expected = oracle(*map(Operand.within, operands, arrays))
        if isinstance(result, tuple):
            assert result[1] == len(expected)
            result = result[0][: len(expected)]
        if expected is not None:
            np.testing.assert_array_equal(result, expected, strict=True)
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(await tensor.read(), array, strict=True)
        recording = recording or await scope.record(work, *tensors)


@pytest.fixture(params=SEEDS)
def rng(request, layout):
    """Each test has cases of its own, for each form of the kernels."""
    return np.random.default_rng(list(request.node.name.encode()))


def broadcast_from(rng, shape):
    return tuple(
        [n if rng.random() < 0.6 else 1 for n in shape[rng.integers(len(shape) + 1) // 2 :]]
    )


def draw_axis(rng, shape, *, several):
    axes = [int(n - len(shape) * (rng.random() < 0.3)) for n in rng.permutation(len(shape))]
    if not shape or rng.random() < 0.2:
        return None
    return (
        tuple(axes[: rng.integers(len(shape) + 1)]) if several and rng.random() < 0.5 else axes[0]
    )


async def test_elementwise_broadcasts_and_takes_regions(scope, rng):
    shape, dtype = draw_shape(rng), pick(rng, REAL[1:])
    shapes = [shape, broadcast_from(rng, shape), broadcast_from(rng, shape)]
    operands = [Operand(rng, dtype, each) for each in shapes] + [Operand(rng, "i8", shape)]

    async def call(scope, y, a, b, flat):
        text = "y = y * a - b; flat = i"
        await ops.elementwise(scope, text, y=y, a=a, b=b, flat=flat, i=ops.index())

    def oracle(y, a, b, flat):
        y[...] = y * a - b
        flat[...] = np.arange(flat.size).reshape(shape)

    await check(scope, rng, operands, call, oracle)


async def test_astype_gathers_a_region(scope, rng):
    x = Operand(rng, pick(rng, ["u1", "i2", "f4", "c8"]), draw_shape(rng))
    call = functools.partial(ops.astype, dtype="c8")
    await check(scope, rng, [x], call, lambda x: x.astype("c8"))


def exact_sum(function, x, **options):
    """NumPy rounds each partial sum of halves along some axes, where ops rounds only the last."""
    wider = x.astype("f4") if x.dtype == "f2" else x
    return function(wider, **options).astype("f2" if x.dtype == "f2" else function(x).dtype)


@pytest.mark.parametrize("name", ["sum", "min", "max", "argmin", "argmax", "cumsum"])
async def test_a_call_along_axes_is_numpys(scope, rng, name):
    adds = "sum" in name
    shape = draw_shape(rng, may_be_empty=adds)
    x = Operand(rng, pick(rng, [*REAL, "c8"] if adds else REAL), shape)
    options = {"axis": draw_axis(rng, shape, several=len(name) == 3)}
    if name != "cumsum":
        options["keepdims"] = rng.random() < 0.3
    function = functools.partial(exact_sum, getattr(np, name)) if adds else getattr(np, name)
    call, oracle = [functools.partial(f, **options) for f in (getattr(ops, name), function)]
    if rng.random() < 0.6:
        await check(scope, rng, [x], call, oracle)
        return

    async def into(scope, x, out):
        assert await call(scope, x, out=out) is out

    def oracle_into(x, out):
        out[...] = oracle(x)

    like = oracle(np.zeros(shape, x.dtype))
    await check(scope, rng, [x, Operand(rng, like.dtype, like.shape)], into, oracle_into)


async def test_reduce_broadcasts_its_operands(scope, rng):
    shape = draw_shape(rng)
    operands = [Operand(rng, "i8", each) for each in (shape, broadcast_from(rng, shape))]
    axis = draw_axis(rng, shape, several=True)

    async def call(scope, x, w):
        return await ops.reduce(scope, "x * w", "a ^ b", 0, "i8", axis=axis, x=x, w=w)

    await check(scope, rng, operands, call, lambda x, w: np.bitwise_xor.reduce(x * w, axis))


async def test_compress_keeps_the_chosen_elements_in_order(scope, rng):
    shape = draw_shape(rng)
    mask = Operand(rng, pick(rng, ["?", "?", "f4", "c8"]), broadcast_from(rng, shape))
    x = Operand(rng, pick(rng, [*REAL, "c8"]), shape)
    await check(
        scope, rng, [mask, x], ops.compress, lambda m, x: x[np.broadcast_to(m != 0, x.shape)]
    )


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (0, 0), (2, 0, 300)], ids=str)
async def test_every_call_takes_empty_input_along_every_axis(scope, shape):
    """Random shapes are seldom empty, and a kernel that reads an empty tensor ends the process."""
    rng = np.random.default_rng(0)
    x = Operand(rng, "f4", shape)
    for axis in [None, *range(len(shape))]:
        has_elements = axis is not None and shape[axis] > 0
        for name in ["sum", "cumsum", *["max", "argmin"] * has_elements]:
            call, oracle = [functools.partial(getattr(m, name), axis=axis) for m in (ops, np)]
            await check(scope, rng, [x], call, oracle)
    await check(scope, rng, [Operand(rng, "?", shape), x], ops.compress, lambda m, x: x[m])
    await check(scope, rng, [x], lambda s, x: ops.astype(s, x, "i2"), lambda x: x.astype("i2"))


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("axis", [0, 1])
async def test_rows_of_any_length_take_a_few_builds(scope, monkeypatch, axis):
    """These lengths lie on both sides of each point at which rows are shared out another way."""

    def noting(scope, source):
        sources.append(source)
        return build(scope, source)

    sources, build = [], Scope.build
    monkeypatch.setattr(Scope, "build", noting)
    rng = np.random.default_rng(axis)
    lengths = [2, 3, 15, 16, 17, 63, 65, 255, 257, 1023, 1025, 2049, 4097, 16_385, 66_000]
    shapes = [(m, n) for m in lengths for n in lengths if m * n < MOST]
    for shape in shapes[:: 7 if IS_OCLGRIND else 1]:
        data = draw_values(rng, np.dtype("i8"), shape)
        x = await scope.upload(data)
        for name in ("sum", "cumsum"):
            result = await getattr(ops, name)(scope, x, axis)
            np.testing.assert_array_equal(await result.read(), getattr(np, name)(data, axis))
    assert len(sources) <= 5


@pytest.mark.usefixtures("layout")
async def test_a_transposed_operand_of_any_shape_is_gathered(scope):
    for shape in [(16, 16), (31, 33), (64, 32), (2, 65, 17), (3, 100)]:
        data = np.arange(math.prod(shape), dtype="f4").reshape(shape)
        result = await ops.astype(scope, (await scope.upload(data)).region[...].T, "f4")
        np.testing.assert_array_equal(await result.read(), data.T, strict=True)


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("axis", [0, 1])
async def test_long_sums_along_an_axis_are_accurate_and_repeat(scope, axis):
    length = 20_001 if IS_OCLGRIND else 1_000_001
    data = np.full((length, 3) if axis == 0 else (3, length), 0.1, "f4")
    x, exact = await scope.upload(data), data.cumsum(axis, dtype="f8")
    for name, wanted in [("sum", exact.take(-1, axis)), ("cumsum", exact)]:
        first, second = [await (await getattr(ops, name)(scope, x, axis)).read() for _ in range(2)]
        np.testing.assert_array_equal(first, second)
        np.testing.assert_allclose(first, wanted, rtol=8 * np.finfo("f4").eps)


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("axis", [0, 1])
async def test_cumsum_works_in_place(scope, axis):
    """The shapes lie on both sides of the lengths at which one pass stops being enough."""
    shapes = [(3, 5000), (70, 256), (70, 257), (70, 512), (70, 513), (1, 8192), (1, 8193)]
    for shape in shapes[:1] if IS_OCLGRIND else [*shapes, (2, 32_768), (2, 32_769)]:
        data = np.arange(math.prod(shape)).reshape(shape if axis else shape[::-1])
        x = await scope.upload(data)
        assert await ops.cumsum(scope, x, axis, out=x) is x
        np.testing.assert_array_equal(await x.read(), data.cumsum(axis))


async def test_interleaved_regions_of_one_tensor_do_not_overlap(scope):
    x = await scope.upload(np.arange(8, dtype="i4"))
    await ops.elementwise(scope, "even += odd", even=x.region[::2], odd=x.region[1::2])
    assert (await x.read()).tolist() == [1, 1, 5, 3, 9, 5, 13, 7]


async def test_wrong_shapes_axes_and_overlaps_are_refused_and_write_nothing(root, scope):
    data = np.arange(12, dtype="f4").reshape(3, 4)
    x, row, square = [await scope.upload(each) for each in (data, data[0], data[:, :3])]
    column, before = x.region[:, 0], root.statistics().bytes_in_use
    for message, call in {
        r"\(3,\), but y has \(3, 4\).*do not broadcast": ops.elementwise(
            scope, "y -= c", y=x, c=column
        ),
        r"output y has shape \(4,\).*broadcast to \(3, 4\)": ops.elementwise(
            scope, "y = x", y=row, x=x
        ),
        r"y overlaps r.*\(3, 4\) and \(4,\)": ops.elementwise(scope, "y -= r", y=x, r=x[0]),
        "y overlaps t": ops.elementwise(scope, "y = t", y=square, t=square.region[...].T),
        "y overlaps b": ops.elementwise(scope, "y = b", y=row, b=row.region[::-1]),
        r"axis 2 is out of range for shape \(3, 4\)": ops.sum(scope, x, 2),
        "axis -3 is out of range": ops.cumsum(scope, x, -3),
        "twice": ops.max(scope, x, (1, -1)),
        "an integer or None": ops.argmax(scope, x, (0, 1)),
        "axis must be an integer": ops.sum(scope, x, 1.0),
        "keepdims must be True or False": ops.sum(scope, x, 1, keepdims=[1]),
        "no argmin of no elements": ops.argmin(scope, x[:0], 0),
        r"out must be a tensor of shape \(3,\)": ops.sum(scope, x, 1, out=row),
        r"out overlaps x.*\(4,\) and \(3, 4\)": ops.sum(scope, x, 0, out=x[0]),
        "out overlaps x, but not": ops.cumsum(scope, row, out=row.region[::-1]),
        "y cannot be written": ops.elementwise(scope, "y = 1", y=x.readonly().region[::2]),
        "out cannot be written": ops.sum(scope, x, 0, out=row.readonly()),
        r"is a readonly\(\) view": ops.cumsum(scope, row, out=row.readonly()),
        r"mask has shape \(3, 4\)": ops.compress(scope, x, row),
    }.items():
        with pytest.raises(InvalidArgumentError, match=message):
            await call
    assert root.statistics().bytes_in_use == before
    for tensor, array in [(x, data), (row, data[0]), (square, data[:, :3])]:
        np.testing.assert_array_equal(await tensor.read(), array)
