"""Double-pushout rewriting: replacing matches by their rules' right sides, once or to a fixed point."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import UNBOUND, Production, Site, results_by_wire, site_on_loops, sites_at
from cospan.graph.step import READ, WRITE, L, family
from cospan.graph.workspace import Workspace
from cospan.support.errors import CospanError

BASE_STEPS, STEPS_PER_BOX = 20_000, 10
"""Unless told otherwise, rules that fire more often than this are taken to loop."""


def rewrite_at(graph: Graph[L], rule: Production[L], site: Site) -> Graph[L]:
    """One rewrite. The boxes of the right side are the last of the result."""
    space = Workspace(graph)
    replace(space, rule, site)
    return space.graph()


def normalise(
    graph: Graph[L],
    rules: Sequence[Production[L]],
    types: Sequence[Any] | None = None,
    max_steps: int | None = None,
) -> Graph[L]:
    """Rewrites until no rule matches, from the outputs backwards. If none ever does, this is `graph`."""
    anchors: defaultdict[Hashable, list[tuple[Production[L], int]]] = defaultdict(list)
    for rule in rules:
        if not rule.lhs.boxes and (rule.lhs.inputs or rule.lhs.outputs or not rule.inner):
            cause = f"rule {rule.name!r} loops: its left side has no box, so it always fits"
            raise CospanError(cause)
        for anchor in reversed(range(len(rule.lhs.boxes))):
            anchors[family(rule.lhs.boxes[anchor].label)].append((rule, anchor))
    scalars = [rule for rule in rules if not rule.lhs.boxes]
    if not scalars and anchors.keys().isdisjoint(map(family, graph.labels)):
        return graph
    limit = BASE_STEPS + STEPS_PER_BOX * len(graph.boxes) if max_steps is None else max_steps
    history = _History(limit)
    with paused_collector(len(graph.boxes)):
        space = Workspace(graph, types)
        pending = list(graph.order) if graph.is_function else space.live_boxes()
        # A rewrite can make a far match convex, or leave a box unread, so sweep until one changes nothing.
        while _sweep(space, anchors, pending, history) or _sweep_scalars(space, scalars, history):
            pending = space.live_boxes()
        return space.graph() if history.names else graph


class _History:
    """The rules that have fired, which may be no more than `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.names: list[str] = []

    def note(self, rule: Production[Any]) -> None:
        self.names.append(rule.name)
        if len(self.names) > self.limit:
            late = Counter(self.names[self.limit // 2 :])
            names = ", ".join(repr(name) for name, _ in late.most_common())
            message = (
                f"the rules loop: {names} still fired after {self.limit:,} rewrites; "
                "if they do come to an end, pass a larger max_steps="
            )
            raise CospanError(message)


def _sweep(
    space: Workspace[L],
    anchors: dict[Hashable, list[tuple[Production[L], int]]],
    pending: list[int],
    history: _History,
) -> bool:
    """Tries the rules at each pending box, and at those that a rewrite touches. Tells whether any fired."""
    before = len(history.names)
    while pending:
        box = pending.pop()
        if not space.alive[box]:
            continue
        for rule, anchor in anchors.get(space.families[box], ()):
            site = next(sites_at(space, rule, anchor, box), None)
            if site is not None:
                history.note(rule)
                pending += replace(space, rule, site)
                break
    return len(history.names) > before


def _sweep_scalars(space: Workspace[L], rules: Sequence[Production[L]], history: _History) -> bool:
    """The same for rules that match only closed loops of wire, and so have no box to start from."""
    before = len(history.names)
    for rule in rules:
        loops = defaultdict(list)
        for wire in space.live_wires():
            if not space.degree(wire):
                loops[space.wire_labels[wire]].append(wire)
        labels = rule.lhs.wire_labels or [None] * rule.lhs.wire_count
        while site := site_on_loops(space, rule, [loops[label].pop() for label in labels if loops[label]]):
            history.note(rule)
            replace(space, rule, site)
    return len(history.names) > before


def replace(space: Workspace[L], rule: Production[L], site: Site) -> list[int]:
    """Cuts a match out and glues the right side in. Returns the boxes that are new or were replugged."""
    origin = next((space.origins[box] for box in reversed(site.boxes) if space.origins[box]), None)
    for box in set(site.boxes) - site.kept:
        space.remove_box(box)
    touched: list[int] = []
    seams = [(new, site.wires[old]) for old, new in zip(rule.lhs.inputs, rule.rhs.inputs)]
    if site.is_convex:
        seams += _free_results(space, rule, site, touched)
    else:
        seams += [(new, site.wires[old]) for old, new in zip(rule.lhs.outputs, rule.rhs.outputs)]
    space.dropped.update(site.wires[wire] for wire in rule.inner if not space.ends[WRITE][site.wires[wire]])

    image = _join(space, [seam for seam in seams if seam[1] != UNBOUND], touched)
    rhs = site.sides[1] if site.sides else rule.rhs
    for wire in range(rhs.wire_count):
        if wire not in image and wire not in rhs.inputs:
            image[wire] = space.add_wire(site.types and site.types[wire])
        if wire in image and rhs.wire_labels and space.wire_labels[image[wire]] is None:
            space.wire_labels[image[wire]] = rhs.wire_labels[wire]
    move = image.__getitem__
    for label, inputs, outputs, _ in rhs.boxes:
        touched.append(space.add_box(label, map(move, inputs), map(move, outputs), origin))
    if not site.is_convex:
        space.tangle(image.values())
    space.paths.update(touched)
    return touched


def _free_results(
    space: Workspace[L], rule: Production[L], site: Site, touched: list[int]
) -> list[tuple[int, int]]:
    """Leaves the readers of each result on a wire with no producer, for the right side to write."""
    seams = []
    inputs = [site.wires[wire] for wire in rule.lhs.inputs]
    for wire, results in results_by_wire(rule, site.wires).items():
        if wire in inputs:  # The wire runs through the match, which still has to read it.
            source, wire = wire, space.add_wire(space.types[wire], space.wire_labels[wire])
            for end in list(space.ends[READ][source]):
                space.move(READ, end, wire)
                touched.append(end[0])
        for end in list(space.ends[WRITE][wire]):  # A kept box goes on writing, to nobody.
            space.move(WRITE, end, space.add_wire(space.types[wire]))
        # Unless the site says how, a copied output is shared out one reader each, and the rest to the last.
        for result in results[:-1]:
            readers = list(space.ends[READ][wire])
            seams.append((result, space.add_wire(space.types[wire], space.wire_labels[wire])))
            for end in [end for end in readers if site.shares.get(end) == result] or readers[:1]:
                space.move(READ, end, seams[-1][1])
                touched.append(end[0])
        seams.append((results[-1], wire))
    return seams


def _join(space: Workspace[L], seams: list[tuple[int, int]], touched: list[int]) -> dict[int, int]:
    """The image of each boundary wire of the right side. One with several images merges them."""
    image: dict[int, int] = {}
    merged: dict[int, int] = {}

    def current(wire: int) -> int:
        while wire in merged:
            wire = merged[wire]
        return wire

    for own, wire in seams:
        first, second = current(image.setdefault(own, wire)), current(wire)
        if first != second:
            kept, gone = space.merge(first, second, touched)
            merged[gone] = kept
    return {own: current(wire) for own, wire in image.items()} if merged else image
