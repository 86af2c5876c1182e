"""Writes a program node by node. It folds constants, and gives equal nodes one wire."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.ir.op import Constant, Op, Primitive, lookup
from cospan.ir.program import Node, Program, Signature, live_steps
from cospan.ops.elementwise import COMPARISONS, FLOATING
from cospan.support.errors import CospanError, Origin
from cospan.types.dims import Size, same, same_shape
from cospan.types.dtypes import DType, as_dtype, bool_, i64
from cospan.types.tensors import TensorType

Shape = tuple[Size, ...]

MAX_NODES = 2_000_000
_LARGEST_FOLDED = 1 << 12

MACHINE_DEPENDENT = {*FLOATING, "power", "sum", "prod", "cumsum", "cumprod", "matmul"} - {"sqrt", "rint"}
"""On floats, the last bit of these differs between processors and libraries."""


def op_of(kind: str, inputs: int, outputs: int = 1, /, **attrs: Any) -> Op:
    return Op(lookup(kind), inputs, outputs, attrs)


_plain_op = cache(op_of)


def broadcast_shape(*shapes: Shape) -> Shape:
    """The common shape of ones that are known to broadcast."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape is not result:
            rank = max(len(result), len(shape))
            first, second = ((1,) * (rank - len(s)) + s for s in (result, shape))
            result = tuple(b if same(a, 1) else a for a, b in zip(first, second))
    return result


