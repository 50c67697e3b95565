"""Questions about the graph of pending commands.

Each looks only at the commands that it concerns, never at all that are pending.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from .action import WRITES
from .command import Claim, Command, Join
from .states import DONE


def claims(command: Command) -> list[Claim]:
    """Return the bytes by which a command conflicts with others."""
    if isinstance(command, Join):
        return [] if command.claim is None else [command.claim]
    found = []
    for allocation, lo, hi, mode in command.action.uses:
        lo, hi = allocation.hazards.span(lo, hi)
        found.append((allocation.hazards, lo, hi, bool(mode & WRITES)))
    return found


def _clashes(ours: Collection[Claim], other: Command) -> Iterator[tuple[Claim, Claim]]:
    for theirs in claims(other):
        for claim in ours:
            overlaps = claim[0] is theirs[0] and max(claim[1], theirs[1]) < min(claim[2], theirs[2])
            if overlaps and (claim[3] or theirs[3]):
                yield claim, theirs


def stand_ins(withdrawn: Command) -> list[Command]:
    """Return the pending commands that a withdrawn writer followed, through other such ones."""
    seen = set(withdrawn.heirs)
    stack, pending = list(withdrawn.heirs), []
    while stack:
        other = stack.pop()
        if other.state < DONE:
            pending.append(other)
        else:
            stack += [heir for heir in other.heirs if heir not in seen]
            seen.update(other.heirs)
    withdrawn.heirs = pending  # The next to ask need not walk the same chain.
    return pending


def conflicting(command: Command, earlier: Iterable[Command]) -> list[Command]:
    """Return those of ``earlier``, or of their members, with which ``command`` conflicts."""
    ours = [] if isinstance(command, Join) and command.of_readers else claims(command)
    found, stack = [], list(earlier)
    while stack:
        other = stack.pop()
        if other.state >= DONE or not (clashes := list(_clashes(ours, other))):
            continue
        if not isinstance(other, Join):
            found.append(other)
        elif other.of_readers:
            found += [other] * any(claim[3] for claim, _ in clashes)
        elif any(c[1] <= lo and hi <= c[2] and c[3] >= mixed for c, (_, lo, hi, mixed) in clashes):
            found.append(other)
        else:
            stack += other.deps or ()
    return found


def still_ahead(command: Command, found: list[Command]) -> list[Command]:
    """Return those of ``found`` that are pending, with the stand-ins of withdrawn writers."""
    ahead = []
    for other in found:
        if other.state < DONE:
            if other is not command:
                ahead.append(other)
        elif other.heirs:
            ahead += conflicting(command, stand_ins(other))
    return ahead


def behind_holds(
    commands: Iterable[Command], counts: Callable[[Command], bool]
) -> dict[Command, Command]:
    """Return those of ``commands`` that are, or wait for, a hold that ``counts``, each with one."""
    asked = {command: None for command in commands if command.hold is not None}
    followers: dict[Command, list[Command]] = {command: [] for command in asked}
    culprits: dict[Command, Command] = {}
    stack, met_a_hold = list(asked), False
    while stack:
        command = stack.pop()
        hold, known = command.hold, command.culprit
        if known is not None and known.hold is known and counts(known):
            culprits[command], met_a_hold = known, True
            continue
        if hold is not None and hold.hold is hold:
            met_a_hold = True
            if (hold is command or any(_clashes(claims(command), hold))) and counts(hold):
                culprits[command] = hold
                continue
        for other in command.deps or ():
            if other.hold is not None:
                if other not in followers:
                    followers[other] = []
                    stack.append(other)
                followers[other].append(command)
    if not met_a_hold:  # They never will, since every new hold comes after them.
        for command in followers:
            command.hold = None
    stack = list(culprits)
    while stack:
        command = stack.pop()
        command.culprit = culprits[command]
        for follower in followers[command]:
            if follower not in culprits:
                culprits[follower] = culprits[command]
                stack.append(follower)
    return {command: culprits[command] for command in asked if command in culprits}


def forget_culprits(withdrawn: Command) -> None:
    """The commands behind a withdrawn one may have waited for a hold only by way of it."""
    stack = [withdrawn]
    while stack:
        command = stack.pop()
        if command.culprit is not None:
            command.culprit = None
            stack += command.followers or ()


def holds_ahead(command: Command) -> list[Command]:
    """Return every hold that must end before ``command`` can."""
    holds: list[Command] = []

    def note(hold: Command) -> bool:
        holds.append(hold)
        return False

    behind_holds([command], note)
    return holds
