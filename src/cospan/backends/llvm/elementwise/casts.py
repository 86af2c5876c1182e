"""Conversions of values, and of bits, between dtypes."""

from __future__ import annotations

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, lanes_of, shaped
from cospan.backends.llvm.runtime.halves import rounded
from cospan.backends.llvm.runtime.ir import F32, F64, I32, I64
from cospan.backends.llvm.runtime.memory import from_storage, register_type, storage_type, to_storage
from cospan.types.tensors import DType


def _rounded_to_odd(x: Lanes) -> Lanes:
    """An f64 as an f32 whose last bit marks inexactness, so that rounding it again rounds only once."""
    near = x.convert("fptrunc", F32)
    back, bits = near.convert("fpext", F64), near.as_bits()
    towards_zero = (abs(back) > abs(x)).choose(bits - 1, bits)
    return back.differs(x).choose(towards_zero | 1, bits).as_float()


def emit_cast(b: Builder, value: ir.Value, source: DType, target: DType) -> ir.Value:
    """`astype`. A float that does not fit its integer type gives an unspecified value."""
    if source == target:
        return value
    x, element = Lanes(b, value, source.is_signed), register_type(target)
    if target.is_bool:
        return x.differs(0).value
    if target.is_float:
        if not source.is_float:
            x = x.convert("sitofp" if x.signed else "uitofp", element)
        elif source.bits == 64 and target.name == "f16":
            x = _rounded_to_odd(x)
        else:
            x = x.convert("fpext" if element == F64 else "fptrunc", element)
        return rounded(b, x.value, target)
    if source.is_float:
        # Going through a wider signed type wraps modest negative values as NumPy does on x86.
        through = I32 if target.bits < 32 or target.name == "i32" else I64
        whole = x.convert("fptosi", through)
        if target.name == "u64":
            whole = (x < 0).choose(whole, x.convert("fptoui", I64))
        x = Lanes(b, b.unary("freeze", whole.value))  # Poison becomes some ordinary value.
    return x.convert("trunc" if target.bits < x.bits else "sext" if x.signed else "zext", element).value


def emit_bitcast(b: Builder, value: ir.Value, source: DType, target: DType) -> ir.Value:
    """`view`, between dtypes of one width."""
    bits = b.bitcast(to_storage(b, value, source), shaped(storage_type(target), lanes_of(value)))
    return from_storage(b, bits, target)
