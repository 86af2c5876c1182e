"""Every elementwise primitive and cast against NumPy, and the error bounds of the elementary functions."""

import functools
import math

import ml_dtypes
import mpmath
import numpy as np
import pytest

from cospan.backends.llvm.elementwise import ELEMENTWISE, emit_bitcast, emit_cast, emit_elementwise
from cospan.backends.llvm.runtime.jit import compile_unit
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.tensors import bool_, f32, f64, i32, u64
from tests.backends.llvm.kernel_tools import DTYPES, FOREIGN_TARGETS, TARGETS, build, kernel, name_of

pytestmark = [pytest.mark.emulated, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# The largest errors in units in the last place, as docs/runtime.md states them.
ULPS = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1,
    "log1p": 1.5,
    "log2": 1,
    "log10": 1,
    "tanh": 4,
    "erf": 2,
    "sin": 2.5,
    "cos": 2.5,
    "tan": 4,
    "cbrt": 1,
    "power": 1,
    "arctan2": 2.5,
}
COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
REFERENCES = {
    "erf": lambda x: np.vectorize(math.erf)(x.astype("f8")).astype(x.dtype),
    "multiply_high": lambda x, y: (x.astype(object) * y.astype(object) >> 64).astype("u8"),
    "where": lambda x, y: np.where(x > y, x, y),
    "common_divisor": np.gcd,
}


def reference(kind):
    return REFERENCES.get(kind) or getattr(np, kind)


def arity(kind):
    return getattr(reference(kind), "nin", 1 if kind == "erf" else 2)


def kinds_on(dtype):
    field = {"f": "floats", "b": "bools"}.get(dtype.kind, "integers")
    kinds = [kind for kind, rule in ELEMENTWISE.items() if getattr(rule, field)]
    return [kind for kind in kinds if kind != "multiply_high" or dtype == u64]


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = ml_dtypes.finfo(dtype.numpy)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, 3e6, info.max, info.tiny, info.smallest_subnormal]
        sizes = np.array([*map(float, sizes), np.inf, np.nan])
        return np.concatenate([sizes, -sizes]).astype(dtype.numpy)
    info = np.iinfo(dtype.numpy)
    small = np.array([0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, -1, -2, -7]).astype(dtype.numpy)
    anything = np.random.default_rng(0).integers(info.min, info.max, 17, dtype.numpy)
    ends = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype.numpy)
    return np.concatenate([small, anything, ends])


def mapping(dtype, functions, lanes):
    """A kernel that writes each `(result dtype, emit(b, x, y))` of `functions` to an array of its own."""

    def body(b, xs, ys, *rest):
        with b.loop(0, rest[-1], lanes or 1) as i:
            x, y = (load(b, address(b, array, dtype, i), dtype, lanes) for array in (xs, ys))
            for out, (result, emit) in zip(rest, functions):
                store(b, emit(b, x, y), address(b, out, result, i), result)

    return body, 2 + len(functions), 1


def evaluate(dtype, functions, x, y, target=None, lanes=4):
    size = -(-x.size // 4) * 4
    outs = [np.empty(size, result.numpy) for result, _ in functions]
    kernel(*mapping(dtype, functions, lanes), target)(np.resize(x, size), np.resize(y, size), *outs, size)
    return [out[: x.size] for out in outs]


def primitive(kind, dtype):
    def emit(b, x, y):
        mask = [emit_elementwise(b, "greater", dtype, [x, y])] if kind == "where" else []
        return emit_elementwise(b, kind, dtype, [*mask, *[x, y][: arity(kind)]])

    return bool_ if kind in COMPARISONS else dtype, emit


def assert_same(got, expected, label, ulps=0, zero_has_sign=True):
    assert got.dtype == expected.dtype, label
    if got.dtype.kind in "iub":
        return np.testing.assert_array_equal(got, expected, label)
    info = ml_dtypes.finfo(got.dtype)
    got, expected = got.astype("f8"), expected.astype("f8")
    slack = ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(got, expected, rtol=ulps * float(info.eps), atol=slack, err_msg=label)
    signed = ~np.isnan(expected) & (zero_has_sign | (expected != 0))
    np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(expected[signed]), label)


