"""An error inside aclasync's own books is raised, and every teardown still ends."""

import numpy as np
import pytest

from aclasync import Context, DeviceError

from ...helpers.data import ints, values
from ...sweeps.lab import leaves


async def test_an_error_in_a_reads_last_copy_is_that_reads_error(any_ctx):
    signalling_nans = await any_ctx.upload(np.full(4, 0x7FA00000, np.uint32))
    with pytest.raises(RuntimeWarning, match="invalid value"):  # warnings are errors here
        await signalling_nans.view(np.float32).read(np.zeros(4))
    assert any_ctx.statistics().pending_commands == 0
    assert await values(signalling_nans) == [0x7FA00000] * 4


@pytest.mark.parametrize("room", range(2, 16))
async def test_a_call_that_overflows_the_stack_does_not_hang_the_teardown(device_options, room):
    def descend(tensor):
        try:
            return descend(tensor)
        except RecursionError:
            overflows.append(None)
            if len(overflows) < room:
                raise
        try:
            ctx.fill(tensor, 2)
        except RecursionError:
            return

    overflows = []
    try:
        async with Context(**device_options, mode="fast_start") as ctx:
            descend(await ints(ctx, 1))
    except Exception as error:
        assert all(isinstance(e, (DeviceError, RecursionError)) for e in leaves(error))  # noqa: PT017
    assert (ctx.closed, ctx.statistics().pending_commands) == (True, 0)
