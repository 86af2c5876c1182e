"""The plan of a call: its kernels, the order of their launches, and the registers and memory they use."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from cospan.backends.llvm import frame
from cospan.backends.llvm.lowering.rules import Lowered
from cospan.backends.llvm.scheduling.fusion import group_stages, merge_stages
from cospan.backends.llvm.scheduling.kernels import (
    Kernel,
    Operand,
    Template,
    kernel_of,
    placeholder,
    private_buffers,
    template_of,
)
from cospan.backends.llvm.scheduling.nests import hoisted_tests, inline_small_stages, is_nest, scalar_cells
from cospan.backends.llvm.scheduling.partials import products_as_sums, split_reductions
from cospan.backends.llvm.scheduling.slots import Lives, Slot, share_slots
from cospan.backends.llvm.scheduling.swaps import swap_copies
from cospan.backends.llvm.steps import (
    Branch,
    ExternalCall,
    Failure,
    Group,
    LeaveUnless,
    Locate,
    Read,
    Repeat,
    Require,
    Stage,
    Step,
    Swap,
    flattened,
    inside,
    leaves,
)
from cospan.backends.llvm.views import Buffer, View
from cospan.types.dims import Dim, Size


class Launch(NamedTuple):
    kernel: int
    operands: list[Operand]
    stages: tuple[frozenset[int], ...]
    """The boxes of each stage."""


class Run(NamedTuple):
    """Consecutive launches, from a word of the table of launches on."""

    word: int
    launches: int


class Fetch(NamedTuple):
    symbol: str
    buffer: Buffer
    offset: Size


class Inline(NamedTuple):
    """Stages in the driver itself. Here an `operand` is numbered by its register, and `scratch` is a cell."""

    stages: tuple[Stage, ...]


class Invoke(NamedTuple):
    """An external call. Its register holds the address of a C function, and the next one its context:

    `int64 function(frame, context, int64 *words, int64 count)`, which gives 0 unless it has raised.
    """

    number: int
    register: int
    addresses: tuple[tuple[int, Size], ...]
    """For each tensor, the register of its buffer and an offset in bytes."""
    sizes: tuple[Size, ...]
    status: int


class Test(NamedTuple):
    low: Size
    high: Size
    details: tuple[Size, ...]
    status: int
    binds: str | None = None
    """If there is a symbol to bind, `low` is an index on an axis of `high`."""


class Exchange(NamedTuple):
    """Of the contents of two registers."""

    first: int
    second: int


class Loop(NamedTuple):
    counter: str
    times: Size | None
    body: "list[Action]"
    status: int
    """The status when a signal stops the loop."""
    tests: list[Test]
    """They are made before the first round, if there is one."""
    is_nest: bool
    """Whether it launches nothing."""


class Choice(NamedTuple):
    symbol: str
    if_true: "list[Action]"
    if_false: "list[Action]"


Action: TypeAlias = Run | Inline | Invoke | Fetch | Test | Exchange | LeaveUnless | Loop | Choice

LAUNCH_HEADER = 3
"""A launch's record holds its kernel's address, its own length and its number; then, for each
operand, a register and an offset in bytes."""


class Exit(NamedTuple):
    """One way for a call to stop early."""

    failure: Failure | None
    spoils_state: bool


@dataclass
class Plan:
    lowered: Lowered
    actions: list[Action] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    calls: dict[int, ExternalCall] = field(default_factory=dict)
    """By their first register. A profile counts their ticks after those of the launches."""
    exits: list[Exit] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    registers: dict[Buffer | str, int] = field(default_factory=dict)
    """For each buffer, and each symbol by name."""
    tilings: list[int] = field(default_factory=list)
    """Each kernel's first register: its thread count, its tile extents, and then an address and a
    distance between threads for each scratch buffer."""
    register_count: int = frame.FIRST_FREE
    has_loops: bool = False
    doubts: set[Dim] = field(default_factory=set)
    """The dims that would let more stages fuse, if they were known to be large."""
    inlined: list[tuple[frozenset[int], ...]] = field(default_factory=list)
    """The boxes of the stages of each inlined group."""

    def reserve(self, count: int = 1) -> int:
        self.register_count += count
        return self.register_count - count

    def register(self, name: Buffer | str) -> int:
        if name not in self.registers:
            self.registers[name] = self.reserve()
        return self.registers[name]


def make_plan(lowered: Lowered, symbols: Sequence[str], share_memory: bool = True) -> Plan:
    steps = products_as_sums(lowered.steps)
    if any(map(inside, steps)):
        from cospan.backends.llvm.scheduling.widening import widen_loops

        steps = widen_loops(steps)
    steps = split_reductions(merge_stages(steps), lowered.limits)
    doubts: set[Dim] = set()
    steps = swap_copies(inline_small_stages(group_stages(steps, doubts)))
    planner = _Planner(Plan(lowered, doubts=doubts), steps)
    plan = planner.plan
    names: list[Buffer | str] = [*symbols, *lowered.inputs, *lowered.outputs]
    for name in names:
        plan.register(name)
    planner.lives.note(steps, {*planner.private, *planner.cells})
    plan.slots = share_slots(planner.lives, share_memory)
    for slot in plan.slots:
        plan.registers.update(dict.fromkeys(slot.buffers, plan.reserve()))
    plan.actions = planner.actions(steps)
    return plan


def _writes_state(steps: Sequence[Step]) -> bool:
    stages = (leaf for leaf in leaves(steps) if isinstance(leaf, Stage))
    return any(buffer.role == "state" for stage in stages for buffer in stage.written)


class _Planner:
    def __init__(self, plan: Plan, steps: Sequence[Step]) -> None:
        self.plan = plan
        self.lives = Lives()
        uses = Counter(buffer for leaf in leaves(steps) for buffer in set(leaf.touched))
        groups = (step for step in flattened(steps) if isinstance(step, Group) and not step.is_inline)
        self.cells = {buffer: number for number, buffer in enumerate(scalar_cells(steps))}
        self.private = {buffer for group in groups for buffer in private_buffers(group, uses)}
        self._kernels: dict[Template, int] = {}
        self._words = 0
        self._state_written = False

    def actions(self, steps: Sequence[Step]) -> list[Action]:
        actions: list[Action] = []
        for is_group, stretch in itertools.groupby(
            steps, lambda step: isinstance(step, Group) and not step.is_inline
        ):
            if is_group:
                groups = [step for step in stretch if isinstance(step, Group)]
                actions.append(Run(self._words, len(groups)))
                for group in groups:
                    self._launch(group)
            else:
                actions += map(self._control, stretch)
        return actions

    def _launch(self, group: Group) -> None:
        plan = self.plan
        template, operands = template_of(group, self.private)
        number = self._kernels.setdefault(template, len(plan.kernels))
        if number == len(plan.kernels):
            kernel = kernel_of(template)
            plan.kernels.append(kernel)
            plan.tilings.append(plan.reserve(1 + len(kernel.outer) + 2 * len(kernel.scratch)))
        for buffer, _ in operands:
            plan.register(buffer)
        plan.launches.append(Launch(number, operands, tuple(stage.boxes for stage in group.stages)))
        self._words += LAUNCH_HEADER + 2 * len(operands)
        self._state_written |= _writes_state([group])

    def _exit(self, failure: Failure | None) -> int:
        self.plan.exits.append(Exit(failure, self._state_written))
        return len(self.plan.exits)

    def _symbol(self, symbol: object) -> str:
        self.plan.register(str(symbol))
        return str(symbol)

    def _invoke(self, call: ExternalCall) -> Invoke:
        plan, register = self.plan, self.plan.reserve(2)
        addresses = tuple(
            (plan.register(view.buffer), view.offset * view.dtype.numpy.itemsize)
            for view in (*call.operands, *call.results)
            if view.buffer
        )
        plan.calls[register] = call
        return Invoke(len(plan.calls) - 1, register, addresses, call.sizes, self._exit(None))

    def _placed(self, buffer: Buffer) -> Buffer:
        if buffer in self.cells:
            return placeholder("scratch", self.cells[buffer])
        return placeholder("operand", self.plan.register(buffer))

    def _inline(self, group: Group) -> Inline:
        def placed(view: View) -> View:
            return view._replace(buffer=self._placed(view.buffer)) if view.buffer else view

        self.plan.inlined.append(tuple(stage.boxes for stage in group.stages))
        return Inline(
            tuple(stage.coalesced().mapped(placed)._replace(boxes=frozenset()) for stage in group.stages)
        )

    def _test(self, step: Require) -> Test:
        return Test(step.low, step.high, step.failure.details, self._exit(step.failure))

    def _control(self, step: Step) -> Action:
        if isinstance(step, Group):
            return self._inline(step)
        if isinstance(step, ExternalCall):
            return self._invoke(step)
        if isinstance(step, Read):
            assert step.view.buffer is not None
            return Fetch(self._symbol(step.symbol), self._placed(step.view.buffer), step.view.offset)
        if isinstance(step, Require):
            return self._test(step)
        if isinstance(step, Locate):
            status = self._exit(step.failure)
            return Test(
                step.index_given, step.extent, step.failure.details, status, self._symbol(step.symbol)
            )
        if isinstance(step, Swap):
            return Exchange(*map(self.plan.register, step))
        if isinstance(step, Repeat):
            self.plan.has_loops = True
            hoisted, body = hoisted_tests(step)
            tests = list(map(self._test, hoisted))
            self._state_written |= _writes_state(body)
            counter, actions = self._symbol(step.counter), self.actions(body)
            return Loop(counter, step.times, actions, self._exit(None), tests, is_nest(step))
        if isinstance(step, Branch):
            return Choice(str(step.symbol), self.actions(step.if_true), self.actions(step.if_false))
        assert isinstance(step, LeaveUnless)
        return step
