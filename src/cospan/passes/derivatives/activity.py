"""Which wires need a derivative: those that vary with a chosen input, and that a chosen output depends on."""

from collections.abc import Callable, Collection, Iterable
from functools import reduce

from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.passes.derivatives.nodes import is_transparent
from cospan.passes.derivatives.rules import Flags, chosen, derivative_of, is_real
from cospan.support.caches import memoized

_MASKS = Trait.CONTROL | Trait.CHOOSES


def _is_flat(node: Node) -> bool:
    if node.op.has(Trait.FLAT) and derivative_of(node.op):  # It is flat on real numbers alone.
        return not node.types[0].dtype.is_complex
    return node.op.has(Trait.FLAT) or node.op.kind == "stop_gradient"


def flags_of(wires: Iterable[int], marked: set[int]) -> Flags:
    return tuple([wire in marked for wire in wires])


def either(first: Flags, second: Flags) -> Flags:
    return tuple([a or b for a, b in zip(first, second)])


def around_loop(flags: Flags, carries: int, through: Callable[[Flags], Flags]) -> Flags:
    """The flags on one side of a loop's body, once its carries have passed theirs on for long enough."""
    while True:
        grown = either(flags[:carries], through(flags)) + flags[carries:]
        if grown == flags:
            return flags
        flags = grown


def active_wires(program: Program, sources: Iterable[int], targets: Iterable[int]) -> set[int]:
    return _varied(program, sources) & _useful(program, targets)


def active_in_body(program: Program, inputs: Flags, outputs: Flags) -> set[int]:
    return active_wires(program, chosen(program.inputs, inputs), chosen(program.outputs, outputs))


def loop_activity(node: Node, inputs: Flags, outputs: Flags) -> tuple[Flags, Flags]:
    """The active inputs and outputs of a loop's body, which agree on the carries."""
    body, carries = node.bodies[-1], node.op["carries"]
    varied = around_loop(inputs, carries, lambda flags: _forwards(body, flags))
    useful = around_loop(outputs, carries, lambda flags: _backwards(body, flags))
    carried = tuple([a and b for a, b in zip(varied[:carries], useful)])
    return carried + inputs[carries:], carried + outputs[carries:]


@memoized
def maskable(program: Program) -> frozenset[int]:
    """The wires that lead to a branch of a `where`, and so may hold NaN that must not reach a gradient."""
    found: set[int] = set()
    for node in reversed(program.steps):
        if node.op.kind == "where":
            found.update(node.inputs[1:])
        elif not found.isdisjoint(node.outputs) or (node.op.has(_MASKS) and any(map(maskable, node.bodies))):
            found.update(node.inputs)
    return frozenset(found)


def maskable_in(node: Node, body: Program, masked: bool) -> Collection[int]:
    """The same for the body of a node, which as a whole may be `masked`."""
    own = maskable(body) if node.op.has(_MASKS) else ()
    return range(len(body.types)) if masked or (own and node.op.kind == "scan") else own


def _varied(program: Program, sources: Iterable[int]) -> set[int]:
    varied, types = set(sources), program.types
    for node in program.steps:
        if varied.isdisjoint(node.inputs) or _is_flat(node):
            continue
        reached = (
            chosen(node.outputs, _varied_outputs(node, flags_of(node.inputs, varied)))
            if node.bodies
            else node.outputs
        )
        varied.update([wire for wire in reached if is_real(types[wire])])
    return varied


def _useful(program: Program, targets: Iterable[int]) -> set[int]:
    types = program.types
    useful = {wire for wire in targets if is_real(types[wire])}
    for node in reversed(program.steps):
        if useful.isdisjoint(node.outputs) or _is_flat(node):
            continue
        reached = (
            chosen(node.inputs, _useful_inputs(node, flags_of(node.outputs, useful)))
            if node.bodies
            else node.inputs
        )
        useful.update([wire for wire in reached if is_real(types[wire])])
    return useful


@memoized
def _forwards(body: Program, inputs: Flags) -> Flags:
    return flags_of(body.outputs, _varied(body, chosen(body.inputs, inputs)))


@memoized
def _backwards(body: Program, outputs: Flags) -> Flags:
    return flags_of(body.inputs, _useful(body, chosen(body.outputs, outputs)))


def _varied_outputs(node: Node, inputs: Flags) -> Flags:
    body = node.bodies[-1]
    if node.op.has(Trait.STEERED):
        return reduce(either, (_forwards(branch, inputs[1:]) for branch in node.bodies))
    if node.op.has(Trait.CONTROL):
        carries = node.op["carries"]
        settled = around_loop(inputs, carries, lambda flags: _forwards(body, flags))
        return settled[:carries] + _forwards(body, settled)[carries:]
    return _forwards(body, inputs) if is_transparent(node) else (True,) * len(node.outputs)


def _useful_inputs(node: Node, outputs: Flags) -> Flags:
    body = node.bodies[-1]
    if node.op.has(Trait.STEERED):
        return (False, *reduce(either, (_backwards(branch, outputs) for branch in node.bodies)))
    if node.op.has(Trait.CONTROL):
        carries = node.op["carries"]
        settled = around_loop(outputs, carries, lambda flags: _backwards(body, flags))
        return settled[:carries] + _backwards(body, settled)[carries:]
    return _backwards(body, outputs) if is_transparent(node) else (True,) * len(node.inputs)
