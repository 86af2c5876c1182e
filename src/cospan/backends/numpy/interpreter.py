"""The NumPy domain: the interpreter."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.numpy.blocking import BLOCK, blocked_stretches, has_rows
from cospan.backends.numpy.peepholes import SHORTCUTS, Known, idiom
from cospan.backends.numpy.unrolling import failed_step, unrolled
from cospan.ir.attributes import dims_of, with_sizes
from cospan.ir.dce import live_steps
from cospan.ir.evaluate import evaluate, last_uses
from cospan.ir.op import Primitive
from cospan.ir.program import Node, Program, symbols_in
from cospan.ir.traits import Trait
from cospan.support.caches import BoundedCache, Memo
from cospan.support.errors import CospanError, located
from cospan.types.dims import substitute
from cospan.types.fixed import OutOfRange
from cospan.types.tensors import TensorType

Array = NDArray[Any]
Sizes = Mapping[str, int]
Function = Callable[..., Any]

_MAX_PRECOMPUTED = 1 << 16
_MIN_REUSED = 1 << 10
_MAX_UNROLLED = 5000
_MAX_ROW_BODIES = 1024
RUNS_BEFORE_UNROLLING = 32  # By then the loop has cost about what unrolling it does.


@dataclass(slots=True)
class _Call:
    """A node, ready to run. `function` gives one array, or a sequence of them if there are `several`."""

    function: Function
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    several: bool
    node: Node


@dataclass
class _Plan:
    steps: list[_Call]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    wire_count: int
    memo: Memo = field(default_factory=dict)


class Interpreter:
    """Runs a program at given sizes. What does not depend on its inputs is worked out once, here.

    With `every_wire`, every node runs and no array is reused, so that a call can fill a list of `values`.
    """

    def __init__(self, program: Program, sizes: Sizes | None = None, every_wire: bool = False) -> None:
        self.sizes = sizes or {}
        self.types = program.types
        self.paths: list[str] = []
        known: dict[int, Any] = {}
        loaded, calls = [], []
        for node in program.steps if every_wire else live_steps(program):
            if node.op.kind == "load":
                self.paths.append(node.op["path"])
                loaded.append(node.outputs[0])
                continue
            shortcut = SHORTCUTS.get(node.op.kind)
            call = _Call(
                (shortcut and shortcut(node, self.shape_on, known)) or self.function(node),
                node.inputs,
                node.outputs,
                bool(node.bodies) or len(node.outputs) != 1,
                node,
            )
            if node.op.kind == "constant" or (
                all(wire in known for wire in node.inputs) and self.is_cheap(node)
            ):
                with np.errstate(all="ignore"):
                    known[node.outputs[0]] = self.apply(call, [known[wire] for wire in node.inputs])[0]
            else:
                calls.append(call)
        if not every_wire:
            calls = self.with_idioms(calls, known, program.outputs)
        self.constants = list(known.values())
        self.plan = _Plan(calls, (*program.inputs, *loaded, *known), program.outputs, program.wire_count)
        self.borrowed = [True] * len(program.outputs)
        self._runs = 0
        self._unrolled: Callable[..., list[Array]] | None = None
        if not every_wire:
            self.plan = self.in_blocks(self.plan)
            self.borrowed = self.reuse_arrays(self.plan)

    @np.errstate(all="ignore")
    def __call__(
        self,
        inputs: Sequence[Array],
        params: Mapping[str, Array] | None = None,
        values: list[Any] | None = None,
    ) -> list[Array]:
        """The outputs, which share no memory with anything else."""
        arrays = [*inputs, *[params[path] for path in self.paths]] if params else inputs
        results = (
            self.run(arrays)
            if values is None
            else evaluate(self.plan, self, [*arrays, *self.constants], values)
        )
        return [
            np.array(result) if copy else np.asarray(result) for result, copy in zip(results, self.borrowed)
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """As a body: the outputs may be views of the inputs."""
        if self._unrolled is None:
            results = evaluate(self.plan, self, [*inputs, *self.constants])
            self._runs += 1
            if self._runs >= RUNS_BEFORE_UNROLLING and len(self.plan.steps) <= _MAX_UNROLLED:
                self._unrolled = unrolled(self.plan)
            return results
        try:
            return self._unrolled(*inputs, *self.constants)
        except _FAILURES as error:
            _locate(error, failed_step(self.plan, error))
            raise

    def apply(self, call: _Call, args: Sequence[Any]) -> Sequence[Any]:
        try:
            return call.function(*args) if call.several else (call.function(*args),)
        except _FAILURES as error:
            _locate(error, call)
            raise

    def shape(self, type: TensorType) -> tuple[Any, ...]:
        return tuple([substitute(size, self.sizes) for size in type.shape]) if self.sizes else type.shape

    def shape_on(self, wire: int) -> tuple[int, ...]:
        return self.shape(self.types[wire])

    def is_cheap(self, node: Node) -> bool:
        """Whether it may run ahead of time: it is small, and cannot fail in a branch that is never taken."""
        may_fail = node.bodies or node.op.has(Trait.MAY_RAISE)
        return not may_fail and math.prod(self.shape(node.types[0])) <= _MAX_PRECOMPUTED

    def function(self, node: Node) -> Function:
        op = node.op
        if op.kind in CONTROL:
            return CONTROL[op.kind](node, self)
        if not isinstance(op.operation, Primitive) or op.operation.impl is None:
            raise CospanError(f"the interpreter cannot run {op.name}", node.origin)
        function = op.operation.impl(**(with_sizes(op, self.sizes) if self.sizes else op).attrs)
        if op.operation.is_users:
            return self.verified(node, function)
        dtype = node.types[0].dtype
        if dtype.name == "bf16":  # Some of its loops give f32.
            return lambda *args: function(*args).astype(dtype.numpy, copy=False)
        return function if dtype.bits == 16 else getattr(function, "unwidened", function)

    def verified(self, node: Node, function: Function) -> Function:
        """A user's primitive sees read-only arrays, and must give what its type rule promised."""

        def run(*args: Array) -> Any:
            results = function(*(np.broadcast_to(arg, arg.shape) for arg in args))
            arrays = [np.array(result) for result in ([results] if len(node.types) == 1 else results)]
            arrays = [x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")) for x in arrays]
            found = [(array.dtype, array.shape) for array in arrays]
            if found != [(type.dtype.numpy, self.shape(type)) for type in node.types]:
                gave = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in found)
                cause = (
                    f"{node.op.name} gave {gave}, but its type rule says {', '.join(map(str, node.types))}"
                )
                raise CospanError(cause, node.origin)
            return arrays[0] if len(node.types) == 1 else arrays

        return run

    def with_idioms(self, calls: list[_Call], known: Known, outputs: Sequence[int]) -> list[_Call]:
        """The calls with one for each idiom, less those that only an idiom read."""
        makers = {call.outputs[0]: call.node for call in calls if not call.several}
        live, kept = set(outputs), []
        for call in reversed(calls):
            if live.isdisjoint(call.outputs):
                continue
            if step := idiom(call.node, self.shape_on, known, makers):
                call = _Call(*step, call.outputs, False, replace(call.node, inputs=step[1]))
            live.update(call.inputs)
            kept.append(call)
        return kept[::-1]

    def in_blocks(self, plan: _Plan) -> _Plan:
        """The plan with one step for each stretch that is quicker a few rows at a time."""
        if not any(math.prod(self.shape(type)) > BLOCK for type in set(self.types)):
            return plan
        steps, done = [], 0
        for stretch, height in blocked_stretches([call.node for call in plan.steps], self.shape_on):
            calls = plan.steps[stretch.start : stretch.stop]
            dead = {wire for index in stretch for wire in last_uses(plan)[index]}
            steps += [*plan.steps[done : stretch.start], self.blockwise(calls, dead, height)]
            done = stretch.stop
        return _Plan(steps + plan.steps[done:], plan.inputs, plan.outputs, plan.wire_count)

    def blockwise(self, calls: list[_Call], dead: set[int], height: int) -> _Call:
        made = dict.fromkeys(call.outputs[0] for call in calls)
        by_rows = {
            wire: has_rows(wire, call.node, self.shape_on)
            for call in calls
            for wire in call.inputs
            if wire not in made
        }
        kept = tuple(wire for wire in made if wire not in dead)
        self.reuse_arrays(_Plan(calls, tuple(by_rows), kept, 0))
        # Numbered afresh, so that a block does not pay for the wires of the whole program.
        local = {wire: number for number, wire in enumerate((*by_rows, *made))}.__getitem__
        steps = [
            replace(c, inputs=(*map(local, c.inputs),), outputs=(*map(local, c.outputs),)) for c in calls
        ]
        block = _Plan(steps, (*map(local, by_rows),), (*map(local, kept),), len(by_rows) + len(made))

        def run(*args: Array) -> list[Array]:
            results = [np.empty(self.shape_on(wire), self.types[wire].dtype.numpy) for wire in kept]
            for start in range(0, len(results[0]), height):
                rows = slice(start, start + height)
                parts = [arg[rows] if cut else arg for arg, cut in zip(args, by_rows.values())]
                for result, part in zip(results, evaluate(block, self, parts)):
                    result[rows] = part
            return results

        return _Call(run, tuple(by_rows), kept, True, calls[0].node)

    def reuse_arrays(self, plan: _Plan) -> list[bool]:
        """Lets a ufunc write over an operand that it is the last to see. Says which outputs need a copy."""
        owned: set[int] = set()
        for call, dead in zip(plan.steps, last_uses(plan)):
            node, ufunc = call.node, call.function
            # A user's function may keep its arguments.
            if node.op.has(Trait.VIEW) or node.bodies or node.op.operation.is_users:
                owned.difference_update(call.inputs)
                continue
            if isinstance(ufunc, np.ufunc) and math.prod(self.shape(node.types[0])) >= _MIN_REUSED:
                for port, wire in enumerate(call.inputs):
                    if wire in dead and wire in owned and self.types[wire] == node.types[0]:
                        call.function = _overwriting(ufunc, port, len(call.inputs))
            owned.update(call.outputs)
        borrowed = []
        for wire in plan.outputs:
            borrowed.append(wire not in owned)
            owned.discard(wire)
        return borrowed


