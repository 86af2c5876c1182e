"""Rewrites `x / (1 + exp(z))` on shares as `x * sigmoid(-z)`, which holds where `exp` would overflow."""

from collections.abc import Sequence

from cospan.dialects.fixed.rewriting import PlacingBuilder, Rewriter, is_shared
from cospan.ir.builder import Value, op_of
from cospan.ir.patterns import Pattern, tree
from cospan.ir.program import Node, Program
from cospan.types.dims import same_shape
from cospan.types.tensors import TensorType

_DIVISOR = Pattern(tree("add", 1, tree("exp", "z")))


def with_sigmoids(program: Program) -> Program:
    rewriter = _Logistic()
    return rewriter.builder.finish(
        rewriter.run(program, rewriter.builder.inputs_of(program)), program.signature
    )


class _Logistic(Rewriter[Value]):
    def __init__(self) -> None:
        self.builder: PlacingBuilder = PlacingBuilder()

    def apply(self, program: Program, node: Node, args: list[Value]) -> Sequence[Value]:
        z = _exponent(args[1]) if node.op.kind == "divide" else None
        if z is None or not is_shared(z.type) or not z.dtype.is_float:
            return self.builder.append(node.op, args, node.types, tuple(map(with_sigmoids, node.bodies)))
        gate = self.builder.append(op_of("sigmoid", 1), [-z], [z.type], (_formula(z.type),))
        return self.builder.append(op_of("multiply", 2), [args[0], *gate], node.types)


def _exponent(divisor: Value) -> Value | None:
    exponents = (values["z"] for values, _ in _DIVISOR.matches(divisor))
    return next((z for z in exponents if same_shape(z.shape, divisor.shape)), None)


def _formula(type: TensorType) -> Program:
    """What runs if the argument turns out to be public."""
    builder = PlacingBuilder()
    x = builder.input(type)
    return builder.finish([x.like(1).apply("divide", (-x).apply("exp") + 1)])
