"""The primitives that combine the elements along axes: reductions, running totals, sorting and products."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import Primitive, declare
from cospan.ir.rules import Axes, Derivative, Label, Labels, RuleContext, Shape, V, Value, Work
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, Use, as_tensor, axis_of, need_axes
from cospan.ops.elementwise import common_dtype
from cospan.ops.numerics import widened
from cospan.ops.rules import (
    ALONG_AXIS,
    BROADCAST,
    EACH,
    FIRST,
    Context,
    Tangents,
    Types,
    elements,
    equal,
    has_infinities,
    maximum,
    not_equal,
    summed,
    tangent,
    transposed,
)
from cospan.types.claims import Condition, decide_at_most
from cospan.types.dims import bounds, product
from cospan.types.ragged_shapes import element_count, has_ragged
from cospan.types.tensors import (
    DtypeVar,
    ShapeVar,
    TensorType,
    Type,
    as_dtype,
    bf16,
    f16,
    f32,
    has_rank,
    i64,
    integer_limits,
    u64,
)


def _accumulated(use: Use, x: TensorType) -> Any:
    """NumPy adds and multiplies small integers and bools in 64 bits."""
    if x.dtype.is_unknown:
        raise NeedsRank("the dtype of its input", (DtypeVar("", floating=True), x.dtype))
    dtype = {"b": i64, "i": i64, "u": u64}.get(x.dtype.kind, x.dtype)
    use.operands = (dtype,)
    return dtype


def _reduced(use: Use, x: TensorType, axes: tuple[int, ...], nonempty: bool) -> list[Any]:
    sizes = [x.shape[axis] for axis in axes]
    if nonempty and 0 in axes and has_ragged(sizes):  # Some rows may be empty, if not all are.
        use.require(Condition.at_most(1, element_count(sizes)))
        nonempty = False
    for axis in axes if nonempty else ():
        if not isinstance(x.shape[axis], ShapeVar):
            use.require(Condition.at_most(1, x.shape[axis]), f"has no value on the empty axis {axis}")
    use.attrs["keepdims"] = keep = bool(use["keepdims"])
    if keep and 0 in axes and not has_rank(x.shape):
        raise NeedsRank()
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]


def _reduction(accumulates: bool, use: Use, operand: Type) -> Type:
    x, given = as_tensor(operand), use["axis"]
    if given is None:
        axes = tuple(range(len(x.shape)))
    elif not x.shape and given in (0, -1):  # NumPy lets a scalar pass for a vector here.
        axes = ()
    else:
        axes = tuple(sorted(axis_of(x.shape, a) for a in (given if isinstance(given, tuple) else (given,))))
    if len(set(axes)) < len(axes):
        raise Mismatch(f"is given an axis twice in {given}")
    use.attrs["axis"] = axes
    shape = _reduced(use, x, axes, nonempty=not accumulates and not use["allow_empty"])
    return TensorType(_accumulated(use, x) if accumulates else x.dtype, shape)


def _reducer(
    ufunc: Any, axis: tuple[int, ...], keepdims: bool, allow_empty: bool = False
) -> Callable[..., Any]:
    if allow_empty:
        return widened(lambda x: ufunc.reduce(x, axis, x.dtype, None, keepdims, _identity(ufunc, x.dtype)))
    return widened(lambda x: ufunc.reduce(x, axis, x.dtype, None, keepdims))


def _identity(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
    """What a max or a min over nothing gives."""
    if dtype.kind == "c":
        return _identity(ufunc, np.dtype(float))
    limits: Any = {"f": (-np.inf, np.inf), "b": (False, True)}.get(dtype.kind) or integer_limits(
        as_dtype(dtype)
    )
    return limits[ufunc is np.minimum]


def reduced_axes(op: Label) -> tuple[int, ...]:
    return (op["axis"],) if isinstance(op["axis"], int) else tuple(op["axis"])


def _kept_axes(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    rank, gone = len(operands[0]), reduced_axes(op)
    kept = [axis for axis in range(rank) if op["keepdims"] or axis not in gone]
    return [[("reduced", axis) if axis in gone else kept.index(axis) for axis in range(rank)]]


def _per_operand_element(op: Label, operands: Types, results: Types) -> Work:
    return Work(elements(operands[0]))


def unreduced(ctx: RuleContext[V], result: V) -> V:
    """What is shaped as the result of a reduction, with the reduced axes back as 1s."""
    shape = ctx.x.type.shape
    everything = not shape or ctx.op["axis"] is None
    axes = range(len(shape)) if everything else [axis % len(shape) for axis in reduced_axes(ctx.op)]
    return ctx.reshape(result, [1 if axis in axes else size for axis, size in enumerate(shape)])


def reduced(ctx: RuleContext[V], terms: V) -> V:
    return ctx.emit("sum", terms, axis=ctx.op["axis"], keepdims=ctx.op["keepdims"])


def weighted(weights: Callable[[RuleContext[Any]], Any]) -> Derivative:
    """The derivative of a reduction, from its slope with respect to each element."""
    return Derivative(
        lambda ctx, d: [ctx.times(unreduced(ctx, d), weights(ctx))],
        lambda ctx, tangents: reduced(ctx, ctx.times(tangent(ctx, tangents), weights(ctx))),
        widens=True,
    )


def _shifted(ctx: Context, x: Value, axis: int, backwards: bool = False) -> Value:
    """Each entry's predecessor along an axis, or its successor, with 1 where it has none."""
    shape = x.type.shape
    ones = ctx.broadcast(ctx.cast(1, x.type.dtype), (*shape[:axis], 1, *shape[axis + 1 :]))
    padded = ctx.emit("concatenate", *([x, ones] if backwards else [ones, x]), axis=axis)
    return ctx.sliced(padded, axis, int(backwards), shape[axis])