class Value:
    """A wire of the program being written, with NumPy's operators. Python numbers take its dtype."""

    __slots__ = ("builder", "known", "type", "wire")

    def __init__(
        self, builder: Builder, wire: int, type: TensorType, known: NDArray[Any] | None = None
    ) -> None:
        self.builder, self.wire, self.type, self.known = builder, wire, type, known

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def apply(self, kind: str, *others: Value | float) -> Value:
        """An elementwise primitive."""
        operands = [self, *(self.like(other) for other in others)]
        shape = broadcast_shape(*(operand.shape for operand in operands))
        dtype = bool_ if kind in COMPARISONS else self.dtype
        return self.builder.emit(_plain_op(kind, len(operands)), operands, TensorType(dtype, shape))

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.builder.scalar(other, self.dtype)

    def shaped(self, kind: str, shape: Iterable[Size], /, *others: Value, **attrs: Any) -> Value:
        """A primitive that keeps the dtype, and gives this shape."""
        op = op_of(kind, 1 + len(others), **attrs)
        return self.builder.emit(op, [self, *others], TensorType(self.dtype, shape))

    def cast(self, dtype: DType, kind: str = "cast") -> Value:
        if dtype == self.dtype:
            return self
        return self.builder.emit(_plain_op(kind, 1, dtype=dtype), [self], TensorType(dtype, self.shape))

    def bitcast(self, dtype: DType) -> Value:
        return self.cast(dtype, "bitcast")

    def where(self, if_true: Value, if_false: Value | float) -> Value:
        operands = [self, if_true, if_true.like(if_false)]
        shape = broadcast_shape(*(operand.shape for operand in operands))
        return self.builder.emit(_plain_op("where", 3), operands, TensorType(if_true.dtype, shape))

    def reshape(self, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        return self if same_shape(shape, self.shape) else self.shaped("reshape", shape, shape=shape)

    def broadcast(self, shape: Shape) -> Value:
        return self if same_shape(shape, self.shape) else self.shaped("broadcast_to", shape, shape=shape)

    def transpose(self, axes: Iterable[int]) -> Value:
        axes = tuple(axes)
        if axes == tuple(range(len(axes))):
            return self
        return self.shaped("transpose", [self.shape[axis] for axis in axes], axes=axes)

    def slice(self, axis: int, start: Size, size: Size, step: int = 1) -> Value:
        axis %= len(self.shape)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.shaped("slice", shape, axis=axis, start=start, size=size, step=step)

    def join(self, other: Value, axis: int) -> Value:
        axis %= len(self.shape)
        shape = (*self.shape[:axis], self.shape[axis] + other.shape[axis], *self.shape[axis + 1 :])
        return self.shaped("concatenate", shape, other, axis=axis)

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool = False) -> Value:
        axes = tuple(sorted(axis % len(self.shape) for axis in axes))
        shape = [1 if k in axes else size for k, size in enumerate(self.shape) if keepdims or k not in axes]
        return self.shaped(kind, shape, axis=axes, keepdims=keepdims)

    def take(self, indices: Value) -> Value:
        """Rows of a table."""
        return self.shaped("gather", (*indices.shape, *self.shape[1:]), indices, axis=0, batch=0)

    def __matmul__(self, other: Value) -> Value:
        batch = broadcast_shape(self.shape[:-2], other.shape[:-2])
        return self.shaped("matmul", (*batch, self.shape[-2], other.shape[-1]), other)

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("subtract", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("multiply", other)

    def __and__(self, other: Value | int) -> Value:
        return self.apply("bitwise_and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.apply("bitwise_or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.apply("bitwise_xor", other)

    def __lshift__(self, count: int) -> Value:
        return self.apply("left_shift", count) if count else self

    def __rshift__(self, count: int) -> Value:
        return self.apply("right_shift", count) if count else self

    def __lt__(self, other: Value | float) -> Value:
        return self.apply("less", other)

    def __neg__(self) -> Value:
        return self.apply("negative")

    def __invert__(self) -> Value:
        return self.apply("invert")


class Builder:
    def __init__(self) -> None:
        self.steps: list[Node] = []
        self.types: list[TensorType] = []
        self.inputs: list[int] = []
        self.origin: Origin | None = None
        self.path: tuple[str, ...] = ()
        """With `origin`: the user's box that new nodes come from."""
        self.is_exact = False
        self._written: dict[Hashable, Value] = {}

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Marks float arithmetic whose integer result does not depend on how a machine rounds it."""
        before, self.is_exact = self.is_exact, True
        try:
            yield
        finally:
            self.is_exact = before

    def _wire(self, type: TensorType) -> Value:
        self.types.append(type)
        return Value(self, len(self.types) - 1, type)

    def input(self, type: TensorType) -> Value:
        value = self._wire(type)
        self.inputs.append(value.wire)
        return value

    def append(
        self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType], bodies: tuple[Program, ...] = ()
    ) -> list[Value]:
        """A node exactly as given."""
        if len(self.steps) >= MAX_NODES:
            message = f"this needs more than {MAX_NODES:,} integer operations; write what repeats as cs.scan"
            raise CospanError(message, self.origin)
        results = [self._wire(type) for type in types]
        sources, targets = tuple([v.wire for v in inputs]), tuple([v.wire for v in results])
        self.steps.append(Node(op, sources, targets, tuple(types), bodies, self.origin, self.path))
        return results

    def emit(self, op: Op, inputs: Sequence[Value], type: TensorType) -> Value:
        """A pure node with one result."""
        key = (op, *[value.wire for value in inputs])
        if key not in self._written:
            folded = _folded(op, inputs, type)
            self._written[key] = (
                self.append(op, inputs, [type])[0] if folded is None else self.constant(folded)
            )
        return self._written[key]

    def constant(self, array: Any) -> Value:
        held = array if isinstance(array, Constant) else Constant(array)
        if held not in self._written:
            type = TensorType(as_dtype(held.array.dtype), held.array.shape)
            value = self._written[held] = self.append(op_of("constant", 0, value=held), [], [type])[0]
            value.known = held.array
        return self._written[held]

    def scalar(self, number: float, dtype: DType) -> Value:
        """A constant. An int wraps into an unsigned dtype."""
        key = (repr(number), dtype)
        if key not in self._written:
            number = number % (1 << dtype.bits) if dtype.is_unsigned else number
            self._written[key] = self.constant(np.array(number, dtype.numpy))
        return self._written[key]

    def arange(self, size: Size) -> Value:
        return self.emit(op_of("arange", 0, size=size), [], TensorType(i64, (size,)))

    def finish(self, outputs: Sequence[Value], signature: Signature) -> Program:
        wires = tuple(value.wire for value in outputs)
        steps = live_steps(Program(self.steps, (), wires, self.types))
        return Program(steps, tuple(self.inputs), wires, self.types, signature)


def _folded(op: Op, inputs: Sequence[Value], type: TensorType) -> NDArray[Any] | None:
    """The result, if the operands are constants and every machine would compute the same."""
    if any(value.known is None for value in inputs) or not isinstance(op.operation, Primitive):
        return None
    sizes = [size for size in type.shape if isinstance(size, int)]
    if op.operation.impl is None or len(sizes) < len(type.shape):
        return None
    if math.prod(sizes) > max([_LARGEST_FOLDED, *(value.known.size for value in inputs)]):  # type: ignore[union-attr]
        return None
    if type.dtype.is_float and op.kind in MACHINE_DEPENDENT:
        return None
    if not all(isinstance(op.attrs.get(name, 0), int) for name in ("start", "value")):
        return None
    with np.errstate(all="ignore"):
        try:
            return np.asarray(op.operation.impl(**op.attrs)(*(value.known for value in inputs)))
        except (IndexError, ValueError):
            return None  # It may lie in a branch that is never taken.
