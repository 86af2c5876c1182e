"""Sorting, and what is read from a sorted axis: the largest entries, quantiles and insertion points."""

import math
from typing import Any

import numpy as np

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    Axes,
    agree,
    along,
    as_tuple,
    back_axis,
    by_parts,
    cast,
    choice,
    concatenate,
    dtype_of,
    equals,
    exact_axes,
    flattened,
    floor,
    front_axes,
    gather,
    greatest,
    insist,
    is_complex,
    least,
    mean_dtype,
    moved,
    number,
    ranked,
    real_only,
    reshape,
    result_dtype,
    reversed_along,
    scalar,
    shape_of,
    sized,
    sliced,
    tensor,
    where,
    working,
)
from cospan.library.indexing import take_along_axis
from cospan.library.joining import padded
from cospan.library.pointwise import isnan
from cospan.library.signatures import box, defined, offered
from cospan.types.dims import Size, maximum, minimum, product
from cospan.types.tensors import bool_, f64, i64


@definition
def argsort_descending(x: Wire, *, axis: int = -1) -> Wire:
    """Largest first, with NaN as the largest. Equal entries keep their order."""
    axis = back_axis(x, axis)
    ascending = emit("argsort", reversed_along(x, axis), axis=axis)
    return (shape_of(x)[axis] - 1) - reversed_along(ascending, axis)


@offered("a|x; axis kind order stable descending")
def argsort(x: Any, *, axis: int | None = -1, descending: bool = False) -> Wire:
    x = emit("reshape", x, shape=(-1,)) if axis is None else x
    return box("argsort_descending" if descending else "argsort", x, axis=-1 if axis is None else axis)


@defined("a|x; axis kind order stable descending")
def sort(x: Wire, *, axis: int | None = -1, descending: bool = False) -> Wire:
    x, axis = (flattened(x), -1) if axis is None else (x, axis)
    if descending:
        return reversed_along(sort(reversed_along(x, back_axis(x, axis)), axis=axis), back_axis(x, axis))
    return take_along_axis(x, argsort(x, axis=axis), axis=axis)


@definition
def partitioned(x: Wire, *, first: Size, last: Size, axis: int, positions: bool) -> Wire:
    """A full sort is one of the answers that NumPy allows. Native code sorts from `first` up to `last`."""
    return argsort(x, axis=axis) if positions else sort(x, axis=axis)


def _partition(x: Wire, kth: Size | tuple[Size, ...], axis: int | None, positions: bool) -> Wire:
    x, axis = along(x, axis)
    length = shape_of(x)[axis]
    first: Size = length
    last: Size = 0
    for place in as_tuple(kth):
        cause = f"has kth={place}, which is out of bounds for an axis of {length}"
        insist(sized("kth", place, None) + 1, length, cause)
        insist(-place, length, cause)
        place -= length * maximum(minimum(place, 0), -1)
        first, last = minimum(first, place), maximum(last, place + 1)
    axis %= len(shape_of(x))
    return partitioned(x, first=minimum(first, last), last=last, axis=axis, positions=positions)


@defined("a; kth axis kind order")
def argpartition(x: Wire, *, kth: Any, axis: int | None = -1) -> Wire:
    return _partition(x, kth, axis, positions=True)


@defined("a; kth axis kind order")
def partition(x: Wire, *, kth: Any, axis: int | None = -1) -> Wire:
    return _partition(x, kth, axis, positions=False)


@defined("x; k axis largest", outputs=2)
def top_k(x: Wire, *, k: Size, axis: int = -1, largest: bool = True) -> tuple[Wire, Wire]:
    axis = back_axis(x, axis)
    insist(sized("k", k), shape_of(x)[axis], f"cannot take {k} entries from an axis of {shape_of(x)[axis]}")
    indices = sliced(argsort(x, axis=axis, descending=largest), axis, 0, k)
    return take_along_axis(x, indices, axis=axis), indices


def _sorted_rows(x: Wire, axis: Axes, keepdims: bool) -> tuple[Wire, tuple[Size, ...]]:
    """The reduced axes as one sorted last axis, and the shape of a statistic of each row.

    A NaN ends each row, so that an empty row has something to read.
    """
    real_only(x)
    shape = ranked(x)
    axes = front_axes(shape, axis)
    others = [size for place, size in enumerate(shape) if place not in axes]
    rows = moved(cast(x, working(mean_dtype(x))), axes, range(-len(axes), 0))
    rows = sort(reshape(rows, (*others, product(shape[place] for place in axes))))
    kept = [1 if place in axes else size for place, size in enumerate(shape)]
    return padded(rows, -1, (0, 1), (0, math.nan)), tuple(kept if keepdims else others)


