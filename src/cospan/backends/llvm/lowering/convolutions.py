"""How a convolution and its two gradients become stages. Their images have the channels last."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from cospan.backends.llvm.convolution.window import Axis, Window
from cospan.backends.llvm.kernel_ir import Formula, Instruction, apply, literal, load
from cospan.backends.llvm.lowering.filters import packed_filters, winograd_filters
from cospan.backends.llvm.lowering.pooling import axes_of, windows_of
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.lowering.tensors import reduced, reshaped
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import Shape, View, element_count, replaced, whole
from cospan.ir.program import Node
from cospan.types.dims import Size
from cospan.types.tensors import i64

_SHORT_RUN = 16
"""With fewer channels, it pays to pad the image so that a window's pixels in a line are one run."""
_MOST_CUTS, _PARTIAL_ELEMENTS, _PIXELS_A_CUT = 16, 1 << 19, 256


def convolution(scope: Scope, node: Node) -> list[Formula]:
    x, weight = (scope.wires[wire] for wire in node.inputs)
    shape, count = node.types[0].shape, len(node.op["stride"])
    filters = grouped(weight, node.op["groups"]).transposed([0, *range(3, count + 3), 2, 1])
    window = _window(x, filters.shape, axes_of(node.op, weight.shape[2:], x.shape[:-1], shape[:-1]))
    x, window = _in_runs(scope, x, window, node.op["padding"][-1])
    return [_convolved(scope, x, filters, window, shape)]


