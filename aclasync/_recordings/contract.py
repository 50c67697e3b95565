"""What must hold for a recording to give what its function would, and the check of each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from .._backend.protocol import address_of
from .._core.errors import InvalidArgumentError
from .._core.types import NDArray
from .._resources.array import Region
from .._resources.host_arrays import writable_memory
from .._resources.view import View
from .._runtime.runtime import Runtime
from .arguments import ExpectedNumber, Parameters, first_positions
from .operations import Recorded
from .outside import Outside
from .stand_ins import StandIn, Values


class Misfit(InvalidArgumentError):
    """The arguments of a call are unlike the examples, though the function may take them."""


class Made(Protocol):
    """A `RecordingState`."""

    runtime: Runtime
    recorded: Recorded

    @property
    def label(self) -> str: ...


class Contract:
    """It holds the user's own objects, so only a `Recording` may keep it, and no scope.

    An object that keeps a recording of its own method could otherwise never be reclaimed.
    """

    def __init__(
        self,
        state: Made,
        parameters: Parameters,
        outside: Outside,
        repeats: Mapping[int, int],
    ) -> None:
        self.outside = outside
        self._label, recorded = state.label, state.recorded
        self._input_copies = state.runtime.input_copies
        self._parameters = parameters
        self._outs = recorded.outs
        self._late_uploads = recorded.late_uploads
        self._repeats = repeats  # This is `first_positions` of what the function was given.

    def take(self, args: Sequence[object]) -> Values:
        """Check a call, and return its values."""
        expected, values = self._parameters.expected, list[object]()
        if len(args) != len(expected):
            raise InvalidArgumentError(
                f"{self._label} takes {len(expected)} arguments, but got {len(args)}"
            )
        try:
            for parameter, arg in zip(expected, args):  # noqa: B905
                parameter.take(arg, values)
            if self._outs:
                self._check_outs(values)
            if self.outside.compares_identity:
                self.check_identity(values)
        except InvalidArgumentError as error:
            raise Misfit(f"cannot call {self._label}: {error}") from None
        if change := self.outside.change():
            raise InvalidArgumentError(
                f"cannot call {self._label}, since what its function reads has changed: {change}. "
                "Record it again, or make that an argument, or keep it in a tensor and write() that"
            )
        return values

    def check_identity(self, values: Values) -> None:
        """No stand-in can notice ``is``, so the arguments must be to each other as those were."""
        leaves = self._parameters.leaves
        for leaf in leaves:
            if (known := self.outside.comparable.get(id(values[leaf.given]))) is not None:
                raise InvalidArgumentError(
                    f"the function compares objects by identity, and {leaf.where} is {known[1]}, "
                    "which it also names, but a stand-in never is: decide that outside it"
                )
        repeats = first_positions(leaves, values)
        for leaf in leaves:
            if (
                type(leaf) is not ExpectedNumber
                and repeats[leaf.given] != self._repeats[leaf.given]
            ):
                first = min(repeats[leaf.given], self._repeats[leaf.given])
                other = next(each.where for each in leaves if each.given == first)
                now, then = (
                    ("one object", "two") if first == repeats[leaf.given] else ("two", "one")
                )
                raise InvalidArgumentError(
                    f"the function compares objects by identity, and {other} and {leaf.where} are "
                    f"{now}, but were recorded as {then}: record it with examples that are alike"
                )

    def _check_outs(self, values: Values) -> None:
        for position in self._outs:
            if not isinstance(given := values[position + 1], StandIn):
                if self._input_copies:
                    values[position] = given = self._input_copies.unlocked(values[position])
                writable_memory(given, self._parameters.where(position))
        if self._late_uploads and (clash := self._find_clash(values)):
            out, source = map(self._parameters.where, clash)
            raise InvalidArgumentError(
                f"it reads into {out} and then uploads {source}, so those two must not overlap"
            )

    def _find_clash(self, values: Values) -> tuple[int, int] | None:
        """Return an array that is read into, and one with bytes of it that is uploaded later.

        A call takes the contents of all its uploads before it reads anything. The arrays are gone
        through by address, so that only those whose spans meet are compared.
        """
        outs, uploads = self._outs, self._late_uploads
        spans = [
            (*_span(values[position]), is_out, position)
            for is_out, positions in ((True, outs), (False, uploads))
            for position in positions
            if type(values[position]) is np.ndarray
        ]
        reaching: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        for start, end, is_out, position in sorted(spans):
            others = reaching[not is_out] = [
                pair for pair in reaching[not is_out] if pair[0] > start
            ]
            for _, other in others:
                out, source = (position, other) if is_out else (other, position)
                is_later = out != source and outs[out] < uploads[source]
                if is_later and np.shares_memory(values[out], values[source]):
                    return out, source
            reaching[is_out].append((end, position))
        return None


def _span(array: NDArray) -> tuple[int, int]:
    """Return the addresses between which an array's elements lie."""
    if array.flags.c_contiguous:
        return (start := address_of(array)), start + array.nbytes
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data
    low, high = sum([r for r in reaches if r < 0]), sum([r for r in reaches if r > 0])
    return first + low, first + high + array.itemsize


def check_answers(label: str, recorded: Recorded, tensors: Mapping[int, View]) -> None:
    """Refuse tensors for which `is_readonly` or `overlaps` would tell the function otherwise."""
    for place, answer in recorded.readonly.items():
        if Region(tensors[place]).is_readonly != answer:
            then, now = ("a", "is none") if answer else ("no", "is one")
            raise Misfit(
                f"{label} was recorded for {then} readonly() view, but the view of "
                f"{tensors[place].life.label} {now}: record it with examples that are like these"
            )
    for one, other, answer in recorded.overlaps:
        first, second = one.among(tensors), other.among(tensors)
        if Region(first).overlaps(Region(second)) != answer:
            names = " and ".join(dict.fromkeys([first.life.label, second.life.label]))
            then, now = ("overlap", "do not") if answer else ("do not overlap", "do")
            raise Misfit(
                f"{label} was recorded for tensors that {then}, but got views of {names} that "
                f"{now}: record it with examples that overlap as these do"
            )
