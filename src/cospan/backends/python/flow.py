"""The steps of one generated function, with its small definitions opened."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from cospan.backends.python.rules import is_view
from cospan.ir import builder as ir
from cospan.ir.dce import live_steps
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
    is_computed: bool = False
    uses: int = 0
    is_new: bool = False
    """Whether it shares no memory with an argument or a constant."""


class Step(NamedTuple):
    node: Node
    inputs: list[Value]
    outputs: list[Value]


def flow(
    program: Program, inputs: Sequence[Value], load: Callable[[str, TensorType], Value]
) -> tuple[list[Step], list[Value]]:
    """The steps and the outputs, with the uses of each value counted."""
    opener = _Opener()
    flat = opener.finish(opener.opened(program, opener.inputs_of(program)))
    values, steps = dict(zip(flat.inputs, inputs)), []
    for node in flat.steps:
        if node.op.kind == "load":
            values[node.outputs[0]] = load(node.op["path"], node.types[0])
            continue
        values.update((wire, Value(type, is_computed=True)) for wire, type in zip(node.outputs, node.types))
        steps.append(Step(node, [values[w] for w in node.inputs], [values[w] for w in node.outputs]))
    for wire in opener.names.keys() & values.keys():
        values[wire].name = opener.names[wire]
    outputs = [values[wire] for wire in flat.outputs]
    for value in chain(outputs, *(step.inputs for step in steps)):
        value.uses += 1
    return steps, outputs


class _Opener(ir.Builder):
    def __init__(self) -> None:
        super().__init__(folds=False)
        self.names: dict[int, str] = {}

    def opened(self, program: Program, args: Sequence[ir.Value]) -> list[ir.Value]:
        values: list[Any] = [None] * program.wire_count
        outputs = evaluate(program, self, args, values)
        self.names |= {values[w].wire: name for w, name in program.names.items() if values[w] is not None}
        return outputs

    def apply(self, node: Node, args: Sequence[ir.Value]) -> Sequence[ir.Value]:
        op = node.op
        if node.bodies and not op.has(Trait.CONTROL) and _is_opened(node):
            return self.opened(node.bodies[0], args)
        if op.kind == "transpose" and (source := ir.untransposed(args[0], op["axes"])):
            return [source]
        self.stand_for(node)
        return (self.append if op.kind == "load" else self.share)(op, args, node.types, node.bodies)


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
