"""The definitions that a framework may have as one operation, which is quicker."""

from collections.abc import Sequence

from cospan.backends.array_api.context import Site
from cospan.backends.array_api.library import Array

LAYERS = ("relu", "sigmoid", "silu", "linear", "softmax", "log_softmax", "layer_norm")


def as_one_operation(site: Site, args: Sequence[Array]) -> Array | None:
    """None if the body of the definition must run."""
    if site.dtype.kind != "f" or any(site.operand(port) is not site.dtype for port in range(len(args))):
        return None
    return site.library.layer(site.node.op, args)
