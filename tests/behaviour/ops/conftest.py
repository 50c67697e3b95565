"""Fixtures for the tests of aclasync.ops."""

import pytest

from aclasync import ops


@pytest.fixture(params=["cpu", "gpu"])
def layout(request, monkeypatch):
    """Use the kernels that are written for each kind of device, whichever this one is."""
    describe = ops._describe
    monkeypatch.setattr(
        ops, "_describe", lambda device: describe(device)._replace(is_cpu=request.param == "cpu")
    )


@pytest.fixture
def without_doubles(monkeypatch):
    """Use the kernels that are written for a device with no float64."""
    describe = ops._describe
    monkeypatch.setattr(
        ops, "_describe", lambda device: describe(device)._replace(has_doubles=False)
    )
