"""Reading and writing at indices that are tensors."""

from collections.abc import Sequence
from typing import Any

from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import Refusal
from cospan.interop.pytorch.table import rule
from cospan.library.assignment import setitem
from cospan.library.basics import (
    broadcast,
    cast,
    dtype_of,
    equals,
    flattened,
    gather,
    positions,
    replaced,
    reshape,
    shape_of,
    sliced,
    where,
)
from cospan.library.indexing import take_along_axis
from cospan.library.sorting import argsort, searchsorted
from cospan.library.subscripts import getitem
from cospan.types.dims import product, same
from cospan.types.tensors import TensorType, i64


@rule("embedding")
def _embedding(weight: Wire, indices: Wire, padding_idx: int) -> Wire:
    rows = gather(weight, indices, 0)
    if padding_idx == -1:
        return rows
    is_padding = equals(reshape(indices, (*shape_of(indices), 1)), padding_idx)
    return where(is_padding, emit("stop_gradient", rows), rows)


def _bags(indices: Wire, offsets: Wire, padding_idx: int | None) -> Wire:
    """The bag of each index. Padding goes in one beyond the last."""
    bags = searchsorted(offsets, positions(shape_of(indices)[0]), side="right") - 1
    return bags if padding_idx in (None, -1) else where(indices == padding_idx, offsets.shape[0], bags)


@rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: Wire, out: list[TensorType], indices: Wire, offsets: Wire, mode: int,
    per_sample_weights: Wire | None, include_last_offset: bool, scale_grad_by_freq: bool,
    padding_idx: int | None = None,
) -> Any:  # fmt: skip
    """The modes are sum, mean and max. The other results are only for the backward pass, which is ours."""
    if scale_grad_by_freq:
        return NotImplemented
    rows, (count, width) = gather(weight, indices, 0), out[0].shape
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    bags = broadcast(_bags(indices, offsets, padding_idx)[:, None], shape_of(rows))
    type = out[0].with_shape((count + 2, width))
    zeros, reduce = broadcast(cast(0, type.dtype), type.shape), ("sum", "mean", "amax")[mode]
    results = _scatter_reduce(zeros, type, 0, bags, rows, reduce, False)
    unused = [broadcast(cast(0, each.dtype), each.shape) for each in out[1:]]
    return sliced(results, 0, 0, count), *unused


@rule("_embedding_bag_backward")
def _embedding_bag_backward(
    grad: Wire, out: TensorType, indices: Wire, offsets: Wire, mode: int, per_sample_weights: Wire | None,
    padding_idx: int, **_: object,
) -> Wire:  # fmt: skip
    if mode == 2:
        raise Refusal("is the gradient of bags with mode='max', which only from_torch gives")
    bags, grad = _bags(indices, offsets, padding_idx), forward("pad", grad, ((0, 2), (0, 0)))
    rows = gather(grad, bags, 0)
    if mode == 1:
        sizes = emit(
            "scatter",
            broadcast(cast(0, i64), shape_of(grad)[:1]),
            bags,
            forward("ones_like", bags, dtype=i64),
        )
        rows = rows / cast(gather(sizes, bags, 0), out.dtype)[:, None]
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    return emit("scatter", broadcast(cast(0, out.dtype), out.shape), indices, rows)


@rule("_embedding_bag_per_sample_weights_backward")
def _bag_weights_backward(
    grad: Wire, weight: Wire, indices: Wire, offsets: Wire, padding_idx: int, **_: object
) -> Wire:
    rows = gather(forward("pad", grad, ((0, 2), (0, 0))), _bags(indices, offsets, padding_idx), 0)
    return emit("sum", rows * gather(weight, indices, 0), axis=1)


@rule("index_select")
def _index_select(x: Wire, dim: int, index: Wire) -> Wire:
    return gather(x, flattened(index), dim) if shape_of(x) else x


def _key(indices: Sequence[Wire | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index _unsafe_index")
def _index(x: Wire, indices: Sequence[Wire | None]) -> Wire:
    return getitem(x, key=_key(indices))


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(x: Wire, indices: Sequence[Wire | None], values: Wire, accumulate: bool) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(dtype_of(index).is_bool for _, index in given):
        return setitem(x, values, key=_key(indices), mode="add" if accumulate else "set")
    (axis, mask), values = given[0], cast(values, dtype_of(x))
    after = len(shape_of(x)) - axis - len(shape_of(mask))
    leading = shape_of(values)[: max(len(shape_of(values)) - after, 0)]
    if len(given) > 1 or not same(product(leading), 1):
        return NotImplemented
    values = reshape(values, shape_of(values)[len(leading) :])
    return where(reshape(mask, (*shape_of(mask), *[1] * after)), x + values if accumulate else values, x)


def _cut(x: Wire, index: Wire, but: int | None = None) -> Wire:
    """The indices may cover only the first part of each axis."""
    for axis, size in enumerate(shape_of(index)):
        x = x if axis == but else sliced(x, axis, 0, size)
    return x


@rule("gather")
def _gather(x: Wire, dim: int, index: Wire) -> Wire:
    if not shape_of(x) or not shape_of(index):
        return reshape(gather(flattened(x), index, 0), shape_of(index))
    return take_along_axis(_cut(x, index, dim % len(shape_of(x))), index, axis=dim)


def _scattered(x: Wire, dim: int, index: Wire, updates: Any, mode: str) -> Wire:
    shape, updates = shape_of(index), cast(updates, dtype_of(x))
    key = [reshape(positions(n), replaced((1,) * len(shape), axis, n)) for axis, n in enumerate(shape)]
    key[dim] = index
    return setitem(x, _cut(updates, index) if shape_of(updates) else updates, key=tuple(key), mode=mode)


@rule("scatter")
def _scatter(x: Wire, dim: int, index: Wire, src: Any = None, value: Any = None, reduce: Any = None) -> Any:
    if reduce not in (None, "add"):
        return NotImplemented
    return _scattered(x, dim, index, value if src is None else src, reduce or "set")


@rule("scatter_add")
def _scatter_add(x: Wire, dim: int, index: Wire, src: Wire) -> Wire:
    return _scattered(x, dim, index, src, "add")


@rule("scatter_reduce")
def _scatter_reduce(
    x: Wire, out: TensorType, dim: int, index: Wire, src: Wire, reduce: str, include_self: bool
) -> Any:
    if reduce == "prod":
        return NotImplemented
    if reduce in ("amax", "amin"):  # The last write wins, so the updates go in order.
        src = _cut(src, index)
        order = argsort(src if reduce == "amax" else -src if out.dtype.is_float else ~src, axis=dim)
        best = _scattered(
            x, dim, take_along_axis(index, order, axis=dim), take_along_axis(src, order, axis=dim), "set"
        )
        return emit("maximum" if reduce == "amax" else "minimum", x, best) if include_self else best
    counts = _scattered(broadcast(cast(0, out.dtype), out.shape), dim, index, 1, "add")
    sums = _scattered(x if include_self else where(counts > 0, 0, x), dim, index, src, "add")
    if reduce == "sum":
        return sums
    counts = counts + 1 if include_self else where(counts > 0, counts, 1)
    return sums / counts if out.dtype.is_float else sums // counts


@rule("masked_scatter")
def _masked_scatter(x: Wire, out: TensorType, mask: Wire, source: Wire) -> Wire:
    mask = flattened(broadcast(mask, out.shape))
    taken = gather(flattened(source), where(mask, emit("cumsum", mask, axis=0) - 1, 0), 0)
    return reshape(where(mask, taken, flattened(broadcast(x, out.shape))), out.shape)
