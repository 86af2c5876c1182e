"""The one way to write a program: node by node, with type inference, constant folding and CSE."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cospan.ir.attributes import dims_of
from cospan.ir.dce import needed, walk
from cospan.ir.op import Constant, Op, Primitive, lookup
from cospan.ir.program import Node, Program, Signature
from cospan.ir.rules import Shape
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Use
from cospan.ir.verify import verified
from cospan.support.errors import CospanError, Origin
from cospan.types.dims import Size, same_shape
from cospan.types.tensors import DType, TensorType, as_dtype

Array = NDArray[np.generic]
Impl = Callable[..., ArrayLike]
V = TypeVar("V")

SMALL = 1 << 16
"""A constant with more elements than this is not read or copied just to simplify a program."""

_LARGEST_FOLDED = 1 << 12


def op_of(kind: str, inputs: int, outputs: int = 1, /, **attrs: object) -> Op:
    """A label, unchecked: the attributes that are given must be in normal form."""
    operation = lookup(kind)
    return Op(operation, inputs, outputs, {**operation.defaults, **attrs})


_plain_op = cache(op_of)


@lru_cache(1 << 12)
def infer(op: Op, *operands: TensorType) -> TensorType:
    """The type that a primitive's rule gives its one result."""
    assert isinstance(op.operation, Primitive)
    result: TensorType = op.operation.infer(Use(op), *operands)
    return result


def fold(
    op: Op, operands: Sequence[Array], type: TensorType, limit: float, impl: Impl | None = None
) -> Array | None:
    """The result on constants, if it has at most `limit` elements and depends on no dim.

    `impl` computes it for an operation that is no primitive.
    """
    sizes = [size for size in type.shape if isinstance(size, int)]
    if len(sizes) < len(type.shape) or math.prod(sizes) > limit or (op.attrs and dims_of(op)):
        return None
    try:
        with np.errstate(all="ignore"):
            if impl is None and isinstance(op.operation, Primitive) and op.operation.impl:
                impl = op.operation.impl(**op.attrs)
            return None if impl is None else np.asarray(impl(*operands))
    except (IndexError, ValueError):  # The error belongs to the run, which may never come here.
        return None


