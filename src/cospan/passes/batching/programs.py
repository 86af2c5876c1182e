"""Running a program on a batch of rows at once, through its definitions, branches and loops."""

from collections.abc import Sequence

from cospan.analysis.axes import axes_of
from cospan.frontend import control
from cospan.frontend.tracer import current, inline
from cospan.frontend.wire import Wire
from cospan.graph.hypergraph import Graph
from cospan.ir.dce import live_steps
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.library.basics import cast, moved, peak, reshape, shape_of, where
from cospan.passes.batching.rules import Batch, aligned, batched, can_batch, stacked
from cospan.passes.derivatives.activity import around_loop, flags_of
from cospan.passes.derivatives.checkpoint import box_like
from cospan.passes.derivatives.custom import CUSTOM, rule_graph
from cospan.passes.derivatives.halves import pruned
from cospan.passes.derivatives.nodes import (
    emit_again,
    has_rule,
    is_transparent,
    own_arguments,
    program_of,
    stamp,
    tensor_ports,
    types_of,
)
from cospan.passes.derivatives.rules import Flags, chosen, spread
from cospan.support.caches import memoized
from cospan.types.dims import Size, product
from cospan.types.tensors import Type

_NEED_THEIR_GUARD = Trait.CONTRACTS | Trait.CUSTOM_RULE
"""On a row that a branch does not take, these could put NaN into a gradient."""
_LARGE_MATRIX = 4096
"""With fewer elements, a product takes less time than sorting its round into a group."""


def row_program(body: Graph[Op], types: Sequence[Type]) -> Program:
    return program_of(body, types, lambda node: can_batch(node.op))


def run_batched(
    program: Program, inputs: Sequence[Wire], mapped: Flags, size: Size, wanted: Flags
) -> list[Wire]:
    """The outputs, of which those `wanted` have the batch's axis. They must include all that depend on it."""
    values, varied = dict(zip(program.inputs, inputs)), _varied(program, mapped)
    for node in live_steps(program):
        args, flags = [values[wire] for wire in node.inputs], flags_of(node.inputs, varied)
        since = len(current().steps)
        values.update(
            zip(node.outputs, _batched(node, args, flags, size) if any(flags) else emit_again(node, args))
        )
        stamp(since, node)
    return [
        stacked(values[wire], wire in varied or not flag, size) for wire, flag in zip(program.outputs, wanted)
    ]


@memoized
def _varied(program: Program, mapped: Flags) -> set[int]:
    """The wires that differ from row to row."""
    wires = set(chosen(program.inputs, mapped))
    for node in program.steps:
        if not wires.isdisjoint(node.inputs):
            flags, is_plain = flags_of(node.inputs, wires), is_transparent(node)
            wires.update(chosen(node.outputs, reached(node.bodies[0], flags)) if is_plain else node.outputs)
    return wires


def reached(program: Program, mapped: Flags) -> Flags:
    return flags_of(program.outputs, _varied(program, mapped))


def _every(program: Program) -> Flags:
    return (True,) * len(program.outputs)


@memoized
def _graph(program: Program, mapped: Flags, size: Size, wanted: Flags) -> Graph[Op]:
    """Equal layers share one program, so each is batched once."""
    rows = zip(types_of(program, program.inputs), mapped)
    types = [type.with_shape((size, *type.shape)) if flag else type for type, flag in rows]
    return pruned(lambda *args: run_batched(program, args, mapped, size, wanted), types)


