"""A text computes what NumPy does. Many expressions share a kernel, since builds are slow."""

import operator
import secrets

import numpy as np
import pytest

from aclasync import InvalidArgumentError, UnsupportedConfigError, ops

from ...helpers.contexts import one_context
from ...helpers.device import needs_float64

anyio_backend, root, scope = one_context()

OPERATORS = {
    "a + b": operator.add,
    "a - b": operator.sub,
    "a * b": operator.mul,
    "a / b": operator.truediv,
    "a % b": operator.mod,
    "a & b": operator.and_,
    "a | b": operator.or_,
    "a ^ b": operator.xor,
    "a << b": operator.lshift,
    "a >> b": operator.rshift,
    "a < b": operator.lt,
    "a >= b": operator.ge,
    "a == b": operator.eq,
    "a && b": np.logical_and,
    "!a || b": lambda a, b: np.logical_or(np.logical_not(a), b),
    "a > 1 ? a : b": lambda a, b: np.where(a > 1, a, b),
    "floor_divide(a, b)": operator.floordiv,
    "fmod(a, b)": np.fmod,
    "min(a, b)": np.minimum,
    "max(a, b)": np.maximum,
    "fmin(a, b)": np.fmin,
    "fmax(a, b)": np.fmax,
    "-a": lambda a, b: -a,
    "~a": lambda a, b: ~a,
    "abs(a)": lambda a, b: abs(a),
    "sign(a)": lambda a, b: np.sign(a),
    "round(a)": lambda a, b: np.round(a),
    "pow(a, 2)": lambda a, b: a**2,
    "~isnan(a)": lambda a, b: ~np.isnan(a),
}


