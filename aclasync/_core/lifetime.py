"""The owner, refcount and state of a resource, and the books of one that has bytes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from .command import Command
from .errors import LeakError
from .hazards import Hazards, InvalidRanges
from .scope_state import ScopeState
from .states import CLOSED, DOOMED, OPEN, RESOURCE_CHANGES, RESOURCE_STATES


class OpenAccess(Protocol):
    """A map or a borrow whose array a user has."""

    ticket: Command

    def revoke(self) -> object:
        """Take the array from the user."""


class Watch(weakref.ref[object]):
    """Refers to the object through which users reach a lifetime. All its views refer to that."""

    __slots__ = ("life",)
    life: Lifetime


class Lifetime:
    """What all the views of one resource share. A subclass says in `dispose` what closing frees.

    ``origin`` is the line that made it. With none, it is aclasync's own, and is not counted.
    """

    __slots__ = (
        "__weakref__",
        "callbacks",
        "census",
        "charged",
        "commands",
        "dependents",
        "label",
        "maps",
        "needs",
        "origin",
        "owner",
        "reported",
        "retains",
        "serial",
        "state",
        "used",
        "watch",
    )

    def __init__(self, owner: ScopeState, kind: str, name: object, origin: str) -> None:
        self.census = census = owner.census
        census.serial = self.serial = census.serial + 1
        self.label = f"{kind} #{self.serial}" if name is None else f"{kind} {name!r}"
        self.origin = origin
        self.owner = owner
        self.state = OPEN
        self.commands: dict[Command, None] = {}  # in call order
        self.used = 0  # the serial of its latest command
        self.retains: list[str] = []  # the line of each
        self.maps: dict[int, OpenAccess] = {}  # by the id of their array
        self.needs: tuple[Lifetime, ...] = ()  # An image or a recording keeps these alive.
        self.dependents = 0  # This many keep it alive so.
        self.charged = 0  # bytes of the memory limit
        self.reported = False  # as a leak
        self.callbacks: list[Callable[[], object]] | None = None
        self.watch: Watch | None = None
        owner.lives[self] = None
        census.live += bool(origin)

    @property
    def refcount(self) -> int:
        hidden = sum([command in self.commands for command in self.census.detached])
        return len(self.commands) - hidden + len(self.retains)

    @property
    def status(self) -> str:
        """Its state as users see it."""
        return RESOURCE_STATES[self.state] if self.state in (OPEN, CLOSED) else "closing"

    def become(self, state: int) -> None:
        if state not in RESOURCE_CHANGES[self.state]:
            raise AssertionError(f"{self.label} is {self.status}: not {RESOURCE_STATES[state]}")
        self.state = state

    def doom(self) -> None:
        """Refuse new uses, and close it as soon as nothing holds it."""
        if self.state < DOOMED:
            self.become(DOOMED)
        self.settle()

    def close_soon(self) -> None:
        """Doom it, and let those who lack memory count on that."""
        self.doom()
        if self.state != CLOSED:
            self.census.closing[self] = ((self,), None)

    @property
    def is_noticed(self) -> bool:
        """Whether a user who has dropped it could still tell that it is there."""
        return bool(self.retains or self.maps or self.callbacks or self.dependents)

    def close_unreachable(self) -> None:
        """Close it soon, unless a user can still tell that it is there."""
        if not (self.state or self.is_noticed):
            self.close_soon()

    @property
    def will_close(self) -> bool:
        """Whether one that is closing waits for nothing but commands."""
        return not (self.retains or (self.dependents and self.state == DOOMED))

    def settle(self) -> None:
        """Close it if it is doomed and nothing holds it."""
        if self.state == DOOMED and not (self.commands or self.retains or self.dependents):
            self.close()

    def close(self) -> None:
        """Close one that is doomed, whatever holds it."""
        self.become(CLOSED)
        self.retains.clear()
        self.watch = None
        del self.owner.lives[self]
        self.census.live -= bool(self.origin)
        self.census.closing.pop(self, None)
        self.census.spoiled.discard(self)
        self.dispose()
        while self.callbacks:
            self.owner.call_back(self.callbacks.pop())
        for life in reversed(self.needs):
            life.let_go()

    def let_go(self) -> None:
        """One of its dependents needs it no more."""
        self.dependents -= 1
        self.settle()
        if self.watch is not None and self.watch() is None:
            self.census.dropped.append(self.watch)

    def dispose(self) -> None:
        """Give back what it has of the context's."""

    def move_to(self, heir: ScopeState) -> None:
        del self.owner.lives[self]
        heir.lives[self], heir.has_adopted = None, True
        self.owner = heir

    def holders(self) -> list[str]:
        """Say what keeps it open, apart from commands that will end by themselves."""
        holders = [access.ticket.label for access in self.maps.values()]
        if self.retains:
            more = f" and {len(self.retains) - 1} more" if self.retains[1:] else ""
            holders.append(f"retain() at {self.retains[-1]}{more}")
        return holders

    def leak(self) -> LeakError:
        self.reported = True
        holders = self.holders() or [f"{command.label}, which is held" for command in self.commands]
        return LeakError(
            f"{self.label}, made at {self.origin}, had to close while it was still held by "
            f"{'; '.join(holders[:5])}. Call release() or unmap() first, or adopt() it into a "
            "scope that lasts longer"
        )


class Allocation(Lifetime):
    """A lifetime that has bytes, with what the order knows of them."""

    __slots__ = ("hazards", "invalid", "is_imported", "is_written_by_owner", "writer")

    def __init__(
        self, owner: ScopeState, kind: str, name: object, origin: str, hazards: Hazards
    ) -> None:
        Lifetime.__init__(self, owner, kind, name, origin)
        self.hazards = hazards
        self.invalid = InvalidRanges()
        self.is_imported = False
        self.writer: ScopeState | None = None  # This scope's write to it ran last.
        self.is_written_by_owner = False  # Other scopes keep their own account of that.

    def move_to(self, heir: ScopeState) -> None:
        former, was_written, self.is_written_by_owner = self.owner, self.is_written_by_owner, False
        super().move_to(heir)
        if was_written:
            former.note_write(self)
