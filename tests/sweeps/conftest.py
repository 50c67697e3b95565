import signal

import pytest

from aclasync._commands import copy as _copy
from aclasync._engine import deadline, loop
from aclasync._memory import bounce, moves, staging
from aclasync._memory import pinned as _pinned
from aclasync._memory import transfer as _transfer
from aclasync._recordings import playback, portions, running, script
from aclasync._resources import array as _array
from aclasync._streams import copying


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
        (bounce, "RECYCLED_FROM"),
        (bounce, "INLINE"),
        (running, "INLINE"),
        (copying, "INLINE"),
    ):
        monkeypatch.setattr(module, name, 1024)
    monkeypatch.setattr(loop, "TURN", 0)  # Every async call yields, and can be interrupted there.
    monkeypatch.setattr(staging, "_INLINE_SLOTS", ((1024, 4),))
    for module in (portions, playback):
        monkeypatch.setattr(module, "PORTION", 10)
    monkeypatch.setattr(portions, "_AHEAD", 1)  # So a replay of two portions can stop halfway.
    monkeypatch.setattr(deadline, "_GRACE", 600)  # a busy machine is not an endless kernel
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
