"""The marks of attention. They are put in only when a path asks for them, so one box does the rest."""

from collections.abc import Collection, Sequence

from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, current, emit
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, Operand, lookup
from cospan.ir.structure import mark_op
from cospan.types.tensors import UNKNOWN

OFFERED = {
    "attention": ("query", "key", "value", "scores", "pattern", "heads"),
    "attention_scores": ("query", "key", "scores"),
    "attention_pattern": ("pattern",),
    "attention_heads": ("value", "heads"),
}
"""By the kind of a box, the marks that can be put at it."""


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
