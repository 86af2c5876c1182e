"""Forward mode: each value of a program travels with its tangent."""

from collections.abc import Sequence

from cospan.frontend import control
from cospan.frontend.tracer import current, inline
from cospan.frontend.wire import Wire, emit_many
from cospan.graph.hypergraph import Graph
from cospan.ir.dce import live_steps
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.structure import call_op
from cospan.ir.traits import Trait
from cospan.library.basics import cast, dtype_of
from cospan.passes.derivatives.activity import active_in_body, flags_of, loop_activity
from cospan.passes.derivatives.custom import apply_rule
from cospan.passes.derivatives.halves import pruned
from cospan.passes.derivatives.nodes import (
    definition_context,
    emit_again,
    graph_of,
    is_transparent,
    primitive_context,
    pushed_by_rule,
    rule_of,
    sources_of,
    stamp,
    tensor_ports,
    types_of,
)
from cospan.passes.derivatives.rules import Flags, Tangents, chosen, conformed, filled, spread
from cospan.support.caches import memoized

Pushed = tuple[Sequence[Wire], Tangents]


def push(program: Program, inputs: Sequence[Wire], seeds: dict[int, Wire], active: set[int]) -> Pushed:
    """The outputs and their tangents. `seeds` are the tangents of some inputs or loads, by wire."""
    values, makers = dict(zip(program.inputs, inputs)), sources_of(program)
    tangents: dict[int, Wire | None] = {wire: seed for wire, seed in seeds.items() if wire in active}
    for node in live_steps(program):
        args, given = [values[wire] for wire in node.inputs], [tangents.get(wire) for wire in node.inputs]
        if active.isdisjoint(node.outputs) or all(d is None for d in given):
            values.update(zip(node.outputs, emit_again(node, args)))
            continue
        since, varied = len(current().steps), tuple([d is not None for d in given])
        if node.bodies:
            rule = _WITH_BODIES.get(node.op.kind, _definition)
            results, pushed = rule(node, args, given, varied, flags_of(node.outputs, active))
        else:
            results = emit_again(node, args)
            ctx = primitive_context(node, args, results[0], varied, makers)
            pushed = pushed_by_rule(node, ctx, results, given)
        values.update(zip(node.outputs, results))
        for wire, d, type in zip(node.outputs, pushed, node.types):
            tangents[wire] = None if d is None or wire not in active else conformed(d, type)
        stamp(since, node)
    return [values[wire] for wire in program.outputs], [tangents.get(wire) for wire in program.outputs]


@memoized
def _tangent_graph(program: Program, inputs: Flags, outputs: Flags) -> Graph[Op]:
    """From the inputs and the chosen ones' tangents, to the outputs and the chosen ones' tangents."""

    def both(*wires: Wire) -> list[Wire]:
        count = len(program.inputs)
        seeds = dict(zip(chosen(program.inputs, inputs), wires[count:]))
        results, tangents = push(program, wires[:count], seeds, active_in_body(program, inputs, outputs))
        return [*results, *filled(tangents, types_of(program, program.outputs), outputs)]

    types = types_of(program, program.inputs)
    return pruned(both, [*types, *chosen(types, inputs)])


def _apart(results: Sequence[Wire], outputs: Flags) -> Pushed:
    return results[: len(outputs)], spread(results[len(outputs) :], outputs)


def _definition(node: Node, args: Sequence[Wire], given: Tangents, inputs: Flags, outputs: Flags) -> Pushed:
    if is_transparent(node):
        op = call_op(_tangent_graph(node.bodies[0], inputs, outputs), name=f"jvp_{node.op.name}")
        return _apart(current().add(op, [*args, *filled(given, [x.type for x in args], inputs)]), outputs)
    results = emit_again(node, args)
    if node.op.has(Trait.CUSTOM_RULE):
        return results, apply_rule(node, "custom_jvp", [*args, *results], given, outputs)
    ctx = definition_context(node, args, results[0], inputs)
    tangents = [None if d is None else cast(d, dtype_of(ctx.y)) for d in spread(given, tensor_ports(node))]
    return results, [rule_of(node).push(ctx, tangents)]


def _cond(node: Node, args: Sequence[Wire], given: Tangents, inputs: Flags, outputs: Flags) -> Pushed:
    yes, no = (_tangent_graph(body, inputs[1:], outputs) for body in node.bodies)
    operands = [*args[1:], *filled(given, [x.type for x in args], inputs)]
    return _apart(control.cond(args[0], lambda: inline(yes, operands), lambda: inline(no, operands)), outputs)


def _with_size(node: Node, args: Sequence[Wire], given: Tangents, inputs: Flags, outputs: Flags) -> Pushed:
    graph = _tangent_graph(node.bodies[0], inputs[1:], outputs)
    operands = [*args, *filled(given, [x.type for x in args], inputs)]
    return _apart(emit_many("with_size", *operands, **node.op.attrs | {"body": graph}), outputs)


def _scan(node: Node, args: Sequence[Wire], given: Tangents, inputs: Flags, outputs: Flags) -> Pushed:
    carries = node.op["carries"]
    stop = carries + node.op["sequences"]
    inputs, outputs = loop_activity(node, inputs, outputs)
    graph, count = _tangent_graph(node.bodies[0], inputs, outputs), len(outputs)
    tangents = filled(given, [x.type for x in args], inputs)
    first, second = sum(inputs[:carries]), sum(inputs[:stop])

    def step(carry: list[list[Wire]], rows: list[list[Wire]]) -> tuple[list[list[Wire]], list[list[Wire]]]:
        results = inline(graph, [*carry[0], *rows[0], *args[stop:], *carry[1], *rows[1], *tangents[second:]])
        return [results[:carries], results[count : count + first]], [
            results[carries:count],
            results[count + first :],
        ]

    init, sequences = [args[:carries], tangents[:first]], [args[carries:stop], tangents[first:second]]
    last, stacks = control.scan(step, init, sequences, node.op["reverse"])
    return _apart([*last[0], *stacks[0], *last[1], *stacks[1]], outputs)


def _while_loop(node: Node, args: Sequence[Wire], given: Tangents, inputs: Flags, outputs: Flags) -> Pushed:
    carries = node.op["carries"]
    inputs, outputs = loop_activity(node, inputs, outputs)
    test, body = graph_of(node.bodies[0]), _tangent_graph(node.bodies[1], inputs, outputs)
    tangents, first = filled(given, [x.type for x in args], inputs), sum(outputs)
    results = control.while_loop(
        lambda carry: inline(test, [*carry[:carries], *args[carries:]]),
        lambda carry: inline(body, [*carry[:carries], *args[carries:], *carry[carries:], *tangents[first:]]),
        [*args[:carries], *tangents[:first]],
    )
    return _apart(results, outputs)


_WITH_BODIES = {"cond": _cond, "scan": _scan, "while_loop": _while_loop, "with_size": _with_size}