_FAILURES = IndexError, ValueError, ArithmeticError, AssertionError, RuntimeError, UnboundLocalError


def _locate(error: Exception, call: _Call) -> None:
    """Raises NumPy's complaint about a primitive again, with the user's line."""
    if isinstance(error, OutOfRange) and call.node.op.kind == "guard":
        raise OutOfRange(call.node.op["message"], call.node.origin) from None
    if (
        isinstance(error, np.linalg.LinAlgError)
        and not call.node.bodies
        and not call.node.op.operation.is_users
    ):
        raise np.linalg.LinAlgError(located(str(error), call.node.origin)) from None
    is_located = isinstance(error, IndexError | ValueError) or call.node.op.kind == "guard"
    if is_located and not call.several and not call.node.op.operation.is_users:
        kind: type[Exception] = IndexError if isinstance(error, IndexError) else ValueError
        kind = type(error) if call.node.op.kind == "guard" else kind
        raise kind(located(str(error), call.node.origin)) from None


def _overwriting(ufunc: np.ufunc, port: int, count: int) -> Function:
    if count == 1:
        return lambda x: ufunc(x, out=x)
    return (lambda x, y: ufunc(x, y, out=y)) if port else lambda x, y: ufunc(x, y, out=x)


def _cond(node: Node, outer: Interpreter) -> Function:
    # A branch that is never taken may make no sense at these sizes.
    branch = functools.cache(lambda side: Interpreter(node.bodies[side], outer.sizes))
    return lambda flag, *args: branch(0 if flag else 1).run(args)


