"""The states of calls and of resources, and the only changes between them that are allowed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

HELD: Final = 0
RUNNING: Final = 1
SUBMITTED: Final = 2  # A call is in the graph of commands while `state < SUBMITTED`.
DONE: Final = 3  # This state and all later ones are final, so `state < DONE` means pending.
FAILED: Final = 4
WITHDRAWN: Final = 5

COMMAND_STATES: Final = ("held", "running", "submitted", "done", "failed", "withdrawn")
COMMAND_CHANGES: Final[Mapping[int, tuple[int, ...]]] = {
    HELD: (RUNNING, SUBMITTED, DONE, FAILED, WITHDRAWN),
    # It is held again when a map is handed back, or when a thread found no memory. It is
    # submitted when a thread has made an enqueue that might have blocked the loop.
    RUNNING: (HELD, SUBMITTED, DONE, FAILED, WITHDRAWN),
    SUBMITTED: (DONE, FAILED),
    DONE: (),
    FAILED: (),
    WITHDRAWN: (),
}

OPEN: Final = 0  # Only this state is false, and only it accepts new uses.
DRAINING: Final = 1
DOOMED: Final = 2
CLOSED: Final = 3

RESOURCE_STATES: Final = ("open", "draining", "doomed", "closed")
RESOURCE_CHANGES: Final[Mapping[int, tuple[int, ...]]] = {
    OPEN: (DRAINING, DOOMED),
    DRAINING: (DOOMED,),
    DOOMED: (CLOSED,),
    CLOSED: (),
}
