"""sin, cos, tan and arctan2, for f32 and f64."""

from __future__ import annotations

import math
from collections.abc import Callable

from cospan.backends.llvm.elementwise import coefficients
from cospan.backends.llvm.elementwise.exponentials import FORMATS
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime.builder import lanes_of
from cospan.backends.llvm.runtime.ir import F32, F64, I32

# Up to this size the count of quarter turns has 20 bits, so its products with 33-bit parts are exact.
_LARGEST_REDUCED = 2.0**20
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
# tan(r) = r P(r²) / Q(r²), for |r| <= π / 4: Lambert's continued fraction, cut after 5 and 9 terms.
_TANGENT = {
    32: ((945, -105, 1), (945, -420, 15)),
    64: ((34459425, -4729725, 135135, -990, 1), (34459425, -16216200, 945945, -13860, 45)),
}


def _reduced(x: Lanes, quarter_turns: int) -> tuple[Lanes, Lanes]:
    """r and the low bits of n, where x + quarter_turns π/2 = r + n π/2. It works in f64 for either type."""
    r = x.convert("fpext", F64)
    shifter = FORMATS[64].shifter + quarter_turns
    shifted = r.times_plus(2 / math.pi, shifter)
    n, quadrant = shifted - shifter, shifted.as_bits()
    for part in _QUARTER_TURN[: 4 if x.bits == 64 else 2]:
        r = n.times_plus(-part, r)
    return (r.convert("fptrunc", F32), quadrant.convert("trunc", I32)) if x.bits == 32 else (r, quadrant)


def _sine(x: Lanes, quarter_turns: int) -> Lanes:
    r, quadrant = _reduced(x, quarter_turns)
    z = r * r
    sine = (r * z).times_plus(z.polynomial(coefficients.SIN[x.bits]), r).call("copysign", r)
    cosine = z.polynomial((1, *coefficients.COS[x.bits]))
    result = (quadrant & 1).equals(0).choose(sine, cosine)
    return (result.as_bits() ^ ((quadrant & 2) << (x.bits - 2))).as_float()


def _with_huge_lanes(x: Lanes, result: Lanes, exactly: Callable[[Lanes], Lanes]) -> Lanes:
    """Hands the rare huge arguments, which need hundreds of bits of π, to the C library."""
    b, element = x.b, x.value.type.element
    huge, outcome = abs(x) > _LARGEST_REDUCED, b.variable(result.value)
    with b.if_then(huge.any(), likely=False):
        spare = b.variable(x.value)
        with b.loop(0, lanes_of(x.value) or 1) as lane:
            place = b.offset(spare.pointer, lane * (x.bits // 8))
            b.store(exactly(Lanes(b, b.load(place, element))).value, place)
        outcome.set(huge.choose(Lanes(b, spare.get()), result).value)
    return Lanes(b, outcome.get())


def sin(x: Lanes) -> Lanes:
    return _with_huge_lanes(x, _sine(x, 0), lambda x: x.call("sin"))


def cos(x: Lanes) -> Lanes:
    return _with_huge_lanes(x, _sine(x, 1), lambda x: x.call("cos"))


def tan(x: Lanes) -> Lanes:
    r, quadrant = _reduced(x, 0)
    z, is_even = r * r, (quadrant & 1).equals(0)
    p, q = ([term / terms[0] for term in terms] for terms in _TANGENT[x.bits])
    above, below = (r * z).times_plus(z.polynomial(p[1:]), r).call("copysign", r), z.polynomial(q)
    result = is_even.choose(above, below) / is_even.choose(below, -above)
    return _with_huge_lanes(x, result, lambda x: x.call("sin") / x.call("cos"))


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = steep.choose(run, rise) / steep.choose(rise, run)
    ratio = rise.equals(run).choose(run.equals(0).choose(run, 1), ratio)  # Both zero, or both infinite.
    z = ratio * ratio
    angle = (ratio * z).times_plus(z.polynomial(coefficients.ARCTAN[x.bits]), ratio)
    angle = steep.choose(math.pi / 2 - angle, angle)
    return (x.as_bits() < 0).choose(math.pi - angle, angle).call("copysign", y)
