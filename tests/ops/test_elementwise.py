"""`nextafter` has a native kernel, and everything else of it comes from its decomposition."""

import ml_dtypes
import numpy as np
import pytest

import cospan as cs
from cospan import domains

FLOATS = [cs.f16, cs.bf16, cs.f32, cs.f64]


def pairs(dtype):
    """Every 16-bit float, or a sample and those around each power of two, each in every direction."""
    words = np.dtype(f"u{dtype.bits // 8}")
    if dtype.bits == 16:
        bits = np.arange(2**16, dtype=words)
    else:
        fraction = ml_dtypes.finfo(dtype.numpy).nmant
        powers = np.arange(2 ** (dtype.bits - fraction), dtype=words) << fraction
        sample = np.random.default_rng(0).integers(0, 2**dtype.bits, 5000, dtype=words)
        bits = np.concatenate([powers, powers + 1, powers - 1, sample])
    return bits.view(dtype.numpy)[:, None], np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], dtype.numpy)


class Decomposed(domains.Domain):
    def otherwise(self, node, *args):
        assert node.op.kind != "nextafter"
        return self.numpy(node, *args)


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    numbers, words = ~np.isnan(expected), f"u{got.dtype.itemsize}"
    np.testing.assert_array_equal(got[numbers].view(words), expected[numbers].view(words))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nextafter_has_the_bits_of_numpy(dtype):
    x, toward = pairs(dtype)
    types = [dtype[x.shape], dtype[toward.shape]]
    traced = cs.trace(lambda a, b: np.nextafter(a, b))
    with np.errstate(all="ignore"):
        expected = np.nextafter(x, toward)
        assert_same_bits(traced(x, toward), expected)
        assert_same_bits(cs.nextafter.compile(*types)(x, toward), expected)
        assert_same_bits(domains.run(cs.nextafter, Decomposed(), x, toward, types=types), expected)


def test_nextafter_has_a_derivative_a_batch_a_cost_a_range_and_a_formula():
    x, up = np.array([-3.0, 0.0, 0.5, 1e300]), cs.trace(lambda x: np.nextafter(x, np.inf))
    np.testing.assert_allclose(cs.grad(up >> cs.sum)(x), 1, rtol=1e-15)
    assert_same_bits(cs.vmap(up)(x), np.nextafter(x, np.inf))
    assert domains.cost(up, cs.f64["n"]).at(n=5).flops == up.summary(cs.f64[5]).flops > 0
    (bounds,) = domains.intervals(up, cs.f64[4], inputs=[(0.5, 2)]).outputs
    assert 0.4 < bounds.low <= np.nextafter(0.5, 2) and np.nextafter(2, 3) <= bounds.high < 2.1
    formula = domains.formulas(cs.nextafter, cs.f64[()], cs.f64[()], names=["x", "toward"]).expr
    assert (
        3 < formula.subs({symbol: 3 if symbol.name == "x" else 4 for symbol in formula.free_symbols}) < 3.01
    )


def test_fixed_point_has_no_next_float():
    with pytest.raises(cs.CheckError, match="nextafter needs floats"):
        cs.nextafter.check(cs.fixed64(16, 16)[2], cs.fixed64(16, 16)[2])
