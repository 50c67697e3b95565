"""From the tree of a text to plain C: its statements and its declarations.

The compiler never sees the user's own words. So a slip is refused here, on every driver alike, and
nothing depends on a compiler's warnings.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from pycparser import c_ast

from . import _functions
from ._arithmetic import Refusal, Value, fits, typed
from ._expressions import STEPS, Expressions, Variable, size_in_c
from ._text import Node
from ._types import BOOL, DType, Function, Signature, held_as, value_type

# A CPU driver keeps the arrays of a whole work-group on one stack, and crashes if that overflows.
_MAX_ARRAY_BYTES = 4096


def statements(text: str, signature: Signature, has_doubles: bool) -> Function:
    """Translate statements, whose outputs are the operands that they assign to."""
    translator = _Statements(text, signature, has_doubles)
    function = translator.finish(translator.block(translator.text.parse()))
    if not function.outputs:
        raise translator.text.error("no operand is assigned to, so nothing would be stored")
    return function


def expression(
    role: str, text: str, signature: Signature, dtype: DType, has_doubles: bool
) -> Function:
    """Translate one expression, whose value is converted to ``dtype``."""
    translator = Expressions(role, text, signature, has_doubles, dtype)
    nodes, semicolon = translator.text.parse(), translator.text.find(";")
    if semicolon is not None or len(nodes) != 1:
        raise translator.text.error(f"the {role} must be one expression", semicolon)
    return translator.finish(translator.stored(nodes[0], dtype))


class _Statements(Expressions):
    """One walk over statements, which may declare variables."""

    def __init__(self, text: str, signature: Signature, has_doubles: bool) -> None:
        super().__init__("statements", text, signature, has_doubles, None)
        self._array_bytes = 0

    @contextlib.contextmanager
    def _inner_scope(self) -> Iterator[None]:
        self._variables = self._variables.new_child()
        yield
        self._variables = self._variables.parents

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
        return self._update(node.expr, STEPS[node.op], self._arithmetic.literal(1))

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
            self._array_bytes += math.prod(shape) * size_in_c(dtype)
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
        self._variables[node.name] = Variable(value, tuple(shape), bool(node.init), is_const)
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


def _has_effect(node: Node) -> bool:
    if isinstance(node, c_ast.FuncCall):
        return isinstance(node.name, c_ast.ID) and bool(_functions.addresses(node.name.name))
    return isinstance(node, c_ast.Assignment) or getattr(node, "op", "") in STEPS
