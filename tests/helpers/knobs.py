"""The package's private thresholds, for tests that need one small or must know where it lies.

No other helper or test names them, so a constant that moves is mended here alone. Each is looked
up as its function is called, and a name that is gone fails just the tests that need it. A function
that takes ``monkeypatch`` sets a value until the test ends.
"""

from pkgutil import resolve_name
from typing import NamedTuple

# Commands


def lane_share():
    """Return how many commands one driver queue gets. Further ones are held."""
    return resolve_name("aclasync._engine.lanes.SHARE")


def set_turn(monkeypatch, seconds):
    """Set how long a task runs before its next async call yields."""
    monkeypatch.setattr("aclasync._engine.loop.TURN", seconds)
    monkeypatch.setattr("aclasync.ops._kernels.TURN", seconds)


def set_spin(monkeypatch, seconds):
    """Set how long a waiting task polls before it sleeps."""
    for name in ("CPU_SPIN", "GPU_SPIN"):
        monkeypatch.setattr(f"aclasync._engine.waiting.{name}", seconds)


def set_long_wait_patience(monkeypatch, seconds):
    """Set how soon the log names a map that holds up a wait."""
    monkeypatch.setattr("aclasync._engine.long_waits.PATIENCE", seconds)


def set_reset_patience(monkeypatch, seconds):
    """Set how long a command runs before the driver is asked whether the GPU was reset."""
    monkeypatch.setattr("aclasync._engine.lane_care.PATIENCE", seconds)


def set_largest_fill(monkeypatch, nbytes):
    """Set the most that one driver call fills."""
    monkeypatch.setattr("aclasync._backend.protocol.LARGEST_FILL", nbytes)


def set_trace_length(monkeypatch, records):
    monkeypatch.setattr("aclasync._engine.trace.MAX_RECORDS", records)


def set_last_release_patience(monkeypatch, seconds):
    """Set how long a closing context waits for the driver to let go of it."""
    monkeypatch.setattr("aclasync._backend.opencl.driver._LAST_RELEASE_SECONDS", seconds)


# Memory


def set_idle_pool_age(monkeypatch, seconds):
    """Set how long unused memory is kept on an idle device, and how often that is checked."""
    monkeypatch.setattr("aclasync._memory.releases.IDLE_AGE", seconds)


def set_busy_pool_age(monkeypatch, seconds):
    """Set how long unused memory is kept on a busy device."""
    monkeypatch.setattr("aclasync._memory.releases.BUSY_AGE", seconds)


def set_most_bytes_that_wait_for_release(monkeypatch, nbytes):
    """Set how much memory may wait for a good moment to go back to the driver."""
    monkeypatch.setattr("aclasync._memory.releases._MAX_BYTES", nbytes)


def set_idle_tensor_age(monkeypatch, seconds):
    """Set how long a tensor lies unused before an item that waits for its turn may displace it."""
    monkeypatch.setattr("aclasync._memory.idle.PATIENCE", seconds)


def set_pinning_cap(monkeypatch, nbytes):
    """Set the cap on pinned memory, which is half of what the host seems to have."""
    monkeypatch.setattr("aclasync._memory.pinned.physical_memory", lambda: 2 * nbytes)


def set_kept_sub_buffers(monkeypatch, count):
    """Set how many sub-buffers one tensor keeps for its views."""
    monkeypatch.setattr("aclasync._backend.opencl.handles._MAX_WINDOWS", count)


# Transfers


class TransferBorders(NamedTuple):
    """The sizes in bytes at which a transfer takes another path."""

    inline: int  # The loop copies this much itself,
    inline_alone: int  # and this much if it has nothing else to do.
    smallest_piece: int  # Threads move pieces of at least this size,
    largest_piece: int  # and of at most this.


def transfer_borders():
    return TransferBorders(
        resolve_name("aclasync._memory.staging.INLINE"),
        resolve_name("aclasync._memory.staging.INLINE_ALONE"),
        resolve_name("aclasync._memory.moves._SMALLEST_PIECE"),
        resolve_name("aclasync._memory.staging.PIECE"),
    )


def set_transfer_threads(monkeypatch, count):
    monkeypatch.setattr("aclasync._memory.staging.THREADS", count)


def set_largest_transfer_piece(monkeypatch, nbytes):
    monkeypatch.setattr("aclasync._memory.moves.PIECE", nbytes)


# Programs


def set_kept_programs(monkeypatch, count):
    """Set how many programs stay loaded though nothing uses them."""
    monkeypatch.setattr("aclasync._runtime.programs._MAX_UNUSED", count)


def set_trusted_file_age(monkeypatch, nanoseconds):
    """Set how old a file must be before its time stamp is trusted to show a change."""
    monkeypatch.setattr("aclasync._backend.source._FINE_TICK", nanoseconds)
    monkeypatch.setattr("aclasync._backend.source._COARSE_TICK", nanoseconds)


def set_ops_device(monkeypatch, **facts):
    """Have `aclasync.ops` write its kernels for a device with other facts, such as ``is_cpu``."""
    describe = resolve_name(name := "aclasync.ops._kernels.describe")
    monkeypatch.setattr(name, lambda device: describe(device)._replace(**facts))


# Streams


def set_blocking_input_patience(monkeypatch, seconds):
    """Set how long a stream that has ended waits for a read of its input."""
    monkeypatch.setattr("aclasync._streams.blocking_input._PATIENCE", seconds)


def set_shared_copy_size(monkeypatch, nbytes):
    """Set how large an array must be for items to share its copy."""
    monkeypatch.setattr("aclasync._streams.copying._SHARED_FROM", nbytes)


def set_write_through_patience(monkeypatch, seconds):
    """Set how long a read into an input's memory waits for the input's next item."""
    monkeypatch.setattr("aclasync._streams.turnstile.PATIENCE", seconds)
