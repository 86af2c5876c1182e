"""A rule's variables, in its boxes' data and its wires' types: binding them, and filling in both sides."""

from collections.abc import Hashable, Sequence
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Sides
from cospan.ir.attributes import relabelled
from cospan.ir.data import as_data
from cospan.ir.objects import loops, with_labels, written
from cospan.ir.op import Op
from cospan.types.patterns import Clash, match
from cospan.types.tensors import UNKNOWN, Type


def _symbols(op: Op) -> set[Any]:
    return getattr(op.attrs.get("data"), "free_symbols", set()) if op.kind == "box" else set()


def inner_types(side: Graph[Op]) -> dict[int, Type]:
    """The tensor types written on its inner wires. That of a closed loop is a number, and no pattern."""
    skipped = {*side.inputs, *side.outputs, *loops(side)}
    return {w: x for w, x in written(side).items() if isinstance(x, Type) and w not in skipped}


def has_variables(lhs: Graph[Op], rhs: Graph[Op]) -> bool:
    return bool(any(map(_symbols, lhs.labels)) or inner_types(lhs) or inner_types(rhs))


def bind(
    lhs: Graph[Op], rhs: Graph[Op], found: Sequence[Op], wires: Sequence[tuple[Type | None, Hashable]]
) -> Sides | None:
    """Both sides at the values, if any, that make the left one the boxes `found`, on these wires."""
    if any(map(_symbols, lhs.labels)):
        made = _with_data(lhs, rhs, found)
    else:
        made = rhs.labels if lhs.labels == tuple(found) else None
    carried = [label if type in (None, UNKNOWN) else type for type, label in wires]
    asked = {w: x for w, x in written(lhs).items() if isinstance(x, Type) and carried[w] is not None}
    known = [type for wire in asked if isinstance(type := carried[wire], Type)]
    if made is None or len(known) < len(asked) or not inner_types(lhs).keys() <= asked.keys():
        return None
    try:
        values = match(list(asked.values()), known)
    except Clash:
        return None
    labels = written(rhs) | {wire: values.apply(type) for wire, type in inner_types(rhs).items()}
    sides = with_labels(lhs, loops(lhs)).relabel(found), with_labels(rhs, labels).relabel(made)
    return None if values.conditions else sides


def _with_data(lhs: Graph[Op], rhs: Graph[Op], found: Sequence[Op]) -> Sequence[Op] | None:
    """The boxes of the right side."""
    import sympy

    values: dict[Any, Any] = {}
    pending = [
        (own["data"], sympy.sympify(op["data"])) for own, op in zip(lhs.labels, found) if _symbols(own)
    ]
    while pending:
        pending.sort(key=lambda pair: (-len(pair[0].free_symbols - values.keys()), pair[0].is_Symbol))
        pattern, value = pending.pop()
        if len(unknown := pattern.free_symbols - values.keys()) > 1:
            return None
        for symbol in unknown:
            solution = value if pattern == symbol else _solved(pattern, symbol, value, values)
            if solution is None or sympy.check_assumptions(solution, symbol) is not True:
                return None
            values[symbol] = solution

    def filled(op: Op) -> Op:
        if op.graphs:
            return op.map_graphs(lambda body: relabelled(body, filled))
        return op.replace(data=as_data(op["data"].xreplace(values))) if _symbols(op) else op

    for own, op in zip(map(filled, lhs.labels), found):
        if own != op and not (own.kind == "box" and own.attrs["data"] is not None and _same(own, op)):
            return None
    made = list(map(filled, rhs.labels))
    data = (op["data"] for own, op in zip(rhs.labels, made) if _symbols(own))
    return None if any(sympy.sympify(x).has(sympy.zoo, sympy.nan) for x in data) else made


def _solved(pattern: Any, symbol: Any, value: Any, values: dict[Any, Any]) -> Any:
    """The one value of a symbol that appears linearly, as in `-a` or `a + pi`."""
    import sympy

    unknown = sympy.Dummy()
    line = pattern.xreplace({**values, symbol: unknown})
    slope = line.diff(unknown)
    return (value - line.subs(unknown, 0)) / slope if slope.is_number and slope != 0 else None


def _same(first: Op, second: Op) -> bool:
    import sympy

    return bool(sympy.expand(sympy.sympify(first["data"]) - second["data"]).is_zero)
