"""A loop whose rounds each choose a matrix, as tokens choose experts, becomes a loop over the choices.

The rounds that choose alike run as one batch, so each matrix is read once, and by a product of matrices.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cospan.check.checker import Checker
from cospan.check.lower import Keep, lower
from cospan.frontend import control
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.ir.builder import Builder, Value
from cospan.ir.program import Node, Program
from cospan.library.basics import broadcast, cast, gather, positions, shape_of
from cospan.passes.batching.programs import choosing_port, run_batched
from cospan.passes.derivatives.nodes import types_of
from cospan.support.caches import memoized
from cospan.types.tensors import TensorType

_GROUP = "rounds_that_choose_alike"


def grouped(program: Program, keep: Keep | None) -> Program:
    """For a target that binds sizes. The definitions that `keep` chooses stay nodes."""
    if all(choosing_port(node) is None for node in program.steps):
        return program
    builder = Builder(folds=False)

    def copy(node: Node, args: list[Value]) -> list[Value]:
        return builder.append(node.op, args, node.types, node.bodies)

    def write(node: Node, args: list[Value]) -> list[Value]:
        if (port := choosing_port(node)) is None:
            return copy(node, args)
        loop = _loop(node.bodies[0], node.op["sequences"], port, tuple(arg.type for arg in args), keep)
        return copy(node, args) if loop.signature.conditions else builder.inline(loop, args, copy)

    return builder.finish(builder.inline(program, builder.inputs_of(program), write), program.signature)


@memoized
def _loop(
    body: Program, sequences: int, port: int, types: Sequence[TensorType], keep: Keep | None
) -> Program:
    graph = trace_graph(partial(_by_choice, body, sequences, port), types, definition=True)
    return lower(Checker().graph(graph, types), keep=keep, nested=True)


def _by_choice(body: Program, sequences: int, port: int, *operands: Wire) -> list[Wire]:
    count, order = shape_of(operands[port])[0], emit("argsort", operands[port], axis=0)
    choices = gather(operands[port], order, 0)
    ends = emit("count_before", choices, choices, side="right")
    mapped = tuple(at < sequences and at != port for at in range(len(operands)))

    def group(start: Wire, results: list[Wire], rows: Wire) -> list[Wire]:
        rounds = gather(order, start + positions(size := rows.type.size), 0)
        args = [gather(x, rounds, 0) if flag else x for x, flag in zip(operands, mapped)]
        args[port] = gather(choices, start, 0)
        values = run_batched(body, args, mapped, size, (True,) * len(results))
        return [emit("scatter", old, rounds, new, axis=0, mode="set") for old, new in zip(results, values)]

    def step(carry: tuple[Wire, list[Wire]]) -> tuple[Wire, list[Wire]]:
        end = gather(ends, carry[0], 0)
        return end, control.with_size(end - carry[0], partial(group, *carry), _GROUP, count)

    zeros = [broadcast(cast(0, t.dtype), (count, *t.shape)) for t in types_of(body, body.outputs)]
    results: list[Wire] = control.while_loop(lambda carry: carry[0] < count, step, (np.int64(0), zeros))[1]
    return results
