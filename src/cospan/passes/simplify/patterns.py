"""The laws of the table as rewrites: each side is traced to a tree, one to match and the other to build."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

import cospan.library  # noqa: F401 (declares what NumPy's functions do on wires)
from cospan.frontend.tracing import trace_graph
from cospan.graph.hypergraph import Graph
from cospan.ir.builder import Value, op_of
from cospan.ir.op import Op, Operand
from cospan.ir.patterns import Pattern, Tree, small_constant
from cospan.passes.simplify.laws import Law
from cospan.passes.simplify.simplifier import Simplifier
from cospan.types.tensors import UNKNOWN, DtypeType, ShapeType, Type, as_dtype


def input_names(law: Law) -> tuple[str, ...]:
    code = law.lhs.__code__
    return code.co_varnames[: code.co_argcount]


def attribute_type(value: object) -> Type:
    """The type of a wire that carries this shape or dtype."""
    return ShapeType(value) if isinstance(value, tuple) else DtypeType(as_dtype(value))


def tree_of(graph: Graph[Op], names: Sequence[str]) -> Tree:
    trees = {wire: Tree("input", name=name) for wire, name in zip(graph.inputs, names)}
    for op, reads, (wire,), _ in graph.steps:
        if not reads:
            number = op["value"].array.item() if op.kind == "constant" else op["value"]
            trees[wire] = Tree("literal", number=number)
        else:
            ports = {name: at.port for name, at in op.attrs.items() if isinstance(at, Operand)}
            attrs = tuple((name, trees[reads[port]].name) for name, port in ports.items())
            operands = tuple(trees[read] for read in reads[: len(reads) - len(ports)])
            trees[wire] = Tree(op.kind, operands, attrs)
    return trees[graph.outputs[0]]


class Equation:
    """A law at work on lowered programs. Its right side is traced only once its left side has matched."""

    def __init__(self, law: Law) -> None:
        self.law, self.names = law, input_names(law)
        self.left = self._traced(law.lhs)
        self.pattern = Pattern(self.left)

    def _traced(self, side: Callable[..., object]) -> Tree:
        return tree_of(trace_graph(side, (UNKNOWN,) * len(self.names), definition=True), self.names)

    @cached_property
    def right(self) -> Tree:
        return self._traced(self.law.rhs)

    def __call__(self, simplifier: Simplifier, y: Value, *_: Value) -> Value | None:
        for values, attrs in self.pattern.matches(y):
            # To stop reading what might raise would hide its error.
            if self._admits(values, attrs) and simplifier.raising.isdisjoint(
                values[name].wire for name in self._dropped
            ):
                return _build(self.right, values, attrs, y).broadcast(y.shape)
        return None

    def _admits(self, values: Mapping[str, Value], attrs: Mapping[str, object]) -> bool:
        if any(small_constant(values[name]) is None for name in self.law.constants):
            return False
        types = (values[name].type if name in values else attribute_type(attrs[name]) for name in self.names)
        return self.law.when is None or self.law.when(*types)

    @cached_property
    def _dropped(self) -> set[str]:
        return self.left.inputs() - (set() if self.right.kind == "zeros_like" else self.right.inputs())


equation = cache(Equation)


def _build(tree: Tree, values: Mapping[str, Value], attrs: Mapping[str, object], like: Value) -> Value:
    if tree.kind == "input":
        return values[tree.name]
    if tree.kind in ("literal", "zeros_like"):
        return like.builder.constant(np.asarray(tree.number, like.dtype.numpy))
    operands = [_build(part, values, attrs, like) for part in tree.operands]
    op = op_of(tree.kind, len(operands), **{attribute: attrs[name] for attribute, name in tree.attrs})
    return like.builder.emit(op, operands, like.type if tree.attrs else None)  # Only the last box has any.
