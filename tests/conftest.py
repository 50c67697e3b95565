"""Fixtures. Async tests run on trio and on asyncio, on the device that ``Context()`` chooses."""

import inspect
import os

os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # two devices, for several in one context

import pytest

import aclasync
from aclasync import Context, Target
from aclasync._backend.opencl.driver import ClDriver

from .support import DEVICE, IS_CPU_DEVICE

# "staged" makes a CPU device move data as a GPU does, through staging blocks and driver calls.
DEVICE_FLAVOURS = ["device", "staged"] if IS_CPU_DEVICE else ["device"]


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="long, unseeded state machine runs")


def pytest_report_header():
    return f"aclasync {aclasync.__version__} on {DEVICE.name} ({DEVICE.platform.version})"


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name, obj):
    """Mark every async test for anyio's plugin, which has no automatic mode before 4.11.

    The plugin looks for the mark in this same hook. A wrapper runs before it.
    """
    if collector.istestfunction(obj, name):
        body = obj.hypothesis.inner_test if hasattr(obj, "hypothesis") else obj
        if inspect.iscoroutinefunction(body):
            pytest.mark.anyio(obj)
    return (yield)


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


def _options(flavour, monkeypatch):
    if flavour == "staged":
        monkeypatch.setattr(ClDriver, "_shares_memory", lambda self, offset: False)
    return {"target": Target.CPU} if flavour == "cpu" else {}


@pytest.fixture(params=DEVICE_FLAVOURS)
def device_options(request, monkeypatch):
    """Arguments for a ``Context`` on OpenCL, once for each way of moving data."""
    return _options(request.param, monkeypatch)


@pytest.fixture(params=[*DEVICE_FLAVOURS, "cpu"])
def any_options(request, monkeypatch):
    """The same, and for ``Target.CPU`` too."""
    return _options(request.param, monkeypatch)


async def _checked(context):
    async with context:
        yield context
    left = context.statistics()
    assert (left.live_resources, left.pending_commands) == (0, 0)
    assert (left.bytes_in_use, left.bytes_pooled, left.bytes_pinned) == (0, 0, 0)


@pytest.fixture
async def ctx(anyio_backend):
    """An OpenCL context with default settings."""
    async for context in _checked(Context()):
        yield context


@pytest.fixture
async def device_ctx(anyio_backend, device_options):
    async for context in _checked(Context(**device_options)):
        yield context


@pytest.fixture
async def any_ctx(anyio_backend, any_options):
    async for context in _checked(Context(**any_options)):
        yield context


@pytest.fixture
async def cpu_ctx(anyio_backend):
    async for context in _checked(Context(Target.CPU)):
        yield context
