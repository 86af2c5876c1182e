"""What rules and functors need to know of boxes inside boxes: scopes, the types in them, and layer names."""

from collections.abc import Iterator, Sequence
from typing import Any

from cospan.check.check import check
from cospan.check.checked import Checked
from cospan.check.checker import Checker
from cospan.check.inference import Guess, declared_inputs
from cospan.check.naming import contains, name_layers
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.attributes import free_dims, relabelled
from cospan.ir.objects import objects, types_of
from cospan.ir.op import Op, distinct_ops
from cospan.ir.structure import BODIES, call_op, is_scope, one_box
from cospan.types.tensors import UNKNOWN, NatType, OpaqueType, ScalarType, Type

Types = tuple[Type, ...]


def declares_types(graph: Graph[Op]) -> bool:
    return contains(graph, _declares)


def _declares(op: Op) -> bool:
    return bool(op.attrs.get("declared"))


def declared_types(graph: Graph[Op]) -> Types:
    """The type that each input is declared to have, or UNKNOWN. Unlike inference, this guesses nothing."""
    guessed = Guess(graph, [UNKNOWN] * len(graph.inputs)).types
    return tuple(
        UNKNOWN if own is UNKNOWN else type for type, (own, _) in zip(guessed, declared_inputs(graph))
    )


def survey(graph: Graph[Op], types: Sequence[Type]) -> Checked:
    """As many types as follow from those of the inputs, for this very graph. It never raises."""
    return Checker(draft=True, open_ended=True).graph(graph, types, tolerant=True)


def boundary(graph: Graph[Op]) -> list[tuple[str | Type | None, ...]]:
    """The objects on the inputs and on the outputs, as far as declared types tell."""
    types, labels = survey(graph, declared_types(graph)).types, objects(graph)

    def on(wire: int) -> str | Type | None:
        type = next(iter(types_of(labels.get(wire))), UNKNOWN) if types[wire] is UNKNOWN else types[wire]
        return None if type is UNKNOWN else type.name if isinstance(type, OpaqueType) else type

    return [tuple(map(on, side)) for side in (graph.inputs, graph.outputs)]


def body_types(checked: Checked, index: int, name: str) -> Types:
    """The types that enter one body of a box, in the dims that the body itself uses."""
    op, inner = checked.graph.boxes[index].label, checked.typings[index].inner
    if not inner or op.kind not in BODIES:
        return declared_types(op[name])
    entering = inner[BODIES[op.kind].index(name)].inputs
    declared = op.attrs.get("declared")
    return declared if declared and (free_dims(op[name]) or UNKNOWN in entering) else entering


def has_scopes(graph: Graph[Op]) -> bool:
    return any(map(is_scope, distinct_ops(graph)))


def _only_checks(op: Op) -> bool:
    """Whether a scope does nothing but test types: it binds no dim, and moves nothing to another place."""
    if not is_scope(op) or op["prefix"] or op["layer"]:
        return False
    declared = op["declared"]
    return not declared or not (free_dims(op["body"]) or any(getattr(t, "placement", None) for t in declared))


def see_through(graph: Graph[Op], types: Sequence[Type] | None = None) -> Graph[Op]:
    """The graph with the boxes that `.typed` makes opened, wherever that keeps its meaning."""
    if not has_scopes(graph):
        return graph
    checked = survey(graph, declared_types(graph) if types is None else types)

    def opened(index: int, box: Step[Op]) -> Graph[Op] | None:
        op = box.label
        if not _only_checks(op):
            return None
        entering = body_types(checked, index, "body")
        outside = (checked.types[wire] for wire in box.inputs)
        # A scope makes a Python number into the tensor that it declares.
        if any(isinstance(old, NatType | ScalarType) and old != new for old, new in zip(outside, entering)):
            return None
        return see_through(op["body"], entering)

    return substitute(graph, opened)


def redeclare(before: Graph[Op], after: Graph[Op]) -> Graph[Op]:
    """`after`, in a scope that declares for its inputs what the scopes of `before` did."""
    known = [type is not UNKNOWN for type in declared_types(before)]
    if not any(known) or free_dims(after):
        return after
    inferred = check(before, tolerant=True).inputs
    op = call_op(after, declared=tuple(type if own else UNKNOWN for type, own in zip(inferred, known)))
    return one_box(op)


def keep_names(before: Graph[Op], after: Graph[Op]) -> Graph[Op]:
    """`after`, in which each layer of `before` that has no name still gets the number that it had."""
    if after is before or name_layers(before) is before:
        return after
    old = dict(_numbered(before, name_layers(before), (), set()))
    if all(old.get(key, new) == new for key, new in _numbered(after, name_layers(after), (), set())):
        return after
    return _pinned(after, old, ())


def pin_names(before: Graph[Op], after: Graph[Op]) -> Graph[Op]:
    """As `keep_names`, for a part of `before`: its layers hold their numbers among any parameters."""
    return _pinned(after, dict(_numbered(before, name_layers(before), (), set())), ())


def loses_layers(before: Graph[Op], after: Graph[Op]) -> bool:
    """Whether a layer of `before` that has no name is not in `after`."""
    old, new = (dict(_numbered(each, name_layers(each), (), set())) for each in (before, after))
    return not old.keys() <= new.keys()


def _numbered(graph: Graph[Op], named: Graph[Op], path: tuple[Any, ...], seen: set[Any]) -> Iterator[Any]:
    """Each layer with no name, known by the layers around it and itself, with the prefix that it is given."""
    if graph is not named and (id(graph), path) not in seen:
        seen.add((id(graph), path))
        for op, given in {id(op): (op, given) for op, given in zip(graph.labels, named.labels)}.values():
            if _is_unnamed_layer(op):
                yield _inside(path, op), given["prefix"]
            for name, body in op.graphs.items():
                yield from _numbered(body, given[name], _inside(path, op), seen)


def _is_unnamed_layer(op: Op) -> bool:
    return op.kind == "call" and op["layer"] is not None and op["prefix"] is None


def _inside(path: tuple[Any, ...], op: Op) -> tuple[Any, ...]:
    step = op.kind == "call" and (op["prefix"] or op["layer"])
    return (*path, step) if step else path


def _pinned(graph: Graph[Op], prefixes: dict[Any, str], path: tuple[Any, ...]) -> Graph[Op]:
    def pin(op: Op) -> Op:
        here = _inside(path, op)
        changes: dict[str, Any] = {name: _pinned(body, prefixes, here) for name, body in op.graphs.items()}
        if _is_unnamed_layer(op) and here in prefixes:
            changes["prefix"] = prefixes[here]
        return op.replace(**changes) if changes else op

    return graph if name_layers(graph) is graph else relabelled(graph, pin)
