"""What a function's code reads by name, such as ``self.gains["red"]``, found in its bytecode.

Source text would be simpler to search, but a function from a prompt or from ``exec`` has none.
"""

from __future__ import annotations

import dis
import enum
import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias


class Step(enum.Enum):
    """What is done with a variable, or with what the step before has given."""

    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()  # Its key is a constant.
    LENGTH = enum.auto()
    TYPE = enum.auto()
    ANY_ATTRIBUTE = enum.auto()  # It is given to a function such as vars().
    ASSIGNED = enum.auto()  # It, or a part of it, is the target of an assignment.
    CACHED = enum.auto()  # The code asks it for a key, and also assigns to that very key.


_Position: TypeAlias = tuple[int | None, int | None]


@dataclass
class Read:
    """One use of a variable. After its last step, the code may do anything with the value."""

    name: str
    is_global: bool
    line: int | None
    start: _Position | None  # of the expression, in the source
    steps: list[tuple[Step, Any]] = field(default_factory=list)  # Each has its name or key.

    def ends_with(self, attributes: Collection[str]) -> bool:
        return any(step is Step.ATTRIBUTE and key in attributes for step, key in self.steps[-1:])


class _Constant(NamedTuple):
    value: object


FORM = frozenset(["dtype", "itemsize", "nbytes", "ndim", "shape", "size"])
_EQUALITY = ("__eq__", "__ne__")
COMPARISONS = frozenset([*_EQUALITY, "__ge__", "__gt__", "__le__", "__lt__"])
_IDLE = frozenset(["EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"])
_ASSIGNMENTS = frozenset(
    ["STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR"]
)
# These instructions call special methods of an object that need have no name.
_CALLING = {
    "BEFORE_ASYNC_WITH": ("__aenter__", "__aexit__"),
    "LOAD_SPECIAL": ("__aenter__", "__aexit__"),
    "GET_AITER": ("__aiter__", "__anext__"),
}
_SHOWS_TEXT = ("LOAD_ATTR", "FORMAT_", "CONVERT_VALUE")
_READS_ANY_ATTRIBUTE = frozenset(["asdict", "astuple", "getattr", "vars"])