def _all_but_one(ctx: Context) -> Value:
    """For each factor of a product, the product of the others. It never divides, so zeros do no harm."""
    x = ctx.x
    others = ctx.cast(1, x.type.dtype)
    for axis in ctx.op["axis"]:
        before = _shifted(ctx, ctx.emit("cumprod", x, axis=axis), axis)
        after = _shifted(ctx, ctx.emit("cumprod", ctx.reversed_along(x, axis), axis=axis), axis)
        others = others * before * ctx.reversed_along(after, axis)
        x = ctx.emit("prod", x, axis=axis, keepdims=True)
    return others


def _winners(ctx: Context) -> tuple[Value, Value]:
    """Where the extreme is reached, and how often."""
    won, dtype = equal(ctx.x, unreduced(ctx, ctx.y)) | not_equal(ctx.x, ctx.x), ctx.x.type.dtype
    return won, maximum(reduced(ctx, ctx.cast(won, f32 if dtype in (f16, bf16) else dtype.part)), 1)


def _pull_extreme(ctx: Context, d: Value) -> Tangents:
    won, ties = _winners(ctx)
    return [ctx.where(won, unreduced(ctx, d / ties), 0)]


def _push_extreme(ctx: Context, tangents: Tangents) -> Value:
    won, ties = _winners(ctx)
    return reduced(ctx, ctx.where(won, ctx.widened(tangent(ctx, tangents)), 0)) / ties


_ACCUMULATES = Trait.ACCUMULATES | Trait.MACHINE_DEPENDENT
_SUMS, _MULTIPLIES = _ACCUMULATES | Trait.ADDS, _ACCUMULATES | Trait.EXPONENTIAL


def _fold(
    name: str, ufunc: np.ufunc, traits: int, derivative: Derivative, linear: Sequence[slice] = ()
) -> None:
    accumulates = ufunc.identity is not None
    declare(
        Primitive(
            name,
            1,
            defaults={"axis": None, "keepdims": False} | ({} if accumulates else {"allow_empty": False}),
            traits=Trait.REDUCTION | traits,
            infer=partial(_reduction, accumulates),
            impl=partial(_reducer, ufunc),
            axes=Axes(_kept_axes, lambda op, size: {"axis": tuple(axis + 1 for axis in op["axis"])}),
            cost=_per_operand_element,
            derivative=derivative,
            linear=linear,
        )
    )


_fold("sum", np.add, _SUMS, transposed(lambda ctx, d: [unreduced(ctx, d)]), FIRST)
_fold("prod", np.multiply, _MULTIPLIES, weighted(_all_but_one))
_fold("max", np.maximum, 0, Derivative(_pull_extreme, _push_extreme))
_fold("min", np.minimum, 0, Derivative(_pull_extreme, _push_extreme))


