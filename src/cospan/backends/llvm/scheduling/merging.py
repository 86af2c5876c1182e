"""Fusion in registers: stages over the same elements become one loop, or a product's epilogue."""

from collections.abc import Sequence

from cospan.backends.llvm.kernel_ir import REDUCTIONS, Assembler, Instruction, cost, pruned
from cospan.backends.llvm.lowering.scope import MAX_COST, MAX_LENGTH, MAX_VIEWS
from cospan.backends.llvm.scheduling.ordering import fuse
from cospan.backends.llvm.steps import Stage, Step, leaves, rewritten
from cospan.backends.llvm.views import Buffer, View, element_count


def merge_stages(steps: Sequence[Step]) -> list[Step]:
    return _without_dead_stores(rewritten(steps, lambda block: fuse(block, lambda stage: stage, _merged)))


def _merged(first: Stage, second: Stage) -> Stage | None:
    fitted = _fitted(first, second)
    if fitted is None or not _meet_elementwise(first, fitted):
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
    if second.product or (first.sequential and not first.product):
        return None
    if second.sequential:
        # A reduction of everything runs on one thread, and should not hold the first stage to that.
        reduces_rows = second.free > 0 and all(sink.kind in REDUCTIONS for sink in second.sinks)
        return second if reduces_rows and not first.product and first.shape == second.shape else None
    shape = first.shape[:-1] if first.product else first.shape
    if element_count(shape) != element_count(second.shape):
        return None
    fitted = second.reshaped(shape)
    if fitted and first.product:
        return fitted.mapped(lambda view: view.restrided((*view.strides, 0)), first.shape)
    return fitted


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
