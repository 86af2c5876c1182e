"""Conversions between f32 and the bits of the 16-bit floats, on targets with or without help for them."""

from __future__ import annotations

from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, lanes_of, shaped
from cospan.backends.llvm.runtime.ir import F32, I16, I32
from cospan.types.tensors import DType

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL_F16 = (127 - 14) << 23
_F32_INFINITY = 0x7F800000


def is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 16


def widen(b: Builder, bits: ir.Value, dtype: DType) -> ir.Value:
    """The f32 that the i16 `bits` stand for, exactly."""
    lanes = lanes_of(bits)
    floats, words = shaped(F32, lanes), shaped(I32, lanes)
    if dtype.name == "bf16":
        return b.bitcast(b.shl(b.zext(bits, words), words(16)), floats)
    if b.target.converts_f16:
        return b.convert("fpext", b.bitcast(bits, shaped(ir.F16, lanes)), floats)

    wide = b.zext(bits, words)
    magnitude = b.and_(wide, words(0x7FFF))
    moved = b.shl(magnitude, words(13))
    subnormal = b.bitcast(b.fmul(b.convert("sitofp", magnitude, floats), floats(2.0**-24)), words)
    result = b.select(b.icmp("<", magnitude, words(0x400)), subnormal, b.add(moved, words(_REBIAS)))
    result = b.select(b.icmp(">=", magnitude, words(0x7C00)), b.or_(moved, words(_F32_INFINITY)), result)
    return b.bitcast(b.or_(result, b.shl(b.xor(wide, magnitude), words(16))), floats)


def narrow(b: Builder, value: ir.Value, dtype: DType) -> ir.Value:
    """The i16 bits of the 16-bit float nearest to the f32 `value`, ties to even."""
    lanes = lanes_of(value)
    floats, words, halves = value.type, shaped(I32, lanes), shaped(I16, lanes)
    if dtype.name == "f16" and b.target.converts_f16:
        return b.bitcast(b.convert("fptrunc", value, shaped(ir.F16, lanes)), halves)

    def without_low_bits(bits: ir.Value, count: int) -> ir.Value:
        odd = b.and_(b.lshr(bits, words(count)), words(1))
        return b.lshr(b.add(b.add(bits, words((1 << count - 1) - 1)), odd), words(count))

    bits = b.bitcast(value, words)
    is_nan = b.fcmp("!=", value, value)
    if dtype.name == "bf16":
        quiet = b.or_(b.lshr(bits, words(16)), words(0x40))
        return b.trunc(b.select(is_nan, quiet, without_low_bits(bits, 16)), halves)

    magnitude = b.and_(bits, words(0x7FFFFFFF))
    # One unit in the last place of 0.5 is the smallest subnormal f16, so this addition rounds to those.
    aligned = b.bitcast(b.fadd(b.bitcast(magnitude, floats), floats(0.5)), words)
    result = b.select(
        b.icmp("<", magnitude, words(_SMALLEST_NORMAL_F16)),
        b.sub(aligned, words(126 << 23)),
        without_low_bits(b.sub(magnitude, words(_REBIAS)), 13),
    )
    result = b.select(b.icmp(">", result, words(0x7C00)), words(0x7C00), result)
    result = b.select(is_nan, words(0x7E00), result)
    return b.trunc(b.or_(result, b.lshr(b.xor(bits, magnitude), words(16))), halves)


def rounded(b: Builder, value: ir.Value, dtype: DType) -> ir.Value:
    """`value` as it would be after a store and a load. Only the 16-bit floats change."""
    return widen(b, narrow(b, value, dtype), dtype) if is_half(dtype) else value
