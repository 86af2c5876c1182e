"""The interpreter's quicker forms of a node agree with the plain NumPy call."""

import numpy as np
import pytest

import cospan as cs


def awkward(shape, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[:4, 0] = [np.nan, np.inf, -np.inf, -0.0]
    return x


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u8", "?"])
@pytest.mark.parametrize("zero", [False, -0.0, 1])
def test_choosing_against_a_constant_keeps_every_bit(dtype, zero):
    def choose(x, mask):
        return np.where(mask, x, zero), np.where(mask, zero, x[::-1]), np.where(mask, x[0, 0], zero)

    x, mask = awkward((64, 32), dtype), np.random.default_rng(1).random((64, 32)) < 0.5
    for got, wanted in zip(cs.trace(choose)(x, mask), choose(x, mask)):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("shape", [(64, 1), (64, 10), (64, 40)])
def test_reducing_many_short_rows(name, shape):
    x = awkward(shape, "f4")
    for axis, keepdims in np.ndindex(2, 2):
        got = getattr(cs, name)(x, axis=axis, keepdims=bool(keepdims))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(got, getattr(x, name)(axis, keepdims=bool(keepdims)), strict=True)


@pytest.mark.parametrize("inner", [1, 2, 40])
def test_small_products_of_strided_operands(inner):
    a, b = awkward((8, inner), "f4")[::-1], np.zeros((6, inner), "f4").T[:, ::2]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(cs.matmul(a, b), a @ b, strict=True)
        np.testing.assert_array_equal(cs.matmul(a, b + 2), a @ (b + 2), strict=True)


def assert_same_bits(function, *args):
    for got, wanted in zip(cs.trace(function)(*args), function(*args), strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
        assert not any(np.shares_memory(got, arg) for arg in args)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u8"])
@pytest.mark.parametrize("rows", [64, 8192])
def test_zeroing_where_a_comparison_holds(dtype, rows):
    def zero(x, mask):
        low = x <= 0
        return (
            np.where(low, 0, x),
            np.where(x > 2, 0, x[0]),
            np.where(x[0] > 2, 0, x),
            np.where(mask, 0, x),
            low,
        )

    x = awkward((rows, 32), dtype)
    mask = (np.uint8(255) * (x > 1)).view(bool)  # As in a one-bit image.
    assert_same_bits(zero, x, mask)
    assert_same_bits(zero, np.asfortranarray(x), mask)


@pytest.mark.parametrize("shapes", [((), ()), ((8, 1), (8, 3)), ((8, 3), (3,))])
@pytest.mark.parametrize("value", [np.nan, -0.0, np.inf])
def test_zeroing_a_nan_where_another_array_is_zero(shapes, value):
    def tame(d, x):
        y = -x
        return np.where((d == 0) & (x != x), 0, x), np.where((d == 0) & (y != y), 0, y)

    d, x = (np.resize(np.array(row, "f4"), shape) for row, shape in zip(([0, 1], [value, 2]), shapes))
    assert_same_bits(tame, d, x)
