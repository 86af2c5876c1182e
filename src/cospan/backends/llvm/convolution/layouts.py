"""Layout propagation: convolutions take and give their channels last, and what lies between them follows.

Each wire is held with its axes in some order. A transposition back is written only for a node that needs
one, so from the first convolution of a network to the last there is none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cospan.backends.llvm.convolution.window import MOST_TAPS, MOST_TAPS_OF_A_GRADIENT
from cospan.backends.llvm.views import Shape, element_count, quotient
from cospan.ir.builder import Builder, Value
from cospan.ir.dce import walk
from cospan.ir.op import Op, Operation
from cospan.ir.program import Node, Program, nodes_of
from cospan.ir.traits import Trait
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size
from cospan.types.tensors import TensorType, f32, f64

_TRANSPOSED = ("transposed_convolution", "convolution_by_input")
CONVOLUTIONS = ("convolution", "convolution_by_weight", *_TRANSPOSED)
POOLINGS = ("pooling", "pooling_by_input")

_FEWEST_FILTERS, _FEWEST_CHANNELS = 4, 16
"""With less of both, vectors do better along the pixels."""
_MOST_PLANAR_FILTERS = 4
"""More would each read the windows again, where a matrix of patches is read once."""
_MOST_CHANNELS = 1 << 16
_MOST_LATTICES = 16

Order = tuple[int, ...]


def _is_kept(op: Op) -> bool:
    return op.kind in CONVOLUTIONS or op.kind in POOLINGS


def channels_last(program: Program) -> Program:
    """The program with each kept definition either opened, or made a node with no body on such operands."""
    if not any(_is_kept(node.op) for node in nodes_of(program)):
        return program
    builder = _Propagation(folds=False)
    results = builder.inline(program, list(map(_plain, builder.inputs_of(program))), builder.write)
    return builder.finish([result.logical for result in results], program.signature)


class _Held(NamedTuple):
    value: Value
    order: Order
    """For each axis of `value`, which of the wire's it is."""

    @property
    def is_plain(self) -> bool:
        return list(self.order) == sorted(self.order)

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape[self.order.index(axis)] for axis in range(len(self.order)))

    @property
    def logical(self) -> Value:
        return self.ordered(tuple(range(len(self.order))))

    def ordered(self, order: Order) -> Value:
        """With the wire's axes in this order. It gains leading axes of 1 if the order has more."""
        value, extra = self.value, len(order) - len(self.order)
        axes = [self.order.index(axis - extra) if axis >= extra else None for axis in order]
        moved = [axis for axis in axes if axis is not None and value.shape[axis] != 1]
        shape = [1 if axis is None else value.shape[axis] for axis in axes]
        if moved == sorted(moved):
            return value.reshape(shape)
        return value.transpose(axis for axis in axes if axis is not None).reshape(shape)


def _plain(value: Value) -> _Held:
    return _Held(value, tuple(range(len(value.shape))))


def _held(value: Value, order: Sequence[int]) -> _Held:
    """An order that moves only axes of 1 is no order."""
    moved = [axis for axis, size in zip(order, value.shape) if size != 1]
    held = _Held(value, tuple(order))
    return _plain(held.logical) if moved == sorted(moved) else held


def _last(rank: int, axes: int) -> Order:
    """The order that puts the channels after so many spatial axes."""
    channels = rank - axes - 1
    return (*range(channels), *range(channels + 1, rank), channels)


def _typed(type: TensorType, order: Order) -> TensorType:
    return type.with_shape(type.shape[axis] for axis in order)


def _bare(op: Op, inputs: int, **attrs: object) -> Op:
    return Op(Operation(op.kind), inputs, 1, {**op.attrs, **attrs})


