"""Commands that take several driver calls, and perhaps temporary buffers between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from .._backend import protocol
from .._backend.protocol import Driver, Enqueue, Memory
from .._core.command import Command
from .._core.errors import AclError
from .._core.layout import Box, Layout
from .._engine.dispatch import PutOff
from .allocator import Allocator, Request

_MAX_STEPS_ON_LOOP = 32
_WIDEST_PATTERN = 16
_PATTERN_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # all that OpenCL fills with

Side = tuple[Memory, Layout]


def chain(command: Command, steps: Iterable[Enqueue], queue: Any, after: Any) -> Any:
    """Enqueue ``steps`` one behind the other, and return the last event.

    If a later step is refused, the command fails, but only once the earlier ones have finished.
    """
    event, command.earlier = None, []
    try:
        for step in steps:
            if event is None:
                event = step(queue, after)
            else:
                event, earlier = step(queue, [event]), event
                command.earlier += [earlier]
    except AclError as error:
        if event is None:
            raise
        error.__traceback__ = error.__context__ = None  # they would keep driver objects alive
        command.error = error
    return event


def plan(
    allocator: Allocator,
    command: Command,
    make_steps: Callable[[list[Memory]], Iterable[Enqueue]],
    scratch: Sequence[int] = (),
    is_slow: Callable[[], bool] = bool,
) -> None:
    """Have ``command`` run ``make_steps(buffers)``, with temporary buffers of these sizes.

    They are taken only when the driver gets the command, so a held one costs no device memory.
    """
    request: Request | None = None

    def prepare() -> bool:
        nonlocal request
        if scratch and request is None:
            request = allocator.lend(command, scratch)
        blocks = () if request is None else request.blocks
        if scratch and not blocks:
            raise PutOff
        steps = iter(make_steps([block.memory for block in blocks]))
        first = list(itertools.islice(steps, _MAX_STEPS_ON_LOOP + 1))
        command.run = partial(chain, command, itertools.chain(first, steps))
        command.weight = len(first) - 1
        return len(first) > _MAX_STEPS_ON_LOOP or is_slow()

    def give_back(command: Command) -> None:
        if request is not None:
            allocator.cancel(request)

    command.run = partial(chain, command, ())
    command.prepare = prepare
    command.on_end = give_back


def fill_steps(driver: Driver, memory: Memory, run: Box, pattern: bytes) -> list[Enqueue]:
    """Return the calls that fill a run of bytes, or none if no driver takes such a pattern."""
    if pattern.count(pattern[0]) == len(pattern):
        pattern = pattern[:1]
    if len(pattern) not in _PATTERN_SIZES or run.offset % len(pattern):
        return []
    steps: list[Enqueue] = []
    end, largest = run.offset + run.width, protocol.LARGEST_FILL
    for start in range(run.offset, end, largest):
        piece, wide = Box(start, min(largest, end - start)), pattern
        while len(wide) < _WIDEST_PATTERN and not (start | piece.width) % (2 * len(wide)):
            wide *= 2  # drivers fill faster with wide patterns
        steps.append(partial(driver.fill, memory, piece, wide))
    return steps


def can_copy_directly(dst: Side, src: Side) -> bool:
    """Whether `copy_steps` can do it with no temporary buffer in between."""
    (to_memory, to), (from_memory, at) = dst, src
    if to_memory is from_memory and to.offset < at.end and at.offset < to.end:
        return False
    if _is_run(dst) or _is_run(src):
        return to_memory is not from_memory or (_is_run(dst) and _is_run(src))
    ours, theirs = next(to.boxes(to_memory.row)), next(at.boxes(from_memory.row))
    if to_memory.format != from_memory.format:
        return False
    if to_memory.row is not None and [s for _, s in ours.repeats] != [s for _, s in theirs.repeats]:
        return False  # one image's rows may be the other's slices
    is_whole = ours.nbytes == to.nbytes and ours.extent == theirs.extent
    return is_whole and to_memory is not from_memory


def copy_steps(driver: Driver, dst: Side, src: Side) -> Iterator[Enqueue]:
    (to_memory, to), (from_memory, at) = dst, src
    if _is_run(src):
        offset = at.offset
        for box in to.boxes(to_memory.row):
            yield partial(driver.copy, to_memory, box, from_memory, box.packed(offset))
            offset += box.nbytes
    elif _is_run(dst):
        offset = to.offset
        for box in at.boxes(from_memory.row):
            yield partial(driver.copy, to_memory, box.packed(offset), from_memory, box)
            offset += box.nbytes
    else:
        ours, theirs = next(to.boxes(to_memory.row)), next(at.boxes(from_memory.row))
        yield partial(driver.copy, to_memory, ours, from_memory, theirs)


def _is_run(side: Side) -> bool:
    return side[0].row is None and side[1].dense
