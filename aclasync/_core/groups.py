"""Which work-group sizes suit a kernel. Pure logic."""

from __future__ import annotations

import math

from .signature import KernelInfo
from .types import Shape

_USUAL = {1: (256,), 2: (32, 8), 3: (32, 4, 2)}
_USUAL_ITEMS = 256


def usual_size(kernel: KernelInfo, device: int, max_items: Shape, total: Shape) -> Shape:
    """Return one size for all grids with the same axes, since some drivers compile for each."""
    axes = [axis for axis, length in enumerate(total) if length != 1]
    size, room = [1] * len(total), kernel.max_group[device]
    for axis, usual in zip(axes, _USUAL.get(len(axes), ()), strict=True):
        size[axis] = 1 << min(usual, max_items[axis], room).bit_length() - 1
        room //= size[axis]
    return tuple(size)


def candidates(
    kernel: KernelInfo, device: int, max_items: Shape, total: Shape, round_up: bool
) -> list[Shape]:
    """Return the sizes that a launch may have, with the likeliest to be fast first.

    With ``round_up``, powers of two join those that divide the grid. None doubles an axis.
    """
    most, multiple = kernel.max_group[device], kernel.preferred_multiples[device]
    lengths = [
        [
            n
            for n in range(1, min(most, limit, 2 * length - 1) + 1)
            if not length % n or (round_up and n.bit_count() == 1)
        ]
        for length, limit in zip(total, max_items, strict=False)
    ]

    def rank(size: Shape) -> tuple[bool, float, int]:
        items = math.prod(size)
        distance = abs(math.log2(items / _USUAL_ITEMS))
        is_odd = bool(items % multiple)
        return is_odd, round(distance + abs(math.log2(size[0] / 32)) / 4, 1), -size[0]

    sizes: list[Shape] = [()]
    for choices in lengths:
        sizes = [(*size, n) for size in sizes for n in choices if math.prod(size) * n <= most]
    return sorted(sizes, key=rank)
