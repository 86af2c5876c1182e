"""The tracer, which records the boxes that wires add, and types each as it comes."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce
from types import FrameType
from typing import Any, cast

import numpy as np

from cospan.check.checker import Checker, active
from cospan.check.diagnostics import locate
from cospan.frontend import classes
from cospan.frontend.wire import (
    Promotion,
    Recorder,
    Wire,
    emit,
    emit_many,
    escaped,
    is_number,
    is_operator,
    lift,
    recorder,
)
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, as_tensor, size_of
from cospan.ops.assertions import CHECKS
from cospan.support.errors import CheckError, Origin, TraceError, Undecidable, caller
from cospan.types.claims import Condition
from cospan.types.dims import Dim, Size, fold, same, symbols
from cospan.types.tensors import (
    UNKNOWN,
    NatType,
    RecordType,
    ScalarType,
    TensorType,
    Type,
    WeakType,
)

_COUNTED = ("span", "repeated_positions", "bin_count", "fresh_size")
"""The boxes whose fresh dims come from the user's integers, which may well add up to another size."""


_AXES = {"size_of", "element_count"}
_WHOLE = {*_AXES, "nat", "add", "subtract", "multiply", "floor_divide"}


def _size_boxes(wire: Wire) -> set[str]:
    """The kinds of box that compute an untyped wire, if it is a size that comes from shapes."""
    wanted, kinds = {wire.index}, set[str]()
    for op, inputs, outputs, _ in reversed(wire.builder.steps if wire.type is UNKNOWN else ()):
        if not wanted.isdisjoint(outputs):
            kinds.add(op.kind)
            wanted = wanted.difference(outputs).union(() if op.kind in _AXES else inputs)
            if not wanted or op.kind not in _WHOLE:
                break
    return kinds if not wanted and kinds & _AXES and kinds <= _WHOLE else set()


