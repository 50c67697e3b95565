"""How to cover a region of a buffer with few boxes, by taking them along its longest axes.

`Layout.boxes` keeps the elements in order, and so needs a box for each row of ``(n, 5)[:, ::2]``.
Taken along the first axis, three are enough. Pure logic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from .layout import Box, Layout

_FEW_BOXES = 32


def is_scattered(layout: Layout) -> bool:
    """Whether an ordered layout of a buffer takes many boxes if its elements stay in order."""
    return next(itertools.islice(layout.boxes(), _FEW_BOXES, None), None) is not None


def order_for_few_boxes(layout: Layout) -> list[int]:
    """Return the order of an ordered layout's axes in which `Layout.boxes` yields the fewest."""
    around, repeated, run = _split_axes(layout)
    return [*around, *repeated, *run]


def paired_boxes(one: Layout, other: Layout) -> Iterator[tuple[Box, Box]]:
    """Cover two ordered layouts of one shape with boxes that have the same elements of each."""
    around, repeated, run = _split_axes(one, other)
    width = one.dtype.itemsize * math.prod([one.shape[axis] for axis in run])

    def boxes(layout: Layout) -> Iterator[Box]:
        shape, strides = layout.shape, layout.strides
        repeats = tuple([(shape[axis], strides[axis]) for axis in repeated])
        steps = [range(0, shape[axis] * strides[axis], strides[axis]) for axis in around]
        for distances in itertools.product(*steps):
            yield Box(layout.offset + sum(distances), width, repeats)

    return zip(boxes(one), boxes(other), strict=True)


def _split_axes(*layouts: Layout) -> tuple[list[int], tuple[int, ...], range]:
    """Return the axes around a box, those along which it repeats its run, and those of the run."""
    shape, width = layouts[0].shape, layouts[0].dtype.itemsize
    strides = [layout.strides for layout in layouts]
    count = len(shape)
    while count and (shape[count - 1] == 1 or all(each[count - 1] == width for each in strides)):
        count -= 1
        width *= shape[count]
    long = [axis for axis in range(count) if shape[axis] > 1]
    # A driver takes two axes only if the outer stride is a whole number of the inner ones.
    choices: list[tuple[int, ...]] = [(), *[(axis,) for axis in long]]
    choices += [
        (outer, inner)
        for outer, inner in itertools.combinations(long, 2)
        if not any(each[outer] % each[inner] for each in strides)
    ]
    repeated = max(reversed(choices), key=lambda axes: math.prod([shape[axis] for axis in axes]))
    around = [axis for axis in range(count) if axis not in repeated]
    return around, repeated, range(count, len(shape))
