"""Sizes against Python's own ints, on every back end."""

import math
import operator
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cospan as cs
from cospan import Dim, f32, f64, i64
from cospan.types.dims import substitute

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ROUNDINGS = [round, math.ceil, math.floor, math.trunc]


def standalone(diagram, *types):
    module = {}
    exec(cs.to_python(diagram, *types), module)
    return [value for value in module.values() if hasattr(value, "__wrapped__")][-1]


def exported(diagram, *types):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(cs.to_onnx(diagram, *types).SerializeToString(), options)
    return lambda *args: session.run(None, {put.name: arg for put, arg in zip(session.get_inputs(), args)})[0]


def interpreted(diagram, *types):
    return diagram.typed(*types)


BACK_ENDS = [interpreted, cs.Diagram.compile, standalone, exported]


def random_size(rng, depth):
    """A function of two ints that gives an int or a bool."""
    if not depth:
        number = rng.randint(-3, 7)
        return rng.choice([lambda n, m: n, lambda n, m: n, lambda n, m: m, lambda n, m: number])
    a, b, k = (
        random_size(rng, depth - 1),
        random_size(rng, rng.randrange(depth)),
        rng.choice([2, 3, 4, -2, 7]),
    )
    plain, compare = rng.choice([operator.add, operator.sub, operator.mul]), rng.choice(COMPARISONS)
    rounded, share = rng.choice(ROUNDINGS), rng.choice([0.5, 0.25, 0.8, 0.1, 0.9, -1.5])
    return rng.choice(
        [
            lambda n, m: plain(a(n, m), b(n, m)),
            lambda n, m: plain(compare(a(n, m), b(n, m)), compare(m, k)),
            lambda n, m: compare(a(n, m), b(n, m)),
            lambda n, m: compare(a(n, m), k) & compare(b(n, m), 1) | (m == 3),
            lambda n, m: a(n, m) // k + b(n, m) % k,
            lambda n, m: rounded(a(n, m) / k),
            lambda n, m: rounded(a(n, m) / (m + 1)),
            lambda n, m: rounded(a(n, m) * share),
            lambda n, m: rounded(a(n, m) / 2 + 0.5),
            lambda n, m: k**m - a(n, m),
            lambda n, m: (a(n, m) << m) + (b(n, m) >> 1) + (a(n, m) & 3),
            lambda n, m: -abs(a(n, m)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_are_sizes_with_the_values_that_python_gives(seed):
    rng = random.Random(seed)
    for _ in range(30):
        size = random_size(rng, 2)
        (found,) = cs.trace(lambda n, m, size=size: size(n, m) + 0, Dim("n"), Dim("m")).check().outputs
        for n, m in [(0, 0), (1, 3), (90, 2), *((rng.randrange(30), rng.randrange(6)) for _ in range(5))]:
            assert substitute(found.size, {"n": n, "m": m}) == size(n, m), (found, n, m)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_random_expressions_are_weak_on_every_back_end(back_end):
    rng = random.Random(1)
    sizes = [random_size(rng, 2) for _ in range(10)]

    def f(x, y):
        return np.stack([y.sum() * size(x.shape[0], y.shape[0] - 1) for size in sizes])

    run = back_end(cs.trace(f), f32["n"], f32["m + 1"])
    for n, m in (0, 1), (5, 4), (10, 3):
        args = np.ones(n, np.float32), np.ones(m, np.float32)
        assert_array_equal(run(*args), f(*args), strict=True)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_size_past_64_bits_becomes_the_right_float(back_end):
    def f(x):
        n = x.shape[0]
        sizes = [
            n**12,
            2**n,
            (n - 69) ** 14,
            n**12 - n,
            1 << n,
            3 ** (n - 1) + 1,
            2**-n,
            n * 10**20,
            (-2) ** n,
        ]
        return np.stack([x[0] / size for size in sizes])

    run = back_end(cs.trace(f), f64["n"])
    for n in 3, 70, 101:
        assert_allclose(run(np.ones(n)), f(np.ones(n)), rtol=1e-14)
    halves = back_end(cs.trace(lambda x: x / 2 ** x.shape[0]), f32["n"])
    assert_array_equal(halves(np.ones(2, np.float32)), np.float32([0.25, 0.25]), strict=True)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("size", [lambda n: n**12, lambda n: 2**n % 1000, lambda n: round(1.9**n) * n])
def test_a_size_never_wraps(back_end, size):
    run = back_end(cs.trace(lambda x: x + size(x.shape[0])), i64["n"])
    for n in 0, 5, 38, 64, 65, 200:
        try:
            found = run(np.zeros(n, np.int64))
        except Exception as error:
            assert n > 38
            assert any(words in str(error) for words in ("64 bits", "cannot hold", "too large", "out of"))
        else:
            assert found.tolist() == [size(n)] * n


def test_an_int_argument_that_compiled_code_would_wrap_is_refused():
    fast = cs.trace(lambda x, k: x + k * k // 7).compile(i64["n"], Dim("k"))
    assert fast(np.zeros(1, np.int64), 2**31).tolist() == [2**62 // 7]
    with pytest.raises(cs.CheckError, match=r"does not fit 64 bits where k is 4294967296"):
        fast(np.zeros(1, np.int64), 2**32)


def test_a_power_that_no_float_holds_is_refused():
    fast = cs.trace(lambda x: x * (2 ** x.shape[0] / 4 ** x.shape[0])).compile(f64["n"])
    with pytest.raises(cs.CheckError, match="n <= 511"):
        fast(np.ones(600))


def test_rounded_quotients_comparisons_and_powers_make_shapes():
    def f(x):
        n = x.shape[0]
        return x[: math.ceil(0.8 * n)], x[: n // 4 + (n % 4 > 0)], x[round(n / 2) :], np.ones(2**n, like=x)

    diagram = cs.trace(f, f64["n"])
    assert cs.from_text(diagram.to_text()) == diagram
    for run in diagram, diagram.compile():
        for n in range(8):
            for found, wanted in zip(run(np.arange(float(n))), f(np.arange(float(n)))):
                assert_array_equal(found, wanted)


def test_a_share_that_floats_round_down_is_not_taken_for_a_fraction():
    fast = cs.trace(lambda x: x.sum() * math.floor(0.7 * x.shape[0])).compile(f32["n"])
    assert_array_equal(fast(np.ones(90, np.float32)), np.float32(90 * 62), strict=True)


@pytest.mark.frameworks
def test_sizes_on_torch():
    import torch

    def f(x):
        n = x.shape[0]
        return x / n**12 * ((n > 1) + (n < 99)) * 2**n

    x = torch.ones(70, dtype=torch.float64)
    assert_allclose(cs.trace(f, f64["n"])(x).numpy(), f(x.numpy()))


def test_an_int_that_is_no_size_is_weak_and_must_fit():
    fast = cs.trace(lambda x: x + (x.shape[0] ^ 1) * round(x.shape[0] ** 0.5)).compile(cs.i8["n"])
    assert_array_equal(fast(np.zeros(4, np.int8)), np.full(4, 10, np.int8), strict=True)
    with pytest.raises(IndexError, match="does not fit i8"):
        fast(np.zeros(64, np.int8))


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_branch_that_is_not_taken_divides_by_no_size(back_end):
    def f(x):
        return cs.cond(x.shape[0] > 0, lambda: x[: 4 // x.shape[0]].sum() + x.max(), lambda: x.sum())

    run = back_end(cs.trace(f), f64["n"])
    assert [run(np.ones(n)) for n in (0, 2, 3)] == [0, 3, 2]


def test_a_size_rounded_to_digits_stays_weak():
    def f(x):
        return x[: round(x.shape[0], -1)] * round(x.shape[0] / 3, 1) + round(x.shape[0], 2)

    fast = cs.trace(f).compile(f32["n"])
    for n in 14, 25, 35:
        assert_array_equal(fast(np.ones(n, np.float32)), f(np.ones(n, np.float32)), strict=True)


@pytest.mark.parametrize("whole", [round, math.floor, math.ceil])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_rounded_element_is_a_python_int(whole, dtype):
    def function(x):
        return x * whole(x[0]), x[whole(x[1])]

    x = np.array([2.5, 1.25, 7], dtype)
    diagram = cs.trace(function)
    for results in diagram(x), diagram.compile(x)(x), [y[0] for y in cs.vmap(diagram)(x[None])]:
        for got, wanted in zip(results, function(x), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
