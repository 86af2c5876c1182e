"""The program that a derivative or a batch is made from, and writing its nodes again with their rules."""

from collections.abc import Sequence
from dataclasses import replace

from cospan.check.check import check_body
from cospan.check.lower import lower
from cospan.check.naming import contains, is_free
from cospan.frontend.replay import assemble, replay
from cospan.frontend.tracer import current
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.graph.hypergraph import Graph
from cospan.ir.dce import live_steps
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.rules import Derivative
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, refusal
from cospan.library.basics import cast, dtype_of, widened, working
from cospan.library.stateful import is_modal
from cospan.passes.decompose import Supports, decompose
from cospan.passes.derivatives.checkpoint import box_like
from cospan.passes.derivatives.custom import rule_graph
from cospan.passes.derivatives.rules import RULES, Context, Flags, Tangents, derivative_of, is_real
from cospan.support.caches import memoized
from cospan.types.patterns import is_generic
from cospan.types.tensors import TensorType, Type, leaf_types


def _stays_closed(op: Op) -> bool:
    return not op.has(Trait.PLUMBING)


def _has_derivative(node: Node) -> bool:
    return node.op.has(Trait.FLAT) or derivative_of(node.op) is not None


def program_of(body: Graph[Op], types: Sequence[Type], supports: Supports = _has_derivative) -> Program:
    """The program of a graph in an attribute, for the definition that is being expanded."""
    if len(body.inputs) != len(types):
        raise Mismatch(f"has a body with {len(body.inputs)} inputs, which is given {len(types)}", None)
    checked = check_body(body, types)
    if contains(body, is_free):
        raise Mismatch("cannot see inside a free box: give it a meaning with cs.Functor first", None)
    if any(map(is_generic, (*types, *checked.outputs, *checked.signature.params.values()))):
        raise NeedsRank("the types of its inputs")
    return decompose(lower(checked, keep=_stays_closed, nested=True, pads=True), supports, _stays_closed)


def types_of(program: Program, wires: Sequence[int]) -> list[TensorType]:
    return [program.types[wire] for wire in wires]


def has_own_derivative(op: Op) -> bool:
    """Whether a definition must stay closed to keep its derivative, which is not that of its body."""
    return op.kind in RULES or op.has(Trait.CUSTOM_RULE) or op.kind == "stop_gradient"


def has_rule(node: Node) -> bool:
    """Whether the node is a library definition with a rule of its own. Those are for real numbers."""
    return bool(node.bodies) and node.op.kind in RULES and not node.types[0].dtype.is_complex


def is_transparent(node: Node) -> bool:
    """Whether the derivative of the node is that of its body."""
    is_ruled = has_rule(node) if node.op.kind in RULES else has_own_derivative(node.op)
    return bool(node.bodies) and not node.op.has(Trait.CONTROL) and not is_ruled


def own_arguments(node: Node, args: Sequence[Wire]) -> list[Wire]:
    """The operands of a definition. Lowering has left out those that are Python numbers."""
    leaves = iter(args)
    return [assemble(type, leaves) for type in node.bodies[0].written.inputs]


def tensor_ports(node: Node) -> Flags:
    """Which operands of a library definition are inputs of its node."""
    return tuple(bool(leaf_types(type)) for type in node.bodies[0].written.inputs)


def definition_context(node: Node, args: Sequence[Wire], y: Wire, wanted: Flags) -> Context:
    """Where the rule of a library definition applies. It computes in the dtype that the definition does."""
    dtype, flags = working(dtype_of(y)), iter(wanted)
    inputs = own_arguments(node, args)
    labels = node.op.kind == "softmax_cross_entropy"
    inputs = [x if labels and not is_real(x.type) else cast(x, dtype) for x in inputs]
    wanted = tuple(is_tensor and next(flags) for is_tensor in tensor_ports(node))
    y = y if dtype == dtype_of(y) else emit(node.op.kind, *inputs, **node.op.attrs)
    return Context(node.op, inputs, y, wanted, [None] * len(inputs))


def primitive_context(
    node: Node, args: Sequence[Wire], y: Wire, wanted: Flags, makers: dict[int, Op]
) -> Context:
    """Where the rule of a primitive applies. The slopes of halves are in f32, from a result in f32."""
    if rule_of(node).widens and working(dtype_of(y)) != dtype_of(y):
        args = list(map(widened, args))
        y = emit(node.op.kind, *args, **node.op.attrs)
    return Context(node.op, args, y, wanted, [*map(makers.get, node.inputs)])


def emit_again(node: Node, args: Sequence[Wire]) -> list[Wire]:
    """Adds a node to the current trace, such that a later derivative finds every rule that it had."""
    op, kind = node.op, node.op.kind
    if not node.bodies:
        return current().add(op, args, node.origin)
    if kind == "stop_gradient":
        return [emit(kind, arg, **op.attrs) for arg in args]
    if has_rule(node) or is_modal(op):
        args = own_arguments(node, args)
        (y,) = current().add(Op(op.operation, len(args), 1, op.attrs), args, node.origin)
        return [cast(y, node.types[0].dtype)]
    graphs = list(map(graph_of, node.bodies))
    if op.has(Trait.CUSTOM_RULE):
        op = op.replace(body=graphs[0], rule=rule_graph(node))
    elif op.has(Trait.CONTROL):
        op = op.replace(**dict(zip(BODIES[kind], graphs)))
    else:
        op = box_like(op, graphs[0])
    return current().add(op, args, node.origin)


@memoized
def graph_of(program: Program) -> Graph[Op]:
    live, types = replace(program, steps=live_steps(program)), types_of(program, program.inputs)
    return trace_graph(lambda *args: replay(live, args, emit_again), types, definition=True)


def sources_of(program: Program) -> dict[int, Op]:
    return {node.outputs[0]: node.op for node in program.steps if node.outputs and not node.bodies}


def stamp(since: int, node: Node) -> None:
    """Gives the boxes that a rule has just added the source line of the node that they come from."""
    steps = current().steps
    for index in range(since, len(steps) if node.origin else 0):
        if steps[index].origin is None:
            steps[index] = steps[index]._replace(origin=node.origin)


def rule_of(node: Node) -> Derivative:
    if (rule := derivative_of(node.op)) is not None:
        return rule
    cause = f"for {node.op.name}: give it one with cs.custom_vjp or cs.custom_jvp"
    if node.op.has(Trait.TRANSFER):
        cause = "for a placed diagram: differentiate first, and place the result"
    raise refusal(f"has no derivative {cause}", node.origin)


def pushed_by_rule(node: Node, ctx: Context, results: Sequence[Wire], tangents: Tangents) -> Tangents:
    """The tangent of each result of a primitive."""
    ctx.results = results
    pushed = rule_of(node).push(ctx, tangents)
    return list(pushed) if len(node.outputs) > 1 else [pushed]
