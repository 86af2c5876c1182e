"""Shapes with ragged dims: how many elements they hold, and their strides."""

from collections.abc import Sequence

from cospan.support.errors import CheckError
from cospan.types.dims import RaggedDim, Size, is_ragged, product, same, total

Shape = tuple[Size, ...]


def has_ragged(shape: Sequence[object]) -> bool:
    return RaggedDim in map(type, shape)


def strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides, in elements, of a shape whose axes lie in memory in `order`, outermost first.

    The batch is axis 0. Its stride is ragged: a row starts after the strides of all the rows before it.

    >>> from cospan.types.dims import Dim, RaggedDim
    >>> shape = Dim("b"), RaggedDim("j0"), Dim("d")
    >>> strides(shape), strides(shape, order=(2, 0, 1))
    ((d*j0, d, 1), (j0, 1, sum(j0)))
    """
    order = range(len(shape)) if order is None else order
    if sorted(order) != list(range(len(shape))):
        raise CheckError(f"the order {tuple(order)} must name each of the {len(shape)} axes once")
    if shape and has_ragged([shape[0], *(shape[axis] for axis in order[: order.index(0)])]):
        raise CheckError("a ragged axis must lie inside its batch, which is axis 0")
    result: list[Size] = [0] * len(shape)
    span: Size = 1
    for axis in reversed(order):
        result[axis] = span
        span = total(span) if axis == 0 and is_ragged(span) else span * shape[axis]
    return tuple(result)


def element_count(shape: Sequence[Size]) -> Size:
    """How many elements a tensor has: `d*sum(j0)` for `[b, j0, d]`, but `d*j0` for one row's `[j0, d]`."""
    return total(product(shape[1:])) if is_batch(shape) else product(shape)


def is_batch(shape: Sequence[Size]) -> bool:
    return has_ragged(shape) and not is_ragged(shape[0]) and not same(shape[0], 1)
