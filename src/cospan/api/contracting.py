"""`cs.contract`: any open hypergraph as a tensor network, with an index for each wire."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from cospan.api.diagram import Diagram
from cospan.api.generators import Meanings, distinct, wire_types
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, attribute, has_wires
from cospan.graph.hypergraph import Graph
from cospan.ir.objects import label_of
from cospan.ir.op import Op
from cospan.library import networks
from cospan.support.caches import BoundedCache, memoized
from cospan.support.errors import CheckError
from cospan.types import dims as sizes
from cospan.types.results import Result
from cospan.types.tensors import UNKNOWN, OpaqueType, TensorType, Type

Arrays = Mapping[Any, object] | Callable[[Diagram], object]
Dims = int | Wire | Mapping[Any, int | Wire] | None

_REMEMBERED = 32


def contract(
    diagram: Diagram,
    arrays: Arrays | None = None,
    dims: Dims = None,
    *,
    semiring: str = "sum-product",
    order: str | Sequence[Sequence[int]] | None = None,
) -> Result:
    """The diagram as a tensor network. A box's axes are its inputs and then its outputs, as are the result's.

    `arrays` maps each box, or its name, to an array or a traced wire, or is a function of the box. `dims`
    sizes the wires that no box touches: one number, or one for each name. `semiring` is "sum-product",
    "max-plus", "log" or "boolean". `order` is the name of a strategy of opt_einsum, or a path over the boxes.

    >>> import numpy as np, cospan as cs
    >>> f = cs.Box("f", 1, 1)
    >>> float(cs.contract(cs.Spider(0, 2) >> f @ cs.Id() >> cs.Spider(2, 0), {f: np.eye(3)}))
    3.0
    """
    if not isinstance(diagram, Diagram):
        raise CheckError(f"contract takes a diagram, not {diagram!r:.80}")
    table = Meanings({} if arrays is None else arrays, "array")
    graph, found = table.fill(diagram.graph)
    values = [_as_operand(value) for value, _ in found]
    mirrored = tuple([is_mirrored for _, is_mirrored in found])
    options = _semiring(semiring), _order(order), _dims(dims)

    def network(*operands: object) -> Wire:
        return _network(graph, operands, mirrored, *options)

    if has_wires(values) or has_wires(options[2]):
        return cast(Result, network(*values))
    cache, key = _cache_of(graph), (mirrored, options)
    if (known := cache.get(key)) is None:
        known = cache[key] = Diagram(trace_graph(network, (UNKNOWN,) * len(values), definition=True))
    return known(*values)


@memoized
def _cache_of(graph: Graph[Op]) -> BoundedCache[Hashable, Diagram]:
    return BoundedCache(_REMEMBERED)


def _as_operand(value: Any) -> object:
    return np.asarray(value) if isinstance(value, list | tuple) and not has_wires(value) else value


def _semiring(name: object) -> str:
    spelled = str(name).lower().replace("_", "-")
    if spelled not in networks.SEMIRINGS:
        raise CheckError(f"semiring is one of {', '.join(map(repr, networks.SEMIRINGS))}, not {name!r:.80}")
    return spelled


def _order(order: object) -> Any:
    if order is None or isinstance(order, str):
        return order
    path = attribute(order)
    if not isinstance(path, tuple) or not all(type(s) is tuple and {*map(type, s)} == {int} for s in path):
        raise CheckError(f"order is a strategy's name, or a path such as [(0, 2), (0, 1)], not {order!r:.80}")
    return path


def _dims(dims: Dims) -> tuple[tuple[Hashable, Any], ...]:
    """Pairs of a wire's label and its size. The label None stands for every other wire."""
    pairs = []
    for key, size in dims.items() if isinstance(dims, Mapping) else [] if dims is None else [(None, dims)]:
        if key is not None and not isinstance(key, str | Type):
            raise CheckError(f"dims knows a wire by its name or its type, not by {key!r:.80}")
        if not isinstance(size, Wire) and (type(attribute(size)) is not int or attribute(size) < 0):
            raise CheckError(f"the size of a wire is an integer from 0 up, not {size!r:.80}")
        pairs.append((label_of(key) if isinstance(key, Type) else key, size))
    return tuple(pairs)


def _network(
    graph: Graph[Op],
    operands: Sequence[Any],
    mirrored: Sequence[bool],
    semiring: str,
    order: Any,
    dims: Sequence[tuple[Hashable, Any]],
) -> Wire:
    types, given = wire_types(graph), dict(dims)
    named = {name: size for name, size in dims if isinstance(name, str) and not isinstance(size, Wire)}
    sorts: list[str | int] = list(range(graph.wire_count))
    known: dict[str | int, Any] = {}
    for wire, type in types.items():
        if isinstance(type, OpaqueType):
            sorts[wire] = type.name
        if label_of(type) in given:
            known[sorts[wire]] = given[label_of(type)]
        elif isinstance(type, TensorType) and type.has_rank and type.shape:
            size = sizes.substitute(sizes.product(type.shape), named)
            if isinstance(size, int):
                known[wire] = size
    places = {op: place for place, op in enumerate(distinct(graph))}
    ports = [places[op] for op in graph.labels]
    return networks.contract(
        *[operands[port] for port in ports],
        semiring=semiring,
        names=tuple(op.name for op in graph.labels),
        indices=tuple(
            box.outputs + box.inputs if mirrored[port] else box.inputs + box.outputs
            for box, port in zip(graph.boxes, ports)
        ),
        output=graph.inputs + graph.outputs,
        sorts=tuple(sorts),
        sizes=tuple(known.items()),
        default=given.get(None),
        conjugated=tuple(index for index, port in enumerate(ports) if mirrored[port]),
        order=order,
    )
