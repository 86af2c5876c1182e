"""How sources, elementwise operations, changes of layout and reductions become formulas and stages."""

from collections.abc import Sequence

from cospan.backends.llvm import kernel_ir
from cospan.backends.llvm.elementwise import FUSED_ADD, WHOLE_DIVIDE
from cospan.backends.llvm.kernel_ir import Formula, Instruction, apply, has_seams, literal, load, views_of
from cospan.backends.llvm.lowering import affine, piecewise
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.lowering.weights import Owned
from cospan.backends.llvm.steps import Failure
from cospan.backends.llvm.views import Shape, element_count, replaced
from cospan.ir.program import Node
from cospan.ir.traits import Trait
from cospan.types.dims import Size
from cospan.types.tensors import DType, bool_, f32, f64, i64, u8

_MOST_PIECES = 3
_FEW_ELEMENTS = 32
_FEW_TERMS, _FEW_RESULTS = 64, 8


def constant(scope: Scope, node: Node) -> list[Formula]:
    value = node.op["value"]
    return [scope.constant(value, node.types[0].dtype, value.array.view(Owned))]


def parameter(scope: Scope, node: Node) -> list[Formula]:
    path = node.op["path"]
    return [scope.constant(path, node.types[0].dtype, scope.lowering.params[path])]


def size(scope: Scope, node: Node) -> list[Formula]:
    return [kernel_ir.size_value(node.op["value"])]


def arange(scope: Scope, node: Node) -> list[Formula]:
    shape = node.types[0].shape
    return [kernel_ir.index(0, (0 if shape == (1,) else 1,), shape)]


def elementwise(scope: Scope, node: Node) -> list[Formula]:
    kind, result = node.op.kind, node.types[0]
    operands = [scope.spread(wire, result.shape) for wire in node.inputs]
    if node.op.has(Trait.CONVERSION) and operands[0].dtype == result.dtype:
        return operands
    if result.dtype == i64 and (sizes := affine.folded(kind, operands)):
        return [sizes]
    if kind == "bitwise_and" and (true := literal(True, bool_).code) in (each.code for each in operands):
        return [operands[operands[0].code == true]]  # As when a check has passed.
    if kind == "add" and scope.lowering.fast_math:
        kind = FUSED_ADD  # Never a subtraction, so that `x * s - max(x * s)` stays at most 0.
    elif kind == "divide" and _is_whole_by_constant(*operands):
        kind = WHOLE_DIVIDE
    elif kind == "power":
        base, exponent = operands
        known = exponent.code[0].number if exponent.code[-1].kind == "literal" else None
        if known == 2:
            kind, operands = "multiply", [base, base]
        elif known == 0.5 and result.dtype in (f32, f64):
            kind, operands = "sqrt", [base]
        elif known is None and result.dtype in (f32, f64) and not scope.wires[node.inputs[1]].shape:
            # In these dtypes NumPy takes the root for a scalar 0.5. The power differs at -inf and -0.0.
            is_half = apply("equal", bool_, exponent, literal(0.5, result.dtype, result.shape))
            root, power = apply("sqrt", result.dtype, base), apply(kind, result.dtype, *operands)
            kind, operands = "where", [is_half, root, power]
        elif result.dtype.is_signed and (known is None or known < 0):
            least, _, early = scope.extremes(exponent.cast(i64))
            message = "Integers to negative integer powers are not allowed."
            scope.require(0, least, Failure(ValueError, message, (), node.origin), early)
    formula = apply(kind, result.dtype, *operands)
    return [formula._replace(boxes=formula.boxes | scope.box)]


def defined_function(scope: Scope, node: Node) -> list[Formula]:
    """An elementwise definition with a routine of its own. On complex or Python numbers, it is its body."""
    result, *others = node.types
    if others or not node.inputs:
        return scope.run_inside(node.bodies[0], [scope.wires[wire] for wire in node.inputs])
    operands = (scope.spread(wire, result.shape).cast(result.dtype) for wire in node.inputs)
    formula = apply(node.op.kind, result.dtype, *operands)
    return [formula._replace(boxes=formula.boxes | scope.box)]


