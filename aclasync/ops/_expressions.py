"""From the tree of an expression to plain C: its names, and the types of its parts."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections import ChainMap, Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pycparser import c_ast

from .. import InvalidArgumentError
from . import _complex, _functions
from ._arithmetic import Refusal, Value, fits, typed
from ._complex import ComplexArithmetic
from ._functions import ONE_ELEMENT, USE_INDEX
from ._text import NO_POINTERS, Node, Text
from ._types import (
    BOOL,
    COMPLEX_TYPES,
    FLOAT,
    LONG,
    TYPES,
    UINT,
    ULONG,
    DType,
    Function,
    Index,
    Signature,
    c_type,
    value_type,
)

_MAX_NESTING = 200  # Clang stops at 256 brackets within one another.

STEPS = {"++": "+", "p++": "+", "--": "-", "p--": "-"}
_INTEGER = re.compile(r"(0[xX][\da-fA-F_]+|0[bBoO][\d_]+|[\d_]+)([uU]?[lL]{0,2}|[lL]{1,2}[uU])")
_SWIZZLE = re.compile(r"([xyzw]+)|[sS]([\da-fA-F]+)")
_MODULES = ("np", "numpy", "math", "cp", "cupy", "torch")
_FIELD_HINTS = {
    "astype": "write a cast such as (float)(x)",
    "real": "this is real already",
    "imag": "this is real, so write 0",
}


def _dtypes(signature: Signature) -> dict[str, DType]:
    """Return the dtype of each operand that has one, which a Python number has not."""
    dtypes = {}
    for name, kind, _ in signature:
        if not isinstance(kind, type) or issubclass(kind, (np.number, np.bool_, bool)):
            dtypes[name] = np.dtype(kind)
            c_type(dtypes[name])
        elif issubclass(kind, Index):
            dtypes[name] = LONG
        elif not issubclass(kind, (int, float, complex)):
            hint = "; upload() it first" if kind is np.ndarray else ""
            raise InvalidArgumentError(
                f"{name} must be a tensor, a number or ops.index(), not {kind.__name__}{hint}"
            )
    return dtypes


@dataclass
class Variable:
    value: Value
    shape: tuple[int, ...] = ()
    is_set: bool = True
    is_const: bool = False


class Expressions:
    """One walk over one text. ``result`` is the dtype of an expression, and None for statements."""

    def __init__(
        self, role: str, text: str, signature: Signature, has_doubles: bool, result: DType | None
    ) -> None:
        dtypes = _dtypes(signature)
        every = [*dtypes.values(), *([] if result is None else [result])]
        common = np.result_type(BOOL, *every)
        self._arithmetic = ComplexArithmetic(has_doubles, common if common.kind in "iu" else LONG)
        for dtype in every:
            self._arithmetic.check_supported(dtype)
        self._has_axes = {name: has_axes for name, _, has_axes in signature}
        self.text = Text(role, text, self._has_axes)
        self._is_expression = result is not None
        self._variables: ChainMap[str, Variable] = ChainMap()
        for name, kind, _ in signature:
            if name in dtypes:
                value = self._arithmetic.input(name, dtypes[name])
            elif isinstance(kind, type) and issubclass(kind, complex):
                value = self._arithmetic.python_complex(name)
            else:
                is_integer = isinstance(kind, type) and issubclass(kind, int)
                value = self._arithmetic.python_number(name, is_integer)
            self._variables[name] = Variable(value)
        self._typed_operands = dtypes.keys()
        self._used: set[str] = set()
        self._outputs: dict[str, None] = {}
        self._mentions: Counter[str] = Counter()  # It counts the names in the current statement.

    def finish(self, code: str) -> Function:
        """Return the function, with only the inputs and helpers that ``code`` has come to name."""
        for name in self._has_axes:
            if name not in self._used:
                raise self.text.error(f"{name} is not used in the {self.text.role}")
        steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", code))
        if max(itertools.accumulate(steps), default=0) > _MAX_NESTING:
            raise self.text.too_deep()
        words = set(re.findall(r"\w+", code))
        inputs = [
            each
            for each in self._arithmetic.inputs.values()
            if each.variable in words or each.name in self._typed_operands
        ]
        helpers = {name: text for name, text in self._arithmetic.helpers.items() if name in words}
        return Function(code, inputs, list(self._outputs), helpers)

    @contextlib.contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        """Point a refusal at ``node``, unless a part of it has taken the blame."""
        try:
            yield
        except Refusal as refusal:
            raise self.text.error(str(refusal), self.text.place(node)) from None

    # Targets and types

    def _target(self, node: Node) -> Value:
        """Translate what is assigned to, and note that it is."""
        base = node
        while isinstance(base, (c_ast.ArrayRef, c_ast.StructRef)):
            base = base.name
        with self._at(node):
            if not isinstance(base, c_ast.ID):
                self._value(node)  # An error in it may have a better explanation.
                raise Refusal("only a name or an element of an array can be assigned to")
            if (variable := self._variables.get(base.name)) is None:
                reason = f"{base.name} is no operand: pass it, or declare it as float {base.name}"
                raise self.text.compile_error(reason, self.text.place(base))
            if variable.is_const:
                raise Refusal(f"{base.name} is const")
            variable.is_set = True
            target = self._value(node)
            if base.name in self._has_axes:
                self._add_output(base.name)
            return target

    def _add_output(self, name: str) -> None:
        if self._is_expression:
            raise Refusal(f"the {self.text.role} cannot assign to {name}")
        if self._has_axes[name] is None:
            raise Refusal(f"{name} is assigned to, so it must be a tensor")
        if not self._has_axes[name] and any(self._has_axes.values()):
            raise Refusal(f"{name} is 0-d, and every element would assign to it; use reduce()")
        self._outputs[name] = None

    def _type(self, node: Node) -> DType:
        words = list(getattr(node.type, "names", ())) if isinstance(node, c_ast.TypeDecl) else None
        if words is None:
            raise Refusal(NO_POINTERS)
        name = " ".join(word for word in words if word not in ("signed", "unsigned")) or "int"
        name = re.sub(r"^(short|long)(?: long)?(?: int)?$", r"\1", name)
        name = {"size_t": "ulong", "ptrdiff_t": "long"}.get(name, name)
        dtype = (TYPES | COMPLEX_TYPES).get("u" * ("unsigned" in words) + name)
        if dtype is None or not words:
            raise Refusal(f"the type {' '.join(words)} is not allowed")
        self._arithmetic.check_supported(dtype)
        return dtype

    # Expressions

    def stored(self, node: Node, dtype: DType) -> str:
        """Translate a whole expression, for a target of ``dtype``."""
        self._count_mentions(node)
        with self._at(node):
            return self._arithmetic.stored(self._value(node, dtype == BOOL), dtype)

    def _count_mentions(self, *nodes: Node) -> None:
        self._mentions, pending = Counter(), list(nodes)
        while pending:
            if isinstance(node := pending.pop(), c_ast.ID):
                self._mentions[node.name] += 1
            pending += [child for _, child in node.children()]

    def _value(self, node: Node, is_truth: bool = False) -> Value:
        """Translate an expression. With ``is_truth``, it only matters whether it is zero."""
        with self._at(node):
            match node:
                case c_ast.Constant():
                    return self._number(self.text.word(node))
                case c_ast.ID() | c_ast.ArrayRef():
                    return self._element(node)
                case c_ast.BinaryOp():
                    return self._run(node, is_truth)
                case c_ast.UnaryOp():
                    return self._unary(node)
                case c_ast.TernaryOp():
                    condition = self._value(node.cond, True)
                    branches = self._value(node.iftrue), self._value(node.iffalse)
                    return self._arithmetic.choose(condition, *branches)
                case c_ast.Cast():
                    return self._cast(node.expr, self._type(node.to_type.type))
                case c_ast.FuncCall():
                    return self._call(node)
                case c_ast.StructRef():
                    return self._component(node)
                case c_ast.Assignment():
                    if self._is_expression:
                        self._target(node.lvalue)
                    raise Refusal("an assignment must be a statement: write == to compare")
                case c_ast.ExprList():
                    raise Refusal("C has no tuples, and would take only the last of these values")
            raise Refusal(f"this is not allowed in the {self.text.role}")

    def _run(self, node: Node, is_truth: bool) -> Value:
        """Translate a binary operator. A loop takes those on its left, which may be thousands."""
        steps = []
        while isinstance(node, c_ast.BinaryOp):
            is_truth = is_truth and node.op == "+"
            steps.append((node, is_truth))
            node = node.left
        value = self._value(node)
        for step, is_truth in reversed(steps):
            with self._at(step):
                value = self._binary(step.op, value, self._value(step.right), is_truth)
        return value

    def _binary(self, op: str, left: Value, right: Value, is_truth: bool) -> Value:
        if is_truth and op == "+" and left.dtype == right.dtype == BOOL:
            op = "|"  # NumPy and C agree on whether a sum of bools is zero.
        return self._arithmetic.binary(op, left, right)

    def _number(self, word: str) -> Value:
        arithmetic = self._arithmetic
        if re.fullmatch(r"0[0_]*[1-9][\d_]*[uUlL]*", word):
            raise Refusal(f"C reads {word} as octal: leave out the leading 0, or write 0o")
        try:
            if integer := _INTEGER.fullmatch(word):
                value, suffix = arithmetic.literal(number := int(integer[1], 0)), integer[2].lower()
                if not suffix:
                    return value
                dtype = UINT if suffix == "u" else ULONG if "u" in suffix else LONG
                dtype = dtype if fits(number, dtype) else ULONG
                return arithmetic.cast(value, dtype)._replace(literal=number)
            digits = word[:-1] if word[-1] in "fF" else word
            convert = float.fromhex if "x" in word.lower() else float
            value = arithmetic.literal(convert(digits))
        except (ValueError, OverflowError):
            hint = f": write cfloat_new(0, {word[:-1]})" if word[-1] in "jJ" else ""
            raise Refusal(f"this is not a real number that C knows{hint}") from None
        return value if digits == word else arithmetic.cast(value, FLOAT)

    def _element(self, node: Node) -> Value:
        """Translate a name, with its subscripts if it has any."""
        subscripts: list[Node] = []
        while isinstance(node, c_ast.ArrayRef):
            subscripts.insert(0, node.subscript)
            node = node.name
        if not isinstance(node, c_ast.ID):
            raise Refusal("only an array that the text declares takes a subscript")
        name = node.name
        if (variable := self._variables.get(name)) is None:
            if subscripts or not (value := _functions.constant(self._arithmetic, name)):
                raise self._unknown(node)
            return value
        if subscripts and name in self._has_axes:
            raise Refusal(
                f"{name} stands for one element already, so leave out the [...]. For a neighbour, "
                f"pass a slice such as {name}.region[1:] as an operand; {USE_INDEX}"
            )
        if len(subscripts) != len(variable.shape):
            raise Refusal(f"{name} takes {len(variable.shape)} subscripts, not {len(subscripts)}")
        if not variable.is_set:
            raise Refusal(f"{name} is read before it has a value: give it one where it is declared")
        if name in self._has_axes:
            self._used.add(name)
        if not subscripts:
            return variable.value
        places = "".join(map(self._subscript, subscripts, variable.shape))
        return variable.value._replace(code=variable.value.code + places)

    def _subscript(self, node: Node, length: int) -> str:
        place = self._integer(node, length)
        return f"[{self._arithmetic.helper('from_end', LONG, place, str(length))}]"

    def _integer(self, node: Node, length: float = math.inf) -> str:
        value = self._value(node)
        with self._at(node):
            if not (value.is_integer or value.truncated):
                raise Refusal("this must be an integer")
            if not -length <= (value.literal or 0) < length:
                raise Refusal(f"this is outside an array of {length}")
            return self._arithmetic.code(value, LONG)

    def _unknown(self, node: Node) -> Exception:
        if reason := _functions.advice(node.name):
            return Refusal(reason)
        hint = f"; {USE_INDEX}" if node.name in ("i", "idx", "index", "gid") else ""
        reason = f"{node.name} is no operand, variable, constant or function here{hint}"
        return self.text.compile_error(reason, self.text.place(node))

    def _unary(self, node: Node) -> Value:
        if node.op in ("*", "&"):
            raise Refusal(NO_POINTERS)
        if node.op == "sizeof":
            is_type = isinstance(node.expr, c_ast.Typename)
            dtype = self._type(node.expr.type) if is_type else self._value(node.expr).held
            return self._arithmetic.literal(size_in_c(dtype))
        if node.op in STEPS:
            # In Python, --x is x. And C leaves j++ + j undefined.
            name = node.expr.name if isinstance(node.expr, c_ast.ID) else None
            if name in self._has_axes or self._mentions[name or ""] != 1:
                raise Refusal(f"{node.op[-2:]} changes a value in C: make it a statement by itself")
            if (value := self._value(node.expr)).is_complex:
                raise _complex.no_real(value, f"{node.op[-2:]} takes reals", "addr")
            target = self._target(node.expr)
            step = f"{target.code}{node.op[1:]}" if node.op[0] == "p" else node.op + target.code
            return target._replace(code=f"({step})")
        if node.op not in ("+", "-", "~", "!"):
            raise Refusal(f"{node.op} is not allowed in the {self.text.role}")
        return self._arithmetic.unary(node.op, self._value(node.expr))

    def _cast(self, node: Node, dtype: DType) -> Value:
        if not (dtype.shape and isinstance(node, c_ast.ExprList)):
            return self._arithmetic.cast(self._value(node, dtype == BOOL), dtype)
        parts = [self._value(each) for each in node.exprs]
        codes = [p.code if p.dtype.shape else self._arithmetic.code(p, dtype.base) for p in parts]
        return typed(f"(({value_type(dtype)})({', '.join(codes)}))", dtype)

    def _call(self, node: Node) -> Value:
        if not isinstance(node.name, c_ast.ID):
            self._value(node.name)  # An error in it may have a better explanation.
            raise Refusal("this is no function: write * to multiply")
        if not _functions.is_function(name := node.name.name):
            raise self._unknown(node.name)
        args = []
        for position, arg in enumerate(node.args.exprs if node.args else []):
            if position not in _functions.addresses(name):
                args.append(self._value(arg))
            elif isinstance(arg, c_ast.UnaryOp) and arg.op == "&":
                args.append(self._target(arg.expr))
            else:
                raise Refusal(f"{name} stores a second result: pass &t as its last argument")
        return _functions.call(self._arithmetic, name, args)

    def _component(self, node: Node) -> Value:
        field, module = node.field.name, getattr(node.name, "name", None)
        if module in _MODULES and module not in self._variables:
            plain = f"write {field}" if _functions.is_function(field) else f"C has no {field}"
            raise Refusal(_functions.advice(field) or f"{plain}, with no {module}. before it")
        vector, swizzle = self._value(node.name), _SWIZZLE.fullmatch(field)
        if vector.is_complex:
            return _complex.component(vector, field)
        width = len(swizzle[1] or swizzle[2]) if swizzle else 0
        dtype = TYPES.get(f"{value_type(vector.held.base)}{'' if width == 1 else width}")
        if dtype is None or not vector.held.shape:
            raise Refusal(f"there is no .{field} here: {_FIELD_HINTS.get(field, ONE_ELEMENT)}")
        return typed(f"{vector.code}.{field}", dtype)


def size_in_c(dtype: DType) -> int:
    return dtype.itemsize * 4 // 3 if dtype.shape == (3,) else dtype.itemsize
