"""From the tree of a text to plain C: its names, its statements and the types of its parts.

The compiler never sees the user's own words. So a slip is refused here, on every driver alike, and
nothing depends on a compiler's warnings.
"""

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
    held_as,
    value_type,
)

# A CPU driver keeps the arrays of a whole work-group on one stack, and crashes if that overflows.
_MAX_ARRAY_BYTES = 4096
_MAX_NESTING = 200  # Clang stops at 256 brackets within one another.

_STEPS = {"++": "+", "p++": "+", "--": "-", "p--": "-"}
_INTEGER = re.compile(r"(0[xX][\da-fA-F_]+|0[bBoO][\d_]+|[\d_]+)([uU]?[lL]{0,2}|[lL]{1,2}[uU])")
_SWIZZLE = re.compile(r"([xyzw]+)|[sS]([\da-fA-F]+)")
_MODULES = ("np", "numpy", "math", "cp", "cupy", "torch")


def statements(text: str, signature: Signature, has_doubles: bool) -> Function:
    """Translate statements, whose outputs are the operands that they assign to."""
    translator = _Translator("statements", text, signature, has_doubles, None)
    function = translator.finish(translator.block(translator.text.parse()))
    if not function.outputs:
        raise translator.text.error("no operand is assigned to, so nothing would be stored")
    return function


def expression(
    role: str, text: str, signature: Signature, dtype: DType, has_doubles: bool
) -> Function:
    """Translate one expression, whose value is converted to ``dtype``."""
    translator = _Translator(role, text, signature, has_doubles, dtype)
    nodes, semicolon = translator.text.parse(), translator.text.find(";")
    if semicolon is not None or len(nodes) != 1:
        raise translator.text.error(f"the {role} must be one expression", semicolon)
    return translator.finish(translator.stored(nodes[0], dtype))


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
class _Variable:
    value: Value
    shape: tuple[int, ...] = ()
    is_set: bool = True
    is_const: bool = False


