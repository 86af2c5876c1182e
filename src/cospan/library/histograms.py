"""`np.histogram`. Its bins are given or counted, so no size of it depends on values."""

from typing import Any

import numpy as np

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


@definition(name="histogram")
def _histogram(edges: Wire, index: Wire, inside: Wire, weights: Wire, *, density: bool = False) -> Wire:
    count, amounts = ranked(edges)[0] - 1, flattened(weights) if ranked(weights) else tensor(weights)
    zeros, amounts = broadcast(cast(0, dtype_of(amounts)), (count + 1,)), broadcast(amounts, ranked(index))
    sums = sliced(emit("scatter", zeros, where(inside, index, count), amounts, mode="add"), 0, 0, count)
    if not density:
        return sums
    return sums / cast(sliced(edges, 0, 1, count) - sliced(edges, 0, 0, count), f64) / total(sums, 0)


def _bins(x: Any, bins: Any, ends: Any) -> list[Wire]:
    if isinstance(bins, str):
        raise TraceError(f"histogram does not support bins={bins!r}: give their number, or their edges")
    if lift(bins).ndim:
        return emit_many("given_bins", x, bins)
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
