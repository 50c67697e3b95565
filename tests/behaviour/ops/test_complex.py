"""Complex operands in the texts of aclasync.ops, with NumPy as the oracle."""

import re

import numpy as np
import pytest

from aclasync import InvalidArgumentError, Scope, UnsupportedConfigError, ops

from ...helpers.contexts import one_context
from ...helpers.device import skip_unless_supported

anyio_backend, root, scope = one_context()

SIZE = 35


def sample(dtype, seed):
    real, imag = np.random.default_rng(seed).uniform(-1, 1, (2, SIZE))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


async def assert_holds(tensor, expected, label=""):
    actual, expected = await tensor.read(), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    error = 32 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
    np.testing.assert_allclose(actual, expected, rtol=error, atol=error, err_msg=label)


async def check(scope, cases, **operands):
    """Run all the cases as one kernel. Each is an expression, or statements that assign to y."""
    outputs = {f"y{n}": await scope.zeros(SIZE, v.dtype) for n, v in enumerate(cases.values())}
    blocks = [
        re.sub(r"(?<!\.)\by\b", name, f"{{ {text if ';' in text else f'y = {text};'} }}")
        for name, text in zip(outputs, cases, strict=True)
    ]
    for name, value in operands.items():
        if np.ndim(value):
            operands[name] = await scope.upload(value)
    await ops.elementwise(scope, "\n".join(blocks), **operands, **outputs)
    for (text, expected), output in zip(cases.items(), outputs.values(), strict=True):
        await assert_holds(output, expected, text)


@pytest.mark.parametrize(("dtype", "prefix"), [("c8", "cfloat"), ("c16", "cdouble")])
async def test_every_function_of_the_header_gives_numpys_value(scope, dtype, prefix):
    skip_unless_supported(dtype)
    z, w = sample(dtype, 0), sample(dtype, 1)
    x = abs(sample(dtype, 2))
    cases = {f"{name}(z)": getattr(np, name)(z) for name in ["real", "imag", "abs", "conj", "sqrt"]}
    for name in ["exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"]:
        cases[f"{name}(z)"] = getattr(np, name)(z)
    cases |= {"abs_squared(z)": abs(z) ** 2, "neg(z)": -z, "cast(z)": z, "fma(z, w, z)": z * w + z}
    cases |= {"fromreal(x)": x.astype(dtype), "new(x, 2)": (x + 2j).astype(dtype)}
    cases |= {"sub(z, w)": z - w, "rpow(-x, z)": (-x) ** z}
    ufuncs = {"add": np.add, "mul": np.multiply, "divide": np.divide, "pow": np.power}
    for name, ufunc in ufuncs.items():
        cases[f"{name}(z, w)"] = ufunc(z, w)
        cases[f"{name}r(z, x)"] = ufunc(z, x)
        cases[f"r{name}(x, z)"] = ufunc(x, z)
    await check(scope, {f"{prefix}_{text}": v for text, v in cases.items()}, z=z, w=w, x=x)


async def test_operators_give_numpys_values(scope):
    z, w, x = sample("c8", 0), sample("c8", 1), sample("f4", 2)
    n = np.arange(1, SIZE + 1, dtype="i2")
    w[:5] = [z[0], z[1].real, 1j * z[2].imag, 0, np.nan]
    names = {"z": z, "w": w, "x": x, "n": n}
    texts = ["z + w", "z - w", "-z", "+z", "z + 1", "x - z", "z * 2.0", "x * z", "z / n"]
    texts += ["z == w", "z != w", "w == 0", "z.real == w", "z.real * z.imag", "(z + w).imag"]
    cases = {text: eval(text, dict(names)) for text in texts}
    cases |= {
        "x > 0 ? z : w": np.where(x > 0, z, w),
        "w ? 1 : z": np.where(w, np.complex64(1), z),
        "!w": w == 0,
        "w && x > 0": (w != 0) & (x > 0),
        "x": x.astype("c8"),
        "n * n * n * n": (n.astype(int) ** 4).astype("c8"),
        "(cfloat_t)x + 1": (x + 1).astype("c8"),
        "cfloat_mul(z, x)": z * x,
        "cfloat_mul(z, cfloat_conj(z)).imag == 0": np.ones(SIZE, bool),
    }
    await check(scope, cases, **names)


