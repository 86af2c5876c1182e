"""NumPy's functions that write into their first argument, as assignments."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cospan.frontend import control
from cospan.frontend.definitions import definition
from cospan.frontend.dispatch import FUNCTIONS, call
from cospan.frontend.wire import Wire, emit, lift
from cospan.library.basics import (
    broadcast,
    cast,
    dtype_of,
    flattened,
    gather,
    positions,
    ranked,
    reshape,
    tensor,
)
from cospan.library.signatures import Function, offer
from cospan.library.subscripts import encoded, indexed
from cospan.support.errors import TraceError
from cospan.types.dims import product


class _Writing(Function[None]):
    """Its body does the writing, through the wire's own assignment."""

    def as_numpy(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self(*args, **options)


def _writing(signature: str, name: str = "") -> Callable[[Callable[..., None]], None]:
    def register(run: Callable[..., None]) -> None:
        offer(_Writing(name or run.__name__, signature, run, run.__kwdefaults__ or {}))

    return register


def _cycled(values: Any, places: Any) -> Wire:
    flat = call("ravel", call("asarray", lift(values)))
    taken: Wire = flat[places % flat.size]
    return taken


@_writing("a val; wrap")
def fill_diagonal(a: Wire, val: Any, *, wrap: bool = False) -> None:
    if a.ndim < 2 or wrap:
        raise TraceError("fill_diagonal needs at least two axes, and does not support wrap=True")
    along = call("arange", emit("minimum", *a.shape[:2]))
    a[(along,) * a.ndim] = _cycled(val, along) if lift(val).ndim else val


@_writing("dst src; casting where")
def copyto(dst: Wire, src: Any, *, casting: str = "same_kind", where: Any = True) -> None:
    values = emit("cast" if casting == "unsafe" else "cast_same_kind", src, dtype=dst.dtype)
    dst[...] = values if where is True else emit("where", where, values, dst)


@_writing("a mask values")
def putmask(a: Wire, mask: Any, values: Any) -> None:
    chosen = _cycled(values, call("arange", a.size)).reshape(a.shape).astype(a.dtype)
    a[...] = emit("where", call("reshape", lift(mask), a.shape).astype(np.bool_), chosen, a)


@_writing("arr mask vals")
def place(a: Wire, mask: Any, values: Any) -> None:
    chosen = call("reshape", lift(mask), a.shape).astype(np.bool_)
    ranks = call("cumsum", chosen).reshape(a.shape) - 1
    a[...] = emit("where", chosen, _cycled(values, ranks).astype(a.dtype), a)


@_writing("a ind v; mode")
def put(a: Wire, ind: Any, v: Any) -> None:
    places = call("ravel", call("asarray", lift(ind)))
    a.flat[places] = _cycled(v, call("arange", places.size))


@_writing("arr indices values; axis")
def put_along_axis(a: Wire, indices: Any, values: Any, *, axis: int | None = -1) -> None:
    if axis is None:
        a.flat[indices] = values
        return
    key = list(call("meshgrid", *(call("arange", size) for size in a.shape), indexing="ij", sparse=True))
    key[axis] = indices
    a[tuple(key)] = values


@definition
def applied_at(x: Wire, *operands: Wire, ufunc: str, key: tuple[Any, ...], count: int) -> Wire:
    """`ufunc.at`, with `count` operands before the indices: an element at a time, since they may repeat."""
    x, shape = tensor(x), ranked(x)
    places = indexed(reshape(positions(product(shape)), shape), *operands[count:], key=key)
    rows = [flattened(broadcast(each, ranked(places))) for each in (places, *operands[:count])]

    def step(flat: Wire, row: list[Wire]) -> tuple[Wire, None]:
        value = cast(FUNCTIONS[ufunc](gather(flat, row[0], 0), *row[1:]), dtype_of(x))
        return emit("scatter", flat, row[0], value, mode="set"), None

    return reshape(control.scan(step, flattened(x), rows)[0], shape)


def _offer_at(ufunc: np.ufunc) -> None:
    @_writing("a indices b?", f"{ufunc.__name__}.at")
    def at(a: Wire, key: Any, *others: Any) -> None:
        entries, indices = encoded(key)
        a[...] = applied_at(a, *others, *indices, ufunc=ufunc.__name__, key=entries, count=len(others))


for _name in list(FUNCTIONS):
    _own = vars(np).get(_name)
    if isinstance(_own, np.ufunc) and (_own.__name__, _own.nout, _own.signature) == (_name, 1, None):
        _offer_at(_own)
