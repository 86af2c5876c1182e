"""The primitives that move elements: reshapes, slices, joins, gathers and updates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED
from cospan.ir.traits import Trait
from cospan.ir.type_rules import (
    BoundsMismatch,
    EmptyReshape,
    Mismatch,
    Use,
    as_tensor,
    axis_of,
    need_axes,
    need_dtype,
    need_rank,
    primitive,
)
from cospan.ops import numerics
from cospan.ops.elementwise import common_dtype, require_fit
from cospan.types.claims import Condition, decide_equal
from cospan.types.dims import Dim, Size, exact_quotient, joined, minimum, product, same
from cospan.types.dtypes import i64
from cospan.types.ragged_shapes import has_ragged, ragged_reshape
from cospan.types.tensors import MAX_RANK, NatType, ShapeVar, TensorType, Type, has_rank


def _shape_attribute(use: Use, open_ended: bool = False) -> tuple[Any, ...]:
    given = use["shape"] if isinstance(use["shape"], tuple) else (use["shape"],)
    if len(given) > MAX_RANK:
        raise Mismatch(f"cannot make more than {MAX_RANK} axes", None)
    return tuple(
        size if isinstance(size, ShapeVar) or (open_ended and same(size, -1)) else use.size("shape", size)
        for size in given
    )


@primitive(
    "reshape", 1, lambda shape: lambda x: x.reshape(shape), shape=REQUIRED, traits=Trait.LAYOUT | Trait.VIEW
)
def _reshape(use: Use, operand: Type) -> Type:
    x, target = as_tensor(operand), _shape_attribute(use, open_ended=True)
    old, leading = x.shape, target[:0]
    if not has_rank(target) and same(old[:1], target[:1]):
        leading, old, target = old[:1], old[1:], target[1:]
    need_rank(old)
    need_rank(target)
    if sum(same(size, -1) for size in target) > 1:
        raise Mismatch("can have only one -1 in its shape", None)
    if has_ragged(old) or has_ragged(target):
        target, have, need = ragged_reshape(old, target)
    else:
        have = product(old)
        target = tuple(_missing(use, have, target) if same(size, -1) else size for size in target)
        need = product(target)
    if not any(same(size, -1) for size in _shape_attribute(use, True)) or has_ragged(old + target):
        use.equal(have, need, "an element count", needs=TensorType(x.dtype, leading + target))
    use.attrs["shape"] = leading + target
    return TensorType(x.dtype, leading + target)


def _missing(use: Use, count: Size, target: tuple[Size, ...]) -> Size:
    known = product(size for size in target if not same(size, -1))
    if same(known, 0):
        raise EmptyReshape("cannot infer a -1 beside an axis of 0")
    exact = exact_quotient(count, known)
    if exact is not None:
        return exact
    for size in target:  # A dim cancels even where it is 0, so it is no part of the conditions.
        if isinstance(size, Dim) and (rest := exact_quotient(count, size)) is not None:
            count, known = rest, exact_quotient(known, size) or known
    use.require(Condition.at_most(1, known))
    use.require(Condition.divides(known, count), f"cannot split {count} elements into parts of {known}")
    return count // known


@primitive(
    "transpose", 1, lambda axes: lambda x: x.transpose(axes), axes=None, traits=Trait.LAYOUT | Trait.VIEW
)
def _transpose(use: Use, operand: Type) -> Type:
    x = as_tensor(operand)
    if isinstance(use["axes"], tuple) and not has_rank(use["axes"]) and same(use["axes"][:1], x.shape[:1]):
        # As in a reshape, a definition may start with its input's `...` to leave those axes alone.
        return TensorType(x.dtype, (x.shape[0], *(x.shape[axis] for axis in use["axes"][1:])))
    need_rank(x.shape)
    given = tuple(reversed(range(len(x.shape)))) if use["axes"] is None else use["axes"]
    axes = tuple(axis_of(x.shape, axis) for axis in (given if isinstance(given, tuple) else (given,)))
    if sorted(axes) != list(range(len(x.shape))):
        raise Mismatch(f"needs each of {len(x.shape)} axes once, but is given {given}")
    use.attrs["axes"] = axes
    return TensorType(x.dtype, (x.shape[axis] for axis in axes))


@primitive(
    "broadcast_to",
    1,
    lambda shape: lambda x: np.broadcast_to(x, shape),
    shape=REQUIRED,
    traits=Trait.LAYOUT | Trait.VIEW,
)
def _broadcast_to(use: Use, operand: Type) -> Type:
    x, shape = as_tensor(operand), _shape_attribute(use)
    if not same(x.shape[:1], shape[:1]) or len(x.shape) != len(shape):
        need_rank(x.shape)
        need_axes(shape, len(x.shape))
    needs = TensorType(x.dtype, shape)
    if len(x.shape) > len(shape):
        raise Mismatch(f"cannot broadcast {len(x.shape)} axes to {len(shape)}", needs=needs)
    for size, wanted in zip(reversed(x.shape), reversed(shape)):
        if not same(size, wanted) and not decide_equal(size, 1) and not use.takes_as_one(size, wanted):
            use.equal(size, wanted, "an axis of 1 or", needs=needs)
    use.attrs["shape"] = shape
    return needs


def _slicer(axis: int, start: int, size: int, step: int) -> Callable[..., Any]:
    stop = start + size * step
    part = slice(start, stop if stop >= 0 else None, step) if size else slice(0, 0)
    index = (*[slice(None)] * axis, part)
    return lambda x: x[index]


@primitive("slice", 1, _slicer, axis=0, start=0, size=REQUIRED, step=1, traits=Trait.LAYOUT | Trait.VIEW)
def _slice(use: Use, operand: Type) -> Type:
    x, step = as_tensor(operand), use["step"]
    use.attrs["axis"] = axis = axis_of(x.shape, use["axis"])
    start, size, length = use.size("start", use["start"], None), use.size("size", use["size"]), x.shape[axis]
    if type(step) is not int or not step:
        raise Mismatch(f"needs an integer other than 0 as its step, not {step!r}", None)
    last = start + (size - 1) * step
    cause = f"takes {size} entries from {start}, which an axis of {length} does not have"
    for slack in (start, length - 1 - last) if step > 0 else (last, length - 1 - start):
        if not Condition.at_most(0, slack).decide():  # An empty slice may start anywhere.
            bound = -slack if Condition.at_most(1, size).decide() or step == 1 else minimum(size, -slack)
            use.require(Condition.at_most(0 if same(size, 0) else bound, 0), cause, error=BoundsMismatch)
    return TensorType(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _other_axes(use: Use, shape: tuple[Any, ...], other: tuple[Any, ...], axis: int, port: int) -> list[Any]:
    """The first shape, once the two agree on every axis but one."""
    if not same(shape[:1], other[:1]) or len(shape) != len(other):
        need_rank(shape)
        need_rank(other)
    if len(shape) != len(other):
        raise Mismatch(f"needs {len(shape)} axes, but gets {len(other)}", port)
    return [
        size if k == axis or same(size, theirs) else use.equal(theirs, size, f"an axis {k}", port)
        for k, (size, theirs) in enumerate(zip(shape, other))
    ]


@primitive(
    "concatenate", None, lambda axis: lambda *xs: np.concatenate(xs, axis), axis=0, traits=Trait.LAYOUT
)
def _concatenate(use: Use, *operands: Type) -> Type:
    if not operands:
        raise Mismatch("needs at least one array", None)
    types = [as_tensor(type, port) for port, type in enumerate(operands)]
    use.attrs["axis"] = axis = axis_of(types[0].shape, use["axis"])
    shape = list(types[0].shape)
    for port, other in enumerate(types[1:], 1):
        axis_of(other.shape, use.op["axis"], port)
        shape = _other_axes(use, tuple(shape), other.shape, axis, port)
    shape[axis] = joined(type.shape[axis] for type in types)
    dtype = common_dtype(types)
    use.operands = (dtype,) * len(types)
    return TensorType(dtype, shape)


def _integers(type: Type, port: int) -> TensorType:
    indices = as_tensor(type, port)
    if indices.dtype.is_unknown:
        raise Mismatch("needs integer indices", port, pair=(indices.dtype, i64))
    if not indices.dtype.is_integer:
        raise Mismatch(
            f"needs integer indices, but gets {indices.dtype}", port, TensorType(i64, indices.shape)
        )
    return indices


def _gathered(use: Use, x: TensorType, index: Type) -> tuple[Any, ...]:
    indices, batch = _integers(index, 1), use["batch"]
    use.attrs["axis"] = axis = axis_of(x.shape, use["axis"])
    if axis:
        need_rank(indices.shape)
    if type(batch) is not int or not 0 <= batch <= min(axis, len(indices.shape)):
        raise Mismatch(f"cannot have {batch!r} batch axes before axis {axis}", 1)
    if batch:
        need_rank(x.shape)
    shared = [use.equal(indices.shape[k], x.shape[k], f"a batch axis {k}", 1) for k in range(batch)]
    use.indexed.append((1, x.shape[axis]))
    if isinstance(index, NatType):
        cause = f"has the index {index.size}, which is out of bounds for an axis of {x.shape[axis]}"
        use.require(Condition.at_most(index.size + 1, x.shape[axis]), cause, error=BoundsMismatch)
        use.require(Condition.at_most(-x.shape[axis], index.size), cause, error=BoundsMismatch)
    return (*shared, *x.shape[batch:axis], *indices.shape[batch:], *x.shape[axis + 1 :])


@primitive(
    "gather",
    2,
    lambda **attrs: partial(numerics.gather, **attrs),
    axis=0,
    batch=0,
    fault=None,
    lowered=False,
    traits=Trait.INDEXING | Trait.MAY_RAISE,
)
def _gather(use: Use, x: Type, indices: Type) -> Type:
    """`fault` is what to say of an index out of range, where the gather stands for a test.

    `lowered` says that negative indices were moved down by the axis's size. An error moves them back.
    """
    return TensorType(as_tensor(x).dtype, _gathered(use, as_tensor(x), indices))


def _written(use: Use, x: TensorType, update: Type, port: int) -> None:
    """What is written takes the array's dtype, if that loses no more than precision."""
    kinds = need_dtype(as_tensor(update, port).dtype).kind, need_dtype(x.dtype).kind
    if kinds[0] != kinds[1] and (kinds[0] in "fx" and kinds[1] in "biu" or kinds[1] == "b"):  # noqa: RUF021
        raise Mismatch(f"cannot write {as_tensor(update).dtype} into {x.dtype} without a cast", port)
    require_fit(use, [update], x.dtype)


