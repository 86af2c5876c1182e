"""Cut a sheet into columns of cells, so that every link joins two neighbouring columns.

This is the layering of Sugiyama's method. A wire that crosses a column takes a cell there. Copies,
discards, spiders, cups and caps, which are only wiring in the graph, become cells too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cospan.draw.cells import Cell, Kind, Link
from cospan.draw.sheet import Box, Sheet

Grid = list[list[Cell]]


@dataclass(eq=False, slots=True)
class _Node:
    """A cell before its links exist. It is joined to others by strands, each with one producer."""

    cell: Cell
    takes: list[int]
    gives: list[int]
    layer: int = 0
    box: Box | None = None


def _cell(box: Box) -> Cell:
    return Cell(box.wiring, wire=(box.inputs + box.outputs)[0]) if box.wiring else Cell("box", box)


class Network:
    """A sheet as an acyclic network in layers, which is cheap to make and tells how large the grid is."""

    def __init__(self, sheet: Sheet) -> None:
        self._wire_of = list(range(len(sheet.wires)))
        self._inputs = [_Node(Cell("input", wire=w), [], [w]) for w in sheet.inputs]
        self._outputs = [_Node(Cell("output", wire=w), [w], []) for w in sheet.outputs]
        boxes = [_Node(_cell(box), list(box.inputs), list(box.outputs), box=box) for box in sheet.boxes]
        self.is_written = bool(boxes) and all(box.column is not None for box in sheet.boxes)
        """Whether the columns, and the order in each, are given."""
        self._nodes = self._inputs + boxes + self._outputs
        self._add_spiders()
        self._cut_cycles()
        self._assign_layers()

    def _strand(self, wire: int) -> int:
        self._wire_of.append(wire)
        return len(self._wire_of) - 1

    def _ends(self, side: Literal["takes", "gives"]) -> list[list[tuple[_Node, int]]]:
        ends: list[list[tuple[_Node, int]]] = [[] for _ in self._wire_of]
        for node in self._nodes:
            for port, strand in enumerate(getattr(node, side)):
                ends[strand].append((node, port))
        return ends

    def _add_spiders(self) -> None:
        """Give a node to each wire that does not have exactly one producer."""
        for wire, (producers, consumers) in enumerate(zip(self._ends("gives"), self._ends("takes"))):
            if len(producers) == 1:
                continue
            is_bend = (len(producers), len(consumers)) in ((0, 2), (2, 0))
            spider = _Node(Cell("bend" if is_bend else "dot", wire=wire), [], [])
            for node, port in producers:
                node.gives[port] = self._strand(wire)
                spider.takes.append(node.gives[port])
            for node, port in consumers:
                node.takes[port] = self._strand(wire)
                spider.gives.append(node.takes[port])
            self._nodes.append(spider)

    def _cut_cycles(self) -> None:
        """Turn each strand that runs backwards into a cap, a strand that runs forwards, and a cup."""
        for node, port in self._search()[1]:
            strand = node.takes[port]
            wire = self._wire_of[strand]
            node.takes[port], back = self._strand(wire), self._strand(wire)
            self._nodes.append(_Node(Cell("bend", wire=wire), [], [node.takes[port], back]))
            self._nodes.append(_Node(Cell("bend", wire=wire), [strand, back], []))

    def _search(self) -> tuple[list[_Node], list[tuple[_Node, int]]]:
        """The nodes with producers first, and the input ports that close a cycle."""
        consumers = self._ends("takes")

        def after(node: _Node) -> Iterator[tuple[_Node, int]]:
            return (end for strand in node.gives for end in consumers[strand])

        finished: dict[_Node, bool] = {}
        order: list[_Node] = []
        backward: list[tuple[_Node, int]] = []
        for root in self._nodes:
            if root in finished:
                continue
            finished[root] = False
            stack = [(root, after(root))]
            while stack:
                node, successors = stack[-1]
                for successor, port in successors:
                    if successor not in finished:
                        finished[successor] = False
                        stack.append((successor, after(successor)))
                        break
                    if not finished[successor]:
                        backward.append((successor, port))
                else:
                    finished[node] = True
                    order.append(stack.pop()[0])
        return order[::-1], backward

    def _assign_layers(self) -> None:
        """Put each node as early as it can go, then as late as it can wherever that shortens wires."""
        order = self._search()[0]
        self._consumers = self._ends("takes")
        self._producer = {strand: node for node in order for strand in node.gives}
        anchored = set(self._inputs)
        inner = [node for node in order if node.cell.kind not in ("input", "output")]
        # The backward half of a derivative starts after the forward half, and so does all that follows it.
        late: set[_Node] = set()
        for node in inner:
            if (node.box and node.box.backward) or any(self._producer[s] in late for s in node.takes):
                late.add(node)
        inner.sort(key=late.__contains__)
        turn = 0
        for node in inner:
            producers = [self._producer[strand] for strand in node.takes]
            node.layer = 1 + max([turn * (node in late), *(producer.layer for producer in producers)])
            if self.is_written and node.box:
                node.layer = 1 + (node.box.column or 0)
            turn = turn if node in late else max(turn, node.layer)
            if any(producer in anchored for producer in producers):
                anchored.add(node)
        self._last = 1 + max((node.layer for node in inner), default=0)
        for node in self._outputs:
            node.layer = self._last
        reach = [max((node.layer for node, _ in ends), default=0) for ends in self._consumers]
        for node in reversed(inner):
            users = [user.layer for strand in node.gives for user, _ in self._consumers[strand]]
            if not users or self.is_written:
                continue
            latest = min(users) - 1 if node in late else min(min(users) - 1, turn)
            lengthened = sum(reach[s] < latest and self._producer[s] in anchored for s in set(node.takes))
            if node not in anchored or lengthened < sum(bool(self._consumers[s]) for s in node.gives):
                node.layer = latest

    def _reach(self, strand: int) -> int:
        return max((node.layer for node, _ in self._consumers[strand]), default=0)

    @property
    def size(self) -> int:
        """About how many cells and links the grid has."""
        spans = (max(1, self._reach(strand) - node.layer) for strand, node in self._producer.items())
        return sum(spans) + sum(1 + len(node.takes) for node in self._nodes)

    def grid(self) -> Grid:
        """The columns: each layer, preceded by a column for the dots and stubs before it if it has any."""
        layers: Grid = [[] for _ in range(self._last + 1)]
        for node in self._nodes:
            layers[node.layer].append(node.cell)
        routes = {strand: self._route(strand) for strand in self._producer}
        forks = {layer for route in routes.values() for layer, (_, legs) in route.items() if legs != 1}
        dots: Grid = [[] for _ in layers]
        arriving: dict[tuple[_Node, int], Link] = {}
        for node in self._nodes:
            for strand in node.gives:
                link = _leave(node.cell, self._wire_of[strand])
                route = routes[strand]
                is_trunk = sum(legs > 1 for _, legs in route.values()) > 1
                last = max(route)
                for layer in range(node.layer + 1, last + 1):
                    ends, legs = route.get(layer, ([], 1))
                    links = [link]
                    if layer in forks:
                        fork = _enter(link, "pass" if legs == 1 else "dot" if legs else "stub", dots[layer])
                        links = [_leave(fork, link.wire) for _ in range(legs)]
                    if layer < last:
                        links[0].trunk = is_trunk
                        link = _leave(_enter(links.pop(0), "pass", layers[layer]), link.wire)
                    arriving.update(zip(ends, links))
        for node in self._nodes:
            for port in range(len(node.takes)):
                arriving[node, port].target = node.cell
                node.cell.ins.append(arriving[node, port])
        columns: Grid = []
        for layer, cells in enumerate(layers):
            columns += [dots[layer], cells] if layer in forks else [cells]
        return columns

    def _route(self, strand: int) -> dict[int, tuple[list[tuple[_Node, int]], int]]:
        """For each layer where the strand is used: its users there, and into how many legs it splits."""
        users: dict[int, list[tuple[_Node, int]]] = {}
        for end in self._consumers[strand]:
            users.setdefault(end[0].layer, []).append(end)
        if not users:
            return {self._producer[strand].layer + 1: ([], 0)}
        last = max(users)
        return {layer: (ends, len(ends) + (layer < last)) for layer, ends in users.items()}


def _leave(cell: Cell, wire: int) -> Link:
    cell.outs.append(Link(wire, cell))
    return cell.outs[-1]


def _enter(link: Link, kind: Kind, column: list[Cell]) -> Cell:
    link.target = Cell(kind, wire=link.wire, ins=[link])
    column.append(link.target)
    return link.target