async def test_variables_and_parts_can_be_assigned_to(scope):
    z, x = sample("c8", 0), sample("f4", 1)
    cases = {
        "y.imag = z.real; y.real += x;": (x + 1j * z.real).astype("c8"),
        "cfloat_t t = z; t.imag *= 2; y = t;": z + 1j * z.imag,
        "cfloat_t t; t.x = x; t.y = 1; y = t;": (x + 1j).astype("c8"),
        "const cfloat_t t = {1, 2}, u = {0}; y = z + t + u;": z + (1 + 2j),
        "cfloat_t t[2]; t[1] = z; t[0].imag = 1; y = t[0] - t[-1];": 1j - z,
        "y = z; y += z; y -= 1; y *= x; y /= 4; y++;": (z + z - 1) * x / 4 + 1,
    }
    await check(scope, cases, z=z, x=x)


async def test_precisions_mix_as_in_numpy(scope):
    skip_unless_supported("c16")
    z, d, x = sample("c8", 0), sample("c16", 1), sample("f8", 2)
    f, k, a = x.astype("f4"), np.arange(SIZE, dtype="i4"), 0.1 + 0.3j
    names = {"z": z, "d": d, "x": x, "f": f, "k": k, "a": a}
    texts = ["z + d", "z * x", "z + k", "d + a", "k * a", "z == d", "x - a / 3", "x + a.imag"]
    cases = {text: eval(text, dict(names)) for text in texts}
    cases |= {
        "z + a": (z + a).astype("c16"),  # The wider output shows that the sum was single.
        "f * -a": (f * -a).astype("c16"),
        "f + a.real": f + a.real,
        "f > 0 ? z : d": np.where(f > 0, z, d),
        "d": d.astype("c8"),
        "cdouble_mul(z, d)": z * d,
        "cdouble_mul(d, a)": d * a,
        "cfloat_mul(z, f > 0 ? a : 2)": (z * np.where(f > 0, a, 2)).astype("c8"),
        "cfloat_mul(z, cfloat_cast(d))": z * d.astype("c8"),
        "cfloat_mulr(cfloat_new(x, 1), 0.1)": ((x + 1j) * 0.1).astype("c8"),
        "cdouble_t t = z; y = t / 3;": z.astype("c16") / 3,
    }
    await check(scope, cases, **names)


async def test_numbers_of_every_kind_and_regions_are_operands(scope):
    data = sample("c8", 0).reshape(5, 7)
    z, y = await scope.upload(data), await scope.zeros((7, 5), "c8")
    numbers = {"a": 1 + 2j, "b": np.complex64(3j), "c": np.array(2 - 1j, "c8"), "d": z[0, 0]}
    text = "y = cfloat_mul(z, a) + b + c + d"
    await ops.elementwise(scope, text, z=z.region[::-1].T, y=y, **numbers)
    await assert_holds(y, data[::-1].T * (1 + 2j) + (2 + 2j) + data[0, 0])


@pytest.mark.usefixtures("layout")
async def test_reductions_take_complex_terms_combinations_and_results(scope):
    a, b = sample("c8", 0).reshape(5, 7), sample("c8", 1).reshape(5, 7)
    z, w = await scope.upload(a), await scope.upload(b)
    inner = await ops.reduce(scope, "cfloat_mul(cfloat_conj(z), w)", "a + b", 0, "c8", z=z, w=w)
    await assert_holds(inner, np.vdot(a, b))
    product = await ops.reduce(scope, "z.real + w", "cfloat_mul(a, b)", 1, "c8", axis=0, z=z, w=w)
    await assert_holds(product, (a.real + b).prod(0))
    largest = await ops.reduce(scope, "cfloat_abs(z)", "max(a, b)", 0, "f4", z=z)
    await assert_holds(largest, abs(a).max())


async def test_cumsum_and_compress_take_complex_tensors(scope):
    data = sample("c8", 0)
    data[:3] = [0, 1j, 1]
    z = await scope.upload(data)
    await assert_holds(await ops.cumsum(scope, z), data.cumsum())
    kept, count = await ops.compress(scope, z, z)
    await assert_holds(kept[: int(await count.read())], data[1:])


async def test_a_recording_takes_new_complex_numbers(scope):
    async def step(child, z, y, a):
        await ops.elementwise(child, "y = cfloat_mul(z, a) + a.real", z=z, y=y, a=a)
        return await (await ops.reduce(child, "y", "a + b", 0, "c8", y=y)).read()

    data = sample("c8", 0)
    z, y = await scope.upload(data), await scope.zeros(SIZE, "c8")
    recording = await scope.record(step, z, y, 1j)
    for a in (2 - 1j, 0.5j):
        assert await recording(z, y, a) == pytest.approx((data * a + a.real).sum(), rel=1e-5)
        await assert_holds(y, data * a + a.real)


