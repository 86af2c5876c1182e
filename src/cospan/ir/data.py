"""The data that a free box carries: a number or a SymPy expression, and the form in which a file holds it."""

import numbers
import sys
from typing import Any

from cospan.support.errors import CheckError, FormatError

_FUNCTIONS = frozenset(
    "Add Mul Pow Mod Min Max Abs sign floor ceiling conjugate re im arg exp log "  # noqa: SIM905
    "sin cos tan asin acos atan atan2 sinh cosh tanh".split()
)
_CONSTANTS = {"Pi": "pi", "Exp1": "E", "ImaginaryUnit": "I", "Infinity": "oo", "EulerGamma": "EulerGamma"}


def as_data(value: Any) -> Any:
    """In normal form, so that equal numbers make equal boxes: multiplied out, and an int if whole."""
    sympy = sys.modules.get("sympy")
    if isinstance(value, numbers.Rational) and value.denominator == 1:
        return int(value.numerator)
    if sympy and isinstance(value, sympy.Expr) and not value.is_Float:
        value = sympy.expand(value) if value.is_number else sympy.expand_mul(value)
        if value.is_Integer:
            return int(value)
        if value.is_number and value.has(sympy.Float):
            return as_data(complex(value))
        return value.xreplace(
            {x: sympy.Integer(x) for x in value.atoms(sympy.Float) if float(x).is_integer()}
        )
    if isinstance(value, numbers.Rational):
        from sympy import Rational

        return Rational(value.numerator, value.denominator)
    if not isinstance(value, numbers.Number):
        raise CheckError(f"a box's data is a number or a SymPy expression, not {value!r:.80}")
    number = complex(value)  # type: ignore[call-overload]
    return number if number.imag else int(number.real) if number.real.is_integer() else number.real


def stored(data: Any) -> Any:
    """A tree of tuples, since reading SymPy's own text would run it."""
    if isinstance(data, int | float):
        return data
    if isinstance(data, complex):
        return "complex", data.real, data.imag
    kind = type(data).__name__
    if kind == "Symbol":
        return kind, data.name, *sorted(data._assumptions_orig.items())
    if data.is_Rational or data.is_Float:
        return ("Rational", data.p, data.q) if data.is_Rational else float(data)
    if kind not in _FUNCTIONS and kind not in _CONSTANTS:
        raise FormatError(f"its data has a {kind}, which a file cannot hold")
    return kind, *map(stored, data.args)


def restored(tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return tree
    try:
        kind, *parts = tree
        if kind == "complex":
            return complex(*parts)
        import sympy

        if kind == "Symbol":
            return sympy.Symbol(parts[0], **dict(parts[1:]))
        if kind == "Rational" and all(type(part) is int for part in parts):
            return sympy.Rational(*parts)
        if kind in _FUNCTIONS and all(isinstance(part, tuple | float) for part in parts):
            return getattr(sympy, kind)(*map(restored, parts), evaluate=False)
        return getattr(sympy, _CONSTANTS[kind])
    except (TypeError, ValueError, LookupError):
        raise FormatError(f"{tree!r:.80} is not the data of a box") from None
