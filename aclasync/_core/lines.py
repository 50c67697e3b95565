"""Lines of users' programs. Most are never shown, so they become text only when they are."""

from __future__ import annotations

from itertools import islice
from types import CodeType
from typing import NamedTuple


class Line(NamedTuple):
    """A place in some code, by the offset of its instruction."""

    code: CodeType | None
    offset: int

    def __str__(self) -> str:
        if self.code is None:
            return "an unknown place"
        number, *_ = next(islice(self.code.co_positions(), self.offset // 2, None))
        return f"{self.code.co_filename}:{number}"
