"""Turning the parameters of a graph into one more input: a record by path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cospan.check.check import check
from cospan.check.checked import Checked, Typing, conversions, input_types
from cospan.check.parameters import flatten
from cospan.check.statistics import running_statistics
from cospan.frontend.definitions import require
from cospan.frontend.tracer import current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.types.tensors import RecordType, TensorType, Type, named_parts

_WIDENED = BODIES | {"checkpoint": ("body",)}
"""The boxes that stay, with more inputs. Any other that has parameters is opened."""


class _Opener:
    """Writes a checked graph again, with each definition taking its parameters as its last inputs."""

    def __init__(self) -> None:
        self.bodies: dict[tuple[Checked, tuple[str, ...]], Graph[Op]] = {}

    def inline(self, checked: Checked, inputs: Sequence[Wire], param: Callable[[str], Wire]) -> list[Wire]:
        graph = checked.graph
        values = dict(zip(graph.inputs, inputs))
        for index in graph.order:
            box, typing = graph.boxes[index], checked.typings[index]
            args = [values[wire] for wire in box.inputs]
            if typing.params and box.label.kind == "call":
                args = list(map(_as_declared, args, typing.inner[0].inputs))
            if not typing.params:
                results = current().add(
                    typing.op if box.label.kind == "load" else box.label, args, box.origin
                )
            elif box.label.kind == "load":
                results = [param(box.label["path"])]
            elif box.label.kind in _WIDENED:
                own = {condition for body in typing.inner for condition in body.conditions}
                for condition in typing.conditions:
                    if condition not in own:
                        require(condition)
                results = current().add(self.widened(typing), [*args, *map(param, typing.params)], box.origin)
            else:
                results = self.inline(typing.inner[0], args, param)
            values.update(zip(box.outputs, results))
        return [values[wire] for wire in graph.outputs]

    def widened(self, typing: Typing) -> Op:
        op = typing.op
        params = {path: load["type"] for body in typing.inner for path, load in body.params.items()}
        attrs: dict[str, Any] = {
            n: self.body(body, params) for n, body in zip(_WIDENED[op.kind], typing.inner)
        }
        if op.kind == "call":
            # The body was checked in the dims of the diagram around it, so it declares none of its own.
            attrs |= {"prefix": None, "results": None, "declared": None}
        return Op(op.operation, op.inputs + len(params), op.outputs, op.attrs | attrs)

    def body(self, checked: Checked, params: dict[str, Type]) -> Graph[Op]:
        def traced(*wires: Wire) -> list[Wire]:
            count = len(checked.inputs)
            return self.inline(checked, wires[:count], dict(zip(params, wires[count:])).__getitem__)

        if (key := (checked, tuple(params))) not in self.bodies:
            self.bodies[key] = trace_graph(traced, [*checked.inputs, *params.values()], definition=True)
        return self.bodies[key]


def _as_declared(wire: Wire, type: Type) -> Wire:
    """Does with boxes the conversions that a declared type did."""
    if not isinstance(type, TensorType) or not isinstance(wire.type, TensorType):
        return wire
    for op in conversions(wire.type, type)[1]:
        (wire,) = current().add(op, [wire])
    return wire


def _as_wires(wire: Wire) -> Any:
    return (
        {name: _as_wires(part) for name, part in wire.items()} if isinstance(wire.type, RecordType) else wire
    )


def _expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    record, *inputs = types
    if isinstance(record, TensorType) and record.is_generic:
        raise NeedsRank("its parameters", (record, RecordType(check(op["opened"], inputs).signature.params)))
    if not isinstance(record, RecordType):
        raise Mismatch(f"needs a dict of parameters as its first input, but gets {record}")
    try:
        checked = check(op["opened"], inputs, {path[1:]: part for path, part in named_parts(record)})
    except Mismatch as error:
        error.port = None if error.port is None else error.port + 1
        raise
    for given, narrowed in zip(input_types(op["opened"], inputs), checked.inputs):
        if given != narrowed:
            raise NeedsRank(pair=(given, narrowed))

    def opened(params: Wire, *wires: Wire) -> list[Wire]:
        values, statistics = flatten(_as_wires(params)), running_statistics(checked)

        def param(path: str) -> Wire:
            value = values[name := path.removeprefix("/")]
            value = emit("stop_gradient", value, statistic=True) if name in statistics else value
            return _as_declared(value, checked.params[path]["type"])

        return _Opener().inline(checked, wires, param)

    return trace_graph(opened, types, definition=True)


OPEN_PARAMS = declare(
    Macro(
        "open_params", defaults={"opened": REQUIRED}, traits=Trait.OWN_PARAMS | Trait.PLUMBING, expand=_expand
    )
)
