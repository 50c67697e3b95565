"""Fixtures for the tests of aclasync.ops."""

import pytest

from ...helpers import knobs


@pytest.fixture(params=["cpu", "gpu"])
def layout(request, monkeypatch):
    """Use the kernels that are written for each kind of device, whichever this one is."""
    knobs.set_ops_device(monkeypatch, is_cpu=request.param == "cpu")


@pytest.fixture
def without_doubles(monkeypatch):
    """Use the kernels that are written for a device with no float64."""
    knobs.set_ops_device(monkeypatch, has_doubles=False)
