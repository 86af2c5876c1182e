"""Reductions, scans, sorting and products."""

import math
from collections.abc import Sequence
from typing import Any

from cospan.frontend.control import scan
from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit, emit_many
from cospan.interop.pytorch.table import as_dtype_of, rule
from cospan.library import sorting
from cospan.library.basics import (
    back_axis,
    broadcast,
    cast,
    dtype_of,
    flattened,
    gather,
    least,
    moved,
    positions,
    reshape,
    shape_of,
    sliced,
    where,
    working,
)
from cospan.library.indexing import take_along_axis
from cospan.types.dims import Size
from cospan.types.tensors import TensorType, bool_, i64


def _axes(x: Wire, dim: Any) -> Any:
    """No axes mean all of them, and a scalar may be given one."""
    if dim is None or dim == () or not shape_of(x):
        return None
    return dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim


def _reduction(kind: str, casts: bool = True) -> Any:
    def reduced(x: Wire, out: TensorType, dim: Any = None, keepdim: bool = False) -> Wire:
        return emit(kind, cast(x, out.dtype) if casts else x, axis=_axes(x, dim), keepdims=keepdim)

    return reduced


for _kind in ("sum", "prod", "mean", "logsumexp"):
    rule(_kind)(_reduction(_kind))
for _kind in ("max", "min"):
    rule(f"a{_kind} {_kind}.default")(_reduction(_kind))
    rule(f"arg{_kind}")(_reduction(f"arg{_kind}", casts=False))


def _truth(kind: str) -> Any:
    def reduced(x: Wire, dim: Any = None, keepdim: bool = False) -> Wire:
        return x != 0 if dim == () else emit(kind, cast(x, bool_), axis=_axes(x, dim), keepdims=keepdim)

    return reduced


def _extreme(kind: str) -> Any:
    def found(x: Wire, dim: int, keepdim: bool) -> tuple[Wire, Wire]:
        """The value is read at the index, which then gets all of the gradient."""
        if not shape_of(x):
            return x, cast(0, "int64")
        index = emit(f"arg{kind}", x, axis=dim, keepdims=True)
        pair = take_along_axis(x, index, axis=dim), index
        return pair if keepdim else (emit("squeeze", pair[0], axis=dim), emit("squeeze", index, axis=dim))

    return found


def _along(kind: str) -> Any:
    def scanned(x: Wire, out: TensorType, dim: int, half_to_float: bool = False) -> Any:
        return emit(kind, cast(x, out.dtype), axis=dim) if shape_of(x) else NotImplemented

    return scanned


def _spread(kind: str) -> Any:
    def spread(
        x: Wire, dim: Any = None, keepdim: bool = False, correction: Any = None, unbiased: bool = True
    ) -> Wire:
        ddof = int(unbiased) if correction is None else correction
        return emit(kind, x, axis=_axes(x, dim), keepdims=keepdim, ddof=ddof)

    return spread


for _kind in ("any", "all"):
    rule(_kind)(_truth(_kind))
for _kind in ("max", "min"):
    rule(f"{_kind}.dim")(_extreme(_kind))
for _kind in ("cumsum", "cumprod", "softmax", "log_softmax"):
    rule(f"{_kind} _{_kind}")(_along(_kind))
for _kind in ("var", "std"):
    rule(_kind)(_spread(_kind))


@rule("var_mean")
def _var_mean(
    x: Wire, dim: Any = None, keepdim: bool = False, correction: Any = None, unbiased: bool = True
) -> tuple[Wire, Wire]:
    mean = emit("mean", x, axis=_axes(x, dim), keepdims=keepdim)
    return _spread("var")(x, dim, keepdim, correction, unbiased), mean


@rule("histc")
def _histc(x: Wire, bins: int, min: float, max: float) -> Any:
    if min == max:  # The range is then that of the values.
        return NotImplemented
    x = flattened(x)
    inside = (x >= min) & (x <= max)
    place = cast(where(inside, least((x - min) * bins / (max - min), bins - 1), 0), i64)
    return emit("scatter", broadcast(cast(0, i64), (bins,)), place, cast(inside, i64))


@rule("isin.Tensor_Tensor")
def _isin(x: Wire, test_elements: Wire, assume_unique: bool, invert: bool) -> Wire:
    found = emit("any", reshape(x, (*shape_of(x), 1)) == flattened(test_elements), axis=-1)
    return ~found if invert else found


@rule("searchsorted.Tensor")
def _searchsorted(edges: Wire, self: Wire, out_int32: bool, right: bool, side: str | None) -> Any:
    side = side or ("right" if right else "left")
    if len(shape_of(edges)) == 1:
        return sorting.searchsorted(edges, self, side=side)
    is_before = emit("less" if side == "right" else "less_equal", self[..., None], edges[..., None, :])
    return emit("sum", ~is_before, axis=-1)


