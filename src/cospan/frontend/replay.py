"""Writing a lowered program back onto wires, which is how a transformation makes a graph again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cospan.frontend.definitions import require
from cospan.frontend.tracer import current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit, lift
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import single
from cospan.ir.attributes import static_value
from cospan.ir.evaluate import OneRule, evaluate
from cospan.ir.op import Op
from cospan.ir.program import Node, Program, Signature
from cospan.ir.structure import BODIES, call_op
from cospan.support.caches import memoized
from cospan.types.dims import Size, same, substitute
from cospan.types.fresh import limit_of
from cospan.types.patterns import Bindings
from cospan.types.tensors import RecordType, ScalarType, ShapeType, Type, f64, leaf_types


def leaves_of(wire: Wire) -> list[Wire]:
    """The tensors on a wire, in the order of `leaf_types`."""
    if isinstance(wire.type, RecordType):
        return [leaf for part in wire.values() for leaf in leaves_of(part)]
    if not leaf_types(wire.type):
        return []
    return [emit("cast", wire, dtype=f64) if isinstance(wire.type, ScalarType) else wire]


def assemble(type: Type, leaves: Iterator[Wire]) -> Wire:
    """The wire of a type, from its tensors."""
    if isinstance(type, RecordType):
        return lift({name: assemble(part, leaves) for name, part in type.fields.items()})
    if leaf_types(type):
        return next(leaves)
    return emit("pack", *type.shape) if isinstance(type, ShapeType) else lift(static_value(type))


def unpadded(signature: Signature, *groups: Sequence[Wire]) -> tuple[Sequence[Type], list[Iterator[Wire]]]:
    """A program's output types with fresh dims of this trace, and the tensors of each group cut to them.

    The first group is what the program gave. The others are like it, and any may have a batch's axis first.
    """
    sizes: dict[str, Size] = {}
    for dim, count in zip(signature.fresh, groups[0][len(groups[0]) - len(signature.fresh) :]):
        limit = limit_of(dim)
        made = emit("fresh_size", count, limit=None if limit is None else substitute(limit, sizes))
        sizes[str(dim)] = made.type.size
    if not sizes:
        return signature.outputs, list(map(iter, groups))
    types = list(map(Bindings(dict(sizes)).apply, signature.outputs))

    def cut(tensors: Sequence[Wire]) -> Iterator[Wire]:
        for x, leaf in zip(tensors, (leaf for type in types for leaf in leaf_types(type))):
            for axis, size in enumerate(leaf.shape, -len(leaf.shape)):
                x = x if same(size, x.type.shape[axis]) else emit("slice", x, axis=axis, start=0, size=size)
            yield x

    return types, list(map(cut, groups))


def results(signature: Signature, leaves: Sequence[Wire], *others: Sequence[Wire]) -> list[Wire]:
    """The outputs of a program from its tensors, and then the `others`, without their padding."""
    types, (own, *rest) = unpadded(signature, leaves, *others)
    return [*(assemble(type, own) for type in types), *(x for group in rest for x in group)]


def emit_node(node: Node, args: Sequence[Wire]) -> list[Wire]:
    """Adds a node to the current trace. A kept definition becomes a box whose parameters are inputs."""
    op = node.op
    if node.bodies:
        graphs = list(map(body_graph, node.bodies))
        if op.kind in BODIES and op.kind != "call":
            op = op.replace(**dict(zip(BODIES[op.kind], graphs)))
        else:
            op = call_op(graphs[0], name=op.name)
    return current().add(op, args, node.origin)


def replay(
    program: Program, inputs: Sequence[Any], rule: Callable[[Node, Sequence[Any]], Sequence[Any]] = emit_node
) -> list[Any]:
    """Evaluates a program in the current trace, with `rule(node, args)` for each node."""
    return evaluate(program, OneRule(rule), inputs)


@memoized
def body_graph(program: Program) -> Graph[Op]:
    """A program as a graph on its tensors, in the dims that the program has."""
    types = [program.types[wire] for wire in program.inputs]
    return trace_graph(lambda *inputs: replay(program, inputs), types, definition=True)


def boundary_graph(program: Program, rule: Callable[..., Sequence[Wire]] = emit_node) -> Graph[Op]:
    """A program as a graph with the boundary and the conditions of its signature."""
    signature = program.signature

    def whole(*inputs: Wire) -> list[Wire]:
        for condition in signature.conditions:
            require(condition)
        return results(
            signature, replay(program, [leaf for wire in inputs for leaf in leaves_of(wire)], rule)
        )

    return trace_graph(whole, signature.inputs, definition=True)


def program_graph(program: Program, rule: Callable[..., Sequence[Wire]] = emit_node) -> Graph[Op]:
    """A program as a diagram's graph: `boundary_graph` in a scope that declares its input types."""
    op = call_op(boundary_graph(program, rule), declared=program.signature.inputs)
    return single(op, op.inputs, op.outputs)
