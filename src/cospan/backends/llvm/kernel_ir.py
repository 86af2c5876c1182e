"""Formulas: straight-line code that computes one element of a tensor from views."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cospan.backends.llvm.views import Shape, View, reshaped_strides
from cospan.graph.step import Step
from cospan.ir.dce import needed
from cospan.types.dims import Size
from cospan.types.tensors import DType, i64

REDUCTIONS = frozenset({"sum", "prod", "max", "min", "argmax", "argmin"})
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin"})
SCATTERS = frozenset({"put", "put_add"})
WINDOWED = frozenset({"convolution", "filter_gradient"})
"""Products whose left operand is the windows of an image. Further views hold a `Window`'s sizes."""
PRODUCTS = WINDOWED | {"product", "packed_product"}
SEAMS = frozenset({"before", "pinned"})
SORTS = frozenset({"sort", "argsort"})
SINKS = REDUCTIONS | CUMULATIVE | SCATTERS | SORTS | {"store", "attend", "places"}

_COSTS = {
    **dict.fromkeys(("load", "index", "literal", "store", "bitcast", "choose", *SEAMS, *PRODUCTS), 0),
    **dict.fromkeys(("divide", "sqrt", "take", "multiply_high"), 4),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "erf", "cbrt"), 14),
    **dict.fromkeys(("sin", "cos", "tan", "power", "arctan2", "floor_divide", "remainder"), 30),
    "search": 60,
    "common_divisor": 300,
    **dict.fromkeys(SORTS, 100),
    "attend": 60,
}


class Instruction(NamedTuple):
    """One operation on the results of the earlier instructions `args`.

    The kind is an elementwise primitive, or a source: `load`, `index` (a view's own position),
    `literal`, `take` (a load displaced by its argument), a product of its two views. Or it is one
    of the `SINKS`, which write their first view: `put` and `put_add` take a value and a
    displacement, and `SORTS` view their result, their keys, the places to get right and those read.
    The right operand of a product is quantised blocks if `value` names their format.
    `scores` is the product of the rows at its first two views, and `attend` mixes the rows at its
    second by the softmax of its argument.
    `places` lists where its second view is true, and ends with how often. `argmax` and `argmin` take
    a value and its place.
    `search` counts the entries of a sorted table that come before its argument, and its second view is
    their number.

    The views of the `SEAMS` have no buffer, and each changes along one axis at most. `before` is whether
    its view is negative. `pinned` is its argument, which is 0 wherever none of its views is negative.
    `choose` is a `where` on a `before`, and computes only the side that it takes.
    """

    kind: str
    dtype: DType
    args: tuple[int, ...] = ()
    views: tuple[View, ...] = ()
    value: bytes = b""

    def viewing(self, views: Iterable[View]) -> "Instruction":
        return Instruction(self.kind, self.dtype, self.args, tuple(views), self.value)

    def taking(self, args: Iterable[int]) -> "Instruction":
        return Instruction(self.kind, self.dtype, tuple(args), self.views, self.value)

    @property
    def written(self) -> tuple[View, ...]:
        return self.views[:1] if self.kind in SINKS else ()

    @property
    def number(self) -> Any:
        """The value of a literal."""
        return np.frombuffer(self.value, self.dtype.numpy)[0].item()


Code = tuple[Instruction, ...]


def cost(code: Code) -> int:
    """Roughly how many vector instructions the code takes."""
    return sum(_COSTS.get(instruction.kind, 1) for instruction in code)


def cost_per_element(code: Code) -> int:
    """The cost with its reads, and without what stays the same from one seam to the next."""
    varies: list[bool] = []
    total = 0
    for step in code:
        moves = any(stride != 0 for view in step.views for stride in view.strides)
        varies.append(step.kind not in SEAMS and (moves or any(varies[arg] for arg in step.args)))
        if varies[-1]:
            is_read = step.kind == "load" or (step.kind == "take" and not varies[step.args[0]])
            total += 1 if is_read else _COSTS.get(step.kind, 1)
    return total


def has_seams(code: Code) -> bool:
    return any(step.kind in SEAMS for step in code)


def views_of(code: Code) -> Iterator[View]:
    return (view for instruction in code for view in instruction.views)


def mapped(code: Code, change: Callable[[View], View]) -> Code:
    return tuple([step.viewing(map(change, step.views)) if step.views else step for step in code])


def reshaped(code: Code, old: Shape, new: Shape) -> Code | None:
    """The code for another shape, unless some view would need a copy."""
    if old == new:
        return code
    strides = {}
    for view in views_of(code):
        found = reshaped_strides(old, view.strides, new)
        if found is None:
            return None
        strides[view.strides] = found
    seams = (strides[view.strides] for step in code if step.kind in SEAMS for view in step.views)
    if any(sum(stride != 0 for stride in each) > 1 for each in seams):
        return None
    return mapped(code, lambda view: view.restrided(strides[view.strides]))


