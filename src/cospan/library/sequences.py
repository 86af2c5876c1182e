"""What attention needs around it: positions along a sequence, rotary embeddings, and heads."""

from cospan.frontend.definitions import require
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch, as_tensor, axis_of
from cospan.library.basics import last_axes, moved, reshape
from cospan.library.signatures import defined
from cospan.types.claims import Condition


@defined("x; axis limit")
def positions(x: Wire, *, axis: int = -1, limit: int | None = None) -> Wire:
    """0, 1, 2, ... for each entry along an axis, of which there may be at most `limit`."""
    shape = as_tensor(x.type).shape
    length = shape[axis_of(shape, axis)]
    if limit is not None:
        if type(limit) is not int:
            raise Mismatch(f"needs an integer as its limit, not {limit!r}", None)
        require(Condition.at_most(length, limit), f"has room for {limit} positions, but gets {length}")
    return emit("arange", size=length)


@defined("x angles")
def rotary(x: Wire, angles: Wire) -> Wire:
    """Turns each pair of features `i` and `i + d/2` of `x[..., t, d]` by `angles[t, i]`."""
    _, (half,) = last_axes(x, 1), last_axes(angles, 1, port=1)
    require(Condition.at_most(2 * half, x.shape[-1]), f"has {half} angles for {x.shape[-1]} features", 1)
    first, second = (emit("slice", x, axis=-1, start=start, size=half) for start in (0, half))
    cos, sin = emit("cos", angles), emit("sin", angles)
    parts = [first * cos - second * sin, second * cos + first * sin]
    if not Condition.at_most(x.shape[-1], 2 * half).decide():
        parts.append(emit("slice", x, axis=-1, start=2 * half, size=x.shape[-1] - 2 * half))
    return emit("concatenate", *parts, axis=-1)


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
