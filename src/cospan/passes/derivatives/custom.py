"""The boxes that carry a user's own derivative, as a graph beside their body."""

from collections.abc import Sequence
from typing import Any

from cospan.check.check import check_body, has_deferred
from cospan.check.lower import lower
from cospan.check.parameters import loads
from cospan.frontend.replay import assemble
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit_many
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, refusal
from cospan.library.basics import broadcast_shape, shape_of
from cospan.passes.derivatives.linearity import Degree, degrees, is_linear
from cospan.passes.derivatives.rules import Flags, Tangents, chosen, conformed, filled, is_real, spread, zeros
from cospan.support.caches import memoized
from cospan.types.patterns import is_generic
from cospan.types.tensors import RecordType, TensorType, Type, leaf_types

CUSTOM = ("custom_vjp", "custom_jvp")
_REFUSED = {
    "custom_vjp": ("cotangents", "forward", "cs.grad or cs.vjp"),
    "custom_jvp": ("tangents", "reverse", "cs.jvp"),
}


def rule_wires(kind: str, inputs: int, outputs: int) -> tuple[int, int]:
    """How many wires the rule of a function takes and gives."""
    return (inputs + 2 * outputs, inputs) if kind == "custom_vjp" else (2 * inputs + outputs, outputs)


def _sides(kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
    """The types that a rule takes, and those that it must give."""
    arriving, leaving = (outputs, inputs) if kind == "custom_vjp" else (inputs, outputs)
    return [*inputs, *outputs, *arriving], leaving


def _expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    body, rule = op["body"], op["rule"]
    if len(body.inputs) != len(types) or (len(rule.inputs), len(rule.outputs)) != rule_wires(
        op.kind, len(types), op.outputs
    ):
        raise Mismatch("has a body and a rule whose wires do not fit together", None)
    if has_deferred(body) or has_deferred(rule):
        traced = check_body(body, types)
        if any(map(is_generic, (*types, *traced.outputs))):
            raise NeedsRank()
        body, rule = traced.graph, check_body(rule, _sides(op.kind, types, traced.outputs)[0]).graph
    for path in (*loads(body), *loads(rule)):
        raise Mismatch(f"has no rule for the parameter {path!r}: make it an input, with .open_params()", None)
    return body  # type: ignore[no-any-return]


for _kind in CUSTOM:
    declare(
        Macro(
            _kind,
            None,
            lambda attrs: len(attrs["body"].outputs),
            {"body": REQUIRED, "rule": REQUIRED},
            Trait.CUSTOM_RULE,
            expand=_expand,
        )
    )


def _as_leaves(result: Wire, type: Type) -> list[Wire]:
    """What a rule gave for one value, as that value's tensors. A plain 0 does for a whole record."""
    if isinstance(type, RecordType):
        if isinstance(result.type, RecordType) and result.keys() != list(type.fields):
            raise Mismatch(f"has a rule that gives {result.type} as the derivative of {type}", None)
        parts = result.values() if isinstance(result.type, RecordType) else [result] * len(type.fields)
        return [leaf for pair in zip(parts, type.fields.values()) for leaf in _as_leaves(*pair)]
    return [_as_tensor(result, leaf) for leaf in leaf_types(type)]


def _as_tensor(result: Wire, type: TensorType) -> Wire:
    if not is_real(type):
        return zeros(type)
    try:
        broadcast_shape(shape_of(result), type.shape)
    except Mismatch:
        raise Mismatch(f"has a rule that gives {result.type} as the derivative of {type}", None) from None
    return conformed(result, type)


def rule_graph(node: Node) -> Graph[Op]:
    """The rule of a node, with tensors alone on its boundary, each of exactly its proper type."""
    return _rule_on_tensors(node.bodies[0], node.op)


@memoized
def _rule_on_tensors(body: Program, op: Op) -> Graph[Op]:
    takes, gives = _sides(op.kind, body.written.inputs, body.written.outputs)

    def on_tensors(*leaves: Wire) -> list[Wire]:
        remaining = iter(leaves)
        results = inline(op["rule"], [assemble(type, remaining) for type in takes])
        return [leaf for pair in zip(results, gives) for leaf in _as_leaves(*pair)]

    return trace_graph(on_tensors, [leaf for type in takes for leaf in leaf_types(type)], definition=True)


def _require_linear(node: Node, values: int, given: Tangents, wanted: Flags) -> None:
    """Only a linear rule has a transpose. Its first inputs are `values`, and the rest are derivatives."""
    body = node.bodies[0].written
    takes, _ = _sides(node.op.kind, body.inputs, body.outputs)
    checked = check_body(rule_graph(node), [leaf for type in takes for leaf in leaf_types(type)])
    program = lower(checked, keep=lambda op: op.kind == "stop_gradient", nested=True)
    inputs = [*[Degree.CONSTANT] * values, *(Degree.LINEAR if flag else Degree.ZERO for flag in wanted)]
    if any(d is not None and not is_linear(degree) for d, degree in zip(given, degrees(program, inputs))):
        what, mode, other = _REFUSED[node.op.kind]
        cause = f"cannot use a {node.op.kind} rule in {mode} mode unless it is linear in its {what}"
        raise refusal(f"{cause}: use {other}, or write the rule for this mode", node.origin)


def apply_rule(
    node: Node, kind: str, values: Sequence[Wire], given: Tangents, wanted: Flags
) -> list[Wire | None]:
    """Takes derivatives through a node: backwards for the kind `custom_vjp`, and else forwards.

    `values` are its inputs and outputs. A rule that was written for the other direction is transposed.
    """
    inputs = [wire.type for wire in values[: len(node.inputs)]]
    arriving, leaving = (node.types, inputs) if kind == "custom_vjp" else (inputs, node.types)
    derivatives = filled(given, arriving, (True,) * len(arriving))
    if kind == node.op.kind:
        return spread(chosen(inline(rule_graph(node), [*values, *derivatives]), wanted), wanted)
    _require_linear(node, len(values), given, wanted)
    wrt = tuple(chosen(range(len(values), len(values) + len(leaving)), wanted))
    results = emit_many("vjp", *values, *map(zeros, leaving), *derivatives, body=rule_graph(node), wrt=wrt)
    return spread(results[len(arriving) :], wanted)
