"""Elementary functions in terms of the primitive ones, accurate near zero and free of early overflow."""

import math
from collections.abc import Callable

from cospan.frontend.wire import Wire
from cospan.library.basics import (
    absolute,
    arctan2,
    by_parts,
    cast,
    conjugated,
    cos,
    differs,
    dtype_of,
    equals,
    exp,
    expm1,
    from_parts,
    greatest,
    in_floats,
    is_complex,
    least,
    log,
    log1p,
    mean_dtype,
    parts,
    power,
    real_only,
    rint,
    sin,
    sqrt,
    tanh,
    tensor,
    where,
    working,
)
from cospan.library.signatures import Function, defined
from cospan.types.tensors import float_limits

UNARY = "x; out where casting order dtype! subok"
BINARY = "x1 x2; out where casting order dtype! subok"
_LARGE = 1e8  # From here on, x*x + 1 rounds to x*x.


Formula = Callable[[Wire], Wire]


def _swapped(z: Wire) -> Wire:
    """`1j * conj(z)`. Around an odd function, it turns the hyperbolic kind into the circular, and back."""
    return from_parts(*parts(z)[::-1])


def _twin(formula: Formula) -> Formula:
    return lambda z: _swapped(formula(_swapped(z)))


def _complex_sinh(z: Wire) -> Wire:
    x, y = parts(z)
    return from_parts(sinh(x) * cos(y), cosh(x) * sin(y))


def _complex_cosh(z: Wire) -> Wire:
    x, y = parts(z)
    return from_parts(cosh(x) * cos(y), sinh(x) * sin(y))


def _roots(z: Wire, sign: int) -> tuple[Wire, Wire]:
    """`sqrt(sign * (z - 1))` and `sqrt(z + 1)`, with the zeros whose signs choose the side of a cut.

    The inverse functions that are made of them are Kahan's (Branch Cuts for Complex Elementary Functions).
    """
    x, y = parts(z)
    return sqrt(from_parts(sign * (x - 1), sign * y)), sqrt(from_parts(x + 1, y))


def _complex_arcsin(z: Wire) -> Wire:
    a, b = _roots(z, -1)
    return from_parts(arctan2(parts(z)[0], parts(a * b)[0]), arcsinh(parts(conjugated(a) * b)[1]))


def _complex_arccos(z: Wire) -> Wire:
    a, b = _roots(z, -1)
    return from_parts(2 * arctan2(parts(a)[0], parts(b)[0]), arcsinh(parts(conjugated(b) * a)[1]))


def _complex_arccosh(z: Wire) -> Wire:
    a, b = _roots(z, 1)
    return from_parts(arcsinh(parts(conjugated(a) * b)[0]), 2 * arctan2(parts(a)[1], parts(b)[0]))


