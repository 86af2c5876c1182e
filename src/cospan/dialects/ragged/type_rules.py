"""What ragged dims change in the type of one box. `analysis` has the rules of whole programs."""

from collections.abc import Callable

from cospan.ir.type_rules import SHAPE_RULES
from cospan.support.errors import CheckError
from cospan.types.dims import Size, exact_quotient, is_ragged, product, same, total
from cospan.types.ragged_shapes import Shape, has_ragged, is_batch


@SHAPE_RULES.rule("ragged reshape")
def ragged_reshape(old: Shape, target: Shape) -> tuple[Shape, Size, Size]:
    """The shape that a reshape with ragged dims gives, and two counts of elements that must be equal.

    Merging `b, j0` gives `sum(j0)`, whether it is written as -1 or as `b*j0`, and that splits again.
    """
    if not has_ragged(old):
        if is_ragged(target[0]) or same(target[0], -1):
            raise CheckError(
                "splitting an axis into ragged rows needs the batch size first, as in (b, j0, -1)"
            )
        return _fitted(target, product(old), lambda shape: total(product(shape[1:])))
    first = next((axis for axis, size in enumerate(target) if not same(size, 1)), 0)
    if is_batch(old) and target and is_ragged(target[first]):
        each = exact_quotient(target[first], old[0])
        if each is not None and not has_ragged(target[first + 1 :]):
            target = (*target[:first], total(each), *target[first + 1 :])
    open_ended = any(same(size, -1) for size in target)
    keeps_rows = has_ragged(target) or (open_ended and (not is_batch(old) or same(target[first], old[0])))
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
