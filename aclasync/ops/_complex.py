"""Complex numbers: their operators, and the functions of pyopencl-complex.h.

A text knows them as pyopencl's cfloat_t and cdouble_t. The C that is made of it holds them as
vectors of two, so only a kernel that calls one of the functions includes the header.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arithmetic import Arithmetic, Refusal, Value, typed
from ._types import BOOL, CDOUBLE, CFLOAT, DOUBLE, HALF, DType, held_as, value_type

_PREFIXES = {CFLOAT: "cfloat", CDOUBLE: "cdouble"}
# A form has a letter for each argument, and then one for the result: c is complex, and r is real.
_FORMS = {
    name: form
    for form, names in {
        "cr": "real imag abs abs_squared",
        "rc": "fromreal",
        "rrc": "new",
        "cc": "cast neg conj sqrt exp log sin cos tan sinh cosh tanh",
        "ccc": "add sub mul divide pow",
        "crc": "addr mulr divider powr",
        "rcc": "radd rmul rdivide rpow",
        "cccc": "fma",
    }.items()
    for name in names.split()
}
FUNCTIONS = {
    f"{prefix}_{name}": (dtype, form)
    for dtype, prefix in _PREFIXES.items()
    for name, form in _FORMS.items()
}
_PARTS = {"real": "x", "imag": "y", "x": "x", "y": "y"}

# The pragma rounds each product, so that a number times its conjugate is real.
_INCLUDE = """\
#ifndef PYOPENCL_DECLARE_COMPLEX_TYPE
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#define PYOPENCL_DEFINE_CDOUBLE
#endif
#include <pyopencl-complex.h>
#endif
"""


class ComplexArithmetic(Arithmetic):
    """The operators for values that may be complex. Real ones are left to `Arithmetic`."""

    def python_complex(self, name: str) -> Value:
        return self.input(name, self._complex_type())._replace(is_weak=True, operand=name)

    def _complex_type(self, *values: Value) -> DType:
        """Return NumPy's dtype for a result of these values, of which one is complex."""
        strong = [value.dtype.base for value in values if not value.is_weak]
        partner = np.result_type(BOOL, *strong)
        is_single = partner.kind in "fc" and np.result_type(partner, CFLOAT) == CFLOAT
        return CDOUBLE if self.real == DOUBLE and not is_single else CFLOAT

    def code(self, value: Value, target: DType) -> str:
        if not value.is_complex:
            if target.kind != "c":
                return super().code(value, target)
            return f"(({value_type(target)})({self.code(value, _part(target))}, 0))"
        if target == BOOL:
            return self.binary("!=", value, self.literal(0)).code
        if target.kind != "c":
            raise no_real(value, "a real number is needed here", "abs")
        if value.operand:
            return self.input(value.operand, target).code
        if value.dtype == target:
            return value.code
        return f"convert_{value_type(target)}({value.code})"

    def stored(self, value: Value, target: DType) -> str:
        if target.kind == "c" and not value.is_complex:
            value = typed(self.stored(value, _part(target)), _part(target))
        return super().stored(value, target)

    def unary(self, op: str, value: Value) -> Value:
        if op == "-" and value.is_complex:
            return value._replace(code=f"(-{value.code})", operand=None)
        return super().unary(op, value)

    def binary(self, op: str, left: Value, right: Value) -> Value:
        if op in ("&&", "||") or not (left.is_complex or right.is_complex):
            return super().binary(op, left, right)
        dtype = self._complex_type(left, right)
        prefix = _PREFIXES[dtype]
        if op == "*" and left.is_complex and right.is_complex:
            raise Refusal(f"C has no * for two complex numbers: write {prefix}_mul(a, b)")
        if op == "/" and right.is_complex:
            raise Refusal(f"C has no / by a complex number: write {prefix}_divide(a, b)")
        if op not in ("+", "-", "*", "/", "==", "!="):
            raise no_real(left if left.is_complex else right, "this operator takes reals", "abs")
        # A real factor applies to both parts, and a real term only to the real one.
        a, b = [
            self.code(value, dtype if value.is_complex or op not in ("*", "/") else _part(dtype))
            for value in (left, right)
        ]
        if op in ("==", "!="):
            return typed(f"((bool){'all' if op == '==' else 'any'}({a} {op} {b}))", BOOL)
        return typed(f"({a} {op} {b})", dtype)._replace(is_weak=left.is_weak and right.is_weak)

    def choose(self, condition: Value, left: Value, right: Value) -> Value:
        if not (left.is_complex or right.is_complex):
            return super().choose(condition, left, right)
        dtype = self._complex_type(left, right)
        branches = f"{self.code(left, dtype)} : {self.code(right, dtype)}"
        value = typed(f"({self.code(condition, BOOL)} ? {branches})", dtype)
        return value._replace(is_weak=left.is_weak and right.is_weak)


