"""A text that a Python user would mean otherwise than C reads it is refused, with what to write.

The refusals come before any build, and so are the same on every driver.
"""

import numpy as np
import pytest

from aclasync import BuildError, InvalidArgumentError, ops

from ...helpers.contexts import one_context

anyio_backend, root, scope = one_context()

DTYPES = {"x": "f4", "y": "f4", "z": "f4", "k": "i4", "p": "u1", "u": "u8", "m": "?", "f": "f2"}

REFUSED = {
    # Python's operators
    "y = k // 2": "floor_divide(a, b)",
    "y = (k + 1)//n": "floor_divide(a, b)",
    "y = (k\n// 2)": "floor_divide(a, b)",
    "y = k // n if m else 0": "floor_divide(a, b)",
    "k //= 2": "floor_divide(a, b)",
    "y = x ** 2": "pow(a, b)",
    "y **= 2": "pow(a, b)",
    "y = x ^ 2": "pow(a, b)",
    "y = x @ x": "'@' is not allowed",
    "y = ~x": "~ takes integers or bools",
    "y = x << 1": "takes integers or bools",
    "y = m and m": "write &&",
    "y = m or m": "write ||",
    "y = not m": "write !(...)",
    "y = not(m)": "write !(...)",
    "y = x is 0": "write ==",
    "y = k in (1, 2)": "a == 1 || a == 2",
    "y = x if m else 0": "c ? a : b",
    "y = (x) if (m) else 0": "c ? a : b",
    "y = --x": "a statement by itself",
    # Precedence
    "y = 0 < x < 1": "a < b && b < c",
    "y = x == z == 0": "a < b && b < c",
    "y = k & 1 == 0": "(a & b) == c",
    "y = x > 0 | m": "(a & b) == c",
    "y = fabs(k ^ 1 != 0)": "(a & b) == c",
    "y = !x > 0": "!(a > b)",
    "y = !k & 4": "!(a & b)",
    # Statements
    "y == x": "write = for ==",
    "y = x; z + 1": "no operand is assigned to",
    "y = x; sqrt(z)": "no operand is assigned to",
    "float t = x": "no operand is assigned to",
    "y, z = x, x": "no tuples",
    "y = 1,5": "no tuples",
    "y = (x, z)": "no tuples",
    "(y, z) = 1": "no tuples",
    "y = k = x": "one by one",
    "if (x = 0) y = 1": "write ==",
    "y = x\nz = x": "write ;",
    "y = x  # the same": "/* ... */",
    "if x > 0: y = 1": "if (c) {",
    "if (m) y = 1; elif (k) y = 2": "else if",
    "for j in range(3): y += j": "for (int j = 0",
    "t: y = 1": "no annotations",
    "if (m)\n    y = 1;\n    z = 2": "indentation",
    "{ for (;;)\n  if (m)\n    break;\n    y = 2; }": "indentation",
    "if (m)\n    if (k) y = 1;\nelse y = 2": "nearest if",
    "if (m); y = 1": "controls nothing",
    "-y = x": "only a name",
    # Numbers and types
    "y = 010": "octal",
    "y = 1j": "not a real number",
    "y = 1.2.3": "not a real number",
    "p = 300": "300 does not fit in uint8",
    "u = -1": "(ulong) would wrap it",
    "k = k + (1 << 70)": "64 bits",
    "k = NAN": "64 bits",
    "y = 1 << 99999999999": "too large",
    "y = (1 << 999) * 4": "too large",
    "y = k % 0": "divides by zero",
    "y = k >> -1": "cannot be negative",
    "y = m + m": "a | b, or (int)a + b",
    "y = u - k": "(ulong), (long) or (double)",
    "y = m ? u : -1": "(ulong), (long) or (double)",
    "y = u * (m ? -1 : 1)": "(ulong), (long) or (double)",
    "y = float(k)": "(float)(x)",
    "y = (int(x)) * 2": "(int)(x)",
    "y = x.astype(k)": "(float)(x)",
    "y = x.real": "real already",
    "y = x.imag": "write 0",
    "long double t = x; y = t": "long double is not allowed",
    # Functions
    "y = np.sqrt(x)": "write sqrt, with no np.",
    "y = math.pi": "M_PI",
    "y = np.where(m, x, 0)": "c ? a : b",
    "y = np.float32(k)": "(float)(x)",
    "y = np.sort(x)": "C has no sort",
    "y = maximum(x, 0)": "max(a, b)",
    "y = arctan2(x, z)": "atan2",
    "y = x / max(x)": "ops.max",
    "y = x / sum(x)": "ops.sum",
    "y = x - x.mean()": "ops.sum",
    "y = any(m)": "ops.reduce",
    "y = dot(x, z)": "one element",
    "y = round(x, 2)": "round takes 1 argument",
    "y = pow(2, k)": "pow((double)a, b)",
    "y = 2(x + 1)": "write *",
    "y = popcount(x)": "takes integers",
    "y = add_sat(p, p + 1)": "may not fit in uint8: convert it with convert_uchar_sat",
    "f = nextafter(f, INFINITY)": "takes no float16",
    "y = ldexp(x, 0.5)": "must be an integer",
    "y = as_float(u)": "needs 4 bytes",
    # Indices
    "y = get_global_id(0)": "ops.index()",
    "y = get_local_size(0)": "ops.index()",
    "y[i] = 2 * x[i]": "leave out the [...]",
    "y[0] = 1": "ops.index()",
    "y = x[1:]": "no slices",
    "y = (x + 1)[0]": "only an array",
    # Pointers
    "y = x; float *q = &z; *q = x": "pointers",
    "*(&z) = x": "pointers",
    "y = frexp(x, &p)": "declare int t",
    "y = sincos(x, z)": "pass &t",
    "struct { float a; } t; y = 1": "'struct' is not allowed",
    # What a compiler would only warn of, if that
    "float t; y = t": "before it has a value",
    "float t; for (;;) t += x; y = t": "before it has a value",
    "if (m) { float y = 1; } y = 2": "redefinition of y",
    "int j = 0; y = j++ + j": "a statement by itself",
    "int j = 0, h[2] = {0}; h[j++] += 1; y = h[0]": "a statement by itself",
    "float h[2] = {1, 2}; y = h[2]": "outside an array of 2",
    "float h[2] = {1, 2, 3}; y = h[0]": "more values",
    "float h[2] = x; y = h[0]": "in braces",
    "float h[2] = {1, 2}; y = h": "takes 1 subscripts",
    "float h[2] = {1, 2}; y = h[x]": "must be an integer",
    "float h[k]; y = 1": "size of an array",
    "const float t = x; t = 1; y = t": "t is const",
    "static int t = 0; y = t": "cannot be static",
    "float2 v = x; y = v": "this is a float2",
    "float2 v = x; y = isnan(v).x": "no vectors",
    "float2 v = x; y = max(v, v).x": "no vectors",
    "float2 v = x; y = clamp(v, 0, 1).x": "clamp takes no vectors",
    "int2 v = k; y = (v / 2).x": "no operators",
}


