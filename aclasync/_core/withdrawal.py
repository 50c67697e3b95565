"""Which commands a scope that ends early takes back, and what that leaves invalid."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import takewhile

from .command import PATCH, REPLACES, WRITES, Allocation, Command, Join, Use
from .ledger import Ledger
from .states import DONE, HELD


def lasting_writes(command: Command, owner: Ledger) -> list[Use]:
    """Return the command's writes to memory that outlives the scope of ``owner``."""
    return [
        (allocation, lo, hi, PATCH)
        for allocation, lo, hi, mode in command.action.uses
        if mode & WRITES and lo < hi and (allocation.owner is not owner or allocation.is_imported)
    ]


def needless(commands: Sequence[Command], stays: Callable[[Command], bool]) -> list[Command]:
    """Return the held commands that nothing which runs depends on, the latest first."""
    verdicts: dict[Command, bool] = {}
    for command in reversed(commands):
        if command.state == HELD and not command.must_run and not stays(command):
            verdicts[command] = _is_needed(command, verdicts)
    return [c for c, is_needed in verdicts.items() if not is_needed and not isinstance(c, Join)]


def _is_needed(command: Command, verdicts: dict[Command, bool]) -> bool:
    """Whether a later command that runs would give another result without this one."""

    def runs(other: Command) -> bool:
        return other.state < DONE and other.owner is not None and verdicts.get(other, True)

    def is_read(allocation: Allocation, lo: int, hi: int, later: Iterable[Command]) -> bool:
        for other in later:
            if isinstance(other, Join):
                claim = None if other.of_readers else other.claim
                if claim is not None and claim[0] is allocation and claim[1] < hi and lo < claim[2]:
                    if other not in verdicts:
                        verdicts[other] = is_read(*claim[:3], other.followers or ())
                    if verdicts[other]:
                        return True
            elif runs(other) and any(
                used is allocation and max(a, lo) < min(b, hi) and not how & REPLACES
                for used, a, b, how in other.action.uses
            ):
                return True
        return False

    followers = command.followers or ()
    if any(runs(other) and command in other.after for other in followers):
        return True
    for allocation, lo, hi, mode in command.action.uses:
        later: Iterable[Command] = followers
        if allocation.is_coarse:  # An edge may lead through a writer of other bytes.
            later = takewhile(lambda other: other is not command, reversed(allocation.commands))
        if mode & WRITES and is_read(allocation, lo, hi, later):
            return True
    return False


def casualties(
    owner: Ledger, commands: Collection[Command], withdrawn: Sequence[Command]
) -> dict[Command, list[Use]]:
    """Return the bytes that are invalid once ``withdrawn``, of the scope's ``commands``, are gone.

    A tensor keeps its earlier contents if it had any, and none of the scope's writes to it runs.
    """
    gone = set(withdrawn)
    running = [command for command in commands if command not in gone]
    written = {use[0] for command in running for use in lasting_writes(command, owner)}
    is_intact: dict[Allocation, bool] = {}
    for command in reversed(withdrawn):  # The first write to each tensor decides.
        for allocation, *_ in lasting_writes(command, owner):
            if allocation not in is_intact:
                is_begun = allocation in written or allocation.was_written_by(owner)
                is_intact[allocation] = not is_begun and _has_contents(allocation, command)
    spoiled: dict[Use, Command] = {}  # Of equal writes, the latest speaks for all.
    for command in withdrawn:
        for use in lasting_writes(command, owner):
            if not is_intact[use[0]]:
                spoiled.setdefault(use, command)
    result: dict[Command, list[Use]] = {}
    for use, command in spoiled.items():
        result.setdefault(command, []).append(use)
    return result


def _has_contents(allocation: Allocation, command: Command) -> bool:
    """Whether anything that was called before ``command`` writes the allocation."""
    earlier = takewhile(lambda other: other is not command, allocation.commands)
    return bool(allocation.is_imported or allocation.writer is not None) or any(
        used is allocation and lo < hi and mode & WRITES
        for other in earlier
        for used, lo, hi, mode in other.action.uses
    )
