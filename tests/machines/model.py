"""The oracle: NumPy in call order, and the books of scopes, resources and memory.

It shares no code with the package, and compares every pair of commands where the package keeps
tables. All memory holds ``uint32``, and ranges count elements.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

READ, UPDATE, OVERWRITE, PATCH = "read", "update", "overwrite", "patch"
OPEN, ENDING, DRAINING, DOOMED, CLOSED = "open", "ending", "draining", "doomed", "closed"


@dataclass(eq=False, repr=False)
class Scope:
    """Waits for its reserve while it has no state. ENDING waits for children, DRAINING for work."""

    name: str
    parent: Scope | None
    reserved: int = 0
    lender: Scope | None = None  # out of whose reservation it waits for its own
    priority: int = 0
    state: str | None = None
    early: bool = False  # it ends by error or cancellation
    real: Any = None
    task: Any = None
    leave: Any = None  # the event that its block waits for
    error: Exception | None = None  # what its block raises
    queue: Any = None
    children: list[Scope] = field(default_factory=list)
    resources: list[Resource] = field(default_factory=list)  # until each has closed
    swept: list[int] = field(default_factory=list)  # serials, in the order of its teardown

    def __repr__(self):
        return f"<{self.name}: {self.state}>"

    def lineage(self):
        return [self, *self.parent.lineage()] if self.parent else [self]

    def family(self):
        return [self, *[scope for child in self.children for scope in child.family()]]

    def used(self):
        below = [max(child.reserved, child.used()) for child in self.children if child.state]
        return sum(below) + sum(resource.charged for resource in self.resources)

    def room(self):
        return sum(max(scope.reserved - scope.used(), 0) for scope in self.lineage())

    def sponsor(self):
        return next(scope for scope in self.lineage() if scope.reserved)


@dataclass(eq=False, repr=False)
class Resource:
    """A DOOMED one closes as soon as nothing holds it."""

    kind: str
    label: str
    real: Any
    scope: Scope
    serial: int
    state: str = OPEN
    retains: int = 0
    charged: int = 0
    reported: bool = False  # as a leak
    backing: Resource | None = None
    needs: list[Resource] = field(default_factory=list)  # A recording keeps these alive.
    function: Any = None  # This is what a recording was made of.
    memory: Memory | None = None
    is_imported: bool = False
    imported: Any = None  # the array that it shares
    kept: list = field(default_factory=list)  # arrays that showed its bytes

    def __repr__(self):
        return f"<{self.label}: {self.state}>"

    @property
    def usable(self):
        return self.state == OPEN and self.scope.state in (OPEN, ENDING)

    @property
    def parts(self):
        return [self, self.backing] if self.backing else [self]

    def move_to(self, heir):
        for scope in self.scope.lineage()[: -len(heir.lineage())]:
            scope.reserved = max(scope.reserved - self.charged, 0)
        self.scope.resources.remove(self)
        heir.resources.append(self)
        self.scope = heir


class Memory:
    """The contents of one allocation once every command called so far has run."""

    def __init__(self, initial, writer=None):
        self.writer = writer  # the scope whose call gave it these contents
        self.outlived = set()  # These scopes ended when no further call could use it.
        self._initial = initial.ravel().copy()
        self.reset()

    def reset(self):
        self.values = self._initial.copy()
        self.invalid = np.zeros(self.values.size, bool)


class Use:
    """How a command uses the elements at ``index``. For order and validity, gaps count too."""

    def __init__(self, resource, index, mode):
        self.resource, self.memory, self.index = resource, resource.memory, index
        self.lo, self.hi = (int(index.min()), int(index.max()) + 1) if index.size else (0, 0)
        self.span = slice(self.lo, self.hi)
        self.reads = mode in (READ, UPDATE)
        self.writes = mode != READ
        self.replaces = mode == OVERWRITE and index.size == self.hi - self.lo

    def outlives(self, scope):
        """Whether it is a write to something that is still there once ``scope`` has ended."""
        base = self.resource.parts[-1]
        return self.writes and self.index.size and (base.scope is not scope or base.is_imported)

    def overlaps(self, other, coarse=False):
        if self.memory is not other.memory or not (self.index.size and other.index.size):
            return False
        return coarse or (self.lo < other.hi and other.lo < self.hi)


@dataclass(eq=False, repr=False)
class Op:
    """A command. ``effect`` changes copies of the used elements, one array for each use."""

    name: str
    uses: list[Use]
    effect: Callable | None = None
    holds: set[Resource] = field(default_factory=set)
    after: list[Op] = field(default_factory=list)
    queue: Resource | None = None
    owner: Scope | None = None  # who reports its failure if nobody sees it
    caller: Scope | None = None  # whose queue it was called on, or who then owned its operand
    is_spoiler: bool = False  # it stands for a withdrawn write whose bytes become invalid
    broken: bool = False  # it fails of its own accord
    error: Exception | None = None  # with this error, if it is a host task
    may_stop: bool = False  # It is a replay that its scope's early end may cut short.
    stopped: bool = False
    scratch: int = 0  # the most temporary bytes that it may need
    event: Any = None
    task: Any = None
    release: Callable | None = None  # until this is called, it does not end once it has begun
    external: bool = False  # it does not even begin until then
    is_map: bool = False
    granted: bool = False  # the user has been given the map's array
    is_open: bool = False  # and has not given it back
    spared: bool = False  # a command that survives a teardown may need it
    inputs: list | None = None  # what it really saw
    # The forecast.
    doomed: bool = False  # it needs something that is invalid, and so never runs
    expected: list | None = None

    def __post_init__(self):
        self.holds |= {part for use in self.uses for part in use.resource.parts}
        self.holds |= {self.queue} if self.queue else set()

    def __repr__(self):
        uses = [f"{u.resource.label}[{u.lo}:{u.hi}]{'w' * u.writes}" for u in self.uses]
        return f"{self.name}({', '.join(uses)})"

    @property
    def fails(self):
        return self.doomed or self.broken

    @property
    def is_lasting(self):
        return any(use.outlives(self.queue.scope) for use in self.uses)

    def conflicts(self, earlier, coarse):
        return earlier in self.after or any(
            (ours.writes or theirs.writes) and ours.overlaps(theirs, coarse)
            for ours in self.uses
            for theirs in earlier.uses
        )

    def may_need(self, earlier):
        return earlier in self.after or any(
            theirs.writes and not ours.replaces and ours.overlaps(theirs)
            for ours in self.uses
            for theirs in earlier.uses
        )

    def reads_invalid(self):
        return any(use.reads and use.memory.invalid[use.span].any() for use in self.uses)

    def run(self):
        self.doomed = self.reads_invalid() or any(other.fails for other in self.after)
        self.expected = [use.memory.values[use.index] for use in self.uses]
        arrays = [array.copy() for array in self.expected]
        if self.effect is not None and not self.fails:
            self.effect(*arrays)
        for use, array, before in zip(self.uses, arrays, self.expected, strict=True):
            if use.writes and self.fails:
                use.memory.invalid[use.span] = True
            elif use.writes:
                changed = array != before  # another use may be of the same elements
                use.memory.values[use.index[changed]] = array[changed]
                use.memory.invalid[use.span] &= not use.replaces


class History:
    """Every command in call order, but for those that were withdrawn.

    With ``coarse``, a command waits for those that use any part of the same allocation.
    """

    def __init__(self, coarse):
        self.coarse = coarse
        self.ops = []
        self.pending = []

    def add(self, op):
        self.ops.append(op)
        self.pending.append(op)
        op.run()

    def withdraw(self, ops):
        for op in ops:
            self.ops.remove(op)
            self.pending.remove(op)
        self.replay(ops)

    def spoil(self, withdrawn):
        """Make invalid what these would have written, if their scope's other writes to it run."""
        claimed = set()
        for op in reversed(withdrawn):
            scope, uses = op.queue.scope, []
            for use in op.uses:
                base, claim = use.resource.parts[-1], (scope, use.memory, use.lo, use.hi)
                is_new = use.outlives(scope) and base.scope is not scope and claim not in claimed
                if is_new and self._has_written(scope, use.memory, withdrawn):
                    claimed.add(claim)
                    uses.append(Use(base, use.index, PATCH))
            if uses:
                spoiler = Op(f"spoiler of {op.name}", uses, broken=True, is_spoiler=True)
                self.ops.insert(self.ops.index(op), spoiler)
                self.pending.insert(self.pending.index(op), spoiler)

    def _has_written(self, scope, memory, withdrawn):
        def counts(writer):
            """A child's write does not, if no call could ever see the bytes once that had ended."""
            lineage = writer.lineage()
            return scope in lineage and memory.outlived.isdisjoint(lineage[: lineage.index(scope)])

        def is_by_scope(op):
            if op in withdrawn or op.is_spoiler or (op in held and not op.queue):
                return False
            return op.queue.scope is scope if op in held else counts(op.caller)

        held = self.held() | self.blockers()

        writers = [
            op
            for op in self.ops
            if any(use.memory is memory and use.writes and use.index.size for use in op.uses)
        ]
        is_maker = memory.writer is not None and counts(memory.writer)
        return is_maker or any(map(is_by_scope, writers))

    def replay(self, gone=()):
        for memory in {use.memory for op in (*self.ops, *gone) for use in op.uses}:
            memory.reset()
        for op in self.ops:
            op.run()

    def behind(self, blockers, among=None):
        """Return the pending commands that cannot start until one of ``blockers`` has ended."""
        found, ahead = set(), []
        for op in self.pending if among is None else among:
            if any(op.conflicts(earlier, self.coarse) for earlier in ahead):
                found.add(op)
            if op in found or op in blockers:
                ahead.append(op)
        return found

    def blockers(self):
        return {op for op in self.pending if op.release and (op.external or not op.doomed)}

    def held(self):
        """Return the commands that cannot start until the test releases something."""
        blockers = self.blockers()
        return self.behind(blockers) | {op for op in blockers if op.external}

    def behind_a_hold(self, among, *, surely):
        """Return the commands that wait for a map, a borrow or a user event."""
        holds = {op for op in among if (op.is_map or op.external) and (op.release or not surely)}
        return self.behind(holds, among) | {op for op in holds if op.external}

    def holding(self, *resources):
        return [op for op in self.pending if not op.holds.isdisjoint(resources)]

    def maps(self, *resources):
        return {op for op in self.holding(*resources) if op.is_open}

    def stuck(self, *resources):
        """Return the commands for which closing ``resources`` does not wait."""
        maps = self.maps(*resources)
        return maps | self.behind(maps)

    def reader_of(self, op, gone):
        """Return a command that is not among ``gone``, and that needs the result of ``op``."""
        fresh = {use.memory: np.zeros(use.memory.values.size, bool) for use in op.uses}
        for use in op.uses:
            fresh[use.memory][use.span] |= use.writes
        for later in self.ops[self.ops.index(op) + 1 :]:
            if later in gone:
                continue
            uses = [use for use in later.uses if use.memory in fresh]
            if op in later.after or any(u.reads and fresh[u.memory][u.span].any() for u in uses):
                return later
            for use in uses:
                fresh[use.memory][use.span] &= not use.replaces
        return None
