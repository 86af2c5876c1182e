"""Subgraph matching: finding the left side of a rule in a graph, up to wiring.

In a part that is a function, a match is convex, and may read one wire through two of its inputs. Where the
theory lets a box be copied, what a pattern computes twice inside itself may be computed once, and a matched
box that something else reads is kept. In any other part, and anywhere if the theory bends wires, a match is
that of double-pushout rewriting in a hypergraph category, where nothing else may touch its inner wires.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import islice, product
from operator import eq
from types import MappingProxyType
from typing import Any, Generic, NamedTuple

from cospan.graph.hypergraph import Graph
from cospan.graph.step import READ, WRITE, L, family
from cospan.graph.theory import CARTESIAN, Theory
from cospan.graph.workspace import End, Workspace

Admit = Callable[[tuple[Any, ...], tuple[Any, ...]], Sequence[Any] | None]
"""From the types of a match's inputs and outputs to those of the right side's wires, or None to decline."""

Sides = tuple[Graph[Any], Graph[Any]]
Bind = Callable[[Sequence[Any], Sequence[tuple[Any, Any]]], Sides | None]
"""For a rule with variables: from the labels of the boxes that a match found, and the type and the label of
each of its wires, to both sides at those values, or None."""

UNBOUND = -1

_MOST_SHARINGS = 1 << 12
_BLIND_TRIES = 4  # Candidates for a detached part of a pattern, before the hopeless ones are sifted out.


class Site(NamedTuple):
    """Where a left side lies in a graph, and what replacing it involves."""

    boxes: tuple[int, ...]
    wires: tuple[int, ...]
    kept: frozenset[int]
    """Matched boxes that something else still reads."""
    types: Sequence[Any] | None
    """The types of the right side's wires."""
    is_convex: bool
    """Whether it replaces a function by a function, inside one."""
    shares: Mapping[End, int] = MappingProxyType({})
    """Where the left side copies a result: the wire of the right side that each reader gets."""
    sides: Sides | None = None
    """Both sides as they are here, if the rule has variables."""


class _Visit(NamedTuple):
    """One move of a search: a box of the pattern, reached through a port whose wire is already bound."""

    box: int
    side: int = READ
    port: int | None = None


class Production(Generic[L]):
    """A rule in one direction, prepared for matching."""

    def __init__(
        self,
        name: str,
        lhs: Graph[L],
        rhs: Graph[L],
        admit: Admit | None = None,
        theory: Theory = CARTESIAN,
        bind: Bind | None = None,
        agree: Callable[[Any, Any], bool] = eq,
    ) -> None:
        self.name, self.lhs, self.rhs, self.admit, self.theory = name, lhs, rhs, admit, theory
        self.bind, self.agree = bind, agree
        self.is_function = lhs.is_function and rhs.is_function
        self.pattern = Workspace(lhs)
        self.inner = [wire for wire in range(lhs.wire_count) if wire not in {*lhs.inputs, *lhs.outputs}]
        passed = set(zip(lhs.inputs, rhs.inputs))
        self.results = [pair for pair in dict.fromkeys(zip(lhs.outputs, rhs.outputs)) if pair not in passed]
        """The outputs that change, each as its wire on the left and on the right."""
        on_boxes = {wire for box in lhs.boxes for wire in box.inputs + box.outputs}
        idle = self._idle_wires() if self.is_function else set()
        self.bare = [wire for wire in range(lhs.wire_count) if wire not in on_boxes and wire not in idle]
        self.needs_convexity = self.is_function and not self._has_one_root()
        self.shareable = {
            index
            for index, box in enumerate(lhs.boxes)
            if self.is_function
            and box.outputs
            and set(box.outputs).isdisjoint(lhs.outputs)
            and theory.copies(box.label)
        }
        """Boxes of which two may match one, because only the pattern itself reads their results."""
        sides = {new: old for old, new in zip(lhs.inputs + lhs.outputs, rhs.inputs + rhs.outputs)}
        self.joined = {
            (old, sides[new])
            for old, new in zip(lhs.inputs + lhs.outputs, rhs.inputs + rhs.outputs)
            if old != sides[new]
        }
        """The wires of the left side that the right side makes one."""
        self._plans: dict[int, list[_Visit]] = {}

    def _idle_wires(self) -> set[int]:
        """Inputs of which the right side makes no new use, so that it does not matter what they match."""
        used = {wire for box in self.rhs.boxes for wire in box.inputs} | {new for _, new in self.results}
        changed = {old for old, _ in self.results}
        return {old for old, new in zip(self.lhs.inputs, self.rhs.inputs) if new not in used} - changed

    def _has_one_root(self) -> bool:
        """Whether all leads to one result, which then cannot be upstream of the match's own inputs."""
        if len(self.results) != 1 or self.bare or self.results[0][0] in self.lhs.inputs:
            return False
        needed = {self.results[0][0]}
        for box in reversed(self.lhs.steps):
            if needed.isdisjoint(box.outputs):
                return False
            needed.update(box.inputs)
        return True

    def plan(self, anchor: int) -> list[_Visit]:
        """An order of search from one box. It goes upstream where it can, since that has no choices."""
        if anchor not in self._plans:
            pattern = self.pattern
            plan: list[_Visit] = []
            seen = {pattern.boundary}
            upstream = [_Visit(anchor)]
            elsewhere = [_Visit(box) for box in range(pattern.boundary)]
            while upstream or elsewhere:
                visit = (upstream or elsewhere).pop()
                if visit.box not in seen:
                    seen.add(visit.box)
                    plan.append(visit)
                    for wire in pattern.ports[READ][visit.box] + pattern.ports[WRITE][visit.box]:
                        upstream += [_Visit(box, WRITE, port) for box, port in pattern.ends[WRITE][wire]]
                        elsewhere += [_Visit(box, READ, port) for box, port in pattern.ends[READ][wire]]
            self._plans[anchor] = plan
        return self._plans[anchor]


