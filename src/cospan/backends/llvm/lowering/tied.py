"""Gathers from the packed copy of a table that is also multiplied by, so that tied weights are held once."""

from cospan.backends.llvm.kernel_ir import Formula, apply, load, size_value
from cospan.backends.llvm.lowering import indexing, matrices
from cospan.backends.llvm.lowering.blocks import block_panels, blocks_of, panel_rows, unpacked
from cospan.backends.llvm.lowering.scope import Scope, converted_view
from cospan.backends.llvm.lowering.weights import is_packed
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.panels import is_paired
from cospan.backends.llvm.runtime.target import host_target
from cospan.ir.program import Node
from cospan.ir.traits import Trait
from cospan.types.tensors import i64

_LARGE = 1 << 16
"""A table of fewer elements is not worth the slower reads."""


def gather(scope: Scope, node: Node) -> list[Formula]:
    table, indices = (scope.wires[wire] for wire in node.inputs)
    if (picked := _from_block_panels(scope, node)) is not None:
        return [picked]
    view = converted_view(table) or table.view
    array = view.buffer.array if view and view.buffer else None
    is_tied = (
        array is not None
        and array.size >= _LARGE
        and (len(table.shape), node.op["axis"]) == (2, 0)
        and (_is_multiplied(scope, node.inputs[0]) or is_packed(array))
    )
    packed = (
        matrices.packed_view(scope, view, *table.shape) if view and is_tied and view.dtype.is_float else None
    )
    if packed is None:
        return indexing.gather(scope, node)
    kernel, (rows, depth) = Kernel(host_target(), packed.dtype, packed.dtype), table.shape

    def by(kind: str, x: Formula, number: int) -> Formula:
        return apply(kind, i64, x, size_value(number, x.shape))

    # A row of the table is a column of its panel.
    row = indexing.checked_indices(scope, node, indices, rows)
    place = column = by("remainder", row, kernel.width)
    if is_paired(packed.dtype):
        lane, vector = by("remainder", column, kernel.lanes), by("floor_divide", column, kernel.lanes)
        pair = by("multiply", by("floor_divide", vector, 2), 2 * kernel.lanes)
        place = apply(
            "add", i64, pair, apply("add", i64, by("multiply", lane, 2), by("remainder", vector, 2))
        )
    panel = apply("multiply", i64, apply("subtract", i64, row, column), size_value(depth, row.shape))
    starts = load(scope.copy(apply("add", i64, panel, place)), row.shape)
    shape, rank = node.types[0].shape, len(row.shape)
    base = packed._replace(strides=(*[0] * rank, kernel.width), indirect=True)
    displacement = starts._replace(boxes=scope.box).picking([*range(rank), None], shape)
    return [apply("take", packed.dtype, displacement, views=(base,)).cast(table.dtype)]


def _from_block_panels(scope: Scope, node: Node) -> Formula | None:
    table, indices = (scope.wires[wire] for wire in node.inputs)
    found = blocks_of(scope, table, 1) if (len(table.shape), node.op["axis"]) == (2, 0) else None
    view = found[0].view if found else None
    array, depth = view.buffer.array if view and view.buffer else None, table.shape[-1]
    if not found or not view or array is None or array.size < _LARGE or not isinstance(depth, int):
        return None
    if not _is_multiplied(scope, node.inputs[0]) and not is_packed(array):
        return None
    if (panels := block_panels(scope, view, table.shape[0], depth, found[1])) is None:
        return None
    rows = indexing.checked_indices(scope, node, indices, table.shape[0])
    return unpacked(scope, panel_rows(scope, panels, rows, depth, found[1]), found[1])


def _is_multiplied(scope: Scope, table: int) -> bool:
    """Whether its transpose is the right operand of a product."""
    makers = {wire: node for node in scope.demand.nodes for wire in node.outputs}

    def source(wire: int) -> tuple[int, bool]:
        is_transposed = False
        while (node := makers.get(wire)) and (node.op.has(Trait.CONVERSION) or node.op.kind == "transpose"):
            wire, is_transposed = node.inputs[0], is_transposed ^ (node.op.kind == "transpose")
        return wire, is_transposed

    root, is_transposed = source(table)
    products = (node for node in scope.demand.nodes if node.op.kind == "matmul")
    return any(source(node.inputs[1]) == (root, not is_transposed) for node in products)
