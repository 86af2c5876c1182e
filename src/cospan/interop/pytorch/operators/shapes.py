"""Views, copies, joining and new tensors."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import Refusal
from cospan.interop.pytorch.table import as_dtype_of, rule
from cospan.library.basics import (
    broadcast,
    cast,
    concatenate,
    dtype_of,
    flattened,
    gather,
    moved,
    permuted,
    positions,
    replaced,
    reshape,
    shape_of,
    sliced,
)
from cospan.library.joining import padded
from cospan.library.slices import counts_from_end
from cospan.types.dims import Size, maximum, minimum, same
from cospan.types.tensors import TensorType, f64, i64


def _reshaped_back(whole: Wire, value: Wire, **_: Any) -> Wire:
    return reshape(value, shape_of(whole))


@rule("alias contiguous to type_as lift_fresh resolve_conj resolve_neg positive", view=_reshaped_back)
@rule("clone _to_copy lift_fresh_copy alias_copy")
def _same(x: Wire, **_: Any) -> Wire:
    return x


@rule("detach", view=_reshaped_back)
def _detach(x: Wire) -> Wire:
    return emit("stop_gradient", x) if dtype_of(x).is_float else x


@rule(
    "view view_as reshape reshape_as _reshape_alias flatten unflatten squeeze unsqueeze", view=_reshaped_back
)
@rule("_unsafe_view view_copy")
def _reshape(x: Wire, out: TensorType, **_: Any) -> Wire:
    return reshape(x, out.shape)


@rule("view.dtype", view=True)
def _bitcast(x: Wire, out: TensorType) -> Wire:
    if dtype_of(x).bits != out.dtype.bits:
        raise Refusal(f"views {dtype_of(x)} as {out.dtype}, which has another width")
    return emit("bitcast", x, dtype=out.dtype)


@rule("expand expand_as broadcast_to", view=True)
def _expand(x: Wire, out: TensorType, **_: Any) -> Wire:
    return broadcast(x, out.shape)


def _permuted_back(whole: Wire, value: Wire, dims: Sequence[int]) -> Wire:
    return moved(value, range(len(dims)), [axis % len(dims) for axis in dims])


@rule("permute", view=_permuted_back)
def _permute(x: Wire, dims: Sequence[int]) -> Wire:
    return permuted(x, [axis % len(dims) for axis in dims])


def _transposed_back(whole: Wire, value: Wire, **axes: int) -> Wire:
    return _transpose(value, **axes)


@rule("transpose t", view=_transposed_back)
def _transpose(x: Wire, dim0: int = 0, dim1: int = -1) -> Wire:
    order = list(range(len(shape_of(x))))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return permuted(x, order)


def _start(start: Size | None, length: Size) -> Size:
    if start is None:
        return 0
    return maximum(start + length, 0) if counts_from_end(start) else minimum(start, length)


def _write_slice(whole: Wire, value: Wire, dim: int, start: Size | None, step: int = 1, **_: Any) -> Wire:
    first = _start(start, shape_of(whole)[dim])
    if step == 1:
        return emit("update_slice", whole, value, first, axis=dim)
    return emit("scatter", whole, positions(shape_of(value)[dim]) * step + first, value, axis=dim, mode="set")


@rule("slice narrow.default", view=_write_slice)
def _slice(x: Wire, out: TensorType, dim: int, start: Size | None, step: int = 1, **_: Any) -> Wire:
    return sliced(x, dim, _start(start, shape_of(x)[dim]), out.shape[dim], step)


@rule("slice_scatter")
def _slice_scatter(x: Wire, src: Wire, dim: int, start: Size | None, end: Any, step: int) -> Wire:
    return _write_slice(x, cast(src, dtype_of(x)), dim, start, step)


def _write_row(whole: Wire, value: Wire, dim: int, index: Size, **_: Any) -> Wire:
    return _write_slice(whole, reshape(value, replaced(shape_of(whole), dim, 1)), dim, index)


@rule("select", view=_write_row)
def _select(x: Wire, out: TensorType, dim: int, index: Size | Wire) -> Wire:
    if isinstance(index, Wire):
        return gather(x, index, dim)
    start = index + shape_of(x)[dim] if counts_from_end(index) else index
    return reshape(sliced(x, dim, start, 1), out.shape)


@rule("select_scatter")
def _select_scatter(x: Wire, src: Wire, dim: int, index: Size) -> Wire:
    return _write_row(x, cast(src, dtype_of(x)), dim, index)


@rule("split split_with_sizes chunk", view=True)
@rule("unsafe_split unsafe_split_with_sizes unsafe_chunk")
def _split(x: Wire, out: list[TensorType], dim: int, **_: Any) -> list[Wire]:
    lengths = [each.shape[dim] for each in out]
    return [sliced(x, dim, start, length) for start, length in zip(accumulate([0, *lengths]), lengths)]


@rule("unbind", view=True)
def _unbind(x: Wire, out: list[TensorType], dim: int) -> list[Wire]:
    return [_select(x, each, dim, index) for index, each in enumerate(out)]


@rule("diagonal", view=True)
def _diagonal(x: Wire, offset: int, dim1: int, dim2: int) -> Wire:
    return emit("diagonal", x, offset=offset, axis1=dim1, axis2=dim2)


@rule("unfold", view=True)
def _unfold(x: Wire, out: TensorType, dimension: int, size: int, step: int) -> Wire:
    axis = dimension % len(shape_of(x))
    places = reshape(positions(out.shape[axis]) * step, (out.shape[axis], 1)) + positions(size)
    return moved(gather(x, places, axis), [axis + 1], [-1])


@rule("as_strided", view=True)
def _as_strided(
    x: Wire, context: Any, given: dict[str, Any], size: Any, stride: Any, storage_offset: Size | None
) -> Wire:
    """Strides count in memory, so the axes are first put in the order that they have there."""
    fake = given["self"]
    order = context.sizes.memory_order(fake)
    if order is None:
        raise Refusal("reads the memory of a tensor that has gaps in it")
    places = cast(
        0 if storage_offset is None else storage_offset - context.operand(fake.storage_offset()), i64
    )
    for axis, (length, step) in enumerate(zip(size, stride)):
        places = places + reshape(positions(length) * step, replaced((1,) * len(size), axis, length))
    return gather(flattened(permuted(x, order)), places, 0)


@rule("copy")
def _copy(x: Wire, out: TensorType, src: Any) -> Wire:
    return broadcast(cast(src, out.dtype), out.shape)


@rule("cat concat concatenate")
def _cat(tensors: Sequence[Wire], out: TensorType, dim: int) -> Wire:
    """An empty vector may stand beside tensors of any shape."""
    parts = [cast(x, out.dtype) for x in tensors if not same(shape_of(x), (0,))]
    return concatenate(parts, dim) if parts else tensors[0]


@rule("stack")
def _stack(tensors: Sequence[Wire], out: TensorType, dim: int) -> Wire:
    return emit("stack", *(cast(x, out.dtype) for x in tensors), axis=dim)


@rule("repeat")
def _repeat(x: Wire, out: TensorType, repeats: Sequence[Size]) -> Wire:
    shape = (*[1] * (len(repeats) - len(shape_of(x))), *shape_of(x))
    spaced = reshape(x, [size for length in shape for size in (1, length)])
    return reshape(broadcast(spaced, [size for pair in zip(repeats, shape) for size in pair]), out.shape)


@rule("flip")
def _flip(x: Wire, dims: Sequence[int]) -> Wire:
    return emit("flip", x, axis=dims) if shape_of(x) else x


@rule("roll")
def _roll(x: Wire, shifts: Any, dims: Any) -> Wire:
    return emit("roll", x, shift=shifts, axis=dims or None)


@rule("tril")
def _tril(x: Wire, diagonal: Size) -> Wire:
    return emit("tril", x, k=diagonal)


@rule("triu")
def _triu(x: Wire, diagonal: Size) -> Wire:
    return emit("triu", x, k=diagonal)


@rule("constant_pad_nd pad")
def _pad(x: Wire, out: TensorType, pad: Sequence[Size], value: Any, mode: str = "constant") -> Any:
    """Widths start at the last axis, and a negative one cuts."""
    pairs = list(zip(pad[::2], pad[1::2]))
    if mode != "constant":
        if any(isinstance(width, int) and width < 0 for width in pad):
            return NotImplemented
        widths = [*[(0, 0)] * (len(shape_of(x)) - len(pairs)), *pairs[::-1]]
        return emit(
            "pad", x, pad_width=widths, mode={"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        )
    fill = as_dtype_of(value or 0, out.dtype)
    for axis, (before, after) in enumerate(pairs, 1):
        x = padded(x, -axis, (maximum(before, 0), maximum(after, 0)), (fill, fill))
        x = sliced(x, -axis, maximum(-before, 0), out.shape[-axis])
    return x


def _filled(value: Any, out: TensorType) -> Wire:
    return broadcast(cast(value, out.dtype), out.shape)


@rule("full full_like new_full fill")
def _full(_: Any, out: TensorType, fill_value: Any = None, value: Any = None, **__: Any) -> Wire:
    return _filled(value if fill_value is None else fill_value, out)


@rule("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided")
@rule("empty_permuted")
def _zeros(_: Any, out: TensorType, **__: Any) -> Wire:
    return _filled(0, out)


@rule("ones ones_like new_ones")
def _ones(_: Any, out: TensorType, **__: Any) -> Wire:
    return _filled(1, out)


rule("scalar_tensor")(_filled)


@rule("arange")
def _arange(first: Any, out: TensorType, end: Any = None, step: Any = 1) -> Wire:
    counted = cast(positions(out.shape[0]), f64 if out.dtype.is_float else i64)
    counted = counted if same(step, 1) else counted * step
    return counted if end is None or same(first, 0) else counted + first
