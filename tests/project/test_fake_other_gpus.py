"""The fake driver catches what would go wrong on the drivers of AMD, Intel and Mesa."""

import pytest

from ..fake import Violation, fake_driver
from ..fake.driver import FakeDriver
from ..helpers.gpu import open_gpu


async def test_the_fake_notices_a_slow_queue_that_is_made_on_the_loop():
    with pytest.raises(Violation, match="queue is slow"), fake_driver(slow_queues=True) as fake:
        async with open_gpu(fake) as gpu:
            gpu.driver.create_queue(0, False, False)


async def test_the_fake_notices_a_kernel_that_prints_on_the_loop(monkeypatch):
    monkeypatch.setattr(FakeDriver, "_cold_devices", lambda driver, info: set())
    with pytest.raises(Violation, match="launch is slow"), fake_driver() as fake:
        async with open_gpu(fake) as gpu:
            await gpu.bump(gpu.x, kernel="chatty")


async def test_the_fake_notices_data_that_was_only_polled_for(monkeypatch):
    monkeypatch.setattr(FakeDriver, "acknowledge", lambda driver, events: None)
    with pytest.raises(Violation, match="nothing has waited"), fake_driver() as fake:
        async with open_gpu(fake) as gpu:
            await gpu.x.read()
