"""From a program with fixed-point wires to one on integers, which takes and gives floats in their place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cospan.dialects.fixed.checking import checked
from cospan.dialects.fixed.encoding import decode, encode
from cospan.dialects.fixed.infinities import without_infinities
from cospan.dialects.fixed.rewriting import Rewriter, formats, regrouped
from cospan.dialects.fixed.rules import RULES
from cospan.dialects.fixed.words import MAX_NODES, Word, limb_dtypes
from cospan.graph.collector import paused_collector
from cospan.ir.builder import Builder, Value
from cospan.ir.program import Node, Program, programs_in, refuse_complex
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.support.errors import CospanError
from cospan.types.fixed import Fixed
from cospan.types.tensors import TensorType, f64


@memoized
def uses_fixed(program: Program) -> bool:
    return any(type.dtype.is_fixed for part in programs_in(program) for type in part.types)


def lower_fixed(program: Program) -> Program:
    """The program with f64 wherever its boundary has fixed point. One that has none is given back."""
    refuse_complex(program, "a program with fixed point")
    if not uses_fixed(program):
        return program
    with paused_collector(len(program.steps)):
        return opened(checked(without_infinities(program, formats(None)), formats(None)))


def opened(program: Program) -> Program:
    """The program on ordinary tensors alone: no fixed point, no move and no closed definition is left."""
    lowering = Lowering(Builder(MAX_NODES))
    with paused_collector(len(program.steps)):
        types = [program.types[wire] for wire in program.inputs]
        inputs = [lowering.builder.input(outside(type)) for type in types]
        args = [entered(x, type, f"input {k}") for k, (x, type) in enumerate(zip(inputs, types))]
        results = zip(lowering.run(program, args), program.outputs)
        outputs = [left(result, program.types[wire]) for result, wire in results]
        return lowering.builder.finish(outputs, program.signature)


def outside(type: TensorType) -> TensorType:
    """The array that stands for a tensor at a boundary."""
    return TensorType(f64 if isinstance(type.dtype, Fixed) else type.dtype, type.shape)


def entered(x: Value, type: TensorType, what: str) -> Word | Value:
    return encode(x, type.dtype, what) if isinstance(type.dtype, Fixed) else x


def left(x: Any, type: TensorType) -> Value:
    return decode(x, type.dtype.fractional) if isinstance(type.dtype, Fixed) else x


def stored_as(type: TensorType) -> list[TensorType]:
    """The wires that hold a tensor inside."""
    dtypes = limb_dtypes(type.dtype.bits) if isinstance(type.dtype, Fixed) else (type.dtype,)
    return [TensorType(dtype, type.shape) for dtype in dtypes]


def _gathered(type: TensorType, values: Iterator[Value]) -> Word | Value:
    return Word(*(next(values) for _ in stored_as(type))) if isinstance(type.dtype, Fixed) else next(values)


def _spread(args: Sequence[Word | Value]) -> list[Value]:
    return [limb for arg in args for limb in (arg.limbs if isinstance(arg, Word) else [arg])]


class Lowering(Rewriter[Any]):
    """Its values are a `Word` for fixed point, and a `Value` for the rest."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._bodies: dict[Program, Program] = {}

    def apply(self, program: Program, node: Node, args: list[Any]) -> Sequence[Any]:
        builder, kind = self.builder, node.op.kind
        if node.op.has(Trait.CONTROL):
            return self._control(node, args)
        if node.bodies:
            return self.run(node.bodies[0], args)
        if node.op.has(Trait.TRANSFER):
            return args
        if kind == "constant":
            return [builder.constant(node.op["value"])]
        if kind == "load":
            type = outside(node.types[0])
            loaded = builder.append(node.op.replace(type=type), [], [type])[0]
            return [entered(loaded, node.types[0], f"the parameter {node.op['path']!r}")]
        types = [*(program.types[wire] for wire in node.inputs), *node.types]
        fixed = next((type.dtype for type in types if isinstance(type.dtype, Fixed)), None)
        if fixed is None:
            gives = list(map(outside, node.types))
            return (
                [builder.emit(node.op, args, *gives)]
                if len(gives) == 1
                else builder.append(node.op, args, gives)
            )
        if kind not in RULES:
            raise CospanError(f"{node.op.name} cannot run on {fixed}: cast to a float first", node.origin)
        return [RULES[kind](node, fixed, *args)]

    def _control(self, node: Node, args: list[Any]) -> list[Word | Value]:
        op = regrouped(node.op, [len(_spread([arg])) for arg in args])
        types = [part for type in node.types for part in stored_as(type)]
        results = iter(self.builder.append(op, _spread(args), types, tuple(map(self._body, node.bodies))))
        return [_gathered(type, results) for type in node.types]

    def _body(self, body: Program) -> Program:
        if body not in self._bodies:
            builder = Builder(MAX_NODES)
            types = [body.types[wire] for wire in body.inputs]
            args = [_gathered(type, map(builder.input, stored_as(type))) for type in types]
            outputs = _spread(Lowering(builder).run(body, args))
            self._bodies[body] = builder.finish(outputs)
        return self._bodies[body]
