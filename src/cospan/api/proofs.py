"""Proofs that two diagrams are equal: chains of rewrites that can be drawn and replayed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from cospan.api.diagram import Diagram
from cospan.api.rules import Rule, as_diagram, draw_equation
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import sites
from cospan.graph.rewriting import rewrite_at
from cospan.graph.search import Link, connect
from cospan.graph.workspace import Workspace
from cospan.ir.op import Op
from cospan.passes.rewriting.equations import listed, require_same_wires
from cospan.passes.rewriting.matching import bodies
from cospan.passes.rewriting.nested import Types, declared_types, declares_types, see_through, survey
from cospan.passes.rewriting.rules import as_rules
from cospan.support.caches import memoized
from cospan.support.errors import CheckError, CospanError
from cospan.support.progress import progress_bar
from cospan.support.settings import whole
from cospan.types.patterns import Clash, match
from cospan.types.tensors import UNKNOWN

if TYPE_CHECKING:
    from cospan.draw.drawing import EquationStyle, FilePath
    from cospan.draw.picture import Picture

MOST_REWRITES, _MOST_BOXES = 30_000, 1_000_000
"""The default budget. Each rewrite makes a diagram that is kept, so large diagrams get fewer."""

_Directed = tuple[Rule, bool]
"""A rule, and whether it is used from right to left."""


class _Move(NamedTuple):
    """One rewrite, with the boxes that it takes out of the graph before and puts into the graph after."""

    rule: Rule
    backward: bool
    old: tuple[int, ...]
    new: tuple[int, ...]
    wires: tuple[int, ...] = ()
    """The wires that it matches with no box on them."""


@dataclass(frozen=True)
class ProofStep:
    """One use of a rule, from right to left if `backward`.

    `boxes` are those of `before` that it replaces, or the one inside which it does so.
    """

    rule: Rule
    backward: bool
    before: Diagram
    after: Diagram
    boxes: tuple[int, ...]
    wires: tuple[int, ...] = ()
    """Those of `before` that it matches with no box on them, as a unit law does from right to left."""

    def __str__(self) -> str:
        return f"{self.rule.name}, backwards" if self.backward else self.rule.name


@dataclass(frozen=True)
class Proof:
    """What `prove` found. It is true when there is a proof; when it is false, nothing is known."""

    start: Diagram
    goal: Diagram
    steps: tuple[ProofStep, ...]
    found: bool
    tried: int
    """How many rewrites the search made."""
    _exhausted: bool = field(default=False, repr=False)
    _types: Types | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return self.found

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[ProofStep]:
        return iter(self.steps)

    def __getitem__(self, position: int) -> ProofStep:
        return self.steps[position]

    def __repr__(self) -> str:
        if not self.found:
            why = "these rules lead nowhere else" if self._exhausted else "a larger budget= searches further"
            return f"proof not found in {self.tried:,} rewrites ({why}); the two may still be equal"
        lines = [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)]
        return "\n".join([f"proved in {len(lines)} step{'s' * (len(lines) != 1)}", *lines])

    def replay(self) -> Diagram:
        """Matches and applies each step's rule afresh, from `start`. Returns the diagram that it ends at."""
        self._require_found("replay")
        current = _opened(self.start)
        for number, step in enumerate(self.steps, 1):
            # An equation holds both ways, and some rules can be matched from one side only.
            ways = ((step.before, step.after, step.backward), (step.after, step.before, not step.backward))
            if step.before != current or not any(
                result == target
                for source, target, backward in ways
                for _, result in _neighbours(source, [(step.rule, backward)], self._types)
            ):
                raise CospanError(f"step {number} does not follow by {step}")
            current = step.after
        if current != _opened(self.goal):
            raise CospanError("the steps do not end at the goal")
        return self.goal

    def draw(self, path: FilePath | None = None, **options: Unpack[EquationStyle]) -> Picture:
        """The chain of equations, with the match of each step highlighted."""
        self._require_found("draw")
        diagrams = [step.before for step in self.steps] or [self.start]
        return draw_equation(
            *diagrams,
            self.steps[-1].after if self.steps else self.goal,
            path=path,
            highlights=[(*step.boxes, *(~wire for wire in step.wires)) for step in self.steps],
            reasons=[str(step) for step in self.steps],
            **options,
        )

    def _repr_svg_(self) -> str | None:
        return self.draw().svg if self.found else None

    def _require_found(self, action: str) -> None:
        if not self.found:
            raise CospanError(f"there is nothing to {action}: {self!r}")


