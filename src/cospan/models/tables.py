"""What a model computes from the length of its text alone, as tables by position.

Imported models make their masks with running sums, and with lookups that count from the end. No proof
follows those, so they are computed once for the longest text, and compared at each length that occurs.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cospan.analysis.axes import labels_of
from cospan.analysis.causality import Causality
from cospan.backends.numpy.interpreter import Interpreter
from cospan.ir.builder import op_of
from cospan.ir.dce import live_steps, needed
from cospan.ir.op import Constant
from cospan.ir.program import Node, Program
from cospan.types.dims import Dim, same, symbols

_LONGEST = 1 << 16


class Tables:
    """`program` takes a prefix of each table, and computes what the original does wherever they `fit`."""

    def __init__(self, program: Program, dim: Dim) -> None:
        self._dim, self._longest = dim, min(dim.max or _LONGEST, _LONGEST)
        shapes, steps = Causality(program, dim, -1), live_steps(program)
        known: set[int] = set()
        unproved: set[int] = set()
        for node in steps:
            is_small = all(len(shapes.axes(wire)) < 2 for wire in node.outputs)
            has_other_dims = any(symbols(size) - {dim} for size in node.sizes())
            if known.issuperset(node.inputs) and is_small and node.op.kind != "load" and not has_other_dims:
                known.update(node.outputs)
                if not unproved.isdisjoint(node.inputs) or _mixes_positions(shapes, node):
                    unproved.update(node.outputs)
        read = {wire for node in steps if unproved.isdisjoint(node.outputs) for wire in node.inputs}
        wires = tuple(wire for wire in sorted(read & unproved) if shapes.axes(wire) and shapes.is_plain(wire))
        self._axes = [shapes.axes(wire)[0] for wire in wires]
        self._source = Program(needed(steps, wires), (), wires, program.types)
        self._tables: list[NDArray[np.generic]] = []
        with suppress(IndexError, ValueError):  # The model cannot run at that length, so it gets no tables.
            self._tables = self._at(self._longest) if wires else []
        self._fitting: set[int] = set()

        types, rewritten = list(program.types), []
        tables = dict(zip(wires, zip(self._tables, self._axes)))
        for node in steps:
            if len(node.outputs) == 1 and node.outputs[0] in tables:
                table, axis = tables[node.outputs[0]]
                types.append(node.types[0].with_shape(table.shape))
                constant = op_of("constant", 0, value=Constant(table))
                rewritten.append(Node(constant, (), (len(types) - 1,), (types[-1],)))
                prefix = op_of("slice", 1, axis=axis, size=dim)
                node = replace(node, op=prefix, inputs=(len(types) - 1,), bodies=())
            rewritten.append(node)
        self.program = replace(program, steps=rewritten, types=types)

    def _at(self, length: int) -> list[NDArray[np.generic]]:
        return list(map(np.asarray, Interpreter(self._source, {str(self._dim): length})([], {})))

    def fit(self, length: int) -> bool:
        if self._tables and length not in self._fitting:
            parts = (table.take(range(length), axis) for table, axis in zip(self._tables, self._axes))
            if length > self._longest or not all(map(np.array_equal, self._at(length), parts)):
                return False
            self._fitting.add(length)
        return True


def _mixes_positions(shapes: Causality, node: Node) -> bool:
    if node.op.kind == "arange" or (shapes.is_prefix(node) and not shapes.axes(node.inputs[0])):
        return not same(node.op["size"], shapes.dim) and bool(shapes.axes(node.outputs[0]))
    labels = labels_of(node.op, [shapes.types[wire].shape for wire in node.inputs], node.types[0].shape)
    ends = (own[axis] for own, wire in zip(labels or (), node.inputs) for axis in shapes.axes(wire))
    return shapes.is_sized_by_rows(node) or not all(isinstance(end, int) for end in ends)
