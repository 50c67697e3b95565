"""An open context on the fake driver, with its fixtures."""

import contextlib

import numpy as np
import pytest

from aclasync import Context

from ..fake import SOURCE, fake_driver
from . import knobs
from .waiting import until

START = np.arange(256, dtype=np.uint32)


@pytest.fixture
def fake(request):
    with fake_driver(**getattr(request, "param", {})) as fake:
        yield fake


@pytest.fixture(params=["shared memory", "memory of its own"])
def impatient_device(request, monkeypatch):
    """The test device or the fake, on which a tensor soon counts as unused."""
    knobs.set_idle_tensor_age(monkeypatch, 0.01)
    with contextlib.nullcontext() if request.param == "shared memory" else fake_driver():
        yield


class Gpu:
    """An open context, with the kernels and a tensor ``x``."""

    def __init__(self, fake, ctx, kernels, x):
        self.fake, self.ctx, self.kernels, self.x = fake, ctx, kernels, x
        self.driver = fake.drivers[-1]

    def bump(self, tensor, k=1, queue=None, kernel="bump"):
        return (queue or self.ctx).launch(self.kernels[kernel], tensor, k, global_size=tensor.size)

    @contextlib.asynccontextmanager
    async def busy(self):
        """Keep a kernel running on a queue of its own, and yield its hold."""
        queue, y = await self.ctx.queue(), await self.ctx.empty(1, np.uint32)
        with self.fake.hold("add") as hold:
            queue.launch(self.kernels.add, y, y, 0, global_size=1)
            yield hold

    @contextlib.asynccontextmanager
    async def stalled(self):
        """Keep an exclusive call under way, and with it the gate shut."""
        with self.fake.hold("pin") as hold:
            self.ctx.start_soon(self.ctx.empty_pinned, 1, np.uint8)
            await until(hold.entered.is_set)
            yield

    async def pool(self, nbytes):
        """Leave a block in the pool."""
        await (await self.ctx.empty(nbytes, np.uint8)).aclose()


@contextlib.asynccontextmanager
async def open_gpu(fake, **options):
    async with Context(**options) as ctx:
        yield Gpu(fake, ctx, await ctx.build(SOURCE), await ctx.upload(START))
    assert ctx.statistics().live_resources == len(fake.drivers[-1].events) == 0


@pytest.fixture
async def gpu(fake, anyio_backend):
    async with open_gpu(fake) as gpu:
        yield gpu


async def equals(tensor, wanted):
    return np.array_equal(await tensor.read(), wanted)
