"""The primitives that combine the elements along axes: reductions, running totals, sorting and products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, Use, as_tensor, axis_of, need_axes, primitive
from cospan.ops.elementwise import common_dtype
from cospan.ops.numerics import widened
from cospan.types.claims import Condition
from cospan.types.dtypes import DtypeVar, as_dtype, i64, integer_limits, u64
from cospan.types.ragged_shapes import element_count, has_ragged
from cospan.types.tensors import ShapeVar, TensorType, Type, has_rank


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
    limits: Any = {"f": (-np.inf, np.inf), "b": (False, True)}.get(dtype.kind) or integer_limits(
        as_dtype(dtype)
    )
    return limits[ufunc is np.minimum]


_ufunc: np.ufunc
for _kind, _ufunc in {"sum": np.add, "prod": np.multiply}.items():
    primitive(
        _kind,
        1,
        partial(_reducer, _ufunc),
        axis=None,
        keepdims=False,
        traits=Trait.REDUCTION | Trait.ACCUMULATES | Trait.MACHINE_DEPENDENT,
    )(partial(_reduction, True))
for _kind, _ufunc in {"max": np.maximum, "min": np.minimum}.items():
    primitive(
        _kind,
        1,
        partial(_reducer, _ufunc),
        axis=None,
        keepdims=False,
        allow_empty=False,
        traits=Trait.REDUCTION,
    )(partial(_reduction, False))


def _along(use: Use, operand: Type) -> TensorType:
    x = as_tensor(operand)
    use.attrs["axis"] = axis_of(x.shape, use["axis"])
    return x


def _through_f32(function: Callable[..., Any], **attrs: Any) -> Callable[..., Any]:
    """NumPy does not order the NaNs of bf16 as it does those of its own floats."""
    return lambda x: function(x.astype(np.float32) if x.dtype.name == "bfloat16" else x, **attrs)


@primitive(
    "argmax",
    1,
    partial(_through_f32, np.argmax),
    axis=-1,
    keepdims=False,
    traits=Trait.ARG_REDUCTION | Trait.FLAT,
)
@primitive(
    "argmin",
    1,
    partial(_through_f32, np.argmin),
    axis=-1,
    keepdims=False,
    traits=Trait.ARG_REDUCTION | Trait.FLAT,
)
def _position(use: Use, operand: Type) -> Type:
    x = _along(use, operand)
    return TensorType(i64, _reduced(use, x, (use["axis"],), nonempty=True))


@primitive(
    "cumsum",
    1,
    lambda axis: widened(lambda x: np.cumsum(x, axis, x.dtype)),
    axis=-1,
    traits=Trait.CUMULATIVE | Trait.ACCUMULATES | Trait.MACHINE_DEPENDENT,
)
@primitive(
    "cumprod",
    1,
    lambda axis: widened(lambda x: np.cumprod(x, axis, x.dtype)),
    axis=-1,
    traits=Trait.CUMULATIVE | Trait.ACCUMULATES | Trait.MACHINE_DEPENDENT,
)
def _running(use: Use, operand: Type) -> Type:
    x = _along(use, operand)
    return TensorType(_accumulated(use, x), x.shape)


@primitive("argsort", 1, partial(_through_f32, np.argsort, kind="stable"), axis=-1, traits=Trait.FLAT)
def _argsort(use: Use, operand: Type) -> Type:
    return TensorType(i64, _along(use, operand).shape)


@primitive("matmul", 2, lambda: widened(np.matmul), traits=Trait.ACCUMULATES | Trait.MACHINE_DEPENDENT)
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
