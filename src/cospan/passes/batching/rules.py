"""What each operation becomes when some of its operands have one more axis, in front."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cospan.analysis.axes import axes_of
from cospan.frontend.wire import Wire, emit
from cospan.ir.evaluate import RuleTable
from cospan.ir.op import Op
from cospan.ir.rules import Axes
from cospan.ir.traits import Trait
from cospan.library.basics import broadcast, front_axes, gather, moved, positions, reshape, shape_of
from cospan.library.losses import refusing_negatives
from cospan.ops.rules import BROADCAST
from cospan.passes.derivatives.rules import Flags, is_pointwise
from cospan.types.dims import Size, same
from cospan.types.tensors import TensorType


def stacked(x: Wire, is_mapped: bool, size: Size) -> Wire:
    """The operand with the batch's axis, whether it had it or not."""
    return x if is_mapped else broadcast(x, (size, *shape_of(x)))


def aligned(x: Wire, rank: int) -> Wire:
    """A mapped operand whose rows have `rank` axes, so that broadcasting leaves the batch's axis alone."""
    size, *row = shape_of(x)
    return reshape(x, (size, *[1] * (rank - len(row)), *row))


@dataclass(frozen=True)
class Batch:
    """One use of an operation on `size` rows. `result` is the type of one row of what it gives."""

    op: Op
    inputs: Sequence[Wire]
    mapped: Flags
    size: Size
    result: TensorType

    def again(self, *operands: Wire, **attrs: Any) -> Wire:
        return emit(self.op.operation, *operands, **self.op.attrs | attrs)

    def stacked(self) -> list[Wire]:
        return [stacked(x, flag, self.size) for x, flag in zip(self.inputs, self.mapped)]

    def aligned(self) -> list[Wire]:
        rank = len(self.result.shape)
        return [aligned(x, rank) if flag else x for x, flag in zip(self.inputs, self.mapped)]


RULES: RuleTable[Wire | None] = RuleTable()
"""For primitives that can do better than their axes say, and definitions with derivatives of their own.

A rule that gives None leaves the operation to its axes, or else to its body.
"""


def _axes(op: Op) -> Axes | None:
    return BROADCAST if op.has(Trait.TRANSFER) or is_pointwise(op) else axes_of(op)


def can_batch(op: Op) -> bool:
    return op.outputs == 1 and (op.kind in RULES or _axes(op) is not None)


def batched(batch: Batch) -> Wire | None:
    """The operation on all rows at once, if there is a way."""
    if batch.op.kind in RULES and (result := RULES[batch.op.kind](batch)) is not None:
        return result
    if (axes := _axes(batch.op)) is None or axes.batched is None:
        return None
    operands = batch.aligned() if axes.broadcasts else batch.stacked()
    return batch.again(*operands, **axes.batched(batch.op, batch.size))


@RULES.rule("softmax", "log_softmax", "logsumexp")
def _over_axes(batch: Batch) -> Wire:
    row = shape_of(batch.inputs[0])[1:]
    axes = front_axes(row, batch.op["axis"]) if row else ()
    return batch.again(*batch.inputs, axis=tuple(axis + 1 for axis in axes))


@RULES.rule("matmul")
def _matmul(batch: Batch) -> Wire | None:
    """One matrix product, in place of a matrix times each of many vectors."""
    a, b = batch.inputs
    if batch.mapped[0] or len(shape_of(a)) != 2 or not same(shape_of(b)[-1], 1):
        return None
    rows = reshape(b, shape_of(b)[:-1]) @ moved(a, [0], [1])
    return reshape(rows, (*shape_of(rows), 1))


@RULES.rule("gather")
def _gather(batch: Batch) -> Wire | None:
    """A table or indices that the rows share are not repeated."""
    axis, (x, indices) = batch.op["axis"], batch.inputs
    if batch.op["batch"] or all(batch.mapped):
        return None
    return gather(x, indices, axis + 1) if batch.mapped[0] else moved(gather(x, indices, axis), [axis], [0])


@RULES.rule("guard")
def _guard(batch: Batch) -> Wire:
    """Its result has the shape of its first operand alone."""
    return batch.again(batch.stacked()[0], batch.aligned()[1])


@RULES.rule("scatter")
def _scatter(batch: Batch) -> Wire | None:
    if batch.op["batch"] or batch.mapped[1]:
        return None
    x, _, updates = batch.stacked()
    return batch.again(x, batch.inputs[1], updates, axis=batch.op["axis"] + 1)


@RULES.rule("update_slice")
def _update_slice(batch: Batch) -> Wire:
    axis, (x, update, starts) = batch.op["axis"] + 1, batch.stacked()
    if not batch.mapped[2]:
        return batch.again(x, update, batch.inputs[2], axis=axis)
    places = refusing_negatives(aligned(starts, 1) + positions(shape_of(update)[axis]), shape_of(x)[axis])
    return emit("scatter", x, places, update, axis=axis, batch=1, mode="set")


@RULES.rule("softmax_cross_entropy", "pooling_by_input")
def _all_stacked(batch: Batch) -> Wire:
    return batch.again(*batch.stacked())


@RULES.rule("layer_norm", "rms_norm", "convolution", "transposed_convolution", "pooling")
def _along_first(batch: Batch) -> Wire | None:
    return None if any(batch.mapped[1:]) else batch.again(*batch.inputs)


@RULES.rule("convolution_by_input")
def _convolution_by_input(batch: Batch) -> Wire | None:
    return None if batch.mapped[1] else batch.again(*batch.inputs, shape=(batch.size, *batch.result.shape))