@primitive(
    "scatter",
    3,
    lambda **attrs: partial(numerics.scatter, **attrs),
    axis=0,
    batch=0,
    mode="add",
    traits=Trait.INDEXING | Trait.MAY_RAISE,
)
def _scatter(use: Use, operand: Type, indices: Type, updates: Type) -> Type:
    x = as_tensor(operand)
    if use["mode"] not in ("add", "set"):
        raise Mismatch(f'has the modes "add" and "set", not {use["mode"]!r}', None)
    _other_axes(use, _gathered(use, x, indices), as_tensor(updates, 2).shape, -1, 2)
    _written(use, x, updates, 2)
    use.operands = (x.dtype, None, x.dtype)
    return TensorType(x.dtype, x.shape)


@primitive(
    "update_slice",
    3,
    lambda axis: partial(numerics.update_slice, axis=axis),
    axis=0,
    traits=Trait.INDEXING | Trait.MAY_RAISE,
)
def _update_slice(use: Use, operand: Type, part: Type, start: Type) -> Type:
    x, update = as_tensor(operand), as_tensor(part, 1)
    use.attrs["axis"] = axis = axis_of(x.shape, use["axis"])
    _other_axes(use, x.shape, update.shape, axis, 1)
    if _integers(start, 2).shape:
        raise Mismatch(f"needs one integer as its start, but gets {start}", 2, i64[()])
    first = start.size if isinstance(start, NatType) else 0
    cause = f"cannot fit {update.shape[axis]} entries from {first} into an axis of {x.shape[axis]}"
    use.require(Condition.at_most(first + update.shape[axis], x.shape[axis]), cause, 1, BoundsMismatch)
    _written(use, x, update, 1)
    use.operands = (x.dtype, x.dtype, i64)
    return TensorType(x.dtype, x.shape)
