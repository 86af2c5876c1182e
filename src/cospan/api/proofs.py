"""Proofs that two diagrams are equal: chains of rewrites that can be drawn and replayed."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from cospan.api.diagram import Diagram, boxed
from cospan.api.rules import Rule, as_diagram, draw_equation
from cospan.check.parameters import loads
from cospan.frontend.text.reader import read
from cospan.graph.hypergraph import Graph
from cospan.graph.search import Link
from cospan.ir.op import Op
from cospan.passes.rewriting.equations import require_same_wires
from cospan.passes.rewriting.nested import redeclare
from cospan.passes.rewriting.rules import as_rules
from cospan.passes.rewriting.steps import (
    Move,
    Setting,
    census,
    definitions,
    follows,
    is_instance,
    opened,
    rewrites,
    search,
    setting_for,
)
from cospan.passes.rewriting.theories import TheoryName, as_theory, normal_form, stronger
from cospan.support.errors import CospanError, FormatError
from cospan.support.files import write_atomically
from cospan.support.settings import whole

if TYPE_CHECKING:
    from cospan.draw.drawing import EquationStyle, FilePath
    from cospan.draw.picture import Picture

MOST_REWRITES, _MOST_BOXES = 30_000, 1_000_000
"""The default budget. Each rewrite makes a diagram that is kept, so large diagrams get fewer."""

_FORMAT, _MOST_SHOWN = "cospan proof 1", 9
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


class ProofError(CospanError):
    """A step does not apply. It has the `diagram` at that point, and the `candidates` that the rule gives."""

    def __init__(
        self, cause: str, diagram: Diagram | None = None, candidates: Sequence[Diagram] = ()
    ) -> None:
        shown = [("the diagram is", diagram), *((f"match {k} gives", d) for k, d in enumerate(candidates))]
        super().__init__(cause, details=[f"{what}: {_line(d)}" for what, d in shown[:_MOST_SHOWN] if d])
        self.diagram, self.candidates = diagram, list(candidates)

    def draw(self, path: FilePath | None = None) -> Picture:
        """The diagram, and what each match makes of it."""
        reasons = [f"match {k}" for k in range(len(self.candidates))]
        return draw_equation(*filter(None, [self.diagram]), *self.candidates, path=path, reasons=reasons)


def _read(text: str) -> Diagram:
    """Its named boxes have no weights, so they are not made layers of their own as `from_text` does."""
    return Diagram(read(text, "a proof").graph)


def _line(diagram: Diagram) -> str:
    """The wiring in one line, with wires by number."""
    graph = diagram.graph

    def wires(side: Sequence[int]) -> str:
        return " ".join(f"w{wire}" for wire in side)

    def name(op: Op) -> str:
        return op.name if op.attrs.get("data") is None else f"{op.name}[{op['data']}]"

    boxes = "; ".join(f"{wires(box.outputs)} = {name(box.label)}({wires(box.inputs)})" for box in graph.boxes)
    return f"({wires(graph.inputs)}) -> ({wires(graph.outputs)}) {boxes:.400}"


@dataclass(frozen=True, init=False)
class Proof:
    """A chain of rewrites from `start` to `goal`: what `prove` found, or `Proof(start)` with steps added.

    It is true when there is a proof; when it is false, nothing is known. It serves as a rule.
    """

    start: Diagram
    goal: Diagram
    steps: tuple[ProofStep, ...]
    found: bool
    tried: int
    """How many rewrites the search made."""
    theory: TheoryName | None
    _exhausted: bool

    def __init__(
        self,
        start: Diagram | Callable[..., Any],
        goal: Diagram | None = None,
        steps: Iterable[ProofStep] = (),
        found: bool = True,
        tried: int = 0,
        *,
        theory: TheoryName | None = None,
        _exhausted: bool = False,
    ) -> None:
        start, steps = as_diagram(start, "a proof"), tuple(steps)
        as_theory(theory)
        if goal is not None and not steps and found and len(set(opened(start.graph, goal.graph))) > 1:
            raise ProofError("a proof starts from one diagram: add steps, and give its goal to qed")
        vars(self).update(start=start, goal=goal or start, steps=steps, found=found, tried=tried)
        vars(self).update(theory=theory, _exhausted=_exhausted)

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

    def by(self, rule: Rule | Proof, to: Diagram | None = None, *, at: int = 0) -> Proof:
        """One more step: the use of the rule that gives `to`, or else its match number `at`."""
        (used,), here = as_rules([rule], Rule), self._end("extend")
        setting = self._setting([used])
        ways = rewrites(here, [(used, False)], setting, setting.types)
        goal = None if to is None else opened(as_diagram(to, "a proof").graph, self.start.graph)[0]
        seen: dict[Graph[Op], None] = {}
        for move, result in ways:
            if is_instance(result, goal) if goal else result not in seen and len(seen) == at:
                return self._with(_step(Link(here, result, move, False), setting))
            seen[result] = None
        if goal is not None:
            for move, result in rewrites(goal, [(used, True)], setting, setting.types):
                if result == here:  # Some rules can be matched from their other side only.
                    return self._with(_step(Link(here, goal, move, True), setting))
        cause = "does not give the diagram asked for" if to else f"has no match number {at}"
        cause = f"step {len(self) + 1}: {used.name!r} {cause if seen else 'matches nowhere'}"
        raise ProofError(cause, Diagram(here), list(map(Diagram, seen)))

    def simplify(self, *rules: Rule | Proof | Iterable[Rule | Proof], max_steps: int = 1000) -> Proof:
        """More steps: the rules from left to right, until none matches."""
        chosen, here = as_rules(rules, Rule), self._end("extend")
        setting, steps = self._setting(chosen), list[ProofStep]()
        while found := next(rewrites(here, [(rule, False) for rule in chosen], setting, setting.types), None):
            steps.append(_step(Link(here, found[1], found[0], False), setting))
            here = found[1]
            if len(steps) > whole("max_steps", max_steps, 0):
                raise ProofError(f"the rules loop: {steps[-1]} still fired after {max_steps:,} rewrites")
        return self._with(*steps)

    def unfold(self, *names: str | Diagram) -> Proof:
        """More steps: each box of these names, or each named box if none is given, becomes its definition."""
        wanted, proof = {name.name if isinstance(name, Diagram) else name for name in names}, self
        while rules := [_Definition(op) for op in definitions(proof._end("extend"), wanted)]:
            proof = proof.simplify(rules)
        if proof is self:
            cause = f"there is no named box {' or '.join(map(repr, sorted(map(str, wanted))))}".rstrip()
            raise ProofError(f"{cause} without parameters to unfold", Diagram(self._end("extend")))
        return proof

    def qed(self, goal: Diagram | Callable[..., Any]) -> Proof:
        """The finished proof, if its steps have reached the goal or the theory makes the two equal."""
        goal, here, theory = as_diagram(goal, "a proof"), self._end("finish"), as_theory(self.theory)
        require_same_wires(self.start.graph, goal.graph, "an equation")
        end, proof = opened(goal.graph, self.start.graph)[0], self
        if self.steps and is_instance(here, end):
            end = here
        if normal_form(here, theory) != normal_form(end, theory):
            raise ProofError(f"the steps have not reached the goal, {_line(goal)}", Diagram(here))
        if here != end:
            proof = self._with(_step(Link(here, end, Move(None, False, (), ()), False), self._setting()))
        return replace(proof, goal=goal)

    def then(self, other: Proof) -> Proof:
        """This proof followed by one that starts at its goal."""
        if self._end("compose") != opened(other.start.graph, self.start.graph)[0]:
            raise ProofError(f"the next proof starts elsewhere, at {_line(other.start)}", self.goal)
        other._end("compose")
        theory = stronger(self.theory, other.theory)
        return Proof(self.start, other.goal, self.steps + other.steps, theory=theory)

    def reversed(self) -> Proof:
        """The same steps, from the goal to the start."""
        self._end("reverse")
        steps = [ProofStep(s.rule, not s.backward, s.after, s.before, ()) for s in self.steps[::-1]]
        return Proof(self.goal, self.start, steps, theory=self.theory)

    def __rshift__(self, other: Proof | Diagram) -> Proof:
        return self._beside(other, operator.rshift)

    def __matmul__(self, other: Proof | Diagram) -> Proof:
        return self._beside(other, operator.matmul)

    def __rrshift__(self, other: Diagram) -> Proof:
        return Proof(other) >> self

    def __rmatmul__(self, other: Diagram) -> Proof:
        return Proof(other) @ self

    def _beside(self, other: Proof | Diagram, join: Callable[[Diagram, Diagram], Diagram]) -> Proof:
        """Equal parts make equal wholes. Each proof is one step, as a lemma."""
        other = other if isinstance(other, Proof) else Proof(other)
        proof = Proof(join(self.start, other.start), theory=stronger(self.theory, other.theory))
        for part, to in ((self, join(self.goal, other.start)), (other, join(self.goal, other.goal))):
            proof = proof.by(part, to) if part.steps or not part else proof
        return proof

    def as_rule(self, name: str | None = None) -> Rule:
        """The equation `start = goal`, which holds in this theory and any that assumes more."""
        self.replay()
        sides, plain = [self.start, self.goal], opened(self.start.graph, self.goal.graph)
        for at, reached in enumerate((self.steps[0].before, self.steps[-1].after) if self.steps else ()):
            if reached.graph != plain[at]:  # It knows the objects of more wires, and holds only at those.
                sides[at] = Diagram(redeclare(sides[at].graph, reached.graph))
        rule = Rule(sides[0], sides[1], name=name)
        rule._needs = as_theory(self.theory)
        return rule

    def replay(self) -> Diagram:
        """Checks each step afresh, trusting neither the search nor the matcher. Returns the goal."""
        self._end("replay")
        (start, goal), setting = opened(self.start.graph, self.goal.graph), self._setting()
        current = start
        for number, step in enumerate(self.steps, 1):
            before, after = (opened(side.graph, start)[0] for side in (step.before, step.after))
            is_next = before == current or (number == 1 and is_instance(before, start))
            if not is_next or not follows(before, after, step.rule, step.backward, setting):
                raise CospanError(f"step {number} does not follow by {step}")
            current = after
        if not is_instance(current, goal):
            raise CospanError("the steps do not end at the goal")
        return self.goal

    def save(self, path: FilePath) -> None:
        """Writes the proof with its rules, as JSON that holds each diagram's text."""
        self.replay()
        for step in self.steps:
            if step.rule.when is not None or loads(step.after.graph) or loads(step.before.graph):
                raise FormatError(f"cannot save the step {step}: it has a condition in Python, or parameters")
        steps = [
            {"rule": s.rule.name, "backward": s.backward, "is_structural": s.rule._is_structural}
            | {"lhs": s.rule.lhs.to_text(), "rhs": s.rule.rhs.to_text(), "after": s.after.to_text()}
            for s in self.steps
        ]
        ends = {"start": self.start.to_text(), "goal": self.goal.to_text()}
        document = {"format": _FORMAT, "theory": self.theory, **ends, "steps": steps}
        write_atomically(path, json.dumps(document, indent=1).encode())

    @staticmethod
    def load(path: FilePath) -> Proof:
        """The proof in a file, replayed. Its rules are assumptions, which `steps` lists."""
        try:
            document = json.loads(Path(path).read_bytes())
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']!r:.80}")
            proof = Proof(_read(document["start"]), theory=document["theory"])
            for step in document["steps"]:
                lhs, rhs, after = (_read(step[part]) for part in ("lhs", "rhs", "after"))
                rule = (_Naturality if step["is_structural"] else Rule)(lhs, rhs, name=step["rule"])
                proof = proof._with(
                    ProofStep(rule, bool(step["backward"]), Diagram(proof._end("load")), after, ())
                )
            proof = replace(proof, goal=_read(document["goal"]))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise FormatError(f"{path} is not a proof that can be read: {error!r:.200}") from None
        proof.replay()
        return proof

    def _end(self, action: str) -> Graph[Op]:
        if not self.found:
            raise CospanError(f"there is nothing to {action}: {self!r}")
        return opened((self.steps[-1].after if self.steps else self.goal).graph, self.start.graph)[0]

    def _setting(self, more: Sequence[Rule] = ()) -> Setting:
        rules = [*more, *(step.rule for step in self.steps)]
        return setting_for(self.start.graph, self.goal.graph, rules, self.theory)

    def _with(self, *steps: ProofStep) -> Proof:
        return replace(self, goal=steps[-1].after, steps=self.steps + steps) if steps else self

    def draw(self, path: FilePath | None = None, **options: Unpack[EquationStyle]) -> Picture:
        """The chain of equations, with the match of each step highlighted."""
        self._end("draw")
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


