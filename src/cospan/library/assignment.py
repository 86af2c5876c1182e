"""`x[key] = value` and `x += y`, as the arrays that they leave."""

from typing import Any

from cospan.frontend.aliasing import EITHER
from cospan.frontend.definitions import definition
from cospan.frontend.tracer import current
from cospan.frontend.wire import Wire, emit, lift
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    agree,
    broadcast,
    cast,
    choice,
    concatenate,
    dtype_of,
    equals,
    flattened,
    gather,
    greatest,
    least,
    positions,
    ranked,
    replaced,
    reshape,
    shape_of,
    sliced,
    tensor,
    total,
    where,
)
from cospan.library.pointwise import cast_same_kind
from cospan.library.selecting import checked
from cospan.library.signatures import offered
from cospan.library.subscripts import block_of, encoded, indexed, with_spans, without_masks
from cospan.types.claims import decide_equal
from cospan.types.dims import Size, product, same, symbols
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import NatType, TensorType, bool_, i64


@definition
def assigned(value: Wire, target: Wire, *, zero_d: str = "scalar") -> Wire:
    """What `target += ...` leaves: the value in the target's dtype and shape. A scalar is just replaced.

    `zero_d` says what a target with no axes is: a "scalar", an "array", or "either".
    """
    choice("zero_d", zero_d, ("scalar", "array", "either"))
    if not isinstance(target.type, TensorType):
        return value
    dtype = dtype_of(target)
    if shape_of(target) or zero_d == "array":
        return broadcast(cast_same_kind(value, dtype=dtype), shape_of(target))
    is_widened = dtype_of(value) != dtype and dtype_of(value).kind == dtype.kind and not shape_of(value)
    if zero_d == "either" and is_widened:
        cause = f"updates an input that {EITHER}, which leaves {dtype_of(value)} or {dtype}"
        raise Mismatch(f"{cause}: write x = x + y for x += y", 1)
    return value


@offered("x value; key mode")
def setitem(x: Any, value: Any, *, key: Any, mode: str = "set") -> Wire:
    parts = with_spans(x, key)
    arrays = (
        [p for p in parts if isinstance(p, Wire) and isinstance(p.type, TensorType) and p.type.shape]
        if type(parts) is tuple
        else []
    )
    # Beside another array, a mask's positions must have the dim that selections by it have.
    entries, indices = encoded(parts, takes_masks=len(arrays) < 2)
    return emit("setitem", x, value, *indices, key=entries, mode=mode)


@definition(name="setitem")
def _setitem(x: Wire, value: Wire, *indices: Wire, key: tuple[Any, ...], mode: str = "set") -> Wire:
    choice("mode", mode, ("set", "add"))
    x, shape = tensor(x), ranked(x)
    value = cast(value, dtype_of(x)) if mode == "set" else cast_same_kind(value, dtype=dtype_of(x))
    if len(indices) == 1 and dtype_of(indices[0]) is bool_ and same(key, ("wire",)):
        return _masked(x, indices[0], value, mode)
    if any(dtype_of(index) is bool_ for index in indices):
        if (chosen := _masked_along(x, value, indices, key, mode)) is not None:
            return chosen
        key, arrays = without_masks(key, indices)
        indices = tuple(map(lift, arrays))
    places = indexed(reshape(positions(product(shape)), shape), *indices, key=key)
    value = _fitted(value, ranked(places))
    # One element at a tensor's index is a scatter, which batches and which shares can do.
    are_sizes = all(isinstance(index.type, NatType) for index in indices)
    is_part = bool(ranked(places)) and not any(ranked(index) or index.type.dialects for index in indices)
    is_block = are_sizes or (is_part and not x.type.dialects and not has_ragged(shape))
    block = block_of(key, shape, list(indices)) if mode == "set" and is_block else None
    if block is None:
        return reshape(emit("scatter", flattened(x), places, value, mode=mode), shape)
    return _with_block(x, reshape(value, [size for _, size in block]), block, 0)


