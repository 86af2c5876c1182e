"""Linear quantization, and the products of quantized tensors."""

from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.interop.onnx.importing.operators.windows import AUTO_PAD, Ints, conv
from cospan.interop.onnx.importing.table import rule
from cospan.ir.type_rules import axis_of
from cospan.library.basics import (
    cast,
    dtype_of,
    greatest,
    least,
    replaced,
    reshape,
    rint,
    shape_of,
    sliced,
)
from cospan.types.dims import product, same
from cospan.types.tensors import DType, f32, f64, i32, integer_limits, u8


def _spread(values: Wire, x: Wire, axis: int, block_size: int = 0) -> Wire:
    """Scales or zero points for a whole tensor, for each position on an axis, or for each block along it."""
    if same(product(shape_of(values)), 1):
        return reshape(values, ())
    axis = axis_of(shape_of(x), axis)
    if block_size:
        return sliced(emit("repeat", values, repeats=block_size, axis=axis), axis, 0, shape_of(x)[axis])
    return values if values.ndim > 1 else reshape(values, replaced((1,) * x.ndim, axis, shape_of(values)[0]))


def _centred(x: Wire, zero: Wire | None, axis: int, block_size: int = 0) -> Wire:
    return cast(x, i32) if zero is None else cast(x, i32) - _spread(zero, x, axis, block_size)


def _saturated(scaled: Wire, zero: Any, dtype: DType) -> Wire:
    low, high = integer_limits(dtype)
    return cast(least(greatest(cast(rint(scaled), f32) + zero, low), high), dtype)


@rule("QuantizeLinear", ignores="saturate")
def _quantize(
    x: Wire, scale: Wire, zero: Wire | None = None, *,
    axis: int = 1, block_size: int = 0, output_dtype: DType | None = None, precision: DType | None = None,
) -> Wire:  # fmt: skip
    floats = precision or (dtype_of(scale) if dtype_of(scale).is_float else f64)
    scaled = cast(x, floats) / cast(_spread(scale, x, axis, block_size), floats)
    if zero is None:
        return _saturated(scaled, 0, output_dtype or u8)
    return _saturated(scaled, _spread(zero, x, axis, block_size), dtype_of(zero))


@rule("DequantizeLinear")
def _dequantize(
    x: Wire, scale: Wire, zero: Wire | None = None, *,
    axis: int = 1, block_size: int = 0, output_dtype: DType | None = None,
) -> Wire:  # fmt: skip
    centred = cast(_centred(x, zero, axis, block_size), f32)
    return cast(centred * _spread(scale, x, axis, block_size), output_dtype or dtype_of(scale))


@rule("MatMulInteger")
def _matmul_integer(a: Wire, b: Wire, a_zero: Wire | None = None, b_zero: Wire | None = None) -> Wire:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@rule("QLinearMatMul")
def _qlinear_matmul(
    a: Wire, a_scale: Wire, a_zero: Wire, b: Wire, b_scale: Wire, b_zero: Wire, scale: Wire, zero: Wire
) -> Wire:
    ratio = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / scale
    return _saturated(cast(_matmul_integer(a, b, a_zero, b_zero), f64) * ratio, zero, dtype_of(zero))


@rule("ConvInteger", ignores="kernel_shape", auto_pad=AUTO_PAD)
def _conv_integer(
    x: Wire, weight: Wire, x_zero: Wire | None = None, weight_zero: Wire | None = None, *,
    auto_pad: str, group: int, pads: Ints = (), strides: Ints = (), dilations: Ints = (),
) -> Wire:  # fmt: skip
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    return conv(x, weight, auto_pad=auto_pad, group=group, pads=pads, strides=strides, dilations=dilations)


@rule("QLinearConv", ignores="kernel_shape", auto_pad=AUTO_PAD)
def _qlinear_conv(
    x: Wire, x_scale: Wire, x_zero: Wire, weight: Wire, weight_scale: Wire, weight_zero: Wire, scale: Wire,
    zero: Wire, bias: Wire | None = None, *,
    auto_pad: str, group: int, pads: Ints = (), strides: Ints = (), dilations: Ints = (),
) -> Wire:  # fmt: skip
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    y = conv(x, weight, bias, auto_pad=auto_pad, group=group, pads=pads, strides=strides, dilations=dilations)
    return _saturated(cast(y, f64) * (x_scale * _spread(weight_scale, y, 1) / scale), zero, dtype_of(zero))
