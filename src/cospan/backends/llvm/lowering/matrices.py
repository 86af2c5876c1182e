"""How a matrix product becomes a stage, with constant weights packed once."""

from cospan.backends.llvm.kernel_ir import Formula, Instruction, apply, load
from cospan.backends.llvm.lowering.blocks import block_panels, blocks_of, in_rows
from cospan.backends.llvm.lowering.scope import Scope, converted_view
from cospan.backends.llvm.lowering.tensors import reduced
from cospan.backends.llvm.lowering.weights import packed_matrix
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import Buffer, Shape, View
from cospan.ir.program import Node
from cospan.types.blocks import BlockFormat
from cospan.types.dims import Size
from cospan.types.tensors import bf16, f16, f32, u8


def matmul(scope: Scope, node: Node) -> list[Formula]:
    result = node.types[0]
    *batch, rows, columns = result.shape
    depth = scope.wires[node.inputs[0]].shape[-1]
    rank = len(result.shape)
    shape = (*result.shape, depth)

    def spread(port: int, own: Shape, axes: tuple[int | None, ...]) -> Formula:
        return (
            scope.wires[node.inputs[port]].broadcast((*batch, *own)).picking([*range(rank - 2), *axes], shape)
        )

    left = spread(0, (rows, depth), (rank - 2, None, rank - 1))
    right = spread(1, (depth, columns), (None, rank - 1, rank - 2))
    # The product of the transposes, the other way round, is the transpose of the product.
    axes = [*range(rank - 2), rank - 1, rank - 2, rank]
    if not _is_quantised(scope, right) and _is_quantised(scope, weights := left.transposed(axes)):
        target = scope.allocate(result.dtype, result.shape, axes[:-1])
        multiply(scope, right.transposed(axes), weights, target.picking(axes[:-1]))
        return [load(target, result.shape)]
    if columns == 1 or depth == 1:
        return [_summed(scope, left, right).picking(range(rank), result.shape)]

    order = scope.demand.orders.get(node.outputs[0])
    flipped = order is not None and order[-1] == rank - 2
    if flipped and (_is_constant(right) or _is_quantised(scope, right)):
        order, flipped = None, False
    target = scope.allocate(result.dtype, result.shape, order)
    scope.products.add(target.buffer)
    if flipped:
        multiply(scope, right.transposed(axes), left.transposed(axes), target.picking(axes[:-1]))
    else:
        multiply(scope, left, right, target)
    return [load(target, result.shape)]


def _summed(scope: Scope, left: Formula, right: Formula) -> Formula:
    dtype = left.dtype
    working = f32 if dtype in (f16, bf16) else dtype
    terms = apply("multiply", working, left.cast(working), right.cast(working))
    return reduced(scope, "max" if dtype.is_bool else "sum", terms, (len(left.shape) - 1,)).cast(dtype)


def _stored_view(operand: Formula) -> View | None:
    """The operand in memory, where half-precision weights stay as they are under an f32 product."""
    narrow = converted_view(operand)
    return narrow if narrow and narrow.dtype in (f16, bf16) and operand.dtype == f32 else operand.view


def _is_constant(operand: Formula) -> bool:
    view = _stored_view(operand)
    return view is not None and view.buffer is not None and view.buffer.role == "constant"


def _blocks(scope: Scope, right: Formula) -> tuple[View, BlockFormat] | None:
    """The bytes of a quantised right operand, whose blocks run along either of its axes."""
    rank = len(right.shape)
    found = blocks_of(scope, right, rank - 1) or blocks_of(scope, right, rank - 2)
    view = found[0].view if found and 1 not in right.shape[-2:] else None
    return (view._replace(indirect=True), found[1]) if found and view else None


def _is_quantised(scope: Scope, right: Formula) -> bool:
    return _blocks(scope, right) is not None


def multiply(scope: Scope, left: Formula, right: Formula, target: View) -> None:
    shape, dtype = left.shape, target.dtype
    if 0 in shape[:-1]:
        return
    rank = len(shape)
    if blocks := _blocks(scope, right):
        weights, format = blocks
        is_along_depth = weights.strides[-1] == 1
        rows = in_rows(scope, left) if is_along_depth else scope.in_memory(left)
        packed = block_panels(scope, weights, shape[-2], shape[-1], format) if is_along_depth else None
        kind = "packed_product" if packed else "product"
        product = Instruction(kind, dtype, (), (rows, packed or weights), format.name.encode())
    else:
        weights = _stored_view(right) or scope.in_memory(right, (*range(rank - 2), rank - 1, rank - 2))
        packed = packed_view(scope, weights, shape[-2], shape[-1])
        operands = scope.in_memory(left), packed or weights
        product = Instruction("packed_product" if packed else "product", dtype, views=operands)
    code = product, Instruction("store", dtype, (0,), (target.picking([*range(rank - 1), None]),))
    stage = Stage(shape, code, 1, scope.box)
    # With one right operand for the whole batch, the batch is just more rows.
    shared = all(stride == 0 for stride in weights.strides[:-2])
    scope.steps.append(stage.coalesced() if shared else stage.squeezed())


def packed_view(scope: Scope, weights: View, columns: Size, depth: Size) -> View | None:
    """The weights in the order that the product reads them, if they are one constant matrix."""
    buffer, (*batch, across, down) = weights.buffer, weights.strides
    numbers = [size for size in (weights.offset, depth, columns, down, across) if isinstance(size, int)]
    if buffer is None or buffer.array is None or len(numbers) < 5 or 0 in numbers[1:]:
        return None
    if any(stride != 0 for stride in batch):
        return None
    key = buffer, *numbers
    if key not in scope.lowering.constants:
        array = packed_matrix(scope.lowering.slabs, buffer.array, *numbers)
        scope.lowering.constants[key] = Buffer("constant", u8, (array.nbytes,), array=array)
    return View(scope.lowering.constants[key], weights.dtype, 0, (0,) * len(weights.strides))
