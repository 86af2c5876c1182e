"""Sound bounds on the values of a polynomial, from the declared bounds of its symbols."""

import functools

from cospan.support.errors import CheckError
from cospan.types import polynomial as ring
from cospan.types.polynomial import FLOOR, MAX, MIN, MOD, ONE, POWER, Atom, Interval, Poly

_SEARCH_STEPS = 96
"""How many polynomials one search for a bound may look at. Running out only loosens the bound."""


def interval(poly: Poly) -> Interval:
    """Bounds by interval arithmetic: quick, and blind to relations between atoms."""
    lo: int | None = 0
    hi: int | None = 0
    for monomial, coefficient in poly:
        term: Interval = (coefficient, coefficient)
        for atom in monomial:
            term = _times(term, (atom.lo, atom.hi))
        lo = None if lo is None or term[0] is None else lo + term[0]
        hi = None if hi is None or term[1] is None else hi + term[1]
    return lo, hi


def _times(left: Interval, right: Interval) -> Interval:
    finite, below, above = [], False, False
    for a, a_side in zip(left, (-1, 1)):
        for b, b_side in zip(right, (-1, 1)):
            if a is not None and b is not None:
                finite.append(a * b)
            elif a == 0 or b == 0:
                finite.append(0)
            elif (a_side if a is None else a) * (b_side if b is None else b) > 0:
                above = True
            else:
                below = True
    return None if below else min(finite), None if above else max(finite)


@functools.lru_cache(maxsize=8192)
def least(poly: Poly) -> int | None:
    """A value that the polynomial never goes below, or None when none is found."""
    return _Search().least(poly)


def greatest(poly: Poly) -> int | None:
    bound = least(ring.scale(poly, -1))
    return None if bound is None else -bound


def never_negative(poly: Poly) -> bool:
    bound = least(poly)
    return bound is not None and bound >= 0


def remainder_atom(dividend: Poly, divisor: Poly) -> Atom:
    lo, hi = interval(divisor)
    below = None if lo is None else min(lo + 1, 0)
    above = None if hi is None else max(hi - 1, 0)
    return ring.intern(MOD, "", (dividend, divisor), below, above)


@functools.lru_cache(maxsize=4096)
def with_remainders(poly: Poly) -> Poly:
    """The same value, with `a - c*(a // c)` written as `a % c` wherever that is shorter."""
    for atom in sorted(ring.factors(poly), key=lambda atom: -atom.depth):
        if atom.kind == FLOOR:
            try:
                rewritten = _through_remainder(poly, atom)
            except CheckError:  # The other form is past the limits, so it is not the shorter one.
                continue
            if rewritten is not None and len(rewritten) < len(poly):
                poly = rewritten
    return poly


def _through_remainder(poly: Poly, floor: Atom) -> Poly | None:
    """The polynomial with `a // c` replaced by `(a - a % c) / c`, when that leaves whole coefficients."""
    dividend, divisor = floor.operands
    cofactors = []
    for exponent, cofactor in enumerate(ring.by_power(poly, floor)):
        quotient = ring.exact_quotient(cofactor, ring.power(divisor, exponent))
        if quotient is None:
            return None
        cofactors.append(quotient)
    remainder = ring.of_atom(remainder_atom(dividend, divisor))
    return ring.evaluate_at(cofactors, ring.subtract(dividend, remainder))


def _sign(poly: Poly) -> int:
    """1 if plainly never negative, -1 if plainly never positive, else 0."""
    lo, hi = interval(poly)
    return 1 if lo is not None and lo >= 0 else -1 if hi is not None and hi <= 0 else 0


def _best(*bounds: int | None) -> int | None:
    return max((bound for bound in bounds if bound is not None), default=None)


