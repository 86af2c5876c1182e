"""Rules: equations between diagrams, where they match, and testing them on random inputs."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cospan.api.diagram import Diagram
from cospan.api.sketches import sketch
from cospan.api.tracing import trace
from cospan.check.arguments import type_of
from cospan.check.naming import name_layers
from cospan.check.parameters import initial_values, loads
from cospan.frontend.tracing import parameter_names
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production
from cospan.graph.rewriting import rewrite_at
from cospan.ir.op import Op, distinct_ops
from cospan.passes.rewriting import matching
from cospan.passes.rewriting.deferred import change_all, traced
from cospan.passes.rewriting.equations import Equation, listed
from cospan.passes.rewriting.nested import Types, see_through
from cospan.passes.rewriting.random_testing import STYLES, agree, random_arguments
from cospan.support.errors import CheckError, CospanError, counted
from cospan.types.tensors import Type, as_type

Path = str | os.PathLike[str]


def require_diagram(value: Any, what: str) -> Diagram:
    if not isinstance(value, Diagram):
        raise CheckError(f"{what} needs a diagram, but gets {value!r:.80}")
    return value


def as_diagram(value: Any, what: str) -> Diagram:
    """A diagram, or the trace of a Python function."""
    return (
        trace(value)
        if callable(value) and not isinstance(value, Diagram | type)
        else require_diagram(value, what)
    )


def changed(diagram: Diagram, graph: Graph[Op]) -> Diagram:
    """What a diagram has become. A function keeps its name, but a box that was replaced does not."""
    if graph is diagram.graph:
        return diagram
    is_one_box = [op.name for op in diagram.graph.labels[:2]] == [diagram.name]
    return Diagram(graph, None if is_one_box and diagram.graph.labels[0].kind != "call" else diagram.name)


def require_count(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise CheckError(f"{name} is an integer from {least} up, not {value!r:.80}")
    return int(value)


class Rule:
    """The equation `lhs = rhs`, which `d.rewrite` uses from left to right and `prove` in both directions.

    A side is a diagram, or a function to trace. `when` gets the types of a match's inputs, and may decline
    it. Types that a side declares are a condition too.

    >>> import cospan as cs
    >>> once = cs.Rule(cs.relu >> cs.relu, cs.relu)
    >>> (cs.relu >> cs.relu >> cs.relu).rewrite(once) == cs.relu
    True
    """

    _is_trusted = False
    """Whether the sides are known to have the same type."""

    def __init__(
        self,
        lhs: Diagram | Callable[..., Any],
        rhs: Diagram | Callable[..., Any],
        when: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        self.lhs, self.rhs, self.when = as_diagram(lhs, "a rule"), as_diagram(rhs, "a rule"), when
        if when is not None:
            _require_condition(when, self.lhs.inputs)
        self._equation = Equation(self.lhs.graph, self.rhs.graph, when, self._is_trusted)
        traced_from = getattr(self.lhs, "__wrapped__", None)
        self._sketch = sketch(*self._equation.opened, parameter_names(traced_from) if traced_from else ())
        self.name = self._sketch if name is None else str(name)
        self._productions: dict[bool, Production[Op]] = {}

    def _production(self, backward: bool = False) -> Production[Op]:
        if backward not in self._productions:
            lhs, rhs = self._equation.opened[:: -1 if backward else 1]
            admit = partial(self._equation.admit, 0 if backward else 1)
            self._productions[backward] = Production(self.name, lhs, rhs, admit)
        return self._productions[backward]

    def _instances(self, graph: Graph[Op]) -> list["Rule"]:
        """The rules that stand for this one among the boxes of a graph."""
        return [self]

    def reversed(self) -> "Rule":
        """The same equation from right to left."""
        return Rule(self.rhs, self.lhs, self.when, name=f"{self.name}, backwards")

    def matches(self, diagram: Diagram) -> list["Match"]:
        """Every place where the left side lies in the diagram, inside its layers and loops too."""
        graph = traced(require_diagram(diagram, "matches").graph)
        types = matching.entering_types(graph, self._equation.is_conditional)
        return [
            Match(rule, tuple(sorted(set(found.site.boxes))), found.path, found)
            for rule in _instances([self], graph)
            for found in matching.find(graph, rule._production(), types)
        ]

    def verify(
        self, *types: Any, trials: int = 128, seed: int = 0, strict: bool = False
    ) -> "Counterexample | None":
        """Runs both sides on random inputs, with empty axes, NaN and infinities among them.

        Returns inputs on which they differ by more than rounding, or None. With no `types` it picks some at
        which the rule applies. Only `strict` tells 0.0 from -0.0 and NaN from an infinity, and tries numbers
        that overflow.
        """
        candidates = [tuple(map(as_type, types))] if types else self._sample_types()
        sides = (self.lhs, self.rhs)
        params = initial_values(
            {p: op for side in sides for p, op in loads(name_layers(side.graph)).items()}, seed
        )
        signatures = [[side.check(*candidate) for side in sides] for candidate in candidates]
        rng, ran = np.random.default_rng(seed), False
        for trial in range(require_count(trials, "trials", 1)):
            # Each signature has its small trials before any has larger ones.
            turn, style = divmod(trial, STYLES)
            lap, position = divmod(turn, len(signatures))
            pair = signatures[position]
            conditions = [condition for signature in pair for condition in signature.conditions]
            inputs = random_arguments(pair[0].inputs, conditions, lap * STYLES + style, rng, strict)
            if inputs is not None:
                left, right = (_outcome(side, inputs, params) for side in sides)
                if not agree(left, right, strict):
                    return Counterexample(self, tuple(inputs), left, right)
                ran = ran or not isinstance(left, Exception)
        if not ran:
            raise CospanError(f"no random input fits rule {self.name!r}: pass types with fixed sizes")
        return None

    def _sample_types(self) -> list[tuple[Type, ...]]:
        found = self._equation.sample_types()
        if not found:
            raise CheckError(f"cannot tell at which types rule {self.name!r} applies: pass them to verify")
        return found

    def draw(self, path: Path | None = None, **options: Any) -> Any:
        """The two sides, with an equals sign between them."""
        from cospan.api.pictures import draw_equation

        return draw_equation(self.lhs, self.rhs, path=path, **options)

    def _repr_svg_(self) -> str:
        return str(self.draw().svg)

    def __repr__(self) -> str:
        return f"Rule({self.name})"


def _require_condition(when: Any, inputs: int) -> None:
    try:
        inspect.signature(when).bind(*range(inputs))
    except (TypeError, ValueError):
        cause = f"when is a function of {counted(inputs, 'type')}, one for each input, not {when!r:.80}"
        raise CheckError(cause) from None


def _outcome(side: Diagram, inputs: list[Any], params: dict[str, Any]) -> Any:
    try:
        return side(*inputs, params=params or None)
    except (IndexError, ValueError) as error:
        return error


@dataclass(frozen=True)
class Match:
    """One place where a rule applies: `boxes` of `level`, inside the layers that `path` names."""

    rule: Rule
    boxes: tuple[int, ...]
    path: tuple[str, ...]
    _found: matching.Found = field(repr=False, compare=False)

    @property
    def level(self) -> Diagram:
        """The diagram, or the body of a layer in it, that holds the match."""
        return Diagram(self._found.graph)

    def apply(self) -> Diagram:
        """The whole diagram, rewritten at this place alone."""
        found = self._found
        return Diagram(found.rebuild(rewrite_at(found.graph, self.rule._production(), found.site)))

    def draw(self, path: Path | None = None, **options: Any) -> Any:
        """Its level with the matched boxes highlighted, and what that becomes."""
        from cospan.api.pictures import draw_equation

        after = Diagram(rewrite_at(self._found.graph, self.rule._production(), self._found.site))
        return draw_equation(
            self.level, after, path=path, highlights=[self.boxes], reasons=[self.rule.name], **options
        )

    def _repr_svg_(self) -> str:
        return str(self.draw().svg)


@dataclass(frozen=True, repr=False, eq=False)
class Counterexample:
    """Inputs on which the sides of a rule differ, and what each side gives or raises there."""

    rule: Rule
    inputs: tuple[Any, ...]
    left: Any
    right: Any

    def __repr__(self) -> str:
        rows = [
            *((f"input {k}", x) for k, x in enumerate(self.inputs)),
            ("left", self.left),
            ("right", self.right),
        ]
        lines = [f"  {name:9}" + f"{value!r}".replace("\n", "\n" + " " * 11) for name, value in rows]
        types = listed([type_of(x) for x in self.inputs])
        return "\n".join([f"rule {self.rule.name!r} does not hold on {types}", *lines])


def as_rules(given: Iterable[Any]) -> list[Rule]:
    """Rules, given one by one or in collections."""
    rules: list[Rule] = []
    for part in given:
        rules += part if isinstance(part, Iterable) and not isinstance(part, str) else [part]
    for rule in rules:
        if not isinstance(rule, Rule):
            raise CheckError(f"expected a cs.Rule(lhs, rhs), but got {rule!r:.80}")
    return rules


def _instances(rules: list[Rule], graph: Graph[Op]) -> list[Rule]:
    """What stands for these rules at any depth of a graph."""
    if all(type(rule) is Rule for rule in rules):
        return rules
    levels, seen = [see_through(graph)], set()
    for level in levels:
        for body in (body for op in distinct_ops(level) for body in op.graphs.values()):
            if id(body) not in seen:
                seen.add(id(body))
                levels.append(see_through(body))
    return list(dict.fromkeys(each for rule in rules for level in levels for each in rule._instances(level)))


def rewrite(diagram: Diagram, *rules: Rule | Iterable[Rule], max_steps: int | None = None) -> Diagram:
    """The diagram, rewritten until no rule matches. More than `max_steps` rewrites are an error."""
    chosen, graph = as_rules(rules), diagram.graph
    productions = [rule._production() for rule in chosen]
    conditional = any(rule._equation.is_conditional for rule in chosen)
    limit = None if max_steps is None else require_count(max_steps, "max_steps")

    def change(graph: Graph[Op], types: Types | None) -> Graph[Op]:
        used: set[Rule] = set()
        while not used.issuperset(instances := _instances(chosen, graph)):  # A rewrite may call for new ones.
            used, entering = set(instances), types or matching.entering_types(graph, conditional)
            graph = matching.rewrite(graph, [rule._production() for rule in instances], entering, limit)
        return graph

    result = change_all(graph, change, tuple(chosen), lambda op: any(op in p.lhs.labels for p in productions))
    return changed(diagram, result)
