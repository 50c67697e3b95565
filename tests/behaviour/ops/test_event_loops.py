"""The other tests of texts share a context on trio. This one takes their kinds to asyncio too."""

import numpy as np
import pytest

from aclasync import InvalidArgumentError, ops

from ...helpers.device import needs_float64


@needs_float64
async def test_a_text_gives_numpys_values_or_an_error(ctx):
    t, y = await ctx.upload(np.array([1_700_000_000, 1_700_000_001])), await ctx.zeros(2, "f4")
    with pytest.raises(InvalidArgumentError, match="floor_divide"):
        await ops.elementwise(ctx, "y = t // 2", y=y, t=t)
    peak = await (await ctx.upload(np.float32(4))).read()  # It is a 0-d array.
    operands = {"y": y, "t": t, "t0": 1.7e9, "i": ops.index(), "peak": peak}
    await ops.elementwise(ctx, "y = (t - t0 + i) / peak", **operands)
    assert list(await y.read()) == [0, 0.5]

    x = await ctx.upload(np.full(4, 60000, "u2"))
    assert await (await ops.reduce(ctx, "x * x", "a + b", 0, "f8", x=x)).read() == 1.44e10
    x = await ctx.upload(np.array([1, 2**64 - 1], "u8"))
    assert await (await ops.reduce(ctx, "x == m", "a + b", 0, "i8", x=x, m=2**64 - 1)).read() == 1
