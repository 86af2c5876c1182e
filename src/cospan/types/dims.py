"""Sizes: Python ints, and dims, which are exact integer expressions in named symbols."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NotImplementedType
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from cospan.support.errors import CheckError, Undecidable
from cospan.types import atoms, bounding
from cospan.types import polynomial as ring
from cospan.types.polynomial import (
    FLOOR,
    MAX,
    MIN,
    MOD,
    ONE,
    POWER,
    RAGGED,
    SYMBOL,
    TOTAL,
    Atom,
    Interval,
    Poly,
)
from cospan.types.printing import operand, show

T = TypeVar("T")

MAX_NAME = 200


def _binary(combine: Callable[[Poly, Poly], Poly], *, reflected: bool = False) -> Callable[[Dim, Size], Size]:
    def method(self: Dim, other: Size) -> Size:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        left, right = self.poly, as_poly(other)
        return as_size(combine(right, left) if reflected else combine(left, right))

    return method


def _ordering(sign: str) -> Callable[[Dim, Size], bool]:
    def method(self: Dim, other: Size) -> bool:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        slack = ring.scale(ring.subtract(as_poly(other), self.poly), 1 if "<" in sign else -1)
        verdict = decide_never_negative(slack if "=" in sign else ring.subtract(slack, ONE))
        if verdict is None:
            raise _undecidable(f"{self} {sign} {other}", self, other)
        return verdict

    return method


def _summing(combine: Callable[[Poly, Poly], Poly]) -> Callable[[Poly, Poly], Poly]:
    def checked(left: Poly, right: Poly) -> Poly:
        if ring.is_ragged(left) and ring.is_ragged(right):
            ours, theirs = ({a for a in ring.nested_atoms(p) if a.kind == RAGGED} for p in (left, right))
            if not (ours <= theirs or theirs <= ours):
                raise CheckError(
                    f"the sum of two different ragged dims, {show(left)} and {show(right)}, "
                    "has no meaning outside a concatenation"
                )
        return combine(left, right)

    return checked


def _dividing(combine: Callable[[Poly, Poly], Poly], what: str) -> Callable[[Poly, Poly], Poly]:
    def checked(left: Poly, right: Poly) -> Poly:
        if ring.is_ragged(left) or ring.is_ragged(right):
            raise CheckError(f"{what} has no meaning for a ragged dim: {show(left)} by {show(right)}")
        return combine(left, right)

    return checked


def _power(base: Poly, exponent: Poly) -> Poly:
    if not bounding.never_negative(exponent):
        raise CheckError(f"({show(base)})**{operand(exponent)} is not an integer")
    return atoms.power(base, exponent)


class Dim:
    """A size that is not known yet: `Dim("n", min=1)`, or arithmetic on such symbols and ints.

    Dims are equal when their normal forms are. An ordering is decided from the symbols' bounds, and
    raises `Undecidable` when it depends on their values. A result that is constant is a plain int.

    >>> n = Dim("n", max=100)
    >>> (2*n + 1) // 2, n + 1 - n, n < 200
    (n, 1, True)
    """

    __slots__ = ("_hash", "name", "poly")
    _KIND = SYMBOL

    # Makes a NumPy integer on the left defer to us, where it would build an array of objects.
    __array_priority__ = 100.0

    poly: Poly
    name: str | None
    """The name of a bare symbol; None for any other expression."""
    _hash: int | None

    def __init__(self, name: str, min: int = 0, max: int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier() or len(name) > MAX_NAME:
            raise CheckError(
                f"a dim's name is an identifier of at most {MAX_NAME} characters, not {name!r:.220}"
            )
        if not _is_count(min) or not (max is None or (_is_count(max) and min <= max)):
            raise CheckError(f"the bounds of {name} must be integers with 0 <= min <= max: {min!r}, {max!r}")
        self._fill(
            ring.of_atom(ring.intern(self._KIND, name, (), int(min), None if max is None else int(max)))
        )

    def _fill(self, poly: Poly) -> None:
        atom = ring.as_atom(poly)
        object.__setattr__(self, "poly", poly)
        object.__setattr__(self, "name", atom.name if atom and atom.name else None)
        object.__setattr__(self, "_hash", None)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a dim cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return as_size, (self.poly,)

    @property
    def min(self) -> int | None:
        """The least value: a symbol's declared one, and for an expression what follows from those."""
        return bounding.least(self.poly)

    @property
    def max(self) -> int | None:
        """The greatest value, or None when there is no bound."""
        return bounding.greatest(self.poly)

    def __repr__(self) -> str:
        return self.name or show(self.poly)

    def __hash__(self) -> int:
        value = self._hash
        if value is None:
            value = hash(ring.sort_key(self.poly))
            object.__setattr__(self, "_hash", value)
        return value

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self.poly == other.poly
        return False if isinstance(other, _OPERANDS) else NotImplemented

    def __bool__(self) -> bool:
        zero = decide_zero(self.poly)
        if zero is None:
            raise _undecidable(f"{self} != 0", self)
        return not zero

    def __int__(self) -> int:
        raise Undecidable(f"int({self}) is not known until the program runs; keep it as a dim")

    def __neg__(self) -> Size:
        return as_size(ring.scale(self.poly, -1))

    def __pos__(self) -> Dim:
        return self

    __pow__ = _binary(_power)
    __rpow__ = _binary(_power, reflected=True)
    __add__ = __radd__ = _binary(_summing(ring.add))
    __sub__ = _binary(_summing(ring.subtract))
    __rsub__ = _binary(_summing(ring.subtract), reflected=True)
    __mul__ = __rmul__ = _binary(ring.multiply)
    __floordiv__ = _binary(_dividing(atoms.floor_divide, "division"))
    __rfloordiv__ = _binary(_dividing(atoms.floor_divide, "division"), reflected=True)
    __mod__ = _binary(_dividing(atoms.modulo, "modulo"))
    __rmod__ = _binary(_dividing(atoms.modulo, "modulo"), reflected=True)
    __lt__ = _ordering("<")
    __le__ = _ordering("<=")
    __gt__ = _ordering(">")
    __ge__ = _ordering(">=")