@defined("a; axis out overwrite_input keepdims")
def median(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    rows, shape = _sorted_rows(x, axis, keepdims)
    length = tensor(shape_of(rows)[-1] - 1)
    low, high, last = (gather(rows, place, -1) for place in ((length - 1) // 2, length // 2, length - 1))
    middle = where(equals(length % 2, 1), low, (low + high) / 2)
    return cast(reshape(where(isnan(last), last, middle), shape), mean_dtype(x))


def _quantiles(x: Wire, q: Any, whole: int, axis: Axes, keepdims: bool) -> Wire:
    if dtype_of(x) is bool_:
        raise Mismatch("is not defined on bools: cast them")
    fractions = np.array([number("q", each) / whole for each in as_tuple(q)])
    if not np.all((fractions >= 0) & (fractions <= 1)):
        raise Mismatch(f"needs q from 0 to {whole}, not {q}", None)
    dtype = f64 if isinstance(q, tuple) else mean_dtype(x)
    rows, shape = _sorted_rows(x, axis, keepdims)
    last = tensor(shape_of(rows)[-1] - 2)
    places = tensor(fractions) * greatest(last, 0)
    below = cast(floor(places), i64)
    rows, share = cast(rows, working(dtype)), cast(places - below, working(dtype))
    low, high = gather(rows, below, -1), gather(rows, least(below + 1, last), -1)
    between = where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    largest = gather(rows, reshape(last, (1,)), -1)
    result = moved(where(isnan(largest), largest, between), [-1], [0])
    return cast(reshape(result, (len(q), *shape) if isinstance(q, tuple) else shape), dtype)


@defined("a; q axis out overwrite_input method keepdims weights")
def quantile(x: Wire, *, q: Any, axis: Axes = None, keepdims: bool = False) -> Wire:
    return _quantiles(x, q, 1, axis, keepdims)


@defined("a; q axis out overwrite_input method keepdims weights")
def percentile(x: Wire, *, q: Any, axis: Axes = None, keepdims: bool = False) -> Wire:
    return _quantiles(x, q, 100, axis, keepdims)


@offered("a|x1 v|x2; side sorter")
def searchsorted(table: Any, values: Any, *, side: str = "left", sorter: Any = None) -> Wire:
    return box("searchsorted", table if sorter is None else gather(table, sorter, 0), values, side=side)


@definition(name="searchsorted")
def _searchsorted(table: Wire, values: Wire, *, side: str = "left") -> Wire:
    choice("side", side, ("left", "right"))
    exact_axes(table, 1, "a sorted vector")
    dtype = result_dtype(table, tensor(values))
    table, values = cast(table, dtype), tensor(cast(values, dtype))
    return _merged_counts(table, values, side) if dtype.is_complex else count_before(table, values, side=side)


@definition
def count_before(table: Wire, values: Wire, *, side: str) -> Wire:
    """Native code keeps this closed, and bisects."""
    return _merged_counts(table, values, side)


def _merged_counts(table: Wire, values: Wire, side: str) -> Wire:
    """Sorts the values in among the table, stably, and counts the table's entries before each."""
    queries = flattened(values)
    (length,), (wanted,) = ranked(table), ranked(queries)
    order = argsort(concatenate([queries, table] if side == "left" else [table, queries], 0))
    passed = emit("cumsum", order >= wanted if side == "left" else order < length)
    in_place = emit("scatter", passed, order, passed, mode="set")
    return reshape(sliced(in_place, 0, 0 if side == "left" else length, wanted), ranked(values))


@defined("x bins; right")
def digitize(x: Wire, bins: Wire, *, right: bool = False) -> Wire:
    """The bins may rise or fall."""
    (length,), side = exact_axes(bins, 1, "a vector of bins", 1), "left" if right else "right"
    ends = [sliced(each, 0, 0, minimum(length, 1)) for each in (bins, reversed_along(bins, 0))]
    falling = emit("any", ends[0] > ends[1])
    found = searchsorted(where(falling, reversed_along(bins, 0), bins), x, side=side)
    return where(falling, length - found, found)


@defined("element test_elements; assume_unique invert kind")
def isin(x: Wire, known: Wire, *, assume_unique: bool = False, invert: bool = False) -> Wire:
    is_plain = dtype_of(x) is dtype_of(known) and not is_complex(x)
    found = is_among(tensor(x), flattened(known)) if is_plain else _equals_any(x, flattened(known))
    return ~found if invert else found


@definition
def is_among(x: Wire, known: Wire) -> Wire:
    """Native code keeps this closed, and searches if there are many."""
    return _equals_any(x, known)


def _equals_any(x: Wire, known: Wire) -> Wire:
    return emit("any", equals(reshape(x, (*shape_of(x), 1)), known), axis=-1)


@defined("x xp fp; left right period")
def interp(
    x: Wire, knots: Wire, values: Wire, *, left: float | None = None, right: float | None = None
) -> Wire:
    (length,) = exact_axes(knots, 1, "a vector of points", 1)
    agree(exact_axes(values, 1, "a vector of values", 2)[0], length, "as many values as points,", 2)
    insist(1, length, "needs at least one point", 1)
    real_only(x, knots)
    if is_complex(values):
        if left is not None or right is not None:
            real_only(x, knots, values)
        return by_parts(lambda part: interp(x, knots, part), values)
    x, knots, values = (cast(each, f64) for each in (x, knots, values))
    passed = searchsorted(knots, x, side="right")
    before, after = greatest(passed - 1, 0), least(passed, length - 1)
    (x0, x1), (y0, y1) = ((gather(each, before, 0), gather(each, after, 0)) for each in (knots, values))
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    # An infinity spoils neither the knot beside it, nor what can be reached from the other end.
    y = where(isnan(y), where(equals(x, x0) | equals(y0, y1), y0, slope * (x - x1) + y1), y)
    y = where(equals(before, after), y0, y)
    y = y if left is None else where(x < x0, scalar("left", left), y)
    y = y if right is None else where(x > x1, scalar("right", right), y)
    return where(isnan(x), x, y)
