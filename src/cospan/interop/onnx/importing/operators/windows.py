"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import integers, sizes
from cospan.interop.onnx.importing.operators.indexing import counting
from cospan.interop.onnx.importing.operators.shapes import cropped
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.library.basics import (
    Shape,
    broadcast,
    cast,
    dtype_of,
    equals,
    extreme,
    flattened,
    in_floats,
    peak,
    reshape,
    shape_of,
    sliced,
    total,
)
from cospan.library.joining import padded
from cospan.library.windows import sliding_patches
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, maximum, minimum, product
from cospan.types.tensors import i64

AUTO_PAD = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Ints = tuple[int, ...]
Padding = list[tuple[Size, Size]]


def _halves(amount: Size, auto_pad: str) -> tuple[Size, Size]:
    return (
        (amount // 2, amount - amount // 2)
        if auto_pad == "SAME_UPPER"
        else (amount - amount // 2, amount // 2)
    )


@dataclass(frozen=True)
class Window:
    """How a window moves over the spatial axes. `reach` is the padding with what `ceil_mode` adds to it."""

    kernel: Shape
    strides: Ints
    dilations: Ints
    padding: Padding
    reach: Padding

    @staticmethod
    def of(
        lengths: Shape, kernel: Shape, auto_pad: str = "NOTSET", pads: Ints = (), strides: Ints = (),
        dilations: Ints = (), ceil_mode: int = 0,
    ) -> "Window":  # fmt: skip
        count = len(lengths)
        strides, dilations, pads = (
            strides or (1,) * count,
            dilations or (1,) * count,
            pads or (0,) * (2 * count),
        )
        if not count == len(kernel) == len(strides) == len(dilations) == len(pads) / 2:
            raise Refusal(f"needs a kernel size, a stride, a dilation and two pads for each of {count} axes")
        padding, reach = [], []
        for axis, (length, stride) in enumerate(zip(lengths, strides)):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            ends: tuple[Size, Size] = (pads[axis], pads[count + axis]) if auto_pad == "NOTSET" else (0, 0)
            if auto_pad.startswith("SAME"):
                ends = _halves(maximum((length - 1) // stride * stride + span - length, 0), auto_pad)
            padding.append(ends)
            if ceil_mode and stride > 1 and not auto_pad.startswith("SAME"):
                # The last window may hang over the end, but starts before the padding there.
                last = minimum(length + sum(ends) - span + stride - 1, length + ends[0] - 1) // stride
                ends = ends[0], maximum(last * stride + span - length - ends[0], 0)
            reach.append(ends)
        return Window(kernel, strides, dilations, padding, reach)

    @property
    def within(self) -> Ints:
        """The axes of `patches` that count within one window."""
        return tuple(range(-2 * len(self.kernel), -len(self.kernel)))

    @property
    def suits_library(self) -> bool:
        spans = [(size - 1) * step for size, step in zip(self.kernel, self.dilations)]
        fits = (decide_at_most(width, span) for ends, span in zip(self.reach, spans) for width in ends)
        return len(self.kernel) <= 3 and all(fits)

    def patches(self, x: Wire, fill: Any) -> Wire:
        return sliding_patches(x, self.kernel, self.strides, self.reach, self.dilations, fill)

    def pooled(self, kind: str, x: Wire, **options: Any) -> Wire:
        name = f"{kind}{len(self.kernel)}d"
        return emit(name, x, kernel_size=self.kernel, stride=self.strides, padding=self.reach, **options)


def _kind(name: str, window: Window) -> str:
    if not 1 <= len(window.kernel) <= 3:
        raise Refusal("needs one, two or three spatial axes")
    return f"{name}{len(window.kernel)}d"


@rule("Conv", ignores="kernel_shape", auto_pad=AUTO_PAD)
def conv(
    x: Wire, weight: Wire, bias: Wire | None = None, *,
    auto_pad: str, group: int, pads: Ints = (), strides: Ints = (), dilations: Ints = (),
) -> Wire:  # fmt: skip
    window = Window.of(shape_of(x)[2:], shape_of(weight)[2:], auto_pad, pads, strides, dilations)
    options = {"stride": window.strides, "padding": window.reach, "dilation": window.dilations}
    return emit(_kind("conv", window), x, weight, *([] if bias is None else [bias]), groups=group, **options)


@rule("ConvTranspose", ignores="kernel_shape", auto_pad=AUTO_PAD)
def _conv_transpose(
    x: Wire, weight: Wire, bias: Wire | None = None, *, auto_pad: str, group: int, pads: Ints = (),
    strides: Ints = (), dilations: Ints = (), output_padding: Ints = (), output_shape: Ints = (),
) -> Wire:  # fmt: skip
    kernel, lengths = shape_of(weight)[2:], shape_of(x)[2:]
    given = Window.of(lengths, kernel, "NOTSET", pads if auto_pad == "NOTSET" else (), strides, dilations)
    cuts, extras = list(given.padding), output_padding or (0,) * len(kernel)
    for place, (length, stride) in enumerate(zip(lengths, given.strides)):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[place - len(lengths)] if output_shape else length * stride
            span = (kernel[place] - 1) * given.dilations[place] + 1
            excess = (length - 1) * stride + extras[place] + span - wanted
            before, after = _halves(maximum(excess, 0), auto_pad)
            cuts[place] = before, after + (minimum(excess, 0) if output_shape else 0)
    kind = _kind("conv_transpose", given)
    options = {"stride": given.strides, "dilation": given.dilations, "groups": group}
    if all(type(before) is int and before == after for before, after in cuts) and not any(extras):
        operands = x, weight, *([] if bias is None else [bias])
        return emit(kind, *operands, padding=[before for before, _ in cuts], **options)
    y = emit(kind, x, weight, **options)
    for axis, (before, after), extra in zip(range(2, x.ndim), cuts, extras):
        y = cropped(padded(y, axis, (0, maximum(extra - after, 0)), (0, 0)), axis, -before, extra - after)
    return y if bias is None else y + reshape(bias, (*shape_of(bias), *[1] * len(kernel)))


def _flat_positions(shape: Shape, order: Sequence[int]) -> Wire:
    """For each element, its position once the axes are put in this order and flattened."""
    place = cast(0, i64)
    for axis in order:
        place = place * shape[axis] + counting(shape, axis)
    return place


@rule("MaxPool", auto_pad=AUTO_PAD)
def _max_pool(
    x: Wire, *, kernel_shape: Ints, auto_pad: str, outputs: int, pads: Ints = (), strides: Ints = (),
    dilations: Ints = (), ceil_mode: int = 0, storage_order: int = 0,
) -> Any:  # fmt: skip
    shape = shape_of(x)
    window = Window.of(shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if outputs == 1 and window.suits_library:
        return window.pooled("max_pool", x, dilation=window.dilations)
    patches = window.patches(x, extreme(dtype_of(x), -1))
    if outputs == 1:
        return peak(patches, window.within)
    spatial = list(range(2, len(shape)))
    places = window.patches(
        _flat_positions(shape, [0, 1, *(spatial[::-1] if storage_order else spatial)]), -1
    )
    rows = (*shape[:2], product(kernel_shape), *shape_of(patches)[-len(spatial) :])
    patches, places = reshape(patches, rows), reshape(places, rows)
    top = peak(patches, 2, keepdims=True)
    first = emit(
        "argmax", (places >= 0) & (equals(patches, top) | emit("isnan", patches)), axis=2, keepdims=True
    )
    return emit("squeeze", top, axis=2), emit(
        "squeeze", emit("take_along_axis", places, first, axis=2), axis=2
    )


@rule("AveragePool", auto_pad=AUTO_PAD)
def _average_pool(
    x: Wire, *, kernel_shape: Ints, auto_pad: str, count_include_pad: int, pads: Ints = (),
    strides: Ints = (), dilations: Ints = (), ceil_mode: int = 0,
) -> Wire:  # fmt: skip
    window = Window.of(shape_of(x)[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if window.suits_library and max(window.dilations) == 1 and window.reach == window.padding:
        return window.pooled("avg_pool", x, count_include_pad=bool(count_include_pad))
    overhangs = not all(decide_at_most(far[1], ends[1]) for far, ends in zip(window.reach, window.padding))
    if count_include_pad and overhangs and max(window.dilations) > 1:
        raise Refusal(
            "has a dilated window that ceil_mode takes past the padding, which runtimes count differently"
        )

    def formula(x: Wire) -> Wire:
        counted = broadcast(cast(1, dtype_of(x)), shape_of(x)[2:])
        ends = [
            (before, minimum(after, far)) for (before, after), (_, far) in zip(window.padding, window.reach)
        ]
        counted = emit("pad", counted, pad_width=ends, constant_values=count_include_pad)
        beyond: Padding = [(0, far - after) for (_, after), (_, far) in zip(ends, window.reach)]
        counts = sliding_patches(counted, kernel_shape, window.strides, beyond, window.dilations, 0)
        return total(window.patches(x, 0), window.within) / total(counts, window.within)

    return in_floats(formula, x)


@rule("LpPool", auto_pad=AUTO_PAD)
def _lp_pool(
    x: Wire, *, kernel_shape: Ints, auto_pad: str, p: int, pads: Ints = (), strides: Ints = (),
    dilations: Ints = (), ceil_mode: int = 0,
) -> Wire:  # fmt: skip
    window = Window.of(shape_of(x)[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return in_floats(lambda x: total(window.patches(abs(x) ** p, 0), window.within) ** (1 / p), x)


def _global_pool(kind: str, x: Wire) -> Wire:
    return emit(kind, x, axis=range(2, x.ndim), keepdims=True)


rule("GlobalAveragePool")(partial(_global_pool, "mean"))
rule("GlobalMaxPool")(partial(_global_pool, "max"))


@rule("GlobalLpPool")
def _global_lp_pool(x: Wire, *, p: int) -> Wire:
    return emit("vector_norm", x, axis=range(2, x.ndim), keepdims=True, ord=p)


@rule("MaxUnpool")
def _max_unpool(
    x: Wire,
    places: Wire,
    shape: Wire | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Wire:
    window = Window.of(shape_of(x)[2:], kernel_shape, "NOTSET", pads, strides)
    moves = zip(shape_of(x)[2:], window.strides, kernel_shape, window.padding)
    natural = (*shape_of(x)[:2], *((n - 1) * stride + size - sum(ends) for n, stride, size, ends in moves))
    target = natural if shape is None else tuple(sizes(shape, "its output shape"))
    zeros = broadcast(cast(0, dtype_of(x)), (product(target),))
    return reshape(emit("scatter", zeros, places, x, mode="set"), target)


@rule("Col2Im")
def _col2im(
    x: Wire,
    image_shape: Wire,
    block_shape: Wire,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Wire:
    image, block = (
        tuple(sizes(image_shape, "its image shape")),
        tuple(integers(block_shape, "its block shape")),
    )
    window, pixels = Window.of(image, block, "NOTSET", pads, strides, dilations), product(image)
    batch, channels = shape_of(x)[0], shape_of(x)[1] // product(block)
    # What falls on the padding is added into one more place, which is dropped.
    places = flattened(window.patches(_flat_positions(image, range(len(image))), -1))
    zeros = broadcast(cast(0, dtype_of(x)), (batch, channels, pixels + 1))
    summed = emit("scatter", zeros, places, reshape(x, (batch, channels, shape_of(places)[0])), axis=2)
    return reshape(sliced(summed, 2, 0, pixels), (batch, channels, *image))