class RaggedDim(Dim):
    """The lengths of all the rows of a batch at once, as in `f32["b", RaggedDim("j0"), 64]`.

    A comparison means "for every row". It is decided from the bounds, which are tested on entry,
    and raises `Undecidable` otherwise. Any size that varies by row, such as `3*j0`, is a RaggedDim.

    >>> j0 = RaggedDim("j0", min=2)
    >>> 3 * j0, j0 >= 1, j0 == 0
    (3*j0, True, False)
    """

    __slots__ = ()
    _KIND = RAGGED
    __hash__ = Dim.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | np.integer):
            return super().__eq__(other)
        verdict = decide_zero(ring.subtract(self.poly, as_poly(other)))
        if verdict is None:
            raise _undecidable(f"{self} == {other}", self)
        return verdict

    def __int__(self) -> int:
        raise Undecidable(f"int({self}) has no meaning: a ragged dim has a length for each row")

    def __float__(self) -> float:
        raise Undecidable(f"float({self}) has no meaning: a ragged dim has a length for each row")

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, float):
            raise CheckError(f"the coefficient of the ragged dim {self} is an integer, not {other}")
        return super().__mul__(other)

    __rmul__ = __mul__

    def __truediv__(self, other: object) -> NotImplementedType:
        if not isinstance(other, (*_OPERANDS, float)):
            return NotImplemented
        raise CheckError(f"division has no meaning for the ragged dim {self}")

    __rtruediv__ = __divmod__ = __rdivmod__ = __truediv__

    @property
    def coefficient(self) -> int:
        """The 3 of `3*j0`."""
        return ring.content(self.poly)


