"""How gathers, scatters and slice updates become formulas and stages, with their indices checked."""

import numpy as np

from cospan.backends.llvm.kernel_ir import Formula, apply, literal, load, size_value, views_of
from cospan.backends.llvm.lowering.scope import Scope, converted_view
from cospan.backends.llvm.steps import Failure
from cospan.backends.llvm.views import Shape, View, replaced
from cospan.ir.program import Node
from cospan.types.dims import Size
from cospan.types.tensors import bool_, i64, u64


def _checked_indices(scope: Scope, node: Node, indices: Formula, extent: Size) -> Formula:
    """The indices as i64s that count from the start. The program fails here if one is out of range."""
    shape = indices.shape
    if indices.dtype == u64:
        indices = apply("minimum", u64, indices, literal(np.iinfo(np.int64).max, u64, shape))
    indices = indices.cast(i64)
    least, greatest, early = scope.extremes(indices)
    message = f"index {{}} is out of bounds for axis {node.op['axis']} with size {{}}"
    given = least + extent if node.op.attrs.get("lowered") else least
    scope.require(-extent, least, Failure(IndexError, message, (given, extent), node.origin), early)
    scope.require(greatest, extent - 1, Failure(IndexError, message, (greatest, extent), node.origin), early)
    negative = apply("less", bool_, indices, literal(0, i64, shape))
    wrapped = apply("where", i64, negative, apply("add", i64, indices, size_value(extent, shape)), indices)
    # Another thread may change the caller's array after the check: that must not become a wild access.
    last = size_value(extent - 1, shape)
    return apply("minimum", u64, wrapped.cast(u64), last.cast(u64)).cast(i64)


def _indexed(scope: Scope, node: Node, view: View, shape: Shape, indices: Formula) -> tuple[View, Formula]:
    """The view on the axes of the gathered result, and its displacement at each point."""
    axis, batch = node.op["axis"], node.op["batch"]
    own = range(batch, len(indices.shape))
    checked = _checked_indices(scope, node, indices, shape[axis])
    displacement = apply("multiply", i64, checked, size_value(view.strides[axis], indices.shape))
    trailing = range(axis + 1, len(shape))
    result = (*shape[:axis], *indices.shape[batch:], *shape[axis + 1 :])
    axes = [*range(batch), *[None] * (axis - batch), *own, *[None] * len(trailing)]
    base = view.picking([*range(axis), *[None] * len(own), *trailing])._replace(indirect=True)
    return base, displacement._replace(boxes=displacement.boxes | scope.box).picking(axes, result)


def gather(scope: Scope, node: Node) -> list[Formula]:
    table, indices = node.inputs
    source = scope.wires[table]
    view = converted_view(source) or scope.settle(table)
    base, displacement = _indexed(scope, node, view, source.shape, scope.wires[indices])
    taken = apply("take", view.dtype, displacement, views=(base,)).cast(source.dtype)
    return [taken.broadcast(node.types[0].shape)]


def _apart_from(scope: Scope, formula: Formula, original: Formula) -> Formula:
    """The formula, computed now if it reads the memory that is about to be updated in place."""
    view = original.view
    if view and any(other.buffer is view.buffer for other in views_of(formula.code)):
        return load(scope.copy(formula), formula.shape)
    return formula


def scatter(scope: Scope, node: Node) -> list[Formula]:
    original, indices, updates = (scope.wires[wire] for wire in node.inputs)
    indices, updates = _apart_from(scope, indices, original), _apart_from(scope, updates, original)
    target = scope.allocate(original.dtype, original.shape)
    base, displacement = _indexed(scope, node, target, original.shape, indices)
    scope.store(original, target)
    kind = "put_add" if node.op["mode"] == "add" else "put"
    sink = apply(kind, original.dtype, updates.broadcast(displacement.shape), displacement, views=(base,))
    # The order of repeated indices matters, so every axis is sequential, and there is at least one.
    scope.emit(sink.broadcast(sink.shape or (1,)), len(sink.shape) or 1)
    return [load(target, node.types[0].shape)]


def update_slice(scope: Scope, node: Node) -> list[Formula]:
    original, update, position = (scope.wires[wire] for wire in node.inputs)
    axis = node.op["axis"]
    extent, length = original.shape[axis], update.shape[axis]
    start, _, early = scope.extremes(position.cast(i64))
    message = f"an update of length {{}} at {{}} is out of bounds for axis {axis} with size {{}}"
    failure = Failure(IndexError, message, (length, start, extent), node.origin)
    scope.require(0, start, failure, early)
    scope.require(start, extent - length, failure, early)
    update = _apart_from(scope, update, original)
    target = scope.copy(original)
    update = Formula(replaced(original.shape, axis, length), update.code, update.boxes | scope.box)
    scope.store(update, target.sliced(axis, start, length))
    return [load(target, node.types[0].shape)]
