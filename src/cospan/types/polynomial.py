"""Exact integer polynomials over atoms: the data under a dim, and its ring operations."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from cospan.support.errors import CheckError

MAX_TERMS = 256
MAX_DEGREE = 32
MAX_NESTING = 24
MAX_WEIGHT = 4096
MAX_BITS = 1024
MAX_POWER_BITS = 8192

SYMBOL, RAGGED, TOTAL, FLOOR, MOD, MIN, MAX, POWER = range(8)
"""The kinds of atom. A normal form has no MOD: `a % c` is `a - c*(a // c)`, recognised when it is read."""

Monomial = tuple["Atom", ...]
"""Atoms in order; a power repeats its atom."""

Poly = tuple[tuple[Monomial, int], ...]
"""Terms in order, highest degree first, with no zero coefficient."""

Interval = tuple[int | None, int | None]
"""The least and the greatest value; None is no bound."""

ZERO: Poly = ()
ONE: Poly = (((), 1),)


class Atom:
    """A factor that the ring operations cannot look into. Interned, so equal atoms are one object."""

    __slots__ = (
        "__weakref__",
        "depth",
        "hi",
        "key",
        "kind",
        "limit",
        "lo",
        "name",
        "operands",
        "ragged",
        "weight",
    )

    def __init__(
        self,
        kind: int,
        name: str,
        operands: tuple[Poly, ...],
        lo: int | None,
        hi: int | None,
        limit: Poly | None,
    ):
        self.limit = limit
        """What a symbol that is bound at run time, such as a loop's index, never exceeds."""
        self.kind, self.name, self.operands, self.lo, self.hi = kind, name, operands, lo, hi
        inner = [atom for operand in operands for atom in factors(operand)]
        self.depth: int = 1 + max(atom.depth for atom in inner) if inner else 0
        self.weight: int = 1 + sum(map(weight, operands))
        self.ragged: bool = kind == RAGGED or (kind != TOTAL and any(atom.ragged for atom in inner))
        if self.depth > MAX_NESTING:
            raise too_large(f"nests //, %, min and max more than {MAX_NESTING} deep")
        if self.weight > MAX_WEIGHT:
            raise too_large(f"has more than {MAX_WEIGHT} parts")
        declared = () if operands else (lo, -1 if hi is None else hi)
        parts = operands if limit is None else (limit,)
        self.key: tuple[Any, ...] = (kind, name, declared, tuple(map(sort_key, parts)))

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (self.kind, self.name, self.operands, self.lo, self.hi, self.limit)


_atoms: weakref.WeakValueDictionary[tuple[Any, ...], Atom] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def intern(
    kind: int,
    name: str,
    operands: tuple[Poly, ...],
    lo: int | None,
    hi: int | None,
    limit: Poly | None = None,
) -> Atom:
    """The one atom with these parts. The bounds of a compound atom follow from its operands."""
    identity = (kind, operands) if operands else (kind, name, lo, hi, limit)
    with _interning:
        atom = _atoms.get(identity)
        if atom is None:
            atom = _atoms[identity] = Atom(kind, name, operands, lo, hi, limit)
        return atom


def too_large(how: str) -> CheckError:
    return CheckError(f"a dim is too complex: it {how}")


def constant(value: int) -> Poly:
    return (((), value),) if value else ZERO


def of_atom(atom: Atom) -> Poly:
    return (((atom,), 1),)


def as_atom(poly: Poly) -> Atom | None:
    """The atom, when the polynomial is nothing else."""
    if len(poly) == 1 and poly[0][1] == 1 and len(poly[0][0]) == 1:
        return poly[0][0][0]
    return None


def as_constant(poly: Poly) -> int | None:
    if not poly:
        return 0
    return None if poly[0][0] else poly[0][1]


def constant_term(poly: Poly) -> int:
    return poly[-1][1] if poly and not poly[-1][0] else 0


def content(poly: Poly) -> int:
    """The greatest common divisor of the coefficients, the constant term aside."""
    return math.gcd(*(coefficient for monomial, coefficient in poly if monomial))


def factors(poly: Poly) -> list[Atom]:
    """The distinct atoms that the terms are made of."""
    return list(dict.fromkeys(atom for monomial, _ in poly for atom in monomial))


def nested_atoms(poly: Poly) -> Iterator[Atom]:
    """The atoms at every depth, outer ones first. A total over rows is not opened."""
    for atom in factors(poly):
        yield atom
        if atom.kind != TOTAL:
            for operand in atom.operands:
                yield from nested_atoms(operand)


