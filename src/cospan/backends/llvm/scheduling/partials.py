"""A reduction down many rows is done in blocks of them, and then over the blocks' results.

So threads can share it, memory is read in order, and a block can run while an earlier stage has its rows
in cache. The blocks depend on the sizes alone, so the result does not depend on the number of threads.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from cospan.backends.llvm.kernel_ir import REDUCTIONS, Instruction
from cospan.backends.llvm.scheduling import kernels
from cospan.backends.llvm.scheduling.kernels import block_rows, tile_origin, work_of
from cospan.backends.llvm.scheduling.nests import is_small
from cospan.backends.llvm.steps import SYMBOL_PREFIX, Branch, Repeat, Stage, Step, rewritten
from cospan.backends.llvm.views import Buffer, View, element_count, typical, whole
from cospan.types.dims import symbols
from cospan.types.tensors import f32, f64

_FEW_RESULTS = 8


def products_as_sums(steps: Sequence[Step]) -> list[Step]:
    """A vector times a matrix is a reduction too, which can share its reads with others, or slide along."""

    def change(block: list[Step]) -> list[Step]:
        stages = (step for step in block if isinstance(step, Stage) and not step.product)
        streamed = Counter(buffer for stage in stages for buffer in stage.streamed)
        return [_as_sum(step, streamed) if isinstance(step, Stage) else step for step in block]

    return rewritten(steps, change)


def _as_sum(stage: Stage, streamed: Collection[Buffer]) -> Stage:
    product, *rest = stage.code
    if product.kind != "product" or len(rest) != 1 or product.dtype not in (f32, f64):
        return stage
    left, right = product.views
    is_sliding = right.strides[-2:] in ((1, 1), (1, -1)) and 0 not in right.strides
    if right.dtype != product.dtype or not (is_sliding or (not stage.free and right.buffer in streamed)):
        return stage
    loads = (Instruction("load", product.dtype, (), (view,)) for view in (right, left))
    total = Instruction("sum", product.dtype, (2,), rest[0].views)
    return stage._replace(code=(*loads, Instruction("multiply", product.dtype, (0, 1)), total))


def split_reductions(
    steps: Sequence[Step], varying: Collection[str], depth: int = 0, loops: int = 0
) -> list[Step]:
    """`varying` names the sizes that are bound while running."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Repeat):
            result.append(step._replace(body=split_reductions(step.body, varying, depth + 1, loops + 1)))
        elif isinstance(step, Branch):
            sides = (
                split_reductions(side, varying, depth + 1, loops) for side in (step.if_true, step.if_false)
            )
            result.append(Branch(step.symbol, *sides))
        elif isinstance(step, Stage) and step.is_reduction:
            stage = step.coalesced()
            axis = None if loops and is_small(stage, loops) else _long_axis(stage, varying)
            result += [step] if axis is None else _in_blocks(stage, axis, depth)
        else:
            result.append(step)
    return result


def _long_axis(stage: Stage, varying: Collection[str]) -> int | None:
    """The reduced axis that is outermost in memory, if the stage would gain by blocks of it."""
    work, results = work_of(stage), element_count(stage.shape[: stage.free])
    if isinstance(work, int) and work < 2 * kernels.WORK_PER_THREAD:
        return None
    is_narrow = isinstance(results, int) and results < _FEW_RESULTS
    axis = stage.free if is_narrow else None
    if stream := next((view for view in stage.views if view.buffer and 0 not in view.strides), None):
        distances = list(map(typical, stream.strides))
        outermost, innermost = distances.index(max(distances)), distances.index(min(distances))
        axis = outermost if outermost >= stage.free and (is_narrow or innermost < stage.free) else axis
    if axis is None:
        return None
    row = (*stage.shape[:axis], *stage.shape[axis + 1 :])
    if any(
        name in varying or name.startswith(SYMBOL_PREFIX) for size in row for name in map(str, symbols(size))
    ):
        return None
    extent, rows = stage.shape[axis], block_rows(row, stage.free)
    return None if isinstance(extent, int) and extent < 2 * typical(rows) else axis


def _in_blocks(stage: Stage, axis: int, depth: int) -> list[Stage]:
    free = stage.shape[: stage.free]
    moved = stage.picking([axis, *(other for other in range(len(stage.shape)) if other != axis)])
    rows, others = block_rows(moved.shape[1:], len(free)), stage.sequential - 1
    blocks = (moved.shape[0] + rows - 1) // rows
    first, second = list(moved.code), list[Instruction]()
    across = range(1, len(free) + 1)

    def in_parts(sink: Instruction) -> Instruction:
        """The sink for one block. The second stage loads what it wrote."""
        parts = whole(Buffer("temporary", sink.dtype, (blocks, *free), depth=depth))
        second.append(Instruction("load", sink.dtype, (), (parts.picking([*across, 0]),)))
        offset, strides = tile_origin(0) // rows * element_count(free), (0, *parts.strides[1:], *[0] * others)
        return sink.viewing([View(parts.buffer, sink.dtype, offset, strides, indirect=True)])

    for at, sink in enumerate(moved.code):
        if sink.kind in REDUCTIONS:
            if len(sink.args) > 1:  # Places are compared by their values.
                first.append(in_parts(Instruction(sink.kind[-3:], first[sink.args[0]].dtype, sink.args[:1])))
            first[at] = in_parts(sink)
            loads = range(len(second) - len(sink.args), len(second))
            second.append(sink.taking(loads).viewing([sink.views[0].picking([*across, None])]))
    return [
        Stage(moved.shape, tuple(first), others, stage.boxes),
        Stage((*free, blocks), tuple(second), 1, stage.boxes),
    ]
