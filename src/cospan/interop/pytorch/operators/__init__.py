"""The rules: for the core ATen operators, and for those that the library has as one box."""

from cospan.interop.pytorch.operators import (
    backward,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    shapes,
    signals,
)

__all__ = ["backward", "elementwise", "indexing", "layers", "recurrent", "reductions", "shapes", "signals"]
