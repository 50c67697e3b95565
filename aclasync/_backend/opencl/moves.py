"""Says which OpenCL call, with which arguments, copies or transfers a box that is no plain run."""

from __future__ import annotations

import functools
from typing import Any

from ..._core.layout import Box
from .api import sizes

Call = tuple[str, tuple[Any, ...]]  # the name, and the arguments between queue and wait list

_ORIGIN = sizes([0, 0, 0])


@functools.lru_cache
def _rectangle(box: Box) -> tuple[Any, Any, int, int]:
    """Return the origin, region, row pitch and slice pitch of a box in a buffer."""
    pitches = [stride for _, stride in reversed(box.repeats)]
    row, layer = pitches[0], pitches[1] if len(pitches) > 1 else 0
    # The whole offset goes into x: NVIDIA refuses an origin from which the buffer does not have
    # whole rows and slices left, as in a view that ends before the buffer's last row would.
    return sizes([box.offset, 0, 0]), sizes((*box.extent, 1)[:3]), row, layer


def _pixels(image: Any, box: Box) -> tuple[Any, Any]:
    """Return the origin and region of a box in an image."""
    rows, x = divmod(box.offset, image.row)
    z, y = divmod(rows, image.height)
    region = [box.width // image.pixel, 1, 1]
    for count, stride in box.repeats:
        region[image.axis_of(stride)] = count
    return sizes([x // image.pixel, y, z]), sizes(region)


def transfer_call(memory: Any, box: Box, address: object, up: bool) -> Call:
    verb = "EnqueueWrite" if up else "EnqueueRead"
    if memory.row is not None:
        return f"{verb}Image", (memory.pointer, False, *_pixels(memory, box), 0, 0, address)
    origin, region, row, layer = _rectangle(box)
    places = (origin, _ORIGIN, region)
    return f"{verb}BufferRect", (memory.pointer, False, *places, row, layer, 0, 0, address)


def copy_call(dst: Any, to: Box, src: Any, at: Box) -> Call:
    both = (src.pointer, dst.pointer)
    if src.row is not None and dst.row is not None:
        return "EnqueueCopyImage", (*both, _pixels(src, at)[0], *_pixels(dst, to))
    if src.row is not None:
        return "EnqueueCopyImageToBuffer", (*both, *_pixels(src, at), to.offset)
    if dst.row is not None:
        return "EnqueueCopyBufferToImage", (*both, at.offset, *_pixels(dst, to))
    source, region, *source_pitches = _rectangle(at)
    target, _, *target_pitches = _rectangle(to)
    places = (source, target, region, *source_pitches, *target_pitches)
    return "EnqueueCopyBufferRect", (*both, *places)
