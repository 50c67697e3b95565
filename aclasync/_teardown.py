"""The end of a scope, once its tasks have finished: withdraw, drain, close and report."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

from ._command import DONE, HELD, Command
from ._loop import gravest
from ._owner import Owner
from ._queue import Channel
from ._resource import CLOSED, DOOMED, DRAINING, OPEN, Lifetime, drain, find_stuck
from ._runtime import Runtime
from ._waiting import Patience


async def tear_down(
    runtime: Runtime, owner: Owner, patience: Patience, outcome: BaseException | None, early: bool
) -> tuple[BaseException | None, list[BaseException]]:
    """Close all that ``owner`` has. ``early`` is whether it ends by error or cancellation.

    Returns the exception that is in flight now, and the errors that the teardown met.
    """
    lives: list[Lifetime] = sorted(owner.lives, key=attrgetter("serial"))
    busy = False
    for life in lives:
        if life.state == OPEN:
            life.state = DRAINING
        if life.commands:
            busy = True
    errors: list[BaseException] = []
    if busy:
        runtime.closing[owner] = (lives, owner.account if owner.has_account else None)
        outcome = await _drain(runtime, lives, patience, outcome, early)
        del runtime.closing[owner]
        if any(life.commands for life in lives):
            errors += _unstick(runtime, lives)
    errors += _close(runtime, owner, lives)
    for failure, (error, _) in tuple(owner.unseen.items()):
        failure.see(owner)
        errors.append(error)
    return outcome, errors


async def _drain(
    runtime: Runtime,
    lives: Collection[Lifetime],
    patience: Patience,
    outcome: BaseException | None,
    early: bool,
) -> BaseException | None:
    if not early:
        try:
            await drain(runtime, lives, patience)
            return outcome
        except BaseException as interruption:
            outcome = gravest(outcome, interruption)
            patience.notice(interruption)
    _withdraw(runtime, _own_commands(runtime, lives))
    return await patience.outlast(lambda: drain(runtime, lives, patience), outcome)


def _own_commands(runtime: Runtime, lives: Iterable[Lifetime]) -> list[Command]:
    """Return the commands of the scope's queues, in call order."""
    queues = [life.commands for life in lives if type(life) is Channel and life.commands]
    if len(queues) <= 1:
        return [command for commands in queues for command in commands]
    ours = set().union(*queues)
    return [command for command in runtime.dispatcher.pending if command in ours]


def _withdraw(runtime: Runtime, commands: Sequence[Command]) -> None:
    """Withdraw those of ``commands`` that are held, unless a surviving command needs them."""
    with runtime.dispatcher.paused():  # or withdrawing one could start the next
        for command in reversed(commands):
            if command.state == HELD and not command.vital and not command.is_needed():
                runtime.dispatcher.withdraw(command)


def _unstick(runtime: Runtime, lives: Collection[Lifetime]) -> list[BaseException]:
    """Withdraw the scope's commands that wait for a map which will not end before it does."""
    errors: list[BaseException] = []
    own = _own_commands(runtime, lives)
    behind_caller = runtime.waiter.stuck_on_caller()
    for life in lives:
        culprit = next((c for c in life.commands if c in behind_caller and c.state == HELD), None)
        if culprit is not None and not (life.retains or life.maps):
            life.reported = True
            errors = errors or [runtime.waiter.own_map_error(culprit)]
    stuck = find_stuck(runtime, lives)
    _withdraw(runtime, [command for command in own if command in stuck])
    return errors


def _close(runtime: Runtime, owner: Owner, lives: list[Lifetime]) -> list[BaseException]:
    """Close what can be closed, the youngest first. The rest is left to the context."""
    leaks: list[BaseException] = []
    for life in reversed(lives):
        if life.state == CLOSED or life.owner is not owner:
            continue
        life.state = DOOMED
        life.settle()
        if life.state == CLOSED:
            continue
        is_at_fault = life.retains or life.maps or (life.commands and life.counted)
        if is_at_fault and not life.reported:
            leaks.append(life.leak())
        life.move_to(runtime.root)
    if owner is runtime.root and owner.lives:
        _close_by_force(runtime)
    return leaks


def _close_by_force(runtime: Runtime) -> None:
    lives = sorted(runtime.root.lives, key=attrgetter("serial"), reverse=True)
    with runtime.dispatcher.paused():
        for life in lives:
            for access in tuple(life.maps.values()):
                access.revoke()
        for command in reversed(tuple(runtime.dispatcher.pending)):
            if command.state < DONE:
                runtime.dispatcher.withdraw(command)
        for life in lives:
            life.close()
