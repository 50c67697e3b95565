"""The record of invalid bytes, against a model that has an entry for each byte."""

from hypothesis import given
from hypothesis import strategies as st

from aclasync._core.invalid import InvalidRanges

from ..helpers.properties import seeded

SIZE = 24
ranges = st.tuples(st.integers(0, SIZE), st.integers(0, SIZE)).map(sorted)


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
