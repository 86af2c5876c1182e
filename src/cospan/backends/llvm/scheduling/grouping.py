"""Fusion in cache: stages that pass whole rows to each other run together, a tile of rows at a time.

This one rule covers chained row reductions (norms, softmax), and attention's product, softmax and
product. What passes between the stages of a group then needs only a tile of memory.
"""

from collections.abc import Sequence
from functools import lru_cache

from cospan.backends.llvm.scheduling.kernels import SMALL_MATRIX
from cospan.backends.llvm.scheduling.ordering import fuse
from cospan.backends.llvm.steps import Group, Stage, Step, rewritten
from cospan.backends.llvm.views import Buffer, Shape, View, element_count, quotient
from cospan.types.dims import Size, bounds

MAX_STAGES = 24
_SMALL_ROW = 4096
_MANY_ROWS = 64


def group_stages(steps: Sequence[Step]) -> list[Step]:
    return rewritten(steps, lambda block: fuse(block, _alone, _joined))


def _alone(stage: Stage) -> Group:
    return Group(stage.shape[: stage.free] if _can_be_tiled(stage) else (), (stage,))


def _can_be_tiled(stage: Stage) -> bool:
    """A product with one large right operand is better off sharing out its columns."""
    if stage.product is None:
        return True
    size = element_count(stage.shape[-2:])
    batched = any(stride != 0 for stride in stage.product.views[1].strides[:-2])
    if isinstance(size, int):
        return size <= SMALL_MATRIX * (8 if batched else 1)
    return batched


def _joined(group: Group, stage: Stage) -> Group | None:
    if len(group.stages) >= MAX_STAGES or not _can_be_tiled(stage):
        return None
    for count in range(len(group.outer), 0, -1):
        outer = group.outer[:count]
        fitted = _led_by(stage, outer)
        if fitted is None:
            continue
        stages = (*group.stages, fitted)
        if _keeps_parallelism(outer, stages) and _passes_rows(outer, group.stages, fitted):
            return Group(outer, stages)
    return None


def _led_by(stage: Stage, outer: Shape) -> Stage | None:
    """The stage reshaped so that its first axes are `outer`."""
    if stage.shape[: len(outer)] == outer and len(outer) <= stage.free:
        return stage
    rows = element_count(outer)
    for count in range(1, stage.free + 1):
        rest = quotient(element_count(stage.shape[:count]), rows)
        if rest is not None:
            return stage.reshaped((*outer, *([] if rest == 1 else [rest]), *stage.shape[count:]))
    return None


def _keeps_parallelism(outer: Shape, stages: Sequence[Stage]) -> bool:
    """Only the outer axes are shared among threads, so no stage may leave much besides one row out."""
    rows = element_count(outer)
    for stage in stages:
        inner = stage.shape[len(outer) : stage.free]
        size = element_count(inner)
        if isinstance(size, int) and size <= _SMALL_ROW:
            continue
        is_row = len(inner) == 1 and not stage.sequential
        if not is_row and not (isinstance(rows, int) and rows >= _MANY_ROWS):
            return False
    return True


def _passes_rows(outer: Shape, earlier: Sequence[Stage], stage: Stage) -> bool:
    """Whether each buffer that links the stage to the earlier ones is split the same way by all."""
    written = {buffer for other in earlier for buffer in other.written}
    touched = {buffer for other in earlier for buffer in other.touched}
    links: set[Buffer | None] = {*written.intersection(stage.touched), *touched.intersection(stage.written)}
    steps: dict[Buffer | None, Shape] = {}
    for member in (*earlier, stage):
        for view in member.views:
            if view.buffer in links:
                across = view.strides[: len(outer)]
                if steps.setdefault(view.buffer, across) != across or not _is_split(
                    view, member.shape, outer
                ):
                    return False
    return True


def _is_split(view: View, shape: Shape, outer: Shape) -> bool:
    return not view.indirect and all(
        _is_digit(view.offset, view.strides, shape, axis) for axis in range(len(outer))
    )


@lru_cache(maxsize=8192)
def _is_digit(offset: Size, strides: Shape, shape: Shape, axis: int) -> bool:
    """Whether `address // stride % extent` is the position on the axis, wherever the others are.

    Two views with the same such stride can only meet at equal positions on that axis.
    """
    stride = strides[axis]
    if stride == 0 or not _never_negative(stride) or not _never_negative(offset):
        return False
    period, room = stride * shape[axis], stride - 1 - offset
    for other, (step, extent) in enumerate(zip(strides, shape, strict=True)):
        if other != axis and step != 0 and quotient(step, period) is None:
            if not _never_negative(step):
                return False
            room = room - step * (extent - 1)
    return _never_negative(room)


def _never_negative(size: Size) -> bool:
    least = bounds(size)[0]
    return least is not None and least >= 0
