"""Finds the tensors that lie unused while an item of a stream waits for its turn to get memory.

That turn might never come: whoever has the room may be waiting for the item, in a way that aclasync
cannot see, such as a lock. So the item may have the room of tensors that lie unused for long.
That includes those of a host task, whose function may be the one that waits. The same goes for a
task that waits for closed tensors behind a user's event.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import cast

from .._core.lifetime import Lifetime, ScopeState
from .._engine.dispatch import Dispatcher
from .line import Line
from .requests import largest_holders, lives_below
from .storage import Storage

_log = logging.getLogger("aclasync")

PATIENCE = 1.0  # A tensor is idle once no call has used it for this many seconds.


class IdleTensors:
    """Looks at the tensors of one context now and then, for as long as anybody waits."""

    def __init__(self, dispatcher: Dispatcher, root: ScopeState, line: Line) -> None:
        self.has_looked = False
        self._dispatcher = dispatcher
        self._root = root
        self._line = line
        self._will_look = self._has_warned = False
        self._found: set[Lifetime] = set()
        self._since = 0  # No call after this one had used them.

    def __contains__(self, life: Lifetime) -> bool:
        return life in self._found and cast("Storage", life).used <= self._since

    def __bool__(self) -> bool:
        return bool(self._found)

    def warn(self) -> None:
        """Say once in the log that an item waits for those who might be waiting for it."""
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "an item or a job waits for memory that lies unused and cannot be set aside for "
                "it. If the holder waits for that one, as for a lock, neither can go on: give each "
                "a reserve= that covers all it needs.%s",
                largest_holders(self._root),
            )

    def look_later(self) -> None:
        if not self._will_look:
            self._will_look = True
            look = partial(self._look, self._root.context.latest)
            self._dispatcher.watcher.call_later(
                PATIENCE, partial(self._dispatcher.inbox.post, look)
            )

    def _look(self, since: int) -> None:
        self._will_look, self._since, self._found = False, since, set()
        self.has_looked = bool(self._line.of_items())
        if self._line.groups:
            storages = cast("list[Storage]", [s for s in lives_below(self._root) if s.charged])
            self._found = {s for s in storages if s.born <= since and not s.points_on_memory()}
            for command in [c for life in self._found if life in self for c in life.commands]:
                if command.step is not None:
                    command.step.let_go(command)
            self.look_later()
            self._line.look_again()