class Tracer(Recorder):
    """Turns operations on wires into boxes, each typed as it is added, as far as the types are known.

    The body of a branch or a loop has a `parent`, whose wires it captures as further inputs.
    """

    def __init__(
        self,
        types: Sequence[Type],
        *,
        parent: Tracer | None = None,
        definition: bool = False,
        promotion: Promotion | None = None,
    ) -> None:
        if parent is not None:
            definition, promotion = definition or parent.definition, promotion or parent.promotion
        super().__init__(definition, promotion)
        self.parent = parent
        outer = active.get()
        self.checker: Checker = (
            parent.checker if parent else Checker(outer.root if outer else None, draft=True)
        )
        if outer is not None and parent is None:
            self.checker.here, self.checker.prefix = outer.here, outer.prefix
            self.checker.fresh, self.checker.scopes = outer.fresh, [*outer.scopes]
        self.checker.scopes.append((types, None))
        self.fresh: dict[Size, tuple[Wire, int | None]] = {}
        """Where each size with a fresh dim can be read: a Nat wire, or an axis of a tensor."""
        self.tested: set[Dim] | None = parent.tested if parent else None
        """If a set: the fresh dims that may meet another size, which the run then tests them against."""
        self.tests_sizes: bool = parent.tests_sizes if parent else False
        """Whether sizes are numbers to Python's operators, which refuse to divide by zero."""
        self.is_jit: bool = parent.is_jit if parent else False
        self.numbering: dict[Hashable, int] = parent.numbering if parent else {}
        self.numbers: dict[int, int] = {}
        self.made: dict[Hashable, tuple[list[Wire], int, Step[Op]]] = {}
        """With the two above, what `frontend.numbering` remembers."""
        self.inputs = [self.wire(type) for type in types]
        self.captured: dict[int, tuple[Wire, Wire]] = {}
        """For each wire of the parent that is used here: that wire, and the input that stands for it."""
        self.checks: list[Wire] = []
        """Guards that no result depends on yet, as those of `assert` and `raise`."""
        self.call_site: FrameType | None = None
        self.frame: FrameType | None = None
        """The frame of the function that `call_site` calls, found when that adds its first box."""

    def wire(self, type: Type, static: bool = False) -> Wire:
        self.wire_count += 1
        return Wire(self, self.wire_count - 1, type, static)

    def own(self, wire: Wire) -> Wire:
        if wire.builder is self:
            return wire
        if self.parent is None:
            raise escaped(wire)
        outer = self.parent.own(wire)
        if outer.index not in self.captured:
            self.captured[outer.index] = outer, self.wire(outer.type, outer.static)
        return self.captured[outer.index][1]

    def add(self, op: Op, args: Sequence[Wire], origin: Origin | None = None) -> list[Wire]:
        args = [arg if arg.builder is self else self.own(arg) for arg in args]
        types = tuple([arg.type for arg in args])
        inputs = tuple([arg.index for arg in args])
        if origin is None and not self.definition:
            origin = caller()
        if self.frame is None and self.call_site is not None:
            self.frame = sys._getframe()
            while self.frame is not None and self.frame.f_back is not self.call_site:
                self.frame = self.frame.f_back
        fresh: tuple[Dim, ...] = ()
        try:
            typing = self.checker.typing(op, types)
            results, fresh = typing.outputs, typing.fresh
        except Mismatch as error:
            if self.tested and (fitted := self._resized(args, error)):
                return self.add(op, fitted, origin)
            if self.definition or not isinstance(error, NeedsRank):
                locate(error, Step(op, inputs, (), origin), types, self.steps, [w.index for w in self.inputs])
                raise
            results = (UNKNOWN,) * op.outputs
        static = (
            op.traits & Trait.DESCRIBES != 0
            or op.kind == "fresh_size"
            or (
                bool(args)
                and args[0].static
                and is_operator(op.operation)
                and all(arg.static for arg in args)
            )
        )
        outputs = [self.wire(type, static) for type in results]
        if op.traits & Trait.LITERAL:
            self.literals.add(outputs[0].index)
        self.steps.append(Step(op, inputs, tuple([wire.index for wire in outputs]), origin))
        if fresh:
            self.checker.fresh += fresh
            if self.tested is not None and op.kind in _COUNTED:
                self.tested.update(fresh)
            for wire in outputs:
                is_nat = isinstance(wire.type, NatType)
                sizes = {None: wire.type.size} if is_nat else dict(enumerate(getattr(wire.type, "shape", ())))
                for axis, size in sizes.items():
                    if isinstance(size, Dim) and not symbols(size).isdisjoint(fresh):
                        self.fresh.setdefault(size, (wire.detached(), axis))
        return outputs

    def _resized(self, args: Sequence[Wire], error: Mismatch) -> list[Wire] | None:
        """The operands, with the other size in place of a `tested` one that is not proved equal to it."""
        if not isinstance(error, Undecidable) or not error.is_about_sizes or error.pair is None:
            return None
        for old, new in error.pair, error.pair[::-1]:
            fitted = list(args)
            for port, arg in enumerate(args if symbols(old) & (self.tested or set()) else ()):
                for axis, size in enumerate(arg.type.shape if isinstance(arg.type, TensorType) else ()):
                    if same(size, old):
                        fitted[port] = emit("resized", fitted[port].detached(), axis=axis, size=new)
            if any(map(operator.is_not, fitted, args)):
                return fitted
        return None

    def has(self, position: int, step: Step[Op]) -> bool:
        """Whether a box is still there. A loop that is tried unrolled takes its boxes back."""
        return position < len(self.steps) and self.steps[position] is step

    def read(self, size: Dim) -> Any:
        if not self.checker.fresh:
            return size
        if (source := self._source(size)) is not None:
            return source[0].detached() if source[1] is None else emit("size_of", source[0], axis=source[1])
        if size.name or not any(map(self._source, symbols(size))):
            return size
        return on_wires(size, self.read)

    def _source(self, size: Dim) -> tuple[Wire, int | None] | None:
        return self.fresh.get(size) or (self.parent._source(size) if self.parent else None)

    def name(self, variables: Mapping[str, object]) -> None:
        """Gives wires the names of the user's variables, unless they have one."""
        for name, wire in variables.items():
            if isinstance(wire, Wire) and wire.builder is self and not name.startswith("_"):
                self.names.setdefault(wire.index, name)

    def require_defined(self, kind: str, left: Any, right: Any) -> None:
        wires = [x for x in (left, right) if isinstance(x, Wire)]
        if self.definition or not all(is_number(x) or _size_boxes(x) for x in wires):
            return
        frame = classes.asking(sys._getframe(1))
        plain = {type(x) for x in (left, right) if not isinstance(x, Wire)}
        if frame.f_code.co_filename.startswith(classes.OUR_FOLDER) or plain - {bool, int, float, complex}:
            return
        is_open = any(x.type is UNKNOWN for x in wires)
        if is_open or (not self.tests_sizes and all(x.static for x in wires)):
            if kind == "divide" or (kind != "power" and isinstance(left, float)):
                self._require_nonzero(right)
            elif kind == "power" and isinstance(right, int | float) and right < 0:
                self._require_nonzero(left)
            return
        kinds = [type(x.dtype.type(0).item() if isinstance(x, Wire) else x) for x in (left, right)]

        def require(message: str, error: str, *ways: Callable[[], Any]) -> None:
            count, flags = len(self.steps), []
            for way in ways:
                flags.append(flag := way())
                known = size_of(flag.type) if isinstance(flag, Wire) else flag
                if isinstance(known, int) and known:
                    del self.steps[count:]
                    return
            self.checks.append(
                emit("guard", np.True_, reduce(operator.or_, flags), message=message, error=error)
            )

        if kind != "power":
            are_sizes = float not in kinds and all(size_of(x.type) is not None for x in wires)
            if kind == "divide" or not are_sizes:  # The checker sees to a quotient that is a size.
                require("division by zero", "ZeroDivisionError", lambda: right != 0)
        elif complex not in kinds:
            message = "0 cannot be raised to a negative power"
            require(message, "ZeroDivisionError", lambda: (right < 0) == 0, lambda: left != 0)
            if kinds[1] is float:
                message = "a negative number to a fractional power is complex: write complex(x) ** y"
                require(message, "ValueError", lambda: (left < 0) == 0, lambda: right % 1 == 0)
            if float in kinds:
                require(
                    "the power is too large for a float",
                    "OverflowError",
                    lambda: abs(emit("power", left, right)) != np.inf,
                    lambda: abs(left) == np.inf,
                    lambda: abs(right) == np.inf,
                )

    def _require_nonzero(self, divisor: Any) -> None:
        """Makes it a condition of the signature, if the divisor is a size."""
        if not isinstance(divisor, Wire):
            return
        builder, size = divisor.builder, size_of(divisor.type)
        maker = next((step for step in reversed(builder.steps) if divisor.index in step.outputs), None)
        if size is None and maker and maker.label.kind == "power" and maker.inputs[1] in builder.literals:
            divisor = Wire(builder, maker.inputs[0], UNKNOWN, divisor.static)  # A root is 0 where it is.
        kinds = _size_boxes(divisor)
        if size is not None:
            is_signed = not Condition.at_most(0, size).decide()
            if Condition.at_most(1, size).decide() or Condition.at_most(size, -1).decide():
                return
        elif not kinds:
            return
        else:
            is_signed = bool(kinds & {"subtract", "nat"})
        length = emit("maximum", divisor, -divisor) if is_signed else divisor
        emit_many(
            "require", claim="at_most", left=1, right=length, cause="finds a division by a size that is 0"
        )

    def passed(self) -> Wire:
        """A true bool that depends on all the checks so far, which it takes over."""
        checks, self.checks = self.checks, []
        return reduce(operator.and_, checks) if checks else lift(np.True_)

    def finish(self, outputs: Sequence[Wire], inputs: Sequence[Wire] | None = None) -> Graph[Op]:
        """The graph so far. Unless they are given, its inputs are the declared and the captured wires."""
        if self.checks:
            with self.open():
                passed = self.passed()
                guarded = [_guarded(x, passed) for x in outputs]
                if outputs and all(map(operator.is_, guarded, outputs)):
                    cause = (
                        "an assert or a raise that depends on values cannot stop a function of sizes alone"
                    )
                    raise TraceError(f"{cause}: return an array too")
                outputs = guarded
        results = [self.own(wire).index for wire in outputs]
        if inputs is None:
            inputs = [*self.inputs, *(inner for _, inner in self.captured.values())]
        return self.between([wire.index for wire in inputs], results)


def _guarded(result: Wire, passed: Wire) -> Wire:
    """The same result, which depends on the checks unless its type says all about it."""
    type_ = result.type
    if isinstance(type_, RecordType):
        fields = [_guarded(emit("field", result, name=name), passed) for name in type_.fields]
        return emit("record", *fields, names=tuple(type_.fields))
    if type(type_) is TensorType:
        return emit("guard", result, passed, message=CHECKS)
    if isinstance(type_, WeakType | ScalarType) and size_of(type_) is None:
        return emit("as_number", _guarded(emit("cast", result, dtype=as_tensor(type_).dtype), passed))
    return result


def current(*operands: object) -> Tracer:
    return cast(Tracer, recorder(*operands))


def on_wires(size: Size, symbol: Callable[[Dim], Any]) -> Any:
    """A size as arithmetic on what `symbol` gives for each of its symbols."""
    arithmetic = {name: getattr(operator, name) for name in ("add", "mul", "floordiv", "mod")}
    least, most = partial(emit, "minimum"), partial(emit, "maximum")
    return fold(size, const=int, symbol=symbol, min=least, max=most, **arithmetic)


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
