"""Sizes are unbounded, but back ends compute them in 64 bits: finding where that would wrap."""

import operator
from collections.abc import Callable, Mapping

from cospan.support.errors import CheckError, Origin
from cospan.types import polynomial as ring
from cospan.types.dims import Dim, Size, bounds, fold
from cospan.types.polynomial import POWER

WORD = range(-(2**63), 2**63)


class TooLarge(CheckError):
    """A size, or one of Python's ints, does not fit its dtype."""


def grows_fast(size: Size, repeats: int = 2) -> bool:
    """Whether the lengths of ordinary arrays can take it past 64 bits, as they can `n**3` and `2**n`."""
    if not isinstance(size, Dim):
        return False
    atoms = list(ring.nested_atoms(size.poly))
    parts = [size.poly, *(operand for atom in atoms for operand in atom.operands)]
    if len(parts) == 1 and all(end is not None and end in WORD for end in bounds(size)):
        return False
    return any(atom.kind == POWER for atom in atoms) or any(
        len(monomial) - len(set(monomial)) >= repeats or abs(coefficient) >> (31 if monomial else 62)
        for part in parts
        for monomial, coefficient in part
    )


def require_word(size: Size, values: Mapping[str, int], origin: Origin | None = None) -> None:
    """Refuses values of the dims at which some step in computing the size does not fit 64 bits."""
    used: dict[str, int] = {}

    def word(value: int) -> int:
        if value not in WORD:
            facts = "".join(f" {'and' if k else 'where'} {n} is {used[n]}" for k, n in enumerate(used))
            raise TooLarge(f"the size {size} does not fit 64 bits{facts}", origin)
        return value

    def checked(operate: Callable[[int, int], int]) -> Callable[[int, int], int]:
        return lambda a, b: word(operate(a, b))

    fold(
        size,
        const=word,
        symbol=lambda dim: word(used.setdefault(str(dim), values[str(dim)])),
        add=checked(operator.add),
        mul=checked(operator.mul),
        floordiv=lambda a, b: word(a // (b or 1)),
        mod=lambda a, b: a % (b or 1),
        min=min,
        max=max,
    )
