"""A stage's code at one point of its loops, which is one element or one vector of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from cospan.backends.llvm.elementwise import emit_bitcast, emit_cast, emit_elementwise
from cospan.backends.llvm.emitting.searching import emit_search
from cospan.backends.llvm.kernel_ir import PRODUCTS, SCATTERS, SEAMS, SINKS, Code, Instruction, has_seams
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index, lanes_of
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import Buffer, View
from cospan.types.dims import Size


class Nest:
    """A stage with its sizes and addresses computed, ahead of all its loops."""

    def __init__(
        self,
        b: Builder,
        stage: Stage,
        size: Callable[[Size], Index],
        base: Callable[[Buffer], ir.Value],
        ahead: Mapping[View, bool] | None = None,
    ) -> None:
        self.b = b
        self.stage = stage
        self.extents = [size(extent) for extent in stage.shape]
        self.ahead = ahead or {}
        views = [*stage.views, *self.ahead]
        self.offsets = {view: size(view.offset) for view in views}
        self.strides = {view: [size(stride) for stride in view.strides] for view in views}
        self.starts = {
            view: memory.address(b, base(view.buffer), view.dtype, offset)
            for view, offset in self.offsets.items()
            if view.buffer
        }
        self.axes = varying_axes(stage)
        has_any = has_seams(stage.code)
        self.smooth_axes = varying_axes(stage, SEAMS) if has_any else self.axes
        """Those along which each value changes between two seams."""
        self.guarded = guarded(stage.code) if has_any else set()


def guarded(code: Code, kinds: Collection[str] = ("choose", "pinned")) -> set[int]:
    """The instructions that are computed only when one of these kinds asks for them."""
    always = {position for position, step in enumerate(code) if step.kind in SINKS}
    for position in reversed(range(len(code))):
        if position in always:
            step = code[position]
            always.update(step.args[: step.kind == "choose"] if step.kind in kinds else step.args)
    return set(range(len(code))) - always


def varying_axes(stage: Stage, constant: Collection[str] = ()) -> list[frozenset[int]]:
    """For each instruction, the axes along which its value changes."""
    axes: list[frozenset[int]] = []
    for step in stage.code:
        own = (axis for view in step.views for axis, stride in enumerate(view.strides) if stride != 0)
        everywhere = range(len(stage.shape)) if step.kind in PRODUCTS else ()
        found = frozenset(own).union(everywhere, *(axes[arg] for arg in step.args))
        axes.append(frozenset() if step.kind in constant else found)
    return axes


@dataclass(frozen=True)
class Point:
    """Values that do not change along the vector's axis stay scalars until something needs a vector."""

    nest: Nest
    positions: dict[int, Index] = field(default_factory=dict)
    vector_axis: int | None = None
    lanes: int | None = None
    count: Index | None = None
    """How many lanes are in use, if not all."""
    values: dict[int, ir.Value] = field(default_factory=dict)

    def at(self, axis: int, position: Index) -> Point:
        return replace(self, positions={**self.positions, axis: position}, values=dict(self.values))

    def across(self, axis: int, position: Index, lanes: int, count: Index | None) -> Point:
        return replace(self.at(axis, position), vector_axis=axis, lanes=lanes, count=count)

    def hoist(self) -> Point:
        """A point that has computed all that the loops still to come cannot change."""
        point = replace(self, values=dict(self.values))
        for position, step in enumerate(self.nest.stage.code):
            is_plain = step.kind not in SINKS and position not in self.nest.guarded
            if is_plain and self.nest.axes[position] <= self.positions.keys():
                point.value(position)
        return point

    def from_seam(self, axis: int, start: Index) -> Point:
        """A point that has computed what follows from the seams, and holds until the next one on the axis."""
        point, free = self.at(axis, start), list[bool]()
        for position, step in enumerate(self.nest.stage.code):
            reads = any(view.buffer for view in step.views)
            free.append(not reads and all(free[arg] for arg in step.args))
            is_known = self.nest.axes[position] <= point.positions.keys()
            if free[-1] and is_known and not self.nest.smooth_axes[position]:
                point.value(position)
        return point

    def compute(self) -> None:
        """Runs the code in order, with its stores and scatters but not its reductions."""
        if self.nest.ahead and self.lanes:
            self._fetch_ahead(self.lanes)
        for position, step in enumerate(self.nest.stage.code):
            if step.kind not in SINKS and position not in self.nest.guarded:
                self.value(position)
            elif step.kind == "store":
                self.store(self.vector(step.args[0]), step.views[0])
            elif step.kind in SCATTERS:
                self._put(step)

    def value(self, position: int) -> ir.Value:
        if position not in self.values:
            self.values[position] = self._emit(position)
        return self.values[position]

    def vector(self, position: int) -> ir.Value:
        value = self.value(position)
        return value if lanes_of(value) else self.nest.b.splat(value, self.lanes)

    def displacement(self, view: View) -> Index:
        strides = self.nest.strides[view]
        return sum(position * strides[axis] for axis, position in self.positions.items())

    def position(self, view: View) -> Index:
        return self.nest.offsets[view] + self.displacement(view)

    def address(self, view: View) -> ir.Value:
        return memory.address(self.nest.b, self.nest.starts[view], view.dtype, self.displacement(view))

    def store(self, value: ir.Value, view: View) -> None:
        memory.store(self.nest.b, value, self.address(view), view.dtype, self.count, self._stride(view))

    def _fetch_ahead(self, lanes: int) -> None:
        b = self.nest.b
        for view, nearest in self.nest.ahead.items():
            if self._stride(view) == 1:
                first = self.address(view)
                for line in range(0, lanes * view.dtype.numpy.itemsize, CACHE_LINE):
                    b.prefetch(b.offset(first, line), nearest)

    def _stride(self, view: View) -> Index:
        return 0 if self.vector_axis is None else self.nest.strides[view][self.vector_axis]

    def _steps(self, view: View) -> ir.Value:
        b, stride = self.nest.b, self._stride(view)
        assert self.lanes is not None
        return (
            b.iota(self.lanes)
            if stride == 1
            else b.mul(b.iota(self.lanes), b.splat(b.i64(stride), self.lanes))
        )

    def _load(self, pointer: ir.Value, view: View, lanes: int | None) -> ir.Value:
        return memory.load(self.nest.b, pointer, view.dtype, lanes, self.count, self._stride(view))

    def _emit(self, position: int) -> ir.Value:
        b, code = self.nest.b, self.nest.stage.code
        step = code[position]
        lanes = self.lanes if self.vector_axis in self.nest.smooth_axes[position] else None
        if step.kind == "literal":
            return memory.constant(step.dtype, step.number)
        if step.kind == "load":
            return self._load(self.address(step.views[0]), step.views[0], lanes)
        if step.kind == "index":
            (view,) = step.views
            first = b.splat(b.i64(self.position(view)), lanes)
            return b.add(first, self._steps(view)) if lanes else first
        assert step.kind not in SEAMS or self.vector_axis not in self.nest.axes[position], "not cut there"
        if step.kind == "before":
            return b.icmp("<", b.i64(self.position(step.views[0])), b.i64(0))
        if step.kind == "pinned":
            return Point(self.nest, self.positions).value(step.args[0])
        if step.kind == "choose":
            return self._chosen(step, lanes)
        if step.kind == "take":
            (view,), moved = step.views, self.value(step.args[0])
            if lanes_of(moved):
                return memory.gather(
                    b, self.address(view), view.dtype, b.add(moved, self._steps(view)), self.count
                )
            return self._load(memory.address(b, self.address(view), view.dtype, b.index(moved)), view, lanes)
        operands = [self.vector(arg) if lanes else self.value(arg) for arg in step.args]
        source = code[step.args[-1]].dtype
        if step.kind == "search":
            table, length = self.address(step.views[0]), self.position(step.views[1])
            return emit_search(b, table, source, length, operands[0], step.value == b"right")
        if step.kind == "cast":
            return emit_cast(b, operands[0], source, step.dtype)
        if step.kind == "bitcast":
            return emit_bitcast(b, operands[0], source, step.dtype)
        return emit_elementwise(b, step.kind, source, operands)

    def _chosen(self, step: Instruction, lanes: int | None) -> ir.Value:
        b, (flag, *sides) = self.nest.b, step.args
        result = b.variable(memory.constant(step.dtype, 0, lanes))
        for branch, side in zip(b.if_else(self.value(flag)), sides, strict=True):
            with branch:
                inside = replace(self, values=dict(self.values))
                result.set(inside.vector(side) if lanes else inside.value(side))
        chosen: ir.Value = result.get()
        return chosen

    def _put(self, step: Instruction) -> None:
        b, (view,) = self.nest.b, step.views
        pointer = memory.address(b, self.address(view), view.dtype, b.index(self.value(step.args[1])))
        value = self.vector(step.args[0])
        if step.kind == "put_add":
            value = emit_elementwise(b, "add", step.dtype, [self._load(pointer, view, self.lanes), value])
        memory.store(b, value, pointer, view.dtype, self.count)
