"""Rebuilds a program node by node, applying rules, folding constants and sharing what is equal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.numpy.interpreter import Interpreter
from cospan.graph.step import Wires
from cospan.ir.attributes import dims_of
from cospan.ir.op import Constant, Op, registry
from cospan.ir.program import Node, Program
from cospan.ir.structure import BODIES
from cospan.ops import PRIMITIVES
from cospan.passes.simplify.stats import RewriteStats
from cospan.types.dims import Size
from cospan.types.patterns import symbols_of
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import TensorType

FOLD, SHARE, PRUNE = "fold constants", "share equal boxes", "remove dead boxes"

SMALL = 1 << 16
"""Constants and parameters with more elements than this are never copied or computed with."""

GROWN = 1 << 8
"""A constant may outgrow its operands only up to this many elements."""

_MAX_DEPTH = 24  # Rules fire on what rules emit, which must not recurse along a long chain.
# Not maximum and minimum, whose choice between 0.0 and -0.0 depends on the order.
COMMUTATIVE = frozenset({"add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"})
_NEVER_RAISE = frozenset(PRIMITIVES) - {"gather", "scatter", "update_slice", "power"}


class Value:
    """A wire of the new program, with the operation that computes it from other values."""

    __slots__ = ("can_raise", "kind", "op", "operands", "readers", "type", "wire")

    def __init__(self, type: TensorType, op: Any = None, operands: tuple["Value", ...] = ()) -> None:
        self.type, self.op, self.operands = type, op, operands
        self.kind: str = "" if op is None else op.kind
        self.wire = -1
        self.readers = 0
        """How often the old program read it. Rebuilding a value that is read twice doubles its work."""
        self.can_raise = False
        """Whether computing it might raise, so that a rule which no longer reads it would hide an error."""

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape

    @property
    def array(self) -> NDArray[Any] | None:
        """Its contents, if it is a small constant."""
        array = self.op["value"].array if self.kind == "constant" else None
        return array if array is not None and array.size <= SMALL else None

    @property
    def scalar(self) -> Any:
        """The one value that all its elements have, or None."""
        if self.kind not in ("constant", "broadcast_to"):
            return None
        array = (self.operands[0] if self.kind == "broadcast_to" else self).array
        if array is None or array.size == 0:
            return None
        first = array.flat[0]
        return first if array.size == 1 or array.tobytes() == first.tobytes() * array.size else None


@dataclass(frozen=True)
class Rewrite:
    """A law or a family of them, for values of one `kind`. `apply` gives an equal value, or None."""

    name: str
    apply: Callable[..., Value | None]
    kind: str = ""
    fast_math: bool = False
    fits: Callable[[tuple[str, ...]], bool] | None = None
    """Whether it can apply at all, given the kinds of the operands."""


class Simplifier:
    """A program under construction. Every value that it hands out is already simplified."""

    def __init__(
        self, laws: Mapping[str, Sequence[Rewrite]], skip: frozenset[str], stats: RewriteStats
    ) -> None:
        self.laws, self.stats = laws, stats
        self.folds, self.shares = FOLD not in skip, SHARE not in skip
        self.steps: list[Node] = []
        self.types: list[TensorType] = []
        self.source: Node
        """The node of the old program that is being rebuilt. New nodes take its line and its path."""
        self.blame: dict[int, str] = {}
        """For a wire, the last rule that took away one of its readers."""
        self._known: dict[Any, Sequence[Value]] = {}
        self._fitting: dict[tuple[str, tuple[str, ...]], Sequence[Rewrite]] = {}
        self._depth = 0

    def add_wire(self, value: Value) -> Value:
        value.wire = len(self.types)
        self.types.append(value.type)
        return value

    def copy(self, node: Node, operands: tuple[Value, ...], bodies: tuple[Program, ...]) -> Sequence[Value]:
        """The results of an old node on new operands."""
        self.source = node
        if self.folds and len(node.types) == 1 and node.op.kind not in BODIES and bodies:
            value = Value(node.types[0], node.op, operands)
            if folded := self._try([Rewrite(FOLD, partial(_fold, body=bodies[0]))], value):
                return (folded,)
        if bodies or len(node.types) != 1:
            return self._append(node.op, operands, [Value(type) for type in node.types], bodies)
        return (self._simplify(Value(node.types[0], node.op, operands)),)

    def emit(self, kind: str, like: Value, shape: Sequence[Size], /, *operands: Value, **attrs: Any) -> Value:
        """A new operation whose result has this shape and the dtype of `like`."""
        op = Op(registry[kind], len(operands), 1, attrs)
        value = Value(TensorType(like.type.dtype, shape), op, operands)
        self.stats.add(value)
        return self._simplify(value)

    def again(self, value: Value, *operands: Value, **attrs: Any) -> Value:
        """The same kind of operation with the same result type, on other operands."""
        return self.emit(value.kind, value, value.shape, *operands, **{**value.op.attrs, **attrs})

    def constant(self, array: Any, like: Value) -> Value:
        array = np.asarray(array, like.type.dtype.numpy)
        return self.emit("constant", like, array.shape, value=Constant(array))

    def spread(self, operand: Value, like: Value) -> Value:
        """`operand`, broadcast to the shape of `like`."""
        if operand.shape == like.shape:
            return operand
        return self.emit("broadcast_to", like, like.shape, operand, shape=like.shape)

    def _simplify(self, value: Value) -> Value:
        laws = self._laws_for(value) if value.kind in self.laws else ()
        foldable = self.folds and _is_foldable(value)
        if (laws or foldable) and self._depth < _MAX_DEPTH and _is_plain(value):
            self._depth += 1
            simpler = self._try([_FOLDING, *laws] if foldable else laws, value)
            self._depth -= 1
            if simpler is not None:
                return simpler
        return self._append(value.op, value.operands, (value,), ())[0]

    def _laws_for(self, value: Value) -> Sequence[Rewrite]:
        key = kind, kinds = value.kind, tuple([operand.kind for operand in value.operands])
        if key not in self._fitting:
            self._fitting[key] = [law for law in self.laws[kind] if law.fits is None or law.fits(kinds)]
        return self._fitting[key]

    def _try(self, laws: Sequence[Rewrite], value: Value) -> Value | None:
        stats = self.stats
        outer = stats.rule
        for law in laws:
            stats.rule = law.name
            simpler = law.apply(self, value, *value.operands)
            stats.rule = outer
            if simpler is not None:
                stats.fire(law.name, value)
                self.blame.update({operand.wire: law.name for operand in value.operands})
                return simpler
        return None

    def _append(
        self, op: Any, operands: tuple[Value, ...], results: Sequence[Value], bodies: tuple[Program, ...]
    ) -> Sequence[Value]:
        inputs = tuple([operand.wire for operand in operands])
        types = tuple([result.type for result in results])
        if self.shares:
            read = frozenset(inputs) if op.kind in COMMUTATIVE else inputs
            known = self._known.setdefault((_identity(op), read, *map(id, bodies)), results)
            if known is not results and all(old.type == new for old, new in zip(known, types)):
                self.stats.fire(SHARE, (self._node(op, inputs, (), types, bodies), self.types))
                return known
        can_raise = bool(bodies) or op.kind not in _NEVER_RAISE or any(x.can_raise for x in operands)
        for result in results:
            self.add_wire(result).can_raise = can_raise
        self.steps.append(self._node(op, inputs, tuple([result.wire for result in results]), types, bodies))
        return results

    def _node(
        self,
        op: Op,
        inputs: Wires,
        outputs: Wires,
        types: tuple[TensorType, ...],
        bodies: tuple[Program, ...],
    ) -> Node:
        return Node(op, inputs, outputs, types, bodies, self.source.origin, self.source.path)


def _identity(op: Op) -> object:
    """What equal boxes have in common. A large constant is not read just to be compared."""
    return id(op["value"]) if op.kind == "constant" and op["value"].array.size > SMALL else op


def is_plain(type: TensorType) -> bool:
    """Placed, fixed-point and ragged values have laws of their own, so they wait until they are lowered."""
    return type.placement is None and not type.dtype.is_fixed and not has_ragged(type.shape)


def _is_plain(value: Value) -> bool:
    return is_plain(value.type) and all(is_plain(x.type) for x in value.operands)


def _is_foldable(value: Value) -> bool:
    if not value.operands:
        return value.kind == "size" and isinstance(value.op["value"], int)
    is_known = value.operands[0].kind in ("constant", "broadcast_to")
    return is_known and value.kind != "broadcast_to" and value.kind in PRIMITIVES


def _contents(x: Value) -> NDArray[Any] | None:
    """Those of a small constant, or of one that is broadcast to a shape that is still small."""
    if x.kind != "broadcast_to":
        return x.array
    array, shape = x.operands[0].array, [size for size in x.shape if isinstance(size, int)]
    is_small = len(shape) == len(x.shape) and prod(shape) <= GROWN
    return np.broadcast_to(array, shape) if array is not None and is_small else None


def _fold(
    simplifier: Simplifier, value: Value, *operands: Value, body: Program | None = None
) -> Value | None:
    arrays = [array for operand in operands if (array := _contents(operand)) is not None]
    shape = [size for size in value.shape if isinstance(size, int)]
    if len(arrays) < len(operands) or len(shape) < len(value.shape) or dims_of(value.op):
        return None
    if prod(shape) > max(GROWN, sum(array.size for array in arrays)):
        return None
    if body is not None and (symbols_of(body.types) or any(dims_of(node.op) for node in body.steps)):
        return None
    try:
        if body is not None:
            return simplifier.constant(Interpreter(body)(arrays)[0], value)
        with np.errstate(all="ignore"):
            return simplifier.constant(value.op.operation.impl(**value.op.attrs)(*arrays), value)
    except (IndexError, ValueError):  # The error belongs to the run, which may never come here.
        return None


_FOLDING = Rewrite(FOLD, _fold)
