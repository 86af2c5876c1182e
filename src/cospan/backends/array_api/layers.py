"""The definitions that a framework may have as one operation, which is quicker."""

from collections.abc import Sequence

from cospan.backends.array_api.context import RuleContext
from cospan.backends.array_api.library import Array

LAYERS = ("relu", "sigmoid", "silu", "linear", "softmax", "log_softmax", "layer_norm")


def as_one_operation(ctx: RuleContext, args: Sequence[Array]) -> Array | None:
    """None if the body of the definition must run."""
    if not ctx.dtype.is_float or any(ctx.operand(port) is not ctx.dtype for port in range(len(args))):
        return None
    return ctx.library.layer(ctx.node.op, args)
