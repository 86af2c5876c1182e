"""Writing ONNX nodes, in the element types for which runtimes have kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from cospan.backends.onnx.boundary import CODES
from cospan.ir.context import NodeContext
from cospan.ir.program import Program
from cospan.types.dims import Size, same
from cospan.types.tensors import DType, bf16, bool_, f16, f32, i8, i16, i32, i64, u8, u16, u32, u64

OPSET = 21
_SINCE = {"BitCast": 26, "CumProd": 26}
"""Newer operators. A model asks for their opset only if it uses them."""

_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_TESTS = (*_ORDERINGS, "Equal", "IsNaN")
_AS_WORDS = {bool_: i32, i8: i32, i16: i32, u8: i32, u16: i32, u32: i64, u64: i64}
_CARRIERS: dict[str, dict[DType, DType]] = {
    **{kind: {bool_: u8} for kind in _ORDERINGS},
    **{kind: {i16: i32, u16: i32} for kind in ("Max", "Min")},
    **dict.fromkeys(("Where", "MatMul", "ArgMax", "ArgMin", "TopK", "ReduceMax", "ReduceMin"), _AS_WORDS),
    **{kind: {f16: f32, u64: i64} for kind in ("ReduceSum", "ReduceMean", "ReduceProd", "CumSum", "CumProd")},
    "ScatterElements": {f16: f32, bool_: i32},
}
"""The type that an operator computes in, where it lacks one of ours. Most of them lack bf16."""

_ON_ANY_TYPE = (
    "Cast", "Concat", "Gather", "GatherElements", "Identity", "Reshape", "Shape", "Slice", "Transpose",
    "Unsqueeze",
)  # fmt: skip


def _operator(kind: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        operands = (self, self.like(other))
        return self.writer.op(kind, *(operands[::-1] if reflected else operands))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the model. Its operators are ONNX's, so `/` truncates integers and `&` is for bools."""

    writer: Writer
    name: str
    dtype: DType
    array: Any = None
    """The value of a constant."""

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.writer.constant(other, self.dtype)

    def to(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.writer.op("Cast", self, gives=dtype, to=CODES[dtype])

    def apply(self, kind: str, *others: Value, **attrs: Any) -> Value:
        return self.writer.op(kind, self, *others, **attrs)

    def reshape(self, shape: Sequence[Size]) -> Value:
        return self.apply("Reshape", self.writer.vector(shape), allowzero=1)

    def expand(self, shape: Sequence[Size]) -> Value:
        if any(same(size, 0) for size in shape):  # onnxruntime takes this Expand for one that does nothing.
            return self.writer.op("ConstantOfShape", self.writer.vector(shape), gives=f32).to(self.dtype)
        return self.apply("Expand", self.writer.vector(shape))

    def __neg__(self) -> Value:
        return 0 - self if self.dtype.is_unsigned else self.apply("Neg")

    def __invert__(self) -> Value:
        return self.apply("Not" if self.dtype is bool_ else "BitwiseNot")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __mod__ = _operator("Mod")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    __lt__, __gt__, equals = _operator("Less"), _operator("Greater"), _operator("Equal")
    at_least, at_most, masked = _operator("Max"), _operator("Min"), _operator("BitwiseAnd")


def where(flag: Value, yes: Any, no: Any) -> Value:
    model = yes if isinstance(yes, Value) else no
    yes, no = model.like(yes), model.like(no)
    carrier = _carrier("Where", model.dtype)
    (result,) = flag.writer.node("Where", [flag, yes.to(carrier), no.to(carrier)], [carrier])
    return result.to(model.dtype)


def _carrier(kind: str, dtype: DType) -> DType:
    if dtype is bf16 and kind not in _ON_ANY_TYPE:
        return f32
    return _CARRIERS.get(kind, {}).get(dtype, dtype)


class Writer:
    """The nodes of one model. Constants and sizes go in the outermost graph, where every body sees them."""

    size: Callable[..., Value]
    """A size as an i64 scalar. The model sets this once it has its inputs."""

    def __init__(self) -> None:
        self.outermost: list[NodeProto] = []
        self.nodes = self.outermost
        self.opset = OPSET
        self.path: tuple[str, ...] = ()
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._shared: dict[Hashable, Value] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def node(
        self, kind: str, inputs: Sequence[Value | None], gives: Sequence[DType], label: str = "", **attrs: Any
    ) -> list[Value]:
        """Adds a node as it is. It is named by the definitions that it lies in, as PyTorch's are."""
        self.opset = max(self.opset, _SINCE.get(kind, OPSET))
        name = self.fresh(label or "/".join(("", *self.path, kind)))
        outputs = [Value(self, self.fresh(f"{name}:{port}"), dtype) for port, dtype in enumerate(gives)]
        reads = [value.name if value else "" for value in inputs]
        self.nodes.append(helper.make_node(kind, reads, [value.name for value in outputs], name, **attrs))
        return outputs

    def op(self, kind: str, *inputs: Value, gives: DType | None = None, **attrs: Any) -> Value:
        """A node with one output, computed in a wider type where it has to be."""
        dtype = inputs[0].dtype
        carrier, gives = _carrier(kind, dtype), bool_ if kind in _TESTS else gives
        operands = [value.to(carrier) if value.dtype == dtype else value for value in inputs]
        (result,) = self.node(kind, operands, [gives or carrier], **attrs)
        return result.to(gives or dtype)

    @contextmanager
    def writing(self, nodes: list[NodeProto], path: tuple[str, ...]) -> Iterator[None]:
        saved = self.nodes, self.path
        self.nodes, self.path = nodes, path
        try:
            yield
        finally:
            self.nodes, self.path = saved

    def shared(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._shared:
            with self.writing(self.outermost, ()):
                self._shared[key] = make()
        return self._shared[key]

    def constant(self, value: Any, dtype: DType = i64) -> Value:
        array = np.asarray(value, dtype.numpy)

        def make() -> Value:
            (made,) = self.node("Constant", [], [dtype], value=numpy_helper.from_array(array))
            return Value(self, made.name, dtype, array)

        return self.shared((dtype, array.shape, array.tobytes()), make)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        if len(sizes) == 1:
            return self.shared(tuple(sizes), lambda: self.size(sizes[0]).reshape([1]))
        return self.shared(
            tuple(sizes), lambda: self.op("Concat", *(self.vector([s]) for s in sizes), axis=0)
        )

    def guarded(self, x: Value, excess: Value, message: str) -> Value:
        """`x`, if `excess` is 0. ONNX has no assertion, so this is a Gather, whose name a runtime reports."""
        alone = x.apply("Unsqueeze", self.constant([0]))
        return self.node("Gather", [alone, excess], [x.dtype], message.replace("/", "÷"))[0]

    def positions(self, size: Size) -> Value:
        return self.op("Range", self.constant(0), self.size(size), self.constant(1))

    def subgraph(
        self, takes: Sequence[tuple[DType, Sequence[Size]]], body: Callable[..., Sequence[Value]]
    ) -> GraphProto:
        """The graph of a function, whose inputs have these dtypes and shapes."""
        inputs = [Value(self, self.fresh("carry"), dtype) for dtype, _ in takes]
        nodes: list[NodeProto] = []
        with self.writing(nodes, self.path):
            outputs = [value.apply("Identity") for value in body(*inputs)]
        return helper.make_graph(
            nodes,
            self.fresh("body"),
            [described(value, shape) for value, (_, shape) in zip(inputs, takes)],
            [described(value, None) for value in outputs],
        )


@dataclass(slots=True)
class RuleContext(NodeContext):
    """`run(program, inputs)` writes a body."""

    writer: Writer
    params: Mapping[str, Value]
    run: Callable[[Program, Sequence[Value]], list[Value]]

    def body(self, position: int, args: Sequence[Value]) -> list[Value]:
        return self.run(self.node.bodies[position], args)


def described(value: Value, shape: Sequence[Size] | None) -> ValueInfoProto:
    axes = None if shape is None else [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(value.name, CODES[value.dtype], axes)
