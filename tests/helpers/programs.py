"""OpenCL C that several modules use, and a way to see what a build produced."""

import numpy as np

SOURCE = """
__kernel void affine(__global int *x, int k, int c)
{ size_t i = get_global_id(0); x[i] = k * x[i] + c; }

__kernel void add_to(__global int *sum, __global const int *x)
{ size_t i = get_global_id(0); sum[i] += x[i]; }
"""

# The result of a run of these launches depends on their order.
STEP = """
__kernel void step_on(__global uint *to, __global const uint *from, uint k)
{ size_t i = get_global_id(0); to[i] = 3 * to[i] + from[i] + k; }
"""


async def answer_of(scope, source, **settings):
    """Build a source whose kernel ``answer`` stores one int, and return that."""
    program = await scope.build(source, **settings)
    out = await scope.empty((), np.int32)
    scope.launch(program.answer, out, global_size=1)
    return int(await out.read())
