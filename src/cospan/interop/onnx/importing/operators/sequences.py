"""Sequences of tensors inside a model. Their lengths are known, so each is a Python list of wires."""

from typing import Any

import numpy as np

from cospan.frontend.wire import Wire, emit, lift
from cospan.interop.importing.facts import integer, sizes
from cospan.interop.onnx.importing.operators.shapes import pieces
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.library.basics import concatenate, shape_of

Wires = list[Wire]

_MOST_PARTS = 10_000


@rule("SequenceEmpty", ignores="dtype")
@rule("SequenceConstruct")
def _construct(*parts: Wire) -> Wires:
    return list(parts)


@rule("SequenceLength")
def _length(parts: Wires) -> Wire:
    return lift(np.int64(len(parts)))


@rule("SequenceAt")
def _at(parts: Wires, position: Wire) -> Wire:
    return parts[integer(position, "its position")]


@rule("SequenceInsert")
def _insert(parts: Wires, x: Wire, position: Wire | None = None) -> Wires:
    place = len(parts) if position is None else integer(position, "its position")
    if abs(place) > len(parts):
        raise Refusal(f"has the position {place} in a sequence of {len(parts)}")
    return [*parts[:place], x, *parts[place:]]


@rule("SequenceErase")
def _erase(parts: Wires, position: Wire | None = None) -> Wires:
    kept = list(parts)
    del kept[-1 if position is None else integer(position, "its position")]
    return kept


@rule("ConcatFromSequence")
def _concat(parts: Wires, *, axis: int, new_axis: int) -> Wire:
    return emit("stack", *parts, axis=axis) if new_axis else concatenate(parts, axis)


@rule("SplitToSequence")
def _split(x: Wire, split: Wire | None = None, *, axis: int, keepdims: int) -> Wires:
    if split is not None and shape_of(split):
        return pieces(x, axis, sizes(split, "the lengths of its parts"))
    length, chunk = shape_of(x)[axis], 1 if split is None else integer(split, "the length of a part")
    if not isinstance(length, int):
        raise Refusal(f"would give a number of parts that depends on {length}")
    if length > _MOST_PARTS * chunk:
        raise Refusal(f"would give more than {_MOST_PARTS:,} parts")
    lengths: list[Any] = [min(chunk, length - start) for start in range(0, length, chunk)]
    parts = pieces(x, axis, lengths)
    return parts if keepdims or split is not None else [emit("squeeze", part, axis=axis) for part in parts]


@rule("OptionalHasElement")
def _has_element(x: Any = None) -> Wire:
    return lift(x is not None)


@rule("OptionalGetElement")
def _get_element(x: Any) -> Any:
    return x
