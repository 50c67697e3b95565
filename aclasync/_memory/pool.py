"""The blocks of device memory: which are in use, and which are kept for reuse.

A block may serve a smaller tensor. What that leaves unused is its *slack*. A block comes back as
soon as the driver has all the calls on it, and is *busy* until they have ended.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Final

from .._backend.protocol import Backend, Memory
from .._core.budget import Account
from .._core.by_size import BySize
from .._core.command import Place, Point
from .._core.states import DONE
from .._core.types import KIB
from .._engine.trace import Trace
from .releases import Releaser

_MAX_BLOCKS = 4096  # The pool keeps no more than these.
_TRIFLE = 256 * KIB  # Up to this total, it is not worth a release to keep the pool small.
_ROOMIEST = 16  # Rather than crowd the pool, a tensor takes a block of up to this times its size.

NO_MEMORY: Final = Memory()  # It stands wherever there is no memory yet, or none any more.


class Block:
    """One allocation of ``capacity`` bytes, of which ``nbytes`` are in use.

    An image has a ``key``, and can stand in only for those with the same.
    """

    __slots__ = ("account", "capacity", "key", "leases", "memory", "nbytes", "points", "since")

    def __init__(self, key: Hashable, capacity: int, account: Account) -> None:
        self.key = key
        self.capacity = self.nbytes = capacity
        self.account = account  # It is charged while the block is in use.
        self.memory = NO_MEMORY
        self.leases: set[object] = set()  # While it has any, a user can still reach its bytes.
        self.points: Sequence[Point] = ()  # Its next user must follow these.
        self.since = 0.0

    def never_reuse(self) -> None:
        """A library has its driver object, and nobody can tell when its work on that ends."""
        self.leases.add(None)


class Pool:
    """The device memory of one context. `Room` decides who gets it."""

    def __init__(
        self, backend: Backend, root: Account, releaser: Releaser, trace: Trace | None
    ) -> None:
        self.root = root
        self.in_use = 0  # as asked for
        self.slack = 0
        self.pooled = 0
        self.busy = 0
        self.peak = 0
        self._most_in_use = 0
        self._backend = backend
        self._releaser = releaser
        self._trace = trace
        self._cap = min(device.memory for device in backend.devices) // 4
        self._buffers: BySize[Block] = BySize()
        self._images: dict[Hashable, dict[Block, None]] = {}
        self._by_age: OrderedDict[Block, None] = OrderedDict()  # It has no busy ones.
        # Busy blocks are listed by their lane, unless they have several, and by their last size.
        self._busy: dict[tuple[Place | None, int], deque[Block]] = {}

    @property
    def total(self) -> int:
        """All the memory that the driver has given and not yet got back."""
        releaser = self._releaser
        unused = self.pooled + self.busy + releaser.waiting + releaser.releasing
        return self.in_use + self.slack + unused

    @property
    def is_releasing(self) -> bool:
        return self._releaser.releasing > 0

    def has_busy_blocks(self) -> bool:
        self._sweep()
        return self.busy > 0

    def shortfall(self, nbytes: int) -> int:
        """Return by how much slack would keep ``nbytes`` from fitting, even with an empty pool."""
        return self.in_use + self.slack + nbytes - self.root.reserved

    def roomiest(self, nbytes: int) -> int:
        """Return the largest block that ``nbytes`` may have. Near the limit, blocks are exact."""
        held, limit = self.in_use + self.slack + nbytes, self.root.reserved
        if 2 * held > limit:
            return nbytes
        is_crowded = 2 * (held + self.pooled) > 3 * self._most_in_use
        extra = (
            min((_ROOMIEST - 1) * nbytes, 7 * self._most_in_use // 4 - held) if is_crowded else 0
        )
        return nbytes + min(max(extra, nbytes), limit - held)

    def has(self, nbytes: int) -> bool:
        return self._buffers.smallest(nbytes, self.roomiest(nbytes)) is not None

    def reuse(self, nbytes: int, account: Account, lane: Place | None) -> Block | None:
        """Return a buffer that the pool has, if there is room for it. This calls nothing outside.

        It may be busy on ``lane``, which is for a user whose first call will be there too.
        """
        if account.room() < nbytes:
            return None
        alike = self._buffers.alike.get(nbytes)
        busy = None if alike or lane is None else self._busy.get((lane, nbytes))
        if busy and (busy[0].capacity == nbytes or busy[0].capacity <= self.roomiest(nbytes)):
            block = busy.popleft()
            self.busy -= block.capacity
        elif alike or (alike := self._buffers.smallest(nbytes, self.roomiest(nbytes))):
            block = alike.popitem()[0]
            del self._by_age[block]
            self.pooled -= block.capacity
        else:
            return None
        block.account = account
        block.nbytes = nbytes
        self.slack += block.capacity - nbytes
        self._count(account, nbytes)
        return block

    def take(
        self,
        sizes: Sequence[int],
        account: Account,
        key: Hashable,
        lane: Place | None,
        is_exact: bool,
    ) -> list[Block]:
        """Return a block for each size, or none if there is no room for them all now.

        They are buffers, unless there is a ``key``. Then a new block has no memory yet.
        """
        nbytes = sum(sizes)
        if account.room() < nbytes:
            return []
        self._sweep()
        if lane is not None and len(sizes) == 1 and (block := self.reuse(nbytes, account, lane)):
            return [block]
        blocks, new = [], 0
        for size in sizes:
            most = size if is_exact or len(sizes) > 1 else self.roomiest(size)
            if (block := self._free_block(size, most, key)) is None:
                block = Block(key, self._capacity_for(size, most if key is None else size), account)
                new += block.capacity
            block.account, block.nbytes = account, size
            blocks.append(block)
        capacity = sum([block.capacity for block in blocks])
        try:
            if new and not self._create(blocks, nbytes, capacity):
                self._put_back(blocks)
                return []
        except BaseException:
            self._put_back(blocks)
            raise
        self.slack += capacity - nbytes
        self._count(account, nbytes)
        return blocks

    def _count(self, account: Account, nbytes: int) -> None:
        account.charge(nbytes)
        self.in_use += nbytes
        if self.in_use + self.busy > self._most_in_use:
            self._most_in_use = self.in_use + self.busy
        if self._trace is not None:
            self.sample()

    def _sweep(self) -> None:
        """Put the busy blocks whose calls have ended among the others."""
        for key, blocks in tuple(self._busy.items()):
            while blocks and all([point.state >= DONE for point in blocks[0].points]):  # noqa: C419
                block = blocks.popleft()
                self.busy -= block.capacity
                block.points = ()
                self._keep(block)
            if not blocks:
                del self._busy[key]

    def _free_block(self, nbytes: int, most: int, key: Hashable) -> Block | None:
        alike = self._buffers.smallest(nbytes, most) if key is None else self._images.get(key)
        if not alike:
            return None
        self._unpool(block := next(reversed(alike)))
        return block

    def _capacity_for(self, nbytes: int, most: int) -> int:
        """A free block that is a little too small shows that sizes vary, so round this one up."""
        if self._buffers.smallest(nbytes // 2 + 1, nbytes) is None:
            return nbytes
        return min(nbytes + -nbytes % max(1 << nbytes.bit_length() >> 4, 1), most)

    def _create(self, blocks: Sequence[Block], nbytes: int, capacity: int) -> bool:
        """Give new buffers their memory, unless other memory must go back to the driver first.

        That is so at the limit, and at twice the most that was ever in use.
        """
        releaser, needed = self._releaser, self.in_use + self.slack + self.busy + capacity
        twice = max(2 * self._most_in_use, 2 * (self.in_use + self.busy + nbytes), _TRIFLE)
        twice += releaser.waiting  # These go back soon in any case.
        total, most = self.total + capacity, self.root.reserved
        if needed <= twice < min(total, most):
            most = max(twice * 7 // 8, needed)  # The next few then need no release of their own.
        if total > most:
            self._evict(total - most - releaser.releasing - releaser.waiting)
            releaser.release_now()
            return False
        for block in blocks:
            if block.memory is NO_MEMORY and block.key is None:
                block.memory = self._backend.create_buffer(block.capacity)
        self.peak = max(self.peak, total)
        return True

    def give(self, block: Block, points: Sequence[Point] = ()) -> None:
        """Take a block back, on which no call is pending but those that end with ``points``."""
        nbytes, capacity = block.nbytes, block.capacity
        self.in_use -= nbytes
        self.slack -= capacity - nbytes
        block.account.charge(-nbytes)
        block.points = points
        if block.memory is NO_MEMORY or self._releaser.is_closed:
            pass
        elif points:
            can_be_followed = len(points) == 1 and not block.leases and block.key is None
            key = (points[0].place if can_be_followed else None, nbytes)
            if (alike := self._busy.get(key)) is None:
                alike = self._busy[key] = deque()
                self._releaser.trim_later(self)
            alike.append(block)
            self.busy += capacity
        else:
            self._keep(block)
        if self._trace is not None:
            self.sample()

    def _keep(self, block: Block) -> None:
        if block.leases:
            self._releaser.discard(block.memory, block.capacity)
            return
        block.since = perf_counter()
        block.account = self.root
        if block.key is None:
            self._buffers.add(block, block.capacity)
        else:
            self._images.setdefault(block.key, {})[block] = None
        self._by_age[block] = None
        self.pooled += block.capacity
        if self not in self._releaser.caches:
            self._releaser.trim_later(self)
        if self.pooled > self._cap or len(self._by_age) > _MAX_BLOCKS:
            self._evict(max(self.pooled - self._cap, 1))

    def give_way(self) -> bool:
        """Give all unused memory back to the driver; say whether any is on its way."""
        self._sweep()
        self._evict(self.pooled)
        self._releaser.release_now()
        return self.is_releasing or self.busy > 0

    def trim(self, cutoff: float) -> bool:
        self._sweep()
        self._evict(0, cutoff)
        return bool(self._by_age or self._busy)

    def _put_back(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if block.memory is not NO_MEMORY:
                self._keep(block)

    def _unpool(self, block: Block) -> None:
        del self._by_age[block]
        self.pooled -= block.capacity
        if block.key is None:
            self._buffers.discard(block, block.capacity)
        else:
            del self._images[block.key][block]
            if not self._images[block.key]:
                del self._images[block.key]

    def _evict(self, nbytes: int, cutoff: float = 0.0) -> None:
        """Discard the oldest blocks: ``nbytes`` of them, and all that are older than ``cutoff``."""
        victims = []
        for block in self._by_age:
            if nbytes <= 0 and block.since > cutoff:
                break
            victims.append(block)
            nbytes -= block.capacity
        for block in victims:
            self._unpool(block)
        for block in victims:
            self._releaser.discard(block.memory, block.capacity)

    def close(self) -> None:
        """Forget everything: the back end releases it as it closes."""
        self._buffers = BySize()
        self._images.clear()
        self._by_age.clear()
        self._busy.clear()
        self.pooled = self.busy = 0
        self.sample()

    def sample(self) -> None:
        if self._trace is not None:
            self._trace.memory(self.in_use, self.total - self.in_use)
