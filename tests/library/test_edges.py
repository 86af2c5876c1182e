"""Each elementwise function and its first two derivatives against mpmath, from zero to infinity."""

import math
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import cospan as cs
from cospan import nn
from cospan.frontend.dispatch import FUNCTIONS

INF, NAN = math.inf, math.nan
SIZES = [0, 2.0**-100, 2.0**-17, 2.0**-6, 0.3125, 1 - 2.0**-20, 1, 1 + 2.0**-20, 2.75, 9.25, 30.5, 80.5]
SIZES += [700.5, 2.0**40, 2.0**100, 2.0**1000, INF]
POINTS = sorted({sign * size for size in SIZES for sign in (1, -1)})


class Case(NamedTuple):
    function: object
    exact: object
    low: float = -INF
    high: float = INF
    limits: dict = {}  # noqa: RUF012
    """The value and both derivatives at kinks and poles. None is for one that is not defined."""
    floor: float = 0
    """An error of this many roundings of 1 is allowed, where terms of that size cancel."""


def exp(x):
    """Beyond any float, its size does not matter and takes long to find."""
    return mp.exp(x) if abs(x) < 10_000 else mp.mpf(0) if x < 0 else mp.ldexp(1, 20_000)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softplus(x):
    return max(x, 0) + mp.log1p(exp(-abs(x)))


def erfc(x):
    return mp.erfc(x) if abs(x) < 40 else 1 - mp.sign(x)


def beside(function, *others, **options):
    """A function of a row, whose first entry varies."""
    return lambda x: function(np.stack([x, *(np.full_like(x, c) for c in others)], -1), **options)


def against(loss, target, **options):
    return lambda x: loss(x, np.full_like(x, target), reduction="none", **options)


def first(function):
    return lambda *args, **options: function(*args, **options)[..., 0]


def standardised(row, eps, centre):
    row = [x - sum(row) / len(row) for x in row] if centre else row
    return row[0] / mp.sqrt(sum(x * x for x in row) / len(row) + eps)


