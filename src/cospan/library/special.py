"""Some of `scipy.special`, which reaches wires as ufuncs, or through the namespace in its array API mode."""

import math

from cospan.frontend.dispatch import FUNCTIONS
from cospan.frontend.promotion import MIXED_PORTS
from cospan.frontend.wire import Wire
from cospan.library import neural, pointwise  # noqa: F401 (they offer expit and erf)
from cospan.library.basics import cast, equals, log, log1p, mean_dtype, result_dtype, where
from cospan.library.pointwise import isnan
from cospan.library.signatures import defined
from cospan.types.tensors import f64


def _floats(*wires: Wire) -> list[Wire]:
    dtype = result_dtype(*wires)
    return [cast(x, f64 if dtype.is_integral else dtype) for x in wires]


@defined("x; out")
def logit(x: Wire) -> Wire:
    x = cast(x, mean_dtype(x))
    near_half = log1p(2 * x - 1) - log1p(1 - 2 * x)
    return where((x < 0.3) | (x > 0.65), log(x / (1 - x)), near_half)


@defined("x y; out")
def xlogy(x: Wire, y: Wire) -> Wire:
    x, y = _floats(x, y)
    has_no_log = (y <= 0) | equals(y, math.inf)
    return x * log(where(equals(x, 0) & has_no_log, 1, y))


@defined("x; out")
def entr(x: Wire) -> Wire:
    return where(x < 0, -math.inf, 0 - xlogy(x, x))


@defined("x y; out")
def rel_entr(x: Wire, y: Wire) -> Wire:
    x, y = _floats(x, y)
    is_outside = (x < 0) | (y < 0) | (x > 0) & equals(y, 0)
    terms = where(equals(x, 0) & ~isnan(y), 0, x * log(x / y))
    return where(is_outside & ~isnan(x + y), math.inf, terms)


MIXED_PORTS.update(xlogy=slice(None), rel_entr=slice(None))
FUNCTIONS.update(
    {f"special.{name}": FUNCTIONS[name] for name in ("erf", "expit", "logit", "xlogy", "entr", "rel_entr")}
)
