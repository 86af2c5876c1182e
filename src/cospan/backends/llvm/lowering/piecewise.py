"""Concatenations, rolls and padding as formulas, so that a stencil reads them in place.

They are made of `SEAMS`, which change only at a few places along one axis. A loop along that axis is cut
there, and between two cuts it reads contiguous memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cospan.backends.llvm.kernel_ir import (
    SEAMS,
    Assembler,
    Formula,
    Instruction,
    apply,
    index,
    literal,
    pruned,
    size_value,
)
from cospan.backends.llvm.lowering.ranges import span
from cospan.backends.llvm.views import Shape, View, replaced
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size
from cospan.types.tensors import bool_, i64

_BORDER = 16
"""So many elements at an end of an axis may be read one at a time."""


def _along(axis: int, shape: Shape, offset: Size, slope: Size = 1) -> View:
    return View(None, i64, offset, replaced((0,) * len(shape), axis, 0 if shape[axis] == 1 else slope))


def _displaced(read: Formula, by: Formula) -> Formula:
    """A load or a take, that many elements further on."""
    last = read.code[-1]
    if last.args:
        by = apply("add", i64, _ending_at(read, last.args[0]), by)
    taken = apply("take", last.dtype, by, views=(last.views[0]._replace(indirect=True),))
    return taken._replace(boxes=taken.boxes | read.boxes)


def _ending_at(formula: Formula, position: int) -> Formula:
    code = pruned((*formula.code, Instruction("store", formula.dtype, (position,))), lambda sink: True)
    return formula._replace(code=code[:-1])


def concatenated(parts: Sequence[Formula], axis: int, shape: Shape) -> Formula:
    # Slicing gives an axis of 1 the stride of 0 that broadcasting counts on.
    result, start = parts[0].sliced(axis, 0, shape[axis]), parts[0].shape[axis]
    for part in parts[1:]:
        seam = Formula(shape, (Instruction("before", bool_, (), (_along(axis, shape, -start),)),))
        later = part.sliced(axis, -start, shape[axis])
        rolled = _as_one_read(result, later, seam, axis, start, part.shape[axis])
        result = rolled or apply("choose", later.dtype, seam, result._replace(shape=shape), later)
        start = start + part.shape[axis]
    return decided(result)


def _as_one_read(
    first: Formula, second: Formula, seam: Formula, axis: int, start: Size, rest: Size
) -> Formula | None:
    """Two parts of one buffer, as in a roll, differ only in a displacement, and need no branch."""
    one, other = first.code[-1], second.code[-1]
    if one.kind not in ("load", "take") or one.kind != other.kind or first.code[:-1] != second.code[:-1]:
        return None
    (early,), (late,) = one.views, other.views
    # A part of one element has no stride of its own.
    if start == 1:
        early = early.restrided(replaced(early.strides, axis, late.strides[axis]))
    elif rest == 1:
        stride = early.strides[axis]
        late = late._replace(
            offset=late.offset - start * stride, strides=replaced(late.strides, axis, stride)
        )
    if early._replace(offset=late.offset) != late:
        return None
    shape = seam.shape
    by = apply("where", i64, seam, size_value(early.offset - late.offset, shape), literal(0, i64, shape))
    return _displaced(second._replace(code=(*second.code[:-1], other.viewing([late]))), by)


def decided(formula: Formula) -> Formula:
    """The formula without the seams that lie outside it."""
    code, shape = formula.code, formula.shape
    known = {at: value for at, step in enumerate(code) if (value := _throughout(step, shape)) is not None}
    if not known:
        return formula
    assembler, moved = Assembler(), list[int]()
    for at, step in enumerate(code):
        if at in known:
            moved.append(assembler.include(literal(known[at], step.dtype).code))
        elif step.kind in ("choose", "where") and step.args[0] in known:
            moved.append(moved[step.args[1 if known[step.args[0]] else 2]])
        else:
            moved.append(assembler.add(step.taking([moved[arg] for arg in step.args])))
    return _ending_at(formula._replace(code=assembler.code), moved[-1])


def _throughout(step: Instruction, shape: Shape) -> bool | None:
    if step.kind not in SEAMS:
        return None
    spans = [span(view, shape) for view in step.views]
    if all(ends and decide_at_most(0, ends[0]) for ends in spans):
        return False
    return True if step.kind == "before" and spans[0] and decide_at_most(spans[0][1], -1) else None


def rotation(indices: Formula, extent: Size) -> Size | None:
    """The first of the indices, if they are `(arange(extent) + shift) % extent`."""
    last = indices.code[-1]
    if indices.shape != (extent,) or last.kind != "remainder":
        return None
    places, period = (Formula(indices.shape, (indices.code[arg],)).affine for arg in last.args)
    if places is None or period is None or (places.strides, period.strides) != ((1,), (0,)):
        return None
    if period.offset != extent or extent == 0:
        return None
    is_back = isinstance(places.offset, int) and places.offset < 0 and decide_at_most(-places.offset, extent)
    return extent + places.offset if is_back else places.offset % extent


class _Line(NamedTuple):
    offset: Size
    slope: int

    def plus(self, other: "_Line", sign: int) -> "_Line":
        return _Line(self.offset + sign * other.offset, self.slope + sign * other.slope)


def _interior(indices: Formula) -> tuple[_Line, list[_Line]] | None:
    """What a vector of clamped, wrapped or mirrored positions is, wherever no line of a list is negative."""
    lines: list[_Line] = []
    limits: list[_Line] = []
    for step in indices.code:
        args = [lines[arg] for arg in step.args]
        if (view := Formula(indices.shape, (step,)).affine) and isinstance(view.strides[0], int):
            lines.append(_Line(view.offset, view.strides[0]))
        elif step.kind in ("add", "subtract"):
            lines.append(args[0].plus(args[1], 1 if step.kind == "add" else -1))
        elif step.kind in ("minimum", "maximum"):
            greater, lesser = sorted(args, key=lambda line: line.slope, reverse=step.kind == "maximum")
            lines.append(greater if step.kind == "maximum" else lesser)
            limits.append(greater.plus(lesser, -1))
        elif step.kind == "remainder" and args[1].slope == 0:
            lines.append(args[0])
            limits += [args[0], args[1].plus(args[0], -1).plus(_Line(1, 0), -1)]
        else:
            return None
    return lines[-1], list(dict.fromkeys([*limits, lines[-1]]))


def consecutive(indices: Formula) -> tuple[Size, tuple[View, ...]] | None:
    """For indices that count up but for a few at the ends: their offset, and the limits of that stretch."""
    found = _interior(indices) if len(indices.shape) == 1 and indices.shape != (1,) else None
    if found is None or found[0].slope != 1:
        return None
    (count,), views = indices.shape, tuple(_along(0, indices.shape, *limit) for limit in found[1])
    border = max(_BORDER, count // 64) if isinstance(count, int) else _BORDER
    spans = (span(view, indices.shape) for view in views)
    return (found[0].offset, views) if all(s and decide_at_most(-border, s[0]) for s in spans) else None


def gathered(read: Formula, axis: int, checked: Formula, offset: Size, limits: tuple[View, ...]) -> Formula:
    """A read at `consecutive` indices, which must not change along the axis but by its own stride."""
    (count,), stride = checked.shape, read.code[-1].views[0].strides[axis]
    drift = apply("pinned", i64, apply("subtract", i64, checked, index(offset, (1,), (count,))), views=limits)
    part = read.sliced(axis, offset, count)
    by = apply("multiply", i64, drift, size_value(stride, (count,)))
    return _displaced(
        part, by.picking([0 if each == axis else None for each in range(len(part.shape))], part.shape)
    )
