"""Putting a graph, or its parameters, at a placement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce

from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.check.naming import name_layers
from cospan.check.parameters import loads, loads_of
from cospan.graph import terms
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.attributes import relabelled
from cospan.ir.op import REQUIRED, Macro, Op, declare, make_op
from cospan.ir.structure import one_box
from cospan.support.errors import CheckError, caller, suggestion
from cospan.types.fixed import Fixed
from cospan.types.placements import Mirrored, Placement, as_placement
from cospan.types.tensors import Type, f64, type_var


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
    return _in_series(moves([move] * len(graph.inputs)), graph, moves(others))


def _in_series(*graphs: Graph[Op]) -> Graph[Op]:
    return reduce(lambda first, second: terms.then(first, second, caller()), map(terms.leaf, graphs)).graph


def on_shares(
    graph: Graph[Op],
    sources: Sequence[Placement],
    targets: Sequence[Placement],
    trio: Placement,
    dtype: Fixed,
    ranges: Mapping[int | str, tuple[float, float]],
    check: bool,
) -> Graph[Op]:
    """Shares the secret inputs among the trio, and reveals the results to their targets."""
    within, of_params = _declared(ranges, graph)
    settings = {"dtype": dtype, "check": check, "params": of_params}
    share = make_op("move", to=str(trio), **settings)
    entries = [
        make_op("move", to=str(source), within=within.get(position), **(settings if source.is_shared else {}))
        for position, source in enumerate(sources)
    ]
    return _in_series(
        moves(entries),
        moves([None if isinstance(source, Mirrored) or source == trio else share for source in sources]),
        graph,
        moves([share if all(isinstance(source, Mirrored) for source in sources) else None] * len(targets)),
        moves([make_op("move" if target.is_shared else "reveal", to=str(target)) for target in targets]),
    )


def _declared(
    ranges: Mapping[int | str, tuple[float, float]], graph: Graph[Op]
) -> tuple[dict[int, tuple[float, float]], tuple[tuple[str, float, float], ...]]:
    """The ranges of inputs, and those of parameters, as a move takes them."""
    from cospan.analysis.intervals.domain import as_interval  # Every diagram imports this module.

    if not isinstance(ranges, Mapping):
        raise CheckError(f"ranges= takes a dict such as {{0: (0, 255)}}, not {ranges!r:.80}")
    paths = [path.removeprefix("/") for path in loads(name_layers(graph))]
    inputs, params = {}, []
    for key, given in ranges.items():
        ends = as_interval(given, f64)
        if type(key) is int and 0 <= key < len(graph.inputs):
            inputs[key] = ends.low, ends.high
        elif isinstance(key, str) and (has_deferred(graph) or any(fnmatchcase(p, key) for p in paths)):
            params.append((key, ends.low, ends.high))
        else:
            hint = suggestion(str(key), paths)
            raise CheckError(f"ranges= names {key!r:.80}, which is no input and no parameter{hint}")
    return inputs, tuple(params)


def _with_owner(graph: Graph[Op], owner: Placement) -> Graph[Op]:
    """The graph with each parameter that has no place at this one."""

    def changed(op: Op) -> Op:
        if op.kind == "load":
            type = op["type"] or type_var("P")
            return op.replace(type=type @ (type.placement or owner))
        return op.map_graphs(lambda body: relabelled(body, changed)) if loads_of(op) else op

    return relabelled(graph, changed)


def _expand_owned(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    return _with_owner(elaborate(Checker(draft=True).graph(op["body"], types)), as_placement(op["by"]))


_OWNED = declare(Macro("owned", defaults={"body": REQUIRED, "by": REQUIRED}, expand=_expand_owned))


def owned_by(graph: Graph[Op], owner: Placement) -> Graph[Op]:
    """The graph with its parameters at a placement. Those of a function that waits for types wait too."""
    if not has_deferred(graph):
        return _with_owner(graph, owner)
    op = make_op(_OWNED, len(graph.inputs), len(graph.outputs), body=graph, by=str(owner))
    return one_box(op, caller())
