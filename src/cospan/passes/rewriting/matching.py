"""Matching and rewriting at every depth of a diagram: inside its layers and loops, and across its scopes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from cospan.check.checked import Checked
from cospan.check.diagnostics import title
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production, Site, sites
from cospan.graph.rewriting import normalise
from cospan.graph.workspace import Workspace
from cospan.ir.objects import entered, left, saturated, unsaturated
from cospan.ir.op import MAX_NESTING, Op, distinct_ops
from cospan.ir.structure import is_scope
from cospan.passes.rewriting.nested import (
    Types,
    body_types,
    declared_types,
    declares_types,
    has_scopes,
    keep_names,
    redeclare,
    see_through,
    survey,
)
from cospan.support.errors import CospanError

Rebuild = Callable[[Graph[Op]], Graph[Op]]


def entering_types(graph: Graph[Op], conditional: bool) -> Types | None:
    """The types to rewrite under, or None where nothing depends on any, which saves the check."""
    return declared_types(graph) if conditional or declares_types(graph) else None


def rewrite(
    graph: Graph[Op],
    rules: Sequence[Production[Op]],
    types: Types | None,
    max_steps: int | None = None,
    has_labels: bool = False,
) -> Graph[Op]:
    """Rewrites until no rule matches anywhere. If none ever does, this is `graph`."""
    return keep_names(graph, _Rewriter(rules, max_steps, has_labels).graph(graph, types, 0, declared=False))


def _is_wrapper(graph: Graph[Op]) -> bool:
    """Whether the graph is one scope and no more, so that no match can cross its edge."""
    return graph.only_label is not None and is_scope(graph.only_label)


def bodies(graph: Graph[Op], checked: Checked | None) -> Iterator[tuple[int, str, Graph[Op], Types | None]]:
    """Each graph inside a box, after the box's index and its own name, with the types that enter it."""
    if any(op.graphs for op in distinct_ops(graph)):
        for index, op in enumerate(graph.labels):
            for name in op.graphs:
                types = None if checked is None else body_types(checked, index, name)
                yield index, name, entered(graph, index, name), types


def with_body(graph: Graph[Op], index: int, name: str, body: Graph[Op]) -> Graph[Op]:
    """The graph with one of its `bodies` changed, and saturated, since the old one may have told objects."""
    labels = list(graph.labels)
    labels[index] = left(labels[index], name, body)
    return saturated(graph).relabel(labels)


class _Rewriter:
    def __init__(self, rules: Sequence[Production[Op]], max_steps: int | None, has_labels: bool) -> None:
        self.rules, self.max_steps, self.has_labels = rules, max_steps, has_labels
        self.done: dict[tuple[int, Types | None], tuple[Graph[Op], Graph[Op]]] = {}

    def graph(self, graph: Graph[Op], types: Types | None, depth: int, declared: bool) -> Graph[Op]:
        """`declared` says that the box around this graph declares the types of its inputs."""
        if (id(graph), types) not in self.done:
            result = self.settled(graph, types, depth, declared)
            self.done[id(graph), types] = graph, result
            self.done[id(result), types] = result, result
        return self.done[id(graph), types][1]

    def settled(self, graph: Graph[Op], types: Types | None, depth: int, declared: bool) -> Graph[Op]:
        for _ in range(depth, MAX_NESTING):
            flat = self.flat(graph, types)
            graph = self.across(self.inside(flat, types, depth), types, declared)
            if graph is flat:
                return graph
        nesting = [rule.name for rule in self.rules if any(op.graphs for op in rule.rhs.labels)]
        names = ", ".join(map(repr, nesting or [rule.name for rule in self.rules]))
        raise CospanError(f"the rules loop: {names} still fired {MAX_NESTING} boxes deep")

    def flat(self, graph: Graph[Op], types: Types | None) -> Graph[Op]:
        labels = {op.family for op in distinct_ops(graph)}
        if not any(labels.issuperset(op.family for op in rule.lhs.labels) for rule in self.rules):
            return graph
        wire_types = None if types is None else survey(graph, types).types
        result = normalise(saturated(graph), self.rules, wire_types, self.max_steps)
        return graph if result is saturated(graph) else self.unsaturated(result, graph)

    def unsaturated(self, result: Graph[Op], graph: Graph[Op]) -> Graph[Op]:
        return unsaturated(result, self.has_labels or bool(graph.wire_labels))

    def inside(self, graph: Graph[Op], types: Types | None, depth: int) -> Graph[Op]:
        if not any(op.graphs for op in distinct_ops(graph)):
            return graph
        labels, made = list(graph.labels), {}
        for index, name, old, entering in bodies(graph, None if types is None else survey(graph, types)):
            body = self.graph(old, entering, depth + 1, bool(labels[index].attrs.get("declared")))
            if body is not old:
                key = id(labels[index]), id(body)
                if key not in made:
                    made[key] = left(labels[index], name, body)
                labels[index] = made[key]
        return self.unsaturated(saturated(graph).relabel(labels), graph) if made else graph

    def across(self, graph: Graph[Op], types: Types | None, declared: bool) -> Graph[Op]:
        """Scopes are opened only if a match lies across their edges."""
        if not has_scopes(graph) or _is_wrapper(graph):
            return graph
        opened = see_through(graph, types)
        result = self.flat(opened, types)
        if result is opened:
            return graph
        return result if declared else redeclare(graph, result)


class Found(NamedTuple):
    """A match in `graph`, which lies in the boxes that `path` names. `rebuild` puts another in its place."""

    graph: Graph[Op]
    site: Site
    path: tuple[str, ...]
    rebuild: Rebuild


def find(graph: Graph[Op], rule: Production[Op], types: Types | None) -> Iterator[Found]:
    """Every match at every depth."""
    return _find(graph, rule, types, (), partial(keep_names, graph))


def _find(
    graph: Graph[Op], rule: Production[Op], types: Types | None, path: tuple[str, ...], outer: Rebuild
) -> Iterator[Found]:
    opened = graph if _is_wrapper(graph) else see_through(graph, types)
    checked = None if types is None else survey(opened, types)

    def rebuild(new: Graph[Op]) -> Graph[Op]:
        return outer(new if opened is graph else redeclare(graph, new))

    def around(index: int, name: str, body: Graph[Op]) -> Graph[Op]:
        return rebuild(unsaturated(with_body(opened, index, name, body), bool(opened.wire_labels)))

    if rule.lhs.boxes or not _is_wrapper(graph):  # The wires of a wrapper are found inside it.
        for site in sites(Workspace(saturated(opened), None if checked is None else checked.types), rule):
            yield Found(opened, site, path, rebuild)
    for index, name, body, entering in bodies(opened, checked):
        inner = path if is_scope(op := opened.labels[index]) else (*path, title(op))
        yield from _find(body, rule, entering, inner, partial(around, index, name))