Size: TypeAlias = int | Dim
_OPERANDS = (int, Dim, np.integer)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= int(value) < 2**63


def _undecidable(claim: str, *sizes: Size) -> Undecidable:
    names = ", ".join(sorted({str(symbol) for size in sizes for symbol in symbols(size)}))
    rows = " for every row" if any(map(is_ragged, sizes)) else ""
    return Undecidable(f"cannot decide whether {claim}{rows}: the bounds of {names} do not settle it")


def decide_never_negative(poly: Poly) -> bool | None:
    if bounding.never_negative(poly):
        return True
    most = bounding.greatest(poly)
    return False if most is not None and most < 0 else None


def decide_zero(poly: Poly) -> bool | None:
    if (value := ring.as_constant(poly)) is not None:
        return value == 0
    lo, hi = bounding.least(poly), bounding.greatest(poly)
    if (
        (lo is not None and lo > 0)
        or (hi is not None and hi < 0)
        or ring.constant_term(poly) % ring.content(poly)
    ):
        return False
    return True if lo == hi == 0 else None


def as_poly(size: Size | np.integer[Any]) -> Poly:
    return size.poly if isinstance(size, Dim) else ring.constant(operator.index(size))


def as_size(poly: Poly) -> Size:
    if (value := ring.as_constant(poly)) is not None:
        return value
    dim = object.__new__(RaggedDim if ring.is_ragged(poly) else Dim)
    dim._fill(poly)
    return dim


def limited(name: str, limit: Size | None) -> Dim:
    """A symbol that lies between 0 and another size, as a loop's index does. Claims may use that."""
    if limit is None:
        return Dim(name)
    return _as_symbol(ring.intern(SYMBOL, str(Dim(name)), (), 0, None, as_poly(limit)))


def is_ragged(size: object) -> bool:
    """Whether the size varies from row to row. `sum(j0)` does not."""
    return isinstance(size, RaggedDim)


def same(a: object, b: object) -> bool:
    """Equality of normal forms. Unlike `==`, it never raises for a ragged dim against an int."""
    if type(a) is tuple and type(b) is tuple:
        return same_shape(a, b)
    return isinstance(a, Dim) == isinstance(b, Dim) and a == b


