"""A launch on views that start off the device's alignment does what it does on whole tensors."""

import numpy as np
import pytest

from aclasync import Context, Local

from ...fake import KERNELS, fake_driver
from ...helpers.checks import assert_holds
from ...helpers.contexts import built, one_context
from ...helpers.device import needs_images
from ...helpers.gpu import START

anyio_backend, root, scope = one_context()

DATA = np.arange(32, dtype="f4")
SIZES = {"global_size": 4, "local_size": 4}
PAIR = np.array((3, 0.5), np.dtype([("n", "u1"), ("gain", "f4")], align=True))[()]
SOURCE = """
#define i get_global_id(0)
typedef float real;
typedef __global float *floats;
typedef struct { uchar n; float gain; } pair;
struct tagged { uchar n; float gain; };
typedef enum { OFF, ON } state;
__constant float table[] = {1, 2, 3, 4};

__kernel void add(__global const float *x, __global float *y) { y[i] += x[i]; }

__kernel void cast(__global float *x) { *(__global float4 *)x += 1; }

__kernel void pointers(volatile __global float *restrict x, int n, __global const real *y)
{ x[i] += n * y[i]; }

__kernel void unusual_pointers(
    floats x, __global float (*y)[2], __global void *z, __global const pair *p
) { x[i] = y[i][1] + ((floats)z)[i] + p[i].gain + table[i]; }

__kernel void vector_pointer(__global float4 *x) { x[i] = x[i].wzyx; }

__kernel void null_pointer(__global float *x, __global float *y) { x[i] = y ? 1 : -1; }

__kernel void values(
    char c, __global float *x, real r, float3 v, pair p, struct tagged t, state s, ulong u
) { x[i] += c + r * v.z + p.n * p.gain + t.n - t.gain + s + (u >> 40); }

__kernel void other_spaces(
    __constant float *c, __local real *a, __local float4 *b, __global float *x
) {
    a[i] = x[i]; b[i] = c[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[i] = a[3 - i] + b[3 - i].y;
}

__kernel void local_variable(__global float *x) {
    __local float first[1];
    if (!i) first[0] = x[0];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[i] = first[0];
}

__kernel __attribute__((reqd_work_group_size(4, 1, 1)))
void required_size(__global float *x) { x[i] = -1; }
"""
program = built(SOURCE)

# The arguments of each kernel. A slice stands for that part of `DATA`.
X, Y = slice(1, 9), slice(3, 11)
ARGUMENTS = {
    "pointers": [X, 3, Y],
    "unusual_pointers": [X, Y, Y, Y],
    "vector_pointer": [slice(4, 20)],
    "null_pointer": [X, None],
    "values": [-2, X, 1.5, (1, 2, 3), PAIR, PAIR, 1, 1 << 42],
    "other_spaces": [Y, Local(20), Local(64), X],
    "local_variable": [X],
    "required_size": [X],
}


async def compare(scope, kernel, arguments):
    """Launch on tensors that hold just the parts, and then on views of the parts."""
    on_tensors, on_views, parts = [], [], []
    for argument in arguments:
        tensor = view = argument
        if isinstance(argument, slice):
            tensor, whole = await scope.upload(DATA[argument]), await scope.upload(DATA)
            view = whole[argument]
            parts.append((argument, tensor, whole))
        on_tensors.append(tensor)
        on_views.append(view)
    scope.launch(kernel, *on_tensors, **SIZES)
    scope.launch(kernel, *on_views, **SIZES)
    changes = 0
    for part, tensor, whole in parts:
        expected = DATA.copy()
        expected[part] = await tensor.read()
        await assert_holds(whole, expected)
        changes += np.count_nonzero(expected != DATA)
    assert changes


@pytest.mark.parametrize("name", ARGUMENTS)
async def test_a_view_gives_what_a_tensor_of_its_own_gives(scope, program, name):
    await compare(scope, program[name], ARGUMENTS[name])


@needs_images
async def test_beside_images_and_samplers(scope):
    source = """__kernel void k(
        __read_only image2d_t from, sampler_t s, __global float *x, __write_only image2d_t to
    ) {
        int2 at = (int2)(get_global_id(0), 0);
        x[at.x] += read_imagef(from, s, at).x;
        write_imagef(to, at, (float4)(x[at.x]));
    }"""
    first, second = [await scope.image((1, 4), "f4", channels=4) for _ in range(2)]
    await first.write(np.full((1, 4, 4), 7, "f4"))
    sampler = await scope.sampler(normalized=False, addressing="clamp", filter="nearest")
    await compare(scope, (await scope.build(source)).k, [first, sampler, X, second])
    assert (await second.read())[0, :, 0].tolist() == (DATA[X][:4] + 7).tolist()


async def test_each_row_sees_what_the_launch_before_wrote(scope, program):
    expected = np.arange(35, dtype="f4").reshape(5, 7)
    rows = await scope.upload(expected)
    for _ in range(3):
        for row in range(4):
            scope.launch(program.add, rows[row], rows[row + 1], global_size=7)
            expected[row + 1] += expected[row]
        await assert_holds(rows, expected)


async def test_a_view_that_overlaps_what_is_written_is_read_as_it_was(scope, program):
    tensor, expected = await scope.upload(DATA), DATA.copy()
    for _ in range(4):
        scope.launch(program.add, tensor[1:20], tensor[2:21], global_size=19)
        expected[2:21] += expected[1:20].copy()
    await assert_holds(tensor, expected)


async def test_a_kernel_may_cast_its_pointer_to_a_wider_type(scope, program):
    tensor = await scope.zeros(8, "f4")
    for _ in range(4):
        scope.launch(program.cast, tensor[1:5], global_size=1)
    await assert_holds(tensor, np.float32([0, 4, 4, 4, 4, 0, 0, 0]))


async def test_a_program_may_close_straight_after_its_launches(scope):
    program, tensor = await scope.build(SOURCE), await scope.upload(DATA[:8])
    for _ in range(2):
        scope.launch(program.add, tensor[1:3], tensor[5:7], global_size=2)
    await program.aclose()
    assert program.closed
    await assert_holds(tensor, np.float32([0, 1, 2, 3, 4, 7, 10, 7]))


async def test_many_launches_cause_no_further_build():
    expected = START.copy()
    with fake_driver() as fake:
        async with Context() as ctx:
            program, tensor = await ctx.build(KERNELS["bump"].source), await ctx.upload(START)
            fake.calls.clear()
            for k in range(300):
                part = slice(1 + k % 7, 100)
                await ctx.launch(program.bump, tensor[part], k, global_size=tensor[part].size)
                expected[part] = 3 * expected[part] + k
            await assert_holds(tensor, expected)
    assert fake.calls.count("launch") == 300
    assert not {"compile", "load"} & set(fake.calls)
