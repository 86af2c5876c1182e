"""The whole program as LLVM modules: its kernels, and the driver that launches them in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from cospan.backends.llvm import frame
from cospan.backends.llvm.emitting.kernels import emit_kernel
from cospan.backends.llvm.emitting.loops import emit_loops
from cospan.backends.llvm.emitting.points import Nest
from cospan.backends.llvm.emitting.sizes import WORD, call_python, emit_size, pointer_at, set_word, word_at
from cospan.backends.llvm.emitting.trampoline import TRAMPOLINE_LIBRARY
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int, Unit
from cospan.backends.llvm.runtime.ir import I32, I64, PTR, VOID
from cospan.backends.llvm.runtime.target import Target
from cospan.backends.llvm.scheduling.nests import CELL_ELEMENTS
from cospan.backends.llvm.scheduling.plan import (
    Action,
    Choice,
    Exchange,
    Fetch,
    Inline,
    Invoke,
    Loop,
    Plan,
    Run,
    Test,
)
from cospan.backends.llvm.views import Buffer
from cospan.types.dims import Size

DRIVER = "driver"
_UNIT_INSTRUCTIONS = 300
_ROUNDS = 4096


def kernel_name(number: int) -> str:
    return f"kernel{number}"


def fingerprint(plan: Plan) -> str:
    """All that the module depends on. Addresses and the table of launches are data, and not part of it."""
    symbols = {name: register for name, register in plan.registers.items() if isinstance(name, str)}
    return repr((plan.kernels, plan.tilings, plan.actions, symbols))


def emit_units(plan: Plan, target: Target | None = None) -> Iterator[Unit]:
    """The code in several units, each just large enough to repay its start, for LLVM to take in parallel."""
    unit = Unit(target)
    for number, (kernel, tiling) in enumerate(zip(plan.kernels, plan.tilings, strict=True)):
        emit_kernel(unit, kernel_name(number), kernel, tiling, plan.registers)
        if unit.instruction_count >= _UNIT_INSTRUCTIONS:
            yield unit
            unit = Unit(target)
    if plan.inlined:
        if unit.instruction_count:
            yield unit
        unit = Unit(target)
        unit.has_scalar_loops = True
    unit.is_optimised = bool(unit.instruction_count or plan.inlined or plan.has_loops)
    unit.imports.add(TRAMPOLINE_LIBRARY)
    launcher = _define_launcher(unit)
    _Driver(unit.function(DRIVER, I64, [PTR], export=True), plan, launcher).emit()
    yield unit


def _ticks(b: Builder) -> Int:
    return Int(b, b.intrinsic("llvm.readcyclecounter", I64, []))


@contextmanager
def _profiled(b: Builder, registers: ir.Value, number: Callable[[], Index]) -> Iterator[None]:
    """Adds the ticks of the block to an entry of the profile, if the frame has one."""
    profiling, started = word_at(b, registers, frame.PROFILE) > 0, b.variable(0)
    with b.if_then(profiling, likely=False):
        started.set(_ticks(b))
    yield
    with b.if_then(profiling, likely=False):
        profile, entry = pointer_at(b, registers, frame.PROFILE), number()
        set_word(b, profile, entry, word_at(b, profile, entry) + _ticks(b) - started.get())


def _define_launcher(unit: Unit) -> ir.Function:
    """A loop over a table, so that the code grows with the number of different kernels only."""
    b = unit.function("launch", VOID, [PTR, I64, I64])
    registers, first, count = b.args
    record = b.variable(b.offset(pointer_at(b, registers, frame.LAUNCHES), first * WORD))
    with b.loop(0, count):
        current = record.get()
        with _profiled(b, registers, lambda: word_at(b, current, 2)):
            b.call_with(pointer_at(b, current, 0), registers, current)
        record.set(b.offset(current, word_at(b, current, 1) * WORD))
    b.ret_void()
    return b.function


def _all(actions: Sequence[Action]) -> Iterator[Action]:
    for action in actions:
        yield action
        if isinstance(action, Loop | Choice):
            yield from _all(action.body if isinstance(action, Loop) else [*action.if_true, *action.if_false])


def _buffers(actions: Sequence[Action]) -> list[Buffer]:
    found: list[Buffer] = []
    for action in _all(actions):
        if isinstance(action, Inline):
            found += [buffer for stage in action.stages for buffer in stage.touched]
        elif isinstance(action, Fetch):
            found.append(action.buffer)
    return list(dict.fromkeys(found))


class _Driver:
    """Writes actions into one function: the driver itself, or that of a nest of loops."""

    def __init__(self, b: Builder, plan: Plan, launcher: ir.Function | None) -> None:
        self.b, self.plan, self.launcher, self.registers = b, plan, launcher, b.args[0]
        self.pointers: dict[Buffer, ir.Value] = {}
        self.symbols: dict[str, Index] = {}
        """In a nest, symbols are never written to the frame."""
        self.clock: ir.Value = b.args[1] if launcher is None else b.stack(WORD)
        """When signals were last looked for."""
        self.rounds = b.variable(_ROUNDS)
        """How many may pass before the time is read again."""

    def emit(self) -> None:
        if self.plan.has_loops:
            set_word(self.b, self.clock, 0, _ticks(self.b))
        self._actions(self.plan.actions, None)
        self.b.ret(I64(0))

    def _symbol(self, name: str) -> Index:
        if name in self.symbols:
            return self.symbols[name]
        return word_at(self.b, self.registers, self.plan.registers[name])

    def _bind(self, name: str, value: Index) -> None:
        if self.launcher is None:
            self.symbols[name] = value
        else:
            set_word(self.b, self.registers, self.plan.registers[name], value)

    def _base(self, buffer: Buffer) -> ir.Value:
        if buffer not in self.pointers and buffer.role == "scratch":
            self.pointers[buffer] = self.b.stack(CELL_ELEMENTS * WORD)
        return self.pointers.get(buffer) or pointer_at(self.b, self.registers, buffer.position)

    def _nest(self, loop: Loop) -> None:
        """A function of its own tells LLVM that no two buffers overlap, so values can stay in registers."""
        b, buffers = self.b, _buffers([loop])
        inner = b.unit.function(f"nest{loop.status}", I64, [PTR] * (2 + len(buffers)))
        inner.function.parameters = [f"ptr noalias {arg.text}" for arg in inner.args]
        nest = _Driver(inner, self.plan, None)
        nest.pointers = dict(zip(buffers, inner.args[2:], strict=True))
        names = (name for name in self.plan.registers if isinstance(name, str))
        nest.symbols = {
            name: nest._symbol(name) for name in names
        }  # LLVM would not lift them out of branches.
        nest._loop(loop, is_outermost=True)
        inner.ret(I64(0))
        status = b.call_with(inner.function, self.registers, self.clock, *map(self._base, buffers))
        with b.if_then(b.icmp("!=", status, I64(0)), likely=False):
            b.ret(status)

    def _size(self, size: Size) -> Index:
        return emit_size(self.b, size, self._symbol)

    def _is_true(self, name: str) -> ir.Value:
        return self.b.icmp("!=", self.b.i64(self._symbol(name)), I64(0))

    def _actions(self, actions: Sequence[Action], leave_unless: Callable[[ir.Value], None] | None) -> None:
        b = self.b
        for action in actions:
            if isinstance(action, Run):
                assert self.launcher is not None
                b.call_with(self.launcher, self.registers, action.word, action.launches)
            elif isinstance(action, Inline):
                for stage in action.stages:
                    emit_loops(Nest(b, stage, cache(self._size), self._base))
            elif isinstance(action, Invoke):
                self._invoke(action)
            elif isinstance(action, Fetch):
                self._bind(action.symbol, word_at(b, self._base(action.buffer), self._size(action.offset)))
            elif isinstance(action, Test):
                self._test(action)
            elif isinstance(action, Exchange):
                words = [word_at(b, self.registers, register) for register in action]
                for register, word in zip(action, words[::-1]):
                    set_word(b, self.registers, register, word)
            elif isinstance(action, Loop):
                (self._nest if action.is_nest and self.launcher else self._loop)(action)
            elif isinstance(action, Choice):
                branches = b.if_else(self._is_true(action.symbol))
                for branch, body in zip(branches, (action.if_true, action.if_false), strict=True):
                    with branch:
                        self._actions(body, None)
            else:
                assert leave_unless is not None
                leave_unless(self._is_true(str(action.symbol)))

    def _invoke(self, call: Invoke) -> None:
        b, registers = self.b, self.registers
        addresses = [word_at(b, registers, register) + self._size(at) for register, at in call.addresses]
        values = [*addresses, *map(self._size, call.sizes)]
        function, context = (pointer_at(b, registers, call.register + word) for word in range(2))
        with (
            b.borrowed_stack(WORD * len(values)) as words,
            _profiled(b, registers, lambda: len(self.plan.launches) + call.number),
        ):
            for position, value in enumerate(values):
                set_word(b, words, position, value)
            raised = b.call_with(function, registers, context, words, len(values), result=I64)
        with b.if_then(b.icmp("!=", raised, I64(0)), likely=False):
            b.ret(I64(-call.status))

    def _test(self, test: Test) -> None:
        b = self.b
        low, high = b.i64(self._size(test.low)), b.i64(self._size(test.high))
        if test.binds is None:
            self._fail_if(b.icmp(">", low, high), test)
            return
        # An index that counts from the start costs one comparison, and its address waits for nothing.
        position = b.variable(b.index(low))
        with b.if_then(b.icmp(">=", low, high, signed=False), likely=False):
            position.set(wrapped := b.add(low, high))
            self._fail_if(b.icmp(">=", wrapped, high, signed=False), test)
        self._bind(test.binds, position.get())

    def _fail_if(self, fails: ir.Value, test: Test) -> None:
        b = self.b
        with b.if_then(fails, likely=False):
            for position, detail in enumerate(test.details):
                set_word(b, self.registers, frame.DETAILS + position, self._size(detail))
            b.ret(I64(test.status))

    def _loop(self, loop: Loop, is_outermost: bool = False) -> None:
        b = self.b
        if loop.times is None:
            with b.repeat() as leave_unless:

                def go_on(flag: ir.Value) -> None:
                    leave_unless(flag)
                    self._count(
                        loop.status, 1
                    )  # Here it does not part the end of a round from the next test.

                self._actions(loop.body, go_on)
            return
        times = b.i64(self._size(loop.times))
        with b.if_then(b.icmp(">", times, I64(0))), ExitStack() as loops:
            self._actions(loop.tests, None)
            start: Index = 0
            stop = b.index(times)
            # An innermost loop is left plain, for LLVM to vectorise. Its rounds are counted in bulk.
            is_plain = self.launcher is None and not any(isinstance(each, Loop) for each in _all(loop.body))
            if is_plain and is_outermost:
                start = loops.enter_context(b.loop(0, stop, _ROUNDS))
                stop = b.least(start + _ROUNDS, stop)
            with b.carrying(start, stop, 1, []) as (counter, _):
                self._bind(loop.counter, counter)
                self._actions(loop.body, None)
                if not is_plain:
                    self._count(loop.status, 1)
            if is_plain:
                self._count(loop.status, stop - start)

    def _count(self, status: int, rounds: Index) -> None:
        """Reading the clock would take longer than a round of a nest does."""
        b = self.b
        if self.launcher is not None:
            self._poll(status)
            return
        self.rounds.set(left := self.rounds.get() - rounds)
        with b.if_then(left <= 0, likely=False):
            self.rounds.set(_ROUNDS)
            self._poll(status)

    def _poll(self, status: int) -> None:
        """Lets Python's signal handlers run a few dozen times a second, so that Ctrl-C stops a loop."""
        b = self.b
        # x86 counts cycles. Arm's counter runs at 24 MHz to 1 GHz.
        interval = 1 << (26 if b.target.triple.startswith("x86") else 22)
        waited = _ticks(b) - word_at(b, self.clock, 0)
        with b.if_then(b.icmp(">", waited, I64(interval), signed=False), likely=False):
            held = call_python(b, self.registers, "PyGILState_Ensure", I32)
            raised = call_python(b, self.registers, "PyErr_CheckSignals", I32)
            call_python(b, self.registers, "PyGILState_Release", VOID, held)
            with b.if_then(b.icmp("!=", raised, I32(0))):
                b.ret(I64(-status))
            set_word(b, self.clock, 0, _ticks(b))
