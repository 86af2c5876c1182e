"""Loads and stores of every dtype: whole, partial and strided, never touching a byte out of bounds.

In registers the 16-bit floats are f32 and a bool is i1. In memory they are i16 and i8.
"""

from __future__ import annotations

from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, lanes_of, shaped
from cospan.backends.llvm.runtime.halves import is_half, narrow, widen
from cospan.backends.llvm.runtime.ir import F32, F64, I1, I8, I64, PTR, VOID
from cospan.types.tensors import DType

_MOST_SHUFFLED = 8


def itemsize(dtype: DType) -> int:
    return int(dtype.numpy.itemsize)


def register_type(dtype: DType, lanes: int | None = None) -> ir.Type:
    if dtype.is_float:
        return shaped(F64 if dtype.bits == 64 else F32, lanes)
    return shaped(I1 if dtype.is_bool else ir.integer(dtype.bits), lanes)


def storage_type(dtype: DType) -> ir.Type:
    return ir.integer(8 * itemsize(dtype)) if dtype.is_bool or is_half(dtype) else register_type(dtype)


def constant(dtype: DType, number: float, lanes: int | None = None) -> ir.Value:
    """`number`, which `dtype` must be able to hold, as a register value."""
    return register_type(dtype, lanes)(float(number) if dtype.is_float else int(number))


def address(b: Builder, pointer: ir.Value, dtype: DType, offset: Index) -> ir.Value:
    if offset == 0:
        return pointer
    return b.gep(pointer, storage_type(dtype), b.i64(offset))


def from_storage(b: Builder, stored: ir.Value, dtype: DType) -> ir.Value:
    if dtype.is_bool:
        return b.icmp("!=", stored, stored.type(0))
    return widen(b, stored, dtype) if is_half(dtype) else stored


def to_storage(b: Builder, value: ir.Value, dtype: DType) -> ir.Value:
    if dtype.is_bool:
        return b.zext(value, shaped(I8, lanes_of(value)))
    return narrow(b, value, dtype) if is_half(dtype) else value


def load(
    b: Builder,
    pointer: ir.Value,
    dtype: DType,
    lanes: int | None = None,
    count: Index | None = None,
    stride: Index = 1,
) -> ir.Value:
    """Reads `lanes` values `stride` apart, or only the first `count` of them, followed by zeros."""
    element = storage_type(dtype)
    if lanes is None:
        return from_storage(b, b.load(pointer, element, align=1), dtype)
    if stride == 0:
        repeated = b.splat(load(b, pointer, dtype), lanes)
        if count is None:
            return repeated
        return b.select(b.lane_mask(lanes, count), repeated, constant(dtype, 0, lanes))
    if count is None and isinstance(stride, int) and is_shuffled(stride) and lanes > 1:
        return from_storage(b, _picked(b, pointer, dtype, lanes, stride), dtype)
    if stride != 1:
        return gather(b, pointer, dtype, _steps(b, lanes, stride), count)

    vector = ir.vector(element, lanes)
    zeros = vector.zero
    if count is None:
        stored = b.load(pointer, vector, align=1)
    elif count == 0:
        stored = zeros
    elif isinstance(count, int):
        part = b.load(pointer, ir.vector(element, count), align=1)
        stored = b.shuffle(part, [min(lane, count) for lane in range(lanes)], part.type.zero)
    elif _masks_well(b, dtype):
        mask = b.lane_mask(lanes, count)
        stored = b.intrinsic("llvm.masked.load", vector, [pointer, mask, zeros], [vector, PTR])
    else:
        spare = b.slot(vector)
        b.store(zeros, spare)
        _copy(b, spare, pointer, dtype, count)
        stored = b.load(spare, vector)
    return from_storage(b, stored, dtype)


def is_shuffled(stride: int) -> bool:
    """Whether it is quicker to load all that lies between the lanes too, than to gather them."""
    return stride != 1 and 0 < abs(stride) <= _MOST_SHUFFLED


