"""The primitives, each declared once: its type rule, NumPy meaning, traits, axes, cost and derivative."""

from cospan.ir import structure
from cospan.ir.op import Primitive, registry
from cospan.ops import assertions, blocks, elementwise, layout, reductions, values

__all__ = [
    "BUILT_IN",
    "PRIMITIVES",
    "assertions",
    "blocks",
    "elementwise",
    "layout",
    "reductions",
    "structure",
    "values",
]

_DECLARED = {name: op for name, op in registry.items() if isinstance(op, Primitive) and op.impl}

PRIMITIVES = (
    *(name for name, op in _DECLARED.items() if not op.decompose),
    *("load", "cond", "scan", "while_loop"),
)
"""The kinds of node that each back end needs a rule for. Any other can be decomposed into these."""

BUILT_IN = frozenset((*PRIMITIVES, *_DECLARED))
"""Those, and the ones declared here with a decomposition."""