class Value:
    """A wire of the program being written, with NumPy's operators. Python numbers take its dtype."""

    __slots__ = ("builder", "kind", "op", "operands", "type", "wire")
    op: Op

    def __init__(
        self, builder: Builder, wire: int, type: TensorType, op: Op | None, operands: Sequence[Value] = ()
    ) -> None:
        """`op` computes it from `operands`. An input has none, and its `kind` is empty."""
        self.builder, self.wire, self.type, self.operands = builder, wire, type, operands
        self.kind = ""
        if op is not None:
            self.op, self.kind = op, op.kind

    @property
    def known(self) -> Array | None:
        """Its contents, if it is a constant."""
        return self.op["value"].array if self.kind == "constant" else None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def apply(self, kind: str, /, *others: Value | float, **attrs: object) -> Value:
        """A primitive on this value and others."""
        op = op_of(kind, 1 + len(others), **attrs) if attrs else _plain_op(kind, 1 + len(others))
        return self.builder.emit(op, [self, *map(self.like, others)])

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.builder.scalar(other, self.dtype)

    def shaped(self, kind: str, shape: Iterable[Size], /, *others: Value, **attrs: object) -> Value:
        """A primitive that keeps the dtype, and gives this shape."""
        op = op_of(kind, 1 + len(others), **attrs)
        type = TensorType(self.dtype, shape) if others else self.type.with_shape(shape)
        return self.builder.emit(op, [self, *others], type)

    def cast(self, dtype: DType, kind: str = "cast") -> Value:
        return self if dtype == self.dtype else self.builder.emit(_plain_op(kind, 1, dtype=dtype), [self])

    def bitcast(self, dtype: DType) -> Value:
        return self.cast(dtype, "bitcast")

    def where(self, if_true: Value, if_false: Value | float) -> Value:
        return self.apply("where", if_true, if_true.like(if_false))

    def reshape(self, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        return self if same_shape(shape, self.shape) else self.shaped("reshape", shape, shape=shape)

    def broadcast(self, shape: Shape) -> Value:
        return self if same_shape(shape, self.shape) else self.shaped("broadcast_to", shape, shape=shape)

    def transpose(self, axes: Iterable[int]) -> Value:
        axes = tuple(axes)
        return self if axes == tuple(range(len(axes))) else self.apply("transpose", axes=axes)

    def move_axis(self, source: int, destination: int) -> Value:
        axes = [axis for axis in range(len(self.shape)) if axis != source]
        axes.insert(destination, source)
        return self.transpose(axes)

    def slice(self, axis: int, start: Size, size: Size, step: int = 1) -> Value:
        axis %= len(self.shape)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.shaped("slice", shape, axis=axis, start=start, size=size, step=step)

    def join(self, other: Value, axis: int) -> Value:
        return self.apply("concatenate", other, axis=axis % len(self.shape))

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool = False) -> Value:
        axes = tuple(sorted(axis % len(self.shape) for axis in axes))
        shape = [1 if k in axes else size for k, size in enumerate(self.shape) if keepdims or k not in axes]
        return self.shaped(kind, shape, axis=axes, keepdims=keepdims)

    def take(self, indices: Value) -> Value:
        """Rows of a table."""
        return self.apply("gather", indices, axis=0, batch=0)

    def __matmul__(self, other: Value) -> Value:
        return self.apply("matmul", other)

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
    """A program under construction, of at most `limit` nodes. `folds` allows constant folding."""

    def __init__(self, limit: float = math.inf, folds: bool = True) -> None:
        self.limit, self.folds = limit, folds
        self.steps: list[Node] = []
        self.types: list[TensorType] = []
        self.inputs: list[int] = []
        self.origin: Origin | None = None
        self.path: tuple[str, ...] = ()
        """With `origin`: the user's box that new nodes come from."""
        self.is_exact = False
        self._written: dict[Hashable, Value] = {}
        self._nodes: dict[Hashable, list[Value]] = {}

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Marks float arithmetic whose integer result does not depend on how a machine rounds it."""
        before, self.is_exact = self.is_exact, True
        try:
            yield
        finally:
            self.is_exact = before

    def stand_for(self, node: Node) -> None:
        """New nodes take the line and the path of this one, which is being rewritten."""
        self.origin, self.path = node.origin, node.path

    def input(self, type: TensorType) -> Value:
        self.inputs.append(len(self.types))
        self.types.append(type)
        return Value(self, self.inputs[-1], type, None)

    def append(
        self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType], bodies: tuple[Program, ...] = ()
    ) -> list[Value]:
        """A node exactly as given. Its label is fitted to its numbers of wires."""
        if len(self.steps) >= self.limit:
            cause = f"this needs more than {self.limit:,} integer operations; write what repeats as cs.scan"
            raise CospanError(cause, self.origin)
        if op.inputs != len(inputs) or op.outputs != len(types):
            op = Op(op.operation, len(inputs), len(types), op.attrs)
        first, reads = len(self.types), tuple([value.wire for value in inputs])
        self.types += types
        writes = (first,) if len(types) == 1 else tuple(range(first, len(self.types)))
        self.steps.append(Node(op, reads, writes, tuple(types), bodies, self.origin, self.path))
        if len(types) == 1:  # Spelling out the usual count is quicker.
            return [Value(self, first, types[0], op, inputs)]
        return [Value(self, wire, type, op, inputs) for wire, type in zip(writes, types)]

    def emit(self, op: Op, inputs: Sequence[Value], type: TensorType | None = None) -> Value:
        """A pure node with one result, whose type is inferred unless it is given. Equal nodes are shared."""
        key = _identity(op, [value.wire for value in inputs])
        value = self._written.get(key)
        if value is None:
            type = type or infer(op, *[value.type for value in inputs])
            value = self._written[key] = self.create(op, inputs, type)
        return value

    def share(
        self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType], bodies: tuple[Program, ...] = ()
    ) -> list[Value]:
        """As `append`, unless an equal node has come this way."""
        known = self._nodes.get(key := (_identity(op, [value.wire for value in inputs]), bodies))
        if known is None or [value.type for value in known] != list(types):
            known = self._nodes[key] = self.append(op, inputs, types, bodies)
        return known

    def inline(
        self, program: Program, args: Sequence[V], write: Callable[[Node, list[V]], Sequence[V]]
    ) -> list[V]:
        """As `walk`. What `write` makes of a node takes its line, and its path inside the present one."""
        origin, path = self.origin, self.path

        def stamped(node: Node, operands: list[V]) -> Sequence[V]:
            self.origin, self.path = node.origin or origin, path + node.path
            return write(node, operands)

        results = walk(program, args, stamped)
        self.origin, self.path = origin, path
        return results

    def inputs_of(self, program: Program) -> list[Value]:
        return [self.input(program.types[wire]) for wire in program.inputs]

    def create(self, op: Op, inputs: Sequence[Value], type: TensorType) -> Value:
        """What `emit` makes of a node that is new: a constant, if every machine would compute the same."""
        if self.folds and all(value.kind == "constant" for value in inputs):
            drifts = type.dtype.is_inexact and op.has(Trait.MACHINE_DEPENDENT)
            if not drifts and not type.dialects and op.kind != "constant":
                arrays = [value.op["value"].array for value in inputs]
                folded = fold(op, arrays, type, max([_LARGEST_FOLDED, *(array.size for array in arrays)]))
                if folded is not None:
                    return self.constant(folded)
        return self.append(op, inputs, (type,))[0]

    def constant(self, array: ArrayLike | Constant) -> Value:
        held = array if isinstance(array, Constant) else Constant(array)
        type = TensorType(as_dtype(held.array.dtype), held.array.shape)
        return self.emit(op_of("constant", 0, value=held), (), type)

    def scalar(self, number: float, dtype: DType) -> Value:
        """A constant, cast as NumPy casts an array. An int wraps into an unsigned dtype."""
        key = (repr(number), dtype)
        if key not in self._written:
            if dtype.is_unsigned and isinstance(number, int):
                number %= 1 << dtype.bits
            with np.errstate(all="ignore"):
                array = np.asarray(float(number) if dtype.is_inexact else number).astype(dtype.numpy)
            self._written[key] = self.constant(array)
        return self._written[key]

    def size(self, size: Size) -> Value:
        return self.emit(op_of("size", 0, value=size), ())

    def arange(self, size: Size) -> Value:
        return self.emit(op_of("arange", 0, size=size), ())

    def finish(
        self,
        outputs: Sequence[Value],
        signature: Signature | None = None,
        keeps: Callable[[Node], object] | None = None,
    ) -> Program:
        """The program, less the dead nodes that `keeps` does not want. Wires give the usual signature."""
        inputs, results = tuple(self.inputs), tuple([value.wire for value in outputs])
        takes, gives = (tuple([self.types[wire] for wire in side]) for side in (inputs, results))
        self._written.clear()  # Values refer to their builder, and a cycle would keep large constants alive.
        self._nodes.clear()
        steps = needed(self.steps, results, keeps)
        return verified(Program(steps, inputs, results, self.types, signature or Signature(takes, gives)))


def untransposed(x: Value, axes: Sequence[int]) -> Value | None:
    """What `x` is a transpose of, if taking its axes in this order gives that back."""
    is_undone = x.kind == "transpose" and [x.op["axes"][axis] for axis in axes] == sorted(axes)
    return x.operands[0] if is_undone else None


def _identity(op: Op, wires: list[int]) -> Hashable:
    """What equal boxes have in common, for CSE. It may reorder the list of their inputs."""
    if op.traits & Trait.COMMUTATIVE:
        wires.sort()
    elif op.kind == "constant" and op["value"].array.size > SMALL:
        return id(op["value"])
    return op, *wires