async def test_a_recording_takes_a_real_neutral_for_a_complex_result(scope):
    async def product(child, z, one):
        return await (await ops.reduce(child, "z", "cfloat_mul(a, b)", one, "c8", z=z)).read()

    z = await scope.upload(np.array([1j, 2, 3 - 1j], "c8"))
    recording = await scope.record(product, z, 0)
    assert await recording(z, 1) == 2 + 6j


@pytest.mark.usefixtures("without_doubles")
async def test_a_python_complex_is_single_on_a_device_with_no_doubles(scope):
    k = np.arange(SIZE, dtype="i4")
    await check(scope, {"cfloat_mul(k * a, a)": (k * -0.25).astype("c8")}, k=k, a=0.5j)
    z = await scope.zeros(4, "c8")
    for text in ("z = cdouble_exp(z)", "cdouble_t t = z; z = t"):
        with pytest.raises(UnsupportedConfigError, match="no float64"):
            await ops.elementwise(scope, text, z=z)


async def test_only_a_text_that_calls_the_header_includes_it(scope, monkeypatch):
    sources, build = [], Scope.build
    monkeypatch.setattr(
        Scope, "build", lambda self, text: sources.append(text) or build(self, text)
    )
    z = await scope.zeros(4, "c8")
    for text in ("z = z + 7", "z = cfloat_addr(z, 7)"):
        await ops.elementwise(scope, text, z=z)
    assert ["pyopencl-complex.h" in source for source in sources] == [False, True]


REFUSALS = {
    "z = z * z": "write cfloat_mul(a, b)",
    "z *= a": "write cfloat_mul(a, b)",
    "z = z / z": "write cfloat_divide(a, b)",
    "z /= z": "write cfloat_divide(a, b)",
    "z = 1 / z": "write cfloat_divide(a, b)",
    "x = z": "z is complex, but a real number is needed here: use cfloat_abs, .real or .imag",
    "x += z": "this is complex",
    "x = (float)z": "z is complex",
    "float2 v = z; x = v.x": "z is complex",
    "z = z + (float2)(x, x)": "this is a float2",
    "x = ((float4)(z, z)).x": "z is complex",
    "z = sqrt(z)": "sqrt takes reals: use cfloat_sqrt",
    "x = abs(z)": "use cfloat_abs",
    "z = pow(z, 2)": "use cfloat_pow",
    "z = min(x, z)": "z is complex, but min takes reals",
    "x = length(z)": "z is complex",
    "x = z < 1": "this operator takes reals",
    "z = z % 2": "this operator takes reals",
    "z = ~z": "this operator takes reals",
    "cfloat_t t = 1; z = t++": "t is complex",
    "z = z.conj()": "use cfloat_conj",
    "z = np.conj(z)": "cfloat_conj(z)",
    "z = 2j": "write cfloat_new(0, 2)",
    "z = cfloat_mul(z)": "takes 2 arguments, not 1",
    "z = cfloat_mulr(z, z)": "z is complex",
}
REFUSALS_OF_DOUBLES = {
    "z = z * d": "write cdouble_mul(a, b)",
    "d /= d": "write cdouble_divide(a, b)",
    "d = exp(d)": "use cdouble_exp",
    "z = cfloat_mul(z, d)": "write cdouble_mul, or convert the argument with cfloat_cast",
    "z = cfloat_mul(z, d.real)": "would round a double",
    "z = cfloat_mulr(z, d.real)": "would round a double",
}


@pytest.mark.parametrize(("dtype", "refusals"), [("c8", REFUSALS), ("c16", REFUSALS_OF_DOUBLES)])
async def test_what_c_would_get_wrong_is_refused_with_what_to_write(scope, dtype, refusals):
    skip_unless_supported(dtype)
    z, d, x = [await scope.zeros(4, kind) for kind in ("c8", dtype, "f4")]
    for text, message in refusals.items():
        words = re.findall(r"\w+", text)
        operands = {k: v for k, v in {"z": z, "d": d, "x": x, "a": 1j}.items() if k in words}
        with pytest.raises(InvalidArgumentError, match=re.escape(message)):
            await ops.elementwise(scope, text, **operands)