def _picked(b: Builder, pointer: ir.Value, dtype: DType, lanes: int, stride: int) -> ir.Value:
    width = min(lanes, b.target.vector_bytes // itemsize(dtype))
    vector, parts = ir.vector(storage_type(dtype), width), []
    for first in range(0, lanes, width):
        places, part = [(first + lane) * stride for lane in range(width)], vector.zero
        last = max(places) + 1 - width
        for start in (*range(min(places), last, width), last):
            picks = [
                width + at - start if 0 <= at - start < width else lane for lane, at in enumerate(places)
            ]
            part = b.shuffle(part, picks, b.load(address(b, pointer, dtype, start), vector, align=1))
        parts.append(part)
    return b.joined(parts)


def store(
    b: Builder,
    value: ir.Value,
    pointer: ir.Value,
    dtype: DType,
    count: Index | None = None,
    stride: Index = 1,
) -> None:
    """Writes the lanes of `value` `stride` apart, or only the first `count` of them."""
    stored, lanes = to_storage(b, value, dtype), lanes_of(value)
    if lanes is None or (count is None and stride == 1):
        b.store(stored, pointer, align=itemsize(dtype))
    elif stride == 1 and isinstance(count, int):
        if count:
            b.store(b.shuffle(stored, range(count)), pointer, align=itemsize(dtype))
    elif stride == 1 and count is not None and _masks_well(b, dtype):
        mask = b.lane_mask(lanes, count)
        b.intrinsic("llvm.masked.store", VOID, [stored, pointer, mask], [stored.type, PTR])
    elif count is None and isinstance(stride, int) and is_shuffled(stride):
        _spread(b, stored, pointer, dtype, stride)
    else:
        spare = b.slot(stored.type)
        b.store(stored, spare)
        _copy(b, pointer, spare, dtype, lanes if count is None else count, stride)


def _spread(b: Builder, stored: ir.Value, pointer: ir.Value, dtype: DType, stride: int) -> None:
    lanes = stored.type.count
    if not b.target.has("avx512bw") and stride != -1:  # Masked stores are slow, or missing.
        for lane in range(lanes):
            item = b.first_lane(b.shuffle(stored, [lane]))
            b.store(item, address(b, pointer, dtype, lane * stride), align=itemsize(dtype))
        return
    width = min(lanes, b.target.vector_bytes // itemsize(dtype))
    owners = {lane * stride for lane in range(lanes)}
    for start in range(min(owners), max(owners) + 1, width):
        places = range(start, start + width)
        part = b.shuffle(stored, [min(max(at // stride, 0), lanes - 1) for at in places])
        mask = ir.listed(I1, [int(at in owners) for at in places])
        b.intrinsic(
            "llvm.masked.store", VOID, [part, address(b, pointer, dtype, start), mask], [part.type, PTR]
        )


def gather(
    b: Builder, pointer: ir.Value, dtype: DType, offsets: ir.Value, count: Index | None = None
) -> ir.Value:
    """Reads one value a lane, at i64 `offsets`. Lanes from `count` on read as zero."""
    lanes = offsets.type.count
    vector = ir.vector(storage_type(dtype), lanes)
    pointers = b.gep(pointer, vector.element, offsets)
    if count is not None:
        # Pointing idle lanes at a zero needs no branch, which a mask does on most targets.
        zero = b.splat(b.unit.once("zero", lambda: b.unit.zeros(8)), lanes)
        pointers = b.select(b.lane_mask(lanes, count), pointers, zero)
    arguments = [pointers, b.lane_mask(lanes, lanes), vector.zero]
    return from_storage(
        b, b.intrinsic("llvm.masked.gather", vector, arguments, [vector, pointers.type]), dtype
    )


def _steps(b: Builder, lanes: int, stride: Index) -> ir.Value:
    return b.mul(b.iota(lanes, I64), b.splat(b.i64(stride), lanes))


def _masks_well(b: Builder, dtype: DType) -> bool:
    """Whether a masked access is one instruction, rather than a branch for each lane."""
    return b.target.has("avx512bw") or (b.target.has("avx2") and itemsize(dtype) >= 4)


def _copy(b: Builder, to: ir.Value, source: ir.Value, dtype: DType, count: Index, stride: Index = 1) -> None:
    with b.loop(0, count) as i:
        item = b.load(address(b, source, dtype, i), storage_type(dtype), align=1)
        b.store(item, address(b, to, dtype, i * stride), align=itemsize(dtype))
