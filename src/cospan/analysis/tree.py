"""A model as a tree of its layers, in text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cospan.check.diagnostics import title
from cospan.check.naming import contains, name_layers
from cospan.check.parameters import loads
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, Operand, flat
from cospan.ir.structure import is_scope
from cospan.ir.traits import Trait
from cospan.support.reprs import runs

_MAX_LINES = 400


class _Node(NamedTuple):
    name: str
    text: str
    children: tuple[_Node, ...] = ()
    body: Graph[Op] | None = None


def is_block(op: Op) -> bool:
    return op.kind == "call" and (op["prefix"] is not None or op["layer"] is not None)


def tree(graph: Graph[Op], heading: str) -> str:
    """A line for each layer, and for the operations between them. Equal ones in a row are shown once."""
    nodes = _Reader().nodes(graph, name_layers(graph))
    if len(nodes) == 1 and nodes[0].name:
        heading, nodes = f"{nodes[0].name}: {nodes[0].text}".removesuffix(": "), nodes[0].children
    lines = [line for _, line in zip(range(_MAX_LINES + 1), _lines(nodes, ""))]
    return "\n".join([heading, *lines[:_MAX_LINES], *["..."] * (len(lines) > _MAX_LINES)])


class _Reader:
    def __init__(self) -> None:
        self.seen: dict[tuple[int, int, bool], tuple[_Node, ...]] = {}

    def nodes(self, graph: Graph[Op], named: Graph[Op], is_brief: bool = False) -> tuple[_Node, ...]:
        """`graph` knows how its layers were made, and `named` what they are called.

        A brief list leaves out the operations that the library wrote, which have no source line.
        """
        if (key := (id(graph), id(named), is_brief)) not in self.seen:
            pairs = ((graph.boxes[index], named.labels[index]) for index in graph.order)
            shown = ((box.label, op) for box, op in pairs if not is_brief or box.origin or op.graphs)
            self.seen[key] = tuple(node for pair in shown for node in self.box(*pair))
        return self.seen[key]

    def box(self, op: Op, named: Op) -> Sequence[_Node]:
        if op.has(Trait.LITERAL | Trait.DESCRIBES) or op.kind in ("load", "require"):
            return ()
        if is_scope(op) and not is_block(op):
            return self.nodes(op["body"], named["body"])
        text = op["layer"][0].description if is_block(op) and op["layer"] else ""
        inside = [(body, named[name]) for name, body in op.graphs.items() if contains(body, is_block)]
        children = tuple(node for pair in inside for node in self.nodes(*pair, bool(text)))
        if not is_block(op):
            is_wired = any(isinstance(part, Operand) for part in flat(tuple(op.attrs.values())))
            return [_Node("", op.name if op.graphs or is_wired else repr(op), children)]
        if not text and not children:
            shapes = ", ".join(
                f"{path}: {load['type'] or '?'}" for path, load in loads(named["body"]).items()
            )
            text = shapes or ", ".join(
                node.text.partition("[")[0] for node in self.nodes(op["body"], named["body"])[:8]
            )
        return [_Node(title(named), text, children, named["body"])]


def _lines(nodes: Sequence[_Node], margin: str) -> Iterator[str]:
    entries: list[tuple[str, Sequence[_Node]]] = []
    for start, period, times in runs([node[1:] for node in nodes]):
        first, last = (nodes[start + k * period :][:period] for k in (0, times - 1))
        shown = [node._replace(name=span(node.name, other.name)) for node, other in zip(first, last)]
        if period > 1:
            entries.append((f"{times} x", shown))
        else:
            label = ": ".join(filter(None, shown[0][:2]))
            entries.append((label if times == 1 else f"{times} x {label}", shown[0].children))
    for place, (label, children) in enumerate(entries, 1):
        branch, below = ("`- ", "   ") if place == len(entries) else ("|- ", "|  ")
        yield margin + branch + label
        yield from _lines(children, margin + below)


def span(first: str, last: str) -> str:
    return first if first == last else f"{first} .. {last}"