def _is_whole_by_constant(dividend: Formula, divisor: Formula) -> bool:
    last = dividend.code[-1]
    if (
        last.kind != "cast"
        or not dividend.code[last.args[0]].dtype.is_integer
        or last.dtype not in (f32, f64)
    ):
        return False
    number = divisor.code[-1].number if divisor.code[-1].kind == "literal" else 0
    return bool(1 <= number < 1 << 16 and number % 0.5 == 0)


def reshape(scope: Scope, node: Node) -> list[Formula]:
    (wire,), shape = node.inputs, node.types[0].shape
    if patch := scope.patches.pop(wire, None):
        if original := patch.original.reshaped(shape):
            scope.patches[node.outputs[0]] = patch._replace(
                original=original, settle=lambda: reshaped(scope, patch.settle(), shape)
            )
            return [original]
        scope.wires[wire] = patch.settle()
    return [reshaped(scope, scope.wires[wire], shape)]


def reshaped(scope: Scope, formula: Formula, shape: Shape) -> Formula:
    result = formula.reshaped(shape) or load(scope.contiguous(formula), formula.shape).reshaped(shape)
    assert result is not None, "contiguous memory takes any shape"
    return result


def transpose(scope: Scope, node: Node) -> list[Formula]:
    return [scope.wires[node.inputs[0]].transposed(node.op["axes"])]


def broadcast_to(scope: Scope, node: Node) -> list[Formula]:
    return [scope.spread(node.inputs[0], node.types[0].shape)]


def slice_(scope: Scope, node: Node) -> list[Formula]:
    op = node.op
    extent = node.types[0].shape[op["axis"]]
    return [
        piecewise.decided(scope.wires[node.inputs[0]].sliced(op["axis"], op["start"], extent, op["step"]))
    ]


def _as_windows(parts: Sequence[Formula], axis: int, shape: Shape) -> Formula | None:
    """A stack of evenly spaced slices of one buffer is a view of it."""
    views = [part.view for part in parts if part.view and part.shape[axis] == 1]
    if len(views) != len(parts) or len(views) < 2:
        return None
    step = views[1].offset - views[0].offset
    if any(view != views[0]._replace(offset=views[0].offset + k * step) for k, view in enumerate(views)):
        return None
    return load(views[0].restrided(replaced(views[0].strides, axis, step)), shape)


def _is_read_in_place(scope: Scope, node: Node) -> bool:
    """Otherwise each part is stored by a loop of its own, which may be the epilogue of its product."""
    shape, parts = node.types[0].shape, [scope.wires[wire] for wire in node.inputs]
    if len(parts) > _MOST_PIECES or node.outputs[0] in scope.demand.stored or 0 in shape:
        return False
    if isinstance(count := element_count(shape), int) and count < _FEW_ELEMENTS:
        return False
    return not any(view.buffer in scope.products for part in parts for view in views_of(part.code))


