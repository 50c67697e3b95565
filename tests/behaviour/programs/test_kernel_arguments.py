"""Kernel arguments and launch sizes, checked against the kernel's signature."""

import copy
import pickle
import re
from fractions import Fraction

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import cltypes

from aclasync import BuildError, InvalidArgumentError, Local

from ...helpers.checks import assert_holds, refused
from ...helpers.contexts import built, one_context
from ...helpers.data import ramp
from ...helpers.device import DEVICE, skip_unless_supported
from ...helpers.host_tasks import Gate
from ...helpers.paths import KERNEL_FILES

anyio_backend, root, scope = one_context()
program = built(KERNEL_FILES / "arguments.cl")

PARTICLE = np.dtype([("tag", "u1"), ("mass", "f4"), ("count", "i4")], align=True)
INTEGERS = {"char": "i1", "uchar": "u1", "byte": "u1", "short": "i2", "macro": "i2"}
INTEGERS |= {"ushort": "u2", "int": "i4", "volatile": "i4", "uint": "u4", "spelled": "u4"}
INTEGERS |= {"long": "i8", "ulong": "u8", "int8_t": "i1", "side": "i4"}


@pytest.fixture
def echo(scope, program):
    """Pass a value to a kernel that stores it, and return the first element that it stored."""

    async def echo(name, value, dtype, shape=1):
        if "double" in name and not DEVICE.double_fp_config:
            pytest.skip("the device has no float64")
        out = await scope.zeros(shape, dtype)
        scope.launch(program[f"echo_{name}"], out, value, global_size=1)
        return (await out.read())[0]

    return echo


@pytest.mark.parametrize(("name", "dtype"), INTEGERS.items())
async def test_integers_go_by_value_over_their_whole_range(echo, name, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for value in (low, high, np.uint64(high), np.int64(low), np.int8(7), 2.0, np.array(3), True):
        assert int(await echo(name, value, dtype)) == int(value)
    for value in (low - 1, high + 1, 1.5, np.float32(0.5), np.inf, np.nan, 1j, "1", None, (1,)):
        with pytest.raises(InvalidArgumentError, match=rf"echo_{name}, `\w+ value`"):
            await echo(name, value, dtype)


@pytest.mark.parametrize("name", ["float", "real", "metres", "double"])
async def test_any_real_number_becomes_a_float(echo, name):
    dtype = np.float64 if name == "double" else np.float32
    for value in (2, np.int64(2), np.float64(2), np.float16(2), np.array(2.0), 0.1, -np.inf):
        assert await echo(name, value, dtype) == dtype(value)
    assert np.isnan(await echo(name, np.nan, dtype))
    for value in (0.0, -0.0, 0.0):  # equal in Python, yet the argument must be set again
        assert np.signbit(await echo(name, value, dtype)) == np.signbit(value)
    for value in (10**309 if name == "double" else 1e39, 1j, "2", None, np.ones(2)):
        with pytest.raises(InvalidArgumentError, match=f"`{name} value`"):
            await echo(name, value, dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "lanes"),
    [
        ("float2", "f4", 2),
        ("float3", "f4", 3),
        ("float4", "f4", 4),
        ("quad", "f4", 4),
        ("uchar3", "u1", 3),
        ("int8", "i4", 8),
        ("short16", "i2", 16),
    ],
)
async def test_vectors(echo, name, dtype, lanes):
    shape, numbers = (1, 4 if lanes == 3 else lanes), list(range(1, lanes + 1))
    record = getattr(cltypes, "float4" if name == "quad" else name)
    padded = np.array([*numbers, 0][: shape[1]], dtype)
    for value in (tuple(numbers), numbers, np.array(numbers), padded.view(record)[0]):
        assert (await echo(name, value, dtype, shape))[:lanes].tolist() == numbers
    assert list((await echo(name, numbers, record)).tolist()[:lanes]) == numbers
    for value in (1, numbers[1:], [*numbers, 1], [1e39] * lanes, "x" * lanes):
        with pytest.raises(InvalidArgumentError, match=f"`{name} value`"):
            await echo(name, value, dtype, shape)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float2", "c8"), ("cfloat_t", "c8"), ("phasor", "c8"), ("double2", "c16")]
)
async def test_complex_numbers(echo, name, dtype):
    for value in (1 - 2j, np.complex64(1 - 2j), np.complex128(1 - 2j), (1, -2)):
        assert await echo(name, value, dtype) == 1 - 2j


