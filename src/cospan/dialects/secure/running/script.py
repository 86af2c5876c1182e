"""One party's program as steps to run: draws, segments, sends, receives, and the loops around them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cospan.dialects.secure.messages import TOKEN, key_stream
from cospan.dialects.secure.running.segments import Array, Segment, segment_of
from cospan.ir.evaluate import last_uses
from cospan.ir.program import Node, Program
from cospan.types.dims import Dim, substitute
from cospan.types.tensors import TensorType

Layout = tuple[np.dtype[Any], tuple[int, ...]]

_TOKEN = np.zeros(0, np.uint8)


class Awaited(NamedTuple):
    """The next message from a party, which holds arrays of these dtypes and shapes."""

    sender: str
    layouts: list[Layout]


Running = Generator[Awaited | None, Sequence[Array], list[Array]]
"""Stops for each message that it needs, is sent its arrays, and returns its results.

It also stops, with None, before a branch or a loop that has messages and after each of its bodies,
where the parties may keep step.
"""


@dataclass
class Context:
    sizes: Mapping[str, int]
    send: Callable[[str, Sequence[Array]], None]
    native: bool | None = None

    def layout(self, type: TensorType) -> Layout:
        shape: Any = tuple(substitute(size, self.sizes) for size in type.shape)
        return type.dtype.numpy, shape


class _Step(NamedTuple):
    work: Node | Segment
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: tuple[Script, ...] = ()


@dataclass
class _Code:
    steps: list[_Step]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    wire_count: int
    memo: dict[Any, Any] = field(default_factory=dict)


def _talks(node: Node) -> bool:
    if node.bodies:
        return bool(node.types) and node.types[0] is TOKEN
    return node.op.kind in ("send", "receive")


class Script:
    def __init__(self, program: Program, dims: Mapping[str, Dim]) -> None:
        self._program, self._dims = program, dims
        self._constants = {node.outputs[0]: node for node in program.steps if node.op.kind == "constant"}
        self._last_read = {wire: k for k, node in enumerate(program.steps) for wire in node.inputs}
        self._last_read.update(dict.fromkeys(program.outputs, len(program.steps)))
        steps: list[_Step] = []
        pending: list[Node] = []
        for position, node in enumerate(program.steps):
            if _talks(node):
                steps += self._segment(pending, position)
                steps.append(
                    _Step(node, node.inputs, node.outputs, tuple(Script(b, dims) for b in node.bodies))
                )
                pending = []
            elif node.op.kind == "key_stream":
                steps.append(_Step(node, node.inputs, node.outputs))
            elif node.op.kind != "constant":
                pending.append(node)
        steps += self._segment(pending, len(program.steps))
        self._code = _Code(steps, program.inputs, program.outputs, program.wire_count)

    @property
    def segments(self) -> list[Segment]:
        steps = self._code.steps
        own = [step.work for step in steps if isinstance(step.work, Segment)]
        return own + [segment for step in steps for body in step.bodies for segment in body.segments]

    def _segment(self, nodes: list[Node], end: int) -> list[_Step]:
        """Each has its own copy of the constants, which can then be compiled in."""
        if not nodes:
            return []
        made = [wire for node in nodes for wire in node.outputs]
        read = dict.fromkeys(wire for node in nodes for wire in node.inputs)
        own = set(made)
        inputs = tuple(wire for wire in read if wire not in own and wire not in self._constants)
        outputs = tuple(wire for wire in made if self._last_read.get(wire, -1) >= end)
        constants = [self._constants[wire] for wire in read if wire in self._constants]
        part = Program([*constants, *nodes], inputs, outputs, self._program.types)
        return [_Step(segment_of(part, self._dims), inputs, outputs)]

    def run(self, inputs: Sequence[Array], context: Context) -> Running:
        code = self._code
        values = {wire: node.op["value"].array for wire, node in self._constants.items()}
        values.update(zip(code.inputs, inputs, strict=True))
        for step, dead in zip(code.steps, last_uses(code)):
            work, args = step.work, [values[wire] for wire in step.inputs]
            if isinstance(work, Segment):
                results = work.run(args, context.sizes, context.native)
            elif work.op.kind == "key_stream":
                results = [
                    key_stream(args[0], work.op["stream"], context.layout(work.types[0])[1], work.op["dtype"])
                ]
            elif work.op.kind == "send":
                context.send(work.op["to"], args[1:])
                results = [_TOKEN]
            elif work.op.kind == "receive":
                results = [
                    _TOKEN,
                    *(yield Awaited(work.op["sender"], list(map(context.layout, work.types[1:])))),
                ]
            else:
                yield None
                results = yield from _CONTROL[work.op.kind](work, step.bodies, args, context)
            values.update(zip(step.outputs, results))
            del args, results
            for wire in dead:
                del values[wire]
        return [values[wire] for wire in code.outputs]


def _in_step(body: Script, inputs: Sequence[Array], context: Context) -> Running:
    results = yield from body.run(inputs, context)
    yield None
    return results


def _cond(node: Node, bodies: Sequence[Script], args: list[Array], context: Context) -> Running:
    return (yield from _in_step(bodies[0 if args[0] else 1], args[1:], context))


def _scan(node: Node, bodies: Sequence[Script], args: list[Array], context: Context) -> Running:
    carries, stop = node.op["carries"], node.op["carries"] + node.op["sequences"]
    carry, sequences = args[:carries], args[carries:stop]
    stacks = [np.empty(shape, dtype) for dtype, shape in map(context.layout, node.types[carries:])]
    for index in range(len(sequences[0]))[:: -1 if node.op["reverse"] else 1]:
        rows = [sequence[index, ...] for sequence in sequences]
        results = yield from _in_step(bodies[0], [*carry, *rows, *args[stop:]], context)
        carry = results[:carries]
        for stack, row in zip(stacks, results[carries:]):
            stack[index] = row
    return [*carry, *stacks]


def _while_loop(node: Node, bodies: Sequence[Script], args: list[Array], context: Context) -> Running:
    (test, step), carry, rest = bodies, args[: node.op["carries"]], args[node.op["carries"] :]
    while (yield from test.run([*carry, *rest], context))[0]:
        carry = yield from _in_step(step, [*carry, *rest], context)
    return carry


_CONTROL = {"cond": _cond, "scan": _scan, "while_loop": _while_loop}