@pytest.mark.parametrize(
    "target, lanes", [(t, 4) for t in TARGETS] + [(None, None)], ids=lambda x: getattr(x, "name", str(x))
)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_primitives_agree_with_numpy_on_edge_values(dtype, target, lanes):
    x, y = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    kinds = kinds_on(dtype)
    for kind, got in zip(kinds, evaluate(dtype, [primitive(k, dtype) for k in kinds], x, y, target, lanes)):
        valid = y >= 0 if kind == "power" and dtype.kind == "i" else slice(None)
        expected = reference(kind)(*[x[valid], y[valid]][: arity(kind)])
        if kind == "rint":
            expected = expected if dtype.kind == "f" else x
        # NumPy's own choice between the two zeros depends on the dtype and the CPU.
        zero_has_sign = kind not in ("maximum", "minimum") and (kind, dtype.name) != ("sign", "bf16")
        assert_same(got[valid], expected, kind, 4 if kind in ULPS else 0, zero_has_sign)


@pytest.mark.parametrize(
    "dtype, kind, numbers",
    [(f32, "power", [2, 3, -1, 0, 1]), (i32, "floor_divide", [3, 0, -1, -4]), (u64, "remainder", [7, 2**63])],
)
def test_constant_operands(dtype, kind, numbers):
    def emit(number, b, x, _):
        return emit_elementwise(b, kind, dtype, [x, constant(dtype, number, 4)])

    x = edge_values(dtype)
    for number, got in zip(
        numbers, evaluate(dtype, [(dtype, functools.partial(emit, n)) for n in numbers], x, x)
    ):
        assert_same(got, reference(kind)(x, np.full_like(x, number)), f"{kind} {number}", 2)


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
@pytest.mark.parametrize("source", DTYPES, ids=name_of)
def test_casts_agree_with_numpy(source, target):
    x = edge_values(source)
    if source == f64:  # Rounding these through f32 first would give the wrong f16.
        x = np.concatenate([x, [1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 65519.999999, 2.0**63]])
    casts = [(to, lambda b, x, _, to=to: emit_cast(b, x, source, to)) for to in DTYPES]
    for to, got in zip(DTYPES, evaluate(source, casts, x, x, target)):
        fits = slice(None)
        if source.kind == "f" and to.kind in "iu":
            wide = x.astype("f8")
            fits = (wide > np.iinfo(to.numpy).min - 1.0) & (wide < np.iinfo(to.numpy).max + 1.0)
        assert_same(got[fits], x[fits].astype(to.numpy), f"to {to.name}")

    twins = [to for to in DTYPES if to.numpy.itemsize == source.numpy.itemsize and to.kind in "iu"]
    views = [(to, lambda b, x, _, to=to: emit_bitcast(b, x, source, to)) for to in twins]
    for to, got in zip(twins, evaluate(source, views, x, x, target)):
        assert_same(got[x == x], x[x == x].view(to.numpy), f"bits as {to.name}")


