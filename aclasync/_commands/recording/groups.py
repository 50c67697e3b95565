"""How many of a stream's items go into one command, and how many are under way.

A command costs about as much as three small items, so those share one. The figures here were
found by `make bench`, on an NVIDIA GPU and on PoCL.
"""

from __future__ import annotations

from ..._core.types import MIB
from ..._memory.staging import THREADS
from .portions import PORTION
from .script import Script
from .state import RecordingState
from .workspace import most_areas

_DEEPEST = 48
_AHEAD_BYTES = 256 * MIB
_LARGEST_GROUP = 16
_GROUP_BYTES = 32 * MIB
_FEWEST_GROUPS = 3
# Where the device works on host memory, much under way at once only crowds the CPU's caches.
_SHARED_DEPTH = 4
_SHARED_GROUP_BYTES = 5 * MIB


def best_depth(state: RecordingState, usual: int, *, is_inert: bool) -> int:
    """Return a stream's default depth. ``is_inert`` is whether its input is a list or the like."""
    script = state.first_script
    if state.runtime.backend.shared:
        return usual if script.area <= MIB else min(max(_SHARED_DEPTH, THREADS), usual)
    # Nothing but the speed shows how far ahead a list is read, unless the items write.
    if script.writes_outside or script.outs or not is_inert:
        return usual
    return max(usual, min(_DEEPEST, _AHEAD_BYTES // max(script.area, 1)))


def best_capacity(state: RecordingState, script: Script, depth: int, room: int) -> int:
    """Return how many items a group may have, if its temporaries may take ``room`` bytes."""
    runtime = state.runtime
    has_own_parts = state.tensors or script.outs or any(s.checked for s in script.uploads)
    if has_own_parts or not script.takes_groups or runtime.driver is None:
        return 1
    temporaries = max(sum(map(script.stride, script.block_sizes)), 1)
    nbytes = _SHARED_GROUP_BYTES if runtime.backend.shared else _GROUP_BYTES
    limits = (
        _LARGEST_GROUP,
        depth // 2,  # One group is gathered while another runs.
        PORTION // max(script.weight, 1),
        nbytes // max(script.area, temporaries // 4, 1),
        room // temporaries,
    )
    return max(min(limits), 1)


def most_groups(state: RecordingState, script: Script, capacity: int, depth: int) -> int:
    """Return how many groups may run at once. While they do, a slow input's items can gather."""
    area = script.area * capacity
    most = min(most_areas(area), max(depth // capacity, _FEWEST_GROUPS))
    return min(most, max(THREADS, 2)) if state.runtime.backend.shared and area > MIB else most
