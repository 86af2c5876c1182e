"""Wrapping an ordinary diagram so that it runs on shares, and the one way out of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import cospan.pipeline as pipeline
from cospan.api.diagram import Diagram, declared_types
from cospan.api.tracing import as_diagram
from cospan.check.check import has_deferred
from cospan.check.naming import name_layers
from cospan.check.parameters import flatten, loads
from cospan.dialects.dialect import Source
from cospan.dialects.fixed.formats import DEFAULT_FORMAT
from cospan.dialects.secure import SECURE, placing
from cospan.dialects.secure.calling import Protocol, argument_type, private_as_arrays
from cospan.dialects.secure.captured import Captured
from cospan.dialects.secure.plan import Plan
from cospan.frontend.wire import has_wires
from cospan.ir.op import make_op
from cospan.support.errors import CheckError
from cospan.types.fixed import Fixed
from cospan.types.placements import Placement, Replicated, as_placement
from cospan.types.tensors import Type

Params = Mapping[str, Any] | None


class Protected(Diagram):
    """A diagram that remembers its owner's parameters. They are no part of it, nor of a file or a pickle."""

    def __init__(self, diagram: Diagram, name: str | None, params: Params, captured: Captured) -> None:
        super().__init__(diagram.graph, name)
        self._params, self._captured = None if params is None else flatten(params), captured

    @property
    def params(self) -> dict[str, Any]:
        """What the owner brings to a run: the parameters, and the arrays that the model captured."""
        return self._captured.values(self.graph) | (self._params or {})

    def __call__(self, *args: Any, params: Params = None) -> Any:
        if has_wires(args):
            return super().__call__(*args, params=params)
        return super().__call__(*args, params=bound_params(self, params, waiting_types(self, args)))

    def check(self, *types: Any, params: Params = None) -> Any:
        return super().check(*types, params=bound_params(self, params, types))

    def compile(self, *types: Any, params: Params = None, **options: Any) -> Any:
        return super().compile(*types, params=bound_params(self, params, types), **options)

    def typed(self, *types: Any, results: Any = None) -> Diagram:
        return Protected(super().typed(*types, results=results), self.name, self._params, self._captured)

    def explore(self, *inputs: Any, params: Params = None, **options: Any) -> Any:
        return super().explore(
            *inputs, params=bound_params(self, params, waiting_types(self, inputs)), **options
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Protected, (Diagram(self.graph), self.name, None, self._captured)

    def __copy__(self) -> Diagram:
        return self

    def __deepcopy__(self, memo: dict[Any, Any]) -> Diagram:
        return Protected(super().__deepcopy__(memo), self.name, deepcopy(self._params, memo), self._captured)


def waiting_types(diagram: Diagram, args: Sequence[Any]) -> list[Type]:
    """The types of the arguments, if a function in the diagram waits for them."""
    if not has_deferred(diagram.graph) or len(args) != diagram.inputs:
        return []
    return [
        arg if isinstance(arg, Type) else argument_type(arg) for arg in private_as_arrays(diagram.graph, args)
    ]


def bound_params(diagram: Diagram, params: Params, types: Sequence[Any] = ()) -> Params:
    """The given parameters, or else those that `protect` was given, with the arrays that it hoisted."""
    if not isinstance(diagram, Protected):
        return params
    params = diagram._params if params is None else params
    captured = diagram._captured.values(diagram.graph, declared_types(diagram, types) if types else ())
    if not captured or (params is None and loads(name_layers(diagram.graph)).keys() - captured.keys()):
        return params
    return captured | flatten(params or {})


def checked_format(dtype: Any) -> Fixed:
    if not isinstance(dtype, Fixed):
        raise CheckError(f"dtype= needs fixed point, such as cs.fixed64(24, 16), not {dtype!r:.80}")
    return dtype


def reveal(to: Placement | str) -> Diagram:
    """The box that shows a value to a host, or to all three parties of a `Mirrored`."""
    target = as_placement(to)
    if target.is_shared:
        raise CheckError(f"reveal needs a Host or a Mirrored, not {target}, where nobody can read")
    return Diagram(placing.moves([make_op("reveal", to=str(target))]))


def protect(
    diagram: Any,
    *,
    inputs: Sequence[Placement | str],
    output: Placement | str | Sequence[Placement | str],
    on: Replicated,
    dtype: Fixed = DEFAULT_FORMAT,
    params: Params = None,
    owner: Placement | str | None = None,
    ranges: Mapping[int | str, tuple[float, float]] | None = None,
    check: bool = True,
) -> Diagram:
    """The diagram computed on shares, with its floats in the fixed-point `dtype`.

    `inputs` says who has each input, and `owner` who has the parameters and the arrays that it captured.
    Results are revealed to `output`, which is one placement, or one for each.
    A `Mirrored` is public, and what is on `on` stays in shares.

    A value that is out of range raises `OutOfRange`, unless `check` is off. `ranges` declares `(low, high)`
    for inputs by position and for parameters by a pattern of paths. What they prove needs no test on shares.
    """
    body = as_diagram(diagram, "protect")
    if not isinstance(on, Replicated):
        raise CheckError(f"on= needs three parties, as in cs.Replicated(a, b, c), not {on!r:.80}")
    sources, targets = _places("inputs", inputs, body.inputs), _places("output", output, body.outputs)
    if owner is None and (params or loads(body.graph)):
        raise CheckError("the diagram has parameters: say who has them, with owner=")
    captured, graph = Captured(), body.graph
    if owner is not None:
        graph = placing.owned_by(captured.hoisted(graph), as_placement(owner))
    declared = {} if ranges is None else ranges
    graph = placing.on_shares(graph, sources, targets, on, checked_format(dtype), declared, bool(check))
    return Protected(Diagram(graph), body.name, params, captured)


def _places(option: str, given: Any, count: int) -> list[Placement]:
    places = given if isinstance(given, list | tuple) else [given] * count
    if len(places) != count:
        raise CheckError(f"{option}= has {len(places)} placements, but the diagram needs {count}")
    return list(map(as_placement, places))


def plan_of(diagram: Diagram, types: Sequence[Type], params: Params) -> Plan:
    """With no `params`, parameters have the types that they declare."""
    return Plan(pipeline.lowered(Source(diagram.graph, types, params), dialects=[SECURE]))


def lower(diagram: Diagram, *types: Any, params: Params = None) -> Protocol[Diagram]:
    """The protocol of a placed diagram: its cost, each party's own diagram, and runs that can be watched."""
    placed = as_diagram(diagram, "lower")
    params = bound_params(placed, params, types)
    return Protocol(plan_of(placed, declared_types(placed, types) if types else (), params), Diagram, params)
