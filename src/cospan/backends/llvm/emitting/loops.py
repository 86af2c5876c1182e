"""The loops of a stage, in explicit vectors: maps, reductions, running totals and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from cospan.backends.llvm.elementwise import emit_cast
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.emitting import transposing
from cospan.backends.llvm.emitting.points import Nest, Point, guarded, varying_axes
from cospan.backends.llvm.emitting.totals import COMBINE, Total, identity, total_for
from cospan.backends.llvm.kernel_ir import (
    CUMULATIVE,
    REDUCTIONS,
    SCATTERS,
    SEAMS,
    Code,
    Instruction,
    cost_per_element,
    has_seams,
)
from cospan.backends.llvm.runtime import memory
from cospan.backends.llvm.runtime.builder import Builder, Index, ceil_div
from cospan.backends.llvm.runtime.target import Target
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import View, element_count, quotient
from cospan.types.tensors import DType, f32, f64, u8

# A float sum adds at most this many terms in one lane before it moves them to an f64 total.
_CHAIN = 256
_STRIDED_COST = 1.5
_FEWEST_GATHERED = 6
"""A strided read of fewer lanes takes as long."""
_TURN_COST = 0.3
_FOLD_COST = 8
_SEAM_COST = 30
_SEARCHED = 64
"""So many stored bools are looked through in one vector."""


class _Piece(NamedTuple):
    """A stretch of one axis that is walked with one width."""

    start: Index
    stop: Index
    lanes: int | None = None
    partial: bool = False


def emit_loops(nest: Nest) -> None:
    _Loops(nest).emit()


def _in_vectors(stage: Stage) -> list[frozenset[int]]:
    """For each instruction, the axes along which it would be a vector."""
    scalars = guarded(stage.code, ("pinned",)) if has_seams(stage.code) else ()
    return [frozenset() if at in scalars else axes for at, axes in enumerate(varying_axes(stage, SEAMS))]


def choose_vector_axis(stage: Stage, lanes: int, target: Target) -> int | None:
    """The axis along which vectors cost least, or None for scalar code."""
    kinds, rank = {sink.kind for sink in stage.sinks}, len(stage.shape)
    varying, work = _in_vectors(stage), 2 + cost_per_element(stage.code)
    terms = math.prod(size if isinstance(size, int) else _CHAIN for size in stage.shape[stage.free :])
    fold = _FOLD_COST * sum(len(sink.args) ** 2 for sink in stage.sinks if sink.kind in REDUCTIONS)
    if kinds & SCATTERS:
        (sink,) = stage.sinks
        is_row = sink.views[0].strides[-1] == 1 and rank - 1 not in varying[sink.args[1]]
        return rank - 1 if is_row else None

    def price(axis: int) -> float:
        extent = stage.shape[axis]
        filled = max(min(extent, lanes), 1) if isinstance(extent, int) else lanes
        strided = 0.0
        for step in stage.code:
            if step.kind == "take" and axis in varying[step.args[0]]:
                strided += 1
            elif step.views and step.views[0].buffer and step.views[0].strides[axis] not in (0, 1):
                stride = step.views[0].strides[axis]
                read = abs(stride) / lanes if isinstance(stride, int) and memory.is_shuffled(stride) else 1
                if axis < stage.free < rank and transposing.can_turn(target, step, rank - 1, lanes):
                    read = min(read, _TURN_COST * max(lanes / max(terms, 1), 1))
                read *= max(1, _FEWEST_GATHERED / filled)
                strided += 0 if step.kind in REDUCTIONS else 2 * read if step.written else read
        folding = fold / max(terms, 1) if axis >= stage.free else 0
        cutting = (
            _SEAM_COST * len(_seams_along(stage.code, axis)) / max(extent, 1)
            if isinstance(extent, int)
            else 0
        )
        return work / filled + _STRIDED_COST * strided + folding + cutting

    if not kinds & CUMULATIVE:
        return min(reversed(range(rank)), key=price, default=None)
    # Running totals go in vectors across rows, which is slower than scalars unless the rows are neighbours.
    across = [axis for axis in range(stage.free) if stage.sinks[0].views[0].strides[axis] == 1]
    return min(across, key=price, default=None)


def widths(b: Builder, stage: Stage, axis: int | None = None) -> tuple[int, int]:
    """The lanes of one register, and of the several that keep the processor busy in a long loop."""
    varying = [
        step for step, axes in zip(stage.code, _in_vectors(stage)) if (axes if axis is None else axis in axes)
    ]
    lanes = [b.target.lanes(step.dtype) for step in varying if not step.dtype.is_bool] or [
        b.target.lanes(f32)
    ]
    narrow = min(max(lanes), 2 * min(lanes))
    registers = 4 if cost_per_element(stage.code) <= 64 else 2
    return narrow, max(narrow, min(64, registers * min(lanes)))


def _seams_along(code: Code, axis: int | None) -> list[tuple[str, View, int]]:
    found = (
        (step.kind, view, slope)
        for step in code
        if step.kind in SEAMS and axis is not None
        for view in step.views
        if isinstance(slope := view.strides[axis], int) and slope
    )
    return list(dict.fromkeys(found))


def _verdict(stage: Stage) -> tuple[int, bool] | None:
    """If the stage only looks along long rows for a bool of some value: its instruction, and that value."""
    if isinstance(stage.shape[-1], int) and stage.shape[-1] < 4 * _SEARCHED:
        return None
    sought = set()
    for sink in stage.sinks:
        if sink.kind not in ("max", "min", "argmax", "argmin"):
            return None
        flag, decides = sink.args[0], sink.kind.endswith("max")
        if decides and stage.code[flag].kind == "cast" and stage.code[flag].dtype == u8:
            flag = stage.code[flag].args[0]
        sought.add((flag, decides))
    verdict = sought.pop()
    return verdict if stage.code[verdict[0]].dtype.is_bool and not sought else None


class _Loops:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.b, stage = nest, nest.b, nest.stage
        self.vector_axis = choose_vector_axis(stage, widths(nest.b, stage)[0], nest.b.target)
        self.narrow, self.wide = widths(nest.b, stage, self.vector_axis)
        self.seams = _seams_along(stage.code, self.vector_axis)
        self.totals = [sink for sink in stage.sinks if sink.kind in COMBINE]
        split = stage.free if self.totals else len(stage.shape)

        def order(axes: range) -> list[int]:
            return sorted(axes, key=lambda axis: axis == self.vector_axis)

        self.independent, self.sequential = order(range(split)), order(range(split, len(stage.shape)))
        is_across = self.vector_axis in self.independent and self.sequential
        if is_across and transposing.turned(nest, self.independent[-1], self.sequential[-1], self.narrow):
            self.wide = self.narrow

    def emit(self) -> None:
        body: Callable[[Point], None] = self._accumulate if self.totals else Point.compute
        if not self.independent:
            body(Point(self.nest))
            return
        *outer, axis = self.independent
        if (
            not self.nest.stage.sequential
            and (crossed := transposing.crossed_axis(self.nest.stage, axis)) is not None
        ):
            self._in_bands([other for other in outer if other != crossed], crossed, axis)
            return
        with self._nested(Point(self.nest), outer) as row, self._unless_empty(axis):
            hoisted = row if self.totals else row.hoist()
            with self._between_seams(hoisted, axis, 0, self.nest.extents[axis]) as (stretch, pieces):
                for piece in pieces:
                    with self._walk(stretch, axis, piece) as point:
                        body(point)

    def _in_bands(self, outer: Sequence[int], crossed: int, axis: int) -> None:
        b, extents, band = self.b, self.nest.extents, transposing.BAND
        self.wide = self.narrow
        with (
            self._nested(Point(self.nest), outer) as plane,
            b.loop(0, extents[crossed], band) as top,
            self._between_seams(plane, axis, 0, extents[axis]) as (stretch, pieces),
        ):
            for piece in pieces:
                with self._walk(stretch, axis, piece) as column:
                    if transposing.is_interleaved(self.nest.stage, axis, crossed):
                        transposing.emit_interleaved(column, crossed)
                        continue
                    with transposing.walk(
                        column, crossed, top, b.least(top + band, extents[crossed])
                    ) as point:
                        point.compute()

    @contextmanager
    def _nested(self, point: Point, axes: Sequence[int]) -> Iterator[Point]:
        with ExitStack() as loops:
            for axis in axes:
                point = point.at(axis, loops.enter_context(self.b.loop(0, self.nest.extents[axis])))
            yield point

    @contextmanager
    def _unless_empty(self, axis: int) -> Iterator[None]:
        """Guards what is hoisted out of a loop: with no elements, its loads may have nothing to read."""
        extent = self.nest.extents[axis]
        with ExitStack() as guard:
            if not isinstance(extent, int) or extent == 0:
                guard.enter_context(self.b.if_then(self.b.icmp(">", self.b.i64(extent), self.b.i64(0))))
            yield

    @contextmanager
    def _between_seams(
        self, point: Point, axis: int, start: Index, stop: Index
    ) -> Iterator[tuple[Point, list[_Piece]]]:
        """A loop over the stretches between seams, so that one copy of the code serves them all."""
        if axis != self.vector_axis or not self.seams:
            yield point, self._pieces(axis, start, stop)
            return
        b, done = self.b, self.b.variable(start)
        with b.repeat() as leave_unless:
            first, last = done.get(), stop
            leave_unless(first < stop)
            for kind, view, slope in self.seams:
                value = b.index(b.i64(point.at(axis, first).position(view)))
                if kind == "pinned":
                    below: Index = first + 1
                else:
                    below = first + ceil_div(-value, slope) if slope > 0 else stop
                above = first + value // -slope + 1 if slope < 0 else stop
                last = b.least(last, b.pick(value < 0, below, above))
            yield point.from_seam(axis, first), self._pieces(axis, first, last)
            done.set(last)

    def _pieces(self, axis: int, start: Index, stop: Index) -> list[_Piece]:
        if axis != self.vector_axis:
            return [_Piece(start, stop)]
        if not self.seams and quotient(self.nest.stage.shape[axis], self.wide) is not None:
            return [_Piece(start, stop, self.wide)]
        rest = (stop - start) % self.wide
        whole = stop - rest
        if not isinstance(rest, int):
            return [_Piece(start, whole, self.wide), _Piece(whole, stop, self.narrow, partial=True)]
        lanes = 1 << (rest - 1).bit_length()
        return [_Piece(start, whole, self.wide), _Piece(whole, stop, lanes, lanes != rest)][whole == start :]

    @contextmanager
    def _walk(self, point: Point, axis: int, piece: _Piece) -> Iterator[Point]:
        start, stop, lanes, partial = piece
        if lanes is None:
            with transposing.walk(point, axis, start, stop) as following:
                yield following
        elif isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= lanes:
            yield point.across(axis, start, lanes, stop - start if partial else None)
        else:
            with self.b.loop(start, stop, lanes) as position:
                yield point.across(
                    axis, position, lanes, self.b.least(stop - position, lanes) if partial else None
                )

    def _accumulate(self, point: Point) -> None:
        """All the sequential axes, for one point of the others."""
        b, (*outer, axis) = self.b, self.sequential
        extent = self.nest.extents[axis]
        chunk = _CHAIN * (self.wide if axis == self.vector_axis else 1)
        terms = element_count(self.nest.stage.shape[self.nest.stage.free :])
        is_long = not isinstance(terms, int) or terms > (_CHAIN if outer else chunk)
        careful = [is_long and sink.kind == "sum" and sink.dtype.is_float for sink in self.totals]
        totals = [
            self._total(sink, point.lanes, f64 if wanted else None)
            for sink, wanted in zip(self.totals, careful)
        ]
        with self._nested(point, outer) as row, self._unless_empty(axis), ExitStack() as chunks:
            hoisted = row.hoist()
            start: Index = 0
            stop = extent
            if any(careful) and not (isinstance(extent, int) and extent <= chunk):
                start = chunks.enter_context(b.loop(0, extent, chunk))
                stop = b.least(start + chunk, extent)
            hoisted, pieces = chunks.enter_context(self._between_seams(hoisted, axis, start, stop))
            if (verdict := _verdict(self.nest.stage)) and pieces[0].lanes and not self.seams:
                pieces = [self._first_deciding(hoisted, axis, *verdict)]
            parts = self._partial_results(hoisted, axis, pieces)
            for total, part in zip(totals, parts, strict=True):
                first, *others = part.result()
                total.include([emit_cast(b, first, part.dtype, total.dtype), *others])
        for sink, total, wanted in zip(self.totals, totals, careful, strict=True):
            if sink.kind in REDUCTIONS:
                value = total.result()[-1]
                point.store(emit_cast(b, value, f64, sink.dtype) if wanted else value, sink.views[0])

    def _first_deciding(self, row: Point, axis: int, flag: int, decides: bool) -> _Piece:
        """The first stretch in which the flag has the value that decides, or else the ragged end."""
        b, extent, passed = self.b, self.nest.extents[axis], self.b.variable(0)
        code = self.nest.stage.code[: flag + 1]
        is_cheap = len(code) < 4 and all(step.dtype.is_bool for step in code)
        is_dense = all(view.strides[axis] == 1 for step in code for view in step.views)
        lanes = _SEARCHED if is_cheap and is_dense else self.wide
        for together in (4, 1) if is_cheap and is_dense else (1,):
            with b.repeat() as leave_unless:
                start = passed.get()
                leave_unless(start + together * lanes <= extent)
                points = (row.across(axis, start + k * lanes, lanes, None) for k in range(together))
                flags = reduce(or_ if decides else and_, (Lanes(b, point.vector(flag)) for point in points))
                leave_unless(b.not_((flags if decides else ~flags).any()))
                passed.set(start + together * lanes)
        start = passed.get()
        return _Piece(start, b.least(start + lanes, extent), self.narrow, partial=True)

    def _total(
        self, sink: Instruction, lanes: int | None, dtype: DType | None, is_inner: bool = False
    ) -> Total:
        dtype = dtype or self.nest.stage.code[sink.args[0]].dtype
        return total_for(sink.kind, dtype, is_inner)(self.b, sink.kind, dtype, lanes)

    def _partial_results(self, row: Point, axis: int, pieces: Sequence[_Piece]) -> list[Total]:
        """The pieces get no wider, so each goes on from the totals of the one before."""
        b = self.b
        parts = [self._total(sink, pieces[0].lanes or row.lanes, None, is_inner=True) for sink in self.totals]
        for piece in pieces:
            for part in parts if piece.lanes else ():
                part.fold(piece.lanes)
            with self._walk(row, axis, piece) as point:
                point.compute()
                for sink, part in zip(self.totals, parts, strict=True):
                    value, *others = map(point.vector, sink.args)
                    if piece.lanes and point.count is not None:
                        idle = identity(sink.kind, part.dtype, piece.lanes)
                        value = b.select(b.lane_mask(piece.lanes, point.count), value, idle)
                    part.include([value, *others])
                    if sink.kind in CUMULATIVE:
                        point.store(part.result()[0], sink.views[0])
        for part in parts if pieces[0].lanes else ():
            part.fold(None)
        return parts
