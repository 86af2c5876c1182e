"""Adds to a program the tests that refuse a fixed-point result which is out of range.

A box is tested by doing it again in f64. An element that a `where` does not take may be anything, so a test
waits until it is known which elements are taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cospan.dialects.fixed.formats import out_of_range, safe_bound
from cospan.dialects.fixed.rewriting import (
    FormatOf,
    PlacingBuilder,
    any_along,
    axes_of,
    both,
    box_name,
    either,
    placed,
)
from cospan.dialects.fixed.type_rules import is_product
from cospan.ir.builder import Value
from cospan.ir.dce import live_steps
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.ops.assertions import guard
from cospan.types.dims import Size, bounds, product, same
from cospan.types.fixed import Fixed
from cospan.types.placements import Host
from cospan.types.tensors import TensorType, f64

_DOMAINS = {"log": "above 0", "log1p": "above -1", "sqrt": "of at least 0"}
_MAY_FAIL = Trait.ADDS | Trait.ROUNDS_AWAY | Trait.EXPONENTIAL | Trait.DIVIDES | Trait.FLOATING

_ALSO_ELEMENTWISE = ("broadcast_to", "guard", "sigmoid", "silu")


class Test(NamedTuple):
    """Which elements of a wire are right, and what to say if one that matters is not."""

    fits: Value
    message: str


def terms(node: Node, shapes: Sequence[tuple[Size, ...]]) -> Size:
    """At most how many terms a node on operands of these shapes adds into each result."""
    kind = node.op.kind
    if node.op.has(Trait.ADDS) and node.op.has(Trait.ACCUMULATES):
        return product(shapes[0][axis] for axis in axes_of(node, len(shapes[0])))
    if kind == "scatter":
        return 1 + product(shapes[1][node.op["batch"] :])
    return shapes[0][-1] if kind == "matmul" else 2 if node.op.has(Trait.ADDS) else 1


def may_fail(node: Node, format: Fixed) -> bool:
    if node.op.has(Trait.WITHIN_ONE):
        return format.limit <= 1
    return (node.op.has(_MAY_FAIL) or is_product(node.op)) and node.op.attrs.get("mode") != "set"


def complaint(node: Node, args: Sequence[Value], format: Fixed) -> str:
    """Names the box, and a dtype that holds whatever it can give for operands in this one, if any does."""
    kind, name = node.op.kind, box_name(node, args[0].builder)
    if kind in _DOMAINS:
        return f"{name} is out of range for {format}: it needs an argument {_DOMAINS[kind]}, after rounding"
    most = bounds(terms(node, [x.shape for x in args]))[1]
    bits = 2 * format.integral + (32 if most is None else max(most - 1, 0).bit_length())
    bits = max(bits, format.integral + format.fractional) if node.op.has(Trait.DIVIDES) else bits
    needed = None if node.op.has(Trait.EXPONENTIAL | Trait.CONVERSION) else bits
    other = (
        "divides by 0, or " if node.op.has(Trait.DIVIDES) else "has no real result, or " * (kind == "power")
    )
    return f"{name} {other}{out_of_range(format, needed)}"


def in_floats(node: Node, args: Sequence[Value]) -> Value:
    """The node's result in f64."""
    operands = [x.cast(f64) if x.dtype.is_real or node.op.kind == "cast" else x for x in args]
    if node.op.kind == "cast":
        return operands[0]
    return operands[0].builder.emit(node.op, operands, TensorType(f64, node.types[0].shape))


def is_within(x: Value, bound: float) -> Value:
    return x.apply("absolute").apply("less_equal", bound)


def checked(program: Program, format_of: FormatOf) -> Program:
    checker = Checker(format_of)
    return checker.builder.finish(checker.run(program, checker.builder.inputs_of(program)), program.signature)


