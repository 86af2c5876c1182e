"""Changing the resolution of the last axes, as PyTorch does: transposed convolution, interpolation, pools."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from operator import add, lt
from typing import Any

from cospan.frontend.definitions import definition, require
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    agree,
    broadcast,
    cast,
    choice,
    column,
    count,
    dtype_of,
    exact_axes,
    extreme,
    gather,
    greatest,
    in_floats,
    insist,
    last_axes,
    least,
    mean_dtype,
    moved,
    number,
    positions,
    ranked,
    replaced,
    reshape,
    rounded_once,
    shape_of,
    sized,
    sliced,
    total,
    where,
    working,
)
from cospan.library.joining import padded
from cospan.library.signatures import define_for_axes, defined
from cospan.library.windows import Ints, Padding, counts_for, one_for_each
from cospan.types.claims import Condition
from cospan.types.dims import Size, maximum, product, same
from cospan.types.tensors import DType, f32, i64

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_CUBIC = -0.75


def _overlapped(taps: Wire, axis: int, stride: int, dilation: int) -> Wire:
    """Overlap-add: `axis` counts windows that start a stride apart, and the next counts within one."""
    *before, length, kernel = shape_of(taps)[: axis + 2]
    after = shape_of(taps)[axis + 2 :]
    if not isinstance(kernel, int):
        raise Mismatch(f"needs a kernel of known size, not {kernel}", 1)
    if dilation > 1:
        taps = padded(
            reshape(taps, (*before, length, kernel, 1, *after)), axis + 2, (0, dilation - 1), (0, 0)
        )
        taps = reshape(taps, (*before, length, kernel * dilation, *after))
    rounds = math.ceil(kernel * dilation / stride)
    taps = padded(taps, axis + 1, (0, rounds * stride - kernel * dilation), (0, 0))
    parts = (
        padded(sliced(taps, axis + 1, k * stride, stride), axis, (k, rounds - 1 - k), (0, 0))
        for k in range(rounds)
    )
    return reshape(reduce(add, parts), (*before, (length + rounds - 1) * stride, *after))


def _by_overlapping(
    x: Wire, weight: Wire, *, stride: Ints, padding: Padding, extra: Ints, dilation: Ints, groups: int
) -> Wire:
    channels, share, *kernel = ranked(weight)
    batch, lengths = ranked(x)[: -len(kernel) - 1], ranked(x)[-len(kernel) :]
    grouped = (groups,) if groups > 1 else ()
    rows = moved(reshape(weight, (*grouped, channels // groups, share * product(kernel))), [-1], [-2])
    y = rows @ reshape(x, (*batch, *grouped, channels // groups, product(lengths)))
    y, first = reshape(y, (*batch, groups * share, *kernel, *lengths)), len(batch) + 1
    for k, (before, after) in reversed(list(enumerate(padding))):
        axis = first + 2 * k  # Once its taps have moved, k axes of taps are left before the lengths.
        y = _overlapped(moved(y, [first + k], [axis + 1]), axis, stride[k], dilation[k])
        end = (lengths[k] - 1) * stride[k] + (kernel[k] - 1) * dilation[k] + 1 + extra[k] - after
        insist(before + 1, end, f"has nothing left of an axis of {lengths[k]} after its padding")
        y = padded(y, axis, (0, maximum(end - shape_of(y)[axis], 0)), (0, 0))
        y = sliced(y, axis, before, end - before)
    return y


transposed_convolution = definition(name="transposed_convolution")(_by_overlapping)


def _transposed(
    axes: int, x: Wire, weight: Wire, bias: Wire | None, groups: int, options: dict[str, Any]
) -> Wire:
    layout = f"a weight of [in, out/groups, {', '.join(['kd', 'kh', 'kw'][-axes:])}]"
    channels, share, *_ = exact_axes(weight, axes + 2, layout, 1)
    agree(last_axes(x, axes + 1)[0], channels, "a channel axis of")
    cause = f"cannot share {channels} input channels among {groups} groups"
    require(Condition.divides(count("groups", groups, 1), channels), cause, 1)
    strides, dilations = (counts_for(name, options[name], axes) for name in ("stride", "dilation"))
    cuts, extras = (counts_for(name, options[name], axes, 0) for name in ("padding", "output_padding"))
    if any(extra >= max(pair) for extra, *pair in zip(extras, strides, dilations)):
        raise Mismatch("needs an output_padding that is below its stride or its dilation", None)
    # With more output padding, no convolution of the result has the operand's size.
    spread = transposed_convolution if all(map(lt, extras, strides)) else _by_overlapping
    window = partial(
        spread, stride=strides, padding=list(zip(cuts, cuts)), extra=extras, dilation=dilations, groups=groups
    )
    if bias is None:
        return rounded_once(window, x, weight)
    agree(exact_axes(bias, 1, "a bias of [out]", 2)[0], groups * share, "a bias of length", 2)
    return rounded_once(
        lambda x, w, b: window(x, w) + b, x, weight, reshape(bias, (groups * share, *[1] * axes))
    )


def _pooled(x: Wire, sizes: Sequence[Size | None], kind: str) -> Wire:
    """Window `i` of `n` covers the part from `i / n` to `(i + 1) / n` of an axis, rounded outwards."""
    for axis, length, size in zip(range(-len(sizes), 0), last_axes(x, len(sizes)), sizes):
        if size is None or same(sized("output_size", size, 1), length):
            continue
        insist(1, length, "cannot pool an axis that is empty")
        if same(size, 1) or (isinstance(length, int) and isinstance(size, int) and length % size == 0):
            x = emit(kind, reshape(x, replaced(shape_of(x), axis, size, length // size)), axis=axis)
            continue
        starts, stops = column(size) * length // size, ((column(size) + 1) * length + size - 1) // size
        inside, rows = (starts <= positions(length)) & (positions(length) < stops), moved(x, [axis], [-1])
        rows = reshape(rows, (*shape_of(rows)[:-1], 1, length))
        if kind == "mean":
            x = total(where(inside, rows, 0), -1) / cast(reshape(stops - starts, (size,)), dtype_of(x))
        else:
            lowest = extreme(dtype_of(x), -1) if dtype_of(x).is_integral else -math.inf
            x = emit(kind, where(inside, rows, lowest), axis=-1)
        x = moved(x, [-1], [axis])
    return x


def _define(axes: int) -> None:
    def conv_transpose(
        x: Wire,
        weight: Wire,
        bias: Wire | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Wire:
        options = {"stride": stride, "padding": padding, "output_padding": output_padding}
        return _transposed(axes, x, weight, bias, groups, options | {"dilation": dilation})

    def adaptive_avg_pool(x: Wire, *, output_size: Any) -> Wire:
        sizes = one_for_each("output_size", output_size, axes)
        return cast(_pooled(cast(x, working(mean_dtype(x))), sizes, "mean"), mean_dtype(x))

    def adaptive_max_pool(x: Wire, *, output_size: Any) -> Wire:
        return _pooled(x, one_for_each("output_size", output_size, axes), "max")

    signatures: dict[Callable[..., Wire], str] = {
        conv_transpose: "x weight bias?; stride padding output_padding groups dilation",
        adaptive_avg_pool: "x; output_size",
        adaptive_max_pool: "x; output_size",
    }
    define_for_axes(axes, signatures)


for _axes in (1, 2, 3):
    _define(_axes)


def _scaled(length: Size, factor: float) -> Size:
    if not 0 < number("scale_factor", factor) < math.inf:
        raise Mismatch(f"needs a scale_factor above 0, not {factor}", None)
    if isinstance(length, int):
        return math.floor(length * factor)
    ratio = Fraction(factor).limit_denominator(10_000)
    return length * ratio.numerator // ratio.denominator


def _step(length: Size, size: Size, factor: float | None, dtype: DType) -> Wire:
    """How far apart two results are in the input."""
    return cast(length, dtype) / cast(size, dtype) if factor is None else cast(1 / factor, dtype)


def _nearest(x: Wire, axis: int, size: Size, factor: float | None, offset: float) -> Wire:
    shape = shape_of(x)
    if factor is not None and factor == int(factor):
        copies = broadcast(
            reshape(x, replaced(shape, axis, shape[axis], 1)), replaced(shape, axis, shape[axis], int(factor))
        )
        return reshape(copies, replaced(shape, axis, size))
    places = (cast(positions(size), f32) + offset) * _step(shape[axis], size, factor, f32)
    return gather(x, least(cast(places, i64), shape[axis] - 1), axis)


def _blended(x: Wire, axis: int, size: Size, factor: float | None, is_cubic: bool, aligns: bool) -> Wire:
    length, dtype = shape_of(x)[axis], dtype_of(x)
    places = cast(positions(size), dtype)
    if aligns:
        places = places * _step(length - 1, maximum(size - 1, 1), None, dtype)
    else:
        places = (places + 0.5) * _step(length, size, factor, dtype) - 0.5
    places = places if is_cubic else greatest(places, 0)
    below = emit("floor", places)
    t = reshape(places - below, (size, *[1] * (len(shape_of(x)) - axis - 1)))
    weights = {0: 1 - t, 1: t}
    if is_cubic:  # Keys's cubic convolution.
        weights = {k: ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for k, d in ((0, t), (1, 1 - t))}
        weights |= {k: _CUBIC * (((d - 5) * d + 8) * d - 4) for k, d in ((-1, t + 1), (2, 2 - t))}
    near = {k: least(greatest(cast(below, i64) + k, 0), length - 1) for k in weights}
    return reduce(add, (gather(x, near[k], axis) * weight for k, weight in weights.items()))


@defined("x; size scale_factor mode align_corners")
def interpolate(
    x: Wire,
    *,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Wire:
    choice("mode", mode, ("nearest", "nearest-exact", *_RANKS))
    lengths = ranked(x)[2:]
    if not lengths or len(lengths) != _RANKS.get(mode, len(lengths)):
        axes = f"{_RANKS[mode]} more" if mode in _RANKS else "more"
        raise Mismatch(f"needs [batch, channels] and {axes} axes for the mode {mode!r}, but gets {x.type}")
    if (size is None) == (scale_factor is None):
        raise Mismatch("needs either size or scale_factor", None)
    if align_corners is not None and mode not in _RANKS:
        raise Mismatch(f"has no corners to align in the mode {mode!r}", None)
    sizes = one_for_each("size", size, len(lengths))
    factors = one_for_each("scale_factor", scale_factor, len(lengths))

    def formula(x: Wire) -> Wire:
        for axis, (length, size, factor) in enumerate(zip(lengths, sizes, factors), 2):
            size = sized("size", size if factor is None else _scaled(length, factor), 1)
            insist(1, length, "cannot resize an axis that is empty")
            if mode in _RANKS:
                x = _blended(x, axis, size, factor, mode == "bicubic", bool(align_corners))
            else:
                x = _nearest(x, axis, size, factor, 0.5 if mode == "nearest-exact" else 0.0)
        return x

    return in_floats(formula, x) if mode in _RANKS else formula(x)
