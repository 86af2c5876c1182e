"""Elementwise operators. torch's promotion is not NumPy's, so operands are cast before they meet."""

from typing import Any

import torch

from cospan.frontend.wire import Wire, emit
from cospan.interop.pytorch.sizes import dtype_of_torch
from cospan.interop.pytorch.table import as_dtype_of, rule
from cospan.library.basics import cast, dtype_of, gather, greatest, least, trunc, where, working
from cospan.library.scipy import digamma, erfc, erfinv, gammaln
from cospan.types.tensors import DType, TensorType, bool_

_UNARY = (
    "neg=negative negative exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos "
    "tan asin=arcsin acos=arccos atan=arctan sinh cosh tanh asinh=arcsinh acosh=arccosh atanh=arctanh "
    "reciprocal square sigmoid relu silu bitwise_not=invert logical_not"
)
_BINARY = (
    "multiply maximum minimum max.other=maximum min.other=minimum fmax fmin atan2=arctan2 hypot remainder "
    "fmod floor_divide copysign nextafter logaddexp bitwise_and bitwise_or bitwise_xor __and__=bitwise_and "
    "__or__=bitwise_or __xor__=bitwise_xor bitwise_left_shift=left_shift bitwise_right_shift=right_shift "
    "__lshift__=left_shift __rshift__=right_shift logical_and logical_or logical_xor"
)
_COMPARISONS = "eq=equal ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal"


def _pairs(table: str) -> list[tuple[str, str]]:
    """torch's name, and ours, which follows `=` where it differs."""
    return [(entry.partition("=")[0], entry.rpartition("=")[2]) for entry in table.split()]


def _in(dtype: DType, kind: str, *operands: Any) -> Wire:
    """Beside halves, torch keeps a Python float in f32."""
    if any(isinstance(each, float) for each in operands):
        dtype = working(dtype)
    first, *rest = (as_dtype_of(each, dtype) for each in operands)
    return emit(kind, first if any(isinstance(each, Wire) for each in rest) else cast(first, dtype), *rest)


def _define() -> None:
    def unary(kind: str) -> Any:
        return lambda x, out: _in(out.dtype, kind, x)

    def binary(kind: str) -> Any:
        return lambda x, out, other: _in(out.dtype, kind, x, other)

    def test(kind: str) -> Any:
        return lambda x: emit(kind, x)

    def rounding(kind: str) -> Any:
        return lambda x: emit(kind, x) if dtype_of(x).is_float else x

    def comparison(kind: str) -> Any:
        def compared(x: Any, other: Any, given: dict[str, Any]) -> Wire:
            stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0}
            pair = [stand_ins.get(type(each), each) for each in given.values()]
            dtype = dtype_of_torch(torch.result_type(*pair))
            return emit(kind, as_dtype_of(x, dtype), as_dtype_of(other, dtype))

        return compared

    tables = {
        _UNARY: unary,
        _BINARY: binary,
        _COMPARISONS: comparison,
        "isnan isinf isfinite signbit": test,
        "floor ceil trunc round=rint": rounding,
    }
    for table, make in tables.items():
        for name, kind in _pairs(table):
            rule(name)(make(kind))


_define()


def _scaled(x: Any, factor: Any, dtype: DType) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else _in(dtype, "multiply", x, factor)


@rule("add")
def _add(x: Any, out: TensorType, other: Any, alpha: Any = 1) -> Wire:
    return _in(out.dtype, "add", x, _scaled(other, alpha, out.dtype))


@rule("sub")
def _sub(x: Any, out: TensorType, other: Any, alpha: Any = 1) -> Wire:
    return _in(out.dtype, "subtract", x, _scaled(other, alpha, out.dtype))


@rule("rsub")
def _rsub(x: Any, out: TensorType, other: Any, alpha: Any = 1) -> Wire:
    return _sub(other, out, x, alpha)


@rule("mul")
def _mul(x: Any, out: TensorType, other: Any) -> Wire:
    return _in(out.dtype, "multiply", x, other)


