"""The tree of scopes, resources, holders and held commands, as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from operator import attrgetter

from .._core.command import Command, Kept
from .._core.lifetime import Lifetime, ScopeState
from .._core.states import HELD
from .._core.types import format_bytes
from .._engine.steps import ThreadLimit

_MAX_COMMANDS = 10  # This many are shown for each resource.


def describe(owner: ScopeState, indent: str = "") -> Iterator[str]:
    notes = [owner.status]
    if owner.has_account:
        account = owner.account
        notes.append(
            f"uses {format_bytes(account.used)}, reserved {format_bytes(account.reserved)}"
        )
    if owner.priority:
        notes.append(f"priority {owner.priority}")
    if owner.applicants:
        notes.append(f"{len(owner.applicants)} scopes wait for their reserve")
    yield f"{indent}{owner.label}: {', '.join(notes)}"
    indent += "  "
    for error, _ in owner.unseen.values():
        yield f"{indent}failure that nobody has seen: {error!r}"
    for life in owner.lives:
        if life.origin or life.refcount:
            yield from _describe_life(life, indent)
    for child in owner.children:
        yield from describe(child, indent)


def _describe_life(life: Lifetime, indent: str) -> Iterator[str]:
    notes = [life.status, f"refcount {life.refcount}"]
    if life.charged:
        notes.append(format_bytes(life.charged))
    elif life in life.context.away:
        notes.append("on the host")
    notes.append(f"made at {life.origin}" if life.origin else "the scope's own")
    yield f"{indent}{life.label}: {', '.join(notes)}"
    if life.needs:
        yield f"{indent}  keeps {', '.join(need.label for need in life.needs[:_MAX_COMMANDS])}"
    if life.retains:
        yield f"{indent}  {life.holders()[-1]}"
    points = sorted(
        (point for point in life.points() if point.is_counted), key=attrgetter("number")
    )
    for call in itertools.islice(itertools.chain(points, life.commands), _MAX_COMMANDS):
        why = _why(call, life.context.away) if isinstance(call, Command) else ""
        yield f"{indent}  {call!r}{why}"
    if (more := len(points) + len(life.commands) - _MAX_COMMANDS) > 0:
        yield f"{indent}  and {more} more commands"


def _why(command: Command, away: set[Kept]) -> str:
    if command.state != HELD:
        return ""
    if not command.deps and not away.isdisjoint(command.action.keeps):
        return ", waits for its tensors to come back"
    if command.deps:
        return f", waits for {', '.join(sorted(dep.label for dep in command.deps)[:3])}"
    if command.waits_for_backlog:
        return f", waits for the backlog with priority {command.priority}"
    if isinstance(command.place, ThreadLimit):
        return ", waits for a thread"
    return ", waits for room in its queue, for memory or for a slow driver call"
