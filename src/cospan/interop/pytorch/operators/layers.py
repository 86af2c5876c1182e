"""The operators of neural networks, which stay one box of the library each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import Refusal
from cospan.interop.pytorch.aliasing import Either, Tensor
from cospan.interop.pytorch.modes import TrainingRate
from cospan.interop.pytorch.operators.draws import DRAWS
from cospan.interop.pytorch.table import rule
from cospan.library.basics import (
    broadcast,
    cast,
    column,
    dtype_of,
    gather,
    greatest,
    moved,
    positions,
    replaced,
    reshape,
    shape_of,
    total,
    where,
    widened,
)
from cospan.library.resampling import interpolate
from cospan.library.windows import one_for_each
from cospan.types.dims import Size, maximum, product, same
from cospan.types.tensors import TensorType, f64


def _present(*operands: Wire | None) -> list[Wire]:
    return [each for each in operands if each is not None]


@rule("linear")
def _linear(x: Wire, weight: Wire, bias: Wire | None) -> Any:
    return emit("linear", x, *_present(weight, bias)) if len(shape_of(weight)) == 2 else NotImplemented


@rule("conv1d conv2d conv3d convolution")
def convolution(
    x: Wire, weight: Wire, bias: Wire | None, stride: Any, padding: Any, dilation: Any, groups: int,
    transposed: bool = False, output_padding: Any = 0,
) -> Wire:  # fmt: skip
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"output_padding": output_padding} if transposed else {}
    kind = f"conv{'_transpose' * transposed}{len(shape_of(weight)) - 2}d"
    return emit(kind, x, *_present(weight, bias), **options)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    x: Wire, weight: Wire, bias: Wire | None, stride: Any, padding: Any, dilation: Any, groups: int,
    output_padding: Any,
) -> Wire:  # fmt: skip
    return convolution(x, weight, bias, stride, padding, dilation, groups, True, output_padding)


def max_pool(axes: int, x: Wire, kernel_size: Any, stride: Any, **options: Any) -> Wire:
    return emit(f"max_pool{axes}d", x, kernel_size=kernel_size, stride=stride or None, **options)


def avg_pool(axes: int, x: Wire, kernel_size: Any, stride: Any, **options: Any) -> Wire:
    return emit(f"avg_pool{axes}d", x, kernel_size=kernel_size, stride=stride or None, **options)


def _spread(axes: int, axis: int, windows: Size, within: Size) -> Sequence[Size]:
    """The shape for one axis of `[*windows, *within]`."""
    return replaced(replaced((1,) * 2 * axes, axis, windows), axes + axis, within)


def _first_place(top: Wire, values: Wire, places: Wire, inside: Wire, axes: int) -> Wire:
    is_top = (values == reshape(top, (*shape_of(top), *[1] * axes))) | emit("isnan", values)
    return emit("min", where(inside & is_top, places, 2**62), axis=tuple(range(-axes, 0)))


def _define_pools(axes: int) -> None:
    @rule(f"max_pool{axes}d")
    def _max(x: Wire, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Wire:
        return max_pool(axes, x, kernel_size, stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)

    @rule(f"max_pool{axes}d_with_indices")
    def _with_indices(
        x: Wire, out: list[TensorType], kernel_size: Any, stride: Any, padding: Any, dilation: Any,
        ceil_mode: bool,
    ) -> tuple[Wire, Wire]:  # fmt: skip
        """An index is the first place of the maximum, counted through the pooled axes."""
        top, lengths = _max(x, kernel_size, stride, padding, dilation, ceil_mode), shape_of(x)[-axes:]
        given = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
        moves = [one_for_each(name, value, axes) for name, value in (given | {"dilation": dilation}).items()]
        places, inside = cast(0, "int64"), cast(True, "bool")
        for axis, (length, windows, kernel, step, before, gap) in enumerate(
            zip(lengths, out[0].shape[-axes:], *moves)
        ):
            at = column(windows) * step + positions(kernel) * gap - before
            at = reshape(at, _spread(axes, axis, windows, kernel))
            places, inside = places * length + at, inside & (at >= 0) & (at < length)
        flat = reshape(x, (*shape_of(x)[:-axes], product(lengths)))
        return top, _first_place(top, gather(flat, where(inside, places, 0), -1), places, inside, axes)

    @rule(f"avg_pool{axes}d")
    def _avg(
        x: Wire, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool
    ) -> Wire:
        options = {"padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        return avg_pool(axes, x, kernel_size, stride, **options)

    @rule(f"adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d")
    def _adaptive_avg(x: Wire, output_size: Any) -> Wire:
        return emit(f"adaptive_avg_pool{axes}d", x, output_size=output_size)

    @rule(f"adaptive_max_pool{axes}d")
    def _adaptive_max(x: Wire, output_size: Any) -> tuple[Wire, Wire]:
        top, lengths = emit(f"adaptive_max_pool{axes}d", x, output_size=output_size), shape_of(x)[-axes:]
        inside = cast(True, "bool")
        for axis, (length, size) in enumerate(zip(lengths, shape_of(top)[-axes:])):
            at, start = positions(length), column(size) * length
            covers = (start // size <= at) & (at * size < start + length)
            inside = inside & reshape(covers, _spread(axes, axis, size, length))
        rows = reshape(x, (*shape_of(x)[:-axes], *[1] * axes, *lengths))
        return top, _first_place(top, rows, reshape(positions(product(lengths)), lengths), inside, axes)


for _axes in (1, 2, 3):
    _define_pools(_axes)


def _resizing(mode: str) -> Any:
    def resized(x: Wire, output_size: Any, scale_factors: Any, align_corners: bool | None = None) -> Wire:
        return interpolate(
            x, size=output_size, scale_factor=scale_factors, mode=mode, align_corners=align_corners
        )

    return resized


rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")(_resizing("nearest"))
rule(" ".join(f"_upsample_nearest_exact{n}d.vec" for n in (1, 2, 3)))(_resizing("nearest-exact"))
for _mode, _axes in {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.items():
    rule(f"upsample_{_mode}{_axes}d.vec")(_resizing(_mode))


def _smoothing(is_cubic: bool) -> Any:
    def resized(x: Wire, out: TensorType, output_size: Any, align_corners: bool, scale_factors: Any) -> Wire:
        """Antialiasing widens the filter by the scale, so each axis is a product with its weights."""
        if not out.dtype.is_float:
            raise Refusal(f"blends {out.dtype} values, which torch rounds in a way of its own")
        x = widened(x)
        for axis, factor in zip((-2, -1), scale_factors or (None, None)):
            length, size = shape_of(x)[axis], out.shape[axis]
            if align_corners:
                scale = where(cast(size, f64) > 1, cast(length - 1, f64) / maximum(size - 1, 1), 0)
            else:
                scale = cast(length, f64) / size if factor is None else cast(1 / factor, f64)
            gap = abs(column(length) + 0.5 - (positions(size) + 0.5) * scale) / greatest(scale, 1)
            near, far = (1.5 * gap - 2.5) * gap * gap + 1, -0.5 * (((gap - 5) * gap + 8) * gap - 4)
            weights = where(gap < 1, near, where(gap < 2, far, 0)) if is_cubic else greatest(1 - gap, 0)
            x = moved(moved(x, [axis], [-1]) @ cast(weights / total(weights, 0), dtype_of(x)), [-1], [axis])
        return x

    return resized


rule("_upsample_bilinear2d_aa.vec")(_smoothing(is_cubic=False))
rule("_upsample_bicubic2d_aa.vec")(_smoothing(is_cubic=True))


def _or_filled(given: Wire | None, value: int, x: Wire, shape: Sequence[Size]) -> Wire:
    return broadcast(cast(value, dtype_of(x)), shape) if given is None else given


def _moments(rows: Wire, axes: Any, eps: float, out: Sequence[TensorType]) -> tuple[Wire, Wire]:
    """The mean and the reciprocal of the deviation, which a norm gives for its backward pass."""
    mean, variance = (emit(kind, widened(rows), axis=axes) for kind in ("mean", "var"))
    return reshape(mean, out[1].shape), reshape(emit("rsqrt", variance + eps), out[2].shape)


@rule("layer_norm")
def _layer_norm(x: Wire, normalized_shape: Any, weight: Wire | None, bias: Wire | None, eps: float) -> Wire:
    if bias is not None or len(normalized_shape) > 1:
        weight = _or_filled(weight, 1, x, normalized_shape)
    return emit("layer_norm", x, *_present(weight, bias), eps=eps)


@rule("native_layer_norm")
def _native_layer_norm(
    x: Wire, out: list[TensorType], normalized_shape: Any, weight: Wire | None, bias: Wire | None, eps: float
) -> tuple[Wire, ...]:
    axes = tuple(range(-len(normalized_shape), 0))
    return _layer_norm(x, normalized_shape, weight, bias, eps), *_moments(x, axes, eps, out)


@rule("rms_norm")
def _rms_norm(x: Wire, normalized_shape: Any, weight: Wire | None, eps: float | None) -> Wire:
    weight = _or_filled(weight, 1, x, normalized_shape) if len(normalized_shape) > 1 else weight
    least = 2.0**-52 if dtype_of(x).bits == 64 else 2.0**-23
    return emit("rms_norm", x, *_present(weight), eps=least if eps is None else eps)


def _affine(x: Wire, weight: Wire | None, bias: Wire | None) -> tuple[Wire, Wire]:
    channels = shape_of(x)[1:2]
    return _or_filled(weight, 1, x, channels), _or_filled(bias, 0, x, channels)


@rule("group_norm")
def _group_norm(x: Wire, num_groups: int, weight: Wire | None, bias: Wire | None, eps: float) -> Wire:
    return emit("group_norm", x, *_affine(x, weight, bias), groups=num_groups, eps=eps)


@rule("native_group_norm")
def _native_group_norm(
    x: Wire, out: list[TensorType], weight: Wire | None, bias: Wire | None, group: int, eps: float, **_: Any
) -> tuple[Wire, ...]:
    batch, channels, *rest = shape_of(x)
    rows = reshape(x, (batch, group, channels // group * product(rest)))
    return _group_norm(x, group, weight, bias, eps), *_moments(rows, -1, eps, out)


@rule("instance_norm")
def _instance_norm(
    x: Wire, weight: Wire | None, bias: Wire | None, running_mean: Wire | None, running_var: Wire | None,
    use_input_stats: bool, momentum: float, eps: float,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return emit("batch_norm", x, running_mean, running_var, *_affine(x, weight, bias), eps=eps)
    if running_mean is not None:
        raise Refusal(_UPDATES)
    return emit("group_norm", x, *_affine(x, weight, bias), groups=shape_of(x)[1], eps=eps)


_UPDATES = "updates its running statistics: call .eval() before exporting, and train with diagram.training()"


@rule("batch_norm")
def _batch_norm(
    x: Wire, context: Any, weight: Wire | None, bias: Wire | None, running_mean: Wire | None,
    running_var: Wire | None, momentum: float, eps: float, training: bool = False,
) -> Wire:  # fmt: skip
    affine = _affine(x, weight, bias)
    if running_mean is None:
        return emit("own_batch_norm", x, *affine, eps=eps)
    if training:
        raise Refusal(_UPDATES)
    if (found := context.statistics(running_mean)) is None:
        return emit("batch_norm", x, running_mean, running_var, *affine, eps=eps)
    batches, is_cumulative = found
    options = {"eps": eps, "momentum": None if is_cumulative else momentum}
    return emit("running_batch_norm", x, running_mean, running_var, *affine, *batches, **options)


@rule("_native_batch_norm_legit_no_training")
def _stored_batch_norm(
    x: Wire, out: list[TensorType], context: Any, weight: Wire | None, bias: Wire | None,
    running_mean: Wire, running_var: Wire, momentum: float, eps: float,
) -> tuple[Wire, ...]:  # fmt: skip
    y = _batch_norm(x, context, weight, bias, running_mean, running_var, momentum, eps)
    return y, *(broadcast(cast(0, each.dtype), each.shape) for each in out[1:])


@rule("dropout")
def _dropout(x: Wire, p: float, train: bool, context: Any, given: Any, by_channel: bool = False) -> Any:
    """Unless it drops something, torch gives back the very tensor, so a write to one is a write to both."""
    if not p or train:
        return NotImplemented if p else context.tensor(given["input"])
    shape = shape_of(x)
    thinned = broadcast(cast(1, dtype_of(x)), (*shape[:2], *[1] * len(shape[2:]))) if by_channel else x
    y = emit("dropout_in_training", thinned, rate=float(p))
    y = x * y if by_channel else y
    return Either(context.tensor(given["input"]), Tensor(y), y)


rule("feature_dropout")(partial(_dropout, by_channel=True))


@rule("scaled_dot_product_attention")
def attention(
    query: Wire, key: Wire, value: Wire, attn_mask: Wire | None, is_causal: bool, scale: float | None,
    enable_gqa: bool = True, dropout_p: float = 0.0,
) -> Wire:  # fmt: skip
    if dropout_p and not isinstance(dropout_p, TrainingRate):
        raise Refusal(DRAWS)
    if enable_gqa and len(shape_of(query)) > 2:
        key, value = (_repeated(each, shape_of(query)[-3]) for each in (key, value))
    if isinstance(scale, Wire):
        query, scale = query * cast(scale, dtype_of(query)), 1.0
    queries, keys = shape_of(query)[-2], shape_of(key)[-2]
    if is_causal and not same(queries, keys):  # torch's queries are the first positions, and ours the last.
        seen, is_causal = positions(keys) <= column(queries), False
        attn_mask = seen if attn_mask is None else where(seen, attn_mask, -float("inf"))
    options = {"causal": is_causal, "scale": scale, "dropout": float(dropout_p)}
    return emit("attention", query, key, value, *_present(attn_mask), **options)


def _repeated(x: Wire, heads: Size) -> Wire:
    """Each head as many times as there are heads of queries that share it."""
    shape = shape_of(x)
    if same(shape[-3], heads):
        return x
    copies = broadcast(
        reshape(x, replaced(shape, -3, shape[-3], 1)), replaced(shape, -3, shape[-3], heads // shape[-3])
    )
    return reshape(copies, replaced(shape, -3, heads))
