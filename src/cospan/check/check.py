"""Checking a whole graph: trace what waited for its types, name the layers, and infer what was not given."""

from collections.abc import Mapping, Sequence
from typing import Any

from cospan.check.checked import Checked, input_types
from cospan.check.checker import Checker, active
from cospan.check.inference import Guess
from cospan.check.naming import contains, name_layers, require_distinct_layers
from cospan.check.parameters import ParamTree, flatten, tied_types
from cospan.check.parts import name_layers_among
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.structure import BODIES, one_box
from cospan.ir.type_rules import Mismatch
from cospan.support.errors import CheckError, caller
from cospan.types.patterns import is_generic
from cospan.types.tensors import UNKNOWN, Type

_MAX_NARROWINGS = 1000


def check(
    graph: Graph[Op],
    types: Sequence[Type] = (),
    params: Mapping[str, Any] | None = None,
    *,
    tolerant: bool = False,
) -> Checked:
    """Types for every wire. Inputs that are not given are inferred.

    `params` has arrays or types by path; without it, loads have the types that they declare.
    A `tolerant` check never raises for a box, and gives its `failures`.
    """
    if types and len(types) != len(graph.inputs):
        raise CheckError(f"the diagram has {len(graph.inputs)} inputs, but is given {len(types)}")
    types = types or [UNKNOWN] * len(graph.inputs)
    tree = None if params is None else ParamTree(flatten(params))
    try:
        if has_deferred(graph):
            graph = elaborate(_inferred(graph, types, tree, tolerant, draft=True))
        graph = _named(graph, tree, tolerant)
        if not tolerant:
            require_distinct_layers(graph)
        tree = tree or tied_types(graph)
        return _inferred(graph, types, tree, tolerant, draft=False)
    except Mismatch as error:
        error.origin = error.origin or caller()
        raise error.with_traceback(None) from None


def _named(graph: Graph[Op], tree: ParamTree | None, tolerant: bool) -> Graph[Op]:
    if tree is None:
        return name_layers(graph)
    try:
        tree.reader = name_layers_among(graph, tree.paths)
    except CheckError:
        if not tolerant:
            raise
        tree.reader = name_layers(graph)
    return tree.reader


def check_body(graph: Graph[Op], types: Sequence[Type]) -> Checked:
    """For a definition that is being expanded: checks a graph against the parameters that the box sees."""
    outer = active.get() or Checker()
    if has_deferred(waiting := graph):
        graph = outer.traced[id(waiting)] = elaborate(outer.sibling(draft=True).graph(graph, types))
    if outer.draft:
        outer = outer.sibling(draft=False)
    graph = name_layers(graph)
    require_distinct_layers(graph)
    return outer.body(graph, types)


def _inferred(
    graph: Graph[Op], types: Sequence[Type], tree: ParamTree | None, tolerant: bool, draft: bool
) -> Checked:
    types = input_types(graph, types)
    if not any(map(is_generic, types)) or not graph.is_function:
        return Checker(tree, draft=draft).graph(graph, types, tolerant)
    guess = Guess(graph, types)
    guess.types = list(input_types(graph, guess.types))
    checker = Checker(tree, draft=draft, open_ended=True)
    for _ in range(_MAX_NARROWINGS):
        try:
            checked = checker.graph(graph, guess.types)
        except Mismatch as error:
            if guess.narrow(error.pair):
                continue
            if not tolerant:
                raise
            break
        tidy = guess.tidied()
        return checked if tidy == guess.types else checker.graph(graph, tidy)
    return checker.graph(graph, guess.types, tolerant)


def _is_deferred(op: Op) -> bool:
    return op.kind == "deferred"


def has_deferred(graph: Graph[Op]) -> bool:
    """Whether some function in it has not been traced yet, because it needs its argument types."""
    return contains(graph, _is_deferred)


def elaborate(checked: Checked) -> Graph[Op]:
    """The graph with each such function replaced by its trace, where its types are known."""

    def traced(index: int, box: Step[Op]) -> Graph[Op] | None:
        op, bodies = box.label, checked.typings[index].inner
        if not bodies or not (_is_deferred(op) or any(map(has_deferred, op.graphs.values()))):
            return None
        if op.kind not in BODIES:
            # A box that could trace its own graphs stays, so its layers are named with those around it.
            own = checked.typings[index].op
            is_whole = own.graphs and not any(map(has_deferred, own.graphs.values()))
            return one_box(op.replace(**own.graphs)) if is_whole else elaborate(bodies[0])
        return one_box(op.replace(**dict(zip(BODIES[op.kind], map(elaborate, bodies)))))

    return substitute(checked.graph, traced) if has_deferred(checked.graph) else checked.graph
