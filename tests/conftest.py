"""Fixtures. Async tests run on trio and on asyncio, on the device that ``Context()`` chooses.

The tests in `core` run without a driver, so `helpers.device` is imported only where it is needed.
"""

import inspect
import os
import signal

os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # two devices, for several in one context

import pytest

import aclasync
from aclasync import Context, Target, UnsupportedTargetError

from .helpers.contexts import checked, options_for


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="long, unseeded state machine runs")


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and some tests send that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        items[:] = [item for item in items if not item.get_closest_marker("soak_only")]


def pytest_report_header():
    try:
        from .helpers.device import DEVICE
    except UnsupportedTargetError:
        return f"aclasync {aclasync.__version__} with no OpenCL device"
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


def pytest_generate_tests(metafunc):
    """Run a test that takes options once for each flavour of context that the device allows."""
    for fixture, others in (("device_options", []), ("any_options", ["cpu"])):
        if fixture in metafunc.fixturenames:
            from .helpers.device import DEVICE_FLAVOURS

            metafunc.parametrize(fixture, [*DEVICE_FLAVOURS, *others], indirect=True)


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def device_options(request, monkeypatch):
    """Arguments for a ``Context`` on OpenCL, once for each way of moving data."""
    return options_for(request.param, monkeypatch)


@pytest.fixture
def any_options(request, monkeypatch):
    """The same, and for ``Target.CPU`` too."""
    return options_for(request.param, monkeypatch)


@pytest.fixture
async def ctx(anyio_backend):
    """An OpenCL context with default settings."""
    async for context in checked(Context()):
        yield context


@pytest.fixture
async def device_ctx(anyio_backend, device_options):
    async for context in checked(Context(**device_options)):
        yield context


@pytest.fixture
async def any_ctx(anyio_backend, any_options):
    async for context in checked(Context(**any_options)):
        yield context


@pytest.fixture
async def cpu_ctx(anyio_backend):
    async for context in checked(Context(Target.CPU)):
        yield context
