"""Moving between one wide feature axis and the heads of attention."""

from cospan.frontend.definitions import require
from cospan.frontend.wire import Wire
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import last_axes, moved, reshape
from cospan.library.signatures import defined
from cospan.types.claims import Condition


@defined("x; heads")
def split_heads(x: Wire, *, heads: int) -> Wire:
    """`[..., t, heads*d]` to `[..., heads, t, d]`."""
    if type(heads) is not int or heads < 1:
        raise Mismatch(f"needs a number of heads from 1 up, not {heads!r}", None)
    _, width = last_axes(x, 2)
    require(Condition.divides(heads, width), f"cannot split a last axis of {width} into {heads} heads")
    return moved(reshape(x, (*x.shape[:-1], heads, width // heads)), [-2], [-3])


@defined("x")
def merge_heads(x: Wire) -> Wire:
    """`[..., heads, t, d]` to `[..., t, heads*d]`."""
    heads, length, width = last_axes(x, 3)
    return reshape(moved(x, [-3], [-2]), (*x.shape[:-3], length, heads * width))
