"""The back end of `Target.CPU`: host memory, and no driver."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import psutil

from .._core.layout import Box
from .._core.types import NDArray
from .calls import Call, CopyCall, FillCall, TransferCall
from .protocol import DeviceInfo, Events, Handle, Memory, host_bytes

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


@functools.cache
def physical_memory() -> int:
    """Return the host's memory, or the limit of the process's container if that is less."""
    total: int = psutil.virtual_memory().total
    return min([total, *_container_limits()])


def _container_limits() -> Iterator[int]:
    """Yield the limit of each control group that the process is in, of either version.

    Only Linux has these files, so there is no limit on any other system.
    """
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # Inside a container, the root of the mount may be the process's own group.
        for folder in (path := PurePosixPath(group.lstrip("/")), *path.parents):
            if (text := _read(_CGROUPS / controllers / folder / name).strip()).isdigit():
                yield int(text)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def perform(call: Call) -> None:
    """Do on host memory what a driver would do."""
    if isinstance(call, CopyCall):
        _bytes_in(call.dst, call.to)[...] = _bytes_in(call.src, call.at)
    elif isinstance(call, FillCall):
        pattern = np.frombuffer(call.pattern, np.uint8)
        _bytes_in(call.memory, call.box).reshape(-1, len(pattern))[...] = pattern
    else:
        assert isinstance(call, TransferCall)
        ours = _bytes_in(call.memory, call.box)
        theirs = call.host.array[: ours.size].reshape(ours.shape)
        np.copyto(*((ours, theirs) if call.up else (theirs, ours)))


def _bytes_in(memory: Memory, box: Box) -> NDArray:
    shape, strides = zip(*box.repeats, (box.width, 1), strict=True)
    return np.ndarray(shape, np.uint8, memory.host, box.offset, strides)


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
