"""How gathers, scatters and slice updates become formulas and stages, with their indices checked."""

import numpy as np

from cospan.backends.llvm.kernel_ir import (
    Formula,
    Instruction,
    apply,
    cost_per_element,
    has_seams,
    index,
    literal,
    load,
    size_value,
    views_of,
)
from cospan.backends.llvm.lowering import piecewise, sorting
from cospan.backends.llvm.lowering.blocks import blocks_of, unpacked
from cospan.backends.llvm.lowering.ranges import range_of, span
from cospan.backends.llvm.lowering.scope import Patch, Scope, converted_view
from cospan.backends.llvm.steps import Failure, Locate
from cospan.backends.llvm.views import Shape, View, element_count, is_whole, replaced
from cospan.ir.program import Node
from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, Size, maximum, minimum
from cospan.types.tensors import bool_, i64, u8, u64

_TWICE_COMPUTED = 10
"""Indices that cost no more are computed once to check them, and again to follow them."""


def _signed(indices: Formula) -> Formula:
    if indices.dtype == u64:
        indices = apply("minimum", u64, indices, literal(np.iinfo(np.int64).max, u64, indices.shape))
    return indices.cast(i64)


def _from_start(indices: Formula, extent: Size) -> Formula:
    negative = apply("less", bool_, indices, literal(0, i64, indices.shape))
    return apply(
        "where", i64, negative, apply("add", i64, indices, size_value(extent, indices.shape)), indices
    )


def checked_indices(scope: Scope, node: Node, indices: Formula, extent: Size) -> Formula:
    """The indices as i64s that count from the start. The program fails here if one is out of range."""
    shape, indices = indices.shape, _signed(indices)
    message = f"index {{}} is out of bounds for axis {node.op['axis']} with size {{}}"
    least, greatest = range_of(indices, scope.lowering.ranges)
    if decide_at_most(minimum(0, extent - 1), least) and decide_at_most(greatest, maximum(extent - 1, 0)):
        failure = Failure(IndexError, message, (least, extent), node.origin)
        scope.require_of_sizes(minimum(element_count(shape), 1), extent, failure)
        return indices
    if cost_per_element(indices.code) > _TWICE_COMPUTED:
        indices = load(scope.in_memory(indices), shape)
    least, greatest, early = scope.extremes(indices)
    given = least + extent if node.op.attrs.get("lowered") else least
    scope.require(-extent, least, Failure(IndexError, message, (given, extent), node.origin), early)
    scope.require(greatest, extent - 1, Failure(IndexError, message, (greatest, extent), node.origin), early)
    wrapped = _from_start(indices, extent)
    # Another thread may change the caller's array after the check: that must not become a wild access.
    last = size_value(extent - 1, shape)
    return apply("minimum", u64, wrapped.cast(u64), last.cast(u64)).cast(i64)


def _position(scope: Scope, node: Node, index: Formula, extent: Size) -> Size:
    """One index as a size that counts from the start. The program fails here if it is out of range."""
    message = f"index {{}} is out of bounds for axis {node.op['axis']} with size {{}}"
    at, is_lowered = index.affine.offset if index.affine else None, node.op.attrs.get("lowered")
    if at is not None and (not scope.depth or decide_at_most(0, at) is not None):
        scope.require_of_sizes(at, extent - 1, Failure(IndexError, message, (at, extent), node.origin))
        if decide_at_most(0, at):
            return at
        details = at + extent if is_lowered else at, extent
        scope.require_of_sizes(-extent, at, Failure(IndexError, message, details, node.origin))
        return at + extent * minimum(maximum(-at, 0), 1)
    if (index.code, extent) not in scope.positions:
        at = scope.read(_signed(index)) if at is None else at  # Once, so no other thread can change it.
        scope.positions[index.code, extent] = position = scope.lowering.size(extent - 1)
        scope.bound.add(position)
        failure = Failure(IndexError, message, (at + extent if is_lowered else at, extent), node.origin)
        scope.steps.append(Locate(position, at, extent, failure))
    return scope.positions[index.code, extent]