def prove(
    f: Diagram | Callable[..., Any],
    g: Diagram | Callable[..., Any],
    rules: Rule | Iterable[Rule] = (),
    *,
    budget: int | None = None,
) -> Proof:
    """Searches for a chain of at most `budget` rewrites in all that makes `f` equal to `g`.

    Rules are used in both directions, inside layers and loops too. A result that is false means that no
    proof was found, not that the two differ.
    """
    f, g = as_diagram(f, "prove"), as_diagram(g, "prove")
    start, goal = _opened(f), _opened(g)
    require_same_wires(start.graph, goal.graph, "an equation")
    if budget is None:
        size = max(1, *(_census(side.graph).total() for side in (start, goal)))
        budget = min(MOST_REWRITES, _MOST_BOXES // size)
    budget = whole("budget", budget, 0)
    directed = [(rule, backward) for rule in as_rules([rules], Rule) for backward in (False, True)]
    conditional = any(rule._equation.is_conditional for rule, _ in directed)
    is_typed = conditional or declares_types(f.graph) or declares_types(g.graph)
    types = _common_types(f.graph, g.graph) if is_typed else None
    with progress_bar("searching for a proof", budget) as bar:

        def moves(state: Diagram) -> Iterator[tuple[_Move, Diagram]]:
            for neighbour in _neighbours(state, directed, types):
                bar.advance()
                yield neighbour

        outcome = connect(start, goal, moves, _distance, budget)
    steps = tuple(_step(link, types) for link in outcome.chain or ())
    return Proof(f, g, steps, outcome.chain is not None, outcome.tried, outcome.exhausted, types)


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


def _opened(diagram: Diagram) -> Diagram:
    return Diagram(see_through(diagram.graph))


@memoized
def _census(graph: Graph[Op]) -> Counter[str]:
    """How many boxes there are of each name, at every depth."""
    inside = (_census(body) for op in graph.labels for body in op.graphs.values())
    return sum(inside, Counter(op.name for op in graph.labels))


def _distance(state: Diagram, target: Diagram) -> int:
    """A guess that favours boxes like the target's, and few of them, since rules can add without end."""
    own, wanted = _census(state.graph), _census(target.graph)
    return 2 * own.total() + (own - wanted).total() + (wanted - own).total()


def _neighbours(
    state: Diagram, rules: list[_Directed], types: Types | None
) -> Iterator[tuple[_Move, Diagram]]:
    return ((move, Diagram(graph)) for move, graph in _rewrites(state.graph, rules, types))


def _rewrites(
    graph: Graph[Op], rules: list[_Directed], types: Types | None
) -> Iterator[tuple[_Move, Graph[Op]]]:
    checked = None if types is None else survey(graph, types)
    space = Workspace(graph, None if checked is None else checked.types)
    instances = [(each, backward) for rule, backward in rules for each in rule._instances(graph)]
    for rule, backward in instances:
        production = rule._production(backward)
        for site in sites(space, production):
            result = rewrite_at(graph, production, site)
            added = range(len(result.boxes) - len(production.rhs.boxes), len(result.boxes))
            bare = tuple(site.wires[wire] for wire in production.bare)
            yield _Move(rule, backward, tuple(sorted(set(site.boxes))), tuple(added), bare), result
    for index, op, name, entering in bodies(graph, checked):
        for move, body in _rewrites(op[name], rules, entering):
            labels = (*graph.labels[:index], op.replace(**{name: body}), *graph.labels[index + 1 :])
            yield move._replace(old=(index,), new=(index,), wires=()), graph.relabel(labels)


def _step(link: Link[Diagram, _Move], types: Types | None) -> ProofStep:
    move = link.move
    if link.reverse:
        move = _Move(move.rule, not move.backward, move.new, move.old)
        if move.rule._production(move.backward).bare:  # Only a match from this side tells which wires.
            ways = _neighbours(link.before, [(move.rule, move.backward)], types)
            move = next((way for way, result in ways if result == link.after), move)
    return ProofStep(move.rule, move.backward, link.before, link.after, move.old, move.wires)