def concatenate(scope: Scope, node: Node) -> list[Formula]:
    axis, result = node.op["axis"], node.types[0]
    parts = [
        Formula(replaced(result.shape, axis, part.shape[axis]), part.code, part.boxes | scope.box)
        for part in map(scope.wires.__getitem__, node.inputs)
    ]
    if windows := _as_windows(parts, axis, result.shape):
        return [windows]
    if _is_read_in_place(scope, node):
        return [piecewise.concatenated(parts, axis, result.shape)._replace(shape=result.shape)]
    target = scope.allocate(result.dtype, result.shape, scope.demand.orders.get(node.outputs[0]))
    start: Size = 0
    for part in parts:
        scope.store(part, target.sliced(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return [load(target, result.shape)]


def _working_dtype(dtype: DType) -> DType:
    return f32 if dtype.is_float and dtype.bits < 32 else dtype


def _last(axes: tuple[int, ...], rank: int) -> list[int]:
    """The order of axes that moves these to the end."""
    return [*(axis for axis in range(rank) if axis not in axes), *sorted(axes)]


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _across_results(scope: Scope, terms: Formula, axes: tuple[int, ...]) -> Formula:
    """In short sums over all pairs, as in distances, one side is transposed once, for vectors of results."""
    shape, count = terms.shape, element_count(tuple(terms.shape[axis] for axis in axes))
    kept = [axis for axis, size in enumerate(shape) if axis not in axes and size != 1]
    if (
        len(kept) < 2
        or not isinstance(count, int)
        or count > _FEW_TERMS
        or has_seams(terms.code)
        or 0 in shape
    ):
        return terms
    *others, last = kept

    def is_long(size: Size) -> bool:
        return not isinstance(size, int) or size >= _FEW_RESULTS

    def turned(step: Instruction) -> Instruction:
        if (
            step.kind != "load"
            or (strides := step.views[0].strides)[last] in (0, 1)
            or not is_long(shape[last])
        ):
            return step
        if not any(strides[axis] == 0 and is_long(shape[axis]) for axis in others):
            return step
        own = Formula(tuple(1 if stride == 0 else size for size, stride in zip(shape, strides)), (step,))
        return step.viewing([scope.rearranged(own, tuple(_last((last,), len(shape))))])

    return terms._replace(code=tuple(map(turned, terms.code)))


def reduced(scope: Scope, kind: str, operand: Formula, axes: tuple[int, ...]) -> Formula:
    """A reduction that keeps its axes, with extent 1."""
    shape = _without(operand.shape, axes)
    working = _across_results(scope, operand, axes).cast(_working_dtype(operand.dtype))
    target = scope.allocate(working.dtype, shape)
    sink = apply(kind, working.dtype, working, views=(target,))
    scope.emit(sink._replace(boxes=sink.boxes | scope.box).transposed(_last(axes, len(shape))), len(axes))
    return load(target, shape).cast(operand.dtype)


def _as_result(formula: Formula, node: Node, axes: tuple[int, ...]) -> list[Formula]:
    kept = [axis for axis in range(len(formula.shape)) if node.op["keepdims"] or axis not in axes]
    return [formula.picking(kept, node.types[0].shape)]


def reduction(scope: Scope, node: Node) -> list[Formula]:
    operand, axes = scope.wires[node.inputs[0]], tuple(node.op["axis"])
    buffer = (
        operand.view.buffer if operand.view and operand.dtype == i64 and len(operand.shape) == 1 else None
    )
    if node.op.kind in ("min", "max") and axes and buffer and buffer.role == "input" and not scope.depth:
        # Such an argument is likely to be indices, whose check finds the same. The copy is no size.
        end = kernel_ir.size_value(scope.extremes(operand)[node.op.kind == "max"], (1,))
        return _as_result(load(scope.copy(end), (1,)), node, axes)
    return _as_result(reduced(scope, node.op.kind, operand, axes), node, axes) if axes else [operand]


def arg_extremum(scope: Scope, node: Node) -> list[Formula]:
    operand, axis = scope.wires[node.inputs[0]], node.op["axis"]
    shape, kept = operand.shape, _without(operand.shape, (axis,))
    kind = node.op.kind
    if operand.dtype.is_bool and kind == "argmin":  # A search for a true one can stop early.
        kind, operand = "argmax", apply("invert", bool_, operand)
    values = operand.cast(u8 if operand.dtype.is_bool else _working_dtype(operand.dtype))
    place = kernel_ir.index(0, replaced((0,) * len(shape), axis, int(shape[axis] != 1)), shape)
    target = scope.allocate(i64, kept)
    sink = apply(kind, i64, values, place, views=(target,))
    scope.emit(sink._replace(boxes=sink.boxes | scope.box).transposed(_last((axis,), len(shape))), 1)
    scope.lowering.ranges[target.buffer] = 0, shape[axis] - 1
    return _as_result(load(target, kept), node, (axis,))


def cumulative(scope: Scope, node: Node) -> list[Formula]:
    operand, result = scope.wires[node.inputs[0]], node.types[0]
    working = _working_dtype(result.dtype)
    kind = f"cum{node.op['ufunc'][:3]}" if node.bodies else node.op.kind
    target = scope.allocate(working, result.shape)
    sink = apply(kind, working, operand.cast(working), views=(target,))
    order = _last((node.op["axis"],), len(result.shape))
    scope.emit(sink._replace(boxes=sink.boxes | scope.box).transposed(order), 1)
    return [load(target, result.shape).cast(result.dtype)]
