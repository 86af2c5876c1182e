"""Convolutions with few channels, as sums over windows that are index arithmetic, in vectors of pixels.

Their images keep the channels first. Terms have the axes `[*batch, group, filter, *windows, share, *taps]`.
"""

from collections.abc import Sequence
from operator import mul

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


def _transposed(
    scope: Scope, x: Formula, weight: Formula, axes: Sequence[Axis[Size]], shape: Shape
) -> Formula:
    """A plain convolution with the taps reversed, for each remainder of the position by the stride.

    Each axis of windows is followed by one of remainders, so that the two make an axis of the result.
    """
    count, batch = len(axes), len(shape) - len(axes) - 1
    turned = []
    for axis in axes:
        taps, skipped = axis.taps // axis.stride, axis.before // axis.stride
        windows = (axis.before + axis.length + axis.stride - 1) // axis.stride - skipped
        turned.append(
            Axis(taps, 1, axis.dilation, (taps - 1) * axis.dilation - skipped, axis.windows, windows)
        )
    groups, share, filters = weight.shape[:3]
    split = [size for old, new in zip(axes, turned) for size in (new.taps, old.stride)]
    weight = reshaped(scope, weight, (groups, share, filters, *split))
    for place, axis in enumerate(turned):
        weight = weight.sliced(3 + 2 * place, axis.taps - 1, axis.taps, -1)
    windows_of_x = _windows(scope, x, turned, (groups, filters, share, *split[::2]))
    pixels = [size for old, new in zip(axes, turned) for size in (new.windows, old.stride)]
    whole = (*windows_of_x.shape[: batch + 2], *pixels, share, *split[::2])
    own = iter(range(batch + 2, len(windows_of_x.shape)))
    left = [*range(batch + 2), *(each for _ in axes for each in (next(own), None)), *own]
    remainders = (each for place in range(count) for each in (None, 4 + 2 * place))
    right = [*[None] * batch, 0, 2, *remainders, 1, *range(3, 3 + 2 * count, 2)]
    terms = apply("multiply", x.dtype, windows_of_x.picking(left, whole), weight.picking(right, whole))
    total = reduced(scope, "sum", terms, tuple(range(len(whole) - count - 1, len(whole))))
    result = reshaped(scope, total, (*shape[: batch + 1], *map(mul, pixels[::2], pixels[1::2])))
    for place, axis in enumerate(axes, batch + 1):
        result = result.sliced(place, axis.before % axis.stride, axis.length)
    return result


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
        if op["of"] != "convolution":
            return [_transposed(scope, x, factors, axes_of(op, other.shape[2:], shape, x.shape), shape)]
        windows = _windows(scope, x, axes, factors.shape)
        places = [*[None] * batch, 0, 1, *[None] * count, *range(2, count + 3)]
        summed = tuple(range(batch + 2 + count, len(windows.shape)))
    terms = apply("multiply", x.dtype, windows, factors.picking(places, windows.shape))
    return [reshaped(scope, reduced(scope, "sum", terms, summed), shape)]


RULES = {"planar_convolution": planar_convolution}
