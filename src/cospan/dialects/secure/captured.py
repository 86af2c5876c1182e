"""Hoisting the arrays that a model captured out of the public program, as parameters of its owner."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.check.naming import name_layers, new_identity
from cospan.check.parameters import loads
from cospan.frontend.tracing import Deferred
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import single
from cospan.ir.op import Constant, Op, make_op
from cospan.ir.structure import call_op
from cospan.support.errors import CheckError
from cospan.types.tensors import TensorType, Type, as_dtype

_PREFIX = "captured"

_MASKED = 1e30
"""Exporters write the least float for the -inf of a mask."""

_WRITTEN_AT = {"scatter": slice(1, 2), "update_slice": slice(2, 3), "setitem": slice(2, None)}
"""The operands that say where a box writes, which no protocol hides."""


class Captured:
    """The arrays of one model, as `captured.0`, `captured.1` and so on. A pickle has none of them."""

    def __init__(self, count: int = 0, identity: bytes | None = None) -> None:
        self._count, self._identity = count, identity or new_identity()
        self._loads: dict[Constant, Op] = {}
        self._arrays: dict[str, NDArray[np.generic]] = {}

    def __reduce__(self) -> tuple[type[Captured], tuple[int, bytes]]:
        return Captured, (self._count, self._identity)

    def values(self, graph: Graph[Op], types: Sequence[Type] = ()) -> dict[str, NDArray[np.generic]]:
        """Those that the graph loads, by path. `types` are for a function that waits for them."""
        if types and has_deferred(graph):
            graph = elaborate(Checker(draft=True, open_ended=True).graph(graph, types, tolerant=True))
        paths = loads(name_layers(graph)) if self._arrays else ()
        names = {path.removeprefix("/"): ".".join(path.split(".")[-2:]) for path in paths}
        return {path: self._arrays[name] for path, name in names.items() if name in self._arrays}

    def hoisted(self, graph: Graph[Op], refuser: str | None = None, in_loop: bool = False) -> Graph[Op]:
        """The graph with a load for each array that may be a weight.

        `refuser` is a box around it in which a load would change the meaning. `in_loop` says that it lies in
        a `while_loop`, whose counters every party follows.
        """
        weights = _weights(graph, in_loop)
        inside: dict[int, Op] = {}
        labels = []
        for op, _, outputs, origin in graph.boxes:
            if op.kind == "constant" and outputs[0] in weights:
                if refuser:
                    cause = f"{refuser} captures an array, which would be public"
                    raise CheckError(f"{cause}: make it a parameter or an input", origin)
                labels.append(self._load(op["value"]))
                continue
            if id(op) not in inside:
                inside[id(op)] = self._inside(op, refuser, in_loop)
            labels.append(inside[id(op)])
        return graph if all(new is old for new, old in zip(labels, graph.labels)) else graph.relabel(labels)

    def _inside(self, op: Op, refuser: str | None, in_loop: bool) -> Op:
        if op.kind == "deferred":
            return op.replace(function=_Hoisting(op["function"], self, refuser))
        by_params = "params" in op.attrs.get("wrt", ())
        if getattr(op.operation, "closed", False) or (
            by_params and any(map(has_deferred, op.graphs.values()))
        ):
            refuser = f"the body of {op.kind}"
        in_loop = in_loop or op.kind == "while_loop"
        bodies = {name: self.hoisted(body, refuser, in_loop) for name, body in op.graphs.items()}
        if all(body is op[name] for name, body in bodies.items()):
            return op
        if by_params:  # They were constants, so they get no gradient.
            op = op.replace(frozen=(*op["frozen"], *(p for g in bodies.values() for p in self.values(g))))
        return op.replace(**bodies)

    def _load(self, value: Constant) -> Op:
        if value not in self._loads:
            path, array = str(self._count), value.array
            load = make_op("load", path=path, type=TensorType(as_dtype(array.dtype), array.shape))
            # As a layer, it is refused beside another model's arrays of the same paths.
            layer = self._identity, ""
            self._loads[value] = call_op(single(load, 0, 1, None), name=_PREFIX, prefix=_PREFIX, layer=layer)
            self._arrays[f"{_PREFIX}.{path}"] = array
            self._count += 1
        return self._loads[value]


class _Hoisting(Deferred):
    """A function that waits for its types, and so shows what it captures only when it is traced."""

    def __init__(self, waiting: Deferred, captured: Captured, refuser: str | None) -> None:
        super().__init__(waiting.function, waiting.promotion)
        self.parts = waiting, captured, refuser

    def graph(self, types: tuple[Type, ...]) -> Graph[Op]:
        waiting, captured, refuser = self.parts
        if types not in self.graphs:
            self.graphs[types] = captured.hoisted(waiting.graph(types), refuser)
        return self.graphs[types]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hoisting) and self.parts == other.parts

    def __hash__(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[type[_Hoisting], tuple[Deferred, Captured, str | None]]:
        return _Hoisting, self.parts


def _weights(graph: Graph[Op], in_loop: bool) -> set[int]:
    """The wires of constants that hold numbers of their own, and serve as more than the program's shape."""
    constants = {
        box.outputs[0]: box.label["value"].array for box in graph.boxes if box.label.kind == "constant"
    }
    arrays = {wire: array for wire, array in constants.items() if not _is_blank(array)}
    structure, data = set[int](), set(graph.outputs)
    for op, inputs, _, _ in graph.boxes:
        for port, wire in enumerate(inputs):
            if wire in arrays:
                (structure if _is_structure(op, port, arrays[wire], in_loop) else data).add(wire)
    return arrays.keys() - (structure - data)


def _is_blank(array: NDArray[np.generic]) -> bool:
    """Whether it is all ones, or all zeros but for what a mask hides."""
    numbers = array.astype(np.float64)
    return bool((numbers == 1).all() or not numbers[np.abs(numbers) < _MASKED].any())


def _is_structure(op: Op, port: int, array: NDArray[np.generic], in_loop: bool) -> bool:
    if port in range(op.inputs)[_WRITTEN_AT.get(op.kind, slice(0))]:
        return True
    if array.ndim:
        return False
    if op.kind == "power" and port == 1:
        return (2 * float(array)).is_integer()
    return array.dtype in (np.int32, np.int64) and (in_loop or op.kind == "while_loop")
