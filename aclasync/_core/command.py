"""A command: the record of one call on its way through the dispatcher. Pure data.

=========  ===========================================  ====================================
state      meaning                                      next
=========  ===========================================  ====================================
HELD       neither the driver nor a thread has it       any other
SUBMITTED  the driver has it                            DONE, FAILED
RUNNING    a thread has it, or it is an open map        DONE, FAILED, WITHDRAWN (untouched)
DONE       it took effect
FAILED     what it would have written is invalid
WITHDRAWN  it is as if it had never been called
=========  ===========================================  ====================================
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Final, TypeAlias

HELD: Final = 0
SUBMITTED: Final = 1
RUNNING: Final = 2
DONE: Final = 3  # this and all later states are final
FAILED: Final = 4
WITHDRAWN: Final = 5
STATE_NAMES: Final = ("held", "submitted", "running", "done", "failed", "withdrawn")

# How a command uses a range of bytes: bits, then their four combinations.
READS: Final = 1
WRITES: Final = 2
REPLACES: Final = 4
READ: Final = READS
UPDATE: Final = READS | WRITES
PATCH: Final = WRITES  # overwrites some of the range
REPLACE: Final = WRITES | REPLACES  # overwrites all of it

Use: TypeAlias = tuple[Any, int, int, int]  # storage, first byte, end, mode


class Failure:
    """An error, shared by the command that met it and by those that failed because of it."""

    __slots__ = ("error", "label", "origin", "traceback")

    def __init__(self, error: BaseException, label: str, origin: Any) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.label = label
        self.origin = origin  # the owner of the command that failed first

    def see(self, owner: Any) -> None:
        """Record that the error was raised to the user, through a command of ``owner``."""
        for ledger in (owner, self.origin):
            if ledger is not None:
                ledger.forget(self)


class Command:
    """One unit of work, with the bytes it uses and the resources it keeps open.

    What ``run`` is depends on ``lane``:

    - a driver lane: ``run(queue, events)`` enqueues the work and returns its event;
    - a crew: ``run()`` does the work on a thread;
    - ``None``: ``run(command)`` is called on the loop, and finishes, grants or reroutes it.

    A command whose ``run`` is ``None`` only keeps its place in the order.
    """

    __slots__ = (
        "after",
        "copy_out",
        "deps",
        "duration",
        "earlier",
        "error",
        "event",
        "failure",
        "followers",
        "heirs",
        "hold",
        "holds",
        "label",
        "lane",
        "must_run",
        "on_end",
        "owner",
        "prepare",
        "run",
        "serial",
        "signal",
        "state",
        "tries",
        "unsubmitted",
        "uses",
        "waiters",
        "waits_for_completion",
        "weight",
    )

    def __init__(
        self,
        label: str,
        run: Callable[..., Any] | None,
        lane: Any = None,
        uses: Sequence[Use] = (),
        holds: Collection[Any] = (),
        owner: Any = None,
        waits_for_completion: bool = True,
    ) -> None:
        self.label = label
        self.run = run
        self.lane = lane
        self.uses = uses
        self.holds = holds  # lifetimes, each once; none for aclasync's own errands
        self.owner = owner  # who reports a failure that nobody saw
        self.waits_for_completion = (
            waits_for_completion  # starts after its dependencies end, not once the driver has them
        )
        self.state = HELD
        self.serial = 0  # its place in the order of calls
        self.after: Sequence[Command] = ()  # from wait_for
        self.deps: list[Command] | set[Command] | None = None  # those that have not ended
        self.unsubmitted = 0  # how many of them the driver does not have
        self.followers: list[Command] | None = None
        # A hold lasts for as long as the user likes: a map, a borrow or a pyopencl event. This is
        # the command itself while it is one, and otherwise a hold that it was placed behind.
        self.hold: Command | None = None
        self.heirs: Sequence[Command] = ()  # what it followed, once it is a withdrawn writer
        self.waiters = 0  # tasks that would raise its error
        self.copy_out: Callable[[], None] | None = None  # the last part of a staged download
        self.on_end: Callable[[Command], None] | None = None  # called once, however it ends
        self.must_run = False  # never withdrawn, and runs even if a command in `after` failed
        # Called just before the enqueue. True if that may block, so that a thread must make it.
        self.prepare: Callable[[], bool] | None = None
        self.weight = 0  # the driver calls that it takes, beyond one
        self.tries = 0  # how often it was put off for lack of memory
        self.event: Any = None
        self.earlier: Any = ()  # the events before that one, if it takes several driver calls
        self.signal: Any = None  # wakes the tasks that wait for it
        self.error: BaseException | None = None
        self.failure: Failure | None = None
        self.duration: float | None = None

    def __repr__(self) -> str:
        return f"{self.label} ({STATE_NAMES[self.state]})"


# A use as the order sees it: the allocation's hazards, first byte, end, and whether it writes.
Claim: TypeAlias = tuple[Any, int, int, bool]


class Join(Command):
    """Stands for many earlier commands, so that each of their followers needs one edge.

    It is submitted once they all are, and done once they have all ended. With a ``claim``, its
    members are commands that conflict with that claim. With ``of_readers``, each of them reads
    all of the claim's bytes.
    """

    __slots__ = ("claim", "of_readers")

    def __init__(self, claim: Claim | None = None, *, of_readers: bool = False) -> None:
        super().__init__("many earlier commands", None, waits_for_completion=False)
        self.claim = claim
        self.of_readers = of_readers
