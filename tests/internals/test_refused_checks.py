"""A checked launch is many driver calls, and the driver may refuse any of them."""

from itertools import count

import numpy as np
import pytest

from aclasync import Context, DeviceError, InvalidObjectStateError

from ..helpers.checks import assert_same
from ..helpers.data import ramp

SOURCE = """
__kernel void take(__global const float *x, __global float *y)
{ int i = get_global_id(0); y[i] = x[i]; }
"""


@pytest.mark.parametrize("skip", range(9))
async def test_a_refused_call_fails_only_that_launch(device_options, monkeypatch, skip):
    def refuse_one(*args):
        if next(calls) == skip:
            raise DeviceError("refused")
        launch(*args)

    async with Context(**device_options, check=True) as ctx:
        take, data = (await ctx.build(SOURCE)).take, ramp(1000, np.float32)
        x, y, z = [await ctx.upload(data) for _ in range(3)]
        await ctx.launch(take, x, y, over=y)  # Only later launches are checked from the loop.
        driver, calls = type(ctx._runtime.driver), count()
        launch = driver.launch
        monkeypatch.setattr(driver, "launch", refuse_one)
        with pytest.raises(DeviceError, match="refused"):
            await ctx.launch(take, x, y, over=y)
        with pytest.raises(InvalidObjectStateError, match="invalid"):
            await y.read()
        ctx.launch(take, x[1:], z, over=x[1:])
        assert_same(await z[:-1].read(), data[1:])
