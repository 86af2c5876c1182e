"""Proofs that two diagrams are equal: chains of rewrites that can be drawn and replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack, cast

from cospan.api.diagram import Diagram
from cospan.api.rules import Rule, as_diagram, draw_equation
from cospan.graph.hypergraph import Graph
from cospan.graph.search import Link, connect
from cospan.ir.op import Op
from cospan.passes.rewriting.equations import require_same_wires
from cospan.passes.rewriting.rules import as_rules
from cospan.passes.rewriting.steps import (
    Move,
    Setting,
    census,
    distance,
    follows,
    neighbours,
    opened,
    rewrites,
    setting_for,
)
from cospan.passes.rewriting.theories import TheoryName
from cospan.support.errors import CospanError
from cospan.support.progress import progress_bar
from cospan.support.settings import whole

if TYPE_CHECKING:
    from cospan.draw.drawing import EquationStyle, FilePath
    from cospan.draw.picture import Picture

MOST_REWRITES, _MOST_BOXES = 30_000, 1_000_000
"""The default budget. Each rewrite makes a diagram that is kept, so large diagrams get fewer."""

_NATURALITY = "boxes commute with copy and discard"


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
    _setting: Setting = field(default=Setting(), repr=False)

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
        """Checks each step afresh, trusting neither the search nor the matcher. Returns the goal."""
        self._require_found("replay")
        current, goal = opened(self.start.graph, self.goal.graph)
        for number, step in enumerate(self.steps, 1):
            before, after = step.before.graph, step.after.graph
            if before != current or not follows(before, after, step.rule, step.backward, self._setting):
                raise CospanError(f"step {number} does not follow by {step}")
            current = after
        if current != goal:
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
    theory: TheoryName | None = None,
) -> Proof:
    """Searches for a chain of at most `budget` rewrites in all that makes `f` equal to `g`.

    Rules are used in both directions, inside layers and loops too. A result that is false means that no
    proof was found, not that the two differ.

    With no `theory`, only deterministic boxes are copied or dropped.
    "symmetric" does that to none, "markov" drops any, "cartesian" copies and drops any, and "hypergraph"
    lets every wire bend.
    """
    f, g = as_diagram(f, "prove"), as_diagram(g, "prove")
    require_same_wires(f.graph, g.graph, "an equation")
    start, goal = opened(f.graph, g.graph)
    if budget is None:
        size = max(1, *(census(side).total() for side in (start, goal)))
        budget = min(MOST_REWRITES, _MOST_BOXES // size)
    budget, chosen = whole("budget", budget, 0), as_rules([rules], Rule)
    setting = setting_for(f.graph, g.graph, chosen, theory)
    directed = [(rule, backward) for rule in chosen for backward in (False, True)]
    with progress_bar("searching for a proof", budget) as bar:

        def moves(state: Graph[Op]) -> Iterator[tuple[Move, Graph[Op]]]:
            for neighbour in neighbours(state, directed, setting):
                bar.advance()
                yield neighbour

        outcome = connect(start, goal, moves, distance, budget)
    steps = tuple(_step(link, setting) for link in outcome.chain or ())
    return Proof(f, g, steps, outcome.chain is not None, outcome.tried, outcome.exhausted, setting)


def _step(link: Link[Graph[Op], Move], setting: Setting) -> ProofStep:
    move = link.move
    if link.reverse:
        move = Move(move.rule, not move.backward, move.new, move.old)
        if move.rule and move.rule._production(move.backward).bare:  # Only a match from here tells the wires.
            ways = rewrites(link.before, [(move.rule, move.backward)], setting, setting.types)
            move = next((way for way, result in ways if result == link.after), move)
    before, after = Diagram(link.before), Diagram(link.after)
    if move.rule is None:
        return ProofStep(_Naturality(before, after, name=_NATURALITY), False, before, after, ())
    return ProofStep(cast(Rule, move.rule), move.backward, before, after, move.old, move.wires)


class _Naturality(Rule):
    """A step that the theory itself makes."""

    _is_trusted = _is_structural = True
