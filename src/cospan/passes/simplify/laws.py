"""The optimiser's table of equations. Each side is a function to trace, and `cs.laws()` makes rules of them.

Those of `EXACT` keep every bit of NumPy's result, with NaN, infinities, signed zeros and wrap-around; that is
why `x * 0` and `x - x` are only for integers. A shape or a dtype that a law holds for is one of its inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cospan.frontend.wire import Wire, emit
from cospan.types.tensors import DType, float_limits, integer_limits

NO_MOVE = "drop a move that changes nothing"


class Law(NamedTuple):
    """`lhs = rhs`, for inputs whose types meet the condition `when`."""

    name: str
    lhs: Callable[..., Any]
    rhs: Callable[..., Any]
    when: Callable[..., bool] | None = None
    constants: tuple[str, ...] = ()
    """The optimiser gains nothing by the law unless these inputs are constants."""


Table = Mapping[str, Sequence[Law]]
"""By the last operation of the left side, so that a law is traced only once a program has that one."""


def _all_of(holds: Callable[[DType], bool], *types: Any) -> bool:
    """Whether these are tensors of one dtype, of which this holds."""
    first, *others = (getattr(x, "dtype", None) for x in types)
    return first is not None and holds(first) and all(dtype is first for dtype in others)


def floats(*types: Any) -> bool:
    return _all_of(lambda dtype: dtype.is_float, *types)


def integers(*types: Any) -> bool:
    return _all_of(lambda dtype: dtype.is_integer, *types)


def numbers(*types: Any) -> bool:
    return floats(*types) or integers(*types)


def bits(*types: Any) -> bool:
    return _all_of(lambda dtype: dtype.is_integral, *types)


def tensors(*types: Any) -> bool:
    return floats(*types) or bits(*types)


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
    low, high = integer_limits(narrow)
    if wide.is_float:
        return bool(high <= 2 ** (float_limits(wide).nmant + 1))
    return integer_limits(wide)[0] <= low and high <= integer_limits(wide)[1]


def _rounding_after(second: np.ufunc, first: np.ufunc) -> Law:
    return Law("round only once", lambda x: second(first(x)), lambda x: first(x), floats)


def _bitcast(x: Wire, dtype: Wire) -> Wire:
    """What `view` is lowered to."""
    return emit("bitcast", x, dtype=dtype)


_ROUNDINGS = (np.floor, np.ceil, np.rint, np.trunc)
spread = np.broadcast_to

# fmt: off
EXACT: Table = {
    "reshape": (
        Law(NO_MOVE,            lambda x, s: x.reshape(s),               lambda x, s: x, same_shape),
        Law("merge reshapes",   lambda x, s, t: x.reshape(s).reshape(t), lambda x, s, t: x.reshape(t))),
    "broadcast_to": (
        Law(NO_MOVE,            lambda x, s: spread(x, s),               lambda x, s: x, same_shape),
        Law("merge broadcasts", lambda x, s, t: spread(spread(x, s), t), lambda x, s, t: spread(x, t))),
    "cast": (
        Law(NO_MOVE,            lambda x, d: x.astype(d),                lambda x, d: x, same_dtype),
        Law("merge casts",      lambda x, d, e: x.astype(d).astype(e),   lambda x, d, e: x.astype(e),
            first_cast_is_exact)),
    "bitcast": (
        Law(NO_MOVE,            lambda x, d: _bitcast(x, d),              lambda x, d: x, same_dtype),
        Law("merge casts",      lambda x, d, e: _bitcast(_bitcast(x, d), e), lambda x, d, e: _bitcast(x, e))),
    "view": (
        Law(NO_MOVE,            lambda x, d: x.view(d),                  lambda x, d: x, same_dtype),
        Law("merge casts",      lambda x, d, e: x.view(d).view(e),       lambda x, d, e: x.view(e))),
    "multiply": (
        Law("multiply by one",               lambda x: x * 1,           lambda x: x,                numbers),
        Law("multiply by one",               lambda x: x * 1.0,         lambda x: x,                floats),
        Law("integers cancel",               lambda x: x * 0,           lambda x: np.zeros_like(x), integers),
    ),
    "divide": (
        Law("multiply by one",               lambda x: x / 1,           lambda x: x,                floats),
        Law("multiply by one",               lambda x: x / 1.0,         lambda x: x,                floats)),
    "power": (
        Law("multiply by one",               lambda x: x**1,            lambda x: x,                numbers),
        Law("square by multiplying",         lambda x: x**2,            lambda x: x * x,            numbers),
        Law("square by multiplying",         lambda x: np.power(x, 2),  lambda x: x * x,            numbers)),
    # On floats -0.0 + 0.0 is 0.0, so only adding -0.0 or subtracting 0.0 changes nothing.
    "add": (
        Law("add zero",                      lambda x: x + 0,           lambda x: x,                integers),
        Law("add zero",                      lambda x: x + -0.0,        lambda x: x,                floats),
        Law("subtract instead of negating",  lambda x, y: x + -y,       lambda x, y: x - y,         numbers)),
    "subtract": (
        Law("add zero",                      lambda x: x - 0,           lambda x: x,                numbers),
        Law("add zero",                      lambda x: x - 0.0,         lambda x: x,                floats),
        Law("integers cancel",               lambda x: x - x,           lambda x: np.zeros_like(x), integers),
        Law("subtract instead of negating",  lambda x, y: x - -y,       lambda x, y: x + y,         numbers)),
    "absolute": (
        Law("ignore a sign that is dropped", lambda x: abs(-x),         lambda x: abs(x),           floats),
        Law("ignore a sign that is dropped", lambda x: abs(abs(x)),     lambda x: abs(x),           tensors)),
    "negative":    (Law("cancel a double negation", lambda x: np.negative(-x),  lambda x: x, numbers),),
    "invert":      (Law("cancel a double negation", lambda x: np.invert(~x),    lambda x: x, bits),),
    "bitwise_xor": (Law("integers cancel",          lambda x: x ^ x, lambda x: np.zeros_like(x), bits),),
    "maximum":     (Law("choose between equals",    lambda x: np.maximum(x, x), lambda x: x, tensors),),
    "minimum":     (Law("choose between equals",    lambda x: np.minimum(x, x), lambda x: x, tensors),),
    "bitwise_and": (Law("choose between equals",    lambda x: x & x,            lambda x: x, bits),),
    "bitwise_or":  (Law("choose between equals",    lambda x: x | x,            lambda x: x, bits),),
    "where": (
        Law("choose between equals", lambda t, x: np.where(t, x, x),     lambda t, x: x, known_ranks),
        Law("choose by a constant",  lambda x, y: np.where(True, x, y),  lambda x, y: x, one_dtype),
        Law("choose by a constant",  lambda x, y: np.where(False, x, y), lambda x, y: y, one_dtype)),
    **{last.__name__: [_rounding_after(last, first) for first in _ROUNDINGS] for last in _ROUNDINGS},
}

# These hold of the real numbers, and of floats only roughly.
_FACTOR, _GATHER, _ZERO = "factor out a matrix", "gather constants", "ignore the sign of zero"
FAST_MATH: Table = {
    "add": (
        Law(_ZERO,   lambda x: x + 0,               lambda x: x,                 floats),
        Law(_ZERO,   lambda x: x + 0.0,             lambda x: x,                 floats),
        Law(_FACTOR, lambda x, a, b: x @ a + x @ b, lambda x, a, b: x @ (a + b), terms_alike),
        Law(_FACTOR, lambda x, a, b: a @ x + b @ x, lambda x, a, b: (a + b) @ x, terms_alike),
        Law(_GATHER, lambda x, c, k: (x + c) + k,   lambda x, c, k: x + (c + k), k_is_a_scalar, ("c", "k"))),
    "subtract": (
        Law(_FACTOR, lambda x, a, b: x @ a - x @ b, lambda x, a, b: x @ (a - b), terms_alike),
        Law(_FACTOR, lambda x, a, b: a @ x - b @ x, lambda x, a, b: (a - b) @ x, terms_alike)),
    "multiply": (
        Law(_GATHER, lambda x, c, k: (x * c) * k,   lambda x, c, k: x * (c * k), k_is_a_scalar, ("c", "k")),),
    "divide": (
        Law("multiply by the reciprocal", lambda x, c: x / c, lambda x, c: x * (1 / c), floats, ("c",)),),
    "log": (Law("cancel log and exp", lambda x: np.log(np.exp(x)), lambda x: x, floats),),
}
# fmt: on


def listed(*tables: Table) -> list[Law]:
    return [law for table in tables for laws in table.values() for law in laws]
