"""Work that needs a whole row, such as attention, as the body of an `each_row` loop."""

from collections.abc import Mapping
from typing import Any

from cospan.dialects.ragged.analysis import Analysis, Rows, Step
from cospan.dialects.ragged.tables import Column, RowTable, extent, fixed_axes, item_count, longest
from cospan.ir.builder import Builder, Value
from cospan.ir.program import Program
from cospan.types.dims import Dim, Size, is_ragged, substitute, symbols
from cospan.types.ragged_shapes import Shape
from cospan.types.tensors import TensorType


class RowSymbols:
    """The symbols that one loop binds for each row."""

    def __init__(self, batch: Size, names: dict[Column, Dim]) -> None:
        self.batch = batch
        self.names = names
        """Shared by all loops, so that equal layers give equal bodies."""
        self.used: dict[Column, Dim] = {}

    def _bound(self, column: Column) -> Dim:
        if column not in self.names:
            self.names[column] = Dim(f"_row_{column.kind}{len(self.names)}")
        return self.used.setdefault(column, self.names[column])

    def start(self, each: Size) -> Dim:
        """Where this row begins when every row takes up `each` items. For 1, it is the row's number."""
        return self._bound(Column("start", each))

    def of_row(self, value: Any) -> Any:
        """A size or an attribute with this row's lengths in place of the ragged dims."""
        if isinstance(value, tuple):
            return tuple(map(self.of_row, value))
        if not is_ragged(value):
            return value
        lengths = {str(s): self._bound(Column("length", s)) if is_ragged(s) else s for s in symbols(value)}
        return substitute(value, lengths)

    def row_type(self, type_: TensorType, axis: int | None) -> TensorType:
        shape = tuple(1 if position == axis else size for position, size in enumerate(type_.shape))
        return TensorType(type_.dtype, self.of_row(shape))

    @property
    def table(self) -> RowTable:
        return RowTable(self.batch, tuple(self.used))

    @property
    def limits(self) -> tuple[Size, ...]:
        return tuple(
            longest(size) if kind == "length" and isinstance(size, Dim) else item_count(self.batch, size)
            for kind, size in self.used
        )


class RowWriter:
    """Writes steps as they are for one row: the same primitives, with a batch axis of 1."""

    def __init__(self, analysis: Analysis, row: RowSymbols) -> None:
        self.analysis, self.row = analysis, row
        self.builder = Builder()
        self.held: dict[int, tuple[Value, int | None]] = {}
        """For a wire of the ragged program: its wire here, and the axis that was narrowed to this row."""

    def value(self, wire: int, axis: int | None) -> Value:
        inner, narrowed = self.held[wire]
        if axis is None or narrowed is not None:
            return inner
        return inner.slice(axis, self.row.start(1), 1)

    def write(self, step: Step) -> None:
        node = step.node
        self.builder.stand_for(node)
        axes = step.axes or (None,) * len(node.inputs)
        operands = [self.value(wire, axis) for wire, axis in zip(node.inputs, axes, strict=True)]
        narrowed = [rows and rows.axis for rows in step.results] or [None] * len(node.outputs)
        types = [self.row.row_type(type_, axis) for type_, axis in zip(node.types, narrowed, strict=True)]
        if step.how == "rows":
            attrs = {name: self.row.of_row(value) for name, value in node.op.attrs.items()}
            is_shaped = "shape" in attrs and not node.op.operation.is_users
            op = node.op.replace(**(attrs | {"shape": types[0].shape} if is_shaped else attrs))
            outputs = self.builder.append(op, operands, types)
        else:
            bodies = (self._scan_body(step),) if step.how == "scan_rows" else node.bodies
            outputs = self.builder.append(node.op, operands, types, bodies)
        self.held.update(zip(node.outputs, zip(outputs, narrowed), strict=True))

    def _scan_body(self, step: Step) -> Program:
        (body,), carries = step.bodies, step.node.op["carries"]
        writer = RowWriter(body, self.row)
        for wire in body.program.inputs:
            axis = body.rows[wire].axis if wire in body.rows else None
            writer.held[wire] = writer.builder.input(self.row.row_type(body.program.types[wire], axis)), axis
        for inner in body.steps:
            writer.write(inner)
        axes = [rows and rows.axis for rows in step.results]
        axes[carries:] = (axis and axis - 1 for axis in axes[carries:])
        return writer.builder.finish(list(map(writer.value, body.program.outputs, axes)))


class RowLoop(RowWriter):
    """A loop that is still taking steps. It cuts its rows out of packed values, and packs its results."""

    def __init__(self, analysis: Analysis, row: RowSymbols, outside: Mapping[int, Value]):
        super().__init__(analysis, row)
        self.outside = outside
        self.arguments: list[Value] = []
        self.made: dict[int, Rows] = {}

    def write(self, step: Step) -> None:
        self.builder.stand_for(step.node)
        for wire in step.node.inputs:
            if wire not in self.held:
                self._take(wire)
        super().write(step)
        self.made.update((wire, rows) for wire, rows in zip(step.node.outputs, step.results) if rows)

    def _take(self, wire: int) -> None:
        argument = self.outside[wire]
        self.arguments.append(argument)
        inner, rows = self.builder.input(argument.type), self.analysis.rows.get(wire)
        if rows is not None:
            shape = self.analysis.shape(wire)
            order, each = _packing_order(shape, rows.axis), extent(shape)
            row_shape = self.row.row_type(self.analysis.program.types[wire], rows.axis).shape
            inner = inner.slice(0, self.row.start(each), self.row.of_row(each))
            inner = inner.reshape([row_shape[axis] for axis in order])
            inner = inner.transpose([order.index(axis) for axis in range(len(order))])
        self.held[wire] = inner, rows and rows.axis

    def packed(self, wire: int) -> tuple[Value, Dim]:
        """This row's part of a packed result, and where it goes."""
        shape, axis = self.analysis.shape(wire), self.made[wire].axis
        inner = self.held[wire][0].transpose(_packing_order(shape, axis))
        fixed = (shape[position] for position in fixed_axes(shape, axis))
        return inner.reshape((self.row.of_row(extent(shape)), *fixed)), self.row.start(extent(shape))


def _packing_order(shape: Shape, batch_axis: int | None) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: (axis != batch_axis, not is_ragged(shape[axis])))
