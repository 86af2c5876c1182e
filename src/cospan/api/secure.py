"""Fixed point and placements on diagrams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cospan.api.diagram import Diagram, boxed
from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.dialects.secure.flow import with_owner
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import REQUIRED, Macro, Op, declare, make_op
from cospan.support.errors import caller
from cospan.types.fixed import fixed64, fixed128
from cospan.types.placements import Additive, Host, Mirrored, Placement, Replicated, as_placement
from cospan.types.tensors import Type

__all__ = ["Additive", "Host", "Mirrored", "Replicated", "fixed64", "fixed128"]


def moves(ops: Sequence[Op | None]) -> Diagram:
    """Wires side by side, each through its box, if it has one."""
    count, origin = len(ops), caller()
    steps: list[Step[Op]] = []
    outputs = list(range(count))
    for wire, op in enumerate(ops):
        if op is not None:
            outputs[wire] = count + len(steps)
            steps.append(Step(op, (wire,), (outputs[wire],), origin))
    return Diagram(Graph.build(count + len(steps), steps, range(count), outputs))


def on(diagram: Diagram, placement: Any) -> Diagram:
    """Moves the inputs to a placement. What is computed from them is then there too."""
    move, graph = make_op("move", to=str(as_placement(placement))), diagram.graph
    reached = set(graph.inputs)
    for box in graph.steps:
        if not reached.isdisjoint(box.inputs):
            reached.update(box.outputs)
    others = [None if wire in reached else move for wire in graph.outputs]
    placed = moves([move] * diagram.inputs) >> diagram >> moves(others)
    return Diagram(placed.graph, diagram.name)


def _expand_owned(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    return with_owner(elaborate(Checker(draft=True).graph(op["body"], types)), as_placement(op["by"]))


_OWNED = declare(Macro("owned", defaults={"body": REQUIRED, "by": REQUIRED}, expand=_expand_owned))


def owned_by(diagram: Diagram, owner: Placement) -> Diagram:
    """The diagram with its parameters at a placement. Those of a function that waits for types wait too."""
    graph = diagram.graph
    if not has_deferred(graph):
        return Diagram(with_owner(graph, owner), diagram.name)
    op = make_op(_OWNED, diagram.inputs, diagram.outputs, body=graph, by=str(owner))
    return boxed(op, diagram.name, caller())
