"""An equation in one line of text, which names a rule that was given no name."""

from collections.abc import Sequence

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, Operand

_NAMED_BOXES, _WRITTEN_BOXES = 4, 8
_SIGNS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**", "matmul": "@",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "negative": "-", "invert": "~",
    "squared": "**", "rooted": "**",
}  # fmt: skip


def sketch(lhs: Graph[Op], rhs: Graph[Op], names: Sequence[str]) -> str:
    """Small functions as expressions in the `names` of their inputs, and anything else as its first boxes."""
    sides = lhs, rhs
    if len(names) == len(lhs.inputs) > 0 and all(map(_is_an_expression, sides)):
        return " = ".join(_expression(side, names) for side in sides)
    return " = ".join(map(_first_boxes, sides))


def _is_an_expression(graph: Graph[Op]) -> bool:
    is_small = len(graph.boxes) <= _WRITTEN_BOXES and all(op.outputs == 1 for op in graph.labels)
    return is_small and graph.is_function and bool(graph.outputs)


def _expression(graph: Graph[Op], names: Sequence[str]) -> str:
    texts, compound = dict(zip(graph.inputs, names)), set()
    for op, reads, (wire,), _ in graph.steps:
        if op.kind in ("nat", "scalar", "constant"):
            texts[wire] = str(op["value"])
        elif op.kind in _SIGNS:
            parts, sign = [f"({texts[x]})" if x in compound else texts[x] for x in reads], _SIGNS[op.kind]
            parts += {"squared": ["2"], "rooted": ["0.5"]}.get(op.kind, [])
            texts[wire] = f" {sign} ".join(parts) if len(parts) > 1 else sign + parts[0]
            compound.add(wire)
        else:
            texts[wire] = f"{op.name}({', '.join([*(texts[x] for x in reads), *_options(op)])})"
    return ", ".join(texts[wire] for wire in graph.outputs)


def _options(op: Op) -> list[str]:
    if op.name != op.operation.title or op.graphs:
        return []
    changed = (
        (name, value) for name, value in op.attrs.items() if value is not op.operation.defaults.get(name)
    )
    return [f"{name}={value}" for name, value in changed if not isinstance(value, Operand)]


def _first_boxes(graph: Graph[Op]) -> str:
    names = [str(op["value"] if op.kind in ("nat", "scalar") else op) for op in graph.labels[:_NAMED_BOXES]]
    return " ".join(names + ["..."] * (len(graph.boxes) > _NAMED_BOXES)) or "wiring"
