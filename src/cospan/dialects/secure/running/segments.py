"""The arithmetic between two rounds. It is interpreted until compiling it is expected to pay."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.numpy.interpreter import Interpreter
from cospan.ir.program import Node, Program, Signature
from cospan.types.dims import Dim, substitute
from cospan.types.tensors import NatType, TensorType

Array = NDArray[Any]

# Rough seconds. They decide only when to compile.
_PER_ELEMENT = {
    "multiply_high": 8e-9,
    "reshape": 0,
    "transpose": 0,
    "broadcast_to": 0,
    "slice": 0,
    "bitcast": 0,
}
_PER_OTHER_ELEMENT = 6e-10
_PER_NODE = 1e-6
_TO_COMPILE, _TO_COMPILE_A_NODE = 0.02, 5e-4
_RUNS_EXPECTED = 4

_MAX_KEPT = 1024
_kept: dict[Hashable, Segment] = {}
"""Equal segments are one object, so that a protocol that is used many times is compiled once."""


def segment_of(
    nodes: Sequence[Node],
    inputs: Sequence[int],
    outputs: Sequence[int],
    types: Sequence[TensorType],
    dims: Mapping[str, Dim],
) -> Segment:
    """The nodes of a program as one of their own."""
    wires = [*inputs, *(wire for node in nodes for wire in node.outputs)]
    number = {wire: k for k, wire in enumerate(wires)}.__getitem__
    steps = [
        Node(
            node.op,
            tuple(map(number, node.inputs)),
            tuple(map(number, node.outputs)),
            node.types,
            node.bodies,
            node.origin,
            node.path,
        )
        for node in nodes
    ]
    takes, gives = (tuple(types[wire] for wire in side) for side in (inputs, outputs))
    results = tuple(map(number, outputs))
    may_fail = ("guard", "gather", "scatter", "update_slice")
    shape = tuple((n.op, n.inputs, n.bodies, n.origin if n.op.kind in may_fail else None) for n in steps)
    key = shape, takes, results, tuple(dims.values())
    if key not in _kept:
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        signature = Signature((*map(NatType, dims.values()), *takes), gives)
        program = Program(
            steps, tuple(range(len(inputs))), results, [types[wire] for wire in wires], signature
        )
        _kept[key] = Segment(program, list(dims))
    return _kept[key]


class Segment:
    def __init__(self, program: Program, dims: list[str]) -> None:
        self.program, self._dims = program, dims
        self._compiled: Any = None
        self._interpreted: tuple[tuple[int, ...], Interpreter, float] | None = None
        self._spent = 0.0

    def run(self, arrays: Sequence[Array], sizes: Mapping[str, int], native: bool | None) -> Sequence[Array]:
        numbers = tuple(sizes[name] for name in self._dims)
        if native is False or (native is None and self._compiled is None):
            if (found := self._interpreted) is None or found[0] != numbers:
                found = self._interpreted = numbers, Interpreter(self.program, sizes), self._seconds(sizes)
            self._spent += found[2]
            to_compile = _TO_COMPILE + _TO_COMPILE_A_NODE * len(self.program.steps)
            if native is False or self._spent + found[2] * _RUNS_EXPECTED < to_compile:
                with np.errstate(all="ignore"):
                    return list(map(np.asarray, found[1].run(arrays)))
        results = self.compile()(*numbers, *arrays)
        return results if isinstance(results, tuple) else [results]

    def compile(self) -> Any:
        if self._compiled is None:
            from cospan.backends.llvm.compiled import Compiled

            self._compiled = Compiled(self.program)
        return self._compiled

    def _seconds(self, sizes: Mapping[str, int]) -> float:
        total = 0.0
        for node in self.program.steps:
            shapes = [node.types[0].shape, *(self.program.types[wire].shape for wire in node.inputs[:1])]
            counts: list[Any] = [[substitute(size, sizes) for size in shape] for shape in shapes]
            elements = max(map(math.prod, counts))
            if node.op.kind == "matmul" and not node.types[0].dtype.is_float:
                elements = 2 * math.prod(counts[0]) * counts[1][-1]
            total += _PER_NODE + elements * _PER_ELEMENT.get(node.op.kind, _PER_OTHER_ELEMENT)
        return total
