"""Floor division, modulo, min, max, powers and totals over rows, each built in its normal form."""

import functools
import math
from collections.abc import Callable, Iterable

from cospan.support.errors import CheckError
from cospan.types import polynomial as ring
from cospan.types.bounding import greatest, interval, least, never_negative
from cospan.types.polynomial import FLOOR, MAX, MIN, ONE, POWER, TOTAL, ZERO, Atom, Interval, Poly
from cospan.types.printing import show


@functools.lru_cache(maxsize=4096)
def floor_divide(dividend: Poly, divisor: Poly) -> Poly:
    if not divisor:
        raise CheckError(f"the size {show(dividend)} is divided by zero")
    if divisor[0][1] < 0:
        dividend, divisor = ring.scale(dividend, -1), ring.scale(divisor, -1)
    if (step := ring.as_constant(divisor)) is not None:
        return _floor_by_constant(dividend, step)
    whole, rest = ring.divide(dividend, divisor)
    if whole and rest and not never_negative(rest):
        whole, rest = ZERO, dividend
    if not rest or (never_negative(rest) and never_negative(ring.subtract(divisor, ring.add(rest, ONE)))):
        return whole
    common = ring.constant(math.gcd(*(coefficient for _, coefficient in rest + divisor)))
    rest, divisor = ring.divide(rest, common)[0], ring.divide(divisor, common)[0]
    return ring.add(
        whole, ring.of_atom(ring.intern(FLOOR, "", (rest, divisor), *_floor_bounds(rest, divisor)))
    )


