"""Chooses the tensors that leave the device to make room for a request."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Final

from .._core.budget import Account
from .._core.command import Command
from .._core.errors import OutOfMemoryError
from .._core.states import DOOMED, HELD
from .._engine.steps import DeviceStep, ThreadStep
from .line import Line
from .requests import Request
from .spill import Spiller
from .storage import Storage

COMMANDS: Final = "commands"  # This is the group of all that commands wait for.

_SHORT_RANKING = 64  # A longer ranking is kept, and used up before a new one is made.


class Evictor:
    """Each way says whether it will free so many bytes, now or once running calls have ended."""

    def __init__(self, spiller: Spiller, line: Line) -> None:
        self.resident: dict[Storage, None] = {}  # These could spill, if there is a limit.
        self.roomy: dict[Storage, None] = {}  # These have slack.
        self.waiting: dict[Command, Request] = {}  # These stand in line.
        self.admitted: dict[Command, None] = {}  # All their tensors are here or on their way.
        self.gone: list[Storage] = []  # These were sent away, for the caller to deal with.
        self._spiller = spiller
        self._line = line
        self._ranking: deque[tuple[Storage, int]] = deque()

    def spill(self, request: Request, missing: int, *, later_than: int = 0) -> bool:
        """Spill within the limit, but no tensor that a command needs before ``later_than``."""
        if not self._spiller.limit:
            return False

        def may_go(storage: Storage) -> bool:
            is_needed = storage.commands and next(iter(storage.commands)).serial < later_than
            # The host would have a mapped one twice, and no borrow can fetch an image for `cl_mem`.
            has_open_image = storage.images and not all(i.state for i in storage.images.values())
            return not (is_needed or storage.maps or has_open_image)

        return self._free(request, missing, filter(may_go, self._ranked()), True)

    def _ranked(self) -> Iterator[Storage]:
        """Yield each tensor once, in the order in which they should go."""
        seen = set()
        while self._ranking:
            storage, used = self._ranking.popleft()
            if storage.used == used:
                seen.add(storage)
                yield storage
        ranking = sorted(self.resident, key=_reluctance)
        if len(ranking) > _SHORT_RANKING:
            self._ranking += [(storage, storage.used) for storage in ranking]
        yield from filterfalse(seen.__contains__, ranking)

    def set_aside(self, request: Request, missing: int, storages: Iterable[Storage]) -> bool:
        """Spill the first of those, whatever the limit says."""
        return _images_last(request, storages, partial(self._free, request, missing, counts=False))

    def shed_slack(self, request: Request, missing: int) -> bool:
        """Set tensors with slack aside. The request's own may go too, since they come back."""
        ranking = sorted(self.roomy, key=_slack, reverse=True)
        missing -= sum(map(_slack, self._spiller.leaving))
        evict = partial(self._evict, request, missing, gain=_slack, counts=False)
        return _images_last(request, ranking, evict)

    def _free(
        self, request: Request, missing: int, storages: Iterable[Storage], counts: bool
    ) -> bool:
        account, keeps = request.account, request.keeps
        missing -= sum([s.charged for s in self._spiller.leaving if _makes_room(s, account)])
        others = (s for s in storages if s not in keeps and _makes_room(s, account))
        return self._evict(request, missing, others, lambda s: s.charged, counts=counts)

    def _evict(
        self,
        request: Request,
        missing: int,
        storages: Iterable[Storage],
        gain: Callable[[Storage], int],
        *,
        counts: bool,
    ) -> bool:
        """Move out the first that are idle, if they and the busy ones come to enough."""
        spiller = self._spiller
        room = spiller.limit - spiller.spilled if counts else math.inf
        chosen: dict[Storage, None] = {}
        later = 0
        for storage in storages if missing > 0 else ():
            if storage in chosen or not self._can_move(storage):
                continue
            if storage.charged > room or self._is_busy(storage, request.command):
                later += gain(storage) * (storage.charged <= room or bool(spiller.moves))
                continue
            chosen[storage], room, missing = None, room - storage.charged, missing - gain(storage)
            if missing <= 0:
                break
        if missing > max(min(later, room + sum(s.charged for s in spiller.returning)), 0):
            return False
        return self._send_away(request, chosen, counts=counts)

    def _send_away(self, request: Request, chosen: Iterable[Storage], *, counts: bool) -> bool:
        """The request claims their room, with that of those which are leaving already."""
        spiller = self._spiller
        if spiller.failure is not None:
            request.error, spiller.failure = spiller.failure, None
            return False
        try:
            for storage in chosen:
                spiller.send_away(storage, counts=counts)
                self.gone.append(storage)
        except OutOfMemoryError as error:  # The host has no memory either.
            request.error = error.with_traceback(None)
        request.has_claim = True
        return request.error is None

    def _can_move(self, storage: Storage) -> bool:
        """Whether it could move now, or once its running commands have ended."""
        if is_fixed(storage):
            return False
        if storage.state == DOOMED and not (storage.commands or storage.dependents):
            return False
        return (absence := self._spiller.absences.get(storage)) is None or not absence.is_leaving

    def _is_busy(self, storage: Storage, asker: Command | None) -> bool:
        if storage in self._spiller.absences or storage.points_on_memory():
            return True
        first = self._line.first(COMMANDS)
        return any(
            command in self.admitted
            or self.has_started(command)
            or (first is not None and command is first.command is not asker)
            for command in storage.commands
            # These work on arrays of the host's.
            if not (command in storage.context.maps or (command.step and command.step.has_let_go))
        )

    def has_started(self, command: Command) -> bool:
        """Whether it may have looked up its memory."""
        has_step = isinstance(command.step, (DeviceStep, ThreadStep))
        return command.state != HELD or (has_step and command not in self.waiting)


def is_fixed(storage: Storage) -> bool:
    """Whether it has no block to leave, or others have a driver object over its memory."""
    if storage.block is None or storage.is_exported:
        return True
    return any(access.fixes_memory for access in storage.maps.values())


def _images_last(
    request: Request, storages: Iterable[Storage], evict: Callable[[Iterable[Storage]], bool]
) -> bool:
    """They go only if tensors are not enough, since their driver objects must be made again."""
    everything = list(storages)
    tensors = [storage for storage in everything if not storage.images]
    images = [storage for storage in everything if storage.images]
    return evict(tensors) or (bool(images) and request.error is None and evict(tensors + images))


def _slack(storage: Storage) -> int:
    return storage.capacity - storage.charged


def _reluctance(storage: Storage) -> tuple[bool, int]:
    """Idle tensors go first, the least lately used; then those whose next use is the latest."""
    if storage.commands:
        return True, -next(iter(storage.commands)).serial
    return False, storage.used


def _makes_room(storage: Storage, account: Account) -> bool:
    """Whether its memory could serve ``account``, and is not reserved for another."""
    if storage.block is None:
        return False
    return (lender := storage.block.account.lender()).parent is None or lender in account.lineage()
