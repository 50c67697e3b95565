"""Says in the log which map a task has long been waiting for.

Any task might still end that map, so the wait is no error. But usually an ``unmap`` was forgotten,
or the map's own block waits for this task in a way that aclasync cannot see.
"""

from __future__ import annotations

import logging
from functools import partial

from .._core.circles import OpenBlocks
from .._core.command import Command
from .._core.graph import behind_holds
from .._core.states import RUNNING
from .dispatch import Dispatcher

_log = logging.getLogger("aclasync")

PATIENCE = 1.5  # A map is named once it has held up a wait for twice this many seconds.
_LOOKS = 2


class LongWaits:
    """Looks at the waits behind maps and borrows now and then, while there are any."""

    def __init__(self, dispatcher: Dispatcher, blocks: OpenBlocks) -> None:
        self._dispatcher = dispatcher
        self._blocks = blocks
        self._will_look = False
        self._looks: dict[Command, int] = {}  # So many looks in a row found each map in the way.

    def look_later(self) -> None:
        if not self._will_look:
            self._will_look = True
            ring = partial(self._dispatcher.post, self._look)
            self._dispatcher.watcher.call_later(PATIENCE, ring)

    def _look(self) -> None:
        self._will_look, awaited = False, self._blocks.awaited()
        held_up = behind_holds(awaited, lambda hold: hold.state == RUNNING)
        victims = {hold: command for command, hold in held_up.items()}
        self._looks = {hold: self._looks.get(hold, 0) + 1 for hold in victims}
        for hold, command in victims.items():
            if self._looks[hold] == _LOOKS:
                _log.warning(
                    "a task is still waiting for %s, which is held by %s. It goes on only once "
                    "that has ended: call unmap(), or leave that block before you wait",
                    command.label,
                    hold.label,
                )
        if awaited:
            self.look_later()
