"""Work that treats every token alike, done once on the packed `[sum(j0), ...]` values.

A rule returns the packed result, or None to leave the step to the loop over rows.
"""

from collections.abc import Callable
from typing import Protocol

from cospan.analysis.axes import axes_of, labels_of
from cospan.dialects.ragged.analysis import Analysis, Rows, Step
from cospan.dialects.ragged.tables import (
    Column,
    RowTable,
    Table,
    TokenTable,
    extent,
    fixed_axes,
    packed_shape,
)
from cospan.ir.builder import Builder, Value
from cospan.ir.op import Op, flat, with_trait
from cospan.ir.traits import Trait
from cospan.ops.reductions import reduced_axes
from cospan.ops.rules import BROADCAST
from cospan.types.dims import Dim, is_ragged, product, same
from cospan.types.ragged_shapes import Shape, has_ragged
from cospan.types.tensors import TensorType


class Scope(Protocol):
    analysis: Analysis
    builder: Builder

    def value(self, wire: int) -> Value: ...
    def table(self, table: Table) -> Value: ...


class Tokens:
    """One step, seen from the packed side."""

    def __init__(self, scope: Scope, step: Step) -> None:
        (rows,) = step.results
        assert rows is not None
        self.scope, self.step, self.builder = scope, step, scope.builder
        self.op, self.wires = step.node.op, step.node.inputs
        self.rows: Rows = rows
        self.shapes = [scope.analysis.shape(wire) for wire in self.wires]
        self.varying = [scope.analysis.rows.get(wire) for wire in self.wires]
        self.dtype, self.shape = step.node.types[0].dtype, step.node.types[0].shape
        self.packed = packed_shape(self.shape, step.batch, rows.axis)

    @property
    def is_flat(self) -> bool:
        """Whether every value has one ragged axis at most, and is packed the way that the step needs."""
        lined_up = all(rows is None or rows.axis == axis for rows, axis in zip(self.varying, self.step.axes))
        return lined_up and all(sum(map(is_ragged, shape)) <= 1 for shape in (*self.shapes, self.shape))

    @property
    def keeps_tokens(self) -> bool:
        """Whether the result has the same tokens as the first operand."""
        same_tokens = has_ragged(self.shape) and same(extent(self.shapes[0]), extent(self.shape))
        return same_tokens and (self.step.axes[0] is None) == (self.rows.axis is None)

    def operand(self, port: int) -> Value:
        return self.scope.value(self.wires[port])

    def packed_axis(self, port: int, axis: int) -> int:
        return 1 + fixed_axes(self.shapes[port], self.step.axes[port]).index(axis)

    def emit(self, operands: list[Value], shape: Shape | None = None, /, **changed: object) -> Value:
        shape = self.packed if shape is None else shape
        return self.builder.emit(self.op.replace(**changed), operands, TensorType(self.dtype, shape))

    def broadcastable(self, port: int) -> Value:
        """An operand of an elementwise step, laid out to broadcast against the packed result."""
        value, axis = self.operand(port), self.step.axes[port]
        padded = (1,) * (len(self.shape) - len(self.shapes[port])) + self.shapes[port]
        fixed = [padded[position] for position in fixed_axes(self.shape, self.rows.axis)]
        if has_ragged(padded):
            return value.reshape((self.packed[0], *fixed))
        if self.varying[port] is None:
            if axis is None:
                return value.reshape(fixed) if self.shapes[port] else value
            value = value.move_axis(axis, 0)
        value = value.reshape((self.step.batch, *fixed))
        if not has_ragged(self.shape):
            return value
        return value.take(self.scope.table(TokenTable("row", extent(self.shape))))


def _elementwise(t: Tokens) -> Value | None:
    return t.emit([t.broadcastable(port) for port in range(len(t.wires))])


def _broadcast_to(t: Tokens) -> Value | None:
    return t.emit([t.broadcastable(0)], shape=t.packed)


def _guard(t: Tokens) -> Value | None:
    return t.emit([t.broadcastable(0).broadcast(t.packed), t.broadcastable(1)])


def _arange(t: Tokens) -> Value | None:
    return t.scope.table(TokenTable("position", t.shape[0]))


def _size(t: Tokens) -> Value | None:
    return t.scope.table(RowTable(t.step.batch, (Column("length", t.op["value"]),))).reshape(t.packed)


def _transpose(t: Tokens) -> Value | None:
    order = [t.packed_axis(0, t.op["axes"][axis]) for axis in fixed_axes(t.shape, t.rows.axis)]
    return t.operand(0).transpose([0, *order])


