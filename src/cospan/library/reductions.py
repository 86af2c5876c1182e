"""Sums, extremes, means and norms, and their running forms."""

import math
from collections.abc import Callable
from typing import Any

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, UndecidedMismatch
from cospan.library.basics import (
    Axes,
    absolute,
    agree,
    along,
    broadcast,
    cast,
    choice,
    differs,
    dtype_of,
    equals,
    extreme,
    front_axes,
    greatest,
    is_integer,
    mean_dtype,
    moved,
    number,
    peak,
    power,
    ranked,
    replaced,
    reshape,
    result_dtype,
    shape_of,
    sqrt,
    squared_size,
    tensor,
    total,
    where,
    widened,
    working,
)
from cospan.library.pointwise import isclose, isnan, truth
from cospan.library.signatures import Function, attributes, box, defined, offer, offered
from cospan.support.errors import TraceError
from cospan.types.claims import decide_equal
from cospan.types.dims import Size, product, same_shape
from cospan.types.ragged_shapes import element_count
from cospan.types.tensors import DType, bool_, f64, has_rank


def _in_dtype(dtype: Any, x: Any, reduce: Callable[[Any], Wire]) -> Wire:
    if dtype is None:
        return reduce(x)
    return box("cast", reduce(box("cast", x, dtype=dtype)), dtype=dtype)


@definition
def convert_like(value: Wire, x: Wire) -> Wire:
    """The value in the dtype of `x`."""
    return cast(value, dtype_of(x))


@definition
def accumulate_from(
    x: Wire, initial: Wire, *, kind: str, axis: Axes, keepdims: bool, dtype: DType | None
) -> Wire:
    """A sum or a product that takes in one more value before halves are rounded."""
    choice("kind", kind, ("sum", "prod"))
    x = x if dtype is None else cast(x, dtype)
    folded = emit(kind, widened(x), axis=axis, keepdims=keepdims)
    dtype = dtype or dtype_of(folded if is_integer(x) else x)
    terms = cast(folded, working(dtype)), widened(cast(initial, dtype))
    return cast(emit("add" if kind == "sum" else "multiply", *terms), dtype)


