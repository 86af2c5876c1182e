"""torch's symbolic sizes as dims, and its guards on them as conditions."""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import sympy
import torch

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import Refusal
from cospan.library.basics import cast
from cospan.support.errors import CheckError
from cospan.types.claims import Condition
from cospan.types.dims import Size, maximum, minimum, product
from cospan.types.tensors import DType, TensorType, as_dtype, f64

_TORCH = os.path.join(os.path.dirname(torch.__file__), "_")
"""How the paths of its private modules start."""

_FINEST = 1024
"""A size times a float is exact if the float is a multiple of one over this."""

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod,
    "PythonMod": operator.mod, "Max": maximum, "Min": minimum,
}  # fmt: skip
_ON_WIRES = {
    "Add": "add", "Mul": "multiply", "IntTrueDiv": "divide", "FloatTrueDiv": "divide", "Pow": "power",
    "FloatPow": "power", "PowByNatural": "power", "FloorDiv": "floor_divide", "PythonMod": "remainder",
    "Mod": "remainder", "Max": "maximum", "Min": "minimum", "Abs": "absolute", "FloorToInt": "floor",
    "CeilToInt": "ceil", "TruncToInt": "trunc", "TruncToFloat": "trunc", "RoundToInt": "rint",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh")},
}  # fmt: skip


class Unknown(Refusal):
    """An expression is no size."""


def expression(value: Any) -> Any:
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value, strict=True)


def dtype_of_torch(dtype: torch.dtype) -> DType:
    try:
        return as_dtype(dtype)
    except CheckError:
        raise Refusal(f"has values of {dtype}, which cospan does not have") from None


def is_about_one(claim: Any) -> bool:
    if isinstance(claim, sympy.Or):
        return any(map(is_about_one, claim.args))
    return isinstance(claim, sympy.Ne) and bool({0, 1} & set(claim.args))


