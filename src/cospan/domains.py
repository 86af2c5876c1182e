"""Other meanings of a diagram: its cost, its formulas, the ranges of its values, and users' own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from cospan import CheckError, CospanError, Diagram, TensorType, ops
from cospan.analysis.cost import Cost, program_cost
from cospan.analysis.intervals.arithmetic import Interval
from cospan.analysis.intervals.domain import as_interval, program_ranges
from cospan.api.diagram import Params, declared_types
from cospan.api.rules import require_diagram
from cospan.check.arguments import leaves_of_values
from cospan.check.check import check
from cospan.check.lower import Keep, assemble
from cospan.check.parameters import flatten
from cospan.ir.dce import without_dead_code
from cospan.ir.evaluate import evaluate
from cospan.ir.op import Primitive
from cospan.ir.program import Node, Program
from cospan.ir.structure import is_scope
from cospan.passes.decompose import Supports, decompose
from cospan.pipeline import opened
from cospan.support.tables import Table, Tabular
from cospan.types.results import Result
from cospan.types.tensors import leaf_names

if TYPE_CHECKING:
    import sympy

__all__ = [
    "PRIMITIVES",
    "Cost",
    "Domain",
    "Interval",
    "Node",
    "Ranges",
    "cost",
    "formulas",
    "intervals",
    "run",
]

V = TypeVar("V")

PRIMITIVES = (*ops.PRIMITIVES, "multiply_high")
"""What a domain may meet. The list is closed: any later primitive comes with a decomposition into these."""


class Domain:
    """A meaning for diagrams. Give it a method for each primitive, as in `def add(self, node, a, b)`.

    A method gets the `Node` and the values on its inputs, and returns the value on its output, or a tuple
    for a node with several. A primitive with no method is replaced by its decomposition, which those outside
    `PRIMITIVES` may have. Any other goes to `otherwise`.
    """

    def apply(self, node: Node, args: Sequence[Any]) -> Sequence[Any]:
        """The values on a node's outputs. This method alone is all that `run` asks of an object."""
        method = _method(self, node) or self.otherwise
        results: Any = method(node, *args)
        return [results] if len(node.outputs) == 1 else results

    def otherwise(self, node: Node, *args: Any) -> object:
        raise CospanError(f"the domain {type(self).__name__} has no rule for {node.op.name}", node.origin)

    def body(self, program: Program, *args: Any) -> list[Any]:
        """The values that one of `node.bodies`, a branch or the step of a loop, gives in this domain."""
        return _evaluate(program, self, args)

    @staticmethod
    def numpy(node: Node, *arrays: Any) -> Result:
        """What the node computes on arrays. It needs types with fixed sizes."""
        operation = node.op.operation
        if not isinstance(operation, Primitive) or operation.impl is None:
            raise CospanError(f"{node.op.name} is not a function of arrays alone", node.origin)
        return cast(Result, operation.impl(**node.op.attrs)(*map(np.asarray, arrays)))


def _method(domain: object, node: Node) -> Callable[..., object] | None:
    name = node.op.operation.title
    is_taken = name in vars(Domain) or (node.op.operation.is_users and name in PRIMITIVES)
    return None if is_taken else getattr(domain, name, None)


class _Counted:
    """Holds a user's domain to one value for each output."""

    def __init__(self, domain: Any) -> None:
        self.domain = domain

    def apply(self, node: Node, args: Sequence[Any], /) -> Sequence[Any]:
        results = self.domain.apply(node, args)
        if not isinstance(results, list | tuple) or len(results) != len(node.outputs):
            cause = (
                f"{node.op.name} has {len(node.outputs)} outputs, so {type(self.domain).__name__} must give"
            )
            raise CospanError(f"{cause} a sequence of as many values, not {results!r:.80}", node.origin)
        return results


def _evaluate(program: Program, domain: Any, inputs: Sequence[Any]) -> list[Any]:
    if len(inputs) != len(program.inputs):
        raise CheckError(f"this body takes {len(program.inputs)} values, but gets {len(inputs)}")
    return evaluate(without_dead_code(program), _Counted(domain), inputs)


def _is_listed(node: Node) -> bool:
    return node.op.kind in PRIMITIVES


def _program(
    diagram: Diagram,
    types: Sequence[Any],
    params: Params,
    supports: Supports = _is_listed,
    keeps: Keep | None = None,
) -> Program:
    graph = require_diagram(diagram, "a domain").graph
    program = opened(check(graph, declared_types(diagram, types) if types else (), params), keeps)
    return without_dead_code(decompose(program, supports, keeps))


