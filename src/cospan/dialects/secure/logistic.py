"""Rewrites `x / (1 + exp(z))` on shares as `x * sigmoid(-z)`, which holds where `exp` would overflow."""

from __future__ import annotations

from dataclasses import replace

from cospan.dialects.fixed.rewriting import PlacingBuilder, is_shared
from cospan.ir.builder import op_of
from cospan.ir.program import Node, Program
from cospan.types.dims import same_shape
from cospan.types.tensors import TensorType


def with_sigmoids(program: Program) -> Program:
    makers = {wire: node for node in program.steps for wire in node.outputs}
    steps, types = list[Node](), list(program.types)

    def made_by(wire: int, kind: str) -> Node | None:
        return makers[wire] if wire in makers and makers[wire].op.kind == kind else None

    def exponent(divisor: int) -> int | None:
        total = made_by(divisor, "add")
        for first, second in (total.inputs, total.inputs[::-1]) if total else ():
            one, exp = made_by(first, "constant"), made_by(second, "exp")
            if one and exp and (one.op["value"].array == 1).all():
                return exp.inputs[0] if same_shape(types[second].shape, types[divisor].shape) else None
        return None

    def then(node: Node, kind: str, wire: int, *bodies: Program) -> int:
        types.append(type := types[wire])
        steps.append(
            Node(op_of(kind, 1), (wire,), (len(types) - 1,), (type,), bodies, node.origin, node.path)
        )
        return len(types) - 1

    for node in program.steps:
        z = exponent(node.inputs[1]) if node.op.kind == "divide" else None
        if z is not None and is_shared(types[z]) and types[z].dtype.is_float:
            gate = then(node, "sigmoid", then(node, "negative", z), _formula(types[z]))
            node = replace(node, op=op_of("multiply", 2), inputs=(node.inputs[0], gate))
        steps.append(replace(node, bodies=tuple(map(with_sigmoids, node.bodies))) if node.bodies else node)
    return Program(steps, program.inputs, program.outputs, types, program.signature)


def _formula(type: TensorType) -> Program:
    """What runs if the argument turns out to be public."""
    builder = PlacingBuilder()
    x = builder.input(type)
    return builder.finish([x.like(1).apply("divide", (-x).apply("exp") + 1)])
