"""A dialect adds a kind of value that back ends know nothing of, and turns it into what they do know."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cospan.backends.backend import Backend, Params
from cospan.check.check import check
from cospan.check.checked import Checked
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.types.tensors import Type


@dataclass(eq=False)
class Source:
    """What the pipeline starts from. Types left out are inferred, and `params` left out are as declared."""

    graph: Graph[Op]
    types: Sequence[Type] = ()
    params: Params = None
    _checked: Checked | None = field(default=None, init=False, repr=False)

    @property
    def checked(self) -> Checked:
        # In Python 3.11 a `cached_property` has one lock, which all threads would check under.
        self._checked = self._checked or check(self.graph, self.types, self.params)
        return self._checked


Lower = Callable[[Source], Program]


class Dialect:
    """Its hooks import their work when they are called, so a dialect that is not used costs nothing."""

    name: str
    is_final = False
    """Whether it takes a program as written, which no later dialect nor the simplifier may change."""

    def applies(self, source: Source) -> bool:
        raise NotImplementedError

    def lower(self, source: Source, lower: Lower) -> Program:
        """The program before simplifying, given the lowering that this dialect builds on."""
        return lower(source)

    def wrap(self, backend: Backend[Any]) -> Backend[Any]:
        """The target for programs of this dialect, built on one for ordinary programs."""
        return backend

    def check(self, source: Source) -> Source:
        """Proves or infers what the type rules do not. It is offered every source."""
        return source

    def enter(self, source: Source, args: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
        """A direct call as it is to be made, given the arguments' plain types. It is offered every call."""
        return source, args
