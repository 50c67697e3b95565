"""Commands that wait for the same thing: the most urgent goes first, and equals take turns."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator

from .command import Command, Join
from .states import HELD


class Turns:
    """Among equals, one command of each scope goes before the next of any."""

    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[object, deque[Command]]] = {}
        self._listed: dict[Command, int] = {}  # Each has the priority that it is listed under.

    def __bool__(self) -> bool:
        return bool(self._listed) and self.first() is not None

    def __contains__(self, command: Command) -> bool:
        return command in self._listed

    def add(self, command: Command) -> None:
        """Adding one again moves it to its present priority."""
        if self._listed.get(command) != command.priority:
            self._listed[command] = command.priority
            scopes = self._levels.setdefault(command.priority, OrderedDict())
            scopes.setdefault(command.owner or command.place, deque()).append(command)

    def first(self) -> Command | None:
        """Return the next. Those that have ended, or have moved, are forgotten on the way."""
        while self._levels:
            scopes = self._levels[priority := max(self._levels)]
            command = next(iter(scopes.values()))[0]
            if self._listed.get(command) == priority:
                if command.state == HELD:
                    return command
                del self._listed[command]
            self._drop_first(priority)
        return None

    def pop(self) -> Command:
        """Take what `first` has just returned."""
        command = self._drop_first(max(self._levels))
        del self._listed[command]
        return command

    def _drop_first(self, priority: int) -> Command:
        scopes = self._levels[priority]
        scope, commands = scopes.popitem(last=False)
        command = commands.popleft()
        if commands:
            scopes[scope] = commands
        elif not scopes:
            del self._levels[priority]
        return command


def hurry_those_ahead(command: Command) -> Iterator[Command]:
    """Make all that a command must follow as urgent as it is, and yield those that change."""
    stack = [command]
    while stack:
        for other in stack.pop().deps or ():
            # A join is never placed, so its priority says nothing of its members until now.
            is_new = type(other) is Join and not other.has_priority
            if isinstance(other, Command) and (is_new or other.priority < command.priority):
                other.priority, other.has_priority = command.priority, True
                stack.append(other)
                yield other
