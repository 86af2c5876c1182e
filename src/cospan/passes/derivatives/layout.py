"""The transposes of the primitives that move elements, and the sum of a value's cotangents."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.library.basics import (
    broadcast,
    cast,
    concatenate,
    equals,
    gather,
    permuted,
    positions,
    replaced,
    reshape,
    reversed_along,
    shape_of,
    sliced,
    where,
)
from cospan.passes.derivatives.rules import Piece, RuleContext, Scattered, Term, linear, summed, zeros
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, is_ragged, joined, product, same
from cospan.types.dtypes import i64
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import TensorType


def _zeros_along(like: Wire, axis: int, size: Size) -> Wire:
    return zeros(like.type.with_shape(replaced(shape_of(like), axis, size)))


def pieced_together(pieces: Sequence[Piece], type: TensorType) -> Wire | None:
    """The sum of the pieces."""
    groups: dict[tuple[int, int], list[Piece]] = {}
    for piece in pieces:
        groups.setdefault((piece.axis, piece.step), []).append(piece)
    return summed((_joined if step == 1 else _woven)(group, type) for (_, step), group in groups.items())


def _woven(pieces: Sequence[Piece], type: TensorType) -> Wire:
    """Pieces with one step are columns of a grid that is as wide as the step, so pooling costs one pass."""
    axis, step, length = pieces[0].axis, pieces[0].step, type.shape[pieces[0].axis]
    rows = -(-length // step)
    columns: dict[Size, list[Piece]] = {}
    for piece in pieces:
        columns.setdefault(piece.start % step, []).append(Piece(axis, piece.start // step, piece.values))
    flat, upright, grid = (replaced(type.shape, axis, rows, *width) for width in ((), (1,), (step,)))
    parts = [
        Piece(axis + 1, place, reshape(_joined(column, type.with_shape(flat)), upright))
        for place, column in columns.items()
    ]
    woven = reshape(_joined(parts, type.with_shape(grid)), replaced(type.shape, axis, rows * step))
    return sliced(woven, axis, 0, length)


def _joined(pieces: Sequence[Piece], type: TensorType) -> Wire:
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


def _place(piece: Piece) -> float:
    return piece.start if isinstance(piece.start, int) else float("inf")


@linear("reshape")
def _reshape(ctx: RuleContext, d: Wire) -> list[Wire]:
    return [reshape(d, shape_of(ctx.x))]


@linear("transpose")
def _transpose(ctx: RuleContext, d: Wire) -> list[Wire]:
    axes = ctx.op["axes"]
    return [permuted(d, sorted(range(len(axes)), key=axes.__getitem__))]


@linear("broadcast_to")
def _broadcast_to(ctx: RuleContext, d: Wire) -> list[Wire]:
    return [d]


@linear("slice")
def _slice(ctx: RuleContext, d: Wire) -> list[Wire | Piece | None]:
    axis, start, size, step = (ctx.op[name] for name in ("axis", "start", "size", "step"))
    length = shape_of(ctx.x)[axis]
    if same(size, 0):
        return [None]
    if step == -1 and same(size, length):
        return [reversed_along(d, axis)]
    if step == 1 and not (is_ragged(length) and not _is_plain_stretch(start, size, length)):
        return [Piece(axis, start, d)]
    if not all(isinstance(each, int) for each in (start, size, length)):
        return [emit("scatter", zeros(ctx.x.type), positions(size) * step + start, d, axis=axis)]
    if step < 0:
        d, start, step = reversed_along(d, axis), start + (size - 1) * step, -step
    return [Piece(axis, start, d, step if size > 1 else 1)]


def _is_plain_stretch(start: Size, size: Size, length: Size) -> bool:
    """Whether what lies around a slice of a ragged axis has sizes that ragged dims can express."""
    return not is_ragged(start) and (
        not is_ragged(size) or any(same(size + k, length) for k in (start, start + 1))
    )


@linear("concatenate")
def _concatenate(ctx: RuleContext, d: Wire) -> list[Wire | None]:
    axis = ctx.op["axis"]
    start: Size = 0
    parts = []
    for x, wanted in zip(ctx.inputs, ctx.wanted):
        parts.append(sliced(d, axis, start, shape_of(x)[axis]) if wanted else None)
        start = joined((start, shape_of(x)[axis]))
    return parts


def _where_to(ctx: RuleContext) -> dict[str, Any]:
    return {"axis": ctx.op["axis"], "batch": ctx.op["batch"]}


@linear("gather")
def _gather(ctx: RuleContext, d: Wire) -> list[Term]:
    axis, shape, index = ctx.op["axis"], shape_of(ctx.x), ctx.constant(1)
    if (
        index is not None
        and not index.ndim
        and isinstance(length := shape[axis], int)
        and -length <= index < length
    ):
        # As a piece, so that a Python loop over `x[i]` does not cost a whole array for each `i`.
        return [Piece(axis, int(index) % length, reshape(d, replaced(shape, axis, 1))), None]
    if ctx.op["batch"] or has_ragged(shape) or has_ragged(shape_of(d)):
        return [emit("scatter", zeros(ctx.x.type), ctx.inputs[1], d, **_where_to(ctx)), None]
    return [Scattered(tuple(shape), axis, ctx.inputs[1], d), None]


@linear("scatter")
def _scatter(ctx: RuleContext, d: Wire) -> list[Wire | None]:
    _, indices, updates = ctx.inputs
    taken = gather(d, indices, **_where_to(ctx)) if ctx.wanted[2] else None
    if ctx.op["mode"] == "add":
        return [d, None, taken]
    left = emit("scatter", d, indices, zeros(updates.type), **ctx.op.attrs) if ctx.wanted[0] else None
    return [left, None, None if taken is None else where(_survivors(ctx), taken, 0)]


def _survivors(ctx: RuleContext) -> Wire:
    """Which of the updates are not written over by a later one."""
    axis, batch, (x, indices, _) = ctx.op["axis"], ctx.op["batch"], ctx.inputs
    shared, own = shape_of(indices)[:batch], shape_of(indices)[batch:]
    turns = broadcast(reshape(positions(product(own)), own), shape_of(indices))
    places = zeros(TensorType(i64, (*shared, shape_of(x)[axis])))
    last = emit("scatter", places, indices, turns, axis=batch, batch=batch, mode="set")
    trailing = len(shape_of(x)) - axis - 1
    won = equals(gather(last, indices, batch, batch), turns)
    return reshape(won, (*shared, *[1] * (axis - batch), *own, *[1] * trailing))


@linear("update_slice")
def _update_slice(ctx: RuleContext, d: Wire) -> list[Wire | None]:
    (_, update, start), axis = ctx.inputs, ctx.op["axis"]
    left = emit("update_slice", d, zeros(update.type), start, axis=axis) if ctx.wanted[0] else None
    if not ctx.wanted[1]:
        return [left, None, None]
    # A gather would count a negative start from the end, where the update itself is refused.
    first = where(start < 0, shape_of(d)[axis], cast(start, i64))
    return [left, gather(d, positions(shape_of(update)[axis]) + first, axis), None]
