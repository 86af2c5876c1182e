"""Shapes with ragged dims: how many elements they hold, how they reshape, and their strides."""

from collections.abc import Callable, Sequence

from cospan.support.errors import CheckError
from cospan.types.dims import Size, exact_quotient, is_ragged, product, same, total

Shape = tuple[Size, ...]


def has_ragged(shape: Sequence[object]) -> bool:
    return any(map(is_ragged, shape))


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
    return total(product(shape[1:])) if _is_batch(shape) else product(shape)


def _is_batch(shape: Sequence[Size]) -> bool:
    return has_ragged(shape) and not is_ragged(shape[0]) and not same(shape[0], 1)


def ragged_reshape(old: Shape, target: Shape) -> tuple[Shape, Size, Size]:
    """The shape that a reshape with ragged dims gives, and two counts of elements that must be equal.

    Merging `b, j0` gives `sum(j0)`, whether it is written as -1 or as `b*j0`, and that splits again.
    """
    if sum(same(size, -1) for size in target) > 1:
        raise CheckError("a reshape can have only one -1")
    if not has_ragged(old):
        if is_ragged(target[0]) or same(target[0], -1):
            raise CheckError(
                "splitting an axis into ragged rows needs the batch size first, as in (b, j0, -1)"
            )
        return _fitted(target, product(old), lambda shape: total(product(shape[1:])))
    first = next((axis for axis, size in enumerate(target) if not same(size, 1)), 0)
    if _is_batch(old) and target and is_ragged(target[first]):
        each = exact_quotient(target[first], old[0])
        if each is not None and not has_ragged(target[first + 1 :]):
            target = (*target[:first], total(each), *target[first + 1 :])
    open_ended = any(same(size, -1) for size in target)
    keeps_rows = has_ragged(target) or (open_ended and (not _is_batch(old) or same(target[first], old[0])))
    if not keeps_rows and not is_ragged(old[0]):
        return _fitted(target, total(product(old[1:])), product)
    return _fitted(target, product(old), product)


def _fitted(target: Shape, count: Size, count_of: Callable[[Shape], Size]) -> tuple[Shape, Size, Size]:
    if any(same(size, -1) for size in target):
        known = count_of(tuple(1 if same(size, -1) else size for size in target))
        missing = exact_quotient(count, known)
        if missing is None:
            raise CheckError(f"cannot infer the -1 of a reshape: {count} is not a known multiple of {known}")
        target = tuple(missing if same(size, -1) else size for size in target)
    return target, count, count_of(target)
