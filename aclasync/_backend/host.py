"""The back end of `Target.CPU`: host memory, and no driver."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .._core.types import NDArray
from .protocol import DeviceInfo, Events, Handle, Memory, host_bytes


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class HostBackend:
    """See `Backend`."""

    shared = True
    driver = None

    def __init__(self) -> None:
        memory = physical_memory()
        self.devices: Sequence[DeviceInfo] = (DeviceInfo("the host", memory, memory),)

    def create_buffer(self, nbytes: int) -> Memory:
        return Memory(host_bytes(nbytes))

    def share_array(self, array: NDArray) -> Memory:
        return Memory(array)

    def release(self, handle: Handle) -> None:
        assert isinstance(handle, Memory)
        handle.host = None

    def close(self, events: Events) -> None:
        """There is no driver to give anything back to."""
