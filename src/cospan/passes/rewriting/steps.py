"""The steps of a proof: which can be taken from a graph, and whether a given one follows."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

from cospan.check.parameters import loads_of
from cospan.graph.certificates import HOLE, certifies
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production, Site, sites
from cospan.graph.rewriting import rewrite_at
from cospan.graph.search import Offer, Outcome, connect
from cospan.graph.step import Step
from cospan.graph.theory import Theory
from cospan.graph.workspace import Workspace
from cospan.ir.objects import (
    canonical,
    outlasting,
    saturated,
    unsaturated,
    with_boundary,
    with_labels,
    written,
)
from cospan.ir.op import Op, distinct_ops
from cospan.passes.rewriting.equations import listed
from cospan.passes.rewriting.matching import bodies, with_body
from cospan.passes.rewriting.nested import Types, declared_types, declares_types, see_through, survey
from cospan.passes.rewriting.rules import RewriteRule
from cospan.passes.rewriting.theories import DECLARED, TheoryName, as_theory, normal_form
from cospan.support.caches import memoized
from cospan.support.errors import CheckError
from cospan.support.progress import progress_bar
from cospan.types.patterns import Clash, match
from cospan.types.tensors import UNKNOWN

Directed = tuple[RewriteRule, bool]
"""A rule, and whether it is used from right to left."""


class Setting(NamedTuple):
    """What holds throughout one proof."""

    theory: Theory = DECLARED
    types: Types | None = None
    """Of the inputs, if any rule or box depends on them."""


class Move(NamedTuple):
    """One rewrite, with the boxes that it takes out and puts in. With no rule, it is the theory's own."""

    rule: RewriteRule | None
    backward: bool
    old: tuple[int, ...]
    new: tuple[int, ...]
    wires: tuple[int, ...] = ()
    """The wires that it matches with no box on them."""


def opened(f: Graph[Op], g: Graph[Op]) -> tuple[Graph[Op], Graph[Op]]:
    """The sides of an equation as a proof holds them: with no scopes, and with each other's objects."""
    return _side(see_through(f), g), _side(see_through(g), f)


def _side(own: Graph[Op], other: Graph[Op]) -> Graph[Op]:
    full, said = with_boundary(own, other), written(other)
    ends = zip(own.inputs + own.outputs, other.inputs + other.outputs)
    shared = {wire for wire, theirs in ends if theirs in said}
    return outlasting(full, {w: x for w, x in written(full).items() if w in shared} | written(own))


def setting_for(
    f: Graph[Op], g: Graph[Op], rules: Sequence[RewriteRule], theory: TheoryName | None
) -> Setting:
    is_typed = any(rule._equation.is_conditional for rule in rules) or declares_types(f) or declares_types(g)
    return Setting(as_theory(theory), _common_types(f, g) if is_typed else None)


def _common_types(f: Graph[Op], g: Graph[Op]) -> Types:
    """The input types at which to prove: those of one side, which the other must accept."""
    left, right = declared_types(f), declared_types(g)
    for own, other in ((left, right), (right, left)):
        types = tuple(theirs if ours is UNKNOWN else ours for ours, theirs in zip(own, other))
        with suppress(Clash):
            match(other, types)
            return types
    cause = f"the sides of an equation need the same type, but take {listed(left)} and {listed(right)}"
    raise CheckError(cause)


@memoized
def census(graph: Graph[Op]) -> Counter[str]:
    """How many boxes there are of each name, at every depth."""
    inside = (census(body) for op in graph.labels for body in op.graphs.values())
    return sum(inside, Counter(op.name for op in graph.labels))


def definitions(graph: Graph[Op], names: Collection[str | None]) -> Iterator[Op]:
    """The outermost boxes of these names, or of any if none is given, whose paths no parameter needs."""
    for op in distinct_ops(graph):
        if op.kind == "call" and op["name"] and (not names or op["name"] in names) and not loads_of(op):
            yield op
        else:
            for body in op.graphs.values():
                yield from definitions(body, names)