POLE, ROOT, CORNER = {0: (-INF, INF, -INF)}, {0: (0, INF, -INF)}, {0: (0, 0, 0)}
BIG, MID = 2.0**100, 2.0**40
BCE = nn.binary_cross_entropy_with_logits
CASES = {
    "sqrt": Case(np.sqrt, mp.sqrt, 0, limits=ROOT),
    "rsqrt": Case(cs.rsqrt, lambda x: 1 / mp.sqrt(x), 0, limits={0: (INF, -INF, INF)}),
    "cbrt": Case(np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), limits={0: (0, INF, None)}),
    "square": Case(np.square, lambda x: x * x),
    "reciprocal": Case(np.reciprocal, lambda x: 1 / x, limits={0: (INF, -INF, INF)}),
    "power": Case(lambda x: x**2.5, lambda x: x**2.5, 0, limits=CORNER),
    "power of infinity": Case(lambda x: INF**x, lambda x: mp.mpf(0), high=-1),
    "power by exponent": Case(lambda x: 0.75**x, lambda x: mp.mpf(0.75) ** x),
    "float_power": Case(lambda x: np.float_power(x, 3).astype(x.dtype), lambda x: x**3),
    "divide": Case(lambda x: 3 / x, lambda x: 3 / x, limits={0: (INF, -INF, INF)}),
    "exp": Case(np.exp, mp.exp),
    "exp2": Case(np.exp2, lambda x: mp.exp(x * mp.ln2)),
    "expm1": Case(np.expm1, mp.expm1),
    "log": Case(np.log, mp.log, 0, limits=POLE),
    "log2": Case(np.log2, lambda x: mp.log(x, 2), 0, limits=POLE),
    "log10": Case(np.log10, mp.log10, 0, limits=POLE),
    "log1p": Case(np.log1p, mp.log1p, -1, limits={-1: POLE[0]}),
    "logaddexp": Case(lambda x: np.logaddexp(x, 1), lambda x: 1 + softplus(x - 1)),
    "logaddexp2": Case(lambda x: np.logaddexp2(1, x), lambda x: 1 + softplus((x - 1) * mp.ln2) / mp.ln2),
    "sin": Case(np.sin, mp.sin, -BIG, BIG),
    "cos": Case(np.cos, mp.cos, -BIG, BIG),
    "tan": Case(np.tan, mp.tan, -BIG, BIG),
    "sinc": Case(np.sinc, mp.sincpi, -3, 3, floor=0.5),
    "arcsin": Case(np.arcsin, mp.asin, -1, 1, {s: (s * math.pi / 2, INF, s * INF) for s in (1, -1)}),
    "arccos": Case(np.arccos, mp.acos, -1, 1, {1: (0, -INF, -INF), -1: (math.pi, -INF, INF)}),
    "arctan": Case(np.arctan, mp.atan),
    "arctan2": Case(lambda x: np.arctan2(x, -0.75), lambda x: mp.atan2(x, -0.75), 2.0**-100),
    "arctan2 by run": Case(lambda x: np.arctan2(0.75, x), lambda x: mp.atan2(0.75, x)),
    "hypot": Case(lambda x: np.hypot(x, 0.75), lambda x: mp.hypot(x, 0.75)),
    "logit": Case(special.logit, lambda x: mp.log(x / (1 - x)), 1e-5, 0.99, floor=4),
    "entr": Case(special.entr, lambda x: -x * mp.log(x), 1e-5, 1e5, floor=1),
    "xlogy": Case(lambda x: special.xlogy(0.75, x), lambda x: 0.75 * mp.log(x), 1e-5, 1e5),
    "rel_entr": Case(lambda x: special.rel_entr(x, 0.75), lambda x: x * mp.log(x / 0.75), 1e-5, 1e5, floor=1),
    "sinh": Case(np.sinh, mp.sinh),
    "cosh": Case(np.cosh, mp.cosh),
    "tanh": Case(np.tanh, mp.tanh),
    "arcsinh": Case(np.arcsinh, mp.asinh),
    "arccosh": Case(np.arccosh, mp.acosh, 1, limits={1: ROOT[0]}),
    "arctanh": Case(np.arctanh, mp.atanh, -1, 1, {s: (s * INF, INF, s * INF) for s in (1, -1)}),
    "erf": Case(cs.erf, lambda x: 1 - erfc(x)),
    "deg2rad": Case(np.deg2rad, mp.radians),
    "rad2deg": Case(np.rad2deg, mp.degrees),
    "absolute": Case(abs, abs, limits=CORNER),
    "fabs": Case(np.fabs, abs, limits=CORNER),
    "relu": Case(cs.relu, lambda x: max(x, 0), limits=CORNER),
    "leaky_relu": Case(cs.leaky_relu, lambda x: max(x, x / 100), limits={0: (0, 0.01, 0)}),
    "elu": Case(cs.elu, lambda x: x if x > 0 else mp.expm1(x), limits={0: (0, 1, 1)}),
    "softplus": Case(cs.softplus, softplus),
    "sigmoid": Case(cs.sigmoid, sigmoid),
    "silu": Case(cs.silu, lambda x: x * sigmoid(x)),
    "gelu": Case(cs.gelu, lambda x: x * erfc(-x / mp.sqrt(2)) / 2, floor=1),
    "gelu by tanh": Case(
        cs.gelu(approximate="tanh"), lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3))
    ),
    "mse_loss": Case(against(nn.mse_loss, 1), lambda x: (x - 1) ** 2),
    "l1_loss": Case(against(nn.l1_loss, 0), abs, limits=CORNER),
    "huber_loss": Case(
        against(nn.huber_loss, 0, delta=2), lambda x: x * x / 2 if abs(x) < 2 else 2 * abs(x) - 2
    ),
    "binary_cross_entropy_with_logits": Case(against(BCE, 1), lambda x: softplus(-x)),
    "binary_cross_entropy of 0": Case(against(BCE, 0), softplus),
    "binary_cross_entropy of a share": Case(against(BCE, 0.25), lambda x: softplus(x) - x / 4),
    # A row with +inf in it has no softmax, as in PyTorch.
    "softmax": Case(beside(first(cs.softmax), 0), sigmoid, high=BIG, floor=1),
    "log_softmax": Case(beside(first(cs.log_softmax), 0), lambda x: -softplus(-x), high=BIG, floor=1),
    "logsumexp": Case(beside(cs.logsumexp, 0, axis=-1), softplus, floor=1),
    "cross_entropy": Case(
        beside(lambda z: nn.cross_entropy(z, np.ones_like(z[:, 0], int), reduction="none"), 0),
        softplus,
        high=BIG,
        floor=1,
    ),
    "layer_norm": Case(
        beside(first(cs.layer_norm), 0.5, -2),
        lambda x: standardised([x, 0.5, -2], 1e-5, True),
        -MID,
        MID,
        floor=2,
    ),
    "rms_norm": Case(
        beside(first(cs.rms_norm), 0.5), lambda x: standardised([x, 0.5], 1e-6, False), -MID, MID, floor=2
    ),
    "norm": Case(beside(np.linalg.norm, 0.75, axis=-1), lambda x: mp.hypot(x, 0.75), -MID, MID, floor=1),
    "std": Case(beside(np.std, 2, axis=-1), lambda x: abs(x - 2) / 2, -MID, MID, floor=2),
}

PIECEWISE_LINEAR = """
    angle
    add subtract multiply negative sign floor ceil trunc rint fix round floor_divide remainder fmod copysign
    nextafter
"""
"""These are compared with NumPy exactly, and have no curvature."""


