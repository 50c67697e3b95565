"""Layouts, against the bytes that NumPy's indexing selects."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aclasync._core.layout import Layout

from ..helpers.properties import seeded

ends = st.none() | st.integers(-6, 6)


@st.composite
def selections(draw):
    """Draw a layout of 2-byte elements, and the array of the offsets that it should cover."""
    shape = tuple(draw(st.lists(st.integers(1, 4), max_size=5)))
    offset = draw(st.integers(0, 9))
    layout = Layout(shape, np.dtype("u2"), offset)
    model = offset + 2 * np.arange(math.prod(shape)).reshape(shape)
    for _ in range(2):
        key = [
            draw(st.builds(slice, ends, ends) | st.just(slice(None)) | st.integers(-n, n - 1))
            if n
            else slice(None)
            for n in model.shape
        ]
        start = draw(st.integers(0, len(key)))
        key[start : start + draw(st.integers(0, 2))] = [...]
        layout, model = layout.select(tuple(key)), np.asarray(model)[tuple(key)]
    return layout, np.asarray(model)


def bytes_in(boxes):
    places = []
    for box in boxes:
        for steps in np.ndindex(*[count for count, _ in box.repeats]):
            start = box.offset + sum(n * s for n, (_, s) in zip(steps, box.repeats, strict=True))
            places += range(start, start + box.width)
    return places


@seeded
@given(selections(), st.integers(2, 40))
def test_a_layout_covers_the_bytes_that_numpy_selects(selection, limit):
    layout, model = selection
    expected = [offset + byte for offset in model.flat for byte in (0, 1)]
    assert (layout.shape, layout.nbytes) == (model.shape, len(expected))
    assert bytes_in(layout.boxes()) == expected
    if expected:
        assert (layout.offset, layout.end) == (expected[0], expected[-1] + 1)
        assert layout.dense == (expected == list(range(layout.offset, layout.end)))
    pieces = list(layout.pieces(model, limit))
    assert [place for part, _ in pieces for place in bytes_in(part.boxes())] == expected
    for part, offsets in pieces:
        assert part.nbytes <= limit
        assert bytes_in(part.boxes())[::2] == list(offsets.flat)
