"""Records for a struct are checked against the members that the source shows."""

import numpy as np
import pytest
from pyopencl import cltypes

from aclasync import Context, InvalidArgumentError

from ...helpers.contexts import built, one_context
from ...helpers.paths import KERNEL_FILES

anyio_backend, root, scope = one_context()
program = built(KERNEL_FILES / "structs.cl")

GAIN_SHIFT = [("gain", "f4"), ("shift", "i4")]
XY, YX = [("x", "f4"), ("y", "f4")], [("y", "f4"), ("x", "f4")]


def at(itemsize, **fields):
    """Return a dtype whose fields are each given as a format and an offset."""
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": itemsize}
    )


async def echo(scope, kernel, tensor_dtype, value_dtype):
    """Have the kernel store a value in a tensor, and return whether its first byte arrived."""
    value = np.ones(np.dtype(value_dtype).itemsize, np.uint8).view(value_dtype)[0]
    out = await scope.zeros(value.nbytes // np.dtype(tensor_dtype).itemsize, tensor_dtype)
    scope.launch(kernel, out, value, global_size=1)
    return (await out.read()).view(np.uint8)[0] == 1


async def assert_refused(scope, kernel, dtype, match):
    """A tensor and a value are refused each time, and the ways out that are named do work."""
    raw = f"V{np.dtype(dtype).itemsize}"
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match=rf"out`.*{match}.*view\(np.uint8\)"):
            await echo(scope, kernel, dtype, raw)
        with pytest.raises(InvalidArgumentError, match=rf"value`.*{match}.*np.void\("):
            await echo(scope, kernel, np.uint8, dtype)
        assert await echo(scope, kernel, np.uint8, raw)


# These name the same two members in each way that a source may.
SPELLINGS = ["plain", "tagged", "alias", "later", "included", "chosen", "branching", "decorated"]


@pytest.mark.parametrize("name", SPELLINGS)
async def test_fields_in_another_order_are_refused(scope, program, name):
    kernel = program[f"echo_{name}"]
    assert await echo(scope, kernel, GAIN_SHIFT, GAIN_SHIFT)
    match = r"`shift` is at byte 0, not 4.*\(gain: float32 at 0, shift: int32 at 4\)"
    await assert_refused(scope, kernel, GAIN_SHIFT[::-1], match)


@pytest.mark.parametrize(
    ("name", "dtype", "match"),
    [
        ("plain", "i4,f4", "`f0` is int32 at byte 0, where `gain` is float32"),
        ("plain", "f4,u4", "`f1` is uint32 at byte 4, where `shift` is int32"),
        ("plain", [("both", "f8")], "`both` is float64 at byte 0, where `gain` is float32"),
        ("plain", [("both", "f4", 2)], "`both` is float32 at byte 0, where `shift` is int32"),
        ("plain", at(8, gain=("f4", 0), shift=("i2", 4)), "`shift` is int16"),
        ("point", YX, "`y` is at byte 0, not 4"),
        ("point", at(8, middle=("f4", 2)), "`middle` is float32 at byte 2"),
        ("built_in_names", [("step", "f4"), ("length", "f4")], "`step` is at byte 0, not 4"),
        ("particle", at(12, tag=("u1", 0), mass=("f4", 1), count=("i4", 5)), "`mass` is at byte 1"),
        ("nested", [("origin", YX), ("corners", XY, 2)], "`origin.y` is at byte 0, not 4"),
        ("nested", [("origin", XY), ("corners", YX, 2)], "`corners.y` is at byte 8, not 12"),
        ("nested", "f4,f4,f4,f4,f4,i4", r"`f5` is int32 at byte 20, where `corners\[1\].y` is"),
        ("inline_struct", [("inner", YX), ("n", "i4")], "`inner.y` is at byte 0, not 4"),
        ("arrays", [("m", "i4", (2, 2)), ("v", "i2", 2)], "`m` is float32.*m: 4 x float32 at 0"),
        ("arrays", [("m", "f4", (2, 2)), ("v", "f2", 2)], "`v` is float16 at byte 16"),
        ("body", [("speed", "f4", 4), ("place", "f4", 4)], "`speed` is at byte 0, not 16"),
        ("body", [("place", cltypes.int3), ("speed", "f4", 4)], "`place.s0` is int32"),
        ("wave", [("z", "i8")], "`z` is int64 at byte 0, where `z` is float32"),
        ("variant", [("as", "i4"), ("kind", "i4")], "`as` is at byte 0, not 4"),
        ("partly_shown", [("n", "i4"), ("x", "f4"), ("y", "f4")], "`n` is at byte 0, not 8"),
    ],
)
async def test_other_places_and_types_are_refused(scope, program, name, dtype, match):
    await assert_refused(scope, program[f"echo_{name}"], dtype, match)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("plain", "f4,i4"),
        ("plain", [("Gain", "f4"), ("offset", "i4")]),
        ("plain", at(8, shift=("i4", 4), gain=("f4", 0))),
        ("plain", at(8, gain=("f4", 0))),
        ("plain", [("gain", "f4"), ("none", "f8", 0), ("shift", "i4")]),
        ("point", cltypes.float2),
        ("point", [("z", "c8")]),
        ("numbered", "f4,f4"),
        ("particle", np.dtype([("tag", "?"), ("mass", "f4"), ("count", "i4")], align=True)),
        ("particle", [("tag", "S1"), ("pad", "i1"), ("more", "u2"), ("mass", "f4"), ("n", "i4")]),
        ("nested", [("origin", XY), ("corners", XY, 2)]),
        ("nested", [("all", "f4", (3, 2))]),
        ("inline_struct", [("inner", XY), ("n", "i4")]),
        ("arrays", [("m", "f4", 4), ("a", "i2"), ("b", "i2")]),
        ("body", [("place", cltypes.float3), ("speed", cltypes.float4)]),
        ("body", [("place", "f4", 3), ("pad", "u4"), ("speed", "f4", 4)]),
        ("wave", [("z", "c8")]),
        ("variant", [("kind", "i4"), ("as", "f4")]),
        ("variant", [("kind", "i4"), ("as", "i2", 2)]),
        ("partly_shown", [*XY, ("n", "i4")]),
        ("generated", GAIN_SHIFT),
    ],
)
async def test_whatever_puts_the_right_numbers_in_place_is_taken(scope, program, name, dtype):
    assert await echo(scope, program[f"echo_{name}"], dtype, dtype)


