"""The records of calls, and of what they use. They refer to each other, and so stand together.

An *action* says what to do. Once the driver has it, it is a *point* on a lane. One that cannot go
to the driver at once, or that is work for the host, is a *command* until it has gone or ended.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Final, Protocol, TypeAlias
from weakref import WeakSet

from .budget import Account
from .invalid import InvalidRanges
from .ledger import Failure, Ledger
from .states import COMMAND_CHANGES, COMMAND_STATES, HELD

# How an action uses a range of bytes: three bits, and then their combinations.
READS: Final = 1
WRITES: Final = 2
REPLACES: Final = 4
MOVE: Final = 0  # It takes a tensor off the device or back, while no other call can use that.
READ: Final = READS
UPDATE: Final = READS | WRITES
PATCH: Final = WRITES  # It overwrites some of the range.
REPLACE: Final = WRITES | REPLACES  # It overwrites all of the range.

Use: TypeAlias = "tuple[Allocation, int, int, int]"  # with its first byte, its end and its mode


class Completion(Protocol):
    """How to learn that submitted work has ended, such as a driver's event."""

    def is_done(self) -> bool:
        """Free. Raises if the work failed."""

    def times(self) -> tuple[int, int, int]:
        """Free. When profiled work was enqueued, began and ended, in nanoseconds; else zeros."""


class Waker(Protocol):
    """Wakes the tasks that wait for something."""

    def wake(self) -> None: ...


class Place:
    """Where calls run: a lane, or a group of threads."""

    def __init__(self, name: str) -> None:
        self.name = name


class Timeline(Place):
    """The calls that one driver queue has, in their order. They are known to end in that order."""

    def __init__(self, name: str, *, out_of_order: bool = False) -> None:
        super().__init__(name)
        self.out_of_order = out_of_order  # The driver does not keep their order by itself.
        self.calls: list[Point] = []


class Kept:
    """Something that stays open while calls use it. This is the base of `Lifetime`."""

    owner: Ledger
    state: int
    commands: dict[Command, None]  # These use it, in call order. Its points are not listed.
    lanes: Sequence[Timeline]  # Points that use it, or are on it as a queue, are on these.
    charged: int  # It has this many bytes of the memory limit.

    @property
    def label(self) -> str:
        raise NotImplementedError

    def settle(self) -> None:
        """Close it if it is doomed and nothing keeps it."""


class Allocation(Kept):
    """Something that has bytes, with what the order knows of them."""

    nbytes: int
    # If this is a lane, a call on that lane may use the bytes with no further thought: no command
    # waits for them, they are valid and on the device, and no other lane has a call on them.
    lane: Timeline | None
    used: int  # No point that uses it has a higher number,
    written: int  # and none that writes it a higher one than this.
    earlier: Sequence[Point]  # These use the tensor that had its memory before.
    writer: Ledger | None  # This scope's write to it was the last to begin.
    is_coarse = False  # Every use counts as one of all its bytes.
    is_imported = False
    invalid = InvalidRanges()  # It gets ranges of its own once some bytes are invalid.
    unwritten: object = None  # With check=True, these bytes mean nothing yet.
    is_written_by_owner = False  # Other scopes keep their own account of that.

    def span(self, lo: int, hi: int) -> tuple[int, int]:
        """Return the bytes that count for a use of these."""
        return (0, self.nbytes) if self.is_coarse and lo < hi else (lo, hi)

    def note_write(self, scope: Ledger) -> None:
        self.writer = scope
        if scope is self.owner:
            self.is_written_by_owner = True
        else:
            scope.written = scope.written or WeakSet()
            scope.written.add(self)

    def was_written_by(self, scope: Ledger) -> bool:
        if scope is self.owner and self.is_written_by_owner:
            return True
        return scope.written is not None and self in scope.written


class Step:
    """The work that a call does once its turn has come, with what it borrows for that."""

    has_let_go = False  # Its tensors may move, though its command has started.

    def let_go(self, command: Command) -> None:
        """Its tensors have long been in the way. Let go of them, if it can do without them."""

    def complete(self) -> None:
        """Do what is left once the work has succeeded. What this raises fails the command."""

    def release(self) -> None:
        """Give back what was borrowed, however the command has ended."""


