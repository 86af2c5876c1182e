"""What a reduction has so far, in each lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cospan.backends.llvm.elementwise import FUSED_ADD, emit_elementwise
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder
from cospan.types.tensors import DType, i64, integer_limits

COMBINE = {
    **dict.fromkeys(("max", "cummax", "argmax"), "maximum"),
    **dict.fromkeys(("min", "cummin", "argmin"), "minimum"),
    **dict.fromkeys(("prod", "cumprod"), "multiply"),
    "sum": FUSED_ADD,
    "cumsum": "add",
}

Values = Sequence[ir.Value]


def identity(kind: str, dtype: DType, lanes: int | None) -> ir.Value:
    if COMBINE[kind] in ("maximum", "minimum"):
        ends = (-math.inf, math.inf) if dtype.is_float else integer_limits(dtype)
        return memory.constant(dtype, ends[COMBINE[kind] == "minimum"], lanes)
    # A running sum starts with its first term as it is, and only -0.0 leaves a -0.0 alone.
    return memory.constant(dtype, {"sum": 0.0, "cumsum": -0.0}.get(kind, 1.0), lanes)


class Total:
    """It takes values like the arguments of its sink, and gives such values. The last is what is stored."""

    def __init__(self, b: Builder, kind: str, dtype: DType, lanes: int | None) -> None:
        self.b, self.kind, self.dtype = b, kind, dtype
        self.held = [b.variable(value) for value in self.initial(lanes)]

    def initial(self, lanes: int | None) -> Values:
        return [identity(self.kind, self.dtype, lanes)]

    def combined(self, x: Values, y: Values) -> Values:
        """Of two sets of lanes."""
        return [emit_elementwise(self.b, COMBINE[self.kind], self.dtype, [*x, *y])]

    def followed(self, x: Values, y: Values) -> Values:
        """Of what is held, and the next element."""
        return self.combined(x, y)

    def include(self, values: Values) -> None:
        for variable, value in zip(self.held, self.followed(self.state(), values), strict=True):
            variable.set(value)

    def fold(self, lanes: int | None) -> None:
        """Combines the lanes into fewer, or into a scalar."""
        b, values = self.b, self.state()
        while (count := values[0].type.count) > (lanes or 1):
            halves = range(count // 2), range(count // 2, count)
            values = self.combined(*([b.shuffle(value, half) for value in values] for half in halves))
        self.held = [b.variable(value if lanes else b.first_lane(value)) for value in values]

    def state(self) -> Values:
        return [variable.get() for variable in self.held]

    def result(self) -> Values:
        return self.state()


class _Extreme(Total):
    """NaN is kept on the side, which leaves one instruction in the chain of comparisons."""

    def initial(self, lanes: int | None) -> Values:
        return [*super().initial(lanes), memory.constant(self.dtype, 0, lanes)]

    def _better(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp(">" if self.kind.endswith("max") else "<", x, y), x, y)

    def combined(self, x: Values, y: Values) -> Values:
        return [self._better(x[0], y[0]), self.b.fadd(x[1], y[1])]

    def followed(self, x: Values, y: Values) -> Values:
        return [self._better(x[0], y[0]), self.b.select(self.b.fcmp("!=", y[0], y[0]), y[0], x[1])]

    def result(self) -> Values:
        best, nans = self.state()
        return [self.b.select(self.b.fcmp("!=", nans, nans), nans, best)]


class _Place(Total):
    """An extreme, or a NaN, and the first place that has it. If nothing beats the identity, that is 0."""

    def initial(self, lanes: int | None) -> Values:
        return [*super().initial(lanes), memory.constant(i64, 0, lanes)]

    def _beats(self, new: ir.Value, old: ir.Value) -> Lanes:
        x, y = (Lanes(self.b, value, not self.dtype.is_unsigned) for value in (new, old))
        is_no_better = x <= y if self.kind == "argmax" else x >= y
        return ~(is_no_better | y.is_nan() if self.dtype.is_float else is_no_better)

    def _chosen(self, takes_second: Lanes, x: Values, y: Values) -> Values:
        return [self.b.select(takes_second.value, second, first) for first, second in zip(x, y)]

    def combined(self, x: Values, y: Values) -> Values:
        is_earlier = Lanes(self.b, y[1]) < Lanes(self.b, x[1])
        return self._chosen(self._beats(y[0], x[0]) | (is_earlier & ~self._beats(x[0], y[0])), x, y)

    def followed(self, x: Values, y: Values) -> Values:
        return self._chosen(self._beats(y[0], x[0]), x, y)


def total_for(kind: str, dtype: DType, is_inner: bool) -> Callable[[Builder, str, DType, int | None], Total]:
    if kind in ("argmax", "argmin"):
        return _Place
    return _Extreme if is_inner and kind.endswith(("max", "min")) and dtype.is_float else Total
