"""The sides of a law as trees, which the optimiser matches at one value and builds in constant time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import product, zip_longest
from typing import Any, NamedTuple

import numpy as np

import cospan.library  # noqa: F401 (declares what NumPy's functions do on wires)
from cospan.frontend.tracing import trace_graph
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, Operand
from cospan.passes.simplify.laws import Law
from cospan.passes.simplify.products import product_shape
from cospan.passes.simplify.simplifier import COMMUTATIVE, Simplifier, Value
from cospan.types.claims import decide_equal
from cospan.types.dims import Size
from cospan.types.dtypes import DType
from cospan.types.tensors import UNKNOWN, DtypeType, ShapeType, Type


class Tree(NamedTuple):
    """An operation on trees, or a leaf whose `value` is an "input"'s name or a "literal"'s number."""

    kind: str
    operands: tuple[Tree, ...] = ()
    attrs: tuple[tuple[str, str], ...] = ()
    """Each attribute, with the input that it is."""
    value: Any = None

    def inputs(self) -> set[str]:
        return {self.value} if self.kind == "input" else {name for x in self.operands for name in x.inputs()}


def input_names(law: Law) -> tuple[str, ...]:
    code = law.lhs.__code__
    return code.co_varnames[: code.co_argcount]


def attribute_type(value: Any) -> Type:
    """The type of a wire that carries this shape or dtype."""
    return DtypeType(value) if isinstance(value, DType) else ShapeType(value)


def tree_of(graph: Graph[Op], names: Sequence[str]) -> Tree:
    trees = {wire: Tree("input", value=name) for wire, name in zip(graph.inputs, names)}
    for op, reads, (wire,), _ in graph.steps:
        if not reads:
            number = op["value"].array.item() if op.kind == "constant" else op["value"]
            trees[wire] = Tree("literal", value=number)
        else:
            ports = {name: at.port for name, at in op.attrs.items() if isinstance(at, Operand)}
            attrs = tuple((name, trees[reads[port]].value) for name, port in ports.items())
            operands = tuple(trees[read] for read in reads[: len(reads) - len(ports)])
            trees[wire] = Tree(op.kind, operands, attrs)
    return trees[graph.outputs[0]]


class Pattern:
    """A law at work on lowered programs. Its right side is traced only once its left side has matched.

    There a literal stands for any constant that holds only that number, and sums and products commute.
    """

    def __init__(self, law: Law) -> None:
        self.law, self.names = law, input_names(law)
        self.left = self._traced(law.lhs)
        self._orders = list(_orders(self.left))

    def _traced(self, side: Callable[..., Any]) -> Tree:
        return tree_of(trace_graph(side, (UNKNOWN,) * len(self.names), definition=True), self.names)

    @cached_property
    def right(self) -> Tree:
        return self._traced(self.law.rhs)

    def fits(self, kinds: tuple[str, ...]) -> bool:
        """Whether operands of these kinds might match."""
        wanted = ["literal" if kind in ("constant", "broadcast_to") else kind for kind in kinds]
        return any(
            all(part.kind in ("input", *either) for part, *either in zip(tree.operands, kinds, wanted))
            for tree in self._orders
        )

    def __call__(self, simplifier: Simplifier, y: Value, *_: Value) -> Value | None:
        for tree in self._orders:
            found: dict[str, Any] = {}
            if _match(tree, y, found) and self._admits(found):
                return simplifier.spread(_build(self.right, found, simplifier, y), y)
        return None

    def _admits(self, found: dict[str, Any]) -> bool:
        law, inputs = self.law, map(found.get, self.names)
        if law.constants and any(found[name].array is None for name in law.constants):
            return False
        types = (x.type if isinstance(x, Value) else attribute_type(x) for x in inputs)
        if law.when is not None and not law.when(*types):
            return False
        # To stop reading what might raise would hide its error.
        return not any(found[name].can_raise for name in self._dropped)

    @cached_property
    def _dropped(self) -> set[str]:
        return self.left.inputs() - (set() if self.right.kind == "zeros_like" else self.right.inputs())


def _orders(tree: Tree) -> Iterator[Tree]:
    """The tree, and those that differ from it in the order of operands that commute."""
    for operands in product(*map(_orders, tree.operands)):
        yield tree._replace(operands=operands)
        if tree.kind in COMMUTATIVE and operands[0] != operands[1]:
            yield tree._replace(operands=operands[::-1])


def _match(tree: Tree, x: Value, found: dict[str, Any]) -> bool:
    kind, operands, attrs, value = tree
    if kind == "input":
        return found.setdefault(value, x) is x
    if kind == "literal":
        number = x.scalar
        return number is not None and number == value and np.signbit(float(number)) == np.signbit(value)
    if kind != x.kind:
        return False
    for attribute, name in attrs:
        found[name] = x.op[attribute]
    return all(map(_match, operands, x.operands, [found] * len(operands)))


def _build(tree: Tree, found: dict[str, Any], simplifier: Simplifier, like: Value) -> Value:
    if tree.kind == "input":
        value: Value = found[tree.value]
        return value
    if tree.kind in ("literal", "zeros_like"):
        return simplifier.constant(tree.value or 0, like)
    operands = [_build(part, found, simplifier, like) for part in tree.operands]
    attrs = {attribute: found[name] for attribute, name in tree.attrs}
    shapes = [operand.shape for operand in operands]
    if attrs:  # Only the last box of a side has attributes.
        return simplifier.emit(tree.kind, like, like.shape, *operands, **attrs)
    shape = product_shape(*shapes) if tree.kind == "matmul" else _broadcast(shapes)
    return simplifier.emit(tree.kind, like, shape, *operands)


def _broadcast(shapes: Sequence[tuple[Size, ...]]) -> tuple[Size, ...]:
    if all(shape == shapes[0] for shape in shapes[1:]):
        return shapes[0]
    axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if not decide_equal(size, 1)), 1) for sizes in axes)[::-1]
