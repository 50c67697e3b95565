"""The tensors and other resources that a function uses while it is being recorded."""

from __future__ import annotations

from .._core.errors import InvalidObjectStateError
from .._core.layout import Layout
from .._core.lifetime import Lifetime, ScopeState
from .._core.states import CLOSED
from .._memory.storage import Storage
from .._resources.caller import caller
from .._resources.interception import Interceptor, interceptor_of, recorded_line
from .._resources.view import View
from .._runtime.runtime import Runtime
from .operations import (
    Argument,
    Live,
    Origin,
    Part,
    Temporary,
)


class _StandInStorage(Storage):
    """The storage of a temporary or of an argument. It never has memory."""

    is_allocated: bool
    recorder: TensorTable

    @property
    def status(self) -> str:
        if self.state != CLOSED:
            return super().status
        return "closed: it was a stand-in of a function that was recorded, and never had memory"

    def check_memory(self) -> None:
        current = interceptor_of(self.recorder.runtime)
        if current is None:
            raise InvalidObjectStateError(
                f"{self.label} is a stand-in, which only the task that is being recorded can use"
            )
        if current is not self.recorder:
            raise current.refuse(
                f"uses {self.label}, made at {self.origin}, which an earlier call has kept: make "
                "what must last before, and write to that"
            )
        if not self.is_allocated:
            super().check_memory()


class TensorTable(Interceptor):
    """The base of `Recorder`. It gives each tensor a place, and notes what is asked of it."""

    _child: ScopeState  # This is the function's own scope.

    def __init__(self, runtime: Runtime, owner: ScopeState) -> None:
        super().__init__(runtime)
        self.saw_identity = False  # It has compared or hashed a tensor that is an argument.
        self._owner = owner
        self._tensors: list[Origin] = []
        self._places: dict[Storage, int] = {}  # in the table of tensors
        self._outer: dict[int, View] = {}  # the example or the live tensor at each of those places
        self._first_uses: dict[int, str] = {}  # the line for each tensor that is an argument
        self._needs: dict[Lifetime, None] = {}
        self._overlaps: list[tuple[Part, Part, bool]] = []
        self._first_serial = runtime.context.serial
        self._readonly: dict[int, bool] = {}

    def new_tensor(self, owner: ScopeState, layout: Layout, name: object, allocate: bool) -> View:
        return self._new_tensor(owner, layout, name, Temporary(layout, recorded_line()), allocate)

    def _new_tensor(
        self, owner: ScopeState, layout: Layout, name: object, origin: Origin, allocate: bool = True
    ) -> View:
        storage = _StandInStorage(self.runtime.allocator, owner, "tensor", name, caller(), layout)
        storage.recorder, storage.is_allocated = self, allocate
        self._places[storage] = len(self._tensors)
        self._tensors.append(origin)
        return View(self.runtime, (storage,), storage, layout)

    def allocate(self, storage: Storage) -> None:
        if not isinstance(storage, _StandInStorage):
            raise self.refuse(f"allocates {storage.label}, which can be done only once")
        if storage.is_allocated:
            raise InvalidObjectStateError(f"{storage.label} has memory already")
        storage.is_allocated = True

    def _is_argument(self, life: Lifetime) -> bool:
        place = self._places.get(life) if isinstance(life, Storage) else None
        return place is not None and isinstance(self._tensors[place], Argument)

    def check_closing(self, life: Lifetime) -> None:
        if self._is_argument(life) or life.serial <= self._first_serial:
            raise self.refuse(f"closes {life.label}, which it did not make")

    def check_adoption(self, life: Lifetime, heir: ScopeState) -> None:
        if isinstance(life, _StandInStorage) and self._child not in heir.lineage():
            raise self.refuse(
                f"hands {life.label} up, but each call would need a new one: write to a tensor "
                "that is an argument"
            )

    def _part(self, view: View) -> Part:
        storage = view.storage
        if storage not in self._places:
            if isinstance(storage, _StandInStorage):
                storage.check_memory()
            whole = View(self.runtime, (storage,), storage, storage.layout)
            self._places[storage] = len(self._tensors)
            self._outer[len(self._tensors)] = whole
            self._tensors.append(Live(whole))
        origin = self._tensors[place := self._places[storage]]
        if isinstance(origin, Live):
            for life in view.lives:
                self._keep(life)
        elif isinstance(origin, Argument) and origin.position not in self._first_uses:
            self._first_uses[origin.position] = recorded_line()
        return Part(place, view.layout, view.readonly, view.image)

    def note_identity(self, view: View) -> None:
        self.saw_identity |= self._is_argument(view.storage)

    def note_readonly(self, view: View) -> None:
        if self._is_argument(view.storage):
            place = self._places[view.storage]
            self._readonly[place] = self._outer[place].readonly

    def overlaps(self, one: View, other: View) -> bool:
        """Answer as the examples would. Each call then checks that its tensors do so too."""
        has_argument = self._is_argument(one.storage) or self._is_argument(other.storage)
        if one.storage is other.storage or not has_argument:
            return one.overlaps(other)
        first, second = self._part(one), self._part(other)
        if first.tensor not in self._outer or second.tensor not in self._outer:
            return False  # One is a temporary.
        answer = first.among(self._outer).overlaps(second.among(self._outer))
        self._overlaps.append((first, second, answer))
        return answer

    def _keep(self, life: Lifetime, *, is_checked: bool = False) -> None:
        """Keep a resource alive for as long as the recording."""
        if life in self._needs:
            return
        if not is_checked:
            self.runtime.check_open(life)
        lasts = life.owner in self._owner.lineage() or self._child in life.owner.lineage()
        if not (lasts or is_checked):
            raise self.refuse(
                f"uses {life.label}, of {life.owner.label}, which may close before a recording of "
                f"{self._owner.label}: record in that scope, or adopt() it"
            )
        self._needs[life] = None
        life.keep_for(self)

    @property
    def needs(self) -> tuple[Lifetime, ...]:
        """The resources that it has kept, and that a recording must keep in its turn."""
        return tuple(self._needs)

    def clear_up(self) -> None:
        """Close the stand-ins, and let go of what it has kept."""
        for storage in self._places:
            if isinstance(storage, _StandInStorage):
                storage.doom()
        for life in self._needs:
            life.let_go(self)
