"""Kernels: groups with their buffers numbered and their outer axes tiled. Equal ones are compiled once."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, reduce
from typing import NamedTuple

from cospan.backends.llvm.kernel_ir import WINDOWED, cost
from cospan.backends.llvm.steps import SYMBOL_PREFIX, Group, Stage
from cospan.backends.llvm.views import Buffer, Role, Shape, View, element_count, quotient, typical
from cospan.types.dims import Dim, Size, maximum
from cospan.types.tensors import DType, f32, f64, u8

TILE_ELEMENTS = 2048
"""Elements of one value in a tile: few enough for several values to stay in the first-level cache."""
WORK_PER_THREAD = 250_000
"""The least work that repays another thread. A unit is one simple operation on one element."""
SMALL_MATRIX = 32 * 1024
"""Elements of a right operand that stays in cache while the rows of the left go by."""
_WORK_OF_TRANSPOSING = 3
_WORK_OF_A_ROW = 400
"""Totalling the lanes at the end of a row, which is most of the work in a short one."""
_ROWS_WORTH_A_COPY = 8
_PRODUCT_ROWS = 96
_BLOCK_TILES, _BLOCK_ROWS = 4, 32
_VECTOR_MULTIPLE = 64
_CROSSED_TILE = 64
_TASKS_PER_THREAD = 4

Operand = tuple[Buffer, int]
"""A buffer, and an offset into it in bytes."""


class Kernel(NamedTuple):
    outer: Shape
    """The tiled axes. In the stages, `tile_extent(axis)` and `tile_origin(axis)` describe one tile."""
    stages: tuple[Stage, ...]
    scratch: tuple[Size, ...]
    """The bytes of each scratch buffer for one tile."""
    work: Size
    row: Size
    """The most elements that a stage produces for one point of the outer axes."""
    block: Size = 0
    """The extent that tiles must have on the first axis, if a stage is in blocks."""


@cache
def tile_extent(axis: int) -> Dim:
    return Dim(f"{SYMBOL_PREFIX}extent{axis}")


@cache
def tile_origin(axis: int) -> Dim:
    return Dim(f"{SYMBOL_PREFIX}origin{axis}")


@cache
def placeholder(role: Role, position: int) -> Buffer:
    return Buffer(role, u8, (), position)


class Template(NamedTuple):
    """A group that no longer names its buffers."""

    group: Group
    private: tuple[tuple[Size, DType], ...]
    """The element count and dtype of each buffer that only this group uses."""


def _size(buffer: Buffer) -> tuple[Size, DType]:
    return element_count(buffer.shape), buffer.dtype


def _scratch_numbers(stages: Sequence[Stage], private: Collection[Buffer]) -> dict[Buffer, int]:
    """A buffer takes the place of one that is done with, so that more of a tile stays in cache."""
    last = {
        buffer: time for time, stage in enumerate(stages) for buffer in stage.touched if buffer in private
    }
    numbers: dict[Buffer, int] = {}
    tenants: list[Buffer] = []
    for time, stage in enumerate(stages):
        for new in (buffer for buffer in stage.touched if buffer in last and buffer not in numbers):
            vacant = (
                number
                for number, old in enumerate(tenants)
                if _size(old) == _size(new)
                and (last[old] < time or (last[old] == time and _overwrites(stage, old, new)))
            )
            numbers[new] = number = next(vacant, len(tenants))
            tenants[number : number + 1] = [new]
    return numbers


def _overwrites(stage: Stage, old: Buffer, new: Buffer) -> bool:
    """Whether the stage reads each element of one buffer only just before it stores that of the other."""
    steps = [step for step in stage.code if any(view.buffer in (old, new) for view in step.views)]
    if [(step.kind, step.views[0].buffer) for step in steps] != [("load", old), ("store", new)]:
        return False
    return steps[0].views[0]._replace(buffer=new) == steps[1].views[0]


def template_of(group: Group, private: Collection[Buffer]) -> tuple[Template, list[Operand]]:
    operands: dict[Operand, int] = {}
    scratch = _scratch_numbers(group.stages, private)

    def numbered(view: View) -> View:
        buffer, offset = view.buffer, view.offset
        if buffer is None:
            return view
        if buffer in private:
            return view._replace(buffer=placeholder("scratch", scratch[buffer]))
        constant = offset if isinstance(offset, int) else 0
        position = operands.setdefault((buffer, constant * view.dtype.numpy.itemsize), len(operands))
        return view._replace(buffer=placeholder("operand", position), offset=offset - constant)

    stages = tuple(stage.mapped(numbered)._replace(boxes=frozenset()) for stage in group.stages)
    sizes = {number: _size(buffer) for buffer, number in scratch.items()}
    return Template(Group(group.outer, stages), tuple(sizes.values())), list(operands)


def private_buffers(group: Group, uses: Counter[Buffer]) -> set[Buffer]:
    """The temporaries that pass only between the stages of a group. `uses` counts stages."""
    inside = Counter(buffer for stage in group.stages for buffer in set(stage.touched))
    rows = element_count(group.outer)
    return {
        buffer
        for buffer, count in inside.items()
        if buffer.role == "temporary"
        and count == uses[buffer] > 1
        and quotient(element_count(buffer.shape), rows) is not None
    }


def work_of(stage: Stage) -> Size:
    if stage.product:
        return element_count(stage.shape[:-1]) * (stage.shape[-1] // 2 + cost(stage.code) + 2)
    along_rows = stage.sequential and any(view.strides[-1] == 1 for view in stage.views)
    rows = element_count(stage.shape[: stage.free]) if along_rows else 0
    transposes = len({view.strides.index(1) for view in stage.views if _is_dense(view)}) > 1
    each = cost(stage.code) + len(stage.touched) + transposes * _WORK_OF_TRANSPOSING
    return element_count(stage.shape) * each + rows * _WORK_OF_A_ROW


def _is_dense(view: View) -> bool:
    return view.buffer is not None and 1 in view.strides and 0 not in view.strides


def is_direct(stage: Stage) -> bool:
    """Whether a product is small enough to be written out in its kernel, rather than left to a library."""
    product, size = stage.code[0], element_count(stage.shape[-2:])
    if product.dtype not in (f32, f64) or not isinstance(size, int) or not 0 < size <= SMALL_MATRIX:
        return False
    if product.kind in WINDOWED or product.views[1].dtype == u8:  # Bytes are quantised blocks.
        return False
    *across, along, _ = product.views[1].strides
    rows = element_count(tuple(extent for extent, stride in zip(stage.shape, across) if stride == 0))
    is_copied = product.kind == "product" and along != 1
    return not (is_copied and isinstance(rows, int) and rows < _ROWS_WORTH_A_COPY)


def block_rows(row: Shape, free: int) -> Size:
    """How many rows make a block of a reduction. With enough, its results take little memory."""
    return maximum(_BLOCK_TILES * TILE_ELEMENTS // maximum(element_count(row), 1), _BLOCK_ROWS if free else 1)


def block_of(stages: Sequence[Stage]) -> Size:
    return next((block_rows(stage.shape[1:], stage.free - 1) for stage in stages if stage.is_in_blocks), 0)


def _reducing_its_tile(stage: Stage) -> Stage:
    if not stage.is_in_blocks:
        return stage
    axes = [*range(1, stage.free), 0, *range(stage.free, len(stage.shape))]
    return stage.picking(axes)._replace(sequential=stage.sequential + 1)


def kernel_of(template: Template) -> Kernel:
    stages = template.group.stages
    work, block = sum(map(work_of, stages)), block_of(stages)
    if len(stages) > 1 and stages[0].code[0].kind in WINDOWED:
        from cospan.backends.llvm.scheduling.bands import band_bytes

        return Kernel((), stages, band_bytes(stages), work, 1, block)
    if block != 0:
        count = min(stages[0].free, 2) if len(stages) == 1 else 1
    elif len(stages) == 1:
        stages = (stages[0].coalesced(),)
        count = 0 if stages[0].product and not is_direct(stages[0]) else stages[0].free
    else:
        stages, count = _jointly_coalesced(stages, len(template.group.outer))
    if block == 0 and isinstance(work, int) and work < 2 * WORK_PER_THREAD:
        count = 0
    # An axis that always fits a tile stays whole, so that its extent is known when compiling.
    while count > 1 and isinstance(row := _row(stages, count - 1), int) and row <= TILE_ELEMENTS:
        count -= 1
    outer = stages[0].shape[:count]
    extents = tuple(map(tile_extent, range(count)))
    scratch = []
    for elements, dtype in template.private:
        share = quotient(elements, element_count(outer))
        assert share is not None
        scratch.append(share * element_count(extents) * dtype.numpy.itemsize)
    tiles = (
        stage.mapped(lambda view: _in_tile(view, outer), (*extents, *stage.shape[count:])) for stage in stages
    )
    loops = tuple(_reducing_its_tile(stage).coalesced() for stage in tiles)
    return Kernel(outer, loops, tuple(scratch), work, _row(stages, count), block)


def _row(stages: Sequence[Stage], count: int) -> Size:
    rows = [element_count(stage.shape[count : -1 if stage.product else None]) for stage in stages]
    return reduce(maximum, rows)


def _jointly_coalesced(stages: tuple[Stage, ...], count: int) -> tuple[tuple[Stage, ...], int]:
    for axis in reversed(range(count - 1)):
        if all(stage.joins(axis) for stage in stages):
            stages, count = tuple(stage.joined(axis) for stage in stages), count - 1
    return stages, count


def _in_tile(view: View, outer: Shape) -> View:
    across = view.strides[: len(outer)]
    if view.buffer is None or view.buffer.role != "scratch":
        moved = sum(tile_origin(axis) * stride for axis, stride in enumerate(across))
        return view._replace(offset=view.offset + moved)

    def shrunk(stride: Size) -> Size:
        """A stride that steps over a whole outer axis now steps over one tile of it."""
        inside = [
            axis for axis, step in enumerate(across) if quotient(stride, step * outer[axis]) is not None
        ]
        rest = quotient(stride, element_count(tuple(outer[axis] for axis in inside)))
        assert rest is not None
        return rest * element_count(tuple(map(tile_extent, inside)))

    return view.restrided(map(shrunk, view.strides))


def choose_tiles(
    kernel: Kernel, extents: Sequence[int], work: int, row: int, block: int, threads: int
) -> tuple[int, list[int]]:
    """How many threads to use for these sizes, and the tile's extent on each outer axis."""
    first = kernel.stages[0]
    if not extents and len(kernel.stages) == 1 and (first.product or first.code[-1].kind == "attend"):
        return threads, []  # The library knows better: with few rows, a product's cost is its memory.
    workers = max(1, min(threads, work // WORK_PER_THREAD))
    if block:
        pieces = _share(workers * _TASKS_PER_THREAD, max(_share(extents[0], block), 1))
        across = (
            _share(_share(max(extent, 1), pieces), _VECTOR_MULTIPLE) * _VECTOR_MULTIPLE
            for extent in extents[1:]
        )
        return workers, [max(1, min(block, extents[0])), *across]
    points = math.prod(extents)
    if len(kernel.stages) == 1:
        wanted = _share(points, workers * _TASKS_PER_THREAD if workers > 1 else 1)
    else:
        least = _PRODUCT_ROWS if any(stage.product for stage in kernel.stages) else 1
        wanted = min(max(least, TILE_ELEMENTS // max(row, 1)), _share(points, workers))
    tiles = []
    multiple = _VECTOR_MULTIPLE if extents and _runs_in_vectors(kernel) else 1
    widest = _CROSSED_TILE if _is_crossed(kernel) and 1 < row < _CROSSED_TILE else wanted
    for extent in reversed(extents):
        pieces = max(1, _share(extent, max(min(wanted, widest), 1)))
        if pieces > 1:
            pieces = _share(pieces, workers) * workers
        tiles.append(max(1, min(extent, _share(_share(extent, pieces), multiple) * multiple)))
        wanted, widest, multiple = wanted // max(min(extent, widest), 1), wanted, 1
    return workers, tiles[::-1]


def _is_crossed(kernel: Kernel) -> bool:
    """Whether it copies short rows across memory, as in turning an image, so that tiles should be narrow."""
    (stage, *others), count = kernel.stages, len(kernel.outer)
    if (
        others
        or count < 2
        or stage.sequential
        or stage.shape[:count] != tuple(map(tile_extent, range(count)))
    ):
        return False
    views = (view for view in stage.views if view.buffer)
    return any(0 < typical(view.strides[count - 2]) < typical(view.strides[count - 1]) for view in views)


def _runs_in_vectors(kernel: Kernel) -> bool:
    """Whether neighbouring points of the last outer axis are neighbours in memory too."""
    stage = kernel.stages[0]
    last = [axis for axis, size in enumerate(stage.shape) if size == tile_extent(len(kernel.outer) - 1)]
    return any(
        step.views[0].strides[axis] == 1 for step in stage.code if step.kind == "load" for axis in last
    )


def _share(total: int, parts: int) -> int:
    return -(-total // parts)