def _along(use: Use, operand: Type) -> TensorType:
    x = as_tensor(operand)
    use.attrs["axis"] = axis_of(x.shape, use["axis"])
    return x


def _through_f32(function: Callable[..., Any], **attrs: Any) -> Callable[..., Any]:
    """NumPy does not order the NaNs of bf16 as it does those of its own floats."""
    return lambda x: function(x.astype(np.float32) if x.dtype.name == "bfloat16" else x, **attrs)


def _position(use: Use, operand: Type) -> Type:
    x = _along(use, operand)
    return TensorType(i64, _reduced(use, x, (use["axis"],), nonempty=True))


for _search in (np.argmin, np.argmax):
    declare(
        Primitive(
            _search.__name__,
            1,
            defaults={"axis": -1, "keepdims": False},
            traits=Trait.ARG_REDUCTION | Trait.FLAT,
            infer=_position,
            impl=partial(_through_f32, _search),
            axes=ALONG_AXIS._replace(labels=_kept_axes),
            cost=_per_operand_element,
        )
    )


def _running(use: Use, operand: Type) -> Type:
    x = _along(use, operand)
    return TensorType(_accumulated(use, x), x.shape)


def _pull_cumsum(ctx: Context, d: Value) -> Tangents:
    axis = ctx.op["axis"]
    return [ctx.reversed_along(ctx.emit("cumsum", ctx.reversed_along(d, axis), axis=axis), axis)]


def _recurrence(ctx: Context, factors: Value, terms: Value, reverse: bool) -> Value:
    """The solution of `s[i] = factors[i] * s[i - 1] + terms[i]` along the axis."""

    def step(previous: Value, row: list[Value]) -> tuple[Value, Value]:
        following = ctx.times(previous, row[0]) + row[1]
        return following, following

    rows = [ctx.moved(each, [ctx.op["axis"]], [0]) for each in (factors, terms)]
    _, sums = ctx.scan(step, ctx.zeros(terms.type.with_shape(rows[1].type.shape[1:])), rows, reverse)
    return ctx.moved(sums, [0], [ctx.op["axis"]])


def _pull_cumprod(ctx: Context, d: Value) -> Tangents:
    axis = ctx.op["axis"]
    onward = _recurrence(ctx, _shifted(ctx, ctx.x, axis, backwards=True), ctx.widened(d), reverse=True)
    return [ctx.times(onward, _shifted(ctx, ctx.y, axis))]


def _push_cumprod(ctx: Context, tangents: Tangents) -> Value:
    terms = ctx.times(tangent(ctx, tangents), _shifted(ctx, ctx.y, ctx.op["axis"]))
    return _recurrence(ctx, ctx.x, terms, reverse=False)


def _cumulative(
    function: Callable[..., Any], traits: int, derivative: Derivative, linear: Sequence[slice] = ()
) -> None:
    declare(
        Primitive(
            function.__name__,
            1,
            defaults={"axis": -1},
            traits=Trait.CUMULATIVE | traits,
            infer=_running,
            impl=lambda axis: widened(lambda x: function(x, axis, x.dtype)),
            axes=ALONG_AXIS,
            derivative=derivative,
            linear=linear,
        )
    )


_cumulative(np.cumprod, _MULTIPLIES, Derivative(_pull_cumprod, _push_cumprod, widens=True))
_cumulative(np.cumsum, _SUMS, transposed(_pull_cumsum), FIRST)


def _comparisons(op: Label, operands: Types, results: Types) -> Work:
    """n log n, where a length with no bound has 32 bits."""
    longest = bounds(operands[0].shape[op["axis"]])[1]
    return Work(elements(operands[0]) * (32 if longest is None else max(longest - 1, 0).bit_length()))


declare(
    Primitive(
        "argsort",
        1,
        defaults={"axis": -1},
        traits=Trait.FLAT,
        infer=lambda use, x: TensorType(i64, _along(use, x).shape),
        impl=partial(_through_f32, np.argsort, kind="stable"),
        axes=ALONG_AXIS,
        cost=_comparisons,
    )
)