def samples(dtype, count, seed):
    """Any bits at all, then the ranges where the functions change most, then multiples of π/2."""
    rng = np.random.default_rng(seed)
    anything = np.frombuffer(rng.bytes(count * dtype.numpy.itemsize), dtype.numpy)
    ranges = [rng.uniform(-limit, limit, count) for limit in (0.5, 2, 7, 110 if dtype == f32 else 750)]
    quarter_turns = rng.integers(0, 10**6, count // 4) * (np.pi / 2)
    return np.concatenate([anything, *ranges, quarter_turns]).astype(dtype.numpy)


def exact(kind, dtype, operands):
    """The function in a wider format: f64 for f32, and for f64 the CPU's long double or else mpmath."""
    if dtype == f32:
        return reference(kind)(*(x.astype("f8") for x in operands))
    if kind != "erf":
        return reference(kind)(*(x.astype(np.longdouble) for x in operands))
    with mpmath.workprec(80):
        values = [mpmath.erf(x) for x in np.clip(np.nan_to_num(operands[0]), -9, 9).tolist()]
        parts = np.array([(float(value), float(value - float(value))) for value in values], np.longdouble)
    return np.where(np.isnan(operands[0]), np.nan, parts.sum(1))


def largest_error(got, wanted):
    nearest = wanted.astype(got.dtype)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(got[~finite], nearest[~finite])
    return np.max(np.abs(got - wanted)[finite] / np.spacing(np.abs(nearest[finite])))


@pytest.mark.parametrize("dtype", [f32, f64], ids=name_of)
@pytest.mark.parametrize("kind", ULPS)
@pytest.mark.heavy
def test_error_bounds(kind, dtype):
    if dtype == f64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("needs a long double that is wider than f64")
    count = 1000 if (kind, dtype) == ("erf", f64) else 30_000
    x, y = samples(dtype, count, 0), samples(dtype, count, 1)
    wanted = exact(kind, dtype, [x, y][: arity(kind)])
    for target in TARGETS:
        (got,) = evaluate(dtype, [primitive(kind, dtype)], x, y, target)
        assert largest_error(got, wanted) <= ULPS[kind]
        if kind in ("tanh", "erf", "sin", "cos"):
            assert np.nanmax(np.abs(got)) <= 1


@pytest.mark.parametrize("dtype", [f32, f64], ids=name_of)
def test_landmarks_are_exact(dtype):
    x = np.array([0, np.inf, -np.inf], dtype.numpy)
    kinds = ["exp", "expm1", "tanh", "erf", "cos", "sin", "log1p"]
    for target in TARGETS:
        for kind, got in zip(kinds, evaluate(dtype, [primitive(k, dtype) for k in kinds], x, x, target)):
            assert_same(got, reference(kind)(x), kind)


@pytest.mark.parametrize("dtype", [f32, f64], ids=name_of)
@pytest.mark.parametrize("base", [2, 10])
def test_the_logarithm_of_a_power_of_its_base_is_whole(base, dtype):
    limit = int(-math.log(np.finfo(dtype.numpy).tiny, base))
    wanted = np.arange(-limit, limit + 1)
    x = np.array([2.0**k if base == 2 else float(f"1e{k}") for k in wanted.tolist()], dtype.numpy)
    for target in TARGETS:
        assert np.array_equal(evaluate(dtype, [primitive(f"log{base}", dtype)], x, x, target)[0], wanted)


@pytest.mark.parametrize("dtype", [f32, f64], ids=name_of)
def test_the_root_of_a_cube_is_exact(dtype):
    wanted = np.outer(np.arange(-255, 256), 2.0 ** np.array([-49, 0, 34])).ravel().astype(dtype.numpy)
    x = (wanted.astype("f8") ** 3).astype(dtype.numpy)
    for target in TARGETS:
        assert np.array_equal(evaluate(dtype, [primitive("cbrt", dtype)], x, x, target)[0], wanted)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_small_whole_powers_are_exact(dtype):
    x, y = (
        grid.ravel()
        for grid in np.meshgrid(*(np.arange(*ends, dtype=dtype.numpy) for ends in ((-10, 11), (8,))))
    )
    assert_same(
        evaluate(dtype, [primitive("power", dtype)], x, y)[0],
        (x.astype(int) ** y.astype(int)).astype(x.dtype),
        "",
    )


def test_powers_near_the_ends_of_the_doubles_keep_their_bound():
    """There an error in the logarithm counts for the most."""
    if np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("needs a long double that is wider than f64")
    rng = np.random.default_rng(0)
    x = rng.uniform(0.7, 1.42, 50_000)
    y = rng.choice([-700, 700], len(x)) * rng.uniform(0.8, 1, len(x)) / np.log(x)
    (got,) = evaluate(f64, [primitive("power", f64)], x, y)
    assert largest_error(got, exact("power", f64, [x, y])) <= ULPS["power"]


@pytest.mark.parametrize("dtype", [f32, f64], ids=name_of)
def test_remainders_beside_whole_quotients_are_exact(dtype):
    rng = np.random.default_rng(0)
    y = (rng.standard_normal(9000) * 2.0 ** rng.integers(-140, 90, 9000)).astype(dtype.numpy)
    x = y * rng.integers(-(2**22), 2**22, 9000).astype(y.dtype)
    x = np.nextafter(x, x * rng.integers(3, size=9000).astype(y.dtype))
    kinds = ["remainder", "floor_divide"]
    for kind, got in zip(kinds, evaluate(dtype, [primitive(kind, dtype) for kind in kinds], x, y)):
        assert_same(got, reference(kind)(x, y), kind)


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=name_of)
@pytest.mark.heavy
def test_code_for_other_machines_is_emitted(target):
    for dtype in (DTYPES[0], f64, i32):
        functions = [primitive(kind, dtype) for kind in kinds_on(dtype)]
        code = compile_unit(build(*mapping(dtype, functions, target.lanes(dtype)), target))
        assert code.exports == ("kernel",) and code.objects
