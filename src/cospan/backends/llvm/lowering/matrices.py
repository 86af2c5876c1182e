"""How a matrix product becomes a stage, with constant weights packed once."""

from cospan.backends.llvm.kernel_ir import Formula, Instruction, apply, load
from cospan.backends.llvm.lowering.blocks import block_panels, blocks_of, in_rows
from cospan.backends.llvm.lowering.scope import Scope, converted_view
from cospan.backends.llvm.lowering.tensors import reduced
from cospan.backends.llvm.lowering.weights import packed_matrix
from cospan.backends.llvm.products.job import DEEP
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import Buffer, Shape, View
from cospan.ir.program import Node
from cospan.types.blocks import BlockFormat
from cospan.types.dims import Size
from cospan.types.tensors import bf16, f16, f32, f64, u8

_FEW_COLUMNS = 4
_SHORTEST_DOT, _LONGEST_DOT = 5, 64
_MANY_ROWS = 64
_SMALL_SIDE, _BLOCK = 32, 512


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
    if depth != 1 and (thin := _thin(scope, left, right)):
        return [thin]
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


def are_dots(shape: Shape, left: View, right: View) -> bool:
    """Whether a product is of short rows and a few columns, all contiguous."""
    is_narrow = _is_within(shape[-2], 1, _FEW_COLUMNS) and _is_within(shape[-1], _SHORTEST_DOT, _LONGEST_DOT)
    return is_narrow and left.strides[-1] == right.strides[-1] == 1 and left.dtype == right.dtype


def _is_within(size: Size, least: int, most: int) -> bool:
    return isinstance(size, int) and least <= size <= most


def _thin(scope: Scope, left: Formula, right: Formula) -> Formula | None:
    """The product, if a side of it is too short to fill the tiles of the library."""
    *batch, rows, columns, depth = shape = left.shape
    if left.dtype not in (f32, f64) or not left.view or 0 in shape or _is_quantised(scope, right):
        return None
    is_small = _is_within(rows, 2, _SMALL_SIDE) and _is_within(columns, 2, _SMALL_SIDE)
    if is_small and not batch and not _is_within(depth, 0, DEEP) and right.view and not _is_constant(right):
        return _in_blocks(scope, left, right)
    is_tall = not _is_within(rows, 0, _MANY_ROWS) and left.view.strides[-1] == 1
    if not is_tall or not _is_within(columns, 1, _FEW_COLUMNS) or _is_within(depth, 0, _SHORTEST_DOT - 1):
        return None
    along = right.view
    if along is None or along.strides[-1] != 1:
        along = in_rows(scope, right)
    if not are_dots(shape, left.view, along):
        return _summed(scope, left, load(along, shape)).picking(range(len(shape) - 1), shape[:-1])
    target = scope.allocate(left.dtype, shape[:-1])
    scope.products.add(target.buffer)
    _emit(scope, shape, Instruction("product", left.dtype, views=(left.view, along)), target)
    return load(target, shape[:-1])


def _in_blocks(scope: Scope, left: Formula, right: Formula) -> Formula:
    """A small result of long sums, as a batch of products of a known size for threads to share."""
    *shape, depth = left.shape
    blocks, rest = depth // _BLOCK, depth % _BLOCK
    parts = scope.allocate(left.dtype, (blocks, *shape))

    def split(x: Formula) -> Formula:
        return x.mapped(
            (blocks, *shape, _BLOCK),
            lambda v: v.restrided((v.strides[-1] * _BLOCK * (blocks != 1), *v.strides)),
        )

    is_along = all(x.view and x.view.strides[-1] == 1 for x in (left, right))
    if is_along and _is_within(shape[1], 0, _SMALL_SIDE // 2 - 1):
        terms = _summed(scope, split(left), split(right)).picking(range(3), (blocks, *shape))
    else:
        multiply(scope, split(left), split(right), parts)
        terms = load(parts, (blocks, *shape))
    total = reduced(scope, "sum", terms, (0,)).picking((1, 2), tuple(shape))
    if rest == 0:
        return total
    last = scope.allocate(left.dtype, total.shape)
    multiply(scope, left.sliced(2, blocks * _BLOCK, rest), right.sliced(2, blocks * _BLOCK, rest), last)
    return apply("add", left.dtype, total, load(last, total.shape))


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
    _emit(scope, shape, product, target)


def _emit(scope: Scope, shape: Shape, product: Instruction, target: View) -> None:
    code = (
        product,
        Instruction("store", target.dtype, (0,), (target.picking([*range(len(shape) - 1), None]),)),
    )
    stage = Stage(shape, code, 1, scope.box)
    # With one right operand for the whole batch, the batch is just more rows.
    shared = all(stride == 0 for stride in product.views[1].strides[:-2])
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