def _stretch(scope: Scope, node: Node, source: Formula, indices: Formula) -> Formula | None:
    """The gather as a slice, if it takes one position or evenly spaced ones."""
    axis, shape, view = node.op["axis"], node.types[0].shape, indices.affine
    extent = source.shape[axis]
    if node.op["batch"] or 0 in (extent, *indices.shape):
        return None
    if not indices.shape and (view or scope.depth):
        part = source.sliced(axis, _position(scope, node, indices, extent), 1)
        return part.picking([other for other in range(len(source.shape)) if other != axis], shape)
    if view is None or not indices.shape:
        return _piecewise(
            scope, node, scope.lowering.indices.get(indices._replace(boxes=frozenset()), indices)
        )
    steps, ends = [step for step in view.strides if isinstance(step, int)], span(view, indices.shape)
    if len(steps) < len(view.strides) or ends is None or not decide_at_most(0, ends[0]):
        return None
    message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
    failure = Failure(IndexError, message, (ends[1], extent), node.origin)
    if not decide_at_most(ends[1], extent - 1):  # With no indices, none is out of range.
        scope.require_of_sizes(minimum(element_count(indices.shape), ends[1] - extent + 1), 0, failure)
    if len(steps) == 1:
        return source.sliced(axis, view.offset, indices.shape[0], steps[0])
    if not converted_view(source):  # Windows overlap.
        source = load(stored := scope.settle(node.inputs[0]), source.shape)
        has_gaps = 1 not in stored.strides and 0 not in stored.strides
        if has_gaps and set(steps) == {1} and ends == (0, extent - 1) and not scope.depth:
            source = load(scope.contiguous(source), source.shape)

    def windows(old: View) -> View:
        stride, first = old.strides[axis], old.sliced(axis, view.offset, 1)
        return first.restrided((*old.strides[:axis], *(stride * s for s in steps), *old.strides[axis + 1 :]))

    return source.mapped(shape, windows)


def _piecewise(scope: Scope, node: Node, indices: Formula) -> Formula | None:
    """The gather as a formula with seams, if its indices count up but for a few jumps."""
    table, axis = node.inputs[0], node.op["axis"]
    source = scope.wires[table]
    extent = source.shape[axis]
    first, stretch = piecewise.rotation(indices, extent), piecewise.consecutive(indices)
    if first is None and stretch is None:
        return None
    *before, last = source.code
    moves = any(view.strides[axis] != 0 for view in views_of(tuple(before)))
    if moves or last.kind not in ("load", "take"):
        source = load(scope.settle(table), source.shape)
    if first is not None:
        parts = source.sliced(axis, first, extent - first), source.sliced(axis, 0, first)
        return piecewise.concatenated(parts, axis, source.shape)
    assert stretch is not None
    checked_indices(scope, node, indices, extent)
    return piecewise.gathered(source, axis, _from_start(indices, extent), *stretch)


def _indexed(scope: Scope, node: Node, view: View, shape: Shape, indices: Formula) -> tuple[View, Formula]:
    """The view on the axes of the gathered result, and its displacement at each point."""
    axis, batch = node.op["axis"], node.op["batch"]
    own = range(batch, len(indices.shape))
    checked = checked_indices(scope, node, indices, shape[axis])
    displacement = apply("multiply", i64, checked, size_value(view.strides[axis], indices.shape))
    if any(size != 1 for size in shape[batch:axis]) and displacement.shape:  # Each row would repeat the work.
        displacement = load(scope.in_memory(displacement), displacement.shape)
    trailing = range(axis + 1, len(shape))
    result = (*shape[:axis], *indices.shape[batch:], *shape[axis + 1 :])
    axes = [*range(batch), *[None] * (axis - batch), *own, *[None] * len(trailing)]
    base = view.picking([*range(axis), *[None] * len(own), *trailing])._replace(indirect=True)
    return base, displacement._replace(boxes=displacement.boxes | scope.box).picking(axes, result)


