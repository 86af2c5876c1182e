"""Isomorphism of open hypergraphs, and a hash that agrees with it.

Ports are ordered, so walking back from the boundaries through wires with one producer meets boxes in an
order that any isomorphism keeps. That covers a program with no dead code in linear time. What is left
goes to an exact search: colour refinement, then components, and only then guesses.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterable
from typing import Any, NamedTuple

from cospan.graph.step import Step, Wiring

_NONE, _SEVERAL = -1, -2
_HASH_ROUNDS = 3

Edges = list[list[tuple[int, int]]]
"""For each vertex, its neighbours with the number of the port that joins them."""

_Colours = dict[int, int]
_Question = tuple[_Colours, list[int], list[int]]
_Search = Generator[_Question, bool, bool]


class Outline(NamedTuple):
    """A graph split into the part that its boundaries pin down, and the rest."""

    key: Hashable
    """The pinned part, written out in its canonical numbering."""
    numbers: list[int]
    """Each wire's canonical number, or -1 where it has none."""
    loose_boxes: list[Step[Any]]
    wire_labels: tuple[Hashable, ...] | None
    complete: bool


def outline(graph: Wiring) -> Outline:
    boxes = graph.boxes
    producers = [_NONE] * graph.wire_count
    for index, box in enumerate(boxes):
        for wire in box.outputs:
            producers[wire] = index if producers[wire] == _NONE else _SEVERAL

    numbers = [-1] * graph.wire_count
    pinned = [False] * len(boxes)
    wires: list[int] = []
    labels: list[Hashable] = []
    code: list[int] = []
    queue = [graph.inputs + graph.outputs]
    for ports in queue:
        for wire in ports:
            if numbers[wire] < 0:
                numbers[wire] = len(wires)
                wires.append(wire)
                index = producers[wire]
                if index >= 0 and not pinned[index]:
                    pinned[index] = True
                    label, inputs, outputs, _ = boxes[index]
                    labels.append(label)
                    queue.append(inputs + outputs)
                    code += (-1, len(inputs), len(outputs))
            code.append(numbers[wire])

    wire_labels = graph.wire_labels and tuple([graph.wire_labels[wire] for wire in wires])
    counts = len(graph.inputs), len(graph.outputs), graph.wire_count, len(boxes)
    loose = [] if len(labels) == len(boxes) else [box for box, done in zip(boxes, pinned) if not done]
    complete = not loose and len(wires) == graph.wire_count
    return Outline(
        (counts, tuple(code), tuple(labels), wire_labels), numbers, loose, graph.wire_labels, complete
    )


def structural_hash(graph: Outline) -> int:
    """Exact on the pinned part; the rest is summed after a few rounds of mixing with its neighbours."""
    key, numbers, loose, wire_labels, complete = graph
    if complete:
        return hash(key)
    wires = [hash(pair) for pair in zip(numbers, wire_labels or [None] * len(numbers))]
    colours = [hash((box.label, len(box.inputs))) for box in loose]
    for _ in range(_HASH_ROUNDS):
        mixed = wires.copy()
        for position, box in enumerate(loose):
            ports = box.inputs + box.outputs
            colour = colours[position] = hash((colours[position], *[wires[wire] for wire in ports]))
            for port, wire in enumerate(ports):
                mixed[wire] += hash((colour, port))
        wires = mixed
    return hash((key, sum(colours), sum(hash((wire,)) for wire in wires)))


def isomorphic(first: Outline, second: Outline) -> bool:
    if first.key != second.key:
        return False
    if first.complete:
        return True
    features: list[Hashable] = []
    edges: Edges = []
    left = _add_loose_part(first, features, edges)
    right = _add_loose_part(second, features, edges)
    palette: dict[Hashable, int] = {}
    colours = [palette.setdefault(feature, len(palette)) for feature in features]
    return same_structure(edges, colours, left, right)


def _add_loose_part(graph: Outline, features: list[Hashable], edges: Edges) -> list[int]:
    """Adds a vertex for each wire and box that is not pinned. Pinned wires colour the boxes on them."""
    numbers, start = graph.numbers, len(features)
    vertices = {}
    for wire, number in enumerate(numbers):
        if number < 0:
            vertices[wire] = len(features)
            features.append((graph.wire_labels and graph.wire_labels[wire],))
            edges.append([])
    for label, inputs, outputs, _ in graph.loose_boxes:
        vertex, ports = len(features), inputs + outputs
        features.append((label, len(inputs), tuple([numbers[wire] for wire in ports])))
        edges.append([(vertices[wire], port) for port, wire in enumerate(ports) if wire in vertices])
        for neighbour, port in edges[vertex]:
            edges[neighbour].append((vertex, port))
    return list(range(start, len(features)))


