"""Convolution, its two derivatives and pooling, by the library's own kernels, which make no patches."""

import math
from collections.abc import Sequence

from cospan.backends.array_api.context import RuleContext, size_at
from cospan.backends.array_api.library import Array, Window
from cospan.types.tensors import f32, f64

CONVOLUTIONS = ("convolution", "convolution_by_input", "convolution_by_weight")
WINDOWS = (*CONVOLUTIONS, "pooling")


def by_kernel(ctx: RuleContext, args: Sequence[Array]) -> Array | None:
    """None if the definition's body must run."""
    library, axes = ctx.library, len(ctx["stride"])
    is_uniform = ctx.dtype in (f32, f64) and all(ctx.operand(k).dtype is ctx.dtype for k in range(len(args)))
    if not is_uniform or any(size == 0 for shape in (ctx.shape, *(x.shape for x in args)) for size in shape):
        return None
    padding = [(size_at(before, ctx.sizes), size_at(after, ctx.sizes)) for before, after in ctx["padding"]]
    window = Window(ctx["stride"], padding, ctx["dilation"])

    def batched(shape: Sequence[int]) -> tuple[int, ...]:
        return math.prod(shape[: -axes - 1]), *shape[-axes - 1 :]

    first, *rest = (ctx.xp.reshape(x, batched(x.shape)) if x.ndim != axes + 2 else x for x in args)
    if ctx.kind == "pooling":
        result = library.pool(first, ctx["reduce"], ctx["kernel"], window)
    elif ctx.kind == "convolution":
        result = library.convolve(first, rest[0], window, ctx["groups"])
    else:
        unknown = ctx.xp.broadcast_to(library.full((), 0, ctx.dtype), batched(ctx.shape))
        by_input = ctx.kind == "convolution_by_input"
        x, weight, d = (unknown, rest[0], first) if by_input else (first, unknown, rest[0])
        result = library.convolve_back(x, weight, d, 0 if by_input else 1, window, ctx["groups"])
    return None if result is None else ctx.xp.reshape(result, ctx.shape)
