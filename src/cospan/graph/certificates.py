"""Checking one rewrite without trusting the matcher: both graphs must be one context round the two sides."""

from collections.abc import Callable
from typing import Any

from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production, Site
from cospan.graph.ordering import tangled_wires
from cospan.graph.rewriting import rewrite_at
from cospan.graph.step import L, Step
from cospan.graph.theory import without_wires

HOLE: Any = "the hole"
"""The label of the one box of a context that stands for a side."""


def context_of(graph: Graph[L], rule: Production[L], site: Site) -> Graph[L]:
    """The graph with a hole in place of a match. This is the certificate, and nothing here is trusted."""
    rhs, (takes, gives) = rule.rhs, _open_ports(rule, site)
    reads = tuple([rhs.inputs[port] for port in takes])
    fresh = {(rule.lhs.outputs[port], rhs.outputs[port]): rhs.wire_count + k for k, port in enumerate(gives)}
    outputs = [fresh.get(pair, pair[1]) for pair in zip(rule.lhs.outputs, rhs.outputs)]
    wide = Graph[L](rhs.wire_count + len(fresh), [], (), ())
    unused = set(range(rhs.wire_count)).difference(rhs.inputs, outputs)
    hole = without_wires(wide, unused, [Step(HOLE, reads, (*fresh.values(),))], rhs.inputs, outputs)
    renamed = dict(zip(rhs.outputs, hole.outputs))
    site = site._replace(
        types=None, sides=None, shares={end: renamed[wire] for end, wire in site.shares.items()}
    )
    return rewrite_at(graph, Production(rule.name, rule.lhs, hole), site)


def _open_ports(rule: Production[L], site: Site) -> tuple[list[int], list[int]]:
    """The inputs that the match binds, and the outputs that the rule changes, each once."""
    pairs = list(zip(rule.lhs.outputs, rule.rhs.outputs))
    takes = [port for port, wire in enumerate(rule.lhs.inputs) if site.wires[wire] >= 0]
    return takes, [pairs.index(pair) for pair in rule.results]


def certifies(
    before: Graph[L],
    after: Graph[L],
    rule: Production[L],
    site: Site,
    normal: Callable[[Graph[L]], Graph[L]],
    bends: bool,
) -> bool:
    """Whether the sides, each put in the hole, give the two graphs up to the `normal` form of the theory."""
    context, (takes, gives) = context_of(before, rule, site), _open_ports(rule, site)
    if not bends and rule.is_function and not tangled_wires(before) and not context.is_function:
        return False  # Only a cup could lead a result back to the inputs.

    def filled(side: Graph[L]) -> Graph[L]:
        inputs = [side.inputs[port] for port in takes]
        idle = set(side.inputs).difference(inputs)
        part = without_wires(side, idle, side.boxes, inputs, [side.outputs[port] for port in gives])
        return normal(substitute(context, lambda _, box: part if box.label is HOLE else None))

    lhs, rhs = site.sides or (rule.lhs, rule.rhs)
    if before.wire_labels:  # An inner wire with no label stands for one of any object.
        labels = list(lhs.wire_labels or [None] * lhs.wire_count)
        for wire in set(rule.inner).difference(rule.bare):
            labels[wire] = labels[wire] or before.wire_labels[site.wires[wire]]
        lhs = Graph.build(lhs.wire_count, lhs.boxes, lhs.inputs, lhs.outputs, labels)
    return filled(lhs) == normal(before) and filled(rhs) == normal(after)
