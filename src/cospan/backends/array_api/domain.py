"""The Array API domain: wires carry another library's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from cospan.backends.array_api import axes, elementwise
from cospan.backends.array_api.context import Faults, RuleContext, holds, size_at
from cospan.backends.array_api.layers import LAYERS, as_one_operation
from cospan.backends.array_api.library import Array, Body, Library
from cospan.ir.dce import live_steps
from cospan.ir.evaluate import evaluate
from cospan.ir.program import Node, Program
from cospan.ops.elementwise import COMPARISONS, FLOATING
from cospan.passes.derivatives.autograd import derivative, ruled_nodes
from cospan.support.errors import CospanError

_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_FRESH = frozenset((*COMPARISONS, *FLOATING, *_ARITHMETIC, "where", "matmul", *LAYERS))
"""The kinds whose result never shares memory with an operand."""


class Arrays:
    """One run of one program, or of a body in it."""

    def __init__(
        self,
        program: Program,
        library: Library,
        sizes: Mapping[str, Any],
        params: Mapping[str, Array],
        faults: Faults,
        differentiable: bool = True,
        zero: Array = None,
    ) -> None:
        """Given `zero`, float arithmetic is made `opaque` to the compiler that traces the run."""
        if "live" not in program.memo:
            program.memo["live"] = replace(program, steps=live_steps(program))
        self.program: Program = program.memo["live"]
        self.library, self.sizes, self.params, self.faults = library, sizes, params, faults
        self.differentiable, self.zero = differentiable, zero

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return evaluate(self.program, self, inputs)

    def results(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, which share no memory with anything else."""
        with self.library.scope():
            outputs = self.run(inputs)
        if not self.library.is_mutable:
            return outputs
        return [self.library.copy(x) if shared else x for x, shared in zip(outputs, _borrowed(self.program))]

    def apply(self, node: Node, args: Sequence[Array]) -> Sequence[Array]:
        if self.differentiable and any(map(self.library.may_have_gradient, args)):
            if "ruled" not in self.program.memo:
                self.program.memo["ruled"] = ruled_nodes(self.program)
            if (alone := self.program.memo["ruled"].get(node)) is not None:
                return self._with_our_rule(node, alone, args)
        return self._compute(node, args)

    def _compute(self, node: Node, args: Sequence[Array]) -> list[Array]:
        kind = node.op.kind
        if self.zero is not None and kind in _ARITHMETIC and node.types[0].dtype.is_float:
            args = self.library.opaque(kind, args[0], args[1], self.zero)
        if kind in _RULES:
            return [_RULES[kind](self.ctx(node), *args)]
        return _STRUCTURE.get(kind, _definition)(self, node, args)

    def _with_our_rule(self, node: Node, alone: Program, args: Sequence[Array]) -> list[Array]:
        library, sizes = self.library, self.sizes
        plain = copy(self)
        plain.differentiable = False

        def compute(args: Sequence[Array]) -> list[Array]:
            results = plain._compute(node, args)
            return [
                library.copy(y) if library.is_mutable and any(y is x for x in args) else y for y in results
            ]

        def linear(wanted: tuple[bool, ...], backwards: bool, values: Sequence[Array]) -> list[Array]:
            with library.scope():
                return Arrays(derivative(alone, wanted, backwards), library, sizes, {}, Faults(library)).run(
                    values
                )

        return library.with_derivative(compute, args, linear)

    def ctx(self, node: Node) -> RuleContext:
        return RuleContext(self.library, self.library.xp, self.program, node, self.sizes, self.faults)

    def body(self, program: Program) -> Body:
        return Arrays(
            program, self.library, self.sizes, self.params, self.faults, self.differentiable, self.zero
        ).run

    def with_faults(
        self, control: Callable[..., list[Array]], port: int, args: Sequence[Array], read: Sequence[Array]
    ) -> list[Array]:
        """Calls `control(carrying, args)`, which wraps each of its bodies in `carrying`, and reads `read`.

        A traced body can tell of a fault only through its results, so there the code travels at `port`.
        """
        faults = self.faults
        if not self.library.stages_control:
            return control(lambda body: body, args)

        read = [*read, faults.current()]

        def carrying(body: Body) -> Body:
            def run(args: Sequence[Array]) -> list[Array]:
                faults.code = args[port]
                results = body([*args[:port], *args[port + 1 :]])
                return self.library.varying([*results[:port], faults.code, *results[port:]], read)

            return run

        first = [*args[:port], faults.current(), *args[port:]]
        results = control(carrying, self.library.varying(first, read))
        faults.code = results.pop(port)
        return results


