"""`np.add.reduce`, `np.multiply.accumulate`, `np.subtract.outer` and their like."""

from typing import Any

import numpy as np

from cospan.frontend.definitions import definition
from cospan.frontend.dispatch import FUNCTIONS
from cospan.frontend.wire import Wire, emit
from cospan.library.basics import (
    back_axis,
    choice,
    dtype_of,
    gather,
    greatest,
    insist,
    positions,
    ranked,
    reshape,
    shape_of,
    tensor,
)
from cospan.library.signatures import box, offered
from cospan.types.dims import bounds

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "fmax": "nanmax",
    "fmin": "nanmin",
    "logical_and": "all",
    "logical_or": "any",
    "logaddexp": "logsumexp",
}
_IDEMPOTENT = ("maximum", "minimum", "fmax", "fmin", "logical_and", "logical_or", "bitwise_and", "bitwise_or")
_LONGEST_UNBOUNDED = 2**32


@definition
def accumulate(x: Wire, *, ufunc: str, axis: int = 0) -> Wire:
    choice("ufunc", ufunc, _IDEMPOTENT)
    if ufunc in ("maximum", "minimum") and not dtype_of(x).is_complex:
        return running_extreme(x, ufunc=ufunc, axis=back_axis(x, axis) + len(ranked(x)))
    return _by_doubling(x, ufunc, axis)


@definition
def running_extreme(x: Wire, *, ufunc: str, axis: int) -> Wire:
    """Native code keeps this closed, and takes one pass."""
    return _by_doubling(x, ufunc, axis)


def _by_doubling(x: Wire, ufunc: str, axis: int) -> Wire:
    """A running maximum or the like, by doubling how far back each entry has looked."""
    axis = back_axis(x, axis)
    length = shape_of(x)[axis]
    longest = bounds(length)[1]
    if longest is None:
        insist(length, longest := _LONGEST_UNBOUNDED, "")
    x = emit(ufunc, x, x)
    for doubling in range(max(longest - 1, 0).bit_length()):
        x = emit(ufunc, gather(x, greatest(positions(length) - 2**doubling, 0), axis), x)
    return x


@definition
def outer_left(a: Wire, b: Wire) -> Wire:
    """`a` with an axis of 1 for each axis of `b`."""
    return reshape(tensor(a), (*shape_of(a), *[1] * len(ranked(b))))


def _offer_reduce(ufunc: str, function: str) -> None:
    @offered("array; axis dtype out keepdims initial where", name=f"{ufunc}.reduce")
    def reduce(
        x: Any,
        *,
        axis: Any = 0,
        dtype: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        extras = {"dtype": dtype, "initial": initial, "where": None if where is True else where}
        given = {name: value for name, value in extras.items() if value is not None}
        return FUNCTIONS[function](x, axis=axis, keepdims=keepdims, **given)


def _offer_running_total(ufunc: str, function: str) -> None:
    @offered("array; axis dtype out", name=f"{ufunc}.accumulate")
    def running(x: Any, *, axis: int = 0, dtype: Any = None) -> Any:
        return FUNCTIONS[function](x, axis=axis, dtype=dtype)


def _offer_running_extreme(ufunc: str) -> None:
    @offered("array; axis dtype out", name=f"{ufunc}.accumulate")
    def running(x: Any, *, axis: int = 0) -> Wire:
        return box("accumulate", x, ufunc=ufunc, axis=axis)


def _offer_outer(ufunc: str) -> None:
    @offered("A B; out where dtype", name=f"{ufunc}.outer")
    def outer(a: Any, b: Any) -> Any:
        return FUNCTIONS[ufunc](outer_left(a, b), emit("copy", b))


for _ufunc, _function in _REDUCTIONS.items():
    _offer_reduce(_ufunc, _function)
_offer_running_total("add", "cumsum")
_offer_running_total("multiply", "cumprod")
for _ufunc in _IDEMPOTENT:
    _offer_running_extreme(_ufunc)
for _ufunc in list(FUNCTIONS):
    _own = vars(np).get(_ufunc)
    if isinstance(_own, np.ufunc) and (_own.__name__, _own.nin, _own.signature) == (_ufunc, 2, None):
        _offer_outer(_ufunc)
