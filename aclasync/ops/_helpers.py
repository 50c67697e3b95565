"""The C functions for what NumPy computes otherwise than OpenCL does."""

from __future__ import annotations

import re

from ._types import DType, value_type

# Each body is found by its name and the kinds of dtype that it serves. T is that dtype.
_BODIES = {
    # C leaves a division by 0 undefined, and also that of the least integer by -1.
    ("quotient", "i"): "return b == 0 ? 0 : b == -1 ? (T)-(ulong)a : a / b;",
    ("quotient", "u"): "return b ? a / b : 0;",
    ("floor_divide", "i"): (
        "return b == 0 ? 0 : b == -1 ? (T)-(ulong)a : a / b - (a % b && (a < 0) != (b < 0));"
    ),
    ("floor_divide", "u"): "return b ? a / b : 0;",
    ("floor_divide", "f"): (
        "if (b == 0) return a / b; T r = fmod(a, b);"
        " T q = rint((a - r) / b) - (r != 0 && (r < 0) != (b < 0));"
        " return q != 0 ? q : copysign(q, a / b);"
    ),
    ("fmod", "i"): "return b == 0 || b == -1 ? 0 : a % b;",
    ("fmod", "u"): "return b ? a % b : 0;",
    ("fmod", "f"): "return fmod(a, b);",
    ("remainder", "i"): (
        "T r = b == 0 || b == -1 ? 0 : a % b; return r && (r < 0) != (b < 0) ? r + b : r;"
    ),
    ("remainder", "u"): "return b ? a % b : 0;",
    ("remainder", "f"): (
        "T r = fmod(a, b); return r == 0 ? copysign(r, b) : (r < 0) != (b < 0) ? r + b : r;"
    ),
    # OpenCL takes the count of a shift modulo the width.
    ("shift_left", "u"): "return n < 8 * sizeof(T) ? a << n : 0;",
    ("shift_right", "iu"): "return n < 8 * sizeof(T) ? a >> n : a >> (8 * sizeof(T) - 1) >> 1;",
    ("power", "u"): "T r = 1; for (; n; n /= 2, a *= a) if (n & 1) r *= a; return r;",
    ("square", "f"): "return a * a;",
    # PoCL's abs is undefined for the least integer, and Oclgrind cannot run the form with ?:.
    ("abs", "i"): "return max(a, (T)-(ulong)a);",
    ("abs", "u"): "return a;",
    # OpenCL's sign makes a NaN 0, and keeps a negative zero.
    ("sign", "iuf"): "return a > 0 ? 1 : a < 0 ? (T)-1 : a == 0 ? 0 : a;",
    ("min", "biu"): "return a < b ? a : b;",
    ("max", "biu"): "return a > b ? a : b;",
    # A NaN wins. This form has no branch and no call.
    ("min", "f"): "return ((a < b) | (a != a)) ? a : b;",
    ("max", "f"): "return ((a > b) | (a != a)) ? a : b;",
    # The sign of this is that of a - n. C would make `a` unsigned before it compares them.
    ("order", "i"): "return a < 0 || (ulong)a < n ? -1 : (ulong)a > n;",
    ("from_end", "i"): "return a < 0 ? a + b : a;",
    ("to_half", "f"): (
        "ushort h; vstore_half_rte(a, 0, (half *)&h); return vload_half(0, (half *)&h);"
    ),
}
_PARAMETERS = {"a": "T a", "b": "T b", "n": "ulong n"}


def define(name: str, dtype: DType) -> tuple[str, str]:
    """Return the name in C and the definition of a function that takes and returns ``dtype``."""
    forms = {kinds: body for (each, kinds), body in _BODIES.items() if each == name}
    (body,) = [body for kinds, body in forms.items() if dtype.base.kind in kinds]
    words, kind = re.findall(r"\w+", body), value_type(dtype)
    parameters = ", ".join(text for word, text in _PARAMETERS.items() if word in words)
    full_name = f"acl_{name}_{kind}"
    return full_name, re.sub(r"\bT\b", kind, f"T {full_name}({parameters}) {{ {body} }}\n")
