"""The primitives that move elements: reshapes, slices, joins, gathers and updates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED, Primitive, declare
from cospan.ir.rules import Axes, Label, Labels, Piece, Scattered, Shape, Value, Work
from cospan.ir.traits import Trait
from cospan.ir.type_rules import (
    SHAPE_RULES,
    BoundsMismatch,
    EmptyReshape,
    Mismatch,
    Use,
    as_tensor,
    axis_of,
    need_axes,
    need_dtype,
    need_rank,
)
from cospan.ops import numerics
from cospan.ops.elementwise import common_dtype, require_fit
from cospan.ops.rules import (
    ALONG_AXIS,
    BROADCAST,
    FIRST,
    TOGETHER,
    Context,
    Tangents,
    Types,
    copies,
    elements,
    equal,
    free,
    transposed,
)
from cospan.types.claims import Condition, decide_equal
from cospan.types.dims import Dim, Size, exact_quotient, is_ragged, joined, minimum, product, same
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import MAX_RANK, NatType, ShapeVar, TensorType, Type, has_rank, i64


def _shape_attribute(use: Use, open_ended: bool = False) -> tuple[Any, ...]:
    given = use["shape"] if isinstance(use["shape"], tuple) else (use["shape"],)
    if len(given) > MAX_RANK:
        raise Mismatch(f"cannot make more than {MAX_RANK} axes", None)
    return tuple(
        size if isinstance(size, ShapeVar) or (open_ended and same(size, -1)) else use.size("shape", size)
        for size in given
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
        target, have, need = SHAPE_RULES["ragged reshape"](old, target)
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
            count, known = rest, known if (others := exact_quotient(known, size)) is None else others
    use.require(Condition.at_most(1, known))
    use.require(Condition.divides(known, count), f"cannot split {count} elements into parts of {known}")
    return count // known


def _reshaped_axes(op: Label, operands: Sequence[Shape], new: Shape) -> list[Labels]:
    """An axis stays itself if it keeps its size, and has as many elements before it."""
    (old,) = operands
    labels: Labels = [None] * len(old)
    for axis, size in enumerate(old):
        for other, new_size in enumerate(new):
            if (
                other not in labels
                and same(size, new_size)
                and same(product(old[:axis]), product(new[:other]))
            ):
                labels[axis] = other
                break
    return [labels]


def _longer_shape(op: Label, size: Size) -> dict[str, Shape]:
    return {"shape": (size, *op["shape"])}


declare(
    Primitive(
        "reshape",
        1,
        defaults={"shape": REQUIRED},
        traits=Trait.LAYOUT | Trait.VIEW | Trait.REARRANGES,
        infer=_reshape,
        impl=lambda shape: lambda x: x.reshape(shape),
        axes=Axes(_reshaped_axes, _longer_shape),
        cost=free,
        derivative=transposed(lambda ctx, d: [ctx.reshape(d, ctx.x.type.shape)], passes_on=True),
        linear=FIRST,
    )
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


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


declare(
    Primitive(
        "transpose",
        1,
        defaults={"axes": None},
        traits=Trait.LAYOUT | Trait.VIEW | Trait.REARRANGES,
        infer=_transpose,
        impl=lambda axes: lambda x: x.transpose(axes),
        axes=Axes(
            lambda op, operands, result: [[*_inverse(op["axes"])]],
            lambda op, size: {"axes": (0, *(axis + 1 for axis in op["axes"]))},
        ),
        cost=copies,
        derivative=transposed(lambda ctx, d: [ctx.permuted(d, _inverse(ctx.op["axes"]))], passes_on=True),
        linear=FIRST,
    )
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


declare(
    Primitive(
        "broadcast_to",
        1,
        defaults={"shape": REQUIRED},
        traits=Trait.LAYOUT | Trait.VIEW | Trait.REARRANGES,
        infer=_broadcast_to,
        impl=lambda shape: lambda x: np.broadcast_to(x, shape),
        axes=BROADCAST._replace(batched=_longer_shape),
        cost=copies,
        derivative=transposed(lambda ctx, d: [d], passes_on=True),
        linear=FIRST,
    )
)


def _slicer(axis: int, start: int, size: int, step: int) -> Callable[..., Any]:
    stop = start + size * step
    part = slice(start, stop if stop >= 0 else None, step) if size else slice(0, 0)
    index = (*[slice(None)] * axis, part)
    return lambda x: x[index]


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


def _pull_slice(ctx: Context, d: Value) -> list[Value | Piece[Value] | None]:
    axis, start, size, step = (ctx.op[name] for name in ("axis", "start", "size", "step"))
    length = ctx.x.type.shape[axis]
    if same(size, 0):
        return [None]
    if step == -1 and same(size, length):
        return [ctx.reversed_along(d, axis)]
    if step == 1 and not (is_ragged(length) and not _is_plain_stretch(start, size, length)):
        return [Piece(axis, start, d)]
    if not all(isinstance(each, int) for each in (start, size, length)):
        zeros = ctx.zeros(ctx.x.type)
        return [ctx.emit("scatter", zeros, ctx.emit("arange", size=size) * step + start, d, axis=axis)]
    if step < 0:
        d, start, step = ctx.reversed_along(d, axis), start + (size - 1) * step, -step
    return [Piece(axis, start, d, step if size > 1 else 1)]


def _is_plain_stretch(start: Size, size: Size, length: Size) -> bool:
    """Whether what lies around a slice of a ragged axis has sizes that ragged dims can express."""
    return not is_ragged(start) and (
        not is_ragged(size) or any(same(size + k, length) for k in (start, start + 1))
    )


def _reads_what_it_gives(op: Label, operands: Types, results: Types) -> Work:
    return Work(0, [*results, *operands[1:], *results])


declare(
    Primitive(
        "slice",
        1,
        defaults={"axis": 0, "start": 0, "size": REQUIRED, "step": 1},
        traits=Trait.LAYOUT | Trait.VIEW | Trait.CUTS,
        infer=_slice,
        impl=_slicer,
        axes=ALONG_AXIS,
        cost=_reads_what_it_gives,
        derivative=transposed(_pull_slice),
        linear=FIRST,
    )
)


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


def _pull_concatenate(ctx: Context, d: Value) -> Tangents:
    axis = ctx.op["axis"]
    start: Size = 0
    parts = []
    for x, wanted in zip(ctx.inputs, ctx.wanted):
        parts.append(ctx.sliced(d, axis, start, x.type.shape[axis]) if wanted else None)
        start = joined((start, x.type.shape[axis]))
    return parts


declare(
    Primitive(
        "concatenate",
        defaults={"axis": 0},
        traits=Trait.LAYOUT,
        infer=_concatenate,
        impl=lambda axis: lambda *xs: np.concatenate(xs, axis),
        axes=ALONG_AXIS,
        cost=copies,
        derivative=transposed(_pull_concatenate),
        linear=TOGETHER,
    )
)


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


def _gather(use: Use, x: Type, indices: Type) -> Type:
    """`lowered` says that negative indices were moved down by the axis's size. An error moves them back."""
    return TensorType(as_tensor(x).dtype, _gathered(use, as_tensor(x), indices))


