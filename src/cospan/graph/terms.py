"""Lazy composition: a tree of `then` and `beside` that is flattened once, when its graph is needed."""

from typing import Any, Generic

from cospan.graph.collector import paused_collector
from cospan.graph.gluing import Gluing
from cospan.graph.hypergraph import Graph
from cospan.graph.step import L, Step
from cospan.support.errors import CospanError, Origin

MAX_WEIGHT = 1 << 25
"""The most boxes, wires and boundary ports, summed over its leaves, that a term may have."""

KEPT_WEIGHT = 1500
"""A term up to this weight keeps its parts once it is flat, so that it can be drawn as it was written."""

_new = object.__new__


class Term(Generic[L]):
    """A graph, or two terms in sequence or side by side. Made by `leaf`, `then` and `beside`."""

    __slots__ = (
        "_box", "_graph", "_left", "_origin", "_right", "_sequential", "_weight", "inputs", "outputs", "size",
    )  # fmt: skip

    inputs: int
    outputs: int
    size: int
    _weight: int
    _graph: Graph[L] | None
    _box: Step[L] | None  # The graph's one box, when it is nothing more than that.
    _left: "Term[L] | None"
    _right: "Term[L] | None"
    _sequential: bool
    _origin: Origin | None

    @property
    def graph(self) -> Graph[L]:
        if self._graph is None:
            self._box = None
            with paused_collector(self.size):
                self._graph = _flatten(self)
            if not self.keeps_parts:  # Or a loop that looks at each stage would keep them all.
                self._left = self._right = None
        return self._graph

    @property
    def keeps_parts(self) -> bool:
        return self._weight <= KEPT_WEIGHT

    @property
    def parts(self) -> "tuple[Term[L], Term[L], bool] | None":
        """The two that it is made of, and whether they are in sequence."""
        return (self._left, self._right, self._sequential) if self._left and self._right else None

    def __reduce__(self) -> tuple[Any, ...]:
        return leaf, (self.graph,)


def leaf(graph: Graph[L]) -> Term[L]:
    term: Term[L] = _new(Term)
    term.inputs, term.outputs, term.size = len(graph.inputs), len(graph.outputs), len(graph.boxes)
    term._weight = 1 + term.size + graph.wire_count + max(term.inputs, term.outputs)
    term._graph = graph
    term._left = term._right = None
    term._box = graph.boxes[0] if _is_one_box(graph) else None
    return term


def then(first: Term[L], second: Term[L], origin: Origin | None = None) -> Term[L]:
    """`first`, then `second`, which must have as many inputs as `first` has outputs."""
    term: Term[L] = _new(Term)
    term.inputs = first.inputs
    term.outputs = second.outputs
    term.size = first.size + second.size
    term._weight = weight = first._weight + second._weight
    if weight > MAX_WEIGHT:
        raise _too_large(origin)
    term._graph = None
    term._left = first
    term._right = second
    term._sequential = True
    term._origin = origin
    return term


def beside(first: Term[L], second: Term[L], origin: Origin | None = None) -> Term[L]:
    """The two side by side."""
    term = then(first, second, origin)
    term.inputs += second.inputs
    term.outputs += first.outputs
    term._sequential = False
    return term


def _too_large(origin: Origin | None) -> CospanError:
    message = (
        f"this diagram would have more than {MAX_WEIGHT:,} boxes and wires; "
        "close a repeated part with .named(), or loop with scan"
    )
    return CospanError(message, origin)


def _is_one_box(graph: Graph[L]) -> bool:
    return graph.only_label is not None and graph.is_ordered and not (graph.wire_labels or graph.wire_names)


def _flatten(root: Term[L]) -> Graph[L]:
    """Visits the leaves from left to right. Each reads a stretch of one list of wires and extends another."""
    gluing: Gluing[L] = Gluing(root.inputs)
    add_box, new_step = gluing.boxes.append, tuple.__new__
    results: list[int] = []
    ordered = True
    stack: list[tuple[Any, list[int], int, list[int], Origin | None]] = [
        (root, list(range(root.inputs)), 0, results, None)
    ]
    push, pop = stack.append, stack.pop
    while stack:
        term, source, start, sink, origin = pop()
        # The parts are read before the graph, since another thread may be flattening this same term.
        left, right = term._left, term._right
        while term._graph is None:
            origin = term._origin or origin
            if term._sequential:
                middle: list[int] = []
                push((right, middle, 0, sink, origin))
                sink = middle
            else:
                push((right, source, start + left.inputs, sink, origin))
            term = left
            left, right = term._left, term._right

        reads = source[start : start + term.inputs]
        box = term._box
        if box is None:
            ordered = ordered and term._graph.is_ordered
            sink += gluing.place(term._graph, reads, (), origin)
        else:
            first = gluing.wire_count
            gluing.wire_count = stop = first + term.outputs
            writes = (first,) if term.outputs == 1 else tuple(range(first, stop))
            add_box(new_step(Step, (box[0], tuple(reads), writes, box[3] or origin)))
            sink += writes
    return gluing.finish(range(root.inputs), results, ordered)
