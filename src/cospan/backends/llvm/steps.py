"""The steps of a lowered program: stages, which are loop nests, and the control flow around them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from cospan.backends.llvm import kernel_ir
from cospan.backends.llvm.kernel_ir import PRODUCTS, REDUCTIONS, SINKS, Code, Formula, Instruction
from cospan.backends.llvm.views import Buffer, Shape, View, element_count, follows, whole
from cospan.support.errors import Origin
from cospan.types.dims import Dim, Size, substitute

SYMBOL_PREFIX = "_cospan_"
"""Starts the name of every size that the compiler itself introduces."""
_CACHED = 1 << 14


class Stage(NamedTuple):
    """Code that runs at every point of a shape.

    The last `sequential` axes are reduced, scanned or scattered along; the others are independent.
    But a stage that `is_in_blocks` also reduces each tile of its first axis, to a result of the tile's own.
    A product's last two axes are its columns and the axis that it contracts.
    """

    shape: Shape
    code: Code
    sequential: int = 0
    boxes: frozenset[int] = frozenset()

    @property
    def product(self) -> Instruction | None:
        first = self.code[0]
        return first if first.kind in PRODUCTS else None

    @property
    def free(self) -> int:
        """How many leading axes can be merged, split and tiled."""
        return len(self.shape) - (2 if self.product else self.sequential)

    @property
    def sinks(self) -> list[Instruction]:
        return [step for step in self.code if step.kind in SINKS]

    @property
    def is_reduction(self) -> bool:
        return bool(self.sequential) and self.code[-1].kind in REDUCTIONS

    @property
    def is_in_blocks(self) -> bool:
        return self.code[-1].kind in REDUCTIONS and self.code[-1].views[0].indirect

    @property
    def streamed(self) -> list[Buffer]:
        """The buffers that bring new memory for every element, if that may be more than a cache holds."""
        if isinstance(count := element_count(self.shape), int) and count < _CACHED:
            return []
        loaded = (step.views[0] for step in self.code if step.kind == "load")
        return [view.buffer for view in loaded if view.buffer and view.strides and 0 not in view.strides]

    @property
    def views(self) -> Iterator[View]:
        return kernel_ir.views_of(self.code)

    @property
    def touched(self) -> list[Buffer]:
        return [view.buffer for view in self.views if view.buffer]

    @property
    def written(self) -> list[Buffer]:
        return [view.buffer for step in self.code for view in step.written if view.buffer]

    def mapped(self, change: Callable[[View], View], shape: Shape | None = None) -> "Stage":
        code = kernel_ir.mapped(self.code, change)
        return Stage(self.shape if shape is None else shape, code, self.sequential, self.boxes)

    def picking(self, axes: Sequence[int]) -> "Stage":
        """The stage with only these axes, in this order. The sequential ones stay last."""
        if list(axes) == list(range(len(self.shape))):
            return self
        first_sequential = len(self.shape) - self.sequential
        return Stage(
            tuple(self.shape[axis] for axis in axes),
            kernel_ir.mapped(self.code, lambda view: view.picking(axes)),
            sum(axis >= first_sequential for axis in axes),
            self.boxes,
        )

    def reshaped(self, shape: Shape) -> "Stage | None":
        code = kernel_ir.reshaped(self.code, self.shape, shape)
        return None if code is None else Stage(shape, code, self.sequential, self.boxes)

    def squeezed(self) -> "Stage":
        """Without the axes of extent 1 that it can spare."""
        kept = 2 if self.product else min(self.sequential, 1)
        spare = len(self.shape) - kept
        return self.picking([axis for axis, size in enumerate(self.shape) if size != 1 or axis >= spare])

    def joins(self, axis: int) -> bool:
        """Whether every view steps through this axis and the next as through one."""
        extent = self.shape[axis + 1]
        return all(follows(view.strides[axis], view.strides[axis + 1], extent) for view in self.views)

    def joined(self, axis: int) -> "Stage":
        """With this axis merged into the next."""
        shape = (*self.shape[: axis + 1], self.shape[axis] * self.shape[axis + 1], *self.shape[axis + 2 :])
        return self._replace(shape=shape).picking([other for other in range(len(shape)) if other != axis])

    def coalesced(self) -> "Stage":
        """With as few axes as its views allow."""
        stage = self.squeezed()
        free, first_sequential = stage.free, len(stage.shape) - stage.sequential
        for axis in reversed(range(len(stage.shape) - 1)):
            if (axis + 1 < free or axis >= first_sequential) and stage.joins(axis):
                stage = stage.joined(axis)
        return stage


def stage_of(formula: Formula, sequential: int = 0) -> Stage:
    """The stage that runs a formula which ends in a sink."""
    return Stage(formula.shape, formula.code, sequential, formula.boxes).squeezed()


def copying(source: Buffer, target: Buffer) -> Stage:
    views = [View(buffer, source.dtype, 0, (1,)) for buffer in (source, target)]
    values = kernel_ir.load(views[0], (element_count(source.shape),))
    return stage_of(kernel_ir.apply("store", source.dtype, values, views=(views[1],)))


class Group(NamedTuple):
    """Stages that run one after another on each tile of the leading axes that they share."""

    outer: Shape
    stages: tuple[Stage, ...]
    is_inline: bool = False
    """Whether its stages are written out in the loop around them, where a launch would cost more."""


class Read(NamedTuple):
    """Binds a symbol to an i64 in memory. It may be negative, so it must pass a `Require` before
    any arithmetic on dims may use it."""

    symbol: Dim
    view: View

    @property
    def touched(self) -> list[Buffer]:
        return [self.view.buffer] if self.view.buffer else []

    def mapped(self, change: Callable[[View], View]) -> "Read":
        return Read(self.symbol, change(self.view))


class ExternalCall(NamedTuple):
    """Calls a function outside the generated code, on the thread that called the program.

    It gets one word for the address of each operand and result, which are contiguous, and one for each size.
    It is pure, and writes only its results. What it raises ends the program's call.
    """

    function: Callable[..., None]
    operands: tuple[View, ...]
    results: tuple[View, ...]
    sizes: tuple[Size, ...]
    boxes: frozenset[int]
    routine: tuple[int, ...] = ()
    """Describes a loop of NumPy's to call instead, which leaves `function` only what it fails on."""

    @property
    def touched(self) -> list[Buffer]:
        return [view.buffer for view in (*self.operands, *self.results) if view.buffer]

    def mapped(self, change: Callable[[View], View]) -> "ExternalCall":
        operands, results = tuple(map(change, self.operands)), tuple(map(change, self.results))
        return self._replace(operands=operands, results=results)


