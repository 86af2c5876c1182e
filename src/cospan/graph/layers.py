"""An open hypergraph as a sequence of layers, each with one box, swap or spider between plain wires."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cospan.graph.hypergraph import Graph
from cospan.graph.step import L, Wires


class Layer(NamedTuple):
    left: Wires
    kind: Literal["box", "swap", "spider"]
    inputs: Wires
    outputs: Wires
    right: Wires
    number: int
    """Which box it is, which wire the spider is on, or how many wires a swap has first."""


class _End:
    """One strand of a wire. A wire that is copied has several at once."""

    def __init__(self, wire: int) -> None:
        self.wire = wire


def _wires(ends: Sequence[_End]) -> Wires:
    return tuple([end.wire for end in ends])


def layers(graph: Graph[L]) -> Iterator[Layer]:
    """A function needs no spiders but copy and discard, and none at all if it reads each wire once."""
    return _Sweep(graph.inputs, graph.outputs).through(graph)


class _Sweep:
    """Wires are copied as late and discarded as early as can be, which keeps the layers narrow."""

    def __init__(self, inputs: Wires, outputs: Wires) -> None:
        self.row = list(map(_End, inputs))
        self.waiting: dict[int, _End] = {}
        self.ports_left = Counter(inputs + outputs)

    def through(self, graph: Graph[L]) -> Iterator[Layer]:
        self.ports_left.update(wire for box in graph.boxes for wire in box.inputs + box.outputs)
        loops = [wire for wire in range(graph.wire_count) if wire not in self.ports_left]
        yield from self._written(list(self.row))
        for index in graph.order if graph.is_function else range(len(graph.boxes)):
            box = graph.boxes[index]
            reads: list[_End] = []
            writes = list(map(_End, box.outputs))
            yield from self._read(box.inputs, reads)
            yield from self._apply("box", reads, writes, index)
            yield from self._written(writes)
        yield from self._read(graph.outputs, reads := [])
        yield from self._gather(reads, 0)
        for wire in loops:
            yield from self._apply("spider", [], [], wire)

    def _read(self, wires: Wires, reads: list[_End]) -> Iterator[Layer]:
        for wire in wires:
            yield from self._port(wire, [], [end := _End(wire)])
            reads.append(end)

    def _written(self, ends: list[_End]) -> Iterator[Layer]:
        for end in ends:
            yield from self._port(end.wire, [end], [])

    def _port(self, wire: int, ins: list[_End], outs: list[_End]) -> Iterator[Layer]:
        """Joins a port to the strand that waits, and leaves one waiting if the wire has more ports."""
        self.ports_left[wire] -= 1
        if wire in self.waiting:
            ins = [self.waiting.pop(wire), *ins]
        if self.ports_left[wire]:
            self.waiting[wire] = _End(wire)
            outs = [*outs, self.waiting[wire]]
        if len(ins) == len(outs) == 1:
            self.row[self.row.index(ins[0])] = outs[0]
        else:
            yield from self._apply("spider", ins, outs, wire)

    def _apply(
        self, kind: Literal["box", "spider"], ins: list[_End], outs: list[_End], number: int
    ) -> Iterator[Layer]:
        row = self.row
        at = min(map(row.index, ins), default=len(row))
        yield from self._gather(ins, at)
        yield Layer(_wires(row[:at]), kind, _wires(ins), _wires(outs), _wires(row[at + len(ins) :]), number)
        row[at : at + len(ins)] = outs

    def _gather(self, ends: list[_End], start: int) -> Iterator[Layer]:
        """Brings strands side by side from `start`, to the left of which there is none of them."""
        row = self.row
        for at, end in enumerate(ends, start):
            if (found := row.index(end, at)) > at:
                crossed, moved = _wires(row[at:found]), (end.wire,)
                left, right = _wires(row[:at]), _wires(row[found + 1 :])
                yield Layer(left, "swap", crossed + moved, moved + crossed, right, len(crossed))
                row.insert(at, row.pop(found))
