"""The primitives, each declared once: its type rule, NumPy meaning, traits, axes, cost and derivative."""

from cospan.ir import structure
from cospan.ir.op import Primitive, registry
from cospan.ops import elementwise, layout, reductions, values

__all__ = ["PRIMITIVES", "elementwise", "layout", "reductions", "structure", "values"]

PRIMITIVES = (
    *(name for name, op in registry.items() if isinstance(op, Primitive) and op.impl and not op.decompose),
    *("load", "cond", "scan", "while_loop"),
)
"""The kinds of node that each back end needs a rule for. Any other can be decomposed into these."""
