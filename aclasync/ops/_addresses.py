"""The C with which a kernel takes its operands, and finds their elements from a pattern."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ._geometry import Pattern
from ._types import HALF, DType, Function, Index, Input, Signature, stored_type, value_type, widened

NUMBERS_TOGETHER = 16  # A kernel gets its geometry in vectors of this many numbers.

_PREAMBLE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""
_NARROW = """\
typedef int acl_at;
#define ACL_DIVIDE(n, length, magic, shift) \\
    (int)(((uint)(n) + mul_hi((uint)(n), (uint)(magic))) >> (shift))
"""
_WIDE = """\
typedef long acl_at;
#define ACL_DIVIDE(n, length, magic, shift) ((n) / (length))
"""


class Source(NamedTuple):
    """A program of one kernel. It takes the arguments, its own parameters, and then the numbers."""

    code: str
    arguments: Sequence[Input]
    """The tensors and the numbers among the operands."""
    numbers: Sequence[str]
    """The names of the geometry's numbers that it uses."""
    wide: bool


def load(dtype: DType, pointer: str, index: str) -> str:
    return f"vload_half({index}, {pointer})" if dtype == HALF else f"{pointer}[{index}]"


def store(dtype: DType, pointer: str, index: str, value: str) -> str:
    if dtype == HALF:
        return f"vstore_half_rte({value}, {index}, {pointer});"
    return f"{pointer}[{index}] = {value};"


def formals(inputs: Sequence[Input], outputs: Sequence[str] = ()) -> str:
    return ", ".join(
        f"{value_type(dtype)} {'*acl_' * (name in outputs)}{variable}"
        for name, variable, dtype in inputs
    )


def places(name: str, count: int, flat: str) -> str:
    """Return declarations of the place on each of ``count`` axes, given the flat one."""
    lines = [f"acl_at {name}_at0 = {flat};"] if count else []
    for n in reversed(range(1, count)):
        axis, rest = f"G({name}{n}", f"{name}_at0"
        quotient = f"ACL_DIVIDE({rest}, {axis}_length), {axis}_magic), {axis}_shift))"
        lines.append(
            f"const acl_at {name}_rest{n} = {quotient}, "
            f"{name}_at{n} = {rest} - {name}_rest{n} * {axis}_length); {rest} = {name}_rest{n};"
        )
    return " ".join(lines)


class Operands:
    """How a kernel gets the inputs of ``function``. ``patterns`` has its groups of axes by name.

    The signature's operands come first in a pattern, and then any others, such as a result.
    """

    def __init__(
        self, function: Function, signature: Signature, patterns: dict[str, Pattern]
    ) -> None:
        self.arguments: list[Input] = []
        self.parameters: list[str] = []
        self.loads: dict[str, str] = {}  # Each variable has the expression for its element.
        self._patterns = patterns
        self._positions = {name: n for n, (name, _, _) in enumerate(signature)}
        for each in function.inputs:
            name, variable, dtype = each
            _, kind, has_axes = signature[self._positions[name]]
            if isinstance(kind, type) and issubclass(kind, Index):
                self.loads[variable] = self.address(name)
            elif has_axes is None:
                repeats = sum(earlier.name == name for earlier in self.arguments)
                self.arguments.append(each)
                self.loads[variable] = parameter = f"op{repeats or ''}_{name}"
                self.parameters.append(f"{stored_type(widened(dtype))} {parameter}")
            else:
                self.arguments.append(each)
                const = "" if name in function.outputs else "const "  # Launches may share these.
                self.parameters.append(f"__global {const}{stored_type(dtype)} *op_{name}")
                self.loads[variable] = load(dtype, f"op_{name}", self.address(name))

    def address(self, operand: str | int, *only: str) -> str:
        """Return the expression for an operand's element, at the places that are declared."""
        k = self._positions[operand] if isinstance(operand, str) else operand
        terms = [f"G(first{k})"]
        for name in only or self._patterns:
            for n, strides in enumerate(self._patterns[name]):
                if strides[k] != 0:
                    factor = "" if strides[k] else f" * G({name}{n}_stride{k})"
                    terms.append(f"{name}_at{n}{factor}")
        return f"({' + '.join(terms)})"

    def source(self, helpers: Sequence[str], kernel: str, own: Sequence[str], wide: bool) -> Source:
        """Finish a kernel's text, which has PARAMETERS, and G(name) for each number."""
        numbers: dict[str, int] = {}

        def number(match: re.Match[str]) -> str:
            vector, lane = divmod(numbers.setdefault(match[1], len(numbers)), NUMBERS_TOGETHER)
            return f"acl_geometry{vector}.s{lane:x}"

        kernel = re.sub(r"\bG\((\w+)\)", number, kernel)
        kind = f"{'long' if wide else 'int'}{NUMBERS_TOGETHER}"
        vectors = [f"{kind} acl_geometry{n}" for n in range(-(-len(numbers) // NUMBERS_TOGETHER))]
        kernel = kernel.replace(
            "(PARAMETERS)", f"({', '.join([*self.parameters, *own, *vectors])})"
        )
        code = "".join([_PREAMBLE, _WIDE if wide else _NARROW, *helpers, kernel])
        return Source(code, self.arguments, list(numbers), wide)
