"""What the dispatcher needs of the layers above it."""

from __future__ import annotations

from .._core.command import Command, Point


class Supervisor:
    """`Runtime` is the real one. Waits for events of no context need none of this."""

    def admit(self, command: Command) -> None:
        """Check a user's command that could not go to the driver at once, or refuse it."""

    def report(self, point: Point) -> None:
        """The call has failed."""

    def report_loss(self) -> None:
        """The context is lost."""

    def retry_later(self, command: Command) -> bool:
        """The driver had no memory for the command. Say whether `retry` will be called for it."""
        return False

    def holds_back(self, command: Command) -> bool:
        """Say whether a command must wait for tensors that are away. It is then retried."""
        return False

    def note_end(self, point: Point | None) -> None:
        """That call has ended, or else some others have, while the dispatcher `is_observed`."""