def edges(dtype):
    """Return the values at which C and NumPy are most likely to part."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        return np.array([0, 1, -1, 0.5, 2.5, -3.5, 7, -64, 100.25, np.inf, -np.inf, np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [0, 1, -1, 2, 3, -7, 8, 31, 32, 64, 100, low, low + 1, high - 1, high]
    return np.array([value for value in values if value >= low], dtype)


async def check(scope, rows, **operands):
    """Run ``{text: expected}`` as one kernel. A text with a ``@`` assigns to that by itself."""
    rows = {text: np.asarray(expected) for text, expected in rows.items()}
    shape = np.broadcast_shapes(*[np.shape(value) for value in operands.values()])
    for name, value in operands.items():
        if np.ndim(value):
            operands[name] = await scope.upload(value)
    outputs = {f"y{n}": await scope.zeros(shape, e.dtype) for n, e in enumerate(rows.values())}
    statements = [
        "{" + (text if "@" in text else f"@ = {text}").replace("@", name) + ";}"
        for name, text in zip(outputs, rows, strict=True)
    ]
    await ops.elementwise(scope, "\n".join(statements), **operands, **outputs)
    for (text, expected), output in zip(rows.items(), outputs.values(), strict=True):
        actual, expected = await output.read(), np.broadcast_to(expected, shape)
        if expected.dtype.kind == "f":  # A GPU's division and functions are not exact.
            tolerance = 4 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=text)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=text)


@needs_float64
@pytest.mark.parametrize(
    "pair", ["? ?", "i1 u1", "u2 u2", "i4 i4", "u4 i4", "i8 i8", "u8 u1", "f2 u1", "f4 f4", "i8 f4"]
)
async def test_each_operator_gives_numpys_values(scope, pair):
    a, b = [grid.ravel() for grid in np.meshgrid(*map(edges, pair.split()))]
    rows = {}
    for text, function in OPERATORS.items():
        try:
            with np.errstate(all="ignore"):
                rows[text] = function(a, b)
        except TypeError:  # NumPy has no such operator on these dtypes.
            continue
    await check(scope, rows, a=a, b=b)


async def test_a_uint64_and_a_signed_integer_compare_by_value(scope):
    a, b = [grid.ravel() for grid in np.meshgrid(edges("u8"), edges("i8"))]
    x, y = a.astype(object), b.astype(object)
    rows = {"a < b": x < y, "b <= a": y <= x, "a == b": x == y, "a > -1": x > -1}
    rows = {text: expected.astype(bool) for text, expected in rows.items()}
    rows["(a > 0) >> a"] = (a > 0) >> a
    rows |= {"a & b": a & b.astype("u8"), "a & ~3": a >> np.uint64(2) << np.uint64(2)}
    await check(scope, rows | {"a / 3": a // np.uint64(3)}, a=a, b=b)


@needs_float64
async def test_narrow_integers_are_exact_until_they_are_stored(scope):
    p, q = np.array([200, 3, 255], "u1"), np.array([100, 9, 255], "u1")
    w = np.array([60000, 65535, 7], "u2")
    a, b, c = p.astype("i8"), q.astype("i8"), w.astype("i8")
    rows = {
        "(p + q) / 2": ((a + b) // 2).astype("u1"),
        "p * q >> 8": (a * b >> 8).astype("u1"),
        "p + q": p + q,
        "p - q": (a - b).astype("f4"),
        "abs(p - q)": abs(a - b).astype("u1"),
        "p - q < 0": a < b,
        "p << 8 | q": (a << 8 | b).astype("u2"),
        "~p": (255 - a).astype("f4"),
        "p + 300": (a + 300).astype("i2"),
        "p * gain": (a * 1000).astype("f4"),
        "p > gain": a > 1000,
        "w * w": (c * c).astype("f8"),
        "w * w * w % 1000": (c**3 % 1000).astype("i4"),
        "pow(w, 3)": c**3,
        "pow(2, q % 16u)": 2 ** (b % 16),
        "sqrt(w * w)": c.astype("f4"),
    }
    await check(scope, rows, p=p, q=q, w=w, gain=1000)


@needs_float64
async def test_32_bits_wrap_as_in_numpy_unless_they_go_straight_into_a_wider_output(scope):
    s, u = np.array([2**31 - 1, -70000, 5], "i4"), np.array([2**32 - 1, 70000, 5], "u4")
    x = np.array([1e30, 0.7, 3], "f4")
    mixed = u * np.uint32(2654435761)
    rows = {
        "s * s": s * s,
        "s + 1 > s": s + 1 > s,
        "abs(s + 1) < 0": abs(s + 1) < 0,
        "u * 2654435761u >> 16": (mixed >> 16).astype("i8"),
        "u * 2654435761 / 4294967296.0": mixed / 2**32,
        "(s * s)": s.astype("i8") ** 2,
        "s > 0 ? s * s + 1 : -s": np.where(s > 0, s.astype("f8") ** 2 + 1, -s),
        "u * u": u.astype("f8") ** 2,
        "u - 6": u.astype("i8") - 6,
        "s + big": s.astype("i8") + 2**40,
        "s * 3000000000": s.astype("i8") * 3_000_000_000,
        "(int)(s * s)": (s * s).astype("i8"),
        "x * x": x.astype("f8") ** 2,
        "x < 1 ? x * 10 : 0": np.array([0, 7, 0]),
    }
    await check(scope, rows, s=s, u=u, x=x, big=2**40)


@needs_float64
async def test_python_numbers_and_literals_take_the_type_of_what_they_meet(scope):
    x, h = np.array([0.1, 3], "f4"), np.array([0.1, 3], "f2")
    t, u = np.array([1_700_000_000, 1_700_000_001]), np.array([1, 2**64 - 1], "u8")
    rows = {
        "x == 0.1": np.array([1.0, 0.0]),
        "x == tenth": [True, False],
        "h == 0.1": [True, False],
        "tenth < h": [False, True],
        "x * tenth": x.astype("f8") * 0.1,
        "x * huge": x * np.float32(1e30),
        "x < 1e300": [True, True],
        "t - t0": np.array([0, 1], "f4"),
        "t - 1.7e9": np.array([0, 1], "f4"),
        "(int)t - t0": np.array([0, 1], "f4"),
        "(t1 - t0) * x": x / 4,
        "t1 - t0": np.float16(0.25),
        "1 + 0x1p-11 + 0x1p-30": np.float16(1 + 2**-11 + 2**-30),
        "u == most": [False, True],
        "u == 18446744073709551615": [False, True],
        "most": np.uint64(2**64 - 1),
        "n / 2": np.float32(-3.5),
        "n % 2": 1,
        "t % (n * n)": t % 49,
        "x > 1 ? n : 2": [2, -7],
        "(x > 1 ? 1 : -1) * x": np.where(x > 1, x, -x),
        "flag & ~zero_d": True,
    }
    numbers = {"tenth": 0.1, "huge": 10**30, "t0": 1.7e9, "t1": 1.7e9 + 0.25, "most": 2**64 - 1}
    numbers |= {"n": -7, "flag": True, "zero_d": np.array(False)}
    await check(scope, rows, x=x, h=h, t=t, u=u, **numbers)


@needs_float64
async def test_an_expression_of_python_ints_is_numpys_whatever_else_the_call_has(scope):
    s, u = np.array([0, 2, -(2**31)], "i4"), np.array([10, 0, 2**32 - 1], "u4")
    c, n = np.array([True, True, False]), 100_000
    rows = {
        "u * (c ? -1 : 1) * 0.5": u * np.where(c, -1, 1) * 0.5,
        "u * -k * 0.5": u * np.int64(-1) * 0.5,
        "(u * (n + 1) >> 8) * 0.5": (u * (n + 1) >> 8) * 0.5,
        "(s * (n + 1) >> 8) * 0.5": (s * (n + 1) >> 8) * 0.5,
        "(s + (long)n * n) * 0.5": (s + np.int64(n) * n) * 0.5,
        "as_uint(s ^ k << 3)": (s ^ 8).view("u4"),
    }
    await check(scope, rows, s=s, u=u, c=c, k=1, n=n)


async def test_an_expression_of_python_ints_wraps_in_a_hash_unless_it_has_a_sign(scope):
    u, c = np.array([10, 0, 2**32 - 1], "u4"), np.array([True, True, False])
    rows = {
        "(u ^ 2 * k + 1) * 2654435761u >> 16": (u ^ 7) * np.uint32(2654435761) >> 16,
        "(u & ~k) * (c ? 5 : 7) >> 16": (u >> 2 << 2) * np.where(c, 5, 7).astype("u4") >> 16,
        "u + (c ? -1 : 1) * k < 3": u + np.where(c, -1, 1) * 3 < 3,
        "u * -k < 0": u > 0,
    }
    await check(scope, rows, u=u, c=c, k=3)
    w = np.array([10, 2**64 - 1], "u8")
    rows = {"w * (k + 2) >> 1": w * 5 >> 1, "w % (k - 1)": w % 2, "w > -k": [True, True]}
    await check(scope, rows, w=w, k=3)


@needs_float64
async def test_literals_and_quotients_mean_what_they_do_in_python(scope):
    k = np.array([2**62 + 1, -7, 7])
    rows = {
        "1 / 2": 0.5,
        "-7 / 2": -3,
        "-7 % 3": 2,
        "-7.5 % 2": 0.5,
        "1 << 40": 2**40,
        "(1 << 64) - 1": np.uint64(2**64 - 1),
        "pow(2, 10) + pow(2, -1)": 1024.5,
        "1_000 + 0o17 + 0b101 + 0xf_f + 00": 1275,
        "1u + 2L + 3ul % 2 * 0.5f": 3.5,
        "True & ~false": True,
        "-1.0 / 0": -np.inf,
        "isnan(NAN) && -INFINITY < -FLT_MAX && M_PI_F != (double)M_PI": True,
        "SHRT_MAX + UCHAR_MAX": 32767 + 255,
        "sizeof(float3) + sizeof k": 24,
        "k / 1": k,
        "k / 2": np.array([2**61, -3, 3]),
        "-(k / 2)": np.array([-(2**61), 3, -3]),
        "k / 2 * 2": k / 2 * 2,
        "(long)(k / 2) * 2": np.array([2**62, -6, 6]),
        "@ = k; @ /= 2": np.array([2**61, -3, 3]),
        "@ = k; @ %= 4": k % 4,
        "(k & 1) == 1": k & 1 == 1,
        "(k > 0) - (k < 0)": np.sign(k),
        "(int)(k > 0) + (k > 7)": [2, 0, 1],
        "(k > 7) + (k < 0) + (k == 0)": [True, True, False],
        "@ += k > 7": [True, False, False],
    }
    await check(scope, rows, k=k)


async def test_functions_take_the_types_that_they_are_given(scope):
    x, p = np.array([-1.5, 0.3, 2.5, 9], "f4"), np.array([0, 7, 250, 255], "u1")
    rows = {
        "max(x, 0)": np.maximum(x, 0),
        "min(x, p, 1)": np.minimum(np.minimum(x, p), 1),
        "clamp(x, 0, 1)": x.clip(0, 1),
        "clamp(p - 10, 0, 240)": (p.astype("i2") - 10).clip(0, 240).astype("u1"),
        "fmax(x, 1e-6)": np.fmax(x, np.float32(1e-6)),
        "remainder(x, 2)": np.remainder(x, 2),
        "select(x, 0, p)": np.where(p, np.float32(0), x),
        "pow(abs(x), 0.5)": abs(x) ** 0.5,
        "hypot(x, p)": np.hypot(x, p),
        "signbit(sign(x * 0))": np.signbit(np.sign(x * 0)),
        "ldexp(x, 3)": x * 8,
        "ilogb(x)": np.frexp(x)[1] - 1,
        "floor(native_sqrt(p + 2.0f))": np.floor(np.sqrt(p + np.float32(2))),
        "frexp(x, &@)": np.frexp(x)[1],
        "float whole; @ = modf(x, &whole)": np.modf(x)[0],
        "add_sat(p, 10)": np.array([10, 17, 255, 255], "u1"),
        "abs_diff(p, 10)": np.array([10, 3, 240, 245], "u1"),
        "popcount(p << 8 | p)": [0, 6, 12, 16],
        "mul24(p, 2)": 2 * p.astype("i4"),
        "convert_uchar_sat_rte(x * 100)": np.array([0, 30, 250, 255], "u1"),
        "(uchar)(x * 100)": (x * 100).astype("i4").astype("u1"),
        "as_uint(x)": x.view("u4"),
        "as_float(0x3f800000)": np.float32(1),
        "x * x - x * x": np.float32(0),
        "float2 v = (float2)(x, p); @ = length(-v.yx * 2)": 2 * np.hypot(x, p),
        "float3 v = {1, 2, 3}; v.z = x; @ = dot(v, abs((float3)(v.xy, 1)))": x + 5,
    }
    await check(scope, rows, x=x, p=p)


async def test_functions_that_depend_on_the_width_use_the_dtype_of_an_expression(scope):
    p, q = np.array([200, 10, 1], "u1"), np.array([200, 100, 129], "u1")
    s, u = np.array([-1, 1, -128], "i1"), np.array([2**32 - 1, 0, 5], "u4")
    a, b = p.astype("i8"), q.astype("i8")
    rows = {
        "add_sat(p, q >> 1)": (a + (b >> 1)).clip(0, 255).astype("u1"),
        "sub_sat(p, min(q, 50))": (a - b.clip(0, 50)).clip(0, 255).astype("u1"),
        "add_sat(~p, s > 0 ? p : q % 99)": (~p + np.where(s > 0, a, b % 99)).clip(0, 255),
        "add_sat(u, p + 1)": (u + a + 1).clip(0, 2**32 - 1).astype("u4"),
        "popcount(s ^ 2)": np.bitwise_count((s ^ 2).view("u1")),
        "clz(p | q)": [0, 1, 0],
        "rotate(p & q, 1)": (p & q) << 1 | (p & q) >> 7,
        "mul_hi(p | 1, q)": (a | 1) * b >> 8,
        "clz(p + q)": [23, 25, 24],
        "popcount(p ^ 256)": np.bitwise_count(a ^ 256),
        "popcount(p ^ n)": np.bitwise_count(a ^ 256),
        "popcount(max(p * 2, q) | 1)": np.bitwise_count(np.maximum(a * 2, b) | 1),
        "abs_diff(p & 15, 300) + hadd(p, q + 300)": 300 - (a & 15) + (a + b + 300) // 2,
    }
    await check(scope, rows, p=p, q=q, s=s, u=u, n=256)


async def test_statements_keep_their_meaning_in_c(scope):
    k = np.arange(4, dtype="i4")
    rows = {
        "for (int j = 0, n = 1; j <= k; j++, n *= 2) { if (j == 1) continue; @ += n; }": [
            1,
            1,
            5,
            13,
        ],
        "int n = k; while (n-- > 0) @++": k,
        "unsigned short int n = 0; do { if (++n > 2) break; } while (n <= k); @ = n": [1, 2, 3, 3],
        "for (;;) { --@; break; }": -1,
        "if (k == 0) @ = 5; else if (k == 1) @ = 6; else { @ = 7; }": [5, 6, 7, 7],
        "switch (k) { case 0: @ = 1; case 1: @ += 2; break; default: @ = 9; }": [3, 2, 9, 9],
        "const int h[] = {5, 6, 7, 8}; @ = 10 * h[k - 1] + h[-1] - h[k / 2]": [83, 53, 62, 72],
        "const int n = 2; int h[n][2] = {0}; h[k % n][1] = 3; @ = h[1][1]": [0, 3, 0, 3],
        "int h[4], n = 0; h[n++] = k; h[n++] = 2; @ = h[0] + h[1] + h[3]": k + 2,
        "int t; if (k > 1) t = 4; @ = t": [0, 0, 4, 4],
        "int t, n; @ = t = n = k + 1; @ += t + n": 3 * k + 3,
        "uchar t; @ = t = 2": np.float32(2),
        "@ = +k, @ <<= 1": 2 * k,
        "@ = min(max, half) + in": k.clip(max=2) + 1,
    }
    await check(scope, rows, k=k, max=k, half=2, **{"in": 1})


async def test_an_integer_is_compared_with_itself_in_silence(scope, capfd):
    k = np.arange(2, dtype="i4")
    unique = secrets.randbits(60)  # A program from the driver's cache would print nothing.
    await check(scope, {"k != k": [False, False], str(unique): unique}, k=k)
    assert capfd.readouterr().err == ""


async def test_comments_stay_comments(scope):
    text = """// 2
        y = x;  // 2
        if (x > 0)  // positive
            y += 1;
        else {  // other
            y /* // 2 */ -= 1;
        }
        y *=  // twice
            2  // and that's all
    """
    x, y = await scope.upload(np.array([-4, 4], "i4")), await scope.zeros(2, "i4")
    await ops.elementwise(scope, text, x=x, y=y)
    assert list(await y.read()) == [-10, 10]


async def test_a_python_int_that_does_not_fit_is_refused_with_the_way_out(scope):
    x, y = await scope.upload(np.array([1, 2], "u1")), await scope.zeros(2, "u1")
    with pytest.raises(InvalidArgumentError, match=r"300 is outside 0 to 255.*a as an np\.int64"):
        await ops.elementwise(scope, "y = x + a", x=x, y=y, a=300)
    assert not (await y.read()).any()


@pytest.mark.usefixtures("without_doubles")
async def test_a_device_with_no_doubles_uses_floats_or_refuses(scope):
    t = np.array([1_700_000_000, 1_700_000_001])
    rows = {"t / 4 * a": (t / 8).astype("f4"), "(t - 1700000000) * 0.5": np.array([0, 0.5], "f2")}
    await check(scope, rows, t=t, a=0.5)
    x, y = await scope.upload(t), await scope.zeros(2, "f4")
    with pytest.raises(InvalidArgumentError, match="float32 would round this int64"):
        await ops.elementwise(scope, "y = t - t0", t=x, t0=1.7e9, y=y)
    with pytest.raises(UnsupportedConfigError, match="no float64"):
        await ops.elementwise(scope, "y = (double)t", t=x, y=y)
    with pytest.raises(UnsupportedConfigError, match="no float64"):
        await ops.astype(scope, x, "f8")
