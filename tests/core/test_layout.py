"""Layouts, against the bytes that NumPy's indexing selects."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aclasync._core.covering import is_scattered, order_for_few_boxes, paired_boxes
from aclasync._core.layout import Layout

from ..helpers.properties import seeded

ends = st.none() | st.integers(-6, 6)


@st.composite
def selections(draw, steps):
    """Draw a layout of 2-byte elements, and the array of the offsets that it should cover."""
    shape = tuple(draw(st.lists(st.integers(1, 4), max_size=5)))
    offset = draw(st.integers(0, 9))
    layout = Layout(shape, np.dtype("u2"), offset)
    model = offset + 2 * np.arange(math.prod(shape)).reshape(shape)
    step = st.sampled_from(steps)
    slices = st.builds(slice, ends, ends, step) | st.builds(slice, st.none(), st.none(), step)
    for _ in range(2):
        key = [draw(slices | st.integers(-n, n - 1)) if n else slice(None) for n in model.shape]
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
@given(selections((1, 2, 3)), st.integers(2, 40))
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


@seeded
@given(selections((1, 2, -1, -2)), st.randoms())
def test_a_reversed_or_transposed_layout_has_numpys_elements(selection, random):
    layout, model = selection
    axes = random.sample(range(model.ndim), model.ndim)
    layout, model = layout.transposed(axes), model.transpose(axes)
    memory = np.arange(layout.end).astype(np.uint8)
    assert np.array_equal(layout.over(memory) % 256, model % 256)
    if model.size:
        assert (layout.offset, layout.end) == (model.min(), model.max() + 2)
        assert layout.first == model.flat[0]
        assert layout.is_ordered == (list(model.flat) == sorted(model.flat))
        ordered, offsets = layout.in_order(model)
        assert bytes_in(ordered.boxes())[::2] == list(offsets.flat) == sorted(model.flat)


def in_any_order(layout):
    return layout.transposed(order_for_few_boxes(layout))


@seeded
@given(selections((1, 2, 3)))
def test_boxes_along_the_longest_axes_have_the_same_elements(selection):
    layout, model = selection
    if model.size:
        boxes = list(in_any_order(layout).boxes())
        assert bytes_in(boxes)[::2] == list(model.transpose(order_for_few_boxes(layout)).flat)
        assert len(boxes) <= len(list(layout.boxes()))
        ours, packed = zip(*paired_boxes(layout, Layout(layout.shape, layout.dtype)), strict=True)
        pairs = sorted(zip(bytes_in(packed), bytes_in(ours), strict=True))
        assert pairs == list(enumerate(bytes_in(layout.boxes())))


def test_many_short_rows_take_a_box_for_each_column():
    layout = Layout((1_000_000, 5), np.dtype("u2")).select(np.s_[:, ::2])
    assert is_scattered(layout)
    assert not is_scattered(in_any_order(layout))
    assert len(list(paired_boxes(layout, Layout(layout.shape, layout.dtype)))) == 3
