"""Has the compiler tell what a type is: its size, its alignment, and its numbers or its members.

The compiler reports no more than a typedef's name, but it does evaluate the length of an array that
a parameter points to. So kernels are appended to the source whose array lengths are the answers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._core.signature import SCALARS, WIDTHS, numbers_in
from ..._core.structs import Member, Struct
from ..definitions import Definition, Line, MemberName
from ..source import Source, undefine

_PROBE = "aclasync_probe"
# A typedef may stand for any of these. Each maps from its spelling in C to its name in a signature.
_NUMBERS = {
    scalar + width: scalar + width
    for scalar in SCALARS
    for width in (WIDTHS[:1] if scalar == "bool" else WIDTHS)
} | {"signed char": "char"}
_OTHERS = ("sampler_t", "cfloat_t", "cdouble_t")
# A probe answers with the length of an array, which cannot be 0. So 1 means that no type matched,
# and the types of `_NUMBERS` and `_OTHERS` are numbered from 2. The source's structs follow them.
_NO_MATCH = 1
_BUILT_INS = dict(enumerate([*_NUMBERS.values(), *_OTHERS], _NO_MATCH + 1))
_FIRST_STRUCT = max(_BUILT_INS) + 1
_MAX_STRUCTS = 100  # Each member's type is compared with each struct, so their number is limited.
_MAX_STRUCT_SIZE = 1 << 20  # No tensor has larger records, so such a struct need not be described.
# A probe names pyopencl's complex types, so they are defined as char in a source that lacks them.
# A real char is not mistaken for one, because it comes earlier and the first match is the answer.
_COMPLEX_TYPES = """
#ifndef PYOPENCL_DECLARE_COMPLEX_TYPE
#define cfloat_t char
#endif
#if !defined(PYOPENCL_DECLARE_COMPLEX_TYPE) || !defined(PYOPENCL_DEFINE_CDOUBLE)
#define cdouble_t char
#endif
"""


class ProbedType(NamedTuple):
    """What the probes tell about a type. The fields are those of `Declaration`."""

    size: int
    alignment: int
    resolved: str | None
    struct: Struct | None


class Probes:
    """The questions about the types ``names``, which may be made of the structs ``definitions``.

    Each struct and member gets a typedef straight after the struct's definition, where the macros
    and the ``#if`` lines mean what they meant in it. For one that the preprocessor has left out,
    the typedef is made at the end, as a char with no size, and its answers are ignored.
    """

    def __init__(
        self, source: Source, names: Sequence[str], definitions: Sequence[Definition]
    ) -> None:
        self._names = names
        self._structs: list[list[int]] = []  # Each is the list of its members' numbers.
        self._members: list[str] = []
        texts = [source.text, *source.headers]
        additions = [
            (file, end, "\n".join(self._name_struct(spelling, body)))
            for file, end, spelling, body in definitions[:_MAX_STRUCTS]
        ]
        for file, end, added in sorted(additions, reverse=True):
            texts[file] = f"{texts[file][:end]}\n{added}\n{texts[file][end:]}"
        lengths = self._questions()
        self.kernels = [f"{_PROBE}{n}" for n in range(len(lengths))]
        kernels = [
            f"__kernel void {kernel}(__global char (*{_PROBE}_p)[{length}]) {{}}"
            for kernel, length in zip(self.kernels, lengths, strict=True)
        ]
        # The compiler reports names with macros expanded, so no macro may apply to them again.
        undefines = undefine(" ".join([*names, *_OTHERS, "char enum sizeof typedef void"]))
        parts = [_name_numbers(), texts[0], undefines, _COMPLEX_TYPES, *self._stand_ins(), *kernels]
        self.source = source._replace(text="\n".join(parts), headers=texts[1:])

    def _name_struct(self, spelling: str, body: Sequence[Line]) -> Iterator[str]:
        if len(self._structs) == _MAX_STRUCTS:
            return
        struct = f"{_PROBE}_s{len(self._structs)}"
        self._structs.append(members := [])
        yield f"#ifndef {struct}_seen\n#define {struct}_seen"  # A header may be included twice.
        yield f"typedef {spelling} {struct};"
        for line in body:
            if not isinstance(line, MemberName):
                yield line
                continue
            members.append(len(self._members))
            member, value = f"{_PROBE}_m{len(self._members)}", f"(({struct} *)0)->{line.name}"
            self._members.append(line.name)
            yield f"#define {member}_seen"
            yield f"typedef __typeof__({value}{'[0]' * line.rank}) {member};"
            yield f"enum {{ {member}_offset = __builtin_offsetof({struct}, {line.name}),"
            yield f"{member}_size = sizeof({value}) }};"
            if line.inner is not None:
                yield from self._name_struct(member, line.inner)
        yield "#endif"

    def _stand_ins(self) -> Iterator[str]:
        for n in range(len(self._structs)):
            yield f"#ifndef {_PROBE}_s{n}_seen\ntypedef char {_PROBE}_s{n};\n#endif"
        for member in (f"{_PROBE}_m{n}" for n in range(len(self._members))):
            yield f"#ifndef {member}_seen\ntypedef char {member};"
            yield f"enum {{ {member}_offset = 0, {member}_size = 0 }};\n#endif"

    def _questions(self) -> list[str]:
        """Return the lengths of the arrays, in the order in which `read` takes the answers."""
        lengths = [f"sizeof({_PROBE}_s{n}) + 1" for n in range(len(self._structs))]
        for member in (f"{_PROBE}_m{n}" for n in range(len(self._members))):
            lengths += [f"{member}_offset + 1", f"{member}_size + 1", self._match(member)]
        for name in self._names:
            lengths += [f"sizeof({name})", f"__alignof__({name})", self._match(name)]
        return lengths

    def _match(self, name: str) -> str:
        """Return an expression for the number of the type that ``name`` is, or is an array of."""

        def same_or_array(other: str) -> str:
            return f"{same}{other}) + {same}{other}[])"

        same = f"__builtin_types_compatible_p({name}, "
        tests = [same_or_array(f"{_PROBE}_t{n}") for n in range(len(_NUMBERS))]
        tests += [f"{same}{other})" for other in _OTHERS]
        tests += [same_or_array(f"{_PROBE}_s{n}") for n in range(len(self._structs))]
        cases = [f"{test} ? {n} : " for n, test in enumerate(tests, _NO_MATCH + 1)]
        return "".join(cases) + str(_NO_MATCH)

    def read(self, lengths: Sequence[int]) -> Iterator[tuple[str, ProbedType]]:
        """Turn the length in each of `kernels`, or 0 where the compiler gave none, into types."""
        answers = iter(lengths)
        sizes = [next(answers) - 1 for _ in self._structs]
        places = [(next(answers) - 1, next(answers) - 1, next(answers)) for _ in self._members]

        def struct_for(choice: int) -> Struct | None:
            index = choice - _FIRST_STRUCT
            if index < 0 or not 0 < sizes[index] <= _MAX_STRUCT_SIZE:
                return None
            members = []
            for n in self._structs[index]:
                offset, size, inner = places[n]
                if size > 0:
                    element = struct_for(inner) or _element_for(_BUILT_INS.get(inner, ""))
                    members.append(Member(self._members[n], offset, size, element))
            return Struct(sizes[index], members)

        for name in self._names:
            size, alignment, choice = next(answers), next(answers), next(answers)
            if size:
                yield name, ProbedType(size, alignment, _BUILT_INS.get(choice), struct_for(choice))


def _element_for(type_name: str) -> str | Struct | None:
    if (numbers := numbers_in(type_name)) is None:
        return None
    scalar, lanes = numbers
    if lanes == 3:  # Its fourth lane is padding.
        return Struct(4 * scalar.itemsize, [Member("", 0, 3 * scalar.itemsize, scalar.name)])
    return scalar.name


def _name_numbers() -> str:
    """Return a typedef for each of `_NUMBERS`, to go where no macro of the user's is defined."""
    lines = [
        f"#ifdef {extension}\n#pragma OPENCL EXTENSION {extension} : enable\n#endif"
        for extension in ("cl_khr_fp16", "cl_khr_fp64")
    ]
    for n, number in enumerate(_NUMBERS):
        line = f"typedef {number} {_PROBE}_t{n};"
        if number.startswith(("double", "half")) and number != "half":
            extension = "cl_khr_fp16" if number.startswith("half") else "cl_khr_fp64"
            line = f"#ifdef {extension}\n{line}\n#else\ntypedef char {_PROBE}_t{n};\n#endif"
        lines.append(line)
    return "\n".join(lines)
