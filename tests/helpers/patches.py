"""Patches that make the real driver behave as another one would."""

import dataclasses

from aclasync._backend.opencl import discovery, driver
from aclasync._backend.opencl.api import failure
from aclasync._backend.opencl.driver import ClDriver
from aclasync._backend.opencl.events import RawEvent


def force_staging(monkeypatch):
    """Have the contexts that open from now on work as on a GPU: with staging, and few events."""
    find = driver.quirks_of
    monkeypatch.setattr(ClDriver, "_shares_memory", lambda self, offset: False)
    monkeypatch.setattr(
        driver,
        "quirks_of",
        lambda device: dataclasses.replace(find(device), markers_tell_failures=True),
    )


def limit_devices(monkeypatch, **limits):
    """Have the contexts that open from now on see devices with other limits."""
    describe = discovery.describe
    monkeypatch.setattr(
        discovery, "describe", lambda device: dataclasses.replace(describe(device), **limits)
    )


class DriverStatus:
    """Stands between aclasync and the driver's status of commands."""

    def __init__(self, monkeypatch):
        self.code = 0
        self.stalled = False
        is_done = RawEvent.is_done

        def read(event):
            if not is_done(event) or self.stalled:
                return False
            if self.code:
                raise failure("the command", self.code)
            return True

        monkeypatch.setattr(RawEvent, "is_done", read)
