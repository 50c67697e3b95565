"""The two kernels, which apply a translated text to each element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ._types import (
    HALF,
    AxisIndex,
    DType,
    Function,
    Index,
    Input,
    Signature,
    c_type,
    value_type,
    widened,
)

_PREAMBLE = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""

# An item loads all its elements before it stores any. The loads are then under way together,
# though the compiler must assume that an output may also be an input. The pragma rounds each
# product as NumPy does: with a fused one, a * a - a * a need not be 0.
_ELEMENTWISE = """
void acl_apply({formals})
{{
#pragma OPENCL FP_CONTRACT OFF
{code}
}}

__kernel void elementwise({parameters}, ulong n)
{{
    const size_t width = get_local_size(0);
    const size_t first = get_group_id(0) * width * {each} + get_local_id(0);
    {variables}
    #pragma unroll
    for (int k = 0; k < {each}; k++) {{
        const size_t i = first + k * width;
        if (i < n) {{ {loads} }}
    }}
    #pragma unroll
    for (int k = 0; k < {each}; k++) {{
        const size_t i = first + k * width;
        if (i < n) {{ acl_apply({arguments}); {stores} }}
    }}
}}
"""

# An item keeps 16 running values, each over at most 16 terms, as NumPy's pairwise sum does at its
# leaves. All the rest is a fixed binary tree: first within the item, and then within the group.
_LANES = 16
_REDUCE = """
{kind} acl_term({formals})
{{
#pragma OPENCL FP_CONTRACT OFF
    return {term};
}}

{kind} acl_combine({pair})
{{
#pragma OPENCL FP_CONTRACT OFF
    return {combine};
}}

__kernel void reduce({parameters}, __global {stored} *out, {carried} neutral, ulong n)
{{
    __local {carried} tree[{group}];
    const size_t width = get_local_size(0), item = get_local_id(0), stride = {stride};
    size_t at = get_group_id(0) * width * {each} + {start};
    {carried} lane[{lanes}];
    #pragma unroll
    for (int k = 0; k < {lanes}; k++) lane[k] = neutral;
    for (int turn = 0; turn < {each} / {lanes} && at < n; turn++, at += {lanes} * stride) {{
        if (at + ({lanes} - 1) * stride < n) {{
            #pragma unroll
            for (int k = 0; k < {lanes}; k++) {{
                const size_t i = at + k * stride;
                lane[k] = acl_combine(lane[k], acl_term({arguments}));
            }}
        }} else {{
            #pragma unroll
            for (int k = 0; k < {lanes}; k++) {{
                const size_t i = at + k * stride;
                if (i < n) lane[k] = acl_combine(lane[k], acl_term({arguments}));
            }}
        }}
    }}
    {fold}
    tree[item] = lane[0];
    for (size_t span = width / 2; span; span /= 2) {{
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < span) tree[item] = acl_combine(tree[item], tree[item + span]);
    }}
    if (item == 0) {store}
}}
"""


class Device(NamedTuple):
    """What the source depends on."""

    is_cpu: bool
    has_doubles: bool


class Source(NamedTuple):
    """A program of one kernel. Its parameters are the arguments, the axes, and then its own."""

    code: str
    group: int
    """The best size of a work-group. Any smaller power of two works too."""
    each: int
    """How many elements a work-item takes."""
    arguments: Sequence[Input]
    """The tensors and the numbers."""
    axes: Sequence[str]
    """The operands that are places on an axis. Each takes that axis's stride and length."""
    outputs: Sequence[str]


def _store(dtype: DType, pointer: str, index: str, value: str) -> str:
    if dtype == HALF:
        return f"vstore_half_rte({value}, {index}, {pointer});"
    return f"{pointer}[{index}] = {value};"


