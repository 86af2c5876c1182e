"""The optimiser on diagrams, and its report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack, overload

from cospan.analysis.cost import Cost, program_cost
from cospan.api.diagram import Diagram
from cospan.api.diagram import declared_types as given_types
from cospan.api.keywords import input_names
from cospan.api.rules import require_diagram
from cospan.check.check import check
from cospan.check.checked import Checked
from cospan.check.naming import contains, is_free
from cospan.frontend.replay import program_graph
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.ir.structure import BODIES
from cospan.library.stateful import is_modal
from cospan.passes.derivatives.nodes import emit_again, has_own_derivative
from cospan.passes.rewriting.nested import Types, declared_types
from cospan.passes.simplify.optimize import optimize_program, skipped_rules
from cospan.passes.simplify.regrouping import regroup
from cospan.passes.simplify.simplifier import is_plain
from cospan.passes.simplify.stats import RewriteStats, Saving
from cospan.passes.simplify.untyped import optimize_graph
from cospan.passes.training import may_train
from cospan.pipeline import opened
from cospan.support.tables import Table, Tabular
from cospan.types.fresh import limit_of
from cospan.types.patterns import is_generic
from cospan.types.tensors import leaf_types


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What each rule that fired saved. The costs `before` and `after` are None where types are not known."""

    rules: dict[str, Saving]
    before: Cost | None
    after: Cost | None

    def _table(self) -> Table:
        savings = self.rules.values()
        rows: list[tuple[Any, ...]] = [
            (name, s.fired, s.boxes, s.flops, s.bytes) for name, s in self.rules.items()
        ]
        total: tuple[Any, ...] = ("total", sum(s.fired for s in savings), sum(s.boxes for s in savings))
        header = ("rule", "fired", "boxes saved", "FLOPs saved", "bytes saved")
        if self.before is None or self.after is None:
            return Table(header[:3], [row[:3] for row in rows], total)
        return Table(
            header, rows, (*total, self.before.flops - self.after.flops, self.before.bytes - self.after.bytes)
        )


class _Options(TypedDict, total=False):
    params: Mapping[str, Any] | None
    reorder: bool
    fast_math: bool
    skip: Iterable[str]


@overload
def optimize(
    diagram: Diagram, *types: Any, report: Literal[False] = False, **options: Unpack[_Options]
) -> Diagram: ...
@overload
def optimize(
    diagram: Diagram, *types: Any, report: Literal[True], **options: Unpack[_Options]
) -> tuple[Diagram, Report]: ...
def optimize(
    diagram: Diagram,
    *types: Any,
    params: Mapping[str, Any] | None = None,
    reorder: bool = False,
    fast_math: bool = False,
    skip: Iterable[str] = (),
    report: bool = False,
) -> Diagram | tuple[Diagram, Report]:
    """An equal diagram that does less. With `report`, also a table of the rules that fired.

    Most rules need every rank and dtype, from `types` or from the diagram's own declarations. Every bit of
    every result is kept, unless `reorder` lets matrix products be regrouped, or `fast_math` allows that and
    the rules that hold only of real numbers. `skip` names rules to leave out.
    """
    graph, skipped = require_diagram(diagram, "optimize").graph, skipped_rules(skip)
    given = given_types(diagram, types) if types else ()
    graph = diagram.typed(*given).graph if given else graph
    stats = RewriteStats()
    result = optimize_graph(graph, skipped, stats)
    before = after = None
    if (program := _lowered(graph, given, params)) is not None:
        stats = RewriteStats()
        best = optimize_program(
            program, reorder=reorder, fast_math=fast_math, join_matrices=True, skip=skipped, stats=stats
        )
        # The user's own layers and definitions stay, unless opening them gains something.
        simple = program if result is graph else _lowered(result, given, params)
        if simple is None or _work(simple) != _work(best):
            result = program_graph(regroup(best), emit_again)
            result.wire_names.update(zip(result.inputs, input_names(graph)))
        if report:
            before, after = program_cost(program), program_cost(best)
    optimized = diagram._changed(result)
    return (optimized, Report(stats.savings(program is not None), before, after)) if report else optimized


def _lowered(graph: Graph[Op], types: Types, params: Mapping[str, Any] | None) -> Program | None:
    """Its program, if it is a function on ordinary tensors whose ranks and dtypes are all declared."""
    if not graph.is_function or contains(graph, is_free):
        return None
    if any(map(is_generic, declared_types(graph))):
        return None
    checked = check(graph, types, params)
    if any(limit_of(dim) is None for dim in checked.signature.fresh):  # Nothing could pad such a result.
        return None
    is_stateful = may_train(checked.graph)
    if is_stateful and contains(checked.graph, _hides_training):
        return None
    if any(is_generic(load["type"]) for load in checked.params.values()) or not _is_plain(checked):
        return None
    return opened(
        checked, keeps=lambda op: has_own_derivative(op) or (is_stateful and is_modal(op)), nested=True
    )


def _hides_training(op: Op) -> bool:
    """Once such a box is opened, as a derivative is, the dropouts in it can no longer be told to train."""
    return op.kind not in BODIES and any(map(may_train, op.graphs.values()))


def _is_plain(checked: Checked) -> bool:
    return all(is_plain(leaf) for type in checked.all_types() for leaf in leaf_types(type))


def _work(program: Program) -> tuple[Any, ...]:
    cost = program_cost(program)
    kinds = sorted(node.op.kind for node in program.steps if node.inputs)
    return cost.flops, cost.bytes, kinds, set(program.signature.conditions)