def _reshape(t: Tokens) -> Value | None:
    (labels,) = labels_of(t.op, t.shapes, t.shape) or []
    if any(is_ragged(size) and label is None for size, label in zip(t.shapes[0], labels)):
        return None
    return t.operand(0).reshape(t.packed)


def _along_fixed_axis(t: Tokens) -> Value | None:
    axis = t.op["axis"]
    if not t.keeps_tokens or any(is_ragged(shape[axis]) for shape in t.shapes):
        return None
    if any(map(is_ragged, t.op.attrs.values())):
        return None
    return t.emit([t.operand(port) for port in range(len(t.wires))], axis=t.packed_axis(0, axis))


def _reduction(t: Tokens) -> Value | None:
    if not t.keeps_tokens:
        return None
    axes = tuple(t.packed_axis(0, axis) for axis in reduced_axes(t.op))
    return t.emit([t.operand(0)], axis=axes if t.op.has(Trait.REDUCTION) else axes[0])


def _matmul(t: Tokens) -> Value | None:
    """Rows of tokens by one matrix, as in a linear layer: one product for the whole batch."""
    *stack, depth, columns = t.shapes[1]
    if not t.keeps_tokens or t.varying[1] or not same(product(stack), 1) or t.step.axes[1] is not None:
        return None
    left = t.operand(0)
    count = product(left.shape[:-1])
    operands = [left.reshape((count, depth)), t.operand(1).reshape((depth, columns))]
    return t.emit(operands, (count, columns)).reshape(t.packed)


def _gather(t: Tokens) -> Value | None:
    """A lookup of every token in one table, as in an embedding."""
    if t.varying[0] or t.step.axes[0] is not None or t.op["batch"]:
        return None
    indices, axis = t.operand(1), t.op["axis"]
    shape = (*t.shapes[0][:axis], *indices.shape, *t.shapes[0][axis + 1 :])
    return t.emit([t.operand(0), indices], shape).move_axis(axis, 0)


Rule = Callable[[Tokens], Value | None]

_RULES: dict[str, Rule] = {
    **dict.fromkeys(with_trait(Trait.REDUCTION | Trait.ARG_REDUCTION), _reduction),
    **dict.fromkeys(("slice", "concatenate", "cumsum", "cumprod", "argsort"), _along_fixed_axis),
    "broadcast_to": _broadcast_to,
    "guard": _guard,
    "arange": _arange,
    "size": _size,
    "transpose": _transpose,
    "reshape": _reshape,
    "matmul": _matmul,
    "gather": _gather,
}


def token_rule(op: Op) -> Rule | None:
    is_elementwise = axes_of(op) is BROADCAST
    has_lengths = any(isinstance(part, Dim) and is_ragged(part) for part in flat(tuple(op.attrs.values())))
    return _RULES.get(op.kind, _elementwise if is_elementwise and not has_lengths else None)


def combined(t: Tokens) -> Value | None:
    """The ordinary tensor that a step makes of all the tokens of all the rows, if that is what it does."""
    if t.rows.role != "share" or has_ragged(t.shape) or not any(map(has_ragged, t.shapes)):
        return None
    if t.op.has(Trait.REDUCTION):
        fixed = fixed_axes(t.shapes[0], t.step.axes[0])
        axes = (0, *(1 + position for position, axis in enumerate(fixed) if axis in t.op["axis"]))
        shape = tuple(t.shapes[0][axis] for axis in fixed if axis not in t.op["axis"])
        return t.emit([t.operand(0)], shape, axis=axes, keepdims=False).reshape(t.shape)
    if t.scope.analysis.scatters_tokens(t.step.node) and t.is_flat:
        indices, updates = t.operand(1), t.operand(2).move_axis(0, t.op["axis"])
        return t.emit([t.operand(0), indices, updates], t.shape)
    return None


def summed_product(t: Tokens) -> Value | None:
    """For `[b, m, j0] @ [b, j0, n]`, the sum of all rows' products as `[1, m, n]`: a weight's gradient."""
    if t.op.kind != "matmul" or t.step.axes != (0, 0) or not t.is_flat or has_ragged(t.shape):
        return None
    if len(t.shape) != 3 or t.rows.axis != 0 or not is_ragged(t.shapes[1][1]):
        return None
    operands = [t.operand(0).transpose((1, 0)), t.operand(1)]
    return t.emit(operands, t.shape[1:]).reshape((1, *t.shape[1:]))
