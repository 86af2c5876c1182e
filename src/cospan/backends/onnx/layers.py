"""The definitions that are operators of ONNX. A rule gives None where the body must be exported instead."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cospan.backends.onnx.writer import RuleContext, Value
from cospan.library.basics import as_tuple, front_axes
from cospan.types.claims import decide_at_most
from cospan.types.tensors import f16, f32

Rule = Callable[..., Value | None]


def _in_singles(rule: Rule) -> Rule:
    """Runtimes have these operators in f32 and f16, and for one type at a time."""

    def guarded(ctx: RuleContext, *args: Value) -> Value | None:
        if ctx.dtype not in (f32, f16) or args[0].dtype != ctx.dtype:
            return None
        if any(not x.dtype.is_float or x.dtype.bits > ctx.dtype.bits for x in args):
            return None
        return rule(ctx, *(x.to(ctx.dtype) for x in args))

    return guarded


def _softmax(kind: str, ctx: RuleContext, x: Value) -> Value | None:
    return x.apply(kind, axis=ctx["axis"]) if isinstance(ctx["axis"], int) and ctx.shape else None


def _layer_norm(ctx: RuleContext, x: Value, *affine: Value) -> Value | None:
    features = ctx.shapes[1] if affine else ctx.shape[-1:]
    if not features or any(shape != features for shape in ctx.shapes[2:]):
        return None
    if not all(decide_at_most(1, size) for size in features):
        return None
    scale_and_bias = affine or (x.like(1).expand(features),)
    return x.apply("LayerNormalization", *scale_and_bias, axis=-len(features), epsilon=float(ctx["eps"]))


def _mean(ctx: RuleContext, x: Value, *mask: Value) -> Value | None:
    axes = front_axes(ctx.shapes[0], ctx["axis"]) if ctx.shapes[0] else ()
    if mask or not axes or not all(decide_at_most(1, ctx.shapes[0][axis]) for axis in axes):
        return None
    back = [axis - len(ctx.shapes[0]) for axis in axes]
    return x.apply("ReduceMean", ctx.writer.constant(back), keepdims=int(ctx["keepdims"]))


def _each(value: Any, count: int) -> list[Any]:
    return list(as_tuple(value) * count)[:count]


def _windowed(kind: str, axes: int, ctx: RuleContext, *args: Value) -> Value | None:
    attrs = ctx.node.op.attrs
    ends = [_each(each, 2) for each in _each(attrs["padding"], axes)]
    pads = [pair[side] for side in (0, 1) for pair in ends]
    if len(ctx.shapes[0]) != axes + 2 or not all(isinstance(width, int) for width in pads):
        return None
    options: dict[str, Any] = {"pads": pads, "strides": _each(attrs["stride"] or attrs["kernel_size"], axes)}
    options["dilations"] = _each(attrs.get("dilation", 1), axes)
    if kind == "Conv":
        return ctx.writer.op(kind, *args, group=attrs["groups"], **options)
    kernel = _each(attrs["kernel_size"], axes)
    if any(width >= size for width, size in zip(pads, kernel * 2)):
        return None
    counting: dict[str, Any] = (
        {"count_include_pad": int(attrs["count_include_pad"])} if kind == "AveragePool" else {}
    )
    return args[0].apply(kind, kernel_shape=kernel, **options, **counting)


_RULES: dict[str, Rule] = {
    "relu": lambda ctx, x: x.apply("Relu"),
    "leaky_relu": lambda ctx, x: x.apply("LeakyRelu", alpha=float(ctx["negative_slope"])),
    "sigmoid": lambda ctx, x: x.apply("Sigmoid"),
    "silu": lambda ctx, x: x * x.apply("Sigmoid"),
    "gelu": lambda ctx, x: x.apply("Gelu", approximate=ctx["approximate"]),
    "softmax": partial(_softmax, "Softmax"),
    "log_softmax": partial(_softmax, "LogSoftmax"),
    "layer_norm": _layer_norm,
    "mean": _mean,
    "square": lambda ctx, x: x.apply("Pow", x.like(2)),  # The form in which runtimes look for a layer norm.
    **{
        f"{name}{axes}d": partial(_windowed, kind, axes)
        for name, kind in {"conv": "Conv", "max_pool": "MaxPool", "avg_pool": "AveragePool"}.items()
        for axes in (1, 2, 3)
    },
}
LAYERS = {name: _in_singles(rule) for name, rule in _RULES.items()}