@pytest.fixture(scope="module")
async def tensors(root):
    return {name: await root.zeros(2, dtype) for name, dtype in DTYPES.items()}


async def run(scope, tensors, text):
    """Run ``text`` on the tensors whose names are in it."""
    words = set("".join(c if c.isalnum() else " " for c in text).split())
    await ops.elementwise(scope, text, **{n: t for n, t in tensors.items() if n in words})


@pytest.mark.parametrize("text", REFUSED)
async def test_a_text_is_refused_with_what_to_write(scope, tensors, text):
    with pytest.raises(InvalidArgumentError) as caught:
        await run(scope, tensors, text)
    reason, _, shown = str(caught.value).partition(":\n")
    assert REFUSED[text] in reason
    assert text.split("\n")[0] in shown


async def test_an_operand_cannot_be_named_by_a_word_of_c(scope, tensors):
    with pytest.raises(InvalidArgumentError, match="long is a word of C"):
        await ops.elementwise(scope, "y = long * 2", y=tensors["y"], long=tensors["x"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t = x; y = t", "declare it as float t"),
        ("y = i", r"ops\.index\(\)"),
        ("y = erfinv(x)", "erfinv is no operand, variable, constant or function"),
        ("y = x z", "<statements>:1:7: error: C does not expect 'z'"),
        ("y = * ;", "<statements>:1:7: error: C does not expect ';'"),
        ("y = x; break", r"(?s)cannot compile:\n    y = x; break\n.*break"),
    ],
)
async def test_a_text_that_is_not_c_is_a_build_error(scope, tensors, text, message):
    with pytest.raises(BuildError, match=message):
        await run(scope, tensors, text)


@pytest.mark.parametrize(
    ("term", "combine", "message"),
    [
        ("x // 2", "a + b", "floor_divide"),
        ("x * get_global_id(0)", "a + b", r"ops\.index\(\)"),
        ("x", "a if a > b else b", r"c \? a : b"),
        ("x, 1", "a + b", "no tuples"),
        ("sincos(1.0f, &x)", "a + b", "the term cannot assign to x"),
        ("{ x; }", "a + b", "one expression"),
        ("", "a + b", "not allowed in the term"),
    ],
)
async def test_the_texts_of_a_reduction_are_checked_too(scope, tensors, term, combine, message):
    with pytest.raises(InvalidArgumentError, match=message):
        await ops.reduce(scope, term, combine, 0, "f4", x=tensors["x"])


TOO_LARGE = {
    "100,000 characters": ["y = y" + " + y" * 100_000, "y = 1 /*" + " " * 100_000 + "*/"],
    "5,000 names": ["y = y" + "+y" * 2_499, "y += 1;" * 2_000],
    "64 brackets": ["y = " + "(" * 65 + "y" + ")" * 65, "{" * 4_000],
    "128 operations": [
        "y = " + "- " * 130 + "y",
        "y = " + "- " * 4_000 + "y",
        "y = " + "(float)" * 1_500 + "y",
        "y = " + "y ? 1 : " * 1_200 + "y",
        "if (y) y = 1; else " * 500 + "y = 2",
        "y = " * 2_000 + "1",
        "y = y" + " % y" * 2_000,
    ],
    "4,096 bytes": [
        "float h[10000]; h[0] = y; y = h[(int)y]",
        "float g[1000]; { char h[10][10]; } y = 1",
        "float h[1 << 40]; y = 1",
    ],
    "declare an array as": ["y = " + "(int[" * 30 + "1" + "]){1}" * 30],
}


@pytest.mark.parametrize("limit", TOO_LARGE)
async def test_a_text_past_a_limit_is_refused(scope, tensors, limit):
    for text in TOO_LARGE[limit]:
        with pytest.raises(InvalidArgumentError, match=limit):
            await ops.elementwise(scope, text, y=tensors["y"])


async def test_a_text_at_the_limits_runs(scope):
    text = f"""
        int h[1024];
        for (int j = 0; j < 1024; j++) h[j] = y + j;
        y = h[y + 7];
        y = {"1 + (" * 64}y{")" * 64};
        y = {"- " * 126}y;
        y = y{" + y - y" * 1100};
    """
    y = await scope.upload(np.arange(300, dtype="i4"))
    await ops.elementwise(scope, text, y=y)
    np.testing.assert_array_equal(await y.read(), 2 * np.arange(300) + 7 + 64)