def require_rules(program: Program, library: Library) -> None:
    """Refuses a program with a box whose meaning is NumPy code, as a user's own primitive's is."""
    for node in live_steps(program):
        if node.op.kind not in KINDS and not node.bodies:
            cause = f"{node.op.name} runs only on NumPy arrays, not on those of {library.name}"
            raise CospanError(cause, node.origin)
        for body in node.bodies:
            require_rules(body, library)


def _borrowed(program: Program) -> list[bool]:
    if "borrowed" not in program.memo:
        owned = {node.outputs[0] for node in program.steps if node.op.kind in _FRESH}
        flags = program.memo["borrowed"] = []
        for wire in program.outputs:
            flags.append(wire not in owned)
            owned.discard(wire)
    borrowed: list[bool] = program.memo["borrowed"]
    return borrowed


def _constant(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    if run.library.is_tracing():
        return [run.library.from_numpy(node.op["value"].array)]
    if (key := (run.library, node)) not in run.program.memo:
        run.program.memo[key] = run.library.from_numpy(node.op["value"].array)
    return [run.program.memo[key]]


def _cond(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    for body, other in zip(node.bodies, node.bodies[::-1]):
        # Both branches would be traced, but this one is never taken at these sizes.
        if not all(holds(condition, run.sizes) for condition in body.signature.conditions):
            return run.body(other)(args[1:])

    def control(carrying: Callable[[Body], Body], operands: Sequence[Array]) -> list[Array]:
        if_true, if_false = (carrying(run.body(body)) for body in node.bodies)
        return run.library.cond(args[0], if_true, if_false, operands)

    return run.with_faults(control, 0, args[1:], args)


def _scan(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    carries = node.op["carries"]
    stop = carries + node.op["sequences"]
    if args[carries].shape[0] == 0:
        shapes = [([size_at(size, run.sizes) for size in type.shape], type.dtype) for type in node.types]
        return [*args[:carries], *(run.library.full(shape, 0, dtype) for shape, dtype in shapes[carries:])]
    body = run.body(node.bodies[0])

    def control(carrying: Callable[[Body], Body], carry: Sequence[Array]) -> list[Array]:
        step = carrying(lambda values: body([*values, *args[stop:]]))
        return run.library.scan(step, carry, args[carries:stop], node.op["reverse"])

    return run.with_faults(control, 0, args[:carries], args)


def _while_loop(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    (test, body), rest = map(run.body, node.bodies), args[node.op["carries"] :]

    def tested(carry: Sequence[Array]) -> list[Array]:
        (flag,) = test([*carry, *rest])
        # After a fault the values mean nothing, and might never end the loop.
        return [flag if run.faults.code is None else flag & (run.faults.code == 0), *carry]

    def control(carrying: Callable[[Body], Body], state: Sequence[Array]) -> list[Array]:
        return run.library.while_loop(carrying(lambda state: tested(body([*state[1:], *rest]))), state)

    return run.with_faults(control, 1, tested(args[: node.op["carries"]]), args)[1:]


def _definition(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    return run.body(node.bodies[0])(args)


def _layer(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    result = as_one_operation(run.ctx(node), args)
    return _definition(run, node, args) if result is None else [result]


_RULES = elementwise.RULES | axes.RULES | {"where": lambda ctx, *args: ctx.xp.where(*args)}
_STRUCTURE: dict[str, Callable[[Arrays, Node, Sequence[Array]], list[Array]]] = {
    "constant": _constant,
    "load": lambda run, node, args: [run.params[node.op["path"]]],
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
    "stop_gradient": lambda run, node, args: _definition(run, node, list(map(run.library.detached, args))),
    **dict.fromkeys(LAYERS, _layer),
}

KINDS = frozenset((*_RULES, *_STRUCTURE))
"""What has a rule: the primitives, the guard of fixed point, and the definitions that need one."""
