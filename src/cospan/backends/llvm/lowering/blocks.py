"""How quantised weights stay packed: products and gathers read the blocks, and only others unpack them."""

from cospan.backends.llvm.kernel_ir import Formula, load
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.steps import Step
from cospan.backends.llvm.views import quotient, replaced, whole
from cospan.frontend.decomposition import decomposition
from cospan.ir.builder import op_of
from cospan.ir.program import Node
from cospan.types.blocks import FORMATS, BlockFormat
from cospan.types.tensors import TensorType, f32, u8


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