def prove(
    f: Diagram | Callable[..., Any],
    g: Diagram | Callable[..., Any],
    rules: Rule | Proof | Iterable[Rule | Proof] = (),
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
    outcome = search(start, goal, directed, setting, budget)
    steps = tuple(_step(link, setting) for link in outcome.chain or ())
    return Proof(
        f, g, steps, outcome.chain is not None, outcome.tried, theory=theory, _exhausted=outcome.exhausted
    )


def _step(link: Link[Graph[Op], Move], setting: Setting) -> ProofStep:
    move = link.move
    if link.reverse:
        move = Move(move.rule, not move.backward, move.new, move.old)
        if (
            move.rule and move.rule._production(move.backward, setting.theory).bare
        ):  # Only a match from here tells the wires.
            ways = rewrites(link.before, [(move.rule, move.backward)], setting, setting.types)
            move = next((way for way, result in ways if result == link.after), move)
    before, after = Diagram(link.before), Diagram(link.after)
    if move.rule is None:
        return ProofStep(_Naturality(before, after, name=_NATURALITY), False, before, after, ())
    return ProofStep(cast(Rule, move.rule), move.backward, before, after, move.old, move.wires)


class _Naturality(Rule):
    """A step that the theory itself makes."""

    _is_trusted = _is_structural = True


class _Definition(Rule):
    """A named box is what is in it."""

    _is_trusted = True

    def __init__(self, op: Op) -> None:
        super().__init__(boxed(op), Diagram(op["body"]), name=f"definition of {op.name}")