async def test_a_real_number_is_a_complex_one(echo):
    assert await echo("cfloat_t", 3, "c8") == 3


async def test_structs_unions_and_enums(echo):
    particle = np.array((1, 2.5, -3), PARTICLE)
    for value in (particle[()], particle, particle.astype(PARTICLE.newbyteorder(">"))):
        assert await echo("particle", value, PARTICLE) == particle
    pair = np.array((4, -5), "i2,i2")[()]
    assert await echo("tagged", pair, pair.dtype) == pair
    assert await echo("either", np.void(np.int32(77).tobytes()), np.int32) == 77
    assert await echo("state", 1, np.uint32) == 1


@pytest.mark.parametrize(
    ("value", "match"),
    [
        (np.zeros((), "u1,f4,i4")[()], "12 bytes.* 9.*align=True"),
        (np.zeros(2, PARTICLE), "np.void of 12 bytes"),
        (np.zeros(3, np.int32), "np.void of 12 bytes"),
        (0, "np.void of 12 bytes"),
    ],
)
async def test_a_struct_of_another_size_is_refused(echo, value, match):
    with pytest.raises(InvalidArgumentError, match=match):
        await echo("particle", value, PARTICLE)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("char", "?", 1),
        ("uchar", "?", 1),
        ("half", "f2", 1),
        ("void", "i4", 1),
        ("void", "u1", 5),
        ("opaque", "i4", 3),
        ("pointer", "f4", 3),
        ("rows", "f4", 6),
    ],
)
async def test_tensors_that_a_pointer_takes(echo, name, dtype, shape):
    assert await echo(name, 1, dtype, shape) == 1


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("float", 1, "i4"),
        ("float", 1, "c8"),
        ("real", 1, "f2"),
        ("int", 1, "u4"),
        ("char", 1, "u1"),
        ("macro", 1, "i4"),
        ("short", 1, "?"),
        ("half", 1, "u2"),
        ("pointer", 1, "i4"),
        ("float4", (1, 2, 3, 4), "c8"),
        ("quad", (1, 2, 3, 4), "i4"),
        ("float4", (1, 2, 3, 4), cltypes.int4),
    ],
)
async def test_another_element_type_is_refused(echo, name, value, dtype):
    with pytest.raises(InvalidArgumentError, match=r"out`.*view\(dtype\)"):
        await echo(name, value, dtype, 4)


async def test_a_tensor_must_hold_whole_elements(echo):
    assert await echo("float3", (1, 2, 3), "f4", 8) == 1  # the dtype is known from now on
    with pytest.raises(InvalidArgumentError, match=r"12 bytes.*16-byte.*four wide"):
        await echo("float3", (1, 2, 3), "f4", 3)
    with pytest.raises(InvalidArgumentError, match=r"16 bytes.*12-byte particle"):
        await echo("particle", np.zeros((), PARTICLE), "u1", 16)


