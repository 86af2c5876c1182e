"""Adding up the cotangents of each wire, without writing out the zeros of those that touch only a part."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from cospan.frontend.wire import Wire, emit
from cospan.ir.program import Program
from cospan.ir.rules import Piece, Scattered
from cospan.library.basics import cast, concatenate, replaced, reshape, shape_of, sliced, widened
from cospan.ops.rules import summed
from cospan.passes.derivatives.rules import Term, conformed, working_type, zeros
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, same
from cospan.types.tensors import TensorType

_FEW_ROWS = 8
"""A cotangent with no more rows than this is cheaper to add whole than to keep from each round of a loop."""


def _has_few_rows(term: Scattered[Wire]) -> bool:
    return bool(decide_at_most(term.shape[term.axis], _FEW_ROWS))


class Sums:
    """The cotangents that have reached each wire so far. Those of halves add up in f32."""

    def __init__(self, program: Program, active: set[int]) -> None:
        self.types, self.active = program.types, active
        self.whole: dict[int, Wire] = {}
        self.pieces: dict[int, list[Piece[Wire]]] = {}
        self.scattered: dict[int, list[Scattered[Wire]]] = {}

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

    def take_scattered(self, wire: int) -> list[Scattered[Wire]]:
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
            total = summed((total, _pieced_together(pieces, type)))
        for shape, axis, indices, values in self.scattered.pop(wire, ()):
            table = zeros(type.with_shape(shape)) if total is None else reshape(widened(total), shape)
            total = reshape(emit("scatter", table, indices, values, axis=axis), type.shape)
        return total


def _zeros_along(like: Wire, axis: int, size: Size) -> Wire:
    return zeros(like.type.with_shape(replaced(shape_of(like), axis, size)))


def _pieced_together(pieces: Sequence[Piece[Wire]], type: TensorType) -> Wire | None:
    """The sum of the pieces."""
    groups: dict[tuple[int, int], list[Piece[Wire]]] = {}
    for piece in pieces:
        groups.setdefault((piece.axis, piece.step), []).append(piece)
    return summed((_joined if step == 1 else _woven)(group, type) for (_, step), group in groups.items())


def _woven(pieces: Sequence[Piece[Wire]], type: TensorType) -> Wire:
    """Pieces with one step are columns of a grid that is as wide as the step, so pooling costs one pass."""
    axis, step, length = pieces[0].axis, pieces[0].step, type.shape[pieces[0].axis]
    rows = -(-length // step)
    columns: dict[Size, list[Piece[Wire]]] = {}
    for piece in pieces:
        columns.setdefault(piece.start % step, []).append(Piece(axis, piece.start // step, piece.values))
    flat, upright, grid = (replaced(type.shape, axis, rows, *width) for width in ((), (1,), (step,)))
    parts = [
        Piece(axis + 1, place, reshape(_joined(column, type.with_shape(flat)), upright))
        for place, column in columns.items()
    ]
    woven = reshape(_joined(parts, type.with_shape(grid)), replaced(type.shape, axis, rows * step))
    return sliced(woven, axis, 0, length)


def _joined(pieces: Sequence[Piece[Wire]], type: TensorType) -> Wire:
    """Pieces of one axis that lie one after another share a concatenation, so a split costs one."""
    axis = pieces[0].axis
    runs: list[tuple[list[Wire], Size]] = []
    for _, start, values, _ in sorted(pieces, key=_place):
        parts: list[Wire] = []
        end: Size = 0
        if (
            place := next((k for k, run in enumerate(runs) if decide_at_most(run[1], start)), None)
        ) is not None:
            parts, end = runs.pop(place)
        if not same(start, end):
            parts.append(_zeros_along(values, axis, start - end))
        parts.append(values)
        runs.append((parts, start + shape_of(values)[axis]))
    for parts, end in runs:
        if not same(end, type.shape[axis]):
            parts.append(_zeros_along(parts[0], axis, type.shape[axis] - end))
    return reduce(operator.add, (concatenate(parts, axis) for parts, _ in runs))


def _place(piece: Piece[Wire]) -> float:
    return piece.start if isinstance(piece.start, int) else float("inf")
