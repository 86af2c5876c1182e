"""Whether conditions can hold together, by Fourier-Motzkin elimination with each monomial as one unknown."""

import functools
from collections.abc import Sequence

from cospan.support.errors import CheckError
from cospan.types import polynomial as ring
from cospan.types.bounding import interval
from cospan.types.claims import Condition
from cospan.types.dims import Size, as_poly, minimum
from cospan.types.polynomial import FLOOR, MAX, MIN, ONE, Poly

_MAX_ROWS = 200
_MAX_CASES = 256
_USUAL_SIZES = (720720, 1, 0)


@functools.lru_cache(maxsize=1024)
def contradict(conditions: tuple[Condition, ...]) -> bool:
    """Whether it is proved that no sizes meet them all."""
    try:
        symbols = (dim for condition in conditions for dim in condition.symbols)
        has_limits = any(atom.limit is not None for dim in symbols for atom in ring.factors(dim.poly))
        if not has_limits and any(_hold_near(size, conditions) for size in _USUAL_SIZES):
            return False
        return _Search().refutes([ring.scale(as_poly(condition.excess), -1) for condition in conditions])
    except CheckError:  # A step went past the limits on polynomials.
        return False


def follows(condition: Condition, given: Sequence[Condition]) -> bool:
    """Whether it is proved to hold wherever the given ones do."""
    return contradict((*given, Condition.at_most(1, condition.excess)))


def only_where(truth: Size, condition: Condition) -> Condition:
    """The condition, asked only of the dims that make `truth` 1 and not 0."""
    return Condition.at_most(minimum(truth, condition.excess), 0)


def _hold_near(size: int, conditions: Sequence[Condition]) -> bool:
    values = {
        str(dim): max(dim.min or 0, size if dim.max is None else min(size, dim.max))
        for condition in conditions
        for dim in condition.symbols
    }
    try:
        return all(condition.substitute(values).decide() for condition in conditions)
    except CheckError:
        return False


class _Search:
    """Rows are polynomials that must not be negative. Each min and max is split into cases."""

    def __init__(self) -> None:
        self.cases = _MAX_CASES

    def refutes(self, rows: list[Poly]) -> bool:
        atoms = list(dict.fromkeys(atom for row in rows for atom in ring.limiting_atoms(row)))
        rows = [*rows, *(ring.subtract(a.limit, ring.of_atom(a)) for a in atoms if a.limit is not None)]
        for atom in atoms:
            if atom.kind == FLOOR and (interval(atom.operands[1])[0] or 0) > 0:
                rest = ring.subtract(atom.operands[0], ring.multiply(atom.operands[1], ring.of_atom(atom)))
                rows = [*rows, rest, ring.subtract(atom.operands[1], ring.add(rest, ONE))]
        choices = []
        for atom in atoms:
            if atom.kind in (MIN, MAX):
                sign = 1 if atom.kind == MIN else -1
                gaps = [ring.scale(ring.subtract(part, ring.of_atom(atom)), sign) for part in atom.operands]
                rows = [*rows, *gaps]
                choices.append([ring.scale(gap, -1) for gap in gaps])  # One of the gaps is 0.
        for monomial in dict.fromkeys(monomial for row in rows for monomial, _ in row if monomial):
            for end, sign in zip(interval(term := ((monomial, 1),)), (1, -1)):
                if end is not None:
                    rows = [*rows, ring.scale(ring.subtract(term, ring.constant(end)), sign)]
        return self.in_every_case(rows, choices)

    def in_every_case(self, rows: list[Poly], choices: list[list[Poly]]) -> bool:
        self.cases -= 1
        if _has_no_solution(rows):
            return True
        return bool(choices) and all(
            self.cases > 0 and self.in_every_case([*rows, row], choices[1:]) for row in choices[0]
        )


def _has_no_solution(given: list[Poly]) -> bool:
    rows = set(map(_tightened, given))
    while len(rows) <= _MAX_ROWS:
        if any((ring.as_constant(row) or 0) < 0 for row in rows):
            return True
        uses: dict[ring.Monomial, list[tuple[Poly, int]]] = {}
        for row in rows:
            for monomial, coefficient in row:
                if monomial:
                    uses.setdefault(monomial, []).append((row, coefficient))
        if not uses:
            break
        # Eliminating an unknown whose coefficients are all 1 or -1 loses no whole solution and adds none.
        chosen = uses[min(uses, key=lambda m: (max(abs(c) for _, c in uses[m]), len(uses[m]), m))]
        rows.difference_update(row for row, _ in chosen)
        rows.update(
            _tightened(ring.add(ring.scale(low, -b), ring.scale(high, a)))
            for low, a in chosen
            for high, b in chosen
            if a > 0 > b
        )
    return False


def _tightened(row: Poly) -> Poly:
    common = ring.content(row) or 1
    return tuple((monomial, c // common) for monomial, c in row if c // common)
