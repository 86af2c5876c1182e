"""Functions of SciPy's that a likelihood needs, written out so that they have derivatives.

They take SciPy's arguments. `cs.jit` calls SciPy itself, where it can.
"""

import math
from collections.abc import Callable

from cospan.frontend.dispatch import SCIPY, forward
from cospan.frontend.wire import Wire, emit, lift
from cospan.library.basics import cast, conjugated, log, shape_of, where
from cospan.support.errors import TraceError
from cospan.types.tensors import f32, f64

Axes = int | tuple[int, ...] | None

_SHIFT = 10
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _in_f64(formula: Callable[[Wire], Wire]) -> Callable[[Wire], Wire]:
    def computed(given: Wire) -> Wire:
        if (given := lift(given)).dtype.kind == "c":
            raise TraceError("the gamma and error functions can be traced for real numbers only")
        y = formula(cast(given, f64))
        return cast(y, f32) if given.dtype == "float32" else y

    return computed


def _by_stirling(formula: Callable[[Wire, Wire, Wire], Wire]) -> Callable[[Wire], Wire]:
    """The formula gets `x` in f64, the greater of it and `1 - x`, and the angle `pi * x`, reduced."""

    return _in_f64(lambda x: formula(x, where(x < 0.5, 1 - x, x), math.pi * (x - emit("rint", x))))


@_by_stirling
def gammaln(x: Wire, z: Wire, angle: Wire) -> Wire:
    far = z + _SHIFT
    y = (far - 0.5) * log(far) - far + math.log(2 * math.pi) / 2
    y = y + sum(b / (k * (k - 1)) * (1 / far) ** (k - 1) for k, b in _BERNOULLI.items())
    y = y - sum(log(z + k) for k in range(_SHIFT))
    y = where(x < 0.5, math.log(math.pi) - log(abs(emit("sin", angle))) - y, y)
    y = y - emit("stop_gradient", where((x == 1) | (x == 2), y, 0))  # Its roots are exact.
    return where(abs(x) == math.inf, math.inf, y)


@_by_stirling
def digamma(x: Wire, z: Wire, angle: Wire) -> Wire:
    far = z + _SHIFT
    y = log(far) - 0.5 / far - sum(b / k * (1 / far) ** k for k, b in _BERNOULLI.items())
    y = y - sum(1 / (z + k) for k in range(_SHIFT))
    reflected = where(x == 0, -1 / x, where(angle == 0, math.nan, y - math.pi / emit("tan", angle)))
    return where(x < 0.5, reflected, y)


@_in_f64
def erfc(x: Wire) -> Wire:
    """Laplace's continued fraction, where `1 - erf(x)` would cancel."""
    fraction = far = emit("clip", x, 2.0, 30.0)
    for k in range(50, 0, -1):
        fraction = far + k / 2 / fraction
    return where(x > 2, emit("exp", -far * far) / (math.sqrt(math.pi) * fraction), 1 - emit("erf", x))


@_in_f64
def erfinv(x: Wire) -> Wire:
    """Winitzki's estimate, and then Halley's steps, through which the derivatives go."""
    sign = where(x < 0, -1.0, 1.0)
    a = sign * x
    spread = emit("log1p", -a * a)
    middle = 2 / (math.pi * 0.147) + spread / 2
    y = emit("stop_gradient", emit("sqrt", abs(emit("sqrt", middle**2 - spread / 0.147) - middle)))
    for _ in range(3):
        step = (
            where(a < 0.5, emit("erf", y) - a, 1 - a - erfc(y)) * emit("exp", y * y) * math.sqrt(math.pi) / 2
        )
        y = y - step / (1 + y * step)
    return sign * where(a == 1, 1 / (1 - a), y)  # Its slope is infinite there too.


def _over_axes(kind: str) -> Callable[..., Wire]:
    def computed(x: Wire, axis: Axes = None) -> Wire:
        return emit(kind, x, axis=tuple(range(lift(x).ndim)) if axis is None else axis)

    return computed


def logsumexp(a: Wire, axis: Axes = None, *, keepdims: bool = False) -> Wire:
    return emit("logsumexp", a, axis=axis, keepdims=keepdims)


def _one_matrix(a: Wire) -> Wire:
    if lift(a).ndim != 2:
        raise TraceError("scipy.linalg can be traced for one matrix at a time: use np.linalg")
    return lift(a)


def triangle(a: Wire, lower: bool, unit_diagonal: bool = False) -> Wire:
    part: Wire = forward("tril", a, -int(unit_diagonal)) if lower else forward("triu", a, int(unit_diagonal))
    return part + forward("eye", shape_of(a)[-1], dtype=a.dtype) if unit_diagonal else part


def solve(a: Wire, b: Wire, *, check_finite: bool = True) -> Wire:
    x: Wire = forward("linalg.solve", _one_matrix(a), b)
    return x


def solve_triangular(
    a: Wire,
    b: Wire,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *,
    check_finite: bool = True,
) -> Wire:
    a = triangle(_one_matrix(a), lower, unit_diagonal)
    return solve(a if trans in (0, "N") else a.mT if trans in (1, "T") else conjugated(a.mT), b)


def cholesky(a: Wire, lower: bool = False, *, check_finite: bool = True) -> Wire:
    factor: Wire = forward("linalg.cholesky", _one_matrix(a), upper=not lower)
    return factor


def cho_factor(a: Wire, lower: bool = False, *, check_finite: bool = True) -> tuple[Wire, bool]:
    return cholesky(a, lower), lower


def cho_solve(c_and_lower: tuple[Wire, bool], b: Wire, *, check_finite: bool = True) -> Wire:
    factor, lower = c_and_lower
    first, second = ("N", "C") if lower else ("C", "N")
    return solve_triangular(factor, solve_triangular(factor, b, first, lower), second, lower)


SCIPY["scipy.special"] = {
    "gammaln": gammaln,
    "digamma": digamma,
    "erfc": erfc,
    "erfinv": erfinv,
    "logsumexp": logsumexp,
    **{kind: _over_axes(kind) for kind in ("softmax", "log_softmax")},
}
SCIPY["scipy.linalg"] = {f.__name__: f for f in (solve, solve_triangular, cholesky, cho_factor, cho_solve)}
