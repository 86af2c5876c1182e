"""From the flat list of boxes to the diagram that users see.

Boxes that share a scope become one named box. What is known becomes a constant, and a dim in an attribute
becomes a Nat wire, read from a tensor nearby.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire, attribute, emit, lift
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.interop.importing.facts import facts_of
from cospan.interop.importing.symbolic import is_symbolic
from cospan.ir.attributes import dims_of
from cospan.ir.op import Op, make_op
from cospan.ir.structure import call_op
from cospan.library.basics import cast, reshape, shape_of
from cospan.support.errors import CheckError
from cospan.types.dims import Dim, Size, fold
from cospan.types.solve import read_dims
from cospan.types.tensors import NatType, ScalarType, TensorType

Scope = tuple[tuple[str, int], ...]
"""The layers that a box lies in: each one's name, and a number that tells calls of one function apart."""

Entry = tuple[Step[Op], Scope]

_MOST_LOOSE = 3
"""A node that becomes more boxes than this is closed into one."""


def note_scope(flat: Tracer, scopes: list[Scope], scope: Scope, operator: str) -> None:
    """Adds to `scopes` that of each box which a node has just become."""
    added = flat.steps[len(scopes) :]
    if sum(bool(step.inputs) for step in added) > _MOST_LOOSE:
        scope = (*scope, (operator, len(flat.steps)))
    scopes += [scope] * len(added)


def arranged(
    flat: Tracer,
    scopes: Sequence[Scope],
    outputs: Sequence[Wire],
    names: tuple[Sequence[str], Sequence[str]],
    modules: Container[tuple[str, int]] = (),
) -> Graph[Op]:
    """A scope with one box and no weights is left open, unless it is among `modules`."""
    source = _Source(flat, scopes, [wire.index for wire in outputs], modules)
    with Tracer([wire.type for wire in flat.inputs], definition=True).open() as builder:
        level = _Level(source, builder, None, "")
        for wire, made in zip(flat.inputs, builder.inputs):
            level.bind(wire.index, made)
        level.write(0, len(source.entries), 0)
        results = [level.wire(wire.index) for wire in outputs]
        for wire, name in zip([*results, *builder.inputs], [*names[1], *names[0]]):
            builder.names[wire.index] = name
        return builder.finish(results)


class _Source:
    """The boxes that are needed, apart from loads and what is known, which are made where they are used."""

    def __init__(
        self, flat: Tracer, scopes: Sequence[Scope], outputs: list[int], modules: Container[tuple[str, int]]
    ) -> None:
        self.facts, self.modules = facts_of(flat), modules
        self.leaves = {
            step.outputs[0]: step[0] for step in flat.steps if step[0].kind in ("load", "constant")
        }
        needed, entries = set(outputs), []
        for step, scope in reversed(list(zip(flat.steps, [*scopes, *[()] * len(flat.steps)]))):
            wanted = [wire for wire in step.outputs if wire in needed and not self.is_leaf(wire)]
            if wanted or not step.outputs:
                needed.update(step.inputs)
                entries.append((step, scope))
        self.entries: list[Entry] = entries[::-1]
        self.last_use = {wire: at for at, (step, _) in enumerate(self.entries) for wire in step.inputs}
        self.last_use.update(dict.fromkeys(outputs, len(entries)))

    def is_leaf(self, wire: int) -> bool:
        value = self.facts.values.get(wire)
        if value is None or not is_symbolic(value):
            return value is not None or wire in self.leaves
        return all(isinstance(each, int | Dim) for each in value.flat)

    def paths(self, start: int, stop: int) -> list[str]:
        wires = (wire for step, _ in self.entries[start:stop] for wire in step.inputs if wire in self.leaves)
        return [self.leaves[wire]["path"] for wire in wires if self.leaves[wire].kind == "load"]