@cache
def exactly(name, x):
    """The value and both derivatives, by differences in enough bits. Infinity is beyond any float."""
    case = CASES[name]
    if x in case.limits:
        return case.limits[x]
    scale = 1100 if math.isinf(x) else abs(math.frexp(x)[1]) if x else 200
    bits = 300 + 3 * scale + (int(1.5 * abs(x)) if abs(x) < 1000 else 0)
    with mp.workprec(bits):
        at = mp.ldexp(mp.sign(x), scale) if math.isinf(x) else mp.mpf(x)
        step = mp.ldexp(min(abs(at), 1) or 2.0**-scale, -60)
        below, value, above = (case.exact(at + k * step) for k in (-1, 0, 1))
        found = [value, (above - below) / (2 * step), (above - 2 * value + below) / step**2]
        noise = [0, step**2 if x == 0 else 0, mp.ldexp(abs(value), 8 - bits) / step**2]
        if math.isinf(x):  # What grows or fades as slowly as a logarithm or a root still has that limit.
            return [0 if abs(y) < 1e-50 else float(y * INF if abs(y) > 100 else y) for y in found]
        return [float(y) if abs(y) > 2 * least else 0 for y, least in zip(found, noise)]


def backwards(f):
    return cs.grad(lambda x: f(x).sum())


def forwards(f):
    return lambda x: cs.jvp(lambda x: f(x))(x, np.ones_like(x))[1]


WAYS = [(), (backwards,), (backwards, forwards), (forwards,), (backwards, backwards)]
"""The value, and ways to each derivative. Compiling is slow, so only the first three are compiled."""


def is_close(name, x, order, got, info):
    if (wanted := exactly(name, x)[order]) is None:
        return True
    wanted = wanted * INF if abs(wanted) > float(info.max) else wanted
    # The factors of a derivative may underflow a little before it does.
    slack = 4 * CASES[name].floor * float(info.eps) + float(info.tiny) ** (1, 0.9, 0.4)[order]
    # Rounding the argument of an exponential costs more places the larger it is.
    places = 16 + 4 * min(abs(x), 100) ** 1.5
    return math.isclose(got, wanted, rel_tol=places * float(info.eps), abs_tol=slack)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_against_mpmath(name):
    case, wrong = CASES[name], []
    points = [x for x in POINTS if case.low <= x <= case.high]
    args = np.array([x for x in points if abs(x) != 2.0**1000], np.float32), np.array(points)
    functions = [reduce(lambda f, mode: mode(f), way, case.function) for way in WAYS]

    def traced(count):
        return cs.trace(lambda a, b: tuple(f(x) for f in functions[:count] for x in (a, b)), *args)

    for how, run in ("interpreted", traced(len(WAYS))), ("compiled", traced(3).compile()):
        for (way, xs), results in zip(product(WAYS, args), run(*args)):
            assert results.dtype == xs.dtype
            for x, got in zip(xs.tolist(), results.tolist(), strict=True):
                if not is_close(name, x, len(way), got, np.finfo(xs.dtype)):
                    wrong.append(f"{how} {xs.dtype}, order {len(way)} at {x}: {got}, for {exactly(name, x)}")
    assert not wrong, "\n".join(wrong)


def is_elementwise(function):
    """Whether it takes one or two arrays of floats to other floats, each entry from its own."""
    x = np.array([[0.25, 1.75, -0.5], [0.625, -0.125, 1.875]])
    for args in [x], [x, x[::-1]]:
        try:
            diagram = cs.trace(lambda *args: function(*args), *[cs.f64["m", "n"]] * len(args))
            whole = diagram(*args)
            if not isinstance(whole, np.ndarray) or (whole.dtype, whole.shape) != (x.dtype, x.shape):
                continue
            apart = [diagram(*(a[i : i + 1, j : j + 1] for a in args)).item() for i, j in np.ndindex(x.shape)]
        except cs.CospanError:
            continue
        return np.allclose(whole.ravel(), apart, equal_nan=True) and not np.isin(whole, [*x.flat, 0, 1]).all()
    return False


def test_every_elementwise_function_is_swept():
    known = {FUNCTIONS[name] for name in (*CASES, *PIECEWISE_LINEAR.split()) if name in FUNCTIONS}
    assert is_elementwise(FUNCTIONS["sinc"]) and is_elementwise(FUNCTIONS["hypot"])
    assert not [
        name for name, function in FUNCTIONS.items() if function not in known and is_elementwise(function)
    ]


def test_interp_beside_infinities():
    knots, x = np.arange(6.0), np.arange(-1, 6.5, 0.5)
    diagram = cs.trace(lambda x, xp, fp: np.interp(x, xp, fp), cs.f64["n"], cs.f64[6], cs.f64[6])
    for run in diagram, diagram.compile():
        for values in [5, 6, INF, 8, -INF, -INF], [INF, -INF, 1, NAN, 2, INF]:
            values = np.array(values)
            np.testing.assert_array_equal(run(x, knots, values), np.interp(x, knots, values))
