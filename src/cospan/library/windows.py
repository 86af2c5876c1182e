"""Convolution and pooling, in PyTorch's layouts: sliding windows, then one product or one reduction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cospan.frontend.definitions import definition, require
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    Axes,
    agree,
    as_tuple,
    back_axis,
    broadcast,
    cast,
    choice,
    column,
    concatenate,
    conjugated,
    count,
    dtype_of,
    exact_axes,
    extreme,
    flattened,
    gather,
    insist,
    last_axes,
    mean_dtype,
    moved,
    positions,
    ranked,
    reshape,
    reversed_along,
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
from cospan.types.claims import Condition, decide_at_most
from cospan.types.dims import Size, is_ragged, maximum, minimum, product

_MOST_SLICES = 16
"""A longer window is gathered. A shorter one is copied slice by slice, which is quicker."""

Ints = Sequence[int]
Padding = list[tuple[Size, Size]]


def one_for_each(name: str, value: Any, axes: int) -> list[Any]:
    values = as_tuple(value)
    if len(values) not in (1, axes):
        raise Mismatch(f"needs one {name}, or one for each of {axes} axes, not {value}", None)
    return list(values * axes)[:axes]


def counts_for(name: str, value: Any, axes: int, at_least: int = 1) -> list[int]:
    return [count(name, each, at_least) for each in one_for_each(name, value, axes)]


def _padding(
    padding: Any, kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> Padding:
    if isinstance(padding, str):
        choice("padding", padding, ("valid", "same"))
        if padding == "same" and max(strides) > 1:
            raise Mismatch(
                "does not support padding='same' with a stride: give (before, after) for each axis", None
            )
        spans = [(size - 1) * step if padding == "same" else 0 for size, step in zip(kernel, dilations)]
        return [(span // 2, span - span // 2) for span in spans]
    ends = [one_for_each("padding", each, 2) for each in one_for_each("padding", padding, len(kernel))]
    return [(sized("padding", before), sized("padding", after)) for before, after in ends]


def _windows_along(x: Wire, axis: int, place: int, kernel: Size, stride: int, dilation: int) -> Wire:
    """`axis` comes to count windows, and a new axis at `place` counts within one. Both are from the end."""
    length, span = shape_of(x)[axis], (kernel - 1) * dilation + 1
    # A ragged batch may hold rows that are just too short for a window: they come out empty.
    insist(
        span - is_ragged(length), length, f"has a window of {span} for an axis of {length}, padding included"
    )
    windows = length - span + 1 if stride == 1 else (length - span) // stride + 1
    if not isinstance(kernel, int) or not 0 < kernel <= _MOST_SLICES:
        return moved(
            gather(x, column(kernel) * dilation + positions(windows) * stride, axis), [axis - 1], [place]
        )
    parts = [sliced(x, axis, tap * dilation, windows, stride) for tap in range(kernel)]
    shape = shape_of(parts[0])
    return concatenate(
        [reshape(part, (*shape[: place + 1], 1, *shape[place + 1 :])) for part in parts], place
    )


def sliding_patches(
    x: Wire,
    kernel: Sequence[Size],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    fill: Any,
) -> Wire:
    """`[..., *spatial]` as `[..., *kernel, *windows]`."""
    axes = range(-len(kernel), 0)
    for axis, widths in zip(axes, padding):
        x = padded(x, axis, widths, (fill, fill))
    for axis, size, stride, dilation in zip(axes, kernel, strides, dilations):
        x = _windows_along(x, axis, -len(kernel) - 1, size, stride, dilation)
    return x


# These two have an item of each attribute for each spatial axis. Native code keeps them closed.


@definition
def convolution(
    x: Wire, weight: Wire, *, stride: Ints, padding: Padding, dilation: Ints, groups: int
) -> Wire:
    filters, share, *kernel = shape_of(weight)
    patches = sliding_patches(x, kernel, stride, padding, dilation, 0)
    batch, windows = shape_of(x)[: -len(kernel) - 1], shape_of(patches)[-len(kernel) :]
    grouped, depth = (groups,) if groups > 1 else (), share * product(kernel)
    columns = reshape(patches, (*batch, *grouped, depth, product(windows)))
    rows = reshape(weight, (*grouped, filters // groups, depth))
    return reshape(rows @ columns, (*batch, filters, *windows))


@definition
def pooling(x: Wire, *, reduce: str, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints) -> Wire:
    lowest = extreme(dtype_of(x), -1) if dtype_of(x).is_integral else -float("inf")
    choice("reduce", reduce, ("max", "sum"))
    patches = sliding_patches(x, kernel, stride, padding, dilation, lowest if reduce == "max" else 0)
    return emit(reduce, patches, axis=tuple(range(-2 * len(kernel), -len(kernel))))


def _convolved(
    axes: int, x: Wire, weight: Wire, bias: Wire | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Wire:
    layout = f"a weight of [out, in/groups, {', '.join(['kd', 'kh', 'kw'][-axes:])}]"
    filters, share, *kernel = exact_axes(weight, axes + 2, layout, 1)
    agree(last_axes(x, axes + 1)[0], share * count("groups", groups, 1), "a channel axis of")
    require(
        Condition.divides(groups, filters), f"cannot share {filters} output channels among {groups} groups", 1
    )
    for size in kernel:
        insist(1, size, "needs a kernel that is not empty", 1)
    strides, dilations = counts_for("stride", stride, axes), counts_for("dilation", dilation, axes)
    widths = _padding(padding, kernel, strides, dilations)
    window = partial(convolution, stride=strides, padding=widths, dilation=dilations, groups=groups)
    if bias is None:
        return rounded_once(window, x, weight)
    agree(exact_axes(bias, 1, "a bias of [out]", 2)[0], filters, "a bias of length", 2)
    return rounded_once(lambda x, w, b: window(x, w) + b, x, weight, reshape(bias, (filters, *[1] * axes)))


def _pooled(
    reduce: str,
    axes: int,
    x: Wire,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    fill: int | None = None,
) -> Wire:
    """A `fill` is for the padding, but not for what a last window overhangs."""
    last_axes(x, axes)
    kernel, dilations = counts_for("kernel_size", kernel_size, axes), counts_for("dilation", dilation, axes)
    strides = kernel if stride is None else counts_for("stride", stride, axes)
    widths = _padding(padding, kernel, strides, dilations)
    for ends, size, step in zip(widths, kernel, dilations):
        for width in ends:
            insist(
                width,
                (size - 1) * step,
                f"cannot pad by {width}: a window would hold nothing but padding",
                None,
            )
    reach: Padding = []
    for axis, ends, size, step, gap in zip(range(-axes, 0), widths, kernel, strides, dilations):
        span, length = (size - 1) * gap + 1, shape_of(x)[axis] + ends[0]
        overhang: Size = 0
        if ceil_mode:  # The last window may overhang, but starts before the padding at the end does.
            last = minimum((length + ends[1] - span + step - 1) // step, (length - 1) // step)
            overhang = maximum(last * step + span - length - ends[1], 0)
        if fill is not None:
            x, ends = padded(x, axis, ends, (fill, fill)), (0, 0)
        reach.append((ends[0], ends[1] + overhang))
    return pooling(x, reduce=reduce, kernel=kernel, stride=strides, padding=reach, dilation=dilations)


def _define(axes: int) -> None:
    def conv(
        x: Wire,
        weight: Wire,
        bias: Wire | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Wire:
        return _convolved(axes, x, weight, bias, stride, padding, dilation, groups)

    def max_pool(
        x: Wire,
        *,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Wire:
        return _pooled("max", axes, x, kernel_size, stride, padding, dilation, ceil_mode)

    def avg_pool(
        x: Wire,
        *,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Wire:
        def sums(y: Wire, fill: int | None = None) -> Wire:
            return _pooled("sum", axes, y, kernel_size, stride, padding, 1, ceil_mode, fill)

        floats = cast(x, working(mean_dtype(x)))
        divisor: Any = product(counts_for("kernel_size", kernel_size, axes))
        if ceil_mode or not count_include_pad:
            divisor = sums(broadcast(cast(1, dtype_of(floats)), last_axes(x, axes)), int(count_include_pad))
        return cast(sums(floats) / divisor, mean_dtype(x))

    signatures: dict[Callable[..., Wire], str] = {
        conv: "x weight bias?; stride padding dilation groups",
        max_pool: "x; kernel_size stride padding dilation ceil_mode",
        avg_pool: "x; kernel_size stride padding ceil_mode count_include_pad",
    }
    define_for_axes(axes, signatures)


for _axes in (1, 2, 3):
    _define(_axes)


@defined("x; window_shape axis subok writeable", "lib.stride_tricks.sliding_window_view")
def sliding_window_view(x: Wire, *, window_shape: Any, axis: Axes = None) -> Wire:
    rank, sizes = len(ranked(x)), as_tuple(window_shape)
    axes = range(rank) if axis is None else [back_axis(x, each) + rank for each in as_tuple(axis)]
    if len(axes) != len(sizes):
        raise Mismatch(f"needs one window size for each of {len(axes)} axes, not {window_shape}", None)
    for place, size in zip(axes, sizes):
        length = ranked(x)[place]
        insist(sized("window_shape", size), length, f"has a window of {size} for an axis of {length}")
        x = moved(gather(x, column(length - size + 1) + positions(size), place), [place + 1], [-1])
    return x


def _correlated(signal: Wire, taps: Wire, mode: str) -> Wire:
    """The signal is at least as long as the taps."""
    (length,), (size,) = ranked(signal), ranked(taps)
    insist(1, size, "needs arrays that are not empty", 1)
    insist(size, length, "needs its first array to be the longer")
    widths = {"full": (size - 1, size - 1), "same": (size // 2, size - 1 - size // 2), "valid": (0, 0)}[mode]
    if mode == "valid" or not dtype_of(taps).is_float:
        return taps @ _windows_along(padded(signal, 0, widths, (0, 0)), -1, -2, size, 1, 1)
    if is_ragged(length):
        return _over_the_edge(signal, taps, widths)
    head = _over_the_edge(sliced(signal, 0, 0, size), taps, (widths[0], 0))
    tail = _over_the_edge(sliced(signal, 0, length - size, size), taps, (0, widths[1]))
    middle = _correlated(signal, taps, "valid")
    return concatenate([sliced(head, 0, 0, widths[0]), middle, sliced(tail, 0, 1, widths[1])], 0)


def _over_the_edge(signal: Wire, taps: Wire, widths: tuple[Size, Size]) -> Wire:
    """An infinite tap must not meet the padding, or it would give NaN."""
    (length,), (size,) = ranked(signal), ranked(taps)
    windows = _windows_along(padded(signal, 0, widths, (0, 0)), -1, -2, size, 1, 1)
    place = column(size) + positions(shape_of(windows)[1]) - widths[0]
    inside = (place >= 0) & (place < length)
    return rounded_once(lambda a, b: total(where(inside, a * b, 0), 0), reshape(taps, (size, 1)), windows)


def _vectors(a: Wire, v: Wire, mode: str) -> tuple[Wire, Wire, bool]:
    """The longer vector, the shorter one, and whether they changed places."""
    choice("mode", mode, ("full", "same", "valid"))
    a, v = (x if ranked(x) else flattened(x) for x in (a, v))
    (length,), (size,) = exact_axes(a, 1, "a vector"), exact_axes(v, 1, "a vector", 1)
    return (v, a, True) if decide_at_most(size, length) is False else (a, v, False)


@defined("a v; mode")
def convolve(a: Wire, v: Wire, *, mode: str = "full") -> Wire:
    signal, taps, _ = _vectors(a, v, mode)
    return _correlated(signal, reversed_along(taps, 0), mode)


@defined("a v; mode")
def correlate(a: Wire, v: Wire, *, mode: str = "valid") -> Wire:
    signal, taps, swapped = _vectors(a, conjugated(v), mode)
    result = _correlated(signal, taps, mode)
    return reversed_along(result, 0) if swapped else result
