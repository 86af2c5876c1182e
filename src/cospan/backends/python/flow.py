"""The steps of one generated function: small definitions opened, equal steps shared, dead ones dropped."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from cospan.backends.python.rules import is_view
from cospan.ir.dce import live_steps, needed
from cospan.ir.evaluate import evaluate
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.types.tensors import RecordType, TensorType

_FREE = frozenset(("constant", "size", "cast"))


@dataclass(eq=False)
class Value:
    """A tensor. `tree` is the expression that stands for it, once that is known."""

    type: TensorType
    tree: ast.expr | None = None
    weak: ast.expr | None = None
    """The same as a Python number, if it is one."""
    path: str | None = None
    """Its key in the function's `params`."""
    name: str | None = None
    """What the user called it."""
    hint: str | None = None
    """What to call it if it needs a name."""
    step: Step | None = None
    uses: int = 0
    is_new: bool = False
    """Whether it shares no memory with an argument or a constant."""


class Step(NamedTuple):
    node: Node
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Flow:
    def __init__(self, load: Callable[[str, TensorType], Value]) -> None:
        self._load = load
        self._steps: dict[Hashable, Step] = {}

    def run(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        values: list[Any] = [None] * program.wire_count
        outputs = evaluate(program, self, inputs, values)
        for wire, name in program.names.items():
            if values[wire] is not None:  # A named wire may be dead.
                values[wire].name = name
        return outputs

    def apply(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        if node.op.kind == "load":
            return [self._load(node.op["path"], node.types[0])]
        if node.bodies and not node.op.has(Trait.CONTROL) and _is_opened(node):
            return self.run(node.bodies[0], args)
        if node.op.kind == "transpose" and (first := args[0].step) and _undoes(node, first.node):
            return first.inputs
        key = node.bodies, None if node.op.kind == "call" else node.op, *args
        if key not in self._steps:
            self._steps[key] = step = Step(node, tuple(args), tuple(map(Value, node.types)))
            for value in step.outputs:
                value.step = step
        return self._steps[key].outputs

    def live(self, outputs: Sequence[Value]) -> list[Step]:
        """The steps that the outputs need. It counts the uses of each value."""
        steps = needed(list(self._steps.values()), outputs)
        for value in chain(outputs, *(step.inputs for step in steps)):
            value.uses += 1
        return steps


def _undoes(transpose: Node, first: Node) -> bool:
    axes = transpose.op["axes"]
    return first.op.kind == "transpose" and [first.op["axes"][axis] for axis in axes] == sorted(axes)


def _is_opened(node: Node) -> bool:
    """Whether a definition reads better in place: it is one operation, only moves data, or takes records."""
    body = node.bodies[0]
    if any(isinstance(type, RecordType) for type in (*body.written.inputs, *body.written.outputs)):
        return True
    return node.op.kind != "call" and _is_slight(body)


@memoized
def _is_slight(body: Program) -> bool:
    work = [step for step in live_steps(body) if step.op.kind not in _FREE]
    moves = (is_view(step.op) or (step.bodies and _is_opened(step)) for step in work)
    return len(work) <= 1 or (len(work) <= 4 and all(moves))