POINT = np.dtype("f4,f4")
WORD = DEVICE.address_bits // 8


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        *[(name, dtype, 4) for name in ("bool", "flag") for dtype in ("?", "u1", "i1")],
        ("int8_t", "i1", 4),
        ("size_t", f"u{WORD}", 4),
        ("ptrdiff_t", f"i{WORD}", 4),
        ("intptr_t", f"i{WORD}", 4),
        *[(name, "f4", shape) for name in ("float3", "float4") for shape in (12, (3, 4), (0, 4))],
        ("float3", cltypes.float3, (4, 3)),
        ("float4", "f4", (2, 6)),
        ("triple", "f4", (4, 3)),
        ("point", POINT, (4, 3)),
        ("point", "f4", 8),
        ("point", "f4", (4, 2)),
        ("point", "c8", 4),
        ("point", "u8", 4),
        ("point", "u1", 16),
        ("points", POINT, (3, 2)),
        ("body", cltypes.float4, 4),
        ("body", "f4", (3, 2, 4)),
        ("tight", "f4", (4, 3)),
        ("image_t", "i4,i4", 1),
    ],
)
async def test_tensors_that_can_be_made_of_the_type(scope, program, name, dtype, shape):
    tensor = await scope.zeros(shape, dtype)
    for _ in range(2):
        scope.launch(program[f"take_{name}"], tensor, global_size=1)


@pytest.mark.parametrize(
    ("name", "dtype", "match"),
    [
        ("bool", "f8", "points to bool.*float64"),
        ("flag", "i4", "points to bool.*int32"),
        ("int8_t", "f4", "points to int8.*float32"),
        ("side", "i8", "points to int32.*int64"),
        ("size_t", "f8", "points to uint.*float64"),
        ("triple", "i4", "points to float32.*int32"),
        ("point", "f4,i8", "8 bytes.*records have 12.*field types"),
        ("point", "f2,f2", "8 bytes.*records have 4.*field types"),
        ("particle", "u1,f4,i4", "12 bytes.*records have 9.*align=True"),
        ("point", "f8", "8 bytes.*alignment of 4.*8-byte float64"),
        ("point", "c16", "8 bytes.*alignment of 4.*16-byte complex128"),
        ("image_t", "i8", "8 bytes.*alignment of 4.*8-byte int64"),
        ("tight", "f8", "12 bytes.*8-byte float64"),
    ],
)
async def test_tensors_that_cannot_are_refused_with_a_way_out(scope, program, name, dtype, match):
    skip_unless_supported(dtype)
    kernel, tensor = program[f"take_{name}"], await scope.zeros(24, dtype)
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match=rf"{match}.*tensor\.view\(") as caught:
            scope.launch(kernel, tensor, global_size=1)
        advice = re.search(r"view\((?:np\.|dtype\) with dtype )(\w+)", str(caught.value))
        scope.launch(kernel, tensor.view(advice[1]), global_size=1)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "match"),
    [
        ("float3", "f4", (4, 3), r"16 bytes.*four wide.*\(4, 3\), has 12"),
        ("float3", "f4", (2, 6), r"16 bytes.*four wide.*\(2, 6\), has 24"),
        ("uchar3", "u1", (2, 2, 3), r"4 bytes.*four wide.*\(2, 2, 3\), has 3"),
        ("body", "f4", (4, 6), r"32 bytes.*\(4, 6\), has 24"),
    ],
)
async def test_rows_without_their_padding_are_refused(scope, program, name, dtype, shape, match):
    kernel, tensor = program[f"take_{name}"], await scope.zeros(shape, dtype)
    for _ in range(2):  # the second time, the dtype has been accepted before
        with pytest.raises(InvalidArgumentError, match=rf"{match}.*reshape\(-1\)"):
            scope.launch(kernel, tensor, global_size=1)
        scope.launch(kernel, tensor.reshape(-1), global_size=1)


@pytest.mark.parametrize("align", [False, True])
async def test_alignment_is_not_advised_where_it_would_not_help(echo, align):
    wide = np.dtype([("tag", "u1"), ("mass", "f8"), ("count", "i4")], align=align)
    for value, dtype in ((np.zeros((), wide), PARTICLE), (np.zeros((), PARTICLE), wide)):
        with pytest.raises(InvalidArgumentError, match=f"12 bytes.* {wide.itemsize};") as caught:
            await echo("particle", value, dtype)
        assert "align=True" not in str(caught.value)