def _fitted(value: Wire, shape: tuple[Size, ...]) -> Wire:
    """The value broadcast to a shape, which unlike elsewhere drops its spare leading axes of 1."""
    sizes = ranked(value)
    while len(sizes) > len(shape) and decide_equal(sizes[0], 1):
        sizes = sizes[1:]
    value, fresh = reshape(value, sizes), set(current().checker.fresh)
    for axis in range(-min(len(sizes), len(shape)), 0):
        has, needs = sizes[axis], shape[axis]
        if fresh & (symbols(has) | symbols(needs)) and decide_equal(has, needs) is None and not same(has, 1):
            value = _dealt(value, axis, positions(needs), lift(needs))
    try:
        return broadcast(value, shape)
    except Mismatch as error:
        cause = f"cannot write {value.type} into {dtype_of(value)[shape]}"
        raise type(error)(cause, 1, pair=error.pair) from None


def _dealt(values: Wire, axis: int, places: Wire, count: Wire) -> Wire:
    """The values at some places, in a program that stops unless there are `count` of them, or one for all."""
    length = ranked(values)[axis]
    spare = broadcast(cast(0, dtype_of(values)), replaced(ranked(values), axis, 1))
    fits = equals(count, length) | equals(length, 1)
    last = checked(
        cast(length - 1, i64), fits, "the values are not as many as the places that they are written to"
    )
    return gather(concatenate([values, spare], axis), greatest(least(places, last), 0), axis)


def _masked(x: Wire, mask: Wire, value: Wire, mode: str) -> Wire:
    rank = len(ranked(mask))
    if rank > len(ranked(x)):
        raise Mismatch(f"is given a mask of {rank} axes, but the array has {len(ranked(x))}", 2)
    for got, wanted in zip(ranked(mask), ranked(x)):
        agree(got, wanted, "a mask with an axis of", 2)
    rest = ranked(x)[rank:]
    if len(ranked(value)) > len(rest) and not decide_equal(ranked(value)[-len(rest) - 1], 1):
        value, ones = _fitted(value, (ranked(value)[-len(rest) - 1], *rest)), cast(flattened(mask), i64)
        value = _dealt(value, 0, reshape(emit("cumsum", ones) - 1, ranked(mask)), total(ones, 0))
    else:
        value = _fitted(value, rest)
    return where(reshape(mask, (*ranked(mask), *[1] * len(rest))), value if mode == "set" else x + value, x)


def _masked_along(
    x: Wire, value: Wire, indices: tuple[Wire, ...], key: tuple[Any, ...], mode: str
) -> Wire | None:
    """`x[1:, mask] = value` chooses within `x[1:, :]`, if the value is the same all along the mask."""
    masks = [index for index in indices if dtype_of(index) is bool_]
    others = [index for index in indices if dtype_of(index) is not bool_]
    if (
        len(masks) > 1
        or any(isinstance(entry, tuple) and len(entry) == 1 for entry in key)
        or any(map(ranked, others))
        or None in key
    ):
        return None
    mask, wires = masks[0], [place for place, entry in enumerate(key) if same(entry, "wire")]
    place, rank = wires[[index is mask for index in indices].index(True)], len(ranked(mask))
    wider = (*key[:place], *[(None, None, None)] * rank, *key[place + 1 :])
    part = indexed(x, *others, key=wider)
    before, after = (
        sum(isinstance(entry, tuple) for entry in side) for side in (key[:place], key[place + 1 :])
    )
    axis = len(ranked(part)) - after - rank if any(same(entry, "...") for entry in key[:place]) else before
    for got, wanted in zip(ranked(mask), ranked(part)[axis:]):
        agree(got, wanted, "a mask with an axis of", 2)
    rest = ranked(part)[axis + rank :]
    if ranked(value) and any(not isinstance(entry, tuple) and not same(entry, "...") for entry in wider):
        return None
    if len(ranked(value)) > len(rest) and not decide_equal(ranked(value)[-len(rest) - 1], 1):
        return None
    value = _fitted(value, (*ranked(part)[:axis], 1, *rest))
    value = reshape(value, (*ranked(part)[:axis], *[1] * rank, *rest))
    chosen = where(
        reshape(mask, (*ranked(mask), *[1] * len(rest))), value if mode == "set" else part + value, part
    )
    return _setitem(x, chosen, *others, key=wider)


def _with_block(x: Wire, value: Wire, block: list[tuple[Size | Wire, Size]], axis: int) -> Wire:
    if axis == len(block):
        return value
    start, size = block[axis]
    if isinstance(start, Wire):
        part = reshape(gather(x, start, axis), replaced(ranked(x), axis, 1))
    else:
        part = sliced(x, axis, start, size)
    inner = _with_block(part, value, block, axis + 1)
    return inner if part is x else emit("update_slice", x, inner, start, axis=axis)
