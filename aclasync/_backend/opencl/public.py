"""pyopencl's classes, for the signatures of public calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import pyopencl

if TYPE_CHECKING:
    import pyopencl.array

ClArray: TypeAlias = "pyopencl.array.Array"
ClBuffer: TypeAlias = pyopencl.Buffer
ClContext: TypeAlias = pyopencl.Context
ClDevice: TypeAlias = pyopencl.Device
ClEvent: TypeAlias = pyopencl.Event
ClImage: TypeAlias = pyopencl.Image
ClQueue: TypeAlias = pyopencl.CommandQueue
ClSampler: TypeAlias = pyopencl.Sampler

# One of a context's devices: its position, part of its name, or itself.
DeviceLike: TypeAlias = int | str | pyopencl.Device
# What a context is opened on. Here a number is a `pyopencl.device_type`.
DeviceChoice: TypeAlias = DeviceLike | Sequence[DeviceLike]
