"""Actions that take several driver calls, and perhaps temporary buffers between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from .._backend import protocol
from .._backend.calls import Call, CopyCall, FillCall
from .._backend.protocol import Memory, NewEvents
from .._core.budget import Account
from .._core.command import Command, Point
from .._core.covering import paired_boxes
from .._core.layout import Box, Layout
from .._engine.lanes import Lane
from .._engine.steps import PUT_OFF, QUICK, SLOW, CutShort, DeviceAction, enqueue_all
from .allocator import Allocator
from .pool import Block
from .requests import Request

_MAX_CALLS_ON_LOOP = 32
_WIDEST_PATTERN = 16
_PATTERN_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # OpenCL fills with no other.

Side: TypeAlias = tuple[Memory, Layout]


class Calls(DeviceAction):
    """Makes several driver calls, one behind the other. If they are many, a thread makes them."""

    sizes: Sequence[int] = ()  # They need temporary buffers of these sizes.
    blocks: Sequence[Block] = ()  # These are the buffers, while it has them.
    _is_on_thread = False

    def calls_through(self, buffers: Sequence[Memory]) -> Iterable[Call]:
        """Look up the memory, and return the calls, given the temporary buffers."""
        raise NotImplementedError

    def _few_calls(self) -> list[Call] | None:
        calls = self.calls_through([block.memory for block in self.blocks])
        if type(calls) is not list:
            calls = list(itertools.islice(calls, _MAX_CALLS_ON_LOOP + 1))
        return calls if len(calls) <= _MAX_CALLS_ON_LOOP else None

    def way(self, lane: Lane) -> int:
        """Say whether the loop or a thread makes the calls, now that it has its buffers."""
        self._is_on_thread = self._few_calls() is None
        return SLOW if self._is_on_thread else QUICK

    def send(self, lane: Lane, events: NewEvents) -> int:
        """Do what `enqueue` does, now that it has its buffers."""
        if self._is_on_thread:
            buffers = [block.memory for block in self.blocks]
            return enqueue_all(self.calls_through(buffers), lane, events)
        return 0 if (calls := self._few_calls()) is None else enqueue_all(calls, lane, events)

    def prepare(self, command: Command, lane: Lane) -> int:
        return self.way(lane)

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        return self.send(lane, events)


class CallsWithScratch(Calls):
    """Calls that need temporary buffers, which they have only while they are being enqueued.

    So a held command costs no device memory, and the next call in the lane can use the same ones.
    """

    borrows = True
    _request: Request | None = None  # A held command asks for its buffers by this.
    _allocator: Allocator
    _account: Account

    @property
    def scratch_name(self) -> str:
        return "a temporary copy"

    def borrow(self, command: Command, lane: Lane | None) -> bool:
        """Ask for a held command's buffers, and say whether they are there."""
        if self.sizes:
            self._request = self._request or self._allocator.loans.lend(
                command, self.sizes, self.scratch_name, lane
            )
            self.blocks = self._request.blocks
        return len(self.blocks) == len(self.sizes)

    def prepare(self, command: Command, lane: Lane) -> int:
        has_buffers = self.borrow(command, None if lane.out_of_order else lane)
        return self.way(lane) if has_buffers else PUT_OFF

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        if self._request is not None or not self.sizes:
            return self.send(lane, events)
        pool, own_lane, count = self._allocator.pool, None if lane.out_of_order else lane, 0
        self.blocks = blocks = []
        if self._allocator.line.is_claimed:
            return 0
        try:
            for nbytes in self.sizes:
                if (block := pool.reuse(nbytes, self._account, own_lane)) is None:
                    return 0
                blocks.append(block)
            count = self.send(lane, events)
        except CutShort as cut:
            count = cut.count
            raise
        finally:
            while blocks and not count:
                pool.give(block := blocks.pop(), block.points)
        return count

    def sent(self, point: Point) -> None:
        if self._request is not None:
            self._allocator.loans.cancel(self._request, [point])
        for block in self.blocks:
            self._allocator.give(block, [point])

    def release(self) -> None:
        if self._request is not None:
            self._allocator.loans.cancel(self._request)


