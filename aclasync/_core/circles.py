"""Finds tasks that would wait for ever, on their own map or on each other's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from .command import Command, Point
from .errors import InvalidObjectStateError
from .graph import behind_obstacles, obstacles_ahead

_SHORT_LINE = 64


class CircleError(InvalidObjectStateError):
    """A wait could never end."""


class OpenMaps:
    """The maps and borrows of ``async with`` blocks, and the tasks without which they cannot end.

    Those are the task that entered the block, and the tasks of scopes and streams inside it.
    """

    def __init__(self) -> None:
        self.of_task: dict[object, list[Command]] = {}
        self._awaited: dict[object, Command] = {}  # by each task that waits behind an obstacle now
        self._waiting: dict[Command, dict[object, None]] = {}  # the same, the other way round
        self._tasks: dict[Command, list[object]] = {}

    def open(self, ticket: Command, task: object) -> None:
        self._tasks[ticket] = [task]
        self.of_task.setdefault(task, []).append(ticket)

    def close(self, ticket: Command) -> None:
        for task in self._tasks.pop(ticket, ()):
            self._forget(task, ticket)

    def join(self, task: object, tickets: Iterable[Command]) -> None:
        """Note that these maps cannot end before another task has gone on."""
        for ticket in tickets:
            if ticket in self._tasks:
                self._tasks[ticket].append(task)
                self.of_task.setdefault(task, []).append(ticket)

    def leave(self, task: object, tickets: Iterable[Command]) -> None:
        for ticket in tickets:
            if task in self._tasks.get(ticket, ()):
                self._tasks[ticket].remove(task)
                self._forget(task, ticket)

    def _forget(self, task: object, ticket: Command) -> None:
        self.of_task[task].remove(ticket)
        if not self.of_task[task]:
            del self.of_task[task]

    @contextlib.contextmanager
    def waiting(self, task: object, command: Command) -> Iterator[None]:
        self._awaited[task] = command
        self._waiting.setdefault(command, {})[task] = None
        try:
            yield
        finally:
            del self._awaited[task], self._waiting[command][task]
            if not self._waiting[command]:
                del self._waiting[command]

    def awaited(self) -> list[Command]:
        """Return the commands behind an obstacle for which tasks wait now."""
        return list(self._waiting)

    def holds_up(self, task: object) -> bool:
        """Whether any task waits for a map that cannot end before ``task`` goes on."""
        own = self.of_task.get(task)
        return bool(own and behind_obstacles(self.awaited(), own.__contains__))

    def refuse_if_stuck(self, task: object, commands: Iterable[Command] | None = None) -> None:
        """Raise if ``task`` would wait for ever: for ``commands``, or for what it awaits now."""
        if commands is None:
            commands = [self._awaited[task]] if task in self._awaited else []
        for command, culprit in self.stuck(task, commands).items():
            raise self.error(task, command, culprit)

    def stuck(self, task: object, commands: Iterable[Point]) -> dict[Command, Command]:
        """Return the commands that cannot end while ``task`` waits, each with the map to blame."""
        # A long line may be ahead of the commands, or behind the task, but seldom both.
        if (held_up := self._held_up_by(task)) is not None:
            commands = [command for command in commands if command in held_up]
        is_in_circle = functools.cache(lambda obstacle: bool(self._circle(task, obstacle)))
        return behind_obstacles(commands, is_in_circle)

    def _held_up_by(self, task: object) -> set[Command] | None:
        """Return all that cannot end before ``task`` goes on, or ``None`` if that is much."""
        stack = list(self.of_task.get(task, ()))
        found = set(stack)
        while stack:
            command = stack.pop()
            followers, waiting = command.followers or (), self._waiting.get(command, ())
            if len(found) + len(followers) + len(waiting) > _SHORT_LINE:
                return None
            tickets = [ticket for other in waiting for ticket in self.of_task.get(other, ())]
            stack += (new := {*followers, *tickets} - found)
            found |= new
        return found

    def error(self, task: object, command: Command, culprit: Command) -> CircleError:
        """Explain an entry of what `stuck` returned."""
        circle = self._circle(task, culprit)
        text = f"this task would wait for ever: {command.label} is held by {culprit.label}"
        for awaited, obstacle in zip(circle[1::2], circle[2::2], strict=True):
            text += f", whose task waits for {awaited.label}, which is held by {obstacle.label}"
        is_own = self._tasks[circle[-1]][0] is task
        text += ", which the same task has open. " if is_own else ", whose block waits for it. "
        if len(circle) > 1:
            return CircleError(f"{text}To break the circle, take them in one order in every task")
        return CircleError(f"{text}Leave that `async with` block first")

    def _circle(self, task: object, obstacle: Command) -> list[Command]:
        """Return the way from ``obstacle`` to a map of ``task``: obstacles and waits in turn."""
        seen, stack = {obstacle}, [[obstacle]]
        while stack:
            way = stack.pop()
            tasks = self._tasks.get(way[-1], ())
            if task in tasks:
                return way
            for awaited in filter(None, map(self._awaited.get, tasks)):
                for ahead in obstacles_ahead(awaited):
                    if ahead not in seen:
                        seen.add(ahead)
                        stack.append([*way, awaited, ahead])
        return []
