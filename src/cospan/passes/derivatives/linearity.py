"""Whether a program is linear in some of its inputs, by how each of its operations combines them."""

from collections.abc import Sequence
from enum import Enum, auto

from cospan.ir.dce import live_steps
from cospan.ir.program import Node, Program
from cospan.ops import PRIMITIVES
from cospan.passes.derivatives.rules import is_real


class Degree(Enum):
    """How a value depends on the chosen inputs."""

    ZERO = auto()
    CONSTANT = auto()
    LINEAR = auto()
    OTHER = auto()


_ADDENDS = {
    **dict.fromkeys(("add", "subtract", "concatenate"), slice(None)),
    **dict.fromkeys(("negative", "cast", "sum", "cumsum", "divide", "gather"), slice(1)),
    **dict.fromkeys(("reshape", "transpose", "broadcast_to", "slice"), slice(1)),
    "where": slice(1, 3),
    "scatter": slice(0, 3, 2),
    "update_slice": slice(2),
}
"""The operands in which an operation is linear, taken together, while its others are constant."""


def is_linear(degree: Degree) -> bool:
    return degree in (Degree.ZERO, Degree.LINEAR)


def _varies(degree: Degree) -> bool:
    return degree in (Degree.LINEAR, Degree.OTHER)


def _sum(*terms: Degree) -> Degree:
    found = set(terms) - {Degree.ZERO}
    return Degree.OTHER if len(found) > 1 else found.pop() if found else Degree.ZERO


def degrees(program: Program, inputs: Sequence[Degree]) -> list[Degree]:
    """The degree of each output."""
    known = dict(zip(program.inputs, inputs))
    for node in live_steps(program):
        known.update(zip(node.outputs, _results(node, [known[wire] for wire in node.inputs])))
    return [known[wire] for wire in program.outputs]


def _results(node: Node, args: list[Degree]) -> list[Degree]:
    kind = node.op.kind
    if kind == "cond" and not _varies(args[0]):
        return list(map(_sum, *(degrees(branch, args[1:]) for branch in node.bodies)))
    if kind in ("scan", "while_loop"):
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
    if kind in ("multiply", "matmul", "bitwise_and") and Degree.ZERO in args:
        return Degree.ZERO
    if kind in ("multiply", "matmul") and Degree.CONSTANT in args:
        return args[1] if args[0] is Degree.CONSTANT else args[0]
    if kind in _ADDENDS:
        others = list(args)
        del others[_ADDENDS[kind]]
        total = _sum(*args[_ADDENDS[kind]])
        if not any(map(_varies, others)) and (is_real(node.types[0]) or not _varies(total)):
            return total
    if not any(map(_varies, args)):
        return Degree.CONSTANT
    # A user's primitive can be transposed only by a rule of its own, which is taken at its word.
    is_opaque = kind not in PRIMITIVES and not node.bodies
    return Degree.LINEAR if is_opaque and Degree.OTHER not in args else Degree.OTHER