class Offers:
    """The steps from a graph, by rule. The boxes of its sides tell where a rule leads, with no matching."""

    def __init__(self, rules: Sequence[Directed], setting: Setting) -> None:
        self.rules, self.setting = rules, setting
        self.sides = [[*map(census, rule._equation.opened[:: -1 if back else 1])] for rule, back in rules]
        self.known: dict[Hashable, list[tuple[int, Directed]]] = {}
        self.defined: dict[str, Counter[str]] = {}
        """A box that a rule defines counts as its definition, so that unfolding it is not a step away."""
        for old, new in self.sides:
            if old.total() == 1 < new.total() and old.keys().isdisjoint(body := self.unfolded(new)):
                self.defined.setdefault(next(iter(old)), body)

    def unfolded(self, boxes: Counter[str]) -> Counter[str]:
        found = Counter[str]()
        for name, count in boxes.items():
            found.update({part: count * n for part, n in self.defined.get(name, {name: 1}).items()})
        return found

    def distance(self, boxes: Counter[str], target: Graph[Op]) -> int:
        """A guess that favours boxes like the target's, and few of them, since rules can add without end."""
        own, wanted = self.unfolded(boxes), self.unfolded(census(target))
        return 2 * own.total() + (own - wanted).total() + (wanted - own).total()

    def __call__(self, graph: Graph[Op], target: Graph[Op]) -> Iterator[Offer[Move, Graph[Op]]]:
        own, setting = census(graph), self.setting
        if (key := (id(target), frozenset(own.items()))) not in self.known:
            self.known[key] = [
                (self.distance(own - old + new, target), rule)
                for rule, (old, new) in zip(self.rules, self.sides)
                if old.keys() <= own.keys() or type(rule[0])._instances is not RewriteRule._instances
            ]
        for distance, rule in self.known[key]:
            yield distance, rewrites(graph, [rule], setting, setting.types)
        if (normal := normal_form(graph, setting.theory)) is not graph:
            yield self.distance(census(normal), target), iter([(Move(None, False, (), ()), normal)])


class _Lemmas(Offers):
    """For a proof that must grow before it shrinks. It stays near the rules as they are written, and never
    makes boxes from a bare wire, which is what most choices are."""

    def __init__(self, rules: Sequence[Directed], setting: Setting) -> None:
        super().__init__([(rule, back) for rule, back in rules if rule._equation.opened[back].boxes], setting)

    def distance(self, boxes: Counter[str], target: Graph[Op]) -> int:
        return boxes.total()


@memoized
def _units(graph: Graph[Op]) -> Counter[str]:
    """The boxes with no inputs or with no outputs."""
    return Counter(op.name for op in graph.labels if not op.inputs or not op.outputs)


class _Inverses(Offers):
    """For a proof like that an inverse is unique. A law such as `x⁻¹ x = 1` must be used backwards, on units
    that unit laws first make from bare wires. So it makes only those `wanted`, and else does not grow."""

    def __init__(self, offers: Offers, wanted: Counter[str], given: Counter[str]) -> None:
        super().__init__(offers.rules, offers.setting)
        self.wanted, self.given = wanted, given

    def __call__(self, graph: Graph[Op], target: Graph[Op]) -> Iterator[Offer[Move, Graph[Op]]]:
        own, spare = census(graph), _units(graph) - self.given
        for (rule, back), (old, new) in zip(self.rules, self.sides):
            moves = rewrites(graph, [(rule, back)], self.setting, self.setting.types)
            if old:
                if old == spare == self.wanted if spare else old <= own and new.total() <= old.total():
                    yield 0, moves
            elif (made := _units(rule._equation.opened[not back])) and spare + made <= self.wanted:
                # It grows from the smallest graph first, and in as few steps as it can.
                yield (
                    4 * ((self.wanted - spare - made).total() if spare else own.total() - made.total()),
                    moves,
                )


def _guides(guided: Offers, ends: Sequence[Graph[Op]]) -> Iterator[tuple[Offers, int]]:
    """Each with its twentieths of the budget, since each finds at once what the others never would."""
    yield guided, 1
    yield _Lemmas(guided.rules, guided.setting), 3
    sides = [rule._equation.opened[:: -1 if back else 1] for rule, back in reversed(guided.rules)]
    wanted = (
        _units(old) for old, new in sides if old.boxes and _units(old) == census(old) and not _units(new)
    )
    for units in islice({frozenset(each.items()): each for each in wanted}.values(), 2):  # The latest lemmas.
        yield _Inverses(guided, units, _units(ends[0]) | _units(ends[1])), 5
    yield guided, 20


