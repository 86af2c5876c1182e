"""Results whose size values decide: the positions of a mask, distinct values, counts and repeats.

Each has a fresh dim. Equal operands give the same dim, since `once` emits one box for them.
"""

from typing import Any

import numpy as np

from cospan.frontend import aliasing, control
from cospan.frontend.definitions import definition
from cospan.frontend.dispatch import forward
from cospan.frontend.numbering import once
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.ir.type_rules import Mismatch, NeedsRank, size_of
from cospan.library.basics import (
    agree,
    along,
    broadcast,
    cast,
    concatenate,
    differs,
    dtype_of,
    equals,
    exact_axes,
    flattened,
    gather,
    greatest,
    insist,
    is_integer,
    least,
    moved,
    peak,
    positions,
    ranked,
    reshape,
    sliced,
    tensor,
    total,
    where,
)
from cospan.library.signatures import offered
from cospan.support.errors import TraceError
from cospan.types.dims import Size, product
from cospan.types.tensors import UNKNOWN, TensorType, bool_, f64, i64


def _fresh(count: Wire, limit: Size | None) -> Size:
    size: Size = emit("fresh_size", count, limit=limit).type.size
    return size


def checked(x: Wire, holds: Wire, message: str, error: str = "ValueError") -> Wire:
    return emit("guard", x, holds, message=message, error=error)


def is_value(x: object) -> bool:
    """Whether it is a tensor, and no size. That waits for its type, unless it comes from sizes alone."""
    if isinstance(x, Wire) and x.type is UNKNOWN and not x.static and not x.builder.definition:
        raise NeedsRank("whether a size is given as a Nat or as a tensor")
    return isinstance(x, Wire) and isinstance(x.type, TensorType) and size_of(x.type) is None


def as_size(x: Any) -> Any:
    """An integer tensor as a size. Anything else stays as it is."""
    is_count = isinstance(x, Wire) and isinstance(x.type, TensorType) and x.type.dtype.is_integer
    return once("fresh_size", x)[0] if is_count and not x.type.shape else x


def _integers(x: Wire, what: str) -> Wire:
    if not is_integer(x):
        raise Mismatch(f"needs integers as its {what}, but gets {x.type}")
    return cast(x, i64)


def _tally(size: Size, places: Wire, amounts: Any = 1) -> Wire:
    amounts = broadcast(amounts, ranked(places))
    return emit("scatter", broadcast(cast(0, dtype_of(amounts)), (size,)), places, amounts, mode="add")


@definition
def resized(x: Wire, *, axis: int, size: Size) -> Wire:
    """The same array with another name for the length of an axis, which is tested when the program runs."""
    insist(ranked(x)[axis], size, f"needs an axis of {size}, but gets {ranked(x)[axis]}")
    insist(size, ranked(x)[axis], f"needs an axis of {size}, but gets {ranked(x)[axis]}")
    return sliced(x, axis, 0, size)


@definition(outputs=2)
def true_places(mask: Wire) -> tuple[Wire, Wire]:
    """A vector that starts with the true positions, and their number. Native code keeps this closed.

    Each true position goes to its rank among them, and the others to one spare place.
    """
    (length,), ones = ranked(mask), cast(mask, i64)
    places = where(mask, emit("cumsum", ones) - 1, length)
    packed = emit("scatter", broadcast(0, (length + 1,)), places, positions(length), mode="set")
    return sliced(packed, 0, 0, length), total(ones, 0)


@definition(name="flatnonzero")
def _flatnonzero(x: Wire) -> Wire:
    places, count = true_places(flattened(cast(x, bool_)))
    return sliced(places, 0, 0, _fresh(count, ranked(places)[0]))


@offered("a|x")
def flatnonzero(x: Any) -> Wire:
    lift(x).ndim  # noqa: B018 (`x[mask]` can share this dim only once it knows its mask for one)
    return once("flatnonzero", x)[0]


