"""The table of elementwise primitives: how each is emitted for floats, integers and bools."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cospan.backends.llvm.elementwise import angles, arithmetic, exponentials, powers
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder
from cospan.backends.llvm.runtime.halves import is_half, narrow, rounded, widen
from cospan.support.errors import CospanError
from cospan.types.tensors import DType

Emitter = Callable[..., Lanes]


class Rule(NamedTuple):
    """A primitive's emitter for each kind of dtype. An exact rule's result needs no rounding to 16 bits."""

    floats: Emitter | None = None
    integers: Emitter | None = None
    bools: Emitter | None = None
    exact: bool = False
    takes_dtype: bool = False
    """Whether the emitter gets the dtype first, since it sees the 16-bit floats as f32."""


def _fusable(instruction: str) -> Emitter:
    """LLVM contracts a product and a sum into a multiply-add only if both of them allow it."""
    return lambda x, y: x.apply(f"{instruction} contract", y)


def _same(x: Lanes) -> Lanes:
    return x


def _comparison(relation: str) -> Rule:
    def emit(x: Lanes, y: Lanes) -> Lanes:
        return x.compare(relation, y)

    return Rule(emit, emit, emit, exact=True)


def _extreme(relation: str) -> Rule:
    emit = functools.partial(arithmetic.extreme, relation)
    return Rule(emit, emit, emit, exact=True)


def _rounding(intrinsic: str) -> Rule:
    return Rule(lambda x: x.call(intrinsic), _same, _same, exact=True)


def _division(part: int) -> Rule:
    return Rule(
        lambda x, y: arithmetic.float_divmod(x, y)[part], lambda x, y: arithmetic.integer_divmod(x, y)[part]
    )


def _next_after(dtype: DType, x: Lanes, toward: Lanes) -> Lanes:
    """Floats of one sign are in the order of their bits."""
    b = x.b
    bits = Lanes(b, narrow(b, x.value, dtype)) if is_half(dtype) else x.as_bits()
    from_zero = (toward < 0).choose(bits.like(1 - 2 ** (dtype.bits - 1)), 1)
    bits = x.equals(0).choose(from_zero, ((toward < x) ^ (x < 0)).choose(bits - 1, bits + 1))
    moved = Lanes(b, widen(b, bits.value, dtype)) if is_half(dtype) else bits.as_float()
    unmoved = x if dtype.name == "f16" else toward  # NumPy's choice between 0.0 and -0.0.
    return (x.is_nan() | toward.is_nan()).choose(x + toward, x.equals(toward).choose(unmoved, moved))


ELEMENTWISE: dict[str, Rule] = {
    "add": Rule(operator.add, operator.add, operator.or_),
    "subtract": Rule(operator.sub, operator.sub),
    "multiply": Rule(_fusable("fmul"), operator.mul, operator.and_),
    "divide": Rule(operator.truediv),
    "floor_divide": _division(0),
    "remainder": _division(1),
    "common_divisor": Rule(None, arithmetic.gcd),
    "power": Rule(powers.power, arithmetic.integer_power),
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "arctan2": Rule(angles.arctan2),
    "nextafter": Rule(_next_after, exact=True, takes_dtype=True),
    "bitwise_and": Rule(None, operator.and_, operator.and_),
    "bitwise_or": Rule(None, operator.or_, operator.or_),
    "bitwise_xor": Rule(None, operator.xor, operator.xor),
    "left_shift": Rule(None, arithmetic.left_shift),
    "right_shift": Rule(None, arithmetic.right_shift),
    "multiply_high": Rule(None, arithmetic.multiply_high),
    "equal": _comparison("=="),
    "not_equal": _comparison("!="),
    "less": _comparison("<"),
    "less_equal": _comparison("<="),
    "greater": _comparison(">"),
    "greater_equal": _comparison(">="),
    "negative": Rule(operator.neg, operator.neg, exact=True),
    "absolute": Rule(abs, abs, _same, exact=True),
    "sign": Rule(arithmetic.sign, arithmetic.sign, exact=True),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "rint": _rounding("rint"),
    "trunc": _rounding("trunc"),
    "sqrt": Rule(lambda x: x.call("sqrt")),
    "cbrt": Rule(powers.cbrt),
    "exp": Rule(exponentials.exp),
    "expm1": Rule(exponentials.expm1),
    "log": Rule(exponentials.log),
    "log1p": Rule(exponentials.log1p),
    "log2": Rule(functools.partial(exponentials.log_to_base, 2)),
    "log10": Rule(functools.partial(exponentials.log_to_base, 10)),
    "tanh": Rule(exponentials.tanh),
    "erf": Rule(exponentials.erf),
    "sin": Rule(angles.sin),
    "cos": Rule(angles.cos),
    "tan": Rule(angles.tan),
    "invert": Rule(None, operator.invert, operator.invert),
    "where": Rule(Lanes.choose, Lanes.choose, Lanes.choose, exact=True),
}

FUSED_ADD = "fused_add"
"""An addition that may take a product before that is rounded: in sums, and with `fast_math`."""

WHOLE_DIVIDE = "whole_divide"
"""A division of a whole number by a small constant, as of pixels by 255."""

_RULES = ELEMENTWISE | {
    FUSED_ADD: ELEMENTWISE["add"]._replace(floats=_fusable("fadd")),
    WHOLE_DIVIDE: Rule(arithmetic.whole_quotient),
}


def emit_elementwise(b: Builder, kind: str, dtype: DType, operands: Sequence[ir.Value]) -> ir.Value:
    """The primitive `kind` on operands of one shape and of `dtype`, apart from the mask of `where`."""
    rule = _RULES[kind]
    emit = rule.floats if dtype.is_float else rule.bools if dtype.is_bool else rule.integers
    if emit is None:
        raise CospanError(f"{kind} is not defined on {dtype.name}")
    lanes = [Lanes(b, operand, signed=dtype.is_signed or dtype.is_float) for operand in operands]
    result = (emit(dtype, *lanes) if rule.takes_dtype else emit(*lanes)).value
    return result if rule.exact else rounded(b, result, dtype)