def gather(scope: Scope, node: Node) -> list[Formula]:
    table, indices = node.inputs
    source = scope.wires[table]
    if part := sorting.as_sort(scope, node) or _stretch(scope, node, source, scope.wires[indices]):
        return [piecewise.decided(part)]
    if (sizes := source.affine) and not node.op["batch"]:  # Positions are computed, and never looked up.
        base, displacement = _indexed(scope, node, sizes, source.shape, scope.wires[indices])
        return [apply("add", i64, index(base.offset, base.strides, displacement.shape), displacement)]
    last = len(source.shape) - 1
    if node.op["axis"] != last and (found := blocks_of(scope, source, last)):
        packed, format = found
        assert packed.view
        base, displacement = _indexed(scope, node, packed.view, packed.shape, scope.wires[indices])
        rows = apply("take", u8, displacement, views=(base,))
        return [unpacked(scope, rows.broadcast((*node.types[0].shape[:-1], packed.shape[-1])), format)]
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
    if scope.depth and not indices.shape and original.view and is_whole(original.view, original.shape):
        axis = node.op["axis"]
        old = original.sliced(axis, _position(scope, node, indices, original.shape[axis]), 1)
        new = updates.picking([*range(axis), None, *range(axis, len(updates.shape))], old.shape)
        new = apply("add", old.dtype, old, new) if node.op["mode"] == "add" else new
        return [_patched(scope, Patch(original, old.view, new, lambda: original))]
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
    axis, shape = node.op["axis"], node.types[0].shape
    extent, length = original.shape[axis], update.shape[axis]
    start, _, early = scope.extremes(position.cast(i64))
    message = f"an update of length {{}} at {{}} is out of bounds for axis {axis} with size {{}}"
    failure = Failure(IndexError, message, (length, start, extent), node.origin)
    for low, high in (0, start), (start, extent - length):
        if position.affine:
            scope.require_of_sizes(low, high, failure)
        else:
            scope.require(low, high, failure, early)
    if not position.affine and isinstance(start, Dim):
        scope.bound.add(start)
    inner = scope.patches.pop(node.inputs[1], None)
    part = original.sliced(axis, start, length).view

    def settle() -> Formula:
        values = inner.settle() if inner else update
        values = Formula(replaced(original.shape, axis, length), values.code, values.boxes | scope.box)
        values = _apart_from(scope, values, original)
        target = scope.copy(original)
        scope.store(values, target.sliced(axis, start, length))
        return load(target, shape)

    if inner is None:
        patch = Patch(original, part, update._replace(shape=replaced(original.shape, axis, length)), settle)
    else:
        patch = Patch(original, inner.region if inner.original.view == part else None, inner.values, settle)
    if node.outputs[0] in scope.demand.patches:
        scope.patches[node.outputs[0]] = patch
        return [original]
    if patch.region is None or original.view is None or not is_whole(original.view, original.shape):
        return [settle()]
    return [_patched(scope, patch)._replace(shape=shape)]


def _patched(scope: Scope, patch: Patch) -> Formula:
    """One store into a copy of a whole buffer, which copy elision then makes a store in place."""
    original, region, values, _ = patch
    assert region is not None
    code = list(values.code)
    for position, step in enumerate(code):
        # A row or a column that is spread over the region is set aside, so that the rest is read in place.
        view = step.views[0] if step.kind == "load" else region
        if (
            view.buffer is region.buffer
            and view != region
            and 0 in view.strides
            and not has_seams(values.code)
        ):
            shape = tuple(1 if stride == 0 else size for stride, size in zip(view.strides, values.shape))
            if shape != values.shape:
                code[position] = step.viewing([scope.copy(load(view, shape))])
    values = _apart_from(scope, Formula(values.shape, tuple(code), values.boxes | scope.box), original)
    target = scope.copy(original)
    scope.store(values, region._replace(buffer=target.buffer))
    return load(target, original.shape)


def true_places(scope: Scope, node: Node) -> list[Formula]:
    """The places past the count are left as they are, and nothing reads them."""
    mask = scope.wires[node.inputs[0]]
    (length,), places = mask.shape, scope.allocate(i64, (mask.shape[0] + 1,))
    views = places.restrided([1]), scope.contiguous(mask)
    scope.emit(Formula(mask.shape, (Instruction("places", i64, (), views),)), 1)
    scope.lowering.ranges[places.buffer] = 0, length - 1
    # Through a copy, so that the range is not taken for that of the count.
    count = scope.copy(load(View(places.buffer, i64, length, ()), ()))
    return [load(places.sliced(0, 0, length), mask.shape), load(count, ())]