def _scan(node: Node, outer: Interpreter) -> Function:
    body, carries = Interpreter(node.bodies[0], outer.sizes), node.op["carries"]
    stop = carries + node.op["sequences"]

    def run(*args: Array) -> list[Array]:
        carry, sequences, rest = args[:carries], args[carries:stop], args[stop:]
        stacks = [np.empty(outer.shape(type), type.dtype.numpy) for type in node.types[carries:]]
        for index in range(len(sequences[0]))[:: -1 if node.op["reverse"] else 1]:
            results = body.run([*carry, *(sequence[index, ...] for sequence in sequences), *rest])
            carry = tuple(results[:carries])
            for stack, row in zip(stacks, results[carries:]):
                stack[index] = row
        return [*carry, *stacks]

    return run


def _while_loop(node: Node, outer: Interpreter) -> Function:
    test, body = (Interpreter(program, outer.sizes) for program in node.bodies)

    def run(*args: Array) -> list[Array]:
        carry, rest = list(args[: node.op["carries"]]), args[node.op["carries"] :]
        while test.run([*carry, *rest])[0]:
            carry = body.run([*carry, *rest])
        return carry

    return run


def _with_size(node: Node, outer: Interpreter) -> Function:
    @functools.lru_cache(_MAX_ROW_BODIES)
    def body(size: int) -> Interpreter:
        return Interpreter(node.bodies[0], {**outer.sizes, node.op["symbol"]: size})

    return lambda size, *args: body(int(size)).run(args)


def _each_row(node: Node, outer: Interpreter) -> Function:
    # Apart from where it cuts its arguments, a body is the same for all rows of one length.
    (body,), names = node.bodies, [str(symbol) for symbol in node.op["symbols"]]
    slices = (step for step in body.steps if step.op.kind == "slice" and step.op["step"] == 1)
    cuts = [step for step in slices if step.inputs[0] in body.inputs and dims_of(step.op)]
    steps = [step for step in body.steps if step not in cuts]
    rest = replace(body, steps=steps, inputs=(*body.inputs, *(cut.outputs[0] for cut in cuts)))
    telling = [str(symbol) for symbol in symbols_in(rest) if str(symbol) in names]
    sources = [body.inputs.index(cut.inputs[0]) for cut in cuts]
    ready: BoundedCache[tuple[int, ...], Interpreter] = BoundedCache(_MAX_ROW_BODIES)

    def run(table: Array, *args: Array) -> list[Array]:
        results = [np.empty(outer.shape(type), type.dtype.numpy) for type in node.types]
        for row in table.tolist():
            sizes = {**outer.sizes, **dict(zip(names, row, strict=True))}
            if (interpreter := ready.get(key := tuple(sizes[name] for name in telling))) is None:
                interpreter = ready[key] = Interpreter(rest, sizes)
            parts = []
            for cut, source in zip(cuts, sources, strict=True):
                start, size = substitute(cut.op["start"], sizes), substitute(cut.op["size"], sizes)
                parts.append(args[source][(*[slice(None)] * cut.op["axis"], slice(start, start + size))])
            for result, part, first in zip(results, interpreter.run([*args, *parts]), node.op["starts"]):
                start = substitute(first, sizes)
                result[start : start + len(part)] = part
        return results

    return run


CONTROL: dict[str, Callable[[Node, Interpreter], Function]] = {
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
    "with_size": _with_size,
    "each_row": _each_row,
}
"""For each kind of node with bodies, what makes its function."""