def _part(dtype: DType) -> DType:
    return held_as(dtype).base


def no_real(value: Value, reason: str, function: str) -> Refusal:
    """Refuse a complex value, and name the header's ``function`` if it has one of that name."""
    variable = re.fullmatch(r"[^_]+_(\w+)", value.code) if value.code.isidentifier() else None
    function = f"{_PREFIXES[value.dtype]}_{function if function in _FORMS else 'abs'}"
    return Refusal(
        f"{variable[1] if variable else 'this'} is complex, but {reason}: use {function}, "
        ".real or .imag"
    )


def component(value: Value, field: str) -> Value:
    if field not in _PARTS:
        raise no_real(value, f"there is no .{field} here", field)
    part = typed(f"{value.code}.{_PARTS[field]}", _part(value.dtype))
    return part._replace(is_weak=value.is_weak)


def call(arithmetic: Arithmetic, name: str, args: Sequence[Value]) -> Value:
    """Call a function of the header, by way of one that takes and returns vectors."""
    dtype, form = FUNCTIONS[name]
    prefix, _, function = name.partition("_")
    arithmetic.check_supported(dtype)
    if len(args) != (count := len(form) - 1):
        raise Refusal(f"{name} takes {count} argument{'s' * (count > 1)}, not {len(args)}")
    if function == "cast":
        return arithmetic.cast(args[0], dtype)
    # Whoever makes a cfloat_t from reals has asked for the rounding.
    is_double = any(arg.dtype in (DOUBLE, CDOUBLE) and not arg.is_weak for arg in args)
    if dtype == CFLOAT and is_double and "c" in form[:-1]:
        raise Refusal(
            f"{name} would round a double or a cdouble_t: write cdouble_{function}, or convert "
            "the argument with cfloat_cast or (float)"
        )
    if function == "rpow":  # The header takes the real logarithm, which a negative base lacks.
        return call(arithmetic, f"{prefix}_pow", [arithmetic.cast(args[0], _part(dtype)), args[1]])
    *kinds, result = [dtype if letter == "c" else _part(dtype) for letter in form]
    parameters = ", ".join(f"{value_type(kind)} a{n}" for n, kind in enumerate(kinds))
    passed = ", ".join(
        f"{prefix}_new(a{n}.x, a{n}.y)" if kind == dtype else f"a{n}"
        for n, kind in enumerate(kinds)
    )
    body = f"return {name}({passed});"
    if result == dtype:
        body = f"{prefix}_t r = {name}({passed}); return ({value_type(dtype)})(r.real, r.imag);"
    wrapper = f"acl_{name}"
    definition = f"{value_type(result)} {wrapper}({parameters}) {{ {body} }}\n"
    arithmetic.helpers[wrapper] = _INCLUDE + definition
    return typed(f"{wrapper}({', '.join(map(arithmetic.code, args, kinds))})", result)


# What the calls of ops need for operands that may be complex


def converted(name: str, source: DType, target: DType) -> str:
    """Return a text that converts an operand as ``astype`` does."""
    if target.kind == "c":
        return name
    if source.kind == "c" and target != BOOL:
        name += ".real"
    return name if target == HALF else f"({value_type(target)}){name}"  # The store rounds a half.


def product(first: DType, second: DType) -> str:
    """Return the text of ``x * y`` for operands of those dtypes, as ``np.dot`` computes it."""
    dtype = np.result_type(first, second)
    if dtype.kind == "c":
        return f"{_PREFIXES[dtype]}_mul(x, y)"
    work = np.dtype(np.uint64) if dtype.kind in "biu" else dtype
    return f"{converted('x', first, work)} * {converted('y', second, work)}"


def neutral_for(dtype: DType, neutral: Any) -> Any:
    """Give a real number two parts if ``dtype`` has them. complex() would refuse a stand-in."""
    return (neutral, 0) if dtype.kind == "c" and isinstance(neutral, numbers.Real) else neutral
