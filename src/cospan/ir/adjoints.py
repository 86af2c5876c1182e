"""Adjoints: a diagram read backwards, with each free box turned round."""

from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op, distinct_ops
from cospan.ir.structure import call_op
from cospan.support.caches import memoized
from cospan.support.errors import CheckError


def is_adjoint(op: Op) -> bool:
    return op.name.endswith("†") if op.kind == "call" else op.kind == "box" and bool(op.attrs.get("adjoint"))


def adjoint_box(op: Op) -> Op:
    if op.kind == "call":
        turned = {"body": adjoint(op["body"]), "declared": op["results"], "results": op["declared"]}
        if name := op["name"]:
            turned["name"] = name.removesuffix("†") if name.endswith("†") else f"{name}†"
        return call_op(**op.attrs | turned)
    if op.kind != "box":
        cause = f"{op.name} has no adjoint, which only free boxes and wiring have"
        raise CheckError(f"{cause}: cs.vjp transposes a linear function")
    turned = {"takes": op["gives"], "gives": op["takes"], "adjoint": not is_adjoint(op)}
    return Op(op.operation, op.outputs, op.inputs, op.attrs | turned)


@memoized
def adjoint(graph: Graph[Op]) -> Graph[Op]:
    turned = {id(op): adjoint_box(op) for op in distinct_ops(graph)}
    boxes = [Step(turned[id(op)], writes, reads, at) for op, reads, writes, at in reversed(graph.boxes)]
    return Graph(graph.wire_count, boxes, graph.outputs, graph.inputs, graph.wire_labels, graph.wire_names)