class _Operands:
    """How a kernel gets the inputs of ``function``."""

    def __init__(self, function: Function, signature: Signature) -> None:
        forms = {name: (kind, has_axes) for name, kind, has_axes in signature}
        self.arguments: list[Input] = []
        self.axes: list[str] = []
        self.loads: dict[str, str] = {}  # Each variable has the expression for its element i.
        parameters, extents = [], []
        for each in function.inputs:
            name, variable, dtype = each
            kind, has_axes = forms[name]
            if kind is Index:
                self.loads[variable] = "i"
            elif kind is AxisIndex:
                self.axes.append(name)
                extents += [f"ulong stride_{name}", f"ulong length_{name}"]
                self.loads[variable] = f"i / stride_{name} % length_{name}"
            elif has_axes is None:
                repeats = sum(earlier.name == name for earlier in self.arguments)
                self.arguments.append(each)
                self.loads[variable] = parameter = f"op{repeats or ''}_{name}"
                parameters.append(f"{c_type(widened(dtype))} {parameter}")
            else:
                self.arguments.append(each)
                const = "" if name in function.outputs else "const "  # Launches may share these.
                parameters.append(f"__global {const}{c_type(dtype)} *op_{name}")
                at = "i" if has_axes else "0"
                load = f"vload_half({at}, op_{name})" if dtype == HALF else f"op_{name}[{at}]"
                self.loads[variable] = load
        self.parameters = ", ".join(parameters + extents)


def _formals(inputs: Sequence[Input], outputs: Sequence[str] = ()) -> str:
    return ", ".join(
        f"{value_type(dtype)} {'*acl_' * (name in outputs)}{variable}"
        for name, variable, dtype in inputs
    )


def elementwise(device: Device, function: Function, signature: Signature) -> Source:
    operands, inputs = _Operands(function, signature), function.inputs
    outputs = [output for output in inputs if output.name in function.outputs]
    # A CPU's compiler makes vectors of neighbouring items. A GPU needs many bytes under way.
    narrowest = min(output.dtype.itemsize for output in outputs)
    each = 1 if device.is_cpu else 4 if narrowest >= 4 else 8
    lines = [f"{value_type(dtype)} {v} = *acl_{v};" for _, v, dtype in outputs]
    lines += [function.code, *(f"*acl_{v} = {v};" for _, v, _ in outputs)]
    kernel = _ELEMENTWISE.format(
        formals=_formals(inputs, function.outputs),
        code="\n".join(lines),
        parameters=operands.parameters,
        each=each,
        variables=" ".join(f"{value_type(dtype)} v_{v}[{each}];" for _, v, dtype in inputs),
        loads=" ".join(f"v_{v}[k] = {load};" for v, load in operands.loads.items()),
        arguments=", ".join(f"{'&' * (n in function.outputs)}v_{v}[k]" for n, v, _ in inputs),
        stores=" ".join(_store(dtype, f"op_{n}", "i", f"v_{v}[k]") for n, v, dtype in outputs),
    )
    code = "".join([_PREAMBLE, *function.helpers.values(), kernel])
    return Source(code, 256, each, operands.arguments, operands.axes, function.outputs)


def reduce(
    device: Device, term: Function, combine: Function, dtype: DType, signature: Signature
) -> Source:
    """Return a kernel in which each group reduces its own elements to one of ``out``."""
    operands = _Operands(term, signature)
    # Neighbouring items read neighbouring elements on a GPU. On a CPU each reads one stretch.
    group, each = (64, 256) if device.is_cpu else (256, 64)
    spans = [_LANES >> level for level in range(1, _LANES.bit_length())]
    kernel = _REDUCE.format(
        kind=value_type(dtype),
        formals=_formals(term.inputs),
        term=term.code,
        pair=_formals(combine.inputs),
        combine=combine.code,
        parameters=operands.parameters,
        stored=c_type(dtype),
        carried=c_type(widened(dtype)),
        group=group,
        each=each,
        lanes=_LANES,
        stride="1" if device.is_cpu else "width",
        start=f"item * {each}" if device.is_cpu else "item",
        arguments=", ".join(operands.loads.values()),
        fold="\n    ".join(
            f"lane[{k}] = acl_combine(lane[{k}], lane[{k + span}]);"
            for span in spans
            for k in range(span)
        ),
        store=_store(dtype, "out", "get_group_id(0)", "tree[0]"),
    )
    code = "".join([_PREAMBLE, *{**term.helpers, **combine.helpers}.values(), kernel])
    return Source(code, group, each, operands.arguments, operands.axes, ())
