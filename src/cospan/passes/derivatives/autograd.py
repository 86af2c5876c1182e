"""cospan's derivative of one node, for a framework's autograd to follow in place of its own.

Autograd multiplies the zero that it sends to a branch not taken by any slope there, and an infinite one
makes NaN. Our rules do not, and they settle corners, ties and `custom_vjp` as `cs.grad` does.
"""

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from cospan.backends.array_api.domain import Autograd, Linear, supports
from cospan.backends.array_api.library import LAYERS
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire
from cospan.ir.builder import Builder, Value, op_of
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.ops import linalg
from cospan.passes.decompose import decompose
from cospan.passes.derivatives.activity import active_in_body
from cospan.passes.derivatives.forward import push
from cospan.passes.derivatives.nodes import has_own_derivative, has_rule, sources_of
from cospan.passes.derivatives.reverse import Tape
from cospan.passes.derivatives.rules import (
    Flags,
    chosen,
    derivative_of,
    filled,
    is_pointwise,
    is_real,
    spread,
)
from cospan.support.caches import memoized

_WITH_SLOPES = frozenset(("floor_divide", *linalg.KINDS))


def stays_closed(op: Op) -> bool:
    """Whether a definition is to reach the domain as one node."""
    return has_own_derivative(op) or op.kind in LAYERS


@memoized
def derivatives(program: Program) -> dict[Node, Linear]:
    """Those of the nodes that need our rules. Equal nodes share one."""
    constants = {wire: op for wire, op in sources_of(program).items() if op.kind == "constant"}
    found: dict[Node, Linear] = {}
    shared: dict[object, Program] = {}
    for node in program.steps:
        known = tuple(map(constants.get, node.inputs))
        if any(map(is_real, node.types)) and _has_slopes(node, known):
            key = node.op, node.bodies, tuple(map(id, known)), *(program.types[wire] for wire in node.inputs)
            found[node] = partial(_derivative, shared.setdefault(key, _alone(program, node, known)))
    return found


def _has_slopes(node: Node, constants: Sequence[Op | None]) -> bool:
    kind = node.op.kind
    if kind in ("multiply", "divide"):
        scales = [op["value"].array for op in constants[kind == "divide" :] if op is not None]
        return not any(np.all(np.isfinite(scale) & (scale != 0)) for scale in scales)
    if kind == "sign":
        return node.types[0].dtype.is_complex
    rule = derivative_of(node.op)
    is_curved = rule is not None and rule.is_pointwise and not rule.passes_on and kind != "bitcast"
    is_curved |= node.op.has(Trait.REDUCTION | Trait.CUMULATIVE) and not node.op.has(Trait.ADDS)
    return is_curved or has_rule(node) or node.op.has(Trait.CUSTOM_RULE) or kind in _WITH_SLOPES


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


@memoized
def _derivative(alone: Program, wanted: Flags, backwards: bool) -> Program:
    """From the inputs and the tangents of the `wanted` ones, to those of the float outputs, or back."""
    inputs, outputs = ([alone.types[wire] for wire in side] for side in (alone.inputs, alone.outputs))
    floats, count = tuple(map(is_real, outputs)), len(inputs)

    def linear(*wires: Wire) -> list[Wire]:
        args, given, active = wires[:count], wires[count:], active_in_body(alone, wanted, floats)
        if backwards:
            return filled(Tape(alone, args, active).pull(spread(given, floats), alone.inputs), inputs, wanted)
        seeds = dict(zip(chosen(alone.inputs, wanted), given))
        return filled(push(alone, args, seeds, active)[1], outputs, floats)

    types = [*inputs, *(chosen(outputs, floats) if backwards else chosen(inputs, wanted))]
    checked = check(trace_graph(linear, types, definition=True), types)
    return decompose(lower(checked, keep=stays_closed, nested=True), supports, stays_closed)


_MAX_GATES = 16

_Branches = tuple[tuple[Node, bool], ...]
"""The `where` nodes through which alone a wire has a gradient, from the last one, and the side of each."""


def _branches(program: Program) -> dict[int, _Branches]:
    """For each wire that a gradient reaches."""
    found: dict[int, _Branches] = dict.fromkeys(program.outputs, ())
    for node in reversed(program.steps):
        if any(wire in found and is_real(program.types[wire]) for wire in node.outputs):
            outer = found[node.outputs[0]] if is_pointwise(node.op) else ()
            for port, wire in enumerate(node.inputs):
                selects = node.op.kind == "where" and len(outer) < _MAX_GATES
                here = (*outer, (node, port == 1)) if selects else outer
                shared = takewhile(lambda pair: pair[0] == pair[1], zip(here, found.get(wire, here)))
                found[wire] = tuple(branch for branch, _ in shared)
    return {wire: branches for wire, branches in found.items() if is_real(program.types[wire])}


def _gate(flag: Value, x: Value, open_if: bool) -> Value:
    """The same values, with a gradient only where the flag is `open_if`."""
    if not is_real(x.type) or x.known is not None:
        return x
    (cut,) = x.builder.append(op_of("stop_gradient", 1), [x], [x.type], (Program([], (0,), (0,), [x.type]),))
    return flag.where(x, cut) if open_if else flag.where(cut, x)


@memoized
def gated(program: Program) -> Program:
    """The program with a gate before each slope in a branch of `where`, so that plain autograd makes no NaN.

    A flag may read its own branches, so the gated copy of a branch comes just before its `where`.
    """
    builder, branches, steep = Builder(folds=False), _branches(program), derivatives(program)
    values = {wire: builder.input(program.types[wire]) for wire in program.inputs}
    inside: dict[Node, list[Node]] = defaultdict(list)
    for last in program.steps:
        seen = ChainMap({}, values)
        for node in inside.pop(last, ()):
            args = [seen[wire] for wire in node.inputs]
            for where, side in branches[node.outputs[0]] if node in steep else ():
                args = [_gate(values[where.inputs[0]], x, side) for x in args]
            if args != [values[wire] for wire in node.inputs]:
                args = [x if x.known is not None else x.broadcast(last.types[0].shape) for x in args]
                type = node.types[0].with_shape(last.types[0].shape)
                (seen[node.outputs[0]],) = builder.append(node.op, args, [type], node.bodies)
        builder.stand_for(last)
        args = [seen[wire] for wire in last.inputs]
        if last.op.kind == "root_of_sum":  # A norm has a corner at 0, where its slope counts as 0.
            args = [_gate(args[0].apply("not_equal", 0), args[0], True)]
        values.update(zip(last.outputs, builder.append(last.op, args, last.types, last.bodies)))
        if is_pointwise(last.op) and (own := branches.get(last.outputs[0])):
            inside[own[0][0]].append(last)
    return builder.finish([values[wire] for wire in program.outputs])


AUTOGRAD = Autograd(derivatives, gated)
