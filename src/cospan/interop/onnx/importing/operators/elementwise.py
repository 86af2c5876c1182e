"""Operators that work element by element."""

import functools
import math
from typing import Any

import numpy as np

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import is_constant, known, sizes
from cospan.interop.importing.symbolic import is_symbolic
from cospan.interop.onnx.importing.table import rule
from cospan.library.basics import (
    broadcast,
    broadcast_shape,
    cast,
    dtype_of,
    equals,
    expm1,
    greatest,
    in_floats,
    insist,
    is_integer,
    least,
    power,
    rounded_once,
    shape_of,
    where,
)
from cospan.types.dims import exact_quotient
from cospan.types.tensors import DType, bool_, f64

_ALIKE = {
    "Abs": "absolute", "Acos": "arccos", "Acosh": "arccosh", "Add": "add", "And": "bitwise_and",
    "Asin": "arcsin", "Asinh": "arcsinh", "Atan": "arctan", "Atanh": "arctanh", "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "invert", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor", "Ceil": "ceil",
    "Cos": "cos", "Cosh": "cosh", "Equal": "equal", "Erf": "erf", "Exp": "exp", "Expm1": "expm1",
    "Floor": "floor", "Greater": "greater", "GreaterOrEqual": "greater_equal", "IsNaN": "isnan",
    "Less": "less", "LessOrEqual": "less_equal", "Log1p": "log1p", "Mul": "multiply",
    "Neg": "negative", "Not": "invert", "Or": "bitwise_or", "Reciprocal": "reciprocal", "Relu": "relu",
    "Round": "rint", "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin", "Sinh": "sinh",
    "Softplus": "softplus", "Sqrt": "sqrt", "Sub": "subtract", "Tan": "tan", "Tanh": "tanh",
    "Where": "where", "Xor": "bitwise_xor",
}  # fmt: skip


def _folded(kind: str, *operands: Wire) -> Wire:
    return functools.reduce(functools.partial(emit, kind), operands)


for _operator, _kind in _ALIKE.items():
    rule(_operator)(functools.partial(emit, _kind))
for _operator, _kind in {"Max": "maximum", "Min": "minimum"}.items():
    rule(_operator)(functools.partial(_folded, _kind))


@rule("Sum")
def _sum(*operands: Wire) -> Wire:
    return rounded_once(functools.partial(_folded, "add"), *operands)


@rule("Mean")
def _mean(*operands: Wire) -> Wire:
    return in_floats(lambda *floats: _folded("add", *floats) / len(floats), *operands)


@rule("Div")
def _div(a: Wire, b: Wire) -> Wire:
    """Integers round towards zero."""
    if not is_integer(a):
        return a / b
    quotient = a // b
    if dtype_of(a).is_unsigned or _rounds_down(a, b):
        return quotient
    return quotient + cast(~equals(quotient * b, a) & ((a < 0) ^ (b < 0)), dtype_of(a))


def _rounds_down(a: Wire, b: Wire) -> bool:
    """Sizes are taken not to be negative, which becomes a condition where it is not proved."""
    first, second = known(a), known(b)
    if first is None or second is None or not (is_symbolic(first) or is_symbolic(second)):
        return False
    shape = broadcast_shape(first.shape, second.shape)
    pairs = list(zip(*(sizes(broadcast(x, shape), "its operands") for x in (a, b))))
    if any(isinstance(size, int) and size < 0 for pair in pairs for size in pair):
        return False
    for dividend, divisor in pairs:
        insist(1, divisor, "divides a size by zero")
        if exact_quotient(dividend, divisor) is None:
            insist(0, dividend, "divides a negative size")
    return True


@rule("Mod", fmod=(0, 1))
def _mod(a: Wire, b: Wire, *, fmod: int) -> Wire:
    return emit("fmod" if fmod and not (is_integer(a) and _rounds_down(a, b)) else "remainder", a, b)


@rule("Pow")
def _pow(x: Wire, exponent: Wire) -> Wire:
    if not shape_of(exponent) and is_constant(exponent, 2):
        return emit("square", x)
    if not is_integer(x):
        return power(x, exponent)
    if not is_integer(exponent):
        return power(cast(x, f64), exponent)
    # A negative power is a fraction, which rounds to zero, unless the base is 1 or -1.
    whole = power(x, cast(where(exponent < 0, exponent & 1, exponent), dtype_of(x)))
    return where((exponent < 0) & ~equals(abs(x), 1), 0, whole)


@rule("BitShift", direction=("LEFT", "RIGHT"))
def _bit_shift(x: Wire, count: Wire, *, direction: str) -> Wire:
    return x << count if direction == "LEFT" else x >> count


@rule("Cast", ignores="saturate round_mode")
def _cast(x: Wire, *, to: DType) -> Wire:
    return cast(x, to)


@rule("CastLike", ignores="saturate round_mode")
def _cast_like(x: Wire, model: Wire) -> Wire:
    return cast(x, dtype_of(model))


@rule("BitCast")
def _bit_cast(x: Wire, *, to: DType) -> Wire:
    return cast(x, to) if to is bool_ and dtype_of(x).bits == 8 else emit("bitcast", x, dtype=to)


@rule("IsInf")
def _is_inf(x: Wire, *, detect_negative: int, detect_positive: int) -> Wire:
    if detect_negative and detect_positive:
        return emit("isinf", x)
    if detect_negative or detect_positive:
        return equals(x, math.inf if detect_positive else -math.inf)
    return broadcast(np.False_, shape_of(x))


@rule("Clip")
def _clip(x: Wire, min: Any = None, max: Any = None) -> Wire:
    x = x if min is None else greatest(x, min)
    return x if max is None else least(x, max)


@rule("LeakyRelu")
def _leaky_relu(x: Wire, *, alpha: float) -> Wire:
    return emit("leaky_relu", x, negative_slope=alpha)


@rule("PRelu")
def _prelu(x: Wire, slope: Wire) -> Wire:
    return where(x < 0, x * slope, x)


@rule("Elu")
def _elu(x: Wire, *, alpha: float) -> Wire:
    return emit("elu", x, alpha=alpha)


@rule("Selu")
def _selu(x: Wire, *, alpha: float, gamma: float) -> Wire:
    return emit("elu", x, alpha=alpha) * gamma


@rule("Celu")
def _celu(x: Wire, *, alpha: float) -> Wire:
    return in_floats(lambda x: where(x > 0, x, alpha * expm1(x / alpha)), x)


@rule("Gelu", approximate=("none", "tanh"))
def _gelu(x: Wire, *, approximate: str) -> Wire:
    return emit("gelu", x, approximate=approximate)
