"""Where in a user's program a call was made."""

from __future__ import annotations

import sys
from types import FrameType

from .._core.lines import Line


def caller(skipped: tuple[str, ...] = ("aclasync.",)) -> Line:
    """Return the line from which the user called into the ``skipped`` packages."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(skipped):
            return tuple.__new__(Line, (frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return Line(None, 0)
