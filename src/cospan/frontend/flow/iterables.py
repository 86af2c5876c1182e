"""What a `for` can go over and stay a loop: ranges, arrays, and iterators over those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cospan.frontend.building import is_tracing
from cospan.frontend.flow.blocks import Function
from cospan.frontend.flow.branches import require, truth
from cospan.frontend.flow.lists import Rows, as_array, has_rows, joined, store_of
from cospan.frontend.wire import Wire, emit, lift, table_of
from cospan.ir.type_rules import NeedsRank, as_tensor, size_of
from cospan.support.errors import TraceError, Undecidable
from cospan.types.claims import decide_at_most
from cospan.types.tensors import NatType, RecordType, ShapeType, f64, i64

_FOR_EVER = 1 << 62


@dataclass
class Counted:
    """Items by position. There are `count` of them, or none if that is negative."""

    count: Any
    item: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.count, Wire):
            advice = "only a for statement or sum() can go over it, so fill an array from np.zeros in a loop"
            raise Undecidable(f"the length {self.count!r} is not known until the program runs: {advice}")
        return map(self.item, range(self.count))


def integer(value: Any) -> Any:
    """A Python int where it is known, and otherwise a Nat or an i64."""
    if not isinstance(value, Wire):
        return range(value).stop
    if value.type.is_generic:
        raise NeedsRank("the types of its inputs")
    if (size := size_of(value.type)) is not None:
        return size if isinstance(size, int) else value + 0 if not isinstance(value.type, NatType) else value
    if as_tensor(value.type).shape or not as_tensor(value.type).dtype.is_integral:
        raise TraceError(f"range needs integers, but gets {value.type}: write int(x)")
    return emit("cast", value, dtype=i64)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Wire) and size_of(value.type) is None


def range_of(*args: Any) -> range | Counted:
    ends = list(map(integer, args))
    if not any(isinstance(end, Wire) for end in ends) or len(ends) > 3:
        return range(*ends)
    start, stop, step = [0, *ends, 1] if len(ends) == 1 else [*ends, 1][:3]
    sign = None if is_tensor(step) else decide_at_most(0, lift(step).type.size)
    if not isinstance(step, Wire):
        range(0, 0, step)
    elif sign is None:
        step = emit("cast", step, dtype=i64)
        require(step != 0, ValueError("range() arg 3 must not be zero"))
    if sign is None:
        count = -((start - stop) // step)
    else:
        span, stride = (stop - start, step) if sign else (start - stop, -step)
        count = span if isinstance(stride, int) and stride == 1 else (span + stride - 1) // stride
    return Counted(integer(count), lambda at: stepped(start, step, at))


def positions_of(*shape: Any) -> Counted:
    """`np.ndindex`"""
    sizes = list(map(integer, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape))

    def item(at: Any) -> tuple[Any, ...]:
        return tuple(at // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))

    return Counted(integer(math.prod(sizes)), item)


def stepped(start: Any, step: Any, at: Any) -> Any:
    moved = at if isinstance(step, int) and step == 1 else at * step
    value = moved if isinstance(start, int) and start == 0 else start + moved
    return emit("as_number", value) if is_tensor(value) else value


def counted_of(items: Any) -> Counted | None:
    if has_rows(items):
        array, form = as_array(items), joined(items).form.item

        def version() -> tuple[int, int]:
            return len(items), getattr(store_of(items), "writes", 0)

        first = version()
        # Python would also go over what the loop appends.
        return Counted(array.shape[0], lambda at: form(array[at]) if version() == first else Rows().refuse())
    if isinstance(items, range):
        return Counted(len(items), lambda at: stepped(items.start, items.step, at))
    if isinstance(items, Wire) and not isinstance(items.type, RecordType | ShapeType) and items.ndim:
        return Counted(items.shape[0], items.__getitem__)
    if type(items) is np.ndarray and items.ndim and items.dtype.kind in "biufc":
        return Counted(len(items), lambda at: (table_of(items) if isinstance(at, Wire) else items)[at])
    return items if isinstance(items, Counted) else None


def _pairs(pool: Counted) -> Counted:
    """`combinations(pool, 2)`. From the end, the pairs with one first item are the rows of a triangle."""
    n = pool.count if isinstance(pool.count, int) else emit("maximum", pool.count, 0)
    count = n * (n - 1) // 2

    def item(at: Any) -> tuple[Any, Any]:
        back = count - 1 - at
        root: Any
        if isinstance(back, Wire):
            root = emit(
                "as_number", emit("cast", emit("sqrt", emit("cast", 8 * back + 1, dtype=f64)), dtype=i64)
            )
        else:
            root = math.isqrt(8 * back + 1)
        row = (root - 1) // 2
        return pool.item(n - 2 - row), pool.item(n - 1 - back + row * (row + 1) // 2)

    return Counted(count, item)


def iterating(function: Function) -> Function:
    """`enumerate`, `zip`, `reversed`, `np.ndenumerate` or a function of itertools, at the head of a loop."""

    def call(*args: Any, **options: Any) -> Any:
        if function is itertools.count and not options and all(type(arg) is int for arg in args):
            start, step = args[0] if args else 0, args[1] if args[1:] else 1
            return Counted(_FOR_EVER, partial(stepped, start, step))
        if function is np.ndenumerate and isinstance(args[0], Wire):
            places = positions_of(args[0].shape)
            return Counted(places.count, lambda at: (index := places.item(at), args[0][index]))
        if (
            function is itertools.combinations
            and args[1:] == (2,)
            and is_tracing()
            and (pool := counted_of(args[0]))
        ):
            return _pairs(pool)
        sources = args[:1] if function is enumerate else args
        parts = [part for source in sources if is_tracing() and (part := counted_of(source))]
        is_product = function is itertools.product and not options
        if (
            not (is_product or function in (enumerate, zip, reversed))
            or not parts
            or len(parts) < len(sources)
        ):
            return Rows().refuse() if any(map(has_rows, args)) else function(*args, **options)
        if is_product:
            places = positions_of(*(emit("maximum", part.count, 0) for part in parts))
            return Counted(places.count, lambda at: tuple(p.item(k) for p, k in zip(parts, places.item(at))))
        count = parts[0].count
        if function is reversed:
            return Counted(count, lambda at: parts[0].item(count - 1 - at))
        if function is enumerate:
            start = args[1] if len(args) > 1 else options.get("start", 0)
            return Counted(count, lambda at: (stepped(start, 1, at), parts[0].item(at)))
        for part in parts[1:]:
            if options.get("strict") and (agree := truth(part.count == count)) is not True:
                require(lift(agree), ValueError("zip() has arguments of different lengths"))
            are_known = isinstance(count, int) and isinstance(part.count, int)
            count = min(count, part.count) if are_known else integer(emit("minimum", count, part.count))
        return Counted(count, lambda at: tuple(part.item(at) for part in parts))

    return call
