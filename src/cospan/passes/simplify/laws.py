"""The optimiser's table of equations. Each side is a function to trace, and `cs.laws()` makes rules of them.

Those of `EXACT` keep every bit of NumPy's result, with NaN, infinities, signed zeros and wrap-around; that is
why `x * 0` and `x - x` are only for integers. A shape or a dtype that a law holds for is one of its inputs.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cospan.analysis.intervals.arithmetic import float_limits, integer_range
from cospan.types.tensors import DType

NO_MOVE = "drop a move that changes nothing"


class Law(NamedTuple):
    """`lhs = rhs`, for inputs whose types meet the condition `when`."""

    name: str
    lhs: Callable[..., Any]
    rhs: Callable[..., Any]
    when: Callable[..., bool] | None = None
    constants: tuple[str, ...] = ()
    """The optimiser gains nothing by the law unless these inputs are constants."""


def _all_of(kinds: str, *types: Any) -> bool:
    """Whether these are tensors of one dtype, which is of one of these kinds."""
    first, *others = (getattr(x, "dtype", None) for x in types)
    return first is not None and first.kind in kinds and all(dtype is first for dtype in others)


def floats(*types: Any) -> bool:
    return _all_of("f", *types)


def integers(*types: Any) -> bool:
    return _all_of("iu", *types)


def numbers(*types: Any) -> bool:
    return _all_of("iuf", *types)


def bits(*types: Any) -> bool:
    return _all_of("biu", *types)


def tensors(*types: Any) -> bool:
    return _all_of("biuf", *types)


def same_shape(x: Any, shape: Any) -> bool:
    return tensors(x) and bool(x.shape == shape.shape)


def same_dtype(x: Any, dtype: Any) -> bool:
    return tensors(x) and x.dtype is dtype.dtype


def known_ranks(*types: Any) -> bool:
    """A side that drops an input has the same shape only at some ranks, so a match must know them."""
    return tensors(types[-1]) and all(hasattr(x, "shape") for x in types)


def one_dtype(x: Any, y: Any) -> bool:
    return tensors(x, y) and known_ranks(x, y)


def k_is_a_scalar(x: Any, c: Any, k: Any) -> bool:
    return numbers(x, c, k) and k.shape == ()


def terms_alike(x: Any, a: Any, b: Any) -> bool:
    return numbers(x, a, b) and bool(a.shape == b.shape)


def first_cast_is_exact(x: Any, middle: Any, last: Any) -> bool:
    if not all(map(tensors, (x, middle, last))) or not _holds(middle.dtype, x.dtype):
        return False
    # An integer wraps into a narrower one, where a float of the same value is out of range.
    through_a_float = not x.dtype.is_float and middle.dtype.is_float and last.dtype.is_integer
    return not through_a_float or _holds(last.dtype, x.dtype)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`. NumPy's "safe" casts include i64 to f64."""
    if narrow.is_float:
        return wide.is_float and wide.bits > narrow.bits
    low, high = integer_range(narrow)
    if wide.is_float:
        return bool(high <= 2 ** float_limits(wide)[0])
    return integer_range(wide)[0] <= low and high <= integer_range(wide)[1]


def _rounding_twice(first: np.ufunc, second: np.ufunc) -> Law:
    return Law("round only once", lambda x: second(first(x)), lambda x: first(x), floats)


_ROUNDINGS = (np.floor, np.ceil, np.rint, np.trunc)
spread = np.broadcast_to

