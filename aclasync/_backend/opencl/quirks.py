"""What each platform does differently. No other module asks which vendor it has."""

from __future__ import annotations

from dataclasses import dataclass

import pyopencl


@dataclass(frozen=True, slots=True)
class Quirks:
    """The faults and needs of one platform. The defaults are those of a driver that has none."""

    crashes_with_two_threads: bool = False
    keeps_queues_after_finish: bool = False
    exit_waits_for_kernels: bool = False


def quirks_of(device: pyopencl.Device) -> Quirks:
    name = device.platform.name
    if name == "Portable Computing Language":
        return Quirks(keeps_queues_after_finish=True)
    if name == "Oclgrind":
        return Quirks(crashes_with_two_threads=True)
    if "Intel" in name:
        return Quirks(exit_waits_for_kernels=True)
    return Quirks()
