"""Rewrite rules on graphs, and applying some until none matches."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from cospan.check.networks import labels_agree
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production
from cospan.graph.theory import Theory
from cospan.ir.objects import loops, saturated, with_labels, written
from cospan.ir.op import Op, distinct_ops
from cospan.passes.rewriting import matching
from cospan.passes.rewriting.deferred import change_all
from cospan.passes.rewriting.equations import Equation
from cospan.passes.rewriting.nested import Types, see_through
from cospan.passes.rewriting.symbols import bind, has_variables
from cospan.passes.rewriting.theories import DECLARED, TheoryName, as_theory, implies
from cospan.support.errors import CheckError
from cospan.support.settings import whole
from cospan.types.tensors import Type


class RewriteRule:
    """A named equation, as a production in either direction. `cs.Rule` makes one from diagrams."""

    _needs: Theory | None = None
    """The theory in which it was proved, if it is a lemma."""
    _is_structural = False
    """Whether it stands for a step that the theory makes, which is checked by normal forms alone."""

    def __init__(self, equation: Equation, name: str) -> None:
        self._equation, self.name = equation, name
        self._productions: dict[tuple[bool, Theory], Production[Op]] = {}

    def _production(self, backward: bool = False, theory: Theory = DECLARED) -> Production[Op]:
        if (key := (backward, theory)) not in self._productions:
            if self._needs and not implies(theory, self._needs):
                raise CheckError(
                    f"the lemma {self.name!r} was proved in a theory that assumes more: pass theory="
                )
            lhs, rhs = self._equation.opened[:: -1 if backward else 1]
            # The matcher compares names, and the types of loops. The equation admits the other types.
            loose = {w: x for w, x in written(lhs).items() if not isinstance(x, Type)} | loops(lhs)
            admit = partial(self._equation.admit, 0 if backward else 1)
            self._productions[key] = Production(
                self.name,
                with_labels(lhs, loose),
                saturated(rhs),
                admit,
                theory,
                partial(bind, lhs, saturated(rhs)) if has_variables(lhs, rhs) else None,
                labels_agree,
            )
        return self._productions[key]

    def _instances(self, graph: Graph[Op]) -> Sequence[Self]:
        """The rules that stand for this one among the boxes of a graph."""
        return [self]


R = TypeVar("R", bound=RewriteRule)


def as_rules(given: Iterable[Any], kind: type[R]) -> list[R]:
    """Rules, given one by one or in collections."""
    rules: list[R] = []
    for part in given:
        is_many = isinstance(part, Iterable) and not isinstance(part, str) and not hasattr(part, "as_rule")
        rules += [
            each.as_rule() if hasattr(each, "as_rule") else each for each in (part if is_many else [part])
        ]
    for rule in rules:
        if not isinstance(rule, kind):
            raise CheckError(f"expected a cs.Rule(lhs, rhs), but got {rule!r:.80}")
    return rules


def instances(rules: list[R], graph: Graph[Op]) -> list[R]:
    """What stands for these rules at any depth of a graph."""
    if all(type(rule)._instances is RewriteRule._instances for rule in rules):
        return rules
    levels, seen = [see_through(graph)], set()
    for level in levels:
        for body in (body for op in distinct_ops(level) for body in op.graphs.values()):
            if id(body) not in seen:
                seen.add(id(body))
                levels.append(see_through(body))
    return list(dict.fromkeys(each for rule in rules for level in levels for each in rule._instances(level)))


def rewrite(
    graph: Graph[Op], rules: Iterable[object], max_steps: int | None, theory: TheoryName | None = None
) -> Graph[Op]:
    """The graph, rewritten until no rule matches."""
    chosen = as_rules(rules, RewriteRule)
    assumed, labels = as_theory(theory), any(rule._equation.has_labels for rule in chosen)
    productions = [rule._production(False, assumed) for rule in chosen]
    conditional = any(rule._equation.is_conditional for rule in chosen)
    limit = None if max_steps is None else whole("max_steps", max_steps, 0)

    def change(graph: Graph[Op], types: Types | None) -> Graph[Op]:
        used: set[RewriteRule] = set()
        while not used.issuperset(current := instances(chosen, graph)):  # A rewrite may call for new ones.
            used, entering = set(current), types or matching.entering_types(graph, conditional)
            graph = matching.rewrite(
                graph, [rule._production(False, assumed) for rule in current], entering, limit, labels
            )
        return graph

    return change_all(graph, change, tuple(chosen), lambda op: any(op in p.lhs.labels for p in productions))
