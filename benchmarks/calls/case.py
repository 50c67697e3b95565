"""What a row of this group is made of."""

from __future__ import annotations

import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from aclasync import Scope, Tensor

from ..harness import GRID, MIB, Rig

KIB = 1 << 10
PYOPENCL = "pyopencl"
TO_THREAD = "to_thread"
ASYNCIO = "aclasync on asyncio"

Band = tuple[int, int]  # The least and the most bytes.
TINY: Band = (4, 4 * KIB)
SMALL: Band = (4 * GRID, 16 * KIB)
LARGE: Band = (16 * MIB, 32 * MIB)

Work = Callable[[int], Awaitable[Any]]  # It makes a call so many times.


@dataclass
class Options:
    seed: int
    rows: Sequence[str]
    with_asyncio: bool = True
    by_function: bool = False
    round_seconds: float = 0.015  # Each side makes enough calls to fill this much of a round.

    def wants(self, name: str) -> bool:
        return not self.rows or any(text in name for text in self.rows)

    def rng(self, name: str) -> np.random.Generator:
        """A row draws the same from a seed, whichever other rows are run."""
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])


@dataclass
class Pair:
    """The same contents on our side and on the peer's."""

    tensor: Tensor
    buffer: cl.Buffer


@dataclass
class Case:
    """Our form of a call, the peer's forms of it, and how to tell that they were right.

    ``expect`` gives the result of so many calls. That is the contents of ``target``, which is
    zeroed before each run, or else what the work returns, which may be on the device.
    """

    ours: Work
    peers: dict[str, Work]
    expect: Callable[[int], Any] | None = None
    target: Pair | None = None
    least_count: int = 1


@dataclass
class Bench:
    """What a case is set up with. Its draws are the same on both loops."""

    rig: Rig
    scope: Scope
    rng: np.random.Generator
    band: Band
    size: int = field(default=0, init=False)

    def items(self) -> int:
        """Draw a number of 4-byte items from the band, evenly on a logarithmic scale."""
        self.size = round(np.exp(self.rng.uniform(*np.log(self.band))) / 4)
        return self.size

    def values(self, shape: int | tuple[int, ...]) -> np.ndarray:
        return self.rng.integers(1, 100, shape, np.int32)

    async def pair(self, array: np.ndarray) -> Pair:
        return Pair(await self.scope.upload(array), self.rig.plain.buffer(array))

    async def data(self) -> tuple[np.ndarray, Pair]:
        """Draw a size and contents, and put them on the device for both sides."""
        array = self.values(self.items())
        return array, await self.pair(array)


@dataclass
class Entry:
    """A row, with the least speed against its peer that it must reach on each kind of device."""

    name: str
    set_up: Callable[[Bench], Awaitable[Case]]
    band: Band = SMALL
    on_gpu: float | None = None
    on_cpu: float | None = None
    most_microseconds_on_gpu: float | None = None  # This is for a row that has no peer.


def repeat(call: Callable[[], Any]) -> Work:
    """Make work of a plain call. The work returns the last result."""

    async def work(count: int) -> Any:
        for _ in range(count - 1):
            call()
        return call()

    return work


def repeat_async(call: Callable[[], Awaitable[Any]]) -> Work:
    """Make work of a call that is awaited each time. The work returns the last result."""

    async def work(count: int) -> Any:
        for _ in range(count - 1):
            await call()
        return await call()

    return work