@rule("div true_divide")
def _div(x: Any, out: TensorType, other: Any, rounding_mode: str | None = None) -> Wire:
    if rounding_mode == "floor":
        return _in(out.dtype, "floor_divide", x, other)
    if rounding_mode == "trunc" and not out.dtype.is_float:
        return _in(out.dtype, "floor_divide", _sub(x, out, _in(out.dtype, "fmod", x, other)), other)
    quotient = _in(out.dtype, "divide", x, other)
    return trunc(quotient) if rounding_mode else quotient


@rule("pow")
def _pow(x: Any, out: TensorType, exponent: Any) -> Wire:
    special = {2: "square", 0.5: "sqrt", -0.5: "rsqrt"} if isinstance(exponent, int | float) else {}
    if special and exponent in special:
        return _in(out.dtype, special[exponent], x)
    if special and exponent == 3:
        return _in(out.dtype, "multiply", _in(out.dtype, "square", x), x)
    return _in(out.dtype, "power", x, exponent)


@rule("sign sgn")
def _sign(x: Wire) -> Wire:
    """torch gives 0 for NaN."""
    return x if dtype_of(x).is_bool else where(emit("isnan", x), 0, emit("sign", x))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Wire, out: TensorType, self: Any, other: Any) -> Wire:
    return where(cast(condition, bool_), cast(self, out.dtype), as_dtype_of(other, out.dtype))


@rule("masked_fill")
def _masked_fill(x: Wire, out: TensorType, mask: Wire, value: Any) -> Wire:
    return where(cast(mask, bool_), as_dtype_of(value, out.dtype), x)


@rule("clamp clip clamp_min clamp_max")
def _clamp(x: Wire, out: TensorType, min: Any = None, max: Any = None) -> Wire:
    """By `where`, since at a bound torch gives `x` the whole gradient."""
    x = cast(x, out.dtype)
    for bound, beyond, extreme in ((min, "less", greatest), (max, "greater", least)):
        if isinstance(bound, Wire):
            x = extreme(x, cast(bound, out.dtype))
        elif bound is not None:
            x = where(emit(beyond, x, as_dtype_of(bound, out.dtype)), as_dtype_of(bound, out.dtype), x)
    return x


@rule("hardtanh relu6")
def _hardtanh(x: Wire, out: TensorType, min_val: float = 0, max_val: float = 6) -> Wire:
    low, high = as_dtype_of(min_val, out.dtype), as_dtype_of(max_val, out.dtype)
    return where(x <= low, low, where(x >= high, high, x))


@rule("complex")
def _complex(real: Wire, imag: Wire) -> Wire:
    return emit("complex", real, imag)


@rule("polar")
def _polar(size: Wire, angle: Wire) -> Wire:
    return emit("complex", size * emit("cos", angle), size * emit("sin", angle))


@rule("view_as_complex", view=True)
def _view_as_complex(x: Wire) -> Wire:
    return emit("complex", gather(x, 0, -1), gather(x, 1, -1))


@rule("view_as_real", view=True)
def _view_as_real(x: Wire) -> Wire:
    return emit("stack", emit("real_part", x), emit("imag_part", x), axis=-1)


@rule("conj _conj conj_physical", view=True)
def _conj(x: Wire) -> Wire:
    return emit("complex", emit("real_part", x), -emit("imag_part", x)) if dtype_of(x).is_complex else x


@rule("abs absolute")
def _abs(x: Wire) -> Wire:
    return emit("absolute", x)


@rule("gelu")
def _gelu(x: Wire, approximate: str) -> Wire:
    return emit("gelu", x, approximate=approximate)


@rule("leaky_relu")
def _leaky_relu(x: Wire, negative_slope: float) -> Wire:
    return emit("leaky_relu", x, negative_slope=float(negative_slope))


@rule("rrelu")
def _random_relu(x: Wire, lower: float, upper: float, training: bool) -> Any:
    return NotImplemented if training else _leaky_relu(x, (lower + upper) / 2)


@rule("elu")
def _elu(x: Wire, alpha: float) -> Wire:
    return emit("elu", x, alpha=float(alpha))


@rule("softplus")
def _softplus(x: Wire) -> Wire:
    return emit("softplus", x)


rule("lgamma")(gammaln)
rule("digamma")(digamma)
rule("erfc")(erfc)
rule("erfinv")(erfinv)
