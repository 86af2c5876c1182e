"""Rules: equations between diagrams, where they match, and testing them on random inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from cospan.api.diagram import Diagram
from cospan.api.tracing import trace
from cospan.check.arguments import type_of
from cospan.check.naming import name_layers
from cospan.check.parameters import initial_values, loads
from cospan.frontend.tracing import parameter_names
from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production
from cospan.graph.rewriting import rewrite_at
from cospan.ir.objects import saturated, unsaturated
from cospan.ir.op import Op
from cospan.passes.rewriting import matching
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.equations import Equation, listed
from cospan.passes.rewriting.random_testing import STYLES, agree, random_arguments
from cospan.passes.rewriting.rules import RewriteRule, instances
from cospan.passes.rewriting.sketches import sketch
from cospan.passes.rewriting.theories import TheoryName, as_theory
from cospan.support.errors import CheckError, CospanError, counted
from cospan.support.settings import whole
from cospan.types.tensors import Type, as_type

if TYPE_CHECKING:
    from cospan.draw.drawing import EquationStyle, FilePath, Style
    from cospan.draw.picture import Picture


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


def draw_equation(
    *diagrams: Diagram,
    path: FilePath | None = None,
    types: Sequence[object] = (),
    reasons: Sequence[str] = (),
    highlights: Sequence[Collection[int]] = (),
    **options: Unpack[Style],
) -> Picture:
    """Diagrams side by side with `=` between them. It draws the claim, and does not test it.

    `types` are those of every diagram's inputs. `reasons` go over the signs, and `highlights` has, for each
    diagram, the indices of boxes to pick out, or `~index` for a wire.
    The options are those of `Diagram.draw`.
    """
    from cospan.draw import drawing

    for diagram in diagrams:
        if not isinstance(diagram, Diagram):
            raise CospanError(f"only a diagram can be drawn, not {diagram!r:.80}")
    graphs, terms = [each.graph for each in diagrams], [each._term for each in diagrams]
    return drawing.equation(graphs, path, types, reasons, highlights, terms, **options)


def draw_diff(
    before: Diagram,
    after: Diagram,
    path: FilePath | None = None,
    *,
    types: Sequence[object] = (),
    **options: Unpack[Style],
) -> Picture:
    """Two diagrams, with what was removed, added, changed or rewired picked out. Changed blocks are open.

    `types` are those of the inputs of both. The options are those of `Diagram.draw`.
    """
    from cospan.draw import drawing

    graphs = [require_diagram(each, "draw_diff").graph for each in (before, after)]
    return drawing.diff(graphs[0], graphs[1], path, types, **options)


class Rule(RewriteRule):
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
        equation = Equation(self.lhs.graph, self.rhs.graph, when, self._is_trusted)
        traced_from = getattr(self.lhs, "__wrapped__", None)
        self._sketch = sketch(*equation.opened, parameter_names(traced_from) if traced_from else ())
        super().__init__(equation, self._sketch if name is None else str(name))

    def reversed(self) -> Rule:
        """The same equation from right to left."""
        rule = Rule(self.rhs, self.lhs, self.when, name=f"{self.name}, backwards")
        rule._needs = self._needs
        return rule

    def matches(self, diagram: Diagram, *, theory: TheoryName | None = None) -> list[Match]:
        """Every embedding of the left side in the diagram, inside its layers and loops too."""
        graph = traced(require_diagram(diagram, "matches").graph)
        types = matching.entering_types(graph, self._equation.is_conditional)
        return [
            Match(rule, tuple(sorted(set(found.site.boxes))), found.path, found, production)
            for rule in instances([self], graph)
            for production in [rule._production(False, as_theory(theory))]
            for found in matching.find(graph, production, types)
        ]

    def verify(
        self, *types: Any, trials: int = 128, seed: int = 0, strict: bool = False
    ) -> Counterexample | None:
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
        for trial in range(whole("trials", trials)):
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

    def draw(self, path: FilePath | None = None, **options: Unpack[EquationStyle]) -> Picture:
        """The two sides, with an equals sign between them."""
        return draw_equation(self.lhs, self.rhs, path=path, **options)

    def _repr_svg_(self) -> str:
        return self.draw().svg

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
    _production: Production[Op] = field(repr=False, compare=False)

    @property
    def level(self) -> Diagram:
        """The diagram, or the body of a layer in it, that holds the match."""
        return Diagram(self._found.graph)

    def apply(self) -> Diagram:
        """The whole diagram, rewritten at this place alone."""
        return Diagram(self._found.rebuild(self._rewritten()))

    def _rewritten(self) -> Graph[Op]:
        graph, site = self._found.graph, self._found.site
        result = rewrite_at(saturated(graph), self._production, site)
        return unsaturated(result, self.rule._equation.has_labels or bool(graph.wire_labels))

    def draw(self, path: FilePath | None = None, **options: Unpack[EquationStyle]) -> Picture:
        """Its level with the matched boxes highlighted, and what that becomes."""
        after = Diagram(self._rewritten())
        return draw_equation(
            self.level, after, path=path, highlights=[self.boxes], reasons=[self.rule.name], **options
        )

    def _repr_svg_(self) -> str:
        return self.draw().svg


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