def _suits_tiles(node: Node, args: Sequence[_Held], weight: Shape) -> bool:
    dtype, sizes = node.types[0].dtype, [size for size in weight if isinstance(size, int) and size]
    if dtype not in (f32, f64) or any(arg.value.dtype != dtype for arg in args) or len(sizes) < len(weight):
        return False
    (filters, share, *kernel), groups = sizes, int(node.op["groups"])
    most = MOST_TAPS_OF_A_GRADIENT if node.op.kind == "convolution_by_weight" else MOST_TAPS
    if math.prod(kernel) > most or max(filters, share * groups) > _MOST_CHANNELS:
        return False
    if node.op.kind in _TRANSPOSED and math.prod(node.op["stride"]) > _MOST_LATTICES:
        return False
    if share * groups == filters and share <= 2 <= groups:
        return filters >= _FEWEST_FILTERS
    if node.op.kind == "convolution" and groups == 1 and node.op["stride"][-1] > 1:
        return filters * share > 1  # Pixels that lie apart are slow to load as vectors.
    given, taken = (share, filters // groups)[:: 1 if node.op.kind in _TRANSPOSED else -1]
    return (given >= _FEWEST_FILTERS and given * taken >= 2 * _FEWEST_FILTERS) or taken >= _FEWEST_CHANNELS


def _suits_planes(node: Node, args: Sequence[_Held], weight: Shape) -> bool:
    op, dtype, sizes = (
        node.op,
        node.types[0].dtype,
        [size for size in weight if isinstance(size, int) and size],
    )
    if dtype not in (f32, f64) or any(arg.value.dtype != dtype for arg in args) or len(sizes) < len(weight):
        return False
    if op.kind not in _TRANSPOSED:
        most = 1 if op.kind == "convolution_by_weight" else _MOST_PLANAR_FILTERS
        return sizes[0] // int(op["groups"]) <= most
    steps = zip(sizes[2:], op["stride"], op["dilation"])
    is_even = all(stride == 1 or (taps % stride == 0 and dilation == 1) for taps, stride, dilation in steps)
    return sizes[1] <= _MOST_PLANAR_FILTERS and is_even and _has_pixels(op, weight[2:])


def _has_pixels(op: Op, kernel: Shape) -> bool:
    """Whether the padding is too narrow for a window. Loops read a pixel in its place, so need one."""
    spans = ((size - 1) * step for size, step in zip(kernel, op["dilation"]))
    return all(decide_at_most(before + after, span) for (before, after), span in zip(op["padding"], spans))


class _Propagation(Builder):
    def write(self, node: Node, args: list[_Held]) -> list[_Held]:
        op = node.op
        if _is_kept(op):
            result = self._convolution(node, args) if op.kind in CONVOLUTIONS else self._pooling(node, args)
            return [result] if result else walk(node.bodies[0], [_plain(x.logical) for x in args], self.write)
        if op.kind == "transpose":
            order = tuple(op["axes"].index(axis) for axis in args[0].order)
            if not args[0].is_plain or (len(order) > 2 and order == _last(len(order), len(order) - 2)):
                return [_held(args[0].value, order)]
        is_moved = not node.bodies and len(node.types) == 1 and not all(arg.is_plain for arg in args)
        if is_moved and (result := self._in_order(node, args)):
            return [result]
        operands, bodies = [arg.logical for arg in args], tuple(map(channels_last, node.bodies))
        return list(map(_plain, self.append(op, operands, node.types, bodies)))

    def _made(self, op: Op, operands: Sequence[Value], type: TensorType, order: Order) -> _Held:
        return _held(self.append(op, operands, [_typed(type, order)])[0], order)

    def _convolution(self, node: Node, args: list[_Held]) -> _Held | None:
        op, (type,), axes = node.op, node.types, len(node.op["stride"])
        by_weight = op.kind == "convolution_by_weight"
        weight = type.shape if by_weight else args[1].shape
        suits_planes = _suits_planes(node, args, weight)
        # Turning the larger result back would take longer than making it.
        is_upsampling = op.kind in _TRANSPOSED and max(op["stride"]) > 1 and weight[:2] == (op["groups"], 1)
        if not _suits_tiles(node, args, weight) or (suits_planes and is_upsampling and args[0].is_plain):
            if not suits_planes:
                return None
            planar = Op(Operation("planar_convolution"), 2, 1, {**op.attrs, "of": op.kind})
            return _plain(self.append(planar, [arg.logical for arg in args], node.types)[0])
        if by_weight and type.shape[1] == 1 and not _has_pixels(op, type.shape[2:]):
            return None
        order = _last(len(args[0].order), axes)
        operands = [args[0].ordered(order), args[1].ordered(order) if by_weight else args[1].logical]
        return self._made(_bare(op, 2), operands, type, tuple(range(axes + 2)) if by_weight else order)

    def _pooling(self, node: Node, args: list[_Held]) -> _Held | None:
        """It keeps the order that it gets. Vectors need some axis after the spatial ones."""
        order, kernel = args[0].order, node.op["kernel"]
        spatial = range(len(order) - len(kernel), len(order))
        dtypes = {node.types[0].dtype, *(arg.value.dtype for arg in args)}
        if order[-1] in spatial or dtypes not in ({f32}, {f64}) or not _has_pixels(node.op, kernel):
            return None
        op = _bare(node.op, len(args), axes=tuple(map(order.index, spatial)))
        return self._made(op, [arg.ordered(order) for arg in args], node.types[0], order)

    def _in_order(self, node: Node, args: list[_Held]) -> _Held | None:
        """The node on operands as they are held, if it can be written so."""
        op, (type,), first = node.op, node.types, args[0]
        rank = len(type.shape)
        if op.has(Trait.ELEMENTWISE) or op.kind in ("concatenate", "slice", "broadcast_to"):
            leaders = [arg for arg in args if not arg.is_plain and len(arg.order) == rank]
            if not leaders:
                return None
            order = next((arg for arg in leaders if arg.shape == type.shape), leaders[0]).order
            if op.kind == "broadcast_to":
                op = op.replace(shape=_typed(type, order).shape)
            elif not op.has(Trait.ELEMENTWISE):
                op = op.replace(axis=order.index(op["axis"]))
            return self._made(op, [x.ordered(order) if x.order else x.value for x in args], type, order)
        if op.kind == "gather" and not op["batch"] and len(args[1].order) == 1:
            op = op.replace(axis=first.order.index(op["axis"]))
            return self._made(op, [first.value, args[1].value], type, first.order)
        if op.has(Trait.REDUCTION):
            return self._reduced(op, first, type)
        return _reshaped(first, type.shape) if op.kind == "reshape" else None

    def _reduced(self, op: Op, x: _Held, type: TensorType) -> _Held:
        value, axes = x.value, sorted(map(x.order.index, op["axis"]))
        long = [axis for axis in axes if value.shape[axis] != 1]
        # Channels alone are too few to share among threads, so the outermost axis is reduced afterwards.
        is_split = len(long) > 1 and axes[-1] < len(x.order) - 1 and value.dtype in (f32, f64)
        for some in (long[1:], long[:1]) if is_split else (axes,):
            shape = [1 if axis in some else size for axis, size in enumerate(value.shape)]
            once = op.replace(axis=tuple(some), keepdims=True)
            (value,) = self.append(once, [value], [type.with_shape(shape)])
        kept = [axis for axis in x.order if op["keepdims"] or axis not in op["axis"]]
        order = tuple(map(sorted(kept).index, kept))
        return _held(value.reshape(_typed(type, order).shape), order)


def _reshaped(x: _Held, shape: Shape) -> _Held | None:
    """If each run of axes that is merged or split is held together."""
    old = [(axis, size) for axis, size in enumerate(x.shape) if size != 1]
    new = [(axis, size) for axis, size in enumerate(shape) if size != 1]
    held = [axis for axis, size in zip(x.order, x.value.shape) if size != 1]
    runs: dict[int, list[int]] = {}
    while old and new:
        taken, given = [old.pop(0)], [new.pop(0)]
        while (have := _count(taken)) != (want := _count(given)):
            if isinstance(have, int) and isinstance(want, int):
                is_short = have < want
            else:
                is_short = quotient(want, have) is not None
            source, run = (old, taken) if is_short else (new, given)
            if not source:
                return None
            run.append(source.pop(0))
        start = held.index(taken[0][0])
        if held[start : start + len(taken)] != [axis for axis, _ in taken]:
            return None
        runs[start] = [axis for axis, _ in given]
    if old or new:
        return None
    order = [axis for start in sorted(runs) for axis in runs[start]]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        # An axis of 1 goes where it would with the channels last.
        order.insert(
            order.index(axis + 1) if axis + 1 in order[:-1] else max(len(order) - 1, 0) * (axis > 0), axis
        )
    return _held(x.value.reshape(shape[axis] for axis in order), order)


def _count(run: Sequence[tuple[int, Size]]) -> Size:
    return element_count(tuple(size for _, size in run))
