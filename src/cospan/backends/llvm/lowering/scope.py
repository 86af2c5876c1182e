"""The state of lowering one program or body: its wires as formulas, and the steps written so far."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cospan.backends.llvm import kernel_ir
from cospan.backends.llvm.kernel_ir import (
    Assembler,
    Code,
    Formula,
    Instruction,
    apply,
    cost,
    cost_per_element,
    has_seams,
    load,
    views_of,
)
from cospan.backends.llvm.lowering.demand import Demand, demand_of, updated_operands
from cospan.backends.llvm.lowering.in_place import Aliases
from cospan.backends.llvm.lowering.ranges import Range, range_of
from cospan.backends.llvm.products.weights import Slabs
from cospan.backends.llvm.steps import SYMBOL_PREFIX, Failure, Read, Require, Stage, Step, stage_of, touched
from cospan.backends.llvm.views import Buffer, Shape, View, contiguous_strides, is_whole, replaced, whole
from cospan.ir.program import Node, Program
from cospan.types.blocks import BlockFormat
from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, Size, bounds, limited, maximum, minimum, symbols
from cospan.types.ranges import largest
from cospan.types.tensors import DType, i64

Rule = Callable[["Scope", Node], Sequence[Formula]]

# Past these, one loop would run out of registers, and take long to compile.
MAX_COST = 160
MAX_LENGTH = 96
MAX_VIEWS = 16

_RECOMPUTED_COST = 3
_REREAD_COST = 8
_SHARED_LENGTH, _MOST_SHARED = 12, 128
_HOISTED_COST = 10
_LONG_ROW = 32
UNLIMITED = 1 << 48


class Patch(NamedTuple):
    """A tensor that is not in memory yet: another one, with new values in a `region` of its buffer."""

    original: Formula
    region: View | None
    values: Formula
    settle: Callable[[], Formula]


@dataclass
class Lowering:
    """What all the scopes of one program share."""

    rule: Rule
    params: Mapping[str, NDArray[Any]]
    slabs: Slabs
    fast_math: bool
    boxes: list[Node] = field(default_factory=list)
    aliases: Aliases = field(default_factory=Aliases)
    constants: dict[object, Buffer] = field(default_factory=dict)
    unpacked: dict[Buffer | None, tuple[View, BlockFormat]] = field(default_factory=dict)
    """The blocks that each buffer of quantised weights stands for."""
    limits: dict[str, Size] = field(default_factory=dict)
    """The greatest value of each symbol that is bound while running and sets the size of buffers."""
    ranges: dict[Buffer | None, Range] = field(default_factory=dict)
    """Of the integers in some buffers."""
    indices: dict[Formula, Formula] = field(default_factory=dict)
    """What each load of computed indices stands for."""
    orders: dict[View | None, Formula] = field(default_factory=dict)
    """The rows that each argsort is of."""
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def symbol(self) -> Dim:
        return Dim(f"{SYMBOL_PREFIX}{next(self._numbers)}")

    def size(self, limit: Size | None) -> Dim:
        """A symbol that is known to lie between 0 and the limit wherever it is used."""
        symbol = limited(str(self.symbol()), limit)
        self.limits[str(symbol)] = UNLIMITED if limit is None else maximum(largest(limit, self.limits), 0)
        return symbol


class Scope:
    """Runs a program on formulas. A formula is computed into memory only when something needs that."""

    def __init__(self, lowering: Lowering, depth: int = 0) -> None:
        self.lowering = lowering
        self.depth = depth
        self.steps: list[Step] = []
        self.wires: dict[int, Formula] = {}
        self.demand = Demand([], set(), set(), {}, {}, set(), {})
        self.position = 0
        self.results: Sequence[Formula] = ()
        self.carries: Sequence[Buffer] = ()
        self.patches: dict[int, Patch] = {}
        self.bound: set[Dim] = set()
        """The symbols that steps of this scope bind, after its first checks."""
        self.positions: dict[tuple[Code, Size], Dim] = {}
        self.box: frozenset[int] = frozenset()
        self.products: set[Buffer | None] = set()
        # Checks that need nothing computed here go first: they fail before any state is written,
        # and do not stand between stages that could fuse.
        self._first: list[Step] = []
        self._passes: int | None = None
        """The place in those after the last pass over values, unless a later one may rely on a test since."""
        self._computed: dict[tuple[Shape, Code, tuple[int, ...] | None], View] = {}
        self._extremes: dict[tuple[Shape, Code], tuple[Size, Size, bool]] = {}
        self._chains: list[int] = []
        """The wires of the current program that had long formulas."""
        self._required: set[tuple[Size, Size]] = set()
        self._deferred: list[tuple[int, Buffer, Callable[[], list[Step]]]] = []

    def inner(self) -> "Scope":
        return Scope(self.lowering, self.depth + 1)

    def run(self, program: Program, inputs: Sequence[Formula]) -> list[Formula]:
        self.results = results = self._evaluate(program, inputs)
        if self._deferred:
            self._fill_what_is_read(results)
        return results

    def _evaluate(self, program: Program, inputs: Sequence[Formula]) -> list[Formula]:
        self.demand, self._chains = demand_of(program), []
        self.wires = dict(zip(program.inputs, inputs, strict=True))
        self._live = list(self.wires)
        for position, node in enumerate(self.demand.nodes):
            self.position = position
            if node.op.kind not in ("reshape", "guard") and node.outputs[0] not in self.demand.patches:
                node = self._keep_old_carries(node)
                self._read_before_updates(node)
            self.box = frozenset((len(self.lowering.boxes),))
            self.lowering.boxes.append(node)
            for wire, result in zip(node.outputs, self.lowering.rule(self, node), strict=True):
                self.wires[wire] = result
                self._live.append(wire)
                if wire not in self.patches and self._should_keep(wire, result):
                    count = len(self.steps)
                    self.settle(wire)
                    if _is_long(result.code) and len(self.steps) > count:
                        self._keep_what_it_shares(result)
                elif len(result.code) > _SHARED_LENGTH:
                    self._chains.append(wire)
        self.box = frozenset()
        return [self.wires[wire] for wire in program.outputs]

    def defer(self, buffer: Buffer, fill: Callable[[], list[Step]]) -> None:
        """Leaves a place here for the steps that fill a buffer, in case anything reads it."""
        self._deferred.append((len(self.steps), buffer, fill))

    def _fill_what_is_read(self, results: Sequence[Formula]) -> None:
        read = {view.buffer for result in results for view in views_of(result.code)}
        read.update(buffer for step in self.steps for buffer in touched(step))
        while self._deferred:
            position, buffer, fill = self._deferred.pop()
            if buffer in read:
                self.steps[position:position] = filling = fill()
                read.update(buffer for step in filling for buffer in touched(step))

    def run_inside(self, program: Program, inputs: Sequence[Formula]) -> list[Formula]:
        """Runs a body as a part of this scope."""
        saved = self.demand, self.wires, self.patches, self.position, self.box
        self.patches = {}
        results = self._evaluate(program, inputs)
        self.demand, self.wires, self.patches, self.position, self.box = saved
        self._chains = []
        return results

    def _keep_old_carries(self, node: Node) -> Node:
        """Where a carry is needed both before and after an update, it is the old value that moves out."""
        inputs = list(node.inputs)
        for port in updated_operands(node) if self.carries else ():
            if port is None or (wire := inputs[port]) < 0:
                continue
            old = self.wires[wire]
            is_needed = self.demand.last[wire] > self.position or (node.bodies and inputs.count(wire) > 1)
            is_carry = old.view and old.shape and old.view.buffer in self.carries
            if not is_needed or not old.view or not is_carry or not is_whole(old.view, old.shape):
                continue
            moved = partial(_moved, old.view.buffer, self.copy(old).buffer)
            self.wires.update({each: moved(formula) for each, formula in self.wires.items() if each >= 0})
            self.patches = {each: p._replace(values=moved(p.values)) for each, p in self.patches.items()}
            inputs[port] = min(*self.wires, 0) - 1
            self.wires[inputs[port]] = old
        return node if inputs == list(node.inputs) else replace(node, inputs=tuple(inputs))

    def _read_before_updates(self, node: Node) -> None:
        """What is needed later of a tensor's parts is read now, so that the node can update it in place."""
        for port in updated_operands(node):
            old = None if port is None else self.wires[node.inputs[port]]
            if old is None or old.view is None or not old.shape or not is_whole(old.view, old.shape):
                continue
            self._live = [wire for wire in self._live if self.demand.last.get(wire, -1) >= self.position]
            for wire in self._live:
                formula = self.wires[wire]
                is_needed = node.bodies or self.demand.last[wire] > self.position
                if not is_needed or wire in self.patches or len(formula.shape) > len(old.shape):
                    continue
                is_part = not (formula.view and is_whole(formula.view, formula.shape))
                if is_part and any(view.buffer is old.view.buffer for view in views_of(formula.code)):
                    self.wires[wire] = load(self.copy(formula), formula.shape)

    def finish(self, results: Sequence[Formula] = (), targets: Sequence[Buffer] = ()) -> list[Step]:
        """The steps, ending with the results written to the targets, which the results may read."""
        staged = [self.copy(result) for result in results]
        for result, view, target in zip(results, staged, targets, strict=True):
            self.store(load(view, result.shape), View(target, target.dtype, 0, view.strides))
        steps = self._first + self.steps
        self.lowering.aliases.elide_copies(steps, self.depth, targets)
        return steps

    def _should_keep(self, wire: int, formula: Formula) -> bool:
        code = formula.code
        if formula.view:
            return False
        if wire in self.demand.stored:
            # Products and gathers convert weights as they read them.
            return not (len(code) == 1 or _is_converted_constant(formula))
        if (
            wire in self.demand.reads
            and (self.demand.reads[wire] - 1) * cost_per_element(code) > _REREAD_COST
        ):
            return True
        if wire in self.demand.shared:
            streams = sum(_is_stream(view, formula.shape) for view in views_of(code))
            # What follows a product is free in its epilogue.
            is_epilogue = streams == 1 and any(view.buffer in self.products for view in views_of(code))
            work = cost_per_element(code) - 1 if streams and formula.shape else cost(code)
            if work > _RECOMPUTED_COST or streams > 1 or is_epilogue:
                return True
        return _is_long(code)

    def _keep_what_it_shares(self, cut: Formula) -> None:
        """Where a long chain is cut, its loop stores the other values that go on, which would start again."""
        stage, joint = self.steps[-1], Assembler()
        if not isinstance(stage, Stage) or stage.shape != stage_of(cut).shape:
            return
        chains, self._chains = self._chains[-_MOST_SHARED:], []
        joint.include(stage.code)
        for wire in chains:
            other = self.wires[wire]
            if self.demand.last.get(wire, -1) <= self.position or other.view or wire in self.patches:
                continue
            trial = Assembler()
            trial.include(cut.code)
            trial.include(other.code)
            if other.shape != cut.shape or 2 * (len(trial.code) - len(cut.code)) > len(other.code):
                self._chains.append(wire)
                continue
            target = self.allocate(other.dtype, other.shape)
            joint.include(stage_of(apply("store", other.dtype, other, views=(target,))).code)
            self.wires[wire], stage = (
                load(target, other.shape),
                stage._replace(boxes=stage.boxes | other.boxes),
            )
        self.steps[-1] = stage._replace(code=joint.code)

    def temporary(self, dtype: DType, shape: Shape) -> Buffer:
        return Buffer("temporary", dtype, shape, depth=self.depth)

    def allocate(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> View:
        """New memory for a tensor, with its axes laid out in the given order."""
        if order is None:
            return whole(self.temporary(dtype, shape))
        view = whole(self.temporary(dtype, tuple(shape[axis] for axis in order)))
        return view.picking([order.index(axis) for axis in range(len(shape))])

    def emit(self, formula: Formula, sequential: int = 0) -> None:
        """Adds the stage for a formula that ends in a sink."""
        if 0 not in formula.shape[: len(formula.shape) - sequential]:
            self.steps.append(stage_of(formula._replace(boxes=formula.boxes or self.box), sequential))
        if sequential:  # What comes now may wait for this, and then cannot be an epilogue.
            self.products.difference_update(view.buffer for view in views_of(formula.code))

    def store(self, formula: Formula, target: View) -> None:
        self.emit(apply("store", formula.dtype, formula, views=(target,)))

    def copy(self, formula: Formula) -> View:
        """The formula in contiguous memory of its own, which the caller may overwrite."""
        target = self.allocate(formula.dtype, formula.shape)
        self.store(formula, target)
        return target

    def in_memory(self, formula: Formula, order: tuple[int, ...] | None = None) -> View:
        """The formula as a view. What an axis or overlapping windows repeat is computed once."""
        if view := formula.view:
            return view
        if axes := _overlapping(formula):
            (first, second), (a, b) = axes, (formula.shape[axis] for axis in axes)
            is_full = decide_at_most(1, a) and decide_at_most(1, b)
            length = a + b - 1 if is_full else maximum(minimum(a + b - 1, a * b), 0)
            line = formula.sliced(first, 0, 1).sliced(second, 0, length)
            view = self.in_memory(line, order)
            return view.restrided(replaced(view.strides, first, view.strides[second]))
        views = list(views_of(formula.code))
        shape = tuple(
            size if _may_be_empty(size, views) or any(view.strides[axis] != 0 for view in views) else 1
            for axis, size in enumerate(formula.shape)
        )
        return self.rearranged(formula._replace(shape=shape), order)

    def contiguous(self, formula: Formula) -> View:
        view = formula.view
        if view and view.strides == contiguous_strides(formula.shape):
            return view
        return self.rearranged(formula, None)

    def rearranged(self, formula: Formula, order: tuple[int, ...] | None) -> View:
        """The formula in memory of its own, with its axes in this order. That is done only once."""
        key = formula.shape, formula.code, order
        if key not in self._computed:
            self._computed[key] = self.allocate(formula.dtype, formula.shape, order)
            self.store(formula, view := self._computed[key])
            if formula.dtype.is_signed and formula.shape:
                self.lowering.ranges[view.buffer] = range_of(formula, self.lowering.ranges)
                self.lowering.indices[load(view, formula.shape)] = formula
        return self._computed[key]

    def settle(self, wire: int) -> View:
        """Puts a wire in memory, for all its later users."""
        formula = self.wires[wire]
        view = self.in_memory(formula, self.demand.orders.get(wire))
        self.wires[wire] = load(view, formula.shape)
        return view

    def spread(self, wire: int, shape: Shape) -> Formula:
        """A wire broadcast to a shape, settled first if that would repeat much work."""
        formula = self.wires[wire]
        if formula.shape == shape:
            return formula
        own = (1,) * (len(shape) - len(formula.shape)) + formula.shape
        if any(size == 1 != wanted for size, wanted in zip(own, shape, strict=True)):
            # What is constant along a long row is computed once a row anyway.
            hoisted = own[-1] == 1 and not (isinstance(shape[-1], int) and shape[-1] < _LONG_ROW)
            if cost(formula.code) > (_HOISTED_COST if hoisted else _RECOMPUTED_COST):
                self.settle(wire)
        return self.wires[wire].broadcast(shape)

    def read(self, scalar: Formula) -> Dim:
        """A new symbol with the value of a scalar."""
        symbol = self.lowering.symbol()
        view = self.in_memory(scalar.cast(i64))
        self.steps.append(Read(symbol, view))
        return symbol

    def extremes(self, formula: Formula) -> tuple[Size, Size, bool]:
        """The least and the greatest of some i64s, and whether they are known ahead of all stages."""
        key, only = (formula.shape, formula.code), formula.code[0]
        if not formula.shape and len(formula.code) == 1 and only.kind in ("index", "literal"):
            value = only.views[0].offset if only.views else only.number
            return value, value, self.is_early(value)
        if key not in self._extremes:
            early = self.is_early(*formula.shape) and not any(
                (view.buffer and self._is_local(view.buffer)) or not self.is_early(view.offset, *view.strides)
                for view in views_of(formula.code)
            )
            steps, self.steps = self.steps, self._first if early else self.steps
            count = len(self.steps)
            self._extremes[key] = (*self._find_extremes(formula), early)
            if early and formula.shape and not any(view.indirect for view in views_of(formula.code)):
                # Side by side, the passes over one argument can merge.
                place = count if self._passes is None else self._passes
                self.steps.insert(place, self.steps.pop(count))
                self._passes = place + 1
            self.steps = steps
        return self._extremes[key]

    def _find_extremes(self, formula: Formula) -> tuple[Size, Size]:
        if not formula.shape:
            symbol = self.lowering.symbol()
            self.steps.append(Read(symbol, formula.view or self.copy(formula)))
            return symbol, symbol
        assembler, rank = Assembler(), len(formula.shape)
        value = assembler.include(formula.code)
        cells = [self.allocate(i64, ()) for _ in range(2)]
        for kind, cell in zip(("min", "max"), cells, strict=True):
            assembler.add(Instruction(kind, i64, (value,), (cell.picking([None] * rank),)))
        self.steps.append(Stage(formula.shape, assembler.code, rank, self.box).squeezed())
        least, greatest = self.lowering.symbol(), self.lowering.symbol()
        self.steps += [Read(least, cells[0]), Read(greatest, cells[1])]
        return least, greatest

    def require(self, low: Size, high: Size, failure: Failure, early: bool) -> None:
        holds = isinstance(low, int) and isinstance(high, int) and low <= high
        if not holds and (low, high) not in self._required:
            self._required.add((low, high))
            is_first = early and self.is_early(low, high, *failure.details)
            (self._first if is_first else self.steps).append(Require(low, high, failure))

    def require_of_sizes(self, low: Size, high: Size, failure: Failure) -> None:
        """For sizes that hold no unchecked symbol, so that their bounds can be trusted."""
        if not decide_at_most(low, high):
            self.require(low, high, failure, early=True)
            self._passes = None

    def is_early(self, *sizes: Size) -> bool:
        return not self.bound or all(self.bound.isdisjoint(symbols(size)) for size in sizes)

    def bind(self, scalar: Formula, limit: Size | None) -> Dim:
        """A size with the value of an i64, which has been tested to lie between 0 and the limit."""
        symbol = self.lowering.size(limit)
        self.steps.append(Read(symbol, self.in_memory(scalar)))
        self.bound.add(symbol)
        return symbol

    def _is_local(self, buffer: Buffer) -> bool:
        return buffer.role == "temporary" and buffer.depth == self.depth

    def constant(self, key: object, dtype: DType, array: NDArray[Any]) -> Formula:
        if array.size == 1:
            return kernel_ir.literal(array.reshape(()), dtype, array.shape)
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        if not array.flags.c_contiguous and (stored := array.transpose(order)).flags.c_contiguous:
            # A checkpoint in another layout comes as a transposed view, and needs no copy.
            back = [order.index(axis) for axis in range(array.ndim)]
            return self.constant(key, dtype, stored).transposed(back)
        buffer = self.lowering.constants.setdefault(key, Buffer("constant", dtype, array.shape, array=array))
        return load(whole(buffer), array.shape)


def _is_long(code: Code) -> bool:
    reads = sum(view.buffer is not None for view in views_of(code))
    return len(code) > MAX_LENGTH or cost(code) > MAX_COST or reads > MAX_VIEWS


def _moved(old: Buffer | None, new: Buffer | None, formula: Formula) -> Formula:
    return formula.mapped(
        formula.shape, lambda view: view._replace(buffer=new) if view.buffer is old else view
    )


def _overlapping(formula: Formula) -> tuple[int, int] | None:
    """Two axes on whose sum alone the formula depends, as those of sliding windows."""
    if has_seams(formula.code):
        return None
    seen: dict[Shape, int] = {}
    for axis, strides in enumerate(zip(*(view.strides for view in views_of(formula.code)))):
        if any(stride != 0 for stride in strides) and seen.setdefault(strides, axis) != axis:
            return seen[strides], axis
    return None


def _may_be_empty(size: Size, views: Sequence[View]) -> bool:
    # Indices were not checked if there are none, so an axis that may be empty must stay.
    return size == 0 or (any(view.indirect for view in views) and not bounds(size)[0])


def _is_stream(view: View, shape: Shape) -> bool:
    """Whether the view brings new memory for every element."""
    return view.buffer is not None and all(
        stride != 0 or size == 1 for stride, size in zip(view.strides, shape, strict=True)
    )


def _is_converted_constant(formula: Formula) -> bool:
    source = converted_view(formula)
    return source is not None and source.buffer is not None and source.buffer.role == "constant"


def converted_view(formula: Formula) -> View | None:
    """The view, if the formula only casts a load."""
    code = formula.code
    return code[0].views[0] if len(code) == 2 and (code[0].kind, code[1].kind) == ("load", "cast") else None
