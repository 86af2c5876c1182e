"""A builder that stays open, and can take back what a failed step added."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from cospan.check.checker import Checker
from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.dce import needed
from cospan.ir.op import Op
from cospan.support.errors import Origin, TraceError
from cospan.types.tensors import Type


class LetBuilder(Tracer):
    """It starts from a `base`, which may be any hypergraph and is kept whole."""

    remedy = "use it inside the `with` block of its cs.Let, and pass it to a traced function as an argument"

    def __init__(self, base: Graph[Op], types: Sequence[Type]) -> None:
        super().__init__([])
        found = Checker(draft=True, open_ended=True).graph(base, types, tolerant=True).types
        self.base = base
        self.base_wires = [self.wire(type) for type in found]
        self.inputs = [self.base_wires[wire] for wire in base.inputs]
        self.steps = list(base.boxes)
        self.names = dict(base.wire_names)
        self.bound: list[int] = []
        """The wires of variables, which are kept even if nothing uses them."""
        self._undo: list[Callable[[], object]] = []
        self._depth = 0
        self._withdrawn: set[int] = set()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Whatever is added inside is taken back if an error leaves it."""
        lists: list[list[Any]] = [self.steps, self.inputs, self.bound]
        lengths, first_wire, first_change = list(map(len, lists)), self.wire_count, len(self._undo)
        self._depth += 1
        try:
            yield
        except BaseException:
            while len(self._undo) > first_change:
                self._undo.pop()()
            for items, length in zip(lists, lengths):
                del items[length:]
            self._withdrawn.update(range(first_wire, self.wire_count))
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._undo.clear()

    def assign(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        """Sets an entry of a dict, so that `attempt` can take it back."""
        assert isinstance(table, dict)
        if self._depth:
            restore = partial(dict.__setitem__, table, key, table.get(key))
            self._undo.append(restore if key in table else partial(table.pop, key, None))
        dict.__setitem__(table, key, value)

    def own(self, wire: Wire) -> Wire:
        if wire.builder is self and wire.index in self._withdrawn:
            raise TraceError("this value was made in a step that failed, and is gone: make it again")
        return super().own(wire)

    def add(self, op: Op, args: Sequence[Wire], origin: Origin | None = None) -> list[Wire]:
        return super().add(op, list(map(self.own, args)), origin)

    def graph(self, outputs: Sequence[Wire]) -> Graph[Op]:
        """The graph so far, without the temporaries that nothing needs."""
        base, results = self.base, [self.own(wire).index for wire in outputs]
        added = needed(self.steps[len(base.boxes) :], [*results, *self.bound], lambda dead: not dead.outputs)
        inputs = [wire.index for wire in self.inputs]
        later = [*inputs[len(base.inputs) :], *(wire for step in added for wire in step.outputs)]
        number = {wire: place for place, wire in enumerate([*range(base.wire_count), *later])}
        move = number.__getitem__
        steps = [Step(op, tuple(map(move, ins)), tuple(map(move, outs)), at) for op, ins, outs, at in added]
        return Graph.build(
            len(number),
            [*base.boxes, *steps],
            map(move, inputs),
            map(move, results),
            base.wire_labels and [*base.wire_labels, *[None] * len(later)],
            {number[wire]: name for wire, name in self.names.items() if wire in number},
        )
