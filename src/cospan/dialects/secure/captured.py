"""Hoisting the arrays that a model captured out of the public program, as parameters of its owner."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker
from cospan.check.naming import name_layers, new_identity
from cospan.check.parameters import loads
from cospan.dialects.secure.options import with_secret_options
from cospan.dialects.secure.steering import Ports, ports_among, steering, steering_results
from cospan.frontend.tracer import current
from cospan.frontend.tracing import Deferred, trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import single
from cospan.ir.builder import Array
from cospan.ir.op import (
    Constant,
    NumpyFloat,
    NumpyInt,
    Op,
    flat,
    make_op,
)
from cospan.ir.structure import call_op
from cospan.ir.traits import Trait
from cospan.support.errors import CheckError
from cospan.types.tensors import TensorType, Type, as_dtype

_PREFIX = "captured"

_MASKED = 1e30
"""A scalar from here on is a bound or stands for an infinity, as exporters write the -inf of a mask."""

_WRITTEN_AT = {"scatter": slice(1, 2), "update_slice": slice(2, 3), "setitem": slice(2, None)}
"""The operands that say where a box writes."""


class Captured:
    """The arrays of one model, as `captured.0`, `captured.1` and so on. A pickle has none of them."""

    def __init__(self, count: int = 0, identity: bytes | None = None) -> None:
        self._count, self._identity = count, identity or new_identity()
        self._arrays: dict[str, Array] = {}

    def __reduce__(self) -> tuple[type[Captured], tuple[int, bytes]]:
        return Captured, (self._count, self._identity)

    def values(self, graph: Graph[Op], types: Sequence[Type] = ()) -> dict[str, Array]:
        """Those that the graph loads, by path. `types` are for a function that waits for them."""
        if types and has_deferred(graph):
            graph = elaborate(Checker(draft=True, open_ended=True).graph(graph, types, tolerant=True))
        paths = loads(name_layers(graph)) if self._arrays else ()
        names = {path.removeprefix("/"): ".".join(path.split(".")[-2:]) for path in paths}
        return {path: self._arrays[name] for path, name in names.items() if name in self._arrays}

    def hoisted(self, graph: Graph[Op]) -> Graph[Op]:
        """The graph with a load for each array that may be a weight."""
        return _Hoister(self, {}).graph(graph, None)

    def load(self, array: Array) -> Op:
        path = str(self._count)
        self._arrays[f"{_PREFIX}.{path}"] = array
        self._count += 1
        load = make_op("load", path=path, type=TensorType(as_dtype(array.dtype), array.shape))
        # As a layer, it is refused beside another model's arrays of the same paths.
        return call_op(single(load, 0, 1, None), name=_PREFIX, prefix=_PREFIX, layer=(self._identity, ""))


class _Hoister:
    """One pass over a graph. `loads` are those of earlier passes over the same function."""

    def __init__(self, captured: Captured, loads: dict[tuple[Constant, int], Op]) -> None:
        self.captured, self.loads, self.seen = captured, loads, Counter[Constant]()

    def graph(self, graph: Graph[Op], refuser: str | None, steers: Ports = frozenset()) -> Graph[Op]:
        """`refuser` is a box around it in which a load would change the meaning. Tests depend on `steers`."""
        followed = steering(graph, steers)
        weights = _weights(graph, followed)
        inside: dict[tuple[int, Ports], Op] = {}
        labels = []
        for op, _, outputs, origin in graph.boxes:
            is_weight = op.kind == "constant" and outputs[0] in weights
            has_options = any(map(_is_weight, flat(tuple(op.attrs.values()))))
            if refuser and (is_weight or has_options):
                cause = f"{refuser} captures an array, which would be public"
                remedy = "make it a parameter or an input, or write it with Python's numbers and cs.zeros"
                raise CheckError(f"{cause}: {remedy}", origin)
            if is_weight:
                labels.append(self._secret(op["value"]))
            elif has_options:
                labels.append(with_secret_options(op, _is_weight, self._loaded, origin))
            else:
                if (key := (id(op), ports_among(outputs, followed))) not in inside:
                    inside[key] = self._inside(op, refuser, key[1])
                labels.append(inside[key])
        return graph if all(new is old for new, old in zip(labels, graph.labels)) else graph.relabel(labels)

    def _inside(self, op: Op, refuser: str | None, steers: Ports) -> Op:
        if op.kind == "deferred":
            return op.replace(function=_Hoisting(op["function"], self.captured, refuser))
        by_params = "params" in op.attrs.get("wrt", ())
        if op.has(Trait.OWN_PARAMS) or (by_params and any(map(has_deferred, op.graphs.values()))):
            refuser = f"the body of {op.kind}"
        elif op.has(Trait.CUSTOM_RULE):
            refuser = op.kind
        results = steering_results(op, steers)
        bodies = {name: self.graph(body, refuser, results[name]) for name, body in op.graphs.items()}
        if all(body is op[name] for name, body in bodies.items()):
            return op
        if by_params:  # They were constants, so they get no gradient.
            paths = (path for body in bodies.values() for path in self.captured.values(body))
            op = op.replace(frozen=(*op["frozen"], *paths))
        return op.replace(**bodies)

    def _secret(self, value: Constant) -> Op:
        """Fixed point has no infinities or NaN, so a secret mask says where each kind is."""
        array = value.array
        if (is_finite := np.isfinite(array)).all():
            return self._load(value)

        def masked() -> Wire:
            wire = self._loaded(np.where(is_finite, array, np.zeros_like(array)))
            for special in np.unique(array[~is_finite]).tolist():
                places = self._loaded(np.isnan(array) if special != special else array == special)
                wire = emit("where", places, special, wire)
            return wire

        return call_op(trace_graph(masked, (), definition=True))

    def _loaded(self, array: ArrayLike) -> Wire:
        return current().add(self._load(Constant(array)), ())[0]

    def _load(self, value: Constant) -> Op:
        """Equal arrays are one weight, unless they hold one number, and so may well be equal by chance."""
        self.seen[value] += bool((value.array.ravel() == value.array.flat[:1]).all())
        if (key := (value, self.seen[value])) not in self.loads:
            self.loads[key] = self.captured.load(value.array)
        return self.loads[key]


class _Hoisting(Deferred):
    """A function that waits for its types, and so shows what it captures only when it is traced."""

    def __init__(self, waiting: Deferred, captured: Captured, refuser: str | None) -> None:
        super().__init__(waiting.function, waiting.promotion)
        self.parts = waiting, captured, refuser
        self._loads: dict[tuple[Constant, int], Op] = {}

    def graph(self, types: tuple[Type, ...]) -> Graph[Op]:
        waiting, captured, refuser = self.parts
        if types not in self.graphs:
            self.graphs[types] = _Hoister(captured, self._loads).graph(waiting.graph(types), refuser)
        return self.graphs[types]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hoisting) and self.parts == other.parts

    def __hash__(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[type[_Hoisting], tuple[Deferred, Captured, str | None]]:
        return _Hoisting, self.parts


def _weights(graph: Graph[Op], followed: set[int]) -> set[int]:
    """The wires of constants that serve as more than the program's shape."""
    arrays = {box.outputs[0]: box.label["value"].array for box in graph.boxes if box.label.kind == "constant"}
    structure, data = set[int](), set(graph.outputs)
    for op, inputs, _, _ in graph.boxes:
        for port, wire in enumerate(inputs):
            if wire in arrays:
                (structure if _is_structure(op, port, arrays[wire]) else data).add(wire)
    return {
        wire
        for wire, array in arrays.items()
        if wire not in structure - data and (array.ndim or not _is_public(array, wire in followed))
    }


def _is_public(scalar: Array, is_followed: bool) -> bool:
    if not abs(scalar.item()) < _MASKED:
        return True
    return is_followed and (as_dtype(scalar.dtype).is_integer or scalar.item() in (0, 1))


def _is_structure(op: Op, port: int, array: Array) -> bool:
    if array.ndim:
        return False
    if op.kind == "power":
        return port == 1 and (2 * float(array)).is_integer()
    return port in range(op.inputs)[_WRITTEN_AT.get(op.kind, slice(0))]


def _is_weight(option: object) -> bool:
    return isinstance(option, NumpyFloat | NumpyInt) and abs(option) < _MASKED
