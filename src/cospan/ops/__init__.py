"""The primitives, each declared once with its type rule and its NumPy meaning."""

from cospan.ir import structure
from cospan.ir.op import ENVIRONMENT, Primitive
from cospan.ops import elementwise, layout, reductions, values

__all__ = ["PRIMITIVES", "elementwise", "layout", "reductions", "structure", "values"]

PRIMITIVES = (
    *(
        name
        for name, operation in ENVIRONMENT.items()
        if isinstance(operation, Primitive) and operation.meaning
    ),
    *("load", "cond", "scan", "while_loop"),
)
"""The kinds of node in a lowered program: what each transformation and back end needs a rule for."""
