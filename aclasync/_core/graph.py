"""Questions about the graph of commands.

Each looks only at the commands that it concerns, never at all that are pending.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import cast

from .command import WRITES, Claim, Command, Join, Point
from .states import SUBMITTED


def commands_among(points: Iterable[Point]) -> list[Command]:
    """Return those that are in the graph, since they are held or run on the host."""
    return [cast("Command", point) for point in points if point.state < SUBMITTED]


def claims(command: Command) -> list[Claim]:
    """Return the bytes by which a command conflicts with others."""
    if isinstance(command, Join):
        return [] if command.claim is None else [command.claim]
    found = []
    for allocation, lo, hi, mode in command.action.uses:
        lo, hi = allocation.span(lo, hi)
        found.append((allocation, lo, hi, bool(mode & WRITES)))
    return found


def _clashes(ours: Collection[Claim], other: Command) -> Iterator[tuple[Claim, Claim]]:
    for theirs in claims(other):
        for claim in ours:
            overlaps = claim[0] is theirs[0] and max(claim[1], theirs[1]) < min(claim[2], theirs[2])
            if overlaps and (claim[3] or theirs[3]):
                yield claim, theirs


def stand_ins(withdrawn: Command) -> list[Command]:
    """Return the pending commands that a withdrawn writer followed, through other such ones."""
    seen = set(withdrawn.predecessors)
    stack, pending = list(withdrawn.predecessors), []
    while stack:
        other = stack.pop()
        if other.state < SUBMITTED:
            pending.append(other)
        else:
            stack += [earlier for earlier in other.predecessors if earlier not in seen]
            seen.update(other.predecessors)
    withdrawn.predecessors = pending  # The next to ask need not walk the same chain.
    return pending


def conflicting(command: Command, earlier: Iterable[Command]) -> list[Command]:
    """Return those of ``earlier``, or of their members, with which ``command`` conflicts."""
    ours = [] if isinstance(command, Join) and command.of_readers else claims(command)
    found, stack = [], list(earlier)
    while stack:
        other = stack.pop()
        if other.state >= SUBMITTED or not (clashes := list(_clashes(ours, other))):
            continue
        if not isinstance(other, Join):
            found.append(other)
        elif other.of_readers:
            found += [other] * any(claim[3] for claim, _ in clashes)
        elif any(c[1] <= lo and hi <= c[2] and c[3] >= mixed for c, (_, lo, hi, mixed) in clashes):
            found.append(other)
        else:
            stack += commands_among(other.deps or ())
    return found


def still_ahead(command: Command, found: list[Command]) -> list[Command]:
    """Return those of ``found`` that are pending, with the stand-ins of withdrawn writers."""
    ahead = []
    for other in found:
        if other.state < SUBMITTED:
            if other is not command:
                ahead.append(other)
        elif other.predecessors:
            ahead += conflicting(command, stand_ins(other))
    return ahead


def with_followers(commands: list[Command]) -> set[Point]:
    """Return those commands, and all that follow them."""
    seen = set[Point](commands)
    for each in commands:
        commands += (new := set(each.followers or ()) - seen)
        seen |= new
    return seen


def behind_obstacles(
    points: Iterable[Point], counts: Callable[[Command], bool]
) -> dict[Command, Command]:
    """Return those that are, or wait for, an obstacle that ``counts``, each with one."""
    asked = dict.fromkeys(_near_obstacles(points))
    followers: dict[Command, list[Command]] = {command: [] for command in asked}
    culprits: dict[Command, Command] = {}
    stack, met_one = list(asked), False
    while stack:
        command = stack.pop()
        obstacle, known = command.obstacle, command.culprit
        if known is not None and known.obstacle is known and counts(known):
            culprits[command], met_one = known, True
            continue
        if obstacle is not None and obstacle.obstacle is obstacle:
            met_one = True
            is_in_the_way = obstacle is command or any(_clashes(claims(command), obstacle))
            if is_in_the_way and counts(obstacle):
                culprits[command] = obstacle
                continue
        for other in _near_obstacles(command.deps or ()):
            if other not in followers:
                followers[other] = []
                stack.append(other)
            followers[other].append(command)
    if not met_one:
        # Every obstacle that was ahead of these commands has ended. A new one would be behind them
        # in the order, so they need never be searched again.
        for command in followers:
            command.obstacle = None
    stack = list(culprits)
    while stack:
        command = stack.pop()
        command.culprit = culprits[command]
        for follower in followers[command]:
            if follower not in culprits:
                culprits[follower] = culprits[command]
                stack.append(follower)
    return {command: culprits[command] for command in asked if command in culprits}


def _near_obstacles(points: Iterable[Point]) -> list[Command]:
    return [cast("Command", point) for point in points if point.obstacle is not None]


def forget_culprits(withdrawn: Command) -> None:
    """The commands behind a withdrawn one may have waited for an obstacle only by way of it."""
    stack = [withdrawn]
    while stack:
        command = stack.pop()
        if command.culprit is not None:
            command.culprit = None
            stack += command.followers or ()


def obstacles_ahead(command: Command) -> list[Command]:
    """Return every obstacle that must end before ``command`` can."""
    obstacles: list[Command] = []

    def note(obstacle: Command) -> bool:
        obstacles.append(obstacle)
        return False

    behind_obstacles([command], note)
    return obstacles