async def test_each_record_of_an_array_of_structs_is_checked(scope, program):
    for dtype in (XY, [("pair", XY, 2)]):
        scope.launch(program.take_pairs, await scope.zeros(2, dtype), global_size=1)
    for dtype in (YX, "f4,f4,f4,i4"):
        with pytest.raises(InvalidArgumentError, match="give the dtype the struct's fields"):
            scope.launch(program.take_pairs, await scope.zeros(2, dtype), global_size=1)


async def test_plain_numbers_must_be_of_a_kind_that_the_struct_has(scope, program):
    for name, size in (("point", 8), ("nested", 24)):
        with pytest.raises(InvalidArgumentError, match=r"none.*int32.*view\(np.uint8\)"):
            await echo(scope, program[f"echo_{name}"], "i4", f"V{size}")
        for dtype in ("f4", "c8", "u4", "i1"):
            assert await echo(scope, program[f"echo_{name}"], dtype, f"V{size}")
    for name, size in (("variant", 8), ("partly_shown", 12)):
        assert await echo(scope, program[f"echo_{name}"], "f4", f"V{size}")


async def test_a_struct_that_is_misread_keeps_its_size_and_spoils_no_other(scope):
    program = await scope.build("""
        typedef struct { float x, y; } point;
        typedef struct {
        #if 1
            float gain
        #else
            float offset
        #endif
            ; int shift;
        } odd;
        __kernel void echo_point(__global point *out, point value) { *out = value; }
        __kernel void echo_odd(__global odd *out, odd value) { *out = value; }
    """)
    await assert_refused(scope, program.echo_point, YX, "`y` is at byte 0")
    assert await echo(scope, program.echo_odd, GAIN_SHIFT, GAIN_SHIFT)
    with pytest.raises(InvalidArgumentError, match="8 bytes, but the tensor's records have 12"):
        await echo(scope, program.echo_odd, "f4,i4,i4", "f4,i4,i4")


async def test_a_fresh_build_is_silent_and_a_cached_one_knows_the_same(
    monkeypatch, tmp_path, capfd
):
    monkeypatch.setenv("ACLASYNC_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        async with Context() as ctx:
            program = await ctx.build(KERNEL_FILES / "structs.cl")
            dtype = [("origin", XY), ("corners", YX, 2)]
            await assert_refused(ctx, program.echo_nested, dtype, "`corners.y` is at byte 8")
        assert len(list(tmp_path.iterdir())) == 1
    assert "error" not in capfd.readouterr().err
