"""Putting the nodes of a flat program back into boxes named after the definitions that they came from."""

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby

from cospan.ir.dce import compacted
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.ir.structure import CALL

_SOURCES = ("constant", "size", "load")


def regroup(program: Program) -> Program:
    """Each run of nodes from one definition becomes a node with a body, so that pictures show layers."""
    if not any(node.path for node in program.steps):
        return program
    # A constant or a weight is repeated in each box that reads it, rather than passed from box to box.
    sources = {node.outputs[0]: node for node in program.steps if node.op.kind in _SOURCES}
    steps = [node for node in program.steps if node.op.kind not in _SOURCES]
    grouped = _Grouping(program, sources).level(steps, set(program.outputs), 0)
    return replace(program, steps=_with_sources(grouped, program.outputs, sources))


def _with_sources(steps: list[Node], outputs: tuple[int, ...], sources: dict[int, Node]) -> list[Node]:
    read = dict.fromkeys([*(wire for node in steps for wire in node.inputs), *outputs])
    return [sources[wire] for wire in read if wire in sources] + steps


class _Grouping:
    def __init__(self, program: Program, sources: dict[int, Node]) -> None:
        self.types, self.sources = program.types, sources

    def level(self, steps: list[Node], wanted: Collection[int], depth: int) -> list[Node]:
        """The nodes of one level, where the wires `wanted` are read from outside it."""
        runs = [(name, list(run)) for name, run in groupby(steps, lambda node: node.path[depth : depth + 1])]
        needed = set(wanted)
        grouped: list[Node] = []
        for name, run in reversed(runs):
            alone = len(run) == 1 and self.sources.keys().isdisjoint(run[0].inputs)
            grouped += run[::-1] if not name or alone else [self.box(name[0], run, needed, depth)]
            needed.update(wire for node in run for wire in node.inputs)
        return grouped[::-1]

    def box(self, name: str, run: list[Node], needed: set[int], depth: int) -> Node:
        made = dict.fromkeys(wire for node in run for wire in node.outputs)
        read = dict.fromkeys(wire for node in run for wire in node.inputs)
        inputs = tuple(wire for wire in read if wire not in made and wire not in self.sources)
        outputs = tuple(wire for wire in made if wire in needed)
        steps = _with_sources(self.level(run, outputs, depth + 1), (), self.sources)
        body = compacted(Program([], inputs, outputs, self.types), steps)
        op = Op(CALL, len(inputs), len(outputs), {"name": name})
        return Node(op, inputs, outputs, tuple(self.types[wire] for wire in outputs), (body,), run[-1].origin)
