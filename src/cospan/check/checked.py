"""What checking finds: a type for each wire, and for each box its resolved label and checked bodies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from cospan.dialects.secure.flow import disclosures
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Signature
from cospan.support.errors import CheckError
from cospan.types.claims import Condition
from cospan.types.dims import Size
from cospan.types.dtypes import DType
from cospan.types.tensors import Type, plain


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


@dataclass(frozen=True)
class Failure:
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
        return tuple([self.types[wire] for wire in self.graph.outputs])

    @cached_property
    def size(self) -> int:
        """The number of boxes when every definition is opened."""
        return len(self.typings) + sum(body.size for bodies in self.inner.values() for body in bodies)

    @property
    def signature(self) -> Signature:
        params = {path.removeprefix("/"): load["type"] for path, load in self.params.items()}
        outputs = tuple(map(plain, self.outputs))
        return Signature(self.inputs, outputs, params, self.conditions, disclosures(self))
