"""The elementwise primitives and casts on scalars and vectors of every dtype, with NumPy's meaning."""

from cospan.backends.llvm.elementwise.casts import emit_bitcast, emit_cast
from cospan.backends.llvm.elementwise.rules import ELEMENTWISE, FUSED_ADD, WHOLE_DIVIDE, emit_elementwise

__all__ = ["ELEMENTWISE", "FUSED_ADD", "WHOLE_DIVIDE", "emit_bitcast", "emit_cast", "emit_elementwise"]