def sites(space: Workspace[L], rule: Production[L]) -> Iterator[Site]:
    """Every match of the rule."""
    last = len(rule.lhs.boxes) - 1
    if last < 0:
        found = _completions(space, rule, [], [UNBOUND] * rule.lhs.wire_count)
    else:
        anchors = list(space.by_label.get(family(rule.lhs.boxes[last].label), ()))
        found = (site for box in anchors for site in sites_at(space, rule, last, box))
    return (each for site in found for each in _sharings(space, rule, site))


def _sharings(space: Workspace[L], rule: Production[L], site: Site) -> Iterator[Site]:
    """The site with each way to deal the readers of a copied result among its copies."""
    copied = {wire: new for wire, new in results_by_wire(rule, site.wires).items() if len(new) > 1}
    if not copied or not site.is_convex:
        yield site
        return
    removed = set(site.boxes) - site.kept
    readers = {end: new for wire, new in copied.items() for end in outside_readers(space, wire, removed)}
    wanted = {result for new in copied.values() for result in new}
    for choice in islice(product(*readers.values()), _MOST_SHARINGS):
        if wanted.issubset(choice):
            yield site._replace(shares=dict(zip(readers, choice)))


def sites_at(space: Workspace[L], rule: Production[L], anchor: int, box: int) -> Iterator[Site]:
    """The matches that put the pattern's box `anchor` on `box`. The space must not change meanwhile."""
    plan, pattern = rule.plan(anchor), rule.lhs.boxes
    boxes = [UNBOUND] * len(pattern)
    wires = [UNBOUND] * rule.lhs.wire_count
    stack: list[tuple[Iterator[int], list[int]]] = [(iter((box,)), [])]
    while stack:
        candidates, bound = stack[-1]
        own = plan[len(stack) - 1].box
        boxes[own] = UNBOUND
        while bound:
            wires[bound.pop()] = UNBOUND
        candidate = next(candidates, None)
        if candidate is None:
            stack.pop()
        elif _bind(space, rule, own, candidate, boxes, wires, bound):
            boxes[own] = candidate
            if len(stack) == len(plan):
                yield from _completions(space, rule, boxes, wires)
            else:
                stack.append((_candidates(space, rule, plan[len(stack)], wires), []))


def site_on_loops(space: Workspace[L], rule: Production[L], loops: list[int]) -> Site | None:
    """The match, if any, of a left side that is only closed loops, on these loops."""
    return _site(space, rule, [], loops) if len(loops) == rule.lhs.wire_count else None


def _candidates(space: Workspace[L], rule: Production[L], visit: _Visit, wires: list[int]) -> Iterator[int]:
    label = rule.lhs.boxes[visit.box].label
    if visit.port is None:
        anywhere = reversed(space.by_label.get(family(label), {}))
        is_convex = rule.needs_convexity and not space.tangled and not rule.theory.bends
        return _alongside(space, rule, anywhere, tuple(wires)) if is_convex else anywhere
    wire = wires[rule.pattern.ports[visit.side][visit.box][visit.port]]
    return (box for box, port in space.ends_for(visit.side, wire, label) if port == visit.port)


def _alongside(
    space: Workspace[L], rule: Production[L], boxes: Iterator[int], wires: Sequence[int]
) -> Iterator[int]:
    """The boxes, less most of those before or after a partial match, with which it cannot be convex."""
    yield from islice(boxes, _BLIND_TRIES)
    inputs, outputs = set(rule.lhs.inputs), set(rule.lhs.outputs)
    before = space.paths.reach({wires[wire] for wire in inputs} - {UNBOUND}, WRITE)
    after = space.paths.reach({wires[wire] for wire in outputs - inputs} - {UNBOUND}, READ)
    yield from (box for box in boxes if box not in before and box not in after)


def _bind(
    space: Workspace[L],
    rule: Production[L],
    own: int,
    box: int,
    boxes: list[int],
    wires: list[int],
    bound: list[int],
) -> bool:
    """Extends a partial match by one box, noting in `bound` the wires that it binds."""
    label, inputs, outputs, _ = rule.lhs.boxes[own]
    reads, writes = space.ports[READ][box], space.ports[WRITE][box]
    if len(reads) != len(inputs) or len(writes) != len(outputs):
        return False
    found = space.labels[box]
    if label is not found and (family(label) != family(found) if rule.bind else label != found):
        return False
    if box in boxes and not rule.shareable.issuperset((own, boxes.index(box))):
        return False
    for wire, image in zip(inputs + outputs, reads + writes):
        if wires[wire] == UNBOUND:
            wires[wire] = image
            bound.append(wire)
        elif wires[wire] != image:
            return False
    return True


