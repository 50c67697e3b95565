"""Kernels: their limits, and which argument goes to which parameter."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Mapping, Sequence
from operator import index, itemgetter
from threading import get_ident
from typing import NoReturn, TypeAlias

from .._core.errors import AclError, InvalidArgumentError
from .._core.groups import usual_size
from .._core.lifetime import Lifetime
from .._core.signature import LOCAL, POINTER, VALUE, Declaration, Grid, check_grid
from .._runtime.programs import Loaded
from .._runtime.runtime import Runtime
from .arguments import bind_other, bind_tensor
from .array import view_behind
from .interception import interceptor_of
from .tensor import Tensor

_MAX_GRIDS = 256
# This matches the quotes and comments of C. A comment that is never closed takes the rest.
_NO_CODE = re.compile(r"""'\\?"'|"(?:\\.|[^"\\\n])*+"?|/\*.*?(?:\*/|\Z)|//[^\n]*""", re.DOTALL)
_LASTING_EFFECT = re.compile(r"\bprintf\s*\(|read_write\s+image")
_PLAIN = (type(None), int)
_Picker: TypeAlias = Callable[[Sequence[object]], Sequence[object]]


class KernelState:
    """What is behind a `Kernel`."""

    __slots__ = (
        "_grids",
        "_is_repeatable",
        "_orders",
        "_template",
        "count",
        "free",
        "handle",
        "info",
        "label",
        "life",
        "parameters",
        "reach",
        "runtime",
        "source",
        "takes_local",
    )

    def __init__(
        self, runtime: Runtime, life: Lifetime, loaded: Loaded, position: int, reach: object
    ) -> None:
        self.runtime = runtime
        self.life = life
        self.reach = reach  # While this lives, the program counts as reachable.
        self.info = loaded.compiled.kernels[position]
        self.handle = loaded.handle.kernels[position]
        self.label = f"kernel {self.info.name}"
        self.parameters = loaded.parameters(position)
        self.takes_local = LOCAL in [parameter.kind for parameter in self.parameters]
        # The positions of the parameters that are not bound, by their names.
        self.free = {parameter.name: n for n, parameter in enumerate(self.parameters)}
        self.count = len(self.parameters)  # So many arguments need no `arrange`; -1 once bound.
        self._template: list[object] = [None] * self.count  # It has the bound arguments.
        self._grids = loaded.grids[position]
        self.source = loaded.source
        self._is_repeatable = False if loaded.compiled.has_variables else None
        self._orders: dict[object, _Picker] = {}  # `arrange` keeps its results here.

    @property
    def signature(self) -> str:
        texts = [self.parameters[position].text for position in self.free.values()]
        return f"{self.info.name}({', '.join(texts)})"

    def arrange(self, args: Sequence[object], named: Mapping[str, object]) -> Sequence[object]:
        """Return an argument for each parameter, the bound ones included."""
        if (pick := self._orders.get(form := (len(args), *named))) is None:
            pick = self._orders[form] = _picker(self._order_of(len(args), list(named)))
        return pick((*self._template, *args, *named.values()))

    def _order_of(self, count: int, names: Sequence[str]) -> list[int]:
        """Check a form of call. Return where each argument is among the bound and given ones."""
        first = len(self._template)
        places = dict(zip(self.free.values(), range(first, first + count), strict=False))
        for place, name in enumerate(names, first + count):
            if name not in self.free or self.free[name] in places:
                self._refuse_name(name)
            places[self.free[name]] = place
        if (given := count + len(names)) != len(self.free):
            missing = [name for name, position in self.free.items() if position not in places]
            raise InvalidArgumentError(
                f"{self.signature} takes {len(self.free)} arguments, but got {given}"
                + (f"; missing: {', '.join(missing)}" if missing else "")
            )
        if len(self._orders) >= _MAX_GRIDS:
            self._orders.clear()
        return [places.get(position, position) for position in range(first)]

    def _refuse_name(self, name: str) -> NoReturn:
        if name in self.free:
            raise InvalidArgumentError(f"{self.signature} got `{name}` by position and by name")
        if any(parameter.name == name for parameter in self.parameters):
            raise InvalidArgumentError(f"`{name}` of {self.label} is bound already")
        raise InvalidArgumentError(f"{self.signature} has no parameter `{name}`")

    def refuse_argument(self, position: int, error: ValueError) -> NoReturn:
        """Raise what a parameter's check has found, and name the parameter."""
        if isinstance(error, AclError) and not isinstance(error, InvalidArgumentError):
            raise error
        raise InvalidArgumentError(
            f"argument {position} of {self.label}, `{self.parameters[position].text}`: {error}"
        ) from None

    def bind(self, named: Mapping[str, object]) -> KernelState:
        # Any thread may bind, such as an executor's caller. Only the context's own thread may look
        # at resources, so on another their checks are left to each launch.
        is_elsewhere = self.runtime.thread not in (None, get_ident())
        if not is_elsewhere:
            self.runtime.check_open(self.life)
        bound = copy.copy(self)
        bound.parameters, bound.free = self.parameters.copy(), self.free.copy()
        bound.count, bound._template, bound._orders = -1, self._template.copy(), {}
        for name, arg in named.items():
            if name not in self.free:
                self._refuse_name(name)
            bound._template[position := bound.free.pop(name)] = arg
            if is_elsewhere and self.parameters[position].kind != VALUE:
                continue
            if not interceptor_of(self.runtime):  # A recorder checks its stand-ins at the launch.
                try:
                    bound._check(position, arg)
                except ValueError as error:
                    self.refuse_argument(position, error)
        return bound

    def _check(self, position: int, arg: object) -> None:
        """Check an argument, and see that launches need not do it again."""
        parameter = self.parameters[position]
        if parameter.kind == VALUE:
            packed = parameter.pack(arg)
            self.parameters[position] = parameter = copy.copy(parameter)
            parameter.pack = lambda _: packed
        elif parameter.kind == POINTER and type(arg) is Tensor:
            bind_tensor(self.runtime, parameter, view_behind(arg))
        else:
            bind_other(self.runtime, parameter, arg, [], [])

    def grid(
        self, total: object, local: object, offset: object, device: int, round_up: bool = False
    ) -> Grid:
        """Check a launch's sizes on a device. The same sizes give the very same object again."""
        key = (total, local, offset, device, round_up)
        try:
            grid = self._grids[key]
            if type(total) is not int or offset is not None or type(local) not in _PLAIN:
                _refuse_floats(key[:3])
            return grid
        except (KeyError, TypeError):
            pass
        grid = self.grid_of(*key)
        if len(self._grids) >= _MAX_GRIDS:
            self._grids.clear()
        with contextlib.suppress(TypeError):  # Lists and arrays can change, and are no keys.
            self._grids[key] = grid
        return grid

    def grid_of(
        self, total: object, local: object, offset: object, device: int, round_up: bool
    ) -> Grid:
        """Do the same with no cache, which any thread may."""
        self.check_local_memory(0, device)
        max_items, info = self.runtime.devices[device].max_items, self.info
        grid = check_grid(info, device, max_items, (total, local, offset), round_up)
        if round_up and grid.local is None:
            local = usual_size(info, device, max_items, grid.total)
            return check_grid(info, device, max_items, (total, local, offset), round_up)
        return grid

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run on fresh copies of its tensors has no further effect."""
        if self._is_repeatable is None:
            texts = [_NO_CODE.sub(" ", text) for text in (self.source.text, *self.source.headers)]
            self._is_repeatable = not any(map(_LASTING_EFFECT.search, texts))
        return self._is_repeatable

    def check_local_memory(self, given: int, device: int) -> None:
        own, most = self.info.local_bytes[device], self.runtime.devices[device].local_memory
        if given + own > most:
            raise InvalidArgumentError(
                f"{self.label} would have {given + own} bytes of local memory ({own} of its "
                f"own and {given} in arguments), but the device has {most}"
            )


def _picker(places: Sequence[int]) -> _Picker:
    if len(places) > 1:
        return itemgetter(*places)
    return lambda args: [args[place] for place in places]


def _refuse_floats(sizes: tuple[object, ...]) -> None:
    """4.0 equals 4, and so finds its entry in a dict. This raises ``TypeError`` for it."""
    for size in sizes:
        for number in size if type(size) is tuple else () if size is None else (size,):
            index(number)


class KernelParameter(str):
    """A parameter's name, with what the compiler reports about it."""

    type_name: str
    """Its type as the source has it, without a pointer's star."""
    address_space: str
    """``"global"``, ``"constant"`` or ``"local"``; ``"private"`` for a value."""
    read_only: bool
    """Whether the kernel can only read what it points to."""


