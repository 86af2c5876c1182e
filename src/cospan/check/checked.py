"""What checking finds, for each wire and each box, and the hook through which a dialect adds to that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.program import Signature
from cospan.ir.type_rules import Mismatch
from cospan.support.errors import CheckError, CospanError
from cospan.types.claims import Condition
from cospan.types.dims import Dim, Size
from cospan.types.fresh import escaping
from cospan.types.tensors import DType, TensorType, Type, plain


class Typing(NamedTuple):
    """One box at given argument types. `operands` are the dtypes that its inputs are cast to first."""

    op: Op
    outputs: tuple[Type, ...]
    operands: Sequence[DType | None] = ()
    inner: tuple[Checked, ...] = ()
    conditions: Sequence[Condition] = ()
    params: Mapping[str, Op] = MappingProxyType({})
    ones: tuple[Size, ...] = ()
    """The sizes that it broadcasts because they are 1 wherever its result is not empty."""
    tests: Sequence[Sequence[Condition]] = ()
    """For each branch of a `cond`, the conditions that are tested when it is taken."""
    indexed: Sequence[tuple[int, Size]] = ()
    """The inputs that are indices, each with the length of its axis."""
    fresh: tuple[Dim, ...] = ()
    """The dims that it makes from values, which the boxes after it may use."""
    is_plain: bool = False
    """Whether its outputs are all that the graph around it has to note."""


class Failure(NamedTuple):
    """Why a box failed a tolerant check. `port` is its input that clashes, if the clash is on one."""

    message: str
    port: int | None
    got: Type | None
    needs: object
    error: CheckError


@dataclass(eq=False)
class Checked:
    """`params` maps each path to its load. A path is relative to this graph, or starts with `/`."""

    graph: Graph[Op]
    types: list[Type]
    typings: list[Typing]
    params: dict[str, Op]
    conditions: tuple[Condition, ...]
    failures: dict[int, Failure] = field(default_factory=dict)
    indexed: Sequence[tuple[int, Size]] = ()
    """The inputs that are indices, each with the length of its axis."""
    misfits: Mapping[int, Type] = field(default_factory=dict)
    """Of a tolerant check: each wire whose ends or label disagree, with the type that it does not have."""
    fresh: tuple[Dim, ...] = ()
    tests: tuple[Condition, ...] = ()
    """The conditions on its fresh dims, which only a run can test."""
    gives: tuple[Type, ...] | None = None
    """For the body of a branch or a loop that has fresh dims: its outputs, as they are outside it."""

    @property
    def can_run(self) -> bool:
        """A branch may have a condition that these sizes refute."""
        return all(condition.decide() is not False for condition in self.conditions)

    @cached_property
    def ops(self) -> list[Op]:
        return [typing.op for typing in self.typings]

    @cached_property
    def inner(self) -> dict[int, tuple[Checked, ...]]:
        """The bodies of each box that has any. Equal layers share theirs."""
        return {index: typing.inner for index, typing in enumerate(self.typings) if typing.inner}

    @property
    def inputs(self) -> tuple[Type, ...]:
        return tuple([self.types[wire] for wire in self.graph.inputs])

    @property
    def outputs(self) -> tuple[Type, ...]:
        return self.gives or tuple([self.types[wire] for wire in self.graph.outputs])

    @cached_property
    def size(self) -> int:
        """The number of boxes when every definition is opened."""
        return len(self.typings) + sum(body.size for bodies in self.inner.values() for body in bodies)

    def all_types(self) -> set[Type]:
        """Those of its wires, and of its bodies' at any depth."""
        seen, waiting = {self}, [self]
        while waiting:
            bodies = {body for inner in waiting.pop().inner.values() for body in inner} - seen
            seen |= bodies
            waiting += bodies
        return {type for checked in seen for type in checked.types}

    @property
    def signature(self) -> Signature:
        params = {path.removeprefix("/"): load["type"] for path, load in self.params.items()}
        outputs = tuple(map(plain, self.outputs))
        notes = tuple(note for rules in DIALECTS.values() for note in rules.notes(self))
        return Signature(self.inputs, outputs, params, self.conditions, notes, escaping(self.fresh, outputs))


class DialectRules:
    """What a dialect adds to checking. Each method's default adds nothing."""

    defers_conditions = True
    """Whether a branch on one of its values may test its conditions when it is taken, and not on entry."""

    def inputs(self, graph: Graph[Op], types: Sequence[Type]) -> Sequence[Type]:
        """A graph's input types, with what the graph says of them."""
        return types

    def entering(self, arg: TensorType, declared: TensorType) -> tuple[TensorType, Op] | None:
        """If a declared type converts its argument: the new type, and the box that would do the same."""
        return None

    def results(self, args: Sequence[Type], typing: Typing) -> tuple[Type, ...]:
        """A box's result types, from those that its own rule gave. Raises `Mismatch` to refuse the box."""
        return typing.outputs

    def joined(self, type: TensorType, other: TensorType) -> TensorType:
        """The type of a value that is one of two, whose dtypes and shapes agree."""
        return type

    def explain(self, error: Mismatch, step: Step[Op], graph: Graph[Op], types: Sequence[Type]) -> None:
        """Adds to an error as it passes out through each graph, given the types of that graph's wires."""

    def notes(self, checked: Checked) -> tuple[object, ...]:
        """What a signature lists below its types."""
        return ()


DIALECTS: dict[str, DialectRules] = {}
"""By the names that `Type.dialects` gives. Importing `cospan.dialects` fills it."""


def rules_of(types: Iterable[Type]) -> list[DialectRules]:
    """The rules of the dialects that these types belong to, without which they are never checked."""
    try:
        return [DIALECTS[name] for name in dict.fromkeys(name for type in types for name in type.dialects)]
    except KeyError as missing:
        raise CospanError(f"the {missing} dialect has no type rules: import cospan.dialects") from None


def input_types(graph: Graph[Op], types: Sequence[Type]) -> Sequence[Type]:
    for rules in DIALECTS.values():
        types = rules.inputs(graph, types)
    return types


def conversions(arg: TensorType, declared: TensorType) -> tuple[TensorType, list[Op]]:
    """The type that an argument has behind a declared one, and the boxes that would give it that type."""
    ops = []
    for rules in rules_of([declared]):
        if converted := rules.entering(arg, declared):
            arg = converted[0]
            ops.append(converted[1])
    return arg, ops
