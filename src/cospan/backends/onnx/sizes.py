"""Dims as scalars that a model computes from the shapes of its inputs."""

import functools
import operator
from collections.abc import Callable, Sequence

from cospan.backends.onnx.boundary import dims_of_inputs
from cospan.backends.onnx.writer import Value, Writer
from cospan.support.errors import CheckError
from cospan.types.claims import Condition, without_zero_divisors
from cospan.types.dims import Dim, Size, as_poly, as_size, fold
from cospan.types.feasibility import follows
from cospan.types.overflow import WORD, grows_fast
from cospan.types.polynomial import FLOOR, MAX_DEGREE, nested_atoms
from cospan.types.tensors import f64, i64

_LARGEST = 2.0**63 - 2.0**12  # Less what rounding the operands to floats may hide.


def _floor_divide(a: Value, b: Value) -> Value:
    return (a - a % b) / b


def _computed(writer: Writer, size: Size, symbol: Callable[[Dim], Value], is_number: bool = False) -> Value:
    """The size in i64. If it can outgrow that, the model stops where a step in floats shows that it does."""
    steps: list[Value] = []
    # In a shape, `n**3` counts elements that exist, and a test would hide it from shape inference.
    may_wrap = grows_fast(size, repeats=1 if is_number else MAX_DEGREE)

    def constant(number: int) -> Value:
        if number not in WORD:
            raise CheckError(f"ONNX has 64 bits for a size, and {size} does not fit them")
        return writer.constant(number)

    def watched(operate: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
        def step(a: Value, b: Value) -> Value:
            steps.append(abs(operate(a.to(f64), b.to(f64))))
            return operate(a, b)

        return step if may_wrap else operate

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
        self.writer, self.read, self.conditions = writer, read, conditions
        self.axes, self.formulas = dims_of_inputs(shapes)

    def __call__(self, size: Size, is_number: bool = False) -> Value:
        """A size that `is_number` is computed with, and is no part of a shape."""
        divisors = (as_size(a.operands[1]) for a in nested_atoms(as_poly(size)) if a.kind == FLOOR)
        if not all(isinstance(d, int) or follows(Condition.at_most(1, d), self.conditions) for d in divisors):
            size = as_size(without_zero_divisors(as_poly(size)))  # A branch's sizes are computed outside it.
        key = "size", size, is_number and grows_fast(size, repeats=1)
        return self.writer.shared(key, lambda: _computed(self.writer, size, self._guarded, is_number))

    def _guarded(self, symbol: Dim) -> Value:
        def make() -> Value:
            return sum(map(self._guard, self.conditions), self._solved(symbol))

        return self.writer.shared(("guarded", symbol), make)

    def _unguarded(self, size: Size) -> Value:
        return _computed(self.writer, size, self._solved)

    def _solved(self, symbol: Dim) -> Value:
        def make() -> Value:
            name = str(symbol)
            return self.read(*self.axes[name]) if name in self.axes else self._unguarded(self.formulas[name])

        return self.writer.shared(("solved", symbol), make)

    def _guard(self, condition: Condition) -> Value:
        def make() -> Value:
            left, right = map(self._unguarded, (condition.left, condition.right))
            excess = (left - right).at_least(0) if condition.kind == "at_most" else right % left.at_least(1)
            return self.writer.guarded(self.writer.constant(0), excess, f"needs {condition}")

        return self.writer.shared(("guard", condition), make)
