"""Writes the packed program: token-wise steps on whole buffers, and the rest in loops over rows."""

from collections.abc import Sequence

from cospan.dialects.ragged.analysis import Analysis, Rows, Step
from cospan.dialects.ragged.loops import RowLoop, RowSymbols
from cospan.dialects.ragged.tables import Column, Table, packed_shape
from cospan.dialects.ragged.tokens import Tokens, combined, summed_product, token_rule
from cospan.ir.builder import Builder, Value
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.structure import EACH_ROW
from cospan.types.dims import Dim, same
from cospan.types.tensors import TensorType, i64


def packed_type(type_: TensorType, rows: Rows | None) -> TensorType:
    return (
        type_ if rows is None else TensorType(type_.dtype, packed_shape(type_.shape, rows.batch, rows.axis))
    )


class Packer:
    """Packs one program or body. The tables that it needs become its last inputs."""

    def __init__(self, analysis: Analysis, names: dict[Column, Dim]) -> None:
        self.analysis, self.names = analysis, names
        self.builder = Builder()
        self.tables: dict[Table, Value] = {}
        program = analysis.program
        self.values = {
            wire: self.builder.input(packed_type(program.types[wire], analysis.rows.get(wire)))
            for wire in program.inputs
        }
        self.users: dict[int, list[Node | None]] = {wire: [None] for wire in program.outputs}
        for step in analysis.steps:
            for wire in step.node.inputs:
                self.users.setdefault(wire, []).append(step.node)
        self.loop: RowLoop | None = None
        self.in_loop: set[int] = set()
        """The open loop's nodes, by id."""
        for step in analysis.steps:
            self.builder.stand_for(step.node)
            self._write(step)
        self.outputs = [self.value(wire) for wire in program.outputs]

    def body(self, tables: Sequence[Table]) -> Program:
        """The packed program, taking these tables, which include its own."""
        own = self.builder.inputs[: len(self.analysis.program.inputs)]
        self.builder.inputs = [*own, *(self.table(table).wire for table in tables)]
        return self.builder.finish(self.outputs)

    def table(self, table: Table) -> Value:
        if table not in self.tables:
            self.tables[table] = self.builder.input(TensorType(i64, table.shape))
        return self.tables[table]

    def value(self, wire: int) -> Value:
        """A wire's packed form if it varies by row, else the tensor itself."""
        if wire not in self.values:
            self._close_loop()
        return self.values[wire]

    def _write(self, step: Step) -> None:
        node = step.node
        if step.how == "dense":
            operands = [self.value(wire) for wire in node.inputs]
            self.values.update(
                zip(node.outputs, self.builder.append(node.op, operands, node.types, node.bodies))
            )
        elif step.how in ("merge", "split"):
            shape = packed_type(node.types[0], step.results[0]).shape
            self.values[node.outputs[0]] = self.value(node.inputs[0]).reshape(shape)
        elif step.how == "control":
            self._control(step)
        elif step.how == "scan_rows" or len(node.outputs) > 1 or not self._on_tokens(step):
            self._add_to_loop(step)

    def _on_tokens(self, step: Step) -> bool:
        tokens, kind, (wire,) = Tokens(self, step), step.node.op.kind, step.node.outputs
        only_summed = all(
            user and user.op.kind == "sum" and 0 in user.op["axis"] for user in self.users[wire]
        )
        whole = summed_product(tokens) if only_summed else None
        if whole is not None or (whole := combined(tokens)) is not None:
            self.values[wire] = whole
            return True
        # What follows a loop's work is cheapest while the row is still in cache, but a product with
        # weights is worth leaving the loop for.
        follows_loop = any(operand not in self.values for operand in step.node.inputs) and kind != "matmul"
        if follows_loop or (rule := token_rule(step.node.op)) is None or not tokens.is_flat:
            return False
        packed = rule(tokens)
        if packed is not None:
            self._define(wire, tokens.rows, packed)
        return packed is not None

    def _define(self, wire: int, rows: Rows, packed: Value) -> None:
        type_ = self.analysis.program.types[wire]
        if wire in self.analysis.rows:
            self.values[wire] = packed
        elif rows.axis is not None:
            self.values[wire] = packed.move_axis(0, rows.axis)
        elif rows.role == "share":
            self.values[wire] = packed.shaped("sum", type_.shape, axis=(0,), keepdims=False)
        else:
            self.values[wire] = packed.reshape(type_.shape)

    def _add_to_loop(self, step: Step) -> None:
        if self.loop is not None and not self._fits(self.loop, step):
            self._close_loop()
        if self.loop is None:
            self.loop = RowLoop(self.analysis, RowSymbols(step.batch, self.names), self.values)
        self.loop.write(step)
        self.in_loop.add(id(step.node))

    def _fits(self, loop: RowLoop, step: Step) -> bool:
        """Whether the step needs no more than the same row of what the loop makes."""
        for wire, axis in zip(step.node.inputs, step.axes, strict=True):
            pooled = None if wire in self.analysis.rows else loop.made.get(wire)
            if pooled is not None and (pooled.role == "share" or pooled.axis != axis):
                return False
        return same(loop.row.batch, step.batch)

    def _close_loop(self) -> None:
        loop, self.loop = self.loop, None
        assert loop is not None
        wires = [w for w in loop.made if any(id(user) not in self.in_loop for user in self.users.get(w, ()))]
        self.in_loop = set()
        parts = [loop.packed(wire) for wire in wires]
        starts, symbols = tuple(start for _, start in parts), tuple(loop.row.used.values())
        attrs = {"symbols": symbols, "limits": loop.row.limits, "starts": starts}
        op = Op(EACH_ROW, 1 + len(loop.arguments), len(wires), attrs)
        types = [packed_type(self.analysis.program.types[wire], loop.made[wire]) for wire in wires]
        body = loop.builder.finish([part for part, _ in parts])
        results = self.builder.append(op, [self.table(loop.row.table), *loop.arguments], types, (body,))
        for wire, result in zip(wires, results, strict=True):
            self._define(wire, loop.made[wire], result)

    def _control(self, step: Step) -> None:
        """A conditional or a loop whose bodies work on whole packed values."""
        node = step.node
        operands = [self.value(wire) for wire in node.inputs]
        types = [packed_type(type_, rows) for type_, rows in zip(node.types, step.results, strict=True)]
        stacks: list[int] = []
        if node.op.kind == "scan":
            # The packed axis leads, but a scan steps along the first axis.
            carries = node.op["carries"]
            for port in range(carries, carries + node.op["sequences"]):
                if node.inputs[port] in self.analysis.rows:
                    operands[port] = operands[port].move_axis(1, 0)
            stacks = [port for port in range(carries, len(types)) if step.results[port]]
            for port in stacks:
                items, steps, *fixed = types[port].shape
                types[port] = TensorType(types[port].dtype, (steps, items, *fixed))
        packers = [Packer(body, self.names) for body in step.bodies]
        tables = list(dict.fromkeys(table for packer in packers for table in packer.tables))
        bodies = tuple(packer.body(tables) for packer in packers)
        results = self.builder.append(node.op, [*operands, *map(self.table, tables)], types, bodies)
        for port, (wire, result) in enumerate(zip(node.outputs, results, strict=True)):
            self.values[wire] = result.move_axis(0, 1) if port in stacks else result
