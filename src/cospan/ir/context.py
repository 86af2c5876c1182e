"""What a rule is told about the node that it handles. Each back end and analysis adds what it alone needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cospan.ir.program import Node
from cospan.types.dims import Size
from cospan.types.tensors import DType, TensorType


@dataclass(slots=True)
class NodeContext:
    """A node, with the `types` of its program's wires. Subscripts read its attributes."""

    node: Node
    types: Sequence[TensorType] | Mapping[int, TensorType]

    def __getitem__(self, attribute: str) -> Any:
        return self.node.op.attrs[attribute]

    @property
    def kind(self) -> str:
        return self.node.op.kind

    @property
    def dtype(self) -> DType:
        """That of the result."""
        return self.node.types[0].dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        """That of the result."""
        return self.node.types[0].shape

    @property
    def shapes(self) -> list[tuple[Size, ...]]:
        """Those of the operands."""
        return [self.types[wire].shape for wire in self.node.inputs]

    @property
    def axes(self) -> tuple[int, ...]:
        """The attribute `axis`, whether it names one axis or several."""
        return self["axis"] if isinstance(self["axis"], tuple) else (self["axis"],)

    def operand(self, port: int = 0) -> TensorType:
        return self.types[self.node.inputs[port]]