class Reads:
    """The reads of one code object, without those of the functions that are defined in it.

    It follows the top of the interpreter's stack for as long as that has only variables and
    constants. Any instruction that it does not know ends the reads there, so that the values count
    as wholly used. A new version of Python can then make the checks coarser, but not wrong.
    """

    def __init__(self, code: CodeType) -> None:
        self.all: list[Read] = []
        self.attributes: set[str] = set()  # These are read from objects that have no name.
        self.optional: set[str] = set()  # These are asked for in a way that allows their absence.
        self.compares_identity = False
        self.compared: list[object] = []  # These constants are compared by identity.
        self.imports: list[tuple[int, str]] = []  # Each module comes after its leading dots.
        self.matches_by_position = False  # A class pattern reads attributes that it does not name.
        self._cells = {*code.co_cellvars, *code.co_freevars}
        self._stack: list[Read | _Constant] = []
        # Each of these two has the spellings of a container and of its key.
        self._lookups: list[tuple[Read, int, object]] = []  # with the number of steps to it
        self._stores: list[object] = ["setdefault"]
        self._assigned: dict[int | None, set[str]] = {}  # Each line assigns to these variables.
        instructions = list(dis.get_instructions(code))
        for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
            if instruction.is_jump_target:
                self._end_reads()
            if instruction.opname not in _IDLE:
                self._follow(instruction, following.opname if following else "")
        # An expression that starts where an assignment does is its target, as in `self.n += 1`.
        targets = {_start(each) for each in instructions if each.opname in _ASSIGNMENTS} - {None}
        for read in self.all:
            if read.start in targets:
                read.steps.append((Step.ASSIGNED, None))
        for read, count, item in self._lookups:
            if item in self._stores and read.start not in targets:
                read.steps.insert(count, (Step.CACHED, None))

    def sources_of(self, variable: str) -> set[str]:
        """Return a variable, and those that a line which assigns to it unpacks or indexes."""
        found, count = {variable}, 0
        while count != (count := len(found)):
            lines = {line for line, names in self._assigned.items() if names & found}
            found |= {
                read.name
                for read in self.all
                if read.line in lines and all(step is Step.ITEM for step, _ in read.steps)
            }
        return found

    def _follow(self, instruction: dis.Instruction, following: str) -> None:
        name, value, stack = instruction.opname, instruction.argval, self._stack
        self.attributes.update(_CALLING.get(name, ()))
        if name.startswith(("STORE_FAST", "STORE_DEREF")) and instruction.positions:
            stored = value[: name.count("STORE")] if isinstance(value, tuple) else [value]
            self._assigned.setdefault(instruction.positions.lineno, set()).update(stored)
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            self._push(value, instruction, _start(instruction), is_global=name != "LOAD_DEREF")
            self.compares_identity |= name == "LOAD_GLOBAL" and value == "id"
        elif "LOAD_FAST" in name:
            self._load_locals(instruction)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Constant(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            if stack and isinstance(stack[-1], Read):
                if value == "setdefault":  # It stores whichever key it looks for.
                    self._lookups.append((stack[-1], len(stack[-1].steps), value))
                stack[-1].steps.append((Step.ATTRIBUTE, value))
                stack[-1].start = _start(instruction)
            else:
                self.attributes.add(value)
                self._end_reads()
        elif name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
            self._subscript()
        else:
            if name == "CALL":
                self._call(value, following)
            elif name == "IS_OP":
                self._compare_identity()
            elif name in ("COMPARE_OP", "CONTAINS_OP"):
                self._compare(instruction)
            elif name == "STORE_SUBSCR":
                self._stores.append([_spelling(each) for each in stack[-2:]])
            elif name in ("IMPORT_NAME", "IMPORT_FROM", "MATCH_CLASS"):
                self._note_names(name, value)
            self._end_reads()

    def _push(
        self, name: str, instruction: dis.Instruction, start: _Position | None, *, is_global: bool
    ) -> None:
        line = instruction.positions.lineno if instruction.positions else None
        self.all.append(read := Read(name, is_global, line, start))
        self._stack.append(read)

    def _load_locals(self, instruction: dis.Instruction) -> None:
        """From Python 3.13 on, one instruction may load two, or store one and load another."""
        value, start = instruction.argval, _start(instruction)
        names = list(value) if isinstance(value, tuple) else [value]
        if instruction.opname.startswith("STORE"):
            self._end_reads()
            names, start = names[1:], None
        for name in names:
            if name in self._cells:  # This hands the cell to an inner function.
                self._end_reads()
            else:
                self._push(name, instruction, start, is_global=False)
            start = None

    def _subscript(self) -> None:
        match self._stack[-2:]:
            case [Read() as read, _Constant(key)] if not isinstance(key, slice):
                read.steps.append((Step.ITEM, key))
                self._stack.pop()
                return
            case [Read() as read, key]:
                self._look_up(read, len(read.steps), key)
        self._end_reads()

    def _look_up(self, read: Read, count: int, key: Read | _Constant) -> None:
        """Note that the code looks for ``key`` in what the first ``count`` steps of a read give."""
        self._lookups.append((read, count, [(read.name, read.steps[:count]), _spelling(key)]))

    def _call(self, count: int, following: str) -> None:
        """Note the calls of built-in functions that use only a part of their argument."""
        if len(self._stack) <= count:
            return
        match self._stack[-count - 1 :]:
            case [Read("len", True, steps=[]), Read() as read]:
                read.steps.append((Step.LENGTH, None))
            case [Read("type", True, steps=[]), Read() as read]:
                if not following.startswith(_SHOWS_TEXT):
                    read.steps.append((Step.TYPE, None))
            case [Read("getattr" | "hasattr", True), Read() as read, _Constant(str(name)), *_]:
                read.steps.append((Step.ATTRIBUTE, name))
                self.optional.add(name)
                del self._stack[-count - 1]
            case [Read() as read, key, *_] if read.ends_with(["get"]):
                self._look_up(read, len(read.steps) - 1, key)

    def _note_names(self, instruction: str, argument: Any) -> None:
        """These instructions read from a module or an object that has no name in the code."""
        match instruction, self._stack[-2:]:
            case "IMPORT_NAME", [_Constant(int(dots)), _]:
                self.imports.append((dots, argument))
            case "IMPORT_FROM", _:
                self.attributes.add(argument)
            case "MATCH_CLASS", [*_, _Constant(tuple(names))]:
                self.attributes.update(names)
                self.matches_by_position |= argument > 0

    def _compare(self, instruction: dis.Instruction) -> None:
        """Python calls the operands' methods. Against a constant or a shape they are plain data."""
        match instruction.opname, self._stack[-2:]:
            case "CONTAINS_OP", [key, Read() as read]:
                self._look_up(read, len(read.steps), key)
        if not any(type(each) is _Constant or _is_form(each) for each in self._stack[-2:]):
            is_order = "<" in instruction.argrepr or ">" in instruction.argrepr
            self.attributes.update(COMPARISONS.difference(_EQUALITY) if is_order else _EQUALITY)

    def _compare_identity(self) -> None:
        match self._stack[-1:]:
            case [_Constant(None)]:
                return
            case [Read() as read] if read.ends_with(["__class__"]):  # A dataclass's == has this.
                return
            case [_Constant(value)]:
                self.compared.append(value)
        self.compares_identity = True

    def _end_reads(self) -> None:
        for function, argument in zip(self._stack, self._stack[1:], strict=False):
            if isinstance(function, Read) and isinstance(argument, Read):
                name = function.steps[-1][1] if function.steps else function.name
                if name in _READS_ANY_ATTRIBUTE:
                    argument.steps.append((Step.ANY_ATTRIBUTE, None))
        self._stack.clear()


def _spelling(value: Read | _Constant) -> object:
    return (value.name, value.steps[:]) if isinstance(value, Read) else value


def _is_form(value: Read | _Constant) -> bool:
    return isinstance(value, Read) and value.ends_with(FORM)


def _start(instruction: dis.Instruction) -> _Position | None:
    positions = instruction.positions
    if positions is None or positions.col_offset is None:
        return None
    return positions.lineno, positions.col_offset


@functools.lru_cache(maxsize=256)
def reads_of(code: CodeType) -> Reads:
    return Reads(code)
