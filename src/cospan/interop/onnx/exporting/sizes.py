"""Dims as scalars that a model computes from the shapes of its inputs."""

import functools
import operator
from collections.abc import Callable, Sequence

from cospan.errors import CheckError, located
from cospan.interop.onnx.boundary import sources
from cospan.interop.onnx.exporting.writer import Value, Writer
from cospan.types.claims import Condition
from cospan.types.dims import Dim, Size, fold, same
from cospan.types.dtypes import f64, i64
from cospan.types.overflow import WORD, grows_fast

_LARGEST = 2.0**63 - 2.0**12  # Less what rounding the operands to floats may hide.


def _floor_divide(a: Value, b: Value) -> Value:
    return (a - a % b) / b


def _computed(writer: Writer, size: Size, symbol: Callable[[Dim], Value]) -> Value:
    """The size in i64. If it can outgrow that, the model stops where a step in floats shows that it does."""
    steps: list[Value] = []

    def constant(number: int) -> Value:
        if number not in WORD:
            raise CheckError(located(f"ONNX has 64 bits for a size, and {size} does not fit them"))
        return writer.constant(number)

    def watched(operate: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
        def step(a: Value, b: Value) -> Value:
            steps.append(abs(operate(a.to(f64), b.to(f64))))
            return operate(a, b)

        return step if grows_fast(size, repeats=1) else operate

    value = fold(
        size,
        const=constant,
        symbol=symbol,
        add=watched(operator.add),
        mul=watched(operator.mul),
        floordiv=_floor_divide,
        mod=operator.mod,
        min=Value.at_most,
        max=Value.at_least,
    )
    if not steps:
        return value
    wraps = functools.reduce(Value.at_least, steps) > _LARGEST
    return writer.guarded(value, wraps.to(i64), f"needs {size} to fit 64 bits")


class Sizes:
    """`read(input, axis)` gives a size of an input. Every size depends on a test of each condition."""

    def __init__(
        self,
        writer: Writer,
        shapes: Sequence[Sequence[Size]],
        read: Callable[[int, int], Value],
        conditions: Sequence[Condition],
    ) -> None:
        self.writer, self.sources, self.read, self.conditions = writer, sources(shapes), read, conditions

    def __call__(self, size: Size) -> Value:
        return self.writer.shared(("size", size), lambda: _computed(self.writer, size, self._guarded))

    def _guarded(self, symbol: Dim) -> Value:
        def make() -> Value:
            return sum(map(self._guard, self.conditions), self._solved(symbol))

        return self.writer.shared(("guarded", symbol), make)

    def _unguarded(self, size: Size) -> Value:
        return _computed(self.writer, size, self._solved)

    def _solved(self, symbol: Dim) -> Value:
        def make() -> Value:
            port, axis, factor, rest = self.sources[str(symbol)]
            value = self.read(port, axis)
            value = value if same(rest, 0) else value - self._unguarded(rest)
            return value if same(factor, 1) else _floor_divide(value, self._unguarded(factor))

        return self.writer.shared(("solved", symbol), make)

    def _guard(self, condition: Condition) -> Value:
        def make() -> Value:
            left, right = map(self._unguarded, (condition.left, condition.right))
            excess = (left - right).at_least(0) if condition.kind == "at_most" else right % left.at_least(1)
            return self.writer.guarded(self.writer.constant(0), excess, f"needs {condition}")

        return self.writer.shared(("guard", condition), make)
