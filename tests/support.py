"""What tests share: facts about the device, and ways to wait for a state rather than a time."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import anyio
import pyopencl as cl

from aclasync._backend.opencl.discovery import choose

ROOT = Path(__file__).parent.parent
DEVICE = choose(None)[0]
IS_OCLGRIND = "Oclgrind" in DEVICE.platform.name
IS_POCL = DEVICE.platform.name == "Portable Computing Language"
IS_CPU_DEVICE = bool(DEVICE.type & cl.device_type.CPU) and not IS_OCLGRIND


class Gate:
    """A host task that runs until the test opens it. It holds whatever depends on it.

    Use it as a context manager, so that a failed assertion opens it too.
    """

    def __init__(self, then=None):
        self.entered = threading.Event()
        self._opened = threading.Event()
        self._then = then

    def __call__(self, *arrays):
        self.entered.set()
        self._opened.wait()
        if self._then is not None:
            self._then(*arrays)

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.open()


async def until(condition):
    """Wait for a state. If it never comes, the test's timeout ends the wait."""
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.001)


def run_python(code, *, env=None, cwd=None, timeout=120):
    """Run a program in a new process, with warnings as errors."""
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(code)],
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
