"""Writes a dense program node by node, leaving out reshapes and transposes that change nothing."""

from collections.abc import Sequence
from typing import Any

from cospan.ir.op import Op, registry
from cospan.ir.program import Node, Program, Signature, live_steps
from cospan.types.dims import Size, same_shape
from cospan.types.dtypes import DType
from cospan.types.tensors import TensorType


class Builder:
    def __init__(self) -> None:
        self.steps: list[Node] = []
        self.types: list[TensorType] = []
        self.inputs: list[int] = []
        self.source: Node | None = None
        """The node that is being rewritten, whose line and path the new ones take."""
        self._made: dict[tuple[object, ...], int] = {}

    def input(self, type_: TensorType) -> int:
        self.inputs.append(len(self.types))
        self.types.append(type_)
        return self.inputs[-1]

    def node(
        self, op: Op, operands: Sequence[int], types: Sequence[TensorType], bodies: tuple[Program, ...] = ()
    ) -> tuple[int, ...]:
        outputs = tuple(range(len(self.types), len(self.types) + len(types)))
        self.types += types
        op = Op(op.operation, len(operands), len(types), op.attrs)
        origin, path = (self.source.origin, self.source.path) if self.source else (None, ())
        self.steps.append(Node(op, tuple(operands), outputs, tuple(types), bodies, origin, path))
        return outputs

    def emit(
        self, kind: str, operands: Sequence[int], dtype: DType, shape: Sequence[Size], /, **attrs: Any
    ) -> int:
        """One primitive. Asking for the same one again gives the same wire."""
        op = Op(registry[kind], len(operands), 1, attrs)
        if (key := (op, *operands)) not in self._made:
            (self._made[key],) = self.node(op, operands, [TensorType(dtype, shape)])
        return self._made[key]

    def reshape(self, wire: int, shape: Sequence[Size]) -> int:
        type_ = self.types[wire]
        if same_shape(type_.shape, shape):
            return wire
        return self.emit("reshape", [wire], type_.dtype, shape, shape=tuple(shape))

    def transpose(self, wire: int, axes: Sequence[int]) -> int:
        type_ = self.types[wire]
        if list(axes) == sorted(axes):
            return wire
        return self.emit(
            "transpose", [wire], type_.dtype, [type_.shape[axis] for axis in axes], axes=tuple(axes)
        )

    def move_axis(self, wire: int, source: int, destination: int) -> int:
        axes = [axis for axis in range(len(self.types[wire].shape)) if axis != source]
        axes.insert(destination, source)
        return self.transpose(wire, axes)

    def slice(self, wire: int, axis: int, start: Size, size: Size) -> int:
        type_ = self.types[wire]
        shape = (*type_.shape[:axis], size, *type_.shape[axis + 1 :])
        return self.emit("slice", [wire], type_.dtype, shape, axis=axis, start=start, size=size, step=1)

    def program(self, outputs: Sequence[int]) -> Program:
        inputs, results = (tuple(self.types[wire] for wire in side) for side in (self.inputs, outputs))
        program = Program(
            self.steps, tuple(self.inputs), tuple(outputs), self.types, Signature(inputs, results)
        )
        program.steps = live_steps(program)
        return program