# fmt: off
EXACT = (
    Law(NO_MOVE,            lambda x, s: x.reshape(s),               lambda x, s: x, same_shape),
    Law(NO_MOVE,            lambda x, s: spread(x, s),               lambda x, s: x, same_shape),
    Law(NO_MOVE,            lambda x, d: x.astype(d),                lambda x, d: x, same_dtype),
    Law(NO_MOVE,            lambda x, d: x.view(d),                  lambda x, d: x, same_dtype),
    Law("merge reshapes",   lambda x, s, t: x.reshape(s).reshape(t), lambda x, s, t: x.reshape(t)),
    Law("merge broadcasts", lambda x, s, t: spread(spread(x, s), t), lambda x, s, t: spread(x, t)),
    Law("merge casts",      lambda x, d, e: x.view(d).view(e),       lambda x, d, e: x.view(e)),
    Law("merge casts",      lambda x, d, e: x.astype(d).astype(e),   lambda x, d, e: x.astype(e),
        first_cast_is_exact),

    Law("multiply by one",               lambda x: x * 1,           lambda x: x,                numbers),
    Law("multiply by one",               lambda x: x * 1.0,         lambda x: x,                floats),
    Law("multiply by one",               lambda x: x / 1,           lambda x: x,                floats),
    Law("multiply by one",               lambda x: x / 1.0,         lambda x: x,                floats),
    Law("multiply by one",               lambda x: x**1,            lambda x: x,                numbers),
    # On floats -0.0 + 0.0 is 0.0, so only adding -0.0 or subtracting 0.0 changes nothing.
    Law("add zero",                      lambda x: x + 0,           lambda x: x,                integers),
    Law("add zero",                      lambda x: x + -0.0,        lambda x: x,                floats),
    Law("add zero",                      lambda x: x - 0,           lambda x: x,                numbers),
    Law("add zero",                      lambda x: x - 0.0,         lambda x: x,                floats),
    Law("integers cancel",               lambda x: x * 0,           lambda x: np.zeros_like(x), integers),
    Law("integers cancel",               lambda x: x - x,           lambda x: np.zeros_like(x), integers),
    Law("integers cancel",               lambda x: x ^ x,           lambda x: np.zeros_like(x), bits),
    Law("cancel a double negation",      lambda x: np.negative(-x), lambda x: x,                numbers),
    Law("cancel a double negation",      lambda x: np.invert(~x),   lambda x: x,                bits),
    Law("subtract instead of negating",  lambda x, y: x + -y,       lambda x, y: x - y,         numbers),
    Law("subtract instead of negating",  lambda x, y: x - -y,       lambda x, y: x + y,         numbers),
    Law("square by multiplying",         lambda x: x**2,            lambda x: x * x,            numbers),
    Law("square by multiplying",         lambda x: np.power(x, 2),  lambda x: x * x,            numbers),
    Law("ignore a sign that is dropped", lambda x: abs(-x),         lambda x: abs(x),           floats),
    Law("ignore a sign that is dropped", lambda x: abs(abs(x)),     lambda x: abs(x),           tensors),
    *(_rounding_twice(first, second) for first, second in product(_ROUNDINGS, repeat=2)),

    Law("choose between equals", lambda x: np.maximum(x, x),         lambda x: x,    tensors),
    Law("choose between equals", lambda x: np.minimum(x, x),         lambda x: x,    tensors),
    Law("choose between equals", lambda x: x & x,                    lambda x: x,    bits),
    Law("choose between equals", lambda x: x | x,                    lambda x: x,    bits),
    Law("choose between equals", lambda t, x: np.where(t, x, x),     lambda t, x: x, known_ranks),
    Law("choose by a constant",  lambda x, y: np.where(True, x, y),  lambda x, y: x, one_dtype),
    Law("choose by a constant",  lambda x, y: np.where(False, x, y), lambda x, y: y, one_dtype),
)

# These hold of the real numbers, and of floats only roughly.
FAST_MATH = (
    Law("ignore the sign of zero", lambda x: x + 0,               lambda x: x,                 floats),
    Law("ignore the sign of zero", lambda x: x + 0.0,             lambda x: x,                 floats),
    Law("cancel log and exp",      lambda x: np.log(np.exp(x)),   lambda x: x,                 floats),
    Law("factor out a matrix",     lambda x, a, b: x @ a + x @ b, lambda x, a, b: x @ (a + b), terms_alike),
    Law("factor out a matrix",     lambda x, a, b: x @ a - x @ b, lambda x, a, b: x @ (a - b), terms_alike),
    Law("factor out a matrix",     lambda x, a, b: a @ x + b @ x, lambda x, a, b: (a + b) @ x, terms_alike),
    Law("factor out a matrix",     lambda x, a, b: a @ x - b @ x, lambda x, a, b: (a - b) @ x, terms_alike),
    Law("gather constants",        lambda x, c, k: (x + c) + k,   lambda x, c, k: x + (c + k), k_is_a_scalar,
        constants=("c", "k")),
    Law("gather constants",        lambda x, c, k: (x * c) * k,   lambda x, c, k: x * (c * k), k_is_a_scalar,
        constants=("c", "k")),
    Law("multiply by the reciprocal", lambda x, c: x / c,         lambda x, c: x * (1 / c),    floats,
        constants=("c",)),
)
# fmt: on