@definition(outputs=lambda attrs: attrs["count"])
def coordinates(flat: Wire, like: Wire, *, count: int) -> tuple[Wire, ...]:
    shape = exact_axes(like, count, f"{count} axes", 1)
    rows = [flat // greatest(product(shape[axis + 1 :]), 1) for axis in range(count)]
    return (rows[0], *(row % greatest(size, 1) for row, size in zip(rows[1:], shape[1:])))


@offered("a|x")
def nonzero(x: Any) -> tuple[Wire, ...]:
    rank = lift(x).ndim
    if not rank:
        raise TraceError("nonzero and a mask need at least one axis: write np.atleast_1d(x), or use np.where")
    flat = flatnonzero(x)
    return (flat,) if rank == 1 else tuple(emit_many("coordinates", flat, x, count=rank))


@offered("a")
def argwhere(x: Any) -> Wire:
    rows: Wire = (
        forward("stack", list(nonzero(x)), axis=1) if lift(x).ndim else flatnonzero(x)[:, None][:, :0]
    )
    return rows


@offered("*args", name="ix_")
def _open_mesh(*indices: Any) -> tuple[Wire, ...]:
    grids, ones = [], (1,) * len(indices)
    for axis, given in enumerate(indices):
        if (x := lift(given)).ndim != 1:
            raise TraceError(f"ix_ needs vectors, but gets {x.type}")
        places = flatnonzero(x) if x.dtype == np.bool_ else x
        grids.append(emit("reshape", places, shape=(*ones[:axis], places.shape[0], *ones[axis + 1 :])))
        if places is x and isinstance(given, Wire):
            aliasing.may_share(grids[-1], given)
    return tuple(grids)


@offered("condition a; axis out")
def compress(condition: Any, x: Any, *, axis: int | None = None) -> Wire:
    if lift(condition).ndim != 1:
        raise TraceError(f"compress needs a vector as its condition, but gets {lift(condition).type}")
    taken: Wire = forward("take", x, flatnonzero(condition), axis=axis)
    return taken


@offered("condition arr")
def extract(condition: Any, x: Any) -> Wire:
    taken: Wire = forward("take", x, flatnonzero(condition))
    return taken


@definition(outputs=2)
def span(start: Wire, stop: Wire, length: Wire, *, backward: bool = False) -> tuple[Size, Size]:
    """Where the stretch that a slice steps through begins, and how long it is."""
    size, ends = length.type.size, []
    for end in (stop, start) if backward else (start, stop):
        exact_axes(end, 0, "one integer as a slice's bound")
        end = _integers(end, "slice's bounds")
        end = least(where(end < 0, end + size, end), size) + int(backward)
        ends.append(least(greatest(end, 0), size))
    count = _fresh(greatest(ends[1] - ends[0], 0), size)
    return _fresh(ends[0], size), count


def _row_order(rows: Wire) -> Wire:
    """Sorts rows as words are sorted: stably by each column, from the last."""

    def step(order: Wire, column: Wire) -> tuple[Wire, None]:
        return gather(order, forward("argsort", gather(column, order, 0)), 0), None

    order: Wire = control.scan(step, positions(ranked(rows)[0]), moved(rows, [0], [1]), reverse=True)[0]
    return order


@definition(name="unique", outputs=4)
def _unique(x: Wire, *, axis: int | None = None, equal_nan: bool = True) -> tuple[Wire, ...]:
    """The distinct values, where each first occurs, which one each element is, and how often each occurs."""
    shape, (x, at) = ranked(x), along(tensor(x), axis)
    length, is_vector = ranked(x)[at], len(ranked(x)) == 1
    rows = (
        x if is_vector else reshape(moved(x, [at], [0]), (length, product(ranked(moved(x, [at], [0]))[1:])))
    )
    order, place = forward("argsort", rows) if is_vector else _row_order(rows), positions(length)
    ordered = gather(rows, order, 0)
    before = gather(ordered, greatest(place - 1, 0), 0)
    changes = differs(ordered, before)
    if not is_vector:
        changes = emit("any", changes, axis=1)
    elif equal_nan and dtype_of(x).is_inexact:
        changes = changes & (equals(ordered, ordered) | equals(before, before))
    is_first = changes | equals(place, 0)
    starts, group = _flatnonzero(is_first), emit("cumsum", cast(is_first, i64)) - 1
    index, inverse = gather(order, starts, 0), emit("scatter", group, order, group, mode="set")
    # A vector's values and counts need only the sorted values, which is quicker than their positions.
    values = gather(ordered, starts, 0) if is_vector else gather(x, index, at)
    ends = sliced(concatenate([starts, broadcast(cast(length, i64), (1,))], 0), 0, 1, ranked(starts)[0])
    return values, index, reshape(inverse, shape) if axis is None else inverse, ends - starts


@offered("ar; return_index return_inverse return_counts axis equal_nan sorted")
def unique(
    x: Any,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    values, *others = once("unique", x, axis=axis, equal_nan=bool(equal_nan))
    asked = [wire for wire, flag in zip(others, (return_index, return_inverse, return_counts)) if flag]
    return (values, *asked) if asked else values


def _offer_unique(name: str) -> None:
    """The array API's forms give named tuples, and each NaN is a value of its own."""

    def run(x: Any) -> Any:
        parts = once("unique", x, axis=None, equal_nan=False)
        if name == "unique_values":
            return parts[0]
        found = dict(zip(("values", "indices", "inverse_indices", "counts"), parts))
        kind = type(getattr(np, name)(np.zeros(0)))
        return kind(*(found[field] for field in kind._fields))

    offered("x", name=name)(run)


for _name in ("unique_all", "unique_counts", "unique_inverse", "unique_values"):
    _offer_unique(_name)


@offered("ar1 ar2")
def union1d(a: Any, b: Any) -> Any:
    return unique(forward("concatenate", [forward("ravel", a), forward("ravel", b)]))


@offered("ar1 ar2; assume_unique")
def intersect1d(a: Any, b: Any, *, assume_unique: bool = False) -> Wire:
    values = unique(cast(a, np.result_type(lift(a).dtype, lift(b).dtype)))
    return extract(forward("isin", values, b), values)


@offered("ar1 ar2; assume_unique")
def setdiff1d(a: Any, b: Any, *, assume_unique: bool = False) -> Wire:
    values = a if assume_unique else unique(a)
    return extract(~forward("isin", values, b), values)


@definition
def bin_count(x: Wire) -> Size:
    """One more than the greatest value."""
    exact_axes(x, 1, "a vector")
    values, bits = _integers(x, "values"), dtype_of(x).bits
    count = checked(greatest(peak(values, 0), -1) + 1, values >= 0, "bincount takes no negative values")
    return _fresh(count, 1 << bits if bits <= 16 else None)


@definition(name="bincount")
def _bincount(x: Wire, weights: Wire | None = None, *, size: Size) -> Wire:
    if weights is None:
        return _tally(size, cast(x, i64))
    agree(exact_axes(weights, 1, "a vector of weights", 1)[0], ranked(x)[0], "as many weights as values,", 1)
    return _tally(size, cast(x, i64), emit("cast_same_kind", weights, dtype=f64))


@offered("x weights?; minlength")
def bincount(x: Any, weights: Any = None, *, minlength: Any = 0) -> Wire:
    if isinstance(minlength, int) and minlength < 0:
        raise TraceError(f"bincount needs a minlength of at least 0, not {minlength}")
    size = greatest(once("bin_count", x)[0], as_size(minlength))
    return emit("bincount", x, *([] if weights is None else [weights]), size=size)


@definition
def repeated_positions(counts: Wire, length: Wire) -> Wire:
    """Each position as often as its count says: the number of runs that have ended so far."""
    counts = broadcast(_integers(counts, "repeats"), (length.type.size,))
    size = _fresh(checked(total(counts, 0), counts >= 0, "repeats may not be negative"), None)
    return emit("cumsum", sliced(_tally(size + 1, emit("cumsum", counts)), 0, 0, size))
