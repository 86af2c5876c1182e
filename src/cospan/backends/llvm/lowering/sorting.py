"""Sorts and searches. A gather by an argsort of the same rows is a sort of their values."""

from collections.abc import Callable

from cospan.backends.llvm.kernel_ir import SORTS, Formula, Instruction, apply, literal, load, size_value
from cospan.backends.llvm.lowering.ranges import span
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.steps import Stage, Step, leaves, stage_of
from cospan.backends.llvm.views import Buffer, Shape, View, quotient, whole
from cospan.ir.program import Node
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, maximum, minimum, symbols
from cospan.types.tensors import DType, bool_, f32, i32, i64, u64

_Range = tuple[Size, Size]

_FEW = 64
"""Up to so many values are compared with one by one, and not searched."""


def _widened(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else i32


def _along(operand: Formula, axis: int, change: Callable[[Formula], Formula]) -> list[Formula]:
    order = [*(other for other in range(len(operand.shape)) if other != axis), axis]
    return [change(operand.transposed(order)).transposed([order.index(each) for each in range(len(order))])]


def _positions(scope: Scope, rows: Formula, pivots: _Range | None = None) -> Formula:
    keys = rows.cast(_widened(rows.dtype) if rows.dtype.is_float else u64 if rows.dtype == u64 else i64)
    result = _sorted(scope, "argsort", keys, i64, pivots)
    assert result.view
    scope.lowering.ranges[result.view.buffer] = 0, rows.shape[-1] - 1
    if pivots is None:
        scope.lowering.orders[result.view] = rows
    return result


def _values(scope: Scope, rows: Formula, pivots: _Range | None = None) -> Formula:
    dtype = _widened(rows.dtype)
    return _sorted(scope, "sort", rows.cast(dtype), dtype, pivots).cast(rows.dtype)


def argsort(scope: Scope, node: Node) -> list[Formula]:
    return _along(scope.wires[node.inputs[0]], node.op["axis"], lambda rows: _positions(scope, rows))


def partition(scope: Scope, node: Node) -> list[Formula]:
    operand, *others = (scope.wires[wire] for wire in node.inputs)
    if others:  # Complex numbers.
        return scope.run_inside(node.bodies[0], [operand, *others])
    change, pivots = _positions if node.op["positions"] else _values, (node.op["first"], node.op["last"])
    return _along(operand, node.op["axis"], lambda rows: change(scope, rows, pivots))


def as_sort(scope: Scope, node: Node) -> Formula | None:
    table, indices = (scope.wires[wire] for wire in node.inputs)
    rows, last = scope.lowering.orders.get(indices.view), len(table.shape) - 1
    if rows is None or node.op["axis"] != last or node.op["batch"] != last:
        return None
    if rows.code != table.code or not rows.shape == table.shape == indices.shape:
        return None
    return _values(scope, table)


def _sorted(scope: Scope, kind: str, keys: Formula, dtype: DType, pivots: _Range | None) -> Formula:
    """The stage waits until it is known which places of each row are read, if any.

    With `pivots`, only those places are sorted, and the others are on their proper sides.
    """
    shape, source, box = keys.shape, scope.contiguous(keys), scope.box
    result = scope.temporary(dtype, shape)

    def fill() -> list[Step]:
        read = _places_read(scope, result)
        wanted = (View(None, i64, end, (0,) * len(shape)) for end in (*(pivots or read), *read))
        sink = Instruction(kind, keys.dtype, views=(whole(result), source, *wanted))
        return [] if 0 in shape else [stage_of(Formula(shape, (sink,), box), 1)]

    scope.defer(result, fill)
    return load(whole(result), shape)


def _places_read(scope: Scope, rows: Buffer) -> _Range:
    length = rows.shape[-1]
    readers: list[Formula | Stage] = list(scope.results)
    for leaf in leaves(scope.steps):
        if rows in leaf.touched:
            if not isinstance(leaf, Stage):
                return 0, length
            readers.append(leaf)
    first: Size = length
    last: Size = 0
    for reader in readers:
        for step in reader.code:
            for view in (view for view in step.views if view.buffer is rows):
                ends = _in_row(view, reader.shape, length) if step.kind in ("load", *SORTS) else None
                if ends is None:
                    return 0, length
                first, last = minimum(first, ends[0]), maximum(last, ends[1] + 1)
    return first, last


def _in_row(view: View, shape: Shape, length: Size) -> tuple[Size, Size] | None:
    strides = (stride if quotient(stride, length) is None else 0 for stride in view.strides)
    ends = span(view.restrided(strides), shape)
    if ends is None or not symbols(ends[0]) | symbols(ends[1]) <= symbols(length):
        return None
    return ends if decide_at_most(0, ends[0]) and decide_at_most(ends[1], length - 1) else None


def count_before(scope: Scope, node: Node) -> list[Formula]:
    table, values = (scope.wires[wire] for wire in node.inputs)
    start = scope.contiguous(table.cast(_widened(table.dtype)))
    return [_search(scope, start, table.shape[0], values, node.op["side"])]


def _search(scope: Scope, table: View, length: Size, values: Formula, side: str) -> Formula:
    code, nowhere = values.cast(table.dtype).code, (0,) * len(values.shape)
    views = table._replace(strides=nowhere, indirect=True), View(None, i64, length, nowhere)
    search = Instruction("search", i64, (len(code) - 1,), views, side.encode())
    return Formula(values.shape, (*code, search), values.boxes | scope.box)


def is_among(scope: Scope, node: Node) -> list[Formula]:
    values, known = (scope.wires[wire] for wire in node.inputs)
    (count,), dtype = known.shape, _widened(known.dtype)
    if decide_at_most(count, _FEW):
        return scope.run_inside(node.bodies[0], [values, known])
    # One more entry gives a value that is past the end something to read.
    table = scope.allocate(dtype, (count + 1,))
    scope.store(_values(scope, known.cast(dtype)), table.sliced(0, 0, count))
    scope.store(literal(0, dtype, (1,)), table.sliced(0, count, 1))
    place = _search(scope, table, count, values, "left")
    entry = apply("take", dtype, place, views=place.code[-1].views[:1])
    is_inside = apply("less", bool_, place, size_value(count, values.shape))
    return [apply("bitwise_and", bool_, is_inside, apply("equal", bool_, entry, values.cast(dtype)))]
