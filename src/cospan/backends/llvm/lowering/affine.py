"""Integer arithmetic on sizes and loop counters stays symbolic, so that indices become views with bounds."""

import operator
from collections.abc import Callable, Sequence

from cospan.backends.llvm import kernel_ir
from cospan.backends.llvm.kernel_ir import Formula
from cospan.backends.llvm.views import View
from cospan.support.errors import CheckError
from cospan.types import polynomial as ring
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, as_poly, maximum, minimum

_ON_SCALARS: dict[str, Callable[[Size, Size], Size]] = {
    "minimum": minimum,
    "maximum": maximum,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}
_MAX_COEFFICIENT = 1 << 16


def folded(kind: str, operands: Sequence[Formula]) -> Formula | None:
    """The result of an elementwise operation, if its elements are sizes too."""
    views = [view for operand in operands if (view := operand.affine)]
    if len(views) != 2 or len(operands) != 2:
        return None
    try:
        sizes = _combined(kind, *views)
    except CheckError:  # It is past the limits on dims.
        return None
    if sizes is None or not all(map(_is_tame, sizes)):
        return None
    return kernel_ir.index(sizes[0], tuple(sizes[1:]), operands[0].shape)


def _combined(kind: str, first: View, second: View) -> list[Size] | None:
    a, b = ([view.offset, *view.strides] for view in (first, second))
    if kind in ("add", "subtract"):
        return list(map(operator.add if kind == "add" else operator.sub, a, b))
    is_uniform = [all(stride == 0 for stride in view.strides) for view in (first, second)]
    if kind == "multiply" and any(is_uniform):
        factor, other = (a[0], b) if is_uniform[0] else (b[0], a)
        return [factor * size for size in other]
    if kind in _ON_SCALARS and all(is_uniform) and (kind.endswith("imum") or decide_at_most(1, b[0])):
        return [_ON_SCALARS[kind](a[0], b[0]), *a[1:]]
    return None


def _is_tame(size: Size) -> bool:
    """Tensors wrap around and sizes do not, so arithmetic that looks like a hash is left alone."""
    poly = as_poly(size)
    terms = [*poly, *(term for atom in ring.nested_atoms(poly) for part in atom.operands for term in part)]
    return len(terms) <= 12 and all(len(atoms) <= 2 and abs(c) <= _MAX_COEFFICIENT for atoms, c in terms)


def ordered(flag: Formula) -> tuple[Size, Size] | None:
    """Two sizes such that the flag is `low <= high`."""
    last = flag.code[-1]
    if flag.shape or last.kind not in ("less_equal", "greater_equal"):
        return None
    first, second = (Formula((), (flag.code[arg],)).affine for arg in last.args)
    if first is None or second is None:
        return None
    return (first.offset, second.offset) if last.kind == "less_equal" else (second.offset, first.offset)
