"""The Array API domain: wires carry another library's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

from cospan.backends.array_api import axes, elementwise
from cospan.backends.array_api.context import Faults, RuleContext, holds, size_at
from cospan.backends.array_api.library import LAYERS, Array, Body, Library
from cospan.backends.array_api.routines import ROUTINES
from cospan.backends.array_api.windows import CONVOLUTIONS, WINDOWS, by_kernel
from cospan.ir.dce import live_steps, without_dead_code
from cospan.ir.evaluate import evaluate
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.support.errors import CospanError

_ARITHMETIC = ("add", "subtract", "multiply", "divide")

_SMOOTH = frozenset(
    ("multiply", "square", "exp", "tanh", "erf", "sin", "cos", "gelu", *LAYERS, *CONVOLUTIONS)
)
"""Where these stay moderate, a library's own slopes are finite and equal to ours, so they make no NaN."""

_ONE = frozenset((*LAYERS, *WINDOWS))
"""The definitions that a library may have as one operation."""

Linear = Callable[[tuple[bool, ...], bool], Program]
"""`linear(wanted, backwards)` is the program of a node's `Derivative`."""


class Autograd(NamedTuple):
    """The passes that make a library's own differentiation follow our rules."""

    derivatives: Callable[[Program], Mapping[Node, Linear]]
    """For the nodes whose derivative cannot be left to the library."""
    gated: Callable[[Program], Program]
    """The program that comes nearest to that in a library that `drops_derivatives`."""


class Arrays:
    """One run of one program, or of a body in it."""

    def __init__(
        self,
        program: Program,
        library: Library,
        sizes: Mapping[str, Any],
        params: Mapping[str, Array],
        faults: Faults,
        autograd: Autograd | None = None,
        zero: Array = None,
    ) -> None:
        """Given `zero`, float arithmetic is made `opaque` to the compiler that traces the run."""
        self.program = without_dead_code(program)
        if autograd and library.drops_derivatives():
            self.program = autograd.gated(self.program)
        self.library, self.sizes, self.params, self.faults = library, sizes, params, faults
        self.autograd, self.zero = autograd, zero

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
        if self.autograd and any(map(self.library.may_have_gradient, args)):
            linear = self.autograd.derivatives(self.program).get(node)
            if linear and not self.library.drops_derivatives():
                return self._with_own_rule(node, args) or self._with_our_rule(node, linear, args)
        return self._compute(node, args)

    def _compute(self, node: Node, args: Sequence[Array]) -> list[Array]:
        kind = node.op.kind
        if self.zero is not None and kind in _ARITHMETIC and node.types[0].dtype.is_float:
            args = self.library.opaque(kind, args[0], args[1], self.zero)
        if kind in _RULES:
            return [_RULES[kind](self.ctx(node), *args)]
        return _STRUCTURE.get(kind, _definition)(self, node, args)

    def _plain(self) -> Arrays:
        plain = copy(self)
        plain.autograd = None
        return plain

    def _with_own_rule(self, node: Node, args: Sequence[Array]) -> list[Array] | None:
        """The results with the library's own derivative, which is quicker, if these values allow that."""
        library, kind = self.library, node.op.kind
        if kind not in _SMOOTH or not library.can_inspect():
            return None
        y = _as_one_operation(self, node, args) if kind in _ONE else self._plain()._compute(node, args)[0]
        # A gelu hides an operand that is far below 0.
        is_safe = (
            y is not None and library.is_moderate(y) and (kind != "gelu" or library.is_moderate(args[0]))
        )
        return [y] if is_safe else None

    def _with_our_rule(self, node: Node, linear: Linear, args: Sequence[Array]) -> list[Array]:
        library, sizes, autograd, plain = self.library, self.sizes, self.autograd, self._plain()

        def compute(args: Sequence[Array]) -> list[Array]:
            results = plain._compute(node, args)
            return [
                library.copy(y) if library.is_mutable and any(y is x for x in args) else y for y in results
            ]

        def derivative(wanted: tuple[bool, ...], backwards: bool, values: Sequence[Array]) -> list[Array]:
            run = Arrays(linear(wanted, backwards), library, sizes, {}, Faults(library), autograd)
            with library.scope():
                return run.run(values)

        return library.with_derivative(compute, args, derivative)

    def ctx(self, node: Node) -> RuleContext:
        program, library = self.program, self.library
        return RuleContext(node, program.types, library, library.xp, program, self.sizes, self.faults)

    def body(self, program: Program) -> Body:
        return Arrays(
            program, self.library, self.sizes, self.params, self.faults, self.autograd, self.zero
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


def supports(node: Node) -> bool:
    return node.op.kind in KINDS


def require_rules(program: Program, library: Library) -> None:
    """Refuses a program with a box whose meaning is NumPy code, as a user's own primitive's is."""
    for node in live_steps(program):
        if not supports(node) and not node.bodies:
            cause = f"{node.op.name} runs only on NumPy arrays, not on those of {library.name}"
            raise CospanError(cause, node.origin)
        for body in node.bodies:
            require_rules(body, library)


def _is_fresh(op: Op) -> bool:
    """Whether the result never shares memory with an operand."""
    return op.has(Trait.COMPARISON | Trait.FLOATING) or op.kind in (*_ARITHMETIC, "where", "matmul", *_ONE)


@memoized
def _borrowed(program: Program) -> list[bool]:
    owned = {node.outputs[0] for node in program.steps if _is_fresh(node.op)}
    return [wire not in owned or wire in program.outputs[:port] for port, wire in enumerate(program.outputs)]


@memoized
def _kept_constant(program: Program, node: Node, library: Library) -> Array:
    return library.from_numpy(node.op["value"].array)


def _constant(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    if run.library.is_tracing():
        return [run.library.from_numpy(node.op["value"].array)]
    return [_kept_constant(run.program, node, run.library)]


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


def _as_one_operation(run: Arrays, node: Node, args: Sequence[Array]) -> Array | None:
    """None if the body of the definition must run."""
    if node.op.kind in WINDOWS:
        return by_kernel(run.ctx(node), args)
    dtype = node.types[0].dtype
    is_uniform = dtype.is_float and all(run.program.types[wire].dtype is dtype for wire in node.inputs)
    return run.library.layer(node.op, args) if is_uniform else None


def _layer(run: Arrays, node: Node, args: Sequence[Array]) -> list[Array]:
    result = _as_one_operation(run, node, args)
    return _definition(run, node, args) if result is None else [result]


_RULES = elementwise.RULES | axes.RULES
_STRUCTURE: dict[str, Callable[[Arrays, Node, Sequence[Array]], list[Array]]] = {
    "constant": _constant,
    "load": lambda run, node, args: [run.params[node.op["path"]]],
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
    "stop_gradient": lambda run, node, args: _definition(run, node, list(map(run.library.detached, args))),
    **dict.fromkeys(_ONE, _layer),
    **dict.fromkeys(ROUTINES, lambda run, node, args: list(ROUTINES[node.op.kind](run.ctx(node), *args))),
}

KINDS = frozenset((*_RULES, *_STRUCTURE))
"""What has a rule: the primitives, the guard of fixed point, and the definitions that need one."""