class Failure(NamedTuple):
    """What to raise. The message has a `{}` for each detail."""

    error: type[Exception]
    message: str
    details: tuple[Size, ...]
    origin: Origin | None


class Require(NamedTuple):
    """Fails unless `low <= high`."""

    low: Size
    high: Size
    failure: Failure


class Locate(NamedTuple):
    """Binds a symbol to an index that counts from the start. Fails unless `-extent <= index < extent`."""

    symbol: Dim
    index_given: Size
    extent: Size
    failure: Failure


class Swap(NamedTuple):
    """Exchanges the addresses of two temporaries of one size."""

    first: Buffer
    second: Buffer

    @property
    def touched(self) -> list[Buffer]:
        return [self.first, self.second]

    def mapped(self, change: Callable[[View], View]) -> "Swap":
        return Swap(*(change(whole(buffer)).buffer or buffer for buffer in self))


class LeaveUnless(NamedTuple):
    """Leaves the loop whose body holds this step when the symbol is 0."""

    symbol: Dim


class Repeat(NamedTuple):
    """Runs the body some number of times, or until it leaves."""

    counter: Dim
    times: Size | None
    body: "list[Step]"


class Branch(NamedTuple):
    symbol: Dim
    if_true: "list[Step]"
    if_false: "list[Step]"


Leaf: TypeAlias = Stage | Read | ExternalCall | Swap
Step: TypeAlias = Leaf | Group | Require | Locate | LeaveUnless | Repeat | Branch


def inside(step: Step) -> list[Step]:
    """The steps of a loop, or of both branches."""
    if isinstance(step, Branch):
        return [*step.if_true, *step.if_false]
    return step.body if isinstance(step, Repeat) else []


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Repeat | Branch):
            yield from flattened(inside(step))
        else:
            yield step


def leaves(steps: Sequence[Step]) -> Iterator[Leaf]:
    """Every step that touches memory, at any depth."""
    for step in flattened(steps):
        if isinstance(step, Leaf):
            yield step
        elif isinstance(step, Group):
            yield from step.stages


def touched(step: Step) -> Iterator[Buffer]:
    return (buffer for leaf in leaves([step]) for buffer in leaf.touched)


def rewritten(steps: Sequence[Step], change: Callable[[list[Step]], list[Step]]) -> list[Step]:
    """Applies a change to every list of steps, innermost first."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Repeat):
            result.append(step._replace(body=rewritten(step.body, change)))
        elif isinstance(step, Branch):
            result.append(
                Branch(step.symbol, rewritten(step.if_true, change), rewritten(step.if_false, change))
            )
        else:
            result.append(step)
    return change(result)


def with_views(steps: Sequence[Step], change: Callable[[View], View]) -> list[Step]:
    def changed(step: Step) -> Step:
        if isinstance(step, Group):
            return step._replace(stages=tuple(stage.mapped(change) for stage in step.stages))
        return step.mapped(change) if isinstance(step, Leaf) else step

    return rewritten(steps, lambda block: list(map(changed, block)))


def redirected(steps: Sequence[Step], buffers: Mapping[Buffer, Buffer]) -> list[Step]:
    return with_views(
        steps, lambda view: view._replace(buffer=view.buffer and buffers.get(view.buffer, view.buffer))
    )


def sizes_of(test: Require | Locate) -> tuple[Size, ...]:
    ends = (test.low, test.high) if isinstance(test, Require) else (test.index_given, test.extent)
    return *ends, *test.failure.details


def resized(steps: Sequence[Step], values: Mapping[str, Size]) -> list[Step]:
    """The steps with other values for some symbols, which are in offsets and tests only."""

    def changed(step: Step) -> Step:
        if not isinstance(step, Require):
            return step
        low, high, *details = (substitute(size, values) for size in sizes_of(step))
        return Require(low, high, step.failure._replace(details=tuple(details)))

    moved = with_views(steps, lambda view: view._replace(offset=substitute(view.offset, values)))
    return rewritten(moved, lambda block: list(map(changed, block)))
