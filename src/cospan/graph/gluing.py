"""Gluing graphs along wires: the pushout behind composition, substitution and rewriting."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic

from cospan.graph.hypergraph import Graph
from cospan.graph.step import L, Step
from cospan.support.errors import Origin


class Gluing(Generic[L]):
    """A graph under construction, whose wires are merged by union-find."""

    def __init__(self, wire_count: int = 0) -> None:
        self.wire_count = wire_count
        self.boxes: list[Step[L]] = []
        self.wire_labels: dict[int, Hashable] = {}
        self.wire_names: dict[int, str] = {}
        self._parents: dict[int, int] = {}

    def fresh(self, count: int) -> range:
        """New wires."""
        self.wire_count += count
        return range(self.wire_count - count, self.wire_count)

    def root(self, wire: int) -> int:
        """The lowest wire that has been merged with this one."""
        parents = self._parents
        root = wire
        while root in parents:
            root = parents[root]
        while wire != root:
            parents[wire], wire = root, parents[wire]
        return root

    def merge(self, first: int, second: int) -> None:
        kept, gone = sorted((self.root(first), self.root(second)))
        if kept != gone:
            self._parents[gone] = kept
            self.label(kept, self.wire_labels.pop(gone, None))

    def label(self, wire: int, label: Hashable) -> None:
        """Gives a wire a label. One that is given several has a tuple of them, for the checker to judge."""
        if label is not None and (known := self.wire_labels.setdefault(self.root(wire), label)) != label:
            parts = {part for each in (known, label) for part in (each if type(each) is tuple else (each,))}
            self.wire_labels[self.root(wire)] = tuple(sorted(parts, key=str))

    def annotate(self, graph: Graph[L], wires: Sequence[int]) -> None:
        """Carries the labels and names of a graph's wires over to their images `wires`."""
        for wire, label in zip(wires, graph.wire_labels or ()):
            self.label(wire, label)
        for wire, name in graph.wire_names.items():
            self.wire_names.setdefault(wires[wire], name)

    def place(
        self,
        graph: Graph[L],
        inputs: Iterable[int],
        outputs: Iterable[int] = (),
        origin: Origin | None = None,
    ) -> list[int]:
        """Adds a copy of `graph` on the wires `inputs`, and `outputs` if given. Returns its outputs."""
        image = [-1] * graph.wire_count
        for boundary, wires in ((graph.inputs, inputs), (graph.outputs, outputs)):
            for own, wire in zip(boundary, wires):
                if image[own] < 0:
                    image[own] = wire
                else:
                    self.merge(image[own], wire)
        for own, wire in enumerate(image):
            if wire < 0:
                image[own] = self.wire_count
                self.wire_count += 1
        move = image.__getitem__
        for label, reads, writes, line in graph.boxes:
            self.boxes.append(Step(label, tuple(map(move, reads)), tuple(map(move, writes)), line or origin))
        if graph.wire_labels or graph.wire_names:
            self.annotate(graph, image)
        return list(map(move, graph.outputs))

    def finish(self, inputs: Iterable[int], outputs: Iterable[int], ordered: bool = False) -> Graph[L]:
        """The glued graph. Wires keep their numbers unless some were merged."""
        count, boxes, labels, names = self.wire_count, self.boxes, self.wire_labels, self.wire_names
        if self._parents:
            image: list[int] = []
            count = 0
            for wire in range(self.wire_count):
                parent = self._parents.get(wire)  # Always a lower wire, so its image is known.
                image.append(count if parent is None else image[parent])
                count += parent is None
            move = image.__getitem__
            boxes = [
                Step(label, tuple(map(move, reads)), tuple(map(move, writes)), origin)
                for label, reads, writes, origin in boxes
            ]
            labels = {image[wire]: label for wire, label in labels.items()}
            names = {image[wire]: name for wire, name in sorted(names.items(), reverse=True)}
            inputs, outputs = map(move, inputs), map(move, outputs)
        wire_labels = tuple(map(labels.get, range(count))) if labels else None
        return Graph(count, boxes, tuple(inputs), tuple(outputs), wire_labels, names, ordered)
