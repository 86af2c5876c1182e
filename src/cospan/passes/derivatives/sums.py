"""Adding up the cotangents of each wire, without writing out the zeros of those that touch only a part."""

from collections.abc import Iterable

from cospan.frontend.wire import Wire, emit
from cospan.ir.program import Program
from cospan.library.basics import cast, reshape, shape_of, widened
from cospan.passes.derivatives.layout import pieced_together
from cospan.passes.derivatives.rules import Piece, Scattered, Term, conformed, summed, working_type, zeros
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, same_shape

_FEW_ROWS = 8
"""A cotangent with no more rows than this is cheaper to add whole than to keep from each round of a loop."""


def _has_few_rows(term: Scattered) -> bool:
    return bool(decide_at_most(term.shape[term.axis], _FEW_ROWS))


def _in_shape(x: Wire, shape: tuple[Size, ...]) -> Wire:
    return x if same_shape(shape_of(x), shape) else reshape(x, shape)


class Sums:
    """The cotangents that have reached each wire so far. Those of halves add up in f32."""

    def __init__(self, program: Program, active: set[int]) -> None:
        self.types, self.active = program.types, active
        self.whole: dict[int, Wire] = {}
        self.pieces: dict[int, list[Piece]] = {}
        self.scattered: dict[int, list[Scattered]] = {}

    def add(self, terms: Iterable[tuple[int, Term]]) -> None:
        for wire, term in terms:
            if term is None or wire not in self.active:
                continue
            if isinstance(term, Piece):
                self.pieces.setdefault(wire, []).append(term)
            elif isinstance(term, Scattered):
                self.scattered.setdefault(wire, []).append(term)
            else:
                term = conformed(term, self.types[wire], rounded=False)
                self.whole[wire] = widened(self.whole[wire]) + term if wire in self.whole else term

    def take_scattered(self, wire: int) -> list[Scattered]:
        """Takes out the terms that are worth keeping apart."""
        terms = self.scattered.pop(wire, [])
        self.scattered[wire] = [term for term in terms if _has_few_rows(term)]
        return [term for term in terms if not _has_few_rows(term)]

    def take(self, wire: int) -> Wire | None:
        total = self.take_unrounded(wire)
        return None if total is None else cast(total, self.types[wire].dtype)

    def take_unrounded(self, wire: int) -> Wire | None:
        """The sum, which for a half may be in f32."""
        total, type = self.whole.pop(wire, None), working_type(self.types[wire])
        if pieces := [piece._replace(values=widened(piece.values)) for piece in self.pieces.pop(wire, ())]:
            total = summed((total, pieced_together(pieces, type)))
        for shape, axis, indices, values in self.scattered.pop(wire, ()):
            table = zeros(type.with_shape(shape)) if total is None else _in_shape(widened(total), shape)
            total = _in_shape(emit("scatter", table, indices, values, axis=axis), type.shape)
        return total
