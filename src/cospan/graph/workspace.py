"""A hypergraph that is edited in place, so that a rewrite costs only what it touches."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic
from weakref import proxy

from cospan.graph.hypergraph import Graph
from cospan.graph.ordering import tangled_wires
from cospan.graph.step import READ, WRITE, L, Step, family
from cospan.support.errors import Origin

End = tuple[int, int]
"""A box and one of its ports."""

_CROWDED = 16  # A wire with more ports than this on one side gets an index by label.
_RANK_GAP = 1 << 20  # Room between neighbours, so that new boxes seldom move old ones.
_UPKEEP = 16  # The moves that keeping ranks may cost for each box that a rewrite touches.


class Workspace(Generic[L]):
    """Boxes and wires keep the numbers that they have in the graph.

    The boundary is one more box, which writes the inputs and reads the outputs.
    """

    def __init__(self, graph: Graph[L], types: Sequence[Any] | None = None) -> None:
        self.tangled = set() if graph.is_function else tangled_wires(graph)
        """The wires of the parts that are no functions, or have not always been."""
        self.boundary = len(graph.boxes)
        self.labels: list[Any] = []
        self.families: list[Hashable] = []
        self.origins: list[Origin | None] = []
        self.alive: list[bool] = []
        self.ports: tuple[list[list[int]], list[list[int]]] = ([], [])
        self.ends: tuple[list[dict[End, None]], ...] = tuple(
            [{} for _ in range(graph.wire_count)] for _ in (READ, WRITE)
        )
        self.by_label: defaultdict[Hashable, dict[int, None]] = defaultdict(dict)
        self.types: list[Any] = list(types or [None] * graph.wire_count)
        self.wire_labels: list[Hashable] = list(graph.wire_labels or [None] * graph.wire_count)
        self.wire_names = dict(graph.wire_names)
        self.dropped: set[int] = set()
        self.paths = Paths(proxy(self))  # With no cycle, a space is freed as soon as it is done with.
        self._crowds: dict[tuple[int, int], defaultdict[Hashable, dict[End, None]]] = {}
        for box in graph.boxes:
            self.add_box(*box)
        self.add_box(_Boundary, graph.outputs, graph.inputs, None)

    def tangle(self, wires: Iterable[int]) -> None:
        """Notes that all that is connected to these wires may be no function."""
        pending = list(wires)
        self.tangled.update(pending)
        while pending:
            wire = pending.pop()
            for box in {box for ends in self.ends for box, _ in ends[wire]} - {self.boundary}:
                fresh = {*self.ports[READ][box], *self.ports[WRITE][box]} - self.tangled
                self.tangled |= fresh
                pending += fresh

    def add_wire(self, type: Any = None, label: Hashable = None) -> int:
        self.ends[READ].append({})
        self.ends[WRITE].append({})
        self.types.append(type)
        self.wire_labels.append(label)
        return len(self.types) - 1

    def add_box(
        self, label: Any, inputs: Iterable[int], outputs: Iterable[int], origin: Origin | None
    ) -> int:
        box = len(self.labels)
        self.labels.append(label)
        self.origins.append(origin)
        self.alive.append(True)
        self.families.append(kin := family(label))
        self.by_label[kin][box] = None
        for ports, ends, wires in zip(self.ports, self.ends, (list(inputs), list(outputs))):
            ports.append(wires)
            for port, wire in enumerate(wires):
                ends[wire][box, port] = None
        if self._crowds:
            for crowd, end in self._crowded_ends(box):
                crowd[end] = None
        return box

    def remove_box(self, box: int) -> None:
        self.alive[box] = False
        del self.by_label[self.families[box]][box]
        for ports, ends in zip(self.ports, self.ends):
            for port, wire in enumerate(ports[box]):
                del ends[wire][box, port]
        if self._crowds:
            for crowd, end in self._crowded_ends(box):
                del crowd[end]

    def _crowded_ends(self, box: int) -> Iterator[tuple[dict[End, None], End]]:
        for side in (READ, WRITE):
            for port, wire in enumerate(self.ports[side][box]):
                if (side, wire) in self._crowds:
                    yield self._crowds[side, wire][self.families[box]], (box, port)

    def ends_for(self, side: int, wire: int, label: Hashable) -> Iterable[End]:
        """The ports on a wire that belong to boxes with this label, and perhaps a few others."""
        ends = self.ends[side][wire]
        if len(ends) <= _CROWDED:
            return ends
        if (side, wire) not in self._crowds:
            crowds = self._crowds[side, wire] = defaultdict(dict)
            for end in ends:
                crowds[self.families[end[0]]][end] = None
        return self._crowds[side, wire][family(label)]

    def degree(self, wire: int) -> int:
        return len(self.ends[READ][wire]) + len(self.ends[WRITE][wire])

    def move(self, side: int, end: End, wire: int) -> None:
        """Plugs one port into another wire."""
        box, port = end
        old, self.ports[side][box][port] = self.ports[side][box][port], wire
        del self.ends[side][old][end]
        self.ends[side][wire][end] = None
        if (side, old) in self._crowds:
            del self._crowds[side, old][self.families[box]][end]
        if (side, wire) in self._crowds:
            self._crowds[side, wire][self.families[box]][end] = None

    def merge(self, first: int, second: int, touched: list[int]) -> tuple[int, int]:
        """Joins two wires by moving the ports of the less used. Returns the wire kept and the wire gone."""
        kept, gone = (first, second) if self.degree(first) >= self.degree(second) else (second, first)
        for side in (READ, WRITE):
            for end in list(self.ends[side][gone]):
                self.move(side, end, kept)
                touched.append(end[0])
        for notes in (self.types, self.wire_labels):
            if notes[kept] is None:
                notes[kept] = notes[gone]
        if gone in self.wire_names:
            self.wire_names.setdefault(kept, self.wire_names[gone])
        self.dropped.add(gone)
        return kept, gone

    def neighbours(self, box: int, side: int) -> Iterator[int]:
        """The boxes across the wires on one side of a box, once for each connection."""
        ends = self.ends[1 - side]
        return (other for wire in self.ports[side][box] for other, _ in ends[wire] if other != self.boundary)

    def live_boxes(self) -> list[int]:
        return [box for box, alive in enumerate(self.alive) if alive and box != self.boundary]

    def live_wires(self) -> list[int]:
        return [wire for wire in range(len(self.types)) if wire not in self.dropped]

    def graph(self) -> Graph[L]:
        """The graph as it now is, with the boxes in the order in which they were added."""
        wires = self.live_wires()
        image = {wire: number for number, wire in enumerate(wires)}
        move = image.__getitem__
        reads, writes = self.ports
        boxes = [
            Step(
                self.labels[box],
                tuple(map(move, reads[box])),
                tuple(map(move, writes[box])),
                self.origins[box],
            )
            for box in self.live_boxes()
        ]
        names = {image[wire]: name for wire, name in self.wire_names.items() if wire in image}
        inputs, outputs = map(move, writes[self.boundary]), map(move, reads[self.boundary])
        return Graph.build(len(wires), boxes, inputs, outputs, [self.wire_labels[w] for w in wires], names)


class _Boundary:
    """The label of the boundary, which no pattern has."""


class Paths:
    """Reachability in a function. Topological ranks cut walks short: a box outranks those that it reads.

    Ranks are made once walks without them have cost as much, and dropped once they cost too much to keep.
    """

    def __init__(self, space: Workspace[Any]) -> None:
        self.space = space
        self._ranks: dict[int, int] | None = None
        self._spent = 0

    def reach(self, wires: Iterable[int], side: int) -> set[int]:
        """The boxes downstream of the wires for READ, and those upstream of them for WRITE."""
        ends, onward = self.space.ends[side], self.space.ports[1 - side]
        stack, seen = list(wires), {self.space.boundary}
        while stack:
            for box, _ in ends[stack.pop()]:
                if box not in seen:
                    seen.add(box)
                    stack += onward[box]
        return seen

    def depends_on(self, wires: Iterable[int], boxes: Collection[int]) -> bool:
        """Whether any of the wires is downstream of any of the boxes."""
        writers = {box for wire in wires for box, _ in self.space.ends[WRITE][wire]} - {self.space.boundary}
        if not writers or not boxes:
            return False
        if not writers.isdisjoint(boxes):
            return True
        if self._ranks is None and self._spent > len(self.space.alive) and not self.space.tangled:
            self._ranks, self._spent = self._depths(), 0
        # Either walk settles it, and one can be long where the other is short, so they take turns.
        for met in zip(self._walk(writers, boxes, READ), self._walk(boxes, writers, WRITE)):
            if any(met):
                return True
            self._spent += self._ranks is None
        return False

    def _walk(self, starts: Collection[int], goals: Collection[int], side: int) -> Iterator[bool]:
        """Leaves boxes by one side, as far as the goals' ranks. Tells at each move whether it met a goal."""
        ranks, sign = self._ranks, 1 if side == WRITE else -1
        limit = 0 if ranks is None else max(sign * ranks[goal] for goal in goals)
        stack, seen = list(starts), set(starts)
        while stack:
            for box in self.space.neighbours(stack.pop(), side):
                yield box in goals
                if box not in seen and (ranks is None or sign * ranks[box] < limit):
                    seen.add(box)
                    stack.append(box)

    def update(self, boxes: Collection[int]) -> None:
        """Restores the ranks around boxes that are new or replugged."""
        space, ranks = self.space, self._ranks
        if ranks is None or space.tangled:
            self._ranks = None
            return
        heap = [(ranks.setdefault(box, 0), box) for box in boxes if box != space.boundary]
        for _, box in list(heap):
            heap += [(ranks[reader], reader) for reader in space.neighbours(box, WRITE)]
        heapq.heapify(heap)
        self._spent = max(0, self._spent - _UPKEEP * len(boxes))
        while heap:
            self._spent += 1
            if self._spent > len(space.alive):
                self._ranks, self._spent = None, 0
                return
            _, box = heapq.heappop(heap)
            least = 1 + max((ranks[writer] for writer in space.neighbours(box, READ)), default=0)
            if ranks[box] < least:
                ranks[box] = least
                for reader in space.neighbours(box, WRITE):
                    heapq.heappush(heap, (ranks[reader], reader))

    def _depths(self) -> dict[int, int]:
        neighbours = self.space.neighbours
        waiting = {box: len(list(neighbours(box, READ))) for box in self.space.live_boxes()}
        ranks = dict.fromkeys(waiting, _RANK_GAP)
        ready = [box for box, count in waiting.items() if count == 0]
        for box in ready:
            for reader in neighbours(box, WRITE):
                ranks[reader] = max(ranks[reader], ranks[box] + _RANK_GAP)
                waiting[reader] -= 1
                if waiting[reader] == 0:
                    ready.append(reader)
        return ranks