def _offer_accumulation(kind: str, identity: bool) -> None:
    @offered("a|x; axis dtype out keepdims initial where", name=kind)
    def accumulate(
        x: Any,
        *,
        axis: Axes = None,
        dtype: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Wire:
        x = x if where is True else emit("where", where, x, identity)
        if initial is None:
            return _in_dtype(dtype, x, lambda y: box(kind, y, axis=axis, keepdims=keepdims))
        options = attributes({"kind": kind, "axis": axis, "keepdims": keepdims, "dtype": dtype})
        return accumulate_from(x, initial, **options)


def _offer_extreme(kind: str, combine: str) -> None:
    @offered("a|x; axis out keepdims initial where", f"a{kind}", kind)
    def reduce(
        x: Any, *, axis: Axes = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Wire:
        if initial is None:
            if where is not True:
                raise TraceError(f"{kind} with where= needs initial= too, for rows left empty")
            return box(kind, x, axis=axis, keepdims=keepdims)
        initial = convert_like(initial, x)
        x = x if where is True else emit("where", where, x, initial)
        return emit(combine, box(kind, x, axis=axis, keepdims=keepdims, allow_empty=True), initial)

    @offered("a|x; axis out keepdims", name=f"arg{kind}")
    def position(x: Any, *, axis: int | None = None, keepdims: bool = False) -> Wire:
        if axis is not None:
            return box(f"arg{kind}", x, axis=axis, keepdims=keepdims)
        found = emit(f"arg{kind}", emit("reshape", x, shape=(-1,)), axis=0)
        if not keepdims:
            return found
        return emit("reshape", found, shape=emit("shape_of", emit(kind, x, keepdims=True)))


def _offer_running(kind: str, other_name: str, identity: bool) -> None:
    @offered("a|x; axis dtype out include_initial", other_name, kind)
    def running(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Wire:
        x, axis = (emit("reshape", x, shape=(-1,)), 0) if axis is None else (x, axis)
        if include_initial:
            x = box("concatenate", box("edge_like", identity, x, axis=axis), x, axis=axis)
        return _in_dtype(dtype, x, lambda y: box(kind, y, axis=axis))


_offer_accumulation("sum", False)
_offer_accumulation("prod", True)
_offer_extreme("max", "maximum")
_offer_extreme("min", "minimum")
_offer_running("cumsum", "cumulative_sum", False)
_offer_running("cumprod", "cumulative_prod", True)


def _count(x: Wire, axis: Axes, keepdims: bool) -> Wire | Size:
    """How many elements go into each result of a reduction."""
    shape = shape_of(x)
    axes = sorted(front_axes(shape, axis))
    if 0 not in axes:
        return product(shape[axis] for axis in axes)
    if has_rank(shape):
        return element_count([shape[axis] for axis in axes])
    return total(broadcast(cast(1, dtype_of(x)), shape), axis, keepdims)


def average_of(x: Wire, axis: Axes, keepdims: bool = False) -> Wire:
    """The mean of floats, in their own dtype."""
    result: Wire = total(x, axis, keepdims) / _count(x, axis, keepdims)
    return result


def _as_floats(x: Wire, dtype: DType | None) -> tuple[Wire, DType]:
    """The operand of a statistic in its working dtype, and the dtype of the result."""
    dtype = dtype or mean_dtype(x)
    if dtype.is_integral:
        raise Mismatch(f"needs a float as its dtype, not {dtype}: cast the result", None)
    return cast(x, working(dtype)), dtype


def _of_sizes(dtype: DType) -> DType:
    """That of a norm or a spread."""
    return dtype.part if dtype.is_complex else dtype


def _with_mask(signature: str, traits: int = 0) -> Callable[[Callable[..., Wire]], Function[Wire]]:
    """Defines a reduction whose second input, if it has one, is NumPy's `where=`."""

    def register(body: Callable[..., Wire]) -> Function[Wire]:
        unmasked = defined(signature, traits=traits)(body)

        def run(x: Any, where: Any = True, **options: Any) -> Wire:
            return box(unmasked.name, x, *([] if where is True else [where]), **options)

        return offer(Function(unmasked.name, signature, run, {**unmasked.defaults, "where": True}))

    return register


def _masked(x: Wire, mask: Wire | None, instead: Any) -> Wire:
    if mask is not None and dtype_of(mask) is not bool_:
        raise Mismatch(f"needs bools as its where=, but gets {dtype_of(mask)}", 1)
    return x if mask is None else where(broadcast(mask, shape_of(x)), x, instead)


def _mean_parts(x: Wire, mask: Wire | None, axis: Axes, keepdims: bool) -> tuple[Wire, Any]:
    sums = total(_masked(x, mask, 0), axis, keepdims)
    if mask is None:
        return sums, _count(x, axis, keepdims)
    return sums, cast(total(broadcast(mask, shape_of(x)), axis, keepdims), dtype_of(x))


@_with_mask("a|x; axis dtype out keepdims where", Trait.CHOOSES)
def mean(
    x: Wire,
    mask: Wire | None = None,
    *,
    axis: Axes = None,
    dtype: DType | None = None,
    keepdims: bool = False,
) -> Wire:
    x, dtype = _as_floats(x, dtype)
    sums, count = _mean_parts(x, mask, axis, keepdims)
    return cast(sums / count, dtype)


_SPREAD = "a|x; axis dtype out ddof|correction keepdims where mean"


def _define_spread(name: str, finish: Callable[[Wire], Wire]) -> Function[Wire]:
    def spread(
        x: Wire,
        mask: Wire | None = None,
        *,
        axis: Axes = None,
        dtype: DType | None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Wire:
        x, dtype = _as_floats(x, dtype)
        sums, count = _mean_parts(x, mask, axis, keepdims=axis is not None)
        centred = x - sums / count
        squares, freedom = _mean_parts(squared_size(centred), mask, axis, keepdims)
        if number("ddof", ddof):
            freedom = greatest(cast(freedom, dtype_of(squares)) - ddof, 0)
        return cast(finish(squares / freedom), _of_sizes(dtype))

    spread.__name__ = name
    return _with_mask(_SPREAD, Trait.CHOOSES)(spread)


@definition
def root_of_sum(x: Wire, *, degree: float = 2) -> Wire:
    """The root that ends a norm or a deviation. Unlike that of `sqrt`, its slope at 0 is 0."""
    return sqrt(x) if degree == 2 else power(x, 1 / degree)


var, std = _define_spread("var", tensor), _define_spread("std", root_of_sum)


@defined("a|x; axis keepdims")
def count_nonzero(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return total(truth(x), axis, keepdims)


@_with_mask("a|x; axis out keepdims where")
def any_(x: Wire, mask: Wire | None = None, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return peak(_masked(truth(x), mask, False), axis, keepdims)


@_with_mask("a|x; axis out keepdims where")
def all_(x: Wire, mask: Wire | None = None, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return emit("min", _masked(truth(x), mask, True), axis=axis, keepdims=keepdims, allow_empty=True)


@defined("a b; rtol atol equal_nan")
def allclose(a: Wire, b: Wire, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Wire:
    return all_(isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan))


@defined("a1 a2; equal_nan")
def array_equal(a: Wire, b: Wire, *, equal_nan: bool = False) -> Wire:
    verdicts = list(map(decide_equal, ranked(a), ranked(b)))
    if len(ranked(a)) != len(ranked(b)) or False in verdicts:
        return tensor(False)
    if None in verdicts:
        raise UndecidedMismatch(f"cannot decide whether {a.type} and {b.type} have the same shape", 1)
    return all_(equals(a, b) | isnan(a) & isnan(b) if equal_nan else equals(a, b))


@defined("a; axis out keepdims")
def ptp(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return emit("max", x, axis=axis, keepdims=keepdims) - emit("min", x, axis=axis, keepdims=keepdims)


@definition
def weighted_average(x: Wire, weights: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    shape = ranked(x)
    dtype = result_dtype(tensor(x), tensor(weights))
    dtype = dtype.promote_with(f64) if is_integer(x) else dtype
    if len(ranked(weights)) == len(shape) and (axis is None or len(front_axes(shape, axis)) < len(shape)):
        axes = tuple(range(len(shape)))
    elif axis is None or len(ranked(weights)) != len(axes := front_axes(shape, axis)):
        raise Mismatch(f"needs weights shaped as {x.type}, or as the axes that it is given", 1)
    if same_shape(ranked(weights), shape):
        axes = tuple(range(len(shape)))
    for size, place in zip(ranked(weights), axes):
        agree(size, shape[place], "weights of length", 1)
    weights = reshape(weights, (*ranked(weights), *[1] * (len(shape) - len(axes))))
    weights = cast(moved(weights, range(len(axes)), axes), working(dtype))
    return cast(total(x * weights, axis, keepdims) / total(weights, axis, keepdims), dtype)


@offered("a; axis weights returned keepdims")
def average(x: Any, *, axis: Axes = None, weights: Any = None, keepdims: bool = False) -> Wire:
    if weights is None:
        return mean(x, axis=axis, keepdims=keepdims)
    return box("weighted_average", x, weights, axis=axis, keepdims=keepdims)


def _without_nan(x: Wire, instead: Any) -> Wire:
    return tensor(x) if is_integer(x) else where(isnan(x), instead, x)


@defined("a; axis dtype out keepdims initial where", traits=Trait.CHOOSES)
def nansum(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return total(_without_nan(x, 0), axis, keepdims)


@defined("a; axis dtype out keepdims initial where", traits=Trait.CHOOSES)
def nanprod(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return emit("prod", _without_nan(x, 1), axis=axis, keepdims=keepdims)


def _nan_extreme(kind: str, sign: int, x: Wire, axis: Axes, keepdims: bool) -> Wire:
    best = emit(kind, _without_nan(x, extreme(dtype_of(x), -sign)), axis=axis, keepdims=keepdims)
    return best if is_integer(x) else where(all_(isnan(x), axis=axis, keepdims=keepdims), math.nan, best)


@defined("a; axis out keepdims initial where", traits=Trait.CHOOSES)
def nanmax(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return _nan_extreme("max", 1, x, axis, keepdims)


@defined("a; axis out keepdims initial where", traits=Trait.CHOOSES)
def nanmin(x: Wire, *, axis: Axes = None, keepdims: bool = False) -> Wire:
    return _nan_extreme("min", -1, x, axis, keepdims)


@defined("a; axis dtype out", traits=Trait.CHOOSES)
def nancumsum(x: Wire, *, axis: int | None = None) -> Wire:
    x, axis = along(x, axis)
    return emit("cumsum", _without_nan(x, 0), axis=axis)


@defined("a; axis dtype out", traits=Trait.CHOOSES)
def nancumprod(x: Wire, *, axis: int | None = None) -> Wire:
    x, axis = along(x, axis)
    return emit("cumprod", _without_nan(x, 1), axis=axis)


def _known_count(x: Wire, axis: Axes, keepdims: bool) -> Wire:
    return cast(total(equals(x, x), axis, keepdims), dtype_of(x))


@defined("a; axis dtype out keepdims where", traits=Trait.CHOOSES)
def nanmean(x: Wire, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Wire:
    x, dtype = _as_floats(x, dtype)
    return cast(total(_without_nan(x, 0), axis, keepdims) / _known_count(x, axis, keepdims), dtype)


@defined(_SPREAD, traits=Trait.CHOOSES)
def nanvar(
    x: Wire, *, axis: Axes = None, dtype: DType | None = None, ddof: float = 0, keepdims: bool = False
) -> Wire:
    if is_integer(x):
        return var(x, axis=axis, dtype=dtype, ddof=ddof, keepdims=keepdims)
    x, dtype = _as_floats(x, dtype)
    centred = where(isnan(x), 0, x - nanmean(x, axis=axis, keepdims=True))
    squares = total(squared_size(centred), axis, keepdims)
    freedom = cast(_known_count(x, axis, keepdims), dtype_of(squares)) - number("ddof", ddof)
    return cast(where(freedom > 0, squares / freedom, math.nan), _of_sizes(dtype))


@defined(_SPREAD, traits=Trait.CHOOSES)
def nanstd(
    x: Wire, *, axis: Axes = None, dtype: DType | None = None, ddof: float = 0, keepdims: bool = False
) -> Wire:
    _, dtype = _as_floats(x, dtype)
    variance = nanvar(x, axis=axis, dtype=working(dtype), ddof=ddof, keepdims=keepdims)
    return cast(root_of_sum(variance), _of_sizes(dtype))


@defined("x; axis keepdims ord", "linalg.vector_norm")
def vector_norm(x: Wire, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Wire:
    x, dtype = _as_floats(x, None)
    if number("ord", ord) == 2:
        size = root_of_sum(total(squared_size(x), axis, keepdims))
    elif ord == math.inf:
        size = greatest(peak(absolute(x), axis, keepdims), 0)
    elif ord == -math.inf:
        size = emit("min", absolute(x), axis=axis, keepdims=keepdims)
    elif ord in (0, 1):
        size = total(absolute(x) if ord else differs(x, 0), axis, keepdims)
    else:
        size = root_of_sum(total(power(absolute(x), ord), axis, keepdims), degree=ord)
    return cast(size, _of_sizes(dtype))


@offered("x; keepdims ord", name="linalg.matrix_norm")
def _matrix_norm(x: Any, *, keepdims: bool = False, ord: float | str = "fro") -> Wire:
    return norm(x, ord, (-2, -1), keepdims)


@defined("x; ord axis keepdims", "linalg.norm")
def norm(x: Wire, *, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Wire:
    if ord is None and not isinstance(axis, tuple):
        return vector_norm(x, axis=axis, keepdims=keepdims)
    shape = ranked(x)
    axes = front_axes(shape, axis)
    if len(axes) not in (1, 2):
        raise Mismatch(f"takes the norm of a vector or a matrix, not of {len(axes)} axes")
    if len(axes) == 1 or ord in (None, "fro"):
        order = ord if len(axes) == 1 and ord is not None else 2
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=order)
    choice("ord", ord, ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf))
    if ord in ("nuc", 2, -2):
        values = emit("svdvals", moved(x, axes, [-2, -1]))
        result = vector_norm(values, axis=-1, ord=1 if ord == "nuc" else math.inf if ord == 2 else -math.inf)
        return reshape(result, [1 if k in axes else n for k, n in enumerate(shape)]) if keepdims else result
    summed, compared = axes if ord in (1, -1) else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(math.inf, number("ord", ord)))
    return result if keepdims else reshape(result, replaced(replaced(shape, max(axes)), min(axes)))
