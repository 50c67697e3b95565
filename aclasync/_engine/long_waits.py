"""Says in the log which map a task has long been waiting for.

Any task might still end that map, so the wait is no error. But usually an ``unmap`` was forgotten,
or the map's own block waits for this task in a way that aclasync cannot see.
"""

from __future__ import annotations

import logging
from functools import partial

from .._core.circles import OpenMaps
from .._core.command import Command
from .._core.graph import behind_obstacles
from .dispatch import Dispatcher

_log = logging.getLogger("aclasync")

PATIENCE = 1.5  # A map is named once it has held up a wait for twice this many seconds.
_LOOKS = 2


class LongWaits:
    """Looks at the waits behind maps and borrows now and then, while there are any."""

    def __init__(self, dispatcher: Dispatcher, maps: OpenMaps) -> None:
        self._dispatcher = dispatcher
        self._maps = maps
        self._will_look = False
        self._looks: dict[Command, int] = {}  # So many looks in a row found each map in the way.

    def look_later(self) -> None:
        if not self._will_look:
            self._will_look = True
            ring = partial(self._dispatcher.inbox.post, self._look)
            self._dispatcher.watcher.call_later(PATIENCE, ring)

    def _look(self) -> None:
        self._will_look, awaited = False, self._maps.awaited()
        held_up = behind_obstacles(awaited, self._dispatcher.order.context.maps.__contains__)
        victims = {obstacle: command for command, obstacle in held_up.items()}
        self._looks = {obstacle: self._looks.get(obstacle, 0) + 1 for obstacle in victims}
        for obstacle, command in victims.items():
            if self._looks[obstacle] == _LOOKS:
                _log.warning(
                    "a task is still waiting for %s, which is held by %s. It goes on only once "
                    "that has ended: call unmap(), or leave that block before you wait",
                    command.label,
                    obstacle.label,
                )
        if awaited:
            self.look_later()
