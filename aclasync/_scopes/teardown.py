"""The end of a scope, once its tasks have finished: withdraw, drain, close and report."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

from .._core.command import Command
from .._core.graph import behind_obstacles
from .._core.lifetime import Lifetime, ScopeState
from .._core.states import CLOSED, DONE, DRAINING, HELD, OPEN
from .._core.withdrawal import casualties, lasting_writes, needless
from .._engine.deadline import CloseDeadline
from .._engine.loop import drop_cancelled_frames, gravest, is_ctrl_c
from .._resources.queue_state import QueueState
from .._resources.resource import drain, find_stuck
from .._runtime.runtime import Runtime

_log = logging.getLogger("aclasync")

_BATCH = 128  # Closing this many resources takes about a millisecond.


async def tear_down(
    runtime: Runtime,
    owner: ScopeState,
    deadline: CloseDeadline,
    outcome: BaseException | None,
    *,
    early: bool,
    cancelled_from_outside: bool,
) -> tuple[BaseException | None, list[BaseException]]:
    """Close all that ``owner`` has. ``early`` is whether it ends by error or cancellation.

    Returns the exception that is in flight now, and the errors that the teardown met.
    """
    lives = list(owner.lives)
    if owner.has_adopted:
        lives.sort(key=attrgetter("serial"))
    busy: list[Lifetime] = []
    for count, life in enumerate(lives, 1):
        if life.state == OPEN and life.owner is owner:
            life.state = DRAINING
        if life.commands or (runtime.context.active and life.last_points()):
            busy.append(life)
        if not count % _BATCH:
            outcome = await _pause(runtime, outcome, deadline)
    errors: list[BaseException] = []
    if busy or len(lives) > _BATCH:
        runtime.context.closing[owner] = (lives, owner.account if owner.has_account else None)
    if busy:
        early = early or outcome is not None
        outcome = await _drain(
            runtime, owner, busy, deadline, outcome, early, cancelled_from_outside
        )
        if runtime.order.pending and any(life.commands for life in busy):
            errors += _unstick(runtime, owner, busy)
        busy.clear()
    while True:
        errors += _close(runtime, owner, lives[-_BATCH:])
        del lives[-_BATCH:]
        if not lives:
            break
        outcome = await _pause(runtime, outcome, deadline)
    if owner is runtime.root and owner.lives:
        _close_by_force(runtime)
    if (release := owner.last_release) is not None:
        outcome = await deadline.wait_shielded(
            lambda: runtime.waiter.wait_all([release], deadline), outcome
        )
    runtime.context.closing.pop(owner, None)
    if owner.unseen:
        errors += [error for error, _ in owner.unseen.values()]
        for failure in reversed(tuple(owner.unseen)):  # The last to be seen keeps its traceback.
            failure.see(owner)
    return outcome, errors


async def _pause(
    runtime: Runtime, outcome: BaseException | None, deadline: CloseDeadline
) -> BaseException | None:
    """Give other tasks a turn, whatever interrupts this one."""
    return await deadline.wait_shielded(runtime.loop.checkpoint, outcome)


async def _drain(
    runtime: Runtime,
    owner: ScopeState,
    lives: Collection[Lifetime],
    deadline: CloseDeadline,
    outcome: BaseException | None,
    early: bool,
    cancelled_from_outside: bool,
) -> BaseException | None:
    if not early:
        try:
            await drain(runtime, lives, deadline)
            return outcome
        except BaseException as interruption:
            drop_cancelled_frames(interruption)
            outcome = gravest(outcome, interruption)
            deadline.notice(interruption)

    owner.ends_early = True

    def withdraw_all() -> None:
        own = _own_commands(lives)
        _withdraw(runtime, owner, own, needless(own, lambda command: False))

    runtime.dispatcher.poll()  # A pyopencl event that has completed holds nothing up.
    # Any task but the main one meets Ctrl-C as a cancellation from outside.
    last = runtime.dispatcher.called_before_ctrl_c if cancelled_from_outside else 0
    by_ctrl_c = last and any(command.serial <= last for command in _own_commands(lives))
    if by_ctrl_c or deadline.met_ctrl_c or is_ctrl_c(outcome):
        withdraw_all()
    else:
        _withdraw_all_but_lasting(runtime, owner, lives)
    deadline.on_ctrl_c = withdraw_all
    try:
        return await deadline.wait_shielded(lambda: drain(runtime, lives, deadline), outcome)
    finally:
        deadline.on_ctrl_c = None


def _own_commands(lives: Iterable[Lifetime]) -> list[Command]:
    """Return the commands of the scope's queues, in call order."""
    own = [command for life in lives if type(life) is QueueState for command in life.commands]
    return sorted(own, key=attrgetter("serial"))