def search(
    start: Graph[Op], goal: Graph[Op], rules: Sequence[Directed], setting: Setting, budget: int
) -> Outcome[Graph[Op], Move]:
    guided, tried = Offers(rules, setting), 0
    with progress_bar("searching for a proof", budget) as bar:
        for offers, share in _guides(guided, (start, goal)):
            most = min(share * budget // 20, budget - tried)
            outcome = connect(start, goal, offers, most, bar.advance, is_instance)
            tried += outcome.tried
            if outcome.chain is not None or (outcome.exhausted and offers is guided):
                break
    return replace(outcome, tried=tried)


@lru_cache(64)
def _space(identity: int, graph: Graph[Op], types: Types | None) -> Workspace[Op]:
    """Shared by the rules that are tried on one graph. Equal graphs number their boxes differently."""
    return Workspace(saturated(graph), None if types is None else survey(graph, types).types)


def _matches(
    graph: Graph[Op], rules: Sequence[Directed], theory: Theory, types: Types | None
) -> Iterator[tuple[Directed, Production[Op], Site]]:
    space = _space(id(graph), graph, types)
    for rule, backward in rules:
        for each in rule._instances(graph):
            production = each._production(backward, theory)
            yield from (((each, backward), production, site) for site in sites(space, production))


def rewrites(
    graph: Graph[Op], rules: Sequence[Directed], setting: Setting, types: Types | None
) -> Iterator[tuple[Move, Graph[Op]]]:
    """Each use of a rule, at any depth."""
    for directed, production, site in _matches(graph, rules, setting.theory, types):
        result = rewrite_at(saturated(graph), production, site)
        added = range(len(result.boxes) - len(production.rhs.boxes), len(result.boxes))
        bare = tuple(site.wires[wire] for wire in production.bare)
        move = Move(*directed, tuple(sorted(set(site.boxes))), tuple(added), bare)
        yield move, outlasting(result, _written_after(graph, directed[0], production, site))
    for index, name, old, entering in _bodies(graph, types):
        for move, body in rewrites(old, rules, setting, entering):
            yield move._replace(old=(index,), new=(index,), wires=()), _with_body(graph, index, name, body)


def _written_after(
    graph: Graph[Op], rule: RewriteRule, production: Production[Op], site: Site
) -> dict[int, Hashable]:
    """The labels of a rewrite's result that the graph or the inside of the rule spells out."""
    if not graph.wire_labels and not rule._equation.has_labels:
        return {}
    rhs = site.sides[1] if site.sides else production.rhs
    inner = {w: x for w, x in written(canonical(rhs)).items() if w not in rhs.inputs + rhs.outputs}
    return written(
        rewrite_at(graph, production, site._replace(sides=(production.lhs, with_labels(rhs, inner))))
    )


def _bodies(graph: Graph[Op], types: Types | None) -> Iterator[tuple[int, str, Graph[Op], Types | None]]:
    is_typed = types is not None and any(op.graphs for op in graph.labels)
    return bodies(graph, survey(graph, types or ()) if is_typed else None)


def _with_body(graph: Graph[Op], index: int, name: str, body: Graph[Op]) -> Graph[Op]:
    return outlasting(with_body(graph, index, name, body), written(graph))


def is_instance(graph: Graph[Op], general: Graph[Op]) -> bool:
    """Whether it is the other, but for labels on wires of which that says nothing.

    So `f >> g`, of two untyped boxes, is an end of a proof that reaches `f >> Id("A") >> g`.
    """
    if graph.wire_labels is None or with_labels(graph, {}) != with_labels(general, {}):
        return graph == general
    # With the boundary as one more box, a match is an isomorphism.
    pattern, host = (
        Graph(each.wire_count, [*each.boxes, Step(HOLE, each.outputs, each.inputs)], (), (), each.wire_labels)
        for each in (general, graph)
    )
    site = next(sites(Workspace(host), Production("", pattern, pattern)), None)
    told = {own: graph.wire_labels[wire] for own, wire in enumerate(site.wires if site else ())}
    return with_labels(general, {w: x for w, x in told.items() if x} | written(general)) == graph


def follows(before: Graph[Op], after: Graph[Op], rule: RewriteRule, backward: bool, setting: Setting) -> bool:
    """Whether one use of the rule makes the graphs equal. The matcher only proposes where."""
    if rule._is_structural:
        return normal_form(before, setting.theory) == normal_form(after, setting.theory)
    # An equation holds both ways, and some rules can be matched from one side only.
    return _follows(before, after, (rule, backward), setting, setting.types) or _follows(
        after, before, (rule, not backward), setting, setting.types
    )


def _follows(
    before: Graph[Op], after: Graph[Op], rule: Directed, setting: Setting, types: Types | None
) -> bool:
    normal = partial(_normal, setting.theory)
    for _, production, site in _matches(before, [rule], setting.theory, types):
        if certifies(saturated(before), after, production, site, normal, setting.theory.bends):
            return True
    for index, name, old, entering in _bodies(before, types):
        for body in {new for _, same, new, _ in _bodies(after, None) if same == name} - {old}:
            if _with_body(before, index, name, body) == after and _follows(
                old, body, rule, setting, entering
            ):
                return True
    return False


def _normal(theory: Theory, graph: Graph[Op]) -> Graph[Op]:
    return unsaturated(normal_form(graph, theory), False)