def _gathered_axes(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    axis, batch = op["axis"], op["batch"]
    after = axis + len(operands[1]) - batch
    return [[*range(axis), None, *range(after, len(result))], [*range(batch), *range(axis, after)]]


def _one_more_batch_axis(op: Label, size: Size) -> dict[str, int]:
    return {"axis": op["axis"] + 1, "batch": op["batch"] + 1}


def _pull_gather(ctx: Context, d: Value) -> list[Value | Piece[Value] | Scattered[Value] | None]:
    axis, batch, shape, index = ctx.op["axis"], ctx.op["batch"], ctx.x.type.shape, ctx.constant(1)
    length = shape[axis]
    if index is not None and not index.ndim and isinstance(length, int) and -length <= index < length:
        # As a piece, so that a Python loop over `x[i]` does not cost a whole array for each `i`.
        return [
            Piece(axis, int(index) % length, ctx.reshape(d, (*shape[:axis], 1, *shape[axis + 1 :]))),
            None,
        ]
    if batch or has_ragged(shape) or has_ragged(d.type.shape):
        return [ctx.emit("scatter", ctx.zeros(ctx.x.type), ctx.inputs[1], d, axis=axis, batch=batch), None]
    return [Scattered(tuple(shape), axis, ctx.inputs[1], d), None]


declare(
    Primitive(
        "gather",
        2,
        defaults={"axis": 0, "batch": 0, "lowered": False},
        traits=Trait.INDEXING | Trait.MAY_RAISE | Trait.LOOKS_UP,
        infer=_gather,
        impl=lambda **attrs: partial(numerics.gather, **attrs),
        axes=Axes(_gathered_axes, _one_more_batch_axis),
        cost=_reads_what_it_gives,
        derivative=transposed(_pull_gather),
        linear=FIRST,
    )
)


def _written(use: Use, x: TensorType, update: Type, port: int) -> None:
    """What is written takes the array's dtype, if that loses no more than precision."""
    kinds = need_dtype(as_tensor(update, port).dtype).kind, need_dtype(x.dtype).kind
    loses = kinds[0] == "c" or kinds[1] == "b" or (kinds[0] in "fx" and kinds[1] in "iu")
    if kinds[0] != kinds[1] and loses:
        raise Mismatch(f"cannot write {as_tensor(update).dtype} into {x.dtype} without a cast", port)
    require_fit(use, [update], x.dtype)


def _scatter(use: Use, operand: Type, indices: Type, updates: Type) -> Type:
    x = as_tensor(operand)
    if use["mode"] not in ("add", "set"):
        raise Mismatch(f'has the modes "add" and "set", not {use["mode"]!r}', None)
    _other_axes(use, _gathered(use, x, indices), as_tensor(updates, 2).shape, -1, 2)
    _written(use, x, updates, 2)
    use.operands = (x.dtype, None, x.dtype)
    return TensorType(x.dtype, x.shape)


def _scattered_axes(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    axis, batch = op["axis"], op["batch"]
    own = [("index", position) for position in range(batch, len(operands[1]))]
    before, after = range(axis), range(axis + 1, len(result))
    return [[*before, None, *after], [*range(batch), *own], [*before, *own, *after]]


def _pull_scatter(ctx: Context, d: Value) -> Tangents:
    _, indices, updates = ctx.inputs
    taken = (
        ctx.emit("gather", d, indices, axis=ctx.op["axis"], batch=ctx.op["batch"]) if ctx.wanted[2] else None
    )
    if ctx.op["mode"] == "add":
        return [d, None, taken]
    left = ctx.emit("scatter", d, indices, ctx.zeros(updates.type), **ctx.op.attrs) if ctx.wanted[0] else None
    return [left, None, None if taken is None else ctx.where(_survivors(ctx), taken, 0)]


def _survivors(ctx: Context) -> Value:
    """Which of the updates are not written over by a later one."""
    axis, batch, shape, indices = ctx.op["axis"], ctx.op["batch"], ctx.x.type.shape, ctx.inputs[1]
    shared, own = indices.type.shape[:batch], indices.type.shape[batch:]
    turns = ctx.broadcast(ctx.reshape(ctx.emit("arange", size=product(own)), own), indices.type.shape)
    places = ctx.zeros(TensorType(i64, (*shared, shape[axis])))
    last = ctx.emit("scatter", places, indices, turns, axis=batch, batch=batch, mode="set")
    won = equal(ctx.emit("gather", last, indices, axis=batch, batch=batch), turns)
    return ctx.reshape(won, (*shared, *[1] * (axis - batch), *own, *[1] * (len(shape) - axis - 1)))


declare(
    Primitive(
        "scatter",
        3,
        defaults={"axis": 0, "batch": 0, "mode": "add"},
        traits=Trait.INDEXING | Trait.MAY_RAISE | Trait.ADDS,
        infer=_scatter,
        impl=lambda **attrs: partial(numerics.scatter, **attrs),
        axes=Axes(_scattered_axes, _one_more_batch_axis),
        cost=lambda op, operands, results: Work(elements(operands[2]) if op["mode"] == "add" else 0),
        derivative=transposed(_pull_scatter),
        linear=[slice(0, 3, 2)],
    )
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


def _pull_update_slice(ctx: Context, d: Value) -> Tangents:
    (_, update, start), axis = ctx.inputs, ctx.op["axis"]
    left = ctx.emit("update_slice", d, ctx.zeros(update.type), start, axis=axis) if ctx.wanted[0] else None
    if not ctx.wanted[1]:
        return [left, None, None]
    # A gather would count a negative start from the end, where the update itself is refused.
    first = ctx.where(start < 0, d.type.shape[axis], ctx.cast(start, i64))
    places = ctx.emit("arange", size=update.type.shape[axis]) + first
    return [left, ctx.emit("gather", d, places, axis=axis), None]


declare(
    Primitive(
        "update_slice",
        3,
        defaults={"axis": 0},
        traits=Trait.INDEXING | Trait.MAY_RAISE,
        infer=_update_slice,
        impl=lambda axis: partial(numerics.update_slice, axis=axis),
        axes=ALONG_AXIS._replace(batched=None),  # It has one start, and not one for each row.
        cost=copies,
        derivative=transposed(_pull_update_slice),
        linear=[slice(2)],
    )
)