def _floor_bounds(dividend: Poly, divisor: Poly) -> Interval:
    (lo, hi), smallest = (least(dividend), greatest(dividend)), least(divisor)
    if smallest is not None and smallest >= 0:
        smallest = max(smallest, 1)
        return None if lo is None else min(lo // smallest, 0), None if hi is None else max(hi // smallest, 0)
    reach = None if lo is None or hi is None else max(abs(lo), abs(hi))
    return None if reach is None else -reach, reach


def _floor_by_constant(dividend: Poly, step: int) -> Poly:
    whole = tuple((monomial, c // step) for monomial, c in dividend if c // step)
    rest = tuple((monomial, c % step) for monomial, c in dividend if c % step)
    if ring.as_constant(rest) is not None:
        return whole
    common = math.gcd(ring.content(rest), step)
    rest, step = tuple((monomial, c // common) for monomial, c in rest if c // common), step // common
    lo, hi = (None if bound is None else bound // step for bound in (least(rest), greatest(rest)))
    if lo is not None and lo == hi:
        return ring.add(whole, ring.constant(lo))
    for term in rest:
        inner = ring.as_atom((term,))
        if inner and inner.kind == FLOOR and (inner_step := ring.as_constant(inner.operands[1])):
            # (a // c + b) // d is (a + b*c) // (c*d).
            merged = ring.add(inner.operands[0], ring.scale(ring.subtract(rest, (term,)), inner_step))
            return ring.add(whole, floor_divide(merged, ring.scale(ring.constant(inner_step), step)))
    return ring.add(whole, ring.of_atom(ring.intern(FLOOR, "", (rest, ring.constant(step)), lo, hi)))


def modulo(dividend: Poly, divisor: Poly) -> Poly:
    return ring.subtract(dividend, ring.multiply(divisor, floor_divide(dividend, divisor)))


def extremum(kind: int, operands: Iterable[Poly]) -> Poly:
    """The MIN or the MAX of the operands, without those that the bounds show can never be it."""
    candidates: set[Poly] = set()
    for operand in operands:
        # A constant moves inside, so that slicing a slice gives max(n - 2, 0), and nests no deeper.
        offset = ring.constant(ring.constant_term(operand))
        atom = ring.as_atom(ring.subtract(operand, offset))
        if atom and atom.kind == kind:
            candidates.update(ring.add(inner, offset) for inner in atom.operands)
        else:
            candidates.add(operand)
    if len(candidates) > ring.MAX_NESTING:
        raise ring.too_large(f"nests //, %, min and max more than {ring.MAX_NESTING} deep")

    def beats(a: Poly, b: Poly) -> bool:
        return never_negative(ring.subtract(b, a) if kind == MIN else ring.subtract(a, b))

    kept: list[Poly] = []
    for candidate in sorted(candidates, key=ring.sort_key):
        if not any(beats(other, candidate) for other in kept):
            kept = [*(other for other in kept if not beats(candidate, other)), candidate]
    if len(kept) == 1:
        return kept[0]
    los, his = [least(operand) for operand in kept], [greatest(operand) for operand in kept]
    known_los, known_his = [lo for lo in los if lo is not None], [hi for hi in his if hi is not None]
    if kind == MIN:
        lo, hi = None if None in los else min(known_los), min(known_his, default=None)
    else:
        lo, hi = max(known_los, default=None), None if None in his else max(known_his)
    return ring.of_atom(ring.intern(kind, "", tuple(kept), lo, hi))


def power(base: Poly, exponent: Poly) -> Poly:
    """`base ** max(exponent, 0)`, which is an integer whatever the symbols are."""
    exponent = extremum(MAX, (exponent, ZERO))
    number, times = ring.as_constant(base), ring.as_constant(exponent)
    if times is not None and number is not None:
        if (value := bounded_power(number, times)) is None:
            raise ring.too_large(f"is a power of more than {ring.MAX_POWER_BITS} bits")
        return ring.constant(value)
    if base == ONE or (times is not None and times <= ring.MAX_DEGREE):
        return ring.power(base, times or 0)
    extra = ring.constant_term(exponent)
    rest = ring.subtract(exponent, ring.constant(extra))
    if number and 0 < extra * number.bit_length() <= 64 and never_negative(rest):
        return ring.scale(power(base, rest), number**extra)
    lo, hi, most = least(base), greatest(base), greatest(exponent)
    reach = None if lo is None or hi is None else max(-lo, hi, 1)
    if reach is not None and reach > 1:
        reach = None if most is None else bounded_power(reach, most)
    if lo is None or lo < 0:
        lo = None if reach is None else -reach
    elif lo:
        lo = bounded_power(lo, least(exponent) or 0) or 1
    return ring.of_atom(ring.intern(POWER, "", (base, exponent), lo, reach))


def bounded_power(base: int, exponent: int) -> int | None:
    """None where the power would be too long to work out."""
    too_long = abs(base) > 1 and exponent > ring.MAX_POWER_BITS / math.log2(abs(base))
    return None if too_long else int(base**exponent)


def total(lengths: Poly) -> Poly:
    """The sum of a ragged size over all rows."""
    if not ring.is_ragged(lengths):
        raise CheckError(f"sum({show(lengths)}) needs a ragged dim, and {show(lengths)} is not one")
    if not all(ring.is_ragged((term,)) for term in lengths):
        # Splitting sum(j0 + 1) would need the number of rows, which a size does not know.
        return _total_atom(lengths)
    result = ZERO
    for monomial, coefficient in lengths:
        varying = tuple(atom for atom in monomial if atom.ragged)
        fixed = tuple(atom for atom in monomial if not atom.ragged)
        result = ring.add(result, ring.multiply(((fixed, coefficient),), _total_atom(((varying, 1),))))
    return result


def _total_atom(lengths: Poly) -> Poly:
    lo = interval(lengths)[0]
    at_least = 0 if lo is not None and lo >= 0 else None
    return ring.of_atom(ring.intern(TOTAL, f"sum({show(lengths)})", (lengths,), at_least, None))


def rebuild(poly: Poly, replace: Callable[[Atom], Poly | None]) -> Poly:
    """The polynomial with atoms replaced at any depth (None keeps one), in normal form again."""
    images: dict[Atom, Poly] = {}

    def image(atom: Atom) -> Poly:
        if atom not in images:
            replaced = replace(atom)
            images[atom] = (
                _with_operands(atom, tuple(map(visit, atom.operands))) if replaced is None else replaced
            )
        return images[atom]

    def visit(part: Poly) -> Poly:
        products = (functools.reduce(ring.multiply, map(image, m), ring.constant(c)) for m, c in part)
        return ring.collect(term for product in products for term in product)

    return visit(poly)


def _with_operands(atom: Atom, operands: tuple[Poly, ...]) -> Poly:
    if operands == atom.operands:
        return ring.of_atom(atom)
    if atom.kind in (MIN, MAX):
        return extremum(atom.kind, operands)
    if atom.kind == POWER:
        return power(*operands)
    return total(*operands) if atom.kind == TOTAL else floor_divide(*operands)
