"""Dead code elimination, for the nodes of a program or any other steps in SSA order."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from cospan.ir.evaluate import OneRule, evaluate
from cospan.ir.program import Node, Program
from cospan.support.caches import memoized


class Step(Protocol):
    @property
    def inputs(self) -> Iterable[Hashable]: ...
    @property
    def outputs(self) -> Iterable[Hashable]: ...


S = TypeVar("S", bound=Step)
V = TypeVar("V")


def needed(
    steps: Sequence[S], outputs: Iterable[Hashable], keeps: Callable[[S], object] | None = None
) -> list[S]:
    """The steps that these outputs depend on. `keeps` is asked about each of the others, last first."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.outputs) or (keeps and keeps(step)):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def live_steps(program: Program) -> list[Node]:
    return needed(program.steps, program.outputs)


def walk(program: Program, args: Sequence[V], rule: Callable[[Node, list[V]], Sequence[V]]) -> list[V]:
    """A program's results on these arguments, where `rule` gives those of each live node."""
    return evaluate(
        replace(program, steps=live_steps(program)), OneRule(rule), args, [None] * program.wire_count
    )


def read_counts(program: Program) -> Counter[int]:
    return Counter([*program.outputs, *(wire for node in program.steps for wire in node.inputs)])


@memoized
def without_dead_code(program: Program) -> Program:
    """Wires keep their numbers, and bodies stay as they are."""
    return replace(program, steps=live_steps(program))


def compacted(program: Program, steps: list[Node]) -> Program:
    """The program of these nodes, with no gaps in the numbers of its wires."""
    wires = [*program.inputs, *(wire for node in steps for wire in node.outputs)]
    move = {wire: number for number, wire in enumerate(wires)}.__getitem__

    def moved(node: Node) -> Node:
        inputs, outputs = tuple(map(move, node.inputs)), tuple(map(move, node.outputs))
        return Node(node.op, inputs, outputs, node.types, node.bodies, node.origin, node.path)

    return replace(
        program,
        steps=list(map(moved, steps)),
        inputs=tuple(map(move, program.inputs)),
        outputs=tuple(map(move, program.outputs)),
        types=[program.types[wire] for wire in wires],
        names={number: program.names[wire] for number, wire in enumerate(wires) if wire in program.names},
    )