class _Search:
    """Finds a lower bound by replacing one atom at a time with something that bounds it."""

    def __init__(self) -> None:
        self.steps = _SEARCH_STEPS

    def least(self, poly: Poly) -> int | None:
        plain = interval(poly)[0]
        atoms = ring.factors(poly)
        compound = [atom for atom in atoms if atom.kind >= FLOOR]
        independent = not compound and len(atoms) == sum(len(monomial) for monomial, _ in poly)
        limited = [atom for atom in atoms if atom.limit is not None]
        if (independent and not limited) or self.steps <= 0:
            return plain
        self.steps -= 1
        try:
            if limited and not compound:
                found = self._within_limit(poly, limited)
                return _best(plain, self._over_symbols(poly, atoms) if found is None else found)
            if not compound:
                return _best(plain, self._over_symbols(poly, atoms))
            # Splitting into cases loses least while the other atoms are still whole, so it goes first.
            atom = max(compound, key=lambda atom: (_needs_cases(poly, atom), atom.depth))
            return _best(plain, self._without(poly, atom))
        except CheckError:  # A step went past the limits on polynomials; the plain bound still holds.
            return plain

    def _worst(self, cases: list[Poly]) -> int | None:
        bounds = []
        for case in cases:
            if (bound := self.least(case)) is None:
                return None
            bounds.append(bound)
        return min(bounds)

    def _within_limit(self, poly: Poly, limited: list[Atom]) -> int | None:
        """The innermost index goes first, since its limit may name the others."""
        atom = max(limited, key=lambda each: len(ring.limiting_atoms(each.limit or ring.ZERO)))
        cofactors = ring.by_power(poly, atom)
        if len(cofactors) != 2:
            return None
        ends = [cofactors[0], ring.evaluate_at(cofactors, atom.limit or ring.ZERO)]
        sign = _sign(cofactors[1])
        return self.least(ends[sign < 0]) if sign else self._worst(ends)

    def _over_symbols(self, poly: Poly, atoms: list[Atom]) -> int | None:
        for atom in atoms:
            cofactors = ring.by_power(poly, atom)
            if len(cofactors) != 2:
                continue
            # A polynomial that is linear in a symbol is least at one of that symbol's ends.
            rising = atom.hi is None and (slope := self.least(cofactors[1])) is not None and slope >= 0
            if atom.lo is not None and (rising or atom.hi is not None):
                ends = [atom.lo] if atom.hi is None else [atom.lo, atom.hi]
                return self._worst([ring.evaluate_at(cofactors, ring.constant(end)) for end in ends])
        for atom in atoms:
            cofactors = ring.by_power(poly, atom)
            if len(cofactors) > 2 and atom.lo is not None:
                # The symbol is at its least, or past it: counted from there, n*n - n has no negative term.
                excess = ring.intern(ring.SYMBOL, f"{atom.name}+", (), 0, None)
                beyond = ring.evaluate_at(
                    cofactors, ring.add(ring.of_atom(excess), ring.constant(atom.lo + 1))
                )
                if excess in atoms or (bound := interval(beyond)[0]) is None:
                    continue
                at_start = self.least(ring.evaluate_at(cofactors, ring.constant(atom.lo)))
                return None if at_start is None else min(at_start, bound)
        return None

    def _without(self, poly: Poly, atom: Atom) -> int | None:
        cofactors = ring.by_power(poly, atom)
        sign = _sign(cofactors[1]) if len(cofactors) == 2 else 0

        def at(value: Poly) -> Poly:
            return ring.evaluate_at(cofactors, value)

        if atom.kind in (MIN, MAX):
            cases = [at(operand) for operand in atom.operands]
            found = self._worst(cases) if _needs_cases(poly, atom) else _best(*map(self.least, cases))
        elif atom.kind == FLOOR:
            found = self._without_floor(poly, atom, cofactors, sign)
        elif atom.kind == POWER:
            found = None
        else:
            positive_divisor = _sign(atom.operands[1]) > 0
            found = (
                self.least(at(ring.subtract(atom.operands[1], ONE)))
                if sign < 0 and positive_divisor
                else None
            )
        end = atom.lo if sign > 0 else atom.hi if sign < 0 else None
        return found if end is None else _best(found, self.least(at(ring.constant(end))))

    def _without_floor(self, poly: Poly, floor: Atom, cofactors: list[Poly], sign: int) -> int | None:
        dividend, divisor = floor.operands
        step = ring.as_constant(divisor)
        if step is not None and sign:
            # step * (a // step) lies between a - step + 1 and a.
            multiple = ring.add(dividend, ring.constant(1 - step)) if sign > 0 else dividend
            bound = self.least(
                ring.add(ring.scale(cofactors[0], step), ring.multiply(cofactors[1], multiple))
            )
            return None if bound is None else -(-bound // step)
        if (rewritten := _through_remainder(poly, floor)) is not None:
            return self.least(rewritten)
        if sign < 0 and _sign(dividend) > 0 and _sign(divisor) > 0:
            return self.least(ring.evaluate_at(cofactors, dividend))
        return None


def _needs_cases(poly: Poly, atom: Atom) -> bool:
    """Whether a lower bound must hold for every operand of this min or max, rather than for any one."""
    if atom.kind not in (MIN, MAX):
        return False
    cofactors = ring.by_power(poly, atom)
    return len(cofactors) != 2 or _sign(cofactors[1]) != (-1 if atom.kind == MIN else 1)