def _completions(
    space: Workspace[L], rule: Production[L], boxes: list[int], wires: list[int]
) -> Iterator[Site]:
    """The sites that a match of all boxes extends to, with the pattern's bare wires anywhere."""
    options = [
        [image for image in space.live_wires() if wire not in rule.inner or not space.degree(image)]
        for wire in rule.bare
    ]
    for choice in product(*options):
        images = list(wires)
        for wire, image in zip(rule.bare, choice):
            images[wire] = image
        site = _site(space, rule, boxes, images)
        if site is not None:
            yield site


def _site(space: Workspace[L], rule: Production[L], boxes: list[int], wires: list[int]) -> Site | None:
    for label, wire in zip(rule.lhs.wire_labels or (), wires):
        if label is not None and wire != UNBOUND and space.wire_labels[wire] != label:
            return None
    for wire in rule.bare:  # A closed loop with no label is not one of every type.
        if wire in rule.inner and not rule.lhs.wire_labels and space.wire_labels[wires[wire]] is not None:
            return None
    for one, other in rule.joined:
        first = None if wires[one] == UNBOUND else space.wire_labels[wires[one]]
        second = None if wires[other] == UNBOUND else space.wire_labels[wires[other]]
        if first is not None and second is not None and not rule.agree(first, second):
            return None
    is_convex = in_function = rule.is_function and space.tangled.isdisjoint(wires)
    if in_function:
        kept = _kept_boxes(space, rule, boxes, wires)
        is_convex = not kept or all(rule.theory.copies(space.labels[box]) for box in kept)
        is_convex = is_convex and _can_replace(space, rule, set(boxes), kept, wires)
    if not is_convex:
        if (in_function and not rule.theory.bends) or not _is_sealed(space, rule, wires):
            return None
        kept = frozenset()
    types = None
    if rule.admit is not None:
        inputs, outputs = (
            tuple([None if wires[wire] == UNBOUND else space.types[wires[wire]] for wire in side])
            for side in (rule.lhs.inputs, rule.lhs.outputs)
        )
        types = rule.admit(inputs, outputs)
        if types is None:
            return None
    sides = rule.bind and rule.bind(
        [space.labels[box] for box in boxes],
        [(None, None) if wire == UNBOUND else (space.types[wire], space.wire_labels[wire]) for wire in wires],
    )
    if rule.bind and sides is None:
        return None
    return Site(tuple(boxes), tuple(wires), kept, types, is_convex, sides=sides)


def _is_sealed(space: Workspace[L], rule: Production[L], wires: list[int]) -> bool:
    """Whether the pattern's inner wires match wires that nothing else touches."""
    return all(
        space.degree(wires[wire]) == rule.pattern.degree(wire) and wires.count(wires[wire]) == 1
        for wire in rule.inner
    )


def _kept_boxes(
    space: Workspace[L], rule: Production[L], boxes: list[int], wires: list[int]
) -> frozenset[int]:
    """The matched boxes whose inner results are still needed once the match is replaced."""
    inner = {wires[wire] for wire in rule.inner}
    needed = [wires[wire] for wire in rule.lhs.inputs if wires[wire] in inner]
    needed += [wire for wire in inner if any(box not in boxes for box, _ in space.ends[READ][wire])]
    kept: set[int] = set()
    while needed:
        ((box, _),) = space.ends[WRITE][needed.pop()]
        if box not in kept:
            kept.add(box)
            needed += [wire for wire in space.ports[READ][box] if wire in inner]
    return frozenset(kept)


def _can_replace(
    space: Workspace[L], rule: Production[L], matched: set[int], kept: frozenset[int], wires: list[int]
) -> bool:
    """Whether replacing the match changes something and leaves a function."""
    removed = matched - kept
    if removed and not rule.needs_convexity:
        return True
    inputs = [wires[wire] for wire in rule.lhs.inputs if wires[wire] != UNBOUND]
    changes, upstream = bool(removed), set(matched)
    for wire, results in results_by_wire(rule, wires).items():
        readers = [box for box, _ in outside_readers(space, wire, removed)]
        if len(results) > max(1, len(readers)):
            return False
        changes = changes or bool(readers)
        if wire in inputs:
            upstream.update(box for box in readers if box != space.boundary)
    return changes and not (rule.needs_convexity and space.paths.depends_on(inputs, upstream))


def results_by_wire(rule: Production[L], wires: Sequence[int]) -> dict[int, list[int]]:
    """For each wire of the graph that a match outputs, the wires of the right side that take its place."""
    results = defaultdict(list)
    for old, new in rule.results:
        results[wires[old]].append(new)
    return results


def outside_readers(space: Workspace[L], wire: int, removed: Container[int]) -> list[End]:
    return [end for end in space.ends[READ][wire] if end[0] not in removed]
