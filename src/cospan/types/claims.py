"""Claims about sizes: proved (True), refuted (False) or unknown (None), and conditions for the unknown."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from cospan.types import atoms
from cospan.types import polynomial as ring
from cospan.types.bounding import never_negative
from cospan.types.dims import (
    Dim,
    Size,
    as_poly,
    as_size,
    decide_never_negative,
    decide_zero,
    substitute,
    symbols,
)
from cospan.types.polynomial import FLOOR, MAX, MIN, Atom, Poly
from cospan.types.printing import operand

_MAX_RESIDUES = 256
_MAX_ASSUMPTIONS_TRIED = 200


def decide_equal(a: Size, b: Size) -> bool | None:
    if a is b:
        return True
    if type(a) is int and type(b) is int:
        return a == b
    left, right = as_poly(a), as_poly(b)
    return True if left == right else decide_zero(ring.subtract(left, right))


def decide_at_most(a: Size, b: Size) -> bool | None:
    if type(a) is int and type(b) is int:
        return a <= b
    return decide_never_negative(ring.subtract(as_poly(b), as_poly(a)))


def decide_divides(d: Size, a: Size) -> bool | None:
    """Whether `a` is a whole multiple of `d`. Zero is a multiple of everything, and the only one of zero."""
    if type(d) is int and type(a) is int:
        return a % d == 0 if d else a == 0
    divisor, dividend = as_poly(d), as_poly(a)
    if not divisor:
        return decide_zero(dividend)
    if ring.exact_quotient(dividend, divisor) is not None:
        return True
    step = ring.as_constant(divisor)
    if step is not None and (verdict := _decide_by_residues(abs(step), dividend)) is not None:
        return verdict
    verdict = decide_zero(atoms.modulo(dividend, divisor))
    # The remainder says nothing about the sizes at which the divisor is 0.
    return verdict if decide_zero(divisor) is False else None


def _decide_by_residues(step: int, poly: Poly) -> bool | None:
    factors = ring.factors(poly)
    if step ** len(factors) > _MAX_RESIDUES:
        return None
    outcomes = set()
    for residues in itertools.product(range(step), repeat=len(factors)):
        values = dict(zip(factors, residues))
        outcomes.add(
            sum(c * math.prod(values[atom] for atom in monomial) for monomial, c in poly) % step == 0
        )
    return outcomes.pop() if len(outcomes) == 1 else None


@dataclass(frozen=True, eq=False)
class Condition:
    """`left <= right`, or `left` divides `right`: a claim that is tested when a program is entered."""

    kind: Literal["at_most", "divides"]
    left: Size
    right: Size

    @staticmethod
    def at_most(a: Size, b: Size) -> Condition:
        slack = ring.subtract(as_poly(b), as_poly(a))
        if ring.as_constant(slack) is not None:
            return Condition("at_most", a, b)
        common = ring.content(slack)
        slack = tuple((monomial, c // common) for monomial, c in slack if c // common)
        left = tuple((monomial, -c) for monomial, c in slack if c < 0)
        return Condition("at_most", as_size(left), as_size(ring.add(slack, left)))

    @staticmethod
    def divides(d: Size, a: Size) -> Condition:
        if isinstance(d, Dim) or not isinstance(a, Dim) or d == 0:
            return Condition("divides", d, a)
        common = math.gcd(d, *(coefficient for _, coefficient in a.poly))
        return Condition(
            "divides", abs(int(d)) // common, as_size(ring.divide(a.poly, ring.constant(common))[0])
        )

    def decide(self) -> bool | None:
        return (decide_at_most if self.kind == "at_most" else decide_divides)(self.left, self.right)

    def substitute(self, sizes: Mapping[str, Size]) -> Condition:
        left, right = substitute(self.left, sizes), substitute(self.right, sizes)
        if type(left) is int and type(right) is int:
            return Condition(self.kind, left, right)
        return (Condition.at_most if self.kind == "at_most" else Condition.divides)(left, right)

    @property
    def symbols(self) -> frozenset[Dim]:
        return symbols(self.left) | symbols(self.right)

    @property
    def excess(self) -> Size:
        """A size that is positive just where the condition fails. It never divides by 0."""
        left, right = (without_zero_divisors(as_poly(side)) for side in (self.left, self.right))
        if self.kind == "at_most":
            return as_size(ring.subtract(left, right))
        divisor, dividend = (atoms.extremum(MAX, (side, ring.scale(side, -1))) for side in (left, right))
        if decide_zero(left) is False:
            return as_size(atoms.modulo(right, divisor))
        rest = atoms.modulo(right, atoms.extremum(MAX, (divisor, ring.ONE)))
        of_zero = atoms.extremum(MIN, (dividend, ring.subtract(ring.ONE, divisor)))
        return as_size(atoms.extremum(MAX, (rest, of_zero)))

    def implies(self, other: Condition) -> bool:
        """Whether `other` provably holds wherever this does."""
        if self.kind != other.kind:
            return False
        if self.kind == "at_most":
            return never_negative(ring.subtract(other._slack(), self._slack()))
        return bool(decide_divides(other.left, self.left) and decide_divides(self.right, other.right))

    def _slack(self) -> Poly:
        return ring.subtract(as_poly(self.right), as_poly(self.left))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Condition):
            return NotImplemented
        mine, theirs = ((c.kind, as_poly(c.left), as_poly(c.right)) for c in (self, other))
        return mine == theirs

    def __hash__(self) -> int:
        return hash((self.kind, self.left, self.right))

    def __repr__(self) -> str:
        if self.kind == "divides":
            return f"{operand(as_poly(self.right))} % {operand(as_poly(self.left))} == 0"
        if isinstance(self.right, Dim) and not isinstance(self.left, Dim):
            return f"{self.right} >= {self.left}"
        return f"{self.left} <= {self.right}"


def without_zero_divisors(poly: Poly) -> Poly:
    """A divisor that may be 0 has a condition of its own that makes it positive, so it can be clamped."""

    def clamped(atom: Atom) -> Poly | None:
        if atom.kind != FLOOR or decide_zero(atom.operands[1]) is False:
            return None
        dividend, divisor = map(without_zero_divisors, atom.operands)
        return atoms.floor_divide(dividend, atoms.extremum(MAX, (divisor, ring.ONE)))

    return atoms.rebuild(poly, clamped)


def simplify_conditions(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """The conditions in order, without repeats, proved ones, and those that one other implies."""
    kept: dict[Condition, frozenset[Dim]] = {}
    for condition in dict.fromkeys(part for each in conditions for part in _plainer(each)):
        names = condition.symbols
        related = [other for other, theirs in kept.items() if names & theirs]
        if condition.decide() or any(other.implies(condition) for other in related):
            continue
        for other in related:
            if condition.implies(other):
                del kept[other]
        kept[condition] = names
    if len(kept) < 2:
        return tuple(kept)
    floors = dict(filter(None, map(_as_floor, kept)))
    return tuple(c for c in kept if not floors or _as_floor(c) or not c.substitute(floors).decide())


def _plainer(condition: Condition) -> Iterator[Condition]:
    """`min(a, b) >= 1` as one condition for each, and `n // 2 >= 1` as `n >= 2`."""
    least, atom = condition.left, ring.as_atom(as_poly(condition.right))
    if condition.kind == "at_most" and (exact := _without_floor(condition)) is not None:
        yield exact
    elif condition.kind == "at_most" and (only := _only_candidate(condition)) is not None:
        yield from _plainer(only)
    elif condition.kind != "at_most" or atom is None or type(least) is not int:
        yield condition
    elif atom.kind == MIN:
        for part in atom.operands:
            yield from _plainer(Condition.at_most(least, as_size(part)))
    elif atom.kind == FLOOR and (divisor := ring.as_constant(atom.operands[1]) or 0) > 0:
        yield from _plainer(Condition.at_most(least * divisor, as_size(atom.operands[0])))
    else:
        yield condition


def _only_candidate(condition: Condition) -> Condition | None:
    """`min(n - 4, 1) <= 0` as `n <= 4`."""
    atom, most = ring.as_atom(as_poly(condition.left)), condition.right
    if atom is None or atom.kind != MIN:
        return None
    possible = [part for part in map(as_size, atom.operands) if decide_at_most(part, most) is not False]
    return Condition.at_most(possible[0], most) if len(possible) == 1 else None


def _without_floor(condition: Condition) -> Condition | None:
    """`n // 2 + 1 <= n` as `n >= 1`: a bound on one dim that also stands in a division."""
    slack = condition._slack()
    factors = ring.factors(slack)
    if len(factors) != 2 or len(condition.symbols) != 1 or (floor := max(factors)).kind != FLOOR:
        return None
    (rest, *slopes), (dividend, divisor) = ring.by_power(slack, floor), floor.operands
    if (step := ring.as_constant(divisor)) is None or slopes not in ([ring.ONE], [ring.constant(-1)]):
        return None
    if slopes == [ring.ONE]:
        return Condition.at_most(-step * as_size(rest), as_size(dividend))
    return Condition.at_most(as_size(dividend), step * as_size(rest) + step - 1)


def _as_floor(condition: Condition) -> tuple[str, Size] | None:
    """For a condition such as `n >= 3`: the name, and the symbol with that bound."""
    least, symbol = condition.left, condition.right
    if condition.kind != "at_most" or type(least) is not int or type(symbol) is not Dim:
        return None
    if not (symbol.name or "").isidentifier() or not 0 < least <= (symbol.max or 2**62):
        return None
    return str(symbol), Dim(str(symbol), least, symbol.max)


def equal_under(a: Size, b: Size) -> tuple[Size, tuple[Condition, ...]] | None:
    """The simpler of two sizes that differ only by a min, a max or a rounding, and when they are equal."""
    left, right = as_poly(a), as_poly(b)
    simpler = b if ring.weight(right) < ring.weight(left) else a
    pending: deque[tuple[Poly, tuple[Condition, ...]]] = deque([(ring.subtract(left, right), ())])
    for _ in range(_MAX_ASSUMPTIONS_TRIED):
        if not pending:
            break
        difference, assumed = pending.popleft()
        verdict = decide_zero(difference)
        if verdict:
            return simpler, simplify_conditions(assumed)
        if verdict is None and len(pending) < _MAX_ASSUMPTIONS_TRIED:
            for rest, conditions in _assumptions(difference):
                if all(condition.decide() is not False for condition in conditions):
                    pending.append((rest, assumed + conditions))
    return None


def _assumptions(difference: Poly) -> Iterator[tuple[Poly, tuple[Condition, ...]]]:
    """Each way to remove an atom: what must be zero then, and what was assumed."""
    for atom in dict.fromkeys(ring.nested_atoms(difference)):
        if atom.kind in (MIN, MAX):
            for chosen in atom.operands:
                pairs = [(chosen, other) if atom.kind == MIN else (other, chosen) for other in atom.operands]
                conditions = tuple(Condition.at_most(as_size(x), as_size(y)) for x, y in pairs if x != y)
                divisors = [
                    floor.operands[1] for floor in ring.nested_atoms(difference) if floor.kind == FLOOR
                ]
                if all(atoms.rebuild(divisor, {atom: chosen}.get) for divisor in reversed(divisors)):
                    yield atoms.rebuild(difference, {atom: chosen}.get), conditions
        elif atom.kind == FLOOR and atom in ring.factors(difference):
            dividend, divisor = map(as_size, atom.operands)
            yield _without_rounding(difference, atom), (Condition.divides(divisor, dividend),)
            offset = dict(atom.operands[0]).get((), 0)
            if offset and isinstance(divisor, int):  # (n + 1) // 2 is n // 2 where n is even.
                shifted = as_poly((dividend - offset) // divisor + offset // divisor)
                whole = Condition.divides(divisor, dividend - offset)
                yield atoms.rebuild(difference, {atom: shifted}.get), (whole,)


def _without_rounding(difference: Poly, floor: Atom) -> Poly:
    """A multiple of the difference in which the floor division is taken as exact."""
    dividend, divisor = floor.operands
    cofactors = ring.by_power(difference, floor)
    cleared = [ring.multiply(c, ring.power(divisor, len(cofactors) - 1 - k)) for k, c in enumerate(cofactors)]
    return ring.evaluate_at(cleared, dividend)
