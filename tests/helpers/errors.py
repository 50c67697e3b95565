"""An error to raise, and ways to read what an error says."""

import sys


class Boom(Exception):
    """An error that nothing but a test raises."""


def here():
    """Return the caller's file and line, as messages give them."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))
