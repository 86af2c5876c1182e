"""Keeping an adapter's factors apart from its weight, so that no gradient as large as the weight is formed.

`weight + B @ A` is carried as three tensors through views, definitions, branches and loops, to the products
that read it. Anything else gets the sum.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from string import ascii_letters
from typing import NamedTuple

from cospan.frontend.replay import replay
from cospan.frontend.tracer import current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.library.basics import broadcast, cast, dtype_of, moved, permuted, reshape, shape_of
from cospan.passes.derivatives.checkpoint import box_like
from cospan.passes.derivatives.nodes import emit_again, is_transparent, program_of, types_of
from cospan.support.caches import memoized
from cospan.types.dims import Size
from cospan.types.tensors import TensorType


class _Sum(NamedTuple):
    """`base + (left * right).sum(-1)`. A factor has size 1 on the axes that it does not vary along."""

    base: Wire
    left: Wire
    right: Wire

    def each(self, base: Wire, change: Callable[[Wire], Wire]) -> _Sum:
        return _Sum(base, change(self.left), change(self.right))


Value = Wire | _Sum


def _whole(value: Value) -> Wire:
    if not isinstance(value, _Sum):
        return value
    shapes = shape_of(value.left), shape_of(value.right)
    joint = [b if a == 1 else a for a, b in zip(*shapes)][:-1]
    specs = ["".join(name for name, n in zip(ascii_letters, own) if n != 1) for own in (*shapes, joint)]
    factors = (reshape(x, [n for n in own if n != 1]) for x, own in zip(value[1:], shapes))
    change = emit("einsum", *factors, subscripts="{},{}->{}".format(*specs))
    return cast(value.base + reshape(change, joint), dtype_of(value.base))


def _adapted(node: Node, weight: Wire, down: Wire, up: Wire) -> _Sum:
    at = node.op["stacked"]
    (rank, *features), stack = shape_of(down)[at:], shape_of(down)[:at]
    left = reshape(up, (*shape_of(weight)[: at + 1], *[1] * len(features), rank))
    right = moved(down * (node.op["alpha"] / rank), [at], [-1])
    return _Sum(weight, left, reshape(right, (*stack, 1, *features, rank)))


def _reshaped(own: Sequence[Size], old: Sequence[Size], new: Sequence[Size]) -> list[Size] | None:
    """A factor's next shape. None if that merges an axis that it varies along with one that it does not."""
    if not all(isinstance(n, int) and n for n in (*old, *new)):
        return None
    spans = [(int(end) // int(n), int(end), a != 1) for a, n, end in zip(own, old, accumulate(old, mul))]
    shape: list[Size] = []
    for n, end in zip(new, map(int, accumulate(new, mul))):
        varies = {flag for low, high, flag in spans if max(low, end // int(n)) < min(high, end)}
        if len(varies) > 1 or any(end % high and high % end for _, high, flag in spans if flag):
            return None
        shape.append(n if any(varies) else 1)
    return shape


def _viewed(node: Node, w: _Sum, rest: Sequence[Wire]) -> _Sum | None:
    op, old, new = node.op, shape_of(w.base), node.types[0].shape
    (base,) = emit_again(node, [w.base, *rest])
    if op.kind == "cast":
        return w._replace(base=base) if dtype_of(base).is_float else None
    if op.kind == "transpose":
        return w.each(base, lambda x: permuted(x, (*op["axes"], len(old))))
    if op.kind == "broadcast_to":
        return w.each(base, lambda x: reshape(x, (*[1] * (len(new) - len(old)), *shape_of(x))))
    if op.kind == "reshape":
        left, right = (_reshaped(shape_of(x), old, new) for x in w[1:])
        if left is None or right is None:
            return None
        rank = shape_of(w.left)[-1]
        return _Sum(base, reshape(w.left, (*left, rank)), reshape(w.right, (*right, rank)))

    def picked(x: Wire) -> Wire:
        shape, axis = shape_of(x), op["axis"]
        if shape[axis] == old[axis]:
            return emit_again(node, [x, *rest])[0]
        return reshape(x, (*shape[:axis], *[1] * (len(new) - len(old) + 1), *shape[axis + 1 :]))

    return None if op.attrs.get("batch") else w.each(base, picked)


def _apart(w: _Sum, along: int, across: int) -> tuple[Wire, Wire] | None:
    """The factor that varies along the first of these two axes alone, and the one for the second."""
    for pair in ((w.left, w.right), (w.right, w.left)):
        wanted = [shape_of(w.base)[along], 1, 1, shape_of(w.base)[across]]
        if [shape_of(x)[:-1][axis] for x in pair for axis in (along, across)] == wanted:
            return pair
    return None


def _product(a: Value, b: Value) -> Wire | None:
    """What the adapter adds to a matrix product."""
    w, x = (b, _whole(a)) if isinstance(b, _Sum) else (a, b)
    assert isinstance(w, _Sum)
    if len(shape_of(w.base)) < 2 or (len(shape_of(x)) < 2 and len(shape_of(w.base)) > 2):
        return None
    if (pair := _apart(w, -2, -1)) is None:
        return None
    rows, columns = emit("squeeze", pair[0], axis=-2), moved(emit("squeeze", pair[1], axis=-3), [-1], [-2])
    change: Wire = (x @ rows) @ columns if w is b else rows @ (columns @ x)
    return change


def _convolved(node: Node, x: Wire, w: _Sum) -> Wire | None:
    """A convolution to `rank` channels for each group, and one from them. One of the two is by a point."""
    (first, *features), rank, groups = shape_of(w.base), shape_of(w.left)[-1], node.op["groups"]
    if rank * groups >= first or shape_of(w.left) != (first, *[1] * len(features), rank):
        return None
    down = broadcast(moved(w.right, [-1], [1]), (groups, rank, *features))
    stages = [
        (reshape(down, (groups * rank, *features)), node.op.attrs),
        (reshape(w.left, (first, rank, *[1] * len(features[1:]))), {"groups": groups}),
    ]
    for weight, attrs in stages[:: -1 if "transpose" in node.op.kind else 1]:
        x = emit(node.op.kind, x, weight, **attrs)
    return x


@memoized
def _has_adapter(program: Program) -> bool:
    return any(node.op.kind == "lora_weight" or any(map(_has_adapter, node.bodies)) for node in program.steps)


@memoized
def _graph(program: Program, groups: tuple[tuple[TensorType, ...], ...]) -> Graph[Op]:
    """The program with three inputs in place of each that has three types."""

    def body(*wires: Wire) -> list[Wire]:
        rest = iter(wires)
        args = [_Sum(*(next(rest) for _ in own)) if own[1:] else next(rest) for own in groups]
        return list(map(_whole, replay(program, args, _emit)))

    return trace_graph(body, [type for own in groups for type in own], definition=True)


def _entered(node: Node, args: Sequence[Value]) -> list[Wire]:
    """A box with bodies, which take the factors too."""
    op, first = node.op, int(node.op.kind == "cond")
    carries, attrs = op.attrs.get("carries", 0), dict(op.attrs)
    rows = range(carries, carries + (op["sequences"] if op.kind == "scan" else 0))
    groups = [list(x) if isinstance(x, _Sum) and at >= carries else [_whole(x)] for at, x in enumerate(args)]
    for at in rows:
        groups[at] = [broadcast(x, (shape_of(groups[at][0])[0], *shape_of(x)[1:])) for x in groups[at]]
        attrs["sequences"] += len(groups[at]) - 1
    types = tuple(
        (own, *(x.type.with_shape(shape_of(x)[at in rows :]) for x in groups[at][1:]))
        for at, own in enumerate(types_of(node.bodies[-1], node.bodies[-1].inputs), first)
    )
    wires, graphs = [x for own in groups for x in own], [_graph(body, types) for body in node.bodies]
    if is_transparent(node):
        return current().add(box_like(op, graphs[0]), wires, node.origin)
    attrs.update(zip(BODIES[op.kind], graphs))
    return current().add(Op(op.operation, len(wires), op.outputs, attrs), wires, node.origin)


def _emit(node: Node, args: Sequence[Value]) -> Sequence[Value]:
    kind, sums = node.op.kind, [at for at, x in enumerate(args) if isinstance(x, _Sum)]
    if kind == "lora_weight":
        return [_adapted(node, *map(_whole, args))]
    is_conv = re.fullmatch(r"conv(_transpose)?\dd", kind)
    if len(sums) == 1 and isinstance(w := args[sums[0]], _Sum):
        plain = [x.base if isinstance(x, _Sum) else x for x in args]
        if node.op.has(Trait.REARRANGES) or kind in ("cast", "slice", "gather"):
            if view := _viewed(node, w, plain[1:]):
                return [view]
        elif kind == "matmul" or (is_conv and sums == [1]):
            change = _convolved(node, plain[0], w) if is_conv else _product(*args)
            if change is not None:
                return [cast(emit_again(node, plain)[0] + change, node.types[0].dtype)]
    can_enter = kind == "cond" or node.op.has(Trait.LOOP) or (is_transparent(node) and not is_conv)
    if can_enter and (sums or any(map(_has_adapter, node.bodies))):
        return _entered(node, args)
    return emit_again(node, list(map(_whole, args)))


def factored(program: Program) -> Program:
    if not _has_adapter(program):
        return program
    types = types_of(program, program.inputs)
    graph = _graph(program, tuple((type,) for type in types))
    return replace(program_of(graph, types), signature=program.signature)
