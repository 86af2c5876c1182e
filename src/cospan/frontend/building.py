"""The graph that a trace is writing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from cospan.graph.hypergraph import Graph, renumbered
from cospan.graph.step import Step
from cospan.ir.dce import needed
from cospan.ir.op import Op
from cospan.ir.traits import Trait
from cospan.ir.type_rules import NeedsRank
from cospan.support.errors import CheckError, Origin, TraceError, Undecidable, caller, place

open_builder: ContextVar[GraphBuilder | None] = ContextVar("builder", default=None)


def _stays(dead: Step[Op]) -> bool:
    return not dead.label.has(Trait.LITERAL | Trait.DESCRIBES) and dead.label.kind != "field"


class GraphBuilder:
    """Boxes in SSA order, on wires that are numbered as they are made.

    In a library `definition` sizes are plain Dims, and boxes have no source line.
    """

    remedy = "pass it in as an argument, or return it as a result"
    """What to do about a wire of this builder that is used outside it."""

    def __init__(self, definition: bool) -> None:
        self.definition = definition
        self.origin = None if definition else caller()
        self.steps: list[Step[Op]] = []
        self.wire_count = 0
        self.names: dict[int, str] = {}
        self.updates: list[tuple[int, Origin | None]] = []
        """The wires that the function has written into its inputs, and where."""
        self.unanswered: CheckError | None = None
        """A question that had no answer, which counts even if the function went on without one."""

    @contextmanager
    def open(self) -> Iterator[Self]:
        token = open_builder.set(self)
        try:
            yield self
        finally:
            open_builder.reset(token)

    def between(self, inputs: Sequence[int], results: Sequence[int]) -> Graph[Op]:
        """The graph so far, without the constants and sizes that were asked for and not used."""
        if self.unanswered is not None:
            raise self.unanswered
        if self.updates:
            self._refuse_lost_updates(results)
        kept = needed(self.steps, results, _stays)
        return renumbered(kept, inputs, results, self.names)

    def _refuse_lost_updates(self, results: Sequence[int]) -> None:
        steps = needed([step for step in self.steps if not step.label.has(Trait.READS_TYPE)], results)
        read = {*results, *(wire for step in steps for wire in step.inputs)}
        for wire, origin in self.updates:
            if wire not in read:
                cause = f"the update of an input{f' at {place(origin)}' if origin else ''} reaches no result"
                raise TraceError(f"{cause}, and a diagram never writes into its inputs: return it")


@contextmanager
def insisting() -> Iterator[None]:
    """For questions such as `len(x)`, whose `TypeError` code catches and takes for the answer "no"."""
    try:
        yield
    except (NeedsRank, Undecidable) as error:
        if (builder := open_builder.get()) is not None and not builder.definition:
            builder.unanswered = builder.unanswered or error
        raise


def is_tracing() -> bool:
    return open_builder.get() is not None
