"""Structured building of LLVM IR: index arithmetic, loops, variables, closures and parallel loops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.instructions import CACHE_LINE, Condition, Module, Writer
from cospan.backends.llvm.runtime.ir import I1, I8, I32, I64, PTR, VOID

POOL = "pool/host"

Index: TypeAlias = "int | Int"


def lanes_of(value: ir.Value) -> int | None:
    """The length of a vector, or None for a scalar."""
    return value.type.count or None


def shaped(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.vector(element, lanes)


class Int(ir.Value):
    """A run-time i64 with Python's operators. `//` and `%` are for non-negative operands only."""

    __slots__ = ("builder",)

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        super().__init__(I64, value.text, value.owner, value.known)
        self.builder = builder

    def _apply(self, opcode: str, left: Index, right: Index) -> Int:
        b = self.builder
        return Int(b, b.binary(opcode, b.i64(left), b.i64(right)))

    def _compare(self, relation: str, other: Index) -> ir.Value:
        return self.builder.icmp(relation, self, self.builder.i64(other))

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("add", self, other)

    def __sub__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("sub", self, other)

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else self._apply("mul", self, other)

    def __floordiv__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("udiv", self, other)

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else self._apply("urem", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: int) -> Int:
        return self._apply("sub", other, self)

    def __rfloordiv__(self, other: int) -> Int:
        return self._apply("udiv", other, self)

    def __rmod__(self, other: int) -> Int:
        return self._apply("urem", other, self)

    def __neg__(self) -> Int:
        return self._apply("sub", 0, self)

    def __lt__(self, other: Index) -> ir.Value:
        return self._compare("<", other)

    def __le__(self, other: Index) -> ir.Value:
        return self._compare("<=", other)

    def __gt__(self, other: Index) -> ir.Value:
        return self._compare(">", other)

    def __ge__(self, other: Index) -> ir.Value:
        return self._compare(">=", other)


def ceil_div(dividend: Index, divisor: Index) -> Index:
    return (dividend + (divisor - 1)) // divisor


class Variable:
    """A mutable local. It lives in a register unless a closure shares it."""

    def __init__(self, builder: Builder, initial: int | ir.Value) -> None:
        self._builder = builder
        self._is_index = isinstance(initial, int | Int)
        self.type = builder.i64(initial).type
        self.pointer = builder.slot(self.type)
        self.set(initial)

    def get(self) -> Any:
        value = self._builder.load(self.pointer, self.type)
        return Int(self._builder, value) if self._is_index else value

    def set(self, value: int | ir.Value) -> None:
        self._builder.store(self._builder.i64(value), self.pointer)


class Closure:
    """An outlined function. It takes `environment`, which is known once the body ends, then `args`."""

    environment: ir.Value

    def __init__(self, function: ir.Function, args: list[Any]) -> None:
        self.function, self.args = function, args


class Unit(Module):
    has_scalar_loops = False
    """Whether it needs all of LLVM's optimiser."""

    def function(self, name: str, result: ir.Type, args: Sequence[ir.Type], export: bool = False) -> Builder:
        return Builder(self, self.define(name, result, args, export), args)


