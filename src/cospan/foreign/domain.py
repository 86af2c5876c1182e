"""The Array API domain: wires carry another library's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cospan.errors import CospanError, located
from cospan.foreign import axes, elementwise
from cospan.foreign.gradients import STEERING, pullback_of
from cospan.foreign.layers import LAYERS, as_one_operation
from cospan.foreign.library import Array, Body, Library
from cospan.foreign.site import Faults, Site, holds, size_at
from cospan.foreign.untaken import GATE, with_gates
from cospan.interpret.evaluate import evaluate
from cospan.interpret.program import Node, Program, live_steps
from cospan.ops.elementwise import COMPARISONS, FLOATING
from cospan.ops.op import Op

_FRESH = frozenset(
    (*COMPARISONS, *FLOATING, "add", "subtract", "multiply", "divide", "where", "matmul", *LAYERS)
)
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
    ) -> None:
        if "live" not in program.memo:
            program.memo["live"] = with_gates(program)
        self.program: Program = program.memo["live"]
        self.library, self.sizes, self.params, self.faults = library, sizes, params, faults

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return evaluate(self.program, self, inputs)

    def results(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, which share no memory with anything else."""
        with self.library.quiet():
            outputs = self.run(inputs)
        if not self.library.is_mutable:
            return outputs
        return [self.library.copy(x) if copy else x for x, copy in zip(outputs, _borrowed(self.program))]

    def apply(self, node: Node, args: Sequence[Array]) -> Sequence[Array]:
        kind = node.op.kind
        if kind in _RULES:
            return (_RULES[kind](self.site(node), *args),)
        return _STRUCTURE[kind](self, node, args)

    def site(self, node: Node) -> Site:
        return Site(self.library, self.library.xp, self.program, node, self.sizes, self.faults)

    def body(self, program: Program) -> Body:
        return Arrays(program, self.library, self.sizes, self.params, self.faults).run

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
        if node.op.kind not in KINDS:
            cause = f"{node.op.name} runs only on NumPy arrays, not on those of {library.name}"
            raise CospanError(located(cause, node.origin))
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


def _steered(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    """The framework sees no path from the operands to the results, except the box's own rule."""
    library = run.library
    results = run.body(node.bodies[0])(list(map(library.detached, args)))
    if node.op.kind == "stop_gradient":
        return results

    def pull(values: Sequence[Array]) -> list[Array]:
        return Arrays(pullback_of(node), library, run.sizes, {}, Faults(library)).run(values)

    return library.with_pullback(args, results, pull)


def _layer(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    result = as_one_operation(run.site(node), args)
    return run.body(node.bodies[0])(args) if result is None else [result]


def _root_of_sum(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    """A norm has a corner at 0, where its slope counts as 0. Each mode of differentiation needs one gate."""
    is_smooth = args[0] != 0
    (root,) = run.body(node.bodies[0])([run.library.gated(is_smooth, args[0], True)])
    return [run.library.gated(is_smooth, root, True)]


def _where(site: Site, flag: Array, if_true: Array, if_false: Array) -> Array:
    if GATE in site.node.op.attrs:
        return site.library.gated(flag, if_true, site[GATE])
    return site.xp.where(flag, if_true, if_false)


def stays_closed(op: Op) -> bool:
    """Whether a definition is to reach the domain as one node."""
    return op.kind in STEERING or op.kind in LAYERS


_RULES = elementwise.RULES | axes.RULES | {"where": _where}
_STRUCTURE: dict[str, Callable[[Arrays, Node, Sequence[Array]], list[Array]]] = {
    "constant": _constant,
    "load": lambda run, node, args: [run.params[node.op["path"]]],
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
    **dict.fromkeys(STEERING, _steered),
    **dict.fromkeys(LAYERS, _layer),
    "root_of_sum": _root_of_sum,
}

KINDS = frozenset((*_RULES, *_STRUCTURE))
"""What has a rule: the primitives, the guard of fixed point, and the definitions that stay closed."""
