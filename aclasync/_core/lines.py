"""Lines of users' programs. Most are never shown, so they become text only when they are."""

from __future__ import annotations

from types import CodeType
from typing import NamedTuple


class Line(NamedTuple):
    """A place in some code, by the offset of its instruction."""

    code: CodeType | None
    offset: int

    def __str__(self) -> str:
        if self.code is None:
            return "an unknown place"
        number = next(n for start, end, n in self.code.co_lines() if start <= self.offset < end)
        return f"{self.code.co_filename}:{number}"
