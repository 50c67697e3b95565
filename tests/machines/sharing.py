"""Random backlogs and priorities, none of which may change a result."""

import random

TINY = 1e-9  # With this backlog the driver has just two calls.
# Each has a context's backlog, and whether its scopes get priorities, which would set one.
WAYS = [(None, False), (TINY, True), (None, False), (0.005, True), (None, True), (TINY, False)]


class Sharing:
    """How one context shares its devices."""

    def __init__(self, seed):
        self._random = random.Random(f"sharing {seed}")
        self.backlog, self._has_priorities = self._random.choice(WAYS)

    def priority(self):
        return self._random.choice([None, -1, 0, 1, 2]) if self._has_priorities else None
