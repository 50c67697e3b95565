"""The modules of pure logic, against naive models."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aclasync import InvalidArgumentError
from aclasync._core.budget import Account
from aclasync._core.hazards import InvalidRanges
from aclasync._core.layout import Layout
from aclasync._core.values import cast_may_overflow, check_fit, packer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

SIZE = 24
ranges = st.tuples(st.integers(0, SIZE), st.integers(0, SIZE)).map(sorted)
ends = st.none() | st.integers(-6, 6)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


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


@seeded
@given(st.lists(st.tuples(ranges, st.booleans(), ranges), max_size=20))
def test_spoilage_knows_why_each_byte_is_invalid(steps):
    spoilage, model = InvalidRanges(), [None] * SIZE
    for (lo, hi), fails, (start, stop) in steps:
        failure = object() if fails else None
        spoilage.mark(lo, hi, failure)
        model[lo:hi] = [failure] * (hi - lo)
        assert [spoilage.cause(at, at + 1) for at in range(SIZE)] == model
        assert spoilage.cause(start, stop) is next(filter(None, model[start:stop]), None)


@seeded
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=5),
    st.lists(
        st.tuples(
            st.sampled_from(["use", "free", "reserve", "hand up"]),
            st.integers(0, 5),
            st.integers(0, 60),
        ),
        min_size=10,
        max_size=40,
    ),
)
def test_accounts_never_pass_the_limit_and_waste_none_of_it(parents, steps):
    accounts = [Account(None, 100)]
    for parent in parents:
        accounts.append(Account(accounts[parent % len(accounts)]))
    own = dict.fromkeys(accounts, 0)

    def used(account):
        children = [child for child in accounts if child.parent is account]
        return own[account] + sum(max(child.reserved, used(child)) for child in children)

    for verb, index, nbytes in steps:
        account = accounts[index % len(accounts)]
        if verb == "use":
            own[account] += nbytes
            fits = used(accounts[0]) <= 100
            assert fits == (nbytes <= account.room())
            own[account] -= 0 if fits else nbytes
            account.charge(nbytes if fits else 0)
        elif verb == "free":
            account.charge(-(freed := min(nbytes, own[account])))
            own[account] -= freed
        elif verb == "reserve" and account.parent and nbytes <= account.parent.room():
            account.reserve(nbytes)
        elif verb == "hand up":
            lineage = list(account.lineage())
            heir, moved = lineage[nbytes % len(lineage)], min(nbytes, own[account])
            account.hand_up(moved, heir)
            own[account] -= moved
            own[heir] += moved
        assert [account.used for account in accounts] == list(map(used, accounts))
        assert accounts[0].used <= 100


@seeded
@given(st.lists(st.integers(1, 100), max_size=8))
def test_reservations_are_granted_in_order_as_far_as_they_fit(wishes):
    root, woken = Account(None, 100), []
    for index, nbytes in enumerate(wishes):
        root.line[Account(root)] = (nbytes, lambda index=index: woken.append(index))
    root.admit()
    while root.admitted:  # each task wakes the next as it goes on
        assert len(woken) == len(wishes) - len(root.line) - len(root.admitted) + 1
        del root.admitted[next(iter(root.admitted))]
        root.admit()
    assert woken == [index for index, total in enumerate(np.cumsum(wishes)) if total <= 100]
    assert root.used == sum(wishes[: len(woken)])


borders = st.builds(
    lambda sign, bits, step: sign * 2**bits + step,
    st.sampled_from([1, -1]),
    st.sampled_from([0, 7, 8, 15, 16, 31, 32, 63, 64, 1100]),
    st.integers(-1, 1),
)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@settings(seeded, max_examples=60)
@given(value=borders | st.floats() | st.fractions() | borders.map(Fraction))
def test_an_integer_is_packed_exactly_or_refused(dtype, value):
    if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value):
        assert np.frombuffer(packer(dtype)(value), dtype).item() == value
    else:
        with pytest.raises(ValueError, match=r"outside|not a whole number"):
            packer(dtype)(value)


@seeded
@given(st.sampled_from(["f2", "f4", "f8"]).map(np.dtype), st.floats(allow_nan=False))
def test_a_float_is_rounded_as_numpy_does_unless_it_overflows(dtype, value):
    with np.errstate(over="ignore"):
        rounded = dtype.type(value)
    if np.isinf(rounded) and math.isfinite(value):
        with pytest.raises(ValueError, match="too large"):
            packer(dtype)(value)
    else:
        assert packer(dtype)(value) == rounded.tobytes()


@seeded
@given(arrays.arrays(st.sampled_from(INTEGERS), st.integers(0, 3)), st.sampled_from(INTEGERS))
def test_a_cast_of_integers_is_allowed_only_if_no_value_changes(array, target):
    def cast():
        if cast_may_overflow(array.dtype, target):
            check_fit(array, target)

    loses_sign = (array.dtype.kind, target.kind) == ("i", "u")
    if loses_sign or array.astype(target).tolist() != array.tolist():
        with pytest.raises(InvalidArgumentError):
            cast()
    else:
        cast()
