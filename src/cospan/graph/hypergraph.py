"""The open hypergraph: wires, labelled boxes with ordered ports, and two ordered boundaries."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

from cospan.graph import ordering
from cospan.graph.isomorphism import Outline, isomorphic, outline, structural_hash
from cospan.graph.step import L, Ports, Step, Wires
from cospan.support.errors import CheckError, Origin

M = TypeVar("M")


class Graph(Generic[L]):
    """An immutable open hypergraph whose wires are numbered from 0.

    Any number of ports may share a wire. `==` is isomorphism that respects the boundaries and the labels
    of boxes and wires; it ignores origins and the names of wires.

    The wiring has two views. Python loops walk `boxes`; `sources` and `targets` are the same as flat
    arrays, which is also how a graph is pickled.
    """

    def __init__(
        self,
        wire_count: int,
        boxes: list[Step[L]],
        inputs: Wires,
        outputs: Wires,
        wire_labels: tuple[Hashable, ...] | None = None,
        wire_names: dict[int, str] | None = None,
        ordered: bool = False,
    ) -> None:
        """Takes its arguments as they are; `ordered` promises a function whose boxes are in SSA order."""
        self.wire_count = wire_count
        self.boxes = boxes
        self.inputs = inputs
        self.outputs = outputs
        self.wire_labels = wire_labels
        self.wire_names = wire_names or {}
        self.memo: dict[Hashable, Any] = {}
        self._schedule: Sequence[int] | ordering.Fault | None = range(len(boxes)) if ordered else None
        self._hash: int | None = None
        self._outline: Outline | None = None
        self._equal_to: object = None

    @staticmethod
    def build(
        wire_count: int,
        steps: Iterable[Step[M]],
        inputs: Iterable[int],
        outputs: Iterable[int],
        wire_labels: Iterable[Hashable] | None = None,
        wire_names: Mapping[int, str] | None = None,
    ) -> "Graph[M]":
        """The graph of these boxes and boundaries. A wire whose label is None has none."""
        boxes, inputs, outputs = list(steps), tuple(inputs), tuple(outputs)
        used = [*inputs, *outputs]
        for box in boxes:
            used += box.inputs
            used += box.outputs
        if used and not 0 <= min(used) <= max(used) < wire_count:
            stray = min(used) if min(used) < 0 else max(used)
            raise CheckError(f"wire {stray} is not among the {wire_count} wires of the graph")
        labels = None if wire_labels is None else tuple(wire_labels)
        if labels is not None and len(labels) != wire_count:
            raise CheckError(f"{len(labels)} labels were given for {wire_count} wires")
        if labels is not None and all(label is None for label in labels):
            labels = None
        return Graph(wire_count, boxes, inputs, outputs, labels, dict(wire_names or {}))

    @cached_property
    def labels(self) -> tuple[L, ...]:
        return tuple([box.label for box in self.boxes])

    @cached_property
    def origins(self) -> tuple[Origin | None, ...]:
        return tuple([box.origin for box in self.boxes])

    @cached_property
    def sources(self) -> Ports:
        """The wires that the boxes read."""
        return Ports.pack([box.inputs for box in self.boxes])

    @cached_property
    def targets(self) -> Ports:
        """The wires that the boxes write."""
        return Ports.pack([box.outputs for box in self.boxes])

    @property
    def is_function(self) -> bool:
        """Whether every wire has one producer and there is no cycle."""
        return not isinstance(self._scheduled(), ordering.Fault)

    @property
    def only_label(self) -> L | None:
        """The label of its one box, if it has no other and the box's ports are the boundary."""
        is_one_box = len(self.boxes) == 1 and self.boxes[0][1:3] == (self.inputs, self.outputs)
        return self.boxes[0].label if is_one_box else None

    @property
    def is_ordered(self) -> bool:
        """Whether this is a function whose boxes are stored in SSA order."""
        return isinstance(self._scheduled(), range)

    @property
    def order(self) -> Sequence[int]:
        """The boxes' indices, each after those that it reads. Raises CheckError unless `is_function`."""
        schedule = self._scheduled()
        if isinstance(schedule, ordering.Fault):
            raise schedule.error()
        return schedule

    @cached_property
    def steps(self) -> list[Step[L]]:
        """The boxes in `order`."""
        return self.boxes if self.is_ordered else [self.boxes[index] for index in self.order]

    @cached_property
    def use_order(self) -> list[int]:
        """The boxes' indices in depth-first post-order from the outputs, then the rest."""
        return ordering.use_order(self)

    @property
    def outline(self) -> Outline:
        """The part of the graph that its boundaries number uniquely."""
        if self._outline is None:
            self._outline = outline(self)
        return self._outline

    def _scheduled(self) -> Sequence[int] | ordering.Fault:
        if self._schedule is None:
            self._schedule = ordering.schedule(self)
        return self._schedule

    def relabel(self, labels: Iterable[M]) -> "Graph[M]":
        """The same wiring with other labels on the boxes."""
        boxes = [Step(label, *box[1:]) for label, box in zip(labels, self.boxes, strict=True)]
        ordered = isinstance(self._schedule, range)
        return Graph(
            self.wire_count, boxes, self.inputs, self.outputs, self.wire_labels, self.wire_names, ordered
        )

    def dagger(self) -> "Graph[L]":
        """The same boxes with the two boundaries exchanged."""
        return Graph(
            self.wire_count, self.boxes, self.outputs, self.inputs, self.wire_labels, self.wire_names
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        if self is other or (self._equal_to is not None and self._equal_to is other._equal_to):
            return True
        if self.wire_count != other.wire_count or len(self.boxes) != len(other.boxes):
            return False
        if not isomorphic(self.outline, other.outline):
            return False
        # Labels may hold graphs that are used many times over, so each pair is compared only once.
        self._equal_to = other._equal_to = self._equal_to or other._equal_to or object()
        return True

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = structural_hash(self.outline)
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        boxes = self.labels, self.sources, self.targets, self.origins
        return _unpack, (self.wire_count, boxes, self.inputs, self.outputs, self.wire_labels, self.wire_names)

    def __repr__(self) -> str:
        boundary = f"{len(self.inputs)} -> {len(self.outputs)}"
        return f"<Graph {boundary}, {len(self.boxes)} boxes, {self.wire_count} wires>"


def _unpack(
    wire_count: int, boxes: tuple[Sequence[L], Ports, Ports, Sequence[Origin | None]], *rest: Any
) -> Graph[L]:
    labels, sources, targets, origins = boxes
    return Graph(wire_count, list(map(Step, labels, sources.rows(), targets.rows(), origins)), *rest)


def renumbered(
    steps: Sequence[Step[L]], inputs: Sequence[int], outputs: Iterable[int], names: Mapping[int, str]
) -> Graph[L]:
    """The function of these steps, which are in SSA order, with no gaps in the numbers of its wires."""
    wires = [*inputs, *[wire for step in steps for wire in step.outputs]]
    number = dict(zip(wires, range(len(wires))))
    move = number.__getitem__
    boxes = [Step(op, tuple(map(move, ins)), tuple(map(move, outs)), at) for op, ins, outs, at in steps]
    kept = {number[wire]: name for wire, name in names.items() if wire in number}
    return Graph(len(wires), boxes, tuple(map(move, inputs)), tuple(map(move, outputs)), None, kept, True)