class Sizes:
    def __init__(self, environment: Any, symbols: Mapping[Any, Size]) -> None:
        self.environment, self.symbols = environment, dict(symbols)
        self.values: dict[Any, Wire] = {}
        """The symbols that stand for a number read out of a tensor."""
        self._known: dict[Any, tuple[Size, Size]] = {}

    def type(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(dtype_of_torch(tensor.dtype), [self.size(each) for each in tensor.shape])

    def size(self, value: Any) -> Size:
        return value if isinstance(value, int) else self.whole(expression(value))

    def hint(self, value: Any) -> Any:
        """The value at the sizes of the example."""
        hints = self.environment.backed_var_to_val if self.environment else {}
        return expression(value).xreplace(hints)

    def memory_order(self, tensor: torch.Tensor) -> list[int] | None:
        """The axes from the slowest to the fastest, if the elements fill their memory exactly."""
        sizes, strides = ([self.hint(each) for each in part] for part in (tensor.shape, tensor.stride()))
        long = [axis for axis, size in enumerate(sizes) if size != 1]
        order = sorted(long, key=lambda axis: -strides[axis])
        if any(strides[axis] != math.prod(sizes[k] for k in order[at:]) for at, axis in enumerate(order, 1)):
            return None
        moved = iter(order)
        return [next(moved) if axis in long else axis for axis in range(len(sizes))]

    def whole(self, expr: Any) -> Size:
        top, bottom = self._ratio(expr)
        return top if bottom == 1 else top // bottom

    def _ratio(self, expr: Any) -> tuple[Size, Size]:
        """The expression as a quotient. Sizes are not negative, so neither is a divisor."""
        if expr not in self._known:
            self._known[expr] = self._computed(expr)
        return self._known[expr]

    def _computed(self, expr: Any) -> tuple[Size, Size]:
        kind = type(expr).__name__
        if expr.is_Symbol:
            if expr not in self.symbols:
                raise Unknown("has a size that depends on the values in a tensor")
            return self.symbols[expr], 1
        if expr.is_Rational or (expr.is_Float and Fraction(float(expr)).denominator <= _FINEST):
            exact = Fraction(float(expr)) if expr.is_Float else Fraction(expr.p, expr.q)
            return exact.numerator, exact.denominator
        if kind in _ON_SIZES and all(self._ratio(part)[1] == 1 for part in expr.args):
            return functools.reduce(_ON_SIZES[kind], map(self.whole, expr.args)), 1
        match kind, [self._ratio(part) for part in expr.args]:
            case "Add", parts:
                return functools.reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), parts)
            case "Mul", parts:
                return product(top for top, _ in parts), product(bottom for _, bottom in parts)
            case (("IntTrueDiv" | "FloatTrueDiv"), [(a, b), (c, d)]):
                return a * d, b * c
            case (("Pow" | "PowByNatural"), [(a, b), (int() as n, 1)]):
                return (a**n, b**n) if n >= 0 else (b**-n, a**-n)
            case (("ToFloat" | "Identity"), [only]):
                return only
            case (("FloorToInt" | "TruncToInt" | "floor"), [(a, b)]):
                return a // b, 1
            case (("CeilToInt" | "ceiling"), [(a, b)]):
                return (a + b - 1) // b, 1
            case "Abs", [(a, b)]:
                return maximum(a, -a), b
        raise Unknown(f"computes the size {self.shown(expr)}, which dims cannot express")

    def shown(self, expr: Any) -> str:
        return str(expr.xreplace({key: sympy.Symbol(str(size)) for key, size in self.symbols.items()}))

    def number(self, value: Any) -> Size | Wire:
        """A symbolic number as an operand: a size if it is one, and else a wire."""
        expr = expression(value)
        if isinstance(value, torch.SymInt) and not expr.free_symbols & self.values.keys():
            return self.whole(expr)
        return self._wire(expr)

    def _wire(self, expr: Any) -> Wire:
        kind = type(expr).__name__
        if expr in self.values:
            return (
                cast(self.values[expr], f64) if self.values[expr].type.dtype.is_float else self.values[expr]
            )
        if expr.is_Symbol or expr.is_Number:
            return cast(
                self.whole(expr) if expr.is_integer else float(expr), f64 if expr.is_Float else "int64"
            )
        parts = [self._wire(part) for part in expr.args]
        if kind in ("ToFloat", "Identity"):
            return cast(parts[0], f64) if kind == "ToFloat" else parts[0]
        if kind not in _ON_WIRES:
            raise Unknown(f"computes the number {self.shown(expr)}, which cospan cannot follow")
        first = emit(_ON_WIRES[kind], *parts[:2])
        return functools.reduce(functools.partial(emit, _ON_WIRES[kind]), parts[2:], first)

    def ranges(self) -> Iterator[Any]:
        """The bounds of the symbols. Like torch, this takes "at least 2" for no bound."""
        for symbol in self.symbols:
            bounds = self.environment.var_to_range[symbol]
            if bounds.lower > 2:
                yield sympy.Le(bounds.lower, symbol, evaluate=False)
            if bounds.upper.is_Integer and bounds.upper < 2**62:
                yield sympy.Le(symbol, bounds.upper, evaluate=False)

    def guards(self) -> Iterator[tuple[Any, bool]]:
        """What was taken for granted of the sizes, each with whether it was torch itself that asked."""
        if self.environment is None:
            return
        for symbol in self.symbols:
            if (other := self.environment.replace(symbol)) != symbol:
                yield sympy.Eq(symbol, other, evaluate=False), False
        asserted = self.environment.deferred_runtime_asserts.get(None, ())
        for guard in (*self.environment.guards, *asserted):
            expr = guard.expr if guard.expr.free_symbols <= self.symbols.keys() else None
            expr = self.environment.replace(guard.expr) if expr is None else expr
            if expr.free_symbols and expr.free_symbols <= self.symbols.keys():
                asker = getattr(getattr(guard, "sloc", None), "framework_loc", None)
                is_torchs = getattr(asker, "filename", "").startswith(_TORCH)
                yield from ((each, is_torchs) for each in sympy.And.make_args(expr))

    def conditions(self, claim: Any) -> list[Condition]:
        """Conditions that imply the claim, and hold for the example."""
        if isinstance(claim, sympy.And):
            return [condition for part in claim.args for condition in self.conditions(part)]
        if isinstance(claim, sympy.Or):
            choices = [self.conditions(part) for part in claim.args if self.hint(part)]
            return min(choices, key=lambda each: sum(not condition.decide() for condition in each))
        if isinstance(claim, sympy.Not):
            return self.conditions(sympy.to_nnf(claim, simplify=False))
        if not claim.is_Relational:
            raise Unknown(f"relies on {self.shown(claim)}, which dims cannot express")
        if claim.rel_op == "==" and claim.rhs == 0 and type(claim.lhs).__name__ in ("Mod", "PythonMod"):
            return [Condition.divides(*map(self.whole, claim.lhs.args[::-1]))]
        (a, b), (c, d) = self._ratio(claim.lhs), self._ratio(claim.rhs)
        left, right = a * d, c * b
        pairs = {
            "<=": [(left, right)],
            "<": [(left + 1, right)],
            ">=": [(right, left)],
            ">": [(right + 1, left)],
            "==": [(left, right), (right, left)],
        }.get(claim.rel_op)
        if pairs is None and claim.rhs in (0, 1) and self.hint(claim.lhs) > claim.rhs:
            pairs = [(right + 1, left)]
        return [Condition.at_most(*pair) for pair in pairs or [(1, maximum(left - right, right - left))]]
