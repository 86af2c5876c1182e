"""Outer-loop vectorisation: a loop whose rounds are independent runs several at once, one in each lane.

Each stage gains an axis for the lanes, and so does each temporary of a round that differs between them. Where
lanes part ways at a branch or a `while`, all go along under a mask. Arithmetic keeps its order within a lane.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cospan.backends.llvm.kernel_ir import (
    REDUCTIONS,
    Assembler,
    Formula,
    Instruction,
    apply,
    literal,
    load,
    size_value,
)
from cospan.backends.llvm.lowering.ranges import span
from cospan.backends.llvm.steps import (
    SYMBOL_PREFIX,
    Branch,
    LeaveUnless,
    Locate,
    Read,
    Repeat,
    Require,
    Stage,
    Step,
    inside,
    resized,
    sizes_of,
    stage_of,
)
from cospan.backends.llvm.views import Buffer, View, element_count, quotient, whole
from cospan.support.errors import CheckError
from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, Size, fold, substitute, symbols
from cospan.types.ranges import largest
from cospan.types.tensors import DType, bool_, i64

LANES = 16
_MAX_INSTRUCTIONS = 600
_PLAIN = REDUCTIONS | {"load", "index", "store"}


class _Unfit(Exception):
    """The loop stays as it is."""


class _Mask(NamedTuple):
    """The lanes that are in a branch or a loop. At least one is, unless the code is harmless without."""

    lanes: Formula
    is_private: Callable[[Buffer], bool]
    """Whether a buffer is one that no idle lane will read."""


def widen_loops(steps: Sequence[Step], depth: int = 0) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            step = Branch(step.symbol, *(widen_loops(side, depth + 1) for side in step[1:]))
        elif isinstance(step, Repeat):
            step = step._replace(body=widen_loops(step.body, depth + 1))
            with suppress(_Unfit, CheckError):  # The latter is a size past the limits on dims.
                result += _Widening(step, depth).loops()
                continue
        result.append(step)
    return result


def _all(steps: Sequence[Step]) -> list[Step]:
    return [each for step in steps for each in (step, *_all(inside(step)))]


class _Widening:
    def __init__(self, loop: Repeat, depth: int) -> None:
        self.loop, self.depth, self.counter = loop, depth, str(loop.counter)
        self.steps = _all(loop.body)
        self.stages = [step for step in self.steps if isinstance(step, Stage)]
        self.wide: dict[Buffer, Buffer] = {}
        self.flags: dict[Dim, Formula] = {}
        """For each symbol that differs between lanes, where it is true."""
        self.diverging: set[Dim] = set()
        self.inner = {str(step[0]) for step in self.steps if isinstance(step, Repeat | Read | Locate)}
        """The symbols that a round binds."""
        self.slacks: set[Size] = set()
        """The lanes are used only if none of these is negative."""
        self.count = 0

    def loops(self) -> list[Step]:
        """The loop over whole vectors of rounds, and the one over those left."""
        loop, times = self.loop, self.loop.times
        # LLVM vectorises an innermost loop by itself.
        is_outer = any(isinstance(step, Repeat) for step in self.steps) or any(s.shape for s in self.stages)
        if times is None or not is_outer or (isinstance(times, int) and times < LANES):
            raise _Unfit
        if sum(len(stage.code) for stage in self.stages) > _MAX_INSTRUCTIONS:
            raise _Unfit
        self._keep_apart()
        while True:
            known = len(self.wide), len(self.diverging)
            body = self._block(loop.body, None, self.depth + 1)
            if known == (len(self.wide), len(self.diverging)):
                break
        steps: list[Step] = []
        count = size_value(times // LANES)
        for slack in sorted(self.slacks, key=str):
            fits = apply("greater_equal", bool_, size_value(slack), literal(0, i64))
            count = apply("where", i64, fits, count, literal(0, i64))
        blocks = self._bound(count, steps, self.depth)
        rest = resized(loop.body, {self.counter: loop.counter + blocks * LANES})
        return [
            *steps,
            Repeat(loop.counter, blocks, resized(body, {self.counter: loop.counter * LANES})),
            Repeat(loop.counter, times - blocks * LANES, rest),
        ]

    def _is_local(self, buffer: Buffer) -> bool:
        return buffer.role == "temporary" and buffer.depth > self.depth

    def _assume(self, low: Size, high: Size) -> None:
        """Makes it a condition of the wide loop that `low <= high` in all rounds, also of the inner loops."""
        excess = low - high
        for loop in reversed([self.loop, *self.steps]):
            if isinstance(loop, Repeat) and loop.times is not None:
                excess = largest(excess, {str(loop.counter): loop.times - 1})
        if not self.inner.isdisjoint(map(str, symbols(excess))):
            raise _Unfit
        if not decide_at_most(excess, 0):
            self.slacks.add(-excess)

    def _keep_apart(self) -> None:
        """Each round must keep to a column of its own in what the loop writes, and a row hold all lanes."""
        written = {buffer for stage in self.stages for buffer in stage.written if not self._is_local(buffer)}
        views = [view for stage in self.stages for view in stage.views]
        views += [step.view for step in self.steps if isinstance(step, Read)]
        firsts: dict[Buffer, Size] = {}
        for view in views:
            if view.buffer is None or view.buffer not in written:
                continue
            first = firsts.setdefault(view.buffer, substitute(view.offset, dict.fromkeys(self.inner, 0)))
            if view.indirect or self._slope(view.offset) != 1:
                raise _Unfit
            for step in (step for step in (view.offset - first, *view.strides) if step != 0):
                self._assume(LANES, row := view.buffer.shape[-1])
                if quotient(step, row) is None:
                    raise _Unfit
        if not written:
            raise _Unfit

    def _moves(self, *sizes: Size) -> bool:
        found = frozenset[Dim]().union(*map(symbols, sizes))
        if not found.isdisjoint(self.flags):
            raise _Unfit
        return self.loop.counter in found

    def _slope(self, size: Size) -> Size:
        slope = substitute(size, {self.counter: self.loop.counter + 1}) - size if self._moves(size) else 0
        if self._moves(slope):
            raise _Unfit
        return slope

    def _varies(self, view: View) -> bool:
        return view.buffer in self.wide or self._moves(view.offset, *view.strides)

    def _block(self, steps: Sequence[Step], mask: _Mask | None, depth: int) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Stage):
                result.append(self._stage(step, mask))
            elif isinstance(step, Read) and self._varies(step.view):
                value = load(self._view(step.view, (), 0, mask), (LANES,))
                is_true = apply("greater", bool_, value, literal(0, i64, (LANES,)))
                self.flags[step.symbol] = self._kept(is_true, result, depth)
            elif isinstance(step, Require):
                result += self._test(step, mask, depth)
            elif isinstance(step, Branch):
                result += self._branch(step, mask, depth)
            elif isinstance(step, Repeat):
                result += self._repeat(step, mask, depth)
            elif isinstance(step, LeaveUnless) and step.symbol in self.flags and mask:
                result.append(_store(_within(mask, self.flags[step.symbol]), mask.lanes))
                result.append(LeaveUnless(self._reduced("max", mask.lanes, result, depth)))
            elif isinstance(step, Read | LeaveUnless) or (
                isinstance(step, Locate) and not self._moves(*sizes_of(step))
            ):
                result.append(step)
            else:
                raise _Unfit
        return result

    def _view(self, view: View, shape: tuple[Size, ...], axis: int, mask: _Mask | None) -> View:
        if view.indirect or self._moves(*view.strides):
            raise _Unfit
        slope, strides = self._slope(view.offset), list(view.strides)
        if view.buffer in self.wide:
            assert view.buffer is not None
            strides = [stride * LANES for stride in strides]
            strides.insert(axis, slope * LANES + 1)
            return View(self.wide[view.buffer], view.dtype, view.offset * LANES, tuple(strides))
        if view.buffer and slope != 0:
            if slope != 1 or (ends := span(view, shape)) is None:
                raise _Unfit
            if mask:  # Idle lanes touch memory too.
                self._assume(0, ends[0])
                self._assume(ends[1], element_count(view.buffer.shape) - 1)
        strides.insert(axis, slope)
        return view.restrided(strides)

    def _stage(self, stage: Stage, mask: _Mask | None) -> Stage:
        if self._moves(*stage.shape):
            raise _Unfit
        masked = [buffer for buffer in stage.written if mask and not mask.is_private(buffer)]
        if not masked and not any(map(self._varies, stage.views)):
            return stage
        if any(step.views and step.kind not in _PLAIN for step in stage.code):
            raise _Unfit
        for buffer in filter(self._is_local, stage.written):
            if self._moves(*buffer.shape):
                raise _Unfit
            shape = (*buffer.shape, LANES)
            self.wide.setdefault(buffer, Buffer("temporary", buffer.dtype, shape, depth=buffer.depth))
        axis = stage.free
        shape = (*stage.shape[:axis], LANES, *stage.shape[axis:])
        wide = self._with_linear_indices(stage).mapped(
            lambda view: self._view(view, stage.shape, axis, mask), shape
        )
        if not masked or mask is None:
            return wide
        *code, sink = wide.code
        if len(stage.sinks) > 1 or sink.kind != "store":
            raise _Unfit
        lanes = mask.lanes.picking([0 if each == axis else None for each in range(len(shape))], shape)
        new, old = Formula(shape, tuple(code[: sink.args[0] + 1])), load(sink.views[0], shape)
        return _store(apply("where", sink.dtype, lanes, new, old), old)._replace(boxes=stage.boxes)

    def _with_linear_indices(self, stage: Stage) -> Stage:
        """A size that is not linear in the counter has no stride across the lanes, so they compute it."""
        assembler, moved, shape = Assembler(), list[int](), stage.shape
        kinds = {"add": "add", "mul": "multiply", "floordiv": "floor_divide", "mod": "remainder"}
        kinds |= {"min": "minimum", "max": "maximum"}
        arithmetic = {name: partial(apply, kind, i64) for name, kind in kinds.items()}
        for step in stage.code:
            if step.kind == "index" and not any(stride != 0 for stride in step.views[0].strides):
                with suppress(_Unfit):
                    self._slope(step.views[0].offset)
                    moved.append(assembler.add(step))
                    continue
                value = partial(size_value, shape=shape)
                moved.append(
                    assembler.include(
                        fold(step.views[0].offset, const=value, symbol=value, **arithmetic).code
                    )
                )
            else:
                moved.append(assembler.add(step.taking(moved[arg] for arg in step.args)))
        return stage._replace(code=assembler.code)

    def _test(self, test: Require, mask: _Mask | None, depth: int) -> list[Step]:
        steps: list[Step] = []
        if isinstance(test.high, Dim) and test.high in self.flags and test.low == 1:
            holds = self.flags[test.high]
            holds = apply("bitwise_or", bool_, holds, _negated(mask.lanes)) if mask else holds
            self._moves(*test.failure.details)
            least = self._reduced("min", holds, steps, depth)
            return [*steps, test._replace(high=least)]
        if not self._moves(*sizes_of(test)):
            return [test]
        self._assume(test.low, test.high)
        return []

    def _branch(self, branch: Branch, mask: _Mask | None, depth: int) -> list[Step]:
        if branch.symbol not in self.flags:
            return [Branch(branch.symbol, *(self._block(side, mask, depth + 1) for side in branch[1:]))]
        steps: list[Step] = []
        flag = self.flags[branch.symbol]
        for side, taken in (branch.if_true, flag), (branch.if_false, _negated(flag)):
            lanes = self._kept(_within(mask, taken), steps, depth)
            own = _Mask(lanes, lambda buffer: self._is_local(buffer) and buffer.depth > depth)
            body = self._block(side, own, depth + 1)
            if all(isinstance(step, Stage) and not step.shape and self._is_in_cells(step) for step in side):
                steps += body
            else:
                steps.append(Branch(self._reduced("max", lanes, steps, depth), body, []))
        return steps

    def _is_in_cells(self, stage: Stage) -> bool:
        return all(self._is_local(buffer) and not buffer.shape for buffer in stage.touched)

    def _repeat(self, loop: Repeat, mask: _Mask | None, depth: int) -> list[Step]:
        if loop.times is not None and self._moves(loop.times):
            raise _Unfit
        steps: list[Step] = []
        if loop.counter in self.diverging:
            own = set(map(id, _all(loop.body)))
            others = [step for step in self.steps if isinstance(step, Stage | Read) and id(step) not in own]
            read = {buffer for step in others for buffer in _read_by(step)}

            def is_private(buffer: Buffer) -> bool:
                is_inside = buffer.depth > depth or (buffer.depth == depth and buffer not in read)
                return self._is_local(buffer) and is_inside

            lanes = self._kept(_within(mask, literal(True, bool_, (LANES,))), steps, depth)
            mask = _Mask(lanes, is_private)
        steps.append(loop._replace(body=self._block(loop.body, mask, depth + 1)))
        if any(isinstance(step, LeaveUnless) and step.symbol in self.flags for step in loop.body):
            self.diverging.add(loop.counter)
        return steps

    def _cell(self, dtype: DType, shape: tuple[int, ...], depth: int) -> Formula:
        return load(whole(Buffer("temporary", dtype, shape, depth=depth)), shape)

    def _kept(self, flags: Formula, steps: list[Step], depth: int) -> Formula:
        steps.append(_store(flags, kept := self._cell(bool_, (LANES,), depth)))
        return kept

    def _reduced(self, kind: str, flags: Formula, steps: list[Step], depth: int) -> Dim:
        """A symbol for whether any or all of the lanes are true."""
        total, assembler = self._cell(bool_, (), depth), Assembler()
        assert total.view is not None
        assembler.add(
            Instruction(kind, bool_, (assembler.include(flags.code),), (total.view.picking([None]),))
        )
        steps.append(Stage((LANES,), assembler.code, 1))
        return self._bound(total.cast(i64), steps, depth)

    def _bound(self, value: Formula, steps: list[Step], depth: int) -> Dim:
        word, self.count = self._cell(i64, (), depth), self.count + 1
        assert word.view is not None
        symbol = Dim(f"{SYMBOL_PREFIX}lanes{self.count}{self.counter}")
        steps += [_store(value, word), Read(symbol, word.view)]
        return symbol


def _store(value: Formula, place: Formula) -> Stage:
    assert place.view is not None
    return stage_of(apply("store", value.dtype, value, views=(place.view,)))


def _negated(flags: Formula) -> Formula:
    return apply("invert", bool_, flags)


def _within(mask: _Mask | None, flags: Formula) -> Formula:
    return apply("bitwise_and", bool_, mask.lanes, flags) if mask else flags


def _read_by(step: Stage | Read) -> list[Buffer | None]:
    if isinstance(step, Read):
        return [step.view.buffer]
    return [view.buffer for each in step.code for view in each.views[len(each.written) :]]