def by_input(scope: Scope, node: Node) -> list[Formula]:
    """Pixels that lie a stride apart meet the same taps, so each such lattice is a plain convolution."""
    d, weight = (scope.wires[wire] for wire in node.inputs)
    shape, count = node.types[0].shape, len(node.op["stride"])
    axes, first = axes_of(node.op, weight.shape[2:], shape[:-1], d.shape[:-1]), len(shape) - 1 - count
    all_filters = grouped(weight, node.op["groups"]).transposed([0, *range(3, count + 3), 1, 2])
    target = scope.allocate(d.dtype, shape)
    for phases in itertools.product(*(range(axis.stride) for axis in axes)):
        filters, lattice, turned = all_filters, load(target, shape), []
        for place, (axis, phase) in enumerate(zip(axes, phases)):
            stride, dilation, common = axis.stride, axis.dilation, math.gcd(axis.stride, axis.dilation)
            skipped = (axis.before - phase + stride - 1) // stride
            start = skipped * stride + phase - axis.before
            pixels = (axis.length - start + stride - 1) // stride
            lattice = lattice.sliced(first + place, start, pixels, stride)
            if taps := [tap for tap in range(axis.taps) if tap * dilation % stride == phase]:
                filters = filters.sliced(1 + place, taps[-1], len(taps), -stride // common)
                before = taps[-1] * dilation // stride - skipped
                turned.append(Axis(len(taps), 1, dilation // common, before, axis.windows, pixels))
        part = literal(0, d.dtype, lattice.shape)
        if len(turned) == count:
            part = _convolved(scope, d, filters, _window(d, filters.shape, turned), lattice.shape)
        if all(axis.stride == 1 for axis in axes):
            return [part]
        assert lattice.view
        scope.store(part, lattice.view)
    return [load(target, shape)]


def by_weight(scope: Scope, node: Node) -> list[Formula]:
    x, d = (scope.wires[wire] for wire in node.inputs)
    shape, groups = node.types[0].shape, node.op["groups"]
    filters, share, *kernel = shape
    axes = axes_of(node.op, kernel, x.shape[:-1], d.shape[:-1])
    window = _window(x, (groups, *kernel, share, filters // groups), axes)
    if window.run == window.filters == 1:
        return [reshaped(scope, _by_depthwise(scope, x, d, axes), shape)]
    x, window = _in_runs(scope, x, window, node.op["padding"][-1])
    pixels, rows = element_count(d.shape[:-1]), groups * window.run * window.taps
    # Threads share out the pixels of a small result. The cuts, and so the rounding, depend on sizes alone.
    worth = pixels // _PIXELS_A_CUT if isinstance(pixels, int) else _MOST_CUTS
    cuts = 2 ** int(math.log2(max(1, min(_MOST_CUTS, worth, _PARTIAL_ELEMENTS // (rows * window.filters)))))
    operands = scope.contiguous(x), scope.contiguous(d)
    sums = _stage(scope, "filter_gradient", operands, window, (cuts * rows, window.filters, pixels))
    merged = kernel[-1] // window.axes[-1].taps
    parts = (cuts, groups, merged, share, *(axis.taps for axis in window.axes), window.filters)
    total, last = reshaped(scope, sums, parts), len(parts) - 1
    total = reduced(scope, "sum", total, (0,)) if cuts > 1 else total
    return [reshaped(scope, total.transposed([0, 1, last, *range(3, last), 2]), shape)]


def _by_depthwise(scope: Scope, x: Formula, d: Formula, axes: Sequence[Axis[Size]]) -> Formula:
    rank = len(x.shape)
    windows = windows_of(scope, x, dict(zip(range(rank - 1 - len(axes), rank), axes)), 0)
    terms = apply("multiply", x.dtype, windows, d.picking([*range(rank), *[None] * len(axes)], windows.shape))
    channels_last = terms.transposed([*range(rank - 1), *range(rank, rank + len(axes)), rank - 1])
    by_line = reduced(scope, "sum", channels_last, (rank - 2,))
    total = reduced(scope, "sum", by_line, tuple(range(rank - 1)))
    return total.transposed([len(total.shape) - 1, *range(len(total.shape) - 1)])


def grouped(weight: Formula, groups: int) -> Formula:
    split = weight.reshaped((groups, weight.shape[0] // groups, *weight.shape[1:]))
    assert split is not None, "any axis can be split"
    return split


def _window(x: Formula, filters: Shape, axes: Sequence[Axis[Size]]) -> Window[Size]:
    """`filters` is the shape `[groups, *taps, run, filters]`."""
    groups, *_, run, count = (size for size in filters if isinstance(size, int))
    batch = element_count(x.shape[: -1 - len(axes)])
    window, pixels = Window(batch, groups * run, run, groups, count, tuple(axes)), element_count(x.shape[:-1])
    flat = replace(window, batch=1, axes=(Axis(1, 1, 1, 0, pixels, pixels),))
    return flat if window.is_pointwise else window


def _in_runs(
    scope: Scope, x: Formula, window: Window[Size], padding: Sequence[Size]
) -> tuple[Formula, Window[Size]]:
    """With the taps of the last axis made one longer run, where that is free or pays."""
    (*outer, last), (before, after), axis = window.axes, padding, len(x.shape) - 2
    is_padded = (before, after) != (0, 0)
    if window.groups > 1 or last.taps == 1 or last.dilation > 1 or (is_padded and window.run >= _SHORT_RUN):
        return x, window
    if window.suits_winograd:
        return x, window
    length = last.length + before + after
    last, run = Axis(1, last.stride, 1, 0, length, last.windows), window.run * last.taps
    return padded(scope, x, axis, before, after), replace(window, run=run, axes=(*outer, last))


def padded(scope: Scope, x: Formula, axis: int, before: Size, after: Size) -> Formula:
    if (before, after) == (0, 0):
        return x
    length = x.shape[axis]
    target = scope.allocate(x.dtype, shape := replaced(x.shape, axis, before + length + after))
    scope.store(x, target.sliced(axis, before, length))
    for start, width in (0, before), (before + length, after):
        scope.store(literal(0, x.dtype, replaced(shape, axis, width)), target.sliced(axis, start, width))
    return load(target, shape)


def _convolved(scope: Scope, x: Formula, filters: Formula, window: Window[Size], shape: Shape) -> Formula:
    operands = [scope.contiguous(x), packed_filters(scope, filters, window.is_depthwise)]
    if window.suits_winograd:
        operands.append(winograd_filters(scope, operands[1]))
    sizes = element_count(shape[:-1]), shape[-1], window.taps * window.run
    return reshaped(scope, _stage(scope, "convolution", operands, window, sizes), shape)


def _stage(scope: Scope, kind: str, operands: Sequence[View], window: Window[Size], shape: Shape) -> Formula:
    """`shape` is the rows, the columns and the depth."""
    dtype, still = operands[0].dtype, (0, 0, 0)
    views = [view._replace(strides=still, indirect=True) for view in operands]
    views += [View(None, i64, size, still) for size in window.numbers()]
    target = whole(scope.temporary(dtype, shape[:2]))
    scope.products.add(target.buffer)
    store = Instruction("store", dtype, (0,), (target.picking([0, 1, None]),))
    stage = Stage(shape, (Instruction(kind, dtype, views=tuple(views)), store), 1, scope.box)
    if shape[0] != 0:
        scope.steps.append(stage.squeezed())
    return load(target, shape[:2])


RULES = {
    "convolution": convolution,
    "convolution_by_input": by_input,
    "transposed_convolution": by_input,
    "convolution_by_weight": by_weight,
}