def fitting_pattern(pattern: bytes, offset: int) -> bytes | None:
    """Return a pattern with the same effect that drivers take at ``offset``, if there is one."""
    if pattern.count(pattern[0]) == len(pattern):
        return pattern[:1]
    return pattern if len(pattern) in _PATTERN_SIZES and not offset % len(pattern) else None


def fill_calls(memory: Memory, offset: int, end: int, pattern: bytes) -> list[FillCall]:
    """Return the calls that fill a run of bytes with a `fitting_pattern`."""
    calls, largest = [], protocol.LARGEST_FILL
    for start in range(offset, end, largest):
        width = min(largest, end - start)
        box = Box(start, width)
        calls.append(FillCall(memory, box, pattern * repeats_in_pattern(box, len(pattern))))
    return calls


def repeats_in_pattern(box: Box, nbytes: int) -> int:
    """Return how often to repeat so many bytes in a fill's pattern, or 0 if no driver takes them.

    Drivers fill faster with wide patterns, as long as those divide the offset and the size.
    """
    if nbytes not in _PATTERN_SIZES or box.offset % nbytes:
        return 0
    both = box.offset | box.width
    return min(both & -both, _WIDEST_PATTERN) // nbytes or 1


def can_copy_directly(dst: Side, src: Side) -> bool:
    """Whether `copy_calls` can do it with no temporary buffer in between."""
    (to_memory, to), (from_memory, at) = dst, src
    if to_memory is from_memory and to.offset < at.end and at.offset < to.end:
        return False
    if _is_run(dst) or _is_run(src):
        return to_memory is not from_memory or (_is_run(dst) and _is_run(src))
    if to_memory.row is None and from_memory.row is None:
        return to_memory is not from_memory
    ours, theirs = next(to.boxes(to_memory.row)), next(at.boxes(from_memory.row))
    if to_memory.format != from_memory.format:
        return False
    steps = [
        [(stride, memory.axis_of(stride)) for _, stride in box.repeats]
        for memory, box in ((to_memory, ours), (from_memory, theirs))
    ]
    if steps[0] != steps[1]:
        return False  # One image's rows may be the other's slices.
    is_whole = ours.nbytes == to.nbytes and ours.extent == theirs.extent
    return is_whole and to_memory is not from_memory


def copy_calls(dst: Side, src: Side) -> Iterable[CopyCall]:
    """Return the calls for a copy: a list if it is only one, and else an iterator."""
    (to_memory, to), (from_memory, at) = dst, src
    if _is_run(src) and _is_run(dst):
        return [
            CopyCall(to_memory, Box(to.offset, to.nbytes), from_memory, Box(at.offset, at.nbytes))
        ]
    return _copy_boxes(dst, src)


def _copy_boxes(dst: Side, src: Side) -> Iterator[CopyCall]:
    (to_memory, to), (from_memory, at) = dst, src
    if to_memory.row is None and from_memory.row is None:
        for ours, theirs in paired_boxes(to, at):
            yield CopyCall(to_memory, ours, from_memory, theirs)
    elif _is_run(src):
        offset = at.offset
        for box in to.boxes(to_memory.row):
            yield CopyCall(to_memory, box, from_memory, box.packed(offset))
            offset += box.nbytes
    elif _is_run(dst):
        offset = to.offset
        for box in at.boxes(from_memory.row):
            yield CopyCall(to_memory, box.packed(offset), from_memory, box)
            offset += box.nbytes
    else:
        ours, theirs = next(to.boxes(to_memory.row)), next(at.boxes(from_memory.row))
        yield CopyCall(to_memory, ours, from_memory, theirs)


def _is_run(side: Side) -> bool:
    return side[0].row is None and side[1].dense