class _Translator:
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
        self._variables: ChainMap[str, _Variable] = ChainMap()
        for name, kind, _ in signature:
            if name in dtypes:
                value = self._arithmetic.input(name, dtypes[name])
            elif isinstance(kind, type) and issubclass(kind, complex):
                value = self._arithmetic.python_complex(name)
            else:
                is_integer = isinstance(kind, type) and issubclass(kind, int)
                value = self._arithmetic.python_number(name, is_integer)
            self._variables[name] = _Variable(value)
        self._typed_operands = dtypes.keys()
        self._used: set[str] = set()
        self._outputs: dict[str, None] = {}
        self._mentions: Counter[str] = Counter()  # It counts the names in the current statement.
        self._array_bytes = 0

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

    @contextlib.contextmanager
    def _inner_scope(self) -> Iterator[None]:
        self._variables = self._variables.new_child()
        yield
        self._variables = self._variables.parents

    # Statements

    def block(self, nodes: list[Node]) -> str:
        return "\n".join([self._statement(node) for node in nodes])

    def _statement(self, node: Node) -> str:
        with self._at(node):
            match node:
                case c_ast.Compound():
                    with self._inner_scope():
                        return f"{{\n{self.block(node.block_items or [])}\n}}"
                case c_ast.Decl():
                    return self._declare(node)
                case c_ast.If():
                    code = f"if ({self.stored(node.cond, BOOL)}) {self._statement(node.iftrue)}"
                    return f"{code} else {self._statement(node.iffalse)}" if node.iffalse else code
                case c_ast.While():
                    return f"while ({self.stored(node.cond, BOOL)}) {self._statement(node.stmt)}"
                case c_ast.DoWhile():
                    return (
                        f"do {self._statement(node.stmt)} while ({self.stored(node.cond, BOOL)});"
                    )
                case c_ast.For():
                    return self._for(node)
                case c_ast.Switch():
                    return f"switch ({self._whole(node.cond)}) {self._statement(node.stmt)}"
                case c_ast.Case():
                    return f"case {self._whole(node.expr)}:;\n{self.block(node.stmts)}"
                case c_ast.Default():
                    return f"default:;\n{self.block(node.stmts)}"
                case c_ast.Break():
                    return "break;"
                case c_ast.Continue():
                    return "continue;"
                case c_ast.EmptyStatement():
                    return ";"
                case c_ast.Label():
                    raise Refusal("C declares a variable as float t = ..., and has no annotations")
            return f"{self._effect(node)};"

    def _for(self, node: Node) -> str:
        with self._inner_scope():
            if isinstance(node.init, c_ast.DeclList):
                start = self.block(node.init.decls)
            else:
                start = self._statement(node.init) if node.init else ""
            condition = self.stored(node.cond, BOOL) if node.cond else ""
            body = self._statement(node.stmt)
            step = self._effect(node.next) if node.next else ""
            return f"{{ {start} for (; {condition}; {step}) {body} }}"

    def _whole(self, node: Node) -> str:
        self._count_mentions(node)
        return self._integer(node)

    def _effect(self, node: Node) -> str:
        """Translate an expression that is a statement, and so must store something."""
        if isinstance(node, c_ast.ExprList):
            if not all(map(_has_effect, node.exprs)):
                raise Refusal("C has no tuples: write y = a; z = b, with a variable for a swap")
            return ", ".join(map(self._effect, node.exprs))
        if not _has_effect(node):
            self._count_mentions(node)
            self._value(node)  # An error in it may have a better explanation.
            hint = ": write = for ==" if getattr(node, "op", "") == "==" else ""
            raise Refusal(f"no operand is assigned to by this, nor any variable{hint}")
        if isinstance(node, c_ast.Assignment):
            return self._assign(node)
        if isinstance(node, c_ast.FuncCall):
            self._count_mentions(node)
            return self._value(node).code
        self._count_mentions(node.expr, node.expr)
        return self._update(node.expr, _STEPS[node.op], self._arithmetic.literal(1))

    def _assign(self, node: Node) -> str:
        if node.op != "=":
            self._count_mentions(node.lvalue, node)
            return self._update(node.lvalue, node.op[:-1], self._value(node.rvalue))
        self._count_mentions(node)
        targets = []
        while isinstance(node, c_ast.Assignment) and node.op == "=":
            targets.append(node.lvalue)
            node = node.rvalue
        *others, last = targets
        value = self._value(node, all(map(self._is_bool, targets)))
        target = self._target(last)
        codes = [f"{target.code} = {self._arithmetic.stored(value, target.dtype)}"]
        # Python gives each target the value itself, and C what the last target has made of it.
        source = target if value.literal is None else value
        for other in map(self._target, others):
            are_names = all(isinstance(each, c_ast.ID) for each in targets)
            if not are_names or (source is target and other.dtype != target.dtype):
                raise Refusal("C chains assignments otherwise than Python: write them one by one")
            codes.append(f"{other.code} = {self._arithmetic.stored(source, other.dtype)}")
        return ", ".join(codes)

    def _is_bool(self, node: Node) -> bool:
        variable = self._variables.get(node.name) if isinstance(node, c_ast.ID) else None
        return variable is not None and variable.value.dtype == BOOL

    def _update(self, node: Node, op: str, change: Value) -> str:
        before, target = self._value(node), self._target(node)
        value = self._binary(op, before, change, target.dtype == BOOL)
        return f"{target.code} = {self._arithmetic.stored(value, target.dtype)}"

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

    # Declarations

    def _declare(self, node: Node) -> str:
        if node.name in self._variables:
            raise Refusal(f"this is a redefinition of {node.name}: give the variable another name")
        if node.storage:
            raise Refusal(f"a variable cannot be {node.storage[0]} here")
        self._count_mentions(node)
        kind, shape = node.type, list[int]()
        while isinstance(kind, c_ast.ArrayDecl):
            shape.append(self._length(kind.dim, None if shape else node.init))
            kind = kind.type
        dtype = self._type(kind)
        if shape:
            self._array_bytes += math.prod(shape) * _size(dtype)
            if self._array_bytes > _MAX_ARRAY_BYTES:
                raise self.text.too_large(f"{_MAX_ARRAY_BYTES:,} bytes of arrays")
        # A variable that only some paths assign to is 0 on the others.
        start = self._initial(node.init, dtype, shape) if node.init else "{0}" if shape else "0"
        value = typed(f"own_{node.name}", dtype)
        is_const = "const" in node.quals
        if is_const and node.init and not shape and dtype.kind in "iu":
            number = self._value(node.init).literal  # It may then be the size of an array.
            if isinstance(number, int) and fits(number, dtype):
                value = value._replace(literal=number)
        self._variables[node.name] = _Variable(value, tuple(shape), bool(node.init), is_const)
        sizes = "".join(f"[{size}]" for size in shape)
        return f"{'const ' * is_const}{value_type(dtype)} {value.code}{sizes} = {start};"

    def _length(self, node: Node, values: Node) -> int:
        if node is None and isinstance(values, c_ast.InitList):
            length: object = len(values.exprs)
        else:
            length = node and self._value(node).literal
        if not isinstance(length, int) or length < 1:
            raise Refusal("the size of an array must be a positive integer, written in the text")
        return length

    def _initial(self, node: Node, dtype: DType, shape: list[int]) -> str:
        sizes = [*shape, *held_as(dtype).shape]
        if not isinstance(node, c_ast.InitList):
            if shape and self._value(node).literal == 0:  # As in float t[2][2] = {0}.
                return "{0}"
            if shape:
                raise Refusal("an array takes its values in braces, such as {1, 2}")
            return self._arithmetic.stored(self._value(node, dtype == BOOL), dtype)
        if not sizes or len(node.exprs) > sizes[0]:
            raise Refusal("these braces have more values than there is room for")
        inner = dtype if shape else held_as(dtype).base
        parts = [self._initial(each, inner, shape[1:]) for each in node.exprs]
        parts += ["0"] * (0 if shape else sizes[0] - len(parts))  # A vector needs them all.
        return f"{{{', '.join(parts) or 0}}}"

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
                f"pass a slice such as {name}[1:] as an operand; {USE_INDEX}"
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
            return self._arithmetic.literal(_size(dtype))
        if node.op in _STEPS:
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
            hint = "write a cast such as (float)(x)" if field == "astype" else ONE_ELEMENT
            raise Refusal(f"there is no .{field} here: {hint}")
        return typed(f"{vector.code}.{field}", dtype)


def _has_effect(node: Node) -> bool:
    if isinstance(node, c_ast.FuncCall):
        return isinstance(node.name, c_ast.ID) and bool(_functions.addresses(node.name.name))
    return isinstance(node, c_ast.Assignment) or getattr(node, "op", "") in _STEPS


def _size(dtype: DType) -> int:
    return dtype.itemsize * 4 // 3 if dtype.shape == (3,) else dtype.itemsize