def _describe(declared: Declaration) -> KernelParameter:
    parameter = KernelParameter(declared.name)
    parameter.type_name, parameter.address_space = declared.type_name, declared.space
    parameter.read_only = declared.read_only
    return parameter


class Kernel:
    """One kernel of a `Program`, to give to `Queue.launch`."""

    __slots__ = ("_state",)

    def __init__(self, state: KernelState) -> None:
        self._state = state

    @property
    def name(self) -> str:
        """Its name in the source."""
        return self._state.info.name

    @property
    def parameters(self) -> tuple[KernelParameter, ...]:
        """The parameters that a launch must fill, in order. Each is its name, with attributes."""
        declarations = self._state.info.parameters
        return tuple(_describe(declarations[position]) for position in self._state.free.values())

    @property
    def max_work_group_size(self) -> int:
        """The most work-items that a group may have, on every device of the context."""
        return min(self._state.info.max_group)

    @property
    def preferred_multiple(self) -> int:
        """Work-groups whose size is a multiple of this run best."""
        return max(self._state.info.preferred_multiples)

    @property
    def local_memory(self) -> int:
        """The bytes of local memory that a work-group needs, apart from `Local` arguments."""
        return max(self._state.info.local_bytes)

    def bind(self, /, **arguments: object) -> Kernel:
        """Return the kernel with these arguments fixed. They are checked now, and only once.

        Any thread may call it. On another than the context's, only values are checked now, and
        tensors and the like at the launch.
        """
        return Kernel(self._state.bind(arguments))

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"{self._state.label} belongs to its context, and cannot be copied or pickled: pass "
            "its source, and build that where it is needed"
        )

    def __repr__(self) -> str:
        return f"<kernel {self._state.signature}>"


def kernel_of(value: object) -> KernelState:
    """Return what is behind the kernel that the user meant by ``value``, or refuse it."""
    if isinstance(value, Kernel):
        return value._state
    # A kernel called `release`, say, is hidden by that method.
    if isinstance(program := getattr(value, "__self__", None), HasKernels):
        return program[getattr(value, "__name__", "")]._state
    raise InvalidArgumentError(
        f"launch takes a kernel of a program from build(), such as program.name, not {value!r}"
    )


class HasKernels:
    """What this module needs of a `Program`."""

    def __getitem__(self, name: str) -> Kernel:
        raise NotImplementedError
