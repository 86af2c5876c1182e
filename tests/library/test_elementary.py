"""The elementary functions that are built from primitives stay within a few places of NumPy's, everywhere."""

import numpy as np
import pytest

import cospan as cs

UNARY = "cbrt exp2 log2 log10 tan sinh cosh arcsin arccos arctan arcsinh arccosh arctanh reciprocal"


def samples(dtype):
    """Every magnitude, both signs, and the neighbourhoods of 1 and of overflow."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = [
        np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 3000)),
        rng.uniform(0, 3, 1000),
        1 + rng.normal(size=300) * np.exp2(rng.uniform(-info.nmant, 0, 300)),
        np.log(float(info.max)) + rng.uniform(-1, 0.6, 100),
        [0, 1, np.inf, np.nan, info.max, info.smallest_subnormal],
    ]
    return np.concatenate([sign * np.asarray(part, dtype) for part in sizes for sign in (1, -1)])


def assert_close(got, wanted, places=6):
    info = np.finfo(got.dtype)
    wanted = wanted.astype(got.dtype)
    np.testing.assert_allclose(got, wanted, rtol=places * info.eps, atol=places * info.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name, dtype):
    function, x = getattr(np, name), samples(dtype)
    with np.errstate(all="ignore"):
        assert_close(cs.trace(function)(x), function(x.astype("f8")))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("function", [np.hypot, np.fmod, np.copysign])
def test_binary(function, dtype):
    x = samples(dtype)
    y = np.random.default_rng(1).permutation(x)
    with np.errstate(all="ignore"):
        assert_close(cs.trace(function)(x, y), function(x.astype("f8"), y.astype("f8")))


def test_logarithms_of_powers_are_whole():
    assert cs.log2(np.exp2(np.arange(-1074.0, 1024))).tolist() == list(range(-1074, 1024))
    assert cs.log10(np.array([float(f"1e{k}") for k in range(-20, 23)])).tolist() == list(range(-20, 23))


def test_fmod_at_the_ends_of_an_integer_range():
    x = np.arange(-128, 128, dtype=np.int8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(cs.fmod(x[:, None], x), np.fmod(x[:, None], x))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_gcd_and_lcm_at_the_limits_and_on_the_slowest_pairs(dtype):
    limits, fibonacci = np.iinfo(dtype), [1, 2]
    while sum(fibonacci[-2:]) <= limits.max:
        fibonacci.append(sum(fibonacci[-2:]))
    sizes = [*range(129), *fibonacci[-4:], limits.max - 1, limits.max]
    x = np.array(
        [n for n in (*sizes, *(-n for n in sizes), limits.min) if limits.min <= n <= limits.max], dtype
    )
    both = cs.trace(lambda a, b: (np.gcd(a, b), np.lcm(a, b)))
    for run in (both, both.compile(x[:, None], x)):
        np.testing.assert_array_equal(
            run(x[:, None], x), [np.gcd(x[:, None], x), np.lcm(x[:, None], x)], strict=True
        )


def test_gcd_of_ragged_rows():
    rows = cs.Ragged.from_rows([np.array([12, -18]), np.array([7])])
    np.testing.assert_array_equal(cs.trace(lambda x: np.gcd(x, 8))(rows).values, [4, 2, 1])
