"""Convolutions with few channels, as sums over windows that are index arithmetic, in vectors of pixels.

Their images keep the channels first. Terms have the axes `[*batch, group, filter, *windows, share, *taps]`.
"""

from collections.abc import Sequence
from dataclasses import replace

from cospan.backends.llvm.convolution.window import Axis
from cospan.backends.llvm.kernel_ir import Formula, apply, load
from cospan.backends.llvm.lowering.convolutions import grouped, padded
from cospan.backends.llvm.lowering.pooling import axes_of
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.lowering.tensors import reduced, reshaped
from cospan.backends.llvm.views import Shape
from cospan.ir.program import Node
from cospan.types.dims import Size, maximum


def _windows(scope: Scope, x: Formula, axes: Sequence[Axis[Size]], weight: Shape) -> Formula:
    """`weight` is the shape `[groups, filters, share, *taps]`."""
    first, (groups, filters, share, *taps) = len(x.shape) - len(axes), weight
    for place, axis in enumerate(axes, first):
        reach = (axis.windows - 1) * axis.stride + axis.span - axis.before
        x = padded(scope, x, place, axis.before, maximum(reach - axis.length, 0))
    view = scope.contiguous(x)
    (*batch, channel), pixels = view.strides[:first], view.strides[first:]
    shape = (*x.shape[: first - 1], groups, filters, *(axis.windows for axis in axes), share, *taps)
    strides = [*batch, channel * share, 0, *(step * axis.stride for step, axis in zip(pixels, axes))]
    strides += [channel, *(step * axis.dilation for step, axis in zip(pixels, axes))]
    return load(view.restrided(0 if size == 1 else step for size, step in zip(shape, strides)), shape)


def planar_convolution(scope: Scope, node: Node) -> list[Formula]:
    x, other = (load(scope.settle(wire), scope.wires[wire].shape) for wire in node.inputs)
    op, shape, count = node.op, node.types[0].shape, len(node.op["stride"])
    batch = len(x.shape) - count - 1
    if op["of"] == "convolution_by_weight":
        groups, (filters, *rest) = op["groups"], shape
        axes = axes_of(op, shape[2:], x.shape, other.shape)
        windows = _windows(scope, x, axes, (groups, filters // groups, *rest))
        rank = batch + 2 + count
        factors = reshaped(scope, other, windows.shape[:rank])
        places = [*range(rank), *[None] * (count + 1)]
        summed = (*range(batch), *range(batch + 2, rank))
    else:
        factors = grouped(other, op["groups"])
        axes = axes_of(op, other.shape[2:], x.shape, shape)
        if op["of"] != "convolution":  # At a stride of 1, its transpose is one with the taps reversed.
            factors = factors.transposed([0, 2, 1, *range(3, count + 3)])
            for place, axis in enumerate(axes):
                factors = factors.sliced(3 + place, axis.taps - 1, axis.taps, -1)
                axes[place] = replace(axis, before=axis.span - 1 - axis.before)
        windows = _windows(scope, x, axes, factors.shape)
        places = [*[None] * batch, 0, 1, *[None] * count, *range(2, count + 3)]
        summed = tuple(range(batch + 2 + count, len(windows.shape)))
    terms = apply("multiply", x.dtype, windows, factors.picking(places, windows.shape))
    return [reshaped(scope, reduced(scope, "sum", terms, summed), shape)]


RULES = {"planar_convolution": planar_convolution}