class _Uses:
    """Which elements of each wire matter to the results. For most wires that is all of them."""

    def __init__(self, program: Program, steps: Sequence[Node], values: dict[int, Value]) -> None:
        self.values, whole = values, set(program.outputs)
        self.readers: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        self.settled: dict[int, int] = {}
        """For a wire that only some `where` takes, the position of the last such node."""
        self._taken: dict[int, Value] = {}
        for position, node in reversed(list(enumerate(steps))):
            passes = node.op.has(Trait.ELEMENTWISE) or node.op.kind in _ALSO_ELEMENTWISE
            later = self.settled.get(node.outputs[0], -1)
            for port, wire in enumerate(node.inputs):
                chooses = node.op.kind == "where" and port > 0
                is_alike = program.types[wire].placement == node.types[0].placement
                if passes and is_alike and (chooses or later >= 0) and wire not in whole:
                    self.readers[wire].append((node, port))
                    self.settled[wire] = max(self.settled.get(wire, -1), later, position)
                else:
                    whole.add(wire)
                    self.settled.pop(wire, None)

    def taken(self, wire: int) -> Value:
        waiting = [wire]
        while waiting:
            results = [node.outputs[0] for node, _ in self.readers[waiting[-1]]]
            missing = [result for result in results if result in self.settled and result not in self._taken]
            waiting += missing
            if not missing and (current := waiting.pop()) not in self._taken:
                self._taken[current] = either(*(self._taken_by(*use) for use in self.readers[current]))
        return self._taken[wire]

    def _taken_by(self, node: Node, port: int) -> Value:
        flags = [self._taken[node.outputs[0]]] if node.outputs[0] in self.settled else []
        if node.op.kind == "where" and port:
            flag = self.values[node.inputs[0]]
            flag = placed(flag, node.types[0].placement) if isinstance(flag.type.placement, Host) else flag
            flags.append(flag if port == 1 else ~flag)
        taken, shape = both(*flags), self.values[node.inputs[port]].shape
        extra, rank = max(len(taken.shape) - len(shape), 0), len(taken.shape)
        spread = [k for k in range(rank) if k < extra or same(shape[k - rank], 1)]
        taken = any_along(taken, [k for k in spread if not same(taken.shape[k], 1)])
        return taken.reshape(taken.shape[extra:])


class Checker:
    """Writes a program again with its tests, each of which stops it."""

    def __init__(self, format_of: FormatOf) -> None:
        self.builder, self.format_of = PlacingBuilder(), format_of
        self._bodies: dict[Program, Program] = {}

    def order(self, program: Program) -> list[Node]:
        return live_steps(program)

    def run(self, program: Program, args: Sequence[Value]) -> list[Value]:
        values, builder = dict(zip(program.inputs, args, strict=True)), self.builder
        steps, origin = self.order(program), builder.origin
        uses, due = _Uses(program, steps, values), defaultdict(list)
        for position, node in enumerate(steps):
            builder.origin, builder.path = node.origin or origin, node.path
            results, test = self.apply(program, node, [values[wire] for wire in node.inputs])
            values.update(zip(node.outputs, results))
            carrier = node.outputs[0]
            if test is not None:
                due[uses.settled.get(carrier, position)].append((carrier, test, builder.origin))
            for wire, (fits, message), source in due.pop(position, ()):
                builder.origin = source
                fits = either(fits, self.beside(~uses.taken(wire), fits)) if wire in uses.settled else fits
                values[carrier] = self.required(values[carrier], Test(fits, message))
        return [values[wire] for wire in program.outputs]

    def beside(self, flag: Value, fits: Value) -> Value:
        """A flag, where it can be combined with the outcome of a test."""
        return flag

    def required(self, x: Value, test: Test) -> Value:
        return guard(x, *test)

    def apply(self, program: Program, node: Node, args: list[Value]) -> tuple[list[Value], Test | None]:
        if node.op.kind == "guard" and node.op["error"] == "OutOfRange":
            return args[:1], Test(args[1], node.op["message"])
        if node.bodies:
            return self.builder.append(node.op, args, node.types, tuple(map(self._body, node.bodies))), None
        results, format = self.builder.copy(node, args), self.format_of(node.types[0])
        if format is None or not (may_fail(node, format) or node.op.kind == "bitcast"):
            return results, None
        exact = results[0].cast(f64) if node.op.kind == "bitcast" else in_floats(node, args)
        return results, Test(is_within(exact, safe_bound(format)), complaint(node, args, format))

    def _body(self, body: Program) -> Program:
        if body not in self._bodies:
            self._bodies[body] = checked(body, self.format_of)
        return self._bodies[body]
