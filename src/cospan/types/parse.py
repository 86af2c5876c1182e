"""Reading a size from text such as `2*n + 1`, without running it."""

import functools
import re
from collections.abc import Callable, Mapping

from cospan.support.errors import CheckError
from cospan.types import atoms
from cospan.types import polynomial as ring
from cospan.types.bounding import never_negative
from cospan.types.dims import Dim, RaggedDim, Size, as_poly, as_size
from cospan.types.polynomial import MAX, MIN, Poly

MAX_LENGTH = 65536
MAX_DEPTH = 100
_MAX_DIGITS = 310

_TOKEN = re.compile(r"\*\*|//|[-+*%(),/]|[^-+*%(),/\s]+")
_PRODUCTS: dict[str, Callable[[Poly, Poly], Poly]] = {
    "*": ring.multiply,
    "//": atoms.floor_divide,
    "%": atoms.modulo,
}


def parse_size(text: str, known: Mapping[str, Size] | None = None) -> Size:
    """The size that the text spells, with Python's precedence.

    Text carries no bounds and does not say what is ragged, so `known` gives the meaning of names. Any
    other name is a symbol without bounds: a ragged one inside `sum(...)`, else a plain one.
    """
    return _Parser(text, known).parse() if known else _parse_alone(text)


@functools.lru_cache(maxsize=4096)
def _parse_alone(text: str) -> Size:
    return _Parser(text, {}).parse()


class _Parser:
    def __init__(self, text: str, known: Mapping[str, Size]) -> None:
        self.text, self.known = text, known
        if len(text) > MAX_LENGTH:
            raise self.error(f"it is longer than {MAX_LENGTH} characters")
        self.tokens = ["", *reversed(_TOKEN.findall(text))]
        self.depth = 0
        self.inside_total = False

    def error(self, cause: str) -> CheckError:
        shown = self.text if len(self.text) <= 60 else f"{self.text[:57]}..."
        return CheckError(f"cannot read the dim {shown!r}: {cause}")

    def unexpected(self, wanted: str) -> CheckError:
        token = self.tokens[-1]
        if token == "/":
            return self.error("dims are integers, so divide with //")
        return self.error(f"expected {wanted}, but found {repr(token[:20]) if token else 'the end'}")

    def take(self, *choices: str) -> str | None:
        return self.tokens.pop() if self.tokens[-1] in choices else None

    def parse(self) -> Size:
        poly = self.sum()
        if self.tokens[-1]:
            raise self.unexpected("an operator")
        return as_size(poly)

    def sum(self) -> Poly:
        poly = self.product()
        while sign := self.take("+", "-"):
            poly = (ring.add if sign == "+" else ring.subtract)(poly, self.product())
        return poly

    def product(self) -> Poly:
        poly = self.signed()
        while sign := self.take(*_PRODUCTS):
            right = self.signed()
            if sign != "*" and (ring.is_ragged(poly) or ring.is_ragged(right)):
                raise self.error("division and modulo have no meaning for a ragged dim")
            poly = _PRODUCTS[sign](poly, right)
        return poly

    def signed(self) -> Poly:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(f"it nests more than {MAX_DEPTH} deep")
        if sign := self.take("+", "-"):
            poly = ring.scale(self.signed(), 1 if sign == "+" else -1)
        else:
            poly = self.primary()
            if self.take("**"):
                exponent = self.signed()
                if not never_negative(exponent) or (ring.as_constant(exponent) or 0) > ring.MAX_BITS:
                    raise self.error(f"an exponent is from 0 to {ring.MAX_BITS}, or a dim of at least 0")
                poly = ring.multiply(ring.ONE, atoms.power(poly, exponent))  # The product tests its length.
        self.depth -= 1
        return poly

    def primary(self) -> Poly:
        if self.take("("):
            return self.closed(self.sum())
        token = self.tokens[-1]
        if token.isascii() and token.isdigit():
            if len(token) > _MAX_DIGITS:
                raise self.error(f"a number has more than {_MAX_DIGITS} digits")
            return ring.constant(int(self.tokens.pop()))
        if not token.isidentifier():
            raise self.unexpected("a name or a whole number")
        self.tokens.pop()
        if self.take("("):
            return self.closed(self.call(token))
        if token in self.known:
            return as_poly(self.known[token])
        return (RaggedDim if self.inside_total else Dim)(token).poly

    def call(self, function: str) -> Poly:
        if function == "sum":
            outside, self.inside_total = self.inside_total, True
            lengths = self.sum()
            self.inside_total = outside
            return atoms.total(lengths)
        if function not in ("min", "max"):
            raise self.error(f"the functions are min, max and sum, not {function[:20]!r}")
        operands = [self.sum()]
        while self.take(","):
            operands.append(self.sum())
        if len(operands) < 2:
            raise self.error(f"{function} takes two sizes or more")
        return atoms.extremum(MIN if function == "min" else MAX, operands)

    def closed(self, poly: Poly) -> Poly:
        if not self.take(")"):
            raise self.unexpected("')'")
        return poly