class _Level:
    """The body of one layer. `prefix` is what the layers around it put before the paths of its parameters."""

    def __init__(self, source: _Source, builder: Tracer, parent: _Level | None, prefix: str) -> None:
        self.source, self.builder, self.parent, self.prefix = source, builder, parent, prefix
        self.wires: dict[int, Wire] = {}
        self.axes: dict[Size, tuple[Wire, int]] = {}
        self.sizes: dict[Size, Wire] = {}

    def bind(self, index: int, wire: Wire) -> None:
        self.wires[index] = wire
        for axis, size in enumerate(getattr(wire.type, "shape", ())):
            if isinstance(size, Dim):
                self.axes[size] = wire, axis

    def wire(self, index: int) -> Wire:
        if index not in self.wires:
            if self.source.is_leaf(index):
                leaf = self.leaf(index)
                if self.source.facts.values.get(index) is not None and not shape_of(leaf):
                    return leaf  # A number is drawn in the box that uses it.
                self.wires[index] = leaf
            else:
                assert self.parent is not None
                self.bind(index, self.builder.own(self.parent.wire(index)))
        return self.wires[index]

    def leaf(self, index: int) -> Wire:
        if (op := self.source.leaves.get(index)) is not None:
            if op.kind == "load" and self.prefix:
                path = op["path"]
                op = op.replace(
                    path=path.removeprefix(self.prefix) if _is_under(path, self.prefix) else f"/{path}"
                )
            return self.builder.add(op, ())[0]
        value, type = self.source.facts.values[index], self.source.facts.types[index]
        if isinstance(type, NatType | ScalarType):
            return self.size(type.size) if isinstance(type, NatType) else lift(type.value)
        assert isinstance(type, TensorType)
        if not is_symbolic(value):
            return lift(value)
        parts = [cast(self.size(size), type.dtype) for size in value.flat]
        return reshape(emit("stack", *parts) if value.ndim else parts[0], value.shape)

    def size(self, size: Size) -> Wire:
        if not isinstance(size, Dim):
            return lift(size)
        if size not in self.sizes:
            self.sizes[size] = self._computed(size)
        return self.sizes[size]

    def _computed(self, size: Dim) -> Wire:
        if size in self.axes:
            return emit("size_of", self.axes[size][0], axis=self.axes[size][1])
        if size.name is None:
            least, greatest = partial(emit, "minimum"), partial(emit, "maximum")
            arithmetic = {name: getattr(operator, name) for name in ("add", "mul", "floordiv", "mod")}
            folded: Wire = fold(
                size, const=lift, symbol=self.size, min=least, max=greatest, power=operator.pow, **arithmetic
            )
            return folded
        if self.parent is not None:
            with self.parent.builder.open():
                outer = self.parent.size(size)
            return self.builder.own(outer)
        inputs = self.builder.inputs
        axes, formulas = read_dims([getattr(wire.type, "shape", ()) for wire in inputs])
        if size.name not in axes and size.name not in formulas:
            raise CheckError(
                f"the model needs an input axis that is linear in the dim {size}, to read it from"
            )
        if size.name not in axes:
            return self.size(formulas[size.name])
        port, axis = axes[size.name]
        return emit("size_of", inputs[port], axis=axis)

    def write(self, start: int, stop: int, depth: int) -> None:
        entries = self.source.entries
        for key, run in groupby(range(start, stop), lambda at: entries[at][1][depth : depth + 1]):
            places = list(run)
            first, end = places[0], places[-1] + 1
            if key and (len(places) > 1 or key[0] in self.source.modules or self.source.paths(first, end)):
                self.layer(key[0][0], first, end, depth)
            else:
                for at in places:
                    self.box(entries[at][0])

    def box(self, step: Step[Op]) -> None:
        op, args = step[0], [self.wire(index) for index in step.inputs]
        if not op.graphs and dims_of(op):
            attrs = {name: attribute(self._wired(value), args) for name, value in op.attrs.items()}
            op = make_op(op.operation, len(args), op.outputs, **attrs)
        for index, wire in zip(step.outputs, self.builder.add(op, args)):
            self.bind(index, wire)

    def _wired(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._wired, value))
        return self.size(value) if isinstance(value, Dim) else value

    def layer(self, name: str, start: int, stop: int, depth: int) -> None:
        source, longer = self.source, f"{self.prefix}{name}."
        owns_weights = any(_is_under(path, longer) for path in source.paths(start, stop))
        made = dict.fromkeys(index for step, _ in source.entries[start:stop] for index in step.outputs)
        results = [
            index for index in made if source.last_use.get(index, 0) >= stop and not source.is_leaf(index)
        ]
        with Tracer((), parent=self.builder).open() as builder:
            inner = _Level(source, builder, self, longer if owns_weights else self.prefix)
            for step, _ in source.entries[start:stop]:  # First, so that sizes can be read from these.
                for index in step.inputs:
                    if index not in made and not source.is_leaf(index):
                        inner.wire(index)
            inner.write(start, stop, depth + 1)
            body = builder.finish([inner.wire(index) for index in results])
        op = call_op(body, name=name, prefix=name if owns_weights else None)
        for index, wire in zip(
            results, self.builder.add(op, [outer for outer, _ in builder.captured.values()])
        ):
            self.bind(index, wire)


def _is_under(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] not in ("", "/")