def _batched(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    kind = node.op.kind
    if kind in _WITH_BODIES:
        return _WITH_BODIES[kind](node, args, mapped, size)
    if not node.bodies and len(node.outputs) > 1 and (axes := axes_of(node.op)) and axes.batched:
        operands = Batch(node.op, args, mapped, size, node.types[0]).stacked()
        return current().add(node.op.replace(**axes.batched(node.op, size)), operands)
    if not node.bodies:
        result = batched(Batch(node.op, args, mapped, size, node.types[0])) if can_batch(node.op) else None
        return _row_by_row(node, args, mapped) if result is None else [result]
    if has_rule(node):
        flags = tuple(map(bool, spread(mapped, tensor_ports(node))))
        result = batched(Batch(node.op, own_arguments(node, args), flags, size, node.types[0]))
        if result is not None:
            return [cast(result, node.types[0].dtype)]
    body = node.bodies[0]
    return current().add(box_like(node.op, _graph(body, mapped, size, reached(body, mapped))), args)


def _row_by_row(node: Node, args: Sequence[Wire], mapped: Flags) -> Sequence[Wire]:
    def step(_: None, rows: list[Wire]) -> tuple[None, list[Wire]]:
        return None, emit_again(
            node, [x if row is None else row for x, row in zip(args, spread(rows, mapped))]
        )

    results: list[Wire] = control.scan(step, None, chosen(args, mapped))[1]
    return results


@memoized
def _is_harmless(program: Program) -> bool:
    """Whether it may run on rows whose results are then thrown away."""
    return not program.signature.conditions and all(map(_is_harmless_node, live_steps(program)))


def _is_harmless_node(node: Node) -> bool:
    op = node.op
    may_raise = node.types[0].dtype.is_signed if op.kind == "power" else op.has(Trait.MAY_RAISE)
    if may_raise or op.has(_NEED_THEIR_GUARD) or op.kind == "while_loop":  # That one could never end.
        return False
    return all(map(_is_harmless, node.bodies)) if node.bodies else can_batch(op) or not node.inputs


def _select(flags: Wire, yes: Sequence[Wire], no: Sequence[Wire]) -> list[Wire]:
    return [where(aligned(flags, a.ndim - 1), a, b) for a, b in zip(yes, no)]


def _cond(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    if mapped[0] and not all(map(_is_harmless, node.bodies)):
        return _row_by_row(node, args, mapped)
    yes, no = (_graph(body, mapped[1:], size, _every(body)) for body in node.bodies)
    if mapped[0]:
        return _select(args[0], inline(yes, args[1:]), inline(no, args[1:]))
    return current().add(node.op.replace(if_true=yes, if_false=no), args)


def _with_size(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    if mapped[0]:
        return _row_by_row(node, args, mapped)
    (body,) = node.bodies
    return current().add(node.op.replace(body=_graph(body, mapped[1:], size, _every(body))), args)


def _carried(node: Node, mapped: Flags) -> Flags:
    """A carry needs the batch's axis from the start if any round gives it one."""
    return around_loop(mapped, node.op["carries"], lambda flags: reached(node.bodies[-1], flags))


def _entering(args: Sequence[Wire], mapped: Flags, settled: Flags, size: Size) -> list[Wire]:
    return [stacked(x, had or not needs, size) for x, had, needs in zip(args, mapped, settled)]


def choosing_port(node: Node) -> int | None:
    """In a scan with no carries: the sequence of integers that choose a large matrix for the others."""
    if node.op.kind != "scan" or node.op["carries"]:
        return None
    body, sequences = node.bodies[0], range(node.op["sequences"])
    if any(each.op.kind == "load" or each.bodies or not can_batch(each.op) for each in body.steps):
        return None
    for port, type in zip(sequences, types_of(body, body.inputs)):
        if type.shape or not type.dtype.is_integer:
            continue
        own = _varied(body, tuple(at == port for at in range(len(body.inputs))))
        others = _varied(body, tuple(at != port and at in sequences for at in range(len(body.inputs))))
        for factors in (each.inputs for each in body.steps if each.op.kind == "matmul"):
            for matrix, rows in factors, factors[::-1]:
                elements = product(body.types[matrix].shape)
                is_large = isinstance(elements, int) and elements >= _LARGE_MATRIX
                if is_large and matrix in own and matrix not in others and rows in others:
                    return port
    return None


def _scan(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    body, carries, settled = node.bodies[0], node.op["carries"], _carried(node, mapped)
    sequences, port = node.op["sequences"], choosing_port(node)
    if port is not None and mapped[port] and not any(mapped[sequences:]):
        # More rounds, since a batch in each would copy the matrices that it chooses.
        rows = [stacked(x, flag, size) for x, flag in zip(args[:sequences], mapped)]
        rounds = [reshape(x, (product(shape_of(x)[:2]), *shape_of(x)[2:])) for x in rows]
        results = emit_again(node, [*rounds, *args[sequences:]])
        return [reshape(ys, (size, *type.shape)) for ys, type in zip(results, node.types)]
    operands = _entering(args, mapped, settled, size)
    for port in range(carries, carries + sequences):
        operands[port] = moved(operands[port], [0], [1]) if mapped[port] else operands[port]
    graph = _graph(body, settled, size, settled[:carries] + _every(body)[carries:])
    results = current().add(node.op.replace(body=graph), operands)
    return [
        *(stacked(x, flag, size) for x, flag in zip(results[:carries], settled)),
        *(moved(ys, [1], [0]) for ys in results[carries:]),
    ]


def _while_loop(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    (test, body), carries, settled = node.bodies, node.op["carries"], _carried(node, mapped)
    if not any(reached(test, settled)):
        graphs = {
            "test": _graph(test, settled, size, (False,)),
            "body": _graph(body, settled, size, settled[:carries]),
        }
        results = current().add(node.op.replace(**graphs), _entering(args, mapped, settled, size))
        return [stacked(x, flag, size) for x, flag in zip(results, settled)]
    if not (_is_harmless(test) and _is_harmless(body)):
        return _row_by_row(node, args, mapped)
    settled = _every(body) + mapped[carries:]

    def run(program: Program, carry: Sequence[Wire]) -> list[Wire]:
        return inline(_graph(program, settled, size, _every(program)), [*carry, *args[carries:]])

    last: list[Wire] = control.while_loop(
        lambda carry: peak(run(test, carry)[0], 0),
        lambda carry: _select(run(test, carry)[0], run(body, carry), carry),
        _entering(args, mapped, settled, size)[:carries],
    )
    return last


def _custom(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    """The rule is batched beside the body. The box itself sums the cotangent of an input that rows share."""
    body, results = node.bodies[0], _every(node.bodies[0])
    takes, gives = types_of(body, body.inputs), types_of(body, body.outputs)
    arriving, flags = (gives, results) if node.op.kind == "custom_vjp" else (takes, mapped)
    rule = row_program(rule_graph(node), [*takes, *gives, *arriving])
    graphs = {
        "body": _graph(body, mapped, size, results),
        "rule": _graph(rule, mapped + results + flags, size, _every(rule)),
    }
    return current().add(node.op.replace(**graphs), args)


def _stop_gradient(node: Node, args: Sequence[Wire], mapped: Flags, size: Size) -> Sequence[Wire]:
    return emit_again(node, [stacked(x, flag, size) for x, flag in zip(args, mapped)])


_WITH_BODIES = {
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
    "with_size": _with_size,
    "stop_gradient": _stop_gradient,
    **dict.fromkeys(CUSTOM, _custom),
}
