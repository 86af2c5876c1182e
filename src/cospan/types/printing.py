"""A polynomial as text that means the same in Python."""

import itertools

from cospan.types import polynomial as ring
from cospan.types.bounding import with_remainders
from cospan.types.polynomial import FLOOR, MIN, MOD, POWER, Atom, Monomial, Poly


def show(poly: Poly) -> str:
    terms = sorted(with_remainders(poly), key=lambda term: term[1] < 0)
    text = ""
    for monomial, coefficient in terms:
        # Python reads -n // 2 as (-n) // 2.
        negated = not text and coefficient < 0
        term = _term(monomial, abs(coefficient), negated)
        sign = "-" if coefficient < 0 else "+"
        text += f" {sign} {term}" if text else f"-{term}" if negated else term
    return text or "0"


def operand(poly: Poly) -> str:
    """The text, in brackets unless it is one name, one call or a number without a sign."""
    atom, value = ring.as_atom(poly), ring.as_constant(poly)
    bare = (atom is not None and atom.kind not in (FLOOR, POWER)) or (value is not None and value >= 0)
    return show(poly) if bare else f"({show(poly)})"


def _term(monomial: Monomial, coefficient: int, negated: bool) -> str:
    alone = coefficient == 1 and len(monomial) == 1 and not negated
    parts = [str(coefficient)] if coefficient != 1 or not monomial else []
    for atom, repeats in itertools.groupby(monomial):
        text, exponent = _atom(atom), len(list(repeats))
        if (atom.kind in (FLOOR, MOD) and not alone) or (atom.kind == POWER and exponent > 1):
            text = f"({text})"
        parts.append(text if exponent == 1 else f"{text}**{exponent}")
    return "*".join(parts)


def _atom(atom: Atom) -> str:
    if atom.name:
        return atom.name
    if atom.kind == POWER:
        return "**".join(map(operand, atom.operands))
    if atom.kind in (FLOOR, MOD):
        return (
            f"{operand(atom.operands[0])} {'//' if atom.kind == FLOOR else '%'} {operand(atom.operands[1])}"
        )
    return f"{'min' if atom.kind == MIN else 'max'}({', '.join(map(show, atom.operands))})"
