"""NumPy's types and operators, written as C in which every conversion is explicit.

Two rules depart from NumPy, where it would wrap in silence. Integers of 8 and 16 bits are computed
exactly, as in Python. And sums and products that go straight into a wider target are computed in 64
bits, as with a ufunc's ``dtype=``. The first also serves for a ``uint32`` that meets ``-k`` of a
Python int, which NumPy would refuse.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import UnsupportedConfigError
from ._helpers import define
from ._text import COMPARISONS
from ._types import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALF,
    INT,
    LONG,
    UINT,
    ULONG,
    DType,
    Input,
    held_as,
    value_type,
)

_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "/": operator.truediv,
    "pow": operator.pow,
}
_BITWISE = ("&", "|", "^")
_SHIFTS = ("<<", ">>")
_MAX_BITS = 1000  # An integer of this size still converts to a float.


class Refusal(Exception):
    """The reason why a part of the text is refused. Whoever catches it knows the place."""


class Value(NamedTuple):
    """An expression in C, and what is known of it."""

    code: str
    """It needs no further brackets."""
    dtype: DType
    """The dtype that NumPy would give it."""
    held: DType
    """The type of ``code``, which may be wider."""
    limit: int = 0
    """No integer that it can be has a greater magnitude."""
    is_weak: bool = False
    """Whether it is made of Python numbers and literals alone, and so adapts to what it meets."""
    is_widened: bool = False
    """Whether it may not fit its dtype. A weak value has this if it is likely to be negative."""
    literal: int | float | None = None
    operand: str | None = None
    """Its name, if it is a Python number. It is then passed in whichever type is needed."""
    wider: Value | None = None
    """The same sum or product, computed in 64 bits."""
    truncated: Value | None = None
    """For a quotient of integers, its whole part, computed with no float."""
    run: tuple[str, str] | None = None
    """For a run such as a + b - c, its type and rank, and its code with no brackets."""

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "biu"

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"


def typed(code: str, dtype: DType) -> Value:
    """Return an expression of which only the dtype is known."""
    held = held_as(dtype)
    limit = int(np.iinfo(held).max) + (held.kind == "i") if held.kind in "iu" else 1
    return Value(code, dtype, held, limit)


def fits(number: float, dtype: DType) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def _spell(number: float, dtype: DType) -> str:
    """Return a number as a constant of exactly this type."""
    if dtype.kind == "b":
        return "true" if number else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            number = float(dtype.type(number))
        if math.isfinite(number):
            return f"({number!r}{'f' * (dtype == FLOAT)})"
        word = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        return f"({value_type(dtype)}){word}"
    if not -(2**63) <= number < 2**64:
        raise Refusal(f"{number} does not fit in an integer of 64 bits")
    return f"({value_type(dtype)}){int(number) % 2**64}UL"


class Arithmetic:
    """The operators for one text. It notes the inputs and the helpers that their code names.

    ``whole`` is the type of a Python int that meets no integer of 32 bits or more.
    """

    def __init__(self, has_doubles: bool, whole: DType) -> None:
        self.real = DOUBLE if has_doubles else FLOAT
        self._whole = whole
        self.inputs: dict[str, Input] = {}
        self.helpers: dict[str, str] = {}

    def check_supported(self, dtype: DType) -> None:
        if held_as(dtype).base == DOUBLE and self.real != DOUBLE:
            raise UnsupportedConfigError("the device has no float64, which these dtypes need")

    # Numbers and operands

    def literal(self, number: float) -> Value:
        if isinstance(number, float):
            return Value("", self.real, self.real, is_weak=True, literal=number)
        if number.bit_length() > _MAX_BITS:
            raise Refusal("this number is too large")
        dtype = LONG if number < 2**63 else ULONG
        return Value("", dtype, dtype, abs(number), is_weak=True, literal=number)

    def input(self, name: str, dtype: DType) -> Value:
        variable = f"{value_type(dtype)}_{name}"
        self.inputs[variable] = Input(name, variable, dtype)
        return typed(variable, dtype)

    def python_number(self, name: str, is_integer: bool) -> Value:
        value = self.input(name, LONG if is_integer else self.real)
        return value._replace(is_weak=True, operand=name)

    def helper(self, name: str, dtype: DType, *arguments: str) -> str:
        full_name, definition = define(name, dtype)
        self.helpers[full_name] = definition
        return f"{full_name}({', '.join(arguments)})"

    # Conversions

    def code(self, value: Value, target: DType) -> str:
        """Return the code that converts ``value`` to the type that holds ``target``."""
        target = held_as(target)
        if value.held.shape and value.held != target:
            raise Refusal(f"this is a {value_type(value.held)}, and not a {value_type(target)}")
        if value.truncated and target.kind in "iu":
            value = value.truncated
        if target.shape and not value.held.shape:
            return f"({value_type(target)})({self.code(value, target.base)})"
        if value.literal is not None:
            return _spell(value.literal, target)
        if value.operand and target.kind == "f":
            return self.input(value.operand, target).code
        if value.held == target:
            return value.code
        if value.held.kind == "f" and target.kind in "iu" and target not in (INT, LONG, ULONG):
            # NumPy wraps a float that is out of range, where a GPU would saturate it.
            return f"({value_type(target)})({'long' if target == UINT else 'int'}){value.code}"
        return f"({value_type(target)}){value.code}"

    def cast(self, value: Value, target: DType) -> Value:
        return typed(self.code(value, target), target)

    def stored(self, value: Value, target: DType) -> str:
        """Return the code that converts ``value`` for an assignment to ``target``."""
        is_wide = target.itemsize == 8 or target.kind == "f"
        if value.wider and (is_wide if value.is_integer else target == DOUBLE):
            value = value.wider
        if value.is_weak and value.is_integer and target.kind in "iu":
            if value.operand:
                return self.input(value.operand, target).code
            if value.literal is not None and not fits(value.literal, target):
                kind = value_type(target)
                raise Refusal(f"{value.literal} does not fit in {target}: ({kind}) would wrap it")
        if target == HALF and value.held == DOUBLE:
            return self._to_half(value)  # By way of a float it would be rounded twice.
        return self.code(value, target)

    def _to_half(self, value: Value) -> str:
        return "(float)" + self.helper("to_half", self.real, self.code(value, self.real))

    # Promotion

    def settle(self, *values: Value, exactly: bool = False) -> list[Value]:
        """Give the weak ones among ``values`` the dtype of the others.

        With ``exactly``, a Python int need not fit in that dtype.
        """
        strong = [value.dtype.base for value in values if not value.is_weak]
        partner = np.result_type(*strong) if strong else LONG
        if partner.kind != "f" and any(v.is_weak and not v.is_integer for v in values):
            partner = DOUBLE
        return [self._meet(v, partner, exactly) if v.is_weak else v for v in values]

    def _meet(self, value: Value, partner: DType, exactly: bool) -> Value:
        if partner.kind == "f":
            return self.cast(value, self._on_device(partner))
        partner = LONG if partner == BOOL else partner
        is_narrow = partner.itemsize < 4
        if value.literal is not None:
            held = INT if is_narrow else partner
            if not fits(value.literal, held):
                partner = held = value.dtype
            code, is_widened = _spell(value.literal, held), not fits(value.literal, partner)
            value = value._replace(code=code, dtype=partner, held=held)
            return value._replace(is_weak=False, is_widened=is_widened)
        if not value.operand:
            # Only the device computes this, so nothing can refuse it for its range.
            is_negative = value.is_widened and partner != INT  # An int32 has its own sign.
            dtype = LONG if is_negative and partner == ULONG else partner
            is_widened = is_negative or is_narrow
            return typed(value.code, value.held)._replace(dtype=dtype, is_widened=is_widened)
        if exactly:
            return self.input(value.operand, ULONG if partner == ULONG else LONG)
        value = self.input(value.operand, self._whole if is_narrow else partner)
        if value.dtype in (partner, ULONG):
            return value
        return value._replace(dtype=partner, is_widened=True)

    def _on_device(self, dtype: DType) -> DType:
        return self.real if dtype == DOUBLE else dtype

    def promote(self, *values: Value) -> DType:
        """Return NumPy's dtype for the result of these settled values."""
        for value in values:
            if value.dtype.shape:
                return value.dtype
        dtype = np.result_type(*[value.dtype for value in values])
        if dtype.kind == "f" and all(value.is_integer for value in values):
            raise Refusal(
                "NumPy makes a float of a uint64 and a signed integer, and C a uint64: convert one "
                "of them, with (ulong), (long) or (double)"
            )
        return self._on_device(dtype)

    def _common(self, left: Value, right: Value) -> Value:
        """Return a value with no code, which can stand for either of two settled ones."""
        dtype = self.promote(left, right)
        if dtype.kind not in "iu":
            return typed("", dtype)
        held = np.result_type(left.held, right.held, INT if dtype.itemsize < 4 else dtype)
        held = held if held.kind in "iu" else ULONG if dtype == ULONG else LONG
        limit = max(left.limit, right.limit)
        return Value("", dtype, held, limit, is_widened=_stays_widened(dtype, left, right))

    def _check_precision(self, left: Value, right: Value) -> None:
        """Refuse a difference that only a double could give, if the device has none."""
        for whole, other in (left, right), (right, left):
            is_large = whole.is_integer and whole.limit > 2**24 and not whole.is_weak
            if self.real == FLOAT and is_large and other.is_weak and not other.is_integer:
                raise Refusal(
                    f"the device has no float64, and float32 would round this {whole.dtype}: use "
                    "integers alone, or convert it with (float)"
                )

    # Operators

    def unary(self, op: str, value: Value) -> Value:
        if op == "!":
            return typed(f"(!{self.code(value, BOOL)})", BOOL)
        if op == "+":
            return value
        if op == "~":
            if value.dtype == BOOL:
                return self.unary("!", value)
            if not (value.is_integer or value.is_complex):
                raise Refusal("~ takes integers or bools")
            # All the bits of the dtype are flipped, and no more.
            ones = int(np.iinfo(value.dtype).max) if value.dtype.kind == "u" else -1
            return self.binary("^", value, self.literal(-1 if value.is_weak else ones))
        if value.is_integer:
            negated = self.binary("-", self.literal(0), value)
            is_computed = negated.is_weak and negated.literal is None
            return negated._replace(is_widened=negated.is_widened or is_computed)
        negated = self.binary("*", self.literal(-1.0), value)
        return negated._replace(truncated=value.truncated and self.unary("-", value.truncated))

    def binary(self, op: str, left: Value, right: Value) -> Value:
        """Apply an operator of C, or ``pow`` to integers."""
        if op in ("&&", "||"):
            return self._join(op, left, right, BOOL, BOOL)
        if op in ("+", "-", "%") or op in COMPARISONS:
            self._check_precision(left, right)
        if op in COMPARISONS:
            return self._compare(op, left, right)
        are_integers = left.is_integer and right.is_integer
        if op in _BITWISE + _SHIFTS and not are_integers:
            hint = ": write pow(a, b) for a power" if op == "^" else ""
            raise Refusal(f"this operator takes integers or bools{hint}")
        if op in ("/", "%") and are_integers and right.literal == 0:
            raise Refusal("this divides by zero")
        if op in _SHIFTS and (right.literal or 0) < 0:
            raise Refusal("the count of a shift cannot be negative")
        is_weak = left.is_weak and right.is_weak
        if is_weak and (folded := self._fold(op, left.literal, right.literal)):
            return folded
        if op == "%":
            return self.paired("remainder", left, right)
        if op == "/" and are_integers:
            a, b = self.cast(left, self.real), self.cast(right, self.real)
            value = self._join(op, a, b, self.real, self.real)
            return value._replace(is_weak=is_weak, truncated=self._quotient(left, right))
        value = self._apply(op, left, right)
        if not is_weak and op in ("+", "-", "*", "/", "pow"):
            value = value._replace(wider=self._wider(op, value, left, right))
        return value._replace(is_weak=is_weak)

    def _fold(self, op: str, left: float | None, right: float | None) -> Value | None:
        """Compute with two literals as Python does."""
        if left is None or right is None or (op in ("/", "%") and not right):
            return None
        if op in ("<<", "pow") and right > _MAX_BITS:
            raise Refusal("this number is too large")
        value = self.literal(_FOLDS[op](left, right))
        if op == "/" and isinstance(left, int) and isinstance(right, int):
            whole = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
            return value._replace(truncated=self.literal(whole))
        return value

    def _quotient(self, left: Value, right: Value) -> Value | None:
        left, right = self.settle(left, right, exactly=True)
        if np.result_type(left.dtype, right.dtype).kind == "f":
            return None
        return self.paired("quotient", left, right)

    def _apply(self, op: str, left: Value, right: Value) -> Value:
        if op in _SHIFTS or op == "pow":
            return self._counted(op, left, right)
        left, right = self.settle(left, right)
        if op in _BITWISE and ULONG in (left.dtype, right.dtype):
            left, right = self.cast(left, ULONG), self.cast(right, ULONG)
        dtype = self.promote(left, right)
        if dtype.base.kind == "f":
            return self._join(op, left, right, dtype, held_as(dtype))
        if dtype.shape:
            raise Refusal("a vector of integers has no operators here: use its components")
        if dtype == BOOL and op != "-":
            if op == "+":
                raise Refusal(
                    "+ on two bools is 'or' in NumPy, and counts in C: write a | b, or (int)a + b"
                )
            return self._join("&" if op == "*" else op, left, right, BOOL, BOOL)
        limit = left.limit * right.limit if op == "*" else left.limit + right.limit
        if op in _BITWISE:
            limit = 1 << max(left.limit, right.limit).bit_length()
        dtype = np.dtype("i1") if dtype == BOOL else dtype
        is_widened = _stays_widened(dtype, left, right) or (
            dtype.itemsize < 4 and op not in _BITWISE
        )
        if op == "&" and dtype.kind == "u":  # The result is no greater than either side.
            is_widened = is_widened and left.is_widened and right.is_widened
        return self._wrapping(
            dtype, limit, is_widened, lambda work: self._join(op, left, right, work, work)
        )

    def _counted(self, op: str, left: Value, count: Value) -> Value:
        """Shift an integer, or raise it to a power."""
        if count.is_weak:
            (left,) = self.settle(left)
            dtype = LONG if left.dtype == BOOL else left.dtype
        else:
            left, _ = self.settle(left, count)
            dtype = np.result_type(left.dtype, count.dtype)
            # NumPy has no shift that mixes a uint64 with a signed integer, so C's rule holds.
            dtype = {"f": left.dtype, "b": np.dtype("i1")}.get(dtype.kind, dtype)
        times = self.code(count, ULONG)

        def call(name: str, work: DType) -> Value:
            return typed(self.helper(name, work, self.code(left, work), times), work)

        if op == ">>":
            value = self._common(left._replace(dtype=dtype), left._replace(dtype=dtype))
            return value._replace(code=call("shift_right", value.held).code)
        most = min(count.limit, 64)
        limit = left.limit << most if op == "<<" else left.limit**most
        compute = partial(call, "shift_left" if op == "<<" else "power")
        is_widened = _stays_widened(dtype, left) or dtype.itemsize < 4
        return self._wrapping(dtype, limit, is_widened, compute)

    def _wrapping(
        self, dtype: DType, limit: int, is_widened: bool, compute: Callable[[DType], Value]
    ) -> Value:
        """Compute in an unsigned type, since C leaves the overflow of a signed one undefined."""
        is_exact = dtype.itemsize < (8 if is_widened else 4)
        held = dtype if not is_exact else INT if limit < 2**31 else LONG
        value = compute(UINT if held.itemsize == 4 else ULONG)
        result = self.cast(value, held)
        limit = min(limit, result.limit)
        return result._replace(dtype=dtype, limit=limit, is_widened=is_widened, run=value.run)

    def _join(self, op: str, left: Value, right: Value, dtype: DType, work: DType) -> Value:
        """Write an operator of C. A long run stays flat, since compilers limit nested brackets."""
        rank = value_type(work) + {"-": "+", "/": "*"}.get(op, op)
        first = left.run[1] if left.run and left.run[0] == rank else self.code(left, work)
        code = f"{first} {op} {self.code(right, work)}"
        return typed(f"({code})", dtype)._replace(run=(rank, code))

    def _wider(self, op: str, value: Value, left: Value, right: Value) -> Value | None:
        """Return the result of the same operator in 64 bits, if that could be another."""
        parts = [_widest(left, value), _widest(right, value)]
        is_changed = parts[0] is not left or parts[1] is not right
        if value.dtype.shape or not (is_changed or value.dtype in (INT, UINT, HALF, FLOAT)):
            return None
        if not value.is_integer:
            wide = self.real
        elif value.dtype == ULONG or (op != "-" and all(map(_is_unsigned, parts))):
            wide = ULONG
        else:
            wide = LONG
        # A weak value settles by itself, and a run stays one if it needs no conversion.
        a, b = [p if p.is_weak or p.dtype == wide else self.cast(p, wide) for p in parts]
        return self._apply(op, a, b)

    def _compare(self, op: str, left: Value, right: Value) -> Value:
        a, b = self.settle(left, right, exactly=True)
        if a.is_integer and b.is_integer:
            work = np.result_type(a.held, b.held)
            if work.kind == "f":
                signed, unsigned = (b, a) if a.held == ULONG else (a, b)
                order = self.helper("order", LONG, self.code(signed, LONG), unsigned.code)
                return typed(f"({order} {op} 0)" if signed is a else f"(0 {op} {order})", BOOL)
        else:
            work = self.promote(a, b).base
        if work == HALF:  # NumPy rounds the number, so that it equals a half that was set to it.
            a, b = [typed(self._to_half(v), HALF) if v.is_weak else v for v in (left, right)]
        # Without this cast, Clang would print a warning for x != x on integers.
        first = f"({value_type(work)}){self.code(a, work)}"
        return typed(f"({first} {op} {self.code(b, work)})", BOOL)

    def paired(self, name: str, left: Value, right: Value) -> Value:
        """Call a helper whose result is no greater in magnitude than both of its arguments."""
        is_weak = left.is_weak and right.is_weak
        left, right = self.settle(left, right)
        if left.dtype == right.dtype == BOOL and name not in ("min", "max"):
            left = self.cast(left, np.dtype("i1"))
        value = self._common(left, right)
        if value.dtype.shape:
            raise Refusal(f"{name} takes no vectors here: use their components")
        code = self.helper(name, value.held, *[self.code(v, value.held) for v in (left, right)])
        return value._replace(code=code, is_weak=is_weak)

    def choose(self, condition: Value, left: Value, right: Value) -> Value:
        is_weak = left.is_weak and right.is_weak
        if is_weak and left.is_integer and right.is_integer:
            left = self.input(left.operand, self._whole) if left.operand else left
            right = self.input(right.operand, self._whole) if right.operand else right
        a, b = self.settle(left, right)
        value = self._common(a, b)
        if is_weak and value.is_integer and value.dtype != ULONG:
            is_widened = any(part.is_widened or (part.literal or 0) < 0 for part in (left, right))
            value = value._replace(dtype=LONG, is_widened=is_widened)
        branches = f"{self.code(a, value.held)} : {self.code(b, value.held)}"
        value = value._replace(code=f"({self.code(condition, BOOL)} ? {branches})", is_weak=is_weak)
        if left.wider or right.wider:
            a, b = [_widest(part, value)._replace(wider=None) for part in (left, right)]
            value = value._replace(wider=self.choose(condition, a, b))
        return value


def _widest(part: Value, result: Value) -> Value:
    """Return the wider form of ``part``. An integer on its way into a float has wrapped by then."""
    return part.wider if part.wider and part.is_integer == result.is_integer else part


def _stays_widened(dtype: DType, *parts: Value) -> bool:
    """Tell whether a result is widened by its parts. A narrow one wraps with any wider dtype."""
    return any(p.is_widened and (p.dtype.itemsize >= 4 or dtype.itemsize < 4) for p in parts)


def _is_unsigned(value: Value) -> bool:
    return value.held.kind in "bu" or (value.literal is not None and value.literal >= 0)
