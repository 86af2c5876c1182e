"""Putting a graph, or its parameters, at a placement."""

from __future__ import annotations

from collections.abc import Sequence

from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.dialects.secure.flow import with_owner
from cospan.graph import terms
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.graph.wiring import single
from cospan.ir.op import REQUIRED, Macro, Op, declare, make_op
from cospan.support.errors import caller
from cospan.types.placements import Placement, as_placement
from cospan.types.tensors import Type


def moves(ops: Sequence[Op | None]) -> Graph[Op]:
    """Wires side by side, each through its box, if it has one."""
    count, origin = len(ops), caller()
    steps: list[Step[Op]] = []
    outputs = list(range(count))
    for wire, op in enumerate(ops):
        if op is not None:
            outputs[wire] = count + len(steps)
            steps.append(Step(op, (wire,), (outputs[wire],), origin))
    return Graph.build(count + len(steps), steps, range(count), outputs)


def on(graph: Graph[Op], placement: Placement) -> Graph[Op]:
    """Moves the inputs to a placement. What is computed from them is then there too."""
    move = make_op("move", to=str(placement))
    reached = set(graph.inputs)
    for box in graph.steps:
        if not reached.isdisjoint(box.inputs):
            reached.update(box.outputs)
    others = [None if wire in reached else move for wire in graph.outputs]
    before, middle, after = map(terms.leaf, (moves([move] * len(graph.inputs)), graph, moves(others)))
    return terms.then(terms.then(before, middle, caller()), after, caller()).graph


def _expand_owned(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    return with_owner(elaborate(Checker(draft=True).graph(op["body"], types)), as_placement(op["by"]))


_OWNED = declare(Macro("owned", defaults={"body": REQUIRED, "by": REQUIRED}, expand=_expand_owned))


def owned_by(graph: Graph[Op], owner: Placement) -> Graph[Op]:
    """The graph with its parameters at a placement. Those of a function that waits for types wait too."""
    if not has_deferred(graph):
        return with_owner(graph, owner)
    op = make_op(_OWNED, len(graph.inputs), len(graph.outputs), body=graph, by=str(owner))
    return single(op, op.inputs, op.outputs, caller())
