"""The pinning of a caller's own array."""

from __future__ import annotations

from functools import partial

from .._core.errors import InvalidArgumentError
from .._core.lifetime import ScopeState
from .._core.types import NDArray, format_bytes
from .._engine.loop import atomic
from .._memory.moves import bytes_of
from .._memory.pinned_ranges import PinnedRange
from .._runtime.runtime import Runtime
from .caller import caller
from .host_arrays import own_memory
from .resource import Resource


class Pinning(Resource):
    """Keeps an array pinned, from `Scope.pin`, until it closes."""

    __slots__ = ("_range",)

    def __init__(self, runtime: Runtime, pinned: PinnedRange) -> None:
        super().__init__(runtime, pinned)
        self._range = pinned

    @atomic
    async def aclose(self) -> None:
        """End the pinning once the transfers that use it have ended, and wait for that.

        Cancellation: it still ends, by the end of its scope.
        """
        await super().aclose()
        if (release := self._range.owner.last_release) is not None and not self._runtime.closed:
            await self._runtime.waiter.wait_all([release])

    def _details(self) -> tuple[str, ...]:
        return (format_bytes(self._range.end - self._range.start),)


def bytes_to_pin(array: object) -> NDArray:
    plain = own_memory(array, "pin")
    if not plain.flags.forc:
        raise InvalidArgumentError(
            "pin takes a contiguous array: pin the one that this is a view of"
        )
    return bytes_of(plain.ravel("K"))


async def pin(runtime: Runtime, owner: ScopeState, memory: NDArray) -> Pinning:
    host, ranges = runtime.host, runtime.pinned_ranges
    pinned = PinnedRange(ranges, owner, caller(), memory)
    try:
        if runtime.backend.shared or not memory.nbytes:
            pass
        elif host.block_under(memory) is not None:
            await runtime.waiter.offload(
                runtime.driver_threads, "pin memory", partial(host.pin, memory)
            )
        elif (other := ranges.add(pinned)) is not None:
            pinned.need((other,))
        else:
            # An earlier pinning of the same bytes may be on its way back to the driver.
            await runtime.waiter.wait_all(runtime.releaser.pending())
            undo = partial(host.unpin, nbytes=memory.nbytes)
            handle = await runtime.waiter.offload_to_the_end(
                runtime.driver_threads, "pin memory", partial(host.pin_bytes, memory), undo
            )
            pinned.handle = handle
            if pinned.state:
                ranges.remove(pinned)
        runtime.check_open(pinned)
    except BaseException:
        pinned.doom()
        raise
    return Pinning(runtime, pinned)
