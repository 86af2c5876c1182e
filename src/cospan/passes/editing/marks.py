"""The marks of attention. They are put in only when a path asks for them, so one box does the rest."""

from collections.abc import Collection, Sequence

from cospan.check.diagnostics import title
from cospan.frontend.tracer import current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, Operand, distinct_ops, lookup
from cospan.ir.structure import mark_op
from cospan.support.caches import memoized
from cospan.types.tensors import UNKNOWN

_OFFERED = {
    "attention": ("query", "key", "value", "scores", "pattern", "heads"),
    "attention_scores": ("query", "key", "scores"),
    "attention_pattern": ("pattern",),
    "attention_heads": ("value", "heads"),
}
"""By the kind of a box, the marks that can be put at it."""


_BETWEEN = ("cast", "where", "dropout_in_training")


def _is(op: Op, kind: str) -> bool:
    """An imported operator may be a box of its own name around what it is made of."""
    return op.kind == kind or (op.kind == "call" and op.name.lower() == kind and op.outputs == 1)


@memoized
def offered(graph: Graph[Op]) -> dict[int, list[str]]:
    """The marks that each box can have, by its index. A box that already has the name of one keeps it.

    An attention that is written out, as ONNX models have it, is a softmax whose result multiplies values.
    """
    found = {index: _OFFERED[op.kind] for index, op in enumerate(graph.labels) if op.kind in _OFFERED}
    if graph.is_function and any(_is(op, "softmax") for op in distinct_ops(graph)):
        patterns: dict[int, int] = {}
        for index in graph.order:
            op, inputs, outputs, _ = graph.boxes[index]
            if _is(op, "softmax") and op.inputs == 1:
                patterns[outputs[0]] = index
            elif op.kind == "matmul" and inputs[0] in patterns:
                found |= {patterns[inputs[0]]: ("scores", "pattern"), index: ("value", "heads")}
            elif op.kind in _BETWEEN or (op.kind == "call" and op.inputs == 1 and not op["body"].boxes):
                patterns.update(zip(outputs, (patterns[wire] for wire in inputs if wire in patterns)))
    taken = set(map(title, distinct_ops(graph))) if found else ()
    return {index: [name for name in names if name not in taken] for index, names in found.items()}


def with_marks(op: Op, names: Collection[str]) -> Graph[Op]:
    """What the box computes, with these of its marks."""

    def marked(name: str, x: Wire, keys: Wire | None = None) -> Wire:
        if name not in names:
            return x
        if keys is None:
            return current().add(mark_op(name), [x])[0]
        return emit("split_groups", marked(name, emit("merge_groups", x, keys)), x, keys)

    def apply(op: Op, args: Sequence[Wire]) -> Wire:
        def box(*operands: Wire) -> Wire:
            return current().add(op, operands)[0]

        if op.kind == "matmul":
            return marked("heads", box(args[0], marked("value", args[1])))
        if _is(op, "softmax"):
            return marked("pattern", box(marked("scores", args[0])))
        if op.kind == "attention_pattern":
            return marked("pattern", box(*args))
        if op.kind == "attention_scores":
            q, k, *rest = args
            return marked("scores", box(marked("query", q, k), marked("key", k, k), *rest))
        if op.kind == "attention_heads":
            pattern, q, k, v = args
            return marked("heads", box(pattern, q, k, marked("value", v, k)), k)
        q, k, v, *rest = args
        if "scores" not in names and "pattern" not in names:
            operands = [marked(name, x, k) for name, x in (("query", q), ("key", k), ("value", v))]
            return marked("heads", box(*operands, *rest), k)
        attrs = {name: Operand(x.port - 1) if isinstance(x, Operand) else x for name, x in op.attrs.items()}
        rate = attrs.pop("dropout", 0.0)
        scores = apply(Op(lookup("attention_scores"), op.inputs - 1, 1, attrs), [q, k, *rest])
        pattern = apply(Op(lookup("attention_pattern"), 1, 1, {}), [scores])
        pattern = emit("dropout_in_training", pattern, rate=rate) if rate else pattern
        return apply(Op(lookup("attention_heads"), 4, 1, {}), [pattern, q, k, v])

    return trace_graph(lambda *args: apply(op, args), [UNKNOWN] * op.inputs, definition=True)
