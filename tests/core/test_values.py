"""Packing scalars and casting arrays, against NumPy's results."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aclasync import InvalidArgumentError
from aclasync._core.values import cast_may_overflow, check_fit, packer

from ..helpers.properties import seeded

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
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
