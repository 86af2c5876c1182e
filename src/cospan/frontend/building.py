"""The graph that a trace is writing, and how boxes are added to it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from cospan.check.arguments import as_array
from cospan.check.blame import locate
from cospan.check.checker import Checker, active
from cospan.frontend import aliasing
from cospan.frontend import wire as wires
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Constant, Op, Operand, Operation, make_op
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.ops.elementwise import BITWISE, COMPARISONS
from cospan.support.errors import CheckError, Origin, TraceError, Undecidable, caller, place
from cospan.types.dims import Dim
from cospan.types.dtypes import DType, DtypeVar, as_dtype
from cospan.types.tensors import UNKNOWN, NatType, ScalarType, Type, WeakType

if TYPE_CHECKING:
    from cospan.frontend.wire import Wire

_COMMUTATIVE = ("add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor")
_LITERALS = ("nat", "scalar", "constant", "dtype")
_ABOUT_TYPES = ("size_of", "shape_of", "dtype_of")
_DESCRIPTIONS = (*_ABOUT_TYPES, "pack", "unpack")
_DROPPED_IF_UNUSED = (*_LITERALS, *_DESCRIPTIONS, "field")
_ON_NUMBERS = frozenset(
    ("add", "subtract", "multiply", "floor_divide", "remainder", "negative", "divide", "power", "whole")
).union(BITWISE, COMPARISONS)

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)

Promotion = Callable[["Builder", Op, "list[Wire]"], "list[Wire] | None"]
"""Sees each box before it is added. It adds boxes of its own with `builder.add`, or gives None to pass."""


class Builder:
    """Boxes in SSA order, each typed as it is added, as far as the types are known.

    The body of a branch or a loop has a `parent`, whose wires it captures as further inputs.
    In a library `definition` sizes are plain Dims, and boxes have no source line.
    """

    remedy = "pass it in as an argument, or return it as a result"
    """What to do about a wire of this builder that is used outside it."""

    def __init__(
        self,
        types: Sequence[Type],
        *,
        parent: Builder | None = None,
        definition: bool = False,
        promotion: Promotion | None = None,
    ) -> None:
        self.parent = parent
        self.definition: bool = definition or (parent is not None and parent.definition)
        self.promotion: Promotion | None = promotion or (parent.promotion if parent else None)
        outer = active.get()
        self.checker: Checker = (
            parent.checker if parent else Checker(outer.root if outer else None, draft=True)
        )
        if outer is not None and parent is None:
            self.checker.here, self.checker.prefix = outer.here, outer.prefix
        self.origin = None if self.definition else caller()
        self.steps: list[Step[Op]] = []
        self.wire_count = 0
        self.names: dict[int, str] = {}
        self.literals: set[int] = set()
        self.inputs = [self.wire(type) for type in types]
        self.captured: dict[int, tuple[Wire, Wire]] = {}
        """For each wire of the parent that is used here: that wire, and the input that stands for it."""
        self.updates: list[tuple[int, Origin | None]] = []
        """The wires that the function has written into its inputs, and where."""
        self.unanswered: CheckError | None = None
        """A question that had no answer, which counts even if the function went on without one."""
        self.call_site: FrameType | None = None
        self.frame: FrameType | None = None
        """The frame of the function that `call_site` calls, found when that adds its first box."""

    def wire(self, type: Type, static: bool = False) -> Wire:
        self.wire_count += 1
        return wires.Wire(self, self.wire_count - 1, type, static)

    @contextmanager
    def open(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def own(self, wire: Wire) -> Wire:
        if wire.builder is self:
            return wire
        if self.parent is None:
            raise _escaped(wire)
        outer = self.parent.own(wire)
        if outer.index not in self.captured:
            self.captured[outer.index] = outer, self.wire(outer.type, outer.static)
        return self.captured[outer.index][1]

    def add(self, op: Op, args: Sequence[Wire], origin: Origin | None = None) -> list[Wire]:
        """Adds one box as it is. A box that is refused leaves the builder as it was."""
        args = [arg if arg.builder is self else self.own(arg) for arg in args]
        types = tuple([arg.type for arg in args])
        inputs = tuple([arg.index for arg in args])
        if origin is None and not self.definition:
            origin = caller()
        if self.frame is None and self.call_site is not None:
            self.frame = sys._getframe()
            while self.frame is not None and self.frame.f_back is not self.call_site:
                self.frame = self.frame.f_back
        try:
            results = self.checker.typing(op, types).outputs
        except Mismatch as error:
            if self.definition or not isinstance(error, NeedsRank):
                locate(error, Step(op, inputs, (), origin), types, self.steps, [w.index for w in self.inputs])
                raise
            results = (UNKNOWN,) * op.outputs
        static = op.kind in _DESCRIPTIONS or (op.kind in _ON_NUMBERS and all(arg.static for arg in args))
        outputs = [self.wire(type, static) for type in results]
        if op.kind in _LITERALS:
            self.literals.add(outputs[0].index)
        self.steps.append(Step(op, inputs, tuple([wire.index for wire in outputs]), origin))
        return outputs

    def finish(self, outputs: Sequence[Wire], inputs: Sequence[Wire] | None = None) -> Graph[Op]:
        """The graph so far, without the constants and sizes that were asked for and not used."""
        if self.unanswered is not None:
            raise self.unanswered
        results = [self.own(wire).index for wire in outputs]
        if self.updates:
            self._refuse_lost_updates(results)
        if inputs is None:
            inputs = [*self.inputs, *(inner for _, inner in self.captured.values())]
        used, kept = set(results), []
        for step in reversed(self.steps):
            if step[0].kind not in _DROPPED_IF_UNUSED or not used.isdisjoint(step.outputs):
                used.update(step.inputs)
                kept.append(step)
        kept.reverse()
        order = [wire.index for wire in inputs] + [wire for step in kept for wire in step.outputs]
        number = dict(zip(order, range(len(order))))
        move = number.__getitem__
        boxes = [
            Step(op, tuple(map(move, reads)), tuple(map(move, writes)), at) for op, reads, writes, at in kept
        ]
        names = {number[wire]: name for wire, name in self.names.items() if wire in number}
        return Graph(
            len(order), boxes, tuple(range(len(inputs))), tuple(map(move, results)), None, names, True
        )

    def _refuse_lost_updates(self, results: Sequence[int]) -> None:
        needed = set(results)
        for step in reversed(self.steps):
            if step.label.kind not in _ABOUT_TYPES and not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
        for wire, origin in self.updates:
            if wire not in needed:
                cause = f"the update of an input{f' at {place(origin)}' if origin else ''} reaches no result"
                raise TraceError(f"{cause}, and a diagram never writes into its inputs: return it")


@contextmanager
def insisting() -> Iterator[None]:
    """For questions such as `len(x)`, whose `TypeError` code catches and takes for the answer "no"."""
    try:
        yield
    except (NeedsRank, Undecidable) as error:
        if (builder := _current.get()) is not None and not builder.definition:
            builder.unanswered = builder.unanswered or error
        raise


def _escaped(wire: Wire) -> TraceError:
    born = f" (the one at {place(wire.builder.origin)})" if wire.builder.origin else ""
    return TraceError(f"this wire belongs to another trace{born}; {wire.builder.remedy}")


def is_tracing() -> bool:
    return _current.get() is not None


def current(*operands: Any) -> Builder:
    builder = _current.get()
    if builder is None:
        for operand in operands:
            if isinstance(operand, wires.Wire):
                raise _escaped(operand)
        raise TraceError("this makes a wire, so it works only inside a function under cs.trace")
    return builder


def has_wires(value: Any) -> bool:
    """Whether there is a wire in a value, through its lists, tuples and dicts."""
    if not isinstance(value, (list, tuple, dict)):
        return isinstance(value, wires.Wire)
    for part in value.values() if isinstance(value, dict) else value:
        if type(part) is not np.ndarray and has_wires(part):
            return True
    return False


def can_lift(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" or value.dtype.name == "bfloat16"
    return isinstance(value, wires.Wire | int | float | Dim | list | tuple | range)


def lift(value: Any) -> Wire:
    """The value as a wire of the current trace. A Python number stays weak, and a dict becomes a record."""
    builder = current(value)
    if isinstance(value, wires.Wire):
        return builder.own(value if value.alias is None else aliasing.latest(value))
    if isinstance(value, Mapping):
        return emit("record", *value.values(), names=tuple(value))
    if isinstance(value, DType | np.dtype):
        op = make_op("dtype", value=as_dtype(value))
    elif not can_lift(value):
        raise TraceError(f"{value!r:.80} cannot be on a wire: use arrays, numbers, or dicts of them")
    elif isinstance(value, list | tuple) and has_wires(value):
        return lift(wires.forward("stack", list(value)))
    elif isinstance(value, int | Dim) and not isinstance(value, bool):
        op = make_op("nat", value=value if isinstance(value, Dim) else int(value))
    elif isinstance(value, float) and not isinstance(value, np.generic):
        op = make_op("scalar", value=value)
    else:
        op = make_op("constant", value=Constant(as_array(value)))
    (wire,) = builder.add(op, ())
    wire.static = op.kind != "constant"
    return wire


def attribute(value: Any, operands: list[Wire] | None = None) -> Any:
    """A value in the form in which attributes hold it. Wires in it are appended to `operands`."""
    if value is None or type(value) in (int, bool, float, str):
        return value
    if isinstance(value, wires.Wire) and operands is not None:
        operands.append(lift(value))
        return Operand(len(operands) - 1)
    if isinstance(value, list | tuple | range):
        return tuple([attribute(part, operands) for part in value])
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.ndim <= 1:
        return attribute(value.tolist())
    if isinstance(value, np.generic):
        return operator.index(value) if isinstance(value, np.integer) else value.item()
    if isinstance(value, np.dtype | type) and not isinstance(value, DtypeVar):
        return as_dtype(value)
    try:
        hash(value)
    except TypeError:
        raise CheckError(f"{value!r:.80} cannot be an attribute of a box") from None
    return value


def emit_many(kind: str | Operation, /, *operands: Any, **attrs: Any) -> list[Wire]:
    builder = current(*operands)
    if kind in _ON_NUMBERS and any(isinstance(each, wires.Wire) and is_number(each) for each in operands):
        # Beside a size, a Python bool counts as 0 or 1, as a comparison of sizes does.
        operands = tuple(emit("equal", int(each), 1) if type(each) is bool else each for each in operands)
    args = [lift(operand) for operand in operands]
    if kind in _COMMUTATIVE and args[0].index in builder.literals and args[1].index not in builder.literals:
        args.reverse()
    attrs = {name: attribute(value, args) for name, value in attrs.items()}
    op = make_op(kind, len(args), **attrs)
    promoted = builder.promotion(builder, op, args) if builder.promotion else None
    return builder.add(op, args) if promoted is None else promoted


def emit(kind: str | Operation, /, *operands: Any, **attrs: Any) -> Wire:
    """Adds a box with one output to the current trace."""
    (result,) = emit_many(kind, *operands, **attrs)
    return result


def inline(graph: Graph[Op], args: Sequence[Any]) -> list[Wire]:
    """Adds all the boxes of a graph to the current trace."""
    builder = current(*args)
    if len(args) != len(graph.inputs):
        raise CheckError(f"the diagram takes {len(graph.inputs)} inputs, but gets {len(args)}")
    values = dict(zip(graph.inputs, map(lift, args)))
    for op, inputs, outputs, origin in graph.steps:
        operands = [values[wire] for wire in inputs]
        promoted = builder.promotion(builder, op, operands) if builder.promotion else None
        values.update(zip(outputs, builder.add(op, operands, origin) if promoted is None else promoted))
    return [values[wire].detached() for wire in graph.outputs]


def is_number(wire: Wire) -> bool:
    """Whether the wire stands for a Python number."""
    return isinstance(wire.type, NatType | ScalarType | WeakType) or (wire.static and wire.type is UNKNOWN)
