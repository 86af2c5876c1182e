"""The pattern matcher for programs: a tree of operations, matched at one value in constant time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product, repeat
from math import copysign
from typing import NamedTuple, Protocol, Self, TypeVar, cast

from cospan.ir.builder import SMALL, Array
from cospan.ir.op import Constant, Op, lookup
from cospan.ir.program import Node
from cospan.ir.traits import Trait


class Term(Protocol):
    """A wire, with the operation that computes it from others. If there is none, `kind` is empty."""

    @property
    def wire(self) -> int: ...
    @property
    def kind(self) -> str: ...
    @property
    def op(self) -> Op: ...
    @property
    def operands(self) -> Sequence[Self]: ...


T = TypeVar("T", bound=Term)


class Definition(NamedTuple):
    """A wire of a finished program as a term, given the node that writes each wire. A `Value` is one too."""

    wire: int
    makers: Mapping[int, Node]

    @property
    def kind(self) -> str:
        return self.op.kind if self.wire in self.makers else ""

    @property
    def op(self) -> Op:
        return self.makers[self.wire].op

    @property
    def operands(self) -> list[Definition]:
        return [Definition(wire, self.makers) for wire in self.makers[self.wire].inputs]


class Tree(NamedTuple):
    """An operation on trees, or a leaf: an "input" with a `name`, or a "literal" with a `number`."""

    kind: str
    operands: tuple[Tree, ...] = ()
    attrs: tuple[tuple[str, str], ...] = ()
    """Each attribute, with the input that it is."""
    name: str = ""
    number: float = 0

    def inputs(self) -> set[str]:
        return {self.name} if self.kind == "input" else {name for x in self.operands for name in x.inputs()}


def tree(kind: str, *operands: Tree | str | float) -> Tree:
    """As in `tree("add", 1, tree("exp", "x"))`."""
    return Tree(kind, tuple(map(_part, operands)))


def _part(x: Tree | str | float) -> Tree:
    if isinstance(x, Tree):
        return x
    return Tree("input", name=x) if isinstance(x, str) else Tree("literal", number=x)


class Pattern:
    """In its tree a literal stands for any constant that holds only that number, and operands commute."""

    def __init__(self, tree: Tree) -> None:
        self._orders = list(_orders(tree))

    def fits(self, kinds: tuple[str, ...]) -> bool:
        """Whether operands of these kinds might match."""
        wanted = ["literal" if kind in ("constant", "broadcast_to") else kind for kind in kinds]
        return any(
            all(part.kind in ("input", *either) for part, *either in zip(tree.operands, kinds, wanted))
            for tree in self._orders
        )

    def matches(self, x: T) -> Iterator[tuple[dict[str, T], dict[str, object]]]:
        """For each way in which it matches: the terms, and the attributes, that its inputs stand for."""
        for tree in self._orders:
            terms: dict[str, T] = {}
            attrs: dict[str, object] = {}
            if _match(tree, x, terms, attrs):
                yield terms, attrs


def _orders(tree: Tree) -> Iterator[Tree]:
    """The tree, and those that differ from it in the order of operands that commute."""
    for operands in product(*map(_orders, tree.operands)):
        yield tree._replace(operands=operands)
        if operands and lookup(tree.kind).traits & Trait.COMMUTATIVE and operands[0] != operands[1]:
            yield tree._replace(operands=operands[::-1])


def _match(tree: Tree, x: T, terms: dict[str, T], attrs: dict[str, object]) -> bool:
    if tree.kind == "input":
        return terms.setdefault(tree.name, x).wire == x.wire
    if tree.kind == "literal":
        number = splat(x)
        return (
            number is not None and number == tree.number and copysign(1, number) == copysign(1, tree.number)
        )
    if tree.kind != x.kind:
        return False
    for attribute, name in tree.attrs:
        attrs[name] = x.op[attribute]
    return all(map(_match, tree.operands, x.operands, repeat(terms), repeat(attrs)))


def small_constant(x: Term) -> Array | None:
    array: Array | None = x.op["value"].array if x.kind == "constant" else None
    return array if array is not None and array.size <= SMALL else None


def splat(x: Term) -> float | None:
    """The one number that all the elements of a small constant are, whether or not it is broadcast."""
    source = x.operands[0] if x.kind == "broadcast_to" else x
    return None if small_constant(source) is None else cast(Constant, source.op["value"]).splat
