"""Histograms. Their bins are given or counted, so no size of theirs depends on values."""

from typing import Any

import numpy as np

from cospan.frontend import aliasing
from cospan.frontend.definitions import definition
from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.library.basics import (
    broadcast,
    cast,
    dtype_of,
    equals,
    exact_axes,
    flattened,
    gather,
    greatest,
    insist,
    is_integer,
    least,
    peak,
    ranked,
    real_only,
    reshape,
    result_dtype,
    sized,
    sliced,
    tensor,
    total,
    where,
)
from cospan.library.selecting import as_size, checked
from cospan.library.signatures import offered
from cospan.support.errors import TraceError
from cospan.types.dims import Size, product
from cospan.types.tensors import f64, i64


@definition(outputs=3)
def equal_bins(x: Wire, *ends: Wire, bins: Size) -> tuple[Wire, Wire, Wire]:
    """The edges, the bin of each element, and whether it lies in any."""
    real_only(x)
    x, count = flattened(cast(x, f64) if is_integer(x) else tensor(x)), sized("bins", bins, 1)
    if not ends:
        is_empty = equals(product(ranked(x)), 0)
        ends = where(is_empty, 0, -peak(-x, 0)), where(is_empty, 1, peak(x, 0))
    dtype = result_dtype(x, *ends)
    low, high = (cast(end, f64) if is_integer(end) else tensor(end) for end in ends)
    is_sound = forward("isfinite", low) & forward("isfinite", high) & (low <= high)
    half = cast(equals(low, high), dtype_of(low)) / 2
    low = checked(low - half, is_sound, "the range of a histogram must be finite, with its least value first")
    edges = forward("linspace", low, high + half, count + 1, dtype=dtype)
    first, last = gather(edges, 0, 0), gather(edges, -1, 0)
    inside = (x >= first) & (x <= last)
    guess = cast(where(inside, (x - first) / (last - first) * count, 0), i64)
    # Rounding may put an element that is beside an edge one bin off.
    guess = least(greatest(guess, 0), count - 1)
    index = guess - cast(x < gather(edges, guess, 0), i64) + cast(x >= gather(edges, guess + 1, 0), i64)
    return edges, least(index, count - 1), inside


@definition(outputs=3)
def given_bins(x: Wire, edges: Wire) -> tuple[Wire, Wire, Wire]:
    real_only(x, edges)
    x, (length,) = flattened(tensor(x)), exact_axes(edges, 1, "a vector of edges", 1)
    insist(1, length, "needs at least one edge", 1)
    rises = sliced(edges, 0, 0, length - 1) <= sliced(edges, 0, 1, length - 1)
    edges = checked(edges, rises, "the edges of a histogram must rise")
    index = least(forward("searchsorted", edges, x, side="right"), length - 1) - 1
    return edges, index, (x >= gather(edges, 0, 0)) & (x <= gather(edges, -1, 0)) & (index >= 0)


def _sums(count: Size, index: Wire, inside: Wire, weights: Wire) -> Wire:
    """What lies in no bin goes to a spare one."""
    amounts = broadcast(flattened(weights) if ranked(weights) else weights, ranked(index))
    zeros = broadcast(cast(0, dtype_of(amounts)), (count + 1,))
    return sliced(emit("scatter", zeros, where(inside, index, count), amounts, mode="add"), 0, 0, count)


def _widths(edges: Wire) -> Wire:
    count = ranked(edges)[0] - 1
    return cast(sliced(edges, 0, 1, count) - sliced(edges, 0, 0, count), f64)


@definition(name="histogram")
def _histogram(edges: Wire, index: Wire, inside: Wire, weights: Wire, *, density: bool = False) -> Wire:
    sums = _sums(ranked(edges)[0] - 1, index, inside, weights)
    return sums / _widths(edges) / total(sums, 0) if density else sums


def _bins(x: Any, bins: Any, ends: Any) -> list[Wire]:
    if isinstance(bins, str):
        raise TraceError(f"histogram does not support bins={bins!r}: give their number, or their edges")
    if lift(bins).ndim:
        results = emit_many("given_bins", x, bins)
        if isinstance(bins, Wire):  # NumPy gives back the edges that it was given.
            aliasing.may_share(results[0], bins)
        return results
    low_and_high = () if ends is None else (ends[0], ends[1])
    return emit_many("equal_bins", x, *low_and_high, bins=as_size(bins))


@offered("a; bins range density weights")
def histogram(
    x: Any, *, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Wire, Wire]:
    edges, index, inside = _bins(x, bins, range)
    amounts = np.int64(1) if weights is None else weights
    return emit("histogram", edges, index, inside, amounts, density=bool(density)), edges


@offered("a; bins range weights")
def histogram_bin_edges(x: Any, *, bins: Any = 10, range: Any = None, weights: Any = None) -> Wire:
    return _bins(x, bins, range)[0]


@definition(name="histogram2d")
def _histogram2d(
    rows: Wire, columns: Wire, index: Wire, inside: Wire, weights: Wire, *, density: bool
) -> Wire:
    shape = ranked(rows)[0] - 1, ranked(columns)[0] - 1
    sums = reshape(_sums(product(shape), index, inside, cast(weights, f64)), shape)
    areas = reshape(_widths(rows), (shape[0], 1)) * _widths(columns)
    return sums / areas / total(sums, None) if density else sums


@offered("x y; bins range density weights")
def histogram2d(
    x: Any, y: Any, *, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Wire, Wire, Wire]:
    is_pair = len(bins) == 2 if isinstance(bins, list | tuple) else lift(bins).shape[:1] == (2,)
    dtype = np.result_type(lift(x).dtype, lift(y).dtype)
    (rows, i, in_rows), (columns, j, in_columns) = (
        _bins(cast(v, dtype), bins[k] if is_pair else bins, None if range is None else range[k])
        for k, v in enumerate((x, y))
    )
    index, amounts = i * (columns.shape[0] - 1) + j, 1.0 if weights is None else weights
    sums = emit("histogram2d", rows, columns, index, in_rows & in_columns, amounts, density=bool(density))
    return sums, rows, columns