def same_shape(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def broadcast_shape(*shapes: tuple[Size, ...]) -> tuple[Size, ...]:
    """The common shape of ones that are known to broadcast. `Use.broadcast` proves that they do."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape is not result:
            rank = max(len(result), len(shape))
            first, second = ((1,) * (rank - len(s)) + s for s in (result, shape))
            result = tuple(b if same(a, 1) else a for a, b in zip(first, second))
    return result


def minimum(a: Size, b: Size) -> Size:
    if type(a) is int and type(b) is int:
        return min(a, b)
    return as_size(atoms.extremum(MIN, (as_poly(a), as_poly(b))))


def maximum(a: Size, b: Size) -> Size:
    if type(a) is int and type(b) is int:
        return max(a, b)
    return as_size(atoms.extremum(MAX, (as_poly(a), as_poly(b))))


def power(base: Size, exponent: Size) -> Size:
    """`base ** max(exponent, 0)`."""
    return as_size(atoms.power(as_poly(base), as_poly(exponent)))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * (size if isinstance(size, Dim) else operator.index(size))
    return result


def joined(sizes: Iterable[Size]) -> Size:
    """The length of a concatenation: the one place where different ragged dims add up."""
    return as_size(ring.collect(term for size in sizes for term in as_poly(size)))


def total(lengths: Size) -> Size:
    """`sum(j0)`: a ragged size added up over all rows, which is an ordinary size."""
    return as_size(atoms.total(as_poly(lengths)))


def totalled(symbol: Dim) -> Size | None:
    """The `j0` of the symbol `sum(j0)`; None for any other."""
    atom = ring.as_atom(symbol.poly)
    return as_size(atom.operands[0]) if atom and atom.kind == TOTAL else None


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` when the polynomials divide with no remainder, else None."""
    quotient = ring.exact_quotient(as_poly(a), as_poly(b))
    return None if quotient is None else as_size(quotient)


def bounds(size: Size) -> Interval:
    """The least and the greatest value that the size can have; None where no bound is known."""
    return (size.min, size.max) if isinstance(size, Dim) else (size, size)


def symbols(size: Size) -> frozenset[Dim]:
    """The bare symbols in a size. A total counts as one, with the name `sum(j0)`."""
    if not isinstance(size, Dim):
        return frozenset()
    if size.name:
        return frozenset((size,))
    return frozenset(_as_symbol(atom) for atom in ring.nested_atoms(size.poly) if atom.name)


def _as_symbol(atom: Atom) -> Dim:
    symbol = as_size(ring.of_atom(atom))
    assert isinstance(symbol, Dim)
    return symbol


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """The size with symbols replaced by name, all at once. Names that are not given stay."""
    if not isinstance(size, Dim):
        return size
    if size.name and size.name in values:
        value = values[size.name]
        return value if isinstance(value, Dim) else operator.index(value)
    number = _evaluate(size.poly, values)
    if number is not None:
        return number
    return as_size(atoms.rebuild(size.poly, lambda a: as_poly(values[a.name]) if a.name in values else None))


_ON_INTS: dict[int, Callable[..., int | None]] = {
    FLOOR: operator.floordiv,
    MIN: min,
    MAX: max,
    POWER: atoms.bounded_power,
}


def _evaluate(poly: Poly, values: Mapping[str, Size]) -> int | None:
    """The value when every symbol is given an int and nothing is divided by zero, else None."""
    result = 0
    for monomial, term in poly:
        for atom in monomial:
            if atom.name:
                value = values.get(atom.name)
                if type(value) is not int:
                    return None
            else:
                parts = [part for p in atom.operands if (part := _evaluate(p, values)) is not None]
                if len(parts) < len(atom.operands) or (atom.kind == FLOOR and parts[1] == 0):
                    return None
                if (value := _ON_INTS[atom.kind](*parts)) is None:
                    return None
            term *= value
        result += term
    return result


def fold(
    size: Size,
    *,
    const: Callable[[int], T],
    symbol: Callable[[Dim], T],
    add: Callable[[T, T], T],
    mul: Callable[[T, T], T],
    floordiv: Callable[[T, T], T],
    mod: Callable[[T, T], T],
    min: Callable[[T, T], T],
    max: Callable[[T, T], T],
    power: Callable[[T, T], T] | None = None,
) -> T:
    """The size in another algebra. Constants and operands may be negative; division rounds down.

    Without `power`, a power is taken by squaring, which is right as far as 64 bits hold it.
    """

    def by_squaring(base: T, exponent: T) -> T:
        exponent, result = min(exponent, add(mod(exponent, const(2)), const(64))), const(1)
        for place in reversed(range(7)):
            bit = mod(floordiv(exponent, const(1 << place)), const(2))
            result = mul(mul(result, result), add(mul(add(base, const(-1)), bit), const(1)))
        return result

    combine = {FLOOR: floordiv, MOD: mod, MIN: min, MAX: max, POWER: power or by_squaring}

    def of_atom(atom: Atom) -> T:
        if atom.name:
            return symbol(_as_symbol(atom))
        return functools.reduce(combine[atom.kind], map(of_poly, atom.operands))

    def of_term(monomial: ring.Monomial, coefficient: int) -> T:
        scalar = [const(coefficient)] if coefficient != 1 or not monomial else []
        return functools.reduce(mul, [*scalar, *map(of_atom, monomial)])

    def of_poly(poly: Poly) -> T:
        terms = [of_term(*term) for term in bounding.with_remainders(poly)]
        return functools.reduce(add, terms) if terms else const(0)

    return of_poly(as_poly(size))
