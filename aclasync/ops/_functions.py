"""The functions and constants that a text may name, and the C spellings of those it may not.

They are OpenCL's. Where NumPy has one of the same name, it has NumPy's meaning.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Sequence

import numpy as np

from . import _complex
from ._arithmetic import Arithmetic, Refusal, Value, typed
from ._text import PYTHON_WORDS
from ._types import BOOL, FLOAT, HALF, INT, LONG, SCALARS, TYPES, UINT, ULONG, DType, value_type


def _each(names: str, form: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), form)


# A form has a letter for each argument, and then one for the result. f is the arguments' common
# float type, n their common integer type, v a vector, s its component, i an int and b a bool. A
# capital letter is an address, through which the function stores a second result.
_ROUNDING = "ceil floor rint round trunc"
_FAST = "cos exp exp2 exp10 log log2 log10 recip rsqrt sin sqrt tan"
_FORMS = (
    _each("acos acosh acospi asin asinh asinpi atan atanh atanpi cbrt cos cosh cospi", "ff")
    | _each("degrees erf erfc exp exp2 exp10 expm1 fabs lgamma log log2 log10 log1p logb", "ff")
    | _each(f"radians rsqrt sin sinh sinpi sqrt tan tanh tanpi tgamma {_ROUNDING}", "ff")
    | _each("atan2 atan2pi copysign fdim fmax fmin hypot maxmag minmag nextafter", "fff")
    | _each("pow powr step", "fff")
    | _each("fma mad mix smoothstep", "ffff")
    | _each("ldexp pown rootn", "fif")
    | _each("ilogb", "fi")
    | _each("isfinite isinf isnan isnormal signbit", "fb")
    | _each("isequal isgreater isgreaterequal isless islessequal islessgreater", "ffb")
    | _each("isnotequal isordered isunordered", "ffb")
    | _each("fract modf sincos", "fFf")
    | _each("frexp lgamma_r", "fIf")
    | _each("remquo", "ffIf")
    | _each("clz popcount", "nn")
    | _each("abs_diff add_sat hadd mul24 mul_hi rhadd rotate sub_sat", "nnn")
    | _each("bitselect mad24 mad_hi mad_sat", "nnnn")
    | _each("length fast_length", "vs")
    | _each("normalize fast_normalize", "vv")
    | _each("distance dot fast_distance", "vvs")
    | _each("cross", "vvv")
    | {f"{kind}_{name}": "ff" for kind in ("half", "native") for name in _FAST.split()}
    | _each("half_divide half_powr native_divide native_powr", "fff")
)
# The results of these depend on the width of their type.
_BY_WIDTH = ("add_sat", "clz", "mad_hi", "mad_sat", "mul_hi", "popcount", "rotate", "sub_sat")
# These take any type, and have this many arguments.
_COUNTS = {"abs": 1, "sign": 1, "floor_divide": 2, "fmod": 2, "remainder": 2}
_COUNTS |= {"min": 2, "max": 2, "clamp": 3, "select": 3}
_CONVERSION = re.compile(rf"(?:as|convert)_({'|'.join(TYPES)})(?:_sat)?(?:_rt[enpz])?")

_REALS = {
    "M_E": math.e,
    "M_LOG2E": math.log2(math.e),
    "M_LOG10E": math.log10(math.e),
    "M_LN2": math.log(2),
    "M_LN10": math.log(10),
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 1 / math.pi,
    "M_2_PI": 2 / math.pi,
    "M_2_SQRTPI": 2 / math.sqrt(math.pi),
    "M_SQRT2": math.sqrt(2),
    "M_SQRT1_2": math.sqrt(0.5),
}
_FLOATS = {f"{name}_F": number for name, number in _REALS.items()} | {
    "FLT_EPSILON": 2.0**-23,
    "FLT_MIN": 2.0**-126,
    "FLT_MAX": float(np.finfo(np.float32).max),
    "MAXFLOAT": float(np.finfo(np.float32).max),
    "HUGE_VALF": math.inf,
}
_LITERALS: dict[str, float] = _REALS | {
    "INFINITY": math.inf,
    "HUGE_VAL": math.inf,
    "NAN": math.nan,
    "DBL_EPSILON": sys.float_info.epsilon,
    "DBL_MIN": sys.float_info.min,
    "DBL_MAX": sys.float_info.max,
}
for _name, _dtype in SCALARS.items():
    if _dtype.kind in "iu":
        _prefix = _name.upper().replace("SHORT", "SHRT")
        _LITERALS[f"{_prefix}_MIN"] = int(np.iinfo(_dtype).min)
        _LITERALS[f"{_prefix}_MAX"] = int(np.iinfo(_dtype).max)

_SPELLINGS = {
    "absolute": "abs(x)",
    "angle": "atan2(z.imag, z.real)",
    "clip": "clamp(x, low, high)",
    "complex": "cfloat_new(x, y) or cdouble_new(x, y)",
    "conj": "cfloat_conj(z) or cdouble_conj(z)",
    "deg2rad": "radians(x)",
    "rad2deg": "degrees(x)",
    "divmod": "floor_divide(a, b) and a % b",
    "imag": "z.imag",
    "inf": "INFINITY",
    "logical_and": "a && b",
    "logical_not": "!(a)",
    "logical_or": "a || b",
    "maximum": "max(a, b)",
    "minimum": "min(a, b)",
    "mod": "a % b",
    "nan": "NAN",
    "pi": "M_PI",
    "power": "pow(a, b)",
    "real": "z.real",
    "square": "x * x",
    "where": "c ? a : b",
}
_SPELLINGS |= {f"arc{name}": f"a{name}(...)" for name in ("sin", "cos", "tan", "tan2")}
_SPELLINGS |= {f"arc{name}": f"a{name}(...)" for name in ("sinh", "cosh", "tanh")}
_SPELLINGS |= {dtype.name: f"({name})(x)" for name, dtype in SCALARS.items()}
_REDUCTIONS = frozenset(["all", "any", "argmax", "argmin", "len", "mean", "prod", "std", "sum"])
ONE_ELEMENT = "a name stands for one element: reduce a tensor with ops.sum, ops.max, ops.reduce"
USE_INDEX = "for the element's index, pass an operand such as i=ops.index()"


def constant(arithmetic: Arithmetic, name: str) -> Value | None:
    if name in ("true", "True", "false", "False"):
        return typed(name.lower(), BOOL)
    if name in _FLOATS:
        return arithmetic.cast(arithmetic.literal(_FLOATS[name]), FLOAT)
    return arithmetic.literal(_LITERALS[name]) if name in _LITERALS else None


def is_function(name: str) -> bool:
    is_listed = name in _FORMS or name in _COUNTS or name in _complex.FUNCTIONS
    return is_listed or bool(_CONVERSION.fullmatch(name))


def advice(name: str) -> str | None:
    """Say what to write for a name from Python, or for one that only a whole kernel can use."""
    if name in _SPELLINGS:
        return f"write {_SPELLINGS[name]} for {name}"
    if name in _REDUCTIONS:
        return f"{name} needs a whole tensor, but {ONE_ELEMENT}"
    if re.fullmatch(r"get_(global|local|group|num|work|sub)_\w+", name):
        return f"{name} depends on how the device shares out the elements: {USE_INDEX}"
    return PYTHON_WORDS.get(name)


def addresses(name: str) -> list[int]:
    """Return the positions of the arguments that the function stores to."""
    return [n for n, letter in enumerate(_FORMS.get(name, "")) if letter.isupper()]


def call(arithmetic: Arithmetic, name: str, args: Sequence[Value]) -> Value:
    if name in _complex.FUNCTIONS:
        return _complex.call(arithmetic, name, args)
    for arg in args:
        if arg.is_complex:
            raise _complex.no_real(arg, f"{name} takes reals", name)
    if name in ("min", "max"):
        if len(args) < 2:
            raise Refusal(f"{name} takes two arguments or more, since {ONE_ELEMENT}")
        return functools.reduce(functools.partial(arithmetic.paired, name), args)
    count = len(_FORMS[name]) - 1 if name in _FORMS else _COUNTS.get(name, 1)
    if len(args) != count:
        raise Refusal(f"{name} takes {count} argument{'s' * (count > 1)} here, not {len(args)}")
    if conversion := _CONVERSION.fullmatch(name):
        return _convert(arithmetic, name, args[0], TYPES[conversion[1]])
    if name == "clamp":
        if any(arg.dtype.shape for arg in args):
            raise Refusal("clamp takes no vectors here: use their components")
        return arithmetic.paired("min", arithmetic.paired("max", args[0], args[1]), args[2])
    if name == "select":
        return arithmetic.choose(args[2], args[1], args[0])
    if name in ("floor_divide", "fmod", "remainder"):
        return arithmetic.paired(name, *args)
    if name in ("fmax", "fmin") and _have_64_bit_integers(args):  # A double would round those.
        return arithmetic.paired(name[1:], *args)
    if name in _ROUNDING.split() and args[0].is_integer:
        return args[0]
    if name == "pow" and args[0].is_integer and args[1].is_integer:
        if args[1].literal is None and args[1].held.kind == "i":
            raise Refusal(
                "an integer's power is a fraction if the exponent is negative: write "
                "pow((double)a, b), or pow(a, (uint)b) for an integer"
            )
        if (args[1].literal or 0) >= 0:
            return arithmetic.binary("pow", *args)
    is_weak = all(arg.is_weak for arg in args)
    if name in ("abs", "sign"):
        value = _keep_type(arithmetic, name, arithmetic.settle(*args)[0])
    elif "n" in _FORMS[name]:
        return _call_on_integers(arithmetic, name, args)
    else:
        value = _call_on_floats(arithmetic, name, args)
    return value._replace(is_weak=is_weak and value.dtype != BOOL)


def _have_64_bit_integers(args: Sequence[Value]) -> bool:
    """Whether they are all integers, with a common dtype of 64 bits."""
    if not all(arg.is_integer for arg in args):
        return False
    dtypes = [arg.dtype for arg in args if not arg.is_weak] or [LONG]
    return np.result_type(*dtypes) in (LONG, ULONG)


def _convert(arithmetic: Arithmetic, name: str, value: Value, target: DType) -> Value:
    source = value.held
    if name.startswith("as_") and target.itemsize == 4 and value.is_weak:
        source = UINT if value.is_integer else FLOAT
    elif name.startswith("as_") and target.itemsize == value.dtype.itemsize and value.is_integer:
        source = value.dtype
    source = INT if source == BOOL else source
    if name.startswith("as_") and source.itemsize != target.itemsize:
        raise Refusal(f"{name} needs {target.itemsize} bytes, but this is a {value_type(source)}")
    return typed(f"{name}({arithmetic.code(value, source)})", target)


def _keep_type(arithmetic: Arithmetic, name: str, value: Value) -> Value:
    """Call abs or sign, whose result has the dtype of its argument."""
    if not value.is_integer and name == "abs":
        return typed(f"fabs({value.code})", value.dtype)
    if value.dtype.shape:
        raise Refusal(f"{name} takes no vectors here: use their components")
    held = INT if value.held.itemsize < 4 else value.held
    code = arithmetic.helper(name, held, arithmetic.code(value, held))
    return Value(code, value.dtype, held, value.limit, is_widened=value.is_widened)


def _call_on_integers(arithmetic: Arithmetic, name: str, args: Sequence[Value]) -> Value:
    """Call one in a type that holds its arguments, which is their dtype if the width matters."""
    if not all(arg.is_integer for arg in args):
        raise Refusal(f"{name} takes integers")
    strong = [arg for arg in args if not arg.is_weak] or [typed("", LONG)]
    dtype = arithmetic.promote(*strong)
    widened = [arg.is_widened and dtype.itemsize < 4 for arg in strong]
    if name not in _BY_WIDTH or all(widened):
        dtype = arithmetic.promote(*[typed("", arg.held) for arg in strong])
    elif any(widened):
        raise Refusal(
            f"an argument of {name} may not fit in {dtype}: convert it with "
            f"convert_{value_type(dtype)}_sat, or with a cast to the type that is meant"
        )
    if name.endswith("24") or dtype == BOOL:
        dtype = UINT if dtype in (UINT, ULONG) else INT
    code = (
        f"{name}({', '.join(arithmetic.stored(arg._replace(wider=None), dtype) for arg in args)})"
    )
    return typed(code, np.dtype(f"u{dtype.itemsize}") if name == "abs_diff" else dtype)


def _call_on_floats(arithmetic: Arithmetic, name: str, args: Sequence[Value]) -> Value:
    letters, result = _FORMS[name][:-1], _FORMS[name][-1]
    pairs = list(zip(letters, args, strict=True))
    floats = arithmetic.settle(*[arg for letter, arg in pairs if letter in "fFv"])
    dtype = arithmetic.promote(typed("", FLOAT), *floats)
    if name == "nextafter" and np.result_type(*[arg.dtype.base for arg in floats]) == HALF:
        raise Refusal("nextafter takes no float16: write (float)x for the next float32")
    if name.startswith(("half_", "native_")) and not dtype.shape:
        dtype = FLOAT
    if ("v" in letters and not dtype.shape) or dtype.base.kind != "f":
        raise Refusal(f"{name} takes vectors of floats, such as (float2)(x, y); {ONE_ELEMENT}")
    codes = []
    for letter, arg in pairs:
        wanted = INT if letter in "iI" else dtype
        if letter.isupper() and arg.held != wanted:
            kind = value_type(wanted)
            raise Refusal(f"{name} needs an address of {kind}: declare {kind} t, and pass &t")
        if letter == "i" and not arg.is_integer:
            raise Refusal(f"the last argument of {name} must be an integer")
        codes.append("&" * letter.isupper() + arithmetic.code(arg, wanted))
    if name == "pow" and args[1].literal == 2:  # NumPy's is exact for this, and far faster.
        return typed(arithmetic.helper("square", dtype, codes[0]), dtype)
    if dtype.shape and result in "bi":
        raise Refusal(f"{name} takes no vectors here: use their components")
    code = f"{'rint' if name == 'round' else name}({', '.join(codes)})"  # Halves go to even.
    if result == "b":
        return typed(f"({code} != 0)", BOOL)
    return typed(code, {"i": INT, "s": dtype.base}.get(result, dtype))
