"""Topological orders of a graph's boxes, and the reason when a graph is not a function."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from cospan.graph.step import Wiring, label_name
from cospan.support.errors import CheckError, Origin

_NAMES_SHOWN = 6


@dataclass(eq=False, repr=False)
class Fault:
    """Why a graph cannot be evaluated."""

    cause: str
    origin: Origin | None = None

    def error(self) -> CheckError:
        return CheckError(f"this diagram is not a function: {self.cause}", self.origin)


def schedule(graph: Wiring) -> Sequence[int] | Fault:
    """An SSA order of the boxes, which is a `range` when they are stored in one."""
    if _is_ordered(graph):
        return range(len(graph.boxes))
    fault = _producer_fault(graph)
    if fault is not None:
        return fault
    producers = _producers(graph)
    order = _post_order(graph, producers, range(len(graph.boxes)))
    return _cycle_fault(graph, producers, order) or order


def use_order(graph: Wiring) -> list[int]:
    """Depth-first post-order from the outputs, then from each box that they do not need."""
    producers = _producers(graph)
    roots = chain((producers[wire] for wire in graph.outputs), range(len(graph.boxes)))
    return _post_order(graph, producers, roots)


def tangled_wires(graph: Wiring) -> set[int]:
    """The wires of each connected part that is no function: it has a cup, a cap, a merge or a cycle."""
    if not isinstance(schedule(graph), Fault):
        return set()
    writers = Counter(chain(graph.inputs, *(box.outputs for box in graph.boxes)))
    producers = _producers(graph)
    place = {box: k for k, box in enumerate(_post_order(graph, producers, range(len(graph.boxes))))}
    pending = [wire for wire in range(graph.wire_count) if writers[wire] != 1]
    boxes_on = defaultdict(list)
    for index, box in enumerate(graph.boxes):
        pending += [wire for wire in box.inputs if place.get(producers[wire], -1) >= place[index]]
        for wire in box.inputs + box.outputs:
            boxes_on[wire].append(box)
    found = set()
    while pending:
        if (wire := pending.pop()) not in found:
            found.add(wire)
            pending += [other for box in boxes_on[wire] for other in box.inputs + box.outputs]
    return found


def _is_ordered(graph: Wiring) -> bool:
    known = set(graph.inputs)
    written = len(graph.inputs)
    for _, inputs, outputs, _ in graph.boxes:
        if not known.issuperset(inputs):
            return False
        known.update(outputs)
        written += len(outputs)
    return written == len(known) == graph.wire_count


def _producers(graph: Wiring) -> list[int]:
    """For each wire a box that writes it, or -1."""
    producers = [-1] * graph.wire_count
    for index, box in enumerate(graph.boxes):
        for wire in box.outputs:
            producers[wire] = index
    return producers


def _post_order(graph: Wiring, producers: list[int], roots: Iterable[int]) -> list[int]:
    boxes = graph.boxes
    seen = [False] * len(boxes) + [True]  # The last entry stands for -1, no box.
    order: list[int] = []
    for root in roots:
        if seen[root]:
            continue
        seen[root] = True
        stack = [(root, iter(boxes[root].inputs))]
        while stack:
            index, wires = stack[-1]
            for wire in wires:
                earlier = producers[wire]
                if not seen[earlier]:
                    seen[earlier] = True
                    stack.append((earlier, iter(boxes[earlier].inputs)))
                    break
            else:
                order.append(index)
                stack.pop()
    return order


def _producer_fault(graph: Wiring) -> Fault | None:
    writers: dict[int, int] = {}  # Boxes count from 0, and the inputs down from -1.

    def describe(writer: int) -> str:
        return f"input {~writer}" if writer < 0 else label_name(graph.boxes[writer].label)

    inputs = ((wire, ~position) for position, wire in enumerate(graph.inputs))
    results = ((wire, index) for index, box in enumerate(graph.boxes) for wire in box.outputs)
    for wire, writer in chain(inputs, results):
        if wire in writers:
            cause = f"one wire has two producers, {describe(writers[wire])} and {describe(writer)}"
            return Fault(cause, graph.boxes[writer].origin if writer >= 0 else None)
        writers[wire] = writer
    for box in graph.boxes:
        for port, wire in enumerate(box.inputs):
            if wire not in writers:
                return Fault(f"input {port} of {label_name(box.label)} has no producer", box.origin)
    for position, wire in enumerate(graph.outputs):
        if wire not in writers:
            return Fault(f"output {position} has no producer")
    return Fault("a loose wire has no producer") if len(writers) < graph.wire_count else None


def _cycle_fault(graph: Wiring, producers: list[int], order: list[int]) -> Fault | None:
    """In a depth-first post-order, a box reads a later one only where it closes a cycle."""
    done = {-1}
    for index in order:
        box = graph.boxes[index]
        for wire in box.inputs:
            if producers[wire] not in done:
                path = _path(graph, producers, index, producers[wire])
                names = [label_name(graph.boxes[member].label) for member in path[:_NAMES_SHOWN]]
                names += ["..."] * (len(path) > _NAMES_SHOWN)
                return Fault(f"it has a cycle, {' -> '.join([*names, names[0]])}", box.origin)
        done.add(index)
    return None


def _path(graph: Wiring, producers: list[int], start: int, stop: int) -> list[int]:
    """A shortest chain of boxes along which values flow from `start` to `stop`."""
    reader = {stop: stop}
    queue = [stop]
    for index in queue:
        for wire in graph.boxes[index].inputs:
            if producers[wire] >= 0 and producers[wire] not in reader:
                reader[producers[wire]] = index
                queue.append(producers[wire])
    path = [start]
    while path[-1] != stop:
        path.append(reader[path[-1]])
    return path