def same_structure(edges: Edges, colours: list[int], left: list[int], right: list[int]) -> bool:
    """Whether a bijection from the vertices `left` to `right` keeps colours, edges and ports."""
    # A search yields the smaller questions that it needs answered, so nothing here recurses.
    stack = [_search(edges, dict(enumerate(colours)), left, right)]
    answer: bool | None = None
    while stack:
        try:
            question = next(stack[-1]) if answer is None else stack[-1].send(answer)
        except StopIteration as finished:
            stack.pop()
            answer = finished.value
        else:
            stack.append(_search(edges, *question))
            answer = None
    return bool(answer)


def _search(edges: Edges, colours: _Colours, left: list[int], right: list[int]) -> _Search:
    _refine(edges, colours)
    census = Counter(colours[vertex] for vertex in left)
    if census != Counter(colours[vertex] for vertex in right):
        return False
    # A colour that each side has once settles its vertex, and the neighbours' colours record its edges.
    lefts, rights = (
        _components(edges, [vertex for vertex in side if census[colours[vertex]] > 1])
        for side in (left, right)
    )
    if len(lefts) != len(rights):
        return False
    if len(lefts) == 1 and len(lefts[0]) == len(left):
        return (yield from _guess(colours, census, lefts[0], rights[0]))
    return (yield from _pair_off(colours, lefts, rights))


def _guess(colours: _Colours, census: Counter[int], left: list[int], right: list[int]) -> _Search:
    """Tries every partner for one vertex of the rarest colour."""
    fewest = min(census.values())
    rare = [vertex for vertex in left if census[colours[vertex]] == fewest]
    pivot = rare[len(rare) // 2]  # The middle of a breadth-first order tends to cut a long graph in two.
    for partner in right:
        if colours[partner] == colours[pivot] and (yield {**colours, pivot: -1, partner: -1}, left, right):
            return True
    return False


def _pair_off(colours: _Colours, lefts: list[list[int]], rights: list[list[int]]) -> _Search:
    """Sorts components into isomorphism classes, each of which both sides must have equally often."""
    classes: defaultdict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    surplus: Counter[int] = Counter()
    for sign, components in ((1, lefts), (-1, rights)):
        for component in components:
            palette = tuple(sorted(colours[vertex] for vertex in component))
            rigid = len(set(palette)) == len(palette)  # Stable colours then fix every edge.
            for known in classes[palette]:
                if rigid or (yield {v: colours[v] for v in known + component}, known, component):
                    surplus[known[0]] += sign
                    break
            else:
                if sign < 0:
                    return False
                classes[palette].append(component)
                surplus[component[0]] += 1
    return not any(surplus.values())


def _components(edges: Edges, vertices: list[int]) -> list[list[int]]:
    unseen = set(vertices)
    components = []
    for vertex in vertices:
        if vertex in unseen:
            unseen.remove(vertex)
            component = [vertex]
            for member in component:
                for neighbour, _ in edges[member]:
                    if neighbour in unseen:
                        unseen.remove(neighbour)
                        component.append(neighbour)
            components.append(component)
    return components


def _refine(edges: Edges, colours: _Colours) -> None:
    """Splits colours, in place, until vertices of one colour see the same colours through the same ports.

    This is Hopcroft's method: the largest piece of a split is never used to split others, so it takes
    O(edges * log(vertices)).
    """
    members: defaultdict[int, set[int]] = defaultdict(set)
    for vertex, colour in colours.items():
        members[colour].add(vertex)
    cells = list(members.values())
    for colour, cell in enumerate(cells):
        colours.update(dict.fromkeys(cell, colour))

    pending = set(range(len(cells)))
    while pending:
        for colour, groups in _group_by_contact(edges, colours, cells[pending.pop()]).items():
            pieces = list(groups.values())
            if sum(map(len, pieces)) == len(cells[colour]):
                pieces.pop()  # Some piece has to keep the old colour.
            fresh = range(len(cells), len(cells) + len(pieces))
            for piece in pieces:
                cells[colour].difference_update(piece)
                colours.update(dict.fromkeys(piece, len(cells)))
                cells.append(set(piece))
            if colour in pending:
                pending.update(fresh)
            elif pieces:
                pending.update(sorted([colour, *fresh], key=lambda part: len(cells[part]))[:-1])


def _group_by_contact(
    edges: Edges, colours: _Colours, splitter: Iterable[int]
) -> dict[int, dict[tuple[int, ...], list[int]]]:
    """The neighbours of `splitter`, by their colour and then by the ports through which they touch it."""
    contacts: defaultdict[int, list[int]] = defaultdict(list)
    for vertex in splitter:
        for neighbour, port in edges[vertex]:
            if neighbour in colours:
                contacts[neighbour].append(port)
    groups: defaultdict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    for vertex, ports in contacts.items():
        groups[colours[vertex]].setdefault(tuple(sorted(ports)), []).append(vertex)
    return groups
