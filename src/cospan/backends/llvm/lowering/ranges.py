"""Bounds on the values of integer formulas, which spare a pass over indices to check them."""

from collections.abc import Mapping

import numpy as np

from cospan.backends.llvm.kernel_ir import Formula, Instruction
from cospan.backends.llvm.views import Buffer, Shape, View
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, maximum, minimum

Range = tuple[Size, Size]
"""Both ends are included."""

_FAR = 1 << 60
_MAX_LENGTH = 40


def span(view: View, shape: Shape) -> Range | None:
    """The least and the greatest position of a view, if it has any."""
    least = greatest = view.offset
    for stride, extent in zip(view.strides, shape, strict=True):
        if decide_at_most(0, stride):
            greatest = greatest + stride * (extent - 1)
        elif decide_at_most(stride, 0):
            least = least + stride * (extent - 1)
        else:
            return None
    return least, greatest


def range_of(formula: Formula, known: Mapping[Buffer | None, Range]) -> Range:
    """`known` has the ranges of what some buffers hold. A size is taken to be far from wrapping around."""
    ranges: list[Range] = []
    for position, step in enumerate(formula.code):
        if not step.dtype.is_integer:
            ranges.append((0, 1))
            continue
        limits = np.iinfo(step.dtype.numpy)
        is_from_float = step.kind == "cast" and formula.code[step.args[0]].dtype.is_float
        is_skipped = is_from_float or position < len(formula.code) - _MAX_LENGTH
        found = None if is_skipped else _range(step, [ranges[arg] for arg in step.args], formula.shape, known)
        fits = found and all(_fits(end, limits.min, limits.max) for end in found)
        ranges.append(found if found and fits else (limits.min, limits.max))
    return ranges[-1]


def _fits(end: Size, least: int, greatest: int) -> bool:
    if isinstance(end, int):
        return least <= end <= greatest
    return least < -_FAR or bool(decide_at_most(least, end) and decide_at_most(end, greatest))


def _is_far(end: Size) -> bool:
    return isinstance(end, int) and abs(end) > _FAR


def _lesser(a: Size, b: Size) -> Size:
    if isinstance(a, int) == isinstance(b, int) or not (_is_far(a) or _is_far(b)):
        return minimum(a, b)
    far, near = (a, b) if _is_far(a) else (b, a)
    return far if far < 0 else near


def _greater(a: Size, b: Size) -> Size:
    return -_lesser(-a, -b)


def _range(
    step: Instruction, args: list[Range], shape: Shape, known: Mapping[Buffer | None, Range]
) -> Range | None:
    kind = step.kind
    if kind == "literal":
        return step.number, step.number
    if kind == "index":
        return span(step.views[0], shape)
    if kind in ("load", "take"):
        return known.get(step.views[0].buffer)
    if kind == "search":
        return 0, step.views[1].offset
    if kind == "cast" or len(args) < 2:
        return args[0] if kind == "cast" else None
    (a, b), (c, d) = args[-2:]
    if kind in ("where", "choose"):
        return _lesser(a, c), _greater(b, d)
    if kind in ("minimum", "maximum"):
        pick = _lesser if kind == "minimum" else _greater
        return pick(a, c), pick(b, d)
    if kind == "remainder" and decide_at_most(0, c):
        return 0, maximum(d - 1, 0)
    if kind == "bitwise_and" and decide_at_most(0, c):
        return 0, d
    if any(map(_is_far, (a, b, c, d))):
        return None
    if kind in ("add", "subtract"):
        return (a + c, b + d) if kind == "add" else (a - d, b - c)
    if c != d or not isinstance(c, int) or c <= 0:
        return None
    if kind == "multiply" and (c < 1 << 16 or (isinstance(a, int) and isinstance(b, int))):
        return a * c, b * c
    return (a // c, b // c) if kind == "floor_divide" else None
