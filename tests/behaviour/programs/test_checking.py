"""``check=True``: the bugs that it finds, and the right kernels that it lets pass."""

import inspect
import pickle
from itertools import product

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidObjectStateError, KernelFaultError, OutOfMemoryError

from ...helpers.checks import assert_same
from ...helpers.data import ramp
from ...helpers.device import DEVICE, IS_OCLGRIND, needs_images
from ...helpers.patches import limit_devices
from ...helpers.streams import collect

pytestmark = pytest.mark.skipif(IS_OCLGRIND, reason="Oclgrind reports the planted bugs itself")

SOURCE = """
// printf("A comment prints nothing, so these kernels get every check.");
/* Nor does this one's
   printf("second line"); */
typedef struct { char tag; float value; } Tagged;

__kernel void put(__global float *y, int shift, float k) { y[(int)get_global_id(0) + shift] = k; }

__kernel void take(__global const float *x, __global float *y, int shift)
{ int i = get_global_id(0); y[i] = x[i + shift]; }

__kernel void add(__global float *x, __global float *y) { int i = get_global_id(0); y[i] += x[i]; }

__kernel void spread(__global float *y, int step) { y[get_global_id(0) * step] = 1; }

__kernel void plane(__global float *y, int width)
{ y[get_global_id(1) * width + get_global_id(0)] = get_global_id(0); }

__kernel void tag(__global Tagged *y)
{ int i = get_global_id(0); y[i].tag = 1; y[i].value = i; }

__kernel void point(__global float3 *y)
{ int i = get_global_id(0); y[i].x = y[i].y = y[i].z = i; }

__kernel void gather(__global const float *x, __global float *y, __global int *count)
{ int i = get_global_id(0); if (x[i] > 0) y[atomic_inc(count)] = x[i]; }

__kernel void choose(__global const uchar *mask, __global const int *flags, __global float *y)
{ int i = get_global_id(0); y[i] = mask[i] || flags[i] ? 1 : 2; }

__kernel void both(__global const float *x, __global const float *z, __global float *y)
{ int i = get_global_id(0); y[i] = x[i + 1] * z[i + 1] > 0 && x[i + 1] < 0 ? 1 : x[i] + z[i]; }
"""
N = 1000


