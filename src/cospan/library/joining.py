"""Joining arrays, splitting them, and repeating, rolling and padding them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from cospan.frontend.definitions import definition, require
from cospan.frontend.dispatch import forward
from cospan.frontend.numbering import once
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.ir.traits import Trait
from cospan.ir.type_rules import BoundsMismatch, Mismatch
from cospan.library.basics import (
    Axes,
    agree,
    along,
    as_tuple,
    back_axis,
    broadcast,
    cast,
    choice,
    concatenate,
    count,
    differs,
    dtype_of,
    flattened,
    gather,
    greatest,
    insist,
    least,
    positions,
    ranked,
    replaced,
    reshape,
    rint,
    shape_of,
    sized,
    sliced,
    tensor,
)
from cospan.library.reductions import mean
from cospan.library.selecting import compress, is_value
from cospan.library.shapes import atleast, expand_dims, ravel, squeeze
from cospan.library.signatures import box, defined, offered, plain
from cospan.library.slices import python_slice
from cospan.support.errors import CheckError, TraceError
from cospan.types.claims import Condition, decide_equal
from cospan.types.dims import Dim, Size, minimum, same
from cospan.types.tensors import bool_

MAX_PARTS = 10_000
"""How many pieces one box may split an array into."""


@offered("[arrays]; axis out dtype! casting", "concat")
def _concatenate(*arrays: Any, axis: int | None = 0) -> Wire:
    return box(
        "concatenate", *(map(ravel, arrays) if axis is None else arrays), axis=0 if axis is None else axis
    )


@offered("arr values; axis")
def append(x: Any, values: Any, *, axis: int | None = None) -> Wire:
    return _concatenate([x, values], axis=axis)


def _at_least_one(arrays: tuple[Wire, ...]) -> None:
    if not arrays:
        raise Mismatch("needs at least one array", None)


@defined("[arrays]; axis out dtype! casting")
def stack(*arrays: Wire, axis: int = 0) -> Wire:
    _at_least_one(arrays)
    return concatenate([expand_dims(x, axis=count("axis", axis, None)) for x in arrays], axis)


@defined("[tup]; dtype! casting")
def hstack(*arrays: Wire) -> Wire:
    _at_least_one(arrays)
    return concatenate([atleast(x, ndim=1) for x in arrays], int(len(ranked(arrays[0])) > 1))


@defined("[tup]; dtype! casting")
def vstack(*arrays: Wire) -> Wire:
    return concatenate([atleast(x, ndim=2) for x in arrays], 0)


@defined("[tup]")
def dstack(*arrays: Wire) -> Wire:
    return concatenate([atleast(x, ndim=3) for x in arrays], 2)


@defined("[tup]")
def column_stack(*arrays: Wire) -> Wire:
    return concatenate([x if len(ranked(x)) > 1 else reshape(x, (*ranked(x), 1, 1)[:2]) for x in arrays], 1)


@offered("arrays")
def block(arrays: Any) -> Wire:
    def leaves(part: Any) -> list[Any]:
        return [leaf for each in part for leaf in leaves(each)] if isinstance(part, list) else [part]

    def depth(part: Any) -> int:
        depths = set(map(depth, part)) if isinstance(part, list) else {-1}
        if len(depths) != 1:
            raise TraceError("block needs lists that are not empty, all nested equally deep")
        return depths.pop() + 1

    def joined(part: Any) -> Wire:
        if isinstance(part, list):
            return emit("concatenate", *map(joined, part), axis=-depth(part))
        return expand_dims(part, axis=tuple(range(rank - lift(part).ndim)))

    rank = max(depth(arrays), *(lift(leaf).ndim for leaf in leaves(arrays)))
    return joined(arrays)


@offered("arr; obj axis")
def delete(x: Any, *, obj: Any, axis: int | None = None) -> Wire:
    if not any(map(is_value, as_tuple(obj))):
        return box("delete", x, obj=obj, axis=axis)
    x, places = emit("reshape", x, shape=(-1,)) if axis is None else lift(x), lift(obj)
    kept = forward("setitem", emit("broadcast_to", np.True_, shape=(x.shape[axis or 0],)), False, key=places)
    return compress(kept, x, axis=axis or 0)


@definition(name="delete")
def _delete(x: Wire, *, obj: Any, axis: int | None = None) -> Wire:
    x, axis = along(x, axis)
    length, places = shape_of(x)[axis], {count("obj", place, None) for place in as_tuple(obj)}
    for place in places:
        cause = f"has the index {place}, which is out of bounds for an axis of {length}"
        insist(place + 1 if place >= 0 else -place, length, cause, error=BoundsMismatch)
    if isinstance(length, int):
        places = {place % length for place in places}
    cuts = [place if place >= 0 else length + place for place in sorted(places, key=lambda p: (p < 0, p))]
    return concatenate(
        [sliced(x, axis, low + 1, high - low - 1) for low, high in pairwise((-1, *cuts, length))], axis
    )


def _part_count(attrs: Mapping[str, Any]) -> int:
    sections = attrs["sections"]
    parts = len(sections) + 1 if isinstance(sections, tuple) else sections
    if type(parts) is not int or not 0 < parts <= MAX_PARTS:
        ways = f"at a list of positions, or into 1 to {MAX_PARTS} parts"
        raise CheckError(f"an array splits {ways}, not {sections!r:.80}")
    return parts


@definition(name="split", outputs=_part_count, traits=Trait.CUTS)
def _split(
    x: Wire, *, sections: int | tuple[Size, ...], axis: int = 0, even: bool = True
) -> tuple[Wire, ...]:
    axis = back_axis(x, axis)
    length = shape_of(x)[axis]
    if isinstance(sections, tuple):
        return tuple(
            python_slice(x, axis, start, stop, 1) for start, stop in pairwise((None, *sections, None))
        )
    if even:
        require(
            Condition.divides(sections, length),
            f"cannot split an axis of {length} into {sections} equal parts",
        )
    each, longer = length // sections, 0 if even else length % sections
    starts = [part * each + minimum(part, longer) for part in range(sections + 1)]
    return tuple(sliced(x, axis, start, stop - start) for start, stop in pairwise(starts))


@offered("ary; sections|indices_or_sections axis")
def split(x: Any, *, sections: Any, axis: int = 0) -> list[Wire]:
    return list(emit_many("split", x, sections=plain(sections), axis=plain(axis)))


@offered("ary; sections|indices_or_sections axis")
def array_split(x: Any, *, sections: Any, axis: int = 0) -> list[Wire]:
    return list(emit_many("split", x, sections=plain(sections), axis=plain(axis), even=False))


@offered("ary; sections|indices_or_sections")
def hsplit(x: Any, *, sections: Any) -> list[Wire]:
    return split(x, sections, int(lift(x).ndim > 1))


@offered("ary; sections|indices_or_sections")
def vsplit(x: Any, *, sections: Any) -> list[Wire]:
    if lift(x).ndim < 2:
        raise CheckError("vsplit needs at least 2 axes")
    return split(x, sections, 0)


@offered("x; axis")
def unstack(x: Any, *, axis: int = 0) -> tuple[Wire, ...]:
    length = shape_of(x := lift(x))[back_axis(x, axis)] if lift(x).ndim else back_axis(lift(x), axis)
    if not isinstance(length, int):
        raise TraceError(f"unstack cannot make {length} wires: loop over that axis with cs.scan")
    return tuple(squeeze(part, axis=axis) for part in split(x, length, axis)) if length else ()


def _repeated(x: Wire, axis: int, times: Size, inner: bool) -> Wire:
    """Each element (`inner`) or the whole axis, several times over."""
    shape, length = shape_of(x), shape_of(x)[axis]
    if same(times, 1):
        return x
    spaced = reshape(x, replaced(shape, axis, *((length, 1) if inner else (1, length))))
    copies = broadcast(spaced, replaced(shape, axis, *((length, times) if inner else (times, length))))
    return reshape(copies, replaced(shape, axis, length * times))


@defined("A|x; reps|repetitions")
def tile(x: Wire, *, reps: Size | tuple[Size, ...]) -> Wire:
    counts = as_tuple(reps)
    x = reshape(x, (*[1] * (len(counts) - len(ranked(x))), *ranked(x)))
    for axis, times in enumerate(counts, -len(counts)):
        x = _repeated(x, axis, sized("reps", times), inner=False)
    return x


@offered("a|x; repeats axis")
def repeat(x: Any, *, repeats: Any, axis: int | None = None) -> Wire:
    counts = lift(repeats) if isinstance(repeats, list | tuple) and any(map(is_value, repeats)) else repeats
    if not is_value(counts):
        return box("repeat", x, repeats=repeats, axis=axis)
    x = emit("reshape", x, shape=(-1,)) if axis is None else lift(x)
    return gather(x, once("repeated_positions", counts, x.shape[axis or 0])[0], axis or 0)


@definition(name="repeat")
def _repeat(x: Wire, *, repeats: Size | tuple[int, ...], axis: int | None = None) -> Wire:
    x, axis = along(x, axis)
    counts = as_tuple(repeats)
    if len(counts) == 1:
        return _repeated(x, axis, sized("repeats", counts[0]), inner=True)
    agree(shape_of(x)[axis], len(counts), "an axis of")
    times = np.array([count("repeats", n) for n in counts], np.intp)
    return gather(x, np.repeat(np.arange(len(counts)), times), axis)


@defined("a|x; shift axis")
def roll(x: Wire, *, shift: Size | tuple[Size, ...], axis: Axes = None) -> Wire:
    if axis is None:
        return reshape(roll(flattened(x), shift=shift, axis=0), ranked(x))
    shifts, axes = as_tuple(shift), as_tuple(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise Mismatch(f"is given {len(shifts)} shifts for {len(axes)} axes", None)
    for by, place in zip(shifts * len(axes), axes * len(shifts) if len(axes) == 1 else axes):
        by, place = sized("shift", by, None), back_axis(x, place)
        length = shape_of(x)[place]
        if isinstance(length, Dim) or isinstance(by, Dim):
            x = gather(x, (positions(length) - by) % length, place)
        elif length and (by := by % length):
            x = concatenate([sliced(x, place, length - by, by), sliced(x, place, 0, length - by)], place)
    return tensor(x)


def _pairs(name: str, value: Any, rank: int) -> list[tuple[Any, Any]]:
    """A value for each end of each axis, broadcast as `np.pad` does."""
    rows = (
        value
        if isinstance(value, tuple) and all(isinstance(row, tuple) for row in value)
        else (as_tuple(value),)
    )
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise Mismatch(
            f"needs (before, after) for each of {rank} axes as its {name}, not {value!r:.80}", None
        )
    return [(row[0], row[-1]) for row in (rows * rank)[:rank]]


def _padded_positions(mode: str, length: Size, before: Size, after: Size) -> Wire:
    place = positions(before + length + after) - before
    if mode == "edge":
        return least(greatest(place, 0), length - 1)
    if mode == "wrap":
        return place % length
    period = 2 * length - 2 if mode == "reflect" else 2 * length
    place = place % period
    return least(place, period - (mode == "symmetric") - place)


def padded(x: Wire, axis: int, widths: tuple[Size, Size], fills: tuple[Any, Any]) -> Wire:
    """The array between two blocks, along one axis."""
    before, after = (
        [] if same(width, 0) else [broadcast(cast(fill, dtype_of(x)), replaced(shape_of(x), axis, width))]
        for width, fill in zip(widths, fills)
    )
    return concatenate([*before, x, *after], axis)


@defined("array|x; pad_width mode constant_values stat_length end_values reflect_type")
def pad(x: Wire, *, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Wire:
    choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap", "maximum", "minimum", "mean"))
    x, rank = tensor(x), len(ranked(x))
    fills = _pairs("constant_values", constant_values, rank)
    for axis, widths in enumerate(_pairs("pad_width", pad_width, rank)):
        before, after = (sized("pad_width", width) for width in widths)
        length = ranked(x)[axis]
        if decide_equal(before + after, 0):
            continue
        if mode != "constant":
            insist(
                minimum(before + after, 1), length, f"cannot extend the empty axis {axis} in mode {mode!r}"
            )
        if mode == "constant":
            x = padded(x, axis, (before, after), fills[axis])
        elif mode == "mean":
            level = mean(x, axis=axis, keepdims=True)
            x = padded(x, axis, (before, after), (rint(level) if dtype_of(x).is_integer else level,) * 2)
        elif mode in ("maximum", "minimum"):
            x = padded(x, axis, (before, after), (emit(mode[:3], x, axis=axis, keepdims=True),) * 2)
        else:
            x = gather(x, _padded_positions(mode, length, before, after), axis)
    return x


@definition(name="diff")
def _diff(x: Wire, *, n: int = 1, axis: int = -1) -> Wire:
    if count("n", n) > MAX_PARTS:
        raise Mismatch(f"takes at most {MAX_PARTS} differences, not {n}", None)
    axis = back_axis(x, axis) if n else axis
    for _ in range(n):
        later, earlier = python_slice(x, axis, 1, None, 1), python_slice(x, axis, None, -1, 1)
        x = differs(later, earlier) if dtype_of(x) is bool_ else later - earlier
    return x


@definition
def edge_like(value: Wire, x: Wire, *, axis: int) -> Wire:
    """A scalar as one more entry along an axis of `x`. Any other value stays as it is."""
    return value if shape_of(value) else broadcast(value, replaced(shape_of(x), back_axis(x, axis), 1))


@offered("a|x; n axis prepend append")
def diff(x: Any, *, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Wire:
    before, after = ([] if end is None else [edge_like(end, x, axis=axis)] for end in (prepend, append))
    return box("diff", concatenate([*before, x, *after], axis) if n else x, n=n, axis=axis)