def pruned(code: Code, wanted: Callable[[Instruction], bool]) -> Code:
    """The wanted sinks, and what they need."""
    steps = [Step(each, each.args, (position,)) for position, each in enumerate(code)]
    kept = needed(steps, (), lambda step: step.label.kind in SINKS and wanted(step.label))
    if len(kept) == len(code):
        return code
    moved = {step.outputs[0]: new for new, step in enumerate(kept)}
    return tuple(code[old].taking(moved[arg] for arg in code[old].args) for old in moved)


class Assembler:
    """Joins pieces of code, computing what they have in common once."""

    def __init__(self) -> None:
        self._steps: list[Instruction] = []
        self._known: dict[Instruction, int] = {}

    def add(self, step: Instruction) -> int:
        position = self._known.setdefault(step, len(self._steps))
        if position == len(self._steps):
            self._steps.append(step)
        if step.kind == "store":
            # A later load of this element is the value itself.
            self._known[Instruction("load", step.dtype, (), step.views)] = step.args[0]
        return position

    def include(self, code: Code) -> int:
        """Adds the code, and gives the position of its result."""
        moved: list[int] = []
        for step in code:
            moved.append(self.add(step.taking([moved[arg] for arg in step.args]) if step.args else step))
        return moved[-1]

    @property
    def code(self) -> Code:
        return tuple(self._steps)


class Formula(NamedTuple):
    """A tensor that is not computed yet: the last instruction gives its elements."""

    shape: Shape
    code: Code
    boxes: frozenset[int] = frozenset()
    """The numbers of the boxes that it stands for."""

    @property
    def dtype(self) -> DType:
        return self.code[-1].dtype

    @property
    def view(self) -> View | None:
        """Where the tensor lies, if it is only a load."""
        return self.code[0].views[0] if len(self.code) == 1 and self.code[0].kind == "load" else None

    @property
    def affine(self) -> View | None:
        """The offset and the strides of an i64 tensor whose elements are sizes."""
        (only, *others), zeros = self.code, (0,) * len(self.shape)
        if others or only.dtype != i64 or only.kind not in ("index", "literal"):
            return None
        return only.views[0] if only.views else View(None, i64, only.number, zeros)

    def mapped(self, shape: Shape, change: Callable[[View], View]) -> "Formula":
        return Formula(shape, mapped(self.code, change), self.boxes)

    def picking(self, axes: Sequence[int | None], shape: Shape) -> "Formula":
        return self.mapped(shape, lambda view: view.picking(axes))

    def transposed(self, axes: Sequence[int]) -> "Formula":
        return self.picking(axes, tuple(self.shape[axis] for axis in axes))

    def broadcast(self, shape: Shape) -> "Formula":
        rank = len(self.shape)
        if rank == len(shape):
            return Formula(shape, self.code, self.boxes)
        return self.picking([*[None] * (len(shape) - rank), *range(rank)], shape)

    def sliced(self, axis: int, start: Size, size: Size, step: int = 1) -> "Formula":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.mapped(shape, lambda view: view.sliced(axis, start, size, step))

    def reshaped(self, shape: Shape) -> "Formula | None":
        code = reshaped(self.code, self.shape, shape)
        return None if code is None else Formula(shape, code, self.boxes)

    def cast(self, dtype: DType) -> "Formula":
        return self if dtype == self.dtype else apply("cast", dtype, self)


def load(view: View, shape: Shape) -> Formula:
    return Formula(shape, (Instruction("load", view.dtype, (), (view,)),))


def literal(value: object, dtype: DType, shape: Shape = ()) -> Formula:
    return Formula(shape, (Instruction("literal", dtype, value=np.asarray(value, dtype.numpy).tobytes()),))


def index(offset: Size, strides: Shape, shape: Shape) -> Formula:
    """The i64 tensor whose element `i, j, ...` is `offset + i*strides[0] + j*strides[1] + ...`."""
    return Formula(shape, (Instruction("index", i64, (), (View(None, i64, offset, strides),)),))


def size_value(size: Size, shape: Shape = ()) -> Formula:
    return index(size, (0,) * len(shape), shape)


def apply(kind: str, dtype: DType, *operands: Formula, views: tuple[View, ...] = ()) -> Formula:
    """An instruction with a result of `dtype`, on operands of one shape."""
    first = operands[0]
    if len(operands) == 1:
        step = Instruction(kind, dtype, (len(first.code) - 1,), views)
        return Formula(first.shape, (*first.code, step), first.boxes)
    assembler = Assembler()
    args = tuple(assembler.include(operand.code) for operand in operands)
    assembler.add(Instruction(kind, dtype, args, views))
    return Formula(first.shape, assembler.code, first.boxes.union(*(other.boxes for other in operands[1:])))
