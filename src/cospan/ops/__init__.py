"""The primitives, each declared once with its type rule and its NumPy meaning."""

from cospan.ir import structure
from cospan.ir.op import Primitive, registry
from cospan.ops import elementwise, layout, reductions, values

__all__ = ["PRIMITIVES", "elementwise", "layout", "reductions", "structure", "values"]

PRIMITIVES = (
    *(name for name, operation in registry.items() if isinstance(operation, Primitive) and operation.impl),
    *("load", "cond", "scan", "while_loop"),
)
"""The kinds of node in a lowered program: what each transformation and back end needs a rule for."""
