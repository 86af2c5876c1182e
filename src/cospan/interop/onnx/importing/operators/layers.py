"""Products, normalisations and softmax. Where the library has the layer, the node becomes that one box."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import numbers
from cospan.interop.onnx.importing.operators.indexing import counting
from cospan.interop.onnx.importing.operators.reductions import log_of_shifted_sum
from cospan.interop.onnx.importing.table import Refusal, as_box, rule
from cospan.ir.type_rules import axis_of
from cospan.library.basics import (
    broadcast,
    cast,
    dtype_of,
    equals,
    exact_axes,
    in_floats,
    moved,
    peak,
    permuted,
    reshape,
    shape_of,
    sqrt,
    total,
    where,
    widened,
    working,
)
from cospan.library.joining import padded
from cospan.types.claims import decide_at_most
from cospan.types.dims import product, same
from cospan.types.tensors import DType, f16

rule("MatMul")(partial(emit, "matmul"))


@rule("Gemm")
def _gemm(
    a: Wire, b: Wire, c: Wire | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Wire:
    exact_axes(b, 2, "a matrix", 1)
    a = moved(a, [-1], [-2]) if transA and a.ndim > 1 else a
    a = a if alpha == 1 else widened(a)  # The product may be too large for a half until it is scaled.
    bias = [] if c is None or not beta else [c if beta == 1 else c * beta]
    if transB and alpha == 1:
        return emit("linear", a, b, *bias)
    y = a @ (permuted(b, (1, 0)) if transB else b)
    return sum(bias, y if alpha == 1 else y * alpha)


@rule("Einsum")
def _einsum(*operands: Wire, equation: str) -> Any:
    return forward("einsum", equation.replace(" ", ""), *operands)


def _hardmax(x: Wire, axis: int) -> Wire:
    return equals(counting(shape_of(x), axis), emit("argmax", x, axis=axis, keepdims=True))


def _over_rows(formula: Callable[..., Wire], x: Wire, *, axis: int, version: int) -> Wire:
    """Before opset 13, a row is the axis and all that follow it."""
    shape = shape_of(x)
    first = axis_of(shape, axis)
    if version >= 13 or first == len(shape) - 1:
        return formula(x, axis=first - len(shape))
    return reshape(formula(reshape(x, (*shape[:first], product(shape[first:]))), axis=-1), shape)


@rule("Softmax")
def _softmax(x: Wire, *, axis: int, version: int) -> Any:
    length = shape_of(x)[axis_of(shape_of(x), axis)]
    if dtype_of(x) is f16 and version >= 13 and decide_at_most(length, int(np.finfo(np.float16).max)):
        return NotImplemented  # ONNX's definition rounds each step, which only a longer row can overflow.
    return _over_rows(partial(emit, "softmax"), x, axis=axis, version=version)


def _log_softmax(x: Wire, axis: int) -> Wire:
    def formula(x: Wire) -> Wire:
        shifted = x - peak(x, axis, keepdims=True)
        return shifted - log_of_shifted_sum(shifted, axis, keepdims=True)

    return as_box("log_softmax", partial(in_floats, formula), x)


rule("LogSoftmax")(partial(_over_rows, _log_softmax))
rule("Hardmax")(partial(_over_rows, _hardmax))


def _normalisation(
    kind: str, x: Wire, *affine: Wire | None, axis: int, epsilon: float, stash_type: DType, outputs: int
) -> Any:
    features = shape_of(x)[axis_of(shape_of(x), axis) :]
    given = [each for each in affine if each is not None]
    is_usual = all(same(shape_of(each), features) and dtype_of(each) == dtype_of(x) for each in given)
    if outputs > 1 or not is_usual or stash_type.bits > working(dtype_of(x)).bits:
        return NotImplemented
    return emit(kind, x, *given, eps=epsilon)


rule("LayerNormalization")(partial(_normalisation, "layer_norm"))
rule("RMSNormalization")(partial(_normalisation, "rms_norm"))


def by_channel(values: Wire, x: Wire) -> Wire:
    return reshape(values, (*shape_of(values), *[1] * (x.ndim - 1 - values.ndim)))


def _moments(x: Wire, axes: tuple[int, ...]) -> tuple[Wire, Wire]:
    mean = emit("mean", x, axis=axes, keepdims=True)
    return mean, emit("mean", emit("square", x - mean), axis=axes, keepdims=True)


@rule("BatchNormalization", spatial=(1,))
def _batch_normalization(
    x: Wire, scale: Wire, bias: Wire, mean: Wire, var: Wire, *,
    epsilon: float, momentum: float, training_mode: int = 0, spatial: int = 1,
) -> tuple[Wire, ...]:  # fmt: skip
    dtype = working(dtype_of(x))
    x, scale, bias, mean, var = (cast(each, dtype) for each in (x, scale, bias, mean, var))
    running: list[Wire] = []
    if training_mode:
        batch = [reshape(each, shape_of(mean)) for each in _moments(x, (0, *range(2, x.ndim)))]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, var), batch)]
        mean, var = batch
    return (x - by_channel(mean, x)) * by_channel(scale / sqrt(var + epsilon), x) + by_channel(
        bias, x
    ), *running


@rule("InstanceNormalization")
def _instance_normalization(x: Wire, scale: Wire, bias: Wire, *, epsilon: float) -> Wire:
    def formula(x: Wire, scale: Wire, bias: Wire) -> Wire:
        mean, var = _moments(x, tuple(range(2, x.ndim)))
        return (x - mean) / sqrt(var + epsilon) * by_channel(scale, x) + by_channel(bias, x)

    return in_floats(formula, x, scale, bias)


@rule("LpNormalization", p=(1, 2))
def _lp_normalization(x: Wire, *, axis: int, p: int) -> Wire:
    def formula(x: Wire) -> Wire:
        norm = total(abs(x), axis, True) if p == 1 else sqrt(total(x * x, axis, True))
        return x / where(equals(norm, 0), 1, norm)

    return in_floats(formula, x)


@rule("LRN")
def _lrn(x: Wire, *, alpha: float, beta: float, bias: float, size: int) -> Wire:
    def formula(x: Wire) -> Wire:
        squares = padded(x * x, 1, ((size - 1) // 2, size // 2), (0, 0))
        nearby = total(emit("sliding_window_view", squares, window_shape=size, axis=1), -1)
        return x / (bias + alpha / size * nearby) ** beta

    return in_floats(formula, x)


@rule("Dropout", ignores="seed")
def _dropout(x: Wire, ratio: Any = None, training: Wire | None = None, *, version: int) -> tuple[Wire, Wire]:
    if (
        training is not None
        and numbers(training, "its mode")
        and (ratio is None or numbers(ratio, "its ratio"))
    ):
        raise Refusal("draws random numbers, which no seed on a wire decides: export the model for inference")
    return x, broadcast(np.True_ if version >= 10 else cast(1, dtype_of(x)), shape_of(x))
