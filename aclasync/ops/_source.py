"""The three kernels: one that maps elements, one that reduces them, and one that scans them.

Their text has G(name) for a number of the geometry. In the last two, the axes are in two groups:
the `kept` ones make the rows, and each row has the `along` ones.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ._addresses import Operands, Source, formals, load, places, store
from ._geometry import Pattern
from ._types import DType, Function, Signature, stored_type, value_type, widened

# An item loads all its elements before it stores any. The loads are then under way together,
# though the compiler must assume that an output may also be an input. The pragma rounds each
# product as NumPy does: with a fused one, a * a - a * a need not be 0.
_ELEMENTWISE = """
void acl_apply({formals})
{{
#pragma OPENCL FP_CONTRACT OFF
{code}
}}

__kernel void elementwise(PARAMETERS)
{{
    const acl_at width = get_local_size(0);
    const acl_at start = (acl_at)get_group_id(0) * width * {each} + get_local_id(0);
    {variables}
    #pragma unroll
    for (int k = 0; k < {each}; k++) {{
        const acl_at i = start + k * width;
        {places}
        if ({is_inside}) {{ {loads} }}
    }}
    #pragma unroll
    for (int k = 0; k < {each}; k++) {{
        const acl_at i = start + k * width;
        {places}
        if ({is_inside}) {{ acl_apply({arguments}); {stores} }}
    }}
}}
"""
# The last two axes count tiles of 32 x 32. Within one, 32 neighbouring items take 4 x 8 elements,
# so that they use whole lines of memory in both directions.
_TILED = """{places}
        const acl_at all_at{row} = tiles_at{row} * 32 + (i >> 3 & 3) + (i >> 7 & 7) * 4;
        const acl_at all_at{column} = tiles_at{column} * 32 + (i & 7) + (i >> 5 & 3) * 8;
        {others}"""

_FUNCTIONS = """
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
"""

# A group reduces one chunk of some rows, with `across` items for each row. An item takes up to 16
# turns of 16 terms. Those of a turn are combined as a binary tree, and so are the items' results,
# so no more than 16 values are ever combined in a row, as in NumPy's pairwise sum. Rows that are
# shorter than a turn go whole to one item, which takes several. Past a row's end an item reads the
# last element again, since loads that stand in branches would each wait for the one before.
# The tree's first barrier stands outside its loop, or PoCL 7 ignores the bounds tests before it.
TURN = 16
SHORT_ROWS = 4
_REDUCE = """
__kernel void reduce(PARAMETERS)
{{
    __local {carried} tree[{group}];
    const int width = get_local_size(0), item = get_local_id(0);
    const int across = G(across), rows = width >> G(across_bits);
    const int lane = item >> G(lane_shift) & (across - 1);
    const acl_at group = get_group_id(0);
    const acl_at chunk = ACL_DIVIDE(group, G(blocks_length), G(blocks_magic), G(blocks_shift));
    const acl_at block = group - chunk * G(blocks_length);
    const acl_at row = block * rows + (item >> G(row_shift) & (rows - 1));
    {carried} total = neutral;
    if (G(turns) == 0) {{
        {carried} totals[{short}];
        #pragma unroll
        for (int k = 0; k < {short}; k++) totals[k] = neutral;
        for (acl_at at = 0; at < G(along_size); at++) {{
            {along}
            #pragma unroll
            for (int k = 0; k < {short}; k++) {{
                const acl_at own = min((block * {short} + k) * width + item, G(kept_size) - 1);
                {own}
                totals[k] = acl_combine(totals[k], acl_term({arguments}));
            }}
        }}
        #pragma unroll
        for (int k = 0; k < {short}; k++) {{
            const acl_at own = (block * {short} + k) * width + item;
            {own}
            total = totals[k];
            if (own < G(kept_size)) {store}
        }}
    }} else if (row < G(kept_size)) {{
        {kept}
        const acl_at step = {step};
        acl_at start = chunk * across * G(turns) * {turn} + {start};
        for (int turn = 0; turn < G(turns) && start < G(along_size); turn++) {{
            {carried} terms[{turn}];
            if (start + ({turn} - 1) * step < G(along_size)) {{
                #pragma unroll
                for (int k = 0; k < {turn}; k++) {{
                    const acl_at at = start + k * step;
                    {along}
                    terms[k] = acl_term({arguments});
                }}
            }} else {{
                #pragma unroll
                for (int k = 0; k < {turn}; k++) {{
                    const acl_at at = min(start + k * step, G(along_size) - 1);
                    {along}
                    const {carried} term = acl_term({arguments});
                    terms[k] = start + k * step < G(along_size) ? term : neutral;
                }}
            }}
            {fold}
            total = acl_combine(total, terms[0]);
            start += {turn} * step;
        }}
    }}
    tree[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int span = across / 2; span; span /= 2) {{
        if (lane < span) tree[item] = acl_combine(tree[item], tree[item + (span << G(lane_shift))]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }}
    if (G(turns) && lane == 0 && row < G(kept_size)) {{
        {kept}
        total = tree[item];
        {store}
    }}
}}
"""

# A group scans a tile in each of its turns: one chunk of some rows. It takes either one turn, with
# the totals before it in `carries`, or a turn for each chunk. The tile passes through local memory,
# so that neighbouring items can load and store neighbouring elements, and yet each scan a stretch
# of a row. Gaps keep the items out of each other's banks. A place in the tile is the sum of a part
# for the item and a part for k, which have no bit in common, so little is computed for each
# element. Past the end, an item reads the last element again, which a scan in place has another
# item store. So the first barrier is for global memory too. `width` only seems to change with the
# turn. NVIDIA's compiler would otherwise keep every element's address in a register, and lose up to
# half of the speed.
_SCAN = """
#define ACL_DOWN(spot) ((spot) >> G(row_shift) & (rows - 1))
#define ACL_RIGHT(spot) ((spot) >> G(lane_shift) & (length - 1))
#define ACL_GAPS(place) ((place) + (uint)(place) / {each} + (uint)(place) / 128)
#define ACL_SLOT(spot) ACL_GAPS(ACL_DOWN(spot) * length + ACL_RIGHT(spot))

__kernel void scan(PARAMETERS)
{{
    __local {carried} tile[ACL_GAPS({group} * {each})], ends[{group}];
    const int item = get_local_id(0), length = G(length);
    const int rows = (int)get_local_size(0) * {each} >> G(length_bits);
    const int across = max(length / {each}, 1), lane = item & (across - 1);
    const acl_at group = get_group_id(0);
    const acl_at first = ACL_DIVIDE(group, G(blocks_length), G(blocks_magic), G(blocks_shift));
    const acl_at block = group - first * G(blocks_length);
    const acl_at top = block * rows + ACL_DOWN(item);
    const acl_at own = block * rows + (item * {each} >> G(length_bits));
    __local {carried} *const spread = tile + ACL_SLOT(item);
    __local {carried} *const stretch = tile + ACL_GAPS(item * {each});
    {carried} carry = neutral;
    if (first && own < G(kept_size)) carry = carries[(first - 1) * G(kept_size) + own];

    for (acl_at chunk = first; chunk < first + {turns}; chunk++) {{
        const int width = get_local_size(0) + {nothing};
        const acl_at left = chunk * length + ACL_RIGHT(item);
        {carried} values[{each}];
        {declarations}
        #pragma unroll
        for (int k = 0; k < {each}; k++) {{
            const acl_at row = min(top + ACL_DOWN(k * width), G(kept_size) - 1);
            const acl_at at = min(left + ACL_RIGHT(k * width), G(along_size) - 1);
            {kept} {along}
            values[k] = acl_term({arguments});
            {loads}
        }}
        #pragma unroll
        for (int k = 0; k < {each}; k++) spread[ACL_SLOT(k * width)] = values[k];
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

        {carried} sums[{each}], total = neutral;
        #pragma unroll
        for (int k = 0; k < {each}; k++) {{
            sums[k] = total = k & (length - 1) ? acl_combine(total, stretch[k]) : stretch[k];
        }}
        ends[item] = total;
        for (int span = 1; span < across; span *= 2) {{
            barrier(CLK_LOCAL_MEM_FENCE);
            if (lane >= span) total = acl_combine(ends[item - span], total);
            barrier(CLK_LOCAL_MEM_FENCE);
            ends[item] = total;
        }}
        barrier(CLK_LOCAL_MEM_FENCE);
        {carried} before = carry;
        if (lane) before = chunk ? acl_combine(carry, ends[item - 1]) : ends[item - 1];
        total = ends[item | (across - 1)];
        carry = chunk ? acl_combine(carry, total) : total;
        #pragma unroll
        for (int k = 0; k < {each}; k++)
            stretch[k] = lane || chunk ? acl_combine(before, sums[k]) : sums[k];
        barrier(CLK_LOCAL_MEM_FENCE);

        #pragma unroll
        for (int k = 0; k < {each}; k++) {{
            const acl_at row = top + ACL_DOWN(k * width), at = left + ACL_RIGHT(k * width);
            {kept} {along}
            total = spread[ACL_SLOT(k * width)];
            if (row < G(kept_size) && at < G(along_size)) {{ {store} }}
        }}
    }}
}}
"""


class Device(NamedTuple):
    """What the source depends on."""

    is_cpu: bool
    has_doubles: bool

    @property
    def group(self) -> int:
        """The best size of a work-group that shares a row. Any smaller power of two works too."""
        return 64 if self.is_cpu else 256

    @property
    def scan_turns(self) -> int:
        """A group scans this many tiles at most. A loop around barriers makes a CPU slow."""
        return 1 if self.is_cpu else 16


class Fold(NamedTuple):
    """How terms are made and combined, and what is stored of a ``total``."""

    term: Function
    combine: Function
    carried: DType
    stored: DType
    result: str = "total"


def elements_for_each(device: Device, function: Function) -> int:
    """A CPU's compiler makes vectors of neighbouring items. A GPU needs many bytes under way."""
    narrowest = min(
        dtype.itemsize for name, _, dtype in function.inputs if name in function.outputs
    )
    return 1 if device.is_cpu else 4 if narrowest >= 4 else 8


def stretch_for(carried: DType) -> int:
    """Return how many elements an item scans, such that a tile fits any device's local memory."""
    return min(64 // carried.itemsize, 16)


@functools.lru_cache(512)
def elementwise(
    device: Device,
    function: Function,
    signature: Signature,
    pattern: Pattern,
    tiled: bool,
    wide: bool,
) -> Source:
    operands, inputs = Operands(function, signature, {"all": pattern}), function.inputs
    outputs = [output for output in inputs if output.name in function.outputs]
    each, count = elements_for_each(device, function), len(pattern)
    declarations, is_inside = places("all", count, "i"), "i < G(all_size)"
    if tiled:
        row, column = count - 2, count - 1
        others = " ".join(f"const acl_at all_at{n} = tiles_at{n};" for n in range(row))
        tiles = places("tiles", count, "i >> 10")
        declarations = _TILED.format(places=tiles, row=row, column=column, others=others)
        is_inside = " && ".join(
            ["i >> 10 < G(tiles_size)", *[f"all_at{n} < G(all{n}_length)" for n in (row, column)]]
        )
    lines = [f"{value_type(dtype)} {v} = *acl_{v};" for _, v, dtype in outputs]
    lines += [function.code, *(f"*acl_{v} = {v};" for _, v, _ in outputs)]
    kernel = _ELEMENTWISE.format(
        formals=formals(inputs, function.outputs),
        code="\n".join(lines),
        each=each,
        places=declarations,
        is_inside=is_inside,
        variables=" ".join(f"{value_type(dtype)} v_{v}[{each}];" for _, v, dtype in inputs),
        loads=" ".join(f"v_{v}[k] = {load};" for v, load in operands.loads.items()),
        arguments=", ".join(f"{'&' * (n in function.outputs)}v_{v}[k]" for n, v, _ in inputs),
        stores=" ".join(
            store(dtype, f"op_{n}", operands.address(n), f"v_{v}[k]") for n, v, dtype in outputs
        ),
    )
    return operands.source([*function.helpers.values()], kernel, (), wide)


def _functions(fold: Fold) -> list[str]:
    term, combine = fold.term, fold.combine
    functions = _FUNCTIONS.format(
        kind=value_type(fold.carried),
        formals=formals(term.inputs),
        term=term.code,
        pair=formals(combine.inputs),
        combine=combine.code,
    )
    return [*{**term.helpers, **combine.helpers}.values(), functions]


@functools.lru_cache(512)
def reduce(
    device: Device, fold: Fold, signature: Signature, kept: Pattern, along: Pattern, wide: bool
) -> Source:
    """Return a kernel that stores a total for each row and chunk. The last operand is ``out``."""
    operands = Operands(fold.term, signature, {"kept": kept, "along": along})
    spans = [TURN >> level for level in range(1, TURN.bit_length())]
    address = f"{operands.address(len(signature), 'kept')} + chunk * G(kept_size)"
    kernel = _REDUCE.format(
        carried=(carried := stored_type(widened(fold.carried))),
        group=device.group,
        turn=TURN,
        short=SHORT_ROWS,
        kept=places("kept", len(kept), "row"),
        own=places("kept", len(kept), "own"),
        along=places("along", len(along), "at"),
        # Neighbouring items read neighbouring elements on a GPU. On a CPU each reads one stretch.
        step="1" if device.is_cpu else "across",
        start=f"lane * G(turns) * {TURN}" if device.is_cpu else "lane",
        arguments=", ".join(operands.loads.values()),
        fold=" ".join(
            f"terms[{k}] = acl_combine(terms[{k}], terms[{k + span}]);"
            for span in spans
            for k in range(span)
        ),
        store=store(fold.stored, "out", address, fold.result),
    )
    own = [f"__global {stored_type(fold.stored)} *out", f"{carried} neutral"]
    return operands.source(_functions(fold), kernel, own, wide)


@functools.lru_cache(512)
def scan(
    device: Device,
    fold: Fold,
    signature: Signature,
    kept: Pattern,
    along: Pattern,
    wide: bool,
    compresses: bool,
    group: int,
    each: int,
) -> Source:
    """Return a kernel that stores each running total. The last operand is ``out``.

    A group has at most ``group`` items, which take ``each`` elements apiece.

    If it ``compresses``, the terms are 0 or 1. It then stores, at their total, the elements of the
    signature's last operand for which they are 1.
    """
    operands, out = Operands(fold.term, signature, {"kept": kept, "along": along}), len(signature)
    carried = stored_type(widened(fold.carried))
    own = [f"__global {stored_type(fold.stored)} *out", f"{carried} neutral"]
    own.append(f"__global const {carried} *carries")
    stored = store(fold.stored, "out", operands.address(out), "total")
    declarations, loads = "", ""
    if compresses:
        own += [f"__global const {stored_type(fold.stored)} *x", "__global long *count"]
        declarations = f"{value_type(fold.stored)} elements[{each}];"
        loads = f"elements[k] = {load(fold.stored, 'x', operands.address(out - 1))};"
        chosen = store(fold.stored, "out", "total - 1", "elements[k]")
        stored = f"if (values[k]) {chosen} if (at == G(along_size) - 1) *count = total;"
    kernel = _SCAN.format(
        carried=carried,
        group=group,
        each=each,
        turns="G(turns)" if device.scan_turns > 1 else "1",
        nothing="(chunk < 0)" if device.scan_turns > 1 else "0",
        declarations=declarations,
        loads=loads,
        kept=places("kept", len(kept), "row"),
        along=places("along", len(along), "at"),
        arguments=", ".join(operands.loads.values()),
        store=stored,
    )
    return operands.source(_functions(fold), kernel, own, wide)
