"""Filling in attributes: the values of Nat, Shape and Dtype wires, and the sizes that dims stand for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, Operand, distinct_ops, flat
from cospan.ir.type_rules import not_a_tensor
from cospan.support.caches import memoized
from cospan.types.dims import Dim, Size, substitute, symbols
from cospan.types.patterns import Bindings, symbols_of
from cospan.types.tensors import DtypeType, NatType, ShapeType, Type, WeakType

_OWN_NAMESPACE = ("declared", "results", "takes", "gives", "type")


def resolve(op: Op, args: Sequence[Type]) -> Op:
    """The label with each `Operand` replaced by what its wire carries, and without those inputs."""
    ports = {part.port for part in flat(tuple(op.attrs.values())) if isinstance(part, Operand)}
    if not ports:
        return op

    def filled(value: Any) -> Any:
        if isinstance(value, tuple):
            shapes = [isinstance(v, Operand) and isinstance(args[v.port], ShapeType) for v in value]
            return tuple(p for v, shape in zip(value, shapes) for p in (filled(v) if shape else [filled(v)]))
        return static_value(args[value.port], value.port) if isinstance(value, Operand) else value

    attrs = {name: filled(value) for name, value in op.attrs.items()}
    return Op(op.operation, op.inputs - len(ports), op.outputs, attrs)


def static_value(type: Any, port: int = 0) -> Any:
    if isinstance(type, NatType | WeakType) and type.size is not None:
        return type.size
    if isinstance(type, ShapeType):
        return type.shape
    if isinstance(type, DtypeType):
        return type.dtype
    if getattr(type, "value", None) is not None:
        return type.value
    raise not_a_tensor("a size, a shape or a dtype, which no value may decide", type, port)


@memoized
def free_dims(graph: Graph[Op]) -> frozenset[str]:
    """The names of the dims that attributes mention outside any scope that declares types."""
    return frozenset().union(*map(dims_of, distinct_ops(graph)))


def _open_attrs(op: Op) -> Mapping[str, object]:
    """The attributes whose dims are those of the diagram around the box."""
    if op.operation.is_users:
        return op.attrs
    return {name: value for name, value in op.attrs.items() if name not in _OWN_NAMESPACE}


def dims_of(op: Op) -> set[str]:
    names: set[str] = set()
    if op.attrs.get("declared") is None or op.operation.is_users:
        for part in flat(tuple(_open_attrs(op).values())):
            if isinstance(part, Dim):
                names.update(map(str, symbols(part)))
            elif isinstance(part, Graph):
                names |= free_dims(part)
            elif isinstance(part, Type):
                names.update(symbols_of([part]))
    return names - {op["symbol"]} if op.kind == "with_size" else names


def with_sizes(op: Op, sizes: Mapping[str, Size]) -> Op:
    """The label with its free dims replaced."""
    if not dims_of(op):
        return op
    if op.kind == "with_size":
        sizes = {name: size for name, size in sizes.items() if name != op["symbol"]}

    def replaced(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(replaced, value))
        if isinstance(value, Graph):
            return relabelled(value, lambda inner: with_sizes(inner, sizes))
        return Bindings(dict(sizes)).apply(value) if isinstance(value, Type) else substitute(value, sizes)

    return op.replace(**{name: replaced(v) for name, v in _open_attrs(op).items()})


def relabelled(graph: Graph[Op], change: Callable[[Op], Op]) -> Graph[Op]:
    """The graph with each label object changed once; itself, if none changes."""
    ops = distinct_ops(graph)
    changed = {id(op): change(op) for op in ops}
    if all(changed[id(op)] is op for op in ops):
        return graph
    return graph.relabel([changed[id(label)] for label in graph.labels])
