"""Normalising layers, with PyTorch's parameter names and initialisation."""

from __future__ import annotations

from typing import Any

import cospan as cs
from cospan import CheckError, Wire, f32, i64
from cospan.frontend.wire import emit
from cospan.nn.layer import ONES, ZEROS, Layer, body_of, count, flag, parameter
from cospan.support.settings import amount
from cospan.types.tensors import as_dtype

Width = int | tuple[int, ...]


def _shape(width: Width) -> tuple[int, ...]:
    return tuple(count("width", size) for size in (width if isinstance(width, tuple | list) else (width,)))


def _affine(shape: tuple[int, ...], dtype: Any) -> tuple[Wire, Wire]:
    return parameter("weight", dtype, shape, ONES), parameter("bias", dtype, shape, ZEROS)


class LayerNorm(Layer):
    """Gives the last axis zero mean and unit variance, then scales by `weight` and adds `bias`.

    A tuple as `width` covers that many last axes.
    """

    def __init__(
        self, width: Width, eps: float = 1e-5, *, bias: bool = True, name: str | None = None, dtype: Any = f32
    ) -> None:
        shape, bias = _shape(width), flag("bias", bias)

        def normalise(x: Wire) -> Wire:
            weight = parameter("weight", dtype, shape, ONES)
            return cs.layer_norm(x, weight, parameter("bias", dtype, shape, ZEROS) if bias else None, eps=eps)

        super().__init__(body_of(normalise), name)


class RMSNorm(Layer):
    """Divides the last axis by its root mean square, then scales by `weight`."""

    def __init__(self, width: Width, eps: float = 1e-6, *, name: str | None = None, dtype: Any = f32) -> None:
        shape = _shape(width)
        super().__init__(
            body_of(lambda x: cs.rms_norm(x, parameter("weight", dtype, shape, ONES), eps=eps)), name
        )


class GroupNorm(Layer):
    """Normalises each group of channels of each example in `[batch, channels, ...]`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        *,
        name: str | None = None,
        dtype: Any = f32,
    ) -> None:
        groups, channels = count("num_groups", num_groups), count("num_channels", num_channels)
        if channels % groups:
            raise CheckError(f"{groups} groups do not divide {channels} channels")
        super().__init__(
            body_of(lambda x: cs.group_norm(x, *_affine((channels,), dtype), groups=groups, eps=eps)), name
        )


class FrozenBatchNorm(Layer):
    """PyTorch's batch norm as it evaluates, over `[batch, channels, ...]`.

    `running_mean` and `running_var` come from a checkpoint, and their gradient is zero.
    """

    def __init__(
        self, num_features: int, eps: float = 1e-5, *, name: str | None = None, dtype: Any = f32
    ) -> None:
        shape = (count("num_features", num_features),)

        def normalise(x: Wire) -> Wire:
            mean = emit("stop_gradient", parameter("running_mean", dtype, shape, ZEROS))
            variance = emit("stop_gradient", parameter("running_var", dtype, shape, ONES))
            return cs.batch_norm(x, mean, variance, *_affine(shape, dtype), eps=eps)

        super().__init__(body_of(normalise), name)


class _BatchNorm(Layer):
    _RANKS: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        name: str | None = None,
        dtype: object = f32,
    ) -> None:
        shape, eps = (count("num_features", num_features),), amount("eps", eps)
        if momentum is not None and (momentum := amount("momentum", momentum)) > 1:
            raise CheckError(f"momentum is a number from 0 to 1, or None, not {momentum}")

        def normalise(x: Wire) -> Wire:
            x = emit("with_rank", x, ranks=self._RANKS)
            if flag("affine", affine):
                weight, bias = _affine(shape, dtype)
            else:
                weight, bias = (emit(kind, shape=shape, dtype=as_dtype(dtype)) for kind in ("ones", "zeros"))
            if not flag("track_running_stats", track_running_stats):
                return emit("own_batch_norm", x, weight, bias, eps=eps)
            mean = parameter("running_mean", dtype, shape, ZEROS)
            variance = parameter("running_var", dtype, shape, ONES)
            # As in PyTorch, a checkpoint may lack the count, which only a plain average needs.
            batches = emit(
                "load",
                path="num_batches_tracked",
                type=i64[()],
                init=("constant", 0),
                optional=momentum is not None,
            )
            return emit(
                "running_batch_norm", x, mean, variance, weight, bias, batches, eps=eps, momentum=momentum
            )

        super().__init__(body_of(normalise), name)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of `[batch, channels]` or `[batch, channels, length]`.

    It evaluates with its running statistics. In training it uses those of the batch, and updates its own.
    """

    _RANKS = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch norm over `[batch, channels, height, width]`."""

    _RANKS = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch norm over `[batch, channels, depth, height, width]`."""

    _RANKS = (5,)
