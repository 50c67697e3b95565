"""How failures spread from call to call, through the bytes they use."""

from __future__ import annotations

from collections.abc import Callable

from .command import READS, REPLACES, WRITES, Allocation, Kept, Point
from .errors import AclError, DeviceError, DeviceLostError, InvalidObjectStateError
from .invalid import InvalidRanges
from .ledger import Failure
from .states import CLOSED, FAILED

_FAILED_EVENT = "it waits for an event that failed"


class Refusal(Exception):
    """Raised by a running command that has changed nothing. It ends as withdrawn."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def cause(point: Point) -> tuple[Failure, str] | None:
    """Return the failure that spoils something the call needs, and what that is."""
    for allocation, lo, hi, mode in point.action.uses:
        if mode & READS and allocation.invalid and (failure := allocation.invalid.cause(lo, hi)):
            return failure, f"the contents of {allocation.label} are invalid"
    for other in () if point.must_run else point.after:
        if other.state == FAILED and other.failure is not None:
            return other.failure, _FAILED_EVENT
    return None


def refuse_if_doomed(
    point: Point, is_being_written: Callable[[Allocation, int, int], bool]
) -> None:
    for allocation, lo, hi, mode in point.action.uses:
        failure = allocation.invalid.cause(lo, hi) if mode & READS else None
        if failure is not None and not is_being_written(allocation, lo, hi):
            failure.see(point.owner)
            raise _consequence(point, failure, f"the contents of {allocation.label} are invalid")


def fail_together(points: list[Point], error: AclError) -> None:
    """The driver has failed one of these calls, and nobody knows which. That is one failure."""
    # A call on a queue speaks for them, so that the queue's `finish` raises the error.
    last = next((point for point in reversed(points) if point.queue is not None), points[-1])
    last.error = last.error or error
    if others := [point for point in points if point is not last]:
        label = f"{last.label}, or one of the {len(others)} calls next to it in its queue"
        last.error.add_note(f"in {label}")
        last.failure = Failure(last.error, label, last.owner)
    for point in others:
        point.failure, point.error = last.failure, type(error)(str(error))
        point.error.__dict__.update(vars(last.error))


def record_outcome(point: Point, loss: Failure | None, spoiled: set[Kept]) -> bool:
    """Decide whether a call that has ended failed, and mark the bytes that it wrote."""
    if loss is not None:
        point.failure, point.error = loss, loss_error(loss)
    elif point.failure is None and (inherited := cause(point)):
        point.failure, point.error = inherited[0], _consequence(point, *inherited)
    elif point.failure is None and point.error is not None:
        point.failure = Failure(point.error, point.label, point.owner)
        if isinstance(point.error, AclError):
            point.error.add_note(f"in {point.label}")
    failure = point.failure
    for allocation, lo, hi, mode in point.action.uses:
        if mode & (REPLACES if failure is None else WRITES) and (failure or allocation.invalid):
            allocation.invalid = allocation.invalid or InvalidRanges()
            allocation.invalid.mark(lo, hi, failure)
            allocation.lane = None
            is_spoiled = allocation.invalid and allocation.state != CLOSED
            (spoiled.add if is_spoiled else spoiled.discard)(allocation)
    return failure is not None


def loss_error(loss: Failure) -> DeviceLostError:
    """Return a fresh error for one more caller of a lost context."""
    code = getattr(loss.error, "code", None)
    error = DeviceLostError(f"the context is lost, and can only be closed: {loss.error}", code)
    error.__cause__ = loss.error.__cause__
    return error


def _consequence(point: Point, failure: Failure, what: str) -> BaseException:
    if point.action.stands_for_after:
        return failure.error
    message = (
        f"{point.label} cannot run: {what}, because {failure.label} failed with {failure.error!r}"
    )
    error: AclError
    if what != _FAILED_EVENT:
        error = InvalidObjectStateError(
            f"{message}. write, fill or copyto make a tensor, or a contiguous view, valid again"
        )
    elif failure.origin is None and isinstance(failure.error, DeviceError):
        error = DeviceError(message, failure.error.code)  # a pyopencl event has no error of its own
    else:
        error = InvalidObjectStateError(message)
    error.__cause__ = failure.error
    return error
