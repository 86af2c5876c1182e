"""Selections that leave a branch or a loop's round: each is padded to a limit, with its size beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire, emit, lift
from cospan.types.dims import Dim, Size, maximum, same, symbols
from cospan.types.fresh import limit_of
from cospan.types.ranges import largest
from cospan.types.tensors import TensorType, i64

Pair = tuple[Any, Any]


def _shape(value: object) -> tuple[Size, ...] | None:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    return value.type.shape if isinstance(value, Wire) and type(value.type) is TensorType else None


def limits_of(dims: Sequence[Dim]) -> dict[str, Size]:
    """For those of some fresh dims that have a limit: one that names as few of them as it can."""
    limits: dict[str, Size] = {}
    for dim in dims:
        if (limit := limit_of(dim)) is not None:
            limits[str(dim)] = maximum(largest(limit, limits), 0)
    return limits


def length_of(x: Any, axis: int) -> Wire:
    return emit("cast", emit("size_of", x, axis=axis), dtype=i64)


def padded_to(value: Any, axis: int, limit: Size) -> Wire:
    x = lift(value)
    whole = (*x.type.shape[:axis], limit, *x.type.shape[axis + 1 :])
    zeros = emit("broadcast_to", emit("cast", 0, dtype=x.type.dtype), shape=whole)
    return emit("update_slice", zeros, x, np.int64(0), axis=axis)


class Padding:
    """For the values that two branches give. A side that is no tensor has no value there, and so no size."""

    def __init__(
        self,
        sides: Sequence[Tracer],
        outer: Sequence[Dim],
        pairs: Sequence[Pair],
        read: Callable[[int, Any], Any] = lambda side, value: value,
    ) -> None:
        """`outer` are the fresh dims from before the branch. `read` gives what a value holds on a side."""
        self._sides, self._fresh, self._read = sides, sides[0].checker.fresh, read
        self._own = [dim for dim in self._fresh if dim not in outer]
        self._limits = limits_of(self._own)
        self._counts: dict[tuple[Size, Size], tuple[Size, Pair]] = {}
        self._axes: list[dict[int, tuple[Size, Size]]] = []
        padded = list(map(self._padded, pairs)) if self._fresh else list(pairs)
        self.pairs = [*padded, *(counts for _, counts in self._counts.values())]
        """What the branches give in place of the pairs."""

    def _padded(self, pair: Pair) -> Pair:
        self._axes.append(axes := {})
        values = [self._read(side, value) for side, value in enumerate(pair)]
        shapes = [shape for shape in map(_shape, values) if shape is not None]
        if not shapes or len(shapes[0]) != len(shapes[-1]):
            return pair
        for axis, (a, b) in enumerate(zip(shapes[0], shapes[-1])):
            names, limit = symbols(a) | symbols(b), maximum(*(largest(n, self._limits) for n in (a, b)))
            if names.isdisjoint(self._own if same(a, b) else self._fresh):
                continue
            if not symbols(limit).isdisjoint(self._own):  # With no limit, the checker refuses the branch.
                continue
            counts = []
            for side, tracer in enumerate(self._sides):
                with tracer.open():
                    if _shape(x := values[side]) is None:
                        counts.append(lift(np.int64(0)))
                        continue
                    counts.append(length_of(x, axis))
                    values[side] = padded_to(x, axis, limit)
            self._counts.setdefault((a, b), (limit, (counts[0], counts[1])))
            axes[axis] = a, b
        return (values[0], values[1]) if axes else pair

    def cut(self, results: Sequence[Wire]) -> list[Wire]:
        """The results for the pairs that were given, from those for `pairs`."""
        count = len(results) - len(self._counts)
        values, sizes = list(results[:count]), {}
        for (key, (limit, _)), size in zip(self._counts.items(), results[count:]):
            sizes[key] = emit("fresh_size", size, limit=limit)
        for port, axes in enumerate(self._axes):
            for axis, key in axes.items():
                values[port] = emit("slice", values[port], axis=axis, start=0, size=sizes[key])
        return values
