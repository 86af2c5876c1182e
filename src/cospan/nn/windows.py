"""Convolution, pooling and resizing layers, with PyTorch's arguments, layouts and initialisation."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import cospan as cs
from cospan import CheckError, Wire, f32
from cospan.nn.layer import Layer, Plain, body_of, count, flag, parameter

Sizes = int | tuple[int, ...]


def _weight_shape(first: int, second: int, groups: int, kernel_size: Sizes, rank: int) -> tuple[int, ...]:
    window = kernel_size if isinstance(kernel_size, tuple | list) else (kernel_size,) * rank
    if first % count("groups", groups) or second % groups or len(window) != rank:
        raise CheckError(
            f"{groups} groups must divide both channel counts, and the kernel needs {rank} sizes"
        )
    return first, second // groups, *(count("kernel_size", size) for size in window)


def _weights(shape: tuple[int, ...], outputs: int, bias: bool, dtype: Any) -> list[Wire]:
    init = ("uniform", math.prod(shape[1:]) ** -0.5)
    weight = parameter("weight", dtype, shape, init)
    return [weight, parameter("bias", dtype, (outputs,), init)] if flag("bias", bias) else [weight]


class _Convolution(Layer):
    _RANK: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: Any = f32,
    ) -> None:
        outputs, inputs = count("out_channels", out_channels), count("in_channels", in_channels)
        shape = _weight_shape(outputs, inputs, groups, kernel_size, self._RANK)
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        convolution = partial(getattr(cs, f"conv{self._RANK}d"), groups=groups, **options)
        super().__init__(body_of(lambda x: convolution(x, *_weights(shape, outputs, bias, dtype))), name)


class Conv1d(_Convolution):
    """A convolution over `[batch, channels, length]`."""

    _RANK = 1


class Conv2d(_Convolution):
    """A convolution over `[batch, channels, height, width]`."""

    _RANK = 2


class Conv3d(_Convolution):
    """A convolution over `[batch, channels, depth, height, width]`."""

    _RANK = 3


class _MaxPool(Plain):
    _RANK: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        pool = getattr(cs, f"max_pool{self._RANK}d")(
            kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
        )
        super().__init__(pool.graph, pool.name)


class _AvgPool(Plain):
    _RANK: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        pool = getattr(cs, f"avg_pool{self._RANK}d")(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )
        super().__init__(pool.graph, pool.name)


class MaxPool1d(_MaxPool):
    """The maximum of each window over the last axis."""

    _RANK = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window over the last two axes."""

    _RANK = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window over the last three axes."""

    _RANK = 3


class AvgPool1d(_AvgPool):
    """The mean of each window over the last axis."""

    _RANK = 1


class AvgPool2d(_AvgPool):
    """The mean of each window over the last two axes."""

    _RANK = 2


class AvgPool3d(_AvgPool):
    """The mean of each window over the last three axes."""

    _RANK = 3


class _TransposedConvolution(Layer):
    _RANK: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        name: str | None = None,
        dtype: Any = f32,
    ) -> None:
        inputs, outputs = count("in_channels", in_channels), count("out_channels", out_channels)
        shape = _weight_shape(inputs, outputs, groups, kernel_size, self._RANK)
        options = {
            "stride": stride,
            "padding": padding,
            "output_padding": output_padding,
            "dilation": dilation,
        }
        convolution = partial(getattr(cs, f"conv_transpose{self._RANK}d"), groups=groups, **options)
        super().__init__(body_of(lambda x: convolution(x, *_weights(shape, outputs, bias, dtype))), name)


class ConvTranspose1d(_TransposedConvolution):
    """A transposed convolution over `[batch, channels, length]`."""

    _RANK = 1


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution over `[batch, channels, height, width]`."""

    _RANK = 2


class ConvTranspose3d(_TransposedConvolution):
    """A transposed convolution over `[batch, channels, depth, height, width]`."""

    _RANK = 3


class _AdaptivePool(Plain):
    _OPERATION: str

    def __init__(self, output_size: int | tuple[int | None, ...]) -> None:
        pool = getattr(cs, self._OPERATION)(output_size=output_size)
        super().__init__(pool.graph, pool.name)


class AdaptiveAvgPool1d(_AdaptivePool):
    """The mean of windows that bring the last axis to `output_size`."""

    _OPERATION = "adaptive_avg_pool1d"


class AdaptiveAvgPool2d(_AdaptivePool):
    """The mean of windows that bring the last two axes to `output_size`."""

    _OPERATION = "adaptive_avg_pool2d"


class AdaptiveAvgPool3d(_AdaptivePool):
    """The mean of windows that bring the last three axes to `output_size`."""

    _OPERATION = "adaptive_avg_pool3d"


class AdaptiveMaxPool1d(_AdaptivePool):
    """The maximum of windows that bring the last axis to `output_size`."""

    _OPERATION = "adaptive_max_pool1d"


class AdaptiveMaxPool2d(_AdaptivePool):
    """The maximum of windows that bring the last two axes to `output_size`."""

    _OPERATION = "adaptive_max_pool2d"


class AdaptiveMaxPool3d(_AdaptivePool):
    """The maximum of windows that bring the last three axes to `output_size`."""

    _OPERATION = "adaptive_max_pool3d"


class Upsample(Plain):
    """Resizes the axes after `[batch, channels]`, to `size` or by `scale_factor`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise CheckError("Upsample needs either size or scale_factor")
        resize = cs.interpolate(size=size, scale_factor=scale_factor, mode=mode, align_corners=align_corners)
        super().__init__(resize.graph, resize.name)
