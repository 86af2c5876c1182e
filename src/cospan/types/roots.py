"""Whole solutions of equations between sizes that are not linear."""

from typing import Any

from cospan.support.errors import CheckError
from cospan.types import atoms
from cospan.types import polynomial as ring
from cospan.types.dims import decide_never_negative, decide_zero
from cospan.types.polynomial import FLOOR, Atom, Poly

_LARGEST_SIZE = 2**63 - 1
_MAX_RANGES = 600
_MAX_SYSTEM_DEGREE = 8
"""The greatest product of the equations' degrees that SymPy is asked about: it has no time limit."""


def whole_roots(poly: Poly, unknown: Atom) -> list[int] | None:
    """The first two values of its only symbol that make it zero, by bisection; None if it is too slow."""
    found: list[int] = []
    ranges = [(unknown.lo or 0, _LARGEST_SIZE if unknown.hi is None else unknown.hi)]
    for _ in range(_MAX_RANGES):
        if not ranges or len(found) == 2:
            return found
        lo, hi = ranges.pop()
        value = ring.constant(lo) if lo == hi else ring.of_atom(ring.intern(ring.SYMBOL, "?", (), lo, hi))
        try:
            verdict = decide_zero(atoms.rebuild(poly, {unknown: value}.get))
        except CheckError:  # A divisor is zero all through this range.
            continue
        if verdict is not False:
            # Sizes are mostly small, so split by magnitude first.
            middle = min((lo + hi) // 2, 16 * lo + 16)
            if lo == hi:
                found.append(lo)
            else:
                ranges += [(middle + 1, hi), (lo, middle)]
    return None


def only_solution(polys: list[Poly], unknowns: list[Atom]) -> dict[Atom, Poly]:
    """Values of the unknowns that make every polynomial zero, if SymPy finds exactly one whole set."""
    factors = list(dict.fromkeys(atom for poly in polys for atom in ring.factors(poly)))
    hidden = (
        inner for a in factors if a.kind >= FLOOR for part in a.operands for inner in ring.nested_atoms(part)
    )
    degrees = [max((sum(atom in unknowns for atom in m) for m, _ in poly), default=0) for poly in polys]
    degree = 1
    for each in degrees:
        degree *= max(each, 1)
    if (
        len(polys) < len(unknowns)
        or not 1 < degree <= _MAX_SYSTEM_DEGREE
        or any(a in unknowns for a in hidden)
    ):
        return {}
    import sympy

    names = {atom: sympy.Symbol(f"x{index}", positive=True) for index, atom in enumerate(factors)}
    names |= {atom: sympy.Symbol(f"u{index}") for index, atom in enumerate(unknowns)}
    system = [sympy.Add(*(c * sympy.Mul(*(names[atom] for atom in m)) for m, c in poly)) for poly in polys]
    givens = [atom for atom in factors if atom not in unknowns]

    def as_poly(expression: Any) -> Poly | None:
        generators = [names[atom] for atom in givens] or [sympy.Dummy()]
        expression = sympy.expand(expression)
        if not expression.free_symbols <= set(generators) or not expression.is_polynomial(*generators):
            return None
        terms = sympy.Poly(expression, *generators).terms()
        if not all(coefficient.is_Integer for _, coefficient in terms):
            return None
        return ring.collect(
            (tuple(sorted(atom for atom, k in zip(givens, powers) for _ in range(k))), int(c))
            for powers, c in terms
        )

    try:
        solutions = sympy.solve(system, [names[a] for a in unknowns], dict=True, cubics=False, quartics=False)
    except NotImplementedError:
        return {}
    candidates = []
    for solution in solutions:
        values = {atom: as_poly(solution.get(names[atom], names[atom])) for atom in unknowns}
        whole = {atom: value for atom, value in values.items() if value is not None}
        if len(whole) == len(unknowns) and all(_may_fit(atom, value) for atom, value in whole.items()):
            candidates.append(whole)
    return candidates[0] if len(candidates) == 1 else {}


def _may_fit(unknown: Atom, value: Poly) -> bool:
    # A root such as -n is a size only at n = 0, where it coincides with n.
    if value and decide_never_negative(ring.scale(value, -1)):
        return False
    above = decide_never_negative(ring.subtract(value, ring.constant(unknown.lo or 0)))
    below = unknown.hi is None or decide_never_negative(ring.subtract(ring.constant(unknown.hi), value))
    return above is not False and below is not False
