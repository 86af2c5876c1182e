"""cospan's derivative of one node, for a framework's autograd to follow in place of its own.

Autograd multiplies the zero that it sends to a branch not taken by any slope there, and an infinite one
makes NaN. Our rules do not, and they settle corners, ties and `custom_vjp` as `cs.grad` does.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cospan.backends.array_api.layers import LAYERS
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.passes.derivatives.activity import active_in_body
from cospan.passes.derivatives.custom import CUSTOM
from cospan.passes.derivatives.elementwise import POINTWISE
from cospan.passes.derivatives.forward import push
from cospan.passes.derivatives.nodes import has_rule, sources_of
from cospan.passes.derivatives.reverse import Tape
from cospan.passes.derivatives.rules import RULES, Flags, chosen, filled, is_real, spread

_WITHOUT_SLOPES = frozenset(("add", "subtract", "negative", "where", "cast", "bitcast"))
_WITH_SLOPES = frozenset(("max", "min", "prod", "cumprod", "floor_divide", *CUSTOM))


def stays_closed(op: Op) -> bool:
    """Whether a definition is to reach the domain as one node."""
    return op.kind in RULES or op.kind in (*LAYERS, *CUSTOM, "stop_gradient")


def ruled_nodes(program: Program) -> dict[Node, Program]:
    """The nodes that need our rules, each with a program of it alone. Equal nodes share one."""
    constants = {wire: op for wire, op in sources_of(program).items() if op.kind == "constant"}
    found: dict[Node, Program] = {}
    shared: dict[object, Program] = {}
    for node in program.steps:
        known = tuple(map(constants.get, node.inputs))
        if any(map(is_real, node.types)) and _has_slopes(node, known):
            key = node.op, node.bodies, tuple(map(id, known)), *(program.types[wire] for wire in node.inputs)
            found[node] = shared.setdefault(key, _alone(program, node, known))
    return found


def _has_slopes(node: Node, constants: Sequence[Op | None]) -> bool:
    kind = node.op.kind
    if kind in ("multiply", "divide"):
        scales = [op["value"].array for op in constants[kind == "divide" :] if op is not None]
        return not any(np.all(np.isfinite(scale) & (scale != 0)) for scale in scales)
    return has_rule(node) or kind in _WITH_SLOPES or (kind in POINTWISE and kind not in _WITHOUT_SLOPES)


def _alone(program: Program, node: Node, constants: Sequence[Op | None]) -> Program:
    """It has an input for each operand, but reads the constant ones from nodes, where rules can see them."""
    types = [*(program.types[wire] for wire in node.inputs), *node.types]
    inputs, outputs = tuple(range(len(node.inputs))), tuple(range(len(node.inputs), len(types)))
    steps, operands = [], list(inputs)
    for port, op in enumerate(constants):
        if op is not None:
            operands[port] = len(types)
            steps.append(Node(op, (), (len(types),), (types[port],)))
            types.append(types[port])
    return Program([*steps, replace(node, inputs=tuple(operands), outputs=outputs)], inputs, outputs, types)


def derivative(alone: Program, wanted: Flags, backwards: bool) -> Program:
    """From the inputs and the tangents of the `wanted` ones, to those of the float outputs, or back."""
    inputs, outputs = ([alone.types[wire] for wire in side] for side in (alone.inputs, alone.outputs))
    floats, count = tuple(map(is_real, outputs)), len(inputs)

    def linear(*wires: Wire) -> list[Wire]:
        args, given, active = wires[:count], wires[count:], active_in_body(alone, wanted, floats)
        if backwards:
            return filled(Tape(alone, args, active).pull(spread(given, floats), alone.inputs), inputs, wanted)
        seeds = dict(zip(chosen(alone.inputs, wanted), given))
        return filled(push(alone, args, seeds, active)[1], outputs, floats)

    if (key := ("derivative", wanted, backwards)) not in alone.memo:
        types = [*inputs, *(chosen(outputs, floats) if backwards else chosen(inputs, wanted))]
        checked = check(trace_graph(linear, types, definition=True), types)
        alone.memo[key] = lower(checked, keep=stays_closed, nested=True)
    program: Program = alone.memo[key]
    return program
