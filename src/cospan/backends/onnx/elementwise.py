"""The elementwise primitives, with NumPy's meaning where ONNX has another or none."""

import math
from collections.abc import Callable

import numpy as np

from cospan.backends.onnx.writer import Value, where
from cospan.library.basics import working
from cospan.ops.numerics import ERF_KNOTS_PER_UNIT, ERF_LIMIT, erf_series
from cospan.types.tensors import as_dtype, bool_, f32, f64, i64

Formula = Callable[..., Value]

_ALIKE = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min",
    "absolute": "Abs", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh", "sin": "Sin", "cos": "Cos",
    "rint": "Round", "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}  # fmt: skip
_ON_BOOLS = {
    **dict.fromkeys(("Add", "Max", "BitwiseOr"), "Or"),
    **dict.fromkeys(("Mul", "Min", "BitwiseAnd"), "And"),
    "BitwiseXor": "Xor",
    "Abs": "Identity",
}


def _alike(kind: str) -> Formula:
    return lambda x, *rest: x.apply(_ON_BOOLS.get(kind, kind) if x.dtype is bool_ else kind, *rest)


def _rounding(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.dtype.is_float else x


def _in_floats(formula: Formula) -> Formula:
    """Halves are computed in f32 and rounded once."""
    return lambda *args: formula(*(x.to(working(x.dtype)) for x in args)).to(args[0].dtype)


def _by_kind(on_floats: Formula, on_integers: Formula) -> Formula:
    return lambda x, *rest: (_in_floats(on_floats) if x.dtype.is_float else on_integers)(x, *rest)


def _signbit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _copysign(size: Value, signs: Value) -> Value:
    return abs(size) * where(_signbit(signs), size.like(-1), 1)


def _trunc(x: Value) -> Value:
    return _copysign(abs(x).apply("Floor"), x)


def _sign(x: Value) -> Value:
    return where(x.apply("IsNaN"), x, x.apply("Sign"))


def _truncated_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and whether Python's differs from it."""
    rest = a.apply("Mod", b, fmod=1)
    return rest, ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _float_remainder(a: Value, b: Value) -> Value:
    rest, differs = _truncated_remainder(a, b)
    return _copysign(where(differs, rest + b, rest), b)


def _float_floor_divide(a: Value, b: Value) -> Value:
    rest, differs = _truncated_remainder(a, b)
    quotient = ((a - rest) / b - differs.to(a.dtype)).apply("Round")
    return _copysign(where(b.equals(0), a / b, quotient), a / b)


def _safe_divisor(b: Value) -> Value:
    """1 in place of 0 and -1, on which a processor may trap."""
    if b.array is not None and np.all(b.array > 0):
        return b
    return where(b.equals(0) | b.equals(-1) if b.dtype.is_signed else b.equals(0), 1, b)


def _integer_floor_divide(a: Value, b: Value) -> Value:
    safe = _safe_divisor(b)
    quotient = a / safe
    if a.dtype.is_signed:
        quotient = quotient - (~(quotient * safe).equals(a) & ((a < 0) ^ (safe < 0))).to(a.dtype)
    return quotient if safe is b else where(safe.equals(b), quotient, a * b)


def _integer_power(base: Value, exponent: Value) -> Value:
    """Square and multiply, since runtimes compute Pow in floats."""
    highest = exponent.dtype.bits
    if exponent.array is not None and np.all(exponent.array >= 0):
        highest = max(int(exponent.array.max(initial=0)).bit_length(), 1)
    elif exponent.dtype.is_signed:  # NumPy refuses a negative exponent.
        exponent = exponent + base.writer.guarded(
            base.like(0), (exponent < 0).to(i64), "needs exponents >= 0"
        )
    result = base.like(1)
    for _ in range(highest):
        result = result * where(exponent.masked(1).equals(0), 1, base)
        base, exponent = base * base, exponent / 2
    return result


def _shifted(x: Value, count: Value, direction: str) -> Value:
    """A logical shift, which gives 0 for a count that is out of range."""
    unsigned = as_dtype(f"u{max(x.dtype.bits, 32)}")
    if count.array is not None and not count.array.ndim and 0 <= count.array < x.dtype.bits:
        return x.to(unsigned).apply("BitShift", count.to(unsigned), direction=direction).to(x.dtype)
    count = count.to(unsigned)
    moved = x.to(unsigned).apply("BitShift", count.masked(x.dtype.bits - 1), direction=direction)
    return (moved * (count < x.dtype.bits).to(unsigned)).to(x.dtype)


def _right_shift(x: Value, count: Value) -> Value:
    if x.dtype.is_unsigned:
        return _shifted(x, count, "RIGHT")
    signs = -(x < 0).to(x.dtype)
    return _shifted(x.apply("BitwiseXor", signs), count, "RIGHT").apply("BitwiseXor", signs)


def _log1p(x: Value) -> Value:
    """The rounding error of `1 + x` cancels in the ratio."""
    near = 1 + x
    return where(near.equals(1) | x.equals(math.inf), 1, near.apply("Log") / (near - 1)) * x


def _expm1(x: Value) -> Value:
    """The series near 0, where `exp(x) - 1` would cancel."""
    series = x.like(1)
    for n in range(15 if x.dtype is f64 else 8, 1, -1):
        series = 1 + series * x / n
    return _copysign(where(abs(x) < 0.5, series * x, x.apply("Exp") - 1), x)


def _erf(x: Value) -> Value:
    """Runtimes have no Erf in f64, so that is the interpreter's table of series."""
    if x.dtype is not f64:
        return x.apply("Erf")
    size = where(abs(x) > ERF_LIMIT, ERF_LIMIT, abs(x))
    knot = (where(x.apply("IsNaN"), 0, size) * ERF_KNOTS_PER_UNIT).apply("Round")
    offset, index, total = size - knot / ERF_KNOTS_PER_UNIT, knot.to(i64), x.like(0)
    for row in erf_series()[::-1]:
        total = total * offset + x.like(row).apply("Gather", index)
    return _copysign(total, x)


def _arctan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    small, large = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    ratio = where(small.equals(large), (small > 0).to(x.dtype), small / large)
    angle = ratio.to(f32).apply("Atan").to(x.dtype)
    if x.dtype is f64:  # Runtimes have no Atan in f64. One step of Newton's method gives the other digits.
        sin, cos = angle.apply("Sin"), angle.apply("Cos")
        angle = angle + (ratio * cos - sin) / (cos + ratio * sin)
    angle = where(steep, math.pi / 2 - angle, angle)
    return _copysign(where(_signbit(x), math.pi - angle, angle), y)


FORMULAS: dict[str, Formula] = {
    **{name: _alike(kind) for name, kind in _ALIKE.items()},
    "floor": _rounding(_alike("Floor")),
    "ceil": _rounding(_alike("Ceil")),
    "trunc": _rounding(_in_floats(_trunc)),
    "negative": lambda x: -x,
    "invert": lambda x: ~x,
    "not_equal": lambda a, b: ~a.equals(b),
    "sign": _by_kind(_sign, _alike("Sign")),
    "floor_divide": _by_kind(_float_floor_divide, _integer_floor_divide),
    "remainder": _by_kind(_float_remainder, lambda a, b: a % _safe_divisor(b)),
    "power": _by_kind(_alike("Pow"), _integer_power),
    "left_shift": lambda x, count: _shifted(x, count, "LEFT"),
    "right_shift": _right_shift,
    "log1p": _in_floats(_log1p),
    "expm1": _in_floats(_expm1),
    "erf": _in_floats(_erf),
    "arctan2": _in_floats(_arctan2),
    "where": where,
}
