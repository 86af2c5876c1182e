"""The transposes of the primitives that move elements, and the sum of a value's cotangents."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from cospan.frontend.building import emit
from cospan.frontend.wire import Wire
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
from cospan.passes.derivatives.rules import Piece, Scattered, Site, Term, linear, summed, zeros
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
def _reshape(site: Site, d: Wire) -> list[Wire]:
    return [reshape(d, shape_of(site.x))]


@linear("transpose")
def _transpose(site: Site, d: Wire) -> list[Wire]:
    axes = site.op["axes"]
    return [permuted(d, sorted(range(len(axes)), key=axes.__getitem__))]


@linear("broadcast_to")
def _broadcast_to(site: Site, d: Wire) -> list[Wire]:
    return [d]


@linear("slice")
def _slice(site: Site, d: Wire) -> list[Wire | Piece | None]:
    axis, start, size, step = (site.op[name] for name in ("axis", "start", "size", "step"))
    length = shape_of(site.x)[axis]
    if same(size, 0):
        return [None]
    if step == -1 and same(size, length):
        return [reversed_along(d, axis)]
    if step == 1 and not (is_ragged(length) and not _is_plain_stretch(start, size, length)):
        return [Piece(axis, start, d)]
    if not all(isinstance(each, int) for each in (start, size, length)):
        return [emit("scatter", zeros(site.x.type), positions(size) * step + start, d, axis=axis)]
    if step < 0:
        d, start, step = reversed_along(d, axis), start + (size - 1) * step, -step
    return [Piece(axis, start, d, step if size > 1 else 1)]


def _is_plain_stretch(start: Size, size: Size, length: Size) -> bool:
    """Whether what lies around a slice of a ragged axis has sizes that ragged dims can express."""
    return not is_ragged(start) and (
        not is_ragged(size) or any(same(size + k, length) for k in (start, start + 1))
    )


@linear("concatenate")
def _concatenate(site: Site, d: Wire) -> list[Wire | None]:
    axis = site.op["axis"]
    start: Size = 0
    parts = []
    for x, wanted in zip(site.inputs, site.wanted):
        parts.append(sliced(d, axis, start, shape_of(x)[axis]) if wanted else None)
        start = joined((start, shape_of(x)[axis]))
    return parts


def _where_to(site: Site) -> dict[str, Any]:
    return {"axis": site.op["axis"], "batch": site.op["batch"]}


@linear("gather")
def _gather(site: Site, d: Wire) -> list[Term]:
    axis, shape, index = site.op["axis"], shape_of(site.x), site.constant(1)
    if (
        index is not None
        and not index.ndim
        and isinstance(length := shape[axis], int)
        and -length <= index < length
    ):
        # As a piece, so that a Python loop over `x[i]` does not cost a whole array for each `i`.
        return [Piece(axis, int(index) % length, reshape(d, replaced(shape, axis, 1))), None]
    if site.op["batch"] or has_ragged(shape) or has_ragged(shape_of(d)):
        return [emit("scatter", zeros(site.x.type), site.inputs[1], d, **_where_to(site)), None]
    return [Scattered(tuple(shape), axis, site.inputs[1], d), None]


@linear("scatter")
def _scatter(site: Site, d: Wire) -> list[Wire | None]:
    _, indices, updates = site.inputs
    taken = gather(d, indices, **_where_to(site)) if site.wanted[2] else None
    if site.op["mode"] == "add":
        return [d, None, taken]
    left = emit("scatter", d, indices, zeros(updates.type), **site.op.attrs) if site.wanted[0] else None
    return [left, None, None if taken is None else where(_survivors(site), taken, 0)]


def _survivors(site: Site) -> Wire:
    """Which of the updates are not written over by a later one."""
    axis, batch, (x, indices, _) = site.op["axis"], site.op["batch"], site.inputs
    shared, own = shape_of(indices)[:batch], shape_of(indices)[batch:]
    turns = broadcast(reshape(positions(product(own)), own), shape_of(indices))
    places = zeros(TensorType(i64, (*shared, shape_of(x)[axis])))
    last = emit("scatter", places, indices, turns, axis=batch, batch=batch, mode="set")
    trailing = len(shape_of(x)) - axis - 1
    won = equals(gather(last, indices, batch, batch), turns)
    return reshape(won, (*shared, *[1] * (axis - batch), *own, *[1] * trailing))


@linear("update_slice")
def _update_slice(site: Site, d: Wire) -> list[Wire | None]:
    (_, update, start), axis = site.inputs, site.op["axis"]
    left = emit("update_slice", d, zeros(update.type), start, axis=axis) if site.wanted[0] else None
    if not site.wanted[1]:
        return [left, None, None]
    # A gather would count a negative start from the end, where the update itself is refused.
    first = where(start < 0, shape_of(d)[axis], cast(start, i64))
    return [left, gather(d, positions(shape_of(update)[axis]) + first, axis), None]
