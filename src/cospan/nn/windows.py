"""Convolution and pooling layers, with PyTorch's arguments, layouts and initialisation."""

from __future__ import annotations

import math
from typing import Any

import cospan as cs
from cospan import CheckError, Diagram, Wire, f32
from cospan.nn.layer import Layer, body_of, count, flag, parameter

Sizes = int | tuple[int, ...]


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
        window = kernel_size if isinstance(kernel_size, tuple | list) else (kernel_size,) * self._RANK
        outputs, inputs = count("out_channels", out_channels), count("in_channels", in_channels)
        if inputs % count("groups", groups) or outputs % groups or len(window) != self._RANK:
            cause = (
                f"{groups} groups must divide both channel counts, and the kernel needs {self._RANK} sizes"
            )
            raise CheckError(cause)
        shape = (outputs, inputs // groups, *(count("kernel_size", size) for size in window))
        init = ("uniform", math.prod(shape[1:]) ** -0.5)

        def convolve(x: Wire) -> Any:
            weights = [parameter("weight", dtype, shape, init)]
            weights += [parameter("bias", dtype, (outputs,), init)] if flag("bias", bias) else []
            convolution = getattr(cs, f"conv{self._RANK}d")
            return convolution(x, *weights, stride=stride, padding=padding, dilation=dilation, groups=groups)

        super().__init__(body_of(convolve), name)


class Conv1d(_Convolution):
    """A convolution over `[batch, channels, length]`."""

    _RANK = 1


class Conv2d(_Convolution):
    """A convolution over `[batch, channels, height, width]`."""

    _RANK = 2


class Conv3d(_Convolution):
    """A convolution over `[batch, channels, depth, height, width]`."""

    _RANK = 3


class _MaxPool(Diagram):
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


class _AvgPool(Diagram):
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