class Action:
    """What to do, with the bytes that it uses and all that it keeps open, which includes those.

    It names allocations rather than buffers, so it can be done wherever its memory is by then.
    This base only keeps a place in the order.
    """

    uses: Sequence[Use] = ()
    works_on_host = False  # It can use the host's copy of a tensor that is spilled.
    is_hidden = False  # It keeps users' resources open, but they know nothing of it.
    stands_for_after = False  # It fails with the very error of a call that it is placed after.
    item: Account | None = None  # It serves this item of a stream, which has no scope.

    def __init__(self, label: str, uses: Sequence[Use] = (), keeps: Sequence[Kept] = ()) -> None:
        self._label = label
        self.uses = uses
        self._keeps = keeps

    # Frequent actions make these two only when they are asked, which the usual call never does.

    @property
    def label(self) -> str:
        return self._label

    @property
    def keeps(self) -> Sequence[Kept]:
        return self._keeps

    @property
    def flow(self) -> object:
        """With check=True, this says where its data goes, if it does more than write its uses."""
        return None

    def begin(self) -> Step | None:
        """On the loop, return the step that does it, or ``None`` if it needs none."""
        return None


NOTHING: Final = Action("nothing")


class Point:
    """A call that the driver has: a lane and a number. Later it has the call's outcome.

    Numbers rise through a whole context. The usual call sets only the first six attributes.
    """

    action: Action
    place: Place | None
    number: int
    owner: Ledger | None  # It reports a failure that nobody saw.
    queue: Kept | None
    state: int

    event: Completion | None = None  # This is the last of its own, or else a marker just behind it.
    closing: list[Kept] | None = None  # These wait for it before they close.
    waiters = 0  # This many tasks would raise its error.
    error: BaseException | None = None
    failure: Failure | None = None
    duration: float | None = None

    # Unless it `is_watched`, it has none of the following, and its end only changes its state.
    is_watched = False
    step: Step | None = None
    signal: Waker | None = None
    followers: list[Command] | None = None
    withdrawn_followers = 0  # This many of those are only listed still.
    after: Collection[Point] = ()  # These come from `wait_for`.
    must_run = False  # It is never withdrawn, and it runs even if one in `after` has failed.

    # An obstacle lasts for as long as the user likes: a map, a borrow or a pyopencl event. This is
    # the command itself while it is one, and otherwise an obstacle that it was placed behind.
    obstacle: Command | None = None

    @property
    def label(self) -> str:
        return self.action.label

    @property
    def is_counted(self) -> bool:
        """Whether users know that it is pending, as they do not of a small write that returned."""
        return self.queue is not None or self.waiters > 0

    @property
    def serial(self) -> int:
        """Its place in call order."""
        return self.number

    def become(self, state: int) -> None:
        if state not in COMMAND_CHANGES[self.state]:
            raise AssertionError(f"{self!r} cannot become {COMMAND_STATES[state]}")
        self.state = state

    def __repr__(self) -> str:
        return f"{self.label} ({COMMAND_STATES[self.state]})"


class Command(Point):
    """A call that is held or runs on the host, with its edges to the other such calls.

    One with no owner, queue or kept resources is aclasync's own. When a command has ended it lets
    go of its action and its step, so that an event which a user keeps holds no arrays.
    """

    label = ""
    serial = 0
    number = 0
    is_counted = True
    is_watched = True
    deps: list[Point] | set[Point] | None = None  # It waits for these.
    predecessors: Sequence[Command] = ()  # A withdrawn writer leaves its dependencies here.
    culprit: Command | None = None  # `behind_obstacles` last found it to wait for this obstacle.
    priority = 0
    has_priority = False  # Otherwise it is given one as it is placed.
    waits_for_backlog = False
    has_had_turn = False
    refusals = 0  # The driver has had no memory for it this often.

    def __init__(
        self,
        action: Action,
        owner: Ledger | None = None,
        queue: Kept | None = None,
        lane: Place | None = None,
    ) -> None:
        self.action = action
        self.label = action.label
        self.owner = owner
        self.queue = queue
        self.place = lane
        self.state = HELD
        # A command for a lane may start once the driver has all that it follows, since the driver
        # keeps the order from there. Any other must wait until those have ended.
        self.goes_behind = lane is not None


# A use as the graph sees it: the allocation, first byte, end, and whether it writes.
Claim: TypeAlias = tuple[Allocation, int, int, bool]

_JOIN = Action("many earlier commands")


class Join(Command):
    """Stands for many earlier commands, so that each of their followers needs one edge.

    It is done once none of them is held or running. With a ``claim``, its members are commands
    that conflict with that claim. With ``of_readers``, each of them reads all of the claim's bytes.
    """

    def __init__(self, claim: Claim | None = None, *, of_readers: bool = False) -> None:
        super().__init__(_JOIN)
        self.claim = claim
        self.of_readers = of_readers
