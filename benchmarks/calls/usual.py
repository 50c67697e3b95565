"""The calls that most programs are made of, with the speed against pyopencl that each must reach.

The first bound is for a GPU, and a second is for a CPU device.
"""

from __future__ import annotations

from functools import partial

from ..harness import GRID, MIB
from ..ops_forms import FORMS
from . import commands, data, resources, small_ops
from .case import KIB, SMALL, TINY, Entry

_ABOUT_128_KIB = (112 * KIB, 144 * KIB)

ENTRIES = [
    Entry("launch in a burst", commands.launch, SMALL, 0.75, 0.45),
    Entry("launch by name", partial(commands.launch, form="by name"), SMALL, 0.75),
    Entry("bound launch", partial(commands.launch, form="bound"), SMALL, 0.75),
    Entry("fill in a burst", commands.fill, SMALL, 0.75, 0.45),
    Entry("copyto in a burst", commands.copyto, SMALL, 0.75, 0.45),
    Entry("awaited launch", partial(commands.launch_then, ending="await"), SMALL, 0.55),
    Entry("small write", data.write, TINY, 1.0, 0.7),
    Entry("small read", data.read_into, TINY, 0.65, 0.7),
    Entry(
        "launch, then read",
        partial(commands.launch_then, ending="read"),
        (4 * GRID, 16 * GRID),
        0.7,
        0.45,
    ),
    Entry("write, about 128 KiB", data.write, _ABOUT_128_KIB, 1.0, 0.7),
    Entry("read, about 128 KiB", data.read_into, _ABOUT_128_KIB, 0.8, 0.7),
    Entry("write, 1 to 4 MiB", data.write, (MIB, 4 * MIB), 0.65, 0.7),
    Entry("read, 1 to 4 MiB", data.read_into, (MIB, 4 * MIB), 0.65, 0.7),
    Entry("write, 8 to 16 MiB", data.write, (8 * MIB, 16 * MIB), 1.0, 0.7),
    Entry("read, 8 to 16 MiB", data.read_into, (8 * MIB, 16 * MIB), 1.0, 0.7),
    Entry(
        "launch on unaligned rows",
        partial(commands.launch_on_rows, aligned=False),
        SMALL,
        0.3,
        0.25,
    ),
    Entry("small map", data.map_tensor, SMALL, 0.5),
    Entry("small region: write, read", data.region, SMALL, 0.5),
    Entry("empty, fill, close", resources.empty, SMALL, 1.5),
    Entry("scope with one launch", resources.scope_with_launch, most_microseconds_on_gpu=58),
    *(
        Entry(f"ops.{name}", partial(small_ops.call, form=form), SMALL, 1.3)
        for name, form in FORMS.items()
    ),
    Entry("ops.sum in a stream", small_ops.in_a_stream, SMALL, 1.3),
]