def _matmul(use: Use, first: Type, second: Type) -> Type:
    a, b = as_tensor(first), as_tensor(second, 1)
    need_axes(b.shape, 2)
    need_axes(a.shape, 2 if len(b.shape) > 2 else 1)
    for port, x in enumerate((a, b)):
        if not x.shape:
            raise Mismatch("needs at least one axis, but gets a scalar: use * to scale", port)
    inner = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
    use.equal(a.shape[-1], inner, "a last axis", needs=TensorType(a.dtype, (ShapeVar(), inner)))
    dtype = common_dtype((a, b))
    use.operands = (dtype, dtype)
    if len(b.shape) <= 2:
        return TensorType(dtype, (*a.shape[:-1], *b.shape[1:]))
    return TensorType(dtype, (*use.broadcast((a.shape[:-2], b.shape[:-2])), *a.shape[-2:-1], b.shape[-1]))


def _contracted_axes(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    rank = len(result)
    left, right = (range(rank - len(shape), rank - 2) for shape in operands)
    return [[*left, rank - 2, "contracted"], [*right, "contracted", rank - 1]]


def _multiply_adds(op: Label, operands: Types, results: Types) -> Work:
    return Work(2 * elements(results[0].with_shape((*results[0].shape, operands[0].shape[-1]))))


def _flipped(ctx: Context, x: Value) -> Value:
    return ctx.moved(x, [-1], [-2])


def _by_left(ctx: Context, b: Value, d: Value) -> Value:
    (*batch, rows, depth), shared = ctx.x.type.shape, tuple(range(len(b.type.shape) - 2))
    if shared and not batch and decide_at_most(rows, depth):
        # A product copies a transposed right operand, and for a convolution `d` is the smaller one.
        return _flipped(ctx, ctx.emit("sum", b @ _flipped(ctx, d), axis=shared))
    return d @ _flipped(ctx, b)


def _factor(ctx: Context, port: int, d: Value) -> tuple[Value, Value]:
    """An operand and the cotangent, such that in their product a zero of `d` wins over inf or NaN.

    A row or column that is not finite spoils its whole line of the result, so the NaN moves to where
    `d` uses that line. It costs passes over both, so only products before a `where` do this.
    """
    x, known = ctx.inputs[port], ctx.constant(port)
    if not ctx.masked or not has_infinities(d) or (known is not None and np.isfinite(known).all()):
        return x, d
    finite = abs(x) < math.inf
    spoilt = ctx.emit("max", ~finite, axis=-1 - port, keepdims=True, allow_empty=True)
    return ctx.where(finite, x, 0), ctx.times(d, ctx.where(spoilt, ctx.cast(math.nan, d.type.dtype), 1))


def _pull_matmul(ctx: Context, d: Value) -> Tangents:
    by_left = _by_left(ctx, *_factor(ctx, 1, d)) if ctx.wanted[0] else None
    if not ctx.wanted[1]:
        return [by_left, None]
    a, d = _factor(ctx, 0, d)
    if len(ctx.inputs[1].type.shape) == 2 and not has_ragged(a.type.shape):
        # One large product, in place of one for each matrix and their sum.
        a, d = (ctx.reshape(x, (product(x.type.shape[:-1]), x.type.shape[-1])) for x in (a, d))
    source = ctx.sources[1]
    if source is not None and source.kind == "transpose":
        # A weight's gradient comes out in the weight's own layout.
        return [by_left, _flipped(ctx, _flipped(ctx, d) @ a)]
    return [by_left, _flipped(ctx, a) @ d]


def _push_matmul(ctx: Context, tangents: Tangents) -> Value | None:
    (a, b), (da, db) = ctx.inputs, tangents
    return summed((None if da is None else da @ b, None if db is None else a @ db))


declare(
    Primitive(
        "matmul",
        2,
        traits=_ACCUMULATES | Trait.CONTRACTS,
        infer=_matmul,
        impl=lambda: widened(np.matmul),
        axes=BROADCAST._replace(labels=_contracted_axes),
        cost=_multiply_adds,
        derivative=Derivative(_pull_matmul, _push_matmul),
        linear=EACH,
    )
)
