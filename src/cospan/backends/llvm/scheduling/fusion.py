"""Fusion of two kinds, by one scheduler that brings a stage next to one that it depends on.

Failing that, it tries one that streams the same memory.

In registers: stages over the same elements become one loop, or a product's epilogue.
In cache: stages that pass whole rows to each other run together, a tile of rows at a time. This one rule
covers chained row reductions (norms, softmax), and attention's product, softmax and product. What passes
between the stages of a group then needs only a tile of memory.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

from cospan.backends.llvm.kernel_ir import (
    REDUCTIONS,
    WINDOWED,
    Assembler,
    Instruction,
    cost,
    has_seams,
    pruned,
)
from cospan.backends.llvm.lowering.scope import MAX_COST, MAX_LENGTH, MAX_VIEWS
from cospan.backends.llvm.scheduling.kernels import SMALL_MATRIX, block_of
from cospan.backends.llvm.steps import Group, Stage, Step, leaves, rewritten
from cospan.backends.llvm.views import Buffer, Shape, View, element_count, quotient, typical
from cospan.types.dims import Dim, Size, bounds, symbols

Fused = TypeVar("Fused", bound=Step)

_ATTEMPTS = 3
MAX_STAGES = 24
_SMALL_ROW = 4096
MANY_ROWS = 64
_HEAVIER = 16


@dataclass(eq=False)
class _Place(Generic[Fused]):
    fused: Fused
    time: int
    followed: bool = False


def fuse(
    steps: Sequence[Step], alone: Callable[[Stage], Fused], join: Callable[[Fused, Stage], Fused | None]
) -> list[Step]:
    """Offers each stage to those that produce what it touches, or read it too. Other steps are barriers."""
    result: list[Step] = []
    for is_stage, run in itertools.groupby(steps, lambda step: isinstance(step, Stage)):
        stretch = list(run)
        fused = _fuse([step for step in stretch if isinstance(step, Stage)], alone, join)
        result += fused if is_stage else stretch
    return result


def _fuse(
    stages: Sequence[Stage], alone: Callable[[Stage], Fused], join: Callable[[Fused, Stage], Fused | None]
) -> list[Fused]:
    places: list[_Place[Fused]] = []
    writer: dict[Buffer, _Place[Fused]] = {}
    readers: dict[Buffer, set[_Place[Fused]]] = {}
    streamer: dict[Buffer, _Place[Fused]] = {}
    for time, stage in enumerate(stages):
        touched, written, streamed = stage.touched, stage.written, stage.streamed
        producers = {writer[buffer] for buffer in touched if buffer in writer}
        before = producers.union(*(readers.get(buffer, ()) for buffer in written))
        latest = max((place.time for place in before), default=-1)
        # The stage can go up to the last thing that it waits for, or a producer can come down to it.
        near = producers.union(streamer[buffer] for buffer in streamed if buffer in streamer)
        reachable = [place for place in near if place.time >= latest or not place.followed]
        for place in sorted(reachable, key=lambda place: (place not in producers, -place.time))[:_ATTEMPTS]:
            joined = join(place.fused, stage)
            if joined is not None:
                place.fused, place.time = joined, place.time if place.time >= latest else time
                break
        else:
            place = _Place(alone(stage), time)
            places.append(place)
        for other in before - {place}:
            other.followed = True
        for buffer in touched:
            readers.setdefault(buffer, set()).add(place)
        streamer.update(dict.fromkeys(streamed, place))
        for buffer in written:
            writer[buffer], readers[buffer] = place, set()
    return [place.fused for place in sorted(places, key=lambda place: place.time)]


# Fusion in registers


def merge_stages(steps: Sequence[Step]) -> list[Step]:
    return _without_dead_stores(rewritten(steps, lambda block: fuse(block, lambda stage: stage, _merged)))


def _merged(first: Stage, second: Stage) -> Stage | None:
    fitted = _fitted(first, second)
    if fitted is None or not _meet_elementwise(first, fitted):
        return None
    if set(first.written).isdisjoint(second.touched) and not _read_alike(first, fitted):
        return None
    assembler = Assembler()
    assembler.include(first.code)
    assembler.include(fitted.code)
    stage = Stage(
        first.shape, assembler.code, first.sequential or second.sequential, first.boxes | second.boxes
    )
    fits = len(stage.code) <= MAX_LENGTH and cost(stage.code) <= MAX_COST and len(stage.touched) <= MAX_VIEWS
    return stage if fits else None


def _fitted(first: Stage, second: Stage) -> Stage | None:
    """The second stage on the axes of the first, if it can run there."""
    if first.is_reduction and second.is_reduction:
        totals = {sink.views[0].buffer for sink in (*first.sinks, *second.sinks) if sink.kind in REDUCTIONS}
        is_apart = totals.isdisjoint(set(first.touched) & set(second.touched))
        return second if is_apart and (first.shape, first.free) == (second.shape, second.free) else None
    if second.product or (first.sequential and not first.product):
        return None
    if first.product and has_seams(second.code):
        return None
    if second.sequential:
        # A reduction of everything may run on one thread, and should not hold the first stage to that.
        reduces_rows = second.free > 0 and all(sink.kind in REDUCTIONS for sink in second.sinks)
        return second if reduces_rows and not first.product and first.shape == second.shape else None
    shape = first.shape[:-1] if first.product else first.shape
    if element_count(shape) != element_count(second.shape):
        return None
    fitted = second.reshaped(shape)
    if fitted and first.product:
        return fitted.mapped(lambda view: view.restrided((*view.strides, 0)), first.shape)
    return fitted


def _read_alike(first: Stage, second: Stage) -> bool:
    streamed = second.streamed
    walks = {(view.buffer, view.strides) for view in first.views}
    return any((view.buffer, view.strides) in walks for view in second.views if view.buffer in streamed)


def _meet_elementwise(first: Stage, second: Stage) -> bool:
    """Whether all that one writes and the other touches is touched by both at the same point."""
    shared = (set(first.written) & set(second.touched)) | (set(second.written) & set(first.touched))
    if first.product and any(view.buffer in shared for view in first.product.views):
        return False
    seen: dict[Buffer | None, View] = {}
    return all(
        not view.indirect and seen.setdefault(view.buffer, view) == view
        for view in (*first.views, *second.views)
        if view.buffer in shared
    )


def _without_dead_stores(steps: list[Step]) -> list[Step]:
    """Drops the stores of values that now only pass through registers."""
    read: set[Buffer | None] = set()
    for leaf in leaves(steps):
        if isinstance(leaf, Stage):
            read.update(view.buffer for step in leaf.code for view in step.views[len(step.written) :])
        else:
            read.update(leaf.touched)

    def wanted(sink: Instruction) -> bool:
        buffer = sink.views[0].buffer
        return buffer is None or buffer.role != "temporary" or buffer in read

    def change(block: list[Step]) -> list[Step]:
        trimmed = [
            step._replace(code=pruned(step.code, wanted)) if isinstance(step, Stage) else step
            for step in block
        ]
        return [step for step in trimmed if not isinstance(step, Stage) or step.code]

    return rewritten(steps, change)


# Fusion in cache


def group_stages(steps: Sequence[Step], doubts: set[Dim]) -> list[Step]:
    """`doubts` gains the dims that keep stages apart only because they may be small."""
    uses: Counter[Buffer] = Counter()

    def join(group: Group, stage: Stage) -> Group | None:
        if stage.code[0].kind not in WINDOWED:
            return _joined(group, stage, doubts)
        from cospan.backends.llvm.scheduling.bands import chained

        if not uses:
            uses.update(buffer for leaf in leaves(steps) for buffer in set(leaf.touched))
        return chained(group, stage, uses)

    return rewritten(steps, lambda block: fuse(block, _alone, join))


def _alone(stage: Stage) -> Group:
    if stage.is_in_blocks:
        return Group(stage.shape[:1], (stage,))
    return Group(stage.shape[: stage.free] if _can_be_tiled(stage) else (), (stage,))


def _can_be_tiled(stage: Stage) -> bool:
    """A product with one large right operand is better off sharing out its columns."""
    if stage.product is None or stage.product.kind in WINDOWED:
        return stage.product is None
    size = element_count(stage.shape[-2:])
    batched = any(stride != 0 for stride in stage.product.views[1].strides[:-2])
    if isinstance(size, int):
        return size <= SMALL_MATRIX * (8 if batched else 1)
    return batched


def _joined(group: Group, stage: Stage, doubts: set[Dim]) -> Group | None:
    if len(group.stages) >= MAX_STAGES or not _can_be_tiled(stage):
        return None
    if stage.is_in_blocks:
        led = [_led_by(each, stage.shape[:1]) for each in group.stages]
        if not group.outer or None in led or block_of(group.stages) not in (0, block_of([stage])):
            return None
        if element_count(group.outer) != stage.shape[0] and group.outer[0] != stage.shape[0]:
            return None
        group = Group(stage.shape[:1], tuple(each for each in led if each))
    for count in range(len(group.outer), 0, -1):
        outer = group.outer[:count]
        fitted = _led_by(stage, outer)
        if fitted is None:
            continue
        stages = (*group.stages, fitted)
        if not _suit_blocks(stages) or not _passes_rows(outer, group.stages, fitted):
            continue
        if _keeps_parallelism(outer, stages):
            return Group(outer, stages)
        doubts.update(symbols(element_count(outer)))
    return None


def _led_by(stage: Stage, outer: Shape) -> Stage | None:
    """The stage reshaped so that its first axes are `outer`."""
    if stage.shape[: len(outer)] == outer and len(outer) <= stage.free:
        return stage
    rows = element_count(outer)
    for count in () if stage.is_in_blocks else range(1, stage.free + 1):
        rest = quotient(element_count(stage.shape[:count]), rows)
        if rest is not None:
            return stage.reshaped((*outer, *([] if rest == 1 else [rest]), *stage.shape[count:]))
    return None


def _suit_blocks(stages: Sequence[Stage]) -> bool:
    """Blocks that were sized for short rows would leave threads too few tiles of a stage with long ones."""
    blocked = [typical(element_count(stage.shape[1:])) for stage in stages if stage.is_in_blocks]
    return not blocked or all(
        typical(element_count(each.shape[1:])) <= _HEAVIER * blocked[0] for each in stages
    )


def _keeps_parallelism(outer: Shape, stages: Sequence[Stage]) -> bool:
    """Only the outer axes are shared among threads, so no stage may leave much besides one row out."""
    rows = element_count(outer)
    for stage in stages:
        inner = stage.shape[len(outer) : stage.free]
        size = element_count(inner)
        if isinstance(size, int) and size <= _SMALL_ROW:
            continue
        is_row = len(inner) == 1 and not stage.sequential
        if not is_row and (bounds(rows)[0] or 0) < MANY_ROWS:
            return False
    return True


def _passes_rows(outer: Shape, earlier: Sequence[Stage], stage: Stage) -> bool:
    """Whether each buffer that links the stage to the earlier ones is split the same way by all."""
    written = {buffer for other in earlier for buffer in other.written}
    touched = {buffer for other in earlier for buffer in other.touched}
    links: set[Buffer | None] = {*written.intersection(stage.touched), *touched.intersection(stage.written)}
    links = links or {*touched.intersection(stage.streamed)}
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
