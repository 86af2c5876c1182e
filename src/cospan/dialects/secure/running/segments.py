"""The arithmetic between two rounds. It is interpreted until compiling it is expected to pay."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.backend import Options
from cospan.backends.numpy.interpreter import Interpreter
from cospan.ir.dce import compacted
from cospan.ir.op import with_trait
from cospan.ir.program import Program, Signature
from cospan.ir.traits import Trait
from cospan.support.caches import BoundedCache
from cospan.types.dims import Dim, substitute
from cospan.types.tensors import NatType

Array = NDArray[Any]

# Rough seconds. They decide only when to compile.
_PER_ELEMENT = {"multiply_high": 8e-9, **dict.fromkeys(with_trait(Trait.VIEW), 0.0)}
_PER_OTHER_ELEMENT = 6e-10
_PER_NODE = 1e-6
_TO_COMPILE, _TO_COMPILE_A_NODE = 0.02, 5e-4
_RUNS_EXPECTED = 4

_kept: BoundedCache[Hashable, Segment] = BoundedCache(1024)
"""Equal segments are one object, so that a protocol that is used many times is compiled once."""


def segment_of(part: Program, dims: Mapping[str, Dim]) -> Segment:
    """Some nodes of a program, between the wires that they read and write, as a program of their own."""
    program = compacted(part, part.steps)
    takes, gives = (tuple(part.types[wire] for wire in side) for side in (part.inputs, part.outputs))
    shape = tuple((n.op, n.inputs, n.bodies, n.op.has(Trait.MAY_RAISE) and n.origin) for n in program.steps)
    key = shape, takes, program.outputs, tuple(dims.values())
    if (found := _kept.get(key)) is None:
        program.signature = Signature((*map(NatType, dims.values()), *takes), gives)
        found = _kept[key] = Segment(program, list(dims))
    return found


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
            runs_ahead = _RUNS_EXPECTED if self._spent else 0  # A first run may well be the only one.
            self._spent += found[2]
            to_compile = _TO_COMPILE + _TO_COMPILE_A_NODE * len(self.program.steps)
            if native is False or self._spent + found[2] * runs_ahead < to_compile:
                with np.errstate(all="ignore"):
                    return list(map(np.asarray, found[1].run(arrays)))
        results = self.compile()(*numbers, *arrays)
        return results if isinstance(results, tuple) else [results]

    def compile(self) -> Any:
        if self._compiled is None:
            from cospan.backends.llvm.compiled import Native

            self._compiled = Native(self.program, Options())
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
