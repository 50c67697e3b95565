"""Who owns what: the books of a context, of its scopes and of their resources."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Protocol

from .budget import Account
from .command import Command, Kept, Point, Timeline, Waker
from .errors import ClosedError, LeakError
from .ledger import Failure, Ledger
from .lines import Line
from .states import CLOSED, DOOMED, OPEN, RESOURCE_CHANGES, RESOURCE_STATES
from .timelines import points_keeping
from .tracebacks import SeenFailures


class OpenAccess(Protocol):
    """A map or a borrow whose array a user has."""

    ticket: Command
    fixes_memory: bool  # A library has the driver's object, so the tensor cannot move.

    def revoke(self) -> object:
        """Take the array from the user."""


class Watch(weakref.ref[object]):
    """Refers to the object through which users reach a lifetime. All its views refer to that."""

    __slots__ = ("life",)
    life: Lifetime


class ContextState:
    """What all the scopes of one context count together."""

    def __init__(self) -> None:
        self.serial = 0  # This is the last number that was given to a scope or a resource,
        self.latest = 0  # and this the last that was given to a call.
        self.live = 0  # Users have made this many of the resources.
        self.scopes = 0  # This many are open below the context.
        self.streams = 0  # This many are open.
        self.active: dict[Timeline, None] = {}  # The driver has calls on these.
        self.maps: dict[Command, OpenAccess] = {}  # Users have these maps and borrows.
        self.spoiled: set[Kept] = set()  # These have invalid bytes.
        self.away: set[Kept] = set()  # These lack memory of their own on the device, for now.
        self.dropped: deque[Watch] = deque()  # Users cannot reach these. Any thread may add one.
        self.seen = SeenFailures()
        # Lifetimes that are closing together, with the account whose reservation ends with them.
        self.closing: dict[object, tuple[Collection[Lifetime], Account | None]] = {}

    @property
    def is_crowded(self) -> bool:
        """Whether other work may go on beside any one call."""
        return self.scopes > 1 or self.streams > 0


class ScopeState(Ledger):
    """What the runtime knows of a scope."""

    parent: ScopeState | None
    has_adopted = False
    last_release: Command | None = None  # It unpins a user's array, and must end first.
    adopted: list[Lifetime] | None = None  # A stream learns here what it handed up.

    def __init__(
        self, label: str, parent: ScopeState | None, account: Account, device: int
    ) -> None:
        Ledger.__init__(self, label, parent, account)
        self.context: ContextState = ContextState() if parent is None else parent.context
        self.device = device
        self.closing = False  # It takes no new resources.
        self.admits = True  # It takes no new child scopes once this is false.
        self.has_account = parent is not None and account is not parent.account
        self.queue: Lifetime | None = None  # This is its own.
        self.lives: dict[Lifetime, None] = {}  # They are in order of age, unless it has adopted.
        self.children: dict[ScopeState, None] = {}
        self.applicants: dict[Waker, None] = {}  # These wake the children that wait for memory.

    @property
    def status(self) -> str:
        return "closed" if self.closed else "closing" if self.closing else "open"

    def lineage(self) -> Iterator[ScopeState]:
        scope: ScopeState | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def forget(self, failure: Failure) -> None:
        super().forget(failure)
        self.context.seen.add(failure)

    def check(self) -> None:
        if self.closing:
            raise ClosedError(f"{self.label} has ended")

    def check_admits(self) -> None:
        if not self.admits:
            raise ClosedError(f"{self.label} has ended")


class Lifetime(Kept):
    """What all the views of one resource share. A subclass says in `dispose` what closing frees.

    ``origin`` is the line that made it. With none, it is aclasync's own, and is not counted.
    """

    owner: ScopeState
    needs: tuple[Lifetime, ...] = ()  # An image or a recording keeps these alive.
    reported = False  # It was named as a leak.
    callbacks: list[Callable[[], object]] | None = None
    retains: Sequence[Line] = ()  # This has the line of each.
    maps: Mapping[int, OpenAccess] = MappingProxyType({})  # These are listed by their array's id.
    # These keep it open: lifetimes that have it among their `needs`, and calls that are making one.
    dependents: set[object] | None = None

    def __init__(self, owner: ScopeState, kind: str, name: object, origin: Line | None) -> None:
        self.context = context = owner.context
        context.serial = self.serial = context.serial + 1
        self.born = context.latest  # It is younger than the calls up to this one.
        self._kind = kind
        self._name = name
        self.origin = origin
        self.owner = owner
        self.state = OPEN
        self.commands = {}
        self.lanes = ()
        self.charged = 0
        self.watch: Watch | None = None
        owner.lives[self] = None
        if origin:
            context.live += 1

    @property
    def label(self) -> str:
        if self._name is None:
            return f"{self._kind} #{self.serial}"
        return f"{self._kind} {self._name!r}"

    def name_after(self, other: Lifetime) -> None:
        """Have it called as another is, for which it stands in."""
        self._kind, self._name, self.serial = other._kind, other._name, other.serial

    def add_map(self, array: object, access: OpenAccess) -> None:
        if not isinstance(self.maps, dict):  # Most lifetimes never have any.
            self.maps = {}
        self.maps[id(array)] = access

    def remove_map(self, array: object) -> None:
        assert isinstance(self.maps, dict)
        del self.maps[id(array)]

    def points(self) -> list[Point]:
        """Return all the calls on it that the driver has."""
        return points_keeping(self, self.context.active, self.born)

    def last_points(self) -> Sequence[Point]:
        """Return enough of its `points` that the others end before them."""
        return list({point.place: point for point in reversed(self.points())}.values())

    @property
    def refcount(self) -> int:
        count = len(self.commands) + len(self.retains)
        if self in self.context.away:  # The command that moves it is no user's.
            count -= sum([not command.is_counted for command in self.commands])
        return count + sum([point.is_counted for point in self.points()])

    @property
    def status(self) -> str:
        """Its state as users see it."""
        return RESOURCE_STATES[self.state] if self.state in (OPEN, CLOSED) else "closing"

    def become(self, state: int) -> None:
        if state not in RESOURCE_CHANGES[self.state]:
            raise AssertionError(f"{self.label} is {self.status}: not {RESOURCE_STATES[state]}")
        self.state = state

    def doom(self) -> None:
        """Refuse new uses, and close it as soon as nothing keeps it."""
        if self.state < DOOMED:
            self.state = DOOMED
            self.watch = None
        self.settle()

    def close_soon(self) -> None:
        """Doom it, and let those who lack memory count on that."""
        self.doom()
        if self.charged or self in self.context.away:
            self.context.closing[self] = ((self,), None)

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
        """Whether one that is closing waits for nothing but calls."""
        if self.retains or not (self.dependents and self.state == DOOMED):
            return not self.retains
        # One whose scope is ending may still wait for any command of that scope.
        return all(
            isinstance(other, Lifetime) and other.state == DOOMED and other.will_close
            for other in self.dependents
        )

    def need(self, lives: tuple[Lifetime, ...]) -> None:
        """Keep those open until it closes."""
        self.needs = lives
        for life in lives:
            life.keep_for(self)

    def keep_for(self, dependent: object) -> None:
        """Stay open until `let_go` is called with the same."""
        self.dependents = self.dependents or set()
        self.dependents.add(dependent)

    def settle(self) -> None:
        if self.state != DOOMED or self.commands or self.retains or self.dependents:
            return
        points = self.last_points() if self.context.active else ()
        # Calls that users know nothing of keep it open only for as long as they need its memory.
        if not points or (
            self.close_behind(points) and not (points[0].is_counted or self.refcount)
        ):
            self.close()
            return
        for point in points:
            if point.closing is None:
                point.closing = [self]
            else:
                point.closing.append(self)

    def close_behind(self, points: Sequence[Point]) -> bool:
        """Give its memory to whoever will follow these, its last calls. Say whether it has."""
        return False

    def close(self) -> None:
        """Close one that is doomed, whatever keeps it."""
        context = self.context
        self.become(CLOSED)
        self.watch = None
        del self.owner.lives[self]
        if self.origin:
            context.live -= 1
        if context.closing:
            context.closing.pop(self, None)
        self.dispose()
        while self.callbacks:
            self.owner.call_back(self.callbacks.pop())
        for life in self.needs and reversed(self.needs):
            life.let_go(self)

    def let_go(self, dependent: object) -> None:
        """One of its dependents needs it no more."""
        assert self.dependents is not None
        self.dependents.remove(dependent)
        self.settle()
        if self.watch is not None and self.watch() is None:
            self.context.dropped.append(self.watch)

    def dispose(self) -> None:
        """Give back what it has of the context's."""

    def move_to(self, new_owner: ScopeState) -> None:
        del self.owner.lives[self]
        new_owner.lives[self], new_owner.has_adopted = None, True
        self.owner = new_owner

    def holders(self) -> list[str]:
        """Say what keeps it open, apart from calls that will end by themselves."""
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
