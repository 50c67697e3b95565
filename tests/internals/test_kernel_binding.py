"""What a kernel's handle is given for an argument."""

import numpy as np
import pytest

from aclasync._resources.array import view_of

from ..helpers.contexts import one_context
from ..helpers.data import ramp

anyio_backend, root, scope = one_context()

SOURCE = "__kernel void first(__global float *out, __global const float *in) { *out = !in; }"


@pytest.mark.parametrize("part", [slice(0), slice(5, 5), slice(4)], ids=str)
async def test_a_view_gets_the_same_memory_at_the_first_launch_and_at_later_ones(scope, part):
    out, view = await scope.empty((), "f4"), (await scope.upload(ramp(200, "f4")))[part]
    # Each case has a program of its own, so that its first launch is the kernel's first.
    kernel, bound = (await scope.build(f"{SOURCE} // {part}")).first, []
    for _ in range(2):
        await scope.launch(kernel, out, view, global_size=1)
        bound.append(kernel._state.handle.values[1])
    assert bound[0] is bound[1]


async def test_rows_of_rows_are_not_kept(scope):
    tensor = await scope.empty((2, 2, 2), np.uint32)
    assert view_of(tensor[0]) is view_of(tensor[0])
    assert view_of(tensor[0][1]) is not view_of(tensor[0][1])