def _complex_arctanh(z: Wire) -> Wire:
    x, y = parts(z)
    gap = hypot(1 - x, y)
    near_pole = log(hypot(1 + x, y) / gap) / 2
    real = where(x < -0.5, near_pole, log1p(4 * x / gap / gap) / 4)
    return from_parts(real, arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


_ON_COMPLEX: dict[str, Formula] = {
    "rsqrt": lambda z: 1 / sqrt(z),
    "exp2": lambda z: exp(by_parts(lambda part: part * math.log(2), z)),
    "log2": lambda z: by_parts(lambda part: part / math.log(2), log(z)),
    "log10": lambda z: by_parts(lambda part: part / math.log(10), log(z)),
    "tan": _twin(tanh),
    "sinh": _complex_sinh,
    "cosh": _complex_cosh,
    "arcsin": _complex_arcsin,
    "arccos": _complex_arccos,
    "arctan": _twin(_complex_arctanh),
    "arcsinh": _twin(_complex_arcsin),
    "arccosh": _complex_arccosh,
    "arctanh": _complex_arctanh,
}


def _of_floats(also: str = "") -> Callable[[Callable[..., Wire]], Function[Wire]]:
    """Defines a ufunc by a formula that sees floats of at least 32 bits."""

    def register(formula: Callable[..., Wire]) -> Function[Wire]:
        def unary(x: Wire) -> Wire:
            if is_complex(x) and formula.__name__ in _ON_COMPLEX:
                return _ON_COMPLEX[formula.__name__](tensor(x))
            real_only(x)
            return in_floats(formula, x)

        def binary(a: Wire, b: Wire) -> Wire:
            real_only(a, b)
            return in_floats(formula, a, b)

        body = unary if formula.__code__.co_argcount == 1 else binary
        body.__name__ = formula.__name__
        return defined(UNARY if body is unary else BINARY, also)(body)

    return register


def _odd(x: Wire, positive_half: Callable[[Wire], Wire]) -> Wire:
    """Unlike `sign` times a function of `abs`, this keeps the slope and the sign of zero."""
    negative = x < 0
    y = positive_half(where(negative, -x, x))
    return where(negative, -y, y)


def _logarithm(x: Wire, base: int) -> Wire:
    """Takes out the nearest power of the base first, so that its powers give whole numbers."""
    if not dtype_of(x).is_float or not hasattr(dtype_of(x), "numpy"):
        return log(x) / math.log(base)
    limit = int(-math.log(float_limits(dtype_of(x)).tiny, base))
    whole = least(greatest(rint(log(x) / math.log(base)), -limit), limit)
    return whole + log(x / power(base, whole)) / math.log(base)


@_of_floats()
def fabs(x: Wire) -> Wire:
    return absolute(x)


@_of_floats()
def rsqrt(x: Wire) -> Wire:
    return 1 / sqrt(x)


@_of_floats()
def cbrt(x: Wire) -> Wire:
    def root(size: Wire) -> Wire:
        guess = power(size, 1 / 3)
        refined = guess - (guess - size / (guess * guess)) / 3
        return where((size > 0) & (size < math.inf), refined, size)

    return _odd(x, root)


@_of_floats()
def exp2(x: Wire) -> Wire:
    return power(2, x)


@_of_floats()
def log2(x: Wire) -> Wire:
    return _logarithm(x, 2)


@_of_floats()
def log10(x: Wire) -> Wire:
    return _logarithm(x, 10)


@_of_floats()
def tan(x: Wire) -> Wire:
    return sin(x) / cos(x)


@_of_floats()
def sinh(x: Wire) -> Wire:
    up, down = expm1(x / 2), expm1(-x / 2)
    return (up - down) * (1 + (up + down) / 2)


@_of_floats()
def cosh(x: Wire) -> Wire:
    twice_sinh = expm1(x / 2) - expm1(-x / 2)
    return 1 + twice_sinh / 2 * twice_sinh


@_of_floats("asin")
def arcsin(x: Wire) -> Wire:
    return arctan2(x, sqrt((1 - x) * (1 + x)))


@_of_floats("acos")
def arccos(x: Wire) -> Wire:
    return arctan2(sqrt((1 - x) * (1 + x)), x)


@_of_floats("atan")
def arctan(x: Wire) -> Wire:
    return arctan2(x, 1)


@_of_floats("asinh")
def arcsinh(x: Wire) -> Wire:
    def of_size(size: Wire) -> Wire:
        small = log1p(size * (1 + size / (1 + sqrt(1 + size * size))))
        return where(size > _LARGE, log(size) + math.log(2), small)

    return _odd(x, of_size)


@_of_floats("acosh")
def arccosh(x: Wire) -> Wire:
    return where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@_of_floats("atanh")
def arctanh(x: Wire) -> Wire:
    return (log1p(x) - log1p(-x)) / 2


@_of_floats("radians")
def deg2rad(x: Wire) -> Wire:
    return x * (math.pi / 180)


@_of_floats("degrees")
def rad2deg(x: Wire) -> Wire:
    return x * (180 / math.pi)


@_of_floats()
def hypot(a: Wire, b: Wire) -> Wire:
    a, b = absolute(a), absolute(b)
    longer = greatest(a, b)
    ratio = least(a, b) / where(equals(longer, 0), 1, longer)
    return where(equals(a, math.inf) | equals(b, math.inf), math.inf, longer * sqrt(1 + ratio * ratio))


def _distance(a: Wire, b: Wire) -> Wire:
    """Equal infinities are no distance apart."""
    return absolute(where(equals(a, b), 0, a - b))


@_of_floats()
def logaddexp(a: Wire, b: Wire) -> Wire:
    return greatest(a, b) + log1p(exp(-_distance(a, b)))


@_of_floats()
def logaddexp2(a: Wire, b: Wire) -> Wire:
    return greatest(a, b) + log1p(power(2, -_distance(a, b))) / math.log(2)


@_of_floats()
def heaviside(x: Wire, at_zero: Wire) -> Wire:
    return where(equals(x, 0), at_zero, where(differs(x, x), x, x > 0))


@defined("x")
def sinc(x: Wire) -> Wire:
    angle = math.pi * cast(x, working(mean_dtype(x)))
    return cast(where(equals(angle, 0), 1, sin(angle) / angle), mean_dtype(x))
