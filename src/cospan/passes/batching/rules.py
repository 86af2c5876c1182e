"""What each operation becomes when some of its operands have one more axis, in front."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.ir.op import Op
from cospan.library.basics import broadcast, front_axes, gather, moved, positions, reshape, shape_of
from cospan.library.losses import refusing_negatives
from cospan.ops.elementwise import ELEMENTWISE
from cospan.passes.derivatives.elementwise import POINTWISE
from cospan.passes.derivatives.rules import Flags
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
        return emit(self.op.kind, *operands, **self.op.attrs | attrs)

    def stacked(self) -> list[Wire]:
        return [stacked(x, flag, self.size) for x, flag in zip(self.inputs, self.mapped)]

    def aligned(self) -> list[Wire]:
        rank = len(self.result.shape)
        return [aligned(x, rank) if flag else x for x, flag in zip(self.inputs, self.mapped)]


Rule = Callable[[Batch], Wire | None]
"""For a library definition, None means that its body is batched instead."""

RULES: dict[str, Rule] = {}
"""By primitive, and by the library definitions that must stay whole to keep their derivatives."""


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


@rule(*ELEMENTWISE, *POINTWISE, "multiply_high")
def _elementwise(batch: Batch) -> Wire:
    return batch.again(*batch.aligned())


@rule("move", "reveal")
def _move(batch: Batch) -> Wire:
    return batch.again(*batch.inputs)


@rule("sum", "prod", "max", "min", "softmax", "log_softmax", "logsumexp")
def _over_axes(batch: Batch) -> Wire:
    row = shape_of(batch.inputs[0])[1:]
    axes = front_axes(row, batch.op["axis"]) if row else ()
    return batch.again(*batch.inputs, axis=tuple(axis + 1 for axis in axes))


@rule("argmax", "argmin", "argsort", "cumsum", "cumprod", "slice", "concatenate")
def _along_axis(batch: Batch) -> Wire:
    return batch.again(*batch.stacked(), axis=batch.op["axis"] + 1)


@rule("reshape")
def _reshape(batch: Batch) -> Wire:
    return reshape(batch.inputs[0], (batch.size, *batch.result.shape))


@rule("broadcast_to")
def _broadcast_to(batch: Batch) -> Wire:
    return broadcast(batch.aligned()[0], (batch.size, *batch.result.shape))


@rule("transpose")
def _transpose(batch: Batch) -> Wire:
    return batch.again(*batch.inputs, axes=(0, *(axis + 1 for axis in batch.op["axes"])))


@rule("matmul")
def _matmul(batch: Batch) -> Wire:
    a, b = batch.aligned()
    if not batch.mapped[0] and len(shape_of(a)) == 2 and same(shape_of(b)[-1], 1):
        # One matrix product, in place of a matrix times each of many vectors.
        rows = reshape(b, shape_of(b)[:-1]) @ moved(a, [0], [1])
        return reshape(rows, (*shape_of(rows), 1))
    return a @ b


@rule("gather")
def _gather(batch: Batch) -> Wire:
    axis, shared, (x, indices) = batch.op["axis"], batch.op["batch"], batch.inputs
    if shared or all(batch.mapped):
        return batch.again(*batch.stacked(), axis=axis + 1, batch=shared + 1)
    return gather(x, indices, axis + 1) if batch.mapped[0] else moved(gather(x, indices, axis), [axis], [0])


@rule("scatter")
def _scatter(batch: Batch) -> Wire:
    axis, shared, (x, indices, updates) = batch.op["axis"], batch.op["batch"], batch.stacked()
    if shared or batch.mapped[1]:
        return batch.again(x, indices, updates, axis=axis + 1, batch=shared + 1)
    return batch.again(x, batch.inputs[1], updates, axis=axis + 1)


@rule("update_slice")
def _update_slice(batch: Batch) -> Wire:
    axis, (x, update, starts) = batch.op["axis"] + 1, batch.stacked()
    if not batch.mapped[2]:
        return batch.again(x, update, batch.inputs[2], axis=axis)
    places = refusing_negatives(aligned(starts, 1) + positions(shape_of(update)[axis]), shape_of(x)[axis])
    return emit("scatter", x, places, update, axis=axis, batch=1, mode="set")


@rule("softmax_cross_entropy")
def _cross_entropy(batch: Batch) -> Wire:
    return batch.again(*batch.stacked())


@rule("layer_norm", "rms_norm")
def _norm(batch: Batch) -> Wire | None:
    return None if any(batch.mapped[1:]) else batch.again(*batch.inputs)
