"""Finding declared dims from the sizes of actual arguments."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cospan.support.errors import CheckError
from cospan.types import atoms
from cospan.types import polynomial as ring
from cospan.types.claims import Condition, decide_equal, equal_under, simplify_conditions
from cospan.types.dims import (
    Dim,
    Size,
    as_poly,
    as_size,
    decide_never_negative,
    decide_zero,
    is_ragged,
    substitute,
    symbols,
)
from cospan.types.polynomial import FLOOR, TOTAL, Atom, Poly

Equation = tuple[Size, Size]
"""A declared size, and the actual size that it must equal."""


def solve(equations: Sequence[Equation]) -> tuple[dict[str, Size], list[Condition]]:
    """The declared symbols that the equations determine, and the conditions under which they hold.

    The actual sides are in a namespace of their own, even where names coincide. Symbols that stay
    undetermined are absent from the result. An equation that is refuted or unproved is a CheckError.
    """
    solver = _Solver()
    pending = solver.settle_all(equations, rounding=False)
    while pending:
        known = len(solver.values)
        pending = solver.settle_all(pending, rounding=False)
        if pending and len(solver.values) == known:
            pending = solver.settle_all(pending, rounding=True)
        if pending and len(solver.values) == known and not solver.settle_together(pending):
            break
    return solver.values, list(simplify_conditions(solver.conditions)) if solver.conditions else []


class Reading(NamedTuple):
    """How code that is written for all sizes finds its dims, by name. One that no formula gives is absent."""

    axes: dict[str, tuple[int, int]]
    """The shape and axis to read, for a dim that is a whole axis and a length that a formula needs."""
    formulas: dict[str, Size]
    """The other dims, from those."""


def read_dims(shapes: Sequence[Sequence[Size]]) -> Reading:
    """Solves for the dims of declared shapes ahead of any call, from the fewest axes that give them."""
    places = [(size, (port, k)) for port, shape in enumerate(shapes) for k, size in enumerate(shape)]
    axes: dict[str, tuple[int, int]] = {}
    equations: list[Equation] = []
    for size, place in places:
        if isinstance(size, Dim) and size.name and size.name not in axes:
            axes[size.name] = place
            equations.append((size, size))
    taken = {str(symbol) for size, _ in places for symbol in symbols(size)}
    lengths = (name for k in itertools.count(1) if (name := f"length{k if k > 1 else ''}") not in taken)
    values: dict[str, Size] = {}
    for size, place in places:
        if all(str(symbol) in values or str(symbol) in axes for symbol in symbols(size)):
            continue
        length = Dim(next(lengths))
        with suppress(CheckError):
            values = solve([*equations, (size, length)])[0]
            equations.append((size, length))
            axes[str(length)] = place
    return Reading(axes, {name: values[name] for name in sorted(values.keys() - axes.keys())})


class _Residue(NamedTuple):
    """A polynomial that must be zero, and the equations that it came from."""

    poly: Poly
    sources: tuple[Equation, ...]


class _Solver:
    def __init__(self) -> None:
        self.values: dict[str, Size] = {}
        self.conditions: list[Condition] = []
        self.sources: dict[str, tuple[Equation, ...]] = {}
        self.unknowns: dict[Atom, Dim] = {}
        """The declared symbol behind each stand-in; stand-ins keep the two namespaces apart."""

    def settle_all(self, equations: Sequence[Equation], *, rounding: bool) -> list[Equation]:
        return [equation for equation in equations if not self.settle(equation, rounding)]

    def settle(self, equation: Equation, rounding: bool) -> bool:
        """Uses or verifies one equation. False when it has to wait for others."""
        declared, actual = equation
        if not isinstance(declared, Dim):
            self.verify(equation, declared)
        elif declared.name in self.values:
            self.verify(equation, self.values[declared.name])
        elif declared.name and declared.name.isidentifier():
            self.assign(declared, actual, (equation,))
        elif all(self.is_known(symbol) for symbol in symbols(declared)):
            self.verify(equation, substitute(declared, self.values))
        elif not rounding and not all(str(symbol).isidentifier() for symbol in symbols(declared)):
            return False  # A total waits for its ragged dim, which another argument may give.
        else:
            residue = self.residue(equation)
            if not self.unknowns_in(residue.poly):
                self.verify(equation, as_size(ring.add(residue.poly, as_poly(actual))))
            elif decide_zero(residue.poly) is False and not self.is_linear(residue.poly):
                raise self.impossible(residue.sources)
            else:
                return self.solve_linear(residue, rounding)
        return True

    def is_known(self, symbol: Dim) -> bool:
        atom = symbol.poly[0][0][0]
        if atom.name in self.values:
            return True
        return atom.kind == TOTAL and all(map(self.is_known, symbols(as_size(atom.operands[0]))))

    def residue(self, equation: Equation) -> _Residue:
        def replace(atom: Atom) -> Poly | None:
            symbol = as_size(ring.of_atom(atom))
            if not atom.name or not isinstance(symbol, Dim):
                return None
            if self.is_known(symbol):
                return as_poly(substitute(symbol, self.values))
            stand_in = ring.intern(ring.SYMBOL, f"?{atom.name}", (), atom.lo or 0, atom.hi)
            self.unknowns[stand_in] = symbol
            return ring.of_atom(stand_in)

        declared, actual = map(as_poly, equation)
        return _Residue(ring.subtract(atoms.rebuild(declared, replace), actual), (equation,))

    def unknowns_in(self, poly: Poly) -> list[Atom]:
        return [atom for atom in dict.fromkeys(ring.nested_atoms(poly)) if atom in self.unknowns]

    def is_linear(self, poly: Poly) -> bool:
        unknowns = self.unknowns_in(poly)
        return len(unknowns) == 1 and _slope(poly, unknowns[0]) is not None

    def solve_linear(self, residue: _Residue, rounding: bool) -> bool:
        if not self.is_linear(residue.poly):
            return False
        (unknown,) = self.unknowns_in(residue.poly)
        offset, slope = ring.by_power(residue.poly, unknown)
        target = ring.scale(offset, -1)
        value = ring.exact_quotient(target, slope)
        if value is None:
            if not rounding:
                return False
            if ring.is_ragged(residue.poly):
                raise CheckError(f"{_facts(residue.sources)}, but division has no meaning for a ragged dim")
            if slope[0][1] < 0:
                slope, target = ring.scale(slope, -1), offset
            divisor = as_size(slope)
            needs = [Condition.divides(divisor, as_size(target)), Condition.at_most(1, divisor)]
            if any(condition.decide() is False for condition in needs):
                raise self.impossible(residue.sources)
            self.conditions += needs
            value = atoms.floor_divide(target, slope)
        self.assign(self.unknowns[unknown], as_size(value), residue.sources)
        return True

    def settle_together(self, equations: Sequence[Equation]) -> bool:
        """Finds one more unknown from equations that do not give one singly and linearly."""
        residues = [self.residue(equation) for equation in equations]
        derived = [*residues, *self.eliminations(residues)]
        for residue in derived:
            if decide_zero(residue.poly) is False:
                raise self.impossible(residue.sources)
            if self.solve_linear(residue, rounding=True):
                return True
        for residue in derived:
            unknowns = self.unknowns_in(residue.poly)
            if len(unknowns) == 1 and all(
                a in unknowns or not a.name for a in ring.nested_atoms(residue.poly)
            ):
                found = whole_roots(residue.poly, unknowns[0])
                if found == []:
                    raise self.impossible(residue.sources)
                if found is not None and len(found) == 1:
                    self.assign(self.unknowns[unknowns[0]], found[0], residue.sources)
                    return True
        unknowns = list(
            dict.fromkeys(atom for residue in residues for atom in self.unknowns_in(residue.poly))
        )
        solution = only_solution([residue.poly for residue in residues], unknowns)
        for unknown, value in solution.items():
            self.assign(self.unknowns[unknown], as_size(value), tuple(equations))
        return bool(solution)

    def eliminations(self, residues: list[_Residue]) -> Iterator[_Residue]:
        """Consequences of the equations with fewer unknowns, by Gaussian elimination over the integers."""
        rows = list(residues)
        while rows:
            pivots = (
                (row, unknown, step)
                for row in rows
                for unknown in self.unknowns_in(row.poly)
                if (slope := _slope(row.poly, unknown)) and (step := ring.as_constant(slope))
            )
            if (found := next(pivots, None)) is None:
                return
            pivot, unknown, step = found
            rows = [row for row in rows if row is not pivot]
            for index, row in enumerate(rows):
                if slope := _slope(row.poly, unknown):
                    poly = ring.subtract(ring.scale(row.poly, step), ring.multiply(slope, pivot.poly))
                    rows[index] = _Residue(poly, pivot.sources + row.sources)
                    yield rows[index]

    def assign(self, symbol: Dim, value: Size, sources: tuple[Equation, ...]) -> None:
        atom = symbol.poly[0][0][0]
        self.values[atom.name], self.sources[atom.name] = value, sources
        lo, hi = atom.lo or 0, atom.hi
        if type(value) is int and lo <= value and (hi is None or value <= hi):
            return
        # An actual size is never negative, whether or not its bounds show it.
        limits = (
            []
            if lo == 0 and value is sources[0][1] and isinstance(value, Dim)
            else [(lo, value, "least", lo)]
        )
        for left, right, side, limit in [*limits, *([] if hi is None else [(value, hi, "most", hi)])]:
            condition = Condition.at_most(left, right)
            verdict = condition.decide()
            if verdict is False:
                raise CheckError(f"{self.derivation(atom.name)}, but {symbol} must be at {side} {limit}")
            if verdict is None:
                self.conditions.append(condition)

    def verify(self, equation: Equation, value: Size) -> None:
        declared, actual = equation
        verdict = decide_equal(value, actual)
        if verdict:
            return
        if verdict is None and (bridge := equal_under(value, actual)) is not None:
            self.conditions += bridge[1]
            return
        doubt = "" if verdict is False else f", and {value} is not known to equal {actual}"
        if not isinstance(declared, Dim):
            raise CheckError(f"a size must be {declared}, but is {actual}{doubt}")
        names = sorted(str(symbol) for symbol in symbols(declared) if symbol.name in self.values)
        steps = [" and ".join(map(self.derivation, names))] if names else []
        if declared.name not in self.values:
            steps.append(f"{declared} is {value}")
        if is_ragged(value) and is_ragged(actual):
            doubt = ": their rows may differ in length"
        raise CheckError(f"{', so '.join(steps)}, but {declared} is {actual}{doubt}")

    def derivation(self, name: str) -> str:
        sources, outcome = self.sources[name], f"{name} is {self.values[name]}"
        return outcome if _facts(sources) == outcome else f"{_facts(sources)}, so {outcome}"

    def impossible(self, sources: tuple[Equation, ...]) -> CheckError:
        names = sorted({str(symbol) for declared, _ in sources for symbol in symbols(declared)})
        given = "".join(f"{name} is {self.values[name]} and " for name in names if name in self.values)
        free = " and ".join(name for name in names if name not in self.values)
        return CheckError(f"{given}{_facts(sources)}, which no whole {free} within bounds gives")


def _facts(equations: tuple[Equation, ...]) -> str:
    return " and ".join(dict.fromkeys(f"{declared} is {actual}" for declared, actual in equations))


def _slope(poly: Poly, unknown: Atom) -> Poly | None:
    """The cofactor of the unknown, when it occurs in the first power and inside no other atom."""
    cofactors = ring.by_power(poly, unknown)
    if len(cofactors) != 2 or any(unknown in ring.nested_atoms(cofactor) for cofactor in cofactors):
        return None
    return cofactors[1]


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
