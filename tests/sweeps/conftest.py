import math
import signal

import pytest

from aclasync._commands import copy as _copy
from aclasync._commands.recording import host_side, playback, portions, script
from aclasync._engine import deadline, loop
from aclasync._memory import moves, staging
from aclasync._memory import pinned as _pinned
from aclasync._memory import transfer as _transfer
from aclasync._resources import array as _array
from aclasync._scopes import recorded_stream


@pytest.fixture(autouse=True)
def _small_scale(monkeypatch):
    """Have a tensor of 2 KiB take the paths of a large one, and a part of it those of a small."""
    for module, name in (
        (_array, "INLINE"),
        (_transfer, "INLINE"),
        (_transfer, "INLINE_ALONE"),
        (_transfer, "PIECE"),
        (_copy, "INLINE"),
        (moves, "PIECE"),
        (staging, "PIECE"),
        (_pinned, "RECYCLED_FROM"),
        (script, "RECYCLED_FROM"),
        (host_side, "RECYCLED_FROM"),
        (host_side, "INLINE"),
        (host_side, "ON_LOOP"),
        (recorded_stream, "ON_LOOP"),
    ):
        monkeypatch.setattr(module, name, 1024)
    monkeypatch.setattr(loop, "TURN", 0)  # Every async call yields, and can be interrupted there.
    monkeypatch.setattr(staging, "_INLINE_SLOTS", ((1024, 4),))
    for module in (portions, playback):
        monkeypatch.setattr(module, "PORTION", 10)
    monkeypatch.setattr(portions, "_AHEAD", 1)  # So a replay of two portions can stop halfway.
    monkeypatch.setattr(recorded_stream, "_QUICK_INPUT", math.inf)  # Groups ignore the clock.
    monkeypatch.setattr(deadline, "_GRACE", 600)  # a busy machine is not an endless kernel
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
