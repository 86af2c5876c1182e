"""Whether a program is linear in some of its inputs, by how each of its operations combines them."""

from collections.abc import Sequence
from enum import Enum, auto

from cospan.analysis.axes import addends
from cospan.ir.dce import walk
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.passes.derivatives.rules import derivative_of, is_real


class Degree(Enum):
    """How a value depends on the chosen inputs."""

    ZERO = auto()
    CONSTANT = auto()
    LINEAR = auto()
    OTHER = auto()


def is_linear(degree: Degree) -> bool:
    return degree in (Degree.ZERO, Degree.LINEAR)


def _varies(degree: Degree) -> bool:
    return degree in (Degree.LINEAR, Degree.OTHER)


def _sum(*terms: Degree) -> Degree:
    found = set(terms) - {Degree.ZERO}
    return Degree.OTHER if len(found) > 1 else found.pop() if found else Degree.ZERO


def degrees(program: Program, inputs: Sequence[Degree]) -> list[Degree]:
    """The degree of each output."""
    return walk(program, inputs, _results)


def _results(node: Node, args: list[Degree]) -> list[Degree]:
    kind = node.op.kind
    if node.op.has(Trait.STEERED) and not _varies(args[0]):
        return list(map(_sum, *(degrees(branch, args[1:]) for branch in node.bodies)))
    if node.op.has(Trait.LOOP):
        carries = node.op["carries"]
        while True:
            results = degrees(node.bodies[-1], args)
            settled = list(map(_sum, args[:carries], results))
            if settled == args[:carries]:
                break
            args = settled + args[carries:]
        if kind == "scan" or not _varies(*degrees(node.bodies[0], args)):
            return settled + results[carries:]
    return [_primitive(node, args)] * len(node.outputs)


def _primitive(node: Node, args: list[Degree]) -> Degree:
    kind = node.op.kind
    if kind == "constant":
        return Degree.CONSTANT if node.op["value"].array.any() else Degree.ZERO
    # Linearity is about numbers, so a test for NaN, such as follows each product of a gradient, is false.
    if kind == "not_equal" and node.inputs[0] == node.inputs[1]:
        return Degree.ZERO
    if kind == "where" and args[0] is Degree.ZERO:
        return args[2]
    groups = addends(node.op)
    if (len(groups) > 1 or kind == "bitwise_and") and Degree.ZERO in args:
        return Degree.ZERO
    for group in groups:
        total = _sum(*(args[port] for port in group))
        others = (degree for port, degree in enumerate(args) if port not in group)
        if not any(map(_varies, others)) and (is_real(node.types[0]) or not _varies(total)):
            return total
    if not any(map(_varies, args)):
        return Degree.CONSTANT
    # A user's primitive can be transposed only by a rule of its own, which is taken at its word.
    is_opaque = not node.bodies and not node.op.has(Trait.FLAT) and derivative_of(node.op) is None
    return Degree.LINEAR if is_opaque and Degree.OTHER not in args else Degree.OTHER