def _withdraw_all_but_lasting(
    runtime: Runtime, owner: ScopeState, lives: Collection[Lifetime]
) -> None:
    """Let the commands run whose results outlive the scope, as far as they can be waited for."""

    def lasts(command: Command) -> bool:
        return bool(lasting_writes(command, owner))

    with runtime.dispatcher.paused():
        own = _own_commands(lives)
        _withdraw(runtime, owner, own, needless(own, lasts))
        # This comes second, since some were behind a map only by way of those that have gone.
        own = _own_commands(lives)
        if stuck := behind_obstacles(own, lambda obstacle: True):
            _withdraw(runtime, owner, own, needless(own, lambda c: c not in stuck and lasts(c)))


def _withdraw(
    runtime: Runtime, owner: ScopeState, own: Sequence[Command], chosen: Sequence[Command]
) -> None:
    """Withdraw ``chosen``, which lists some of the scope's ``own`` commands, the latest first."""
    spoiled = casualties(owner, own, chosen)
    # Memory that the scope itself imported is the user's again, and cannot be marked.
    for label in {use[0].label for uses in spoiled.values() for use in uses if use[0].state}:
        _log.warning("%s ended early, and left %s partly written", owner.label, label)
    with runtime.dispatcher.paused():  # Otherwise, withdrawing one could start the next.
        for command in reversed(chosen):  # This way, each follower inherits edges only once.
            uses = [use for use in spoiled.get(command, ()) if use[0].owner is not owner]
            runtime.dispatcher.withdraw(command, uses)


def _unstick(
    runtime: Runtime, owner: ScopeState, lives: Collection[Lifetime]
) -> list[BaseException]:
    """Withdraw the scope's commands that wait for a map which will not end before it does."""
    errors: list[BaseException] = []
    waiter = runtime.waiter
    behind_caller = waiter.stuck_on_caller([c for life in lives for c in life.commands])
    for life in lives:
        victim = next((c for c in life.commands if c in behind_caller and c.state == HELD), None)
        if victim is not None and not (life.retains or life.maps):
            life.reported = True
            task = runtime.loop.task()
            errors = errors or [waiter.maps.error(task, victim, behind_caller[victim])]
    stuck, own = find_stuck(runtime, lives), _own_commands(lives)
    _withdraw(runtime, owner, own, needless(own, lambda command: command not in stuck))
    return errors


def _close(runtime: Runtime, owner: ScopeState, lives: list[Lifetime]) -> list[BaseException]:
    """Close what can be closed, the youngest first. The rest is left to the context."""
    leaks: list[BaseException] = []
    for life in reversed(lives):
        if life.state == CLOSED or life.owner is not owner:
            continue
        life.doom()
        if life.state == CLOSED:
            continue
        is_at_fault = life.retains or life.maps or (life.commands and life.origin)
        if is_at_fault and not life.reported:
            leaks.append(life.leak())
        life.move_to(runtime.root)
    return leaks


def _close_by_force(runtime: Runtime) -> None:
    lives = sorted(runtime.root.lives, key=attrgetter("serial"), reverse=True)
    with runtime.dispatcher.paused():
        for life in lives:
            for access in tuple(life.maps.values()):
                access.revoke()
        for command in reversed(tuple(runtime.order.pending)):
            if command.state < DONE:
                runtime.dispatcher.withdraw(command)
    for life in lives:
        if life.state != CLOSED:
            life.close()
