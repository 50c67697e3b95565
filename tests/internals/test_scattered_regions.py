"""A region of many short rows takes few driver calls, whichever way it is moved."""

import numpy as np
import pytest

from aclasync import Context
from aclasync._backend.opencl import moves

from ..helpers.checks import assert_same
from ..helpers.data import ramp
from ..helpers.patches import force_staging


async def shuffle(scope, one, other, values):
    scope.fill(one.region[:, 1::2], 9)
    await one.region[:, ::2].write(values)
    scope.copyto(other.region[:, ::2], one.region[:, :3])
    return await other.region[:, ::2].read()


@pytest.mark.parametrize("is_recorded", [False, True], ids=["plain", "recorded"])
async def test_many_short_rows_take_a_call_for_each_column(monkeypatch, is_recorded):
    force_staging(monkeypatch)
    boxes, rectangle = [], moves._rectangle
    monkeypatch.setattr(moves, "_rectangle", lambda box: boxes.append(box) or rectangle(box))
    values = ramp((500, 3))
    async with Context() as ctx:
        tensors = [await ctx.zeros((500, 5), np.int32) for _ in range(2)]
        if is_recorded:
            recording = await ctx.record(shuffle, *tensors, values)
            result = await recording(*tensors, values)
        else:
            result = await shuffle(ctx, *tensors, values)
    assert_same(result, np.stack([values[:, 0], np.full(500, 9, np.int32), values[:, 1]], axis=1))
    assert 0 < len(boxes) < 50
