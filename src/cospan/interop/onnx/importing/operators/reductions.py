"""Operators that combine or order the elements along axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from cospan.frontend.wire import Wire, emit, emit_many
from cospan.interop.importing.facts import integer, integers, operand_of, size
from cospan.interop.onnx.importing.table import as_box, rule
from cospan.library.basics import (
    Axes,
    cast,
    dtype_of,
    equals,
    exp,
    front_axes,
    in_floats,
    log,
    log1p,
    mean_dtype,
    peak,
    reversed_along,
    shape_of,
    sliced,
    sqrt,
    total,
    where,
    widened,
    working,
)
from cospan.library.joining import padded
from cospan.types.tensors import i64


def _floats(x: Wire) -> Wire:
    return cast(x, working(mean_dtype(x)))


def log_of_shifted_sum(shifted: Wire, axis: Axes, keepdims: bool) -> Wire:
    """`log(sum(exp(shifted)))` where the greatest entry is 0, keeping the terms that 1 would swallow."""
    ones = cast(equals(shifted, 0), dtype_of(shifted))
    return log1p(total(exp(shifted) - ones, axis, keepdims) + (total(ones, axis, keepdims) - 1))


def _log_sum_exp(x: Wire, *, axis: Axes, keepdims: bool) -> Wire:
    def formula(x: Wire) -> Wire:
        top = peak(x, axis, keepdims=True)
        shift = where(abs(top) < math.inf, top, 0)
        rest = log_of_shifted_sum(x - shift, axis, keepdims)
        return rest + emit("max", shift, axis=axis, keepdims=keepdims)

    return as_box("logsumexp", partial(in_floats, formula), x)


@rule("Log")
def _log(x: Wire) -> Wire:
    """The log of a sum of exponentials is a layer that an exporter has opened, and is closed again."""
    summed = operand_of(x, "sum")
    if summed is None or (raised := operand_of(summed[0], "exp")) is None:
        return log(x)
    return _log_sum_exp(raised[0], axis=summed[1]["axis"], keepdims=summed[1]["keepdims"])


_REDUCTIONS: dict[str, Callable[..., Wire]] = {
    "ReduceSum": partial(emit, "sum"),
    "ReduceProd": partial(emit, "prod"),
    "ReduceMax": partial(emit, "max", allow_empty=True),
    "ReduceMin": partial(emit, "min", allow_empty=True),
    "ReduceMean": partial(emit, "mean"),
    "ReduceL1": lambda x, **over: total(abs(x), **over),
    "ReduceL2": lambda x, **over: sqrt(total(emit("square", _floats(x)), **over)),
    "ReduceSumSquare": lambda x, **over: total(emit("square", widened(x)), **over),
    "ReduceLogSum": lambda x, **over: log(total(_floats(x), **over)),
    "ReduceLogSumExp": lambda x, **over: _log_sum_exp(_floats(x), **over),
}


def _reduce(
    formula: Callable[..., Wire], x: Wire, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Wire:
    chosen = () if axes is None else tuple(integers(axes, "its axes"))
    front_axes(shape_of(x), chosen)
    return formula(x, axis=chosen or (() if noop_with_empty_axes else None), keepdims=bool(keepdims))


def _position(kind: str, x: Wire, *, axis: int, keepdims: int, select_last_index: int = 0) -> Wire:
    if not select_last_index:
        return emit(kind, x, axis=axis, keepdims=bool(keepdims))
    last = cast(shape_of(x)[axis] - 1, i64)
    return last - emit(kind, reversed_along(x, axis), axis=axis, keepdims=bool(keepdims))


def _running(kind: str, identity: int, x: Wire, axis: Wire, *, exclusive: int, reverse: int) -> Wire:
    place = integer(axis, "its axis")
    x = reversed_along(x, place) if reverse else x
    if exclusive:
        x = sliced(padded(x, place, (1, 0), (identity, identity)), place, 0, shape_of(x)[place])
    totals = emit(kind, x, axis=place)
    return reversed_along(totals, place) if reverse else totals


for _operator, _formula in _REDUCTIONS.items():
    rule(_operator)(partial(_reduce, _formula))
rule("ArgMax")(partial(_position, "argmax"))
rule("ArgMin")(partial(_position, "argmin"))
rule("CumSum")(partial(_running, "cumsum", 0))
rule("CumProd")(partial(_running, "cumprod", 1))


@rule("TopK", ignores="sorted")
def _top_k(x: Wire, k: Any, *, axis: int, largest: int = 1) -> tuple[Wire, ...]:
    return tuple(emit_many("top_k", x, k=size(k, "its k"), axis=axis, largest=bool(largest)))
