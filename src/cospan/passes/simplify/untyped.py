"""The optimiser's rules that hold at every type, for graphs whose ranks or dtypes are not known."""

from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np

from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph, renumbered
from cospan.graph.step import Step
from cospan.ir.attributes import dims_of, relabelled
from cospan.ir.builder import SMALL, identity
from cospan.ir.dce import needed
from cospan.ir.objects import with_labels, written
from cospan.ir.op import Constant, Op, make_op
from cospan.ir.traits import Trait
from cospan.ops import BUILT_IN
from cospan.passes.rewriting.nested import keep_names
from cospan.passes.simplify.simplifier import FOLD, GROWN, SHARE
from cospan.passes.simplify.stats import RewriteStats
from cospan.passes.training import trains
from cospan.support.errors import CheckError
from cospan.types.tensors import TensorType


def optimize_graph(graph: Graph[Op], skip: frozenset[str], stats: RewriteStats) -> Graph[Op]:
    """An equal graph, simplified at every depth. Definitions stay where they are."""
    done: dict[int, Graph[Op]] = {}

    def inside(op: Op) -> Op:
        bodies = {name: optimized(body) for name, body in op.graphs.items()}
        return op if all(bodies[name] is body for name, body in op.graphs.items()) else op.replace(**bodies)

    def optimized(graph: Graph[Op]) -> Graph[Op]:
        if id(graph) not in done:
            with paused_collector(len(graph.boxes)):
                done[id(graph)] = _Pass(skip, stats).run(relabelled(graph, inside))
        return done[id(graph)]

    return keep_names(graph, optimized(graph))


class _Pass:
    """Rebuilds one graph in SSA order. Wires keep their numbers until the end."""

    def __init__(self, skip: frozenset[str], stats: RewriteStats) -> None:
        self.skip, self.stats = skip, stats
        self.boxes: list[Step[Op]] = []
        self.makers: dict[int, Step[Op]] = {}
        self.same: dict[int, int] = {}
        self.known: dict[Hashable, tuple[int, ...]] = {}
        self.blame: dict[int, str] = {}

    def run(self, graph: Graph[Op]) -> Graph[Op]:
        if not graph.is_function:
            return graph
        before = self.stats.fired.total()
        for box in graph.steps:
            self.add(box._replace(inputs=tuple([self.same.get(wire, wire) for wire in box.inputs])))
        outputs = [self.same.get(wire, wire) for wire in graph.outputs]
        boxes = needed(self.boxes, outputs, self.keeps)
        if self.stats.fired.total() == before:
            return graph
        result = renumbered(boxes, graph.inputs, outputs, graph.wire_names)
        wires = [*graph.inputs, *(wire for box in boxes for wire in box.outputs)]
        labels = written(graph)
        return with_labels(result, {new: labels[old] for new, old in enumerate(wires) if old in labels})

    def add(self, box: Step[Op]) -> None:
        if trains(box.label):  # Each use draws a mask of its own, or updates its statistics again.
            self.boxes.append(box)
            return
        while (found := self.simpler(box)) and found[0] not in self.skip:
            rule, simpler = found
            self.blame.update(dict.fromkeys(box.inputs, rule))
            self.stats.note(rule, boxes=int(isinstance(simpler, int)))
            if isinstance(simpler, int):
                self.same[box.outputs[0]] = simpler
                return
            box = simpler
        earlier = self.known.setdefault(identity(box.label, [*box.inputs]), box.outputs)
        if earlier is not box.outputs and SHARE not in self.skip:
            self.stats.note(SHARE, boxes=1)
            self.same.update(zip(box.outputs, earlier))
        else:
            self.boxes.append(box)
            self.makers.update(dict.fromkeys(box.outputs, box))

    def simpler(self, box: Step[Op]) -> tuple[str, Step[Op] | int] | None:
        """A rule that applies, with the box or the wire that takes this box's place."""
        op, inner = box.label, self.makers.get(box.inputs[0]) if box.inputs else None
        if inner is None or op.kind not in BUILT_IN or op.graphs:
            return None
        if (array := self.folded(box)) is not None:
            return FOLD, box._replace(label=make_op("constant", value=Constant(array)), inputs=())
        if inner.label.kind != op.kind:
            return None
        source = inner.inputs[0]
        if op.kind in ("negative", "invert"):
            return "cancel a double negation", source
        if op.kind == "cast" and (op, box.inputs[1:]) == (inner.label, inner.inputs[1:]):
            return "merge casts", box.inputs[0]
        if op.kind == "reshape":
            return "merge reshapes", box._replace(inputs=(source, *box.inputs[1:]))
        if op.kind == "transpose" and (axes := _composed(inner.label["axes"], op["axes"])) is not None:
            merged = box._replace(label=op.replace(axes=axes), inputs=(source,))
            return "merge transposes", source if axes == tuple(range(len(axes))) else merged
        return None

    def folded(self, box: Step[Op]) -> Any:
        """The result of a box that reads only small literals, if it is a small tensor."""
        makers = [self.makers.get(wire) for wire in box.inputs]
        labels = [maker.label for maker in makers if maker and maker.label.has(Trait.LITERAL)]
        if len(labels) < len(makers) or any(map(dims_of, (box.label, *labels))):
            return None
        sizes = [op["value"].array.size for op in labels if op.kind == "constant"]
        if not sizes or max(sizes) > SMALL:
            return None
        count = len(labels)
        steps = [Step(op, (), (wire,)) for wire, op in enumerate(labels)]
        steps.append(Step(box.label, tuple(range(count)), (count,)))
        try:
            checked = check(Graph.build(count + 1, steps, (), (count,)))
            (type,) = checked.outputs
            if not isinstance(type, TensorType) or type.dtype.is_fixed:
                return None
            small = prod(type.shape) <= max(GROWN, sum(sizes))
            return np.asarray(Interpreter(lower(checked))([])[0]) if small else None
        except (CheckError, IndexError, ValueError):  # The error belongs to the check or the run.
            return None

    def keeps(self, dead: Step[Op]) -> bool:
        """A box that states a condition stays, though nothing reads it."""
        if dead.label.kind != "require":
            self.stats.drop(self.blame, (), dead)
        return dead.label.kind == "require"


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
