"""Rebuilds a program node by node, applying rules, folding constants and sharing what is equal."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from cospan.ir.attributes import dims_of
from cospan.ir.builder import Array, Builder, Impl, Value, fold, infer
from cospan.ir.op import Op
from cospan.ir.patterns import small_constant
from cospan.ir.program import Node, Program, Signature, nodes_of
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.ops import BUILT_IN
from cospan.passes.simplify.stats import RewriteStats
from cospan.types.patterns import symbols_of
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import TensorType

FOLD, SHARE = "fold constants", "share equal boxes"

GROWN = 1 << 8
"""A constant may outgrow its operands only up to this many elements."""

_MAX_DEPTH = 24  # Rules fire on what rules emit, which must not recurse along a long chain.


class Rewrite(NamedTuple):
    """A law or a family of them, for values of one `kind`. `apply` gives an equal value, or None."""

    name: str
    apply: Callable[..., Value | None]
    kind: str = ""
    fast_math: bool = False


Laws = Callable[[str, tuple[str, ...]], Sequence[Rewrite]]
"""Those to try, given the kind of a value and those of its operands."""


class Simplifier(Builder):
    """A builder that hands out every value already simplified, and keeps account of what each rule did."""

    def __init__(self, laws: Laws, skip: frozenset[str], stats: RewriteStats) -> None:
        super().__init__(folds=FOLD not in skip)
        self.laws, self.stats, self.shares = laws, stats, SHARE not in skip
        self.blame: dict[int, str] = {}
        """For a wire, the last rule that took away one of its readers."""
        self.readers: defaultdict[int, int] = defaultdict(int)
        """How often the old program read each wire. Rebuilding one that is read twice doubles its work."""
        self.raising: set[int] = set()
        """Wires whose computing might raise, so that a rule which stopped reading one would hide an error."""
        self.is_plain = False
        """Whether all the types of the old program are."""
        self._depth = 0

    def copy(self, node: Node, operands: Sequence[Value], bodies: tuple[Program, ...]) -> Sequence[Value]:
        """The results of an old node on new operands."""
        self.origin, self.path = node.origin, node.path
        if bodies and _may_train(node, bodies):
            results = self.append(node.op, operands, node.types, bodies)  # In training, no two are equal.
            self.raising.update(self.steps[-1].outputs)
            return results
        if self.folds and len(node.types) == 1 and node.op.kind not in BODIES and bodies:
            value = Value(self, -1, node.types[0], node.op, operands)
            if folded := self._try([Rewrite(FOLD, partial(_fold_definition, bodies[0]))], value):
                return (folded,)
        if bodies or len(node.types) != 1:
            return self._shared(node.op, operands, node.types, bodies)
        return (self._simplify(node.op, operands, node.types[0]),)

    def emit(self, op: Op, inputs: Sequence[Value], type: TensorType | None = None) -> Value:
        type = type or infer(op, *[value.type for value in inputs])
        self.stats.add(Value(self, -1, type, op, inputs))
        return self._simplify(op, inputs, type)

    def again(self, value: Value, *operands: Value, **attrs: object) -> Value:
        """The same kind of operation with the same result type, on other operands."""
        return self.emit(value.op.replace(**attrs), operands, value.type)

    def finish_rewriting(self, outputs: Sequence[Value], signature: Signature) -> Program:
        return self.finish(outputs, signature, partial(self.stats.drop, self.blame, self.types))

    def _simplify(self, op: Op, operands: Sequence[Value], type: TensorType) -> Value:
        laws = self.laws(op.kind, tuple([operand.kind for operand in operands]))
        foldable = self.folds and _is_foldable(op, operands)
        if (laws or foldable) and self._depth < _MAX_DEPTH and (self.is_plain or _are_plain(type, operands)):
            self._depth += 1
            simpler = self._try([_FOLDING, *laws] if foldable else laws, Value(self, -1, type, op, operands))
            self._depth -= 1
            if simpler is not None:
                return simpler
        return self._shared(op, operands, (type,), ())[0]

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

    def _shared(
        self, op: Op, operands: Sequence[Value], types: tuple[TensorType, ...], bodies: tuple[Program, ...]
    ) -> Sequence[Value]:
        count = len(self.steps)
        results = (self.share if self.shares else self.append)(op, operands, types, bodies)
        if len(self.steps) == count:
            inputs = tuple([operand.wire for operand in operands])
            self.stats.fire(SHARE, (Node(op, inputs, (), types, bodies), self.types))
            return results
        node = self.steps[-1]
        may_raise = bodies or op.traits & Trait.MAY_RAISE or op.kind not in BUILT_IN
        if may_raise or not self.raising.isdisjoint(node.inputs):
            self.raising.update(node.outputs)
        return results


def _may_train(node: Node, bodies: Sequence[Program]) -> bool:
    from cospan.library.stateful import is_modal

    return any(is_modal(each.op) for each in (node, *chain(*map(nodes_of, bodies))))


def is_plain(type: TensorType) -> bool:
    """Placed, fixed-point and ragged values have laws of their own, so they wait until they are lowered."""
    return not type.dialects and not has_ragged(type.shape)


def _are_plain(type: TensorType, operands: Sequence[Value]) -> bool:
    return is_plain(type) and all(is_plain(x.type) for x in operands)


def _is_foldable(op: Op, operands: Sequence[Value]) -> bool:
    if not operands:
        return op.kind == "size" and isinstance(op["value"], int)
    is_known = operands[0].kind in ("constant", "broadcast_to")
    return is_known and op.kind != "broadcast_to" and op.kind in BUILT_IN


def _contents(x: Value) -> Array | None:
    """Those of a small constant, or of one that is broadcast to a shape that is still small."""
    if x.kind != "broadcast_to":
        return small_constant(x)
    array, shape = small_constant(x.operands[0]), [size for size in x.shape if isinstance(size, int)]
    is_small = len(shape) == len(x.shape) and prod(shape) <= GROWN
    return np.broadcast_to(array, shape) if array is not None and is_small else None


def _fold(simplifier: Simplifier, y: Value, *operands: Value, impl: Impl | None = None) -> Value | None:
    """It folds what depends on the machine too: NumPy on this one is what the result must agree with."""
    arrays = [array for operand in operands if (array := _contents(operand)) is not None]
    if len(arrays) < len(operands):
        return None
    result = fold(y.op, arrays, y.type, max(GROWN, sum(array.size for array in arrays)), impl)
    return None if result is None else simplifier.constant(np.asarray(result, y.dtype.numpy))


def _fold_definition(body: Program, simplifier: Simplifier, y: Value, *operands: Value) -> Value | None:
    if any(_contents(operand) is None for operand in operands):
        return None
    if symbols_of(body.types) or any(dims_of(node.op) for node in body.steps):
        return None
    from cospan.backends.numpy.interpreter import Interpreter

    return _fold(simplifier, y, *operands, impl=lambda *arrays: Interpreter(body)(arrays)[0])


_FOLDING = Rewrite(FOLD, _fold)
