"""How errors from a teardown meet the exception that is already in flight."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from .loop import gravest, is_cancellation

_log = logging.getLogger("aclasync")
_MAX_NOTES = 20


def combine(
    in_flight: BaseException | None, errors: Sequence[BaseException], *, group: bool = False
) -> BaseException | None:
    """Return what to raise.

    Errors become notes on the exception in flight, and never replace it. A cancellation is caught
    in silence, so its notes are logged as well.
    """
    failures = []
    for error in errors:
        if isinstance(error, KeyboardInterrupt) or is_cancellation(error):
            in_flight = gravest(in_flight, error)
        elif error is not in_flight:
            failures.append(error)
    if not failures:
        return in_flight
    if in_flight is not None and is_cancellation(in_flight):
        for error in failures[:_MAX_NOTES]:
            _log.error("a teardown met an error while it was being cancelled", exc_info=error)
    if in_flight is None:
        if group:
            return BaseExceptionGroup("errors at the end of a scope", failures)
        in_flight = failures.pop(0)
    for error in failures[:_MAX_NOTES]:
        in_flight.add_note(f"The teardown also met {type(error).__name__}: {error}")
    if len(failures) > _MAX_NOTES:
        in_flight.add_note(f"The teardown met {len(failures) - _MAX_NOTES} more errors.")
    return in_flight
