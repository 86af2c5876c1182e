"""Pooling and its gradient, as reductions over windows that are index arithmetic and never in memory."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from cospan.backends.llvm.convolution.window import Axis
from cospan.backends.llvm.kernel_ir import Formula, apply, index, literal, load, size_value
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.lowering.tensors import reduced
from cospan.backends.llvm.views import Shape, View
from cospan.ir.op import Op
from cospan.ir.program import Node
from cospan.types.dims import Size
from cospan.types.tensors import bool_, i64, u64

Axes = Mapping[int, Axis[Size]]
"""By their places in a tensor."""


def axes_of(op: Op, kernel: Sequence[Size], lengths: Shape, windows: Shape) -> list[Axis[Size]]:
    """The spatial axes are the last ones of `lengths` and `windows`."""
    taps, befores = [size for size in kernel if isinstance(size, int)], [ends[0] for ends in op["padding"]]
    sizes = lengths[-len(taps) :], windows[-len(taps) :]
    return [Axis(*each) for each in zip(taps, op["stride"], op["dilation"], befores, *sizes, strict=True)]


def _axes(op: Op, x: Shape, y: Shape) -> Axes:
    lengths, windows = (tuple(shape[place] for place in op["axes"]) for shape in (x, y))
    return dict(zip(op["axes"], axes_of(op, op["kernel"], lengths, windows)))


def _counting(shape: Shape, offset: Size, steps: Mapping[int, int]) -> Formula:
    return index(offset, tuple(steps.get(axis, 0) * (size != 1) for axis, size in enumerate(shape)), shape)


def _by(kind: str, x: Formula, size: Size) -> Formula:
    return apply(
        kind, bool_ if kind in ("less", "equal") else x.dtype, x, size_value(size, x.shape).cast(x.dtype)
    )


def _both(first: Formula, second: Formula) -> Formula:
    return apply("bitwise_and", bool_, first, second)


def _at(view: View, positions: Mapping[int, Formula], inside: Formula) -> Formula:
    """The elements at these positions on some axes, or any element where they are not `inside`."""
    shape, rank = inside.shape, len(view.strides)
    terms = [_by("multiply", position, view.strides[place]) for place, position in positions.items()]
    moved = apply(
        "where", i64, inside, reduce(lambda x, y: apply("add", i64, x, y), terms), literal(0, i64, shape)
    )
    base = view.picking(
        [axis if axis < rank and axis not in positions else None for axis in range(len(shape))]
    )
    return apply("take", view.dtype, moved, views=(base._replace(indirect=True),))


def windows_of(scope: Scope, x: Formula, axes: Axes, fill: float) -> Formula:
    """With the windows in place of each spatial axis, and the taps as further axes at the end."""
    rank, sizes = (
        len(x.shape),
        (axes[place].windows if place in axes else size for place, size in enumerate(x.shape)),
    )
    shape = (*sizes, *(axis.taps for axis in axes.values()))
    positions = {
        place: _counting(shape, -axis.before, {place: axis.stride, taps: axis.dilation})
        for taps, (place, axis) in enumerate(axes.items(), rank)
    }
    inside = reduce(
        _both, (_by("less", positions[place].cast(u64), axis.length) for place, axis in axes.items())
    )
    values = _at(scope.in_memory(x), positions, inside)
    return apply("where", x.dtype, inside, values, literal(fill, x.dtype, shape))


def _over_taps(scope: Scope, kind: str, terms: Formula, rank: int) -> Formula:
    return reduced(scope, kind, terms, tuple(range(rank, len(terms.shape)))).picking(
        range(rank), terms.shape[:rank]
    )


def _for_taps(x: Formula, shape: Shape) -> Formula:
    return x.picking([axis if axis < len(x.shape) else None for axis in range(len(shape))], shape)


def pooling(scope: Scope, node: Node) -> list[Formula]:
    x, kind = scope.wires[node.inputs[0]], node.op["reduce"]
    windows = windows_of(
        scope, x, _axes(node.op, x.shape, node.types[0].shape), -math.inf if kind == "max" else 0
    )
    return [_over_taps(scope, kind, windows, len(x.shape))]


def _wins(x: Formula, peak: Formula) -> Formula:
    return apply("bitwise_or", bool_, apply("equal", bool_, x, peak), apply("not_equal", bool_, x, x))


def by_input(scope: Scope, node: Node) -> list[Formula]:
    """Each pixel gathers from the few windows that may hold it. Tied maxima share evenly."""
    x, d = (scope.wires[wire] for wire in node.inputs)
    dtype, rank, axes = x.dtype, len(x.shape), _axes(node.op, x.shape, d.shape)
    shape = (*x.shape, *(-(-axis.span // axis.stride) for axis in axes.values()))
    positions, tests = {}, []
    for back, (place, axis) in enumerate(axes.items(), rank):
        pixel = _counting(shape, axis.before, {place: 1}).cast(u64)
        window = apply(
            "subtract", u64, _by("floor_divide", pixel, axis.stride), _counting(shape, 0, {back: 1}).cast(u64)
        )
        tap = apply("subtract", u64, pixel, _by("multiply", window, axis.stride))
        tests += [_by("less", window, axis.windows), _by("less", tap, axis.span)]
        tests += [_by("equal", _by("remainder", tap, axis.dilation), 0)] if axis.dilation > 1 else []
        positions[place] = window.cast(i64)
    counts = inside = reduce(_both, tests)
    if node.op["reduce"] == "max":
        x = load(scope.in_memory(x), x.shape)
        windows = windows_of(scope, x, axes, -math.inf)
        peaks = _over_taps(scope, "max", windows, rank)
        ties = _over_taps(scope, "sum", _wins(windows, _for_taps(peaks, windows.shape)).cast(dtype), rank)
        d = apply("divide", dtype, d, ties)
        counts = _both(inside, _wins(_for_taps(x, shape), _at(scope.in_memory(peaks), positions, inside)))
    terms = apply(
        "where", dtype, counts, _at(scope.in_memory(d), positions, inside), literal(0, dtype, shape)
    )
    return [_over_taps(scope, "sum", terms, rank)]


RULES = {"pooling": pooling, "pooling_by_input": by_input}