def _results(program: Program, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    values = [assemble(type, remaining) for type in program.signature.outputs]
    return values[0] if len(values) == 1 else tuple(values)


def run(diagram: Diagram, domain: Any, *values: V, types: Sequence[Any] = (), params: Params = None) -> V:
    """Evaluates the diagram's primitives in a domain, from a value for each input.

    `types` are those of the inputs, unless the diagram declares them. `params` only tells the types of
    parameters: their values are the domain's to give, in its method `load`.
    """
    if isinstance(domain, type) or not callable(getattr(domain, "apply", None)):
        raise CheckError(f"a domain is an object with a method apply(node, args), not {domain!r:.80}")
    types = types if isinstance(types, list | tuple) else [types]
    program = _program(diagram, types, params, lambda node: _is_listed(node) or bool(_method(domain, node)))
    leaves = list(leaves_of_values(program.signature.inputs, values))
    return cast(V, _results(program, _evaluate(program, domain, leaves)))


def cost(diagram: Diagram, *types: Any, params: Params = None) -> Cost:
    """The parameters, FLOPs and bytes of one run, as polynomials in the dims."""
    return program_cost(_program(diagram, types, params, lambda node: True))


def formulas(
    diagram: Diagram, *types: Any, names: Sequence[str] | None = None, params: Params = None
) -> sympy.Basic:
    """The output as a SymPy formula in index notation, or a tuple of them. A notebook shows it as LaTeX.

    Inputs have `names`, or else those of the traced function's arguments.
    """
    from cospan.analysis.formulas.domain import program_formulas

    program = _program(diagram, types, params, keeps=lambda op: op.kind == "norm_scale")
    given = _input_names(diagram) if names is None else list(map(str, names))
    inputs = program.signature.inputs
    if len(given) != len(inputs) or len(set(given)) != len(given):
        raise CheckError(f"names= takes {len(inputs)} different names, not {names!r:.80}")
    leaves = [leaf for name, type in zip(given, inputs) for leaf in leaf_names(name, type)]
    return _results(program, program_formulas(program, leaves))


def _input_names(diagram: Diagram) -> list[str]:
    graph = diagram.graph
    while len(graph.boxes) == 1 and is_scope(graph.labels[0]) and graph.boxes[0].inputs == graph.inputs:
        graph = graph.labels[0]["body"]
    names = [graph.wire_names.get(wire, "") for wire in graph.inputs]
    if all(names) and len(set(names)) == len(names):
        return names
    return ["x"] if len(names) == 1 else [f"x_{position}" for position in range(len(names))]


@dataclass(frozen=True)
class WireRange:
    """What one wire can hold. It is named after the primitive that writes it, and the boxes around that."""

    name: str
    type: TensorType
    interval: Interval


@dataclass(frozen=True, repr=False)
class Ranges(Tabular):
    """An interval for each output tensor, and for each wire on the way."""

    outputs: tuple[Interval, ...]
    wires: tuple[WireRange, ...]

    @property
    def overflows(self) -> tuple[WireRange, ...]:
        """The integer wires that may wrap around."""
        return tuple(wire for wire in self.wires if wire.interval.overflows)

    def _table(self) -> Table:
        rows = [
            (w.name, w.type, f"{w.interval}{' (may wrap)' * w.interval.overflows}", w.interval.bits)
            for w in self.wires
        ]
        return Table(("wire", "type", "range", "bits"), rows, labels=3)


def intervals(
    diagram: Diagram, *types: Any, inputs: Sequence[Any] | None = None, params: Params = None
) -> Ranges:
    """Bounds on every wire that hold on every back end, and the bits that its integer part needs.

    Each of `inputs` is a pair `(low, high)`, an `Interval`, an array whose range is meant, or None for any
    value. `params` has the same by path, where an array is the parameter itself; one left out is any value.
    """
    given = flatten({} if params is None else params)
    arrays = {path: value for path, value in given.items() if isinstance(value, np.ndarray)}
    declared = require_diagram(diagram, "a domain").check(*types).params if arrays else {}
    program = _program(diagram, types, {**declared, **arrays} if arrays else None)
    loads = {node.op["path"]: node.types[0] for node in program.steps if node.op.kind == "load"}
    values = [None] * diagram.inputs if inputs is None else inputs
    if not isinstance(values, list | tuple):
        raise CheckError(f"inputs= takes a list with a range for each input, not {inputs!r:.80}")
    leaves = zip(leaves_of_values(program.signature.inputs, values), program.inputs)
    ranges = program_ranges(
        program,
        [as_interval(value, program.types[wire].dtype) for value, wire in leaves],
        {
            path: arrays[path] if path in arrays else as_interval(given.get(path), type.dtype)
            for path, type in loads.items()
        },
    )
    named = [(f"input {position}", wire) for position, wire in enumerate(program.inputs)]
    for node in program.steps:
        if node.op.kind != "constant":
            name = node.op.name if node.op.kind == "load" else " / ".join((*node.path, node.op.name))
            named += [(name, wire) for wire in node.outputs]
    wires = tuple(WireRange(name, program.types[wire], ranges[wire]) for name, wire in named)
    return Ranges(tuple(ranges[wire] for wire in program.outputs), wires)