@pytest.mark.parametrize(
    "macro",
    ["double float", "float int", "char int", "uint4 float", "real long", "sizeof(x) 1", "void x"],
)
async def test_macros_do_not_change_what_a_typedef_stands_for(scope, macro):
    program = await scope.build(
        "typedef float real; __kernel void put(__global real *out, real value) { *out = value; }"
        f"\n#define {macro}"
    )
    out = await scope.zeros((), "f4")
    scope.launch(program.put, out, 2.5, global_size=1)
    assert await out.read() == 2.5
    with pytest.raises(InvalidArgumentError, match="points to float32"):
        scope.launch(program.put, out.view("i4"), 2.5, global_size=1)


@pytest.mark.skipif("cl_khr_fp16" not in DEVICE.extensions, reason="the device has no float16")
async def test_a_typedef_of_a_half_vector(scope):
    program = await scope.build("""#pragma OPENCL EXTENSION cl_khr_fp16 : enable
        typedef half4 colour; __kernel void take(__global colour *in) {}""")
    tensor = await scope.zeros(4, "f2")
    scope.launch(program.take, tensor, global_size=1)
    with pytest.raises(InvalidArgumentError, match="points to float16"):
        scope.launch(program.take, tensor.view("i2"), global_size=1)


async def test_a_view_passes_bytes_as_another_type(scope, program):
    tensor = await scope.zeros(9, np.int32)
    scope.launch(program.echo_float4, tensor[1:5].view("f4"), (1, 2, 3, 4), global_size=1)
    await assert_holds(tensor.view("f4"), np.float32([0, 1, 2, 3, 4, 0, 0, 0, 0]))


@pytest.mark.parametrize("name", ["from_plain", "from_const", "from_constant"])
async def test_none_is_a_null_pointer(scope, program, name):
    out, tensor = await scope.empty(1, "f4"), await scope.upload(ramp(200, "f4") + 1)
    for given, expected in ((tensor, 1), (None, -1), (tensor[128:], 129), (tensor[3:], 4)):
        scope.launch(program[name], out, given, global_size=1)
        assert await out.read() == expected


async def test_views_are_bound_alike_at_the_first_launch_and_at_later_ones(scope):
    source = """__kernel void first(__global float *out, __global const float *in)
    { *out = in ? *in : -1; }"""
    out, tensor = await scope.empty((), "f4"), await scope.upload(ramp(200, "f4") + 1)
    for view, expected in ((tensor[:0], -1), (tensor[5:5], -1), (tensor[:4], 1)):
        kernel = (await scope.build(source)).first
        for _ in range(2):
            scope.launch(kernel, out, view, global_size=1)
            assert await out.read() == expected


