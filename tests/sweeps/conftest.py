import signal

import pytest

from aclasync._engine import deadline
from aclasync._memory import pinned as _pinned
from aclasync._memory import transfer as _transfer
from aclasync._resources import array as _array


@pytest.fixture(autouse=True)
def _small_scale(monkeypatch):
    """Have a tensor of 2 KiB take the paths of a large one, and a part of it those of a small."""
    for module, name in (
        (_array, "INLINE"),
        (_transfer, "INLINE"),
        (_transfer, "INLINE_ALONE"),
        (_transfer, "PIECE"),
        (_pinned, "PIECE"),
        (_pinned, "_RECYCLED_FROM"),
    ):
        monkeypatch.setattr(module, name, 1024)
    monkeypatch.setattr(_pinned, "_INLINE_SLOTS", ((1024, 4),))
    monkeypatch.setattr(deadline, "_GRACE", 600)  # a busy machine is not an endless kernel
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
