"""The simplifier on graphs whose ranks or dtypes are not known, with the laws that hold at every type."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph, renumbered
from cospan.graph.step import Step
from cospan.ir.attributes import dims_of, relabelled
from cospan.ir.builder import SMALL, Value
from cospan.ir.dce import needed
from cospan.ir.evaluate import OneRule, evaluate
from cospan.ir.objects import with_labels, written
from cospan.ir.op import Constant, Op, make_op
from cospan.ir.program import Node
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.ops import BUILT_IN
from cospan.passes.rewriting.nested import keep_names
from cospan.passes.simplify.simplifier import FOLD, GROWN, Rewrite, Simplifier
from cospan.passes.simplify.stats import RewriteStats
from cospan.passes.training import trains
from cospan.support.errors import CheckError
from cospan.types.tensors import DtypeVar, ShapeVar, TensorType

_ANY = TensorType(DtypeVar("any"), (ShapeVar(),))
"""What the simplifier is told of every wire."""


def optimize_graph(graph: Graph[Op], skip: frozenset[str], stats: RewriteStats) -> Graph[Op]:
    """An equal graph, simplified at every depth. Definitions stay where they are."""
    done: dict[int, Graph[Op]] = {}

    def optimized(graph: Graph[Op]) -> Graph[Op]:
        if id(graph) not in done:
            with paused_collector(len(graph.boxes)):
                inside = relabelled(graph, lambda op: op.map_graphs(optimized))
                done[id(graph)] = _simplified(inside, skip, stats) if graph.is_function else inside
        return done[id(graph)]

    return keep_names(graph, optimized(graph))


def _simplified(graph: Graph[Op], skip: frozenset[str], stats: RewriteStats) -> Graph[Op]:
    # The simplifier's own folding needs types, so `_laws` brings another.
    simplifier, before = Simplifier(partial(_laws, skip), skip | {FOLD}, stats), stats.fired.total()
    old_wires = dict(enumerate(graph.inputs))

    def write(box: Step[Op], operands: Sequence[Value]) -> Sequence[Value]:
        simplifier.stand_for(node := Node(box.label, (), (), (_ANY,) * len(box.outputs), origin=box.origin))
        if trains(node.op):  # Each use draws a mask of its own, or updates its statistics again.
            results: Sequence[Value] = simplifier.append(node.op, operands, node.types)
        else:
            results = simplifier.copy(node, operands, ())
        for value, wire in zip(results, box.outputs):
            old_wires.setdefault(value.wire, wire)
        return results

    def keeps(dead: Node) -> bool:
        """A box that states a condition stays, though nothing reads it."""
        if dead.op.kind != "require":
            stats.drop(simplifier.blame, simplifier.types, dead)
        return dead.op.kind == "require"

    outputs = [
        x.wire for x in evaluate(graph, OneRule(write), [simplifier.input(_ANY) for _ in graph.inputs])
    ]
    nodes = needed(simplifier.steps, outputs, keeps)
    if stats.fired.total() == before:
        return graph
    old = old_wires.__getitem__
    boxes = [Step(n.op, tuple(map(old, n.inputs)), tuple(map(old, n.outputs)), n.origin) for n in nodes]
    result, labels = renumbered(boxes, graph.inputs, map(old, outputs), graph.wire_names), written(graph)
    wires = [*graph.inputs, *(wire for box in boxes for wire in box.outputs)]
    return with_labels(result, {new: labels[wire] for new, wire in enumerate(wires) if wire in labels})


def _laws(skip: frozenset[str], kind: str, operands: tuple[str, ...]) -> list[Rewrite]:
    found = (
        [Rewrite(FOLD, _fold)] if "constant" in operands and kind in BUILT_IN and kind not in BODIES else []
    )
    found += [_TWICE[kind]] if kind in _TWICE and operands[0] == kind else []
    return [law for law in found if law.name not in skip]


def _fold(s: Simplifier, y: Value, *operands: Value) -> Value | None:
    """A box that reads only small literals has types after all, so it can run."""
    labels = [x.op for x in operands if x.kind and x.op.has(Trait.LITERAL)]
    sizes = [op["value"].array.size for op in labels if op.kind == "constant"]
    if len(labels) < len(operands) or max(sizes) > SMALL or any(map(dims_of, (y.op, *labels))):
        return None
    count = len(labels)
    steps = [Step(op, (), (wire,)) for wire, op in enumerate(labels)]
    steps.append(Step(y.op, tuple(range(count)), (count,)))
    try:
        checked = check(Graph.build(count + 1, steps, (), (count,)))
        (type,) = checked.outputs
        if (
            not isinstance(type, TensorType)
            or type.dtype.is_fixed
            or prod(type.shape) > max(GROWN, sum(sizes))
        ):
            return None
        (array,) = Interpreter(lower(checked))([])
    except (CheckError, IndexError, ValueError):  # The error belongs to the check or the run.
        return None
    return s.emit(make_op("constant", value=Constant(array)), (), _ANY)


def _casts(s: Simplifier, y: Value, x: Value, *dtype: Value) -> Value | None:
    return x if (y.op, *dtype) == (x.op, *x.operands[1:]) else None


def _transposes(s: Simplifier, y: Value, x: Value, *_: Value) -> Value | None:
    if (axes := _composed(x.op["axes"], y.op["axes"])) is None:
        return None
    return x.operands[0] if axes == tuple(range(len(axes))) else s.again(y, x.operands[0], axes=axes)


_TWICE = {
    **dict.fromkeys(
        ("negative", "invert"), Rewrite("cancel a double negation", lambda s, y, x: x.operands[0])
    ),
    "reshape": Rewrite("merge reshapes", lambda s, y, x, *sizes: s.again(y, x.operands[0], *sizes)),
    "cast": Rewrite("merge casts", _casts),
    "transpose": Rewrite("merge transposes", _transposes),
}
"""The laws for a box that reads another of its kind."""


def _composed(first: Any, second: Any) -> tuple[int, ...] | None:
    """The axes of one transpose after another, where None reverses them. It is () for two reversals."""
    rank = next((len(axes) for axes in (first, second) if isinstance(axes, tuple)), 0)
    first, second = (tuple(reversed(range(rank))) if axes is None else axes for axes in (first, second))
    for axes in (first, second):
        if not isinstance(axes, tuple) or any(type(axis) is not int for axis in axes):
            return None
        if sorted(axis + rank * (axis < 0) for axis in axes) != list(range(rank)):
            return None
    return tuple(first[axis] % rank for axis in second)
