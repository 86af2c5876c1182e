"""The optimiser's equations as rules that users can list, draw, test and prove with."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any

from cospan.api.rules import Rule
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.patterns import Tree
from cospan.passes.rewriting.nested import Types, survey
from cospan.passes.simplify.laws import EXACT, FAST_MATH, Law, listed
from cospan.passes.simplify.optimize import RULE_NAMES
from cospan.passes.simplify.patterns import attribute_type, input_names, tree_of
from cospan.support.errors import CospanError, suggestion
from cospan.support.tables import Table, Tabular
from cospan.types.dims import Dim
from cospan.types.tensors import DType, TensorType, Type, f32, f64, i8, i32


class _TrustedRule(Rule):
    _is_trusted = True


class _LawRule(_TrustedRule):
    """A rule of the optimiser. An input that is a shape or a dtype also matches that attribute of a box."""

    def __init__(self, law: Law) -> None:
        self._law, self._names = law, input_names(law)
        super().__init__(law.lhs, law.rhs, law.when)
        self.name, self._left = f"{law.name}: {self._sketch}", tree_of(self.lhs.graph, self._names)
        self._attributes = dict(_attribute_inputs(self._left))
        self._made: dict[tuple[Any, ...], Rule] = {}

    def _sample_types(self) -> list[Types]:
        if not self._attributes and not self._law.constants:
            return super()._sample_types()
        n = Dim("n")
        choices: dict[str | None, list[Type]] = {
            "shape": list(map(attribute_type, ((n, 2), (2 * n,), (3, n, 2)))),
            "dtype": list(map(attribute_type, (f32, f64, i8, i32))),
            None: [TensorType(dtype, shape) for dtype in (f32, i8) for shape in ((n, 2), ())],
        }
        return [
            types
            for types in product(*(choices[self._attributes.get(name)] for name in self._names))
            if self._equation.holds_at(types) and not survey(self.lhs.graph, types).failures
        ]

    def _instances(self, graph: Graph[Op]) -> Sequence[Any]:
        if not self._attributes or all(op.kind != self._left.kind for op in graph.labels):
            return [self]
        makers = {wire: box for box in graph.boxes for wire in box.outputs}
        found = dict.fromkeys(self._attributes_at(box, makers) for box in graph.boxes)
        return [self, *(self._instance(values) for values in found if values)]

    def _attributes_at(self, last: Step[Op], makers: dict[int, Step[Op]]) -> tuple[Any, ...]:
        """Those of the chain of boxes that ends here, if it is the left side and has none on a wire."""
        box: Step[Op] | None = last
        tree, values = self._left, {}
        while tree.kind != "input":
            if box is None or box.label.kind != tree.kind or len(box.inputs) != 1:
                return ()
            values.update({name: box.label[attribute] for attribute, name in tree.attrs})
            tree, box = tree.operands[0], makers.get(box.inputs[0])
        is_known = all(isinstance(value, DType | tuple) for value in values.values())
        return tuple(values[name] for name in self._names[1:]) if is_known else ()

    def _instance(self, values: tuple[Any, ...]) -> Rule:
        """The law at these shapes or dtypes. Its one other input is the first."""
        if values not in self._made:
            law, when, types = self._law, self._law.when, tuple(map(attribute_type, values))
            self._made[values] = _TrustedRule(
                lambda x: law.lhs(x, *values),
                lambda x: law.rhs(x, *values),
                None if when is None else lambda x: when(x, *types),
                name=self.name,
            )
        return self._made[values]


def _attribute_inputs(tree: Tree) -> Iterator[tuple[str, str]]:
    yield from ((name, attribute) for attribute, name in tree.attrs)
    for part in tree.operands:
        yield from _attribute_inputs(part)


class _Laws(Tabular, tuple[_LawRule, ...]):
    """Rules that show as a table."""

    def _table(self) -> Table:
        conditions = ("" if rule.when is None else rule.when.__name__.replace("_", " ") for rule in self)
        rows = [(rule._law.name, rule._sketch, condition) for rule, condition in zip(self, conditions)]
        return Table(("law", "equation", "when"), rows, labels=3)


_rule = cache(_LawRule)


def laws(*names: str, fast_math: bool = False) -> tuple[Rule, ...]:
    """The optimiser's equations as rules: those of these names, or all that keep every bit of a result.

    `fast_math` adds those that hold only of real numbers.

    >>> import cospan as cs
    >>> cs.laws("square by multiplying")[0]
    Rule(square by multiplying: x ** 2 = x * x)
    """
    known = [law.name for law in listed(EXACT, FAST_MATH)]
    for name in names:
        if name not in known:
            cause = f"the optimiser has no law {name!r:.80}{suggestion(str(name), known)}"
            raise CospanError(f"{name!r} is not a single equation" if name in RULE_NAMES else cause)
    table = listed(EXACT, FAST_MATH) if fast_math or names else listed(EXACT)
    return _Laws(_rule(law) for law in table if not names or law.name in names)
