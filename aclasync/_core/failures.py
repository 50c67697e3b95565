"""How failures spread from command to command, through the bytes they use."""

from __future__ import annotations

import traceback

from .action import READS, REPLACES, WRITES, Action
from .command import Command, Failure, Run
from .errors import AclError, DeviceError, DeviceLostError, InvalidObjectStateError
from .states import FAILED

_FAILED_EVENT = "it waits for an event that failed"


class Refusal(Exception):
    """Raised by a running command that has changed nothing. It ends as withdrawn."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def cause(command: Command) -> tuple[Failure, str] | None:
    """Return the failure that spoils something the command needs, and what that is."""
    if found := _invalid_input(command.action):
        return found
    for other in () if command.must_run else command.after:
        if other.state == FAILED and other.failure is not None:
            return other.failure, _FAILED_EVENT
    return None


def _invalid_input(action: Action) -> tuple[Failure, str] | None:
    for allocation, lo, hi, mode in action.uses:
        if mode & READS and allocation.invalid and (failure := allocation.invalid.cause(lo, hi)):
            return failure, f"the contents of {allocation.label} are invalid"
    return None


def refuse_if_doomed(command: Command) -> None:
    """Raise at the call if the command reads invalid bytes that nothing pending may mend."""
    for allocation, lo, hi, mode in command.action.uses:
        failure = allocation.invalid.cause(lo, hi) if mode & READS else None
        if failure is not None and not allocation.hazards.is_being_written(lo, hi):
            failure.see(command.owner)
            raise _consequence(command, failure, f"the contents of {allocation.label} are invalid")


def record_outcome(command: Command, loss: Failure | None) -> bool:
    """Decide whether a command that has ended failed, and mark the bytes that it wrote."""
    if loss is not None:
        command.failure, command.error = loss, loss_error(loss)
    elif not isinstance(command, Run) and (inherited := cause(command)):
        command.failure, command.error = inherited[0], _consequence(command, *inherited)
    elif command.error is not None:
        command.failure = Failure(command.error, command.label, command.owner)
        if isinstance(command.error, AclError):
            command.error.add_note(f"in {command.label}")
    failure = command.failure
    for action in command.parts if isinstance(command, Run) else [command.action]:
        inherited = None if failure else _invalid_input(action)
        if inherited and command.failure is None:
            command.failure, command.error = inherited[0], _consequence(command, *inherited)
        _mark(action, inherited[0] if inherited else failure)
    return command.failure is not None


def _mark(action: Action, failure: Failure | None) -> None:
    for allocation, lo, hi, mode in action.uses:
        if mode & (REPLACES if failure is None else WRITES):
            allocation.invalid.mark(lo, hi, failure)
            spoiled = allocation.census.spoiled
            (spoiled.add if allocation.invalid else spoiled.discard)(allocation)
        if failure is not None:
            allocation.hazards.sweep_soon()  # The error's traceback may hold a host task's arrays.


def lighten(error: BaseException, *, keep_traceback: bool) -> None:
    """Have an error, and those behind it, let go of the arrays that they refer to.

    A traceback loses its variables. It still keeps its functions, with their closures, so
    unless it is to be kept it becomes a note.
    """
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (member := stack.pop()) is None or id(member) in seen:
            continue
        seen.add(id(member))
        traceback.clear_frames(member.__traceback__)
        if not keep_traceback and member.__traceback__ is not None:
            lines = traceback.format_tb(member.__traceback__)
            member.with_traceback(None).add_note("".join(["It was raised at:\n", *lines]).rstrip())
        if isinstance(member, AttributeError):
            member.obj = None
        stack += (member.__cause__, member.__context__)
        stack += member.exceptions if isinstance(member, BaseExceptionGroup) else ()


def loss_error(loss: Failure) -> DeviceLostError:
    """Return a fresh error for one more caller of a lost context."""
    code = getattr(loss.error, "code", None)
    error = DeviceLostError(f"the context is lost, and can only be closed: {loss.error}", code)
    error.__cause__ = loss.error.__cause__
    return error


def _consequence(command: Command, failure: Failure, what: str) -> AclError:
    message = (
        f"{command.label} cannot run: {what}, because {failure.label} failed with {failure.error!r}"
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
