"""Finds tasks that would wait for ever, on their own map or on each other's."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from .command import Command
from .errors import InvalidObjectStateError
from .graph import behind_holds, holds_ahead


class CircleError(InvalidObjectStateError):
    """A wait could never end."""


class OpenBlocks:
    """The maps and borrows of ``async with`` blocks, and the tasks without which they cannot end.

    Those are the task that entered the block, and the tasks of scopes and streams inside it.
    """

    def __init__(self) -> None:
        self.of_task: dict[object, list[Command]] = {}
        self.awaited: dict[object, Command] = {}  # by each of those tasks that waits now
        self._tasks: dict[Command, list[object]] = {}

    def open(self, ticket: Command, task: object) -> None:
        self._tasks[ticket] = [task]
        self.of_task.setdefault(task, []).append(ticket)

    def close(self, ticket: Command) -> None:
        for task in self._tasks.pop(ticket, ()):
            self.of_task[task].remove(ticket)
            if not self.of_task[task]:
                del self.of_task[task]

    def join(self, task: object, tickets: Iterable[Command]) -> None:
        """Note that a new task runs inside these blocks."""
        for ticket in tickets:
            if ticket in self._tasks:
                self._tasks[ticket].append(task)
                self.of_task.setdefault(task, []).append(ticket)

    def leave(self, task: object) -> None:
        for ticket in self.of_task.pop(task, ()):
            self._tasks[ticket].remove(task)

    def stuck(self, task: object, commands: Iterable[Command]) -> dict[Command, Command]:
        """Return the commands that cannot end while ``task`` waits, each with the map to blame."""
        own = self.of_task.get(task, ())
        if not any(ticket.followers for ticket in own):
            return {command: command for command in commands if command in own}
        return behind_holds(commands, functools.cache(lambda hold: bool(self._circle(task, hold))))

    def error(self, task: object, command: Command, culprit: Command) -> CircleError:
        """Explain an entry of what `stuck` returned."""
        circle = self._circle(task, culprit)
        text = f"this task would wait for ever: {command.label} is held by {culprit.label}"
        for awaited, hold in zip(circle[1::2], circle[2::2], strict=True):
            text += f", whose task waits for {awaited.label}, which is held by {hold.label}"
        is_own = self._tasks[circle[-1]][0] is task
        text += ", which the same task has open. " if is_own else ", whose block waits for it. "
        if len(circle) > 1:
            return CircleError(f"{text}To break the circle, take them in one order in every task")
        return CircleError(f"{text}Leave that `async with` block first")

    def _circle(self, task: object, hold: Command) -> list[Command]:
        """Return the way from ``hold`` to a block of ``task``, as holds and waits in turn."""
        seen, stack = {hold}, [[hold]]
        while stack:
            way = stack.pop()
            tasks = self._tasks.get(way[-1], ())
            if task in tasks:
                return way
            for awaited in filter(None, map(self.awaited.get, tasks)):
                for ahead in holds_ahead(awaited):
                    if ahead not in seen:
                        seen.add(ahead)
                        stack.append([*way, awaited, ahead])
        return []
