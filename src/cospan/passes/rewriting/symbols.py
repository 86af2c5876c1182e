"""The symbols in the data of a rule's boxes: binding them at a match, and computing the other side's."""

from collections.abc import Sequence
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.ir.attributes import relabelled
from cospan.ir.data import as_data
from cospan.ir.op import Op

Labels = tuple[Sequence[Op], Sequence[Op]]


def _symbols(op: Op) -> set[Any]:
    return getattr(op.attrs.get("data"), "free_symbols", set()) if op.kind == "box" else set()


def has_symbols(graph: Graph[Op]) -> bool:
    return any(map(_symbols, graph.labels))


def bind(lhs: Graph[Op], rhs: Graph[Op], found: Sequence[Op]) -> Labels | None:
    """The boxes of both sides, at the values, if any, that make those on the left the ones `found`."""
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
            return op.replace(**{name: relabelled(body, filled) for name, body in op.graphs.items()})
        return op.replace(data=as_data(op["data"].xreplace(values))) if _symbols(op) else op

    for own, op in zip(map(filled, lhs.labels), found):
        if own != op and not (own.kind == "box" and own.attrs["data"] is not None and _same(own, op)):
            return None
    made = list(map(filled, rhs.labels))
    data = (op["data"] for own, op in zip(rhs.labels, made) if _symbols(own))
    return None if any(sympy.sympify(x).has(sympy.zoo, sympy.nan) for x in data) else (found, made)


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