async def test_a_small_view_of_a_large_tensor_fits_in_constant_memory(scope, program):
    out = await scope.empty(1, "f4")
    table = await scope.zeros(DEVICE.max_constant_buffer_size // 4 + 1, "f4")
    scope.fill(table[:4], 7)
    for _ in range(2):
        scope.launch(program.from_constant, out, table[:4], global_size=1)
        assert await out.read() == 7


@pytest.mark.parametrize(
    ("name", "readonly", "writes"),
    [
        ("from_plain", False, True),
        ("from_plain", True, False),
        ("from_const", False, False),
        ("from_constant", False, False),
        ("from_const_typedef", False, False),
        ("from_const_pointer", False, True),
    ],
)
async def test_which_pointers_count_as_written(scope, program, name, readonly, writes):
    out, tensor = await scope.empty(1, "f4"), await scope.upload(np.float32([5]))
    for _ in range(2):  # a first launch and a later one are checked by different code
        with Gate() as gate:
            scope.run_host(gate, reads=[tensor])
            given = tensor.readonly() if readonly else tensor
            event = scope.launch(program[name], out, given, global_size=1)
            if writes:
                await scope.launch(program.nothing, global_size=1)
                assert not event.done
            else:
                await event
        assert await out.read() == 5
        await scope.finish()


async def test_too_much_constant_memory_is_refused(root, scope, program):
    most = DEVICE.max_constant_buffer_size
    out, table = await scope.empty(1, "f4"), await scope.empty(most // 4 + 1, "f4")
    with refused(root, InvalidArgumentError, f"{most} bytes.*{table.nbytes}"):
        scope.launch(program.from_constant, out, table, global_size=1)


@pytest.mark.parametrize("make", [Local, cl.LocalMemory])
async def test_local_memory(scope, program, make):
    for group in (4, 8):
        tensor = await scope.upload(ramp(16))
        scope.launch(program.reverse, tensor, make(4 * group), global_size=16, local_size=group)
        await assert_holds(tensor, ramp(16).reshape(-1, group)[:, ::-1].ravel())


async def test_too_much_local_memory_is_refused(root, scope, program):
    most = DEVICE.local_mem_size
    with refused(root, InvalidArgumentError, f"{most + 1} in arguments.* {most}"):
        scope.launch(program.two_tiles, Local(most), cl.LocalMemory(1), global_size=1)
    for wrong in (16, None, cl.LocalMemory(0), await scope.empty(16, "i1")):
        with refused(root, InvalidArgumentError, r"`__local char \*b`.*Local\(nbytes\)"):
            scope.launch(program.two_tiles, Local(1), wrong, global_size=1)


async def test_a_kernel_that_declares_too_much_local_memory_is_refused(scope):
    source = """__kernel void hoard(int i, __global char *out)
    { __local volatile char tile[SIZE]; tile[i] = 1; out[0] = tile[get_local_id(0)]; }"""
    out = await scope.empty(1, "i1")
    try:
        program = await scope.build(source, defines={"SIZE": 2 * DEVICE.local_mem_size})
    except BuildError:  # some compilers see it themselves
        return
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match=f"local memory.*{DEVICE.local_mem_size}"):
            scope.launch(program.hoard, 0, out, global_size=0)


@pytest.mark.parametrize("count", [0, 1, 3])
async def test_arguments_are_counted(root, scope, program, count):
    signature = r"echo_real\(real \*out, real value\)"
    with refused(root, InvalidArgumentError, f"{signature} takes 2.*{count}"):
        scope.launch(program.echo_real, *[None] * count, global_size=1)


async def test_a_held_launch_keeps_the_values_of_its_call(scope, program):
    out = await scope.zeros((3, 128), np.float32)
    value = np.zeros(4, np.float32)
    with Gate() as gate:
        scope.run_host(gate, writes=[out])
        for row in out:
            value += 1
            scope.launch(program.echo_float4, row, value, global_size=1)
    await assert_holds(out.region[:, 3], np.float32([1, 2, 3]))


@pytest.mark.parametrize(
    ("name", "sizes", "expected"),
    [
        ("grid", (6, 3, None), [6, 1, 1, 3, 1, 1, 0, 0, 0]),
        ("grid", (np.int64(6), [3], np.array([5])), [6, 1, 1, 3, 1, 1, 5, 0, 0]),
        ("grid", ((np.array(6),), 3, None), [6, 1, 1, 3, 1, 1, 0, 0, 0]),
        ("grid", ((4, 6, 2), (2, 3, 1), (7, 8, 9)), [4, 6, 2, 2, 3, 1, 7, 8, 9]),
        ("tiled", ((8, 6), None, None), [8, 6, 1, 4, 2, 1, 0, 0, 0]),
        ("tiled", ((8, 6, 2), (4, 2, 1), None), [8, 6, 2, 4, 2, 1, 0, 0, 0]),
        ("grid", (0, None, None), [0] * 9),
        ("tiled", ((4, 0), None, None), [0] * 9),
    ],
)
async def test_the_kernel_sees_the_sizes_in_opencls_order(scope, program, name, sizes, expected):
    out = await scope.zeros(9, np.int32)
    total, local, offset = sizes
    await scope.launch(
        program[name], out, global_size=total, local_size=local, global_offset=offset
    )
    assert (await out.read()).tolist() == expected


@pytest.mark.parametrize(
    ("name", "sizes", "match"),
    [
        ("grid", ((20, 250), (8, 8), None), r"\(20, 250\).*\(8, 8\)"),
        ("grid", ((8, 8), 8, None), r"\(8,\).*\(8, 8\)"),
        ("grid", (8, None, (0, 0)), r"global_offset \(0, 0\)"),
        ("grid", ((), None, None), "1 to 3"),
        ("grid", ((1, 1, 1, 1), None, None), "1 to 3"),
        ("grid", (-1, None, None), "global_size.*-1"),
        ("grid", (2.5, None, None), "global_size.*2.5"),
        ("grid", (None, None, None), "global_size.*None"),
        ("grid", (8, 0, None), "local_size.*0"),
        ("grid", (8, None, -1), "global_offset.*-1"),
        ("grid", (1 << 64, None, None), str(1 << 64)),
        ("grid", ((1 << 32, 1 << 32), None, None), str(1 << 32)),
        ("grid", (1 << 20, 1 << 20, None), rf"{1 << 20}.*may have \d+ items"),
        ("grid", ((256, 256), (256, 256), None), r"\(256, 256\).*too large"),
        ("tiled", ((8, 8), (2, 4), None), r"\(2, 4\).*reqd_work_group_size \(4, 2, 1\)"),
        ("tiled", ((6, 2), None, None), r"\(6, 2\).*\(4, 2\)"),
        ("tiled", (8, None, None), r"reqd_work_group_size \(4, 2, 1\)"),
    ],
)
async def test_impossible_sizes_are_refused_by_number(root, scope, program, name, sizes, match):
    out = await scope.empty(9, np.int32)
    total, local, offset = sizes
    with refused(root, InvalidArgumentError, match):
        scope.launch(program[name], out, global_size=total, local_size=local, global_offset=offset)


@pytest.mark.parametrize("keyword", ["global_size", "local_size", "global_offset"])
@pytest.mark.parametrize("one", [1.0, np.float32(1), np.float64(1), Fraction(1), 1 + 0j], ids=repr)
async def test_a_size_that_only_equals_an_earlier_one_is_refused(scope, program, keyword, one):
    out = await scope.empty(9, np.int32)
    for form in (lambda n: n, lambda n: (n,), lambda n: (1, n)):
        sizes = {"global_size": form(1), keyword: form(1)}
        for integer in (1, np.int64(1), True):
            scope.launch(program.grid, out, **sizes | {keyword: form(integer)})
            with pytest.raises(InvalidArgumentError, match=f"{keyword} must be an integer"):
                scope.launch(program.grid, out, **sizes | {keyword: form(one)})


async def test_kernels_with_the_names_of_built_ins_and_methods(scope):
    names = ["normalize", "dot", "step", "release", "retain", "aclose", "closed", "kernels"]
    program = await scope.build(
        [
            f"__kernel void {name}(__global int *x) {{ x[{index}] += 1; }}"
            for index, name in enumerate(names)
        ]
    )
    assert sorted(program) == sorted(program.kernels) == sorted(names)
    tensor = await scope.zeros(len(names), np.int32)
    for name in names:
        scope.launch(program[name], tensor, global_size=1)
    for kernel in (program.normalize, program.dot, program.release):
        scope.launch(kernel, tensor, global_size=1)
    assert (await tensor.read()).tolist() == [2, 2, 1, 2, 1, 1, 1, 1]


async def test_a_missing_kernel_lists_those_that_exist(program):
    assert not hasattr(program, "echo")
    with pytest.raises(InvalidArgumentError, match=r"no kernel 'echo'.*echo_float"):
        program["echo"]


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
async def test_a_kernel_cannot_be_copied(program, duplicate):
    with pytest.raises(InvalidArgumentError, match="kernel grid belongs to its context"):
        duplicate(program.grid)
