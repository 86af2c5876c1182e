"""What is known of a wire's value while a model is imported: constants, and arithmetic on shapes.

ONNX passes shapes and axes as tensors. Each rule writes ordinary boxes, and those whose operands are all
known are worked out here, so that a later rule can ask for a size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, cast
from weakref import WeakKeyDictionary, proxy

import numpy as np

from cospan.check.checked import Typing
from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Recorder, Wire
from cospan.graph.step import Step
from cospan.interop.importing import symbolic
from cospan.interop.importing.symbolic import Array, Ratio, is_symbolic
from cospan.ir.builder import fold
from cospan.ir.op import Op, Primitive
from cospan.ir.type_rules import as_tensor
from cospan.library.stateful import is_modal
from cospan.support.errors import CheckError, FormatError
from cospan.types.dims import Dim, Size
from cospan.types.tensors import NatType, ScalarType, Type

_MOST_ELEMENTS = 1024

_BY_BUILDER: WeakKeyDictionary[Recorder, Facts] = WeakKeyDictionary()


class Refusal(FormatError):
    """A node cannot be imported. The message reads on from the node's name."""


class NotStatic(Refusal):
    """A shape depends on values: those of these inputs and weights."""

    def __init__(self, what: str, names: set[str]) -> None:
        shown = ", ".join(map(repr, sorted(names)[:4]))
        source = f"the values of {shown}" if names else "what no size can express"
        super().__init__(f"needs {what} before the model runs, but that depends on {source}")
        self.names = names


class Facts:
    """The types of one builder's wires, and the values of some."""

    def __init__(self, builder: Tracer) -> None:
        self.builder = proxy(builder)
        self.types: dict[int, Type] = {wire.index: wire.type for wire in builder.inputs}
        self.values: dict[int, Array] = {}
        self.makers: dict[int, Step[Op]] = {}
        self.names: dict[int, str] = {}
        """Of the model's inputs and weights."""
        self._steps = self._captured = 0

    def update(self) -> None:
        builder = self.builder
        for outer, inner in islice(builder.captured.values(), self._captured, None):
            self.types[inner.index] = inner.type
            if (value := known(outer)) is not None:
                self.values[inner.index] = value
        for step in builder.steps[self._steps :]:
            op, inputs, outputs, _ = step
            self.makers.update(dict.fromkeys(outputs, step))
            typing = builder.checker.typing(op, tuple([self.types[wire] for wire in inputs]))
            self.types.update(zip(outputs, typing.outputs))
            results = _evaluated(typing, [self.values.get(wire) for wire in inputs])
            self.values.update((wire, value) for wire, value in zip(outputs, results) if value is not None)
        self._steps, self._captured = len(builder.steps), len(builder.captured)

    def sources(self, wires: set[int]) -> set[str]:
        """The inputs and weights whose values these wires depend on."""
        for step in reversed(self.builder.steps):
            if not wires.isdisjoint(step.outputs):
                wires.update(wire for wire in step.inputs if wire not in self.values)
        names = {self.names[wire] for wire in wires if wire in self.names}
        outside = {outer.index for outer, inner in self.builder.captured.values() if inner.index in wires}
        return names | facts_of(self.builder.parent).sources(outside) if outside else names


def facts_of(builder: Recorder) -> Facts:
    if builder not in _BY_BUILDER:
        _BY_BUILDER[builder] = Facts(cast(Tracer, builder))
    facts = _BY_BUILDER[builder]
    facts.update()
    return facts


def _is_small(type: Type) -> bool:
    shape: Any = getattr(type, "shape", ())
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= _MOST_ELEMENTS


def _evaluated(typing: Typing, args: Sequence[Any]) -> Sequence[Array | None]:
    op, types = typing.op, typing.outputs
    if op.kind == "constant":
        return [op["value"].array]
    if len(types) == 1 and isinstance(types[0], NatType | ScalarType):
        number = types[0].size if isinstance(types[0], NatType) else types[0].value
        return [None if number is None else np.asarray(number)]
    if any(arg is None for arg in args) or op.graphs or is_modal(op) or not all(map(_is_small, types)):
        return ()
    if typing.inner and types:
        body = typing.inner[0]
        values = dict(zip(body.graph.inputs, args))
        for index in body.graph.order:
            box = body.graph.boxes[index]
            values.update(zip(box.outputs, _evaluated(body.typings[index], [*map(values.get, box.inputs)])))
        return [values.get(wire) for wire in body.graph.outputs]
    if not isinstance(op.operation, Primitive) or not op.operation.impl:
        return ()
    result, impl = as_tensor(types[0]), partial(_primitive, typing, op.operation.impl)
    try:
        return [fold(op, args, result, _MOST_ELEMENTS, impl)]
    except (CheckError, ArithmeticError):  # Its branch may never be taken.
        return ()


def _primitive(typing: Typing, make: Callable[..., Callable[..., Array]], *given: Array) -> Array:
    """As NumPy computes it, on arrays that may hold dims."""
    result, impl = as_tensor(typing.outputs[0]), make(**typing.op.attrs)
    dtypes = typing.operands or [None] * len(given)
    args = [x if dtype is None else symbolic.converted(x, dtype) for x, dtype in zip(given, dtypes)]
    if not any(map(is_symbolic, args)):
        return symbolic.settled(impl(*args), result.dtype)
    value = symbolic.apply(typing.op, impl, args, dtypes[-1] or result.dtype, result.dtype)
    return symbolic.settled(value, result.dtype)


def known(wire: Wire) -> Array | None:
    return facts_of(wire.builder).values.get(wire.index)


def operand_of(wire: Wire, kind: str) -> tuple[Wire, Op] | None:
    """If a box of this kind gave the wire: its first operand, and its label."""
    facts = facts_of(wire.builder)
    step = facts.makers.get(wire.index)
    if step is None or step[0].kind != kind:
        return None
    return Wire(wire.builder, step.inputs[0], facts.types[step.inputs[0]]), step[0]


def is_constant(wire: Wire, number: Any) -> bool:
    """Whether every element is known to be this number."""
    value = known(wire)
    return value is not None and not is_symbolic(value) and bool(np.all(value == number))


def _static(value: Any, what: str, allowed: tuple[type, ...]) -> Array:
    if not isinstance(value, Wire):
        return np.asarray(value)
    array = known(value)
    if array is None:
        raise NotStatic(what, facts_of(value.builder).sources({value.index}))
    if is_symbolic(array) and not all(isinstance(each, allowed) for each in array.flat):
        raise Refusal(f"needs numbers as {what}, but gets {array.tolist()}")
    return array


def numbers(value: Any, what: str) -> Array:
    """The value of a wire or an attribute."""
    return _static(value, what, ())


def integers(value: Any, what: str) -> list[int]:
    return [int(each) for each in numbers(value, what).flat]


def integer(value: Any, what: str) -> int:
    (only,) = integers(value, what)
    return only


def sizes(value: Any, what: str) -> list[Size]:
    """The entries as ints and dims."""
    return [_as_size(each, what) for each in _static(value, what, (object,)).flat]


def _as_size(value: Any, what: str) -> Size:
    if isinstance(value, Ratio) and value.divisor > 1:
        raise Refusal(f"needs whole numbers as {what}")
    size = value.size if isinstance(value, Ratio) else value
    return size if isinstance(size, Dim) else int(size)


def size(value: Any, what: str) -> Size:
    (only,) = sizes(value, what)
    return only
