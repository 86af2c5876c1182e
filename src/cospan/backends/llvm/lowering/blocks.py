"""How quantised weights stay packed: products and gathers read the blocks, and only others unpack them."""

from cospan.backends.llvm.kernel_ir import Formula, apply, load, size_value, views_of
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.lowering.weights import packed_blocks
from cospan.backends.llvm.products.blocks import block_panel_width, panel_runs
from cospan.backends.llvm.runtime.target import host_target
from cospan.backends.llvm.steps import Step
from cospan.backends.llvm.views import Buffer, View, quotient, replaced, whole
from cospan.frontend.decomposition import decomposition
from cospan.ir.builder import op_of
from cospan.ir.program import Node
from cospan.types.blocks import FORMATS, BlockFormat
from cospan.types.dims import Size
from cospan.types.tensors import TensorType, f32, i64, u8


def dequantize(scope: Scope, node: Node) -> list[Formula]:
    return [unpacked(scope, scope.wires[node.inputs[0]], FORMATS[node.op["format"]])]


def unpacked(scope: Scope, packed: Formula, format: BlockFormat) -> Formula:
    """A buffer of weights that is filled only if some step turns out to read it."""
    source = scope.contiguous(packed)
    shape = (*packed.shape[:-1], packed.shape[-1] // format.nbytes * format.size)
    target = scope.temporary(f32, shape)

    def fill() -> list[Step]:
        op = op_of("dequantize", 1, format=format.name)
        program = decomposition(op, [TensorType(u8, packed.shape)], [TensorType(f32, shape)])
        own = Scope(scope.lowering, scope.depth)
        own.store(own.run(program, [load(source, packed.shape)])[0], whole(target))
        return own.steps

    scope.lowering.unpacked[target] = source, format
    scope.defer(target, fill)
    return load(whole(target), shape)


def blocks_of(scope: Scope, weights: Formula, axis: int) -> tuple[Formula, BlockFormat] | None:
    """The bytes that a tensor is unpacked from, if it has whole blocks along this axis."""
    view = weights.view
    if view is None or view.buffer not in scope.lowering.unpacked or view.strides[axis] != 1:
        return None
    source, format = scope.lowering.unpacked[view.buffer]
    sizes = view.offset, weights.shape[axis], *replaced(view.strides, axis, 0)
    counts = [count for size in sizes if (count := quotient(size, format.size)) is not None]
    if len(counts) < len(sizes) or not isinstance(counts[1], int):
        return None
    offset, extent, *strides = (count * format.nbytes for count in counts)
    place = source._replace(offset=source.offset + offset, strides=replaced(tuple(strides), axis, 1))
    return load(place, replaced(weights.shape, axis, extent)), format


def in_rows(scope: Scope, formula: Formula) -> View:
    """The formula in memory, contiguous along its last axis. What it repeats along another is held once."""
    if (view := formula.view) and view.strides[-1] == 1:
        return view
    views, (*lead, last) = list(views_of(formula.code)), formula.shape
    varies = (any(view.indirect or view.strides[axis] != 0 for view in views) for axis in range(len(lead)))
    shape = (*(size if kept else 1 for size, kept in zip(lead, varies)), last)
    return scope.contiguous(formula._replace(shape=shape))


def block_panels(scope: Scope, weights: View, rows: Size, depth: Size, format: BlockFormat) -> View | None:
    """Rows of blocks in the order that a product reads them, if they are one constant matrix."""
    buffer, (*batch, stride, _) = weights.buffer, weights.strides
    numbers = [size for size in (weights.offset, rows, depth, stride) if isinstance(size, int)]
    if buffer is None or buffer.array is None or len(numbers) < 4 or 0 in numbers[1:] or any(batch):
        return None
    key = buffer, format, *numbers
    if key not in scope.lowering.constants:
        array = packed_blocks(scope.lowering.slabs, buffer.array, format, *numbers)
        scope.lowering.constants[key] = Buffer("constant", u8, (array.nbytes,), array=array)
    return View(scope.lowering.constants[key], u8, 0, (0,) * len(weights.strides), indirect=True)


def panel_rows(scope: Scope, panels: View, rows: Formula, depth: int, format: BlockFormat) -> Formula:
    """The bytes of these rows, in their own order again."""
    width, count, rank = block_panel_width(host_target()), depth // format.size, len(rows.shape)
    target = scope.allocate(u8, (*rows.shape, count * format.nbytes))

    def by(kind: str, x: Formula, number: int) -> Formula:
        return apply(kind, i64, x, size_value(number, x.shape))

    lane = by("remainder", rows, width)
    panel = by("multiply", apply("subtract", i64, rows, lane), count * format.nbytes)
    for first, size, length in panel_runs(format):
        shape = (*rows.shape, count, length, size)
        starts = load(scope.copy(apply("add", i64, panel, by("multiply", lane, size))), rows.shape)
        displacement = starts._replace(boxes=scope.box).picking([*range(rank), None, None, None], shape)
        steps = (format.nbytes * (count > 1), size * (length > 1))
        source = panels._replace(offset=first * width, strides=(*[0] * rank, *(s * width for s in steps), 1))
        place = target._replace(offset=first, strides=(*target.strides[:-1], *steps, 1))
        scope.store(apply("take", u8, displacement, views=(source,)), place)
    return load(target, (*rows.shape, count * format.nbytes))