@rule("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_mm(x: Wire, offs: Wire | None, mat2: Any = None, weight: Any = None) -> Any:
    """The rows up to each offset meet one matrix. A loop over the rows keeps to the matrix of each."""
    matrices = weight if mat2 is None else mat2
    if offs is None or (len(shape_of(x)), len(shape_of(matrices))) != (2, 3):
        return NotImplemented
    groups, last = sorting.searchsorted(offs, positions(shape_of(x)[0]), side="right"), shape_of(offs)[0] - 1

    def step(_: Any, given: tuple[Wire, Wire]) -> tuple[Any, Wire]:
        row, group = given
        return (), where(group > last, 0, row @ gather(matrices, least(group, last), 0))

    return scan(step, (), (x, groups))[1]


@rule("linalg_vector_norm")
def _vector_norm(x: Wire, out: TensorType, ord: float, dim: Any, keepdim: bool) -> Wire:
    return emit("vector_norm", cast(x, out.dtype), axis=_axes(x, dim), keepdims=keepdim, ord=ord)


@rule("cdist _cdist_forward")
def _cdist(x1: Wire, x2: Wire, p: float, compute_mode: Any) -> Wire:
    return emit(
        "vector_norm", emit("expand_dims", x1, axis=-2) - emit("expand_dims", x2, axis=-3), axis=-1, ord=p
    )


@rule("sort")
def _sort(x: Wire, dim: int, descending: bool, stable: Any = None) -> tuple[Wire, Wire]:
    order = sorting.argsort(x, axis=dim, descending=descending)
    return take_along_axis(x, order, axis=dim), order


@rule("kthvalue")
def _kthvalue(x: Wire, k: Size, dim: int, keepdim: bool, spreads_nan: bool = False) -> tuple[Wire, ...]:
    if not shape_of(x):
        return x, cast(0, i64)
    index = sliced(sorting.argsort(x, axis=dim), back_axis(x, dim), k - 1, 1)
    if spreads_nan:
        is_nan = emit("isnan", x)
        first = emit("argmax", is_nan, axis=dim, keepdims=True)
        index = where(emit("any", is_nan, axis=dim, keepdims=True), first, index)
    pair = take_along_axis(x, index, axis=dim), index
    return pair if keepdim else tuple(emit("squeeze", each, axis=dim) for each in pair)


@rule("median.dim")
def _median(x: Wire, dim: int, keepdim: bool) -> tuple[Wire, ...]:
    """The lower of the two in the middle."""
    return _kthvalue(x, ((shape_of(x) or (1,))[dim] + 1) // 2, dim, keepdim, True)


rule("median.default")(lambda x: _median(flattened(x), 0, False)[0])


def _running(kind: str) -> None:
    @rule(f"cum{kind}")
    def extremes(x: Wire, dim: int) -> tuple[Wire, Wire]:
        """Each index is that of the last entry to have reached the extreme so far."""
        if not shape_of(x):
            return x, cast(0, i64)
        rows = moved(x, (dim,), (-1,))
        reaches = (rows == forward(f"{kind}imum.accumulate", rows, axis=-1)) | emit("isnan", rows)
        index = forward("maximum.accumulate", where(reaches, positions(shape_of(rows)[-1]), 0), axis=-1)
        return take_along_axis(x, index := moved(index, (-1,), (dim,)), axis=dim), index


_running("max")
_running("min")


@rule("logcumsumexp")
def _logcumsumexp(x: Wire, dim: int) -> Wire:
    if not shape_of(x):
        return x
    rows = moved(cast(x, working(dtype_of(x))), (dim,), (0,))
    start = broadcast(cast(-math.inf, dtype_of(rows)), shape_of(rows)[1:])
    return moved(scan(lambda total, row: (emit("logaddexp", total, row),) * 2, start, rows)[1], (0,), (dim,))


@rule("topk")
def _topk(x: Wire, k: Any, dim: int, largest: bool, sorted: bool) -> list[Wire]:
    return emit_many("top_k", x, k=k, axis=dim, largest=largest)


@rule("matmul mm bmm mv dot")
def _matmul(x: Wire, other: Any = None, mat2: Any = None, vec: Any = None, tensor: Any = None) -> Wire:
    right: Wire = next(each for each in (other, mat2, vec, tensor) if each is not None)
    return x @ right


@rule("addmm baddbmm")
def _addmm(
    x: Wire, out: TensorType, beta: Any, alpha: Any,
    mat1: Any = None, mat2: Any = None, batch1: Any = None, batch2: Any = None,
) -> Wire:  # fmt: skip
    product: Wire = batch1 @ batch2 if mat1 is None else mat1 @ mat2
    product = product if alpha == 1 else product * as_dtype_of(alpha, out.dtype)
    if beta == 0:  # Then `x` may hold anything, even NaN.
        return broadcast(product, out.shape)
    return product + (x if beta == 1 else x * as_dtype_of(beta, out.dtype))


@rule("einsum")
def _einsum(equation: str, tensors: tuple[Wire, ...], path: Any) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if arrow and "..." in inputs and "..." not in output:  # torch sums over these axes, and NumPy refuses.
        return NotImplemented
    if len(tensors) == 1:  # Its result may be a view.
        return NotImplemented
    return emit("einsum", *tensors, subscripts=inputs + arrow + output)


@rule("bilinear")
def _bilinear(x: Wire, input2: Wire, weight: Wire, bias: Wire | None) -> Wire:
    y = emit("einsum", x, weight, input2, subscripts="...i,oij,...j->...o")
    return y if bias is None else y + bias


@rule("_trilinear")
def _trilinear(
    i1: Wire, i2: Wire, i3: Wire, expand1: Sequence[int], expand2: Sequence[int], expand3: Sequence[int],
    sumdim: Sequence[int],
) -> Wire:  # fmt: skip
    """What `bilinear` and its gradients are under `torch.compile`. Each list names the axes left out."""
    letters = "abcdefgh"[: len(shape_of(i1)) + len(expand1)]
    *inputs, output = (
        "".join(letter for axis, letter in enumerate(letters) if axis not in lacking)
        for lacking in (expand1, expand2, expand3, sumdim)
    )
    return emit("einsum", i1, i2, i3, subscripts=f"{','.join(inputs)}->{output}")
