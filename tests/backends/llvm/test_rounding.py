"""Compiled arithmetic has NumPy's bits, unless an option says otherwise."""

import operator

import numpy as np
import pytest

import cospan as cs
from cospan import f32
from cospan.backends.llvm.runtime.target import host_target
from tests.backends.llvm.compiled_tools import compiled

FLOATS = [cs.f16, cs.bf16, cs.f32, cs.f64]
EDGES = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 6e4, 3e38, 1e308, 1e-7, 1e-40, 1e-310]
BINARY = [operator.add, operator.sub, operator.mul, operator.mul, operator.truediv]
UNARY = [np.sqrt, np.square, np.reciprocal, operator.neg, lambda x: x**2, lambda x: x**-1]
CONSTANTS = [0, 1, 3, 0.0, -0.0, -1.0, 0.1, 1e4]


def samples(rng, dtype):
    """Three arrays: every triple of edges, and then ordinary numbers."""
    edges = np.stack(np.meshgrid(EDGES, EDGES, EDGES)).reshape(3, -1)
    return np.concatenate([edges, 10 * rng.standard_normal((3, 500))], axis=1).astype(dtype.numpy)


def formula(rng, depth):
    """A random function of three arrays."""
    if depth == 0:
        return operator.itemgetter(rng.integers(3))
    first, second, form = formula(rng, depth - 1), formula(rng, rng.integers(depth)), rng.integers(6)
    unary, binary, number = (each[rng.integers(len(each))] for each in (UNARY, BINARY, CONSTANTS))
    if form == 0:
        return lambda xs: unary(first(xs))
    if form == 1:
        return lambda xs: binary(x := first(xs), np.asarray(number, x.dtype))
    return lambda xs: binary(first(xs), second(xs))


def assert_same_bits(got, wanted, label=""):
    assert got.dtype == wanted.dtype, label
    bits = [np.where(x != x, -1, x.view(f"i{x.itemsize}")) for x in (got, wanted)]
    np.testing.assert_array_equal(*bits, err_msg=str(label))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@np.errstate(all="ignore")
def test_random_formulas_have_numpys_bits(dtype):
    rng = np.random.default_rng(FLOATS.index(dtype))
    formulas = [formula(rng, 3) for _ in range(16)]

    def function(x, y, z):
        return x * y + z, z - y * y, np.sqrt(x), y / 3, np.cumsum(x * z), *(f((x, y, z)) for f in formulas)

    args = samples(rng, dtype)
    args = np.roll(args, 500, axis=1)  # The running sum starts on ordinary numbers.
    results = compiled(function, *[dtype["n"]] * 3)(*args)
    for number, (got, wanted) in enumerate(zip(results, function(*args), strict=True)):
        if number != 4 or dtype.bits > 16:  # A running sum of halves is kept in f32.
            assert_same_bits(got, wanted, number)


@np.errstate(all="ignore")
def test_a_scalar_exponent_of_a_half_is_a_root():
    x, fast = np.float32([-np.inf, -0.0, 4, -1]), compiled(np.power, f32["n"], f32[()])
    for exponent in np.float32([0.5, 1.5]):
        assert_same_bits(fast(x, exponent), np.power(x, exponent))


@np.errstate(all="ignore")
def test_the_operator_and_the_function_differ_on_halves_as_in_numpy():
    x, function = (
        np.float16([-np.inf, -0.0, 4, -1]),
        lambda x: (x**0.5, np.power(x, np.full(4, 0.5, x.dtype))),
    )
    diagram = cs.trace(function, x)
    for run in diagram, diagram.compile():
        for got, wanted in zip(run(x), function(x)):
            assert_same_bits(got, wanted)


def test_only_fast_math_fuses_a_multiply_add():
    """Both programs go through one code cache."""
    x = np.float32([1.1, 2.3, 0.7])
    diagram = cs.trace(lambda x, minus_square: x * x + minus_square, f32[3], f32[3])
    fused = np.float32(x.astype("f8") ** 2 - x * x) if host_target().has_fma else 0
    for options, wanted in (({}, 0), ({"fast_math": True}, fused), ({"reorder": True}, 0)):
        np.testing.assert_array_equal(diagram.compile(**options)(x, -(x * x)), wanted)


@pytest.mark.parametrize("option", ["reorder", "fast_math"])
def test_a_chain_of_products_is_reordered_only_on_request(option):
    """From the right, these factors overflow."""
    a, b, v = np.full((32, 32), 1e-25, "f4"), np.full((32, 32), 1e25, "f4"), np.full(32, 1e25, "f4")
    chain = cs.trace(lambda a, b, v: a @ b @ v, a, b, v)
    np.testing.assert_allclose(chain.compile()(a, b, v), a @ b @ v, rtol=1e-5)
    assert np.isinf(chain.compile(**{option: True})(a, b, v)).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_whole_numbers_over_constants_have_the_bits_of_a_division(dtype):
    def function(x):
        return tuple(x.astype(dtype) / divisor for divisor in (255, 127.5, 3, 65535, 1000, 49))

    x = np.concatenate(
        [np.arange(-70_000, 70_000), np.random.default_rng(0).integers(-(2**62), 2**62, 99_999)]
    )
    for got, wanted in zip(cs.trace(function).compile(cs.i64["n"])(x), function(x), strict=True):
        assert got.tobytes() == wanted.tobytes()
