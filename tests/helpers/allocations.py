"""Allocations for the tests of `aclasync._core`, and the rule for when their uses conflict."""

from aclasync._core.command import WRITES, Allocation
from aclasync._core.states import OPEN


class Storage(Allocation):
    """An open allocation with no memory and no owner."""

    def __init__(self, nbytes, *, coarse=False):
        self.nbytes = nbytes
        self.is_coarse = coarse
        self.commands = {}
        self.state = OPEN
        self.lane = self.writer = None
        self.lanes = self.earlier = ()
        self.used = self.written = 0


def conflict(first, second):
    (ours, lo, hi, mode), (theirs, start, end, how) = first, second
    if ours is not theirs or not (mode | how) & WRITES or lo == hi or start == end:
        return False
    return ours.is_coarse or (lo < end and start < hi)