@pytest.fixture(scope="module", params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
async def checked(device_options, anyio_backend):
    """A context's first launch is checked on a thread, and these tests are of the later ones."""
    async with Context(**device_options, check=True) as ctx:
        async with ctx.open_scope() as scope:
            program, y = await scope.build(SOURCE), await scope.empty(1, "f4")
            scope.launch(program.put, y, 0, 1, over=y)
        yield ctx


@pytest.fixture
async def kernels(checked):
    return await checked.build(SOURCE)


async def fault_of(awaitable):
    with pytest.raises(KernelFaultError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize(("shift", "element"), [(4, N), (-3, -3), (15_000, 15_000)])
@pytest.mark.parametrize("row", [None, 0, 1])
async def test_a_write_beyond_an_argument_is_named_and_changes_nothing_else(
    checked, kernels, row, shift, element
):
    table, other = await checked.zeros((3, N), "f4", name="table"), await checked.zeros(N, "f4")
    y = await checked.zeros(N, "f4", name="table") if row is None else table[row]
    line = inspect.currentframe().f_lineno + 1
    error = await fault_of(checked.launch(kernels.put, y, shift, 7, over=y))
    assert (error.kernel, error.argument, error.element) == ("put", "y", element)
    for part in ("kernel put", "`float *y`", f"element {element}", "'table'", f".py:{line}"):
        assert part in str(error)
    assert not (await other.read()).any()
    assert not (await table[2].read()).any()
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await y.read()
    assert pickle.loads(pickle.dumps(error)).element == element


async def test_a_contexts_first_launch_is_checked_too(device_options):
    async with Context(**device_options, check=True) as ctx:
        kernels, y = await ctx.build(SOURCE), await ctx.zeros(N, "f4")
        assert (await fault_of(ctx.launch(kernels.put, y, 1, 7, over=y))).element == N


async def test_a_far_read_is_found_in_every_launch(checked, kernels):
    x, other = await checked.zeros(100_000, "f4"), await checked.zeros(1, "f4")
    for launches_between in range(25):
        y = await checked.zeros(1, "f4")
        await checked.launch(kernels.take, x, y, 0, over=y)
        for _ in range(launches_between):
            checked.launch(kernels.put, other, 0, 1, over=other)
        await fault_of(checked.launch(kernels.take, x, y, 190_000, over=y))


@pytest.mark.parametrize("at", [-90_000, -1, 100_000, 190_000])
async def test_an_access_that_only_a_large_value_shows_is_found_in_all_the_guard(checked, at):
    kernels = await checked.build("""
    __kernel void larger(__global const float *x, __global float *y, int at)
    { y[0] = fmax(x[0], x[at]); }
    __kernel void clip(__global float *x, int at) { if (x[at] > 100) x[at] = 100; }
    """)
    x, y = await checked.zeros(100_000, "f4"), await checked.zeros(2, "f4")
    await checked.launch(kernels.larger, x, y, 0, global_size=1)
    await checked.launch(kernels.clip, x, 0, global_size=1)
    assert (await fault_of(checked.launch(kernels.larger, x, y, at, global_size=1))).element == at
    assert (await fault_of(checked.launch(kernels.clip, x, at, global_size=1))).element == at


@pytest.mark.parametrize("is_gpu", [False, True], ids=["the CPU's form", "the GPU's form"])
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_every_edge_of_a_copy_and_its_guards_is_seen(monkeypatch, is_gpu, anyio_backend):
    limit_devices(monkeypatch, is_gpu=is_gpu)
    source = """__kernel void k(__global const uchar *x, __global uchar *y, int at)
    { int i = get_global_id(0); y[i] += x[i]; if (!i && at) y[at] = 1; }"""
    async with Context(device=DEVICE, check=True) as ctx:
        kernel = (await ctx.build(source)).k
        for n, skew in product([1, 15, 4095, 4096, 4097, 70_001], [0, 3]):
            data = ramp(n + 8, np.uint8)
            x, y = await ctx.upload(data), await ctx.upload(data)
            ctx.launch(kernel, x[skew:][:n], y[skew:][:n], 0, global_size=n)
            data[skew:][:n] *= 2
            assert_same(await y.read(), data)
            guard = max(n, 64 << 10)
            for at in (-guard, -1, n, n + 4096, n + guard - 1):
                y = await ctx.zeros(n, np.uint8)
                assert (await fault_of(ctx.launch(kernel, x, y, at, over=y))).element == at


async def test_a_cancelled_scope_sees_out_the_launch_that_is_being_checked(checked, kernels):
    y, before = await checked.zeros(N, "f4"), checked.statistics().bytes_in_use
    with anyio.CancelScope() as cancel_scope:
        async with checked.open_scope() as scope:
            x = await scope.upload(np.ones(N, np.float32))
            await y.read()
            event = scope.launch(kernels.take, x, y, 0, over=y)
            cancel_scope.cancel()
            await anyio.sleep_forever()
    assert event.done
    assert (await y.read() == 1).all()
    assert checked.statistics().bytes_in_use == before


async def test_a_guard_is_as_large_as_its_tensor(checked, kernels):
    y = await checked.zeros(100_000, "f4")
    error = await fault_of(checked.launch(kernels.put, y, 199_999, 7, global_size=1))
    assert error.element == 199_999


async def test_a_shape_that_is_not_reversed_gets_a_hint(checked, kernels):
    y = await checked.empty((30, 50), "f4")
    assert "over=" in str(await fault_of(checked.launch(kernels.plane, y, 50, global_size=y.shape)))
    checked.fill(y, 0)
    checked.launch(kernels.plane, y, 50, over=y)
    assert_same(await y.read(), np.tile(ramp(50, np.float32), (30, 1)))


async def test_a_write_through_a_readonly_view(checked, kernels):
    y = await checked.zeros(N, "f4")
    error = await fault_of(checked.launch(kernels.put, y.readonly(), 5, 7, global_size=1))
    assert (error.element, "readonly()" in str(error)) == (5, True)
    assert not (await y.read()).any()


@pytest.mark.parametrize(("shift", "element"), [(1, N), (-2, -1), (3 * N, 3 * N)])
async def test_a_result_that_depends_on_bytes_beyond_an_argument(checked, kernels, shift, element):
    x, y = await checked.zeros(N, "f4"), await checked.empty(N, "f4")
    error = await fault_of(checked.launch(kernels.take, x, y, shift, over=y))
    assert (error.kernel, error.argument, error.element) == ("take", "x", element)


async def test_a_result_that_depends_on_two_guards_at_once_names_one(checked, kernels):
    x, z, y = [await checked.zeros(N, "f4") for _ in range(3)]
    error = await fault_of(checked.launch(kernels.both, x, z, y, over=y))
    assert (error.argument, error.element) == ("x", N)


async def test_unwritten_bytes_are_followed_to_the_host(checked, kernels):
    x, y = await checked.upload(np.ones(N, "f4")), await checked.empty(N, "f4", name="total")
    await checked.launch(kernels.add, x, y, over=y)
    copy, last = await checked.zeros((2, N), "f4"), await checked.empty(N, "f4", name="last")
    checked.copyto(copy[1], y)
    checked.launch(kernels.take, copy[1], last, 0, over=last)
    message = str(await fault_of(last.read()))
    assert "of tensor 'total', made at" in message
    assert "kernel add at" in message
    assert "of tensor 'last', made" not in message
    assert not (await copy[0].read()).any()
    await last.write(np.ones(N, "f4"))
    assert (await last.read()).all()


async def test_a_flag_that_was_never_written(checked, kernels):
    mask, flags = await checked.zeros(N, bool), await checked.zeros(N, "i4")
    no_mask, no_flags = await checked.empty(N, bool), await checked.empty(N, "i4")
    checked.fill(no_flags[:7], 0)
    for given, first in [((no_mask, flags), 0), ((mask, no_flags), 7)]:
        y = await checked.empty(N, "f4")
        checked.launch(kernels.choose, *given, y, over=y)
        assert (await fault_of(y.read())).element == first


@pytest.mark.parametrize("way", ["read", "map", "host task", "region"])
async def test_a_grid_that_covers_only_a_part(checked, kernels, way):
    y = await checked.empty(N, "f4", name="result")
    checked.launch(kernels.put, y, 0, 7, global_size=N - 8)
    assert (await y[: N - 8].read() == 7).all()
    ways = {
        "read": y.read,
        "map": lambda: y.map("r"),
        "host task": lambda: checked.run_host(np.sum, reads=[y]),
        "region": lambda: y.reshape(-1, 10).region[:, 2:].read(),
    }
    message = str(await fault_of(ways[way]()))
    assert "8 of" in message
    assert "tensor 'result'" in message


async def test_a_default_map_may_fill_a_tensor_but_shows_nothing_computed_from_nothing(
    checked, kernels
):
    x, y = await checked.empty(N, "f4"), await checked.empty(N, "f4")
    async with x.map() as array:
        array[:] = 1
    checked.launch(kernels.add, x, y, over=y)
    await fault_of(y.map())
    async with y.map("w") as array:
        array[:] = 2
    assert (await y.read() == 2).all()


async def test_regions_are_followed_element_by_element(any_options):
    async with Context(**any_options, check=True) as ctx:
        x, y = await ctx.empty((4, 4), "i4"), await ctx.zeros((4, 4), "i4")
        await x.region[:, :1].write(np.ones((4, 1), "i4"))
        ctx.fill(x.region[:, 1:2], 1)
        ctx.copyto(y.region[:, 1:], x.region[:, :3])
        assert (await y.region[:, :3].read()).sum() == 8
        assert "[0, 3]" in str(await fault_of(y.read()))
        ctx.copyto(y.region[:, 3:], x.region[:, :1])
        assert (await y.read()).sum() == 12


async def test_a_kernel_that_fills_every_other_element(checked, kernels):
    y = await checked.empty(N, "f4")
    checked.launch(kernels.spread, y, 2, global_size=N // 2)
    assert (await y.reshape(-1, 2).region[:, 0].read() == 1).all()
    await fault_of(y.read())
    checked.launch(kernels.spread, y[1:], 2, global_size=N // 2)
    assert (await y.read() == 1).all()


async def test_padding_need_not_be_written(checked, kernels):
    dtype = np.dtype([("tag", "i1"), ("value", "f4")], align=True)
    records, raw = await checked.empty(9, dtype), await checked.empty(72, "u1")
    points = await checked.empty((9, 4), "f4")
    checked.launch(kernels.tag, records, global_size=9)
    checked.launch(kernels.tag, raw, global_size=9)
    checked.launch(kernels.point, points, global_size=9)
    assert (await records.read())["value"].tolist() == list(range(9))
    assert (await raw.read()).view(dtype)["tag"].all()
    assert (await points.read())[:, 2].tolist() == list(range(9))


async def test_atomics_and_outputs_that_they_fill_in_part(checked, kernels):
    data = np.random.default_rng(0).normal(size=50_000).astype("f4")
    x = await checked.upload(data)
    for _ in range(3):
        y, count = await checked.empty(x.shape, "f4"), await checked.zeros(1, "i4")
        checked.launch(kernels.gather, x, y, count, over=x)
        kept = await y[: (await count.read())[0]].read()
        assert_same(np.sort(kept), np.sort(data[data > 0]))


@pytest.mark.parametrize(("x", "y"), [(0, 0), (0, 1024), (1024, 0), (3, 700), (700, 3), (5, 5)])
async def test_overlapping_and_unaligned_views_give_what_they_do_unchecked(device_options, x, y):
    results = []
    for check in (False, True):
        async with Context(**device_options, check=check) as ctx:
            kernels, t = await ctx.build(SOURCE), await ctx.upload(ramp(4096, np.float32))
            ctx.launch(kernels.take, t[x : x + 2000], t[y : y + 2000], 0, global_size=600)
            results.append(await t.read())
    assert_same(*results)


async def test_recordings_are_checked_in_calls_streams_and_replays(checked, kernels):
    async def shifted(scope, frame, shift):
        x, y = await scope.upload(frame), await scope.empty(N, "f4")
        scope.launch(kernels.take, x, y, shift, over=y)
        return await y.read()

    async def step(scope, y, shift):
        scope.launch(kernels.put, y, shift, 1, over=y)

    async def forgetful(scope):
        scope.copyto(y := await scope.zeros(N, "f4"), await scope.empty(N, "f4"))
        return await y.read()

    frame, y = ramp(N, np.float32), await checked.empty(N, "f4")
    fast = await checked.record(lambda scope, item: shifted(scope, *item), (frame, 0))
    assert_same(await fast((frame, 0)), frame)
    assert "test_checking.py" in str(await fault_of(fast((frame, 1))))
    async with checked.stream(fast, [(frame, n % 2) for n in range(4)]) as results:
        assert (await collect(results))[1::2] == [KernelFaultError] * 2
    steps = await checked.record(step, y, 0)
    await checked.replay(steps, y, 0, times=3)
    assert (await y.read() == 1).all()
    assert (await fault_of(checked.replay(steps, y, 1, times=3))).element == N
    assert "a temporary of" in str(await fault_of((await checked.record(forgetful))()))


async def test_a_kernel_with_a_lasting_effect_runs_once(checked, capfd):
    program = await checked.build(
        r'__kernel void say(__global int *y, int i) { printf("said\n"); y[i] = 1; }'
    )
    y = await checked.empty(1, "i4")
    await checked.launch(program.say, y, 0, global_size=1)
    assert await y.read() == 1
    assert (await fault_of(checked.launch(program.say, y, 1, global_size=1))).element == 1
    assert capfd.readouterr().out.count("said") <= 2


@needs_images
async def test_images_and_samplers_pass_through(checked):
    program = await checked.build("""
    __kernel void look(read_only image2d_t image, sampler_t how, __global float *y)
    { int2 p = (int2)(get_global_id(0), get_global_id(1));
      y[p.y * 3 + p.x] = read_imagef(image, how, p).y; }
    """)
    image, y = await checked.image((2, 3), "f4", channels=4), await checked.empty((2, 3), "f4")
    sampler = await checked.sampler(normalized=False)
    await image.write(pixels := ramp((2, 3, 4), np.float32))

    async def look(scope):
        scope.launch(program.look, image, sampler, y, over=image)

    await (await checked.record(look))()
    assert_same(await y.read(), pixels[..., 1])


@needs_images
@pytest.mark.parametrize("is_over_a_tensor", [False, True])
async def test_a_stray_read_is_found_when_its_result_goes_to_an_image(checked, is_over_a_tensor):
    kind, place = (
        ("image1d_buffer_t", "i") if is_over_a_tensor else ("image2d_t", "(int2)(i%4, i/4)")
    )
    program = await checked.build(f"""
    __kernel void draw(__global const float *x, write_only {kind} image, __global int *n, int shift)
    {{ int i = get_global_id(0); write_imagef(image, {place}, (float4)(x[i + shift])); n[i]++; }}
    """)
    x, counts = await checked.upload(data := ramp(12, np.float32)), await checked.zeros(12, "i4")
    if is_over_a_tensor:
        image = await checked.image(12, "f4", tensor=await checked.empty(12, "f4"))
    else:
        image = await checked.image((3, 4), "f4")
    for _ in range(2):
        checked.launch(program.draw, x, image, counts, 0, over=x)
    assert_same((await image.read()).ravel(), data)
    assert (await counts.read() == 2).all()
    error = await fault_of(checked.launch(program.draw, x, image, counts, 1, over=x))
    assert (error.argument, error.element) == ("x", 12)
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await image.read()


async def test_its_copies_count_towards_the_limit(device_options):
    async with Context(**device_options, check=True, memory_limit=100_000) as ctx:
        kernels, y = await ctx.build(SOURCE), await ctx.zeros(N, "f4")
        with pytest.raises(OutOfMemoryError, match="check=True"):
            await ctx.launch(kernels.put, y, 0, 1, over=y)
    async with Context(**device_options, check=True, memory_limit=400_000) as ctx:
        kernels, rows = await ctx.build(SOURCE), await ctx.zeros((20, 1024), "f4")
        for row in rows:
            ctx.launch(kernels.put, row, 0, 1, over=row)
        ctx.launch(kernels.put, rows, 0, 1, global_size=0)
        assert (await rows.read()).all()
    assert ctx.statistics().peak_bytes <= 400_000


@pytest.mark.parametrize(
    ("variable", "option", "is_on"),
    [("1", None, True), ("0", None, False), ("", None, False), ("1", False, False)],
)
async def test_the_environment_sets_the_default(monkeypatch, variable, option, is_on):
    monkeypatch.setenv("ACLASYNC_CHECK", variable)
    async with Context("cpu", check=option) as ctx:
        tensor = await ctx.empty(2, "f4")
        if is_on:
            await fault_of(tensor.read())
        else:
            assert (await tensor.read()).shape == (2,)


# Bugs that are planted in random right kernels. Every access stays within the guards.

TYPES = {"uchar": "u1", "short": "i2", "int": "i4", "uint": "u4", "long": "i8", "float": "f4"}
BODIES = ["a + b", "a - 2 * b", "a > 9 ? a : b + 1", "3 * b + a"]
PLANTED = """
__kernel void k(__global const T *x, __global T *z, __global T *y, int n, int bug, int at, int far)
{
    int i = get_global_id(0);
    if (i >= n) return;
    bool here = i == at;
    T a = x[here && bug == 1 ? far : i], b = z[i];
    if (here && bug == 2) z[i] = b + 1;
    if (here && bug == 3) y[far] = a + 1;
    if (here && bug == 4) return;
    y[i] = (here && bug == 5 ? y[i] : 0) + (BODY);
}
"""
BUGS = ["none", "read", "readonly", "write", "uncovered", "accumulated"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_every_planted_bug_is_found_and_nothing_else(seed, anyio_backend):
    rng = np.random.default_rng(seed)
    name, body = list(TYPES)[seed % len(TYPES)], rng.choice(BODIES)
    dtype = np.dtype(TYPES[name])
    async with Context(device=DEVICE, check=True) as ctx:
        kernel = (await ctx.build(PLANTED, defines={"T": name, "BODY": str(body)})).k
        for bug in rng.permutation(4 * list(range(len(BUGS)))):
            n, skew = int(rng.integers(1, 3000)), int(rng.choice([0, 0, 1, 7]))
            a, b = rng.integers(10, 40, (2, n + skew)).astype(dtype)
            x, z = (await ctx.upload(a))[skew:], (await ctx.upload(b))[skew:]
            y = (await ctx.empty(n + skew, dtype, name="planted"))[skew:]
            reach = int(rng.choice([0, rng.integers((64 << 10) // dtype.itemsize)]))
            at, far = int(rng.integers(n)), int(rng.choice([n + reach, -1 - reach]))
            launch = ctx.launch(kernel, x, z.readonly(), y, n, bug, at, far, over=y, round_up=True)
            wanted = {"read": ("x", far), "readonly": ("z", at), "write": ("y", far)}
            if BUGS[bug] in wanted:
                error = await fault_of(launch)
                assert (error.argument, error.element) == wanted[BUGS[bug]]
            elif BUGS[bug] == "none":
                a, b = a[skew:].astype(int), b[skew:].astype(int)
                right = np.where(a > 9, a, b + 1) if "?" in body else eval(body)
                assert_same(await y.read(), right.astype(dtype))
            else:
                error = await fault_of(y.read())
                assert (error.element, "'planted'" in str(error)) == (at, True)


INTEGER_BUGS = {
    "a mask": ("u1", "x[i] && x[i + 1]"),
    "flags": ("i4", "x[i + 1] ? 1 : 0"),
    "a dilation": ("u1", "max(x[i], x[i + 1])"),
    "a signed dilation": ("i1", "max(x[i], x[i + 1])"),
    "an erosion": ("u2", "min(x[i], x[i + 1])"),
}


@pytest.mark.parametrize(("dtype", "value"), INTEGER_BUGS.values(), ids=INTEGER_BUGS)
async def test_a_read_past_integers_is_found_whatever_is_asked_of_them(checked, dtype, value):
    name = {"u1": "uchar", "i1": "char", "u2": "ushort", "i4": "int"}[dtype]
    program = await checked.build(
        f"__kernel void k(__global const {name} *x, __global int *y)"
        f"{{ int i = get_global_id(0); y[i] = {value}; }}"
    )
    x, y = await checked.upload(np.full(N, 100, dtype)), await checked.empty(N, "i4")
    fault = await fault_of(checked.launch(program.k, x, y, over=y))
    assert (fault.argument, fault.element) == ("x", N)


async def test_a_field_is_no_padding_for_having_that_in_its_name(checked):
    records = await checked.empty(4, [("padding_left", "i4")])
    await fault_of(records.read())


@pytest.mark.parametrize("is_inherited", [False, True])
async def test_an_urgent_launch_is_checked_before_others_that_wait(checked, kernels, is_inherited):
    tensors = [await checked.empty(N, "f4") for _ in range(20)]
    async with checked.open_scope(priority=1) as urgent:
        events = [checked.launch(kernels.put, y, 0, 1.0, over=y) for y in tensors]
        y = tensors[-1] if is_inherited else await urgent.empty(N, "f4")
        await urgent.launch(kernels.put, y, 0, 2.0, over=y)
        assert not events[-2].done


@needs_images
async def test_an_image_is_unwritten_at_first(checked):
    image = await checked.image((4, 5), "f4")
    await image.region[:2].write(np.ones((2, 5), "f4"))
    assert (await image.region[:2].read()).all()
    assert "never written" in str(await fault_of(image.read()))