class Builder(Writer):
    """A writer with structured control flow. A function's first block holds only its stack slots."""

    unit: Unit

    def __init__(self, unit: Unit, function: ir.Function, parameters: Sequence[ir.Type]) -> None:
        self.unit = unit
        self.target = unit.target
        self.args = self._enter(function, parameters)

    def _enter(self, function: ir.Function, parameters: Sequence[ir.Type]) -> list[Any]:
        self.function = function
        self.block, start = self.new_block(), self.new_block()
        self.branch(start)
        self.block = start
        args = [self.fresh(type) for type in parameters]
        function.parameters = [f"{arg.type.text} {arg.text}" for arg in args]
        return [Int(self, arg) if arg.type is I64 else arg for arg in args]

    # Indices

    def index(self, value: int | ir.Value) -> Index:
        return value if isinstance(value, int | Int) else Int(self, value)

    def i64(self, value: int | ir.Value) -> ir.Value:
        """The LLVM value of an index. Other values pass through."""
        return I64(value) if isinstance(value, int) else value

    def _extreme(self, name: str, fold: Callable[[int, int], int], x: Index, y: Index) -> Index:
        if isinstance(x, int) and isinstance(y, int):
            return fold(x, y)
        return Int(self, self.intrinsic(name, I64, [self.i64(x), self.i64(y)], [I64]))

    def least(self, x: Index, y: Index) -> Index:
        return self._extreme("llvm.smin", min, x, y)

    def most(self, x: Index, y: Index) -> Index:
        return self._extreme("llvm.smax", max, x, y)

    def equal(self, x: Index, y: Index) -> Condition:
        if isinstance(x, int) and isinstance(y, int):
            return x == y
        return self.icmp("==", self.i64(x), self.i64(y))

    def pick(self, condition: Condition, x: Index, y: Index) -> Index:
        if isinstance(condition, bool):
            return x if condition else y
        return Int(self, self.select(condition, self.i64(x), self.i64(y)))

    def offset(self, pointer: ir.Value, nbytes: Index) -> ir.Value:
        if nbytes == 0:
            return pointer
        return self.gep(pointer, I8, self.i64(nbytes))

    # Vectors and calls

    def joined(self, pieces: Sequence[ir.Value]) -> ir.Value:
        """Equal vectors end to end. Their number is a power of two."""
        while len(pieces) > 1:
            pieces = [self.shuffle(x, range(2 * x.type.count), y) for x, y in zip(pieces[::2], pieces[1::2])]
        return pieces[0]

    def iota(self, lanes: int, int_type: ir.Type = I64) -> ir.Value:
        return ir.listed(int_type, range(lanes))

    def lane_mask(self, lanes: int, count: Index) -> ir.Value:
        """True in the first `count` lanes."""
        if isinstance(count, int):
            return ir.listed(I1, [int(lane < count) for lane in range(lanes)])
        return self.icmp("<", self.iota(lanes, I32), self.splat(self.trunc(count, I32), lanes))

    def intrinsic(
        self, name: str, result: ir.Type, args: Sequence[ir.Value], overloads: Sequence[ir.Type] = ()
    ) -> ir.Value:
        full_name = ".".join([name, *(type.mangled for type in overloads)])
        return self.call(self.unit.declare(full_name, result, [arg.type for arg in args]), args)

    def call_with(self, function: ir.Value, *args: int | ir.Value, result: ir.Type = VOID) -> ir.Value:
        """A call whose arguments may be indices."""
        return self.call(function, [self.i64(arg) for arg in args], result)

    def prefetch(self, pointer: ir.Value, nearest: bool = True) -> None:
        """Asks for a line to be read into the nearest cache, or the next. Any address will do."""
        self.intrinsic("llvm.prefetch", VOID, [pointer, I32(0), I32(3 if nearest else 2), I32(1)], [PTR])

    # Storage

    def stack(self, nbytes: Index) -> ir.Value:
        """Aligned bytes. A run-time size is allocated here, until the function returns: not in a loop."""
        if not isinstance(nbytes, int):
            return self.alloca(nbytes)
        space = self.slot(ir.array(I8, nbytes), CACHE_LINE)
        # LLVM 22's SROA writes invalid IR where vectors are stored out of order and loaded as one. It does
        # not try that on a slot with a marker.
        start = self.unit.declare("llvm.lifetime.start.p0", VOID, [PTR])
        self.function.blocks[0].lines.insert(-1, f"call void {start.text}(ptr {space.text})")
        return space

    @contextlib.contextmanager
    def borrowed_stack(self, nbytes: int) -> Iterator[ir.Value]:
        """Aligned bytes for the length of the block. Other blocks of the function may get the same ones."""
        space = self.slot(ir.array(I8, nbytes), CACHE_LINE)
        self.intrinsic("llvm.lifetime.start", VOID, [space], [PTR])
        yield space
        self.intrinsic("llvm.lifetime.end", VOID, [space], [PTR])

    def variable(self, initial: int | ir.Value) -> Variable:
        return Variable(self, initial)

    # Control flow

    @contextlib.contextmanager
    def _into(self, block: ir.Block, after: ir.Block) -> Iterator[None]:
        self.block = block
        yield
        if not self.block.is_closed:
            self.branch(after)
        self.block = after

    def if_then(
        self, condition: Condition, likely: bool | None = None
    ) -> contextlib.AbstractContextManager[None]:
        body, after = self.new_block(), self.new_block()
        self.cbranch(condition, body, after, likely)
        return self._into(body, after)

    def if_else(self, condition: Condition) -> list[contextlib.AbstractContextManager[None]]:
        """A context for each branch. Both must be entered."""
        if_true, if_false, after = self.new_block(), self.new_block(), self.new_block()
        self.cbranch(condition, if_true, if_false)
        return [self._into(if_true, after), self._into(if_false, after)]

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        """Counts from `start` up to `stop`, which may be no times at all."""
        with contextlib.ExitStack() as guard:
            if not (isinstance(start, int) and isinstance(stop, int) and start < stop):
                guard.enter_context(self.if_then(self.icmp("<", self.i64(start), self.i64(stop))))
            with self.carrying(start, stop, step, []) as (counter, _):
                yield counter

    @contextlib.contextmanager
    def carrying(
        self, start: Index, stop: Index, step: Index, initial: Sequence[ir.Value]
    ) -> Iterator[tuple[Int, list[ir.Value]]]:
        """A loop of at least one round, which carries a list of values. The body replaces its items.

        This takes a quarter of the instructions that variables do.
        """
        before, body = self.block, self.new_block()
        self.branch(body)
        self.block = body
        counter, *carried = phis = [self.fresh(I64), *(self.fresh(value.type) for value in initial)]
        yield Int(self, counter), carried
        following = self.binary("add nsw", counter, self.i64(step))
        for phi, first, later in zip(phis, [self.i64(start), *initial], [following, *carried], strict=True):
            self.phi(body, phi, (first, before), (later, self.block))
        after = self.new_block()
        self.cbranch(self.icmp("<", following, self.i64(stop)), body, after)
        self.block = after

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Condition], None]]:
        """Repeats the body until the function that this yields is given a false condition."""
        body, after = self.new_block(), self.new_block()
        self.branch(body)
        self.block = body
        yield lambda condition: self.leave_unless(condition, after)
        self.branch(body)
        self.block = after

    def leave_unless(self, condition: Condition, elsewhere: ir.Block) -> None:
        rest = self.new_block()
        self.cbranch(condition, rest, elsewhere)
        self.block = rest

    def vector_loop(
        self, start: Index, stop: Index, lanes: int, body: Callable[[Index, Index | None], object]
    ) -> None:
        """Emits `body(i, None)` for whole vectors, then `body(i, count)` for what is left."""
        rest = (stop - start) % lanes
        whole = stop - rest
        if whole != start:
            with self.loop(start, whole, lanes) as i:
                body(i, None)
        if isinstance(rest, Int):
            with self.if_then(rest > 0):
                body(whole, rest)
        elif rest:
            body(whole, rest)

    @contextlib.contextmanager
    def closure(self, name: str, args: Sequence[ir.Type]) -> Iterator[Closure]:
        """Builds the body as a function of its own, which captures the outer values that it uses."""
        outer = self.function, self.block
        function = self.unit.define(name, VOID, [])
        environment, *own = self._enter(function, [PTR, *args])
        function.parameters[0] = f"ptr noalias {environment.text}"
        closure = Closure(function, own)
        yield closure
        self.ret_void()

        captured = list(function.captured.values())
        sizes = (8 * max(value.type.count, 1) for value in captured)
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        self.block = entry = ir.Block("")
        for value, offset in zip(captured, offsets):
            place = self.offset(environment, offset)
            entry.lines.append(f"{value.text} = load {value.type.text}, ptr {place.text}, align 8")
        function.blocks[0].lines[-1:-1] = entry.lines
        self.function, self.block = outer
        closure.environment = self.slot(ir.array(I8, nbytes), 8)
        for value, offset in zip(captured, offsets):
            self.store(value, self.offset(closure.environment, offset), 8)

    def thread_count(self) -> Int:
        return Int(self, self.call(self.unit.declare("cospan_thread_count", I64, [], POOL), []))

    def expect(self, worker: Index, address: Index, nbytes: Index) -> None:
        """Tells a worker what it will probably read next, which it then fetches while it waits."""
        self.call_with(self.unit.declare("cospan_expect", VOID, [I64] * 3, POOL), worker, address, nbytes)

    @contextlib.contextmanager
    def parallel_for(self, tasks: Index, workers: Index | None = None) -> Iterator[tuple[Int, Int]]:
        """Runs the body for each task on the pool. Yields the task, and its worker's number."""
        with self.closure("task", [I64, I64]) as body:
            yield body.args[0], body.args[1]
        run = self.unit.declare("cospan_parallel_for", VOID, [PTR, PTR, I64, I64], POOL)
        limit = self.thread_count() if workers is None else workers
        self.call_with(run, body.function, body.environment, tasks, limit)
