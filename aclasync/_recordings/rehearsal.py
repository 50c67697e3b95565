"""The making of a recording: two calls of its function, which must be alike."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from .._backend.protocol import DriverKernel
from .._core.errors import InvalidArgumentError
from .._core.lifetime import ScopeState
from .._core.lines import Line
from .._engine.loop import atomic
from .._resources.interception import cannot_record
from .._runtime.runtime import Runtime
from .arguments import Parameters, first_positions
from .comparison import compare
from .contract import Contract
from .operations import Launching, Recorded, walk
from .recorder import Recorder
from .recording import Recording
from .state import RecordingState
from .survey import Survey

R = TypeVar("R")
_MAX_OWN_KERNELS = 1024  # Further launches share their kernel with plain calls.


class Rehearsal(Generic[R]):
    """Records ``fn`` for the scope ``owner``.

    ``open_child`` gives a scope for one call of it, and ``state_of`` what is behind that.
    """

    def __init__(
        self,
        runtime: Runtime,
        owner: ScopeState,
        open_child: Callable[[], contextlib.AbstractAsyncContextManager[Any]],
        state_of: Callable[[Any], ScopeState],
        fn: Callable[..., Awaitable[R]],
        parameters: Parameters,
        examples: Sequence[object],
    ) -> None:
        self._runtime = runtime
        self._owner = owner
        self._open_child = open_child
        self._state_of = state_of
        self._fn = fn
        self._parameters = parameters
        self._args = examples
        self._examples = parameters.values_of(examples)
        self._recorders: list[Recorder] = []
        # A function that is refused between its two calls may have used up what it does only once.
        self._may_start_over = True

    async def record(self, name: object, origin: Line | None) -> Recording[R]:
        """Give each argument a stand-in of its own, so that later ones may be any objects.

        That will not do if one object is several examples, and the function can tell.
        """
        repeats = first_positions(self._parameters.leaves, self._examples)
        apart = {position: position for position in repeats}
        try:
            return await self._record(apart, name, origin)
        except Exception:
            if repeats == apart or not (self._may_start_over and self._compares_identity()):
                raise
        return await self._record(repeats, name, origin)

    def _compares_identity(self) -> bool:
        if any(recorder.saw_identity for recorder in self._recorders):
            return True
        return Survey(self._fn, (), ()).outside.compares_identity

    async def _record(
        self, repeats: dict[int, int], name: object, origin: Line | None
    ) -> Recording[R]:
        recorders = self._recorders = []
        first = second = None
        try:
            # The first call's scope stays open, so that the second is told if it uses its tensors.
            async with self._open_child() as first_scope:
                args, first = await self._call(first_scope, repeats)
                self._may_start_over = False
                survey = Survey(self._fn, [first_scope, *args], recorders[0].uploads)
                async with self._open_child() as second_scope:
                    with _noting_second_call():
                        _, second = await self._call(second_scope, repeats)
            if first is None or second is None:
                raise recorders[-1].refuse("cancels its own scope")
            self._raise_refusal()
            compare(first, second)
            self._complete(survey)
            self._may_start_over = True
            # With one stand-in for two arguments, `x in [y]` no longer shows that it compares.
            survey.outside.compares_identity |= len(set(repeats.values())) < len(repeats)
            return await self._keep(second, survey, repeats, name, origin)
        except Exception as error:
            self._raise_refusal(instead_of=error)
            raise
        finally:
            for recorder in recorders:
                recorder.clear_up()

    async def _call(self, scope: Any, repeats: dict[int, int]) -> tuple[list[object], Recorded]:
        recorder = Recorder(self._runtime, self._owner, self._parameters, self._examples)
        self._recorders.append(recorder)
        with recorder.intercepting():
            args = recorder.stand_ins(self._state_of(scope), repeats)
            returned = await self._fn(scope, *args)
        self._raise_refusal()
        return args, recorder.finish(args, returned)

    def _raise_refusal(self, instead_of: Exception | None = None) -> None:
        """Raise the first refusal, which the function may have caught or turned into another."""
        refusal = next((each.refusal for each in self._recorders if each.refusal), None)
        if refusal is not None and refusal is not instead_of:
            raise refusal from None

    def _complete(self, survey: Survey) -> None:
        """Add what only the calls have shown to what the survey has found."""
        first, second = self._recorders
        if change := survey.own_change():
            raise cannot_record(
                f"each call changes what the next one reads: {change}. Do that outside, and make "
                "the value an argument"
            )
        for pair in zip(first.uploads, second.uploads, strict=False):
            survey.watch_upload(*pair)
        for inner in second.inner:
            survey.outside.include(inner)
        survey.outside.compares_identity |= second.saw_identity

    @atomic
    async def _keep(
        self,
        recorded: Recorded,
        survey: Survey,
        repeats: dict[int, int],
        name: object,
        origin: Line | None,
    ) -> Recording[R]:
        self._runtime.check()
        self._owner.check()
        needs = self._recorders[-1].needs
        state = RecordingState(self._runtime, self._owner, name, origin, recorded, needs)
        try:
            contract = Contract(state, self._parameters, survey.outside, repeats)
            try:
                examples = self._parameters.values_of(self._args)
                if survey.outside.compares_identity:
                    contract.check_identity(examples)
            except InvalidArgumentError as error:
                raise cannot_record(str(error)) from None
            await self._copy_kernels(state)
            state.check_with(examples)
        except BaseException:
            state.doom()
            raise
        return Recording(state, contract, self._fn)

    async def _copy_kernels(self, state: RecordingState) -> None:
        runtime, launches = self._runtime, walk(state.recorded.operations)
        originals = {id(op): op.kernel.handle for op in launches if isinstance(op, Launching)}
        if not originals:
            return
        driver, made = runtime.need_driver("launch"), dict[int, DriverKernel]()

        def copy() -> None:
            for key, kernel in islice(originals.items(), _MAX_OWN_KERNELS):
                made[key] = runtime.dispatcher.inbox.call_exclusively(
                    partial(driver.copy_kernel, kernel)
                )

        try:
            await runtime.waiter.offload_to_the_end(runtime.driver_threads, "copy kernels", copy)
            runtime.check_open(state)
        except BaseException:
            for kernel in made.values():
                runtime.releaser.discard(kernel)
            raise
        state.kernels = made


@contextlib.contextmanager
def _noting_second_call() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note("record() calls the function twice, and this came from the second call")
        raise