def is_ragged(poly: Poly) -> bool:
    return any(atom.ragged for monomial, _ in poly for atom in monomial)


def weight(poly: Poly) -> int:
    """How many parts it has when written out."""
    return sum(1 + sum(atom.weight for atom in monomial) for monomial, _ in poly)


def sort_key(poly: Poly) -> tuple[Any, ...]:
    """Plain data that orders and identifies polynomials; constants come last."""
    terms = tuple((tuple(atom.key for atom in monomial), coefficient) for monomial, coefficient in poly)
    return as_constant(poly) is not None, terms


def collect(terms: Iterable[tuple[Monomial, int]]) -> Poly:
    """The sum of the terms, in normal form."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > MAX_TERMS:
        raise too_large(f"has more than {MAX_TERMS} terms")
    kept.sort(key=lambda term: (-len(term[0]), term[0]))
    return tuple(kept)


def add(left: Poly, right: Poly) -> Poly:
    return collect(left + right) if left and right else left or right


def scale(poly: Poly, factor: int) -> Poly:
    if factor == 1:
        return poly
    return _within_bits(tuple((monomial, c * factor) for monomial, c in poly)) if factor else ZERO


def subtract(left: Poly, right: Poly) -> Poly:
    return add(left, scale(right, -1))


def multiply(left: Poly, right: Poly) -> Poly:
    if not left or not right:
        return ZERO
    if not left[0][0]:
        return scale(right, left[0][1])
    if not right[0][0]:
        return scale(left, right[0][1])
    if len(left[0][0]) + len(right[0][0]) > MAX_DEGREE:
        raise too_large(f"has a degree above {MAX_DEGREE}")
    return _within_bits(collect((tuple(sorted(m + n)), c * d) for m, c in left for n, d in right))


def power(poly: Poly, exponent: int) -> Poly:
    result = ONE
    for _ in range(exponent):
        result = multiply(result, poly)
    return result


def _within_bits(poly: Poly) -> Poly:
    if any(coefficient.bit_length() > MAX_BITS for _, coefficient in poly):
        raise too_large(f"has a coefficient of more than {MAX_BITS} bits")
    return poly


def by_power(poly: Poly, atom: Atom) -> list[Poly]:
    """The cofactors of the atom's powers: `poly` is the sum of `result[k] * atom**k`."""
    groups: list[list[tuple[Monomial, int]]] = [[]]
    for monomial, coefficient in poly:
        exponent = monomial.count(atom)
        groups.extend([] for _ in range(exponent + 1 - len(groups)))
        groups[exponent].append((tuple(other for other in monomial if other is not atom), coefficient))
    return [collect(group) for group in groups]


def evaluate_at(cofactors: list[Poly], value: Poly) -> Poly:
    """The sum of `cofactors[k] * value**k`."""
    result = ZERO
    for cofactor in reversed(cofactors):
        result = add(multiply(result, value), cofactor)
    return result


def divide(dividend: Poly, divisor: Poly) -> tuple[Poly, Poly]:
    """Quotient and remainder of long division by a polynomial that is not zero."""
    leading, unit = divisor[0]
    quotient: list[tuple[Monomial, int]] = []
    remainder: list[tuple[Monomial, int]] = []
    while dividend:
        if len(quotient) + len(remainder) > MAX_TERMS:
            raise too_large(f"has more than {MAX_TERMS} terms")
        monomial, coefficient = dividend[0]
        rest = _without(monomial, leading)
        if rest is None or coefficient % unit:
            remainder.append(dividend[0])
            dividend = dividend[1:]
        else:
            quotient.append((rest, coefficient // unit))
            dividend = subtract(dividend, multiply((quotient[-1],), divisor))
    return collect(quotient), collect(remainder)


def exact_quotient(dividend: Poly, divisor: Poly) -> Poly | None:
    if not divisor:
        return None
    quotient, remainder = divide(dividend, divisor)
    return None if remainder else quotient


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def limiting_atoms(poly: Poly) -> list[Atom]:
    """The atoms at any depth, with those in the limits of its symbols."""
    found = list(dict.fromkeys(nested_atoms(poly)))
    for atom in found:
        found += [each for each in dict.fromkeys(nested_atoms(atom.limit or ZERO)) if each not in found]
    return found
